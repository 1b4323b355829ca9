"""Describes a run as it starts: its model, hardware, data, schedule and trained parameters."""

from typing import NamedTuple

import torch

from isotron.configs.corpus_data import CorpusData
from isotron.configs.model import ModelConfig
from isotron.convert.stored import WORD_EMBEDDINGS
from isotron.data.records.dataset import RecordDataset
from isotron.engine.step import Engine
from isotron.errors import counted
from isotron.parallel.cluster import Cluster
from isotron.parallel.groups import all_reduce
from isotron.specs.adapters import describe_adapters
from isotron.tasks.class_weights import ClassWeightedDataset
from isotron.training.runtime import Runtime


class Parameters(NamedTuple):
    trained: int
    total: int


class Setting(NamedTuple):
    name: str
    value: str
    separator: str = ": "

    def __str__(self) -> str:
        return f"{self.name}{self.separator}{self.value}"


def count_parameters(engine: Engine) -> Parameters:
    """Count the whole model's parameters, with tied weights once and without padding. All ranks call this together."""
    shards = [shard for shard in engine.shards if not shard.is_copy]
    trained = sum(shard.whole_shape.numel() for shard in shards if shard.is_trained)
    total = sum(shard.whole_shape.numel() for shard in shards)
    of_stage = torch.tensor([trained, total], device=engine.device)
    return Parameters(*all_reduce(of_stage, engine.groups.pipeline).tolist())


def model_settings(runtime: Runtime, cluster: Cluster) -> list[Setting]:
    """Describe the model and the hardware."""
    config, spec = runtime.config, runtime.spec
    sizes = {
        "data": cluster.data_ranks(config),
        "tensor": config.tensor_model_parallel_size,
        "pipeline": config.pipeline_model_parallel_size,
        "context": config.context_parallel_size,
    }
    layout = " x ".join(f"{name} {size}" for name, size in sizes.items() if size > 1) or "one rank"
    stacks = spec.architecture.stacks().values()
    depth = ", ".join(f"{stack.num_layers} layers of {stack.hidden_size}" for stack in stacks)
    source = spec.source_of(WORD_EMBEDDINGS)
    origin = f"from {source.name}" if source else "with random weights"
    precision = str(cluster.dtype).removeprefix("torch.")
    return [
        Setting("Model", f"{spec.kind}, {depth}, {origin}"),
        *([Setting("New tokens", spec.new_tokens.describe(spec.tokenizer))] if spec.new_tokens.ids else []),
        Setting("Running on", f"{cluster.accelerator} in {precision}, {layout}, with {runtime.engine.backend}", " "),
    ]


def adapter_settings(runtime: Runtime) -> list[Setting]:
    if (lora := runtime.spec.network_config.peft.lora) is None:
        return []
    name, _, value = describe_adapters(lora, runtime.spec.tokenizer).partition(": ")
    return [Setting(name, value)]


def training_settings(runtime: Runtime, steps: int, parameters: Parameters) -> list[Setting]:
    """Describe a run of `steps` steps, including the values of the keys whose defaults depend on the model."""
    trained, total = parameters
    share = f"all {total:,}" if trained == total else f"{trained:,} of {total:,} ({_rounded(100 * trained / total)}%)"
    return [
        Setting("Training data", _training_data(runtime, steps)),
        *_class_weights(runtime),
        Setting("Validation", _validation(runtime, steps)),
        Setting("Training for", _schedule(runtime.config, steps), " "),
        *adapter_settings(runtime),
        Setting("Trained parameters", share),
    ]


def _rounded(number: float) -> str:
    """Format a positive number with at most two decimals, or with two significant digits if it is below 1."""
    return f"{number:.2g}" if number < 0.1 else f"{number:,.2f}".rstrip("0").rstrip(".")


def _training_data(runtime: Runtime, steps: int) -> str:
    loader, data = runtime.data.training, runtime.config.data
    epochs = _rounded(steps / len(loader))
    parts = [counted(loader.samples_per_epoch, "sample"), f"{epochs} epoch{'' if epochs == '1' else 's'}"]
    if isinstance(data, CorpusData):
        parts.append(f"windows of {data.seq_length:,} tokens")
    elif isinstance(dataset := loader.mixture.datasets[0], RecordDataset):
        parts.append(f"length limit {dataset.formatter.max_length:,} tokens")
    return ", ".join(parts)


def _class_weights(runtime: Runtime) -> list[Setting]:
    dataset = runtime.data.training.mixture.datasets[0]
    return [Setting("Class weights", dataset.description)] if isinstance(dataset, ClassWeightedDataset) else []


def _validation(runtime: Runtime, steps: int) -> str:
    loader = runtime.data.evaluation("validation")
    if loader is None and runtime.job.trainer.limit_val_batches == 0:
        return "none, since trainer.limit_val_batches is 0"
    if loader is None:
        return "none. To hold out a tenth of the samples, set model.data.validation_fraction=0.1"
    interval = int(runtime.trainer.val_check_interval or steps)
    when = "every step" if interval == 1 else f"every {interval:,} steps" if interval < steps else "at the end"
    start = "at the start and " if runtime.job.trainer.validate_at_start else ""
    return f"{counted(loader.num_samples, 'sample')}, {start}{when}"


def _schedule(config: ModelConfig, steps: int) -> str:
    parts = [f"{counted(steps, 'step')} of {counted(config.global_batch_size, 'sample')}"]
    parts.append(f"at a peak learning rate of {config.optim.lr:g}")
    if config.hidden_dropout != config.attention_dropout:
        parts.append(f"with dropout {config.hidden_dropout:g} and attention dropout {config.attention_dropout:g}")
    elif config.hidden_dropout:
        parts.append(f"with dropout {config.hidden_dropout:g}")
    return ", ".join(parts)
