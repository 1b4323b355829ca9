"""The errors and warnings of a run, from before it starts to before it saves."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace

import torch

from isotron.configs.model import ModelConfig
from isotron.configs.section import flatten
from isotron.data.batching.global_batch import GlobalBatch, LazySamples
from isotron.data.samples import main_term
from isotron.errors import IsotronError, first_few
from isotron.losses.weights import MICRO_BATCH_MEAN_WARNING
from isotron.nn.layers import Backend, dropout_warnings
from isotron.parallel.cluster import Cluster
from isotron.training.given_records import NO_DATALOADER
from isotron.training.runtime import Runtime


def require_hardware(config: ModelConfig, cluster: Cluster) -> None:
    """Refuse a layout or a backend that the ranks and their devices cannot run."""
    if problem := cluster.fit_problem(config):
        raise IsotronError(problem)
    Backend.choose(config, cluster.accelerator, cluster.dtype)


def require_same_config(of_trainer: ModelConfig, of_model: ModelConfig) -> None:
    """Refuse a model that was built from other `model` keys than its trainer."""
    if of_trainer.restore_from_path is None:
        of_model = replace(of_model, restore_from_path=None)
    if of_model == of_trainer:
        return
    ours, theirs = (flatten(asdict(replace(config, left_to_model=())), "model") for config in (of_trainer, of_model))
    left_to_one = set(of_trainer.left_to_model) ^ set(of_model.left_to_model)
    keys = sorted(ours.keys() | theirs.keys())
    if differing := [key for key in keys if ours.get(key) != theirs.get(key) or key.rpartition(".")[2] in left_to_one]:
        raise IsotronError(
            f"The model and the trainer come from configs that differ in {first_few(differing)}. "
            "Give both one cfg: Model(cfg.model, trainer) or Model.restore_from(path, cfg.model, trainer=trainer)."
        )


def warnings(runtime: Runtime, cluster: Cluster, stage: str) -> Iterator[str]:
    """Describe the settings that will run, but probably not as the user intends."""
    spec, config = runtime.spec, runtime.config
    if config.loss.reduction == "micro_batch_mean":
        yield MICRO_BATCH_MEAN_WARNING
    yield from spec.warnings()
    if spec.objective.needs_reference:
        if stage == "fit" and (config.hidden_dropout or config.attention_dropout):
            yield "The policy has dropout and its reference has none, which biases their log-ratios."
        if runtime.is_only_scored and not config.reference_path and spec.trained_against is None:
            yield (
                "The model does not record a reference, so it is compared with itself. "
                "Name the one that it was trained from in model.reference_path."
            )
    if config.transformer_engine and cluster.accelerator == "cpu":
        yield "model.transformer_engine is for GPUs, and has no effect on this run."
    if (cluster.bound_ranks or 1) > 1:
        yield (
            "Each Slurm task sees only its own GPU. NCCL may then fail or be unable to use NVLink, unless srun "
            "has --gres-flags=allow-task-sharing. --gpus-per-node in place of --gpus-per-task avoids this."
        )
    if stage == "fit":
        yield from dropout_warnings(config, cluster.accelerator)
    if config.data.share_prefixes is True and config.data.packed_sequence is False:
        yield "Samples that share a prefix are packed into one row, although model.data.packed_sequence is false."
    if config.optim.overlap_param_sync and not config.optim.on_replicas(cluster.replicas(config)).is_distributed:
        yield "model.optim.overlap_param_sync has no effect without model.optim.name=distributed_fused_adam."
    if config.data.is_built_in:
        yield "No data file is named, so this run uses a small built-in data set."


def own_batch(batch: object) -> GlobalBatch:
    """Refuse a batch from a dataloader that the user gave to the trainer."""
    if not isinstance(batch, GlobalBatch):
        raise IsotronError(NO_DATALOADER)
    return batch


def require_finite(name: str, value: float, consequence: str, batch: GlobalBatch) -> None:
    """Refuse a value that is not finite. It is the same on every rank, so all ranks raise together."""
    if not math.isfinite(value):
        raise IsotronError(
            f"{consequence}: {name} is {value}, on a batch of {first_few(batch.origins)}. "
            "Check the weights, or lower model.optim.lr."
        )


def require_finite_step(metrics: Mapping[str, float], overflowed: bool, step: int, batch: GlobalBatch) -> None:
    """Refuse a step's loss or gradient. A lower loss scale can fix an overflowed gradient, but never the loss."""
    can_lower_scale = overflowed and metrics["loss_scale"] > 1
    for name in ["reduced_train_loss"] if can_lower_scale else ["reduced_train_loss", "grad_norm"]:
        require_finite(name, metrics[name], f"Step {step} was not taken", batch)


def require_finite_outputs(runtime: Runtime, batch: GlobalBatch) -> None:
    """Run a few samples forward before a save, because only a forward pass shows that an update broke the weights."""
    engine = runtime.engine
    supervised = main_term(batch.terms).supervised.nonzero().flatten().tolist()
    samples = LazySamples([batch.lazy[index] for index in supervised[: engine.groups.data.size()] or [0]])
    trial = replace(GlobalBatch.weighted(samples, "per_sample", 1), is_for_evaluation=True)
    if not runtime.within_budget(trial, engine.has_finite_scores):
        raise IsotronError(
            f"The weights of step {runtime.trainer.global_step} give outputs that are not finite, so they are not "
            "saved. Lower model.optim.lr, or use trainer.precision=bf16."
        )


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
