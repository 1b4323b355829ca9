"""Converts what earlier releases stored into today's form, as it is opened. No other module knows a version.

Writers always write the newest format, with all of its keys. A key that a file lacks has its default, so a new key
needs nothing here, as long as its default keeps the earlier behaviour.
"""

import copy
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from isotron.configs.trainer import known_mode
from isotron.errors import IsotronError
from isotron.redaction import masked

ConfigVersion = Literal[1, 2]
CONFIG_VERSION: ConfigVersion = 2
MODEL_FORMAT = 5
CHECKPOINT_FORMAT = 3

_IDENTITY_KEYS = {
    "model.objective": "model.objective._target_",
    "model.data (shuffle)": "model.data.shuffle",
    "model.data (drop_last)": "model.data.drop_last",
    "model.data (blend weights)": "model.data.weights",
    "model.data (the training samples)": "model.data:fingerprint",
    "model.data (the content of its .bin files)": "model.data.data_prefix:fingerprint",
    "model.data (the content of its pictures)": "model.data.image_folder:fingerprint",
}


def migrate_config(values: dict[str, Any]) -> dict[str, Any]:
    """Fill in a config.yaml that Isotron 0.1 wrote, so that it describes the same run under today's defaults.

    Any other config is returned as it is: a recipe has `config_version`, and a file of NeMo's has no `recipe`.
    """
    is_stored = {"recipe", "split", "write_sample_losses"} <= values.keys()
    if values.get("config_version", 1 if is_stored else None) != 1 or not isinstance(values.get("model"), dict):
        return values
    values = copy.deepcopy(values) | {"config_version": 1}
    model = values["model"]
    data = _group(model, "data")
    _group(values, "trainer").setdefault("default_epochs", 1)
    for name in ("checkpoint_callback_params", "early_stopping_callback_params"):
        params = _group(values, "exp_manager").get(name)
        if isinstance(params, dict) and params.get("mode") == "min" and known_mode(str(params.get("monitor"))):
            params["mode"] = None  # "min" was the default for every metric.
    if str(values.get("recipe")) not in ("gpt_pretrain", "bert_pretrain", "t5_pretrain"):
        data.setdefault("special_tokens_as_text", False)
    elif data.get("seq_length") is None and model.get("encoder_seq_length") is None:
        data["seq_length"] = 128
    for files in (each for each in data.values() if isinstance(each, dict)):
        if files.get("truncation_field", "auto") is None and files.get("truncation_method") == "left":
            files["truncation_method"] = "right"  # With no field to truncate, 0.1 ignored the method.
    if values.get("recipe") == "bert_embed":
        model.setdefault("similarity_fn_name", "cosine")
    if model.get("moe_router_topk") == 1 and model.get("moe_router_pre_softmax") is None:
        model["moe_router_pre_softmax"] = None if model.get("restore_from_path") else False
    peft = _group(model, "peft")
    if peft.get("peft_scheme") == "lora":
        tuning = _group(peft, "lora_tuning")
        tuning.update({"adapter_dim": 32, "target_modules": ["attention_qkv"], "trainable_tokens": []} | tuning)
    return values


def has_old_defaults(config_yaml: bytes) -> bool:
    """Tell whether a run began under other defaults than today's. Match the text, since parsing each run is slow."""
    return not re.search(rb"^config_version: %d\b" % CONFIG_VERSION, config_yaml, re.MULTILINE)


def migrate_saved_model(values: Mapping[str, Any], folder: object) -> dict[str, Any]:
    """Convert a model_config.yaml. Formats 2 to 5 only added keys, and shards."""
    return _without_version(values, MODEL_FORMAT, f"{folder} has model format")


def migrate_manifest(values: Mapping[str, Any], folder: object) -> dict[str, Any]:
    """Convert a checkpoint.json. Format 2 added its checksum, and format 3 renamed the identity's keys."""
    values = _without_version(values, CHECKPOINT_FORMAT, f"{folder} has checkpoint format")
    return values | {"identity": migrate_identity(values["identity"])}


def migrate_trainer_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Convert Lightning's state. Checkpoint format 3 added the data offset and the schedule's state."""
    added = {"data_offset": {"batches": 0, "consumed_samples": 0}, "lr_schedule": None}
    return {**added, **state, "identity": migrate_identity(state["identity"])}


def migrate_identity(identity: dict[str, Any]) -> dict[str, Any]:
    """Convert the identity of checkpoint formats 1 and 2, which was keyed by the phrases of its error messages."""
    if "model.objective" not in identity:
        return identity
    migrated: dict[str, Any] = {"model.peft.lora_tuning.trainable_tokens": [], "model.data.file_names": []}
    for key, value in identity.items():
        owner, _, name = key.partition(".")
        if owner != "model":  # An objective's settings were stored under its class's name, with their secrets.
            migrated[f"model.objective.{name}"] = masked(value, name)
        elif key != "model.data (the format of its samples)":
            migrated[_IDENTITY_KEYS.get(key, key.replace(" (its weights)", ":fingerprint"))] = value
    return migrated | {"model.peft.peft_scheme": identity.get("model.peft.peft_scheme") or "none"}


def migrate_shape(key: str, shape: Sequence[int], identity: Mapping[str, Any]) -> Sequence[int]:
    """Cut from a checkpoint's tensor the rows with which format 1 padded the vocabulary."""
    is_vocabulary = re.search(r"(word_embeddings|output_layer)\.\w+$", key)
    return [min(shape[0], identity["model.vocab_size"]), *shape[1:]] if is_vocabulary else shape


def exported_reward_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the architecture keys that a reward model's config.json or adapter_config.json implies if 0.1 wrote it.

    Later releases, transformers and peft all write more fields.
    """
    if "peft_type" in config:
        is_old = "init_lora_weights" not in config
    else:
        is_old = config.get("id2label") == {"0": "reward"} and not config.keys() & {"label2id", "transformers_version"}
    return {"reward_position": "end_of_answer", "reward_pad_token_id": None} if is_old else {}


def _without_version(values: Mapping[str, Any], newest: int, subject: str) -> dict[str, Any]:
    if (version := values["format_version"]) > newest:
        raise IsotronError(f"{subject} {version}, which needs a newer Isotron.")
    return {key: value for key, value in values.items() if key != "format_version"}


def _group(values: dict[str, Any], name: str) -> dict[str, Any]:
    """Return the keys under `name`. If something else is there, the schema will report it."""
    group = values.setdefault(name, {})
    return group if isinstance(group, dict) else {}
