"""Importing this imports all that a rank needs, so that ranks forked afterwards start at once."""

from isotron.commands.main import collect_garbage_rarely

collect_garbage_rarely()

import isotron.commands.jobs  # noqa: E402, F401
