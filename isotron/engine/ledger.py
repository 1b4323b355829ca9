"""Hands each micro-batch's scores to the objective, weighs the terms that come back, and keeps the global sums."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from isotron.data.batches import GlobalBatch
from isotron.data.micro_batches import MicroBatch
from isotron.data.samples import LANGUAGE_MODELLING
from isotron.engine import mcore
from isotron.engine.groups import Groups, all_gather_objects, all_reduce
from isotron.engine.output_layer import Scores
from isotron.errors import IsotronError
from isotron.losses import CrossEntropy, Objective, TokenBatch, weighted_loss

Mean = tuple[float, float]
"""A sum and a count."""


@dataclass(frozen=True)
class Totals:
    """One term of the loss, over all ranks and micro-batches."""

    loss: float
    token_loss_sum: float
    tokens: float
    correct: float
    by_sample: list[float]
    """Each sample's own loss: its term, or the mean of its tokens' terms."""
    metrics: Mapping[str, Mean]


class _Fields(dict[str, Tensor]):
    def __missing__(self, name: str) -> Tensor:
        raise IsotronError(
            f"The batch has no field {name!r}. List it in the objective's fields, or have prepare return it."
        )


class Ledger:
    """The accounts of one global batch. They stay on the device until `totals`."""

    def __init__(
        self,
        batch: GlobalBatch,
        objective: Objective,
        fields: Mapping[str, Tensor],
        groups: Groups,
        device: torch.device,
    ) -> None:
        self._batch, self._fields, self._groups, self._device = batch, fields, groups, device
        # An objective replaces the language-modelling loss. BERT's second term stays as it is.
        self._objectives = {term: objective if term == LANGUAGE_MODELLING else CrossEntropy() for term in batch.terms}
        self._sums = torch.zeros(len(batch.terms), 3 + len(batch.samples), dtype=torch.float64, device=device)
        self._metrics: dict[str, Tensor] = {}

    def add(self, micro_batch: MicroBatch, output: Mapping[str, Scores]) -> Tensor:
        """The micro-batch's share of the loss."""
        shares = [self._add_term(row, term, micro_batch, output[term]) for row, term in enumerate(self._objectives)]
        return torch.stack(shares).sum()

    def totals(self) -> dict[str, Totals]:
        """All ranks call it together. Only the last stage has sums, and its tensor ranks all hold the same ones."""
        rows = all_reduce(self._sums, self._groups.replicas, self._groups.pipeline).tolist()
        metrics = self._all_metrics()
        return {
            term: Totals(
                loss,
                token_loss_sum,
                int(weights.supervised.sum()),
                correct,
                by_sample,
                metrics if term == LANGUAGE_MODELLING else {},
            )
            for (term, weights), (loss, token_loss_sum, correct, *by_sample) in zip(
                self._batch.terms.items(), rows, strict=True
            )
        }

    def _add_term(self, row: int, term: str, micro_batch: MicroBatch, scores: Scores) -> Tensor:
        batch, samples = self._token_batch(micro_batch, term, scores), micro_batch.samples
        if not len(samples):  # Filler, which needs a backward pass all the same.
            return 0 * batch.scores.sum()
        terms, metrics = _call(self._objectives[term], batch)
        weights = self._batch.terms[term]
        token_weight = self._of_samples(weights.token_weight, samples)
        supervised = self._of_samples(weights.supervised, samples)
        if terms.ndim == 1:
            loss = weighted_loss(terms, (supervised > 0) / max(weights.divisor, 1))
            by_sample = torch.where(supervised > 0, terms.detach(), 0)
        else:
            loss = weighted_loss(terms, batch.per_token(token_weight) * batch.mask)
            by_sample = batch.sum_per_sample(terms.detach()) / supervised.clamp(min=1)

        sums = self._sums[row]
        sums[1] -= scores.values.detach().sum(dtype=torch.float64)
        sums[2] += scores.correct.sum()
        if self._groups.context.rank() == 0:  # The other context ranks have just worked out the same.
            sums[0] += loss.detach()
            sums[3:].index_add_(0, samples.to(self._device, non_blocking=True), by_sample.double())
            for name, values in metrics.items():
                counts = (supervised > 0 if values.ndim == 1 else batch.mask) & ~values.isnan()
                pair = torch.stack([torch.where(counts, values.detach().double(), 0).sum(), counts.sum()])
                self._metrics[name] = self._metrics.get(name, 0) + pair
        return loss

    def _token_batch(self, micro_batch: MicroBatch, term: str, scores: Scores) -> TokenBatch:
        targets, places = micro_batch.targets[term], micro_batch.places
        values = scores.values.new_zeros(places.numel()).index_put((targets.whole_index,), scores.values)
        # Every context rank gets whole samples. The gradient passes back unchanged, and each keeps its own tokens'.
        values = mcore.tensor_parallel.reduce_from_tensor_model_parallel_region(values, self._groups.context)
        fields = _Fields({name: self._share_of(field, micro_batch) for name, field in self._fields.items()})
        return TokenBatch(
            values.view_as(places), targets.mask, micro_batch.sample_index, micro_batch.sequence_index, fields
        )

    def _share_of(self, field: Tensor, micro_batch: MicroBatch) -> Tensor:
        if field.ndim == 2:
            return torch.where(micro_batch.places < 0, 0, field[0, micro_batch.places])
        return self._of_samples(field, micro_batch.samples) if field.ndim else field

    def _of_samples(self, values: Tensor, samples: Tensor) -> Tensor:
        return values[samples.to(values.device, non_blocking=True)].to(self._device, non_blocking=True)

    def _all_metrics(self) -> dict[str, Mean]:
        """As objects, because a rank that never called the objective does not know their names."""
        if type(self._objectives[LANGUAGE_MODELLING]) is CrossEntropy:
            return {}
        own = {name: pair.tolist() for name, pair in self._metrics.items() if self._groups.tensor.rank() == 0}
        pooled: dict[str, Mean] = defaultdict(lambda: (0, 0))
        for metrics in all_gather_objects(own, self._groups.world):
            for name, (total, count) in metrics.items():
                pooled[name] = pooled[name][0] + total, pooled[name][1] + count
        return dict(pooled)


def _call(objective: Objective, batch: TokenBatch) -> tuple[Tensor, Mapping[str, Tensor]]:
    result, name = objective(batch), type(objective).__name__
    terms, metrics = result if isinstance(result, tuple) else (result, {})
    shapes = {"token": tuple(batch.mask.shape), "sample": (batch.num_samples,)}
    if (shape := getattr(terms, "shape", None)) != shapes[objective.unit]:
        raise IsotronError(
            f"{name}.unit is {objective.unit!r}, so its terms should have shape {shapes[objective.unit]}, but they "
            f"have {shape if shape is None else tuple(shape)}. Return a term for each: Isotron does the averaging."
        )
    if batch.scores.requires_grad and not terms.requires_grad:
        raise IsotronError(f"{name}'s terms have no gradient. Compute them from the batch's scores, without detach().")
    if not isinstance(metrics, Mapping):
        raise IsotronError(f"{name} should return its terms, alone or with a dict of metrics.")
    for key, values in metrics.items():
        if key in ("loss", "token_loss", "samples", "tokens", "masked_samples", "dropped_samples"):
            raise IsotronError(f"{name}'s metric {key} has the name of one of Isotron's own. Rename it.")
        if getattr(values, "shape", None) not in shapes.values():
            raise IsotronError(f"{name}'s metric {key} should have a value for each token or for each sample.")
    return terms, metrics
