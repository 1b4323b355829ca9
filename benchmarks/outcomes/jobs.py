"""The rows of the table, and how one is run. A new recipe adds a row to `JOBS`."""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import transformers

from benchmarks.harness import run_alone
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
    """True if the base model lacks the head, and so has no score of its own."""


@dataclass(frozen=True)
class Job:
    recipe: str
    model: str
    make_data: data.Maker
    peer: str
    peer_function: str
    """The name of the peer's training function in `peers`."""
    measure: Measure
    has_lora: bool = False
    other_measure: Measure | None = None
    """A second measure, which gets its own row and does not affect the exit status."""

    @property
    def name(self) -> str:
        return self.recipe + "+lora" * self.has_lora


_DPO_LOSS = Measure("DPO loss", scores.preference_loss)
_PAIR_ACCURACY = Measure("accuracy", scores.reward_accuracy, higher_is_better=True, needs_new_head=True)
_ACCURACY = Measure("accuracy", scores.accuracy, higher_is_better=True, needs_new_head=True)
_F1 = Measure("entity F1", scores.entity_f1, higher_is_better=True, needs_new_head=True)
_MRR = Measure("MRR", scores.reciprocal_rank, higher_is_better=True)
_PER_ANSWER = Measure("loss per answer", scores.answer_loss)
_PER_TOKEN = Measure("loss per token", scores.answer_token_loss)


def _loss(score: Callable[[str, data.Rows, str], float]) -> Measure:
    return Measure("loss per token", score)


JOBS = [
    Job("gpt_sft", SMOL, data.instructions, "TRL", "sft", _PER_ANSWER, other_measure=_PER_TOKEN),
    Job("gpt_sft", f"{SMOL}-Instruct", data.chats, "TRL", "sft_with_lora", _loss(scores.chat_loss), has_lora=True),
    Job("gpt_pretrain", GPT2, data.documents, "Trainer", "causal_lm", _loss(scores.text_loss)),
    Job("bert_pretrain", BERT, data.documents, "Trainer", "masked_lm", _loss(scores.masked_loss)),
    Job("t5_pretrain", "google-t5/t5-small", data.documents, "Trainer", "span_corruption", _loss(scores.span_loss)),
    Job("t5_sft", "google/flan-t5-small", data.instructions, "Trainer", "seq2seq", _loss(scores.target_loss)),
    Job("gpt_dpo", GPT2, data.preferences, "TRL", "dpo", _DPO_LOSS),
    Job("gpt_kto", GPT2, data.judgements, "TRL", "kto", _DPO_LOSS),
    Job("gpt_reward", GPT2, data.word_order, "TRL", "reward", _PAIR_ACCURACY),
    Job("bert_embed", MINI_LM, data.retrieval, "sentence-transformers", "embed", _MRR),
    Job("bert_tag", MINI_LM, data.names, "Trainer", "tag", _F1),
    Job("bert_classify", MINI_LM, data.topics, "Trainer", "classify", _ACCURACY),
]


def train_with_isotron(job: Job, rows: Path, out: Path) -> None:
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
    _isotron("train", "--config-name", job.recipe, *keys)
    _isotron("export", str(run / "model"), str(out), "--dtype=float32")


def _isotron(*arguments: str) -> None:
    result = subprocess.run([sys.executable, "-m", "isotron", *arguments], capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"isotron {' '.join(arguments)} failed:\n{result.stderr[-3000:]}")


def compare(name: str, folder: Path) -> tuple[list[list[str]], bool]:
    """Return the job's rows of the table, and whether Isotron's model is at least as good as the peer's."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    (job,) = [job for job in JOBS if job.name == name]
    split = job.make_data(folder)
    table = []
    is_as_good = False
    with tempfile.TemporaryDirectory(prefix="isotron-") as scratch:
        rows = data.write_jsonl(Path(scratch, "train.jsonl"), split.train)
        train_with_isotron(job, rows, Path(scratch, "ours"))
        run_alone(f"outcomes.peers.{job.peer_function}", model=job.model, rows=rows, out=Path(scratch, "peer"))
        for measure in filter(None, (job.measure, job.other_measure)):
            ours, peer = (measure.score(f"{scratch}/{side}", split.held_out, job.model) for side in ("ours", "peer"))
            before = "" if measure.needs_new_head else f"{measure.score(job.model, split.held_out, job.model):.3f}"
            what = [f"`{name}`", job.model.split("/")[1], str(len(split.train))]
            score = f"{measure.name} {'↑' if measure.higher_is_better else '↓'}"
            table.append([*what, score, before, f"{ours:.3f}", f"{peer:.3f}", job.peer])
            print(*table[-1], sep="  ", file=sys.stderr, flush=True)
            if measure is job.measure:
                is_as_good = ours >= peer if measure.higher_is_better else ours <= peer
    return table, is_as_good
