"""Reads an archive's model_config.yaml as one of our architectures. Absent keys mean what they mean in NeMo."""

from collections.abc import Iterator, Mapping
from typing import Any

from isotron.configs.limits import require_at_most
from isotron.configs.nemo.conversions import llama3_rope_scaling
from isotron.configs.nemo.keys import LAYER_SPECS
from isotron.configs.nemo.translation import TANH_FORMS
from isotron.errors import IsotronError

_KINDS = {
    **dict.fromkeys(("MegatronGPTModel", "MegatronGPTSFTModel", "MegatronGPTLoRAModel"), "gpt"),
    **dict.fromkeys(("GPTSFTModel", "MegatronGPTDPOModel", "MegatronGPTActorModel"), "gpt"),  # NeMo-Aligner's.
    "MegatronBertModel": "bert",
    **dict.fromkeys(("MegatronT5Model", "MegatronT5SFTModel", "MegatronT5FinetuneModel"), "t5"),
    **dict.fromkeys(("MegatronT5GLUEModel", "MegatronT0Model", "MegatronLMEncoderDecoderModel"), "t5"),
    "MegatronNevaModel": "neva",
}
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "num_moe_experts": (1, 0),
    "attention_type": ("multihead",),
    **dict.fromkeys(("arch", "encoder_arch", "decoder_arch"), ("transformer",)),
    **dict.fromkeys(("headscale", "rotary_interleaved", "apply_embedding_scaling", "multi_latent_attention"), (False,)),
    **dict.fromkeys(("mcore_customization_config", "hiddens"), ({},)),
    **dict.fromkeys(("softmax_scale", "hybrid_override_pattern"), (None,)),
}
"""Keys that change what any stack computes, with the values that Isotron supports."""
_RELATIVE_KEYS = ("relative_attention_num_buckets", "relative_attention_max_distance")


class KeyGroup:
    """A group of NeMo's keys that collects the unsupported values."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "", problems: list[str] | None = None) -> None:
        self.values = values
        self.prefix = prefix
        self.problems = [] if problems is None else problems

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def required(self, key: str) -> Any:
        if self.get(key) is None:
            self.problems.append(f"{self.prefix}{key} is missing.")
        return self.get(key)

    def count(self, key: str, default: int, limit: int) -> int:
        value = self.get(key, default)
        if type(value) is not int or value < default:
            raise IsotronError(f"The archive's {self.prefix}{key} is {value!r}, but should be {default} or more.")
        require_at_most(value, limit, f"The archive's {self.prefix}{key}")
        return value

    def group(self, key: str) -> "KeyGroup":
        values = self.get(key, {})
        if not isinstance(values, Mapping):
            raise IsotronError(f"The archive's {self.prefix}{key} is {values!r}, but should be a group of keys.")
        return KeyGroup(values, f"{self.prefix}{key}.", self.problems)

    def only(self, key: str, *supported: Any) -> None:
        """Require one of the `supported` values. The first of them is the key's default."""
        if (value := self.get(key, supported[0])) not in supported:
            self.refuse(key, f"is {value!r}, but Isotron supports only {' or '.join(map(repr, supported))}")

    def refuse(self, key: str, reason: str) -> None:
        if (problem := f"{self.prefix}{key} {reason}.") not in self.problems:
            self.problems.append(problem)


