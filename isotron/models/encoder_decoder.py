"""Encoder-decoder models, and T5 among them."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from isotron.configs.generation import parse_generation
from isotron.data.records.record import as_text, errors_at
from isotron.data.samples import FILLER
from isotron.data.text.piece import Piece
from isotron.generation.sampling import Generation, Prompt
from isotron.models.base import MegatronModel
from isotron.models.record_prompts import prompt_tokens, templated_prompt
from isotron.specs.inputs import as_list, padded_samples, prompt_sample
from isotron.specs.kinds import EncoderDecoderSpec


class MegatronLMEncoderDecoderModel(MegatronModel):
    """An encoder, and a decoder that attends to it."""

    _spec_class = EncoderDecoderSpec

    def forward(self, input_ids: Tensor, decoder_input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """The logits, `[batch, target sequence, vocabulary]`. `attention_mask` is 0 at the source's padding."""
        sources = padded_samples(input_ids, attention_mask, self._spec.architecture)
        targets = padded_samples(decoder_input_ids, None, self._spec.architecture)
        samples = [
            replace(target, source=source.tokens[source.segments != FILLER])
            for source, target in zip(sources, targets, strict=True)
        ]
        return self._runtime.engine.logits(samples)

    def generate(
        self,
        inputs: Iterable[str | Mapping[str, Any]],
        length_params: Mapping[str, Any] | None = None,
        sampling_params: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """The target of each text, or dict of the template's inputs. The results hold nothing of the source."""
        config = parse_generation(length_params, sampling_params)
        tokenizer = self.tokenizer
        start = np.array([self._spec.architecture.decoder_start_token_id])
        prompts = []
        for number, given in enumerate(as_list(inputs, "texts")):
            with errors_at(f"Prompt {number}"):
                context = self._spec.data_context
                templated = templated_prompt(given, context)
                ids, _ = templated or prompt_tokens([Piece(as_text(given, "it"), is_input=True)], context)
            if tokenizer.eos_id is not None:
                ids.append(tokenizer.eos_id)
            source = prompt_sample(ids, tokenizer, config.add_BOS)
            prompts.append(Prompt(replace(source, tokens=start, source=source.tokens), ""))
        return Generation(self._runtime.engine, tokenizer, self._spec.architecture, config).run(prompts)


class MegatronT5Model(MegatronLMEncoderDecoderModel):
    """T5, Flan-T5, or a shape of your own. It is pretrained by span corruption."""
