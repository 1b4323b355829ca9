"""GPT, for pretraining, fine-tuning and preference training of decoder-only models."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from isotron.configs.data import ChatReading
from isotron.configs.generation import parse_generation
from isotron.data.records.record import as_text, errors_at
from isotron.data.records.unused import refuse_images
from isotron.data.text.chat.masks import Chat
from isotron.data.text.special_tokens import SpecialTokens
from isotron.errors import IsotronError
from isotron.generation.sampling import Generation, Prompt
from isotron.models.base import MegatronModel
from isotron.models.record_prompts import templated_prompt
from isotron.specs.inputs import (
    conversation_to_answer,
    given_record,
    padded_samples,
    prompt_sample,
    require_list,
    review_prompt,
    token_rows,
)
from isotron.specs.kinds import GPTSpec
from isotron.tasks.reward import LastReward, RewardTask


class MegatronGPTModel(MegatronModel):
    """A decoder-only language model: GPT-2, Llama, Mistral, Qwen2, Qwen3, or a shape of your own."""

    _spec_class = GPTSpec

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Return logits, `[batch, sequence, vocabulary]`, or rewards, `[batch, sequence]`. Pad on the right."""
        return self._runtime.engine.logits(padded_samples(input_ids, attention_mask, self._spec.architecture))

    def generate(
        self,
        inputs: Any,
        length_params: Mapping[str, Any] | None = None,
        sampling_params: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Continue each of `inputs`: a list of texts or of conversations, or a pair of token ids and lengths.

        A conversation is a list of messages, or a dict of `messages` and perhaps `tools` and `chat_template_kwargs`.
        A dict with the inputs of the model's `prompt_template` is formatted with that template.
        """
        self._require_tokens()
        config = parse_generation(length_params, sampling_params)
        if isinstance(inputs, tuple) and inputs and isinstance(inputs[0], Tensor):
            rows = token_rows(inputs, self._spec.architecture.vocab_size)
            samples = [prompt_sample(row, self.tokenizer, bool(config.add_BOS)) for row in rows]
            prompts = [Prompt(each, self.tokenizer.ids_to_text(row)) for each, row in zip(samples, rows, strict=True)]
        else:
            reading = self._spec.data_context.reading
            special = SpecialTokens(self.tokenizer, reading.special_tokens_as_text)
            kwargs = reading.chat_template_kwargs if isinstance(reading, ChatReading) else {}
            chat = Chat(self.tokenizer, kwargs=kwargs, special=special)
            numbered = enumerate(require_list(inputs, "prompts"))
            prompts = [self._prompt(given, number, config.add_BOS, chat, special) for number, given in numbered]
        return Generation(self._runtime.engine, self.tokenizer, config).run(prompts)

    def score(self, records: Iterable[Mapping[str, Any]], *, prompt_template: str | None = None) -> list[float]:
        self._require_tokens()
        return super().score(records, prompt_template=prompt_template)

    def reward(self, records: Iterable[Mapping[str, Any]], *, prompt_template: str | None = None) -> list[float]:
        """Return a reward model's score for each record's completion."""
        if not isinstance(self._spec.task, RewardTask):
            raise IsotronError("This is not a reward model.")
        return self._runtime.evaluate_each(self._spec.samples_to_score(records, prompt_template), LastReward())

    def _prompt(self, given: Any, number: int, add_bos: bool | None, chat: Chat, special: SpecialTokens) -> Prompt:
        end_marker = None
        with errors_at(f"Prompt {number}"):
            if templated := templated_prompt(given, self._spec.data_context):
                return Prompt(prompt_sample(templated[0], self.tokenizer, add_bos), templated[1])
            if isinstance(given, list | Mapping):
                record = given_record(f"Prompt {number}", given if isinstance(given, Mapping) else {"messages": given})
                record = record.without(self._spec.data_context.reading.ignored_fields or ())
                conversation = conversation_to_answer(record)
                refuse_images(conversation)
                given = chat.prompt(conversation)
                end_marker = chat.end_markers(conversation)
                review_prompt(record)
            text = as_text(given, "it")
            ids = special.to_ids(text)
        return Prompt(prompt_sample(ids, self.tokenizer, add_bos), special.plain(text), end_marker)

    def _require_tokens(self) -> None:
        if isinstance(self._spec.task, RewardTask):
            raise IsotronError("This is a reward model. Call its reward method.")
        if not self._spec.architecture.predicts_tokens:
            raise IsotronError("This model predicts no tokens. Call it to get its head's outputs.")
