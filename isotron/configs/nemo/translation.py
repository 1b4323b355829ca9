"""Translates a NeMo 1 config into an Isotron config, by the rules in `keys.py`."""

import copy
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache, lru_cache
from typing import Any

from isotron.configs.architecture import TANH_FORMS
from isotron.configs.nemo.keys import FOR_ALL, FOR_ONE_KIND, IGNORED_IF, LAUNCHER_DEFAULTS, WITH_EXPERTS
from isotron.configs.nemo.rules import NO_EFFECT, Converted, KeyRule, Not, Only, Renamed, Respelled, SameAs
from isotron.configs.peft import NEMO_TUNING
from isotron.configs.section import flatten

_LORA = "model.peft.lora_tuning"
_IN_EVERY_NEMO_FILE = ("adapter_dim", "adapter_dropout", "column_init_method", "row_init_method")


def recipe_of(values: Mapping[str, Any]) -> str | None:
    """Infer the recipe of a NeMo config, which names none, from its characteristic keys."""
    keys = flatten(values)
    if "model.mm_cfg.llm.freeze" in keys:
        return "neva_pretrain" if keys["model.mm_cfg.llm.freeze"] else "neva_sft"
    if "model.bert_binary_head" in keys:
        return "bert_pretrain"
    is_t5 = _is_for_t5(keys)
    if keys.keys() & {"model.data.train_ds.file_names", "model.data.train_ds.src_file_name"}:
        return "t5_sft" if is_t5 else "gpt_sft"
    if any(key.startswith(("model.data.data_prefix", "model.data.splits_string")) for key in keys):
        return "t5_pretrain" if is_t5 else "gpt_pretrain"
    return None


def _is_for_t5(keys: Mapping[str, Any]) -> bool:
    """Tell a T5's config from a GPT's. For fine-tuning, the launcher's differ in little but their names."""
    names = " ".join(str(keys.get(key)) for key in ("exp_manager.name", "run.name", "run.model_train_name"))
    if "t5" in str(keys.get("name")) or any(key.endswith((".src_file_name", ".encoder.num_layers")) for key in keys):
        return True
    if any(key.startswith("run.") for key in keys):
        return re.search(r"(?<![a-z])m?t5(?!\d)", names) is not None
    is_for_gpt = any(key in ("model.data.chat", "model.fsdp", "model.mcore_gpt") for key in keys)
    return not is_for_gpt and any(key.endswith(".context_key") for key in keys)


@dataclass
class TranslatedConfig:
    values: dict[str, Any]
    without_effect: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def translate_nemo(values: Mapping[str, Any], recipe: str, has_defaults: bool) -> TranslatedConfig:
    """Apply the rules. `has_defaults` means that Isotron's keys are a recipe's defaults, which NeMo's override."""
    result = TranslatedConfig(copy.deepcopy(dict(values)))
    if "run" in values and "config_version" not in values:  # The launcher's file, even if an override names a recipe.
        has_defaults = False
        _add_launcher_defaults(result.values, recipe)
    apply_fusion(result.values, recipe)
    keys = flatten(values)
    has_experts = keys.get("model.num_moe_experts") not in (None, 0, 1)
    rules = [*(WITH_EXPERTS.items() if has_experts else ()), *_rules(recipe)]
    found = list(_keys_with_rules(result.values, "", rules))
    if any(rule is NO_EFFECT for *_, rule in found):  # Such a key shows that the config was written for NeMo.
        ignored = [each for key, holds in IGNORED_IF.items() if holds(keys) for each in _alternatives(key)]
        found = list(_keys_with_rules(result.values, "", [*((key, NO_EFFECT) for key in ignored), *rules]))
    has_nemo_keys = any(rule is NO_EFFECT and key.startswith("model.") for key, *_, rule in found)
    _add_nemo_lora_defaults(result.values, has_nemo_keys)
    set_by: dict[str, str] = {}
    for key, group, name, rule in sorted(found, key=lambda each: isinstance(each[3], SameAs)):
        value = group.pop(name)
        if isinstance(rule, Respelled):
            group[name] = rule.respell(value)
        elif isinstance(rule, Converted):
            try:
                for each, setting in rule.convert(key, value, keys).items():
                    _put(result.values, each, setting)
            except ValueError as error:
                result.problems.append(f"{key} is {value!r}, but {error}.")
        elif isinstance(rule, Not):
            if value in rule.values:
                result.problems.append(f"{key} is {value!r}, which Isotron does not support. {rule.advice}")
            else:
                group[name] = value
        elif isinstance(rule, Only):
            if value not in rule.values:
                allowed = " or ".join(map(json.dumps, rule.values))
                problem = f"{key} is {value!r}, but Isotron supports only {allowed}. {rule.advice}"
                result.problems.append(problem.strip())
        elif isinstance(rule, SameAs):
            if value not in (None, flatten(result.values).get(rule.key, value), keys.get(rule.key)):
                result.problems.append(f"{key} is {value!r}, but must equal {rule.key}.")
        elif isinstance(rule, Renamed):
            if (value := Respelled(rule.spellings).respell(value)) is None:
                continue
            present = flatten(result.values).get(rule.key)
            other = set_by.get(rule.key, rule.key)
            may_override = (has_defaults or rule.wins) and not rule.must_agree and rule.key not in set_by
            if present not in (None, value) and not may_override:
                result.problems.append(f"{key} and {other} are one setting here, but they disagree.")
            _put(result.values, rule.key, value)
            set_by[rule.key] = key
        elif any(f"{each}.".startswith(f"{key}.") for each in keys) or value == {}:  # Not a default added above.
            result.without_effect.append(key)
    for key, *_ in found:
        _drop_empty_groups(result.values, key.split(".")[:-1])
    return result


