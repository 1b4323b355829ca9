"""Encoder-decoder models, and T5 among them."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from isotron.configs.architecture import EncoderDecoderArchitecture
from isotron.configs.data import RecordData, SpanCorruptionData, Split, names_a_corpus
from isotron.configs.generation import parse_generation
from isotron.data import builtin
from isotron.data.encoding import Encoder
from isotron.data.finetuning import SourceTargetEncoder
from isotron.data.pretraining import load_corpora
from isotron.data.record_sets import load_records
from isotron.data.records import as_text
from isotron.data.samples import FILLER, Mixture
from isotron.data.span_corruption import SpanCorruptionSet
from isotron.data.tokenizer import Tokenizer, set_adds_bos
from isotron.engine.layers import Stage
from isotron.engine.networks.encoder_decoder import EncoderDecoderNetwork
from isotron.models.base import MegatronModel
from isotron.models.blueprint import Blueprint
from isotron.models.generation import Generation, Prompt
from isotron.models.inputs import as_list, blaming, padded_samples, prompt_sample


class EncoderDecoderBlueprint(Blueprint[EncoderDecoderArchitecture]):
    kind = "t5"
    special_tokens: Mapping[str, str] = {"pad_token": "<pad>"}
    sentinels = 100

    @classmethod
    def recipe(cls, values: Mapping[str, Any]) -> str:
        return "t5_pretrain" if names_a_corpus(values) else "t5_sft"

    def default_shape(self) -> dict[str, Any]:
        return super().default_shape() | {"decoder_start_token_id": self.tokenizer.backend.pad_token_id}

    def load_split(self, split: Split) -> Mixture:
        data, context, start = self.config.data, self.data_context, self.architecture.decoder_start_token_id
        if isinstance(data, SpanCorruptionData):
            return load_corpora(data, split, context, lambda portion: SpanCorruptionSet(portion, data, context, start))
        assert isinstance(data, RecordData)
        return load_records(
            data, split, partial(SourceTargetEncoder, data, split, context, start), context, builtin.records
        )

    def record_encoder(self, prompt_template: str | None) -> Encoder:
        data = self.config.data if isinstance(self.config.data, RecordData) else RecordData()
        data = data.for_scoring(prompt_template, self.architecture.max_position_embeddings)
        context = replace(self.data_context, fields=(), flags=())
        return SourceTargetEncoder(data, "validation", context, self.architecture.decoder_start_token_id)

    def prompted_as_in_training(self, tokenizer: Tokenizer) -> None:
        if isinstance(self.config.data, RecordData) and self.config.data.train_ds.add_bos is not None:
            set_adds_bos(tokenizer, self.config.data.train_ds.add_bos)

    def build_chunk(self, stage: Stage) -> EncoderDecoderNetwork:
        return EncoderDecoderNetwork(self.architecture, stage)


class MegatronLMEncoderDecoderModel(MegatronModel):
    """An encoder, and a decoder that attends to it."""

    _blueprint_class = EncoderDecoderBlueprint

    def forward(self, input_ids: Tensor, decoder_input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """The logits, `[batch, target sequence, vocabulary]`. `attention_mask` is 0 at the source's padding."""
        sources = padded_samples(input_ids, attention_mask, self._blueprint.architecture)
        targets = padded_samples(decoder_input_ids, None, self._blueprint.architecture)
        pairs = zip(sources, targets, strict=True)
        return self._engine.logits([replace(to, source=of.tokens[of.segments != FILLER]) for of, to in pairs])

    def generate(
        self,
        inputs: Iterable[str],
        length_params: Mapping[str, Any] | None = None,
        sampling_params: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """The target of each source text. The results hold nothing of the source."""
        config, tokenizer = parse_generation(length_params, sampling_params), self.tokenizer
        start, prompts = np.array([self._blueprint.architecture.decoder_start_token_id]), []
        for number, given in enumerate(as_list(inputs, "texts")):
            with blaming(f"Prompt {number}"):
                ids = tokenizer.text_to_ids(as_text(given, "it")) + (
                    [] if tokenizer.eos_id is None else [tokenizer.eos_id]
                )
            source = prompt_sample(ids, tokenizer, config.add_BOS)
            prompts.append(Prompt(replace(source, tokens=start, source=source.tokens), ""))
        return Generation(self._engine, tokenizer, self._blueprint.architecture, config).run(prompts)


class MegatronT5Model(MegatronLMEncoderDecoderModel):
    """T5, Flan-T5, or a shape of your own. It is pretrained by span corruption."""
