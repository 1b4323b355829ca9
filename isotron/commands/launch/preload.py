"""Importing this imports all that a rank needs, so that ranks forked afterwards start at once."""

from isotron.commands.main import collect_garbage_rarely, keep_freed_memory

collect_garbage_rarely()
keep_freed_memory()

import isotron.commands.launch.jobs  # noqa: E402, F401
