"""The stored models that a config may name beside its own: adapters to go on from, and a reference."""

from collections.abc import Mapping
from typing import Any, TypeVar

from isotron.configs.architecture import Architecture
from isotron.configs.architecture.comparison import differences
from isotron.configs.peft import PeftConfig
from isotron.convert.saved_model import WHOLE
from isotron.convert.source import Source, open_source
from isotron.errors import IsotronError, raise_problems
from isotron.losses import Objective
from isotron.losses.objective import has_first_pass

A = TypeVar("A", bound=Architecture)

_ADAPTER_SHAPE = {
    "adapter_dim": "adapter_dim",
    "scale": "alpha / adapter_dim",
    "module_names": "the targets",
    "layer_selection": "layer_selection",
}


def open_adapters(peft: PeftConfig, bases: Mapping[str, Source[Any]], kind: str, architecture: A) -> Source[A] | None:
    """Those of `model.peft.restore_from_path`, which training goes on with."""
    if peft.restore_from_path is None:
        return None
    key = "model.peft.restore_from_path"
    if not bases:
        raise IsotronError(f"{key} needs the model that its adapters belong to, in model.restore_from_path.")
    adapters = open_source(peft.restore_from_path, kind, type(architecture), key, bases)
    if adapters.lora is None or not adapters.has_bases:
        raise IsotronError(f"{key}: {adapters.name} is a whole model, not a save of adapters.")
    problems = [
        f"They have {what} {getattr(adapters.lora, name)}, but model.peft.lora_tuning gives {getattr(peft.lora, name)}."
        for name, what in _ADAPTER_SHAPE.items()
        if getattr(adapters.lora, name) != getattr(peft.lora, name)
    ]
    for part, recorded in adapters.description.bases.items():  # Only our own saves know their bases' weights.
        if part not in bases:
            base_key = "model.restore_from_path" if part == WHOLE else f"model.mm_cfg.{part}.from_pretrained"
            problems.append(f"They were trained on {recorded.path}. Name that in {base_key}.")
        elif recorded.fingerprint != bases[part].fingerprint:
            problems.append(f"They were trained on {recorded.path}, and {bases[part].name} has other weights.")
    raise_problems(f"Cannot go on with the adapters in {adapters.name}", problems)
    return adapters


def open_reference(name: str | None, objective: Objective, kind: str, architecture: A) -> Source[A] | None:
    if name is None:
        return None
    if not has_first_pass(objective):
        raise IsotronError(f"model.reference_path is set, but {type(objective).__name__} has no use for a reference.")
    reference = open_source(name, kind, type(architecture), "model.reference_path")
    if keys := differences(architecture, reference.architecture):
        raise IsotronError(f"model.reference_path: {name} has another architecture than the model's {', '.join(keys)}.")
    return reference
