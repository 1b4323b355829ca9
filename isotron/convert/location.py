"""Finds the files of a named model or tokenizer, on disk or on the Hugging Face Hub."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

from isotron.data.text.tokenizer import HUB_SCHEME
from isotron.errors import IsotronError, first_line, warn_once
from isotron.hub import cached_in_an_outage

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
    download = None if file else partial(_download, f"{repository}@{commit}")
    return Location(name, folder / file, f"{address}@{commit}", download)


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
    from huggingface_hub import snapshot_download

    with suppress(Exception), cached_in_an_outage(name):  # The Hub's errors and its HTTP client's share no base.
        return bool(snapshot_download(name, revision=revision, allow_patterns=["config.json"]))
    return False


def _is_another(place: Path, model: Path) -> bool:
    with suppress(OSError, ValueError):  # It may not exist, or be in another user's home.
        return not place.samefile(model)
    return False


def _download(name: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    repository, _, revision = name.removeprefix(HUB_SCHEME).partition("@")
    try:
        with cached_in_an_outage(repository):
            return Path(snapshot_download(repository, revision=revision or None, allow_patterns=patterns))
    except Exception as error:  # The Hub's errors, its HTTP client's and the file system's share no base.
        reason = first_line(error)
        raise IsotronError(
            f"Cannot download {name}: {reason}\nCheck the name and the connection. A gated model needs `hf auth login`."
        ) from error
