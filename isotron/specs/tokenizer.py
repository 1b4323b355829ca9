"""Checks that the config's tokenizer gives each id the same meaning as the pretrained model's own tokenizer."""

from typing import Any

from isotron.configs.model import TokenizerConfig
from isotron.convert.source import Source
from isotron.data.text.tokenizer import Tokenizer
from isotron.errors import IsotronError


def require_fitting_tokenizer(named: Tokenizer, keys: TokenizerConfig, source: Source[Any]) -> None:
    """Refuse a tokenizer with another vocabulary than the one that comes with the weights, if any does."""
    try:
        own = source.tokenizer()
    except IsotronError:  # The weights come without a tokenizer, so there is nothing to compare with.
        return
    if problem := _misfit(named, own, source.architecture.vocab_size):
        name = keys.model or keys.vocab_file or keys.type or keys.library
        raise IsotronError(
            f"The tokenizer {name} does not fit the weights of {source.name}: {problem}. "
            "Leave the keys under model.tokenizer null, to use the model's own."
        )


def _misfit(named: Tokenizer, own: Tokenizer, rows: int) -> str | None:
    """Describe the first difference that matters. Tokens may be added, and added tokens may be renamed."""
    ids = named.backend.get_vocab()
    tokens = {token_id: token for token, token_id in ids.items()}
    added = named.backend.added_tokens_decoder.keys()
    renamable = own.backend.added_tokens_decoder.keys() | added
    for token, token_id in sorted(own.backend.get_vocab().items(), key=lambda item: item[1]):
        if token_id >= rows or ids.get(token) == token_id:
            continue
        if token in ids:
            return f"it gives {token!r} the id {ids[token]}, where the model's own tokenizer gives it {token_id}"
        if token_id not in renamable:
            return f"it lacks {token!r}, which is the id {token_id} in the model's own tokenizer"
    if (highest := max(tokens.keys() - added, default=0)) >= max(rows, own.vocab_size):
        return f"its ids go up to {highest}, and the model has embeddings for {rows} tokens"
    return None
