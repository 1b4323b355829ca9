"""`isotron generate`"""

import argparse
import json
import sys
from collections.abc import Sequence
from typing import Any

from isotron.commands.console import configure_console
from isotron.commands.failures import explained_failures
from isotron.commands.main import COMMANDS
from isotron.configs.generation import parse_generation
from isotron.errors import IsotronError


def main(arguments: Sequence[str]) -> None:
    options = vars(_parser().parse_intermixed_args(arguments))
    name, prompts, images, is_chat, as_json, device = map(
        options.pop, ("model", "prompts", "image", "chat", "json", "device")
    )
    settings = {key: value for key, value in options.items() if value is not None}
    parse_generation(settings)
    prompts = prompts or [line.rstrip("\r\n") for line in ([] if sys.stdin.isatty() else sys.stdin) if line.strip()]
    if not prompts:
        raise IsotronError("Give prompts as arguments, or one on each line of standard input.")
    configure_console()
    from isotron.models.stored import restore_any

    with explained_failures():
        answers = _answers(restore_any(name, device), prompts, images, is_chat, settings)
    for prompt, answer in zip(prompts, answers, strict=True):
        print(json.dumps({"prompt": prompt, "completion": answer}, ensure_ascii=False) if as_json else answer)


def _answers(model: Any, prompts: list[str], images: list[str], is_chat: bool, settings: dict[str, Any]) -> list[str]:
    kind = model._blueprint.kind
    if (images and kind != "neva") or (is_chat and kind in ("bert", "t5")) or (settings and kind == "bert"):
        raise IsotronError(f"This is a {kind} model. --image is for NeVA, --chat for GPT, and BERT takes no options.")
    if kind == "bert":
        return [" ".join(guesses[0]["token"] for guesses in masks) for masks in model.fill_mask(prompts, top_k=1)]
    if kind == "neva":
        results = model.generate([{"prompt": prompt, "image": images} for prompt in prompts], settings)
        return [result["clean_response"] for result in results]
    inputs = [[{"role": "user", "content": prompt}] if is_chat else prompt for prompt in prompts]
    return model.generate(inputs, settings)["completions"]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="isotron generate", description=COMMANDS["generate"])
    add = parser.add_argument
    add("model", help="a saved model, a Hugging Face folder or hf://org/name")
    add("prompts", nargs="*", default=[], help="by default, one on each line of standard input")
    add("--chat", action="store_true", help="make each prompt a user's turn of the model's chat template")
    add("--image", action="append", default=[], help="a picture for NeVA; may be repeated")
    add("--json", action="store_true", help="print a JSON object for each prompt")
    add("--device", help="such as cuda; by default the CPU")
    add("--max-length", type=int, help="new tokens at most; by default 30")
    add("--min-length", type=int)
    add("--sample", dest="use_greedy", action="store_false", default=None, help="the next three imply it")
    add("--temperature", type=float)
    add("--top-k", type=int)
    add("--top-p", type=float)
    add("--repetition-penalty", type=float)
    add("--stop", dest="end_strings", action="append", help="end an answer before this text; may be repeated")
    add("--seed", type=int)
    return parser
