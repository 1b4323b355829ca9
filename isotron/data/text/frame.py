"""Adds the special tokens and the token types that a BERT-style tokenizer puts around one text or two."""

from collections.abc import Sequence
from itertools import count, groupby

from tokenizers.processors import TemplateProcessing

from isotron.data.text.tokenizer import Tokenizer
from isotron.errors import IsotronError


class Frame:
    """The special tokens around one text or two, found by probing the tokenizer, since BERT and RoBERTa differ."""

    def __init__(self, tokenizer: Tokenizer, num_texts: int) -> None:
        probe = tokenizer.backend(*["a"] * num_texts, return_token_type_ids=True, return_special_tokens_mask=True)
        tokens = zip(probe["special_tokens_mask"], probe["input_ids"], probe["token_type_ids"], strict=True)
        numbers = count()
        # A run is a text's number and its tokens, or None and special tokens.
        self._runs = [
            (None if is_special else next(numbers), list(run))
            for is_special, run in groupby(tokens, key=lambda token: token[0])
        ]
        if self._runs[0][0] is not None or next(numbers) != num_texts:
            raise IsotronError("The tokenizer has no [CLS] and [SEP]. Name the model's own in model.tokenizer.type.")
        self.start = len(self._runs[0][1])
        """The offset of the first text."""
        self.num_tokens = sum(len(run) for text, run in self._runs if text is None)

    def around(self, texts: Sequence[Sequence[int]]) -> list[int]:
        runs = ([token for _, token, _ in run] if text is None else texts[text] for text, run in self._runs)
        return [token for run in runs for token in run]

    def token_types(self, lengths: Sequence[int]) -> list[int]:
        """Return the token types for texts of these lengths."""
        types: list[int] = []
        for text, run in self._runs:
            own = [token_type for _, _, token_type in run]
            types += own if text is None else own[:1] * lengths[text]
        return types


def add_frame(tokenizer: Tokenizer) -> None:
    """Make a tokenizer that has [CLS] and [SEP] add them as BERT's does. Saving and exporting keep the change."""
    backend = tokenizer.backend
    first, last = backend.cls_token, backend.sep_token
    if first is None or last is None or any(backend("a", return_special_tokens_mask=True)["special_tokens_mask"][:1]):
        return
    if backend.is_fast:
        backend.backend_tokenizer.post_processor = TemplateProcessing(
            single=[first, "$A", last],
            pair=[first, "$A", last, "$B:1", f"{last}:1"],
            special_tokens=[(first, backend.cls_token_id), (last, backend.sep_token_id)],
        )
    else:
        backend.special_tokens_pattern = backend.init_kwargs["special_tokens_pattern"] = "cls_sep"
    backend.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]


def longest_first(lengths: Sequence[int], room: int, is_fast: bool = True) -> list[int]:
    """Return how many tokens each of one or two texts keeps. The longer one is cut first, as in transformers.

    If both are cut, a leftover token goes to the longer text in a fast tokenizer, and to the first in a Python one.
    """
    if len(lengths) == 1 or sum(lengths) <= room:
        return [min(length, room) for length in lengths]
    first, second = lengths
    shorter = min(first, second, room // 2)
    first_keeps_more = first > second or (not is_fast and first > shorter)
    return [room - shorter, shorter] if first_keeps_more else [shorter, room - shorter]
