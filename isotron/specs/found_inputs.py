"""How a model that is about to resume a run learns where the files that the run began with are now."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from isotron.configs.model import ModelConfig
from isotron.convert.source import Source


@dataclass(frozen=True)
class FoundInputs:
    config: ModelConfig
    """It names each file where that is now."""
    places: Mapping[str, str] = field(default_factory=dict)
    """Where the user's names lead, for those that lead elsewhere than they say."""
    notes: Sequence[str] = ()
    only_for: Path | None = None
    """The run whose own earlier weights stand in for those that the user names. No new run may start from them."""
    checkpoint: Source[Any] | None = None
    """That run's checkpoint, if it stands in for starting weights that are gone."""
    identity: Mapping[str, Any] = field(default_factory=dict)
    """The entries of the run's identity that describe those lost weights."""


class InputFinder(Protocol):
    def find_inputs(self, config: ModelConfig, needs_start: bool) -> FoundInputs:
        """`needs_start` says whether the model reads its starting weights even when it resumes."""
