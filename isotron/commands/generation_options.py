"""The command-line options that `isotron generate` and `isotron predict` share."""

import argparse
import json
from pathlib import Path
from typing import Any

from isotron.configs.files import read_json_value
from isotron.data.records.limits import TOO_DEEP
from isotron.data.records.record import BadRecordError, within_limits
from isotron.errors import printable


def add_generation_options(parser: argparse.ArgumentParser) -> None:
    """Add the chat template's arguments and the generation settings. Each is None unless it is given."""
    add = parser.add_argument_group("generating").add_argument
    add("--tools", type=_json_file, help="a JSON file with the tools that the model may call; implies --chat")
    add("--chat-template-kwargs", type=_json_text, help="such as '{\"enable_thinking\": false}'; implies --chat")
    add("--max-length", type=int, help="new tokens at most; by default an answer goes on until it ends")
    add("--min-length", type=int, help="new tokens at least, before an answer may end")
    add("--sample", dest="use_greedy", action="store_false", default=None, help="the next three imply it")
    add("--temperature", type=float)
    add("--top-k", type=int)
    add("--top-p", type=float)
    add("--repetition-penalty", type=float)
    add("--stop", dest="end_strings", action="append", help="end an answer before this text; may be repeated")
    add("--seed", type=int)


def _json_file(name: str) -> Any:
    try:
        return read_json_value(Path(name).expanduser())
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {printable(name)} as JSON: {error}") from error


def _json_text(text: str) -> Any:
    try:
        return within_limits(json.loads(text))
    except RecursionError:
        raise argparse.ArgumentTypeError(f"it {TOO_DEEP}") from None
    except BadRecordError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"cannot read it as JSON: {error}") from error
