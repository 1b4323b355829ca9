"""NeVA: a GPT that sees images through a vision tower and a projector."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from isotron.configs.generation import parse_generation
from isotron.data.records.record import errors_at
from isotron.data.samples import IMAGE_TOKEN
from isotron.errors import IsotronError
from isotron.generation.sampling import Generation
from isotron.models.base import MegatronModel
from isotron.models.record_prompts import image_prompt
from isotron.specs.inputs import as_records, padded_samples
from isotron.specs.kinds import NevaSpec
from isotron.tasks.image_chat import ImageChatFormatter


class MegatronNevaModel(MegatronModel):
    """A vision-language model: transformers' LLaVA, or a CLIP or SigLIP tower joined to any GPT."""

    _spec_class = NevaSpec

    def forward(
        self, input_ids: Tensor, pixel_values: Tensor | None = None, image_mask: Tensor | None = None
    ) -> Tensor:
        """Return logits, `[batch, sequence, vocabulary]`. The images' features go where `image_mask` is set."""
        architecture = self._spec.architecture
        samples = padded_samples(input_ids, None, architecture)
        pixels = [] if pixel_values is None else list(pixel_values.float().cpu().numpy())
        if pixels and pixels[0].shape != (shape := (3, architecture.vision.image_size, architecture.vision.image_size)):
            raise IsotronError(f"Each image should have shape {shape}, not {pixels[0].shape}.")
        is_image = np.zeros(input_ids.shape, bool) if image_mask is None else image_mask.bool().cpu().numpy()
        if is_image.sum() != (needed := len(pixels) * architecture.vision.num_tokens):
            raise IsotronError(f"{len(pixels)} images take {needed} positions, but image_mask has {is_image.sum()}.")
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
        formatter = self._spec.task.scoring_formatter(None, self._spec.data_context.without_fields())
        prompts = []
        assert isinstance(formatter, ImageChatFormatter)
        for record in as_records(input_prompts):
            with errors_at(record.origin):
                prompts.append(image_prompt(record, formatter, config.add_BOS))
        results = Generation(self._runtime.engine, self.tokenizer, config).run(prompts)
        return [
            {key: values and values[i : i + 1] for key, values in results.items()}
            | {"clean_text": results["sentences"][i], "clean_response": results["completions"][i].strip()}
            for i in range(len(prompts))
        ]
