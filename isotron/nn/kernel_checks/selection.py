"""Chooses the kernels that a job needs, checks them, and falls back from those that fail."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from isotron.configs.architecture import Architecture, BertArchitecture, GPTArchitecture
from isotron.configs.model import ModelConfig, prefix_sharing
from isotron.nn import kernels
from isotron.nn.attention.fused import MAX_CHANNELS, MAX_TILED_CHANNELS
from isotron.nn.kernel_checks import transformer_engine
from isotron.nn.kernel_checks.torch_and_triton import CHECKS
from isotron.nn.kernel_checks.trial import TOLERANCES, MismatchError, Trial
from isotron.nn.kernels import Kernel, forked_rng
from isotron.nn.layers import Backend
from isotron.parallel.groups import Groups, all_gather_objects

logger = logging.getLogger("isotron.kernels")  # A logger of its own, because `isotron verify` mutes the main one.

Check = Callable[[Trial], None]


def check_kernels(
    backend: Backend,
    config: ModelConfig,
    architecture: Architecture,
    groups: Groups,
    device: torch.device,
    dtype: torch.dtype,
) -> Backend:
    """Enable the kernels that pass on every rank, and warn of the others. All ranks call it together."""
    if device.type != "cuda" or dtype not in TOLERANCES:
        return backend
    trials = []
    for prefix, stack in architecture.stacks().items():
        is_causal = isinstance(stack, GPTArchitecture) or prefix == "model.decoder"
        trials.append(Trial(stack, is_causal, architecture.vocab_size, config, groups, device, dtype))
    no_flash = _why_no_flash_attention(architecture, device, dtype)
    has_bias = any(trial.has_bias for trial in trials)

    if backend.transformer_engine and not _passes("Transformer Engine's layers", transformer_engine.layers, trials):
        backend = Backend()
    if backend.transformer_engine_attention:
        is_ring = _suits_a_ring(trials[0])
        # Without a ring, context ranks attend to gathered keys, which only torch's kernel handles.
        applies = not no_flash and not has_bias and (is_ring or config.context_parallel_size == 1)
        check = partial(transformer_engine.attention, is_ring=is_ring)
        passes = applies and _passes("Transformer Engine's attention", check, trials, fallback="torch's")
        backend = replace(backend, transformer_engine_attention=passes, has_ring=passes and is_ring)

    in_use = _kernels_in_use(trials[0], architecture, backend, has_flash=not no_flash)
    fused = [kernel for kernel in in_use if _trust_if_it_passes(kernel, trials)]

    # Our own attention kernel takes seconds to compile, so only a job that needs it checks it.
    flash_gap = no_flash or _what_flash_attention_lacks(trials[0], has_bias)
    if not flash_gap and kernels.attention not in fused and not backend.transformer_engine_attention:
        flash_gap = "failed its check"
    no_tiles = _exceeded_limit(architecture, device, MAX_TILED_CHANNELS)
    if not no_tiles and (flash_gap or prefix_sharing(config, architecture)):
        if _trust_if_it_passes(kernels.tiled_attention, trials):
            fused.append(kernels.tiled_attention)
        else:
            no_tiles = "failed its check"
    return replace(
        backend,
        fused_kernels=tuple(kernel.name for kernel in fused),
        unfused_attention=flash_gap and no_tiles and f"flash attention {flash_gap}, and the tiled kernel {no_tiles}",
        loops_over_padded_rows=any(trial.has_cap or trial.has_exact_dropout for trial in trials),
    )


def _trust_if_it_passes(kernel: Kernel, trials: list[Trial]) -> bool:
    setting = trials[0].device, trials[0].dtype
    check = CHECKS[kernel] if kernel.trusted.pop(setting, True) else _failed_before
    fallback = "the tiled kernel or the plain code" if kernel is kernels.attention else "the plain code"
    kernel.trusted[setting] = _passes(f"the fused {kernel.name}", check, trials, fallback)
    return kernel.trusted[setting]


def _failed_before(trial: Trial) -> None:
    raise MismatchError("It failed for an earlier model in this process, which would use it too.")


def _kernels_in_use(trial: Trial, architecture: Architecture, backend: Backend, has_flash: bool) -> list[Kernel]:
    stacks = architecture.stacks().values()
    predicts_tokens = architecture.predicts_tokens
    has_own_norms = not backend.transformer_engine or getattr(architecture, "layernorm_zero_centered_gamma", False)
    is_used = {
        kernels.attention: has_flash,
        kernels.attention_over_cache: has_flash and predicts_tokens and not isinstance(architecture, BertArchitecture),
        kernels.rms_norm: has_own_norms and any(each.normalization == "rmsnorm" for each in stacks),
        kernels.rotate: any(layer.rotary_base for stack in stacks for layer in stack.layers),
        kernels.swiglu: any(stack.activation == "swiglu" for stack in stacks),
        kernels.dropout: bool(trial.config.dropout_keys),
        kernels.add_matmul: trial.dtype != torch.float32,
        kernels.grouped_matmul: architecture.has_experts and _has_grouped_matmul(trial.device, trial.dtype),
        kernels.sum_rows: architecture.has_experts,
        kernels.tile_statistics: predicts_tokens,
        kernels.tile_gradient: predicts_tokens,
    }
    return [kernel for kernel in is_used if is_used[kernel]]


def _passes(name: str, check: Check, trials: list[Trial], fallback: str = "the plain code") -> bool:
    groups = trials[0].groups
    problem = None
    try:
        with torch.inference_mode(False), torch.enable_grad(), forked_rng(trials[0].device):
            for trial in trials:
                trial.generator.manual_seed(0)
                check(trial)
    except MismatchError as mismatch:
        problem = str(mismatch)
    except Exception as error:  # Whatever a kernel, its compiler or its library may raise.
        problem = " ".join(f"{type(error).__name__}: {error}".split())[:300]
    problem = next(filter(None, all_gather_objects(problem, groups.host)), None)
    if problem and groups.world.rank() == 0:
        logger.warning(f"The check of {name} failed, so {fallback} stands in. {problem}")
    return problem is None


def _why_no_flash_attention(architecture: Architecture, device: torch.device, dtype: torch.dtype) -> str | None:
    """Say why no call of this job can use flash attention, if none can."""
    if dtype == torch.float32:
        return "has no fp32"
    if getattr(architecture, "attn_logit_softcapping", None):
        return "cannot cap the scores"
    return _exceeded_limit(architecture, device, MAX_CHANNELS)


def _what_flash_attention_lacks(trial: Trial, has_bias: bool) -> str | None:
    """Say why some calls cannot use flash attention. Cross-attention has no bias, and validation has no dropout."""
    if trial.has_exact_dropout:
        return "has no exact dropout"
    if not trial.is_causal and any(trial.windows) and trial.config.context_parallel_size > 1:
        return "cannot place a bidirectional window on a context rank"
    return "takes no relative bias" if has_bias else None


def _exceeded_limit(architecture: Architecture, device: torch.device, max_channels: int) -> str | None:
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "needs an Ampere GPU or a newer one"
    if any(stack.kv_channels > max_channels for stack in architecture.stacks().values()):
        return f"takes heads of at most {max_channels} channels"
    return None


def _has_grouped_matmul(device: torch.device, dtype: torch.dtype) -> bool:
    """Tell whether torch has a grouped kernel here. Elsewhere it waits for the device, then loops over experts."""
    return dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] in (9, 10)


def _suits_a_ring(trial: Trial) -> bool:
    """Tell whether ring attention applies. It has no sliding window, and its padding needs causal attention."""
    config = trial.config
    if trial.has_exact_dropout or config.data.share_prefixes is True:  # Both need gathered keys.
        return False
    is_plain_gpt = isinstance(trial.stack, GPTArchitecture) and trial.stack.window_size is None
    return config.context_parallel_size > 1 and config.data.packed_sequence is not False and is_plain_gpt
