"""The defaults that depend on the model: its dropout, pretraining window and objective, learning rate and columns."""

from dataclasses import dataclass, replace
from typing import Any

from isotron.configs.architecture import BertOptions, Stack
from isotron.configs.bert_tasks import ClassifyOptions, EmbedOptions, TagOptions, TextData
from isotron.configs.corpus_data import BertData, CorpusData, GPTPretrainingData, SpanCorruptionData
from isotron.configs.data import FineTuningData
from isotron.configs.job import BAD_CONFIG
from isotron.configs.model import ModelConfig, sharing_problems
from isotron.configs.vision import NevaData
from isotron.convert.hf.architectures import FAMILIES
from isotron.convert.hf.source import HuggingFaceSource
from isotron.convert.source import ModelSource
from isotron.data.records.trained_columns import TrainedColumns
from isotron.errors import raise_problems
from isotron.losses import Objective

_LONGEST_GPT_WINDOW = 2048
_LONGEST_ENCODER_WINDOW = 512
_SHORTEST_WINDOW = 128
_ENCODER_DROPOUT = 0.1


@dataclass(frozen=True)
class LearningRates:
    """The peak learning rates of one kind of training."""

    full: float
    """The rate for training all weights of a model that is at most `width` wide."""
    width: int | None
    """The hidden size above which a restored model's rate falls in proportion. With None, it never falls."""
    lora: float

    def choose(self, has_adapters: bool, restored_width: int | None) -> float:
        # Adam moves every weight by about the rate, so a wider layer's output moves further. LoRA's rank is fixed.
        if has_adapters:
            return self.lora
        if self.width is None or restored_width is None or restored_width <= self.width:
            return self.full
        return float(f"{self.full * self.width / restored_width:.2g}")


FINE_TUNING = LearningRates(1e-4, 640, 2e-4)
PREFERENCES = LearningRates(5e-6, 768, 2e-5)
REWARDS = LearningRates(1e-4, 768, 2e-4)
SEQ2SEQ = LearningRates(3e-4, 512, 1e-3)
IMAGES = LearningRates(2e-5, None, 2e-4)
LABELS = LearningRates(1e-4, 384, 5e-4)
EMBEDDINGS = LearningRates(1e-4, 384, 2e-4)
NEW_WEIGHTS = LearningRates(2e-4, None, 2e-4)


def with_model_defaults(config: ModelConfig, objective: Objective, source: ModelSource[Any] | None) -> ModelConfig:
    """Give the keys in `config.left_to_model` their values for the restored model, or for a new one."""
    left = config.left_to_model
    usual_dropout = _ENCODER_DROPOUT if isinstance(config.data, BertData | TextData | SpanCorruptionData) else 0.0
    own_dropout = _own_dropout(source) if source else {}
    changes: dict[str, Any] = {
        key: own_dropout.get(key, usual_dropout) for key in ("hidden_dropout", "attention_dropout") if key in left
    }
    if (
        "hidden_dropout" in left
        and config.classifier_dropout is None
        and isinstance(config.options, ClassifyOptions | TagOptions)
    ):
        changes["classifier_dropout"] = own_dropout.get(f"{config.options.task}_dropout")
    if "lr" in left:
        width = max(stack.hidden_size for stack in source.architecture.stacks().values()) if source else None
        rate = _rates(config, objective, source is not None).choose(config.peft.lora is not None, width)
        changes["optim"] = replace(config.optim, lr=rate)
    data: dict[str, Any] = {"seq_length": _window(config, source)} if "seq_length" in left else {}
    if "whole_word_masking" in left:
        data["whole_word_masking"] = _has_megatrons_objective(source)
    changes["data"] = replace(config.data, **data)
    if "bert_binary_head" in left:
        changes["options"] = BertOptions(bert_binary_head=_has_megatrons_objective(source))
    if source is None and not config.options.names_pretrained_parts and config.architecture.get("moe_router_topk") == 1:
        # After a softmax over one chosen expert its weight is always 1, and the loss could not teach the router.
        changes["architecture"] = {"moe_router_pre_softmax": True, **config.architecture}
    config = replace(config, **changes, left_to_model=())

    problems = [*config.optim.problems(), *config.data.problems()]
    if source and config.data.share_prefixes is True:
        problems += sharing_problems(config, type(source.architecture))
    raise_problems(BAD_CONFIG, problems)
    return config


def _own_dropout(source: ModelSource[Any]) -> dict[str, float]:
    """Return the dropout that a model's config states. A saved model states none, and gets its family's."""
    family = FAMILIES.get(source.architecture.model_type)
    return {**(family.usual_dropout if family else {}), **source.dropout}


def with_trained_columns(config: ModelConfig, source: ModelSource[Any] | None) -> ModelConfig:
    """Give the keys that name columns the values that the restored model was trained with, if the files have those."""
    head = getattr(source and source.architecture, "head", None)
    if source is None or getattr(head, "task", None) != getattr(config.options, "task", None):
        return config
    keys = TrainedColumns.read(source.path).defaults_for(config.data)
    return replace(config, data=config.data.with_keys(keys))


def _rates(config: ModelConfig, objective: Objective, is_restored: bool) -> LearningRates:
    data = config.data
    if isinstance(data, CorpusData):
        if not is_restored:
            return NEW_WEIGHTS
        return SEQ2SEQ if isinstance(data, SpanCorruptionData) else FINE_TUNING
    if isinstance(data, TextData):
        return EMBEDDINGS if isinstance(config.options, EmbedOptions) else LABELS
    if isinstance(data, NevaData):
        return IMAGES
    if not isinstance(data, FineTuningData):
        return SEQ2SEQ
    if getattr(config.options, "reward_head", None):
        return REWARDS
    return PREFERENCES if objective.needs_reference or objective.pairs else FINE_TUNING


def _has_megatrons_objective(source: ModelSource[Any] | None) -> bool:
    """Tell whether a BERT is pretrained on whole words and sentence order. Hugging Face's never learnt the order."""
    return source is None or (source.architecture.bert_binary_head and not isinstance(source, HuggingFaceSource))


def _window(config: ModelConfig, source: ModelSource[Any] | None) -> int:
    """Choose the model's own length. A new model without one gets about twice its width, as GPT-2 and BERT have."""
    longest = _LONGEST_GPT_WINDOW if isinstance(config.data, GPTPretrainingData) else _LONGEST_ENCODER_WINDOW
    keys = config.architecture
    positions = keys.get("max_position_embeddings")
    if source:
        positions = source.architecture.position_limit or source.architecture.max_position_embeddings
    if positions is None:
        width = int(keys.get("encoder", keys).get("hidden_size", Stack.hidden_size))
        positions = max(1 << width.bit_length(), _SHORTEST_WINDOW)
    return min(int(positions), longest)
