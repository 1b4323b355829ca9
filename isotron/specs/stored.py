"""Opens a stored model of any kind from its path alone, without building its network."""

from typing import Any

import torch

from isotron.configs.job import parse_model_alone
from isotron.configs.peft import is_adapter
from isotron.configs.vision import NevaArchitecture
from isotron.convert.hf.architectures.vision import tower_shapes
from isotron.convert.location import PATH_KEY
from isotron.convert.saved_model import WHOLE, part_of
from isotron.convert.source import ModelSource, open_any
from isotron.convert.stored import require_shape
from isotron.convert.tensors import StoredTensors
from isotron.convert.weight_shapes import Shapes, weight_shapes
from isotron.errors import IsotronError
from isotron.specs.base import ModelSpec
from isotron.specs.kinds import SPECS


def open_whole(name: str) -> ModelSource[Any]:
    """Open a stored model of any kind that has a spec. A vision tower alone has none."""
    source = open_any(name, PATH_KEY)
    if (kind := source.description.kind) not in SPECS:
        raise IsotronError(f"{name} holds a {kind} model. Give a whole {', '.join(SPECS)} model.")
    return source


def stored_spec(name: str) -> ModelSpec[Any]:
    """Make the spec of a stored model, without reading its weights."""
    source = open_whole(name)
    spec_class = SPECS[source.description.kind]
    values = {"restore_from_path": name}
    return spec_class(parse_model_alone(values, spec_class.recipe_for(values)), source=source)


def stored_weights(spec: ModelSpec[Any], *, merged: bool = True) -> StoredTensors:
    """List a stored model's weights in fp32, with any adapters merged or left out. Each must fit the config."""
    source = spec.source
    assert source is not None
    read = source.weights() if merged else source.unmerged_weights()
    weights = {}
    for name, shape in _expected_shapes(spec, source).items():
        weights[name] = read(name, torch.Size(shape)).to(torch.float32)
        require_shape(name, weights[name], torch.Size(shape))
    return StoredTensors(source.path, weights)


def _expected_shapes(spec: ModelSpec[Any], source: ModelSource[Any]) -> Shapes:
    architecture = spec.architecture
    shapes = weight_shapes(architecture)
    if head := spec.task.head:
        shapes |= {name: weight.shape for name, weight in head(architecture).named_parameters(head.name)}
    if isinstance(architecture, NevaArchitecture):
        shapes |= {f"vision_tower.{name}": shape for name, shape in tower_shapes(architecture.vision).items()}
    # Only the network knows the weights of other token mixers, so they are taken as they are stored.
    types = enumerate(getattr(architecture, "layer_types", None) or ())
    mixers = tuple(f"decoder.layers.{index}.self_attention." for index, kind in types if kind != "attention")
    return shapes | {name: shape for name, shape in _stored_shapes(source).items() if name.startswith(mixers)}


def _stored_shapes(source: ModelSource[Any]) -> dict[str, torch.Size]:
    inherited = {
        name: shape
        for part, base in source.bases.items()
        for name, shape in _stored_shapes(base).items()
        if part in (WHOLE, part_of(name))
    }
    return inherited | {name: tensor.shape for name, tensor in source.own_tensors.items() if not is_adapter(name)}
