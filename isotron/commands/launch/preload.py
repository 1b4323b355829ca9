"""Importing this imports all that a rank needs, so that ranks forked afterwards start at once."""

from isotron.allocator import keep_freed_memory
from isotron.commands.main import collect_garbage_rarely

collect_garbage_rarely()
keep_freed_memory()

import isotron.commands.launch.jobs  # noqa: E402, F401
