"""What an objective's `prepare` may do before a step: score the global batch, as the policy or as the reference."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import fields
from functools import cached_property, partial

import torch
from torch import Tensor

from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.batching.lazy_samples import Exchanged, LazySamples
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


class FirstPass:
    def __init__(
        self, engine: Engine, objective: Objective, max_length: int | None, reference: WeightSource | None
    ) -> None:
        self._engine = engine
        self._objective = objective
        self._max_length = max_length
        self._reference = reference

    @torch.no_grad()
    def fields(self, batch: GlobalBatch) -> dict[str, Tensor]:
        """All that the objective will find in `TokenBatch.fields`, for the global batch. Every rank gets the same."""
        if not has_first_pass(self._objective) and not batch.lazy[0].fields:
            return {}
        whole = batch.unscored(self._engine.device)
        parts = {part.name: getattr(whole, part.name) for part in fields(whole)}
        prepared = self._objective.prepare(_Unscored(**parts), partial(self._score, batch))
        if not isinstance(prepared, Mapping):
            raise IsotronError(f"{type(self._objective).__name__}.prepare should return a dict of tensors.")
        for name, field in prepared.items():
            if getattr(field, "shape", None) not in ((), (whole.num_samples,), whole.mask.shape):
                raise IsotronError(
                    f"{type(self._objective).__name__}.prepare gave {name}, which should be a tensor with one number, "
                    "with one for each sample, or with one for each token of the global batch."
                )
        return {name: to_device(field, self._engine.device) for name, field in {**whole.fields, **prepared}.items()}

    def _score(
        self, batch: GlobalBatch, *, reference: bool = False, completions: Sequence[int] | None = None
    ) -> TokenBatch:
        samples = batch.lazy
        if completions is not None:
            if self._objective.pairs:
                raise IsotronError("A pair has two completions, so they cannot be exchanged.")
            if len(completions) != len(samples):
                raise IsotronError(f"completions should have an entry for each of the batch's {len(samples)} samples.")
            pairs = zip(samples, completions, strict=True)
            mixed = LazySamples([Exchanged(own, samples[i], self._max_length) for own, i in pairs])
            batch = GlobalBatch.weighted(mixed, "per_sample", 1)
        with self._as_reference() if reference else nullcontext():
            return self._engine.score(batch)

    @cached_property
    def _reference_weights(self) -> dict[Shard, Tensor]:
        """By default the initial weights, even after resuming. Frozen weights then need no copy."""
        source = self._reference or self._engine.loaded_from
        return {
            shard: shard.cut(source(shard.name, shard.whole_shape)).to(shard.parameter).contiguous()
            for shard in self._engine.shards
            if shard.is_trained or self._reference
        }

    @contextmanager
    def _as_reference(self) -> Iterator[None]:
        self._engine.wait_for_weights()  # A gather that is still running would copy the policy over the reference.
        current = {shard: shard.parameter.data for shard in self._reference_weights}
        try:
            for shard, weight in self._reference_weights.items():
                shard.parameter.data = weight
            yield
        finally:
            for shard, weight in current.items():
                shard.parameter.data = weight
