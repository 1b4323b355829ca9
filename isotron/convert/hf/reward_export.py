"""Prepares a reward model's export, so that transformers reads each reward at the token that was trained.

transformers reads the last token that is not `pad_token_id`, and refuses batches if the config has no such id.
"""

import copy
import json
from collections.abc import Mapping
from typing import Any

from isotron.configs.architecture import GPTArchitecture
from isotron.convert.lazy import LazyTensor, stacked_rows
from isotron.data.records.record import BadRecordError
from isotron.data.text.chat.conversation import Conversation, Turn
from isotron.data.text.chat.masks import Chat
from isotron.data.text.tokenizer import Tokenizer, adds_bos

_NEW_PADDING = "<|padding|>"
_EXAMPLE = (Turn("user", "Why?"), Turn("assistant", "Because", supervised=True))


def reward_tokenizer(tokenizer: Tokenizer, architecture: GPTArchitecture) -> Any:
    """Copy the tokenizer's backend, and make it pad on the right with a token that transformers may skip."""
    backend = copy.deepcopy(tokenizer.backend)
    example, answer_end = _example_chat(tokenizer)
    backend.add_special_tokens({"pad_token": _padding_token(tokenizer, architecture, example, answer_end)})
    # Padding on the left would shift learned positions.
    backend.padding_side = backend.init_kwargs["padding_side"] = "right"
    if example and architecture.reward_position == "end_of_answer":
        bos = backend.bos_token if adds_bos(tokenizer) and not example.startswith(backend.bos_token) else ""
        if bos or example[answer_end:]:
            backend.chat_template = _reframed(backend.chat_template, bos, example[answer_end:])
    return backend


def with_padding_row(
    config: dict[str, Any], tensors: dict[str, LazyTensor], embeddings: str
) -> tuple[dict[str, Any], dict[str, LazyTensor]]:
    """Grow the embeddings if the padding token is new. No other token attends to it, so its row is zeros."""
    rows = tensors[embeddings]
    if (missing := config["pad_token_id"] + 1 - rows.shape[0]) <= 0:
        return config, tensors
    grown = stacked_rows([rows, LazyTensor.filled([missing, rows.shape[1]], 0)])
    return config | {"vocab_size": grown.shape[0]}, tensors | {embeddings: grown}


def _example_chat(tokenizer: Tokenizer) -> tuple[str, int]:
    """Render a short chat, and find where its answer's end marker ends. Without a usable template, it is empty."""
    try:
        piece = Chat(tokenizer).piece(Conversation(_EXAMPLE))
    except BadRecordError:
        return "", 0
    return piece.text, piece.spans[-1][1]


def _padding_token(tokenizer: Tokenizer, architecture: GPTArchitecture, example: str, answer_end: int) -> str:
    """Choose the token that an imported model already skips, or else a special token that ends no text or chat."""
    backend = tokenizer.backend
    added = backend.added_tokens_decoder
    if architecture.reward_pad_token_id in added:
        return added[architecture.reward_pad_token_id].content
    # An ordinary token will not do: as a special token, it would change how texts are split.
    names = [
        token.content
        for token_id, token in sorted(added.items())
        if token.special and token_id != tokenizer.eos_id and token_id < architecture.vocab_size
        if token.content not in example[max(answer_end - len(token.content), 0) :]
    ]
    return min(
        names, key=lambda name: (name != backend.pad_token, "pad" not in name, name in example), default=_NEW_PADDING
    )


def _reframed(template: str | Mapping[str, str], bos: str, tail: str) -> str | dict[str, str]:
    """Wrap the chat template so that its text starts with `bos` and no longer ends with `tail`."""
    if not isinstance(template, str):
        return {name: str(_reframed(source, bos, tail)) for name, source in template.items()}
    start, end = (json.dumps(text, ensure_ascii=False) for text in (bos, tail))
    source = template.removesuffix("\n")  # Jinja drops a template's last line break.
    return f"{{% set whole_chat %}}\n{source}{{%+ endset %}}{{{{ {start} ~ whole_chat.removesuffix({end}) }}}}"
