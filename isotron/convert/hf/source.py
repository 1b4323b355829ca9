"""Opens a Hugging Face folder."""

from functools import cached_property
from pathlib import Path
from typing import Any

from isotron.convert.hf.families import hugging_face_weights, read_hugging_face_config, transformers_config
from isotron.convert.hf.sentence_transformers import as_the_library_tokenizes
from isotron.convert.location import Location
from isotron.convert.saved_model import Description
from isotron.convert.stored import A, Source, fingerprint_of
from isotron.convert.tensors import StoredTensors, open_hugging_face, read_json
from isotron.data.text.tokenizer import Tokenizer
from isotron.errors import warn_once
from isotron.hashing import file_digest

_DROPOUT_FIELDS = {
    "hidden_dropout": ("resid_pdrop", "hidden_dropout_prob", "dropout_rate"),
    "attention_dropout": ("attn_pdrop", "attention_probs_dropout_prob", "dropout_rate", "attention_dropout"),
}


class HuggingFaceSource(Source[A]):
    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self.config = transformers_config(self.path)
        self.family, values, warnings = read_hugging_face_config(
            self.path, self.config, lambda: open_hugging_face(self._with_weights())
        )
        for warning in warnings:
            warn_once(warning)
        self.description = Description(self.family.kind, values)

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint_of(map(file_digest, sorted(self._with_weights().glob("model*.safetensors"))))

    @cached_property
    def own_tensors(self) -> StoredTensors:
        return hugging_face_weights(self._with_weights(), self.family, self.architecture)

    @property
    def generation_defaults(self) -> dict[str, Any]:
        """Older folders have them in config.json."""
        if defaults := super().generation_defaults:
            return defaults
        from transformers import GenerationConfig

        known = GenerationConfig().to_dict()
        config = read_json(self.path / "config.json")
        return {key: value for key, value in config.items() if key in known and value is not None}

    @property
    def dropout(self) -> dict[str, float]:
        config = read_json(self.path / "config.json")
        return {
            key: next((float(config[name]) for name in names if config.get(name) is not None), 0.0)
            for key, names in _DROPOUT_FIELDS.items()
            if any(name in config for name in names)
        }

    def tokenizer(self) -> Tokenizer:
        tokenizer = super().tokenizer()
        head = self.description.architecture.get("head")
        return as_the_library_tokenizes(self.path, tokenizer, head["task"]) if head else tokenizer

    def _with_weights(self) -> Path:
        return self.location.with_files("model*.safetensors")
