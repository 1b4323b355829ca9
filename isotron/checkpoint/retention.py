"""Lists and ranks a run's checkpoints, and deletes those that are no longer wanted."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

from isotron import atomic
from isotron.configs.trainer import CheckpointConfig, ExperimentConfig, MonitorConfig
from isotron.convert.checkpoint.manifest import DamagedCheckpointError, Manifest

PINNED_FILE = "pinned.txt"
"""The file that lists the checkpoints which are never deleted, one name per line."""


def list_checkpoints(folder: Path) -> list[Path]:
    """List the checkpoints in a folder, newest first."""
    found = [path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=lambda path: -int(path.name.removeprefix("step-")))


def set_aside(damaged: list[Path]) -> None:
    """Keep damaged checkpoints for inspection, under names that nothing loads or deletes."""
    for checkpoint in damaged:
        names = (checkpoint.with_name(f"damaged-{number}-{checkpoint.name}") for number in count(1))
        checkpoint.rename(next(name for name in names if not name.exists()))


def whole_manifests(folder: Path) -> Iterator[tuple[Path, Manifest]]:
    """Yield each checkpoint whose manifest is undamaged, newest first."""
    for path in list_checkpoints(folder):
        with suppress(DamagedCheckpointError):
            yield path, Manifest.read(path)


def set_aside_damaged(folder: Path) -> list[Path]:
    """Set aside the checkpoints whose manifests are damaged, and return their former paths."""
    whole = dict(whole_manifests(folder))
    damaged = [path for path in list_checkpoints(folder) if path not in whole]
    set_aside(damaged)
    return damaged


def _rankings(manifests: Mapping[Path, Manifest], config: MonitorConfig) -> list[list[Path]]:
    """Rank the checkpoints of each validation set separately, starting with the set of the newest checkpoint."""
    scores: dict[str, dict[Path, float]] = {manifest.scored_on: {} for manifest in manifests.values()}
    for path, manifest in manifests.items():
        if not math.isnan(score := manifest.metrics.get(config.monitor, math.nan)):
            scores[manifest.scored_on][path] = score
    return [sorted(each, key=each.__getitem__, reverse=config.direction == "max") for each in scores.values()]


def best_first(folder: Path, config: MonitorConfig) -> list[Path]:
    """Rank the checkpoints on disk that were scored on the current validation data."""
    return next(iter(_rankings(dict(whole_manifests(folder)), config)), [])


def best_of_each_validation_set(folder: Path, config: MonitorConfig) -> list[Path]:
    """List the best checkpoint on each version of the validation data, starting with the latest version."""
    return [ranking[0] for ranking in _rankings(dict(whole_manifests(folder)), config) if ranking]


def prune(folder: Path, config: CheckpointConfig, final_ranking: MonitorConfig | None = None) -> None:
    """Delete the checkpoints that are not among the latest, the best or the pinned ones.

    A damaged checkpoint may be the best, so it is kept. Nothing is deleted while no checkpoint has the monitored
    metric, which may be mistyped. The default monitor is exempt, since a run without validation data never logs it.
    """
    set_aside_damaged(folder)
    manifests = dict(whole_manifests(folder))
    monitors = {each.monitor for each in (config, final_ranking) if each} - {CheckpointConfig.monitor}
    if monitors <= {name for manifest in manifests.values() for name in manifest.metrics}:
        pinned = _pinned(folder)
        for path in manifests.keys() - _wanted(manifests, config, final_ranking):
            if path.name not in pinned:
                atomic.retire(path)


def pin_if_changed(folder: Path, before: ExperimentConfig, now: ExperimentConfig) -> list[Path]:
    """Pin the checkpoints that a run kept on purpose, if its new settings might delete them, and return them."""
    old, new = before.checkpoint_callback_params, now.checkpoint_callback_params
    stopping = before.early_stopping_callback_params if before.create_early_stopping_callback else None
    is_ranked_alike = _order(old) == _order(new) and (
        stopping is None
        or (now.create_early_stopping_callback and _order(stopping) == _order(now.early_stopping_callback_params))
    )
    if is_ranked_alike and _at_least(new.save_top_k, old.save_top_k) and _at_least(new.save_last_k, old.save_last_k):
        return []
    # A single latest checkpoint is only there to resume from.
    on_purpose = replace(old, save_last_k=0) if old.save_last_k == 1 else old
    wanted = _wanted(dict(whole_manifests(folder)), on_purpose, stopping)
    pinned = _pinned(folder)
    if added := sorted(path for path in wanted if path.name not in pinned):
        with atomic.written_aside(folder / PINNED_FILE) as draft:
            draft.write_text("".join(f"{name}\n" for name in [*pinned, *(path.name for path in added)]), "utf-8")
    return added


def _at_least(number: int | None, other: int | None) -> bool:
    """Compare two numbers of checkpoints, of which None means all."""
    return number is None or (other is not None and number >= other)


def _order(config: MonitorConfig) -> tuple[str, str]:
    return config.monitor, config.direction


def _pinned(folder: Path) -> list[str]:
    path = folder / PINNED_FILE
    return re.findall(r"step-\d+", path.read_text("latin-1")) if path.exists() else []


def _wanted(
    manifests: Mapping[Path, Manifest], config: CheckpointConfig, final_ranking: MonitorConfig | None
) -> set[Path]:
    """Choose the latest and the best checkpoints. Each version of the validation data has its own best."""
    wanted = set(list(manifests)[: config.save_last_k])
    for ranked_by, top_k in [(config, config.save_top_k), *([(final_ranking, 1)] if final_ranking else [])]:
        wanted.update(path for ranking in _rankings(manifests, ranked_by) for path in ranking[:top_k])
    return wanted


def finish_replacing(folder: Path) -> None:
    """Repair a folder of checkpoints after a kill that came while one was being replaced by another of its step."""
    for old in list(folder.glob(".step-*.replaced")):
        atomic.put_back(old.with_name(old.stem.removeprefix(".")))
        atomic.remove(old)
