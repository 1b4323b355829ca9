"""Sends a logger's writes through an outbox, whoever makes them: Isotron, Lightning or a user's callback."""

from collections.abc import Callable, Mapping
from copy import copy
from typing import Any

from lightning.pytorch.loggers import Logger

from isotron.training.loggers.outbox import Outbox
from isotron.training.loggers.spool import Row


def divert(logger: Logger) -> Outbox:
    """Give the logger a subclass of its own class, until Lightning finalizes it at the end of the stage.

    It stays the same object, so that callbacks find it in `trainer.loggers` with its type and all its methods.
    """
    kind: Any = type(logger)
    outbox = Outbox(logger)

    def log_metrics(self: Logger, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if outbox.is_own_thread:
            kind.log_metrics(self, metrics, step)
        else:
            outbox.put(Row({name: _as_of_now(value) for name, value in metrics.items()}, _as_of_now(step)))

    def queued(method: Callable[..., None]) -> Callable[..., None]:
        def call(self: Logger, *args: Any, **kwargs: Any) -> None:
            if outbox.is_own_thread:
                method(self, *args, **kwargs)
            else:
                args = tuple(copy(each) if isinstance(each, dict) else each for each in args)
                outbox.put(lambda: method(self, *args, **kwargs))

        return call

    def finalize(self: Logger, status: str) -> None:
        if outbox.is_closed and not outbox.is_own_thread:
            self.__class__ = kind
        else:
            queued(kind.finalize)(self, status)

    def experiment(self: Logger) -> Any:
        return kind.experiment.fget(self) if outbox.is_own_thread or outbox.open() else _Unreachable()

    members: dict[str, Any] = {"log_metrics": log_metrics, "finalize": finalize, "__module__": kind.__module__}
    for name in ("log_hyperparams", "save", "after_save_checkpoint"):
        if hasattr(kind, name):
            members[name] = queued(getattr(kind, name))
    if isinstance(getattr(kind, "experiment", None), property):
        members["experiment"] = kind.experiment.getter(experiment)
    logger.__class__ = type(kind.__name__, (kind,), members)
    return outbox


def _as_of_now(value: Any) -> Any:
    """Read a scalar tensor, which may have changed by the time it is sent."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


class _Unreachable:
    """The `experiment` of a logger that has yet to open. Like Lightning's on other ranks, it ignores every call."""

    def __getattr__(self, name: str) -> "_Unreachable":
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> "_Unreachable":
        return self

    def __getitem__(self, key: str) -> "_Unreachable":
        return self

    def __setitem__(self, key: str, value: Any) -> None:
        pass

    __iter__ = None  # Or `__getitem__` would make a loop over it endless.
