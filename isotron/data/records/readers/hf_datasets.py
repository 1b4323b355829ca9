"""Reads Hugging Face data: `hf://datasets/...` names, and folders that the `datasets` library has saved."""

import glob
import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from isotron.data.records.readers.parquet import arrow_rows, class_names
from isotron.data.records.record import BadRecordError, Cell, errors_at, within_limits
from isotron.data.text.tokenizer import HUB_SCHEME
from isotron.errors import IsotronError, printable
from isotron.hub import cached_in_an_outage, download, without_loading_bars
from isotron.progress import progress_of

_BYTES_AT_ONCE = 2**26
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
    """A pattern for files in the repository, or None for the whole data set."""
    subset: str | None
    split: str | None

    @classmethod
    def parse(cls, name: str, key: str) -> "HubName | None":
        """Parse a name on the Hub. Return None for a local path."""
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
    """Download the matching files, or find them in the cache when offline. Return None if `name` is no pattern."""
    parts = HubName.parse(name, key)
    if parts is None or parts.pattern is None:
        return None
    # In the library's patterns a star also matches slashes, so the glob below narrows the result.
    wanted = [parts.pattern.replace("**/", "*"), glob.escape(parts.pattern)]
    try:
        folder = download(parts.repository, parts.revision, wanted, "dataset")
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


def is_saved_dataset(path: Path) -> bool:
    return any((path / marker).is_file() for marker in ("dataset_dict.json", "state.json"))


def from_hub(name: str, parts: HubName, default_split: str, key: str) -> tuple[str, Any]:
    """Load a split from the Hub. Return its full name and its rows."""
    name = name if parts.split else f"{name.rstrip('/')}:{default_split}"
    datasets = _library(name, key)
    address = f"hf://datasets/{parts.repository}"
    try:
        with cached_in_an_outage(parts.repository, "dataset"):
            # These are the three steps of `load_dataset`. Only the second has anything to wait for, and only once.
            with without_loading_bars(datasets):
                builder = datasets.load_dataset_builder(address, parts.subset, revision=parts.revision)
            builder.download_and_prepare()
            with without_loading_bars(datasets):
                return name, builder.as_dataset(parts.split or default_split, in_memory=False)
    except Exception as error:  # Each file format has its own builder, and each builder its own errors.
        if isinstance(error, ValueError) and any(word in str(error).lower() for word in ("split", "config")):
            reason = " ".join(str(error).partition("Example of usage")[0].split())
            advice = f"Write hf://datasets/{parts.repository}:SPLIT or :SUBSET:SPLIT."
            raise IsotronError(f"{key}: cannot load {printable(name)}: {reason}\n{advice}") from error
        raise hub_error(name, key, error) from error


def from_folder(path: Path, default_split: str, key: str) -> tuple[str, Any]:
    """Load a split from disk. Return its folder and its rows."""
    name = printable(path)
    datasets = _library(name, key)
    try:
        # The library mistakes a relative path that contains "::" or "://" for a URL.
        with without_loading_bars(datasets):
            saved = datasets.load_from_disk(str(path.absolute()), keep_in_memory=False)
    except Exception as error:  # JSON's, Arrow's and the file system's errors share no base.
        raise IsotronError(f"{key}: the datasets library cannot read {name}: {error}") from error
    if not isinstance(saved, dict):
        return name, saved
    if default_split not in saved:
        choices = " or ".join(printable(path / split) for split in saved)
        raise IsotronError(f"{key}: {name} has no split called {default_split}. Name {choices}.")
    return printable(path / default_split), saved[default_split]


def dataset_rows(name: str, dataset: Any) -> Iterator[dict[str, Any]]:
    """Yield rows in the same form as Parquet's. JSON columns are decoded, and images and audio are not."""
    features = dataset.features
    classes = class_names(features.to_dict())
    is_table = dataset.info.builder_name == "csv"
    in_json = [column for column, feature in features.items() if "Json(" in repr(feature)]
    rows_at_once = _BYTES_AT_ONCE * len(dataset) // max(dataset.data.nbytes, 1)
    tables = dataset.with_format("arrow").iter(min(max(rows_at_once, 1), 1024))
    rows = arrow_rows(name, (batch for table in tables for batch in table.to_batches()), classes)
    with progress_of(f"Reading {name}", len(dataset)) as report:
        for done, row in enumerate(rows):
            if is_table:  # The library leaves the lists in a table's cells as text.
                row |= {column: Cell(value) for column, value in row.items() if isinstance(value, str)}
            with errors_at(f"{name}:{done + 1}"):
                row |= {column: _decoded(features, column, row[column]) for column in in_json}
            yield row
            if done % 1024 == 0:
                report(done)


def _decoded(features: Any, column: str, value: Any) -> Any:
    what = f"the field {column!r}"
    try:
        return within_limits(features.decode_column([value], column)[0], what)
    except (ValueError, RecursionError) as error:
        raise BadRecordError(f"cannot read {what} as JSON: {error}.") from error


def _library(name: str, key: str) -> Any:
    if find_spec("datasets") is None:
        raise IsotronError(f"{key}: {printable(name)} needs the datasets library. Install isotron[datasets].")
    import datasets

    return datasets