def _add_launcher_defaults(values: dict[str, Any], recipe: str) -> None:
    keys = flatten(values)
    for kind, defaults in LAUNCHER_DEFAULTS.items():
        for key, value in defaults.items() if fnmatchcase(recipe, kind) else ():
            if not any(f"{each}.".startswith(f"{key}.") for each in keys):
                _put(values, key, copy.copy(value))


def _add_nemo_lora_defaults(values: dict[str, Any], has_nemo_keys: bool) -> None:
    """Fill in NeMo's defaults for the LoRA keys that a NeMo config omits. Isotron's recipes omit none."""
    keys = flatten(values)
    is_spelt_out = all(f"{_LORA}.{name}" in keys for name in _IN_EVERY_NEMO_FILE)
    if keys.get("model.peft.peft_scheme") == "lora" and (has_nemo_keys or is_spelt_out):
        for name in ("target_modules", "trainable_tokens"):
            # Restored adapters bring their own.
            if f"{_LORA}.{name}" not in keys and not keys.get("model.peft.restore_from_path"):
                _put(values, f"{_LORA}.{name}", list(getattr(NEMO_TUNING, name)))


def _keys_with_rules(
    group: dict[str, Any], prefix: str, table: list[tuple[str, KeyRule]]
) -> Iterator[tuple[str, dict[str, Any], str, KeyRule]]:
    patterns = tuple(pattern for pattern, _ in table)
    for name, value in group.items():
        key = f"{prefix}{name}"
        if (index := _first_match(patterns, key)) is not None:
            yield key, group, name, table[index][1]
        elif isinstance(value, dict) and key != "model.objective":
            yield from _keys_with_rules(value, f"{key}.", table)


@lru_cache(maxsize=4096)
def _first_match(patterns: tuple[str, ...], key: str) -> int | None:
    return next((index for index, pattern in enumerate(patterns) if fnmatchcase(key, pattern)), None)


@cache
def _rules(recipe: str) -> list[tuple[str, KeyRule]]:
    tables = [*(table for kind, table in FOR_ONE_KIND.items() if fnmatchcase(recipe, kind)), FOR_ALL]
    return [(each, rule) for table in tables for pattern, rule in table.items() for each in _alternatives(pattern)]


def _alternatives(pattern: str) -> list[str]:
    if (braces := re.search(r"\{(.*?)\}", pattern)) is None:
        return [pattern]
    return [each for word in braces[1].split(",") for each in _alternatives(pattern.replace(braces[0], word, 1))]


def _put(values: dict[str, Any], key: str, value: Any) -> None:
    *path, name = key.split(".")
    for step in path:
        if not isinstance(values.setdefault(step, {}), dict):
            return  # The schema reports the value that should be a group.
        values = values[step]
    values[name] = value


def _drop_empty_groups(values: dict[str, Any], path: list[str]) -> None:
    if path and isinstance(group := values.get(path[0]), dict):
        _drop_empty_groups(group, path[1:])
        if not group:
            del values[path[0]]


def apply_fusion(values: dict[str, Any], recipe: str) -> None:
    """Replace a GELU fusion key with the tanh activation that NeMo's fused kernel computes."""
    model = values.get("model")
    # A pretrained model brings its activation.
    pretrained_keys = ("restore_from_path", "model.restore_from_path", "model.mm_cfg.llm.from_pretrained")
    if not isinstance(model, dict) or any(map(flatten(values).get, pretrained_keys)):
        return
    is_bert = recipe.startswith("bert")
    key = "bias_gelu_fusion" if is_bert and not model.get("mcore_bert") else "bias_activation_fusion"
    stacks = [model.get("encoder"), model.get("decoder")] if recipe.startswith("t5") else [model]
    for stack in [each for each in stacks if isinstance(each, dict)]:
        activation = str(stack.get("activation") or "gelu").removeprefix("fast-")
        if activation in TANH_FORMS and isinstance(stack.get(key), bool) and stack.pop(key):
            stack["activation"] = TANH_FORMS[activation]
            if is_bert and model.get("lm_head_activation") is None:
                model["lm_head_activation"] = "gelu"  # NeMo never fuses the head's.
