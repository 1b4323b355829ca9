"""Lets a command that takes a model take the folder of the run that trained it."""

import os
from pathlib import Path

from isotron.convert.location import CONFIG_FILE
from isotron.errors import IsotronError
from isotron.runs.stored_run import JOB_FILE


def model_in(name: str) -> str:
    """Return the saved model of a run folder. Any other name is returned as it is."""
    folder = Path(name).expanduser()
    if os.path.exists(folder / "model" / CONFIG_FILE):  # noqa: PTH110  Unlike Path.exists, it never raises.
        return str(folder / "model")
    if os.path.exists(folder / JOB_FILE):  # noqa: PTH110
        checkpoints = sorted(folder.glob("checkpoints/step-*"), key=lambda path: (len(path.name), path.name))
        advice = f", or name a checkpoint such as {checkpoints[-1]}" if checkpoints else ""
        raise IsotronError(f"The run in {name} has not saved its model yet. Let it finish{advice}.")
    return name
