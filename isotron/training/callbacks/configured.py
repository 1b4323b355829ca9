"""Builds the callbacks that `trainer.callbacks` names."""

from lightning.pytorch import Callback
from torch import nn

from isotron.configs.targets import build_target
from isotron.configs.trainer import TrainerConfig


def configured_callbacks(config: TrainerConfig) -> list[Callback]:
    return [build_target(key, entry, Callback, (nn.Module,)) for key, entry in config.callback_entries().items()]
