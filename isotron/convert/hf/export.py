"""Writes a Hugging Face folder, by applying a family's rules in reverse."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from isotron.configs.architecture import BertArchitecture, EncoderDecoderArchitecture, GPTArchitecture
from isotron.configs.architecture.comparison import differences
from isotron.configs.section import parse_section
from isotron.configs.vision import NevaArchitecture
from isotron.convert.hf.architectures import FAMILIES
from isotron.convert.hf.architectures.shared import bert_like
from isotron.convert.hf.bert_export import as_in_transformers, exported_tokenizer
from isotron.convert.hf.llava_export import as_llava
from isotron.convert.hf.reward_export import reward_tokenizer, with_padding_row
from isotron.convert.hf.sentence_transformers import cross_encoder_config, write_modules
from isotron.convert.hf.tables import Family, Fields, TensorRule
from isotron.convert.hf.tokenizer_export import save_tokenizer
from isotron.convert.lazy import LazyTensor
from isotron.convert.precision import Precision, rounded
from isotron.convert.saved_model import GENERATION_FILE
from isotron.convert.tensors import write_tensors
from isotron.data.records.record import BadRecordError
from isotron.data.text.chat.masks import Chat
from isotron.data.text.tokenizer import Tokenizer, stop_ids
from isotron.errors import IsotronError


@dataclass(frozen=True)
class Exported:
    """A model to export, with its tokenizer and its precision."""

    kind: str
    architecture: Any
    weights: dict[str, LazyTensor]
    own_tokenizer: Tokenizer | None
    """None if the weights came without one."""
    generation_defaults: Mapping[str, Any]
    precision: Precision
    rounds_stochastically: bool = False

    @property
    def tokenizer(self) -> Tokenizer:
        if self.own_tokenizer is None:
            raise IsotronError("The model has no tokenizer files, which this export needs. Put them in its folder.")
        return self.own_tokenizer

    @property
    def token_ids(self) -> dict[str, Any]:
        names = [f"{role}_token_id" for role in ("bos", "eos", "pad")]
        if self.own_tokenizer is None:
            return {name: self.generation_defaults[name] for name in names if name in self.generation_defaults}
        return {name: getattr(self.tokenizer.backend, name) for name in names}

    @property
    def is_reward_model(self) -> bool:
        return self.kind == "gpt" and self.architecture.reward_head

    def tokenizer_backend(self) -> Any:
        if self.is_reward_model:
            return reward_tokenizer(self.tokenizer, self.architecture)
        if isinstance(self.architecture, BertArchitecture):
            return exported_tokenizer(self.tokenizer, self.architecture)
        return self.tokenizer.backend

    def generation_config(self) -> dict[str, Any]:
        """Build the generation config from the source's defaults. Chat end markers that are tokens become stop ids."""
        if (tokenizer := self.own_tokenizer) is None:
            return dict(self.generation_defaults)
        try:
            last_ids = [each for ids in tokenizer.texts_to_ids(Chat(tokenizer).end_markers()) for each in ids[-1:]]
        except BadRecordError:
            last_ids = []
        special = [each for each in last_ids if each in tokenizer.backend.added_tokens_decoder]
        ends = list(dict.fromkeys([*stop_ids(tokenizer), *special]))
        config = self.token_ids | dict(self.generation_defaults)
        given = self.generation_defaults.get("eos_token_id")
        if set(ends) != set(given if isinstance(given, list) else [given]):
            config["eos_token_id"] = ends or None
        if isinstance(self.architecture, EncoderDecoderArchitecture):
            config["decoder_start_token_id"] = self.architecture.decoder_start_token_id
        return config


