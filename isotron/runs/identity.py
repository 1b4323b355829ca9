"""Decides whether two jobs are the same run, in two ways.

A job's *settings* follow from its config alone, and serve to find its run folder. A run's *identity* also has
fingerprints of its weights, its samples and its objective's code. Each checkpoint stores it, and resuming checks it.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields, replace
from typing import TYPE_CHECKING, Any

from isotron.configs.architecture import TANH_FORMS
from isotron.configs.corpus_data import CorpusData
from isotron.configs.job import Job
from isotron.configs.layout import Layout
from isotron.configs.model import MEAN_GROUP_SIZE, ModelConfig
from isotron.configs.paths import START, TRAINED_KEY, WEIGHTS_KEY, real_path
from isotron.configs.section import flatten
from isotron.data.samples import Mixture
from isotron.errors import first_few, raise_problems
from isotron.redaction import masked

if TYPE_CHECKING:  # Commands look for a run before they import torch.
    from isotron.specs.base import ModelSpec

Digests = dict[str, str | None]
Identity = dict[str, Any]
"""Values by their config keys. `KEY:fingerprint` holds a hash of the content that KEY names."""

_SPEED_KEYS = {
    "data": ("packed_sequence", "share_prefixes", "on_empty_mask", "index_mapping_dir"),
    "optim": ("name", "overlap_grad_sync", "overlap_param_sync", "bucket_cap_mb"),
}
_VALIDATION_KEYS = (
    *("validation_drop_last", "validation_ds", "test_ds"),
    *("validation_data_path", "validation_fraction", "test_data_path"),
)
_LABEL_KEYS = ("labels", "no_label")
_FIXED_KEYS = ("restore_from_path", "peft", "loss", "seed", "global_batch_size")
"""The keys that must be equal on resuming. Data and architecture are compared by content; the optimizer may change."""

_FILES = "model.data.file_names"
_SAMPLES = "model.data:fingerprint"
_OBJECTIVE_CODE = "model.objective:fingerprint"
_NOT_COMPARED = (_FILES, *(f"model.{key}" for key in (*_LABEL_KEYS, "head.max_seq_length", "head.truncation_method")))
"""The keys whose effect, if they have any, shows in the samples or in the head's labels."""
_NAMES_IN_MESSAGES = {
    _SAMPLES: "model.data (the training samples)",
    _OBJECTIVE_CODE: "model.objective (its code)",
    "model.objective._target_": "model.objective",
    "model.data.data_prefix:fingerprint": "model.data (the content of its .bin files)",
    "model.data.image_folder:fingerprint": "model.data (the content of its images)",
    "model.tokenizer:fingerprint": "model.tokenizer (its vocabulary)",
}


def trained_keys(config: ModelConfig) -> dict[str, Any]:
    """Return the keys under `model`, without those that only affect speed."""
    keys = asdict(config)
    for layout_key in fields(Layout):
        del keys[layout_key.name]
    del keys["megatron_legacy"]  # This key can only repeat what an archive says.
    keys["objective"] = masked(keys["objective"])  # A secret may be rotated.
    keys["options"].pop("recall_at", None)  # This key only chooses what validation reports.
    for group, names in _SPEED_KEYS.items():
        for name in names:
            del keys[group][name]
    if config.loss.reduction == "micro_batch_mean":
        keys["micro_batch_size"] = config.micro_batch_size
    return keys


def without_paths(keys: Mapping[str, Any], prefix: str = "model") -> dict[str, Any]:
    """Replace each path in `trained_keys` by True, since one file has many names."""
    result: dict[str, Any] = {}
    for name, value in keys.items():
        key = f"{prefix}.{name}".removesuffix(".options")
        if isinstance(value, Mapping):
            result[name] = without_paths(value, key)
        else:
            result[name] = True if value is not None and TRAINED_KEY.fullmatch(key) else value
    return result


def job_id(job: Job) -> str:
    """Hash a job's config, to name a new folder. The run's length is left out."""
    changes = _changes(_public_keys(job), _defaults(job))
    return short_hash([job.recipe, changes, str(job.trainer.precision), job.trainer.gradient_clip_val])


def short_hash(values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:10]


