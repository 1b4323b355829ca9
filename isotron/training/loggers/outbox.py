"""Runs a logger's writes in order on a background thread, and retries each until the service accepts it."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from copy import copy
from functools import partial
from typing import Any

from lightning.pytorch.loggers import Logger

from isotron.training.loggers.outages import is_bad_value, is_outage, reason_of
from isotron.training.loggers.spool import Row, Spool
from isotron.training.loggers.trackers import Tracker

OPENING_SECONDS = 10.0
"""The wait for a service before the first step, so that a wrong setting is an error and not a warning."""
SILENCE_SECONDS = 15.0
"""A service that accepts nothing for this long counts as down."""
FIRST_RETRY_SECONDS = 0.5
_LONGEST_RETRY_SECONDS = 30.0

Write = Row | Callable[[], object]


class Outbox:
    def __init__(self, logger: Logger) -> None:
        self.logger = logger
        self._tracker = logger if isinstance(logger, Tracker) else None
        self.name = self._tracker.service if self._tracker else type(logger).__name__
        self.mistake: Exception | None = None
        """The error that keeps the logger from opening, unless that is an outage."""
        self.is_closed = False
        self._writes: deque[Write] = deque()
        self._spool: Spool | None = None
        self._thread = threading.Thread(target=self._work, name=f"isotron-{self.name}", daemon=True)
        self._changed = threading.Condition()
        self._has_tried = threading.Event()
        self._is_open = self._may_send = self._is_ending = self._has_ended = False
        self._last_progress = time.monotonic()
        self._problem = "it does not answer"
        self._warned_of: set[str] = set()
        self._messages: deque[tuple[int, str]] = deque()

    @property
    def is_own_thread(self) -> bool:
        return threading.current_thread() is self._thread

    @property
    def is_making_progress(self) -> bool:
        return self._thread.is_alive() and self.mistake is None and not self._is_silent

    def open(self) -> bool:
        """Start opening the logger, and wait briefly on the first call. Return whether it is open."""
        if self._thread.ident is None:
            self._thread.start()
            is_patient = self._tracker is not None and self._tracker.is_worth_waiting_for
            if not self._has_tried.wait(None if is_patient else OPENING_SECONDS):
                self._warn_of_outage()
            self._show_messages()
        return self._is_open

    def start(self, spool: Spool | None) -> None:
        """Start sending, first the rows that an earlier process left in `spool`."""
        with self._changed:
            self._spool, self._may_send = spool, True
            for write in self._writes:
                self._record(write)
            self._changed.notify_all()

    def put(self, write: Write) -> None:
        with self._changed:
            if not self._writes:
                self._last_progress = time.monotonic()
            elif self._is_silent and self._may_send:
                self._warn_of_outage()
            self._record(write)
            self._writes.append(write)
            self._changed.notify_all()
            self._show_messages()

    def end(self, status: str) -> None:
        """Queue the run's status as the last write, and retry any failed write at once."""
        with self._changed:
            self._last_progress = time.monotonic()
            self.put(lambda: self.logger.finalize(status))
            self._is_ending = self._may_send = True
        if self._thread.ident is None:
            self._thread.start()

    def close(self) -> None:
        """Stop sending. A write that hangs is left to its thread, which does not keep the process alive."""
        with self._changed:
            self.is_closed = True
            self._changed.notify_all()
            self._show_messages()
        if self._spool is not None and self._has_ended:
            self._spool.remove()
        elif self._spool is not None:
            logging.getLogger("isotron").warning(
                f"{self.name} lacks some of this run: {self._problem}. Run the same command again to send it the rest."
            )

    @property
    def _is_silent(self) -> bool:
        return time.monotonic() - self._last_progress > SILENCE_SECONDS

    def _record(self, write: Write) -> None:
        if self._spool is not None and isinstance(write, Row):
            self._spool.add(write)

    def _work(self) -> None:
        if self._keep_trying(self._open_logger, is_permanent=lambda error: False):
            self._queue_backlog()
        while not self._has_ended and (write := self._next_write()) is not None:
            if isinstance(write, Row):
                is_done = self._keep_trying(partial(self._send, write), is_bad_value)
            else:  # Retry settings only during an outage, since the metrics wait behind them.
                is_done = self._keep_trying(write, lambda error: not is_outage(error))
            if is_done:
                self._mark_done()
        if self._tracker is not None:
            self._tracker.release()

    def _open_logger(self) -> None:
        try:
            getattr(self.logger, "experiment", None)
        except Exception as error:
            self.mistake = None if is_outage(error) else error
            raise
        self.mistake, self._is_open = None, True

    def _queue_backlog(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._may_send or self.is_closed)
        rows = self._spool.backlog if self._spool else []
        if rows and self._tracker is not None:
            rows = self._tracker.missing(rows)
        if rows:
            self._messages.append((logging.INFO, f"Sending {self.name} {len(rows):,} rows of metrics that it missed."))
        with self._changed:
            self._writes.extendleft(reversed(rows))

    def _next_write(self) -> Write | None:
        with self._changed:
            self._changed.wait_for(lambda: self._writes or self.is_closed)
            return None if self.is_closed else self._writes[0]

    def _send(self, row: Row) -> None:
        self.logger.log_metrics(row.metrics, row.step)

    def _mark_done(self) -> None:
        has_arrived = self._tracker is None or not self._tracker.confirms_only_at_the_end
        with self._changed:
            write = self._writes.popleft()
            self._last_progress = time.monotonic()
            self._has_ended = self._is_ending and not self._writes
            if self._spool is not None and isinstance(write, Row) and has_arrived and not self.is_closed:
                self._spool.mark_sent()

    def _keep_trying(self, call: Callable[[], object], is_permanent: Callable[[Exception], bool]) -> bool:
        """Retry `call` until it succeeds or is refused for good. Return False if the outbox is closed first."""
        pause = FIRST_RETRY_SECONDS
        while not self.is_closed:
            try:
                call()
            except Exception as error:  # Whatever a logger raises, training goes on.
                if is_permanent(error):
                    self._warn("refusal", f"{self.name} refused a write, which is skipped: {reason_of(error)}.")
                    return True
                self._problem = reason_of(error)
                if self._may_send or self.mistake is None:  # Before the first step, a mistake becomes an error.
                    self._warn_of_outage()
            else:
                return True
            finally:
                self._has_tried.set()
            self._sleep(pause)
            pause = FIRST_RETRY_SECONDS if self._is_ending else min(2 * pause, _LONGEST_RETRY_SECONDS)
        return False

    def _sleep(self, seconds: float) -> None:
        with self._changed:
            was_ending = self._is_ending
            self._changed.wait_for(lambda: self.is_closed or self._is_ending != was_ending, seconds)

    def _warn_of_outage(self) -> None:
        self._warn("outage", f"Cannot log to {self.name}: {self._problem}. The run goes on, and keeps its metrics.")

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._warned_of:
            self._warned_of.add(topic)
            self._messages.append((logging.WARNING, message))

    def _show_messages(self) -> None:
        """Log from the caller's thread. A message from the background thread could be lost inside `quietly`."""
        while self._messages:
            logging.getLogger("isotron").log(*self._messages.popleft())


def divert(logger: Logger) -> Outbox:
    """Route all of a logger's writes through an outbox, until Lightning finalizes it at the end of the stage.

    The logger's class is swapped for a subclass. It stays the same object, so that callbacks find it in
    `trainer.loggers` with its type and all its methods.
    """
    kind: Any = type(logger)
    outbox = Outbox(logger)

    def log_metrics(self: Logger, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if outbox.is_own_thread:
            kind.log_metrics(self, metrics, step)
        else:
            outbox.put(Row({name: _snapshot(value) for name, value in metrics.items()}, _snapshot(step)))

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


def _snapshot(value: Any) -> Any:
    """Read a scalar tensor, which may have changed by the time it is sent."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


class _Unreachable:
    """The `experiment` of a logger that is not open yet. It ignores every call, as Lightning's does on other ranks."""

    def __getattr__(self, name: str) -> "_Unreachable":
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> "_Unreachable":
        return self

    def __getitem__(self, key: str) -> "_Unreachable":
        return self

    def __setitem__(self, key: str, value: Any) -> None:
        pass

    __iter__ = None  # Or `__getitem__` would make a loop over it endless.
