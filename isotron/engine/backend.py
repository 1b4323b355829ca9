"""Which kernels a run uses: Transformer Engine's, Apex's, or torch's own."""

from dataclasses import dataclass
from importlib.util import find_spec

import torch

from isotron.configs.model import Settings
from isotron.engine import mcore
from isotron.errors import IsotronError


@dataclass(frozen=True)
class Backend:
    on_cpu: bool = True
    transformer_engine: bool = False
    apex: bool = False
    transformer_engine_attention: bool = False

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
        is_used = is_suitable if wanted is None else wanted
        # Its own packed kernel is for Hopper and data-centre Blackwell. Elsewhere it would pad, or refuse.
        has_kernel = is_used and (
            find_spec("flash_attn") is not None or torch.cuda.get_device_capability()[0] in (9, 10)
        )
        return cls(False, is_used, mcore.has_apex(), has_kernel)

    def __str__(self) -> str:
        layers = "megatron-core's layers on torch's kernels"
        if self.transformer_engine:
            layers = "Transformer Engine's layers" + " but torch's attention" * (not self.transformer_engine_attention)
        return layers + ", and Apex" * self.apex
