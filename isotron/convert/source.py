"""Finds whatever `restore_from_path` names, and opens it by its format."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from isotron.convert.checkpoint.manifest import is_checkpoint
from isotron.convert.folders import WHOLE_COPY
from isotron.convert.hf.sentence_transformers import MODULES_FILE
from isotron.convert.hf.source import HuggingFaceSource
from isotron.convert.location import locate
from isotron.convert.nemo.archive import is_archive
from isotron.convert.nemo.source import NemoSource
from isotron.convert.peft.settings import ADAPTER_CONFIG
from isotron.convert.peft.source import PeftSource
from isotron.convert.saved_model import CONFIG_FILE
from isotron.convert.saved_source import CheckpointSource, SavedSource
from isotron.convert.stored import A, Source, has_vocabulary_rows
from isotron.data.text.tokenizer import HUB_SCHEME
from isotron.errors import IsotronError

__all__ = ["Source", "has_vocabulary_rows", "open_any", "open_source"]


Bases = Mapping[str, Source[Any]]


def open_source(
    name: str, kind: str, schema: type[A], key: str = "model.restore_from_path", bases: Bases | None = None
) -> Source[A]:
    """Open a model of one `kind`. `bases` replace those that NeMo's or peft's adapters name, often on other hosts."""
    source = _open_kind(name, kind, key, bases)
    architecture = source.architecture  # A config that cannot be built is reported now.
    assert isinstance(architecture, schema)
    return source


def open_any(name: str, key: str, bases: Bases | None = None, needed_by: tuple[str, ...] = ()) -> Source[Any]:
    """Open a model of any kind. `needed_by` lists the models that led here, each naming the next as its base."""
    location = locate(name)
    path = location.path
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
    if (path / "config.json").exists():
        return HuggingFaceSource(location)
    raise IsotronError(f"Cannot restore a model from {name}: {_why_not(name, path, key)}")


def _open_kind(
    name: str, kind: str | None, key: str, bases: Bases | None = None, needed_by: tuple[str, ...] = ()
) -> Source[Any]:
    source = open_any(name, key, bases, needed_by)
    if kind not in (None, source.description.kind):
        raise IsotronError(f"{name} holds a {source.description.kind} model, but a {kind} model is needed here.")
    return source


def _why_not(name: str, path: Path, key: str) -> str:
    if (path / WHOLE_COPY).exists():
        return f"it was not written to the end. The whole model is {Path(name) / WHOLE_COPY}."
    if (path / MODULES_FILE).exists():
        return f"it has no config.json beside its {MODULES_FILE}. Save it again with a recent sentence-transformers."
    if name.startswith(HUB_SCHEME):
        return f"no model is there. For an archive, name its file too: {HUB_SCHEME}org/name/file.nemo."
    if not path.exists() and path.name.startswith("step-") and (spares := sorted(path.parent.glob("base-*"))):
        kept = " or ".join(map(str, spares))
        return f"it does not exist ({key}), but may be kept in {kept}. Name that folder instead."
    if not path.exists():
        could_be_on_hub = len(Path(name).parts) == 2 and not Path(name).is_absolute() and path.suffix != ".nemo"
        return f"it does not exist ({key})." + f" For the Hugging Face Hub, write {HUB_SCHEME}{name}." * could_be_on_hub
    if path.suffix == ".ckpt" or (path / "common.pt").exists():
        return "it is a NeMo training checkpoint. Make an archive of it with NeMo's megatron_ckpt_to_nemo.py."
    if (path / "context" / "io.json").exists():
        return "it is in NeMo 2's format, whose config is a program. Export it to Hugging Face with NeMo."
    if (path / "model" / CONFIG_FILE).exists():
        return f"it is a run folder. Its model is {Path(name) / 'model'}."
    return f"it should be a folder with Isotron's {CONFIG_FILE} or Hugging Face's config.json, or a .nemo archive."
