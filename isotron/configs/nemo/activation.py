"""NeMo's fused kernels compute the tanh form of GELU, so the keys that turn them on also choose the activation."""

from collections.abc import Iterator
from typing import Any

from isotron.configs.architecture import TANH_FORMS
from isotron.configs.section import flatten


def apply_fusion(values: dict[str, Any], recipe: str) -> None:
    """Takes each such key out of the config where it decides. Those that stay have no effect."""
    model = values.get("model")
    if not isinstance(model, dict) or _is_pretrained(values):  # A pretrained model brings its activation.
        return
    is_bert = recipe.startswith("bert")
    key = "bias_gelu_fusion" if is_bert and not model.get("mcore_bert") else "bias_activation_fusion"
    for stack in _stacks(model, recipe):
        activation = str(stack.get("activation") or "gelu").removeprefix("fast-")
        if activation in TANH_FORMS and isinstance(stack.get(key), bool) and stack.pop(key):
            stack["activation"] = TANH_FORMS[activation]
            if is_bert and model.get("lm_head_activation") is None:
                model["lm_head_activation"] = "gelu"  # NeMo never fuses the head's.


def _stacks(model: dict[str, Any], recipe: str) -> Iterator[dict[str, Any]]:
    stacks = [model.get("encoder"), model.get("decoder")] if recipe.startswith("t5") else [model]
    return (stack for stack in stacks if isinstance(stack, dict))


def _is_pretrained(values: dict[str, Any]) -> bool:
    keys = flatten(values)
    return any(map(keys.get, ("restore_from_path", "model.restore_from_path", "model.mm_cfg.llm.from_pretrained")))
