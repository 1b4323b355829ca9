"""Records the dtype that a model was imported in, and rounds to it on export. Training always stores fp32."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from isotron.convert.folders import PRECISION_FILE
from isotron.convert.lazy import Box, LazyTensor
from isotron.convert.tensors import read_json
from isotron.errors import IsotronError
from isotron.seeding import derive_seed

DTYPES = ("float32", "bfloat16", "float16")
_FLOAT32_NOISE = 2**-10
"""A weight that is off by less than this fraction of the gap between two numbers was only converted, not trained."""


@dataclass(frozen=True)
class Precision:
    dtype: str = "float32"
    float32_weights: tuple[str, ...] = ()
    """The weights that a half-precision model does not have in `dtype`, such as its norms or routers."""

    @classmethod
    def of(cls, weights: Mapping[str, LazyTensor]) -> "Precision":
        """Find the dtype that most of the parameters have."""
        counts: Counter[torch.dtype] = Counter()
        for weight in weights.values():
            counts[weight.dtype] += weight.shape.numel()
        dtype = max(counts, key=counts.__getitem__, default=torch.float32)
        if (dtype_name := str(dtype).removeprefix("torch.")) not in DTYPES[1:]:
            return cls()
        return cls(dtype_name, tuple(name for name, weight in weights.items() if weight.dtype != dtype))

    @classmethod
    def read(cls, folder: Path) -> "Precision":
        """Read a saved model's record. A model without one is exported in fp32."""
        path = folder / PRECISION_FILE
        values = read_json(path) if path.exists() else {}
        dtype, names = values.get("dtype", "float32"), values.get("float32_weights", [])
        if dtype not in DTYPES or not isinstance(names, list):
            raise IsotronError(f"{path} should have a dtype ({', '.join(DTYPES)}) and a list of float32_weights.")
        return cls(dtype, tuple(map(str, names)))

    def write(self, folder: Path) -> None:
        if self != Precision():
            (folder / PRECISION_FILE).write_text(json.dumps(asdict(self), indent=2))


def rounded(name: str, tensor: LazyTensor, dtype: str, stochastic: bool = False) -> LazyTensor:
    """Convert a weight to `dtype`. Reading it fails at a value that would become infinite."""
    target = getattr(torch, dtype)

    def read(box: Box) -> Tensor:
        block = tensor.read(box)
        result = block.to(target)
        if result.isinf().any() and len(too_large := block[result.isinf() & block.isfinite()]):
            raise IsotronError(
                f"{name} has the value {too_large[0]:g}, but {dtype} ends at {torch.finfo(target).max:g}. "
                "Export with --dtype float32" + " or --dtype bfloat16" * (dtype == "float16") + "."
            )
        if not stochastic:
            return result
        return _rounded_stochastically(block, result, derive_seed(0, name, *(side.start for side in box)))

    return tensor if tensor.dtype == target else replace(tensor, dtype=target, read=read)


def _rounded_stochastically(exact: Tensor, nearest: Tensor, seed: int) -> Tensor:
    """Round to either neighbour, with the probabilities that make the result unbiased.

    Training starts from weights that the dtype holds exactly, and may move them by less than half the gap between two
    of its numbers. Rounding to the nearest would then undo the training.
    """
    error = exact - nearest
    other = nearest.nextafter(torch.full_like(nearest, torch.inf).copysign_(error))
    chance = error.div_(other - nearest)
    uniform = torch.empty_like(chance).uniform_(generator=torch.Generator().manual_seed(seed))
    return torch.where(uniform.clamp_(min=_FLOAT32_NOISE) < chance, other, nearest)
