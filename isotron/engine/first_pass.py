"""Runs an objective's `prepare`, which may score the global batch with the policy or the reference before a step."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, fields
from functools import cached_property, partial

import torch
from torch import Tensor

from isotron.data.batching.global_batch import GlobalBatch, LazySamples, SwappedCompletion
from isotron.data.batching.transfer import to_device
from isotron.engine.step import Engine
from isotron.errors import IsotronError
from isotron.losses import Objective, TokenBatch
from isotron.losses.objective import has_first_pass
from isotron.parallel.shards import Shard, WeightSource


class _Unscored(TokenBatch):
    @property
    def log_probs(self) -> Tensor:
        raise IsotronError("The batch that prepare is given has no log-probabilities. Use score().log_probs.")


@dataclass
class FirstPass:
    """Scores a batch before its step. The reference's weights are swapped into the policy's network for that."""

    engine: Engine
    objective: Objective
    max_length: int | None
    reference: WeightSource | None

    @torch.no_grad()
    def fields(self, batch: GlobalBatch) -> dict[str, Tensor]:
        """Compute the objective's `TokenBatch.fields` for the global batch. Every rank gets the same."""
        if not has_first_pass(self.objective) and not batch.lazy[0].fields:
            return {}
        whole = batch.unscored(self.engine.device)
        parts = {part.name: getattr(whole, part.name) for part in fields(whole)}
        prepared = self.objective.prepare(_Unscored(**parts), partial(self._score, batch))
        if not isinstance(prepared, Mapping):
            raise IsotronError(f"{type(self.objective).__name__}.prepare should return a dict of tensors.")
        for name, field in prepared.items():
            if getattr(field, "shape", None) not in ((), (whole.num_samples,), whole.mask.shape):
                raise IsotronError(
                    f"{type(self.objective).__name__}.prepare gave {name}, which should be a tensor with one number, "
                    "with one for each sample, or with one for each token of the global batch."
                )
        return {name: to_device(field, self.engine.device) for name, field in {**whole.fields, **prepared}.items()}

    def _score(
        self, batch: GlobalBatch, *, reference: bool = False, completions: Sequence[int] | None = None
    ) -> TokenBatch:
        samples = batch.lazy
        if completions is not None:
            if self.objective.pairs:
                raise IsotronError("A pair has two completions, so they cannot be exchanged.")
            if len(completions) != len(samples):
                raise IsotronError(f"completions should have an entry for each of the batch's {len(samples)} samples.")
            pairs = zip(samples, completions, strict=True)
            mixed = LazySamples([SwappedCompletion(own, samples[i], self.max_length) for own, i in pairs])
            batch = GlobalBatch.weighted(mixed, "per_sample", 1)
        with self._as_reference() if reference else nullcontext():
            return self.engine.score(batch)

    @cached_property
    def _reference_weights(self) -> dict[Shard, Tensor]:
        """The reference's weights: by default the initial ones, even after resuming. LoRA's base then needs no copy."""
        source = self.reference or self.engine.loaded_from
        return {
            shard: shard.cut(source(shard.name, shard.whole_shape)).to(shard.parameter).contiguous()
            for shard in self.engine.shards
            if shard.is_trained or self.reference
        }

    @contextmanager
    def _as_reference(self) -> Iterator[None]:
        self.engine.wait_for_weights()  # A gather that is still running would copy the policy over the reference.
        current = {shard: shard.parameter.data for shard in self._reference_weights}
        try:
            for shard, weight in self._reference_weights.items():
                shard.parameter.data = weight
            yield
        finally:
            for shard, weight in current.items():
                shard.parameter.data = weight
