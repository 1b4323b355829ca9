"""Reads an archive's tokenizer, with the tokens that NeMo adds to it when the model is built."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from isotron.configs.data import ChatMarkers
from isotron.configs.limits import MAX_SENTINELS
from isotron.configs.model import TokenizerConfig
from isotron.configs.section import parse_section
from isotron.convert.location import locate_neighbour
from isotron.convert.nemo.archive import Archive
from isotron.convert.nemo.config import KeyGroup, NemoConfig
from isotron.data.text.chat.built_in import nemo_template
from isotron.data.text.tokenizer import (
    Tokenizer,
    configured_tokenizer,
    load_tokenizer,
    set_adds_bos,
    set_prompt_template,
)
from isotron.errors import IsotronError, raise_problems

_ADVICE = "Name a tokenizer under model.tokenizer."
_T5_ROLES = ("cls", "sep", "mask", "pad", "bos", "eos")
_BERT_TOKENS = {"cls_token": "[CLS]", "sep_token": "[SEP]", "mask_token": "[MASK]"}


def read_tokenizer(archive: Archive, config: NemoConfig) -> Tokenizer:
    keys = config.group("tokenizer")
    library = keys.get("library")
    readers = {"sentencepiece": _sentencepiece, "megatron": _megatron, "huggingface": _hugging_face}
    if str(library) not in readers:
        raise IsotronError(
            f"{archive.path} has the tokenizer.library {library!r}. Isotron reads {', '.join(readers)}. {_ADVICE}"
        )
    backend = readers[library](archive, keys).backend
    own_size = len(backend)
    _add(backend, keys.get("additional_special_tokens", []))
    if config.kind == "t5":
        _add_t5_tokens(backend, config)
    if library == "sentencepiece" and len(backend) > own_size:
        # NeMo splits a text at the added tokens, and tokenizes each part as the start of a text.
        splitter = backend.backend_tokenizer.pre_tokenizer
        if splitter.prepend_scheme == "first":
            splitter.prepend_scheme = "always"
    return Tokenizer(backend)


def with_bert_tokens(tokenizer: Tokenizer, vocab_size: int) -> Tokenizer:
    """Add BERT's special tokens, which a SentencePiece model lacks, if the vocabulary's padding has room."""
    missing = {role: token for role, token in _BERT_TOKENS.items() if getattr(tokenizer.backend, role) is None}
    if tokenizer.vocab_size + len(missing) <= vocab_size:
        tokenizer.backend.add_special_tokens(missing)
    return Tokenizer(tokenizer.backend)


def remember_formatting(tokenizer: Tokenizer, config: NemoConfig) -> None:
    """Copy a fine-tuned model's prompt format from its config to its tokenizer."""
    data = config.group("data")
    training = data.group("train_ds")
    if data.get("chat"):
        given = data.group("chat_prompt_tokens").values
        problems: list[str] = []
        values = {key: value for key, value in given.items() if hasattr(ChatMarkers, key)}
        markers = parse_section(ChatMarkers, values, "data.chat_prompt_tokens", problems)
        raise_problems("The archive's chat markers cannot be read", problems)
        tokenizer.backend.chat_template = nemo_template(markers)
        set_adds_bos(tokenizer, False)
        return
    if isinstance(template := training.get("prompt_template"), str):
        set_prompt_template(tokenizer, template)
    if training.get("add_bos") is not None:
        set_adds_bos(tokenizer, bool(training.get("add_bos")))


def _sentencepiece(archive: Archive, keys: KeyGroup) -> Tokenizer:
    return _from_artifacts(archive, keys, ["model"], library="sentencepiece")


def _megatron(archive: Archive, keys: KeyGroup) -> Tokenizer:
    name = str(keys.get("type"))
    if "gpt" in name.lower():
        kind, files = "GPT2BPETokenizer", ["vocab_file", "merge_file"]
    elif "LowerCase" in name or "uncased" in name:
        kind, files = "BertWordPieceLowerCase", ["vocab_file"]
    elif "case" in name.lower():
        kind, files = "BertWordPieceCase", ["vocab_file"]
    else:
        raise IsotronError(f"{archive.path} has the tokenizer.type {name!r}, which Isotron does not know. {_ADVICE}")
    has_own_vocabulary = keys.get("vocab_file") or "biovocab" in name
    return _from_artifacts(archive, keys, files if has_own_vocabulary else [], library="megatron", type=kind)


def _hugging_face(archive: Archive, keys: KeyGroup) -> Tokenizer:
    name = str(keys.get("type"))
    if (found := locate_neighbour(name, archive.path)) is None:
        raise IsotronError(
            f"{archive.path} needs the tokenizer {name}, which is not there. Put that folder beside it. Or: {_ADVICE}"
        )
    if keys.get("vocab_file"):
        raise IsotronError(f"{archive.path} replaces the vocabulary of {name} by a tokenizer.vocab_file. {_ADVICE}")
    tokenizer = load_tokenizer(found)
    special = keys.group("special_tokens")
    order = ("unk_token", "mask_token", "pad_token", "sep_token", "eos_token", "bos_token", "cls_token")
    for role in filter(special.get, order):
        _add(tokenizer.backend, [special.get(role)])
        setattr(tokenizer.backend, role, special.get(role))
    return tokenizer


def _from_artifacts(archive: Archive, keys: KeyGroup, files: Sequence[str], **settings: Any) -> Tokenizer:
    with tempfile.TemporaryDirectory(prefix="isotron-") as folder:
        for key in files:
            path = Path(folder, key)
            path.write_bytes(archive.artifact(str(keys.get(key)), f"tokenizer.{key}").read())
            settings[key] = str(path)
        try:
            return configured_tokenizer(TokenizerConfig(**settings))
        except IsotronError as error:
            raise IsotronError(str(error).replace(f"{folder}/", f"{archive.path}'s tokenizer.")) from error


def _add_t5_tokens(backend: Any, config: NemoConfig) -> None:
    keys = config.group("tokenizer")
    sentinels = [f"<extra_id_{i}>" for i in range(keys.count("num_sentinel_tokens", 0, MAX_SENTINELS))]
    modes = [f"<extra_id_{mode}>" for mode in "rsx" if config.group("data").get("dataset_type") == "ul2"]
    if keys.get("library") != "sentencepiece":
        _add(backend, [*sentinels, *modes])
        return
    if keys.get("add_sentinel_tokens_in_reverse_order"):
        sentinels.reverse()
    sentinels_come_first = keys.get("add_sentinel_tokens_first", False)
    _add(backend, sentinels if sentinels_come_first else [])
    for role in _T5_ROLES:
        # NeMo treats id 0 as missing, except for the padding token of a model that came from Google's T5.
        lowest = 0 if role == "pad" and sentinels_come_first else 1
        own = getattr(backend, f"{role}_token_id")
        if own is None or own < lowest:
            _add(backend, [f"<{role}>"])
            setattr(backend, f"{role}_token", f"<{role}>")
    _add(backend, [*sentinels, *modes])


def _add(backend: Any, tokens: Any) -> None:
    """Add special tokens. Tokens that the vocabulary already has keep their ids."""
    if not isinstance(tokens, list) or not all(isinstance(token, str) for token in tokens):
        raise IsotronError(f"The archive's special tokens are {tokens!r}, but should be a list of strings.")
    backend.add_tokens(tokens, special_tokens=True)
