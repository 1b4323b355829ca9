"""Keeps a copy of the adapters' base model if it belongs to another run, which may prune or replace it."""

import logging
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from isotron.convert.checkpoint.manifest import is_checkpoint
from isotron.convert.saved_model import Base, spare_folder
from isotron.training.stored_run import CONFIG_FILE

logger = logging.getLogger("isotron")


def keep_spares(bases: Iterable[Base]) -> None:
    """Hard-link or copy each base that is in a run folder to a `base-*` folder beside it, which no run deletes."""
    for base in bases:
        folder = Path(base.path)
        spare = spare_folder(folder, base.fingerprint)
        if not _belongs_to_a_run(folder) or spare.exists():
            continue
        try:
            _link_folder(folder, spare)
        except OSError as error:
            if not spare.exists():  # Another job of a sweep may have been first.
                logger.warning(
                    f"The adapters will need {folder}, which its run may delete or replace. It cannot be kept as "
                    f"{spare}: {error.strerror or error}. To be safe, train on a copy of it."
                )
        else:
            logger.info(f"The adapters' base is kept as {spare}, in case its own run continues and deletes it.")


def _belongs_to_a_run(folder: Path) -> bool:
    if is_checkpoint(folder):
        return folder.name.startswith("step-") and (folder.parent.parent / CONFIG_FILE).exists()
    return folder.name == "model" and (folder.parent / CONFIG_FILE).exists()


def _link_folder(folder: Path, spare: Path) -> None:
    """Make `spare` appear whole, with hard links to the files of `folder`."""
    with tempfile.TemporaryDirectory(prefix=".base-", dir=spare.parent) as scratch:
        draft = shutil.copytree(folder, Path(scratch, spare.name), copy_function=_link_or_copy)
        draft.rename(spare)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # The file system has no hard links, or the file is another user's.
        shutil.copy2(source, target)
