"""Runs Python in forks of a server that has imported the training stack, which saves each process about 7 seconds.

A test of imports, or of an environment variable that is read during them, needs `subprocess` and a fresh Python.
"""

import atexit
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from multiprocessing import forkserver, util
from pathlib import Path
from subprocess import CompletedProcess
from types import ModuleType
from unittest.mock import patch

_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT}


def start_fork_server():
    """Start the server unless it is running. Isotron's launcher then forks its ranks from it too."""
    forkserver.set_forkserver_preload(["tests.support.preload"])
    forkserver.ensure_running()


def run_python(*arguments, timeout=400, **options):
    """Run `python *arguments`, as `subprocess.run` would with `capture_output` and `text`."""
    with Python(*arguments, **options) as process:
        return process.finish(timeout)


def run_isotron(*arguments, **options):
    return run_python("-m", "isotron", *arguments, **options)


class Python:
    """A running `python -c CODE ...`, `python -m MODULE ...` or `python SCRIPT ...`, in a session of its own.

    `env` is added to the environment. Leaving the `with` block kills what is left of the process and its children.
    With `forks`, the Pythons that it starts through `subprocess.Popen`, as launchers do, are forks too.
    """

    def __init__(self, *arguments, env=None, forks=False):
        start_fork_server()
        self._arguments = [str(argument) for argument in arguments]
        self._folder = tempfile.TemporaryDirectory()
        self._streams = [Path(self._folder.name, name) for name in ("stdout", "stderr")]
        job = self._arguments, os.environ | (env or {}), self._streams, forks
        self._process = multiprocessing.get_context("forkserver").Process(target=_be_python, args=job)
        self._process.start()
        self.pid = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.is_running():
            with suppress(ProcessLookupError):  # It may not have its own session yet.
                os.killpg(self.pid, signal.SIGKILL)
            self._process.kill()
            self._process.join()
        self._folder.cleanup()

    def is_running(self):
        return self._process.is_alive()

    def finish(self, timeout=400):
        self._process.join(timeout)
        output = [path.read_text() for path in self._streams]
        assert not self.is_running(), f"{self._arguments} is still running after {timeout} s:\n{''.join(output)}"
        return CompletedProcess(self._arguments, self._process.exitcode, *output)


class _ForkedPopen:
    """The part of `subprocess.Popen` that Lightning, torchrun and submitit use. The fork has none of their state."""

    def __init__(self, args, env, stdout=None, stderr=None):
        arguments = args[2:] if args[1] == "-u" else args[1:]
        job = list(arguments), dict(env), [stream.name for stream in (stdout, stderr) if stream], True
        self._process = multiprocessing.get_context("forkserver").Process(target=_be_python, args=job)
        with patch.dict(sys.modules, __main__=ModuleType("__main__")):  # Or the fork would import the main script.
            self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    returncode = property(poll)


def _new_popen(cls, args, env=None, stdout=None, stderr=None, **_):
    return _ForkedPopen(args, env, stdout, stderr) if args[0] == sys.executable else object.__new__(cls)


def _be_python(arguments, environment, streams, forks):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in enumerate(streams, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    # A command that starts ranks finds its own server running. That one keeps the stop signals blocked.
    with patch.object(util, "spawnv_passfds", _fork_in_place_of_spawn):
        start_fork_server()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    if forks:
        subprocess.Popen.__new__ = _new_popen
    try:
        _run_as_main(*arguments)
    except Exception:
        sys.excepthook(*sys.exc_info())
        sys.exit(1)
    finally:
        atexit._run_exitfuncs()


def _run_as_main(first, *rest):
    sys.path.insert(0, str(Path.cwd() if first in ("-c", "-m") else Path(first).absolute().parent))
    if first == "-c":
        sys.argv = [first, *rest[1:]]
        sys.modules["__main__"] = main = ModuleType("__main__")
        exec(rest[0], vars(main))
    elif first == "-m":
        sys.argv = list(rest)
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = [first, *rest]
        runpy.run_path(first, run_name="__main__")


def _fork_in_place_of_spawn(_python, arguments, kept_descriptors):
    """Run the code of a `python -c` in a fork of this process."""
    if pid := os.fork():
        return pid
    try:
        for descriptor in {int(path.name) for path in Path("/dev/fd").iterdir()} - {0, 1, 2, *kept_descriptors}:
            with suppress(OSError):  # One of them was the listing's own.
                os.close(descriptor)
        forkserver._forkserver._lock.release()  # The caller holds it, and this server's forks start servers too.
        exec(arguments[-1], {})
    finally:
        os._exit(0)
