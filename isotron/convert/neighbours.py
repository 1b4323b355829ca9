"""Finds a model or a tokenizer that another library's files name. The name was written on another machine."""

import re
from contextlib import suppress
from pathlib import Path, PurePosixPath

from isotron.convert.notices import warn_once
from isotron.data.text.tokenizer import HUB_SCHEME
from isotron.hub import cached_in_an_outage

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def locate_neighbour(recorded: str, of: Path, revision: str | None = None) -> str | None:
    """Where it was, or on the Hub if it is named so, or under the same file name in or beside the model `of`."""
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
    with suppress(OSError, ValueError):  # It may not exist, or lie in another user's home.
        return not place.samefile(model)
    return False
