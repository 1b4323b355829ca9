"""Counts the FLOPs of a batch, and measures the FLOP/s that a device reaches."""

import time
from collections import Counter

import torch

from isotron.configs.architecture import Architecture
from isotron.configs.model import ModelConfig
from isotron.configs.vision import NevaArchitecture, NevaOptions, VisionArchitecture
from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.samples import main_term
from isotron.nn.blocks import lengths_by_stack, stack_flops
from isotron.nn.kernels import without_tf32
from isotron.nn.sublayer import Lengths

MATRIX_SIZES = {"cpu": 1024, "cuda": 8192}
_MATMULS = 4
_ROUNDS = 3


@torch.no_grad()
@without_tf32()
def measure_matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Measure the best FLOP/s of a large matmul of random matrices."""
    size = MATRIX_SIZES[device.type]
    left, right = torch.randn(2, size, size, generator=torch.Generator(device), device=device, dtype=dtype)
    times = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        for _ in range(_MATMULS):
            result = left @ right.T
        result[0, 0].item()  # Waits for the device.
        times.append(time.perf_counter() - start)
    return _MATMULS * 2 * size**3 / min(times)


def training_flops(batch: GlobalBatch, architecture: Architecture, config: ModelConfig) -> float:
    """Count the useful FLOPs of the forward and the backward pass.

    Padding, recompute, adapters and first passes do not count, and the layers' work on a shared prefix counts once.
    """
    options = config.options
    parts = options.mm_cfg if isinstance(options, NevaOptions) else None
    is_frozen = config.peft.lora is not None or (parts is not None and parts.llm.freeze)
    passes = 2 if is_frozen else 3  # A frozen matrix needs its input's gradient, but none of its own.

    def of_layers(sequences: list[tuple[int, int]]) -> float:
        """Count the layers' FLOPs, given each sequence's length and its source's."""
        lengths = Lengths(Counter((length, length) for length, _ in sequences), cross_blocks=Counter(sequences))
        by_stack = [stack_flops(*each) for each in lengths_by_stack(architecture, lengths)]
        return sum(passes * each.matmul + 3 * each.mixing for each in by_stack)

    flops = of_layers([(length, each.source or 0) for each in batch.counts for length in each.segments])
    flops -= of_layers([(length, 0) for length in batch.shared_lengths or ()])
    if architecture.predicts_tokens:
        *_, top = architecture.stacks().values()
        flops += passes * 2 * top.hidden_size * architecture.vocab_size * int(main_term(batch.terms).supervised.sum())
    if isinstance(architecture, NevaArchitecture) and parts is not None:
        images = sum(each.images for each in batch.counts)
        flops += images * tower_flops(architecture.vision) * (1 if parts.vision_encoder.freeze else 3)
    return float(flops)


def tower_flops(vision: VisionArchitecture) -> float:
    """Count the FLOPs of the vision tower's forward pass over one image."""
    tokens = vision.num_tokens + vision.class_token_length
    width = vision.hidden_size
    return 2.0 * vision.layers_used * tokens * width * (4 * width + 2 * vision.intermediate_size + 2 * tokens)
