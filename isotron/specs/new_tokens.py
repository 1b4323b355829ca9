"""Finds the tokens that a job adds to a pretrained model, and gives each its first row in the embeddings."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from isotron.configs.architecture import Architecture
from isotron.configs.model import ModelConfig
from isotron.convert.lazy import LazyTensor
from isotron.convert.source import ModelSource
from isotron.convert.vocabulary import mean_row, with_more_rows
from isotron.data.text.added_tokens import end_markers, skipped_words
from isotron.data.text.tokenizer import Tokenizer
from isotron.errors import IsotronError, first_few, printable
from isotron.seeding import derive_seed

A = TypeVar("A", bound=Architecture)

_NOISE = 0.02
"""The size of the noise that separates tokens with the same pieces, relative to their row."""
_EOS_WEIGHT = 100
"""The number of times that EOS counts among the pieces of a chat's end marker, which makes it nearly all of the row."""
_SAMPLED_ROWS = 512
_SHARED_DIRECTIONS = 8
"""The number of principal components that mostly tell how frequent a token is, and not which one it is."""


@dataclass(frozen=True)
class NewTokens:
    """The tokens that a stored model has no trained rows for."""

    ids: tuple[int, ...] = ()
    """The ids in ascending order. Those below `old_size` use spare rows of the model, as they are."""
    old_size: int = 0
    pieces: Mapping[int, Sequence[int]] = field(default_factory=dict)
    """The old tokens that each further row starts from, by that row's id, in ascending order."""

    @classmethod
    def between(cls, source: ModelSource[Any], tokenizer: Tokenizer, requested: Sequence[str] = ()) -> "NewTokens":
        """Compare `tokenizer` with the one of `source`. The `requested` tokens get a row even if that one has them."""
        rows = source.architecture.vocab_size
        vocabulary = tokenizer.backend.get_vocab()
        try:
            own = source.tokenizer()
            ids = set(vocabulary.values()) - set(own.backend.get_vocab().values())
        except IsotronError:  # The weights come without a tokenizer.
            own, ids = None, {each for each in tokenizer.backend.added_tokens_decoder if each >= rows}
        ids |= {vocabulary[token] for token in requested if vocabulary.get(token, 0) >= rows}
        further = range(rows, max(ids, default=0) + 1)
        return cls(tuple(sorted({*ids, *further})), rows, _pieces(further, tokenizer, own, rows))

    @property
    def size(self) -> int:
        """The size of the vocabulary with these tokens."""
        return self.old_size + len(self.pieces)

    def added_to(self, architecture: A) -> A:
        return replace(architecture, vocab_size=self.size) if self.pieces else architecture

    def are_absent_from(self, identity: Mapping[str, Any], config: ModelConfig) -> bool:
        """Tell whether a stored run has the config's larger tokenizer, but does not train its further tokens.

        Isotron once left such tokens without rows, and a run keeps the shapes that it began with.
        """
        keys = config.tokenizer
        is_larger = (keys.is_named or keys.num_sentinel_tokens) and not keys.add_tokens
        if not is_larger or identity.get("model.vocab_size") != self.old_size:
            return False
        trained = identity.get("model.peft.lora_tuning.trainable_tokens")
        return bool(self.pieces) or (trained is not None and not set(self.ids) <= set(trained))

    def grown(self, weight: LazyTensor, generates: bool = False) -> LazyTensor:
        """Append the further rows to a weight that has a row for each old token."""
        return with_more_rows(weight, self.size, lambda: self.first_rows(weight, generates)) if self.pieces else weight

    def first_rows(self, weight: LazyTensor, generates: bool) -> Tensor:
        """Compute the further rows. Each is the mean of the token's pieces and of the average row, with some noise.

        The pieces give a token its meaning. Its logit is then the mean of theirs and of the average logit, so it takes
        next to no probability from the old tokens, even if it has a single piece. But a mean is never the largest, so
        if the model `generates` with this weight, each row also gets a direction of its own, as old rows have.
        """
        counts = [len(each) for each in self.pieces.values()]
        used, indices = torch.tensor([0, *chain(*self.pieces.values())]).unique(return_inverse=True)
        table = weight.select_rows(used.tolist()).view(len(used), -1)
        sums = embedding_bag(indices[1:], table, torch.tensor([0, *accumulate(counts[:-1])]), mode="sum")
        rows = (sums + mean_row(weight)) / (torch.tensor(counts)[:, None] + 1)
        directions = _distinctive_directions(weight) if generates else None
        for (token_id, pieces), row in zip(self.pieces.items(), rows, strict=True):
            generator = torch.Generator().manual_seed(derive_seed(0, "new token", token_id))
            row += _NOISE * row.square().mean().sqrt() * torch.randn(len(row), generator=generator, dtype=row.dtype)
            if directions is not None and not _is_end_marker(pieces):
                row += torch.randn(len(directions), generator=generator, dtype=row.dtype) @ directions
        return rows.view(-1, *weight.shape[1:])

    def describe(self, tokenizer: Tokenizer) -> str:
        """Describe the tokens in a line for the run's log."""
        names = [printable(tokenizer.backend.convert_ids_to_tokens(each) or each) for each in self.ids]
        growth = f"which grow the vocabulary from {self.old_size:,} to {self.size:,}"
        return f"{first_few(names, 4)}, {growth if self.pieces else 'in spare rows of the embeddings'}"


