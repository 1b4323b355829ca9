"""Keeps spare copies of the weights in a run folder, which the run may prune or replace while others need them."""

import os
import shutil
import tempfile
from itertools import count
from pathlib import Path

from isotron.atomic import link_or_copy
from isotron.convert.folders import model_folder

_RUN_CONFIG = "config.yaml"
_EARLIER_MODEL = "earlier-model-"


def spare_folder(weights: Path, fingerprint: str) -> Path:
    return weights.parent / f"base-{fingerprint[:12]}"


def kept_copies(weights: Path, fingerprint: str) -> list[Path]:
    """List the folders that may have what `weights` once had: its spare, or else the earlier models of its run."""
    if os.path.isdir(spare := spare_folder(weights, fingerprint)):  # noqa: PTH112
        return [spare]
    return (
        sorted(weights.parent.glob(f"{_EARLIER_MODEL}*")) if weights.name == "model" and run_folder_of(weights) else []
    )


def run_folder_of(weights: Path) -> Path | None:
    """Return the run folder of which `weights` is a model or a checkpoint, if there is one."""
    if weights.name == "model" or weights.name.startswith(_EARLIER_MODEL):
        folder = weights.parent
    elif weights.name.startswith("step-"):
        folder = weights.parent.parent
    else:
        return None
    return folder if os.path.isfile(folder / _RUN_CONFIG) else None  # noqa: PTH113


def keep_spare(weights: Path, fingerprint: str, may_copy: bool = True) -> Path | None:
    """Hard-link a run's weights to a folder beside them that no run deletes. Return it if this call made it."""
    spare = spare_folder(weights, fingerprint)
    if run_folder_of(weights) is None or spare.exists():
        return None
    try:
        with tempfile.TemporaryDirectory(prefix=".base-", dir=spare.parent) as scratch:
            link = link_or_copy if may_copy else os.link
            return shutil.copytree(weights, Path(scratch, spare.name), copy_function=link).rename(spare)
    except OSError:
        if spare.exists():  # Another process was first.
            return None
        raise


def keep_earlier_model(model: Path) -> Path:
    """Keep a run's finished model beside it, under the next free number, before another takes its place."""
    names = (model.with_name(f"{_EARLIER_MODEL}{number}") for number in count(1))
    earlier = next(name for name in names if not name.exists())
    with model_folder(earlier) as draft:
        for path in model.iterdir():
            link_or_copy(path, draft / path.name)
    return earlier
