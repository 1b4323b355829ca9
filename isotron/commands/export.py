"""`isotron export` writes a stored model in Hugging Face's, peft's or Isotron's format."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from isotron.commands.console import configure_console, output
from isotron.commands.main import COMMANDS
from isotron.commands.run_model import model_in
from isotron.convert.folders import model_folder, require_free
from isotron.convert.location import require_local_model
from isotron.errors import IsotronError


def main(arguments: Sequence[str]) -> None:
    options = _parser().parse_args(arguments)
    if options.dtype and options.format == "isotron":
        raise IsotronError("--dtype is for a Hugging Face or peft folder. Isotron's own format is always float32.")
    folder = options.output.expanduser()
    require_free(folder)
    options.source = model_in(options.source)
    require_local_model(options.source)
    configure_console()
    from isotron.commands.model_card import write_model_card
    from isotron.convert.hf.export import Exported, write_hugging_face
    from isotron.convert.peft.export import write_peft
    from isotron.convert.peft.settings import BASE_FOLDER
    from isotron.convert.precision import Precision
    from isotron.convert.saved_model import write_saved_model
    from isotron.runs.training_summary import TrainingSummary
    from isotron.specs.stored import stored_spec, stored_weights

    spec = stored_spec(options.source)
    assert spec.source is not None
    if options.format == "peft" and spec.source.lora is None:
        raise IsotronError(f"{options.source} has no LoRA adapters, which --format peft is for.")
    weights = stored_weights(spec, merged=options.format != "peft")
    precision = Precision(options.dtype) if options.dtype else spec.source.precision
    tokenizer = spec.tokenizer if spec.source.has_tokenizer else None
    parts = spec.kind, spec.architecture, weights, tokenizer, spec.generation_defaults, precision
    model = Exported(*parts, rounds_stochastically=not options.dtype)
    if options.format == "isotron":
        description = replace(spec.description, reference=spec.source.description.reference)
        write_saved_model(folder, description, weights, model.tokenizer.backend)
        if summary := TrainingSummary.of_model(spec.source.path):
            summary.write(folder)
    else:
        with model_folder(folder) as draft:
            if options.format == "peft":
                write_peft(draft, folder, spec.source, model, options.dtype or "float32")
            else:
                write_hugging_face(draft, model)
            write_model_card(draft, folder.resolve().name, spec.source, model, is_adapter=options.format == "peft")
    output.print(f"Wrote {folder}")
    if tokenizer is None:
        output.print(f"{options.source} has no tokenizer files, so the export has none.")
    has_base = options.format == "peft" and (folder / BASE_FOLDER).exists()
    if has_base:
        output.print(f"transformers cannot open the adapters' base as it is, so that is in {folder / BASE_FOLDER}")
    has_whole_weights = has_base or options.format == "huggingface"
    if has_whole_weights and not options.dtype and precision.dtype != "float32":
        output.print(f"The weights are in {precision.dtype}, as the source's were.")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="isotron export", description=COMMANDS["export"])
    add = parser.add_argument
    add(
        "source",
        help="a run folder, a saved model, a checkpoint, a .nemo archive, a Hugging Face or peft folder, or hf://NAME",
    )
    add("output", type=Path, help="a new or empty folder")
    add(
        "--format",
        choices=["huggingface", "isotron", "peft"],
        default="huggingface",
        help="all but peft merge adapters",
    )
    add(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="by default the dtype that the model came in, and float32 for adapters and for new models",
    )
    return parser
