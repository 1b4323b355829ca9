"""Opens the stored models that a config names: the starting weights, adapters to continue, and a reference."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from isotron.configs.architecture import Architecture
from isotron.configs.architecture.comparison import differences
from isotron.configs.model import ModelConfig
from isotron.configs.paths import real_path
from isotron.configs.vision import NevaOptions
from isotron.convert.peft.source import PeftSource
from isotron.convert.saved_model import WHOLE, RandomStart
from isotron.convert.source import ModelSource, SavedSource, open_source
from isotron.errors import IsotronError, raise_problems
from isotron.losses import Objective
from isotron.losses.objective import has_first_pass

A = TypeVar("A", bound=Architecture)

_ADAPTERS_KEY = "model.peft.restore_from_path"
_REFERENCE_KEY = "model.reference_path"


def open_start(config: ModelConfig, kind: str, schema: type[A]) -> tuple[ModelConfig, ModelSource[A] | None]:
    """Open the starting weights. If the config names only adapters, fill in the bases that they record."""
    start, adapters = config.restore_from_path, config.peft.restore_from_path
    if not adapters or real_path(start or adapters) != real_path(adapters) or config.options.names_pretrained_parts:
        return config, None if start is None else open_source(start, kind, schema)
    bases = _open_adapters(adapters, kind, schema, None).bases
    if base := bases.get(WHOLE):
        return replace(config, restore_from_path=base.location.lasting_name), base
    assert isinstance(config.options, NevaOptions)
    parts = config.options.mm_cfg
    named: dict[str, Any] = {
        part: replace(getattr(parts, part), from_pretrained=source.location.lasting_name)
        for part, source in bases.items()
    }
    return replace(config, options=replace(config.options, mm_cfg=replace(parts, **named))), None


def open_adapters(name: str, bases: Mapping[str, ModelSource[Any]], kind: str, schema: type[A]) -> ModelSource[A]:
    """Open the adapters to continue training, and check that they were trained on `bases`."""
    adapters = _open_adapters(name, kind, schema, bases)
    problems = []
    for part, recorded in adapters.description.bases.items():  # Only our own saves know their bases' weights.
        if part not in bases:
            base_key = "model.restore_from_path" if part == WHOLE else f"model.mm_cfg.{part}.from_pretrained"
            problems.append(f"They were trained on {recorded.path}. Name that in {base_key}.")
        elif recorded.fingerprint != bases[part].fingerprint:
            problems.append(f"They were trained on {recorded.path}, and {bases[part].name} has other weights.")
    raise_problems(f"Cannot go on with the adapters in {adapters.name}", problems)
    return adapters


def _open_adapters(
    name: str, kind: str, schema: type[A], bases: Mapping[str, ModelSource[Any]] | None
) -> ModelSource[A]:
    adapters = open_source(name, kind, schema, _ADAPTERS_KEY, bases)
    if adapters.lora is None and isinstance(adapters, PeftSource):
        raise IsotronError(
            f"{_ADAPTERS_KEY}: {adapters.name} has no plain LoRA on its layers, and Isotron trains no DoRA or other "
            f"adapters further.\nTo go on from the merged model, set model.restore_from_path={adapters.name} instead. "
            "With model.peft.peft_scheme=lora, that trains new adapters."
        )
    if adapters.lora is None or not adapters.has_bases:
        raise IsotronError(f"{_ADAPTERS_KEY}: {adapters.name} is a whole model, not a save of adapters.")
    return adapters


def open_reference(
    name: str | None, objective: Objective, kind: str, architecture: A, starts: Sequence[ModelSource[Any]]
) -> ModelSource[A] | None:
    """Open the model of `model.reference_path`, if that is set. Like the `starts`, it may lack the new tokens."""
    if name is None:
        return None
    if not has_first_pass(objective):
        raise IsotronError(f"{_REFERENCE_KEY} is set, but {type(objective).__name__} has no use for a reference.")
    reference = open_source(name, kind, type(architecture), _REFERENCE_KEY)
    if (size := reference.architecture.vocab_size) in [start.architecture.vocab_size for start in starts]:
        architecture = replace(architecture, vocab_size=size)
    if keys := differences(architecture, reference.architecture):
        raise IsotronError(f"{_REFERENCE_KEY}: {name} has another architecture than the model's {', '.join(keys)}.")
    return reference


def recorded_reference(
    source: ModelSource[Any] | None, adapters: ModelSource[Any] | None
) -> ModelSource[Any] | RandomStart | None:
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
