"""The checks of Transformer Engine's norm, linear layer and attention."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from isotron.data.batching.splitter import context_columns
from isotron.nn import cpu_kernels
from isotron.nn.attention.fused import TransformerEngineAttention
from isotron.nn.attention.masks import window_sides
from isotron.nn.attention.plain import plain_attention
from isotron.nn.kernel_checks.trial import DROPOUT_PROB, LONG, SOFTMAX_SCALE, TOLERANCES, Trial, require_close
from isotron.nn.layers import transformer_config
from isotron.parallel import mcore
from isotron.parallel.environment import variable_set
from isotron.parallel.groups import Groups
from isotron.parallel.patches import accumulating_in_place


def layers(trial: Trial) -> None:
    _norm(trial)
    _linear(trial)


def attention(trial: Trial, is_ring: bool) -> None:
    for window in trial.windows:
        _attention(trial, is_ring, window)


def _attention(trial: Trial, is_ring: bool, window: int | None) -> None:
    context = trial.groups.context
    ranks = mcore.tensor_parallel
    first = 8 * context.size()
    second = LONG * context.size()  # Each rank's part of it spans several tiles.
    length = first + second
    blocks = trial.blocks([[0, first, 0, first], [0, second, first, length]], length, window)
    of_first, of_second = (context_columns(each, context.rank(), context.size()) for each in (first, second))
    columns = torch.cat([of_first, first + of_second]).to(trial.device)

    def with_dropout(dropout_prob: float) -> Callable[..., Tensor]:
        kernel = TransformerEngineAttention(
            _unsplit_config(trial, attention_dropout=dropout_prob, window_size=window_sides(window, trial.is_causal)),
            is_ring,
            mcore.AttnMaskType.causal if trial.is_causal else mcore.AttnMaskType.padding,
            layer_number=1,
            attention_type="self",
            softmax_scale=SOFTMAX_SCALE,
            pg_collection=replace(trial.groups, tensor=Groups.alone().tensor).for_megatron(),
        )

        def over_whole_rows(*heads: Tensor) -> Tensor:
            """Attend over this context rank's columns. All ranks get the whole output and the whole gradient."""
            own = (ranks.copy_to_tensor_model_parallel_region(each, context).index_select(1, columns) for each in heads)
            output = torch.zeros_like(heads[0]).index_copy(1, columns, kernel(*own, blocks))
            return ranks.reduce_from_tensor_model_parallel_region(output, context)

        return over_whole_rows

    def plain(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return plain_attention(query, key, value, blocks, 0.0, SOFTMAX_SCALE)

    # Transformer Engine must raise where it has no kernel. Its fallback saves all scores, but would pass the check.
    with variable_set("NVTE_UNFUSED_ATTN", "0"):
        trial.compare(with_dropout(0.0), plain, trial.heads(1, length, length, is_split=False))
        if trial.has_kernel_dropout:
            trial.check_dropout(with_dropout(DROPOUT_PROB), trial.heads(1, length, length, is_split=False))


def _norm(trial: Trial) -> None:
    size = trial.stack.hidden_size
    eps = trial.stack.layernorm_epsilon
    norm = _randomised(trial, mcore.transformer_engine.TENorm(config=_unsplit_config(trial), hidden_size=size, eps=eps))

    def plain(hidden: Tensor, gain: Tensor, bias: Tensor | None = None) -> Tensor:
        if trial.stack.normalization == "rmsnorm":
            return cpu_kernels.rms_norm(hidden, gain, eps)
        return functional.layer_norm(hidden, (size,), gain, bias, eps)

    trial.compare(lambda hidden, *parameters: norm(hidden), plain, [trial.random(8, 2, size), *norm.parameters()])


def _linear(trial: Trial) -> None:
    size = trial.stack.hidden_size
    config = _unsplit_config(trial)
    layer = mcore.transformer_engine.TEColumnParallelLinear(
        size,
        32,
        config=config,
        init_method=config.init_method,
        gather_output=False,
        bias=False,
        skip_bias_add=False,
        is_expert=False,
        tp_group=Groups.alone().tensor,
    )
    weight = _randomised(trial, layer).weight
    hidden = trial.random(8, 2, size)
    # Transformer Engine multiplies fp32 as TF32, which has the precision of fp16.
    tolerance = max(TOLERANCES[trial.dtype], TOLERANCES[torch.float16])
    trial.compare(lambda hidden, weight: layer(hidden)[0], functional.linear, [hidden, weight], tolerance=tolerance)

    weight.main_grad = torch.ones_like(weight, dtype=torch.float32)
    output_grad = trial.random(8, 2, 32)
    with accumulating_in_place([layer]):
        layer(hidden)[0].backward(output_grad)
    expected = 1 + output_grad.flatten(0, 1).float().T @ hidden.flatten(0, 1).float()
    require_close("accumulated gradient", weight.main_grad, expected, tolerance)


def _randomised(trial: Trial, module: Any) -> Any:
    for parameter in module.to(trial.device, trial.dtype).parameters():
        parameter.detach().copy_(trial.random(*parameter.shape))
    return module


def _unsplit_config(trial: Trial, **overrides: Any) -> Any:
    return transformer_config(
        trial.stack,
        trial.stage,
        tensor_model_parallel_size=1,
        sequence_parallel=False,
        pipeline_model_parallel_size=1,
        virtual_pipeline_model_parallel_size=None,
        num_layers_in_first_pipeline_stage=None,
        num_layers_in_last_pipeline_stage=None,
        **overrides,
    )
