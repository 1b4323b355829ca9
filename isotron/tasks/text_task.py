"""The base class of BERT's tasks on records: classification, tagging and embedding."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Literal

from isotron.configs.architecture import BertArchitecture, BertHead, BertOptions
from isotron.configs.bert_tasks import TextData
from isotron.configs.model import ModelConfig
from isotron.data.context import DataContext
from isotron.data.records.texts import TextFormatter
from isotron.data.samples import main_term
from isotron.data.text.frame import add_frame
from isotron.data.text.tokenizer import Tokenizer
from isotron.engine.totals import TermTotals
from isotron.errors import IsotronError
from isotron.tasks.base import RecordTask

BERT_TOKENS: Mapping[str, str] = {"cls_token": "[CLS]", "sep_token": "[SEP]", "mask_token": "[MASK]"}


def asks_for_pretraining(config: ModelConfig) -> bool:
    """Return True if a pretraining key is set. A model restored without a recipe has those keys, all unset."""
    options = config.options
    return isinstance(options, BertOptions) and (options.bert_binary_head is not None or not config.data.is_built_in)


class TextTask(RecordTask):
    kind = "bert"
    special_tokens: ClassVar = {**BERT_TOKENS, "pad_token": "[PAD]"}
    name: ClassVar[Literal["classify", "tag", "embed"]]
    data_class = TextData
    data: TextData

    @abstractmethod
    def choose_head(self) -> BertHead:
        """Return the restored head with the config's changes, or a new one."""

    @abstractmethod
    def scores(self, outputs: list[Any]) -> dict[str, float]:
        """Compute the metrics of a whole set from what `evaluate` kept of each sample."""

    @abstractmethod
    def score_names(self) -> list[str]:
        """List the names that `scores` will return."""

    def keeps_pooler(self, architecture: BertArchitecture) -> bool:
        return False

    @property
    def restored_head(self) -> BertHead | None:
        """The restored model's head, if it is one for this task."""
        head = self.restored and self.restored.head
        return head if head and head.task == self.name else None

    @property
    def keeps_head(self) -> bool:
        return self.restored_head is not None

    @cached_property
    def chosen_head(self) -> BertHead:
        """The head of this run, which also records how training truncates its texts."""
        head = self.choose_head()
        files = self.data.train_ds
        if not files.file_names and not files.max_seq_length:
            return head
        length = files.max_seq_length or head.max_seq_length
        return replace(head, max_seq_length=length, truncation_method=files.truncation_method)

    def applies(self) -> bool:
        if isinstance(self.config.options, BertOptions):
            return self.restored_head is not None and not asks_for_pretraining(self.config)
        return isinstance(self.config.options, self.options_class)

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.config.peft.restore_from_path and not self.keeps_head:
            yield f"model.peft.restore_from_path names adapters that have another head than this bert_{self.name} run."
        for key in ("share_embeddings_and_output_weights", "lm_head_activation"):
            if self.restored is None and key in self.config.architecture:
                yield f"model.{key} is for the masked-word head, which bert_{self.name} does not have."

    def why_no_answers(self) -> str | None:
        return f"BERT generates no text. For predictions, call model.{self.name}"

    def with_head(self, architecture: BertArchitecture) -> BertArchitecture:
        return replace(
            architecture,
            head=self.chosen_head,
            add_pooler=self.keeps_pooler(architecture),
            add_lm_head=False,
            bert_binary_head=False,
            lm_head_activation=None,
            share_embeddings_and_output_weights=True,
        )

    def configure_tokenizer(self, tokenizer: Tokenizer) -> None:
        add_frame(tokenizer)

    def serving_formatter(self, context: DataContext, max_seq_length: int | None = None) -> Any:
        """Build the formatter for inference, which truncates texts as training did and never drops one."""
        head = self.chosen_head
        files = replace(
            self.data.validation_ds,
            on_overlong="truncate",
            max_seq_length=max_seq_length or min(head.max_seq_length or context.positions, context.positions),
            truncation_method=head.truncation_method,
        )
        data = replace(self.data, validation_ds=files)
        return self.formatter(data, "validation", replace(context, reading=data))

    def scoring_formatter(self, prompt_template: str | None, context: DataContext) -> TextFormatter:
        if prompt_template is not None:
            raise IsotronError("BERT reads each record's texts as they are, and has no use for a prompt_template.")
        return self.serving_formatter(context)

    def validation_metrics(self, totals: Mapping[str, TermTotals]) -> dict[str, float]:
        return super().validation_metrics(totals) | self.scores(list(main_term(totals).outputs))

    def validation_metric_names(self, architecture: Any) -> list[str]:
        return [*super().validation_metric_names(architecture), *self.score_names()]
