"""Adds a user's words and a chat template's markers to a tokenizer."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tokenizers import AddedToken, Regex, decoders, pre_tokenizers

from isotron.data.records.record import BadRecordError
from isotron.data.text.chat.masks import Chat
from isotron.data.text.tokenizer import USER_TOKENS, Tokenizer
from isotron.errors import IsotronError

_SURROGATE = re.compile("[\ud800-\udfff]")
"""Matches what Python makes of a byte that is not UTF-8 on the command line."""


def end_markers(tokenizer: Tokenizer) -> list[str]:
    """Return the texts that end an answer in the tokenizer's chat template, if it has one that works."""
    try:
        return [marker.strip() for marker in Chat(tokenizer).end_markers()]
    except BadRecordError:
        return []


def add_markers(tokenizer: Tokenizer, markers: Mapping[str, bool], prompt: str = "") -> None:
    """Add the markers that the tokenizer lacks. Each one's value says whether it is a special token.

    GPT-2's tokenizer and its like make one token of two line breaks at the end of a text, and two tokens before a word.
    A generation `prompt` that ends so would end in a token that training never showed. Its last marker then takes
    that whitespace into its own token.
    """
    backend = tokenizer.backend
    known = backend.get_added_vocab()
    text = prompt.rstrip()
    alone, before_word = tokenizer.texts_to_ids([f"a{prompt[len(text) :]}{word}" for word in ("", "A")])
    is_unstable = text != prompt and before_word[: len(alone)] != alone
    tokens = [
        AddedToken(name, special=is_special, normalized=False, rstrip=is_unstable and text.endswith(name))
        for name, is_special in markers.items()
        if name not in known
    ]
    backend.add_tokens(tokens)


def add_words(tokenizer: Tokenizer, words: Iterable[str]) -> None:
    """Add ordinary tokens, which count in users' text and show in decoded text. Words that are tokens already stay.

    The chat template's end marker becomes a special token, so that servers leave it out of their answers.
    """
    backend = tokenizer.backend
    vocabulary = backend.get_vocab()
    # As an added token, a word of the vocabulary would split every longer word that contains it.
    unknown = [word for word in words if word not in vocabulary]
    if broken := next(filter(_SURROGATE.search, unknown), None):
        raise IsotronError(f"model.tokenizer.add_tokens has {broken!a}, which is not UTF-8 text.")
    new: dict[str, str] = {}
    for word, ids in zip(unknown, tokenizer.texts_to_ids(unknown), strict=True):
        if len(ids) != 1 or ids[0] == backend.unk_token_id:
            new.setdefault(_normalized(backend, word), word)
    if not new:
        return
    added = list(new.values())
    ends = end_markers(tokenizer)
    backend.add_tokens([AddedToken(word, normalized=_is_spaced_word(word), special=word in ends) for word in added])
    backend.init_kwargs[USER_TOKENS] = [*backend.init_kwargs.get(USER_TOKENS, []), *added]
    if backend.is_fast and backend.backend_tokenizer.decoder is not None:
        _repair_decoding(tokenizer, added)


def skipped_words(tokenizer: Tokenizer, words: Iterable[str]) -> list[str]:
    """List the words that `add_words` has left out, because the vocabulary had them."""
    added = set(tokenizer.backend.init_kwargs.get(USER_TOKENS, []))
    return [word for word in words if word not in added]


def _normalized(backend: Any, word: str) -> str:
    """Return the text that the tokenizer matches for a word, such as its lower case.

    Other tokens are matched as they are. T5 normalizes a line break to a space, and Llama 2 puts a space before a tag.
    """
    normalizer = backend.backend_tokenizer.normalizer if backend.is_fast and _is_spaced_word(word) else None
    return normalizer.normalize_str(word) if normalizer else word


def _repair_decoding(tokenizer: Tokenizer, words: Sequence[str]) -> None:
    """Put steps before the tokenizer's decoder, which misreads some added words.

    A byte-level decoder takes a letter such as é for one byte. T5's and XLM-R's tokenizers drop the space before an
    added token, so their decoders would join it to the previous word.
    """
    backend = tokenizer.backend
    core = backend.backend_tokenizer
    decoded = backend.batch_decode(tokenizer.texts_to_ids([f"a {word}" for word in words]))
    misread = [word for word, text in zip(words, decoded, strict=True) if text != f"a {word}"]
    settings = json.dumps(json.loads(core.to_str())["decoder"])
    steps = []
    if "ByteLevel" in settings:
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
        steps = [decoders.Replace(Regex(rf"\A{_any_of(backend, [word])}\z"), as_bytes(word)[0][0]) for word in misread]
    elif "Metaspace" in settings and (spaced := [word for word in misread if _is_spaced_word(word)]):
        steps = [decoders.Replace(Regex(rf"\A(?={_any_of(backend, spaced)}\z)"), "▁")]
    if steps:
        core.decoder = decoders.Sequence([*steps, core.decoder])


def _is_spaced_word(word: str) -> bool:
    """Tell a word or a number from a tag, and from a word of a script without spaces, which has no capitals either."""
    return word[0].isdigit() or word[0].lower() != word[0].upper()


def _any_of(backend: Any, words: Iterable[str]) -> str:
    return f"(?:{'|'.join(re.escape(_normalized(backend, word)) for word in words)})"
