"""The spec of each kind of model. A network is imported only to be built, since it needs megatron-core."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from isotron.configs.architecture import BertArchitecture, EncoderDecoderArchitecture, GPTArchitecture, conflicts
from isotron.configs.corpus_data import names_a_corpus
from isotron.configs.job import BAD_CONFIG, RECIPES, Job
from isotron.configs.paths import is_on_hub
from isotron.configs.vision import MultimodalConfig, NevaArchitecture, NevaData, NevaOptions, VisionArchitecture
from isotron.convert.saved_model import LANGUAGE, TOWER, part_of
from isotron.convert.source import ModelSource, open_source
from isotron.data.text.tokenizer import HUB_SCHEME
from isotron.errors import raise_problems
from isotron.specs.base import ModelSpec
from isotron.tasks.image_chat import trains_language

if TYPE_CHECKING:
    from torch import nn

    from isotron.nn.layers import Stage


class GPTSpec(ModelSpec[GPTArchitecture]):
    kind = "gpt"
    architecture_class = GPTArchitecture

    @classmethod
    def recipe_for(cls, values: Mapping[str, Any]) -> str:
        return "gpt_pretrain" if names_a_corpus(values) else "gpt_sft"

    def build_chunk(self, stage: "Stage") -> "nn.Module":
        from isotron.nn.networks.gpt import GPTNetwork

        return GPTNetwork(self.architecture, stage, self.task.head)


class BertSpec(ModelSpec[BertArchitecture]):
    kind = "bert"
    architecture_class = BertArchitecture

    @classmethod
    def recipe_for(cls, values: Mapping[str, Any]) -> str:
        task = values.get("task")
        return f"bert_{task}" if task in ("classify", "tag", "embed") else "bert_pretrain"

    def build_chunk(self, stage: "Stage") -> "nn.Module":
        from isotron.nn.networks.bert import BertNetwork

        return BertNetwork(self.architecture, stage, self.task.head)

    def restored_architecture(self) -> BertArchitecture | None:
        """Prefer the adapters' architecture, which has their head and its labels."""
        return self.adapters.architecture if self.adapters else super().restored_architecture()


class EncoderDecoderSpec(ModelSpec[EncoderDecoderArchitecture]):
    kind = "t5"
    architecture_class = EncoderDecoderArchitecture

    @classmethod
    def recipe_for(cls, values: Mapping[str, Any]) -> str:
        return "t5_pretrain" if names_a_corpus(values) else "t5_sft"

    def default_architecture(self) -> dict[str, Any]:
        return super().default_architecture() | {"decoder_start_token_id": self.tokenizer.backend.pad_token_id}

    def build_chunk(self, stage: "Stage") -> "nn.Module":
        from isotron.nn.networks.encoder_decoder import EncoderDecoderNetwork

        return EncoderDecoderNetwork(self.architecture, stage)


class NevaSpec(ModelSpec[NevaArchitecture]):
    kind = "neva"
    architecture_class = NevaArchitecture

    @classmethod
    def recipe_for(cls, values: Mapping[str, Any]) -> str:
        return "neva_sft"

    def default_architecture(self) -> dict[str, Any]:
        language = asdict(self._language.architecture) if self._language else super().default_architecture()
        if self._tower:
            return language | {"vision": asdict(self._tower.architecture)}
        is_clip = self.config.architecture.get("vision", {}).get("model_type") == "clip_vision_model"
        return language | {"vision": {"class_token_length": int(is_clip)}}

    def with_options(self, architecture: NevaArchitecture) -> NevaArchitecture:
        parts = self._parts
        tower = parts.vision_encoder
        data = self.config.data
        assert isinstance(data, NevaData)
        problems: list[str] = []
        requested = dict(self.config.architecture)
        if self.source and self.config.options.names_pretrained_parts:
            problems.append("model.restore_from_path brings the whole model. Leave each mm_cfg from_pretrained null.")
        if self.source and parts.mm_mlp_adapter_type not in (None, architecture.projector):
            problems.append(f"model.mm_cfg.mm_mlp_adapter_type must be the restored model's, {architecture.projector}.")
        for source, keys, prefix in (
            (self._tower, requested.pop("vision", {}), "model.vision"),
            (self._language, requested, "model"),
        ):
            problems += conflicts(keys, source.architecture, prefix) if source else []
        raise_problems(BAD_CONFIG, problems)
        features = _given(select_layer=tower.vision_select_layer, class_token_length=tower.class_token_length)
        formatting = _given(conv_template=data.conv_template, image_aspect_ratio=data.image_aspect_ratio)
        if data.conv_template is None and architecture.conv_template == "plain" and trains_language(self.config):
            formatting["conv_template"] = "auto"  # The first stage's template would drop every question.
        formatting |= _given(projector=parts.mm_mlp_adapter_type)
        return replace(architecture, vision=replace(architecture.vision, **features), **formatting)

    def source_of(self, weight_name: str) -> ModelSource[Any] | None:
        return self.source or self.bases.get(part_of(weight_name))

    @property
    def bases(self) -> Mapping[str, ModelSource[Any]]:
        return super().bases or _given(**{LANGUAGE: self._language, TOWER: self._tower})

    def warnings(self) -> Iterator[str]:
        for part, name in ((self._language, "llm"), (self._tower, "vision_encoder")):
            if self.config.options.names_pretrained_parts and part is None:
                yield f"model.mm_cfg.{name}.from_pretrained is null, so that part is small and random."
        if self.new_tokens.ids and not trains_language(self.config):
            yield "The new tokens are not trained, because model.mm_cfg.llm.freeze is true."

    def build_chunk(self, stage: "Stage") -> "nn.Module":
        from isotron.nn.networks.neva import NevaNetwork

        return NevaNetwork(self.architecture, stage, self._parts.llm.freeze, self._parts.vision_encoder.freeze)

    @property
    def _parts(self) -> MultimodalConfig:
        assert isinstance(self.config.options, NevaOptions)
        return self.config.options.mm_cfg

    @cached_property
    def _language(self) -> ModelSource[GPTArchitecture] | None:
        name = self._parts.llm.from_pretrained
        return open_source(name, "gpt", GPTArchitecture, "model.mm_cfg.llm.from_pretrained") if name else None

    @cached_property
    def _tower(self) -> ModelSource[VisionArchitecture] | None:
        name = self._parts.vision_encoder.from_pretrained
        key = "model.mm_cfg.vision_encoder.from_pretrained"
        if name and is_on_hub(key, name):
            name = HUB_SCHEME + name.removeprefix(HUB_SCHEME)
        return open_source(name, "vision", VisionArchitecture, key) if name else None


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


SPECS: dict[str, type[ModelSpec[Any]]] = {spec.kind: spec for spec in (GPTSpec, BertSpec, EncoderDecoderSpec, NevaSpec)}


def job_spec(job: Job, **options: Any) -> ModelSpec[Any]:
    """Make the spec of the model that a job trains."""
    schema = RECIPES[job.recipe].schema.architecture
    return next(spec for spec in SPECS.values() if spec.architecture_class is schema)(job.model, **options)