def training_settings(job: Job) -> dict[str, Any]:
    """Collect the keys that decide which weights a job trains, however it names its files and validates."""
    keys = without_paths(_public_keys(job))
    data = {key: value for key, value in keys["data"].items() if key not in _VALIDATION_KEYS}
    if isinstance(corpus := job.model.data, CorpusData) and (blend := corpus.blend("train")):
        data["data_prefix"] = [blend.weights, isinstance(corpus.data_prefix, Mapping)]
    # Validation does affect these two: what is held out of training, and a new model's positions.
    data["held_out"] = getattr(job.model.data, "held_out_fraction", None)
    data["positions"] = None if job.model.restore_from_path else job.model.data.sequence_length
    trainer = [str(job.trainer.precision).partition("-")[0], job.trainer.gradient_clip_val]
    return _as_json(keys | {"data": data, "recipe": job.recipe, "trainer": trainer})


def has_settings(job: Job, stored: dict[str, Any], *, ignore_data: bool = False) -> bool:
    """Compare a job with a run's `training_settings`. A key that those lack counts as having its default."""
    defaults = _as_json(_defaults(job))

    def comparable(settings: dict[str, Any]) -> str:
        if ignore_data:
            settings = settings | {"data": {}, "options": settings.get("options", {}) | dict.fromkeys(_LABEL_KEYS)}
        return json.dumps(_changes(settings, defaults), sort_keys=True)

    return comparable(training_settings(job)) == comparable(stored)


def fingerprint_key(key: str) -> str:
    """Name the entry of an identity that has the fingerprint of what the config `key` names."""
    return f"{key}:fingerprint"


def run_identity(spec: "ModelSpec[Any]", training_data: Mixture) -> Identity:
    """Collect what a resumed run must repeat, apart from its objective."""
    keys = trained_keys(spec.network_config)
    del keys["loss"]["class_weights"]  # They count as data, and are part of the samples' fingerprints.
    parts = {f"model.mm_cfg.{part}.from_pretrained": base for part, base in spec.bases.items() if not spec.source}
    sources = {
        START: spec.source,
        "model.peft.restore_from_path": spec.adapters,
        "model.reference_path": spec.reference,
        **{key: model.source for key, model in spec.frozen_models.items()},
    }
    identity = {
        **flatten({name: keys[name] for name in _FIXED_KEYS} | keys["options"], "model"),
        **flatten(asdict(spec.architecture), "model"),
        **{fingerprint_key(key): source and source.fingerprint for key, source in (sources | parts).items()},
        **{f"model.data.{name}": getattr(training_data, name) for name in ("shuffle", "drop_last", "weights")},
        _FILES: [each.name for each in training_data.datasets],
        _SAMPLES: [each.fingerprint()[:16] for each in training_data.datasets],
        **{fingerprint_key(key): digest()[:16] for key, digest in training_data.contents.items()},
    }
    if spec.config.tokenizer.is_named or spec.config.tokenizer.add_tokens:
        identity[fingerprint_key("model.tokenizer")] = short_hash(spec.tokenizer.backend.get_vocab())
    return _as_json(identity | dict(spec.found.identity))


def objective_identity(spec: "ModelSpec[Any]", code: Digests | None) -> Identity:
    """Collect the identity's entries for the objective. Isotron's own objectives have no `code`."""
    settings = masked(spec.given_objective_settings) | {"_target_": type(spec.objective).__name__}
    return flatten(settings, "model.objective") | {_OBJECTIVE_CODE: code}


def changed_entries(stored: Identity, current: Identity) -> list[str]:
    """List the keys that differ. Only the stored entries count, so that a later release can add more."""
    # Weights that have a fingerprint may be anywhere, so their path is not compared.
    compared = [key for key in stored if key not in _NOT_COMPARED and fingerprint_key(key) not in stored]
    return [key for key in compared if not _is_same(key, stored[key], current.get(key))]


def changed_data(stored: Identity, current: Identity) -> list[str]:
    prefixes = ("model.data.", "model.data:", "model.tokenizer:")
    return [key for key in changed_entries(stored, current) if key.startswith(prefixes)]


def changed_objective(stored: Identity, current: Identity) -> list[str]:
    return [key for key in changed_entries(stored, current) if key.startswith(("model.objective.", _OBJECTIVE_CODE))]


