"""BERT: masked words and sentence order."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from isotron.configs.architecture import BertArchitecture
from isotron.data.batching.micro_batches import unweighted_batch
from isotron.data.grouping import in_batches
from isotron.data.samples import Sample
from isotron.engine.networks.bert import BertNetwork
from isotron.engine.nn.layers import Stage
from isotron.errors import IsotronError
from isotron.models.base import MegatronModel
from isotron.models.inputs import as_list, padded_samples
from isotron.models.spec import ModelSpec
from isotron.tasks.masked_lm import encode_text

_TOKENS_AT_ONCE = 4096


class BertSpec(ModelSpec[BertArchitecture]):
    kind = "bert"
    architecture_class = BertArchitecture

    @classmethod
    def recipe_for(cls, values: Mapping[str, Any]) -> str:
        return "bert_pretrain"

    def build_chunk(self, stage: Stage) -> BertNetwork:
        return BertNetwork(self.architecture, stage)


class MegatronBertModel(MegatronModel):
    """An encoder: transformers' BERT, or a shape of your own."""

    _spec_class = BertSpec

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, token_type_ids: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The logits of words, `[batch, sequence, vocabulary]`, and of sentence order, `[batch, 2]` or None."""
        types = torch.zeros_like(input_ids) if token_type_ids is None else token_type_ids
        architecture = self._spec.architecture
        samples = padded_samples(input_ids, attention_mask, architecture)
        if types.shape != input_ids.shape or not 0 <= types.min() <= types.max() < architecture.num_tokentypes:
            raise IsotronError("token_type_ids should have the tokens' shape, and values below model.num_tokentypes.")
        return self._runtime.engine.logits(
            [replace(sample, token_types=row) for sample, row in zip(samples, types.cpu().numpy(), strict=True)]
        )

    def fill_mask(self, texts: Iterable[str], top_k: int = 5) -> list[list[list[dict[str, Any]]]]:
        """For each text, for each of its mask tokens, the likeliest `token`, `token_id` and `probability`."""
        backend = self.tokenizer.backend
        results = []
        if not 1 <= top_k <= self._spec.architecture.vocab_size:
            raise IsotronError(f"top_k is {top_k}, but should lie between 1 and the size of the vocabulary.")
        with self._runtime.engine.inference() as network:
            for number, (tokens, hidden) in enumerate(self._hidden_states(network, texts)):
                if backend.mask_token_id not in tokens:
                    raise IsotronError(f"Text {number} has no {backend.mask_token} to fill.")
                best = network.word_logits(hidden[tokens == backend.mask_token_id]).float().softmax(1).topk(top_k)
                masks = zip(best.indices.tolist(), best.values.tolist(), strict=True)
                results.append([self._candidates(ids, probabilities) for ids, probabilities in masks])
        return results

    def embed(self, texts: Iterable[str], pooling: Literal["mean", "cls"] = "mean") -> Tensor:
        """`[texts, hidden]`: the mean of the last layer's states, or the state of the first token."""
        if pooling not in ("mean", "cls"):
            raise IsotronError(f"pooling is {pooling!r}, but should be mean or cls.")
        with self._runtime.engine.inference() as network:
            rows = [
                hidden.mean(0) if pooling == "mean" else hidden[0].clone()
                for _, hidden in self._hidden_states(network, texts)
            ]
        return torch.stack(rows) if rows else torch.zeros(0, self._spec.architecture.hidden_size)

    def _candidates(self, ids: list[int], probabilities: list[float]) -> list[dict[str, Any]]:
        return [
            {"token": self.tokenizer.backend.decode([token_id]), "token_id": token_id, "probability": probability}
            for token_id, probability in zip(ids, probabilities, strict=True)
        ]

    def _hidden_states(self, network: BertNetwork, texts: Iterable[str]) -> Iterator[tuple[np.ndarray, Tensor]]:
        context = self._spec.data_context
        encoded = [encode_text(text, f"Text {i}", context) for i, text in enumerate(as_list(texts, "texts"))]
        for batch in in_batches(encoded, size_of=len, max_total_size=_TOKENS_AT_ONCE):
            packed = unweighted_batch([Sample(origin="", tokens=tokens, labels={}) for tokens in batch], packed=True)
            hidden = network.hidden_states(packed.to(self._runtime.engine.device))[0]
            yield from zip(batch, hidden.split([len(tokens) for tokens in batch]), strict=True)