@dataclass(frozen=True)
class ExportLayout:
    config: dict[str, Any]
    rules: dict[str, TensorRule]
    copies: Mapping[str, str]
    query_scales: dict[str, float]
    """The factor for each stack's query weights, which replaces the scaling of attention scores that T5 lacks."""

    def scaled(self, their_name: str, tensor: LazyTensor) -> LazyTensor:
        scale = self.query_scales.get(their_name.partition(".")[0])
        return tensor.times(scale) if scale and their_name.endswith("Attention.q.weight") else tensor

    def tensors(self, weights: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        tensors = {
            source: self.scaled(source, tensor)
            for name, rule in self.rules.items()
            for source, tensor in zip(rule.sources, rule.split(weights[name]), strict=True)
        }
        return {copy: tensors[name] for copy, name in self.copies.items() if name in tensors} | tensors


def write_hugging_face(folder: Path, model: Exported) -> None:
    translation = translate(model)
    config = translation.config
    tensors = translation.tensors(model.weights)
    processor: Any = model.tokenizer_backend() if model.own_tokenizer or model.is_reward_model else None
    if isinstance(model.architecture, NevaArchitecture):
        config, tensors, processor = as_llava(model.architecture, config, tensors, model.weights, model.tokenizer)
    if model.is_reward_model:
        (embeddings,) = translation.rules["embedding.word_embeddings.weight"].sources
        config, tensors = with_padding_row(config | {"pad_token_id": processor.pad_token_id}, tensors, embeddings)
    if isinstance(model.architecture, BertArchitecture) and model.architecture.head:
        config |= cross_encoder_config(model.architecture.head)
        write_modules(folder, model.architecture)
    config["dtype"] = dtype = model.precision.dtype
    exact = set(model.precision.float32_weights)
    dtypes = {source: "float32" for name, rule in translation.rules.items() if name in exact for source in rule.sources}
    tensors = {
        name: rounded(name, tensor, dtypes.get(name, dtype), model.rounds_stochastically)
        for name, tensor in tensors.items()
    }
    write_tensors(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    if processor is not None:
        save_tokenizer(processor, folder)
    if config["architectures"][0].endswith(("CausalLM", "LMHeadModel", "Generation")):
        (folder / GENERATION_FILE).write_text(json.dumps(model.generation_config(), indent=2))


def translate(model: Exported) -> ExportLayout:
    """Find the first family whose exported config imports as the same architecture. NeVA counts as its GPT."""
    if isinstance(model.architecture, NevaArchitecture):
        model = replace(model, kind="gpt", architecture=model.architecture.language)
    architecture = model.architecture
    query_scales = {}
    if isinstance(architecture, EncoderDecoderArchitecture):
        for name in ("encoder", "decoder"):
            stack = getattr(architecture, name)
            if stack.normalize_attention_scores:
                query_scales[name] = stack.kv_channels**-0.5
                changed: dict[str, Any] = {name: replace(stack, normalize_attention_scores=False)}
                architecture = replace(architecture, **changed)
    if isinstance(architecture, BertArchitecture):
        architecture = as_in_transformers(architecture)
    obstacles = {}
    for model_type, family in _candidates(model).items():
        config = {"model_type": model_type, **model.token_ids, **family.config_rule.write(architecture)}
        obstacles[model_type] = _obstacles(family, config, architecture, model.weights)
        if not obstacles[model_type]:
            rules = family.rules(architecture)
            if isinstance(architecture, BertArchitecture):
                rules = bert_like.as_exported(rules, architecture)
            return ExportLayout(config, rules, family.export_copies(config), query_scales)
    nearest = min(obstacles, key=lambda model_type: len(obstacles[model_type]))
    raise IsotronError(
        f"transformers has no architecture for this model. The nearest, {nearest}, cannot have "
        f"{', '.join(obstacles[nearest])}."
    )


def _candidates(model: Exported) -> dict[str, Family]:
    """Return the family that the model came from if that is recorded, and otherwise all that could fit."""
    families = {name: family for name, family in FAMILIES.items() if family.kind == model.kind and family.is_exportable}
    own = model.architecture.model_type
    if own in families:
        return {own: families[own]}
    has_experts = model.architecture.has_experts
    return {name: family for name, family in families.items() if family.has_experts == has_experts}


def _obstacles(
    family: Family, config: dict[str, Any], architecture: Any, weights: Mapping[str, LazyTensor]
) -> list[str]:
    """List the keys that change when `config` is imported again."""
    import transformers

    def stored() -> dict[str, LazyTensor]:
        return {rule.sources[0]: weights[name] for name, rule in family.rules(architecture).items() if name in weights}

    try:
        parsed = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(json.loads(json.dumps(config)))
    except Exception as error:  # transformers' validators raise errors of many kinds.
        return [f"these sizes ({str(error).splitlines()[-1].strip()})"]
    values = family.config_rule.read(Fields(parsed, Path(), stored))
    imported = parse_section(type(architecture), values, "model", [])
    if isinstance(architecture, GPTArchitecture):  # The exported tokenizer decides where a reward is read.
        where = {key: getattr(architecture, key) for key in ("reward_position", "reward_pad_token_id")}
        imported = replace(imported, **where)
    return differences(architecture, imported)
