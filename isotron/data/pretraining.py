"""Pretraining samples: windows over a corpus's documents, laid end to end."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from isotron.configs.data import BertData, CorpusData, GPTPretrainingData, Split
from isotron.data import builtin
from isotron.data.context import DataContext
from isotron.data.corpus import Corpus, IndexedCorpus, MemoryCorpus
from isotron.data.samples import LANGUAGE_MODELLING, NO_LABEL, Mixture, Sample, SampleSet
from isotron.errors import IsotronError
from isotron.seeding import derive_seed


@dataclass(frozen=True)
class Portion:
    """The documents of a corpus that belong to one split."""

    corpus: Corpus
    documents: range

    @property
    def num_tokens(self) -> int:
        starts = self.corpus.document_starts
        return int(starts[self.documents.stop] - starts[self.documents.start])

    def fingerprint(self, *settings: object) -> str:
        return f"{derive_seed(0, self.corpus.fingerprint(), self.documents, *settings):016x}"


class TokenStream:
    """A portion's documents end to end, in an order that depends on the seed and the epoch alone."""

    def __init__(self, portion: Portion, context: DataContext, shuffle: bool) -> None:
        self._portion, self._context, self._shuffle = portion, context, shuffle
        self._order = lru_cache(maxsize=2)(self._compute_order)  # A batch can span two epochs.

    def read(self, start: int, stop: int, epoch: int | None) -> tuple[np.ndarray, np.ndarray]:
        """The tokens from `start` to `stop`, and which of them is the last of its document."""
        corpus = self._portion.corpus
        order, stream_starts = self._order(epoch if self._shuffle else None)
        stop = min(stop, stream_starts[-1])
        pieces, is_last = [], np.zeros(stop - start, bool)
        for i in range(np.searchsorted(stream_starts, start, "right") - 1, np.searchsorted(stream_starts, stop)):
            shift = corpus.document_starts[order[i]] - stream_starts[i]
            end = stream_starts[i + 1]
            pieces.append(corpus.read(max(start, stream_starts[i]) + shift, min(stop, end) + shift))
            if end <= stop:
                is_last[end - 1 - start] = True
        tokens = np.concatenate(pieces)
        self._context.require_in_vocabulary(tokens.min(), tokens.max(), corpus.name)
        return tokens, is_last

    def _compute_order(self, epoch: int | None) -> tuple[np.ndarray, np.ndarray]:
        order = np.arange(self._portion.documents.start, self._portion.documents.stop)
        if epoch is not None:
            np.random.RandomState(derive_seed(self._context.seed, "documents", epoch) % 2**32).shuffle(order)
        starts = self._portion.corpus.document_starts
        return order, np.concatenate([[0], np.cumsum(starts[order + 1] - starts[order])])


class WindowSet(SampleSet):
    """Neighbouring windows share a token, so that every token but the first is predicted once."""

    mask_cause = "model.data.eod_mask_loss masks every token"

    def __init__(self, portion: Portion, config: GPTPretrainingData, context: DataContext) -> None:
        self.name = portion.corpus.name
        self._portion, self._config, self._eod = portion, config, context.tokenizer.eos_id
        self._stream = TokenStream(portion, context, config.shuffle_documents)

    def __len__(self) -> int:
        return -(-max(self._portion.num_tokens - 1, 0) // self._config.seq_length)

    def sample(self, index: int, epoch: int | None) -> Sample:
        config = self._config
        ids, is_last = self._stream.read(index * config.seq_length, (index + 1) * config.seq_length + 1, epoch)
        tokens, labels = ids[:-1], ids[1:]
        # Some corpora join their documents before indexing, and then only the token marks the end.
        ends = is_last[:-1] | (tokens == self._eod)
        documents = np.cumsum(ends) - ends
        positions = np.arange(len(tokens)) - np.searchsorted(documents, documents)
        return Sample(
            origin=f"{self.name} window {index}",
            tokens=tokens,
            labels={LANGUAGE_MODELLING: np.where(ends, NO_LABEL, labels) if config.eod_mask_loss else labels},
            positions=positions if config.reset_position_ids else None,
            segments=documents if config.reset_attention_mask else None,
        )

    def fingerprint(self) -> str:
        config = self._config
        resets = (config.eod_mask_loss, config.reset_position_ids, config.reset_attention_mask)
        return self._portion.fingerprint(config.seq_length, config.shuffle_documents, *resets)


def load_windows(config: GPTPretrainingData, split: Split, context: DataContext) -> Mixture:
    return load_corpora(config, split, context, lambda portion: WindowSet(portion, config, context))


def load_corpora(
    config: CorpusData, split: Split, context: DataContext, make_set: Callable[[Portion], SampleSet]
) -> Mixture:
    context.length_limit(config.seq_length, "model.data.seq_length")
    blend, (begin, end) = config.blend(split), config.share(split)
    if begin == end or (blend is None and not config.is_built_in):
        return Mixture([])

    corpora: list[Corpus] = [IndexedCorpus(name, "model.data.data_prefix") for name in blend.prefixes] if blend else []
    sets = []
    for corpus in corpora or [_built_in_corpus(context, append_eod=not isinstance(config, BertData))]:
        excerpts = corpus.excerpts()
        context.require_in_vocabulary(excerpts.min(), excerpts.max(), corpus.name)
        if excerpts.max() >= context.tokenizer.vocab_size:
            raise IsotronError(
                f"{corpus.name} has the token id {excerpts.max()}, but the tokenizer has "
                f"{context.tokenizer.vocab_size} entries. Name the corpus's tokenizer in model.tokenizer.type."
            )
        documents = range(round(begin * corpus.num_documents), round(end * corpus.num_documents))
        sets.append(make_set(Portion(corpus, documents)))
        if not len(sets[-1]):
            raise IsotronError(
                f"{corpus.name} has {corpus.num_documents} documents, and the {split} split's {len(documents)} "
                "make no sample. Give that split more, or 0, in model.data.splits_string."
            )
    return Mixture(sets, weights=blend.weights if blend else None)


def _built_in_corpus(context: DataContext, append_eod: bool) -> Corpus:
    tokenizer = context.tokenizer
    documents = [tokenizer.texts_to_ids(sentences) for sentences in builtin.documents()]
    if append_eod and tokenizer.eos_id is not None:
        for sentences in documents:
            sentences[-1].append(tokenizer.eos_id)
    return MemoryCorpus("built-in data", documents)
