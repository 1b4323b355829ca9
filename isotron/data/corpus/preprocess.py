"""Tokenizes text or JSONL into the `.bin/.idx` files that pretraining reads."""

import io
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, islice
from pathlib import Path

from isotron.data.chunking import in_batches
from isotron.data.corpus.indexed import IndexedCorpus, record_tokenizer, tokens_digest, write_corpus
from isotron.data.records.limits import MAX_RECORD_CHARACTERS
from isotron.data.records.readers import TABLE_SUFFIXES, read_records
from isotron.data.records.readers.text import NOT_UNICODE, is_undecoded, lines_of, open_text, suffix_of
from isotron.data.records.reading import ReadOptions
from isotron.data.records.record import BadRecordError, BadRecords
from isotron.data.text.tokenizer import Tokenizer
from isotron.errors import IsotronError

_RECORD_SUFFIXES = (".jsonl", ".json", ".ndjson", ".parquet", *TABLE_SUFFIXES)
_TEXT_SUFFIXES = (".txt", ".text", ".md", ".raw")
_SPLIT_CHARACTERS = 2**16
# After a line, after a CJK full stop, or between a stop and a capital unless the stop ends an initial or a title.
_SENTENCE_BOUNDARY = re.compile(
    r"""(?<=\S) (?=[ \t]*\n)
    | (?<=[\u3002\uff01\uff1f]) (?![\u3002\u300d\u201d])
    | (?: (?<=[.!?]) | (?<=[.!?]["')\u201d]) )
      (?<!\b[A-Z]\.) (?<!\b(?:Mr|Ms|Dr|St|vs|No)\.) (?<!\bMrs\.)
      (?=\s+["'(\u201c]?[^\Wa-z\d])""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class CorpusSummary:
    prefix: str
    documents: int
    tokens: int
    empty_documents: int
    earlier_prefix: str | None


def preprocess(
    paths: Sequence[Path],
    field_name: str,
    output_prefix: str,
    tokenizer: Tokenizer,
    *,
    append_eod: bool,
    split_sentences: bool = False,
    encoding: str | None = None,
) -> CorpusSummary:
    if append_eod and tokenizer.eos_id is None:
        raise IsotronError("--append-eod needs a tokenizer with an end-of-sequence token.")
    ending = [tokenizer.eos_id] if append_eod and tokenizer.eos_id is not None else []
    prefix = f"{output_prefix}_{field_name}_{'sentence' if split_sentences else 'document'}"
    empty = 0
    with write_corpus(prefix, tokenizer.vocab_size) as corpus:
        all_texts = (text for path in paths for text in _documents(path, field_name, encoding))
        for texts in in_batches(all_texts, size_of=len):
            documents = [_sentences(text) if split_sentences else [text] for text in texts]
            tokenized = iter(tokenizer.texts_to_ids([sentence for document in documents for sentence in document]))
            for document in documents:
                if sentences := [ids for ids in islice(tokenized, len(document)) if ids]:
                    corpus.add([*sentences[:-1], sentences[-1] + ending])
                else:
                    empty += 1
        if not corpus.num_documents:
            raise IsotronError(f"There is no text in {', '.join(map(str, paths))}.")
    written = IndexedCorpus(str(Path(prefix).absolute()), "--output-prefix")
    record_tokenizer(written, tokenizer)
    tokens_digest(written.path)  # Cache the digest now, so that no GPU has to wait for it.
    return CorpusSummary(prefix, corpus.num_documents, corpus.num_tokens, empty, corpus.earlier_prefix)


def _documents(path: Path, field_name: str, encoding: str | None) -> Iterator[str]:
    if suffix_of(path) in _RECORD_SUFFIXES:
        bad = BadRecords()
        for record in read_records(path, bad, ReadOptions(field_names=[field_name], encoding=encoding)):
            for note in record.notes:
                logging.getLogger("isotron").warning(f"{record.origin}: a record {note.text}.")
            try:
                yield record.text(field_name, "--json-keys")
            except BadRecordError as problem:
                bad.add(record.origin, problem)
        bad.raise_any()
    elif suffix_of(path) in _TEXT_SUFFIXES:
        yield from _paragraphs(path, encoding)
    else:
        raise IsotronError(f"Cannot tell what {path} holds. End its name in .jsonl for records or .txt for text.")


def _paragraphs(path: Path, encoding: str | None) -> Iterator[str]:
    """Yield the paragraphs between blank lines. A paragraph that is too long becomes several documents."""
    for has_text, run in groupby(_lines(path, encoding), lambda line: bool(line.strip())):
        if not has_text:
            continue
        text = io.StringIO()
        while text.tell() <= MAX_RECORD_CHARACTERS and (line := next(run, None)):
            text.write(line)
        if text.tell() <= MAX_RECORD_CHARACTERS:
            yield text.getvalue().removesuffix("\n")
            continue
        logging.getLogger("isotron").warning(
            f"{path} has more than {MAX_RECORD_CHARACTERS:,} characters without a blank line, which separates "
            f"documents. That text is split between lines into documents of about {_SPLIT_CHARACTERS:,} characters."
        )
        text.seek(0)
        for lines in in_batches(chain(text, run), _SPLIT_CHARACTERS, len, _SPLIT_CHARACTERS):
            yield "".join(lines).removesuffix("\n")


def _lines(path: Path, encoding: str | None) -> Iterator[str]:
    with open_text(path, encoding) as file:
        for number, line in lines_of(file, path):
            if is_undecoded(line):
                raise IsotronError(f"{path}:{number}: {NOT_UNICODE}")
            yield line


def _sentences(text: str) -> list[str]:
    """Split text into sentences. The first gets a leading space like the others, or it would reveal their order."""
    return _SENTENCE_BOUNDARY.split(text if text[:1].isspace() or not text else f" {text}")
