"""The usual trainer for each job, at its documented defaults. Each function trains `model` and saves it in `out`."""

import random
from itertools import chain
from typing import Any

import datasets
import torch
import transformers
import trl

from benchmarks.harness import device
from benchmarks.outcomes.data import read_jsonl
from benchmarks.outcomes.scores import corrupt_spans

_BLOCK_SIZE = 1024
"""The default of transformers' run_clm.py for GPT-2."""
_ENCODER_BLOCK_SIZE = 512


def sft(model: str, rows: str, out: str) -> None:
    _fit(trl.SFTTrainer(model, trl.SFTConfig(**_arguments(out)), train_dataset=_dataset(rows)), out)


def sft_with_lora(model: str, rows: str, out: str) -> None:
    """Train with the settings of the quick start in TRL's guide to peft."""
    import peft

    config = trl.SFTConfig(**_arguments(out), learning_rate=2e-4)
    adapters = peft.LoraConfig(r=32, lora_alpha=16, lora_dropout=0.05, task_type="CAUSAL_LM")
    trainer = trl.SFTTrainer(model, config, train_dataset=_dataset(rows), peft_config=adapters)
    trainer.train()
    trainer.model.merge_and_unload().save_pretrained(out)
    trainer.processing_class.save_pretrained(out)


def dpo(model: str, rows: str, out: str) -> None:
    _fit(trl.DPOTrainer(model, args=trl.DPOConfig(**_arguments(out)), train_dataset=_dataset(rows)), out)


def kto(model: str, rows: str, out: str) -> None:
    _fit(trl.KTOTrainer(model, args=trl.KTOConfig(**_arguments(out)), train_dataset=_dataset(rows)), out)


def reward(model: str, rows: str, out: str) -> None:
    _fit(trl.RewardTrainer(model, trl.RewardConfig(**_arguments(out)), train_dataset=_dataset(rows)), out)


def causal_lm(model: str, rows: str, out: str) -> None:
    """Train as run_clm.py does. Its batch of 8 is accumulated, because the logits would not fit at once."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    samples = [{"input_ids": block, "labels": block} for block in _blocks(tokenizer, rows, _BLOCK_SIZE)]
    split = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8}
    _train(transformers.AutoModelForCausalLM.from_pretrained(model), tokenizer, samples, None, out, **split)


def masked_lm(model: str, rows: str, out: str) -> None:
    """Train as run_mlm.py does."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    samples = [{"input_ids": block} for block in _blocks(tokenizer, rows, _ENCODER_BLOCK_SIZE)]
    collator = transformers.DataCollatorForLanguageModeling(tokenizer)
    _train(transformers.AutoModelForMaskedLM.from_pretrained(model), tokenizer, samples, collator, out)


def span_corruption(model: str, rows: str, out: str) -> None:
    """Train with T5's objective, and new spans in every epoch. transformers has no collator for it."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    samples = [{"input_ids": block} for block in _blocks(tokenizer, rows, _ENCODER_BLOCK_SIZE)]
    padded = transformers.DataCollatorForSeq2Seq(tokenizer)
    rng = random.Random(0)

    def collator(batch: list[dict[str, Any]]) -> Any:
        return padded([corrupt_spans(row["input_ids"], tokenizer, rng) for row in batch])

    _train(transformers.AutoModelForSeq2SeqLM.from_pretrained(model), tokenizer, samples, collator, out)


def seq2seq(model: str, rows: str, out: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    samples = [tokenizer(row["prompt"], text_target=row["completion"]) for row in read_jsonl(rows)]
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    _train(transformers.AutoModelForSeq2SeqLM.from_pretrained(model), tokenizer, samples, collator, out)


def classify(model: str, rows: str, out: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    samples = [{**tokenizer(row["text"]), "label": row["label"]} for row in read_jsonl(rows)]
    labels = {number: str(number) for number in range(max(sample["label"] for sample in samples) + 1)}
    transformers.set_seed(42)
    network = transformers.AutoModelForSequenceClassification.from_pretrained(model, id2label=labels)
    _train(network, tokenizer, samples, None, out)


def tag(model: str, rows: str, out: str) -> None:
    """Train as run_ner.py does, on the first token of each word."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    records = read_jsonl(rows)
    tags = sorted({tag for row in records for tag in row["tags"]})
    samples = []
    for row in records:
        encoded = tokenizer(row["tokens"], is_split_into_words=True)
        labels = [-100] * len(encoded["input_ids"])
        for word, name in enumerate(row["tags"]):
            labels[encoded.word_to_tokens(word).start] = tags.index(name)
        samples.append({**encoded, "labels": labels})
    transformers.set_seed(42)
    network = transformers.AutoModelForTokenClassification.from_pretrained(model, id2label=dict(enumerate(tags)))
    _train(network, tokenizer, samples, transformers.DataCollatorForTokenClassification(tokenizer), out)


def embed(model: str, rows: str, out: str) -> None:
    import sentence_transformers
    from sentence_transformers.losses import MultipleNegativesRankingLoss

    network = sentence_transformers.SentenceTransformer(model)
    config = sentence_transformers.SentenceTransformerTrainingArguments(**_arguments(out))
    loss = MultipleNegativesRankingLoss(network)
    _fit(sentence_transformers.SentenceTransformerTrainer(network, config, _dataset(rows), loss=loss), out)


def _arguments(out: str) -> dict[str, Any]:
    """Set only what decides speed and output. Like Isotron, a peer computes in bf16 where the hardware has it."""
    has_bf16 = torch.cuda.is_bf16_supported() if device() == "cuda" else torch.cpu._is_avx512_bf16_supported()
    return {
        "output_dir": out,
        "bf16": has_bf16,
        "use_cpu": device() == "cpu",
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def _dataset(rows: str) -> datasets.Dataset:
    return datasets.Dataset.from_list(read_jsonl(rows))


def _blocks(tokenizer: Any, rows: str, size: int) -> list[list[int]]:
    ids = list(chain.from_iterable(tokenizer.encode(row["text"], verbose=False) for row in read_jsonl(rows)))
    return [ids[start : start + size] for start in range(0, len(ids) - size + 1, size)]


def _train(network: Any, tokenizer: Any, samples: list[Any], collator: Any, out: str, **split: int) -> None:
    config = transformers.TrainingArguments(**_arguments(out), **split)
    if collator is None and tokenizer.pad_token is None:
        collator = transformers.default_data_collator
    _fit(transformers.Trainer(network, config, collator, samples, processing_class=tokenizer), out)


def _fit(trainer: Any, out: str) -> None:
    trainer.train()
    trainer.save_model(out)
