"""What makes a run the same run. Both the name of its folder and the check on resuming follow from `trained_keys`."""

import hashlib
import json
from dataclasses import asdict, fields
from typing import Any

from isotron.configs.job import Job
from isotron.configs.layout import Layout
from isotron.configs.model import MEAN_GROUP_SIZE, ModelConfig
from isotron.configs.section import flatten
from isotron.data.samples import Mixture
from isotron.errors import raise_problems
from isotron.models.spec import ModelSpec

_SPEED_KEYS = {
    "data": ("packed_sequence", "share_prefixes", "on_empty_mask", "index_mapping_dir"),
    "optim": ("name", "overlap_grad_sync", "overlap_param_sync", "bucket_cap_mb"),
}
_VALIDATION_KEYS = (
    *("validation_drop_last", "validation_ds", "test_ds"),
    *("validation_data_path", "validation_fraction", "test_data_path"),
)
_FIXED_KEYS = ("restore_from_path", "peft", "loss", "seed", "global_batch_size")
"""These must be equal on resuming. Data and architecture are compared by content, and the optimizer may change."""
_SAMPLE_FORMAT = "model.data (the format of its samples)"


def trained_keys(config: ModelConfig) -> dict[str, Any]:
    """All of `model`, without the keys that only say how fast."""
    keys = asdict(config)
    for layout_key in fields(Layout):
        del keys[layout_key.name]
    del keys["megatron_legacy"]  # It can only repeat what an archive says.
    keys["options"].pop("recall_at", None)  # It only chooses what validation reports.
    for group, names in _SPEED_KEYS.items():
        for name in names:
            del keys[group][name]
    if config.loss.reduction == "micro_batch_mean":
        keys["micro_batch_size"] = config.micro_batch_size
    return keys


def job_id(job: Job) -> str:
    """Names a new folder before any data or weights are opened. It leaves out how long the run is."""
    return short_hash([job.recipe, _changed_keys(job), str(job.trainer.precision), job.trainer.gradient_clip_val])


def training_id(job: Job) -> str:
    """Equal for jobs that train the same weights, however they validate them."""
    keys = _changed_keys(job)
    data = {key: value for key, value in keys.pop("data", {}).items() if key not in _VALIDATION_KEYS}
    if isinstance(data.get("data_prefix"), dict):
        data["data_prefix"] = {"train": data["data_prefix"].get("train")}
    # Validation has a say in these two: what is held out of training, and a new model's positions.
    data["held_out"] = getattr(job.model.data, "held_out_fraction", None)
    data["positions"] = None if job.model.restore_from_path else job.model.data.sequence_length
    precision = str(job.trainer.precision).partition("-")[0]
    return short_hash([job.recipe, keys, data, precision, job.trainer.gradient_clip_val])


def short_hash(values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:10]


def _changed_keys(job: Job) -> dict[str, Any]:
    """Only what differs from the defaults, so that a release that adds a key still finds the folder."""
    defaults = ModelConfig(
        data=type(job.model.data)(), options=type(job.model.options)(), micro_batch_size=MEAN_GROUP_SIZE
    )
    return _changes(trained_keys(job.model), asdict(defaults))


def run_identity(spec: ModelSpec[Any], training_data: Mixture) -> dict[str, Any]:
    """What a checkpoint stores and a resumed run must repeat, under the names that an error should use."""
    keys = trained_keys(spec.config)
    objective_name = type(spec.objective).__name__
    identity = {
        **flatten({name: keys[name] for name in _FIXED_KEYS}, "model"),
        **flatten(keys["options"], "model"),
        **flatten(spec.architecture.stored_keys(), "model"),
        "model.restore_from_path (its weights)": spec.source and spec.source.fingerprint,
        "model.peft.restore_from_path (its weights)": spec.adapters and spec.adapters.fingerprint,
        "model.reference_path (its weights)": spec.reference and spec.reference.fingerprint,
        # Adapters leave the weights of NeVA's parts to those.
        **{
            f"model.mm_cfg.{part}.from_pretrained (its weights)": base.fingerprint
            for part, base in spec.description.bases.items()
            if spec.source is None
        },
        "model.objective": objective_name,
        **flatten(spec.given_objective_settings, objective_name),
        _SAMPLE_FORMAT: 2,
        "model.data (shuffle)": training_data.shuffle,
        "model.data (drop_last)": training_data.drop_last,
        "model.data (blend weights)": training_data.weights,
        "model.data (the training samples)": [each.fingerprint()[:16] for each in training_data.datasets],
        **{f"model.data ({what})": digest[:16] for what, digest in training_data.contents.items()},
    }
    return json.loads(json.dumps(identity))  # Tuples become lists, as they will once stored.


def require_same_run(stored: dict[str, Any], current: dict[str, Any], checkpoint: object) -> None:
    """Only the stored entries count, so that a later release can add some."""
    changes = [
        f"{key} was {before!r} and is now {current.get(key)!r}."
        for key, before in stored.items()
        if current.get(key) != before
    ]
    if changes:
        advice = "Undo the change, or start a new run in another exp_manager.explicit_log_dir."
        raise_problems(f"Cannot resume from {checkpoint}", [*changes, advice])


def _changes(values: Any, defaults: Any) -> Any:
    if not isinstance(values, dict) or not isinstance(defaults, dict):
        return values
    changed = {key: _changes(value, defaults.get(key)) for key, value in values.items() if value != defaults.get(key)}
    return {key: value for key, value in changed.items() if value != {}}