def require_same_run(
    stored: Identity, current: Identity, checkpoint: object, other_data: bool = False, other_objective: bool = False
) -> None:
    """Refuse to resume from `checkpoint` if anything has changed, apart from what the two flags allow."""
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
    raise_problems(f"Cannot resume from {checkpoint}", [*_describe_changes(refused, stored, current), *advice])


def allowed_changes(stored: Identity, current: Identity) -> list[str]:
    """Describe how the data and the objective have changed, once `require_same_run` has let that pass."""
    return list(_describe_changes(changed_data(stored, current) + changed_objective(stored, current), stored, current))


def _describe_changes(keys: list[str], stored: Identity, current: Identity) -> Iterator[str]:
    """Yield a sentence for each changed key."""
    for key in keys:
        name = _NAMES_IN_MESSAGES.get(key, key.replace(":fingerprint", " (its weights)"))
        if key == _OBJECTIVE_CODE:
            yield f"{name} was changed, or a value that it reads."
        elif key == _SAMPLES:
            yield f"{name} was changed, by an edit, a setting or a newer Isotron: {_changed_files(stored, current)}."
        elif not (key.startswith("model.data.") and key.endswith(":fingerprint")):
            yield f"{name} was {stored[key]!r} and is now {current.get(key)!r}."
        elif _SAMPLES not in keys:  # Otherwise the files have been named already.
            files = current[_FILES]
            yield f"{name} was changed, in {'' if len(files) == 1 else 'some of '}{first_few(files, 20)}."


def _changed_files(stored: Identity, current: Identity) -> str:
    """Name the files whose samples are new, and those that are gone if the checkpoint has their names."""
    before = zip(stored[_FILES], stored[_SAMPLES], strict=False)
    now = zip(current[_FILES], current[_SAMPLES], strict=True)
    changed = [name for name, digest in now if digest not in stored[_SAMPLES]]
    gone = [name for name, digest in before if name not in current[_FILES] and digest not in current[_SAMPLES]]
    changed += [f"{name} (now left out)" for name in gone]
    return first_few(changed, 20) or f"the order or the number of the files, now {first_few(current[_FILES], 20)}"


def _is_same(key: str, before: Any, now: Any) -> bool:
    if key == _OBJECTIVE_CODE and before and now:
        return is_same_code(before, now)
    if WEIGHTS_KEY.fullmatch(key) and before and now:  # Weights without a fingerprint are compared by their path.
        return real_path(before) == real_path(now)
    return bool(before == now)


def _activation_advice(changed: list[str], stored: Identity, current: Identity) -> Iterator[str]:
    """Say how to keep the exact GELU, if NeMo's fusion keys now select its tanh form."""
    keys = [key for key in changed if (stored[key], current.get(key)) in list(TANH_FORMS.items())]
    if keys:
        settings = " ".join(
            f"{key}={stored[key]} {key.removesuffix('activation')}bias_activation_fusion=false" for key in keys
        )
        yield f"To keep the activation that it had, set {settings} (for a BERT, also bias_gelu_fusion=false)."


def _public_keys(job: Job) -> dict[str, Any]:
    """Return a job's `trained_keys`, with the objective as its run folder stores it: without secrets."""
    return trained_keys(replace(job.model, objective=(job.public_values.get("model") or {}).get("objective")))


def _defaults(job: Job) -> dict[str, Any]:
    data, options = type(job.model.data)(), type(job.model.options)()
    return asdict(ModelConfig(data=data, options=options, micro_batch_size=MEAN_GROUP_SIZE))


def _changes(values: Any, defaults: Any) -> Any:
    """Keep only the keys that differ from their defaults, so that adding a key changes nothing."""
    if not isinstance(values, dict) or not isinstance(defaults, dict):
        return values
    changed = {key: _changes(value, defaults.get(key)) for key, value in values.items() if value != defaults.get(key)}
    return {key: value for key, value in changed.items() if value != {}}


def _as_json(values: dict[str, Any]) -> dict[str, Any]:
    """Turn tuples into lists, as storing the values would."""
    return json.loads(json.dumps(values))


def is_same_code(before: Digests, now: Digests) -> bool:
    """Compare bytecode wherever that is possible, because a file may have been edited since it was imported."""
    if before["python"] == now["python"]:
        return before["bytecode"] == now["bytecode"]
    return now["source"] is not None and before["source"] == now["source"]
