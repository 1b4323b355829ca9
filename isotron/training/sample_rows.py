"""Writes files with a row for each scored sample. Each rank makes its own samples' rows, and rank 0 writes them."""

import json
import re
from collections.abc import Iterable, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from isotron.atomic import written_aside
from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.records.dataset import RecordDataset
from isotron.data.records.texts import TextFormatter
from isotron.data.samples import IMAGE_TOKEN, NO_LABEL, Dataset, Sample, main_term
from isotron.data.text.chat.conversation import PLACEHOLDER
from isotron.data.text.tokenizer import Tokenizer
from isotron.engine.step import Engine
from isotron.parallel.groups import gather_objects

K = TypeVar("K")
T = TypeVar("T")


def own_samples(batch: GlobalBatch, engine: Engine) -> list[int]:
    """List the indices of the samples that this rank has built. Context-parallel ranks divide them among themselves."""
    micro_batches = batch.micro_batches or engine.split(batch).micro_batches or ()
    numbers = [number for each in micro_batches for number in each.samples.tolist()]
    context = engine.groups.context
    return numbers[context.rank() :: context.size()]


def samples_to_answer(batch: GlobalBatch, engine: Engine) -> list[int]:
    """List the samples that this rank generates for. Expert-parallel ranks decode together, so they get the same."""
    if engine.groups.expert.size() == 1:
        return own_samples(batch, engine)
    copies = engine.groups.expert_replicas
    return list(range(copies.rank(), len(batch.samples), copies.size()))


def gather_rows(own: Mapping[K, T], engine: Engine) -> dict[K, T]:
    """Gather rows on rank 0. Tensor- and pipeline-parallel ranks hold the same rows, so only one of them sends."""
    parts = gather_objects(own if engine.groups.model.rank() == 0 else {}, engine.groups.waiting)
    return {key: value for part in parts for key, value in part.items()}


def origin_fields(origin: str) -> dict[str, Any]:
    place = re.fullmatch(r"(.*):(\d+)(?: \(record (\d+)\))?", origin, re.DOTALL)
    if place is None:
        return {"sample": origin}
    return {"file": place[1], "line": int(place[2])} | ({"record": int(place[3])} if place[3] else {})


def write_rows(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with written_aside(path) as draft, draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(_line(row) for row in rows)


def _line(row: Mapping[str, Any]) -> str:
    """Format a row as readable JSON, and escape terminal controls and characters that could pass for a line break."""
    text = json.dumps(row, ensure_ascii=False, default=str)
    return re.sub(r"[\x7f-\x9f\u2028-\u202e\u2066-\u2069]", lambda found: f"\\u{ord(found[0]):04x}", text) + "\n"


def text_of(ids: np.ndarray, tokenizer: Tokenizer, after: np.ndarray | None = None) -> str:
    """Decode `ids` with special tokens. `after` gives the preceding tokens, so that a leading space is kept."""
    lead = [] if after is None else after[after != IMAGE_TOKEN][-1:].tolist()
    lead = [] if "\ufffd" in tokenizer.ids_to_text(lead) else lead
    runs = groupby([*lead, *ids.tolist()], lambda token: token == IMAGE_TOKEN)
    text = "".join(PLACEHOLDER if is_image else tokenizer.ids_to_text(list(run)) for is_image, run in runs)
    return text.removeprefix(tokenizer.ids_to_text(lead))


def sample_texts(sample: Sample, dataset: Dataset | None, index: int, tokenizer: Tokenizer) -> dict[str, Any]:
    """Decode a sample as `text`, with an encoder's `source` or a pair's `rejected` side under a key of its own."""
    if isinstance(dataset, RecordDataset) and isinstance(dataset.formatter, TextFormatter):
        return dataset.formatter.texts(dataset.table[dataset.rows[index]])
    # A sample lacks its last token unless that is supervised. A record's row has them all.
    if isinstance(dataset, RecordDataset):
        row = dataset.table[dataset.rows[index]]
        last_of_side = dict(zip(row.sides, row.ids, strict=True))  # A chat's last sequence has all its turns.
        sequences = list(last_of_side.values())
    else:
        sequences = _sequences(sample)
    names = ("text", "rejected") if sample.source is None else ("source", "text")
    return {name: text_of(ids, tokenizer) for name, ids in zip(names, sequences, strict=False)}


def _sequences(sample: Sample) -> list[np.ndarray]:
    labels = main_term(sample.labels)
    if sample.source is not None:
        return [sample.source, labels[labels != NO_LABEL]]
    if sample.token_types is not None:  # BERT predicts each hidden token in its own place.
        return [np.where(labels == NO_LABEL, sample.tokens, labels)]
    return [sample.tokens if labels[-1] == NO_LABEL else np.append(sample.tokens, labels[-1])]
