"""Writes an export's README.md, which the Hugging Face Hub shows as its model card.

A card is made to be published. It names no local file or folder, quotes no sample, and claims no licence.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from isotron.commands.model_card.usage import Usage, usage_of
from isotron.convert.hf.export import Exported
from isotron.convert.hf.source import HuggingFaceSource
from isotron.convert.peft.settings import BASE_FOLDER
from isotron.convert.saved_model import LANGUAGE, WHOLE
from isotron.convert.stored import ModelSource
from isotron.data.records.trained_columns import TrainedColumns
from isotron.errors import printable, printable_lines
from isotron.redaction import redacted
from isotron.runs.training_summary import CHAT, PAIR, PLAIN_TEXT, TrainingSummary, hub_id, public_name

_MOST_LISTED = 100


def write_model_card(folder: Path, name: str, source: ModelSource[Any], model: Exported, is_adapter: bool) -> None:
    """Add the card to `folder`, which holds the other files of the export called `name`."""
    summary = TrainingSummary.of_model(source.path)
    base = summary.start if summary else _base_of(source)
    usage = usage_of(model, name, is_adapter, summary.input_format if summary else None)
    is_trained = bool(summary or source.has_bases)
    metadata = ModelCardData(
        library_name="peft" if is_adapter else usage.library,
        pipeline_tag=usage.pipeline_tag,
        base_model=hub_id(base),
        base_model_relation=("adapter" if is_adapter else "finetune") if hub_id(base) and is_trained else None,
        datasets=[each for each in summary.datasets if hub_id(f"hf://{each}")] or None if summary else None,
        tags=["isotron", *["lora"] * is_adapter],
    )
    introduction = [usage.description, _origin(base, summary, is_trained), *_adapters(folder, source, is_adapter)]
    sections = [
        f"# {_escaped(name)}",
        " ".join(filter(None, introduction)),
        "## Usage",
        _fenced(usage.snippet, "python"),
        *_inputs(usage, model, TrainedColumns.read(folder)),
        *_labels(model),
        *(_training(summary) if summary else ()),
    ]
    text = redacted("\n\n".join(sections))
    (folder / "README.md").write_text(f"---\n{metadata.to_yaml()}\n---\n\n{text}\n", "utf-8")


def _base_of(source: ModelSource[Any]) -> str | None:
    """Name the base of adapters, or the Hugging Face model that is only being converted."""
    base = source.bases.get(WHOLE) or source.bases.get(LANGUAGE)
    if base is None and not isinstance(source, HuggingFaceSource) and not source.location.download:
        return None
    return public_name((base or source).location.lasting_name)


def _origin(base: str | None, summary: TrainingSummary | None, is_trained: bool) -> str:
    if base is None:
        return "It was trained from random weights with Isotron." if summary else "It was exported with Isotron."
    repository = hub_id(base)
    named = f"[{_code(repository)}](https://huggingface.co/{repository})" if repository else "a pretrained model"
    if summary:
        return f"It was trained with Isotron, and is based on {named}."
    return f"It was exported with Isotron, {'and is based on' if is_trained else 'from'} {named}."


def _adapters(folder: Path, source: ModelSource[Any], is_adapter: bool) -> Iterator[str]:
    if lora := source.lora:
        adapters = f"LoRA adapters (rank {lora.adapter_dim}, alpha {lora.alpha or lora.adapter_dim:g})"
        yield f"This folder holds its {adapters}." if is_adapter else f"Its {adapters} are merged into the weights."
    if is_adapter and (folder / BASE_FOLDER).exists():
        yield f"They apply to the weights in `{BASE_FOLDER}/`, which `base_model_name_or_path` must name."


def _inputs(usage: Usage, model: Exported, columns: TrainedColumns) -> Iterator[str]:
    head = model.architecture.head if model.kind == "bert" else None
    paragraphs = []
    if usage.input_format == CHAT:
        paragraphs.append("Prompts are conversations, formatted by the tokenizer's chat template.")
    elif usage.input_format == PAIR:
        paragraphs.append("Each input is a pair of texts.")
    elif usage.input_format and usage.input_format != PLAIN_TEXT:
        paragraphs += [
            "Samples had this format, in which the last field is the answer:",
            _fenced(usage.input_format, "text"),
        ]
    for key in (columns.text_key, columns.text_pair_key):
        if isinstance(key, list) and len(key) > 1:
            paragraphs.append(
                f"Training joined the columns {', '.join(map(_code, key))} into one text, with a line break between "
                "them and without the empty ones. Join your inputs in the same way."
            )
    if head and (prompts := [f"- {_code(name)}: {_code(text)}" for name, text in head.prompts.items() if text]):
        paragraphs += ["These prompts go before a text. Choose one with `prompt_name`.", "\n".join(prompts)]
    if head and head.max_seq_length:
        paragraphs.append(f"An input is cut to {head.max_seq_length:,} tokens.")
    if paragraphs:
        yield from ("## Inputs", *paragraphs)


def _labels(model: Exported) -> Iterator[str]:
    if model.kind == "bert" and model.architecture.head and (labels := model.architecture.head.labels):
        yield from ("## Labels", "\n".join(f"- {_code(label)}" for label in labels[:_MOST_LISTED]))
        if len(labels) > _MOST_LISTED:
            yield f"These are the first of {len(labels):,}. `id2label` in `config.json` has them all."


def _training(summary: TrainingSummary) -> Iterator[str]:
    steps = {} if summary.step is None else {"steps": summary.step}
    yield from ("## Training", _table("Setting", {"recipe": summary.recipe, **steps, **summary.settings}))
    if summary.metrics:
        yield from ("## Validation", _table("Metric", dict(list(summary.metrics.items())[:_MOST_LISTED])))


def _table(heading: str, values: dict[str, Any]) -> str:
    rows = (f"| {_escaped(name)} | {_escaped(_number(value))} |" for name, value in values.items())
    return "\n".join([f"| {heading} | Value |", "|---|---|", *rows])


def _number(value: object) -> str:
    return (f"{value:.0f}" if value.is_integer() else f"{value:.4g}") if isinstance(value, float) else str(value)


def _escaped(text: str) -> str:
    """Escape whatever Markdown or HTML would act on. An underscore inside a word is plain text."""
    return re.sub(r"[\\`*\[\]<>|#&~$!:@]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.", r"\\\g<0>", printable(redacted(text)))


def _code(text: str) -> str:
    text = printable(text) or " "
    padding = " " if text.strip() and (text.strip("` ") != text) else ""
    ticks = _more_backticks(text, 1)
    return f"{ticks}{padding}{text}{padding}{ticks}"


def _fenced(text: str, language: str) -> str:
    fence = _more_backticks(text, 3)
    return f"{fence}{language}\n{printable_lines(text)}\n{fence}"


def _more_backticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
