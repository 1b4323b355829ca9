"""TRL's trainers and transformers' `Trainer` as contenders, with fused AdamW and without recompute."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from benchmarks.harness import device, now, timed_seconds, warm_up_steps


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.times.append(now())


def sft(model: str, rows: str, pure_bf16: bool = False, **settings: Any) -> dict[str, float]:
    import datasets
    import trl

    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="bfloat16" if pure_bf16 else "float32")
    data = datasets.Dataset.from_list(json.loads(Path(rows).read_text()))
    config = trl.SFTConfig(**arguments(**settings), dataset_kwargs={"skip_prepare_dataset": True})
    return timed(trl.SFTTrainer(network, config, train_dataset=data))


def dpo(model: str, pairs: str, rows: str, **settings: Any) -> dict[str, float]:
    """Time TRL's DPO trainer, which tokenizes the `pairs` before the clock starts."""
    import datasets
    import trl

    policy, reference = (transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32") for _ in range(2))
    data = datasets.Dataset.from_list([json.loads(line) for line in Path(pairs).read_text().splitlines()])
    return timed(trl.DPOTrainer(policy, reference, trl.DPOConfig(**arguments(**settings)), train_dataset=data))


def train(
    kind: str, model: str, rows: str, experts_implementation: str | None = None, **settings: Any
) -> dict[str, float]:
    if kind == "gpt":
        options = {"dtype": "float32", "experts_implementation": experts_implementation}
        network = transformers.AutoModelForCausalLM.from_pretrained(model, **options)
        network.config.use_cache = False
    elif kind == "bert":
        network = transformers.BertForPreTraining.from_pretrained(model, dtype="float32")
    else:  # Without dropout, like t5_sft.
        network = transformers.T5ForConditionalGeneration.from_pretrained(model, dtype="float32", dropout_rate=0.0)
    config = transformers.TrainingArguments(**arguments(**settings))
    return timed(transformers.Trainer(network, config, padded, json.loads(Path(rows).read_text())))


def evaluate(model: str, rows: str, **settings: Any) -> dict[str, float]:
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    config = transformers.TrainingArguments(**arguments(**settings), prediction_loss_only=True)
    trainer = transformers.Trainer(network, config, padded)
    samples = json.loads(Path(rows).read_text())
    first_timed = warm_up_steps() * settings["global_batch"]
    trainer.evaluate(samples[:first_timed])
    start = now()
    trainer.evaluate(samples[first_timed:])
    return {"seconds": now() - start}


def padded(rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    """Pad the rows to the longest of the micro-batch."""
    columns = {name: [torch.tensor(row[name]) for row in rows] for name in rows[0]}
    columns["attention_mask"] = list(map(torch.ones_like, columns["input_ids"]))
    return {
        name: pad_sequence(values, True, -100 if name == "labels" else 0) if values[0].ndim else torch.stack(values)
        for name, values in columns.items()
    }


def arguments(global_batch: int, micro_batch: int, bf16: bool, **others: Any) -> dict[str, Any]:
    return {
        **others,
        "output_dir": tempfile.gettempdir(),  # Nothing is written.
        "per_device_train_batch_size": micro_batch,
        "per_device_eval_batch_size": micro_batch,
        "gradient_accumulation_steps": global_batch // micro_batch,
        "num_train_epochs": 1,
        "train_sampling_strategy": "sequential",
        "optim": "adamw_torch_fused",
        "gradient_checkpointing": False,
        "bf16": bf16,
        "use_cpu": device() == "cpu",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def timed(trainer: Any) -> dict[str, float]:
    trainer.add_callback(clock := Clock())
    trainer.train()
    last = [entry for entry in trainer.state.log_history if "grad_norm" in entry][-1]
    return {"seconds": timed_seconds(clock.times), "loss": last["loss"], "grad_norm": last["grad_norm"]}
