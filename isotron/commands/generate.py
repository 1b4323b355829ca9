"""`isotron generate`"""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from isotron.commands.console import configure_console
from isotron.commands.failures import explained_failures
from isotron.commands.main import COMMANDS
from isotron.configs.generation import parse_generation
from isotron.errors import IsotronError, printable

_TURN_LENGTH = 256


def main(arguments: Sequence[str]) -> None:
    options = vars(_parser().parse_intermixed_args(arguments))
    name, prompts, images, is_chat, as_json, device = map(
        options.pop, ("model", "prompts", "image", "chat", "json", "device")
    )
    dtype = options.pop("dtype")
    context = {key: value for key in ("tools", "chat_template_kwargs") if (value := options.pop(key)) is not None}
    settings = {key: value for key, value in options.items() if value is not None}
    is_conversation = (is_chat or bool(context)) and not prompts and sys.stdin.isatty()
    if is_conversation:
        settings.setdefault("max_length", _TURN_LENGTH)
    parse_generation(settings)
    prompts = prompts or [line.rstrip("\r\n") for line in ([] if sys.stdin.isatty() else sys.stdin) if line.strip()]
    if not prompts and not is_conversation:
        raise IsotronError("Give prompts as arguments, or one on each line of standard input.")
    configure_console()
    from isotron.models.stored import restore_any

    with explained_failures():
        model = restore_any(name, device, dtype)
        if is_conversation:
            _converse(model, images, context, settings, as_json)
            return
        answers = _answers(model, prompts, images, is_chat or bool(context), context, settings)
    for prompt, answer in zip(prompts, answers, strict=True):
        print(json.dumps({"prompt": prompt, "completion": answer}, ensure_ascii=False) if as_json else answer)


def _converse(model: Any, images: list[str], context: dict[str, Any], settings: dict[str, Any], as_json: bool) -> None:
    from isotron.commands.conversation import hold_conversation

    # A missing template or picture should come to light before the user has typed anything.
    _answers(model, ["Hello"], images, True, context, settings | {"max_length": 0, "min_length": 0})
    hold_conversation(lambda messages: _answers(model, [messages], images, True, context, settings)[0], as_json)


def _answers(
    model: Any, prompts: list[Any], images: list[str], is_chat: bool, context: dict[str, Any], settings: dict[str, Any]
) -> list[str]:
    from isotron.models.base import runtime_of

    kind = runtime_of(model).spec.kind
    if (images and kind != "neva") or (is_chat and kind in ("bert", "t5")) or (settings and kind == "bert"):
        raise IsotronError(f"This is a {kind} model. --image is for NeVA, --chat for GPT, and BERT takes no options.")
    if kind == "bert":
        return [" ".join(guesses[0]["token"] for guesses in masks) for masks in model.fill_mask(prompts, top_k=1)]
    if kind == "neva":
        results = model.generate([{"prompt": prompt, "image": images, **context} for prompt in prompts], settings)
        return [result["clean_response"] for result in results]
    inputs = [{"prompt": prompt, **context} if is_chat else prompt for prompt in prompts]
    return model.generate(inputs, settings)["completions"]


def _json_file(name: str) -> Any:
    try:
        return json.loads(Path(name).expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {printable(name)} as JSON: {error}") from error


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="isotron generate", description=COMMANDS["generate"])
    add = parser.add_argument
    add("model", help="a saved model, a Hugging Face folder or hf://org/name")
    add("prompts", nargs="*", default=[], help="by default, one on each line of standard input")
    add("--chat", action="store_true", help="make each prompt a user's turn; with no prompt, hold a conversation")
    add("--tools", type=_json_file, help="a JSON file with the tools that the model may call; implies --chat")
    add("--chat-template-kwargs", type=json.loads, help="such as '{\"enable_thinking\": false}'; implies --chat")
    add("--image", action="append", default=[], help="a picture for NeVA; may be repeated")
    add("--json", action="store_true", help="print a JSON object for each prompt")
    add("--device", help="such as cuda; by default the CPU")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="by default float32")
    add("--max-length", type=int, help=f"new tokens at most; by default 30, or {_TURN_LENGTH} in a conversation")
    add("--min-length", type=int)
    add("--sample", dest="use_greedy", action="store_false", default=None, help="the next three imply it")
    add("--temperature", type=float)
    add("--top-k", type=int)
    add("--top-p", type=float)
    add("--repetition-penalty", type=float)
    add("--stop", dest="end_strings", action="append", help="end an answer before this text; may be repeated")
    add("--seed", type=int)
    return parser
