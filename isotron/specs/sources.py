"""Opens the reference model of an objective such as DPO: the one in the config, or the one that a save records."""

from dataclasses import replace
from typing import Any, TypeVar

from isotron.configs.architecture import Architecture
from isotron.configs.architecture.comparison import differences
from isotron.configs.model import ModelConfig
from isotron.convert.saved_model import WHOLE, RandomStart
from isotron.convert.source import SavedSource, Source, open_source
from isotron.errors import IsotronError
from isotron.losses import Objective
from isotron.losses.objective import has_first_pass

A = TypeVar("A", bound=Architecture)

_KEY = "model.reference_path"


def open_reference(name: str | None, objective: Objective, kind: str, architecture: A) -> Source[A] | None:
    """Open the model of `model.reference_path`, if that is set."""
    if name is None:
        return None
    if not has_first_pass(objective):
        raise IsotronError(f"{_KEY} is set, but {type(objective).__name__} has no use for a reference.")
    reference = open_source(name, kind, type(architecture), _KEY)
    if keys := differences(architecture, reference.architecture):
        raise IsotronError(f"{_KEY}: {name} has another architecture than the model's {', '.join(keys)}.")
    return reference


def recorded_reference(source: Source[Any] | None, adapters: Source[Any] | None) -> Source[Any] | RandomStart | None:
    """Open the reference that the restored model was trained against. For adapters that record none, it is the base."""
    trained = adapters or source
    base = source if adapters else None
    recorded = trained.description.reference if trained else None
    if isinstance(recorded, RandomStart):
        return recorded
    if recorded is not None:
        assert isinstance(trained, SavedSource)
        # The base that the config names may have moved since the adapters were saved.
        return base if base and base.fingerprint == recorded.fingerprint else trained.open_reference(recorded)
    if base is None and source is not None and source.lora is not None:
        return source.bases.get(WHOLE)
    return base


def as_it_started(config: ModelConfig, start: RandomStart) -> ModelConfig:
    """Set the keys of `config` that determine the random weights of `start`."""
    return replace(config, seed=start.seed, init_method_std=start.init_method_std)
