"""Files with a row for each scored sample. Every rank makes the rows of its own samples, and the first writes all."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from isotron.atomic import written_aside
from isotron.data.batching.global_batch import GlobalBatch
from isotron.engine.step import Engine
from isotron.parallel.groups import gather_objects

K = TypeVar("K")
T = TypeVar("T")


def own_samples(batch: GlobalBatch, engine: Engine) -> list[int]:
    """Their numbers in the batch. The rank has built them already, and its context ranks share them out."""
    micro_batches = batch.micro_batches or engine.split(batch).micro_batches or ()
    numbers = [number for each in micro_batches for number in each.samples.tolist()]
    context = engine.groups.context
    return numbers[context.rank() :: context.size()]


def samples_to_answer(batch: GlobalBatch, engine: Engine) -> list[int]:
    """Ranks that share the experts out decode together, and so take the same samples."""
    if engine.groups.expert.size() == 1:
        return own_samples(batch, engine)
    copies = engine.groups.expert_replicas
    return list(range(copies.rank(), len(batch.samples), copies.size()))


def of_all_ranks(own: Mapping[K, T], engine: Engine) -> dict[K, T]:
    """Only the first rank gets them. Tensor and pipeline ranks have the same, so one speaks for them."""
    parts = gather_objects(own if engine.groups.model.rank() == 0 else {}, engine.groups.waiting)
    return {key: value for part in parts for key, value in part.items()}


def place_of(origin: str) -> dict[str, Any]:
    place = re.fullmatch(r"(.*):(\d+)(?: \(record (\d+)\))?", origin, re.DOTALL)
    if place is None:
        return {"sample": origin}
    return {"file": place[1], "line": int(place[2])} | ({"record": int(place[3])} if place[3] else {})


def write_rows(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with written_aside(path) as draft, draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(_line(row) for row in rows)


def _line(row: Mapping[str, Any]) -> str:
    """Any script stays readable. What a terminal would obey, or a reader take for a line's end, is escaped."""
    text = json.dumps(row, ensure_ascii=False, default=str)
    return re.sub(r"[\x7f-\x9f\u2028-\u202e\u2066-\u2069]", lambda found: f"\\u{ord(found[0]):04x}", text) + "\n"
