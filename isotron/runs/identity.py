"""What makes a run the same run. Both the name of its folder and the check on resuming follow from `trained_keys`."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields, replace
from typing import Any

from isotron.configs.architecture import TANH_FORMS
from isotron.configs.data import CorpusData
from isotron.configs.job import Job
from isotron.configs.layout import Layout
from isotron.configs.model import MEAN_GROUP_SIZE, ModelConfig
from isotron.configs.paths import START, TRAINED_KEY, WEIGHTS_KEY, place_of
from isotron.configs.section import flatten
from isotron.convert.saved_model import WHOLE
from isotron.data.samples import Mixture
from isotron.errors import first_few, raise_problems
from isotron.redaction import masked
from isotron.runs.objective_identity import Digests, is_same_code
from isotron.specs.base import ModelSpec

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
_OBJECTIVE = "model.objective"
_OBJECTIVE_CODE = "model.objective (its code)"
_SAMPLES = "model.data (the training samples)"
_FILES = "model.data (the training files)"
_CONTENT = "model.data (the content of"
_LABEL_KEYS = ("labels", "no_label")
"""They say how a file's labels are read. The head and the samples show what has come of that."""
_NOT_COMPARED = (
    *(_FILES, "model.data (the format of its samples)"),
    *("model.head.max_seq_length", "model.head.truncation_method"),  # The samples show whether these matter.
    *(f"model.{key}" for key in _LABEL_KEYS),
)
_ADDED_SINCE_0_1: dict[str, Any] = {"model.peft.lora_tuning.trainable_tokens": []}

Identity = dict[str, Any]


def trained_keys(config: ModelConfig) -> dict[str, Any]:
    """All of `model`, without the keys that only say how fast."""
    keys = asdict(config)
    for layout_key in fields(Layout):
        del keys[layout_key.name]
    del keys["megatron_legacy"]  # It can only repeat what an archive says.
    keys["objective"] = masked(keys["objective"])  # A secret may be rotated.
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
    """Equal for jobs that train the same weights from the same files, however they name those and validate."""
    keys = without_paths(_changed_keys(job))
    data = {key: value for key, value in keys.pop("data", {}).items() if key not in _VALIDATION_KEYS}
    if isinstance(corpus := job.model.data, CorpusData) and (blend := corpus.blend("train")):
        data["data_prefix"] = [blend.weights, isinstance(corpus.data_prefix, Mapping)]
    # Validation has a say in these two: what is held out of training, and a new model's positions.
    data["held_out"] = getattr(job.model.data, "held_out_fraction", None)
    data["positions"] = None if job.model.restore_from_path else job.model.data.sequence_length
    precision = str(job.trainer.precision).partition("-")[0]
    return short_hash([job.recipe, keys, data, precision, job.trainer.gradient_clip_val])


def id_without_data(job: Job) -> str:
    keys = {key: value for key, value in without_paths(_changed_keys(job)).items() if key != "data"}
    keys["options"] = {key: value for key, value in keys.get("options", {}).items() if key not in _LABEL_KEYS}
    return short_hash([job.recipe, keys, str(job.trainer.precision).partition("-")[0], job.trainer.gradient_clip_val])


def defaults_id(job: Job) -> str:
    """A `training_id` holds only as long as this stays the same, since it leaves out the keys at their defaults."""
    return short_hash([_defaults(job), TRAINED_KEY.pattern])


def without_paths(keys: Mapping[str, Any], prefix: str = "model") -> dict[str, Any]:
    """Keep of each path in `trained_keys` only whether it is set."""
    result: dict[str, Any] = {}
    for name, value in keys.items():
        key = f"{prefix}.{name}".removesuffix(".options")
        if isinstance(value, Mapping):
            result[name] = without_paths(value, key)
        else:
            result[name] = True if value is not None and TRAINED_KEY.fullmatch(key) else value
    return result


def weights_entry(key: str) -> str:
    """Name the entry of an identity that has the fingerprint of the weights under `key`."""
    return f"{key} (its weights)"


def short_hash(values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:10]


def _changed_keys(job: Job) -> dict[str, Any]:
    """Only what differs from the defaults, so that a release that adds a key still finds the folder."""
    objective = (job.public_values.get("model") or {}).get("objective")  # As a stored run knows it.
    return _changes(trained_keys(replace(job.model, objective=objective)), _defaults(job))


def _defaults(job: Job) -> dict[str, Any]:
    data, options = type(job.model.data)(), type(job.model.options)()
    return asdict(ModelConfig(data=data, options=options, micro_batch_size=MEAN_GROUP_SIZE))


def objective_identity(spec: ModelSpec[Any], code: Digests | None) -> Identity:
    """The entries of a run's identity that its config cannot tell. Isotron's own objectives have no `code`."""
    name = type(spec.objective).__name__
    return {_OBJECTIVE: name, _OBJECTIVE_CODE: code, **flatten(masked(spec.given_objective_settings), name)}


def run_identity(spec: ModelSpec[Any], training_data: Mixture) -> Identity:
    """What a checkpoint stores and a resumed run must repeat, under the names that an error should use."""
    keys = trained_keys(spec.network_config)
    parts = {f"model.mm_cfg.{part}.from_pretrained": base for part, base in spec.bases.items() if part != WHOLE}
    sources = {
        START: spec.source,
        "model.peft.restore_from_path": spec.adapters,
        "model.reference_path": spec.reference,
        **{key: model.source for key, model in spec.frozen_models.items()},
    }
    identity = {
        **flatten({name: keys[name] for name in _FIXED_KEYS}, "model"),
        **flatten(keys["options"], "model"),
        **flatten(spec.architecture.stored_keys(), "model"),
        **{weights_entry(key): source and source.fingerprint for key, source in (sources | parts).items()},
        "model.data (shuffle)": training_data.shuffle,
        "model.data (drop_last)": training_data.drop_last,
        "model.data (blend weights)": training_data.weights,
        _FILES: [each.name for each in training_data.datasets],
        _SAMPLES: [each.fingerprint()[:16] for each in training_data.datasets],
        **{f"model.data ({what})": digest()[:16] for what, digest in training_data.contents.items()},
    }
    if spec.names_a_tokenizer:
        identity["model.data (the tokenizer's vocabulary)"] = short_hash(spec.tokenizer.backend.get_vocab())
    identity |= spec.found.identity
    return json.loads(json.dumps(identity))  # Tuples become lists, as they will once stored.


