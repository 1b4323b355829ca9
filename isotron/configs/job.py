"""Parses a whole config into a `Job`, and reports all of its problems together."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any, Literal

from isotron.configs.aligned_files import SourceTargetData
from isotron.configs.architecture import (
    BertArchitecture,
    BertOptions,
    EncoderDecoderArchitecture,
    GPTArchitecture,
    GPTOptions,
)
from isotron.configs.bert_tasks import ClassifyOptions, EmbedOptions, TagOptions, TextData
from isotron.configs.corpus_data import BertData, GPTPretrainingData, SpanCorruptionData
from isotron.configs.data import FineTuningData
from isotron.configs.migration import CONFIG_VERSION, ConfigVersion, migrate_config
from isotron.configs.model import ModelConfig, Schema, Settings, parse_model
from isotron.configs.nemo.translation import recipe_of, translate_nemo
from isotron.configs.paths import RUN_FOLDER
from isotron.configs.predictions import prediction_configs
from isotron.configs.saved_config import SavedConfig, saved_config
from isotron.configs.secrets import escaped, mapped
from isotron.configs.section import Positive, Section, keys_of, parse_section, plain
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
    "bert_classify": Recipe("MegatronBertModel", Schema(BertArchitecture, TextData, ClassifyOptions)),
    "bert_tag": Recipe("MegatronBertModel", Schema(BertArchitecture, TextData, TagOptions)),
    "bert_embed": Recipe("MegatronBertModel", Schema(BertArchitecture, TextData, EmbedOptions)),
    "t5_pretrain": Recipe("MegatronT5Model", Schema(EncoderDecoderArchitecture, SpanCorruptionData)),
    "t5_sft": Recipe("MegatronT5Model", Schema(EncoderDecoderArchitecture, SourceTargetData)),
    "neva_pretrain": Recipe("MegatronNevaModel", Schema(NevaArchitecture, NevaData, NevaOptions)),
    "neva_sft": Recipe("MegatronNevaModel", Schema(NevaArchitecture, NevaData, NevaOptions)),
}


@dataclass(frozen=True, kw_only=True)
class RunConfig(Section):
    """The keys beside `model`."""

    recipe: str = ""
    config_version: ConfigVersion = CONFIG_VERSION
    split: Literal["validation", "test"] = "validation"
    write_sample_losses: bool = False
    plan_file: str | None = None
    device_memory_gib: Positive | None = None
    trainer: TrainerConfig = TrainerConfig()
    exp_manager: ExperimentConfig = ExperimentConfig()

    @property
    def is_migrated(self) -> bool:
        """True for the config of a run that an earlier release began."""
        return self.config_version < CONFIG_VERSION


@dataclass(frozen=True)
class Sweep:
    """A job's place in a `--multirun`."""

    number: int
    keys: tuple[str, ...]
    """The keys that the sweep varies."""


@dataclass(frozen=True, kw_only=True)
class Job(RunConfig):
    model: ModelConfig
    values: dict[str, Any]
    """The resolved config, as the user would write it."""
    saved: SavedConfig
    """The config without its secrets, to be saved, logged or listed."""
    note: str | None = None
    """A warning about the NeMo keys that have no effect."""
    sweep: Sweep | None = None
    run_folder: Path | None = None
    """The run folder whose config.yaml this job was read from, if any."""

    @property
    def public_values(self) -> dict[str, Any]:
        return self.saved.public

    def with_data(self, keys: Mapping[str, Any]) -> "Job":
        """Set keys under `model.data` that are valid and hold no secret, in every form of the config."""

        def updated(values: dict[str, Any], change: Callable[[Any], Any] = lambda value: value) -> dict[str, Any]:
            values = deepcopy(values)
            for key, value in keys.items():
                *groups, name = f"model.data.{key}".split(".")
                group = reduce(lambda outer, inner: outer.setdefault(inner, {}), groups, values)
                group[name] = mapped(lambda _, leaf: change(leaf), value)
            return values

        saved = replace(self.saved, written=updated(self.saved.written, escaped), public=updated(self.saved.public))
        model = replace(self.model, data=self.model.data.with_keys(keys))
        return replace(self, model=model, values=updated(self.values), saved=saved)

    def migrated(self, model: dict[str, Any]) -> dict[str, Any]:
        """Migrate the keys under `model` as this job's config was migrated."""
        return migrate_config({"config_version": self.config_version, "recipe": self.recipe, "model": model})["model"]


def known_keys() -> list[str]:
    """List the keys that most recipes have, as suggestions for one that is misspelt or in the wrong group."""
    model = [*keys_of(Settings, "model"), *keys_of(GPTArchitecture, "model"), *keys_of(FineTuningData, "model.data")]
    return [*keys_of(RunConfig), "model", *model]


def parse_model_alone(values: Mapping[str, Any], recipe: str) -> ModelConfig:
    """Parse the keys under `model`, for a model that is built outside a job."""
    translation = translate_nemo({"model": values}, recipe, has_defaults=True)
    problems = translation.problems
    config = parse_model(translation.values.get("model"), RECIPES[recipe].schema, problems)
    raise_problems(BAD_CONFIG, problems)
    return config


def parse_job(config: Mapping[Any, Any], *, is_planned: bool = False) -> Job:
    values = migrate_config(plain(config))
    folder = Path(values.pop(RUN_FOLDER)) if RUN_FOLDER in values else None
    name = values.get("recipe") or recipe_of(values)
    if not isinstance(name, str) or name not in RECIPES:
        raise IsotronError(
            f"The config's recipe key is {name!r}, but should be one of {', '.join(RECIPES)}."
            + did_you_mean(str(name), RECIPES)
        )
    translation = translate_nemo(values, name, has_defaults="recipe" in values)
    values = translation.values | {"recipe": name}
    if values.get("model") is None:
        values["model"] = {}
    problems = translation.problems
    rest = {key: value for key, value in values.items() if key != "model"}
    run = parse_section(RunConfig, rest, "", problems, known_keys())
    model = parse_model(values.get("model"), RECIPES[name].schema, problems)
    if run.plan_file and not is_planned:
        problems.append("plan_file is for `isotron plan` alone. Leave it out.")
    problems += [*run.trainer.problems(), *run.exp_manager.problems()]
    unused = [*translation.without_effect, *run.exp_manager.idle_keys()]
    for split, predicting in prediction_configs(model.data).items():
        problems += predicting.metric_problems(f"model.data.{split}_ds")
        unused += predicting.idle_keys(f"model.data.{split}_ds")
    saved = saved_config(values, config)
    problems += () if run.is_migrated else saved.problems()  # A run that has begun must open, even with a secret.
    raise_problems(BAD_CONFIG, problems)
    note = f"These NeMo keys have no effect on the result: {', '.join(unused)}." if unused else None
    return Job(**vars(run), model=model, values=values, saved=saved, note=note, run_folder=folder)
