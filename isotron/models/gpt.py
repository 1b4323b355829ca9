"""GPT: pretraining, fine-tuning and preference training of decoder-only models."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from isotron.configs.architecture import GPTArchitecture, GPTOptions
from isotron.configs.data import FineTuningData, GPTPretrainingData, Split, names_a_corpus
from isotron.configs.generation import parse_generation
from isotron.convert.source import Source
from isotron.data import builtin
from isotron.data.chat import Chat
from isotron.data.chat_templates import nemo_template
from isotron.data.encoding import Encoder
from isotron.data.finetuning import PairEncoder, PromptEncoder, RewardEncoder
from isotron.data.messages import read_messages
from isotron.data.pretraining import load_windows
from isotron.data.record_sets import load_records
from isotron.data.records import as_text
from isotron.data.samples import Mixture
from isotron.data.tokenizer import Tokenizer, set_adds_bos
from isotron.engine.layers import Stage
from isotron.engine.networks.gpt import GPTNetwork
from isotron.errors import IsotronError
from isotron.losses import DPO, KTO, BradleyTerry, CrossEntropy, Objective, TokenBatch
from isotron.models.base import MegatronModel
from isotron.models.blueprint import Blueprint
from isotron.models.generation import Generation, Prompt
from isotron.models.inputs import as_list, blaming, padded_samples, prompt_sample, token_rows


class GPTBlueprint(Blueprint[GPTArchitecture]):
    kind = "gpt"

    @classmethod
    def recipe(cls, values: Mapping[str, Any]) -> str:
        return "gpt_pretrain" if names_a_corpus(values) else "gpt_sft"

    def adapted(self, architecture: GPTArchitecture) -> GPTArchitecture:
        wanted = self.config.options.reward_head if isinstance(self.config.options, GPTOptions) else None
        if architecture.reward_head and wanted is False:
            raise IsotronError(
                "model.reward_head is false, but the restored model is a reward model, and has no other head."
            )
        if not wanted:
            return architecture
        return replace(architecture, reward_head=True, share_embeddings_and_output_weights=True)

    def source_of(self, name: str) -> Source[GPTArchitecture] | None:
        is_new = name.startswith("reward_head.") and self.source and not self.source.architecture.reward_head
        return None if is_new else self.source

    def prompted_as_in_training(self, tokenizer: Tokenizer) -> None:
        if not isinstance(data := self.config.data, FineTuningData):
            return
        if data.chat:
            tokenizer.backend.chat_template = nemo_template(data.chat_prompt_tokens)
        elif data.chat_template:
            try:
                tokenizer.backend.chat_template = Path(data.chat_template).expanduser().read_text("utf-8-sig")
            except (OSError, UnicodeError) as error:
                raise IsotronError(f"model.data.chat_template should be a Jinja file: {error}") from error
        if data.chat or data.train_ds.add_bos is not None:
            set_adds_bos(tokenizer, bool(data.train_ds.add_bos))

    def load_split(self, split: Split) -> Mixture:
        data, context, objective = self.config.data, self.data_context, self.objective
        if self.architecture.reward_head and isinstance(objective, CrossEntropy | DPO | KTO):
            raise IsotronError("A reward model predicts no tokens. Train and validate it with gpt_reward.")
        if isinstance(objective, BradleyTerry) and not self.architecture.reward_head:
            raise IsotronError("The BradleyTerry objective needs model.reward_head=true.")
        if isinstance(data, GPTPretrainingData):
            return load_windows(data, split, context)
        assert isinstance(data, FineTuningData)
        encoder: Callable[[], Encoder] = partial(self._encoder, data, split)
        if objective.pairs:
            encoder = partial(PairEncoder, data, split, context, self.architecture.reward_head)
        has_judgements = objective.pairs or isinstance(objective, KTO)
        return load_records(data, split, encoder, context, builtin.preferences if has_judgements else builtin.records)

    def record_encoder(self, prompt_template: str | None) -> Encoder:
        data = self.config.data if isinstance(self.config.data, FineTuningData) else FineTuningData()
        data = data.for_scoring(prompt_template, self.architecture.max_position_embeddings)
        return self._encoder(data, "validation", fields=(), flags=())

    def build_chunk(self, stage: Stage) -> GPTNetwork:
        return GPTNetwork(self.architecture, stage)

    def _encoder(self, data: FineTuningData, split: Split, **context: Any) -> Encoder:
        kind = RewardEncoder if self.architecture.reward_head else PromptEncoder
        return kind(data, split, replace(self.data_context, **context))


class _LastReward(Objective):
    unit = "sample"

    def __call__(self, batch: TokenBatch) -> Tensor:
        return batch.last_token(batch.scores)


class MegatronGPTModel(MegatronModel):
    """A decoder-only language model: GPT-2, Llama, Mistral, Qwen2, Qwen3, or a shape of your own."""

    _blueprint_class = GPTBlueprint

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """The logits, `[batch, sequence, vocabulary]`, or a reward model's `[batch, sequence]`. Pad on the right."""
        return self._engine.logits(padded_samples(input_ids, attention_mask, self._blueprint.architecture))

    def generate(
        self,
        inputs: Any,
        length_params: Mapping[str, Any] | None = None,
        sampling_params: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Continue each of `inputs`: a list of texts or of conversations, or a pair of token ids and lengths."""
        self._require_head(reward=False)
        config = parse_generation(length_params, sampling_params)
        if isinstance(inputs, tuple) and inputs and isinstance(inputs[0], Tensor):
            rows = token_rows(inputs, self._blueprint.architecture.vocab_size)
            samples = [prompt_sample(row, self.tokenizer, bool(config.add_BOS)) for row in rows]
            prompts = [Prompt(each, self.tokenizer.ids_to_text(row)) for each, row in zip(samples, rows, strict=True)]
        else:
            prompts = [self._prompt(given, i, config.add_BOS) for i, given in enumerate(as_list(inputs, "prompts"))]
        return Generation(self._engine, self.tokenizer, self._blueprint.architecture, config).run(prompts)

    def score(self, records: Iterable[Mapping[str, Any]], *, prompt_template: str | None = None) -> list[float]:
        self._require_head(reward=False)
        return super().score(records, prompt_template=prompt_template)

    def reward(self, records: Iterable[Mapping[str, Any]], *, prompt_template: str | None = None) -> list[float]:
        """A reward model's score for each record's completion."""
        self._require_head(reward=True)
        return self._by_sample(self._blueprint.samples_of(records, prompt_template), _LastReward())

    def _prompt(self, given: Any, number: int, add_bos: bool | None) -> Prompt:
        tokenizer, end_marker = self.tokenizer, None
        with blaming(f"Prompt {number}"):
            if isinstance(given, list):
                chat = Chat(tokenizer)
                given, end_marker = chat.prompt(read_messages(given, "messages")), chat.end_marker
            text = as_text(given, "it")
        return Prompt(prompt_sample(tokenizer.text_to_ids(text), tokenizer, add_bos), text, end_marker)

    def _require_head(self, reward: bool) -> None:
        if self._blueprint.architecture.reward_head != reward:
            raise IsotronError(
                "This is not a reward model." if reward else "This is a reward model. Call its reward method."
            )
