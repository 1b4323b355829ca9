"""Pretrains BERT on masked words and on the order of sentences."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from isotron.configs.architecture import BertArchitecture, BertOptions
from isotron.configs.corpus_data import BertData
from isotron.configs.data import Split
from isotron.data.context import DataContext
from isotron.data.corpus.corruption import SentencePairDataset, WordMasking
from isotron.data.corpus.splits import load_corpora
from isotron.data.records.record import Record, as_text, errors_at
from isotron.data.samples import LANGUAGE_MODELLING, SENTENCE_ORDER, Mixture, Sample
from isotron.engine.totals import TermTotals
from isotron.errors import IsotronError
from isotron.seeding import derive_seed
from isotron.tasks.base import Task
from isotron.tasks.text_task import BERT_TOKENS, asks_for_pretraining


class MaskedLMTask(Task):
    kind = "bert"
    data_class = BertData
    options_class = BertOptions
    special_tokens = BERT_TOKENS

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.config.peft.lora:
            yield "model.peft.peft_scheme=lora is not for pretraining BERT, which trains all weights."

    def warnings(self) -> Iterator[str]:
        name = self.config.restore_from_path
        if self._adds_word_head:
            yield f"{name} has no masked-word head, so it gets a random one."
        if self._lacks_sentence_head and self.options.bert_binary_head:
            yield f"{name} has no sentence head, so model.bert_binary_head adds a random one."

    def with_head(self, architecture: BertArchitecture) -> BertArchitecture:
        if self._adds_word_head:
            architecture = replace(architecture, add_lm_head=True, head=None)
        wanted = self.options.bert_binary_head
        return architecture if wanted is None else replace(architecture, bert_binary_head=wanted, add_pooler=False)

    def is_new(self, weight_name: str) -> bool:
        if weight_name.startswith(("lm_head.", "output_layer.")):
            return self._adds_word_head
        if weight_name.startswith("pooler."):
            return self.restored is not None and not self.restored.has_pooler
        return self._lacks_sentence_head and weight_name.startswith("binary_head.")

    def load_split(self, split: Split, context: DataContext) -> Mixture:
        self._require_word_head(context)
        assert isinstance(context.architecture, BertArchitecture)
        data, with_order = self.data, context.architecture.bert_binary_head
        return load_corpora(data, split, context, lambda each: SentencePairDataset(each, data, context, with_order))

    def samples_to_score(
        self, records: Sequence[Record], prompt_template: str | None, context: DataContext
    ) -> list[Sample]:
        """Mask words in each record's `text`. The choice depends only on the seed and on that text."""
        if prompt_template is not None:
            raise IsotronError("BERT scores each record's text field, and has no use for a prompt_template.")
        self._require_word_head(context)
        masking = WordMasking(self.data, context)
        samples = []
        for record in records:
            with errors_at(record.origin):
                text = record.text("text", "BERT")
            generator = np.random.RandomState(derive_seed(self.config.seed, text) % 2**32)
            tokens, labels = masking(encode_text(text, record.origin, context), generator)
            samples.append(Sample(origin=record.origin, tokens=tokens, labels={LANGUAGE_MODELLING: labels}))
        return samples

    def training_metrics(self, totals: Mapping[str, TermTotals]) -> dict[str, float]:
        metrics = super().training_metrics(totals)
        metrics |= {f"reduced_{name}_train_loss": term.loss for name, term in totals.items()}
        metrics |= {f"train_{name}_accuracy": term.accuracy for name, term in totals.items()}
        return metrics

    def validation_metrics(self, totals: Mapping[str, TermTotals]) -> dict[str, float]:
        metrics = super().validation_metrics(totals)
        for name, term in totals.items():
            metrics |= {f"{name}_loss": term.loss, f"{name}_accuracy": term.accuracy}
        return metrics

    def training_metric_names(self, architecture: BertArchitecture) -> list[str]:
        forms = ("reduced_{}_train_loss", "train_{}_accuracy")
        return [*super().training_metric_names(architecture), *_for_each_term(forms, architecture)]

    def validation_metric_names(self, architecture: BertArchitecture) -> list[str]:
        forms = ("{}_loss", "{}_accuracy")
        return [*super().validation_metric_names(architecture), *_for_each_term(forms, architecture)]

    def _require_word_head(self, context: DataContext) -> None:
        if not context.architecture.predicts_tokens:
            raise IsotronError(
                f"{self.config.restore_from_path} has no masked-word head. The recipe bert_pretrain gives it one."
            )

    @property
    def _adds_word_head(self) -> bool:
        return self.restored is not None and not self.restored.add_lm_head and asks_for_pretraining(self.config)

    @property
    def _lacks_sentence_head(self) -> bool:
        return self.restored is not None and not self.restored.bert_binary_head


def _for_each_term(forms: Sequence[str], architecture: BertArchitecture) -> list[str]:
    terms = [LANGUAGE_MODELLING, SENTENCE_ORDER] if architecture.bert_binary_head else [LANGUAGE_MODELLING]
    return [form.format(term) for term in terms for form in forms]


def encode_text(text: Any, origin: str, context: DataContext) -> np.ndarray:
    """Tokenize one text, and put it between [CLS] and [SEP]."""
    backend = context.tokenizer.backend
    with errors_at(origin):
        ids = [backend.cls_token_id, *context.tokenizer.text_to_ids(as_text(text, "it")), backend.sep_token_id]
    if None in ids or len(ids) > context.positions:
        raise IsotronError(
            f"{origin} needs a [CLS], a [SEP] and {len(ids)} positions. The model has {context.positions}."
        )
    context.require_in_vocabulary(0, max(ids), origin)
    return np.array(ids)
