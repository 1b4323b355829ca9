"""Training checkpoints: tensors in megatron-core's distributed format, beside a manifest that vouches for them.

Each parameter is stored as `weight.NAME`, `exp_avg.NAME` and `exp_avg_sq.NAME`, in fp32 and under its global
name. Nothing of the layout, the precision or the kind of optimizer is stored, so any may change on resuming.
"""

import json
import shutil
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as torch_dcp
from torch import Tensor
from torch.distributed import ProcessGroup

from isotron import atomic
from isotron.engine import mcore
from isotron.engine.adapter import megatron_on
from isotron.engine.groups import Groups, all_gather_objects, on_first_rank
from isotron.engine.optimizer import MOMENTS, MegatronAdamW
from isotron.engine.shards import Shard, has_vocabulary_rows
from isotron.engine.step import Engine
from isotron.errors import IsotronError
from isotron.quiet import quietly

FORMAT_VERSION = 1
_MANIFEST, _TRAINER_STATE = "checkpoint.json", "trainer_state.pt"


class DamagedCheckpointError(IsotronError):
    pass


@dataclass(frozen=True)
class Manifest:
    global_step: int
    optimizer_updates: int
    identity: dict[str, Any]
    """What must stay the same for a run to be the same run, by config key."""
    metrics: dict[str, float]
    scored_on: str
    """Validation metrics compare only between checkpoints that agree in this."""
    files: dict[str, list[int]]
    """Each file's size and CRC-32."""
    format_version: int = FORMAT_VERSION

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        try:
            values = json.loads((folder / _MANIFEST).read_text())
            if (version := values["format_version"]) > FORMAT_VERSION:
                raise IsotronError(f"{folder} has checkpoint format {version}, which needs a newer Isotron.")
            return cls(**values)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DamagedCheckpointError(f"{folder} is damaged: {_MANIFEST} is missing or unreadable.") from error


def save_checkpoint(
    folder: Path,
    engine: Engine,
    optimizer: MegatronAdamW,
    trainer_state: dict[str, Any],
    describe: Callable[[Path], None],
) -> None:
    """All ranks call it together. If it fails, whatever was on disk before is untouched."""
    world, draft = engine.groups.world, atomic.draft_of(folder)

    def start_draft() -> None:
        atomic.remove(draft)
        draft.mkdir(parents=True)

    def finish_draft() -> list[str]:
        torch.save(trainer_state, draft / _TRAINER_STATE)
        describe(draft)
        return sorted(str(path.relative_to(draft)) for path in draft.rglob("*") if path.is_file())

    def publish(files: dict[str, list[int]]) -> None:
        about = {key: trainer_state[key] for key in ("global_step", "identity", "metrics", "scored_on")}
        manifest = Manifest(optimizer_updates=optimizer.updates, files=files, **about)
        (draft / _MANIFEST).write_text(json.dumps(asdict(manifest), indent=1))
        atomic.publish(draft, folder)

    tensors = _tensors_to_save(engine, optimizer)
    try:
        on_first_rank(start_draft, world)
        with _in_megatron(engine):
            mcore.dist_checkpointing.save(tensors, str(draft), _InProcessSave("torch_dist", 1))
        files = _checksums(draft, on_first_rank(finish_draft, world), world)
        on_first_rank(lambda: publish(files), world)
    except (OSError, RuntimeError, torch_dcp.CheckpointException) as error:
        reason = _reason(error, folder)
        with suppress(OSError):
            atomic.remove(draft)
        raise IsotronError(
            f"Cannot write the checkpoint {folder}: {reason}\n"
            "Earlier checkpoints are untouched. Make room, then run the same command to resume."
        ) from error


def check_checkpoint(folder: Path, world: ProcessGroup) -> Manifest:
    """Compare every file with the manifest. All ranks call it together, and share the reading."""
    manifest = Manifest.read(folder)
    actual = _checksums(folder, sorted(manifest.files), world)
    for name, (size, crc) in manifest.files.items():
        if not actual[name]:
            raise DamagedCheckpointError(f"{folder} is damaged: {name} is missing.")
        if actual[name][0] != size:
            raise DamagedCheckpointError(f"{folder} is damaged: {name} has {actual[name][0]:,} of {size:,} bytes.")
        if actual[name][1] != crc:
            raise DamagedCheckpointError(f"{folder} is damaged: {name} fails its checksum.")
    return manifest


def read_trainer_state(folder: Path) -> dict[str, Any]:
    return torch.load(folder / _TRAINER_STATE, map_location="cpu", weights_only=False)


