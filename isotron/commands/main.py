"""The entry point. It imports a subcommand only to run it, so `isotron --help` answers at once."""

import gc
import io
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from isotron.allocator import keep_freed_memory
from isotron.errors import IsotronError, did_you_mean
from isotron.process_state import redact_output
from isotron.redaction import conceal_arguments, conceal_environment

COMMANDS = {
    "train": "Train a recipe. Run the same command again to resume.",
    "plan": "Show a job's size, its memory, the layouts that fit and an sbatch script, without running it.",
    "validate": "Score the validation set, or with split=test the test set.",
    "runs": "List runs, with the settings in which they differ and their best metrics.",
    "verify": "Show that one step is the same however the batch is split.",
    "check-data": "Show what would be supervised, and every bad row, without loading weights.",
    "preprocess": "Tokenize text or records into .bin/.idx files for pretraining.",
    "generate": "Complete prompts or hold a conversation with a model, or with BERT fill masks.",
    "predict": "Run a model over a file, and write each record with its prediction. Run it again to resume.",
    "export": "Write a model or a checkpoint as a Hugging Face folder, or as a saved model.",
}
_JOB_COMMANDS = ("train", "validate", "verify", "check-data")
"""The commands whose `main` takes a job. Each is imported only once its config and file names have been checked."""

_USAGE = """usage: isotron COMMAND [--config-name RECIPE] [key=value ...]

{commands}

`isotron COMMAND --help` says more. To try it: isotron train --config-name gpt_sft"""


def collect_garbage_rarely() -> None:
    """Raise the collector's threshold. Imports create a million lasting objects, which it would scan repeatedly."""
    gc.set_threshold(100_000)


def main(
    arguments: Sequence[str] | None = None, *, default_recipe: str | None = None, nemo_config: str | None = None
) -> None:
    """Run a subcommand.

    A script in examples/ passes its `default_recipe`, and the `nemo_config` that NeMo's script of the same name
    would read from `--config-path`.
    """
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    conceal_environment()
    conceal_arguments(rest)
    redact_output()
    try:
        if command in ("-h", "--help"):
            print(_USAGE.format(commands="\n".join(f"  {name:12}{text}" for name, text in COMMANDS.items())))
        elif command == "--version":
            print(version("isotron"))
        elif command in COMMANDS:
            collect_garbage_rarely()
            keep_freed_memory()
            if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may lack a character of the user's text.
                sys.stdout.reconfigure(errors="backslashreplace")
            has_folder = any(argument.startswith(("--config-path", "--config_path", "-cp")) for argument in rest)
            name = nemo_config if has_folder else default_recipe
            recipe = ["--config-name", name] if name else []  # The user's own --config-name comes later, and wins.
            if command in _JOB_COMMANDS:
                import_module("isotron.commands.hydra_app").run_app(command, [*recipe, *rest])
            else:
                import_module(f"isotron.commands.{command}").main([*recipe, *rest])
        else:
            raise IsotronError(f"There is no command {command!r}.{did_you_mean(command, COMMANDS)} See isotron --help.")
    except IsotronError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
