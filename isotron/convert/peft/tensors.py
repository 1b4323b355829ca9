"""Reads the tensors of peft's file, and applies them to the base's weights as peft's forward pass does."""

import re
from dataclasses import dataclass, field
from typing import Any

from isotron.convert.adapters import Adapter, merged, with_magnitudes
from isotron.convert.hf.source import HuggingFaceSource
from isotron.convert.lazy import LazyTensor
from isotron.convert.location import Location
from isotron.convert.peft import experts
from isotron.convert.peft.settings import ADAPTER_FILES, PREFIX, PeftSettings
from isotron.convert.peft.token_rows import ROWS_SUFFIX, TrainedRows, read_rows
from isotron.convert.tensors import open_tensors, require_weights
from isotron.errors import IsotronError, first_few

_MATRIX = re.compile(r"(?P<module>.*)\.(lora_A\.weight|(?P<of_embeddings>lora_embedding_A))")
_ON_SINGLE_EXPERTS = re.compile(r"\.experts\.(?!(base_layer\.)?lora_[AB]\.weight)")
_WRAPPER = re.compile(r"((\.token_adapter)?\.base_layer|\.modules_to_save|\.original_module)\.")


@dataclass
class PeftTensors:
    """The content of peft's file, by the names that the base's rules have for the weights."""

    adapters: dict[str, Adapter] = field(default_factory=dict)
    magnitudes: dict[str, tuple[LazyTensor, int]] = field(default_factory=dict)
    """DoRA's norms, each with the dimension of the weight that it has an entry for."""
    trained_rows: dict[str, TrainedRows] = field(default_factory=dict)
    copies: dict[str, LazyTensor] = field(default_factory=dict)
    """The weights of `modules_to_save`. peft trains copies of those modules, which are tied to nothing."""
    in_place: dict[str, LazyTensor] = field(default_factory=dict)
    """The weights that peft loads into the base itself, such as biases and resized embeddings."""

    @classmethod
    def read(cls, location: Location, settings: PeftSettings, base: HuggingFaceSource[Any]) -> "PeftTensors":
        left = _open(location)
        tensors = cls()
        for key in list(left):
            if key.endswith(ROWS_SUFFIX):
                module = key.removesuffix(ROWS_SUFFIX)
                rows = read_rows(module, left.pop(key), settings.values.get("trainable_token_indices"), location.name)
                tensors.trained_rows[base.family.renamed(f"{module}.weight")] = rows
            elif matrix := _MATRIX.fullmatch(key):
                module, of_embeddings = matrix["module"], bool(matrix["of_embeddings"])
                a, b = left.pop(key), _take(left, re.sub(r"A(\.weight)?$", r"B\1", key), location)
                if wrapper := experts.EXPERTS_MODULE.fullmatch(module):
                    tensors.adapters |= _on_experts(wrapper, a, b, settings, base, location)
                    continue
                weight = f"{module}.weight"
                name = base.family.renamed(weight)
                scale = settings.scale(weight if settings.targets_parameter(weight) else module, a.shape[0])
                tensors.adapters[name] = Adapter(b.t(), a.t(), scale) if of_embeddings else Adapter(a, b, scale)
                if settings.values.get("use_dora"):
                    tensors.magnitudes[name] = _take(left, f"{module}.lora_magnitude_vector", location), of_embeddings
        for key, tensor in left.items():
            is_copy = ".original_module." not in key and settings.saves_copy_of(key)
            (tensors.copies if is_copy else tensors.in_place)[base.family.renamed(_WRAPPER.sub(".", key))] = tensor
        return tensors

    @property
    def whole(self) -> dict[str, LazyTensor]:
        """The weights that replace the base's."""
        return self.in_place | self.copies

    def merged_into(self, weight: LazyTensor, name: str, is_transposed: bool = False) -> LazyTensor:
        """Merge the adapter of that name into `weight`, if there is one. GPT-2 stores its matrices transposed."""
        if name not in self.adapters:
            return weight
        weight = merged(weight.t() if is_transposed else weight, self.adapters[name], name)
        if name in self.magnitudes:
            weight = with_magnitudes(weight, *self.magnitudes[name], name)
        return weight.t() if is_transposed else weight


def _open(location: Location) -> dict[str, LazyTensor]:
    stored = open_tensors(require_weights(location, ADAPTER_FILES))
    if on_experts := sorted(filter(_ON_SINGLE_EXPERTS.search, stored)):
        raise IsotronError(
            f"{location.name} changes experts, but not through target_parameters: {first_few(on_experts)}. "
            "Merge the adapters with peft's merge_and_unload."
        )
    # Some versions of peft put ".weight" after the name of DoRA's vector.
    names = {key: key.removeprefix(PREFIX).replace("magnitude_vector.weight", "magnitude_vector") for key in stored}
    return {names[key]: tensor for key, tensor in stored.items()}


def _take(left: dict[str, LazyTensor], key: str, location: Location) -> LazyTensor:
    if key not in left:
        raise IsotronError(f"{require_weights(location, ADAPTER_FILES)} lacks {PREFIX}{key}. Save the adapters again.")
    return left.pop(key)


def _on_experts(
    wrapper: re.Match[str],
    a: LazyTensor,
    b: LazyTensor,
    settings: PeftSettings,
    base: HuggingFaceSource[Any],
    location: Location,
) -> dict[str, Adapter]:
    """Return the adapters of a stack of experts under the name of the first expert's first projection."""
    module, is_inner = wrapper["module"], bool(wrapper["is_inner"])
    parameters = [f"{module}.{name}" for name in experts.PARAMETERS.values()]
    targeted = list(filter(settings.targets_parameter, parameters))
    count = getattr(base.architecture, "num_moe_experts", None)
    if not count or len(targeted) < 1 + is_inner or a.shape[0] % count or a.shape[0] != b.shape[-1]:
        raise IsotronError(
            f"The adapters of {location.name} on {module} do not fit its target_parameters and its base."
        )
    parameter = targeted[0 if is_inner else -1]
    a, b = experts.as_stacks(a, b, count)
    first, *_ = base.family.as_in_rules({parameter: b})
    return {first: Adapter(a, b, settings.scale(parameter, a.shape[1]))}
