"""The rows of the table, and how Isotron runs one. A new recipe adds a row to `JOBS`."""

import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.outcomes import data, scores

SMOL = "HuggingFaceTB/SmolLM2-135M"
GPT2 = "distilbert/distilgpt2"
BERT = "google-bert/bert-base-uncased"
MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass(frozen=True)
class Measure:
    name: str
    score: Callable[[str, data.Rows, str], float]
    """Takes the trained model's folder, the held-out rows and the base model's name."""
    higher_is_better: bool = False
    needs_new_head: bool = False
    """Whether the base model has no score of its own."""


@dataclass(frozen=True)
class Job:
    recipe: str
    model: str
    make_data: data.Maker
    peer: str
    peer_function: str
    """Its name in `peers`."""
    measure: Measure
    has_lora: bool = False

    @property
    def name(self) -> str:
        return self.recipe + "+lora" * self.has_lora


_DPO_LOSS = Measure("DPO loss", scores.preference_loss)
_PAIR_ACCURACY = Measure("accuracy", scores.reward_accuracy, higher_is_better=True, needs_new_head=True)
_ACCURACY = Measure("accuracy", scores.accuracy, higher_is_better=True, needs_new_head=True)
_F1 = Measure("entity F1", scores.entity_f1, higher_is_better=True, needs_new_head=True)
_MRR = Measure("MRR", scores.reciprocal_rank, higher_is_better=True)

JOBS = [
    Job("gpt_sft", SMOL, data.instructions, "TRL", "sft", Measure("loss", scores.answer_loss)),
    Job("gpt_sft", f"{SMOL}-Instruct", data.chats, "TRL", "sft_with_lora", Measure("loss", scores.chat_loss), True),
    Job("gpt_pretrain", GPT2, data.documents, "Trainer", "causal_lm", Measure("loss", scores.text_loss)),
    Job("gpt_dpo", GPT2, data.preferences, "TRL", "dpo", _DPO_LOSS),
    Job("gpt_kto", GPT2, data.judgements, "TRL", "kto", _DPO_LOSS),
    Job("gpt_reward", GPT2, data.word_order, "TRL", "reward", _PAIR_ACCURACY),
    Job("t5_sft", "google/flan-t5-small", data.instructions, "Trainer", "seq2seq", Measure("loss", scores.target_loss)),
    Job(
        "t5_pretrain",
        "google-t5/t5-small",
        data.documents,
        "Trainer",
        "span_corruption",
        Measure("loss", scores.span_loss),
    ),
    Job("bert_pretrain", BERT, data.documents, "Trainer", "masked_lm", Measure("loss", scores.masked_loss)),
    Job("bert_classify", MINI_LM, data.topics, "Trainer", "classify", _ACCURACY),
    Job("bert_tag", MINI_LM, data.names, "Trainer", "tag", _F1),
    Job("bert_embed", MINI_LM, data.retrieval, "sentence-transformers", "embed", _MRR),
]


def train_with_isotron(job: Job, rows: Path, out: Path, overrides: Sequence[str] = ()) -> None:
    """Type what a new user would, and export the model to `out`."""
    run = out.with_name(f"{out.name}-run")
    keys = [f"model.restore_from_path=hf://{job.model}", f"exp_manager.explicit_log_dir='{run}'"]
    if job.recipe.endswith("pretrain"):
        layout = "--split-sentences" if job.recipe == "bert_pretrain" else "--append-eod"
        corpus = out.with_name(f"{out.name}-corpus")
        _isotron("preprocess", f"--input={rows}", f"--output-prefix={corpus}", f"--tokenizer-type={job.model}", layout)
        (index,) = out.parent.glob(f"{corpus.name}*.idx")
        keys.append(f"model.data.data_prefix='{index.with_suffix('')}'")
    else:
        keys.append(f"model.data.train_ds.file_names='{rows}'")
    if job.has_lora:
        keys.append("model.peft.peft_scheme=lora")
    _isotron("train", "--config-name", job.recipe, *keys, *overrides)
    _isotron("export", str(run / "model"), str(out))


def _isotron(*arguments: str) -> None:
    result = subprocess.run([sys.executable, "-m", "isotron", *arguments], capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"isotron {' '.join(arguments)} failed:\n{result.stderr[-3000:]}")
