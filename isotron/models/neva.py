"""NeVA: a GPT that sees pictures through a vision tower and a projector."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from torch import Tensor

from isotron.configs.architecture import GPTArchitecture, conflicts
from isotron.configs.data import Split
from isotron.configs.job import BAD_CONFIG
from isotron.configs.vision import MultimodalConfig, NevaArchitecture, NevaData, NevaOptions, VisionArchitecture
from isotron.convert.source import Source, open_source
from isotron.data.multimodal import load_picture_chats
from isotron.data.samples import IMAGE_TOKEN, Mixture
from isotron.engine.layers import Stage
from isotron.engine.networks.neva import NevaNetwork
from isotron.errors import IsotronError, raise_problems
from isotron.models.base import MegatronModel
from isotron.models.blueprint import Blueprint
from isotron.models.inputs import padded_samples


class NevaBlueprint(Blueprint[NevaArchitecture]):
    kind = "neva"

    @classmethod
    def recipe(cls, values: Mapping[str, Any]) -> str:
        return "neva_sft"

    def default_shape(self) -> dict[str, Any]:
        shape = asdict(self._language.architecture) if self._language else super().default_shape()
        return shape | ({"vision": asdict(self._tower.architecture)} if self._tower else {})

    def adapted(self, architecture: NevaArchitecture) -> NevaArchitecture:
        parts, tower, data = self._parts, self._parts.vision_encoder, self.config.data
        assert isinstance(data, NevaData)
        problems, requested = list[str](), dict(self.config.architecture)
        if self.source and self.config.options.bring_a_shape:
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
        habits = _given(conv_template=data.conv_template, image_aspect_ratio=data.image_aspect_ratio)
        habits |= _given(projector=parts.mm_mlp_adapter_type)
        return replace(architecture, vision=replace(architecture.vision, **features), **habits)

    def source_of(self, name: str) -> Source[Any] | None:
        if self.source or name.startswith("projector."):
            return self.source
        return self._tower if name.startswith("vision_tower.") else self._language

    def load_split(self, split: Split) -> Mixture:
        assert isinstance(self.config.data, NevaData)
        return load_picture_chats(self.config.data, split, self.architecture, self.data_context)

    def build_chunk(self, stage: Stage) -> NevaNetwork:
        return NevaNetwork(self.architecture, stage, self._parts.llm.freeze, self._parts.vision_encoder.freeze)

    @property
    def _parts(self) -> MultimodalConfig:
        assert isinstance(self.config.options, NevaOptions)
        return self.config.options.mm_cfg

    @cached_property
    def _language(self) -> Source[GPTArchitecture] | None:
        name = self._parts.llm.from_pretrained
        return open_source(name, "gpt", GPTArchitecture, "model.mm_cfg.llm.from_pretrained") if name else None

    @cached_property
    def _tower(self) -> Source[VisionArchitecture] | None:
        name, key = self._parts.vision_encoder.from_pretrained, "model.mm_cfg.vision_encoder.from_pretrained"
        return open_source(name, "vision", VisionArchitecture, key) if name else None


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


class MegatronNevaModel(MegatronModel):
    """transformers' LLaVA, or a CLIP or SigLIP tower joined to any GPT."""

    _blueprint_class = NevaBlueprint

    def forward(
        self, input_ids: Tensor, pixel_values: Tensor | None = None, image_mask: Tensor | None = None
    ) -> Tensor:
        """The logits, `[batch, sequence, vocabulary]`. The pictures' features go where `image_mask` is set."""
        architecture = self._blueprint.architecture
        samples = padded_samples(input_ids, None, architecture)
        pixels = [] if pixel_values is None else list(pixel_values.float().cpu().numpy())
        is_image = np.zeros(input_ids.shape, bool) if image_mask is None else image_mask.bool().cpu().numpy()
        if is_image.sum() != (needed := len(pixels) * architecture.vision.num_tokens):
            raise IsotronError(f"{len(pixels)} pictures take {needed} positions, but image_mask has {is_image.sum()}.")
        samples = [
            replace(sample, tokens=np.where(mask, IMAGE_TOKEN, sample.tokens))
            for sample, mask in zip(samples, is_image, strict=True)
        ]
        samples[0] = replace(samples[0], images=[partial(np.asarray, each) for each in pixels])
        return self._engine.logits(samples)
