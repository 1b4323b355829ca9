"""Catches signals during a block, and then restores the host program's handlers."""

import os
import signal
import socket
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

_handlers: list[Callable[[int, object], None]] = []
"""The handlers that `handled` has installed."""


def requeue_signal() -> signal.Signals | None:
    """Return the signal on which submitit requeues this job, if the process is one of submitit's."""
    if "SUBMITIT_EXECUTOR" not in os.environ:
        return None
    return signal.Signals["SIG" + os.environ.get("SUBMITIT_PREEMPT_SIGNAL", "USR2")]


@contextmanager
def handled(numbers: Collection[int], handler: Callable[[int, object], None]) -> Iterator[None]:
    """Install `handler` for the block. Only the main thread can, so on another thread this does nothing."""
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.getsignal(number) for number in numbers if is_main}
    _handlers.append(handler)
    try:
        for number in before:
            signal.signal(number, handler)
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)
        _handlers.remove(handler)


@contextmanager
def noticed_at_once(numbers: Collection[int], notice: Callable[[threading.Event], None]) -> Iterator[None]:
    """Call `notice` on a thread at the first of these signals, with an event that is set when the block ends.

    Python runs a handler only between bytecodes, and so never while the main thread waits in a collective.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    reader, writer = socket.socketpair()
    ended = threading.Event()

    def listen() -> None:
        with reader:
            while received := reader.recv(1):
                if received[0] in numbers:
                    notice(ended)
                    ended.wait()

    with writer:
        writer.setblocking(False)
        threading.Thread(target=listen, name="isotron-signals", daemon=True).start()
        before = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        try:
            yield
        finally:
            signal.set_wakeup_fd(before)
            ended.set()


def _reset_in_forked_worker() -> None:
    """Let SIGTERM end a worker, as its pool expects, and keep that signal from reaching the parent's listener."""
    if signal.getsignal(signal.SIGTERM) in _handlers:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


os.register_at_fork(after_in_child=_reset_in_forked_worker)
