"""BERT: masked words and sentence order."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from isotron.configs.architecture import BertArchitecture, BertOptions
from isotron.configs.data import BertData, Split
from isotron.convert.source import Source
from isotron.data.encoding import in_batches
from isotron.data.micro_batches import unweighted_batch
from isotron.data.pretraining import load_corpora
from isotron.data.records import as_text
from isotron.data.samples import LANGUAGE_MODELLING, Mixture, Sample
from isotron.data.sentence_pairs import SentencePairSet, WordMasking
from isotron.engine.layers import Stage
from isotron.engine.networks.bert import BertNetwork
from isotron.errors import IsotronError
from isotron.models.base import MegatronModel
from isotron.models.blueprint import Blueprint
from isotron.models.inputs import as_list, as_records, blaming, padded_samples
from isotron.seeding import derive_seed

_TOKENS_AT_ONCE = 4096


class BertBlueprint(Blueprint[BertArchitecture]):
    kind = "bert"
    reports_terms = True
    special_tokens: Mapping[str, str] = {"cls_token": "[CLS]", "sep_token": "[SEP]", "mask_token": "[MASK]"}

    @classmethod
    def recipe(cls, values: Mapping[str, Any]) -> str:
        return "bert_pretrain"

    def adapted(self, architecture: BertArchitecture) -> BertArchitecture:
        assert isinstance(self.config.options, BertOptions)
        if self.config.peft.lora:
            raise IsotronError("model.peft.peft_scheme=lora is for GPT, NeVA and T5. BERT is trained whole.")
        wanted = self.config.options.bert_binary_head
        return architecture if wanted is None else replace(architecture, bert_binary_head=wanted)

    def source_of(self, name: str) -> Source[BertArchitecture] | None:
        lacks_head = self.source is not None and not self.source.architecture.bert_binary_head
        return None if lacks_head and name.startswith(("pooler.", "binary_head.")) else self.source

    def warnings(self) -> Iterable[str]:
        if self.source and self.architecture.bert_binary_head and not self.source.architecture.bert_binary_head:
            yield f"{self.source.name} has no sentence head, so model.bert_binary_head adds a random one."

    def samples_of(self, records: Iterable[Mapping[str, Any]], prompt_template: str | None) -> list[Sample]:
        """Each record's `text`, with words hidden by a draw that depends on that text alone."""
        assert isinstance(self.config.data, BertData)
        if prompt_template is not None:
            raise IsotronError("BERT scores each record's text field, and has no use for a prompt_template.")
        masking, samples = WordMasking(self.config.data, self.data_context), []
        for record in as_records(records):
            with blaming(record.origin):
                text = record.text("text", "BERT")
            hidden, labels = masking(
                self.framed(text, record.origin), np.random.RandomState(derive_seed(self.config.seed, text) % 2**32)
            )
            samples.append(Sample(origin=record.origin, tokens=hidden, labels={LANGUAGE_MODELLING: labels}))
        return samples

    def framed(self, text: Any, origin: str) -> np.ndarray:
        backend, positions = self.tokenizer.backend, self.architecture.max_position_embeddings
        with blaming(origin):
            ids = [backend.cls_token_id, *self.tokenizer.text_to_ids(as_text(text, "it")), backend.sep_token_id]
        if None in ids or len(ids) > positions:
            raise IsotronError(f"{origin} needs a [CLS], a [SEP] and {len(ids)} positions. The model has {positions}.")
        self.data_context.require_in_vocabulary(0, max(ids), origin)
        return np.array(ids)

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
        if (
            types.shape != input_ids.shape
            or not 0 <= types.min() <= types.max() < self._blueprint.architecture.num_tokentypes
        ):
            raise IsotronError("token_type_ids should have the tokens' shape, and values below model.num_tokentypes.")
        return self._engine.logits(
            [replace(sample, token_types=row) for sample, row in zip(samples, types.cpu().numpy(), strict=True)]
        )

    def fill_mask(self, texts: Iterable[str], top_k: int = 5) -> list[list[list[dict[str, Any]]]]:
        """For each text, for each of its mask tokens, the likeliest `token`, `token_id` and `probability`."""
        backend, results = self.tokenizer.backend, []
        if not 1 <= top_k <= self._blueprint.architecture.vocab_size:
            raise IsotronError(f"top_k is {top_k}, but should lie between 1 and the size of the vocabulary.")
        with self._engine.inference() as network:
            for number, (tokens, hidden) in enumerate(self._hidden_states(network, texts)):
                if backend.mask_token_id not in tokens:
                    raise IsotronError(f"Text {number} has no {backend.mask_token} to fill.")
                best = network.word_logits(hidden[tokens == backend.mask_token_id]).float().softmax(1).topk(top_k)
                results.append(
                    [
                        [
                            {"token": backend.decode([i]), "token_id": i, "probability": p}
                            for i, p in zip(*mask, strict=True)
                        ]
                        for mask in zip(best.indices.tolist(), best.values.tolist(), strict=True)
                    ]
                )
        return results

    def embed(self, texts: Iterable[str], pooling: Literal["mean", "cls"] = "mean") -> Tensor:
        """`[texts, hidden]`: the mean of the last layer's states, or the state of the first token."""
        if pooling not in ("mean", "cls"):
            raise IsotronError(f"pooling is {pooling!r}, but should be mean or cls.")
        with self._engine.inference() as network:
            rows = [
                hidden.mean(0) if pooling == "mean" else hidden[0].clone()
                for _, hidden in self._hidden_states(network, texts)
            ]
        return torch.stack(rows) if rows else torch.zeros(0, self._blueprint.architecture.hidden_size)

    def _hidden_states(self, network: BertNetwork, texts: Iterable[str]) -> Iterator[tuple[np.ndarray, Tensor]]:
        assert isinstance(self._blueprint, BertBlueprint)
        framed = [self._blueprint.framed(text, f"Text {i}") for i, text in enumerate(as_list(texts, "texts"))]
        for batch in in_batches(framed, weigh=len, most_weight=_TOKENS_AT_ONCE):
            packed = unweighted_batch([Sample(origin="", tokens=tokens, labels={}) for tokens in batch], packed=True)
            hidden = network.hidden_states(packed.to(self._engine.device))[0]
            yield from zip(batch, hidden.split([len(tokens) for tokens in batch]), strict=True)
