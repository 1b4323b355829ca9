"""BERT, for masked words and sentence order, classification, tagging and embeddings."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, get_args

import torch
from torch import Tensor

from isotron.configs.architecture import BertHead
from isotron.configs.architecture.bert import Pooling
from isotron.data.samples import Sample
from isotron.errors import IsotronError
from isotron.losses.contrastive import similarities
from isotron.models import bert_serving as serving
from isotron.models.base import MegatronModel
from isotron.specs.inputs import padded_samples, require_list
from isotron.specs.kinds import BertSpec
from isotron.tasks.embed import EmbedTask
from isotron.tasks.masked_lm import encode_text


class MegatronBertModel(MegatronModel):
    """An encoder: BERT, RoBERTa, XLM-R, DistilBERT, MPNet, ModernBERT, or a shape of your own."""

    _spec_class = BertSpec

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, token_type_ids: Tensor | None = None
    ) -> Any:
        """Return the word logits, `[batch, sequence, vocabulary]`, and the sentence order's, `[batch, 2]` or None.

        A classifier returns `[batch, labels]`, a tagger `[batch, sequence, labels]`, and any other model its last
        hidden states.
        """
        types = torch.zeros_like(input_ids) if token_type_ids is None else token_type_ids
        architecture = self._spec.architecture
        samples = padded_samples(input_ids, attention_mask, architecture)
        if types.shape != input_ids.shape or not 0 <= types.min() <= types.max() < (architecture.num_tokentypes or 2):
            raise IsotronError("token_type_ids should have the tokens' shape, and values below model.num_tokentypes.")
        return self._runtime.engine.logits(
            [replace(sample, token_types=row) for sample, row in zip(samples, types.cpu().numpy(), strict=True)]
        )

    def fill_mask(self, texts: Iterable[str], top_k: int = 5) -> list[list[list[dict[str, Any]]]]:
        """Return the likeliest `token`, `token_id` and `probability` for each mask token of each text."""
        backend = self.tokenizer.backend
        if not self._spec.architecture.predicts_tokens:
            head = self._spec.architecture.head
            method = head.task if head else "embed"
            raise IsotronError(f"This model has no masked-word head. In Python, call its {method} method.")
        if not 1 <= top_k <= self._spec.architecture.vocab_size:
            raise IsotronError(f"top_k is {top_k}, but should lie between 1 and the size of the vocabulary.")
        samples = self._samples(texts)
        for number, sample in enumerate(samples):
            if backend.mask_token_id not in sample.tokens:
                raise IsotronError(f"Text {number} has no {backend.mask_token} to fill.")
        return serving.filled_masks(self._runtime, samples, top_k)

    def classify(self, texts: Iterable[str], text_pairs: Iterable[str] | None = None) -> list[dict[str, Any]]:
        """Return the `label` and `logits` of each text or pair and, except in regression, its `probabilities`.

        The label is a name, a list of names or a number, as in training. A reranker also returns the same `score` as
        sentence-transformers' `CrossEncoder.predict`.
        """
        return serving.classify(self._runtime, texts, text_pairs)

    def tag(self, texts: Iterable[str | Sequence[str]]) -> list[list[dict[str, Any]]]:
        """Return each `word` of each text or list of words, with its `tag` and `probability`.

        The words of a text also have their `start` and `end` in it.
        """
        return serving.tag(self._runtime, texts)

    def embed(
        self,
        texts: Iterable[str],
        pooling: Pooling | None = None,
        prompt_name: str | None = None,
        prompt: str | None = None,
    ) -> Tensor:
        """Embed texts as `[texts, hidden]`, after `prompt`, the model's prompt of that name, or its default prompt.

        An embedding model has its own pooling and normalisation. Any other takes the mean.
        """
        if pooling not in (None, *get_args(Pooling)):
            raise IsotronError(f"pooling is {pooling!r}, but should be mean or cls, or else max or lasttoken.")
        prompt = serving.chosen_prompt(self._head, prompt_name, prompt)
        if isinstance(self._spec.task, EmbedTask):
            return serving.embed(self._runtime, texts, pooling, prompt)
        states = serving.hidden_states(self._runtime, self._samples(texts, prompt))
        return serving.pooled_each(states, pooling or "mean", self._spec.architecture.hidden_size)

    def embed_query(self, texts: Iterable[str]) -> Tensor:
        """Embed texts with the prompt that training gives a query."""
        return self.embed(texts, prompt=self._head.query_prompt)

    def embed_document(self, texts: Iterable[str]) -> Tensor:
        """Embed texts with the prompt that training gives a document."""
        return self.embed(texts, prompt=self._head.document_prompt)

    def similarity(self, queries: Tensor, documents: Tensor) -> Tensor:
        """Compare two sets of embeddings by the model's own function, as `[queries, documents]`."""
        return similarities(torch.atleast_2d(queries), torch.atleast_2d(documents), self._head.similarity_fn_name)

    @property
    def _head(self) -> BertHead:
        return self._spec.architecture.head or BertHead(task="embed")

    def _samples(self, texts: Iterable[str], prompt: str = "") -> list[Sample]:
        context = self._spec.data_context
        prompted = [prompt + text if isinstance(text, str) else text for text in require_list(texts, "texts")]
        encoded = [encode_text(text, f"Text {i}", context) for i, text in enumerate(prompted)]
        return [Sample(origin="", tokens=tokens, labels={}) for tokens in encoded]
