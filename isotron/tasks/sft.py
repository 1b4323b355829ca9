"""Fine-tunes a GPT on prompts and answers, or on chats."""

from collections.abc import Iterable
from pathlib import Path

from isotron.configs.data import FineTuningData, Split
from isotron.data import builtin
from isotron.data.context import DataContext
from isotron.data.records.dataset import load_records
from isotron.data.records.encoding import Encoder
from isotron.data.records.prompts import PromptEncoder
from isotron.data.records.record import Record
from isotron.data.samples import Mixture
from isotron.data.text.chat.built_in import nemo_template
from isotron.data.text.chat.defaults import replace_template, set_template_arguments, write_bos
from isotron.data.text.tokenizer import Tokenizer, set_adds_bos
from isotron.errors import IsotronError
from isotron.tasks.base import Task


class FineTuningTask(Task):
    """GPT's other tasks on records start from this one."""

    kind = "gpt"
    encoder: type[PromptEncoder] = PromptEncoder

    @property
    def data(self) -> FineTuningData:
        """A model with a pretraining config scores records by the default keys."""
        return self.config.data if isinstance(self.config.data, FineTuningData) else FineTuningData()

    def built_in_records(self, split: Split) -> Iterable[Record]:
        return builtin.records(split)

    def why_no_answers(self) -> str | None:
        if not self.data.answer_only_loss:
            return "only model.data.answer_only_loss=true tells an answer from its prompt"
        return super().why_no_answers()

    def configure_tokenizer(self, tokenizer: Tokenizer) -> None:
        data = self.data
        if data.chat:
            tokenizer.backend.chat_template = nemo_template(data.chat_prompt_tokens)
        elif data.chat_template:
            try:
                replace_template(tokenizer, Path(data.chat_template).expanduser().read_text("utf-8-sig"))
            except (OSError, UnicodeError) as error:
                raise IsotronError(f"model.data.chat_template should be a Jinja file: {error}") from error
        if data.chat or data.train_ds.add_bos is not None:
            set_adds_bos(tokenizer, bool(data.train_ds.add_bos))
        set_template_arguments(tokenizer, data.chat_template_kwargs)
        if data.train_ds.file_names and self.head is None:  # A reward model reads its template's tokens as they are.
            write_bos(tokenizer, data.chat_template_name)

    def training_encoder(self, split: Split, context: DataContext) -> Encoder:
        return self.encoder(self.data, split, context)

    def load_split(self, split: Split, context: DataContext) -> Mixture:
        if not self.data.has_records(split):
            return Mixture([])
        encoder = self.training_encoder(split, context)
        return load_records(self.data, split, encoder, context, self.built_in_records(split))

    def scoring_encoder(self, prompt_template: str | None, context: DataContext) -> Encoder:
        return PromptEncoder(self.data.for_scoring(prompt_template, context.positions), "validation", context)
