"""`isotron predict` runs a model over a file, and writes each of its records with a prediction."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from isotron.commands.console import configure_console, explained_failures
from isotron.commands.generation_options import add_generation_options
from isotron.commands.launch.ranks import warm_up_for
from isotron.commands.main import COMMANDS
from isotron.commands.predict.inputs import require_input
from isotron.commands.predict.outputs import require_output
from isotron.commands.predict.request import TASKS, Request
from isotron.commands.run_model import model_in
from isotron.configs.data import text_codec
from isotron.convert.location import require_local_model
from isotron.data.records.record import plain_name

LIBRARY_SETTINGS = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64", "LRU_CACHE_CAPACITY": "64"}
"""Limits for oneDNN's and torch's caches of kernels, which grow by hundreds of MiB as matmuls of new shapes arrive.
The libraries read these environment variables once, and keep them for the life of the process."""


@explained_failures()
def main(arguments: Sequence[str]) -> None:
    options = vars(_parser().parse_args(arguments))
    request = Request.parse(options | {"model": model_in(options["model"])})
    require_local_model(request.model, "MODEL")
    require_output(request.output, require_input(request.input), request.overwrite)
    configure_console()
    if "torch" not in sys.modules:  # A program that uses torch itself keeps its own settings.
        os.environ.update(LIBRARY_SETTINGS | dict(os.environ))
    warm_up_for(request.devices or 1)
    from isotron.commands.predict.run import predict

    predict(request)


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError("it should be a whole number above 0")
    return int(text)


def _names(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if len(set(map(plain_name, names)) - {""}) < len(names):
        raise argparse.ArgumentTypeError("it should have a different name for each column, such as label,text")
    return names


def _encoding(name: str) -> str:
    try:
        return text_codec(name)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"it should be {error}") from error


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="isotron predict", description=COMMANDS["predict"], allow_abbrev=False)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a run folder, a saved model, a checkpoint, a Hugging Face folder or hf://NAME")
    add("input", metavar="INPUT", help="any records that training reads, or a .txt file with a text on each line")
    add("output", metavar="OUTPUT", type=Path, help="a new .jsonl or .csv file")
    add("--task", choices=TASKS, help="by default what the model's head is for")
    add("--overwrite", action="store_true", help="replace OUTPUT if it exists")
    add("--restart", action="store_true", help="discard the predictions of an unfinished run")

    add = parser.add_argument_group("columns", "By default, those that the model was trained on.").add_argument
    add("--text-key", metavar="COLUMN", action="append", help="the text, words or prompt; repeat it to join columns")
    add("--text-pair-key", metavar="COLUMN", action="append", help="a classifier's second text")
    add("--column-names", metavar="A,B", type=_names, help="names for the columns of a table that has no header")
    add("--prompt-template", help="lay out a prompt as in training, such as 'Q: {question} A: {answer}'")
    add("--chat", action=argparse.BooleanOptionalAction, help="make each prompt a user's turn; by default as trained")
    add("--image-folder", help="where NeVA's images are; by default beside INPUT")
    add("--text", action="store_true", help="read each line of INPUT as one text, whatever the file's name")
    add("--encoding", type=_encoding, help="of INPUT, such as latin-1; by default UTF-8, UTF-16 or UTF-32")
    add("--prediction-key", metavar="COLUMN", default="prediction", help="the name of the new column")

    add = parser.add_argument_group("classifying and embedding").add_argument
    add("--probabilities", action="store_true", default=None, help="also write the probability of every label")
    add("--prompt-name", help="embed with this prompt of the model's, such as query or document")
    add("--prompt", help="embed with this text before each input")
    add("--max-seq-length", type=_count, help="truncate texts to this many tokens; by default as in training")

    add_generation_options(parser)

    add = parser.add_argument_group("hardware").add_argument
    add("--device", help="such as cpu or cuda:1; by default the GPUs if there are any")
    add("--devices", type=_count, metavar="N", help="GPUs, or processes on the CPU; by default all GPUs, or 1")
    add("--dtype", choices=["float32", "bfloat16", "float16"], default="float32", help="by default float32")
    add("--batch-size", type=_count, help="prompts that are decoded together; by default 16")
    return parser
