"""The interface through which a model that resumes a run learns where the run's input files are now."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from isotron.configs.model import ModelConfig
from isotron.convert.source import ModelSource


@dataclass(frozen=True)
class FoundInputs:
    config: ModelConfig
    """The config, with each file named by its current place."""
    places: Mapping[str, str] = field(default_factory=dict)
    """The real place of each name in the user's config that no longer leads to its file."""
    notes: Sequence[str] = ()
    only_for: Path | None = None
    """The run whose own earlier weights stand in for those that the user names. No new run may start from them."""
    checkpoint: ModelSource[Any] | None = None
    """The earlier run's checkpoint, if it stands in for starting weights that are gone."""
    identity: Mapping[str, Any] = field(default_factory=dict)
    """The entries of the run's identity that describe those lost weights."""


class InputFinder(Protocol):
    def find_inputs(self, config: ModelConfig, needs_start: bool) -> FoundInputs:
        """Find the run's files. `needs_start` says whether the model reads its starting weights even when resuming."""
