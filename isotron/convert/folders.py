"""Writes a model's folder so that it opens only once it is whole, even where the folder itself cannot be renamed."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from isotron import atomic
from isotron.convert.location import WHOLE_COPY
from isotron.data.text.tokenizer import VOCABULARY_FILES
from isotron.errors import IsotronError

PRECISION_FILE = "source_dtype.json"
SUMMARY_FILE = "training_summary.json"
_CONFIGS = ("model_config.yaml", "adapter_config.json", "config.json")
"""A folder counts as a model once it has one of these files, so they are written last, in this order."""
_SAVED_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "added_tokens.json", "special_tokens_map.json", *VOCABULARY_FILES),
    *("chat_template.jinja", "additional_chat_templates", "generation_config.json", PRECISION_FILE, SUMMARY_FILE),
)
_SAVED_WEIGHTS = re.compile(r"model_weights(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def is_free(folder: Path) -> bool:
    """Tell whether a folder is missing or empty. A volume's lost+found and an abandoned draft do not count."""
    ignored = {"lost+found", _inner_draft(folder).name}
    with atomic.explained_errors(folder):
        return not folder.exists() or (folder.is_dir() and all(path.name in ignored for path in folder.iterdir()))


def require_free(folder: Path) -> None:
    finish_interrupted(folder)
    if not is_free(folder):
        raise IsotronError(f"{folder} exists, so it is left alone. Remove it, or choose another path.")


def finish_interrupted(folder: Path) -> None:
    """Complete or undo a write that was killed while it put its files in place."""
    with atomic.explained_errors(folder):
        atomic.put_back(folder.resolve())
        if (folder / WHOLE_COPY).is_dir():
            _fill(folder)


@contextmanager
def model_folder(folder: Path, *, replaces: bool = False) -> Iterator[Path]:
    """Yield an empty draft, which becomes `folder` if the block succeeds.

    With `replaces`, the folder may hold a saved model. Whatever the user has added to that stays.
    """
    folder = folder.resolve()
    if not replaces:
        require_free(folder)
    with atomic.explained_errors(folder):
        is_in_place = folder.exists() and (is_free(folder) or not _can_be_renamed(folder))
        draft = _inner_draft(folder) if is_in_place else atomic.draft_of(folder)
        try:
            atomic.remove(draft)
            draft.mkdir(parents=True)
            yield draft
            if not replaces:  # Something may have been put there meanwhile.
                require_free(folder)
            if is_in_place:
                atomic.publish(draft, folder / WHOLE_COPY)
                _fill(folder)
            else:
                for path in folder.glob("*"):
                    if not _is_saved_file(path) and not (draft / path.name).exists():
                        atomic.link_or_copy(path, draft / path.name)
                atomic.publish(draft, folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _can_be_renamed(folder: Path) -> bool:
    """Test by moving something out of the folder, which fails at any mount and under a read-only parent."""
    if Path.cwd().is_relative_to(folder):
        return False
    inside, beside = _inner_draft(folder), atomic.draft_of(folder)
    atomic.remove(inside)
    inside.mkdir()
    with suppress(OSError):
        atomic.remove(beside)
        inside.rename(beside)
    return not inside.exists()


def _fill(folder: Path) -> None:
    """Replace the folder's model by its `WHOLE_COPY`, which stays whole until the end. This can be repeated."""
    whole = folder / WHOLE_COPY
    names = {path.name for path in whole.iterdir()}
    configs = [name for name in _CONFIGS if name in names]
    for path in [*(folder / name for name in reversed(configs)), *filter(_is_saved_file, folder.iterdir())]:
        atomic.remove(path)
    draft = _inner_draft(folder)
    for name in [*sorted(names - set(configs)), *configs]:
        atomic.remove(draft)
        atomic.link_or_copy(whole / name, draft)
        atomic.publish(draft, folder / name)
    atomic.remove(whole.rename(draft))


def _is_saved_file(path: Path) -> bool:
    return path.name in _SAVED_FILES or _SAVED_WEIGHTS.fullmatch(path.name) is not None


def _inner_draft(folder: Path) -> Path:
    return atomic.draft_of(folder / "isotron")
