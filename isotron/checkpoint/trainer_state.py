"""Reads Lightning's state from a checkpoint. The pickle may name only allowed classes, so reading it runs no code."""

import collections
import datetime
import decimal
import json
import pathlib
import re
import sys
from collections.abc import Callable, Collection
from enum import Enum
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import omegaconf
import torch

from isotron.configs.migration import migrate_trainer_state
from isotron.convert.checkpoint.manifest import MANIFEST, DamagedCheckpointError, Manifest
from isotron.errors import IsotronError

TRAINER_STATE = "trainer_state.pt"
IN_MANIFEST = ("global_step", "identity", "metrics", "scored_on")
"""The keys of the state that the manifest repeats."""
_PLAIN_DATA: list[Any] = [
    *(list, dict, tuple, int, float, str, bool, frozenset, range, slice),
    *(decimal.Decimal, pathlib.PosixPath, pathlib.PurePosixPath),
    *(datetime.date, datetime.datetime, datetime.timedelta, datetime.timezone),
    *(np.dtype, np.ndarray, np.zeros(0).__reduce__()[0], np.float64(0).__reduce__()[0]),
    *(Any, omegaconf.DictConfig, omegaconf.ListConfig, omegaconf.base.ContainerMetadata, omegaconf.base.Metadata),
    omegaconf.AnyNode,  # `save_hyperparameters` stores a config. Reading one does not resolve its interpolations.
    *(type(np.dtype(code)) for code in "?bBhHiIlLefdU"),
]
"""The types that a callback's state may hold, besides tensors and the containers that torch itself allows."""


class _Containers:
    """Unpickles deques and defaultdicts by way of lists and dicts, which are all that torch's safe unpickler fills."""

    def __init__(self) -> None:
        self._made: dict[int, tuple[Any, Callable[[Any], Any]]] = {}
        self._seen: dict[int, Any] = {}

    def stand_ins(self) -> list[tuple[Callable[..., Any], str]]:
        def deque(items: Any = (), maxlen: int | None = None) -> Any:
            return self._stand_in(list(items), lambda filled: collections.deque(filled, maxlen))

        def defaultdict(factory: Any = None) -> Any:
            return self._stand_in({}, lambda filled: collections.defaultdict(factory, filled))

        return [(deque, "collections.deque"), (defaultdict, "collections.defaultdict")]

    def restored(self, value: Any) -> Any:
        if not self._made or id(value) in self._seen:
            return self._seen.get(id(value), value)
        if type(value) is not tuple:
            self._seen[id(value)] = value  # A config's nodes refer to their parents.
        if isinstance(value, dict | list):
            for key in list(value) if isinstance(value, dict) else range(len(value)):
                value[key] = self.restored(value[key])
        elif type(value) is tuple:
            return tuple(map(self.restored, value))
        elif type(getattr(value, "__dict__", None)) is dict and not callable(value) and not isinstance(value, Enum):
            self.restored(vars(value))
        if id(value) in self._made:
            self._seen[id(value)] = self._made[id(value)][1](value)
        return self._seen.get(id(value), value)

    def _stand_in(self, container: Any, restore: Callable[[Any], Any]) -> Any:
        self._made[id(container)] = container, restore
        return container


def read_trainer_state(folder: Path, own_modules: Collection[str]) -> dict[str, Any]:
    """Read the state, and check it against the manifest. It may name the classes of `own_modules`, the user's code."""
    path = folder / TRAINER_STATE
    try:
        stored = load_state(path, own_modules)
    except Exception as error:  # A pickle can fail in any way.
        raise IsotronError(f"{path} is refused, because reading it could run code: {explained(error)}") from error
    manifest, state = Manifest.read(folder), migrate_trainer_state(stored)
    # This catches damage to a manifest that has no checksum of its own.
    is_repeated = all(json.dumps(getattr(manifest, key)) == json.dumps(state.get(key)) for key in IN_MANIFEST)
    if not is_repeated or not 0 <= manifest.optimizer_updates <= manifest.global_step:
        raise DamagedCheckpointError(f"{folder} is damaged: {MANIFEST} does not agree with {TRAINER_STATE}.")
    return state


def load_state(file: Path | BinaryIO, own_modules: Collection[str]) -> dict[str, Any]:
    own_classes = [
        value
        for module in own_modules
        for value in vars(sys.modules.get(module, object)).values()
        if isinstance(value, type) and value.__module__ == module
    ]
    already = torch.serialization.get_safe_globals()
    containers = _Containers()
    allowed = [*_PLAIN_DATA, *own_classes, *containers.stand_ins()]
    with torch.serialization.safe_globals([each for each in allowed if each not in already]):
        return containers.restored(torch.load(file, map_location="cpu", weights_only=True))


def explained(error: Exception) -> str:
    """Say why a pickle was refused, leaving out torch's advice to switch the check off."""
    name = re.search(r"GLOBAL (\S+)", str(error))
    reason = f"it names {name[1]}." if name else str(error).rpartition("error:")[2].strip().partition("\n")[0]
    return f"{reason}\nIf your callback or model stores that class, allow it with torch.serialization.add_safe_globals."
