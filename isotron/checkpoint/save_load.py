"""Saves and loads training checkpoints. All ranks call these functions together.

Each parameter is stored as `weight.NAME`, and each state of its optimizer likewise, such as `exp_avg.NAME`. All are
fp32 and have global names. The layout, the precision and the optimizer's sharding may therefore change on resuming.
"""

import errno
import os
import shutil
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch.distributed import ProcessGroup

from isotron import atomic
from isotron.checkpoint.held_tensors import held_tensors
from isotron.configs.model import OptimizerConfig
from isotron.convert.checkpoint.chunks import Chunk, HeldTensor, chunk_file, open_chunks, write_chunks, write_metadata
from isotron.convert.checkpoint.manifest import Checksum, Manifest, checksums
from isotron.convert.lazy import LazyTensor, TensorSlice
from isotron.engine.step import Engine
from isotron.errors import IsotronError
from isotron.optim.base import choose_optimizer
from isotron.optim.megatron import MegatronOptimizer
from isotron.parallel.groups import all_gather_objects, all_reduce, gather_objects, on_first_rank
from isotron.parallel.shards import WeightSource
from isotron.parallel.watchdog import Watchdog

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class CheckpointWrite:
    """Writes one checkpoint on a thread of its own. If that fails, what was on disk before is untouched.

    Tensors on a GPU are first copied to the host. On a CPU there is no room for a copy, so they are written in
    place, and must not change before `wait_for_tensors` returns.
    """

    def __init__(
        self,
        folder: Path,
        engine: Engine,
        optimizer: MegatronOptimizer,
        manifest: Manifest,
        write_other_files: Callable[[Path], None],
        afterwards: Callable[[], None],
        watchdog: Watchdog,
    ) -> None:
        """Start writing. Rank 0 calls `write_other_files` with the draft, and `afterwards` after publishing it."""
        self._folder = folder
        self._draft = atomic.draft_of(folder)
        self._manifest = manifest
        self._write_other_files = write_other_files
        self._afterwards = afterwards
        self._on_disk = watchdog.on_disk
        self._group = engine.groups.background
        self._waiting = engine.groups.waiting
        self._has_waited = False
        self._has_failed = False
        self._error: BaseException | None = None
        self._tensors_are_free = threading.Event()
        self._tensors = {
            f"{kind}.{name}": tensor
            for kind in ("weight", *optimizer.shards_by_state)
            for name, tensor in held_tensors(engine, optimizer, kind).items()
        }
        if engine.device.type != "cpu":
            self._tensors = {key: _on_host(tensor) for key, tensor in self._tensors.items()}
            self._tensors_are_free.set()
        self._thread = threading.Thread(target=self._run, name="isotron-checkpoint", daemon=True)
        self._thread.start()

    def wait_for_tensors(self) -> None:
        """Wait on all ranks together, so that none enters a collective with a timeout alone, or stops alone."""
        if self._has_waited:
            return
        self._has_waited = True
        self._tensors_are_free.wait()
        if all_reduce(torch.tensor(int(self._has_failed)), self._waiting):
            self.finish()

    def finish(self) -> None:
        self._thread.join()
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _run(self) -> None:
        try:
            try:
                on_first_rank(self._on_disk(self._start_draft), self._group)
                written = gather_objects(self._write_own_file(), self._group)
                on_first_rank(lambda: self._on_disk(self._publish)(written), self._group)
            except OSError as error:
                raise IsotronError(
                    f"Cannot write the checkpoint {self._folder}: {_reason(error, self._folder)}\n"
                    "Earlier checkpoints are untouched. Fix that, then run the same command to resume."
                ) from error
        except BaseException as error:
            if isinstance(error, RuntimeError):  # This is how gloo reports a rank that has died.
                error.add_note(f"It happened while {self._folder} was written. Earlier checkpoints are untouched.")
            self._error = error
            self._has_failed = True
            if self._group.rank() == 0:
                with suppress(OSError):
                    atomic.remove(self._draft)
        finally:
            self._tensors = {}
            self._tensors_are_free.set()

    def _start_draft(self) -> None:
        for stale in self._draft.parent.glob(atomic.draft_of(Path("step-*")).name):  # A kill leaves drafts behind.
            atomic.remove(stale)
        atomic.remove(self._draft)
        self._draft.mkdir(parents=True)

    def _write_own_file(self) -> tuple[list[Chunk], Checksum] | OSError:
        """Write this rank's chunks. Return any error instead of raising it, so that it reaches the other ranks."""
        try:
            with self._on_disk(open)(self._draft / chunk_file(self._group.rank()), "wb") as file:
                vars(file).update(write=self._on_disk(file.write), flush=self._on_disk(file.flush))
                written = write_chunks(self._tensors, file)
                self._tensors = {}
                self._tensors_are_free.set()
                file.flush()
                self._on_disk(os.fsync)(file.fileno())
        except OSError as error:
            return error
        return written

    def _publish(self, by_rank: list[tuple[list[Chunk], Checksum] | OSError]) -> None:
        chunks, files = [], {}
        for rank, written in enumerate(by_rank):
            if isinstance(written, OSError):
                raise written
            chunks += written[0]
            files[chunk_file(rank)] = written[1]
        try:
            write_metadata(chunks, self._draft)
            self._write_other_files(self._draft)
        except Exception as error:  # torch and tokenizers report a failed write in their own ways.
            raise error if isinstance(error, OSError) else OSError(str(error)) from error
        names = {str(path.relative_to(self._draft)) for path in self._draft.rglob("*") if path.is_file()}
        files |= checksums(self._draft, sorted(names - files.keys()))
        replace(self._manifest, files=files).write(self._draft)
        atomic.publish(self._draft, self._folder)
        self._afterwards()


