"""`isotron generate` reads prompts from its arguments or standard input, and prints a model's answers."""

import argparse
import io
import os
import re
import stat
import sys
from collections.abc import Sequence
from contextlib import suppress

from isotron.commands.console import configure_console, explained_failures
from isotron.commands.generation_options import add_generation_options
from isotron.commands.main import COMMANDS
from isotron.commands.run_model import model_in
from isotron.configs.generation import parse_generation
from isotron.convert.location import require_local_model
from isotron.data.records.bad_records import BadRecords
from isotron.data.records.readers.json_records import read_json_records
from isotron.data.records.record import Record
from isotron.errors import IsotronError, printable_text
from isotron.process_state import print_exactly

RECORDS_START = re.compile(r'\s*(\[\s*)?\{\s*"')
"""The start of a JSONL file, or of a JSON array of records."""


@explained_failures()
def main(arguments: Sequence[str]) -> None:
    options = vars(_parser().parse_intermixed_args(arguments))
    name, prompts, images, as_json, as_text = map(options.pop, ("model", "prompts", "image", "json", "text"))
    device, dtype, template = map(options.pop, ("device", "dtype", "prompt_template"))
    context = {key: value for key in ("tools", "chat_template_kwargs") if (value := options.pop(key)) is not None}
    is_chat = options.pop("chat") or bool(context)
    settings = {key: value for key, value in options.items() if value is not None}
    parse_generation(settings)
    is_conversation = is_chat and not prompts and sys.stdin.isatty()
    prompts = prompts or ([] if sys.stdin.isatty() else _piped_prompts(as_text))
    if not prompts and not is_conversation:
        raise IsotronError("Give prompts as arguments, or pipe them in: one on each line, or a JSONL file of records.")
    if template is not None and not (prompts and isinstance(prompts[0], Record)):
        raise IsotronError("--prompt-template lays out records. Pipe in a JSONL file of them.")
    name = model_in(name)
    require_local_model(name)
    configure_console()
    from isotron.commands.answering import Answerer, hold_conversation, stream_answer, warn_of_faults
    from isotron.models.stored import restore_any

    answerer = Answerer(restore_any(name, device, dtype), images, is_chat, context, settings, template)
    if is_conversation:
        answerer.check()
        hold_conversation(lambda messages: answerer.answer([messages])[0], as_json)
        return
    if len(prompts) == 1 and sys.stdout.isatty() and not as_json and answerer.generates:
        stream_answer(lambda: answerer.answer(prompts)[0])
        return
    answers = answerer.answer(prompts)
    shown = str if _goes_to_a_file() else printable_text
    for answer in answers:
        print_exactly(answer.as_json() if as_json else shown(answer.text))
    warn_of_faults(answers)


def _goes_to_a_file() -> bool:
    """Tell whether standard output is a file. A pipe, as to `tee` or through `ssh`, may well end at a terminal."""
    with suppress(OSError):
        return stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode)
    return False


def _piped_prompts(as_text: bool) -> list[str] | list[Record]:
    try:
        text = sys.stdin.read().removeprefix("\ufeff")
    except UnicodeError as error:
        raise IsotronError(f"Standard input is not {sys.stdin.encoding} text. Pipe in prompts or JSONL.") from error
    if as_text or not RECORDS_START.match(text):
        return [line.rstrip("\r") for line in text.split("\n") if line.strip()]
    bad = BadRecords()
    records = list(read_json_records(io.StringIO(text, newline=None), "stdin", bad))
    try:
        bad.raise_any()
    except IsotronError as error:
        raise IsotronError(
            f"{error}\nThe input starts as JSON records do. To prompt with its lines, add --text."
        ) from error
    return records


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="isotron generate", description=COMMANDS["generate"])
    add = parser.add_argument
    add("model", help="a run folder, a saved model, a Hugging Face folder or hf://org/name")
    add("prompts", nargs="*", default=[], help="by default standard input: one on each line, or JSONL records")
    add("--text", action="store_true", help="read each piped line as a prompt, even if it is JSON")
    add("--prompt-template", help="lay out piped records as in training, such as 'Q: {question} A: {answer}'")
    add("--chat", action="store_true", help="make each prompt a user's turn; with no prompt, hold a conversation")
    add("--image", action="append", default=[], help="an image for NeVA; may be repeated")
    add("--json", action="store_true", help="print a JSON object for each prompt")
    add("--device", help="such as cuda; by default the CPU")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="by default float32")
    add_generation_options(parser)
    return parser
