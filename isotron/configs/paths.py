"""The keys under `model` that name files. A file can have many paths, so paths never identify a run."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, fields, is_dataclass, replace
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, open_dict

from isotron.configs.corpus_data import Blend
from isotron.configs.model import ModelConfig
from isotron.configs.section import flatten

RUN_FOLDER = "run_folder"
"""The key that records which folder a run's own config.yaml was read from. It is never saved."""
FOLDER_KEYS = ("exp_dir", "name", "explicit_log_dir")
"""The keys under `exp_manager` that say where a run goes."""
START = "model.restore_from_path"
WEIGHTS_KEY = re.compile(r"model\.((peft\.)?restore_from_path|reference_path|mm_cfg\.\w+\.from_pretrained)")
SAMPLES_KEY = re.compile(r"model\.data\.(train_ds\.file_names|data_prefix(\.train)?|data_path)")
TRAINED_KEY = re.compile(
    rf"{WEIGHTS_KEY.pattern}|{SAMPLES_KEY.pattern}"
    r"|model\.data\.(image_folder|chat_template|train_ds\.tgt_file_name)|model\.tokenizer\.(type|model|vocab_file|merge_file)"
)
"""Matches the keys of all files that affect the trained weights."""
_PATH_KEY = re.compile(
    rf"{TRAINED_KEY.pattern}|model\.data\.(\w+_ds\.(file_names|tgt_file_name)|data_prefix\.\w+|\w+_data_path)"
)


def paths_of(config: ModelConfig) -> dict[str, list[str]]:
    """List the paths under each key that has any, including those of validation and test data."""
    values = asdict(config)
    paths = {}
    for key, value in flatten(values | values.pop("options"), "model").items():
        if value and _PATH_KEY.fullmatch(key):
            names = value if isinstance(value, list) else [value]
            paths[key] = Blend.parse(value).prefixes if "data_prefix" in key else names
    return paths


def with_paths(config: ModelConfig, new_names: Mapping[str, str]) -> ModelConfig:
    """Replace the paths that `new_names` lists, under whichever keys they appear."""

    def renamed(value: Any, key: str) -> Any:
        if is_dataclass(value) and not isinstance(value, type):
            prefix = key.removesuffix(".options")
            children = {each.name: getattr(value, each.name) for each in fields(value)}
            return replace(value, **{name: renamed(child, f"{prefix}.{name}") for name, child in children.items()})
        if not _PATH_KEY.fullmatch(key):
            return value
        if isinstance(value, Mapping):
            return {split: renamed(each, key) for split, each in value.items()}
        return [renamed(each, key) for each in value] if isinstance(value, list) else new_names.get(value, value)

    return renamed(config, "model")


def real_path(name: str | Path) -> str:
    """Return a canonical path: absolute, and without `~`, `..` or links. A Hub name is returned unchanged."""
    return str(name) if "://" in str(name) else os.path.realpath(os.path.expanduser(name))  # noqa: PTH111


def is_on_hub(key: str, name: str) -> bool:
    """Tell a name on the Hugging Face Hub from a path. NeMo's files name a vision tower there without a scheme."""
    is_bare_name = re.fullmatch(r"\w[\w-]*/\w[\w.-]*", name) and not Path(name).parent.exists()
    return "://" in name or bool(is_bare_name and key.endswith("vision_encoder.from_pretrained"))


def note_run_folder(config: DictConfig, file: Path, overrides: Iterable[str]) -> None:
    """If `file` is a run's own config, and no override sends the job elsewhere, note where that run is now."""
    is_in_run_folder = any(file.with_name(name).exists() for name in (".job", "checkpoints"))
    keys = {override.lstrip("+").partition("=")[0] for override in overrides}
    if file.name == "config.yaml" and is_in_run_folder and not any(f"exp_manager.{key}" in keys for key in FOLDER_KEYS):
        with open_dict(config):
            config[RUN_FOLDER] = str(file.parent)