def check_checkpoint(folder: Path, group: ProcessGroup) -> Manifest:
    """Compare every file with the manifest. The ranks share the reading."""
    manifest = Manifest.read(folder)
    own = checksums(folder, sorted(manifest.files)[group.rank() :: group.size()])
    for share in all_gather_objects(own, group):
        manifest.require_match(folder, share)
    return manifest


def require_optimizer_state(folder: Path, config: OptimizerConfig) -> None:
    """Refuse to resume from a checkpoint that lacks a state tensor of the configured optimizer."""
    optimizer, weights, stored = choose_optimizer(config), open_chunks(folder, "weight"), open_chunks(folder)
    trained = {key.partition(".")[2] for key in stored if not key.startswith("weight.")} or weights.keys()
    needed = ((state, name) for name in trained for state in optimizer.state_names(name, weights[name].shape))
    if missing := {state for state, name in needed if f"{state}.{name}" not in stored}:
        raise IsotronError(
            f"Cannot resume from {folder}: it lacks the state that model.optim.name={config.name} needs "
            f"({', '.join(sorted(missing))}).\nUse the optimizer that it was trained with, or start a new run from "
            "its weights with model.restore_from_path and another exp_manager.explicit_log_dir."
        )


def checkpoint_weights(folder: Path) -> WeightSource:
    weights = open_chunks(folder, "weight")
    return lambda name, shape: weights[name]


@torch.no_grad()
def load_weights(folder: Path, engine: Engine, optimizer: MegatronOptimizer | None) -> None:
    """Load weights into a network that already exists. A new network is built from `checkpoint_weights` instead."""
    engine.wait_for_weights()
    weights = open_chunks(folder, "weight")
    for shard in engine.stored_shards:
        shard.fill(weights[shard.name])
        if optimizer and shard.parameter.dtype != torch.float32:
            optimizer.write(shard, "weight", weights[shard.name])


def load_moments(folder: Path, engine: Engine, optimizer: MegatronOptimizer) -> None:
    for kind, shards in optimizer.shards_by_state.items():
        moments = open_chunks(folder, kind)
        for shard in shards:
            optimizer.write(shard, kind, moments[shard.name])
    optimizer.set_updates(Manifest.read(folder).optimizer_updates)


def _on_host(held: HeldTensor) -> HeldTensor:
    pieces = []
    for offsets, tensor in held.pieces:
        copy = torch.empty(tensor.shape, dtype=torch.float32)
        tensor.copy_to(copy)
        pieces.append(TensorSlice(offsets, LazyTensor.of(copy)))
    return HeldTensor(held.shape, pieces)


def _reason(error: OSError, folder: Path) -> str:
    text = error.strerror or str(error)
    if error.errno in _NO_ROOM:
        text += ", as from a full disk or a quota"
    free = shutil.disk_usage(next(parent for parent in folder.absolute().parents if parent.exists())).free
    return f"{text}. The disk has {free / 2**20:,.0f} MiB free."
