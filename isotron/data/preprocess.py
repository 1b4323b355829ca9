"""Tokenizes text or JSONL into the `.bin/.idx` files that pretraining reads."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path

from isotron.data.corpus import write_corpus
from isotron.data.encoding import in_batches
from isotron.data.readers import TABLE_SUFFIXES, read_records
from isotron.data.readers.text import NOT_UNICODE, is_undecoded, lines_of, open_text, suffix_of
from isotron.data.records import BadRecordError, BadRecords
from isotron.data.tokenizer import Tokenizer
from isotron.errors import IsotronError

_RECORD_SUFFIXES = (".jsonl", ".json", ".ndjson", ".parquet", *TABLE_SUFFIXES)
_TEXT_SUFFIXES = (".txt", ".text", ".md", ".raw")
# After a line, after a CJK full stop, or between a stop and a capital unless the stop ends an initial or a title.
_SENTENCE_BORDER = re.compile(
    r"""(?<=\S) (?=[ \t]*\n)
    | (?<=[\u3002\uff01\uff1f]) (?![\u3002\u300d\u201d])
    | (?: (?<=[.!?]) | (?<=[.!?]["')\u201d]) )
      (?<!\b[A-Z]\.) (?<!\b(?:Mr|Ms|Dr|St|vs|No)\.) (?<!\bMrs\.)
      (?=\s+["'(\u201c]?[^\Wa-z\d])""",
    re.VERBOSE,
)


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
    split_sentences: bool = False,
) -> Written:
    if append_eod and tokenizer.eos_id is None:
        raise IsotronError("--append-eod needs a tokenizer with an end-of-sequence token.")
    ending = [tokenizer.eos_id] if append_eod and tokenizer.eos_id is not None else []
    prefix, empty = f"{output_prefix}_{field_name}_{'sentence' if split_sentences else 'document'}", 0
    with write_corpus(prefix, tokenizer.vocab_size) as corpus:
        for texts in in_batches((text for path in paths for text in _documents(path, field_name)), weigh=len):
            documents = [_sentences(text) if split_sentences else [text] for text in texts]
            tokenized = iter(tokenizer.texts_to_ids([sentence for document in documents for sentence in document]))
            for document in documents:
                if sentences := [ids for ids in islice(tokenized, len(document)) if ids]:
                    corpus.add([*sentences[:-1], sentences[-1] + ending])
                else:
                    empty += 1
        if not corpus.num_documents:
            raise IsotronError(f"There is no text in {', '.join(map(str, paths))}.")
    return Written(prefix, corpus.num_documents, corpus.num_tokens, empty)


def _documents(path: Path, field_name: str) -> Iterator[str]:
    if suffix_of(path) in _RECORD_SUFFIXES:
        bad = BadRecords()
        for record in read_records(path, bad, [field_name]):
            try:
                yield record.text(field_name, "--json-keys")
            except BadRecordError as problem:
                bad.add(record.origin, problem)
        bad.raise_any()
    elif suffix_of(path) in _TEXT_SUFFIXES:
        yield from ("\n".join(run) for has_text, run in groupby(_lines(path), lambda s: bool(s.strip())) if has_text)
    else:
        raise IsotronError(f"Cannot tell what {path} holds. End its name in .jsonl for records or .txt for text.")


def _lines(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        for number, line in lines_of(file, path):
            if is_undecoded(line):
                raise IsotronError(f"{path}:{number}: {NOT_UNICODE}")
            yield line.removesuffix("\n")


def _sentences(text: str) -> list[str]:
    """The first gets a space before it, as the others have. It would otherwise give away their order."""
    return _SENTENCE_BORDER.split(text if text[:1].isspace() or not text else f" {text}")
