"""megatron-core's AdamW, with fp32 master weights, in the shape of a torch optimizer for Lightning."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from isotron.engine import mcore
from isotron.engine.adapter import cuda_tensor_methods, megatron_on
from isotron.engine.groups import all_reduce
from isotron.engine.shards import Shard
from isotron.engine.step import Engine

MOMENTS = ("exp_avg", "exp_avg_sq")


class MegatronAdamW(torch.optim.Optimizer):
    """Call `measure_gradient` after the backward pass, then `step`."""

    def __init__(self, engine: Engine) -> None:
        config = engine.config.optim
        options = mcore.OptimizerConfig(
            lr=config.lr,
            weight_decay=config.weight_decay,
            adam_beta1=config.betas[0],
            adam_beta2=config.betas[1],
            adam_eps=config.eps,
            bf16=engine.dtype == torch.bfloat16,
            fp16=engine.dtype == torch.float16,
            initial_loss_scale=engine.config.native_amp_init_scale,
            min_loss_scale=min(engine.config.native_amp_init_scale, 1.0),
            loss_scale_window=engine.config.native_amp_growth_interval,
            hysteresis=engine.config.hysteresis,
            params_dtype=engine.dtype,
            use_distributed_optimizer=config.is_distributed,
        )
        chunks = engine.with_gradient_buffers()
        with megatron_on(engine.device), cuda_tensor_methods(engine.device):
            self._chain = mcore.get_megatron_optimizer(
                options, chunks, use_gloo_process_groups=False, pg_collection=engine.groups.for_megatron()
            )
        (self._megatron,) = self._chain.chained_optimizers
        # On a stage whose weights are all frozen, it has none, and only joins the others in finding the norm.
        self._adam = self._megatron.optimizer or torch.optim.AdamW([{"params": [], "wd_mult": 0}])
        for group in self._adam.param_groups:
            # megatron-core only marks biases and norms as exempt, and leaves the rest to its own scheduler.
            group["weight_decay"] = config.weight_decay * group["wd_mult"]
            if isinstance(self._adam, torch.optim.AdamW):
                group["fused"] = True
        super().__init__([{"params": []}], self._adam.defaults)
        self.param_groups, self.state = self._adam.param_groups, self._adam.state

        self._engine = engine
        self.max_grad_norm: float | None = None
        self._grad_norm = 0.0
        self.updates = 0
        self._scaler = getattr(self._megatron, "grad_scaler", None)
        self.overflowed = False
        """Whether the latest gradient was too large for fp16 at its loss scale. Such a step is skipped."""
        for chunk in chunks if self._scaler else ():
            chunk.config.grad_scale_func = self._megatron.scale_loss  # The loss is still fp32 there.
        for shard in engine.shards:  # Master weights start with the digits that half precision rounded away.
            if shard.is_trained and engine.dtype != torch.float32:
                self.write(shard, "weight", shard.unrounded(engine.loaded_from))

    @property
    def scaler_state(self) -> dict[str, float] | None:
        """In fp16 alone."""
        return self._scaler and {name: float(value) for name, value in self._scaler.state_dict().items()}

    @scaler_state.setter
    def scaler_state(self, state: dict[str, float] | None) -> None:
        if self._scaler and state:
            device = self._engine.device
            with megatron_on(device), cuda_tensor_methods(device):
                self._scaler.load_state_dict(state | {"scale": torch.tensor([state["scale"]], device=device)})

    def measure_gradient(self) -> float:
        """The norm of the whole model's gradient, before clipping. It is the same on every rank."""
        with megatron_on(self._engine.device):
            self.overflowed = self._chain.prepare_grads()
            self._grad_norm = math.inf if self.overflowed else float(self._chain.get_grad_norm())
        return self._grad_norm

    def step(self, closure: Callable[[], Any] | None = None, *, skip: bool = False) -> Any:
        """`skip` leaves weights and moments alone. Even a zero gradient would move both."""
        if closure is not None:
            closure()  # Lightning's, which runs the on_before_optimizer_step hooks.
        if skip or self.overflowed:
            return
        with megatron_on(self._engine.device), torch.no_grad():
            grads = [
                master.grad for group in self.param_groups for master in group["params"] if master.grad is not None
            ]
            if grads and self.max_grad_norm and self._grad_norm > self.max_grad_norm:
                torch._foreach_mul_(grads, self.max_grad_norm / (self._grad_norm + 1e-6))  # Megatron's rule, in place.
            self._chain.step_with_ready_grads()
        self.updates += 1

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._chain.zero_grad(set_to_none)

    def set_learning_rate(self, rate: float) -> None:
        for group in self.param_groups:
            group["lr"] = rate

    def read(self, shard: Shard, kind: str) -> Tensor:
        """A shard's fp32 `weight`, `grad` or moment. Under the distributed optimizer, all replicas must call it."""
        if kind == "weight" and not shard.is_trained:
            return shard.unrounded(self._engine.loaded_from)
        master, owned = self._master(shard)
        value = None
        if master is not None:
            value = {"weight": master, "grad": master.grad}.get(kind, self.state.get(master, {}).get(kind))
        if value is not None and not self._engine.config.optim.is_distributed:
            return value.detach()
        local = torch.zeros_like(shard.parameter, dtype=torch.float32)
        if value is not None:
            local.view(-1)[owned] = value.detach()
        return all_reduce(local, self._engine.groups.replicas)

    @torch.no_grad()
    def write(self, shard: Shard, kind: str, local: Tensor) -> None:
        """The inverse of `read`, for `weight` and the moments."""
        master, owned = self._master(shard)
        if master is None:
            return
        value = local.flatten()[owned].view_as(master)
        if kind == "weight":
            master.copy_(value)
        else:
            self.state[master][kind] = value.to(master.device, copy=True)

    def set_updates(self, updates: int) -> None:
        """Adam's bias correction needs the count."""
        self.updates = updates
        for group in self.param_groups:
            if not isinstance(self._adam, torch.optim.AdamW):  # Apex and Transformer Engine count by group.
                group["step"] = updates
                continue
            for master in group["params"]:  # Each its own tensor: a shared one would advance once per parameter.
                self.state[master]["step"] = torch.tensor(float(updates), device=master.device)

    def _master(self, shard: Shard) -> tuple[Tensor | None, slice]:
        """The fp32 tensor that this rank updates for `shard`, and the flat range of the shard that it covers."""
        parameter, megatron = shard.parameter, self._megatron
        if not shard.is_trained:
            return None, slice(0)
        if not self._engine.config.optim.is_distributed:
            return getattr(parameter, "main_param", parameter), slice(None)
        if parameter not in megatron.model_param_group_index_map:
            return None, slice(0)
        group, position = megatron.model_param_group_index_map[parameter]
        owned = megatron._get_model_param_range_map(parameter)["param"]
        return self.param_groups[group]["params"][position], slice(owned.start, owned.end)
