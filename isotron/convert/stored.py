"""The base class of every format of stored model. The config is read at once, and the weights only when needed."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, Generic, TypeVar

import torch

from isotron.configs.architecture import (
    BertArchitecture,
    EncoderDecoderArchitecture,
    GPTArchitecture,
    parse_architecture,
)
from isotron.configs.peft import TOKEN_ROWS, LoraConfig
from isotron.configs.section import Section
from isotron.configs.vision import NevaArchitecture, VisionArchitecture
from isotron.convert.adapters import Adapter, merged, with_token_rows
from isotron.convert.lazy import LazyTensor
from isotron.convert.location import Location
from isotron.convert.precision import Precision
from isotron.convert.saved_model import GENERATION_FILE, WHOLE, Base, Description, part_of
from isotron.convert.tensors import StoredTensors, read_json
from isotron.convert.vocabulary import resized
from isotron.data.text.tokenizer import Tokenizer, load_tokenizer
from isotron.errors import IsotronError

A = TypeVar("A", bound=Section)

WeightReader = Callable[[str, torch.Size], LazyTensor]
"""Returns a tensor, given its name and its expected shape."""
Opener = Callable[[str, str | None, str], "ModelSource[Any]"]
"""Opens another model, from its name, the kind that is needed, if any, and the key that named it."""

WORD_EMBEDDINGS = "embedding.word_embeddings.weight"
OUTPUT_LAYER = "output_layer.weight"

SCHEMAS: dict[str, Any] = {
    "gpt": GPTArchitecture,
    "bert": BertArchitecture,
    "t5": EncoderDecoderArchitecture,
    "neva": NevaArchitecture,
    "vision": VisionArchitecture,
}


class ModelSource(ABC, Generic[A]):
    """A stored model. The subclass of each format sets `description`, and defines `fingerprint` and `own_tensors`."""

    description: Description

    def __init__(self, location: Location) -> None:
        self.location = location
        self.name = location.name
        self.path = location.path

    @cached_property
    def architecture(self) -> A:
        schema = SCHEMAS[self.description.kind]
        return parse_architecture(schema, self.description.architecture, f"The model in {self.name} cannot be built")

    @property
    def lora(self) -> LoraConfig | None:
        values = self.description.lora
        return None if values is None else parse_architecture(LoraConfig, values, f"{self.name} has a bad lora section")

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A hash of the weights' files, in full, since two trainings of a model may differ in only a few rows."""

    @property
    @abstractmethod
    def own_tensors(self) -> StoredTensors:
        """The tensors that the model stores itself and does not leave to a base, under Isotron's names."""

    @property
    def bases(self) -> Mapping[str, "ModelSource[Any]"]:
        """The models that have its other weights: one whole model, or NeVA's parts."""
        return {}

    @property
    def has_bases(self) -> bool:
        return bool(self.bases)

    @property
    def generation_defaults(self) -> dict[str, Any]:
        """The content of transformers' generation_config.json."""
        path = self.path / GENERATION_FILE
        return read_json(path) if path.is_file() else {}

    @property
    def precision(self) -> Precision:
        """The dtype in which the model's weights, or its base's, are stored."""
        return next(iter(self.bases.values())).precision if self.bases else Precision.of(self.own_tensors)

    @property
    def dropout(self) -> dict[str, float]:
        """The `hidden_dropout` and `attention_dropout` that the model's config states, or else its base's."""
        return next((base.dropout for base in self.bases.values()), {})

    @property
    def stop_ids(self) -> list[int]:
        return listed_ids(self.generation_defaults.get("eos_token_id"))

    @property
    def has_tokenizer(self) -> bool:
        """False for weights that came without any tokenizer files."""
        return True

    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.path)

    def has_tensor(self, name: str) -> bool:
        """Tell whether the model or one of its bases stores a weight of that name."""
        return name in self.own_tensors or any(base.has_tensor(name) for base in self.bases.values())

    def as_base(self) -> Base:
        return Base(self.location.lasting_name, self.fingerprint)

    def weights(self) -> WeightReader:
        """Return the weights, with any adapters merged in."""
        own = self.own_tensors
        lora = self.lora
        unmerged = self.unmerged_weights()

        def weight(name: str, shape: torch.Size) -> LazyTensor:
            module = name.removesuffix(".weight")
            if lora and f"{module}.lora_a" in own:
                adapter = Adapter(own[f"{module}.lora_a"], own[f"{module}.lora_b"], lora.scale)
                return merged(unmerged(name, shape), adapter, name)
            if lora and module + TOKEN_ROWS in own:
                return with_token_rows(unmerged(name, shape), lora.trainable_tokens, own[module + TOKEN_ROWS], name)
            return unmerged(name, shape)

        return weight

    def resized_weights(self, vocab_size: int) -> WeightReader:
        """Return the weights for a vocabulary of that size. A tied output layer can be read under its own name."""
        read = self.weights()

        def weight(name: str, shape: torch.Size) -> LazyTensor:
            if not has_vocabulary_rows(name):
                return read(name, shape)
            own: Any = self.architecture
            is_copy = name == OUTPUT_LAYER and own.predicts_tokens and own.has_tied_output
            own_shape = torch.Size([own.vocab_size, *shape[1:]])
            tensor = read(WORD_EMBEDDINGS if is_copy else name, own_shape)
            require_shape(name, tensor, own_shape)
            return resized(tensor, vocab_size)

        return weight

    def unmerged_weights(self) -> WeightReader:
        own = self.own_tensors
        size = getattr(self.architecture, "vocab_size", 0)  # Adapters may have added tokens.
        base_weights = {part: base.resized_weights(size) for part, base in self.bases.items()}

        def weight(name: str, shape: torch.Size) -> LazyTensor:
            base = base_weights.get(WHOLE) or base_weights.get(part_of(name))
            return base(name, shape) if base and name not in own else own[name]

        return weight


def fingerprint_of(digests: Iterable[str]) -> str:
    """Combine hexadecimal digests into one fingerprint."""
    return hashlib.sha256(b"".join(map(bytes.fromhex, digests))).hexdigest()[:16]


def listed_ids(ids: Any) -> list[int]:
    """Read a setting of transformers that is one token id, a list of them, or None."""
    return [each for each in (ids if isinstance(ids, list) else [ids]) if isinstance(each, int)]


def has_vocabulary_rows(name: str) -> bool:
    return name.rpartition(".")[0].endswith(("word_embeddings", "output_layer"))


def require_shape(name: str, tensor: LazyTensor, shape: torch.Size) -> None:
    if tensor.shape != shape:
        raise IsotronError(
            f"The weight {name} has shape {tuple(tensor.shape)}, but the config makes it {tuple(shape)}. "
            "The config and the weights do not belong together."
        )
