"""Runs copies of a model on one device or several, and returns their predictions in the input's order."""

import os
import signal
import traceback
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from isotron.commands.console import configure_console, explained_failures
from isotron.commands.launch.ranks import follow_supervisor, process_context
from isotron.commands.predict.journal import Prediction
from isotron.commands.predict.predictor import Predictor, Window
from isotron.commands.predict.request import Request
from isotron.commands.predict.tasks import open_predictor
from isotron.errors import IsotronError
from isotron.models.base import usable_device
from isotron.redaction import known_secrets
from isotron.training.runtime import Runtime

_WINDOWS_AHEAD = 8
"""The most finished windows for each replica that may wait for an earlier, slower one."""


def choose_devices(device: str | None, count: int | None) -> list[str]:
    """Name a device for each replica. By default there is one on each GPU, or else one on the CPU."""
    gpus = torch.cuda.device_count()
    device = device or ("cuda" if gpus else "cpu")
    if device == "cuda" and gpus:
        if count and count > gpus:
            raise IsotronError(f"--devices is {count}, but this machine has {gpus} GPU{'s' * (gpus > 1)}.")
        return [f"cuda:{index}" for index in range(count or gpus)]
    usable_device(device)
    if device != "cpu" and count not in (None, 1):
        raise IsotronError(f"--device {device} is one device. Choose among GPUs with CUDA_VISIBLE_DEVICES.")
    return [device] * (count or 1)


def predicted(
    predictor: Predictor[Any], request: Request, devices: Sequence[str], windows: Iterable[Window]
) -> Generator[list[Prediction], None, None]:
    """Yield each window's predictions, in order. Closing the iterator ends the processes that it started."""
    if len(devices) == 1:
        runtime = _loaded(predictor, devices[0], request.dtype)
        yield from (predictor.predict(runtime, window) for window in windows)
        return
    threads = max(torch.get_num_threads() // len(devices), 1)
    with ExitStack() as stack:
        replicas = [stack.enter_context(_Replica(request, device, threads)) for device in devices]
        yield from _in_order(replicas, windows)


def _loaded(predictor: Predictor[Any], name: str, dtype: str) -> Runtime:
    device = usable_device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    runtime = Runtime(predictor.spec)
    runtime.network.eval()
    runtime.build_alone(device, getattr(torch, dtype))
    return runtime


def _in_order(replicas: Sequence["_Replica"], windows: Iterable[Window]) -> Iterator[list[Prediction]]:
    """Give each window to the next replica that is free."""
    numbered = enumerate(windows)
    upcoming = next(numbered, None)
    idle = list(replicas)
    busy: dict[Any, tuple[_Replica, int]] = {}
    finished: dict[int, list[Prediction]] = {}
    due = 0
    while upcoming or busy:
        while upcoming and idle and len(finished) < _WINDOWS_AHEAD * len(replicas):
            replica = idle.pop()
            replica.send(upcoming[1])
            busy[replica.connection] = replica, upcoming[0]
            upcoming = next(numbered, None)
        for connection in wait(list(busy)):
            replica, number = busy.pop(connection)
            finished[number] = replica.receive()
            idle.append(replica)
        while due in finished:
            yield finished.pop(due)
            due += 1


class _Replica:
    """A process that holds the whole model, and answers each window that it is sent."""

    def __init__(self, request: Request, device: str, threads: int) -> None:
        context = process_context()
        self._device = device
        self.connection, self._other_end = context.Pipe()
        arguments = self._other_end, dict(os.environ), known_secrets(), request, device, threads
        self._process = context.Process(target=_serve, args=arguments)

    def __enter__(self) -> "_Replica":
        self._process.start()
        self._other_end.close()
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.join()
        self.connection.close()

    def send(self, window: Window) -> None:
        try:
            self.connection.send(window)
        except OSError:
            self.receive()  # The process has ended, and this reports why.

    def receive(self) -> list[Prediction]:
        try:
            reply = self.connection.recv()
        except (EOFError, OSError):
            self._process.join()
            code = self._process.exitcode
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
            hint = " Perhaps it ran out of memory." * (code == -signal.SIGKILL)
            raise IsotronError(f"The process for {self._device} {how}.{hint}") from None
        if isinstance(reply, str):
            raise IsotronError(reply)
        return reply


def _serve(
    connection: Connection,
    environment: dict[str, str],
    secrets: dict[str, bool],
    request: Request,
    device: str,
    threads: int,
) -> None:
    """Answer each window with its predictions, or with the message of an error."""
    follow_supervisor(environment, secrets)
    configure_console()
    torch.set_num_threads(threads)
    try:
        with explained_failures():
            predictor = open_predictor(request)
            runtime = _loaded(predictor, device, request.dtype)
            while True:
                connection.send(predictor.predict(runtime, connection.recv()))
    except (EOFError, ConnectionError):  # The command has ended.
        return
    except IsotronError as error:
        connection.send(str(error))
    except Exception:
        connection.send(f"The process for {device} failed.\n{traceback.format_exc()}")
