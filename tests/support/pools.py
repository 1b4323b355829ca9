"""Groups of real ranks that stay up, so that the tests of a module share their start-up."""

import multiprocessing
import os
import pickle
import signal
import tempfile
import traceback
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch

from isotron.parallel.cluster import RENDEZVOUS_FILE
from tests.support.processes import start_fork_server
from tests.support.runs import ON_GPU


class RankPools:
    """One pool for each number of ranks, started on first use. The `on_ranks` fixture is its `call`."""

    def __init__(self):
        self._pools = {}

    def call(self, count, function, *arguments, **options):
        """Call a module-level function on `count` ranks, and return each one's result. One rank is this process."""
        if count == 1:
            return [function(*arguments, **options)]
        if ON_GPU and count > torch.cuda.device_count():
            pytest.skip(f"It needs {count} GPUs.")
        if count not in self._pools:
            self._pools[count] = _Pool(count)
        try:
            return self._pools[count].call(pickle.dumps((Path.cwd(), function, arguments, options)))
        except BaseException:
            self._pools.pop(count).close()  # Its ranks may no longer be in step.
            raise

    def close(self):
        while self._pools:
            self._pools.popitem()[1].close()


class _Pool:
    def __init__(self, count):
        start_fork_server()
        context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
        self._folder = tempfile.TemporaryDirectory()
        shared = {RENDEZVOUS_FILE: f"{self._folder.name}/store", "NODE_RANK": "0"}
        shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(count))
        self._ranks = {}
        for rank in range(count):
            ours, theirs = context.Pipe()
            environment = os.environ | shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
            self._ranks[ours] = context.Process(target=_serve, args=(theirs, environment))
            self._ranks[ours].start()
            theirs.close()

    def call(self, request):
        for connection in self._ranks:
            connection.send_bytes(request)
        results = {}
        while waiting := self._ranks.keys() - results.keys():
            for connection in wait(waiting):
                failure, results[connection] = pickle.loads(connection.recv_bytes())
                if failure:
                    pytest.fail(failure, pytrace=False)
        return [results[connection] for connection in self._ranks]

    def close(self):
        for connection, process in self._ranks.items():
            process.kill()
            process.join()
            connection.close()
        self._folder.cleanup()


def _serve(connection, environment):
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # The fork server blocks the signals that stop a process.
    os.environ.clear()
    os.environ.update(environment)
    with suppress(EOFError):
        while True:
            folder, function, arguments, options = pickle.loads(connection.recv_bytes())
            os.chdir(folder)
            try:
                answer = None, function(*arguments, **options)
            except BaseException:
                answer = f"Rank {environment['RANK']} failed.\n{traceback.format_exc()}", None
            connection.send_bytes(pickle.dumps(answer))
    os._exit(0)  # A clean exit would wait for the other ranks.
