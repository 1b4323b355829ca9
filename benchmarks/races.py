"""Training and validation, against each peer at its best micro-batch size."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.harness import Contender, Setup, as_source, compete, device, print_table, run_alone, with_spread
from benchmarks.workload import GLOBAL_BATCH, Workload, matrix_rate, short_rows
from isotron.data.corpus.preprocess import preprocess
from isotron.data.text.tokenizer import load_tokenizer
from isotron.nn import cpu_kernels

ROUTES_TO_ONEDNN = device() == "cpu" and cpu_kernels._PREFERS_ONEDNN


def hand_picked(
    call_with: Callable[[str], Callable[[], dict[str, Any]]], sizes: Sequence[int], tokens: Sequence[int]
) -> list[Contender]:
    """Make a team of the splits that a user might try in place of the job's own choice."""
    keys = {f"micro-batch {size}": f"model.micro_batch_size={size}" for size in sizes}
    keys |= {f"{count:,} tokens at once": f"model.micro_batch_tokens={count}" for count in tokens}
    return [Contender(f"Isotron, {name}", call_with(key)) for name, key in keys.items()]


def gpt(setup: Setup) -> None:
    race = Race(setup, "gpt_sft", setup.gpt, f"model.data.train_ds.file_names='{short_rows(setup, setup.gpt)}'")
    race.add_hand_picked(sizes=(4, 8, 16), tokens=(512, 1024))
    race.add("TRL", "hugging_face.sft", (1, 2, 4), model=setup.gpt)
    if race.work.dtype == torch.bfloat16:
        race.add("TRL with bf16 weights", "hugging_face.sft", (1,), model=setup.gpt, pure_bf16=True)
    race.add("stock megatron-core", "stock_megatron.train", (1, 2, 4), model=as_source(setup.gpt))
    race.run()


def validation(setup: Setup) -> None:
    files = f"model.data.validation_ds.file_names='{short_rows(setup, setup.gpt)}'"
    race = Race(setup, "gpt_sft", setup.gpt, files, scoring=True)
    race.add("Trainer.evaluate", "hugging_face.evaluate", (1, 2, 8), model=setup.gpt)
    race.run("Validating")


def bert(setup: Setup) -> None:
    prefix = str(setup.scratch / "corpus")
    tokenizer = load_tokenizer(setup.bert)
    corpus = preprocess([setup.data], "output", prefix, tokenizer, append_eod=False, split_sentences=True)
    keys = ["model.bert_binary_head=true", "model.data.whole_word_masking=true", "model.data.seq_length=128"]
    race = Race(setup, "bert_pretrain", setup.bert, f"model.data.data_prefix={{train:'{corpus.prefix}'}}", *keys)
    race.add("Trainer", "hugging_face.train", (1, 4, 16), kind="bert", model=setup.bert)
    race.run()


def t5(setup: Setup) -> None:
    race = Race(setup, "t5_sft", setup.t5, f"model.data.train_ds.file_names='{short_rows(setup, setup.t5)}'")
    race.add("Trainer", "hugging_face.train", (1, 2, 4), kind="t5", model=setup.t5)
    race.run()


class Race:
    def __init__(
        self,
        setup: Setup,
        recipe: str,
        model: str,
        *data: str,
        scoring: bool = False,
        gradient_file: Path | None = None,
    ) -> None:
        batches = setup.batches
        overrides = [f"model.restore_from_path='{as_source(model)}'", f"model.global_batch_size={GLOBAL_BATCH}", *data]
        overrides.append(f"trainer.limit_val_batches={batches}" if scoring else f"trainer.max_steps={batches}")
        overrides += [f"trainer.precision={setup.precision}"] if setup.precision else []
        self.work = Workload.of(setup, recipe, overrides, scoring)
        self._model = Path(model).name if Path(model).exists() else model
        self._rounds = setup.rounds
        self._flops = self.work.forward_flops * (1 if scoring else 3)
        self._ours = partial(run_alone, "ours.run", recipe=recipe, scoring=scoring)
        self.overrides = overrides
        self._teams: list[list[Contender]] = []
        self.add_ours("Isotron", gradient_file=gradient_file)
        if ROUTES_TO_ONEDNN:
            self.add_ours("Isotron with its routing to oneDNN", with_onednn=True)

    @property
    def contenders(self) -> list[Contender]:
        return [each for team in self._teams for each in team]

    def add_ours(self, name: str, *overrides: str, **arguments: Any) -> None:
        self.enter(Contender(name, partial(self._ours, overrides=[*self.overrides, *overrides], **arguments)))

    def add_hand_picked(self, sizes: Sequence[int], tokens: Sequence[int]) -> None:
        self._teams.append(
            hand_picked(lambda key: partial(self._ours, overrides=[*self.overrides, key]), sizes, tokens)
        )

    def enter(self, contender: Contender) -> None:
        self._teams.append([contender])

    def add(self, name: str, function: str, sizes: Sequence[int], **arguments: Any) -> None:
        shared = {"rows": self.work.rows, "global_batch": GLOBAL_BATCH, "bf16": self.work.dtype == torch.bfloat16}
        sizes = (1, 2, 4, 8, 16) if device() == "cuda" else sizes  # On a CPU, padding soon outweighs a larger size.
        call = partial(run_alone, function, **shared, **arguments)
        self._teams.append([Contender(f"{name}, micro-batch {n}", partial(call, micro_batch=n)) for n in sizes])

    def run(self, job: str = "Training") -> None:
        compete(self._teams, self._rounds)
        rate = matrix_rate(self.work.dtype)
        rows = []
        ours = self._teams[0][0].seconds
        for contender in self.contenders:
            times = [run["seconds"] for run in contender.runs]
            peak = max(run["peak"] for run in contender.runs)
            speed = with_spread([self.work.tokens / each for each in times])
            share = self._flops / median(times) / rate
            rows.append([contender.name, speed, f"{median(times) / ours:.2f}x", f"{peak:.2f}", f"{share:.0%}"])
        precision = str(self.work.dtype).removeprefix("torch.")
        title = (
            f"{job} {self._model} in {precision}: {self.work.tokens:,} tokens; matmul rate {rate / 1e9:,.0f} GFLOP/s"
        )
        print_table(title, ["", "tokens/s", "Isotron's lead", "peak GiB", "of the matmul rate"], rows)
