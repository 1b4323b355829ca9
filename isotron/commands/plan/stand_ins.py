"""Lets a BERT or a T5 be opened from its config.json alone. Importing one asks its weights what heads it has."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file

from isotron.configs.job import Job
from isotron.convert.tensors import read_json


@contextmanager
def without_weights(job: Job) -> Iterator[Job]:
    """If the model's folder needs it, the job restores from a twin of it whose tensors say what the config does."""
    name = job.model.restore_from_path
    folder = Path(name).expanduser() if name else None
    if folder is None or not (folder / "config.json").exists() or any(folder.glob("*.safetensors")):
        yield job
        return
    tensors = _telling_tensors(folder / "config.json")
    if tensors is None:
        yield job
        return
    with tempfile.TemporaryDirectory(prefix="isotron-") as twin:
        for path in folder.iterdir():
            if not path.name.startswith("model.safetensors"):
                Path(twin, path.name).symlink_to(path.absolute())
        save_file(tensors, Path(twin, "model.safetensors"))
        yield replace(job, model=replace(job.model, restore_from_path=twin))


def _telling_tensors(path: Path) -> dict[str, torch.Tensor] | None:
    config = read_json(path)
    model_type = str(config.get("model_type"))
    if model_type.endswith(("bert", "roberta")):
        return {}  # Without any, the import goes by the config's `architectures`.
    if model_type.endswith("t5"):
        # transformers 5 writes every T5 as tied, but only those that are scale the decoder's output.
        is_tied = config.get("scale_decoder_outputs", config.get("tie_word_embeddings", True))
        # Nothing in an mT5's config tells, and none of the published ones is tied.
        is_tied = is_tied and model_type != "mt5"
        return {"shared.weight": torch.zeros(1)} | ({} if is_tied else {"lm_head.weight": torch.ones(1)})
    return None
