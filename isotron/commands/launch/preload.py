"""Imports everything that a rank needs, so that ranks forked afterwards start at once."""

import signal

from isotron.allocator import keep_freed_memory
from isotron.commands.main import collect_garbage_rarely

# A signal to the whole process group must not end the process that reports the ranks' exit codes. Ranks unblock them.
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT})
collect_garbage_rarely()
keep_freed_memory()

import isotron.commands.launch.jobs  # noqa: E402, F401
