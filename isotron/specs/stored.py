"""Opens a stored model of any kind from its path alone, without building its network."""

from typing import Any

import torch

from isotron.configs.job import parse_model_alone
from isotron.configs.peft import is_adapter
from isotron.convert.location import PATH_KEY
from isotron.convert.saved_model import WHOLE, part_of
from isotron.convert.source import ModelSource, open_any
from isotron.convert.stored import OUTPUT_LAYER, WORD_EMBEDDINGS, has_vocabulary_rows, require_shape
from isotron.convert.tensors import StoredTensors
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
    """List a stored model's weights in fp32, with any adapters merged or left out.

    Names and shapes come from the files, since building the network takes seconds of imports. Only the embeddings
    and a classifier are compared with the config here. Whatever loads the weights later checks the others.
    """
    source, architecture = spec.source, spec.architecture
    assert source is not None
    read = source.weights() if merged else source.unmerged_weights()
    width = next(iter(architecture.stacks().values())).hidden_size
    expected = {WORD_EMBEDDINGS: torch.Size([architecture.vocab_size, width])}
    # The base of adapters may have heads that the adapted model does not.
    has_head = {
        **dict.fromkeys(("lm_head", "output_layer"), architecture.predicts_tokens),
        "binary_head": getattr(architecture, "bert_binary_head", False),
        "pooler": getattr(architecture, "has_pooler", False),
        "classifier": spec.task.head is not None and spec.task.head.name == "classifier",
    }
    shapes = {name: shape for name, shape in _stored_shapes(source).items() if has_head.get(name.split(".")[0], True)}
    if architecture.predicts_tokens and not architecture.has_tied_output:
        expected[OUTPUT_LAYER] = expected[WORD_EMBEDDINGS]
    if has_head["classifier"] and (head := getattr(architecture, "head", None)):
        expected["classifier.weight"] = torch.Size([len(head.labels), width])
    weights = {}
    for name, shape in (shapes | expected).items():
        if has_vocabulary_rows(name):  # A checkpoint may have padded the vocabulary.
            shape = torch.Size([architecture.vocab_size, *shape[1:]])
        weights[name] = read(name, shape).to(torch.float32)
        require_shape(name, weights[name], shape)
    return StoredTensors(source.path, weights)


def _stored_shapes(source: ModelSource[Any]) -> dict[str, torch.Size]:
    inherited = {
        name: shape
        for part, base in source.bases.items()
        for name, shape in _stored_shapes(base).items()
        if part in (WHOLE, part_of(name))
    }
    return inherited | {name: tensor.shape for name, tensor in source.own_tensors.items() if not is_adapter(name)}
