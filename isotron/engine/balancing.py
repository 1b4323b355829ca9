"""The routers' losses and the experts' load, over the real tokens of a global batch's valid samples.

A token counts with its sample's weight, so that a record of weight 2 is that record twice here too.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from isotron.configs.architecture import GPTArchitecture
from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.batching.micro_batches import MicroBatch
from isotron.data.batching.transfer import to_device
from isotron.data.samples import main_term
from isotron.engine.local_model import LocalModel
from isotron.losses.balancing import balancing_loss
from isotron.parallel.groups import all_reduce


class Balancing:
    """The routers' sums for one training step. They stay on the device until the result of `reduce` is read."""

    def __init__(self, model: LocalModel, batch: GlobalBatch) -> None:
        config, architecture, device = model.config, model.architecture, model.device
        assert isinstance(architecture, GPTArchitecture)
        micro_batches = batch.micro_batches or ()
        self._config = config
        self._groups = model.groups
        self._device = device
        self._scale_loss = model.scheduled[0].config.grad_scale_func or (lambda loss: loss)
        self._topk = architecture.moe_router_topk
        self._expert_layers = [index for index, layer in enumerate(architecture.layers) if layer.has_experts]
        self._weights = main_term(batch.terms).sample_weight
        weights = self._weights.tolist()
        self._is_weighted = not set(weights) <= {0, 1}
        self._num_samples = sum(weights) or 1
        self._num_tokens = sum(each * counts.positions for each, counts in zip(weights, batch.counts, strict=True)) or 1

        is_global = config.balancing_coeff > 0 and not config.balances_each_sample
        # With one micro-batch on each rank, the counts can be all-reduced inside each layer, without a first pass.
        self.needs_first_pass = is_global and len(micro_batches) > 1
        self._counts_in_layers = is_global and not self.needs_first_pass
        self._layers_counted = 0
        self.is_first_pass = self.needs_first_pass
        self.routings = [MicroBatchRouting(self, micro_batch) for micro_batch in micro_batches]

        shape = (architecture.num_layers, architecture.num_moe_experts or 0)
        self._first_counts, self._counts, self._prob_sums = torch.zeros(3, *shape, dtype=torch.float64, device=device)
        self._sample_loss, self._z_loss = torch.zeros(2, dtype=torch.float64, device=device)

    def end_first_pass(self) -> None:
        """Sum the first pass's counts over the replicas. All ranks call this together."""
        all_reduce(self._first_counts, self._groups.replicas)
        self.is_first_pass = False

    def join_counting(self) -> None:
        """Join the other ranks' all-reduces in the layers that this rank's failed pass never reached."""
        if self._counts_in_layers:
            for _ in self._expert_layers[self._layers_counted :]:
                all_reduce(torch.zeros(1, self._counts.shape[1], device=self._device), self._groups.replicas)

    def reduce(self) -> Tensor:
        """Compute the values that `metrics` names. All ranks call this together."""
        sums = [self._counts, self._prob_sums, self._sample_loss, self._z_loss]
        flat = all_reduce(torch.cat([each.flatten() for each in sums]), self._groups.replicas, self._groups.pipeline)
        counts, prob_sums = flat[:-2].view(2, *self._counts.shape)
        sample_loss, z_loss = flat[-2:]
        loss = sample_loss if self._config.balances_each_sample else balancing_loss(counts, prob_sums, self._topk).sum()
        counts = torch.stack([counts[index] for index in self._expert_layers])
        load = counts / counts.mean(1, keepdim=True).clamp(min=1e-9)
        return torch.stack([loss, z_loss, load.max(), load.min()])

    @staticmethod
    def metrics(numbers: Sequence[float]) -> dict[str, float]:
        return dict(zip(("moe_aux_loss", "moe_z_loss", "moe_max_load", "moe_min_load"), numbers, strict=True))

    def membership(self, micro_batch: MicroBatch) -> Tensor:
        """Add up each token's weight in each balanced set (a sample, or the batch), as `[sets, tokens]`."""
        return self._membership(micro_batch, self._weights)

    def unweighted_membership(self, micro_batch: MicroBatch) -> Tensor | None:
        """Return the membership for the experts' shares, if it differs: a weight cancels out of one sample's shares."""
        differs = self._is_weighted and self._config.balances_each_sample
        return self._membership(micro_batch, (self._weights > 0).float()) if differs else None

    def _membership(self, micro_batch: MicroBatch, weights: Tensor) -> Tensor:
        owners, tokens = micro_batch.real_tokens()
        is_each = self._config.balances_each_sample
        times = torch.zeros(len(micro_batch.samples) if is_each else 1, micro_batch.rows.tokens.numel())
        places = (owners if is_each else torch.zeros_like(owners), tokens)
        times.index_put_(places, weights[micro_batch.samples[owners]], accumulate=True)
        return to_device(times, self._device)

    def add_first_counts(self, layer: int, counts: Tensor) -> None:
        self._first_counts[layer] += counts[0]

    def tally(self, layer: int, load: Tensor, counts: Tensor, prob_sums: Tensor, z_loss: Tensor) -> Tensor | None:
        """Add one layer's sums for one micro-batch. Return the whole sets' counts, if the loss needs them."""
        self._counts[layer] += load.sum(0)
        self._prob_sums[layer] += prob_sums.sum(0)
        self._z_loss += z_loss
        if self._config.balances_each_sample:
            whole = all_reduce(counts, self._groups.context) if len(counts) else counts
            self._sample_loss += self._balancing_loss(whole, prob_sums)
            return whole
        if self._counts_in_layers:
            whole = all_reduce(counts, self._groups.replicas)
            self._layers_counted += 1
            return whole
        return self._first_counts[layer, None].float() if self.needs_first_pass else None

    def z_loss(self, logits: Tensor, membership: Tensor) -> Tensor:
        return membership.sum(0) @ logits.logsumexp(1).square() / self._num_tokens

    def weighted(self, whole_counts: Tensor | None, prob_sums: Tensor, z_loss: Tensor) -> Tensor | None:
        config = self._config
        terms = [config.moe_z_loss_coeff * z_loss] if config.moe_z_loss_coeff else []
        if config.balancing_coeff and whole_counts is not None:
            terms.append(config.balancing_coeff * self._balancing_loss(whole_counts, prob_sums))
        return self._scale_loss(torch.stack(terms).sum()).sum() if terms else None

    def _balancing_loss(self, whole_counts: Tensor, prob_sums: Tensor) -> Tensor:
        sets = self._num_samples if self._config.balances_each_sample else 1
        return balancing_loss(whole_counts, prob_sums, self._topk).sum() / sets


class MicroBatchRouting:
    """Receives the routers' outputs for one micro-batch: in the first pass, in the step and during recompute."""

    def __init__(self, step: Balancing, micro_batch: MicroBatch) -> None:
        self._step = step
        self._membership = step.membership(micro_batch)
        self._unweighted = step.unweighted_membership(micro_batch)
        self._whole_counts: dict[int, Tensor | None] = {}
        self.choices: dict[int, Tensor] = {}

    @property
    def is_first_pass(self) -> bool:
        return self._step.is_first_pass

    def loss(self, layer: int, logits: Tensor, probs: Tensor, is_chosen: Tensor) -> Tensor | None:
        step = self._step
        load = self._membership @ is_chosen.float()
        counts = load if self._unweighted is None else self._unweighted @ is_chosen.float()
        if self.is_first_pass:
            step.add_first_counts(layer, counts)
            return None
        prob_sums = self._membership @ probs
        z_loss = step.z_loss(logits, self._membership)
        if layer not in self._whole_counts:
            self._whole_counts[layer] = step.tally(layer, load, counts, prob_sums.detach(), z_loss.detach())
        return step.weighted(self._whole_counts[layer], prob_sums, z_loss)
