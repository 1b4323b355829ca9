"""Runs transformers' own server, as a guide does."""

import shlex
import socket
import time
from contextlib import contextmanager

from tests.support.processes import Python


@contextmanager
def transformers_server(line):
    """Run a `transformers serve ... --port 8000` command on a free port instead, and yield it once it is open."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = shlex.split(line.replace("--port 8000", f"--port {port}"))[1:]
    with Python("-m", "transformers.cli.transformers", *arguments) as server:
        while not _is_open(port):
            assert server.is_running(), server.finish().stderr
            time.sleep(0.05)
        yield port


def _is_open(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
