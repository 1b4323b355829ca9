"""The dense MLP."""

from typing import Any

from isotron.configs.architecture import Layer, Stack
from isotron.nn.initial_weights import residual_normal, set_initializer
from isotron.nn.layers import Stage, linear_classes
from isotron.nn.sublayer import Flops, Footprint, Lengths, Sizes, Sublayer
from isotron.parallel import mcore
from isotron.parallel.shards import Sharding, set_sharding


class MLP(mcore.MLP, Sublayer):
    can_skip_positions = True

    def __init__(self, config: Any, stage: Stage, **_: Any) -> None:
        super().__init__(config, mlp_parts(stage), ffn_hidden_size=config.ffn_hidden_size, tp_group=stage.groups.tensor)
        declare_mlp_weights(self)

    @classmethod
    def footprint(cls, sizes: Sizes) -> Footprint:
        inner = mlp_footprint(sizes, "mlp", sizes.stack.ffn_hidden_size)
        return Footprint(sizes.first_linear("mlp.linear_fc1") + inner.saved, inner.working)

    @classmethod
    def flops(cls, stack: Stack, layer: Layer, lengths: Lengths) -> Flops:
        return Flops(mlp_flops(stack, stack.ffn_hidden_size) * lengths.tokens)


def mlp_parts(stage: Stage) -> Any:
    column, row = linear_classes(stage)
    return mcore.MLPSubmodules(linear_fc1=column, linear_fc2=row)


def declare_mlp_weights(mlp: Any) -> None:
    """State the sharding and the initial weights of an MLP that megatron-core has built."""
    for parameter in mlp.linear_fc1.parameters():
        set_sharding(parameter, Sharding(dim=0, parts=2 if mlp.config.gated_linear_unit else 1))
    set_initializer(mlp.linear_fc2.weight, residual_normal)


def mlp_footprint(sizes: Sizes, name: str, width: int) -> Footprint:
    """Estimate an MLP's memory from the output of its first linear layer on."""
    stack = sizes.stack
    inner = sizes.sharded(width)
    first_output = 2 * inner if stack.is_gated else inner
    saved = sizes.linear(f"{name}.linear_fc2", inner)
    if stack.activation != "relu" or sizes.is_frozen:  # ReLU saves its output, which the next layer saves anyway.
        saved += first_output
    if stack.is_gated and stack.activation != "swiglu":  # Only SwiGLU has a fused kernel.
        saved += 2 * inner
    return Footprint(saved, first_output + inner * (2 if sizes.on_cpu and stack.is_gated else 1))


def mlp_flops(stack: Stack, width: int) -> int:
    """Count an MLP's forward FLOPs for one token."""
    return 2 * (3 if stack.is_gated else 2) * stack.hidden_size * width
