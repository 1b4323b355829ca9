"""Puts a config.yaml that Isotron 0.1 wrote for a run into today's terms, so that it describes the same run."""

import copy
from typing import Any

from isotron.configs.directions import known_mode

_WINDOW_OF_0_1 = 128


def migrate(values: dict[str, Any]) -> dict[str, Any]:
    """Return any other config as it is. A recipe has `config_version`, and a file of NeMo's has no `recipe`."""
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
            params["mode"] = None  # It was the default for every metric.
    if str(values.get("recipe")) in ("gpt_pretrain", "bert_pretrain", "t5_pretrain"):
        if data.get("seq_length") is None and model.get("encoder_seq_length") is None:
            data["seq_length"] = _WINDOW_OF_0_1
    else:
        data.setdefault("special_tokens_as_text", False)
    for files in (each for each in data.values() if isinstance(each, dict)):
        if files.get("truncation_field", "auto") is None and files.get("truncation_method") == "left":
            files["truncation_method"] = "right"  # With no field to trim, 0.1 ignored it.
    if values.get("recipe") == "bert_embed":
        model.setdefault("similarity_fn_name", "cosine")
    if model.get("moe_router_topk") == 1 and model.get("moe_router_pre_softmax") is None:
        model["moe_router_pre_softmax"] = None if model.get("restore_from_path") else False
    peft = _group(model, "peft")
    if peft.get("peft_scheme") == "lora":
        tuning = _group(peft, "lora_tuning")
        tuning.update({"adapter_dim": 32, "target_modules": ["attention_qkv"], "trainable_tokens": []} | tuning)
    return values


def _group(values: dict[str, Any], name: str) -> dict[str, Any]:
    """Give the keys under `name`. If something else is there, the schema will report it."""
    group = values.setdefault(name, {})
    return group if isinstance(group, dict) else {}
