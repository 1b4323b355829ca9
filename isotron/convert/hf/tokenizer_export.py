"""Writes an export's tokenizer: the source's files and class, under the key names that other tools read."""

import json
from pathlib import Path
from typing import Any

from isotron.convert.tensors import read_json
from isotron.data.text.tokenizer import SOURCE_CLASS, save_vocabulary
from isotron.errors import warn_once

_PLAIN_CLASS = "PreTrainedTokenizerFast"
"""The class that follows tokenizer.json exactly. transformers 4 does not know its newer name, TokenizersBackend."""
_NOT_EXPORTED = ("auto_map", "is_local", "local_files_only", SOURCE_CLASS)
_TEXTS = (
    "Hello, World! It's 12345.67, and THEY'RE (naïve) ... aren't they?",
    " Two  spaces,\ta tab and   more ",
    "Steps:\n\n1. go\r\n    2) x_y = f(-3)\n",
    "Ångström \ufb01n \uff21\u00a0e\u0301 Привет 你好。 नमस्ते 🙂",
)
"""Texts on which normalizers and pre-tokenizers differ."""


def save_tokenizer(processor: Any, folder: Path) -> None:
    """Save a tokenizer, or a processor that has one. The model's config.json must be in the folder already."""
    backend = getattr(processor, "tokenizer", processor)
    processor.save_pretrained(folder)
    save_vocabulary(backend, folder)
    path = folder / "tokenizer_config.json"
    config = {key: value for key, value in read_json(path).items() if key not in _NOT_EXPORTED}
    if isinstance(config.get("extra_special_tokens"), list):  # In transformers 4 this key holds a mapping.
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    config["model_input_names"] = backend.model_input_names  # transformers 4 would add token types.
    if not backend.is_fast:
        _write_json(path, config)
        return
    config |= _settings_in_tokenizer_json(backend)
    _write_token_lists(backend, folder)
    name = _source_class(backend)
    _write_json(path, config | {"tokenizer_class": name})
    if name != _PLAIN_CLASS and not _tokenizes_alike(backend, folder):
        warn_once(
            f"transformers' {name} ignores steps of this tokenizer.json, and would give other tokens than the model "
            f"gets in Isotron. So the export's tokenizer_class is {_PLAIN_CLASS}, which follows the file."
        )
        _write_json(path, config | {"tokenizer_class": _PLAIN_CLASS})


def _source_class(backend: Any) -> str:
    """Name the source's class, unless that is custom code, which is not exported."""
    import transformers

    name = str(backend.init_kwargs.get(SOURCE_CLASS) or type(backend).__name__)
    return name if name != "TokenizersBackend" and hasattr(transformers, name.removesuffix("Fast")) else _PLAIN_CLASS


def _settings_in_tokenizer_json(backend: Any) -> dict[str, Any]:
    """Collect what transformers 5 leaves to tokenizer.json, but transformers 4 and llama.cpp read from the config."""
    ids = backend("a")["input_ids"]
    frame = {"bos": ids[:1] == [backend.bos_token_id], "eos": ids[-1:] == [backend.eos_token_id]}
    return {
        **{f"add_{role}_token": is_added for role, is_added in frame.items() if getattr(backend, f"{role}_token")},
        "added_tokens_decoder": {number: each.__getstate__() for number, each in backend.added_tokens_decoder.items()},
    }


def _write_token_lists(backend: Any, folder: Path) -> None:
    """Write the two files that complete a bare vocabulary, such as a SentencePiece model."""
    further = {"additional_special_tokens": list(map(str, backend.extra_special_tokens))}
    _write_json(
        folder / "special_tokens_map.json", backend.special_tokens_map | (further if any(further.values()) else {})
    )
    size = backend.vocab_size
    if added := {token: number for token, number in backend.get_added_vocab().items() if number >= size}:
        _write_json(folder / "added_tokens.json", added)


def _tokenizes_alike(backend: Any, folder: Path) -> bool:
    """Compare the tokenizer with the one that transformers makes of the folder.

    In transformers 5, a model's own class takes only the vocabulary from tokenizer.json, and has its own steps.
    """
    from transformers import AutoTokenizer

    added = list(backend.get_added_vocab())
    texts = [*_TEXTS, " ".join(added), *(f"{token}a {token} b{token}\nc" for token in (*added[:16], *added[-16:]))]

    def behaviour(tokenizer: Any) -> list[Any]:
        alone, in_pairs = (dict(tokenizer(texts, other, verbose=False)) for other in (None, texts))
        return [alone, in_pairs, tokenizer.batch_decode(alone["input_ids"]), tokenizer.get_vocab()]

    try:
        return behaviour(AutoTokenizer.from_pretrained(folder, trust_remote_code=False)) == behaviour(backend)
    except Exception:  # A class that does not fit the vocabulary fails in its own way.
        return False


def _write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2, ensure_ascii=False), encoding="utf-8")
