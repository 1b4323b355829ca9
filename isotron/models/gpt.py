"""GPT: pretraining and fine-tuning of decoder-only models."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from isotron.configs.architecture import GPTArchitecture
from isotron.configs.data import FineTuningData, GPTPretrainingData, Split, names_a_corpus
from isotron.data import builtin
from isotron.data.finetuning import PromptEncoder
from isotron.data.pretraining import load_windows
from isotron.data.record_sets import load_records
from isotron.data.samples import Mixture
from isotron.engine.layers import Stage
from isotron.engine.networks.gpt import GPTNetwork
from isotron.models.base import MegatronModel
from isotron.models.blueprint import Blueprint
from isotron.models.inputs import padded_samples


class GPTBlueprint(Blueprint[GPTArchitecture]):
    kind = "gpt"

    @classmethod
    def recipe(cls, values: Mapping[str, Any]) -> str:
        return "gpt_pretrain" if names_a_corpus(values) else "gpt_sft"

    def load_split(self, split: Split) -> Mixture:
        data, context = self.config.data, self.data_context
        if isinstance(data, GPTPretrainingData):
            return load_windows(data, split, context)
        assert isinstance(data, FineTuningData)
        return load_records(data, split, PromptEncoder(data, split, context), context, builtin.records)

    def build_chunk(self, stage: Stage) -> GPTNetwork:
        return GPTNetwork(self.architecture, stage)


class MegatronGPTModel(MegatronModel):
    """A decoder-only language model: GPT-2, Llama, Mistral, Qwen2, Qwen3, or a shape of your own."""

    _blueprint_class = GPTBlueprint

    def forward(self, input_ids: Tensor) -> Tensor:
        """The logits, `[batch, sequence, vocabulary]`, for `[batch, sequence]` tokens. Pad on the right."""
        return self._engine.logits(padded_samples(input_ids, None, self._blueprint.architecture))
