"""What a GPT begins and ends with: its embeddings, and an output layer or a reward head."""

from typing import Any

from isotron.configs.architecture import GPTArchitecture
from isotron.convert.hf.tables import Fields, TensorRule, module_rules

NAMES = {"vocab_size": "vocab_size", "share_embeddings_and_output_weights": "tie_word_embeddings"}


def architecture(fields: Fields) -> dict[str, Any]:
    if not any(name.endswith("ForSequenceClassification") for name in fields["architectures"] or ()):
        return {}
    fields.require("num_labels", fields["num_labels"] == 1, "a classifier with one output, as a reward model")
    return {"reward_head": True, "share_embeddings_and_output_weights": True}


def config(architecture: GPTArchitecture, prefix: str, language_head: str = "ForCausalLM") -> dict[str, Any]:
    """`prefix` is what the names of the family's classes begin with."""
    if architecture.reward_head:
        return {"architectures": [f"{prefix}ForSequenceClassification"], "id2label": {"0": "reward"}}
    return {"architectures": [prefix + language_head]}


def rules(architecture: GPTArchitecture, embeddings: str) -> dict[str, TensorRule]:
    rules = module_rules("embedding.word_embeddings", embeddings, bias=False)
    if architecture.reward_head:
        rules |= module_rules("reward_head", "score", bias=False)
    elif not architecture.share_embeddings_and_output_weights:
        rules |= module_rules("output_layer", "lm_head", bias=False)
    return rules
