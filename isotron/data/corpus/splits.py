"""Opens the corpora that `data_prefix` names, and takes one split's documents from each."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import partial

import numpy as np

from isotron.configs.corpus_data import BertData, CorpusData
from isotron.configs.data import Split
from isotron.data import builtin
from isotron.data.context import DataContext
from isotron.data.corpus.indexed import Corpus, IndexedCorpus, require_same_tokenizer, tokens_digest
from isotron.data.corpus.text_corpus import sides_of, text_corpus
from isotron.data.corpus.text_files import TextFiles, is_indexed, open_text_files
from isotron.data.corpus.windows import DocumentRange
from isotron.data.holdout import held_out_count
from isotron.data.samples import Dataset, Mixture
from isotron.errors import IsotronError, counted
from isotron.seeding import derive_seed

_KEY = "model.data.data_prefix"


def load_corpora(
    config: CorpusData, split: Split, context: DataContext, make_dataset: Callable[[DocumentRange], Dataset]
) -> Mixture:
    context.length_limit(config.seq_length, "model.data.seq_length")
    blend = config.blend(split)
    begin, end = config.share(split)
    if begin == end or (blend is None and not config.is_built_in):
        return Mixture([])
    if blend is None:
        corpus = _built_in_corpus(context, append_eod=not isinstance(config, BertData))
        return Mixture([_dataset(_share_of(corpus, config, split), config, split, context, make_dataset)])

    key = config.prefix_key(split)
    texts = {name: open_text_files(name, key, config) for name in blend.prefixes if not is_indexed(name)}
    warnings = [warning for files in texts.values() for warning in files.warnings()]
    if not texts and config.text_settings != CorpusData().text_settings:
        warnings.append(f"{key} names only .bin/.idx pairs, so the keys for reading text have no effect on them.")
    parts = dict(zip(texts, _text_parts(list(texts.values()), config, split, context), strict=True))
    is_optional = split == "validation" and config.has_default_split
    datasets, weights, corpora = [], [], []
    for number, name in enumerate(blend.prefixes):
        documents = parts[name] if name in texts else _share_of(_indexed(name, context), config, split)
        dataset = None
        # Text is held out by default, and that must not stop a run if it is too little for a sample.
        with suppress(IsotronError) if name in texts and is_optional else nullcontext():
            dataset = _dataset(documents, config, split, context, make_dataset) if documents else None
        if documents and dataset:
            datasets.append(dataset)
            weights += blend.weights[number : number + 1] if blend.weights else []
            corpora.append(documents.corpus)
        elif split == "validation":
            warnings.append(f"{texts[name].name} is too small to hold any of it out for validation.")
    if not datasets and config.validation_fraction:
        raise IsotronError(f"model.data.validation_fraction needs more text, or two different records, in {key}.")
    contents = {_KEY: partial(_digest, corpora)}
    return Mixture(datasets, weights=weights or None, contents=contents, warnings=warnings)


def _indexed(prefix: str, context: DataContext) -> IndexedCorpus:
    corpus = IndexedCorpus(prefix, _KEY)
    require_same_tokenizer(corpus, context.tokenizer)
    return corpus


def _text_parts(
    texts: Sequence[TextFiles], config: CorpusData, split: Split, context: DataContext
) -> list[DocumentRange | None]:
    """Return the documents that each corpus of text has for `split`, or None if it holds nothing out for it."""
    if not texts or (config.has_default_split and split == "test"):
        return [None] * len(texts)
    fraction = None if split == "test" else config.held_out_of_text
    sides = sides_of(texts, config, fraction, split == "validation") if fraction else [None] * len(texts)
    parts: list[DocumentRange | None] = []
    for files, side in zip(texts, sides, strict=True):
        corpus = text_corpus(files, side, config, context.tokenizer)
        if corpus is None and not (side and side.is_held_out):
            raise IsotronError(f"{config.prefix_key(split)}: there is no text in {files.name}.")
        if corpus and side:
            parts.append(DocumentRange(corpus, range(corpus.num_documents)))
        else:
            parts.append(_share_of(corpus, config, split) if corpus else None)
    return parts


def _share_of(corpus: Corpus, config: CorpusData, split: Split) -> DocumentRange:
    """Take a split's documents by their position in the corpus."""
    count = corpus.num_documents
    if config.validation_fraction and split != "test":
        border = count - held_out_count(count, config.validation_fraction)
        return DocumentRange(corpus, range(border) if split == "train" else range(border, count))
    begin, end = config.share(split)
    return DocumentRange(corpus, range(round(begin * count), round(end * count)))


def _dataset(
    documents: DocumentRange,
    config: CorpusData,
    split: Split,
    context: DataContext,
    make_dataset: Callable[[DocumentRange], Dataset],
) -> Dataset:
    corpus = documents.corpus
    excerpts = corpus.excerpts()
    context.require_in_vocabulary(excerpts.min(), excerpts.max(), corpus.name)
    if excerpts.max() >= context.tokenizer.vocab_size:
        raise IsotronError(
            f"{corpus.name} has the token id {excerpts.max()}, but the tokenizer has "
            f"{context.tokenizer.vocab_size} entries. Name the corpus's tokenizer in model.tokenizer.type."
        )
    if dataset := make_dataset(documents):
        return dataset
    advice = (
        "Give that split a larger share, or 0, in model.data.splits_string. Or set model.data.validation_fraction in "
        "its place, which can also hold out the end of a long text file."
    )
    if config.validation_fraction is not None:
        advice = "Add more text, or change model.data.validation_fraction."
    raise IsotronError(
        f"{corpus.name} has {counted(corpus.num_documents, 'document')}, and the {split} split's "
        f"{len(documents.numbers):,} make no sample. {advice}"
    )


def _digest(corpora: Sequence[Corpus]) -> str:
    """Hash every token of the corpora, since their fingerprints cover only excerpts."""
    with ThreadPoolExecutor() as pool:
        digests = pool.map(tokens_digest, [corpus.path for corpus in corpora if isinstance(corpus, IndexedCorpus)])
        return f"{derive_seed(0, *digests):016x}"


def _built_in_corpus(context: DataContext, append_eod: bool) -> Corpus:
    tokenizer = context.tokenizer
    documents = [tokenizer.texts_to_ids(sentences) for sentences in builtin.documents()]
    if append_eod and tokenizer.eos_id is not None:
        for sentences in documents:
            sentences[-1].append(tokenizer.eos_id)
    sequences = [sequence for document in documents for sequence in document]
    lengths = np.array([len(sequence) for sequence in sequences])
    return Corpus("built-in data", np.concatenate(sequences), lengths, np.cumsum([0, *map(len, documents)]))
