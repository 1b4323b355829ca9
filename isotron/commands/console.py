"""Sets up a command's output and logging, and explains the failures that are not bugs."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from isotron.errors import IsotronError, is_out_of_memory
from isotron.process_state import redact_output
from isotron.progress import PlainConsole, console

output = PlainConsole()


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        console.print(prefix + record.getMessage(), style="yellow" if prefix else None)


def configure_console() -> None:
    """Show Isotron's messages, and only the errors of libraries. Only a command may do this: it owns its process."""
    redact_output()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
    if not output.is_terminal:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    for library in ("lightning", "lightning.pytorch", "lightning.fabric", "megatron"):
        logging.getLogger(library).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=r"(lightning|megatron|torch)\.")
    logger = logging.getLogger("isotron")
    logger.handlers = [_Handler()]
    logger.propagate = False
    logger.setLevel(logging.INFO)


@contextmanager
def explained_failures() -> Iterator[None]:
    """Replace the traceback or silent exit of a failure that is not a bug with a message."""
    try:
        yield
    except SystemExit as stop:
        if type(stop).__name__ != "SIGTERMException":  # Lightning raises this on SIGTERM, and would exit with 0.
            raise
        raise IsotronError("SIGTERM came before there was a result.") from stop
    except (MemoryError, RuntimeError) as error:
        if "Could not determine home directory" in str(error):
            raise IsotronError("A path starts with ~ and a name that is no user's. Is a slash missing?") from error
        if not is_out_of_memory(error):
            raise
        raise IsotronError(
            "Out of memory. Another program may be using the device. Otherwise check the model's sizes "
            "(model.hidden_size, model.num_layers, model.vocab_size), and give `isotron plan` the same arguments: it "
            "lists the layouts that need less. If answers were being generated, set model.micro_batch_size=1."
        ) from error
