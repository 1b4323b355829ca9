"""Opens a stored model of whichever kind, for commands that are given only a path."""

import tempfile
from dataclasses import replace
from pathlib import Path

from isotron.convert.saved_model import WEIGHTS_FILE, Description
from isotron.convert.source import describe
from isotron.convert.tensors import write_tensors
from isotron.data.tokenizer import load_tokenizer
from isotron.engine.checkpoint import read_weights
from isotron.errors import IsotronError
from isotron.models import MegatronBertModel, MegatronGPTModel, MegatronNevaModel, MegatronT5Model
from isotron.models.base import MegatronModel

_CLASSES: dict[str, type[MegatronModel]] = {
    "gpt": MegatronGPTModel,
    "bert": MegatronBertModel,
    "t5": MegatronT5Model,
    "neva": MegatronNevaModel,
}


def restore_any(name: str, device: str | None = None) -> MegatronModel:
    _, description, _ = describe(name, "the model's path")
    if description.kind not in _CLASSES:
        raise IsotronError(f"{name} holds a {description.kind} model. Give a whole {', '.join(_CLASSES)} model.")
    return _CLASSES[description.kind].restore_from(name, map_location=device)


def restore_checkpoint(folder: Path) -> MegatronModel:
    """From any layout, by way of a saved model. Unlike `restore_any`, it unpickles."""
    description, tokenizer = Description.read(folder), load_tokenizer(folder).backend
    if (
        description.base
        and description.base.relative_path
        and (moved := folder / description.base.relative_path).exists()
    ):
        description = replace(description, base=replace(description.base, path=str(moved.resolve())))
    with tempfile.TemporaryDirectory(prefix="isotron-") as scratch:
        description.write(Path(scratch), tokenizer)
        write_tensors(read_weights(folder, description.architecture["vocab_size"]), Path(scratch) / WEIGHTS_FILE)
        return restore_any(scratch)
