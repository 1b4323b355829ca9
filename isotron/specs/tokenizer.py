"""Makes a model's tokenizer, and checks that one named in the config fits the pretrained weights."""

from typing import Any

from isotron.configs.data import RecordData
from isotron.configs.model import ModelConfig, TokenizerConfig
from isotron.convert.source import ModelSource
from isotron.data.records.trained_columns import remember_columns
from isotron.data.text.added_tokens import add_words
from isotron.data.text.tokenizer import (
    Tokenizer,
    add_stop_ids,
    configured_tokenizer,
    set_prompt_template,
    with_special_tokens,
)
from isotron.errors import IsotronError
from isotron.specs.new_tokens import may_add_tokens
from isotron.tasks.base import Task

_KEYS_WITH_IDS = ("_id", "_ids", "suppress_tokens", "sequence_bias")


def make_tokenizer(
    config: ModelConfig, task: Task, source: ModelSource[Any] | None, adapters: ModelSource[Any] | None
) -> Tokenizer:
    """Load the config's tokenizer, or else that of `source`, which has the embeddings. Set it up for the task."""
    named = config.tokenizer
    if source is not None and not named.is_named:
        tokenizer = with_special_tokens((adapters or source).tokenizer(), {}, named.num_sentinel_tokens or 0)
        add_stop_ids(tokenizer, source.stop_ids)
    else:
        sentinels = task.sentinels if named.num_sentinel_tokens is None else named.num_sentinel_tokens
        tokenizer = with_special_tokens(configured_tokenizer(named), task.special_tokens, sentinels)
    task.configure_tokenizer(tokenizer)
    if named.add_tokens:
        add_words(tokenizer, named.add_tokens)
    if isinstance(config.data, RecordData) and config.data.train_ds.prompt_template is not None:
        set_prompt_template(tokenizer, config.data.train_ds.prompt_template)
    remember_columns(tokenizer, config.data)
    return Tokenizer(tokenizer.backend) if may_add_tokens(config) else tokenizer  # This counts the tokens again.


def generation_defaults(
    config: ModelConfig, source: ModelSource[Any] | None, adapters: ModelSource[Any] | None
) -> dict[str, Any]:
    """Read the stored generation settings. With another tokenizer, drop their token ids, which would be wrong."""
    defaults = (adapters and adapters.generation_defaults) or (source and source.generation_defaults) or {}
    dropped = _KEYS_WITH_IDS if config.tokenizer.is_named else ()
    return {key: value for key, value in defaults.items() if not key.endswith(dropped)}


def require_fitting_tokenizer(named: Tokenizer, keys: TokenizerConfig, source: ModelSource[Any]) -> None:
    """Refuse a tokenizer with another vocabulary than the one that comes with the weights, if any does."""
    try:
        own = source.tokenizer()
    except IsotronError:  # The weights come without a tokenizer, so there is nothing to compare with.
        return
    if problem := _misfit(named, own, source.architecture.vocab_size):
        name = keys.model or keys.vocab_file or keys.type or keys.library
        raise IsotronError(
            f"The tokenizer {name} does not fit the weights of {source.name}: {problem}. "
            "To use the model's own, leave the keys that name one null. model.tokenizer.add_tokens adds tokens to it."
        )


def _misfit(named: Tokenizer, own: Tokenizer, rows: int) -> str | None:
    """Describe the first difference that matters. Tokens may be added, and added tokens may be renamed."""
    ids = named.backend.get_vocab()
    renamable = own.backend.added_tokens_decoder.keys() | named.backend.added_tokens_decoder.keys()
    for token, token_id in sorted(own.backend.get_vocab().items(), key=lambda item: item[1]):
        if token_id >= rows or ids.get(token) == token_id:
            continue
        if token in ids:
            return f"it gives {token!r} the id {ids[token]}, where the model's own tokenizer gives it {token_id}"
        if token_id not in renamable:
            return f"it lacks {token!r}, which is the id {token_id} in the model's own tokenizer"
    return None
