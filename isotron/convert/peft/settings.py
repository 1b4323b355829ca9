"""Reads adapter_config.json. A setting that changes what the adapters compute is either applied or rejected."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import regex

from isotron.convert.location import ADAPTER_CONFIG
from isotron.convert.tensors import read_json
from isotron.errors import IsotronError, raise_problems

BASE_FOLDER = "base"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_FILES = (ADAPTER_WEIGHTS, "adapter_model.bin")
PREFIX = "base_model.model."
"""The prefix that peft adds to a weight's name in transformers."""

_UNDERSTOOD = {
    *("peft_type", "task_type", "base_model_name_or_path", "revision", "lora_alpha", "alpha_pattern", "use_rslora"),
    "use_dora",
    # The stored tensors show the effect of these.
    *("r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "bias", "fan_in_fan_out", "trainable_token_indices", "target_parameters"),
    # These matter only in training, or only beside another setting.
    *("auto_mapping", "peft_version", "inference_mode", "lora_dropout", "megatron_core", "qalora_group_size"),
    *("init_lora_weights", "eva_config", "runtime_config", "ensure_weight_tying"),
}
_PARAMETERS = re.compile(r"(.*\.)?(gate_up_proj|down_proj|gate\.weight)")
"""The supported `target_parameters`: those of the experts and of their router."""
_PATTERN_SECONDS = 10
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class PeftSettings:
    values: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> "PeftSettings":
        path = folder / ADAPTER_CONFIG
        values = read_json(path)
        if values.get("peft_type") != "LORA":
            raise IsotronError(f"{path} has the peft_type {values.get('peft_type')!r}. Isotron reads only LORA.")
        problems = [
            f"{key} is {value!r}, which Isotron does not support."
            for key, value in values.items()
            if value and key not in _UNDERSTOOD
        ]
        if (start := values.get("init_lora_weights", True)) not in _STARTS_THAT_KEEP_THE_BASE:
            problems.append(f"init_lora_weights is {start!r}, which changes the base model too.")
        parameters = values.get("target_parameters") or []
        if not isinstance(parameters, list) or not all(_PARAMETERS.fullmatch(str(each)) for each in parameters):
            problems.append(f"target_parameters is {parameters!r}, but may name only experts and their routers.")
        patterns = values.get("alpha_pattern") or {}
        alphas = [values.get("lora_alpha"), *(patterns.values() if isinstance(patterns, dict) else [None])]
        if not all(isinstance(alpha, int | float) and alpha > 0 for alpha in alphas):
            problems.append("lora_alpha, and each value of alpha_pattern, should be a number above 0.")
        raise_problems(f"{path} has unsupported settings. Merge the adapters with peft's merge_and_unload", problems)
        return cls(values)

    def targets_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{each}") for each in self.values.get("target_parameters") or ())

    def saves_copy_of(self, name: str) -> bool:
        """Tell whether the weight of that name belongs to one of the `modules_to_save`."""
        return any(f"{each}." in name for each in self.values.get("modules_to_save") or ())

    def scale(self, module: str, rank: int) -> float:
        """Compute the scale of the module, or the targeted parameter, with that name in transformers."""
        patterns = self.values.get("alpha_pattern") or {}
        try:
            own = [
                alpha
                for pattern, alpha in patterns.items()
                if regex.fullmatch(rf"(.*\.)?({pattern})", module, timeout=_PATTERN_SECONDS)
            ]
        except TimeoutError as error:
            raise IsotronError(
                f"A key of the adapters' alpha_pattern takes more than the limit of {_PATTERN_SECONDS} s to match."
            ) from error
        except regex.error as error:
            raise IsotronError(f"A key of the adapters' alpha_pattern is no regular expression: {error}.") from error
        alpha = own[0] if own else self.values["lora_alpha"]
        return alpha / (math.sqrt(rank) if self.values.get("use_rslora") else rank)
