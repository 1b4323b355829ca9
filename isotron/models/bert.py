"""BERT: masked words and sentence order."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from isotron.configs.architecture import BertArchitecture, BertOptions
from isotron.configs.data import BertData, Split
from isotron.convert.source import Source
from isotron.data.pretraining import load_corpora
from isotron.data.samples import Mixture
from isotron.data.sentence_pairs import SentencePairSet
from isotron.engine.layers import Stage
from isotron.engine.networks.bert import BertNetwork
from isotron.models.base import MegatronModel
from isotron.models.blueprint import Blueprint
from isotron.models.inputs import padded_samples


class BertBlueprint(Blueprint[BertArchitecture]):
    kind = "bert"
    reports_terms = True
    special_tokens: Mapping[str, str] = {"cls_token": "[CLS]", "sep_token": "[SEP]", "mask_token": "[MASK]"}

    @classmethod
    def recipe(cls, values: Mapping[str, Any]) -> str:
        return "bert_pretrain"

    def adapted(self, architecture: BertArchitecture) -> BertArchitecture:
        assert isinstance(self.config.options, BertOptions)
        wanted = self.config.options.bert_binary_head
        return architecture if wanted is None else replace(architecture, bert_binary_head=wanted)

    def source_of(self, name: str) -> Source[BertArchitecture] | None:
        lacks_head = self.source is not None and not self.source.architecture.bert_binary_head
        return None if lacks_head and name.startswith(("pooler.", "binary_head.")) else self.source

    def load_split(self, split: Split) -> Mixture:
        data, context, with_order = self.config.data, self.data_context, self.architecture.bert_binary_head
        assert isinstance(data, BertData)
        return load_corpora(data, split, context, lambda portion: SentencePairSet(portion, data, context, with_order))

    def build_chunk(self, stage: Stage) -> BertNetwork:
        return BertNetwork(self.architecture, stage)


class MegatronBertModel(MegatronModel):
    """An encoder: transformers' BERT, or a shape of your own."""

    _blueprint_class = BertBlueprint

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, token_type_ids: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The logits of words, `[batch, sequence, vocabulary]`, and of sentence order, `[batch, 2]` or None."""
        types = torch.zeros_like(input_ids) if token_type_ids is None else token_type_ids
        samples = padded_samples(input_ids, attention_mask, self._blueprint.architecture)
        return self._engine.logits(
            [replace(sample, token_types=row) for sample, row in zip(samples, types.cpu().numpy(), strict=True)]
        )
