"""Finds the files of a named model or tokenizer, on disk or on the Hugging Face Hub."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

from isotron.convert.checkpoint.manifest import MANIFEST
from isotron.data.text.tokenizer import HUB_SCHEME
from isotron.errors import IsotronError, first_line, warn_once
from isotron.hub import download

CONFIG_FILE = "model_config.yaml"
ADAPTER_CONFIG = "adapter_config.json"
MODULES_FILE = "modules.json"
WHOLE_COPY = ".isotron-whole"
"""The subfolder that holds the new model while its files are moved into a folder that cannot be renamed."""
ARCHIVE_SUFFIXES = (".nemo", ".tar", ".tgz", ".gz")
PATH_KEY = "the model's path"
"""The words that errors use in place of a config key, for a model that is a command's argument."""

_FORMAT_FILES = (MANIFEST, CONFIG_FILE, ADAPTER_CONFIG, "config.json")
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.yaml"]
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


@dataclass(frozen=True)
class Location:
    name: str
    """The name as the user wrote it."""
    path: Path
    lasting_name: str
    """An absolute path, or a name on the Hub with its commit."""
    download: Callable[[list[str]], object] | None = None
    """Fetches the files that match some patterns, if the model is on the Hub."""

    def with_files(self, *patterns: str) -> Path:
        if self.download:
            self.download(list(patterns))
        return self.path

    def require_model(self, key: str) -> None:
        """Raise unless the path has a model in some format. `key` is the config key that named it."""
        path = self.path
        is_archive = path.suffix in ARCHIVE_SUFFIXES and path.is_file()
        if not is_archive and not any((path / name).exists() for name in _FORMAT_FILES):
            raise IsotronError(f"Cannot restore a model from {self.name}: {_why_not(self.name, path, key)}")


def locate(name: str) -> Location:
    """Find a path, or download the small files of `hf://org/name`."""
    if not name.startswith(HUB_SCHEME):
        path = Path(name).expanduser().absolute()
        return Location(name, path, str(path.resolve()))
    address, at, revision = name.partition("@")
    repository, file = address, ""
    if address.endswith(".nemo") and len(parts := address.removeprefix(HUB_SCHEME).split("/", 2)) == 3:
        file = parts[2]
        repository = address.removesuffix(f"/{file}")
    folder = _download(repository + at + revision, [file] if file else _SMALL_FILES)
    commit = folder.name  # The cache names a snapshot after its commit.
    fetch = None if file else partial(_download, f"{repository}@{commit}")
    return Location(name, folder / file, f"{address}@{commit}", fetch)


def require_local_model(name: str, key: str = PATH_KEY) -> None:
    """Check a model's path without importing torch. A name on the Hub is checked when it is opened."""
    if not name.startswith(HUB_SCHEME):
        locate(name).require_model(key)


def locate_neighbour(recorded: str, of: Path, revision: str | None = None) -> str | None:
    """Find a model or a tokenizer that the files of the model `of` name, possibly by a path on another machine.

    Look at that path, then on the Hub if it could be a name there, then for the same file name in or beside `of`.
    """
    file_name = PurePosixPath(recorded).name
    if not file_name:
        return None
    if _is_another(Path(recorded), of):
        return recorded
    beside = next((place for place in (of / file_name, of.parent / file_name) if _is_another(place, of)), None)
    is_hub_name = _HUB_NAME.fullmatch(recorded) and not recorded.endswith(".nemo")
    if is_hub_name and (beside is None or _is_on_hub(recorded, revision)):
        return HUB_SCHEME + recorded + (f"@{revision}" if revision else "")
    if beside is None:
        return None
    warn_once(f"{of} names {recorded}, which is not there. {beside} is taken for it.")
    return str(beside)


def _is_on_hub(name: str, revision: str | None) -> bool:
    with suppress(Exception):  # The Hub's errors and its HTTP client's share no base.
        return bool(download(name, revision, ["config.json"]))
    return False


def _is_another(place: Path, model: Path) -> bool:
    with suppress(OSError, ValueError):  # It may not exist, or be in another user's home.
        return not place.samefile(model)
    return False


def _download(name: str, patterns: list[str]) -> Path:
    repository, _, revision = name.removeprefix(HUB_SCHEME).partition("@")
    try:
        return download(repository, revision or None, patterns)
    except Exception as error:  # The Hub's errors, its HTTP client's and the file system's share no base.
        reason = first_line(error)
        raise IsotronError(
            f"Cannot download {name}: {reason}\nCheck the name and the connection. A gated model needs `hf auth login`."
        ) from error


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
