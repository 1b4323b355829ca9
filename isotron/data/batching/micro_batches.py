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
"""The bits of `Rows.places` that are in use: 22 for the sample's number, and 32 for the token's."""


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
    """Each token's sample in the global batch and its place in that sample, in one number. No split changes it."""
    is_packed: bool
    is_ring: bool = False
    branches: Tensor | None = None
    """Where the row holds shared prefixes once, as in `Forest`. It is whole too."""
    token_types: Tensor | None = None
    image_features: Tensor | None = None
    """At a picture's positions, which of the micro-batch's image features goes there. Elsewhere -1."""


@dataclass(frozen=True)
class Targets:
    """This rank's supervised positions of one term, as indices into its flattened rows, and their labels."""

    index: Tensor
    labels: Tensor
    whole_index: Tensor
    """The same positions among whole samples: in rows that share no prefix, and that no context rank has cut."""
    mask: Tensor
    """In those rows, the supervised positions of all context ranks."""
    copies: Tensor | None = None
    """Where samples share a position and its label, it is scored once. This gives each of `whole_index` its score."""
    vectors: Tensor | None = None
    """For each position, its sample's `label_vector`."""


@dataclass(frozen=True, kw_only=True)
class MicroBatch:
    rows: Rows
    targets: Mapping[str, Targets]
    source: Rows | None
    pixels: Tensor | None
    """`[pictures, 3, size, size]`, on the ranks that look at them."""
    samples: Tensor
    """Its samples' numbers in the global batch. The rest is for each position of the rows of whole samples."""
    sample_index: Tensor
    sequence_index: Tensor
    batch_positions: Tensor
    """Where the position is when the global batch is packed into one row."""
    supervised_columns: Tensor
    """The targets' indices of all terms together, sorted."""
    own_columns: Tensor | None = None
    """Where prefixes are shared: which of this rank's columns the position is, or -1."""

    @property
    def num_tokens(self) -> int:
        """With padding and with each shared prefix once, over all context ranks."""
        return sum(rows.segments.numel() for rows in (self.rows, self.source) if rows is not None)

    def real_tokens(self) -> tuple[Tensor, Tensor]:
        """For each position of a sample that this rank runs: which of `samples` it is in, and which token runs it.

        Tokens are counted as in the hidden states, `[length, rows]`, flattened. A shared one is named once per sample.
        """
        if self.own_columns is not None:
            is_here = self.own_columns >= 0
            return self.sample_index[is_here], self.own_columns[is_here]
        owners = self.sample_index[:, self.rows.columns].T.flatten()
        tokens = torch.nonzero(owners != FILLER).flatten()
        return owners[tokens], tokens

    def to(self, device: torch.device) -> "MicroBatch":
        return self._mapped(lambda tensor: to_device(tensor, device), leaving=_ON_HOST)

    def pinned(self) -> "MicroBatch":
        """In memory that a GPU can copy from while the host goes on."""
        return self._mapped(lambda tensor: tensor.pin_memory())

    def _mapped(self, function: Callable[[Tensor], Tensor], leaving: Sequence[str] = ()) -> "MicroBatch":
        def mapped(part: Any) -> Any:
            names = [name for name, value in vars(part).items() if isinstance(value, Tensor) and name not in leaving]
            return replace(part, **{name: function(getattr(part, name)) for name in names})

        targets = {term: mapped(targets) for term, targets in self.targets.items()}
        source = self.source and mapped(self.source)
        return replace(mapped(self), rows=mapped(self.rows), targets=targets, source=source)
