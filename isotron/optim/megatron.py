"""The parts that all optimizers share: fp32 master weights, clipping, loss scaling and sharded state."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from isotron.configs.model import ModelConfig
from isotron.convert.lazy import LazyTensor, TensorSlice, assembled
from isotron.nn import cpu_kernels
from isotron.optim.base import MasterWeight, choose_optimizer
from isotron.parallel import mcore, patches
from isotron.parallel.data_parallel import DataParallel
from isotron.parallel.groups import Groups, all_reduce
from isotron.parallel.patches import cuda_tensor_methods, megatron_on
from isotron.parallel.shards import Shard


class MegatronOptimizer(torch.optim.Optimizer):
    """Runs the optimizer that `model.optim.name` chooses on megatron-core's master weights.

    After the backward pass, call `measure_gradient`, pass its numbers to `review_gradient`, then call `step`.
    """

    def __init__(
        self,
        config: ModelConfig,
        chunks: Sequence[DataParallel],
        shards: Sequence[Shard],
        groups: Groups,
        loaded_weight: Callable[[Shard], LazyTensor],
        rate_factors: Mapping[str, float],
    ) -> None:
        """`loaded_weight` returns the tensor that a shard was loaded from, before rounding to half precision.

        `rate_factors` multiply the learning rate of the weights that they name.
        """
        dtype = shards[0].parameter.dtype
        self._device = shards[0].parameter.device
        self._chunks = chunks
        self._groups = groups
        self._rate_factors = rate_factors
        self._rule = choose_optimizer(config.optim)
        with megatron_on(self._device), cuda_tensor_methods(self._device):
            self._chain = mcore.get_megatron_optimizer(
                _options(config, dtype), chunks, use_gloo_process_groups=False, pg_collection=groups.for_megatron()
            )
        # Expert parallelism adds a part. A part without trained weights still joins the gradient norm's reduction.
        self._parts: list[Any] = self._chain.chained_optimizers
        self._scaler = patches.take_over_optimizers(self._parts)
        if self._scaler:
            for chunk in chunks:
                # The loss is still fp32 when it is scaled, so it cannot overflow.
                chunk.scale_loss_with(lambda loss: loss * self._scaler.scale)

        super().__init__([{"params": []}], {"lr": config.optim.lr, "betas": config.optim.betas})
        self.param_groups = [group for part in self._parts if part.optimizer for group in part.param_groups]
        self.param_groups = self.param_groups or [{"params": [], "wd_mult": 0, **self.defaults}]
        for group in self.param_groups:
            # megatron-core only marks biases and norms as exempt, and leaves the rest to its own scheduler.
            group["weight_decay"] = config.optim.weight_decay * group["wd_mult"]

        trained = [shard for shard in shards if shard.is_trained]
        self._masters = {shard: found for shard in trained if (found := self._find_master(shard))}
        """The fp32 master weight of each shard that this rank updates, and its offset in the flattened shard."""
        self._shard_of = {master: shard for shard, (master, _) in self._masters.items()}
        self.shards_by_state: dict[str, list[Shard]] = {}
        """The name of each state tensor, and the shards that have it."""
        for shard in trained:
            for name in self._rule.state_names(shard.name, shard.whole_shape):
                self.shards_by_state.setdefault(name, []).append(shard)
            if dtype != torch.float32:
                self.write(shard, "weight", assembled(shard.whole_shape, shard.unrounded(loaded_weight(shard))))
        self._grad_norm = 0.0
        self.updates = 0
        self.overflowed = False
        """True if the latest gradient was too large for fp16 at its loss scale. Such a step is skipped."""

    @torch.no_grad()
    def measure_gradient(self) -> Tensor:
        """Return the whole model's gradient norm before clipping, and in fp16 the loss scale, on the device."""
        with megatron_on(self._device):
            self._chain.prepare_grads()
            counted = [mcore.gradients_for_norm(part) for part in self._parts]
        if self._scaler and (grads := self._gradients()):
            torch._foreach_mul_(grads, self._scaler.inv_scale[0])
        squares = [
            all_reduce(_sum_of_squares(own, self._device), part.get_grad_stats_parallel_group())
            for own, part in zip(counted, self._parts, strict=True)
        ]
        norm = torch.stack(squares).sum(0).sqrt()
        return torch.cat([norm, self._scaler.scale]) if self._scaler else norm

    def review_gradient(self, numbers: Sequence[float], is_empty: bool) -> dict[str, float]:
        """Update the loss scale from `measure_gradient`'s numbers, unless the batch is empty. Return the metrics."""
        self._grad_norm = numbers[0]
        if not self._scaler:
            return {"grad_norm": self._grad_norm}
        self.overflowed = not math.isfinite(self._grad_norm)
        if not is_empty:
            self._scaler.update(self.overflowed)
        return {"grad_norm": math.inf if self.overflowed else self._grad_norm, "loss_scale": numbers[1]}

    def step(
        self, closure: Callable[[], Any] | None = None, *, skip: bool = False, max_grad_norm: float | None = None
    ) -> Any:
        """Clip the gradient and update the weights. `skip` is for empty batches: a zero gradient would move them."""
        if closure is not None:
            closure()  # Lightning's closure runs the on_before_optimizer_step hooks.
        if skip or self.overflowed:
            return
        with megatron_on(self._device), torch.no_grad():
            if max_grad_norm and self._grad_norm > max_grad_norm and (grads := self._gradients()):
                torch._foreach_mul_(grads, max_grad_norm / (self._grad_norm + 1e-6))  # megatron-core's formula.
            for group in self.param_groups:
                for factor, weights in self._by_rate_factor(group["params"]).items():
                    self._rule.update(weights, factor * group["lr"], group["weight_decay"] / factor, self.updates + 1)
            self._chain.step_with_ready_grads()  # This only copies the master weights into the network.
            for chunk in self._chunks:
                chunk.start_gathering_weights()
        self.updates += 1

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._chain.zero_grad(set_to_none)

    def set_learning_rate(self, rate: float) -> None:
        for group in self.param_groups:
            group["lr"] = rate

    def set_updates(self, updates: int) -> None:
        self.updates = updates

    def scaler_state(self) -> dict[str, float] | None:
        """Return the loss scaler's state. Only fp16 has one."""
        return self._scaler and {name: float(value) for name, value in self._scaler.state_dict().items()}

    def load_scaler_state(self, state: dict[str, float] | None) -> None:
        if self._scaler and state:
            with megatron_on(self._device), cuda_tensor_methods(self._device):
                self._scaler.load_state_dict(state | {"scale": torch.tensor([state["scale"]], device=self._device)})

    def read(self, shard: Shard, kind: str) -> Tensor:
        """Return a trained shard's fp32 `weight` or `grad`. With the distributed optimizer, call it on all replicas."""
        value = self._local(shard, kind)
        if value is not None and not self._rule.config.is_distributed:
            return value
        local = torch.zeros_like(shard.parameter, dtype=torch.float32)
        if value is not None:
            local.view(-1).narrow(0, self._masters[shard][1], len(value)).copy_(value)
        return all_reduce(local, shard.replicas(self._groups))

    def pieces(self, shard: Shard, kind: str) -> list[TensorSlice]:
        """Return this rank's pieces of a trained shard's fp32 `weight`, or of one of its state tensors."""
        if shard not in self._masters:
            return []
        if (value := self._local(shard, kind)) is None:  # The state is allocated at the first update.
            return [TensorSlice(at, LazyTensor.filled(tensor.shape, 0)) for at, tensor in self.pieces(shard, "weight")]
        return shard.pieces(value.view(-1), self._masters[shard][1])

    def write(self, shard: Shard, kind: str, whole: LazyTensor) -> None:
        """Set a shard's fp32 `weight`, or one of its state tensors. Only this rank's part of `whole` is read."""
        if shard in self._masters:
            master, start = self._masters[shard]
            target = master if kind == "weight" else self._state_of(master)[kind]
            shard.read_into(target.detach().view(-1), start, whole)

    def _find_master(self, shard: Shard) -> tuple[Tensor, int] | None:
        if self._rule.config.is_distributed:
            return patches.sharded_master_weight(self._parts, shard.parameter)
        return getattr(shard.parameter, "main_param", shard.parameter), 0

    def _by_rate_factor(self, masters: Sequence[Any]) -> dict[float, list[MasterWeight]]:
        found: dict[float, list[MasterWeight]] = {}
        for master in masters:
            weight = MasterWeight(self._shard_of[master], master, master.grad, self._state_of(master))
            found.setdefault(self._rate_factors.get(weight.shard.name, 1.0), []).append(weight)
        return found

    def _state_of(self, master: Tensor) -> dict[str, Tensor]:
        if master not in self.state:
            shard = self._shard_of[master]
            names = self._rule.state_names(shard.name, shard.whole_shape)
            self.state[master] = {name: torch.zeros_like(master) for name in names}
        return self.state[master]

    def _gradients(self) -> list[Tensor]:
        return [master.grad for master in self._shard_of if master.grad is not None]

    def _local(self, shard: Shard, kind: str) -> Tensor | None:
        if shard not in self._masters:
            return None
        master, _ = self._masters[shard]
        value = {"weight": master, "grad": master.grad, **self.state.get(master, {})}.get(kind)
        return None if value is None else value.detach()


def _options(config: ModelConfig, dtype: torch.dtype) -> Any:
    return mcore.OptimizerConfig(
        lr=config.optim.lr,
        adam_beta1=config.optim.betas[0],
        adam_beta2=config.optim.betas[1],
        bf16=dtype == torch.bfloat16,
        fp16=dtype == torch.float16,
        initial_loss_scale=config.native_amp_init_scale,
        min_loss_scale=min(config.native_amp_init_scale, 1.0),
        loss_scale_window=config.native_amp_growth_interval,
        hysteresis=config.hysteresis,
        params_dtype=dtype,
        use_distributed_optimizer=config.optim.is_distributed,
    )


def _sum_of_squares(tensors: list[Tensor], device: torch.device) -> Tensor:
    if not tensors:
        return torch.zeros(1, dtype=torch.float64, device=device)
    norms = map(cpu_kernels.norm, tensors) if device.type == "cpu" else torch._foreach_norm(tensors)
    return torch.stack(list(norms)).double().square().sum(0, keepdim=True)