def load_checkpoint(folder: Path, engine: Engine, optimizer: MegatronAdamW | None) -> None:
    for kind in ("weight", *(MOMENTS if optimizer else ())):  # One at a time, which needs a third of the memory.
        shards = [shard for shard in engine.stored_shards if shard.is_trained or kind == "weight"]
        request = {shard.name: _describe(shard, kind, torch.zeros(shard.parameter.shape)) for shard in shards}
        with _in_megatron(engine):
            loaded = mcore.dist_checkpointing.load(request, str(folder), validate_access_integrity=False)
        for shard in shards:
            local = torch.cat(loaded.pop(shard.name), shard.dim or 0)
            if kind == "weight":
                shard.parameter.detach().copy_(local)
            if optimizer:
                optimizer.write(shard, kind, local)
    if optimizer:
        optimizer.set_updates(Manifest.read(folder).optimizer_updates)


def read_weights(folder: Path, vocab_size: int) -> dict[str, Tensor]:
    """The whole weights, in one process and with no network."""
    check_checkpoint(folder, Groups.alone().world)
    with quietly():
        stored: dict[str, Any] = torch_dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
        tensors = {key: torch.zeros(each.size) for key, each in stored.items() if key.startswith("weight.")}
        torch_dcp.load(tensors, checkpoint_id=folder, no_dist=True)
    return {
        key.removeprefix("weight."): tensor[:vocab_size] if has_vocabulary_rows(key) else tensor
        for key, tensor in tensors.items()
    }


def _tensors_to_save(engine: Engine, optimizer: MegatronAdamW) -> dict[str, Any]:
    groups, tensors = engine.groups, {}
    for number, shard in enumerate(shard for shard in engine.stored_shards if not shard.is_copy):
        # Replicas take turns, which spreads the writing and the memory over them.
        is_my_turn = number % groups.replicas.size() == groups.replicas.rank()
        for kind in ("weight", *(MOMENTS if shard.is_trained else ())):
            local = optimizer.read(shard, kind)
            if is_my_turn and (shard.dim is not None or groups.tensor.rank() == 0):
                tensors[f"{kind}.{shard.name}"] = _describe(shard, kind, local.cpu())
    return tensors


def _describe(shard: Shard, kind: str, local: Tensor) -> list[Any]:
    """Tell megatron-core where `local` lies in the whole tensor."""
    describe, key = mcore.dist_checkpointing.ShardedTensor.from_rank_offsets, f"{kind}.{shard.name}"
    if shard.dim is None:
        return [describe(key, local)]
    rank, size = shard.group.rank(), shard.group.size()
    return [
        # The vocabulary's padding differs between layouts.
        describe(key, piece, (shard.dim, part * size + rank, shard.parts * size), allow_shape_mismatch=shard.is_padded)
        for part, piece in enumerate(local.chunk(shard.parts, shard.dim))
    ]


class _InProcessSave(mcore.torch_checkpoints.TorchDistSaveShardedStrategy):
    """The same files, without 0.16's helper processes, which run the user's script again and outlive a kill."""

    def save(self, sharded_state_dict: dict[str, Any], checkpoint_dir: str) -> None:
        backend = mcore.torch_checkpoints
        by_key, _, _ = backend._replace_state_dict_keys_with_sharded_keys(sharded_state_dict, True)
        torch_dcp.save(
            backend.mcore_to_pyt_state_dict(by_key, False),
            storage_writer=torch_dcp.FileSystemWriter(checkpoint_dir, per_thread_copy_ahead=0),
            planner=backend.MCoreSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False),
        )


@contextmanager
def _in_megatron(engine: Engine) -> Iterator[None]:
    with megatron_on(engine.device), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's deprecations, which are meant for megatron-core.
        yield


def _checksums(folder: Path, names: list[str], world: ProcessGroup) -> dict[str, list[int]]:
    own = {name: _checksum(folder / name) for name in names[world.rank() :: world.size()]}
    return {name: value for share in all_gather_objects(own, world) for name, value in share.items()}


def _checksum(path: Path) -> list[int]:
    size = crc = 0
    try:
        with path.open("rb") as file:
            while block := file.read(2**24):
                size, crc = size + len(block), zlib.crc32(block, crc)
    except FileNotFoundError:
        return []
    return [size, crc]


def _reason(error: BaseException, folder: Path) -> str:
    if isinstance(error, torch_dcp.CheckpointException):
        error, _ = next(iter(error.failures.values()))
    text = error.strerror if isinstance(error, OSError) else str(error)
    if "unexpected pos" in str(text):  # All that torch's archive writer says when a write fails.
        text = "a write was cut short, as by a full disk or a quota"
    free = shutil.disk_usage(next(parent for parent in folder.absolute().parents if parent.exists())).free
    return f"{text}. The disk has {free / 2**20:,.0f} MiB free."
