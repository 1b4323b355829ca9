"""Opens a Hugging Face folder."""

from functools import cached_property
from pathlib import Path
from typing import Any

from isotron.convert.hf.families import hugging_face_weights, read_hugging_face_config
from isotron.convert.hf.sentence_transformers import with_case_of
from isotron.convert.notices import warn_once
from isotron.convert.saved_model import Description
from isotron.convert.stored import A, Location, Source, fingerprint_of
from isotron.convert.tensors import StoredTensors, open_hugging_face, read_json
from isotron.data.text.tokenizer import Tokenizer
from isotron.hashing import file_digest


class HuggingFaceSource(Source[A]):
    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self.family, values, warnings = read_hugging_face_config(
            self.path, lambda: open_hugging_face(self._with_weights())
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

    def tokenizer(self) -> Tokenizer:
        tokenizer = super().tokenizer()
        has_head = self.description.architecture.get("head") is not None
        return with_case_of(self.path, tokenizer) if has_head else tokenizer

    def _with_weights(self) -> Path:
        return self.location.with_files("model*.safetensors")
