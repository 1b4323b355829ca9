"""The file of generated answers, under NeMo's name and with its keys."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from isotron.training.predictions import Prediction
from isotron.training.sample_rows import place_of, write_rows


def predictions_path(prefix: str | Path, split: str, dataset_name: str) -> Path:
    name = re.sub(r"[\s/:]", "_", dataset_name)
    return Path(f"{prefix}_{split}_{name}_inputs_preds_labels.jsonl").expanduser()


def write_predictions(path: Path, predictions: Sequence[Prediction], metadata: Mapping[str, Mapping[str, Any]]) -> None:
    """As in NeMo, a row also has those of its record's fields that made no part of the sample."""
    rows = []
    for each in predictions:
        row = {"input": each.input, "pred": each.pred, "label": each.label, **place_of(each.origin)}
        rows.append(row | {key: value for key, value in metadata.get(each.origin, {}).items() if key not in row})
    write_rows(path, rows)
