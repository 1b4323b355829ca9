"""The messages that a run prints when it starts and when it ends."""

import logging
from pathlib import Path
from typing import Any

import torch

from isotron.configs.data import CorpusData
from isotron.configs.model import ModelConfig
from isotron.convert.stored import WORD_EMBEDDINGS
from isotron.parallel.cluster import Cluster
from isotron.specs.adapters import describe_adapters
from isotron.training.runtime import Runtime

logger = logging.getLogger("isotron")


def introduce(runtime: Runtime, cluster: Cluster, folder: Path, last_step: int | None) -> None:
    """Describe the model and the hardware, and with `last_step` the training that is about to start."""
    trainer, config = runtime.trainer, runtime.config
    if not trainer.is_global_zero:
        return
    sizes: dict[str, Any] = {
        "data": cluster.data_ranks(config),
        "tensor": config.tensor_model_parallel_size,
        "pipeline": config.pipeline_model_parallel_size,
        "context": config.context_parallel_size,
    }
    layout = " x ".join(f"{name} {size}" for name, size in sizes.items() if size > 1) or "one rank"
    stacks = runtime.spec.architecture.stacks().values()
    depth = ", ".join(f"{stack.num_layers} layers of {stack.hidden_size}" for stack in stacks)
    source = runtime.spec.source_of(WORD_EMBEDDINGS)
    origin = f"from {source.name}" if source else "with random weights"
    logger.info(f"Model: {runtime.spec.kind}, {depth}, {origin}")
    precision = str(cluster.dtype).removeprefix("torch.")
    backend = runtime.engine.backend
    logger.info(f"Running on {cluster.accelerator} in {precision}, {layout}, with {backend}")
    for note in [*runtime.budgeting.notes(runtime.engine, trainer.state.fn == "fit"), *backend.notes(config)]:
        logger.info(note)
    if lora := runtime.spec.network_config.peft.lora:
        logger.info(describe_adapters(lora, runtime.spec.tokenizer))
    if last_step is not None:
        logger.info(_describe_training(runtime.config, last_step))
    logger.info(f"Run folder: {folder}")
    if trainer.state.fn == "fit" and trainer.early_stopping_callbacks and not runtime.data.evaluation("validation"):
        logger.warning("Nothing is validated, so early stopping has no effect.")


def _describe_training(config: ModelConfig, steps: int) -> str:
    """Report the values of the settings whose defaults depend on the model."""
    parts = [f"Training for {steps:,} steps of {config.global_batch_size:,} samples"]
    parts.append(f"at a peak learning rate of {config.optim.lr:g}")
    if config.hidden_dropout != config.attention_dropout:
        parts.append(f"with dropout {config.hidden_dropout:g} and attention dropout {config.attention_dropout:g}")
    elif config.hidden_dropout:
        parts.append(f"with dropout {config.hidden_dropout:g}")
    if isinstance(config.data, CorpusData):
        parts.append(f"on windows of {config.data.seq_length:,} tokens")
    return ", ".join(parts)


def warn_of_skipped_steps(runtime: Runtime) -> None:
    assert runtime.optimizer is not None
    steps = runtime.trainer.global_step
    if (skipped := steps - runtime.optimizer.updates) > 0:
        cause = "had no supervised token"
        if runtime.engine.dtype == torch.float16:
            cause = "overflowed fp16 (lower model.native_amp_init_scale) or " + cause
        if skipped == steps:
            runtime.warn(f"All {steps} steps were skipped, so no weight has changed. Each {cause}.")
        else:
            runtime.warn(f"{skipped} of {steps} steps were skipped. Each {cause}.")