def token_warnings(given: ModelConfig, tokenizer: Tokenizer, new: NewTokens) -> Iterator[str]:
    """Name the keys of the user's config that cannot have their whole effect on new tokens."""
    if skipped := skipped_words(tokenizer, given.tokenizer.add_tokens):
        words = first_few([repr(word) for word in skipped])
        yield f"model.tokenizer.add_tokens does not add {words}, which the vocabulary has already."
    if new.pieces and given.peft.lora and given.peft.lora_tuning.trainable_tokens == ():
        yield "model.peft.lora_tuning.trainable_tokens is empty, but the rows of new tokens are always trained."


def may_add_tokens(config: ModelConfig) -> bool:
    """Tell whether the job's tokenizer can have more tokens than the restored model's, without loading either."""
    keys = config.tokenizer
    has_template = getattr(config.data, "chat_template", None)
    return bool(keys.is_named or keys.add_tokens or keys.num_sentinel_tokens or has_template)


def _distinctive_directions(weight: LazyTensor) -> Tensor:
    """Sample what sets old rows apart. A sum of the results with standard normal factors is as long as one of them."""
    ids = torch.randperm(weight.shape[0], generator=torch.Generator().manual_seed(0))[:_SAMPLED_ROWS]
    rows = weight.select_rows(ids.tolist()).view(len(ids), -1).double()
    rows -= rows.mean(0)
    shared = torch.linalg.eigh(rows @ rows.T).eigenvectors[:, -_SHARED_DIRECTIONS:]
    return ((rows - shared @ (shared.T @ rows)) / len(ids) ** 0.5).float()


def _is_end_marker(pieces: Sequence[int]) -> bool:
    return len(pieces) == _EOS_WEIGHT and len(set(pieces)) == 1


def _pieces(ids: range, tokenizer: Tokenizer, own: Tokenizer | None, rows: int) -> dict[int, list[int]]:
    """Spell each token with the model's own tokenizer.

    An end marker counts as EOS, which the model can already predict. From its spelling, a short run with LoRA would
    learn to write the marker's pieces, and not to stop.
    """
    if own is None or not ids:
        return {token_id: [] for token_id in ids}
    texts = [tokenizer.ids_to_text([token_id]) for token_id in ids]
    ends = end_markers(tokenizer)
    pieces = {}
    for token_id, text, spelt in zip(ids, texts, own.texts_to_ids(texts), strict=True):
        old = [own.eos_id] * _EOS_WEIGHT if own.eos_id is not None and text in ends else spelt
        pieces[token_id] = [each for each in old if each < rows]
    return pieces
