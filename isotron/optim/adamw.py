"""megatron-core's AdamW, with fp32 master weights, in the shape of a torch optimizer for Lightning."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from isotron.convert.lazy import LazyTensor, Piece, assembled
from isotron.engine.step import Engine
from isotron.nn import cpu_kernels
from isotron.parallel import mcore
from isotron.parallel.groups import all_reduce
from isotron.parallel.patches import cuda_tensor_methods, megatron_on
from isotron.parallel.shards import Shard

MOMENTS = ("exp_avg", "exp_avg_sq")


class MegatronAdamW(torch.optim.Optimizer):
    """After the backward pass, call `measure_gradient`, hand its numbers to `review_gradient`, then call `step`."""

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
        # Experts that are shared out have an optimizer of their own.
        self._parts: list[Any] = self._chain.chained_optimizers
        # A stage whose weights are all frozen gets no optimizer, but still takes part in the gradient's norm.
        adams = [part.optimizer or torch.optim.AdamW([{"params": [], "wd_mult": 0}]) for part in self._parts]
        super().__init__([{"params": []}], adams[0].defaults)
        self.param_groups = [group for adam in adams for group in adam.param_groups]
        for adam in adams:
            adam.state = self.state
        for group in self.param_groups:
            # megatron-core only marks biases and norms as exempt, and leaves the rest to its own scheduler.
            group["weight_decay"] = config.weight_decay * group["wd_mult"]
            group["fused"] = True

        self._engine = engine
        self.max_grad_norm: float | None = None
        self._grad_norm = 0.0
        self.updates = 0
        self.before_update: Callable[[], None] = lambda: None
        """A checkpoint that is still reading the weights and the moments puts its wait here."""
        # Left with its scaler, megatron-core would wait for the device to look for overflows. The norm shows them too.
        self._scaler: Any = getattr(self._parts[0], "grad_scaler", None)
        if self._scaler:
            for part in self._parts:
                part.grad_scaler = None
            for chunk in chunks:
                # The loss is still fp32 when it is scaled, so it cannot overflow.
                chunk.config.grad_scale_func = lambda loss: loss * self._scaler.scale
        self.overflowed = False
        """Whether the latest gradient was too large for fp16 at its loss scale. Such a step is skipped."""
        for shard in engine.shards:  # Master weights start with the digits that half precision rounded away.
            if shard.is_trained and engine.dtype != torch.float32:
                pieces = shard.unrounded(engine.take_exact(shard))
                self.write(shard, "weight", assembled(shard.whole_shape, pieces))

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

    @torch.no_grad()
    def measure_gradient(self) -> Tensor:
        """The norm of the whole model's gradient before clipping, and in fp16 the loss scale, still on the device."""
        device = self._engine.device
        with megatron_on(device):
            self._chain.prepare_grads()
            counted = [mcore.gradients_for_norm(part) for part in self._parts]
        if self._scaler and (grads := self._gradients()):
            torch._foreach_mul_(grads, self._scaler.inv_scale[0])
        squares = [
            all_reduce(_sum_of_squares(own, device), part.get_grad_stats_parallel_group())
            for own, part in zip(counted, self._parts, strict=True)
        ]
        norm = torch.stack(squares).sum(0).sqrt()
        return torch.cat([norm, self._scaler.scale]) if self._scaler else norm

    def review_gradient(self, numbers: Sequence[float], is_empty: bool) -> dict[str, float]:
        """Updates the loss scale from what `measure_gradient` gave, unless the batch is empty. Returns the metrics."""
        self._grad_norm = numbers[0]
        if not self._scaler:
            return {"grad_norm": self._grad_norm}
        self.overflowed = not math.isfinite(self._grad_norm)
        if not is_empty:
            self._scaler.update(self.overflowed)
        return {"grad_norm": math.inf if self.overflowed else self._grad_norm, "loss_scale": numbers[1]}

    def step(self, closure: Callable[[], Any] | None = None, *, skip: bool = False) -> Any:
        """`skip` leaves weights and moments alone. Even a zero gradient would move both."""
        if closure is not None:
            closure()  # Lightning's closure runs the on_before_optimizer_step hooks.
        if skip or self.overflowed:
            return
        self.before_update()
        with megatron_on(self._engine.device), torch.no_grad():
            grads = self._gradients()
            if grads and self.max_grad_norm and self._grad_norm > self.max_grad_norm:
                # megatron-core's clipping formula.
                torch._foreach_mul_(grads, self.max_grad_norm / (self._grad_norm + 1e-6))
            self._chain.step_with_ready_grads()
            for chunk in self._engine.with_gradient_buffers():
                chunk.start_gathering_weights()
        self.updates += 1

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._chain.zero_grad(set_to_none)

    def set_learning_rate(self, rate: float) -> None:
        for group in self.param_groups:
            group["lr"] = rate

    def read(self, shard: Shard, kind: str) -> Tensor:
        """A trained shard's fp32 `weight` or `grad`. Under the distributed optimizer, all replicas must call it."""
        value, owned = self._held(shard, kind)
        if value is not None and not self._engine.config.optim.is_distributed:
            return value
        local = torch.zeros_like(shard.parameter, dtype=torch.float32)
        if value is not None:
            local.view(-1)[owned] = value
        return all_reduce(local, shard.replicas(self._engine.groups))

    def pieces(self, shard: Shard, kind: str) -> list[Piece]:
        """What this rank holds of a trained shard's fp32 `weight`, or of a moment."""
        master, owned = self._held(shard, "weight")
        if master is None:
            return []
        value, _ = self._held(shard, kind)
        pieces = shard.pieces((master if value is None else value).view(-1), owned.start or 0)
        if value is None:  # Adam makes its moments at the first update.
            return [Piece(offsets, LazyTensor.filled(tensor.shape, 0)) for offsets, tensor in pieces]
        return pieces

    @torch.no_grad()
    def write(self, shard: Shard, kind: str, whole: LazyTensor) -> None:
        """Reads of `whole` only what this rank holds of the `weight` or the moment."""
        master, owned = self._master(shard)
        if master is None:
            return
        if kind != "weight":
            self.state[master][kind] = torch.zeros_like(master, requires_grad=False)
        target = master if kind == "weight" else self.state[master][kind]
        shard.read_into(target.detach().view(-1), owned.start or 0, whole)

    def set_updates(self, updates: int) -> None:
        """Adam's bias correction needs the count."""
        self.updates = updates
        for group in self.param_groups:
            # Each parameter gets its own step count: a shared tensor would advance once per parameter.
            for master in group["params"]:
                self.state[master]["step"] = torch.tensor(float(updates), device=master.device)

    def _gradients(self) -> list[Tensor]:
        return [master.grad for group in self.param_groups for master in group["params"] if master.grad is not None]

    def _held(self, shard: Shard, kind: str) -> tuple[Tensor | None, slice]:
        master, owned = self._master(shard)
        if master is None:
            return None, owned
        value = master if kind == "weight" else master.grad if kind == "grad" else self.state.get(master, {}).get(kind)
        return None if value is None else value.detach(), owned

    def _master(self, shard: Shard) -> tuple[Tensor | None, slice]:
        """The fp32 tensor that this rank updates for `shard`, and the flat range of the shard that it covers."""
        parameter = shard.parameter
        if not shard.is_trained:
            return None, slice(0)
        if not self._engine.config.optim.is_distributed:
            return getattr(parameter, "main_param", parameter), slice(None)
        for part in self._parts:
            if part.optimizer and parameter in part.model_param_group_index_map:
                group, position = part.model_param_group_index_map[parameter]
                owned = part._get_model_param_range_map(parameter)["param"]
                return part.optimizer.param_groups[group]["params"][position], slice(owned.start, owned.end)
        return None, slice(0)


def _sum_of_squares(tensors: list[Tensor], device: torch.device) -> Tensor:
    if not tensors:
        return torch.zeros(1, dtype=torch.float64, device=device)
    norms = map(cpu_kernels.norm, tensors) if device.type == "cpu" else torch._foreach_norm(tensors)
    return torch.stack(list(norms)).double().square().sum(0, keepdim=True)
