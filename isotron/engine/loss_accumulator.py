"""Calls the objective on each micro-batch's scores, weights its terms, and accumulates the global sums."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.batching.micro_batches import MicroBatch
from isotron.data.batching.transfer import to_device
from isotron.data.samples import main_term
from isotron.engine.balancing import Balancing
from isotron.engine.local_model import LocalModel
from isotron.engine.totals import RESERVED_METRICS, Mean, TermTotals, pooled_means
from isotron.errors import IsotronError
from isotron.losses import CrossEntropy, Objective, TokenBatch, weighted_loss
from isotron.nn.heads import Scores
from isotron.parallel import mcore
from isotron.parallel.groups import all_gather_objects, all_reduce

# The columns of a term's sums. Each sample has a column, starting at `_FIRST_SAMPLE`.
_LOSS, _TOKEN_LOSS, _CORRECT, _FIRST_SAMPLE = range(4)


class _Fields(dict[str, Tensor]):
    def __missing__(self, name: str) -> Tensor:
        raise IsotronError(
            f"The batch has no field {name!r}. List it in the objective's fields, or have prepare return it."
        )


class LossAccumulator:
    """The sums of one global batch. They stay on the device until the result of `reduce` is read."""

    def __init__(
        self,
        model: LocalModel,
        batch: GlobalBatch,
        objective: Objective,
        fields: Mapping[str, Tensor],
        balancing: Balancing | None = None,
        keeps_outputs: bool = False,
    ) -> None:
        self.balancing = balancing
        """The routers' statistics, in a training step of a model with experts."""
        self._batch = batch
        self._fields = fields
        self._groups = model.groups
        self._device = model.device
        self._main_term, *others = batch.terms
        self._objectives = {self._main_term: objective} | dict.fromkeys(others, CrossEntropy())
        shape = len(batch.terms), _FIRST_SAMPLE + len(batch.samples)
        self._sums = torch.zeros(shape, dtype=torch.float64, device=model.device)
        self._metrics: dict[str, Tensor] = {}
        self._outputs: list[tuple[Tensor, Tensor]] | None = [] if keeps_outputs else None
        """The supervised positions of each micro-batch, in the global batch, and the head's outputs there."""

    def add(self, micro_batch: MicroBatch, output: Mapping[str, Scores]) -> Tensor:
        """Add a micro-batch to the sums, and return its share of the loss."""
        if self._outputs is not None and (outputs := output[self._main_term].outputs) is not None:
            self._outputs.append((target_positions(micro_batch), outputs))
        shares = [self._add_term(row, term, micro_batch, output[term]) for row, term in enumerate(self._objectives)]
        return torch.stack(shares).sum()

    def add_samples(self, samples: Tensor, losses: Tensor) -> Tensor:
        """Add losses from outside the micro-batches, and return their share of the loss. One replica adds each."""
        weights = self._batch.terms[self._main_term]
        loss = (losses * self._of_samples(weights.sample_weight, samples)).sum() / (weights.divisor or 1)
        if self._groups.pipeline.rank() == 0:
            self._sums[0, _LOSS] += loss.detach()
            self._sums[0, _FIRST_SAMPLE:].index_add_(0, to_device(samples, self._device), losses.detach().double())
        return loss

    def reduce(self) -> Tensor:
        """Sum over replicas and stages, on all ranks together. Tensor ranks already hold the same sums."""
        sums = all_reduce(self._sums, self._groups.replicas, self._groups.pipeline)
        return torch.cat([sums.flatten(), *self._metrics.values()])

    def totals(self, numbers: Sequence[float]) -> dict[str, TermTotals]:
        """Build each term's totals from the result of `reduce`. All ranks call this together."""
        size = self._sums.numel()
        width = self._sums.shape[1]
        rows = [numbers[start : start + width] for start in range(0, size, width)]
        metrics = self._all_metrics(numbers[size:])
        totals = {}
        for (term, weights), row in zip(self._batch.terms.items(), rows, strict=True):
            loss, token_loss_sum, correct, *by_sample = row
            samples = int((weights.supervised > 0).sum())
            totals[term] = TermTotals(
                loss=loss,
                divisor=weights.divisor,
                log_scale=weights.log_scale,
                samples=samples,
                masked_samples=len(by_sample) - samples,
                token_loss_sum=token_loss_sum,
                tokens=int(weights.supervised.sum()),
                correct=correct,
                by_sample=by_sample,
                metrics=metrics if term == self._main_term else {},
                outputs=self._outputs_by_sample() if term == self._main_term else (),
            )
        return totals

    def _add_term(self, row: int, term: str, micro_batch: MicroBatch, scores: Scores) -> Tensor:
        batch = self._token_batch(micro_batch, term, scores.values)
        samples = micro_batch.samples
        if not len(samples):  # A micro-batch of filler still needs a backward pass.
            return 0 * batch.scores.sum()
        losses, metrics = _call(self._objectives[term], batch)
        trained = losses
        if scores.weighted_values is not None:
            trained, _ = _call(self._objectives[term], self._token_batch(micro_batch, term, scores.weighted_values))
        weights = self._batch.terms[term]
        supervised = self._of_samples(weights.supervised, samples)
        if losses.ndim == 1:
            loss = weighted_loss(trained, self._of_samples(weights.sample_share, samples))
            by_sample = torch.where(supervised > 0, losses.detach(), 0)
        else:
            token_weights = batch.per_token(self._of_samples(weights.token_weight, samples)) * batch.mask
            if micro_batch.relative_weights is not None and term == self._main_term:
                token_weights = token_weights * micro_batch.relative_weights
            loss = weighted_loss(trained, token_weights)
            by_sample = batch.sum_per_sample(losses.detach()) / supervised.clamp(min=1)

        sums = self._sums[row]
        sums[_TOKEN_LOSS] -= scores.values.detach().sum(dtype=torch.float64)
        sums[_CORRECT] += scores.correct.sum()
        if self._groups.context.rank() == 0:  # All context ranks have the same loss, so only one counts it.
            sums[_LOSS] += loss.detach()
            sums[_FIRST_SAMPLE:].index_add_(0, to_device(samples, self._device), by_sample.double())
            for name, values in metrics.items():
                counts = (supervised > 0 if values.ndim == 1 else batch.mask) & ~values.isnan()
                pair = torch.stack([torch.where(counts, values.detach().double(), 0).sum(), counts.sum()])
                self._metrics[name] = self._metrics.get(name, 0) + pair
        return loss

    def _token_batch(self, micro_batch: MicroBatch, term: str, scores: Tensor) -> TokenBatch:
        targets = micro_batch.targets[term]
        batch_positions = micro_batch.batch_positions
        values = scores.new_zeros(batch_positions.numel()).index_put((targets.whole_index,), scores)
        # Every context rank gets whole samples. Each token's gradient returns to the rank that has it.
        values = mcore.tensor_parallel.reduce_from_tensor_model_parallel_region(values, self._groups.context)
        fields = _Fields({name: self._share_of(field, micro_batch) for name, field in self._fields.items()})
        return TokenBatch(
            values.view_as(batch_positions), targets.mask, micro_batch.sample_index, micro_batch.sequence_index, fields
        )

    def _share_of(self, field: Tensor, micro_batch: MicroBatch) -> Tensor:
        if field.ndim == 2:
            return torch.where(micro_batch.batch_positions < 0, 0, field[0, micro_batch.batch_positions])
        return self._of_samples(field, micro_batch.samples) if field.ndim else field

    def _of_samples(self, values: Tensor, samples: Tensor) -> Tensor:
        return to_device(values[to_device(samples, values.device)], self._device)

    def _all_metrics(self, numbers: Sequence[float]) -> dict[str, Mean]:
        """Gather the objective's metrics as dicts, since a rank that never called it does not know their names."""
        if type(self._objectives[self._main_term]) is CrossEntropy:
            return {}
        pairs = zip(numbers[::2], numbers[1::2], strict=True)
        own = dict(zip(self._metrics, pairs, strict=True)) if self._groups.tensor.rank() == 0 else {}
        return pooled_means(all_gather_objects(own, self._groups.host))

    def _outputs_by_sample(self) -> list[Tensor]:
        """Gather the head's outputs for each sample that is not masked, in the batch's order."""
        if self._outputs is None:
            return []
        kept = self._outputs if self._groups.tensor.rank() == 0 else []
        own = [(positions.cpu().numpy(), outputs.cpu().numpy()) for positions, outputs in kept]
        parts = [part for of_rank in all_gather_objects(own, self._groups.host) for part in of_rank]
        positions, outputs = (np.concatenate(column) for column in zip(*parts, strict=True))
        lengths = main_term(self._batch.terms).supervised.tolist()
        return [rows for rows in torch.from_numpy(outputs[positions.argsort()]).split(lengths) if len(rows)]


def target_positions(micro_batch: MicroBatch) -> Tensor:
    """Locate this rank's supervised positions in the global batch, as if that were packed into one row."""
    return micro_batch.batch_positions.flatten()[main_term(micro_batch.targets).whole_index]


def _call(objective: Objective, batch: TokenBatch) -> tuple[Tensor, Mapping[str, Tensor]]:
    result = objective(batch)
    name = type(objective).__name__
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
        if key in RESERVED_METRICS:
            raise IsotronError(f"{name}'s metric {key} has the name of one of Isotron's own. Rename it.")
        if getattr(values, "shape", None) not in shapes.values():
            raise IsotronError(f"{name}'s metric {key} should have a value for each token or for each sample.")
    return terms, metrics
