"""Opens whatever `restore_from_path` names, by its format. Isotron's own saved models and checkpoints are read here."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from isotron.convert.checkpoint.manifest import Manifest, checksums, is_checkpoint
from isotron.convert.hf.source import HuggingFaceSource
from isotron.convert.location import ADAPTER_CONFIG, CONFIG_FILE, Location, locate
from isotron.convert.nemo.archive import is_archive
from isotron.convert.nemo.source import NemoSource
from isotron.convert.peft.source import PeftSource, model_beside
from isotron.convert.precision import Precision
from isotron.convert.saved_model import PART_KINDS, WEIGHTS_FILE, WHOLE, Base, Description
from isotron.convert.spares import keep_spare, kept_copies
from isotron.convert.stored import A, ModelSource, Opener, fingerprint_of
from isotron.convert.tensors import StoredTensors, open_tensors
from isotron.errors import IsotronError
from isotron.hashing import file_digest

Bases = Mapping[str, ModelSource[Any]]


def open_source(
    name: str, kind: str, schema: type[A], key: str = "model.restore_from_path", bases: Bases | None = None
) -> ModelSource[A]:
    """Open a model of one `kind`. `bases` replace those that NeMo's or peft's adapters name, often on other hosts."""
    source = _open_kind(name, kind, key, bases)
    architecture = source.architecture  # A config that cannot be built is reported now.
    assert isinstance(architecture, schema)
    return source


def open_any(name: str, key: str, bases: Bases | None = None, needed_by: tuple[str, ...] = ()) -> ModelSource[Any]:
    """Open a model of any kind. `needed_by` lists the models that led here, each naming the next as its base."""
    location = locate(name)
    path = location.path
    location.require_model(key)
    if location.lasting_name in needed_by:
        raise IsotronError(f"{name} cannot be its own base.")
    open_other = partial(_open_kind, needed_by=(*needed_by, location.lasting_name))
    if is_checkpoint(path):
        return CheckpointSource(location, open_other)
    if is_archive(path):
        return NemoSource(location, open_other, bases)
    if (path / CONFIG_FILE).exists():
        return SavedSource(location, open_other)
    if (path / ADAPTER_CONFIG).exists():
        return PeftSource(location, open_other, bases)
    return HuggingFaceSource(location)


def _open_kind(
    name: str, kind: str | None, key: str, bases: Bases | None = None, needed_by: tuple[str, ...] = ()
) -> ModelSource[Any]:
    source = open_any(name, key, bases, needed_by)
    if kind not in (None, source.description.kind):
        raise IsotronError(f"{name} holds a {source.description.kind} model, but a {kind} model is needed here.")
    return source


class SavedSource(ModelSource[A]):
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
    def bases(self) -> Mapping[str, ModelSource[Any]]:
        return {part: self._open_base(part, base) for part, base in self.description.bases.items()}

    @property
    def has_bases(self) -> bool:
        return bool(self.description.bases)  # Do not open them: the caller may name other places.

    @property
    def precision(self) -> Precision:
        return self.description.precision

    def open_reference(self, reference: Base) -> ModelSource[Any]:
        """Open the reference model that this one was trained against."""
        found = self._find(reference, self.description.kind, "reference.path")
        if isinstance(found, str):
            raise IsotronError(
                f"{self.name} was trained against the reference {reference.path}. {found}\n"
                "Put that model back, or name the reference in model.reference_path."
            )
        return found

    def _open_base(self, part: str, base: Base) -> ModelSource[Any]:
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

    def _find(self, recorded: Base, kind: str, key: str) -> ModelSource[Any] | str:
        """Open a recorded model beside this one or at its original path. Return the reason if that fails."""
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
        from isotron.convert.checkpoint.chunks import open_chunks  # torch's checkpoint package is slow to import.

        folder = self.location.with_files("*")
        manifest = Manifest.read(folder)
        manifest.require_match(folder, checksums(folder, manifest.files))
        return open_chunks(folder, "weight")
