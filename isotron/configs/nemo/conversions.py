"""Works out Isotron's settings for the NeMo keys that say the same thing in another form.

Each function takes a key, its value and the whole config, and returns settings by their dotted keys.
"""

import math
from collections.abc import Mapping
from typing import Any

Keys = Mapping[str, Any]


def llama3_rope_scaling(model: Keys) -> dict[str, Any]:
    """Return the `rope_scaling` that NeMo's `scale_positional_embedding` applies. Its defaults are Llama 3.1's."""
    return {
        "rope_type": "llama3",
        "factor": model.get("scale_factor") or 8.0,
        "low_freq_factor": model.get("low_freq_factor") or 1.0,
        "high_freq_factor": model.get("high_freq_factor") or 4.0,
        "original_max_position_embeddings": model.get("old_context_len") or 8192,
    }


def scaled_rope(key: str, is_scaled: Any, keys: Keys) -> Keys:
    if not is_scaled:
        return {}
    if any(each.startswith("model.rope_scaling.") for each in keys):
        raise ValueError("model.rope_scaling is set too. Keep one of them")
    return {"model.rope_scaling": llama3_rope_scaling({each.removeprefix("model."): keys[each] for each in keys})}


def window(key: str, size: Any, keys: Keys) -> Keys:
    """NeMo counts the tokens before and after a token, with -1 for all. Isotron's one number includes the token."""
    match size:
        case [-1, 0 | -1]:
            return {key: None}
        case [int(before), 0]:
            return {key: before + 1}
        case list():
            raise ValueError("a GPT sees no later tokens. Write [tokens before, 0]")
    return {key: size}


def scaled_embeddings(key: str, is_scaled: Any, keys: Keys) -> Keys:
    if not is_scaled:
        return {}
    if not isinstance(width := keys.get("model.hidden_size"), int) or width < 1:
        raise ValueError("that needs model.hidden_size. A restored model brings its own scaling, so leave it out")
    return {"model.embedding_multiplier": math.sqrt(width)}


def recomputation(key: str, granularity: Any, keys: Keys) -> Keys:
    """Turn recomputation off if it is for a block of no layers, which is how the launcher's files say so."""
    is_off = granularity == "full" and keys.get(key.replace("granularity", "num_layers")) == 0
    return {key: None if is_off else granularity}


def recomputation_of_a_stack(key: str, granularity: Any, keys: Keys) -> Keys:
    """Apply the setting of an encoder or a decoder to both, unless it is off."""
    granularity = recomputation(key, granularity, keys)[key]
    return {"model.activations_checkpoint_granularity": granularity} if granularity else {}


def truncation_field(key: str, field: Any, keys: Keys) -> Keys:
    """NeMo reads `context` as the older name of `input`, in a template that starts with that field."""
    template = str(keys.get(key.replace("truncation_field", "prompt_template")))
    is_old_name = field == "context" and template.partition("{")[2].startswith("input}") and "{context}" not in template
    return {key: "input" if is_old_name else field}


def source_length(key: str, length: Any, keys: Keys) -> Keys:
    """NeMo keeps the end of a source that is longer than `max_src_seq_length`."""
    files = key.rpartition(".")[0]
    settings = {"max_seq_length": length, "truncation_field": "input", "truncation_method": "left"}
    return {f"{files}.{name}": value for name, value in settings.items()}
