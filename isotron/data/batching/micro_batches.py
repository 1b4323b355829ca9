"""A micro-batch: the tensors that one rank passes through the network at once."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from isotron.data.batching.transfer import to_device
from isotron.data.samples import FILLER

# These stay on the host, so that reading them never waits for the device.
_ON_HOST = ("segments", "columns", "branches", "samples", "sample_index", "own_columns", "supervised_columns")
PLACE_BITS = 54
"""The number of bits used in `Rows.places`: 22 for the sample's index, and 32 for the token's."""


@dataclass(frozen=True)
class Rows:
    """A network's input: one row for each sample, or all samples packed into one row.

    The tensors are `[rows, length]`. Under context parallelism they hold only this rank's `columns`,
    except for `segments`, which attention needs whole.
    """

    tokens: Tensor
    positions: Tensor
    segments: Tensor
    columns: Tensor
    places: Tensor
    """Each token's sample index in the global batch and offset in that sample, packed. No split changes it."""
    is_packed: bool
    is_ring: bool = False
    branches: Tensor | None = None
    """The `Forest.branches` of a row with shared prefixes. Context parallelism does not split it."""
    token_types: Tensor | None = None
    image_features: Tensor | None = None
    """The index of the micro-batch's image feature at each image position, and -1 elsewhere."""


@dataclass(frozen=True)
class Targets:
    """This rank's supervised positions of one term, as indices into its flattened rows, and their labels."""

    index: Tensor
    labels: Tensor
    whole_index: Tensor
    """The same positions as indices into rows of whole samples, before prefix sharing and context parallelism."""
    mask: Tensor
    """A mask over the rows of whole samples, with the supervised positions of all context ranks."""
    copies: Tensor | None = None
    """The index of each `whole_index` entry's score. A position and label that samples share is scored once."""
    vectors: Tensor | None = None
    """The `label_vector` of each position's sample."""
    positive_weights: Tensor | None = None
    """The `Sample.positive_weights`, which all samples of a batch share."""


@dataclass(frozen=True, kw_only=True)
class MicroBatch:
    rows: Rows
    targets: Mapping[str, Targets]
    source: Rows | None
    pixels: Tensor | None
    """The images, `[images, 3, size, size]`, on the ranks that run the vision tower."""
    samples: Tensor
    """The samples' indices in the global batch. The next three fields are laid out as rows of whole samples."""
    sample_index: Tensor
    sequence_index: Tensor
    batch_positions: Tensor
    """Each position's offset when the global batch is packed into one row."""
    supervised_columns: Tensor
    """The sorted union of the target indices of all loss terms."""
    own_columns: Tensor | None = None
    """Each position's column on this rank, or -1. It is set only if prefixes are shared."""
    relative_weights: Tensor | None = None
    """Each position's weight over its sample's mean, in rows of whole samples. None means that all are 1."""

    @property
    def num_tokens(self) -> int:
        """The token count over all context ranks, including padding and counting each shared prefix once."""
        return sum(rows.segments.numel() for rows in (self.rows, self.source) if rows is not None)

    def real_tokens(self) -> tuple[Tensor, Tensor]:
        """Return the index into `samples` and the token index of each non-padding position that this rank runs.

        Token indices refer to the flattened `[length, rows]` hidden states. A shared token appears once per sample.
        """
        if self.own_columns is not None:
            is_here = self.own_columns >= 0
            return self.sample_index[is_here], self.own_columns[is_here]
        owners = self.sample_index[:, self.rows.columns].T.flatten()
        tokens = torch.nonzero(owners != FILLER).flatten()
        return owners[tokens], tokens

    def to(self, device: torch.device) -> "MicroBatch":
        return self._mapped(lambda tensor: to_device(tensor, device), skip=_ON_HOST)

    def pinned(self) -> "MicroBatch":
        """Copy the tensors to pinned memory, from which a GPU can copy asynchronously."""
        return self._mapped(lambda tensor: tensor.pin_memory())

    def _mapped(self, function: Callable[[Tensor], Tensor], skip: Sequence[str] = ()) -> "MicroBatch":
        def mapped(part: Any) -> Any:
            names = [name for name, value in vars(part).items() if isinstance(value, Tensor) and name not in skip]
            return replace(part, **{name: function(getattr(part, name)) for name in names})

        targets = {term: mapped(targets) for term, targets in self.targets.items()}
        source = self.source and mapped(self.source)
        return replace(mapped(self), rows=mapped(self.rows), targets=targets, source=source)
