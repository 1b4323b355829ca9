"""A command owns its process, so here, and only here, Isotron configures logging."""

import logging
import os
import warnings

from rich.console import Console

from isotron.progress import console

# Users' text is printed as it is, never as markup.
output = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        console.print(prefix + record.getMessage(), style="yellow" if prefix else None)


def configure_console() -> None:
    """Show Isotron's messages, and of the libraries' only the errors."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not output.is_terminal:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    import lightning.pytorch  # noqa: F401  It sets its loggers' levels on import.

    for library in ("lightning", "lightning.pytorch", "lightning.fabric", "megatron"):
        logging.getLogger(library).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=r"(lightning|megatron|torch)\.")
    logger = logging.getLogger("isotron")
    logger.handlers, logger.propagate = [_Handler()], False
    logger.setLevel(logging.INFO)
