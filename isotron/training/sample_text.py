"""A sample's tokens as text again, for the files that users read."""

from itertools import groupby
from typing import Any

import numpy as np

from isotron.data.records.dataset import RecordDataset
from isotron.data.records.texts import TextEncoder
from isotron.data.samples import IMAGE_TOKEN, NO_LABEL, Dataset, Sample, main_term
from isotron.data.text.chat.conversation import PLACEHOLDER
from isotron.data.text.tokenizer import Tokenizer


def text_of(ids: np.ndarray, tokenizer: Tokenizer, after: np.ndarray | None = None) -> str:
    """With the names of special tokens. `after` is what comes before, since a text's first token loses its space."""
    lead = [] if after is None else after[after != IMAGE_TOKEN][-1:].tolist()
    lead = [] if "\ufffd" in tokenizer.ids_to_text(lead) else lead
    runs = groupby([*lead, *ids.tolist()], lambda token: token == IMAGE_TOKEN)
    text = "".join(PLACEHOLDER if is_picture else tokenizer.ids_to_text(list(run)) for is_picture, run in runs)
    return text.removeprefix(tokenizer.ids_to_text(lead))


def sample_texts(sample: Sample, dataset: Dataset | None, index: int, tokenizer: Tokenizer) -> dict[str, Any]:
    """`text` is what the model reads and predicts. An encoder's `source` and a pair's `rejected` side stand apart."""
    if isinstance(dataset, RecordDataset) and isinstance(dataset.encoder, TextEncoder):
        return dataset.encoder.texts(dataset.table[dataset.rows[index]])
    # A sample lacks its last token unless that is supervised. A record's row has them all.
    if isinstance(dataset, RecordDataset):
        row = dataset.table[dataset.rows[index]]
        sequences = list(
            dict(zip(row.sides, row.ids, strict=True)).values()
        )  # A chat's last sequence has all its turns.
    else:
        sequences = _sequences(sample)
    names = ("text", "rejected") if sample.source is None else ("source", "text")
    return {name: text_of(ids, tokenizer) for name, ids in zip(names, sequences, strict=False)}


def _sequences(sample: Sample) -> list[np.ndarray]:
    labels = main_term(sample.labels)
    if sample.source is not None:
        return [sample.source, labels[labels != NO_LABEL]]
    if sample.token_types is not None:  # BERT predicts each hidden token in its own place.
        return [np.where(labels == NO_LABEL, sample.tokens, labels)]
    return [sample.tokens if labels[-1] == NO_LABEL else np.append(sample.tokens, labels[-1])]
