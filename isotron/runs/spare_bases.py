"""Keeps the weights that one run or its adapters need from another, which may prune or replace them."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from isotron.configs.paths import place_of
from isotron.convert.saved_model import CONFIG_FILE, Base, Description
from isotron.convert.source import open_any
from isotron.convert.spares import keep_spare, run_of, spare_folder
from isotron.errors import IsotronError
from isotron.runs.earlier_run import INPUTS_FILE

logger = logging.getLogger("isotron")


def keep_spares(bases: Iterable[Base]) -> None:
    for base in bases:
        try:
            if spare := keep_spare(Path(base.path), base.fingerprint):
                logger.info(f"{base.path} is kept as {spare}, in case its own run continues and deletes it.")
        except OSError as error:
            logger.warning(
                f"{base.path} will be needed, and its run may delete or replace it. It cannot be kept as "
                f"{spare_folder(Path(base.path), base.fingerprint)}: {error.strerror or error}. "
                "To be safe, train on a copy of it."
            )


def unkept_bases(folder: Path) -> Iterator[Base]:
    """Find the weights in a run folder on which Isotron 0.1, which kept no spares, trained adapters beside it."""
    folder = Path(place_of(folder))
    for other in folder.parent.glob("*/"):
        with suppress(OSError, IsotronError):  # Anything may lie beside a run.
            if (other / INPUTS_FILE).exists():
                continue
            for config in [*other.glob(f"model/{CONFIG_FILE}"), *other.glob(f"checkpoints/step-*/{CONFIG_FILE}")][:1]:
                for base in Description.read(config.parent).bases.values():
                    for place in map(place_of, base.places_from(config.parent)):
                        is_ours = run_of(Path(place)) == folder and Path(place).exists()
                        if is_ours and open_any(place, "base.path").fingerprint == base.fingerprint:
                            yield Base(place, base.fingerprint)
