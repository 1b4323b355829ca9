"""Tokenizes text or JSONL into the `.bin/.idx` files that pretraining reads."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from isotron.data.corpus import write_corpus
from isotron.data.finetuning import in_batches
from isotron.data.records import read_jsonl, read_lines
from isotron.data.tokenizer import Tokenizer
from isotron.errors import IsotronError

_JSONL_SUFFIXES = (".jsonl", ".json", ".ndjson")
_TEXT_SUFFIXES = (".txt", ".text", ".md", ".raw")


@dataclass(frozen=True)
class Written:
    prefix: str
    documents: int
    tokens: int
    empty_documents: int


def preprocess(
    paths: Sequence[Path],
    field_name: str,
    output_prefix: str,
    tokenizer: Tokenizer,
    *,
    append_eod: bool,
    on_progress: Callable[[int], None],
) -> Written:
    """`on_progress` is told how many bytes of text each batch of documents had."""
    if append_eod and tokenizer.eos_id is None:
        raise IsotronError("--append-eod needs a tokenizer with an end-of-sequence token.")
    ending = [tokenizer.eos_id] if append_eod and tokenizer.eos_id is not None else []
    prefix, empty = f"{output_prefix}_{field_name}_document", 0
    with write_corpus(prefix, tokenizer.vocab_size) as corpus:
        for texts in in_batches(text for path in paths for text in _documents(path, field_name)):
            for ids in tokenizer.texts_to_ids(texts):
                if ids:
                    corpus.add([ids + ending])
                else:
                    empty += 1
            on_progress(sum(len(text.encode()) for text in texts))
        if not corpus.num_documents:
            raise IsotronError(f"There is no text in {', '.join(map(str, paths))}.")
    return Written(prefix, corpus.num_documents, corpus.num_tokens, empty)


def _documents(path: Path, field_name: str) -> Iterator[str]:
    if path.suffix.lower() in _JSONL_SUFFIXES:
        yield from (record.fields[field_name] for record in read_jsonl(path, [field_name], "--json-keys"))
    elif path.suffix.lower() in _TEXT_SUFFIXES:
        lines = (line for _, line in read_lines(path))
        yield from ("\n".join(run) for has_text, run in groupby(lines, lambda s: bool(s.strip())) if has_text)
    else:
        raise IsotronError(f"Cannot tell what {path} holds. End its name in .jsonl for records or .txt for text.")
