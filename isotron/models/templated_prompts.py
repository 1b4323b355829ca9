"""Prompts that are given as a record's fields, and laid out by the template that the model was trained with."""

from collections.abc import Mapping, Sequence
from typing import Any

from isotron.data.context import DataContext
from isotron.data.records.record import BadRecordError, Record
from isotron.data.text.piece import Piece
from isotron.data.text.piece_tokenizer import PieceTokenizer
from isotron.data.text.special_tokens import SpecialTokens
from isotron.data.text.template import Template
from isotron.data.text.tokenizer import adds_bos, prompt_template_of


def templated_prompt(given: Any, context: DataContext) -> tuple[list[int], str] | None:
    """The tokens and the text that stood before an answer in training. None unless it has the template's fields."""
    text = prompt_template_of(context.tokenizer)
    if text is None or not isinstance(given, Mapping):
        return None
    template = Template(text, "the model's prompt_template", lambda name, is_label: False)
    inputs = set(template.field_names) - {template.label}
    if template.label is None or not inputs or not inputs <= given.keys():
        return None
    if unknown := sorted(given.keys() - inputs):
        raise BadRecordError(f"it has the key {unknown[0]!r}, which is no input of the model's template, {text!r}.")
    *pieces, _ = template.fill(Record("", {**given, template.label: ""}))
    return prompt_tokens(pieces, context)


def prompt_tokens(pieces: Sequence[Piece], context: DataContext) -> tuple[list[int], str]:
    """Tokenize a prompt's pieces as training does, and return the tokens and the text."""
    special = SpecialTokens(context.tokenizer, context.reading.special_tokens_as_text)
    tokenizer = PieceTokenizer(context.tokenizer, special, context.positions, "right")
    guarded = special.guarded_pieces(pieces, set(), adds_bos(context.tokenizer))
    tokens = [next(tokenizer.tokenize([piece])) if piece.text else piece for piece in guarded]
    return [token for piece in tokens for token in piece.ids], "".join(piece.text for piece in pieces)
