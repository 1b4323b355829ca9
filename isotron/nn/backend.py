"""The choice of a run's layers and kernels: Transformer Engine's, or megatron-core's and torch's."""

from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec

import torch

from isotron.configs.model import ModelConfig, Settings
from isotron.errors import IsotronError
from isotron.parallel import mcore


@dataclass(frozen=True)
class Backend:
    transformer_engine: bool = False
    """True if the linear layers and norms are Transformer Engine's."""
    transformer_engine_attention: bool = False
    has_ring: bool = False
    """True if context parallelism uses Transformer Engine's ring attention."""
    fused_kernels: tuple[str, ...] = ()
    """The names of torch's and Triton's kernels that passed their check."""
    unfused_attention: str | None = None
    """The reason that attention on a GPU has no variable-length kernel, if it has none."""
    loops_over_padded_rows: bool = False
    """True if attention without such a kernel takes a call for each sample, even when samples are not packed."""

    @classmethod
    def choose(cls, settings: Settings, device_type: str, dtype: torch.dtype) -> "Backend":
        """Choose what is installed and requested. `check_kernels` then removes what does not work."""
        if device_type == "cpu":
            return cls()
        wanted = settings.transformer_engine
        if wanted and not mcore.has_transformer_engine():
            raise IsotronError(
                "model.transformer_engine is true, but it is not installed. Install isotron[gpu], or set it to null."
            )
        # Transformer Engine multiplies fp32 as TF32, which would miss the tolerance between layouts.
        is_suitable = mcore.has_transformer_engine() and dtype != torch.float32
        is_used = is_suitable if wanted is None else wanted
        # Its own packed kernel is for Hopper and data-centre Blackwell. Elsewhere it would pad, or refuse.
        has_kernel = is_used and (
            find_spec("flash_attn") is not None or torch.cuda.get_device_capability()[0] in (9, 10)
        )
        return cls(is_used, has_kernel)

    def notes(self, config: ModelConfig) -> Iterator[str]:
        """Yield the lines about kernels that a run prints at its start."""
        if self.fused_kernels:
            yield f"Fused kernels, each checked against the plain code: {', '.join(self.fused_kernels)}"
        if not self.unfused_attention:
            return
        message = f"Attention takes a call for each sample, because {self.unfused_attention}."
        if self.loops_over_padded_rows:
            yield message
        elif config.data.packed_sequence is not False:
            yield f"{message} With model.data.packed_sequence=false it takes one for a padded micro-batch."

    def __str__(self) -> str:
        if not self.transformer_engine:
            return "megatron-core's layers on torch's kernels"
        if not self.transformer_engine_attention:
            return "Transformer Engine's layers but torch's attention"
        return "Transformer Engine's layers"


def dropout_warnings(config: Settings, device_type: str) -> Iterator[str]:
    if config.exact_attention_dropout:
        return
    if device_type == "cpu" or not config.attention_dropout:
        yield "model.exact_attention_dropout=false has no effect without attention dropout on a GPU."
    else:
        yield (
            "Flash attention generates its own dropout masks wherever it runs, so the masks change with the split. "
            "model.exact_attention_dropout=true keeps them the same, and is fused too."
        )
