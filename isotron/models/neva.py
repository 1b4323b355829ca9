"""NeVA: a GPT that sees pictures through a vision tower and a projector."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image
from torch import Tensor

from isotron.configs.architecture import GPTArchitecture, conflicts
from isotron.configs.generation import parse_generation
from isotron.configs.job import BAD_CONFIG
from isotron.configs.paths import is_on_hub
from isotron.configs.vision import MultimodalConfig, NevaArchitecture, NevaData, NevaOptions, VisionArchitecture
from isotron.convert.saved_model import LANGUAGE, TOWER, part_of
from isotron.convert.source import Source, open_source
from isotron.data.records.record import BadRecordError, Record, errors_at
from isotron.data.samples import IMAGE_TOKEN
from isotron.data.text.piece import Piece
from isotron.data.text.tokenizer import HUB_SCHEME
from isotron.data.vision.images import as_rgb, picture_name
from isotron.errors import IsotronError, raise_problems
from isotron.generation.sampling import Generation, Prompt
from isotron.models.base import MegatronModel
from isotron.nn.layers import Stage
from isotron.nn.networks.neva import NevaNetwork
from isotron.specs.base import ModelSpec
from isotron.specs.inputs import as_records, conversation_to_answer, padded_samples, prompt_sample, review_prompt
from isotron.tasks.picture_chat import PictureChatEncoder, trains_language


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
        tower = self._parts.vision_encoder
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

    def source_of(self, weight_name: str) -> Source[Any] | None:
        return self.source or self.bases.get(part_of(weight_name))

    @property
    def bases(self) -> Mapping[str, Source[Any]]:
        return super().bases or _given(**{LANGUAGE: self._language, TOWER: self._tower})

    def warnings(self) -> Iterator[str]:
        for part, name in ((self._language, "llm"), (self._tower, "vision_encoder")):
            if self.config.options.names_pretrained_parts and part is None:
                yield f"model.mm_cfg.{name}.from_pretrained is null, so that part is small and random."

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
        name = self._parts.vision_encoder.from_pretrained
        key = "model.mm_cfg.vision_encoder.from_pretrained"
        if name and is_on_hub(key, name):
            name = HUB_SCHEME + name.removeprefix(HUB_SCHEME)
        return open_source(name, "vision", VisionArchitecture, key) if name else None


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


class MegatronNevaModel(MegatronModel):
    """transformers' LLaVA, or a CLIP or SigLIP tower joined to any GPT."""

    _spec_class = NevaSpec

    def forward(
        self, input_ids: Tensor, pixel_values: Tensor | None = None, image_mask: Tensor | None = None
    ) -> Tensor:
        """The logits, `[batch, sequence, vocabulary]`. The pictures' features go where `image_mask` is set."""
        architecture = self._spec.architecture
        samples = padded_samples(input_ids, None, architecture)
        pixels = [] if pixel_values is None else list(pixel_values.float().cpu().numpy())
        if pixels and pixels[0].shape != (shape := (3, architecture.vision.image_size, architecture.vision.image_size)):
            raise IsotronError(f"Each picture should have shape {shape}, not {pixels[0].shape}.")
        is_image = np.zeros(input_ids.shape, bool) if image_mask is None else image_mask.bool().cpu().numpy()
        if is_image.sum() != (needed := len(pixels) * architecture.vision.num_tokens):
            raise IsotronError(f"{len(pixels)} pictures take {needed} positions, but image_mask has {is_image.sum()}.")
        samples = [
            replace(sample, tokens=np.where(mask, IMAGE_TOKEN, sample.tokens))
            for sample, mask in zip(samples, is_image, strict=True)
        ]
        samples[0] = replace(samples[0], images=[partial(np.asarray, each) for each in pixels])
        return self._runtime.engine.logits(samples)

    def generate(
        self,
        input_prompts: Iterable[Mapping[str, Any]],
        inference_config: Mapping[str, Any] | None = None,
        length_params: Mapping[str, Any] | None = None,
        sampling_params: Mapping[str, Any] | None = None,
    ) -> list[dict[str, Any]]:
        """Answer each `prompt`, a question or a conversation, about its `image`: a path, a PIL image or a list."""
        config = parse_generation(
            (inference_config or {}).get("inference", inference_config), length_params, sampling_params
        )
        encoder = self._spec.task.scoring_encoder(None, self._spec.data_context.without_fields())
        prompts = []
        assert isinstance(encoder, PictureChatEncoder)
        for record in as_records(input_prompts):
            with errors_at(record.origin):
                prompts.append(self._prompt(record, encoder, config.add_BOS))
        results = Generation(self._runtime.engine, self.tokenizer, self._spec.architecture, config).run(prompts)
        return [
            {key: values and values[i : i + 1] for key, values in results.items()}
            | {"clean_text": results["sentences"][i], "clean_response": results["completions"][i].strip()}
            for i in range(len(prompts))
        ]

    def _prompt(self, record: Record, encoder: PictureChatEncoder, add_bos: bool | None) -> Prompt:
        conversation, images = encoder.with_pictures(conversation_to_answer(record), record)
        text = encoder.chat.prompt(conversation)
        review_prompt(record)
        special = encoder.special_tokens
        pieces = encoder.expand(Piece(text), len(images))
        ids = [token for piece in pieces for token in piece.ids or special.to_ids(piece.text)]
        if not all(isinstance(each, Image | str | Path | Mapping | bytes) for each in images):
            raise BadRecordError("an image should be a path or a PIL image.")
        opened = [
            as_rgb(each) if isinstance(each, Image) else encoder.images.open(picture_name(each)) for each in images
        ]
        sample = replace(
            prompt_sample(ids, self.tokenizer, add_bos), images=[partial(encoder.pixels, each) for each in opened]
        )
        return Prompt(sample, special.plain(text), encoder.chat.end_markers(conversation))
