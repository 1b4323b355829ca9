"""A command owns its process, so here, and only here, Isotron configures logging."""

import logging
import os
import warnings

from isotron.process_state import redact_output
from isotron.progress import PlainConsole, console

output = PlainConsole()


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        console.print(prefix + record.getMessage(), style="yellow" if prefix else None)


def configure_console() -> None:
    """Show Isotron's messages, and of the libraries' only the errors."""
    redact_output()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
    if not output.is_terminal:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    import lightning.pytorch  # noqa: F401  It sets its loggers' levels on import.

    for library in ("lightning", "lightning.pytorch", "lightning.fabric", "megatron"):
        logging.getLogger(library).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=r"(lightning|megatron|torch)\.")
    logger = logging.getLogger("isotron")
    logger.handlers = [_Handler()]
    logger.propagate = False
    logger.setLevel(logging.INFO)
