"""The special tokens that an encoder's tokenizer puts around one text or two, and the token types that go with them."""

from collections.abc import Sequence
from itertools import groupby

from tokenizers.processors import TemplateProcessing

from isotron.data.text.tokenizer import Tokenizer
from isotron.errors import IsotronError


class Frame:
    """It is read off the tokenizer, since BERT's and RoBERTa's differ."""

    def __init__(self, tokenizer: Tokenizer, num_texts: int) -> None:
        probe = tokenizer.backend(*["a"] * num_texts, return_token_type_ids=True)
        tokens = zip(probe.sequence_ids(), probe["input_ids"], probe["token_type_ids"], strict=True)
        # A run is a text's number and one token of it, or None and special tokens.
        self._runs = [(text, list(run)) for text, run in groupby(tokens, key=lambda token: token[0])]
        if self._runs[0][0] is not None:
            raise IsotronError("The tokenizer has no [CLS] and [SEP]. Name the model's own in model.tokenizer.type.")
        self.start = len(self._runs[0][1])
        """Where the first text begins."""
        self.num_tokens = sum(len(run) for text, run in self._runs if text is None)

    def around(self, texts: Sequence[Sequence[int]]) -> list[int]:
        return [token for text, run in self._runs for token in (_ids(run) if text is None else texts[text])]

    def token_types(self, lengths: Sequence[int]) -> list[int]:
        """For texts of so many tokens."""
        types: list[int] = []
        for text, run in self._runs:
            own = [token_type for _, _, token_type in run]
            types += own if text is None else own[:1] * lengths[text]
        return types


def _ids(run: Sequence[tuple[object, int, int]]) -> list[int]:
    return [token for _, token, _ in run]


def add_frame(tokenizer: Tokenizer) -> None:
    """BERT's own, for a tokenizer that has the tokens but does not add them. It is then saved and exported so."""
    backend = tokenizer.backend
    first, last = backend.cls_token, backend.sep_token
    if first is None or last is None or backend("a").sequence_ids()[0] is None:
        return
    backend.backend_tokenizer.post_processor = TemplateProcessing(
        single=[first, "$A", last],
        pair=[first, "$A", last, "$B:1", f"{last}:1"],
        special_tokens=[(first, backend.cls_token_id), (last, backend.sep_token_id)],
    )
    backend.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]


def longest_first(lengths: Sequence[int], room: int) -> list[int]:
    """How many tokens each of one or two texts keeps. The longer one gives way, as in transformers."""
    if len(lengths) == 1 or sum(lengths) <= room:
        return [min(length, room) for length in lengths]
    first, second = lengths
    shorter = min(first, second, room // 2)
    return [room - shorter, shorter] if first > second else [shorter, room - shorter]
