"""Times a rank's data work for one step, at 1 and at 8 data ranks: python -m benchmarks.data_time"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path
from typing import Literal

import numpy as np
import torch
import transformers

from benchmarks.harness import hardware, print_table, with_spread
from benchmarks.ours import open_model
from isotron.commands.main import collect_garbage_rarely
from isotron.configs.model import prefix_sharing
from isotron.data.batching.loaders import Loader
from isotron.data.batching.splitter import Splitter
from isotron.data.corpus.indexed import write_corpus

BATCH_SIZE = 512
MICRO_BATCH_SIZE = 4
DATA_RANKS = (1, 8)
SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "</s>"]
WORDS = [f"w{number}" for number in range(8500)]
WORD_ENDINGS = [f"##{number}" for number in range(1500)]
VOCABULARY = [*SPECIAL_TOKENS, *WORDS, *WORD_ENDINGS]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.data_time", description=__doc__)
    parser.add_argument("--steps", type=int, default=15, help="how many are timed, after one that warms up")
    steps = parser.parse_args().steps
    torch.set_num_threads(1)
    collect_garbage_rarely()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        for name, (recipe, *overrides) in jobs(Path(scratch)).items():
            model = open_model(recipe, [f"model.global_batch_size={BATCH_SIZE}", *overrides])
            loader = model._runtime.data.training
            sharing = prefix_sharing(model._runtime.config, model._spec.architecture)
            full_batches = [step % (len(loader) - 1) for step in range(steps + 1)]  # An epoch's last batch is short.
            times = [[milliseconds(loader, step, ranks, sharing) for ranks in DATA_RANKS] for step in full_batches]
            alone, among_many = zip(*times[1:], strict=True)
            ratio = np.median(alone) / np.median(among_many)
            rows.append([name, with_spread(alone, ".1f"), with_spread(among_many, ".1f"), f"{ratio:.1f}x"])
    header = ["Data", *(f"{ranks} data rank{'s' * (ranks > 1)}, ms" for ranks in DATA_RANKS), "Less by"]
    print_table(f"A rank's CPU time for a batch of {BATCH_SIZE}, on {hardware()}", header, rows)


def milliseconds(loader: Loader, step: int, ranks: int, sharing: Literal["auto", True, False]) -> float:
    """Time sampling and weighting the batch, finding masked samples, and building rank 0's micro-batches."""
    splitter = Splitter(micro_batch_size=MICRO_BATCH_SIZE, packed=True, share_prefixes=sharing, data_size=ranks)
    start = time.process_time()
    splitter.split(loader.observed(loader.batch(step)))
    return 1000 * (time.process_time() - start)


def jobs(folder: Path) -> dict[str, list[str]]:
    rng = np.random.RandomState(0)
    tokenizer = f"model.tokenizer.type='{write_tokenizer(folder / 'tokenizer')}'"
    records = [tokenizer, f"model.data.train_ds.file_names='{write_records(folder / 'records.jsonl', rng)}'"]
    corpus = [tokenizer, f"model.data.data_prefix='{write_documents(folder / 'corpus', rng)}'"]
    windows = ["gpt_pretrain", *corpus, "model.data.seq_length=2048"]
    return {
        "records": ["gpt_sft", *records, "model.max_position_embeddings=1024"],
        "GPT's windows": windows,
        "GPT's windows, `eod_mask_loss`": [*windows, "model.data.eod_mask_loss=true"],
        "BERT's sentences": ["bert_pretrain", *corpus, "model.data.seq_length=512"],
        "T5's spans": ["t5_pretrain", *corpus, "model.data.seq_length=512"],
    }


def write_tokenizer(folder: Path) -> Path:
    ids = {token: number for number, token in enumerate(VOCABULARY)}
    transformers.BertTokenizer(ids, eos_token="</s>").save_pretrained(folder)
    return folder


def write_records(path: Path, rng: np.random.RandomState) -> Path:
    def text() -> str:
        return " ".join(WORDS[number] for number in rng.randint(len(WORDS), size=rng.randint(10, 400)))

    path.write_text("".join(json.dumps({"input": text(), "output": text()}) + "\n" for _ in range(4 * BATCH_SIZE)))
    return path


def write_documents(prefix: Path, rng: np.random.RandomState) -> Path:
    def sentence() -> list[int]:
        return rng.randint(len(SPECIAL_TOKENS), len(VOCABULARY), rng.randint(10, 40)).tolist()

    with write_corpus(str(prefix), len(VOCABULARY)) as writer:
        for _ in range(15_000):
            writer.add([sentence() for _ in range(rng.randint(10, 55))])
    return prefix


if __name__ == "__main__":
    main()
