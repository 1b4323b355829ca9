"""The rules for both ends of a GPT: its embeddings, and an output layer or a reward head."""

from typing import Any

from isotron.configs.architecture import GPTArchitecture
from isotron.convert.hf.tables import ConfigRule, Fields, TensorRule, joined, module_rules, renamed_keys


def config_rule(prefix: str, language_head: str = "ForCausalLM") -> ConfigRule:
    """Make the rule for a family whose class names start with `prefix`."""

    def write(architecture: GPTArchitecture) -> dict[str, Any]:
        if architecture.reward_head:
            labels = {"id2label": {"0": "reward"}, "label2id": {"reward": 0}}
            return {"architectures": [f"{prefix}ForSequenceClassification"], **labels}
        return {"architectures": [prefix + language_head]}

    names = renamed_keys(vocab_size="vocab_size", share_embeddings_and_output_weights="tie_word_embeddings")
    return joined(names, ConfigRule(read_head, write))


def read_head(fields: Fields) -> dict[str, Any]:
    # No config declares this field, but it makes any of transformers' decoders attend in both directions.
    fields.require("is_causal", fields.get("is_causal", None) is not False, "causal attention")
    if not any(name.endswith("ForSequenceClassification") for name in fields["architectures"] or ()):
        return {}
    fields.require("num_labels", fields["num_labels"] == 1, "a classifier with one output, as a reward model")
    return reward_keys(fields.config)


def reward_keys(config: Any) -> dict[str, Any]:
    """Return the keys that make a reward model read its reward where transformers does with this config."""
    return {
        "reward_head": True,
        "share_embeddings_and_output_weights": True,
        "reward_position": "end_of_text",
        "reward_pad_token_id": config.get_text_config().pad_token_id,
    }


def rules(architecture: GPTArchitecture, embeddings: str, output_layer: str = "lm_head") -> dict[str, TensorRule]:
    rules = module_rules("embedding.word_embeddings", embeddings, bias=False)
    if architecture.reward_head:
        rules |= module_rules("reward_head", "score", bias=False)
    elif not architecture.share_embeddings_and_output_weights:
        rules |= module_rules("output_layer", output_layer, bias=False)
    return rules
