"""NeVA: a GPT that sees pictures through a vision tower and a projector."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image
from torch import Tensor

from isotron.configs.architecture import GPTArchitecture, conflicts
from isotron.configs.data import Split
from isotron.configs.generation import parse_generation
from isotron.configs.job import BAD_CONFIG
from isotron.configs.vision import MultimodalConfig, NevaArchitecture, NevaData, NevaOptions, VisionArchitecture
from isotron.convert.source import Source, open_source
from isotron.data.encoding import Piece
from isotron.data.images import ImageFolder, as_rgb
from isotron.data.messages import read_messages
from isotron.data.multimodal import PLACEHOLDER, PictureChatEncoder, load_picture_chats
from isotron.data.records import BadRecordError, Record
from isotron.data.samples import IMAGE_TOKEN, Mixture
from isotron.data.tokenizer import HUB_SCHEME
from isotron.engine.layers import Stage
from isotron.engine.networks.neva import NevaNetwork
from isotron.errors import IsotronError, raise_problems
from isotron.models.base import MegatronModel
from isotron.models.blueprint import Blueprint
from isotron.models.generation import Generation, Prompt
from isotron.models.inputs import as_records, blaming, padded_samples, prompt_sample


class NevaBlueprint(Blueprint[NevaArchitecture]):
    kind = "neva"

    @classmethod
    def recipe(cls, values: Mapping[str, Any]) -> str:
        return "neva_sft"

    def default_shape(self) -> dict[str, Any]:
        shape = asdict(self._language.architecture) if self._language else super().default_shape()
        is_clip = self.config.architecture.get("vision", {}).get("model_type") == "clip_vision_model"
        return shape | {
            "vision": asdict(self._tower.architecture) if self._tower else {"class_token_length": int(is_clip)}
        }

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
        if data.conv_template is None and architecture.conv_template == "plain" and self._trains_language:
            habits["conv_template"] = "auto"  # The first stage's template would drop every question.
        habits |= _given(projector=parts.mm_mlp_adapter_type)
        return replace(architecture, vision=replace(architecture.vision, **features), **habits)

    def source_of(self, name: str) -> Source[Any] | None:
        if self.source or name.startswith("projector."):
            return self.source
        return self._tower if name.startswith("vision_tower.") else self._language

    def load_split(self, split: Split) -> Mixture:
        assert isinstance(self.config.data, NevaData)
        return load_picture_chats(self.config.data, split, self.architecture, self.data_context, self._trains_language)

    def record_encoder(self, prompt_template: str | None) -> PictureChatEncoder:
        data = self.config.data
        assert isinstance(data, NevaData)
        if prompt_template is not None:
            raise IsotronError("NeVA scores conversations, and has no use for a prompt_template.")
        context = replace(self.data_context, fields=(), flags=())
        data = replace(data, on_overlong="truncate", max_seq_length=data.max_seq_length or context.positions)
        images = ImageFolder(Path(data.image_folder or "").expanduser())
        return PictureChatEncoder(data, self.architecture, context, images)

    def warnings(self) -> Iterable[str]:
        for part, name in ((self._language, "llm"), (self._tower, "vision_encoder")):
            if self.config.options.bring_a_shape and part is None:
                yield f"model.mm_cfg.{name}.from_pretrained is null, so that part is small and random."

    def build_chunk(self, stage: Stage) -> NevaNetwork:
        return NevaNetwork(self.architecture, stage, self._parts.llm.freeze, self._parts.vision_encoder.freeze)

    @property
    def _parts(self) -> MultimodalConfig:
        assert isinstance(self.config.options, NevaOptions)
        return self.config.options.mm_cfg

    @property
    def _trains_language(self) -> bool:
        return not self._parts.llm.freeze or self.config.peft.lora is not None

    @cached_property
    def _language(self) -> Source[GPTArchitecture] | None:
        name = self._parts.llm.from_pretrained
        return open_source(name, "gpt", GPTArchitecture, "model.mm_cfg.llm.from_pretrained") if name else None

    @cached_property
    def _tower(self) -> Source[VisionArchitecture] | None:
        name, key = self._parts.vision_encoder.from_pretrained, "model.mm_cfg.vision_encoder.from_pretrained"
        if name and re.fullmatch(r"\w[\w-]*/\w[\w.-]*", name) and not Path(name).parent.exists():
            name = HUB_SCHEME + name  # As NeMo's files have it.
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
        return self._engine.logits(samples)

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
        encoder, prompts = self._blueprint.record_encoder(None), []
        assert isinstance(encoder, PictureChatEncoder)
        for record in as_records(input_prompts):
            with blaming(record.origin):
                prompts.append(self._prompt(record, encoder, config.add_BOS))
        results = Generation(self._engine, self.tokenizer, self._blueprint.architecture, config).run(prompts)
        return [
            {key: values and values[i : i + 1] for key, values in results.items()}
            | {"clean_text": results["sentences"][i], "clean_response": results["completions"][i].strip()}
            for i in range(len(prompts))
        ]

    def _prompt(self, record: Record, encoder: PictureChatEncoder, add_bos: bool | None) -> Prompt:
        given, images = record.require("prompt", "generate"), record.get("image")
        if unknown := sorted(record.fields.keys() - {"prompt", "image"}):
            raise BadRecordError(f"it has the key {unknown[0]!r}, but generate reads only prompt and image.")
        images = list(images) if isinstance(images, list | tuple) else [] if images is None else [images]
        if not all(isinstance(each, Image | str | Path) for each in images):
            raise BadRecordError("an image should be a path or a PIL image.")
        messages = read_messages(given if isinstance(given, list) else [{"role": "user", "content": given}], "prompt")
        if not any(PLACEHOLDER in message["content"] for message in messages):
            question = next((message for message in messages if message["role"] == "user"), messages[0])
            question["content"] = f"{PLACEHOLDER}\n" * len(images) + question["content"]
        text = encoder.chat.prompt(messages)
        pieces = encoder.expand(Piece(text), len(images))
        ids = [token for piece in pieces for token in piece.ids or self.tokenizer.text_to_ids(piece.text)]
        opened = [as_rgb(each) if isinstance(each, Image) else encoder.images.open(str(each)) for each in images]
        sample = replace(
            prompt_sample(ids, self.tokenizer, add_bos), images=[partial(encoder.pixels, each) for each in opened]
        )
        return Prompt(sample, text, encoder.chat.end_marker)
