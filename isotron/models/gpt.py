"""GPT: pretraining and fine-tuning of decoder-only models."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from isotron.configs.architecture import GPTArchitecture
from isotron.configs.data import DataConfig, FineTuningData, GPTPretrainingData, Split, names_a_corpus
from isotron.data.finetuning import load_prompts
from isotron.data.pretraining import load_windows
from isotron.data.samples import Mixture, Sample
from isotron.engine.layers import Stage
from isotron.engine.networks.gpt import GPTNetwork
from isotron.models.base import MegatronModel
from isotron.models.blueprint import Blueprint


class GPTBlueprint(Blueprint[GPTArchitecture]):
    kind = "gpt"
    architecture_schema = GPTArchitecture

    @classmethod
    def data_schema(cls, data_keys: Mapping[str, Any]) -> type[DataConfig]:
        return GPTPretrainingData if names_a_corpus(data_keys) else FineTuningData

    def load_split(self, split: Split) -> Mixture:
        data = self.config.data
        if isinstance(data, GPTPretrainingData):
            return load_windows(data, split, self.data_context)
        assert isinstance(data, FineTuningData)
        return load_prompts(data, split, self.data_context)

    def build_chunk(self, stage: Stage) -> GPTNetwork:
        return GPTNetwork(self.architecture, stage)


class MegatronGPTModel(MegatronModel):
    """A decoder-only language model: GPT-2, Llama, Mistral, Qwen2, Qwen3, or a shape of your own."""

    _blueprint_class = GPTBlueprint

    def forward(self, input_ids: Tensor) -> Tensor:
        """The logits, `[batch, sequence, vocabulary]`, for `[batch, sequence]` tokens. Pad on the right."""
        return self._engine.logits([Sample(origin="", tokens=row, labels={}) for row in input_ids.cpu().numpy()])