class NemoConfig(KeyGroup):
    def __init__(self, values: Mapping[str, Any], name: str) -> None:
        super().__init__(values)
        target = str(self.get("target", "")).rpartition(".")[2]
        if target not in _KINDS:
            raise IsotronError(
                f"{name} has the target {self.get('target')!r}. Isotron opens Megatron's GPT, BERT, T5 and NeVA."
            )
        self.kind = _KINDS[target]
        self.is_mcore = bool(self.get(f"mcore_{'gpt' if self.kind == 'neva' else self.kind}"))

    def stacks(self) -> dict[str, KeyGroup]:
        """Return each stack's keys, under the name that its weights have in Isotron."""
        if self.kind != "t5":
            return {"encoder" if self.kind == "bert" else "decoder": self}
        if not self.get("encoder") or not self.get("decoder"):
            # Old configs have one section for both, and another name for one key.
            fusion = self.get("bias_gelu_fusion", self.get("bias_activation_fusion"))
            shared = KeyGroup({**self.values, "bias_activation_fusion": fusion}, "", self.problems)
            return {"encoder": shared, "decoder": shared}
        encoder = self.group("encoder")
        decoder = self.group("decoder")
        if self.is_mcore:  # NeMo builds both stacks from the encoder's keys.
            decoder = KeyGroup(
                {**encoder.values, "num_layers": decoder.get("num_layers")}, encoder.prefix, self.problems
            )
        return {"encoder": encoder, "decoder": decoder}

    def architecture(self) -> dict[str, Any]:
        """Translate to our architecture keys, except those that the weights, the tokenizer or the tower decide."""
        for keys in (self, *self.stacks().values()):
            for key, supported in _SUPPORTED.items():
                keys.only(key, *supported)
        self.group("peft").only("peft_scheme", "none", "lora")
        read = {"gpt": self._gpt, "neva": self._neva, "bert": self._bert, "t5": self._t5}[self.kind]
        return _given({"max_position_embeddings": self.get("max_position_embeddings"), **read()})

    def _gpt(self) -> dict[str, Any]:
        self.only("transformer_block_type", "pre_ln")
        values = self._stack(self) | self._positions()
        values["share_embeddings_and_output_weights"] = self.get("share_embeddings_and_output_weights", True)
        if not self.is_mcore:
            self.only("normalize_attention_scores", True)
            return values
        self.only("name", *LAYER_SPECS)
        match self.get("window_size"):
            case None:
                pass
            case [int(before), 0]:
                values["window_size"] = before + 1  # Ours counts the token itself.
            case other:
                self.refuse("window_size", f"is {other!r}, but should be a number of tokens and 0")
        return values | {"qkv_bias": self.get("qkv_bias", False), "qk_layernorm": self.get("qk_layernorm", False)}

    def _positions(self) -> dict[str, Any]:
        self.only("position_embedding_type", "learned_absolute", "rope")
        if self.get("position_embedding_type") != "rope":
            return {}
        scalings = list(self._rope_scalings())
        if len(scalings) > 1:
            self.refuse("scale_positional_embedding", "cannot be combined with seq_len_interpolation_factor")
        return {
            "position_embedding_type": "rope",
            "rotary_base": self.get("rotary_base"),
            "rotary_percentage": self.get("rotary_percentage"),
            "rope_scaling": next(iter(scalings), None),
        }

    def _rope_scalings(self) -> Iterator[dict[str, Any]]:
        if (factor := self.get("seq_len_interpolation_factor", 1)) != 1:
            yield {"rope_type": "linear", "factor": factor}
        if self.is_mcore and self.get("scale_positional_embedding"):
            yield llama3_rope_scaling(self.values)

    def _neva(self) -> dict[str, Any]:
        parts = self.group("mm_cfg")
        data = self.group("data")
        parts.only("use_im_start_end", False)
        parts.only("use_lita", False)
        parts.only("mm_mlp_adapter_type", "linear", "mlp2x_gelu")
        parts.group("vision_encoder").only("from_hf", True)
        parts.group("vision_encoder").required("from_pretrained")
        data.only("media_type", "image")
        data.only("conv_template", "nvgpt", "plain", "v1", "llama_2")
        data.only("image_aspect_ratio", "square", "pad")
        return self._gpt() | {
            "projector": parts.get("mm_mlp_adapter_type"),
            "conv_template": data.get("conv_template", "nvgpt"),
            "image_aspect_ratio": data.get("image_aspect_ratio"),
        }

    def _bert(self) -> dict[str, Any]:
        self.only("position_embedding_type", "learned_absolute")
        self.only("transformer_block_type", "pre_ln", "post_ln")
        self.only("add_lm_head", True)
        keys: KeyGroup = self
        if not self.is_mcore:  # The legacy BERT reads none of these three.
            fixed = {"activation": "gelu", "bias": True, "bias_activation_fusion": self.get("bias_gelu_fusion")}
            keys = KeyGroup({**self.values, **fixed}, "", self.problems)
        values = self._stack(keys)
        return values | {
            "transformer_block_type": self.get("transformer_block_type"),
            "share_embeddings_and_output_weights": self.get("share_embeddings_and_output_weights", True),
            "lm_head_activation": None if values["activation"] == "gelu" else "gelu",
        }

    def _t5(self) -> dict[str, Any]:
        self.only("share_token_embeddings", True)
        values = {"share_decoder_tokens_head_embeddings": self.get("share_decoder_tokens_head_embeddings", True)}
        for name, keys in self.stacks().items():
            keys.only("transformer_block_type", "pre_ln")
            keys.only("position_embedding_type", "learned_absolute", *([] if self.is_mcore else ["relative"]))
            positions = keys.get("position_embedding_type", "learned_absolute")
            is_normalized = self.is_mcore or keys.get("normalize_attention_scores", True)
            if not is_normalized and keys.get("apply_query_key_layer_scaling", True):
                # NeMo would multiply each layer's scores by the layer's number, and never divide.
                keys.refuse("apply_query_key_layer_scaling", "must be false without normalize_attention_scores")
            stack = {"position_embedding_type": positions, "normalize_attention_scores": is_normalized}
            if positions == "relative":
                stack |= {key: keys.get(key) for key in _RELATIVE_KEYS}
                if name == "decoder":
                    keys.only("relative_position_bias_self_attention_only", True)
            values[name] = _given(self._stack(keys) | stack)
        return values

    def _stack(self, keys: KeyGroup) -> dict[str, Any]:
        normalization = str(keys.get("normalization", "layernorm")).lower()
        return {
            **{key: keys.required(key) for key in ("num_layers", "hidden_size", "num_attention_heads")},
            **{key: keys.get(key) for key in ("ffn_hidden_size", "kv_channels", "num_query_groups")},
            "layernorm_epsilon": keys.get("layernorm_epsilon"),
            "normalization": normalization.removesuffix("1p"),
            "bias": keys.get("bias", True),
            "activation": self._activation(keys),
        }

    def _activation(self, keys: KeyGroup) -> str:
        name = str(keys.get("activation", "gelu")).removeprefix("fast-")
        # The fused kernels compute GELU's tanh form. The legacy ones cannot run without a bias.
        is_fused = keys.get("bias_activation_fusion", True) and (self.is_mcore or keys.get("bias", True))
        if keys.get("openai_gelu"):
            return "geglu-tanh" if name.endswith("glu") else "gelu-tanh"
        if is_fused and name not in TANH_FORMS and not self.is_mcore:
            keys.refuse("bias_activation_fusion", f"is on, with which a legacy model does not compute {name}")
        return TANH_FORMS.get(name, name) if is_fused else name


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
