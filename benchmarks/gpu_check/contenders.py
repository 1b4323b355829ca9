"""What the processes of a race do: make its weights and batches, and run one contender at each micro-batch size."""

import gc
import json
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import experts, hugging_face, ours, stock_megatron
from benchmarks.gpu_check.races import BALANCED, CHOSEN, EAGER, OURS, STOCK
from benchmarks.gpu_check.report import attempt
from benchmarks.harness import device, peak_memory, reset_peak_memory
from benchmarks.workload import for_transformers
from isotron.data.corpus.indexed import write_corpus
from isotron.data.text.tokenizer import byte_tokenizer
from isotron.engine.flops import measure_matrix_rate, training_flops


def prepare(**arguments: Any) -> None:
    attempt("the work", partial(_prepare, **arguments))


def sweep(contender: str, sizes: list[int], work: dict[str, Any]) -> None:
    for size in sizes:
        attempt("chosen" if size == CHOSEN else str(size), partial(_run, contender, size, work))


def _prepare(race: str, folder: str, shape: dict[str, int], window: int, global_batch: int, steps: int) -> dict:
    model_type = "qwen3_moe" if race == "experts" else "llama"
    source = Path(folder, model_type)
    count = (steps + 1) * global_batch
    if not source.exists():
        _save_model(source, model_type, shape, window)
    if not race.startswith("pretraining"):
        recipe = "gpt_sft"
        data = _uneven_records(Path(folder, "records.jsonl"), count, window // 2)
    else:
        recipe = "gpt_pretrain"
        data = _corpus(Path(folder, "corpus"), count, window)
    overrides = [f"model.restore_from_path='{source}'", *data, f"model.global_batch_size={global_batch}"]
    overrides += [f"trainer.max_steps={steps + 1}", "trainer.limit_val_batches=0"]
    dropout = 0.1 if race == "pretraining-dropout" else 0
    overrides += [f"model.hidden_dropout={dropout}", f"model.attention_dropout={dropout}"]
    overrides.append("model.transformer_engine=false")  # Its peers here have none.

    model = ours.open_model(recipe, overrides)
    rows = Path(folder, f"{race}.json")
    batches = [model._runtime.data.training.batch(step) for step in range(steps + 1)]
    dtype = model._run.world.cluster.dtype
    rows.write_text(json.dumps([for_transformers(sample) for batch in batches for sample in batch.samples]))
    return {
        "recipe": recipe,
        "overrides": overrides,
        "model": str(source),
        "rows": str(rows),
        "global_batch": global_batch,
        "dropout": dropout,
        "precision": "bf16" if dtype == torch.bfloat16 else "fp32",
        "tokens": sum(batch.num_tokens for batch in batches[1:]),
        "flops": sum(training_flops(batch, model._spec.architecture, model._runtime.config) for batch in batches[1:]),
        "matrix_rate": measure_matrix_rate(torch.device(device()), dtype),
    }


def _save_model(folder: Path, model_type: str, sizes: dict[str, int], window: int) -> None:
    options = {"max_position_embeddings": 2 * window, "tie_word_embeddings": True}
    config = transformers.AutoConfig.for_model(model_type, **sizes, **options, bos_token_id=256, eos_token_id=257)
    torch.manual_seed(0)
    with torch.device(device()):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    byte_tokenizer().backend.save_pretrained(folder)


def _uneven_records(path: Path, count: int, longest: int) -> list[str]:
    """A byte is a token. Prompts and answers have log-normal lengths, around a sixteenth of the longest record."""
    generator = np.random.RandomState(0)
    lengths = generator.lognormal(np.log(longest / 16), 0.9, (count, 2)).clip(2, longest // 2 - 2).astype(int)
    texts = [[generator.randint(97, 123, length, np.uint8).tobytes().decode() for length in pair] for pair in lengths]
    path.write_text("".join(json.dumps({"input": prompt, "output": answer}) + "\n" for prompt, answer in texts))
    return [f"model.data.train_ds.file_names='{path}'", f"model.data.train_ds.max_seq_length={longest}"]


def _corpus(prefix: Path, count: int, window: int) -> list[str]:
    with write_corpus(str(prefix), 256) as corpus:
        for document in np.random.RandomState(0).randint(256, size=(count + 1, window)):
            corpus.add([document.tolist()])
    return [f"model.data.data_prefix={{train:'{prefix}'}}", f"model.data.seq_length={window}"]


def _run(contender: str, size: int, work: dict[str, Any]) -> dict[str, Any]:
    gc.collect()  # The size before this one has left its model.
    reset_peak_memory()
    settings = {"global_batch": work["global_batch"], "micro_batch": size, "bf16": work["precision"] == "bf16"}
    overrides = [*work["overrides"], f"model.micro_batch_size={'null' if size == CHOSEN else size}"]
    if contender == EAGER:  # By default, transformers takes grouped products.
        settings["experts_implementation"] = "eager"
    try:
        if contender == OURS:
            result = ours.run(work["recipe"], overrides, scoring=False, with_onednn=True)
        elif contender == BALANCED:
            result = experts.balanced_run(overrides)
        elif contender == STOCK:
            result = stock_megatron.train(work["model"], work["rows"], **settings, dropout=work["dropout"])
        else:
            # With uneven lengths, cuDNN would spend Trainer's few steps on building a plan for each shape.
            without_cudnn = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
            with sdpa_kernel(without_cudnn) if work["recipe"] == "gpt_sft" else nullcontext():
                result = hugging_face.train("gpt", work["model"], work["rows"], **settings)
    except torch.OutOfMemoryError:
        return {"seconds": None}
    return result | {"peak": peak_memory()}
