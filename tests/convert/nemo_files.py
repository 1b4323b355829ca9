"""Writes the files of a .nemo archive from each rank's tensors, with torch's own writers where it has them."""

import io
import json
import shutil
import tarfile
from functools import cache
from itertools import product
from pathlib import Path

import sentencepiece
import torch
import torch.distributed.checkpoint as dcp
import yaml

TOKENIZER_FILE = f"{'0f' * 16}_tokenizer.model"
SENTENCES = [f"the {animal} sat on mat {i}, and ran away" for i in range(20) for animal in ("cat", "rat", "hen")]
TARGETS = {"gpt": "MegatronGPTModel", "bert": "MegatronBertModel", "t5": "MegatronT5Model", "neva": "MegatronNevaModel"}


@cache
def sentencepiece_model(**options):
    """48 pieces, with BOS at 1 and EOS at 2 unless `options` say otherwise."""
    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(SENTENCES),
        model_writer=written,
        vocab_size=48,
        model_type="bpe",
        minloglevel=2,
        **options,
    )
    return written.getvalue()


def write_archive(path, kind, config, ranks, backend=None, packing="w", files=None):
    """`ranks` has a list of state dicts for each pipeline stage. With no `packing` the archive is a folder."""
    path = Path(path)
    folder = path.with_suffix(".unpacked") if packing else path
    folder.mkdir(parents=True)
    config = {
        "tensor_model_parallel_size": len(ranks[0]),
        "pipeline_model_parallel_size": len(ranks),
        "tokenizer": {"library": "sentencepiece", "model": f"nemo:{TOKENIZER_FILE}"},
        "target": f"nemo.collections.somewhere.{TARGETS[kind]}",
        **config,
    }
    (folder / "model_config.yaml").write_text(yaml.safe_dump(config))
    for name, content in (files or {TOKENIZER_FILE: sentencepiece_model()}).items():
        (folder / name).write_bytes(content)
    if backend:
        _write_distributed(folder / "model_weights", ranks[0][0], backend)
    else:
        _write_ranks(folder, ranks)
    if packing:
        with tarfile.open(path, packing) as tar:
            tar.add(folder, ".")
        shutil.rmtree(folder)
    return path


def _write_ranks(folder, ranks):
    for stage, states in enumerate(ranks):
        for rank, state in enumerate(states):
            name = f"tp_rank_{rank:02d}_pp_rank_{stage:03d}" if len(ranks) > 1 else f"mp_rank_{rank:02d}"
            place = folder / name if len(ranks) * len(states) > 1 else folder
            place.mkdir(exist_ok=True)
            # Transformer Engine keeps such an object beside its weights.
            torch.save(state | {"model.layer._extra_state": io.BytesIO(b"fp8")}, place / "model_weights.ckpt")


def _write_distributed(folder, state, backend):
    by_key = {}
    for key, tensor in state.items():
        before, layers, after = key.partition("coder.layers.")
        is_layer = layers and "vision_encoder" not in key
        by_key.setdefault(before + layers + after.partition(".")[2] if is_layer else key, []).append(tensor)
    tensors = {key: torch.stack(each) if key not in state else each[0] for key, each in by_key.items()}
    folder.mkdir()
    (folder / "metadata.json").write_text(json.dumps({"sharded_backend": backend}))
    if backend == "torch_dist":
        dcp.save(tensors | {"model.layer._extra_state/shard_0_1": b"fp8"}, checkpoint_id=folder, no_dist=True)
        return
    for key, tensor in tensors.items():
        _write_zarr(folder / key, tensor)


def _write_zarr(folder, tensor):
    """In two chunks along each axis. An odd size makes the second reach past the end."""
    folder.mkdir()
    chunks = [-(-size // 2) for size in tensor.shape]
    dtype = {torch.float32: "<f4", torch.bfloat16: "bfloat16"}[tensor.dtype]
    header = {"shape": tensor.shape, "chunks": chunks, "dtype": dtype, "compressor": None, "order": "C"}
    (folder / ".zarray").write_text(json.dumps(header, indent=4))
    for numbers in product(*(range(min(size, 2)) for size in tensor.shape)):
        part = tensor[tuple(slice(n * size, (n + 1) * size) for n, size in zip(numbers, chunks, strict=True))]
        chunk = tensor.new_zeros(chunks)
        chunk[tuple(map(slice, part.shape))] = part
        (folder / ".".join(map(str, numbers))).write_bytes(chunk.view(torch.uint8).numpy().tobytes())
