"""A whole config, checked once, with all of its problems reported together."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from isotron.configs.architecture import (
    BertArchitecture,
    BertOptions,
    EncoderDecoderArchitecture,
    GPTArchitecture,
    GPTOptions,
)
from isotron.configs.data import BertData, FineTuningData, GPTPretrainingData, RecordData, SpanCorruptionData
from isotron.configs.model import ModelConfig, Schema, Settings, parse_model
from isotron.configs.nemo import recipe_of, translate
from isotron.configs.section import Section, keys_of, parse_section, plain
from isotron.configs.trainer import ExperimentConfig, TrainerConfig
from isotron.configs.vision import NevaArchitecture, NevaData, NevaOptions
from isotron.errors import IsotronError, did_you_mean, raise_problems

BAD_CONFIG = "The config cannot be run"


@dataclass(frozen=True)
class Recipe:
    model_class: str
    schema: Schema


RECIPES = {
    **dict.fromkeys(
        ("gpt_sft", "gpt_dpo", "gpt_kto", "gpt_reward"),
        Recipe("MegatronGPTModel", Schema(GPTArchitecture, FineTuningData, GPTOptions)),
    ),
    "gpt_pretrain": Recipe("MegatronGPTModel", Schema(GPTArchitecture, GPTPretrainingData)),
    "bert_pretrain": Recipe("MegatronBertModel", Schema(BertArchitecture, BertData, BertOptions)),
    "t5_pretrain": Recipe("MegatronT5Model", Schema(EncoderDecoderArchitecture, SpanCorruptionData)),
    "t5_sft": Recipe("MegatronT5Model", Schema(EncoderDecoderArchitecture, RecordData)),
    "neva_pretrain": Recipe("MegatronNevaModel", Schema(NevaArchitecture, NevaData, NevaOptions)),
    "neva_sft": Recipe("MegatronNevaModel", Schema(NevaArchitecture, NevaData, NevaOptions)),
}


@dataclass(frozen=True, kw_only=True)
class RunConfig(Section):
    """The keys beside `model`."""

    recipe: str = ""
    split: Literal["validation", "test"] = "validation"
    write_sample_losses: bool = False
    trainer: TrainerConfig = TrainerConfig()
    exp_manager: ExperimentConfig = ExperimentConfig()


@dataclass(frozen=True, kw_only=True)
class Job(RunConfig):
    model: ModelConfig
    values: dict[str, Any]
    """The resolved config, as the user would write it."""
    note: str | None = None
    """On the keys of NeMo's that were left out of it."""


def parse_job(config: Mapping[Any, Any]) -> Job:
    values = plain(config)
    name = values.get("recipe") or recipe_of(values)
    if not isinstance(name, str) or name not in RECIPES:
        raise IsotronError(
            f"The config's recipe key is {name!r}, but should be one of {', '.join(RECIPES)}."
            + did_you_mean(str(name), RECIPES)
        )
    translation = translate(values, name, has_defaults="recipe" in values)
    values, problems, unused = translation.values | {"recipe": name}, translation.problems, translation.without_effect
    rest = {key: value for key, value in values.items() if key != "model"}
    run = parse_section(RunConfig, rest, "", problems, ["model", *keys_of(Settings, "model")])
    model = parse_model(values.get("model"), RECIPES[name].schema, problems)
    raise_problems(BAD_CONFIG, [*problems, *run.exp_manager.problems()])
    note = f"These NeMo keys have no effect on the result: {', '.join(unused)}." if unused else None
    return Job(**vars(run), model=model, values=values, note=note)
