"""Encoder-decoder models, and T5 among them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from isotron.configs.architecture import EncoderDecoderArchitecture
from isotron.configs.data import RecordData, SpanCorruptionData, Split, names_a_corpus
from isotron.data import builtin
from isotron.data.finetuning import SourceTargetEncoder
from isotron.data.pretraining import load_corpora
from isotron.data.record_sets import load_records
from isotron.data.samples import FILLER, Mixture
from isotron.data.span_corruption import SpanCorruptionSet
from isotron.engine.layers import Stage
from isotron.engine.networks.encoder_decoder import EncoderDecoderNetwork
from isotron.models.base import MegatronModel
from isotron.models.blueprint import Blueprint
from isotron.models.inputs import padded_samples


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
        return load_records(data, split, SourceTargetEncoder(data, split, context, start), context, builtin.records)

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


class MegatronT5Model(MegatronLMEncoderDecoderModel):
    """T5, Flan-T5, or a shape of your own. It is pretrained by span corruption."""
