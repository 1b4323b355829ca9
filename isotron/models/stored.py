"""Restores a stored model of any kind, for commands that are given only a path."""

from isotron.models import MegatronBertModel, MegatronGPTModel, MegatronNevaModel, MegatronT5Model
from isotron.models.base import MegatronModel
from isotron.specs.stored import open_whole

_CLASSES: dict[str, type[MegatronModel]] = {
    "gpt": MegatronGPTModel,
    "bert": MegatronBertModel,
    "t5": MegatronT5Model,
    "neva": MegatronNevaModel,
}


def restore_any(name: str, device: str | None = None, dtype: str | None = None) -> MegatronModel:
    return _CLASSES[open_whole(name).description.kind].restore_from(name, map_location=device, dtype=dtype)
