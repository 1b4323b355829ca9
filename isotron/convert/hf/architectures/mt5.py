"""mT5: a T5 that never scales its decoder's output."""

from dataclasses import replace
from typing import Any

from isotron.configs.architecture import EncoderDecoderArchitecture
from isotron.convert.hf.architectures import t5
from isotron.convert.hf.tables import Fields


def _architecture(fields: Fields) -> dict[str, Any]:
    return t5.unscaled_architecture(fields) | {"model_type": "mt5"}


def _config(architecture: EncoderDecoderArchitecture) -> dict[str, Any]:
    return t5.config(architecture) | {"architectures": ["MT5ForConditionalGeneration"]}


FAMILY = replace(t5.FAMILY, architecture=_architecture, config=_config)
