"""Mixtures of experts. Files on the Hub have separate tensors for each expert, which transformers 5 stacks."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from isotron.configs.architecture import GPTArchitecture, LayerSettings
from isotron.configs.limits import MAX_EXPERTS, require_at_most
from isotron.convert.hf.architectures.shared import llama_like, rope
from isotron.convert.hf.tables import ConfigRule, Family, Fields, TensorRule, joined, module_rules, renamed_keys
from isotron.convert.lazy import LazyTensor


@dataclass(frozen=True)
class ExpertNames:
    """A family's names for the block that holds the experts, and for each expert's projections."""

    block: str
    gate: str
    up: str
    down: str

    def layer_rules(self, architecture: GPTArchitecture, layer: LayerSettings) -> dict[str, TensorRule]:
        if not layer.has_experts:
            return llama_like.dense_layer_rules(architecture, layer)
        return {
            **llama_like.norm_rules(architecture),
            **llama_like.attention_rules(architecture),
            **module_rules("mlp.router", f"{self.block}.gate", bias=False),
            "mlp.experts.linear_fc1.weight": self._stacked(architecture, self.gate, self.up),
            "mlp.experts.linear_fc2.weight": self._stacked(architecture, self.down),
        }

    def _stacked(self, architecture: GPTArchitecture, *projections: str) -> TensorRule:
        count = architecture.num_moe_experts
        assert count is not None
        sources = [f"{self.block}.experts.{index}.{name}.weight" for index in range(count) for name in projections]
        return TensorRule(sources, experts=count)

    def unfuse(self, name: str, tensor: LazyTensor) -> Mapping[str, LazyTensor]:
        """Split a stack of all experts into each expert's projections. Any other tensor is returned as it is."""
        module, _, last = name.rpartition(".")
        projections = {"gate_up_proj": (self.gate, self.up), "down_proj": (self.down,)}.get(last)
        if projections is None or len(tensor.shape) != 3 or tensor.shape[1] % len(projections):
            return {name: tensor}
        count = tensor.shape[0]
        require_at_most(count, MAX_EXPERTS, f"The number of experts in {name}")
        sources = [f"{module}.{index}.{each}.weight" for index in range(count) for each in projections]
        return dict(zip(sources, TensorRule(sources, experts=count).split(tensor), strict=True))

    def family(self, prefix: str, *keys: ConfigRule, layer_rules: llama_like.LayerRules | None = None) -> Family:
        """Describe a family of Llama's blocks with experts under these names."""
        inert = ["router_aux_loss_coef"]  # The recipe sets the weight of the balancing loss.
        keys = (llama_like.BLOCK, rope.WHOLE, renamed_keys(moe_router_topk="num_experts_per_tok"), *keys)
        family = llama_like.family(prefix, *keys, inert_fields=inert, layer_rules=layer_rules or self.layer_rules)
        return replace(family, has_experts=True, unfuse=self.unfuse)


QWEN_NAMES = ExpertNames("mlp", gate="gate_proj", up="up_proj", down="down_proj")


def _read_qwen(fields: Fields) -> dict[str, Any]:
    fields.read.add("num_local_experts")  # Another name for num_experts.
    step = fields["decoder_sparse_step"]
    dense = fields["mlp_only_layers"]
    layers = range(fields["num_hidden_layers"])
    marks = [int(step > 0 and (index + 1) % step == 0 and index not in dense) for index in layers]
    fields.require("decoder_sparse_step", any(marks), "a step that, with mlp_only_layers, gives some layer experts")
    return {"moe_layer_freq": marks, "moe_router_pre_softmax": not fields["norm_topk_prob"]}


def _write_qwen(architecture: GPTArchitecture) -> dict[str, Any]:
    return {
        "decoder_sparse_step": 1,
        "mlp_only_layers": [index for index, layer in enumerate(architecture.layers) if not layer.has_experts],
        "norm_topk_prob": not architecture.moe_router_pre_softmax,
    }


QWEN_KEYS = joined(
    renamed_keys(num_moe_experts="num_experts", moe_ffn_hidden_size="moe_intermediate_size"),
    ConfigRule(_read_qwen, _write_qwen),
)
