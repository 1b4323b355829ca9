"""megatron-core as it comes, as a contender: its own layers, attention, cross-entropy and optimizer, on padded rows."""

import json
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from megatron.core.models.common.embeddings import rotary_pos_embedding
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer.torch_norm import WrappedTorchNorm

from benchmarks.harness import device, now, timed_seconds
from benchmarks.hugging_face import padded
from isotron.configs.architecture import GPTArchitecture
from isotron.convert.source import open_source
from isotron.parallel import mcore
from isotron.parallel import patches as adapter
from isotron.parallel.groups import on_loopback


def train(
    model: str, rows: str, global_batch: int, micro_batch: int, bf16: bool, dropout: float = 0
) -> dict[str, float]:
    samples = json.loads(Path(rows).read_text())
    times = []
    torch.compiler.set_stance("force_eager" if device() == "cpu" else "default")  # No contender has a compiler there.
    with _on_this_device(), on_loopback(True):
        if not torch.distributed.is_initialized():
            backend = "gloo" if device() == "cpu" else "nccl"
            torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
        if not mcore.parallel_state.is_initialized():
            mcore.parallel_state.initialize_model_parallel()
        mcore.tensor_parallel.model_parallel_cuda_manual_seed(0)
        with adapter.cuda_tensor_methods(torch.device(device())):
            network = _network(model, bf16, dropout)
            options = mcore.OptimizerConfig(lr=1e-4, bf16=bf16, params_dtype=network.config.params_dtype)
            optimizer = mcore.get_megatron_optimizer(options, [network])
        for group in optimizer.param_groups:
            group["fused"] = device() == "cuda" or None  # As with Apex's optimizer, where torch's stands in.
        for first in range(0, len(samples), global_batch):
            batches = [padded(samples[i : i + micro_batch]) for i in range(first, first + global_batch, micro_batch)]
            network.zero_grad_buffer()
            optimizer.zero_grad()
            reports = mcore.get_forward_backward_func()(
                forward_step_func=_forward,
                data_iterator=iter(batches),
                model=network,
                num_microbatches=len(batches),
                seq_length=0,
                micro_batch_size=micro_batch,
                forward_only=False,
            )
            with adapter.cuda_tensor_methods(torch.device(device())):
                optimizer.step()
            times.append(now())
    return {"seconds": timed_seconds(times), "loss": float(reports[-1]["loss"])}


def _on_this_device() -> AbstractContextManager[None]:
    """Apply Isotron's replacements for CUDA calls, without its kernels."""
    if device() == "cuda":
        return nullcontext()
    on_cpu = {"utils.torch": adapter._torch_stand_in(True, False)}
    on_cpu["tensor_parallel.random._set_cuda_rng_state"] = lambda state, *_, **__: torch.set_rng_state(state)
    bindings = adapter._everywhere(on_cpu)
    # Isotron has its own RoPE, so its patches do not cover the CUDA device that megatron-core's asks for.
    for_rope = adapter._Overlay(adapter._torch_stand_in(True, False), device=lambda *args: torch.device("cpu"))
    return adapter._bound([*bindings, (vars(rotary_pos_embedding), "torch", for_rope)])


def _network(model: str, bf16: bool, dropout: float) -> Any:
    source = open_source(model, "gpt", GPTArchitecture)
    shape = source.architecture
    weights = source.weights()
    dtype = torch.bfloat16 if bf16 else torch.float32
    sizes = ("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups", "kv_channels")
    config = mcore.TransformerConfig(
        **{name: getattr(shape, name) for name in (*sizes, "layernorm_epsilon")},
        normalization="RMSNorm",
        activation_func=torch.nn.functional.silu,
        gated_linear_unit=True,
        add_bias_linear=False,
        hidden_dropout=dropout,
        attention_dropout=dropout,
        bf16=bf16,
        params_dtype=dtype,
        perform_initialization=False,
        # On a GPU, it has what Megatron-LM's launcher turns on by default and can have without Apex.
        bias_activation_fusion=device() == "cuda",
        bias_dropout_fusion=device() == "cuda",
        attention_softmax_in_fp32=device() != "cuda",
        finalize_model_grads_func=mcore.finalize_model_grads,
    )
    network = GPTModel(
        config,
        mcore.TransformerBlockSubmodules(
            [get_gpt_layer_local_spec(normalization="RMSNorm")] * shape.num_layers, WrappedTorchNorm
        ),
        shape.vocab_size,
        shape.max_position_embeddings,
        share_embeddings_and_output_weights=shape.share_embeddings_and_output_weights,
        position_embedding_type="rope",
        rotary_base=shape.rotary_base,
    ).to(device(), dtype)
    for name, parameter in network.named_parameters():
        parameter.data.copy_(weights(name, parameter.shape).whole())
    return mcore.DistributedDataParallel(config, mcore.DistributedDataParallelConfig(grad_reduce_in_fp32=True), network)


def _forward(batches: Any, network: Any) -> Any:
    batch = next(batches)
    tokens = batch["input_ids"][:, :-1].to(device())
    labels = batch["labels"][:, 1:].to(device())
    length = tokens.shape[1]
    is_future = torch.ones(1, 1, length, length, dtype=torch.bool, device=device()).triu(1)

    def mean(losses: torch.Tensor) -> Any:
        loss = (losses * (labels >= 0)).sum() / (labels >= 0).sum()
        return loss, {"loss": loss.detach().clone()}

    return network(tokens, None, is_future, labels=labels.clamp(min=0)), mean
