"""Tokenizes text or JSONL into the `.bin/.idx` files that pretraining reads."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from isotron.data.chunking import in_batches
from isotron.data.corpus.documents import RECORD_SUFFIXES, TEXT_SUFFIXES, Blocks, paragraphs, record_texts
from isotron.data.corpus.indexed import CorpusWriter, IndexedCorpus, record_tokenizer, tokens_digest, write_corpus
from isotron.data.records.bad_records import BadRecords
from isotron.data.records.readers import read_records
from isotron.data.records.readers.text import suffix_of
from isotron.data.records.reading import ReadOptions
from isotron.data.text.tokenizer import Tokenizer
from isotron.errors import IsotronError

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
    with write_corpus(prefix, tokenizer.vocab_size) as corpus:
        documents = ([text] for path in paths for text in _texts(path, field_name, encoding))
        empty = add_documents(corpus, documents, tokenizer, ending, split_sentences)
        if not corpus.num_documents:
            raise IsotronError(f"There is no text in {', '.join(map(str, paths))}.")
    written = IndexedCorpus(str(Path(prefix).absolute()), "--output-prefix")
    record_tokenizer(written, tokenizer)
    tokens_digest(written.path)  # Cache the digest now, so that no GPU has to wait for it.
    return CorpusSummary(prefix, corpus.num_documents, corpus.num_tokens, empty, corpus.earlier_prefix)


def add_documents(
    corpus: CorpusWriter,
    documents: Iterable[Blocks],
    tokenizer: Tokenizer,
    ending: Sequence[int],
    split_sentences: bool,
) -> int:
    """Tokenize documents on all cores, and write each with `ending`. Return how many were empty and are left out."""
    empty = 0
    has_tokens = False
    marked = (block for blocks in documents for block in chain(blocks, [None]))  # None ends a document.
    for batch in in_batches(marked, 2048, lambda block: len(block or "")):
        texts = [(_sentences(block) if split_sentences else [block]) if block else [] for block in batch]
        tokenized = iter(tokenizer.texts_to_ids([text for each in texts for text in each]))
        for block, each in zip(batch, texts, strict=True):
            if sequences := [ids for ids in islice(tokenized, len(each)) if ids]:
                corpus.extend(sequences)
                has_tokens = True
            elif block is None and has_tokens:
                corpus.end_document(ending)
                has_tokens = False
            elif block is None:
                empty += 1
    return empty


def _texts(path: Path, field_name: str, encoding: str | None) -> Iterator[str]:
    if suffix_of(path) in RECORD_SUFFIXES:
        bad = BadRecords()
        records = read_records(path, bad, ReadOptions(field_names=[field_name], encoding=encoding))
        return record_texts(records, bad, field_name, "--json-keys")
    if suffix_of(path) in TEXT_SUFFIXES:
        return paragraphs(path, encoding)
    raise IsotronError(f"Cannot tell what {path} holds. End its name in .jsonl for records or .txt for text.")


def _sentences(text: str) -> list[str]:
    """Split text into sentences. The first gets a leading space like the others, or it would reveal their order."""
    return _SENTENCE_BOUNDARY.split(text if text[:1].isspace() or not text else f" {text}")
