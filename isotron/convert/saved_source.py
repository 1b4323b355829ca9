"""Opens Isotron's own saved models and checkpoints."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from isotron.convert.checkpoint.chunks import open_chunks
from isotron.convert.checkpoint.manifest import Manifest, checksums
from isotron.convert.location import Location
from isotron.convert.peft.source import PeftSource, model_beside
from isotron.convert.precision import Precision
from isotron.convert.saved_model import CONFIG_FILE, PART_KINDS, WEIGHTS_FILE, WHOLE, Base, Description
from isotron.convert.spares import keep_spare, kept_copies
from isotron.convert.stored import A, Opener, Source, fingerprint_of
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
        return bool(self.description.bases)  # Do not open them: the caller may name other places.

    @property
    def precision(self) -> Precision:
        return self.description.precision

    def open_reference(self, reference: Base) -> Source[Any]:
        """Open the reference model that this one was trained against."""
        found = self._find(reference, self.description.kind, "reference.path")
        if isinstance(found, str):
            raise IsotronError(
                f"{self.name} was trained against the reference {reference.path}. {found}\n"
                "Put that model back, or name the reference in model.reference_path."
            )
        return found

    def _open_base(self, part: str, base: Base) -> Source[Any]:
        key = "base.path" if part == WHOLE else f"parts.{part}.path"
        found = self._find(base, PART_KINDS.get(part, self.description.kind), key)
        if not isinstance(found, str) and found.fingerprint == self.fingerprint:
            found = "It is a copy of these adapters."
        if isinstance(found, str):
            raise IsotronError(
                f"{self.name} holds only adapters for the model {base.path}. {found}\n"
                f"Put that model back, or give its new place as {key} in {self.path / CONFIG_FILE}."
            )
        with suppress(OSError):  # The run that trained the adapters may have kept no spare.
            keep_spare(Path(found.location.lasting_name), base.fingerprint, may_copy=False)
        return found

    def _find(self, recorded: Base, kind: str, key: str) -> Source[Any] | str:
        """Open a recorded model beside this one or where it was, or else say why that fails."""
        problem = "it does not exist"
        places = recorded.places_from(self.path)
        copies = [str(copy) for place in places for copy in kept_copies(Path(place), recorded.fingerprint)]
        for name in [*places, *copies]:
            try:
                source = self._open_other(name, kind, key)
            except IsotronError as error:
                problem = str(error)
                continue
            if source.fingerprint == recorded.fingerprint:
                return source
            # A folder with a whole model and peft's adapters holds two models, and either may be meant.
            beside = model_beside(source.location) if isinstance(source, PeftSource) else None
            if beside and beside.fingerprint == recorded.fingerprint:
                return beside
            problem = "Its weights have changed since."
        return problem


class CheckpointSource(SavedSource[A]):
    """A checkpoint opened as a model. Only its weights, its config and its tokenizer are read."""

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
