"""GPT's pretraining samples: fixed-length windows over a corpus's concatenated documents."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import numpy as np

from isotron.configs.corpus_data import GPTPretrainingData
from isotron.data.context import DataContext
from isotron.data.corpus.indexed import Corpus
from isotron.data.samples import LANGUAGE_MODELLING, NO_LABEL, CountedDataset, Counts, Sample, run_lengths
from isotron.seeding import derive_seed


@dataclass(frozen=True)
class DocumentRange:
    """The documents of a corpus that belong to one split."""

    corpus: Corpus
    numbers: range

    @property
    def num_tokens(self) -> int:
        starts = self.corpus.document_starts
        return int(starts[self.numbers.stop] - starts[self.numbers.start])

    def fingerprint(self, *settings: object) -> str:
        return f"{derive_seed(0, self.corpus.fingerprint(), self.numbers, *settings):016x}"


class TokenStream:
    """A split's concatenated documents, in an order that depends only on the seed and the epoch."""

    def __init__(self, documents: DocumentRange, context: DataContext, shuffle: bool) -> None:
        self._documents = documents
        self._context = context
        self._shuffle = shuffle
        self._order = lru_cache(maxsize=2)(self._compute_order)  # A batch can span two epochs.

    def read(self, start: int, stop: int, epoch: int | None) -> tuple[np.ndarray, np.ndarray]:
        """Return the tokens from `start` to `stop`, and a mask of those that end a document."""
        tokens, is_last = self.as_stored(start, stop, epoch)
        self._context.require_in_vocabulary(tokens.min(), tokens.max(), self._documents.corpus.name)
        return tokens.astype(np.int64), is_last

    def as_stored(self, start: int, stop: int, epoch: int | None) -> tuple[np.ndarray, np.ndarray]:
        """Return the same values as `read`, in the stored dtype and without checking the vocabulary."""
        corpus = self._documents.corpus
        order, stream_starts = self._order(epoch if self._shuffle else None)
        stop = min(stop, stream_starts.item(-1))
        parts = []
        is_last = np.zeros(stop - start, bool)
        i = int(stream_starts.searchsorted(start, "right")) - 1
        while (begin := stream_starts.item(i)) < stop:
            shift = corpus.document_starts.item(order.item(i)) - begin
            end = stream_starts.item(i + 1)
            parts.append(corpus.tokens[max(start, begin) + shift : min(stop, end) + shift])
            if end <= stop:
                is_last[end - 1 - start] = True
            i += 1
        return np.concatenate(parts), is_last

    def _compute_order(self, epoch: int | None) -> tuple[np.ndarray, np.ndarray]:
        order = np.arange(self._documents.numbers.start, self._documents.numbers.stop)
        if epoch is not None:
            np.random.RandomState(derive_seed(self._context.seed, "documents", epoch) % 2**32).shuffle(order)
        starts = self._documents.corpus.document_starts
        return order, np.concatenate([[0], np.cumsum(starts[order + 1] - starts[order])])


class WindowDataset(CountedDataset):
    """Windows that overlap by one token, so that every token but the first is predicted once."""

    mask_cause = "model.data.eod_mask_loss masks every token"

    def __init__(self, documents: DocumentRange, config: GPTPretrainingData, context: DataContext) -> None:
        self.name = documents.corpus.name
        self._documents = documents
        self._config = config
        self._predicted = max(documents.num_tokens - 1, 0)
        self._eod = context.tokenizer.eos_id
        self._stream = TokenStream(documents, context, config.shuffle_documents)

    def __len__(self) -> int:
        return -(-self._predicted // self._config.seq_length)

    def sample(self, index: int, epoch: int | None) -> Sample:
        config = self._config
        ids, is_last = self._stream.read(index * config.seq_length, (index + 1) * config.seq_length + 1, epoch)
        tokens = ids[:-1]
        labels = ids[1:]
        ends = self._ends(tokens, is_last[:-1])
        documents = np.cumsum(ends) - ends
        positions = np.arange(len(tokens)) - np.searchsorted(documents, documents)
        return Sample(
            origin=self.origin(index),
            tokens=tokens,
            labels={LANGUAGE_MODELLING: np.where(ends, NO_LABEL, labels) if config.eod_mask_loss else labels},
            positions=positions if config.reset_position_ids else None,
            segments=documents if config.reset_attention_mask else None,
        )

    def counts(self, index: int, epoch: int | None) -> Counts:
        config = self._config
        start = index * config.seq_length
        length = min(config.seq_length, self._predicted - start)
        if not config.eod_mask_loss and not config.reset_attention_mask:
            return Counts(length, {LANGUAGE_MODELLING: length}, [length], mask_runs=[0, length])
        ends = self._ends(*self._stream.as_stored(start, start + length, epoch))
        supervised = length
        mask_runs = [0, length]
        segments = [length]
        if config.eod_mask_loss:
            mask_runs = run_lengths(~ends)
            supervised = sum(mask_runs[1::2])
        if config.reset_attention_mask:
            lasts = [-1, *ends[:-1].nonzero()[0].tolist(), length - 1]
            segments = [last - before for before, last in pairwise(lasts)]
        return Counts(length, {LANGUAGE_MODELLING: supervised}, segments, mask_runs=mask_runs)

    def origin(self, index: int) -> str:
        return f"{self.name} window {index}"

    def fingerprint(self) -> str:
        config = self._config
        resets = (config.eod_mask_loss, config.reset_position_ids, config.reset_attention_mask)
        return self._documents.fingerprint(config.seq_length, config.shuffle_documents, *resets)

    def _ends(self, tokens: np.ndarray, is_last: np.ndarray) -> np.ndarray:
        """Mark the document ends. In corpora that were joined before indexing, only the EOD token shows them."""
        return is_last | (tokens == self._eod)
