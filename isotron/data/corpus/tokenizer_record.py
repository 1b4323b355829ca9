"""The file beside a corpus that says what its token ids stand for, so that training can check its tokenizer."""

import hashlib
import json
from pathlib import Path

import numpy as np

from isotron.atomic import written_aside
from isotron.configs.files import read_json_value
from isotron.data.corpus.indexed import IndexedCorpus
from isotron.data.text.tokenizer import Tokenizer
from isotron.errors import IsotronError, printable

_RECORDED_TOKENS = 1000


def record_tokenizer(corpus: IndexedCorpus, tokenizer: Tokenizer) -> None:
    """Write down tokens that the corpus uses. A tokenizer that has only gained or renamed others will still fit."""
    used = np.unique(corpus.excerpts())
    ids = used[np.linspace(0, len(used) - 1, min(len(used), _RECORDED_TOKENS)).astype(int)].tolist()
    record = {
        "tokenizer": tokenizer.backend.name_or_path,
        "corpus": _excerpts_digest(corpus),
        "tokens": dict(zip(ids, tokenizer.backend.convert_ids_to_tokens(ids), strict=True)),
    }
    with written_aside(_record_of(corpus)) as draft:
        draft.write_text(json.dumps(record))


def require_same_tokenizer(corpus: IndexedCorpus, tokenizer: Tokenizer) -> None:
    """Refuse a tokenizer that reads the corpus's ids as other tokens. A corpus without a record is taken on trust."""
    path = _record_of(corpus)
    if not path.exists():
        return
    try:
        record = read_json_value(path)
        name, digest = record["tokenizer"], record["corpus"]
        tokens = {int(token_id): token for token_id, token in record["tokens"].items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise IsotronError(f"{path} cannot be read. Copy it again, or delete it to skip the check.") from error
    if digest != _excerpts_digest(corpus):  # Another program has written a new pair under this prefix.
        return
    for token_id, token in tokens.items():
        ours = tokenizer.backend.convert_ids_to_tokens(token_id) if 0 <= token_id < tokenizer.vocab_size else None
        if ours != token:
            origin = f"the tokenizer {printable(name)}" if name else "another tokenizer"
            raise IsotronError(
                f"{corpus.name} was written with {origin}. Its id {token_id} stands for {token!r}, which this run's "
                f"tokenizer {'does not have' if ours is None else f'reads as {ours!r}'}. "
                "Name the corpus's tokenizer in model.tokenizer.type, or run isotron preprocess with the model's. "
                f"If you renamed tokens on purpose, delete {path}."
            )


def _record_of(corpus: IndexedCorpus) -> Path:
    return corpus.path.with_suffix(".tokens.json")


def _excerpts_digest(corpus: IndexedCorpus) -> str:
    return hashlib.sha256(corpus.excerpts().data).hexdigest()
