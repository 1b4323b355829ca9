"""Names of the form `hf://datasets/...`, and the files of the Hub that they match."""

import glob
import re
from dataclasses import dataclass
from pathlib import Path

from isotron.data.text.tokenizer import HUB_SCHEME
from isotron.errors import IsotronError, printable
from isotron.hub import cached_in_an_outage

_NAME = re.compile(
    r"hf://datasets/(?P<repository>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/\w+|[^/:]+))?"
    r"(?:/(?P<pattern>.+)|/|:(?:(?P<subset>[\w.-]+):)?(?P<split>[^:].*))?"
)


@dataclass(frozen=True)
class HubName:
    repository: str
    revision: str | None
    pattern: str | None
    """Of files in the repository. Without one, the name is of a whole data set."""
    subset: str | None
    split: str | None

    @classmethod
    def parse(cls, name: str, key: str) -> "HubName | None":
        """None for a local path."""
        if not name.startswith(HUB_SCHEME):
            return None
        parts = _NAME.fullmatch(name)
        if parts is None or ".." in (parts["pattern"] or "").split("/") or (parts["pattern"] or "").startswith("/"):
            raise IsotronError(
                f"{key}: {printable(name)} should be hf://datasets/ORG/NAME, perhaps with @REVISION, "
                "and then perhaps with :SPLIT, :SUBSET:SPLIT or /FILES."
            )
        return cls(**parts.groupdict())


def hub_files(name: str, key: str) -> list[str] | None:
    """Their copies in the Hub's cache, which also serves without a connection. None if `name` is not of files there."""
    parts = HubName.parse(name, key)
    if parts is None or parts.pattern is None:
        return None
    from huggingface_hub import snapshot_download

    # In the library's patterns a star crosses folders, so the glob below has the last word.
    wanted = [parts.pattern.replace("**/", "*"), glob.escape(parts.pattern)]
    try:
        with cached_in_an_outage(parts.repository, "dataset"):
            folder = snapshot_download(
                parts.repository, repo_type="dataset", revision=parts.revision, allow_patterns=wanted
            )
    except Exception as error:  # The Hub's errors, its HTTP client's and the file system's share no base.
        raise hub_error(name, key, error) from error
    if (exact := Path(folder, parts.pattern)).is_file():
        return [str(exact)]
    matches = (Path(folder, each) for each in glob.glob(parts.pattern, root_dir=folder, recursive=True))  # noqa: PTH207
    if files := sorted(str(path) for path in matches if path.is_file()):
        return files
    raise IsotronError(f"{key}: no file matches {printable(name)}. For the files of a folder, end the name in /*.")


def hub_error(name: str, key: str, error: Exception) -> IsotronError:
    reasons = (" ".join(str(each).split()) or type(each).__name__ for each in (error, error.__cause__) if each)
    return IsotronError(
        f"{key}: cannot load {printable(name)}: {': '.join(reasons)[:600]}\n"
        "Check the name and the connection. A gated data set needs `hf auth login`."
    )
