"""Opens Isotron's own saved models and checkpoints."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from isotron.convert.checkpoint.chunks import open_chunks
from isotron.convert.checkpoint.manifest import Manifest, checksums
from isotron.convert.saved_model import CONFIG_FILE, PART_KINDS, WEIGHTS_FILE, WHOLE, Base, Description
from isotron.convert.stored import A, Location, Opener, Source, Weights, fingerprint_of, without_padding
from isotron.convert.tensors import StoredTensors, open_tensors
from isotron.errors import IsotronError
from isotron.hashing import file_digest


class SavedSource(Source[A]):
    def __init__(self, location: Location, open_other: Opener) -> None:
        super().__init__(location)
        self.description = Description.read(self.path)
        self._open_other = open_other

    @cached_property
    def fingerprint(self) -> str:
        folder = self.location.with_files("model*.safetensors")
        return fingerprint_of(map(file_digest, sorted(folder.glob("model*.safetensors"))))

    @cached_property
    def own_tensors(self) -> StoredTensors:
        return open_tensors(self.location.with_files("model*.safetensors") / WEIGHTS_FILE)

    @cached_property
    def bases(self) -> Mapping[str, Source[Any]]:
        return {part: self._open_base(part, base) for part, base in self.description.bases.items()}

    @property
    def has_bases(self) -> bool:
        return bool(self.description.bases)  # They need not be where they were, if the caller names them.

    def _open_base(self, part: str, base: Base) -> Source[Any]:
        key = "base.path" if part == WHOLE else f"parts.{part}.path"
        problem = "it does not exist"
        for name in [*([str(self.path / base.relative_path)] if base.relative_path else []), base.path]:
            try:
                source = self._open_other(name, PART_KINDS.get(part, self.description.kind), key)
            except IsotronError as error:
                problem = str(error)
                continue
            if source.fingerprint == base.fingerprint != self.fingerprint:
                return source
            problem = "Its weights have changed since."
        raise IsotronError(
            f"{self.name} holds only adapters for the model {base.path}. {problem}\n"
            f"Put that model back, or give its new place as {key} in {self.path / CONFIG_FILE}."
        )


class CheckpointSource(SavedSource[A]):
    """Nothing of it is read but its weights, its config and its tokenizer."""

    @cached_property
    def fingerprint(self) -> str:
        files = Manifest.read(self.path).files
        return fingerprint_of(f"{files[name][1]:08x}" for name in sorted(files) if name.endswith(".distcp"))

    @cached_property
    def own_tensors(self) -> StoredTensors:
        folder = self.location.with_files("*")
        manifest = Manifest.read(folder)
        manifest.require_match(folder, checksums(folder, manifest.files))
        return open_chunks(folder, "weight")

    def unmerged_weights(self) -> Weights:
        weights = super().unmerged_weights()
        return lambda name, shape: without_padding(name, weights(name, shape), shape)
