import gc
import logging
import os
from contextlib import closing, suppress
from pathlib import Path

import pytest
from hypothesis import settings

from isotron import redaction
from isotron.commands.main import collect_garbage_rarely

LONGEST_FILES = ("_parity", "_layouts", "_launching", "_kills", "_stalls", "_slurm", "_outages", "_limits", "_manual")

pytest.register_assert_rewrite("tests.support")
collect_garbage_rarely()
settings.register_profile("isotron", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("isotron")

# Ranks and commands that the tests start inherit these.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
if not os.environ.get("ISOTRON_TEST_GPU"):
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["HF_HUB_DISABLE_UPDATE_CHECK"] = "1"  # The `transformers` command would ask the network for a newer release.
os.environ["ARROW_DEFAULT_MEMORY_POOL"] = "system"  # The default pool reserves 1 GiB, which a memory cap would count.
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
# With more ranks than cores, gloo's network thread preempts the thread that woke it, and then spins on that thread's
# lock. Batch scheduling has no such preemption.
with suppress(AttributeError, OSError):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_configure(config):
    if "not download" in config.option.markexpr:
        os.environ["HF_HUB_OFFLINE"] = "1"


def pytest_collection_modifyitems(items):
    """Start with the files that take longest, so that no worker is left with one of them at the end."""
    items.sort(key=lambda item: not item.path.stem.endswith(LONGEST_FILES))


def pytest_collection_finish():
    gc.freeze()  # Each `gc.collect()` would otherwise go over all that has been imported.


@pytest.fixture(autouse=True, scope="session")
def _with_a_scratch_cache(tmp_path_factory):
    os.environ.setdefault("HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True, scope="session")
def _with_shortcuts():
    from tests.support.composing import cache_parsing
    from tests.support.shortcuts import take_shortcuts

    cache_parsing()
    take_shortcuts()


@pytest.fixture(autouse=True, scope="session")
def _with_our_fork_server(_with_a_scratch_cache):
    """Start the server before Isotron's launcher starts one that preloads less. A run of a few tests may need none."""
    if "PYTEST_XDIST_WORKER" in os.environ:
        from tests.support.processes import start_fork_server

        start_fork_server()


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _with_plain_logging():
    """Commands that run inside the test process take over the logger."""
    yield
    logger = logging.getLogger("isotron")
    logger.handlers, logger.propagate = [], True
    logger.setLevel(logging.NOTSET)


@pytest.fixture(autouse=True)
def _without_earlier_secrets():
    """A process remembers its secrets, and would hide them in the messages that later tests look for."""
    redaction._known.clear()


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from tests.support.reference import save_tiny_model

    return save_tiny_model("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def on_ranks():
    """`on_ranks(2, function, *arguments)` calls a function on two real ranks, and returns each one's result."""
    from tests.support.pools import RankPools

    with closing(RankPools()) as pools:
        yield pools.call
