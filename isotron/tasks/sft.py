"""Fine-tunes a GPT on prompts and answers, or on chats."""

from isotron.configs.data import FineTuningData, Split
from isotron.data.context import DataContext
from isotron.data.records.prompts import PromptFormatter
from isotron.data.text.chat.built_in import nemo_template
from isotron.data.text.chat.defaults import set_template_arguments, write_bos
from isotron.data.text.tokenizer import Tokenizer, set_adds_bos
from isotron.tasks.base import RecordTask
from isotron.tasks.chat_template import use_chat_template


class FineTuningTask(RecordTask):
    """Supervised fine-tuning, and the base class of GPT's other tasks on records."""

    kind = "gpt"
    data_class = FineTuningData
    data: FineTuningData

    def why_no_answers(self) -> str | None:
        if not self.data.answer_only_loss:
            return "only model.data.answer_only_loss=true tells an answer from its prompt"
        return super().why_no_answers()

    def configure_tokenizer(self, tokenizer: Tokenizer) -> None:
        data = self.data
        if data.chat:
            tokenizer.backend.chat_template = nemo_template(data.chat_prompt_tokens)
        elif data.chat_template:
            use_chat_template(tokenizer, data.chat_template)
        if data.chat or data.train_ds.add_bos is not None:
            set_adds_bos(tokenizer, bool(data.train_ds.add_bos))
        set_template_arguments(tokenizer, data.chat_template_kwargs)
        if data.train_ds.file_names and self.head is None:  # A reward model reads its template's tokens as they are.
            write_bos(tokenizer, data.chat_template_name)

    def formatter(self, data: FineTuningData, split: Split, context: DataContext) -> PromptFormatter:
        return PromptFormatter(data, split, context)
