"""Records the loss and the whole gradient of real training steps."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from isotron.optim.megatron import MegatronOptimizer
from isotron.training.runtime import runtime_of
from isotron.training.trainer import run_of


@dataclass(frozen=True)
class StepResult:
    loss: float
    grad_norm: float
    gradient: dict[str, Tensor]
    """The gradient before clipping, by global name. Only rank 0 has it."""


class GradientProbe(Callback):
    def __init__(self) -> None:
        self.steps: list[StepResult] = []
        self._gradient: dict[str, Tensor] = {}

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        assert isinstance(optimizer, MegatronOptimizer)
        engine = runtime_of(pl_module).engine
        trained = [shard for shard in engine.shards if shard.is_trained]
        self._gradient = engine.gather(trained, lambda shard: optimizer.read(shard, "grad"))

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        metrics = run_of(trainer).metrics.latest
        self.steps.append(StepResult(metrics["reduced_train_loss"], metrics["grad_norm"], self._gradient))


def relative_error(tensors: Mapping[str, Tensor], reference: Mapping[str, Tensor]) -> float:
    """Return the L2 distance between two whole gradients, divided by the norm of the second."""
    if tensors.keys() != reference.keys():
        return float("inf")
    distance = sum(float((tensors[name].double() - reference[name]).square().sum()) for name in reference)
    length = sum(float(tensor.double().square().sum()) for tensor in reference.values())
    return (distance / length) ** 0.5 if length else distance**0.5
