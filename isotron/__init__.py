"""NeMo-style Megatron models whose loss and gradient never depend on how a batch is split."""

from typing import TYPE_CHECKING, Any

from isotron.errors import IsotronError

if TYPE_CHECKING:
    from isotron.configs.compose import load_recipe
    from isotron.training.trainer import build_trainer

__all__ = ["IsotronError", "build_trainer", "load_recipe"]

_LAZY = {"build_trainer": "isotron.training.trainer", "load_recipe": "isotron.configs.compose"}


def __getattr__(name: str) -> Any:
    # Import on first use, so that `import isotron` and `isotron --help` do not wait for torch.
    if name not in _LAZY:
        raise AttributeError(f"module 'isotron' has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(_LAZY[name]), name)