def changed_entries(stored: Identity, current: Identity) -> list[str]:
    """Only the stored entries count, so that a later release can add some."""
    stored = _ADDED_SINCE_0_1 | stored if _SAMPLES in stored else stored
    compared = [key for key in stored if key not in _NOT_COMPARED]
    compared = [key for key in compared if weights_entry(key) not in stored]  # Equal weights may lie anywhere.
    return [key for key in compared if not _is_same(key, stored[key], current.get(key))]


def changed_data(stored: Identity, current: Identity) -> list[str]:
    return [key for key in changed_entries(stored, current) if key.startswith("model.data (")]


def changed_objective(stored: Identity, current: Identity) -> list[str]:
    settings = f"{stored.get(_OBJECTIVE)}."
    return [key for key in changed_entries(stored, current) if key.startswith((_OBJECTIVE, settings))]


def require_same_run(
    stored: Identity, current: Identity, checkpoint: object, other_data: bool = False, other_objective: bool = False
) -> None:
    """Refuse to resume from `checkpoint` if anything has changed, unless it is what the two flags allow."""
    data, objective = changed_data(stored, current), changed_objective(stored, current)
    fixed = [key for key in changed_entries(stored, current) if key not in data + objective]
    refused = [*fixed, *([] if other_objective else objective), *([] if other_data else data)]
    if not refused:
        return
    advice = list(_activation_advice(fixed, stored, current))
    if objective and not other_objective:
        advice.append("To continue with this objective, set exp_manager.resume_on_changed_objective=true.")
    if data and not other_data:
        advice.append(
            "To continue on the new samples, set exp_manager.resume_on_changed_data=true. "
            "A finished run also needs a higher trainer.max_steps."
        )
    undo = "Otherwise undo" if advice and not fixed else "Undo"
    advice.append(f"{undo} the change, or start a new run in another exp_manager.explicit_log_dir.")
    raise_problems(f"Cannot resume from {checkpoint}", [*describe_changes(refused, stored, current), *advice])


def describe_changes(keys: list[str], stored: Identity, current: Identity) -> list[str]:
    """Give a sentence for each change. Changed samples name their files, so those are not named again."""
    return [_described(key, stored, current) for key in keys if not (key.startswith(_CONTENT) and _SAMPLES in keys)]


def _described(key: str, stored: Identity, current: Identity) -> str:
    if key == _OBJECTIVE_CODE:
        return f"{key} was changed, or a value that it reads."
    if key == _SAMPLES:
        return f"{key} was changed, by an edit, a setting or a newer Isotron: {_changed_files(stored, current)}."
    if key.startswith(_CONTENT):
        return (
            f"{key} was changed, in {'' if len(current[_FILES]) == 1 else 'some of '}{first_few(current[_FILES], 20)}."
        )
    return f"{key} was {(_ADDED_SINCE_0_1 | stored)[key]!r} and is now {current.get(key)!r}."


def _changed_files(stored: Identity, current: Identity) -> str:
    """Name the files whose samples the checkpoint does not know. Isotron 0.1 stored their digests, but no names."""
    before = list(zip(stored.get(_FILES, ()), stored[_SAMPLES], strict=False))
    now = list(zip(current[_FILES], current[_SAMPLES], strict=True))
    changed = [name for name, digest in now if digest not in stored[_SAMPLES]]
    changed += [
        f"{name} (now left out)"
        for name, digest in before
        if name not in current[_FILES] and digest not in current[_SAMPLES]
    ]
    return first_few(changed, 20) or f"the order or the number of the files, now {first_few(current[_FILES], 20)}"


def _is_same(key: str, before: Any, now: Any) -> bool:
    if key == _OBJECTIVE_CODE and before and now:
        return is_same_code(before, now)
    if key == "model.peft.peft_scheme":
        return (before or "none") == (now or "none")
    if WEIGHTS_KEY.fullmatch(key) and before and now:  # Isotron 0.1 stored no fingerprints of NeVA's parts.
        return place_of(before) == place_of(now)
    return masked(before, key) == masked(now, key)  # Isotron 0.1 stored an objective's secrets.


def _activation_advice(changed: list[str], stored: Identity, current: Mapping[str, Any]) -> Iterator[str]:
    """NeMo's fusion keys choose GELU's tanh form, and the first release ignored them."""
    keys = [key for key in changed if key.endswith(".activation") and TANH_FORMS.get(stored[key]) == current.get(key)]
    if keys:
        settings = " ".join(
            f"{key}={stored[key]} {key.removesuffix('activation')}bias_activation_fusion=false" for key in keys
        )
        yield f"To keep the activation that it had, set {settings} (for a BERT, also bias_gelu_fusion=false)."


def _changes(values: Any, defaults: Any) -> Any:
    if not isinstance(values, dict) or not isinstance(defaults, dict):
        return values
    changed = {key: _changes(value, defaults.get(key)) for key, value in values.items() if value != defaults.get(key)}
    return {key: value for key, value in changed.items() if value != {}}
