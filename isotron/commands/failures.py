"""Failures that are no bug, and so get a message in place of a traceback or a silent exit."""

from collections.abc import Iterator
from contextlib import contextmanager

from isotron.errors import IsotronError, is_out_of_memory


@contextmanager
def explained_failures() -> Iterator[None]:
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
