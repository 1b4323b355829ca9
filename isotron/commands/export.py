"""`isotron export`"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from isotron.commands.console import configure_console, output
from isotron.commands.main import COMMANDS
from isotron.errors import IsotronError


def main(arguments: Sequence[str]) -> None:
    options = _parser().parse_args(arguments)
    if options.dtype and options.format == "isotron":
        raise IsotronError("--dtype is for a Hugging Face folder. Isotron's own format is always float32.")
    configure_console()
    import torch

    from isotron.convert.export import require_free, write_hugging_face
    from isotron.convert.source import is_checkpoint
    from isotron.models.stored import restore_any, restore_checkpoint

    source, folder = Path(options.source).expanduser(), options.output.expanduser()
    require_free(folder)
    model = restore_checkpoint(source) if is_checkpoint(source) else restore_any(options.source)
    if options.format == "isotron":
        model.save_to(folder)
    else:
        blueprint, dtype = model._blueprint, getattr(torch, options.dtype or "float32")
        weights = {shard.name: shard.join(shard.parameter.detach()) for shard in model._engine.shards}
        write_hugging_face(folder, blueprint.kind, blueprint.architecture, weights, model.tokenizer, dtype)
    output.print(f"Wrote {folder}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="isotron export", description=COMMANDS["export"])
    add = parser.add_argument
    add("source", help="a saved model, a training checkpoint that you trust, a Hugging Face folder or hf://org/name")
    add("output", type=Path, help="a new folder; adapters are merged into its weights")
    add("--format", choices=["huggingface", "isotron"], default="huggingface")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="of a Hugging Face folder; by default float32")
    return parser
