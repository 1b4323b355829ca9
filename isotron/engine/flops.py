"""The arithmetic that a batch needs, and the rate at which a device can do arithmetic."""

import time

import numpy as np
import torch

from isotron.configs.architecture import Architecture, EncoderDecoderArchitecture, GPTArchitecture, Stack
from isotron.configs.model import ModelConfig
from isotron.configs.vision import NevaArchitecture, NevaOptions, VisionArchitecture
from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.samples import main_term
from isotron.nn.kernel_settings import without_tf32

MATRIX_SIZES = {"cpu": 1024, "cuda": 8192}
_PRODUCTS = 4
_ROUNDS = 3


@torch.no_grad()
@without_tf32()
def measure_matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s in a large product of random matrices, at best."""
    size = MATRIX_SIZES[device.type]
    left, right = torch.randn(2, size, size, generator=torch.Generator(device), device=device, dtype=dtype)
    times = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        for _ in range(_PRODUCTS):
            product = left @ right.T
        product[0, 0].item()  # Waits for the device.
        times.append(time.perf_counter() - start)
    return _PRODUCTS * 2 * size**3 / min(times)


def training_flops(batch: GlobalBatch, architecture: Architecture, config: ModelConfig) -> float:
    """The useful ones of the forward and the backward pass: none for padding, recompute, adapters or a first pass.

    The layers' work on a shared prefix counts once.
    """
    options = config.options
    parts = options.mm_cfg if isinstance(options, NevaOptions) else None
    is_frozen = config.peft.lora is not None or (parts is not None and parts.llm.freeze)
    passes = 2 if is_frozen else 3  # A frozen matrix needs its input's gradient, but none of its own.

    lengths = np.array([length for each in batch.counts for length in each.segments])
    top: Stack
    if isinstance(architecture, EncoderDecoderArchitecture):
        sources = np.array([each.source for each in batch.counts])
        encoder = architecture.encoder
        top = architecture.decoder
        weights = layer_weights(encoder) * sources.sum() + layer_weights(top) * lengths.sum()
        weights += 2 * top.hidden_size * attention_width(top) * (lengths.sum() + sources.sum())  # Cross-attention.
        scores = attention_width(encoder) * (sources**2).sum()
        scores += attention_width(top) * (causal_pairs(lengths, None) + (lengths * sources).sum())
    else:
        assert isinstance(architecture, Stack)
        top = architecture
        shared = np.array(batch.shared_lengths or [], int)
        weights = layer_weights(top) * (lengths.sum() - shared.sum())
        if isinstance(top, GPTArchitecture):
            windows = [layer.window_size for layer in top.layers]
            pairs = float(np.mean([causal_pairs(lengths, each) - causal_pairs(shared, each) for each in windows]))
        else:
            pairs = (lengths**2).sum()
        scores = attention_width(top) * pairs
    if architecture.predicts_tokens:
        supervised = int(main_term(batch.terms).supervised.sum())
        weights += top.hidden_size * architecture.vocab_size * supervised

    # A multiplication and an addition for each. A pair of tokens takes two products, and each has two gradients.
    flops = 2 * (passes * weights + 2 * 3 * scores)
    if isinstance(architecture, NevaArchitecture) and parts is not None:
        pictures = sum(each.images for each in batch.counts)
        flops += pictures * tower_flops(architecture.vision) * (1 if parts.vision_encoder.freeze else 3)
    return float(flops)


def layer_weights(stack: Stack) -> float:
    """The entries of the matrices that each token passes, in all layers."""
    attention = 2 * (stack.num_attention_heads + stack.num_query_groups) * stack.kv_channels
    matrices = 3 if stack.is_gated else 2
    mlps = [matrices * stack.ffn_hidden_size] * stack.num_layers
    if isinstance(stack, GPTArchitecture) and stack.num_moe_experts and stack.moe_ffn_hidden_size:
        width = stack.moe_router_topk * stack.moe_ffn_hidden_size + (stack.moe_shared_expert_intermediate_size or 0)
        experts = matrices * width + stack.num_moe_experts
        mlps = [experts if layer.has_experts else dense for layer, dense in zip(stack.layers, mlps, strict=True)]
    return float(stack.hidden_size * (stack.num_layers * attention + sum(mlps)))


def attention_width(stack: Stack) -> float:
    """The channels of all heads in all layers."""
    return float(stack.num_layers * stack.num_attention_heads * stack.kv_channels)


def causal_pairs(lengths: np.ndarray, window: int | None) -> float:
    seen = lengths if window is None else np.minimum(lengths, window)
    return float((seen * (seen + 1) // 2 + (lengths - seen) * seen).sum())


def tower_flops(vision: VisionArchitecture) -> float:
    """For one picture, forward."""
    tokens = vision.num_tokens + vision.class_token_length
    width = vision.hidden_size
    return 2.0 * vision.layers_used * tokens * width * (4 * width + 2 * vision.intermediate_size + 2 * tokens)
