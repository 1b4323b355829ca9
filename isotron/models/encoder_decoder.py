"""Encoder-decoder models, such as T5."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from isotron.configs.generation import parse_generation
from isotron.data.records.record import as_text, errors_at
from isotron.data.samples import FILLER
from isotron.data.text.piece import Piece
from isotron.generation.sampling import Generation
from isotron.models.base import MegatronModel
from isotron.models.record_prompts import prompt_tokens, source_prompt, templated_prompt
from isotron.specs.inputs import padded_samples, require_list
from isotron.specs.kinds import EncoderDecoderSpec


class MegatronLMEncoderDecoderModel(MegatronModel):
    """An encoder, and a decoder that attends to it."""

    _spec_class = EncoderDecoderSpec

    def forward(self, input_ids: Tensor, decoder_input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Return logits, `[batch, target sequence, vocabulary]`. `attention_mask` is 0 at the source's padding."""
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
        """Generate a target for each text, or each dict of the template's inputs. Results omit the source."""
        config = parse_generation(length_params, sampling_params)
        prompts = []
        for number, given in enumerate(require_list(inputs, "texts")):
            with errors_at(f"Prompt {number}"):
                context = self._spec.data_context
                templated = templated_prompt(given, context)
                ids, _ = templated or prompt_tokens([Piece(as_text(given, "it"), is_input=True)], context)
            prompts.append(source_prompt(ids, "", self._spec, config.add_BOS))
        return Generation(self._runtime.engine, self.tokenizer, config).run(prompts)


class MegatronT5Model(MegatronLMEncoderDecoderModel):
    """T5, Flan-T5, or a shape of your own. It is pretrained by span corruption."""
