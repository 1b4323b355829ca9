"""Which kernels a run uses: Transformer Engine's, Apex's, or torch's own."""

from dataclasses import dataclass

import torch

from isotron.configs.model import Settings
from isotron.engine import mcore
from isotron.errors import IsotronError


@dataclass(frozen=True)
class Backend:
    on_cpu: bool = True
    transformer_engine: bool = False
    apex: bool = False

    @classmethod
    def choose(cls, settings: Settings, device_type: str, dtype: torch.dtype) -> "Backend":
        if device_type == "cpu":
            return cls()
        wanted = settings.transformer_engine
        if wanted and not mcore.has_transformer_engine():
            raise IsotronError(
                "model.transformer_engine is true, but it is not installed. Install isotron[gpu], or set it to null."
            )
        # It multiplies fp32 as TF32, which would miss the tolerance between layouts.
        is_suitable = mcore.has_transformer_engine() and dtype != torch.float32
        return cls(False, is_suitable if wanted is None else wanted, mcore.has_apex())

    def __str__(self) -> str:
        layers = (
            "Transformer Engine's layers" if self.transformer_engine else "megatron-core's layers on torch's kernels"
        )
        return layers + " and Apex" * self.apex
