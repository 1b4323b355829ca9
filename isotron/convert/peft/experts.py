"""Adapters on experts. peft puts them on transformers' stacked parameters, which `target_parameters` names.

It stores the matrices of all experts as one pair: A is `[experts * rank, inputs]` and B is `[outputs, rank * experts]`.
"""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from isotron.convert.lazy import Box, LazyTensor, stacked, stacked_rows

PARAMETERS = {"linear_fc1": "gate_up_proj", "linear_fc2": "down_proj"}
"""transformers' names for our stacks, in the order in which peft wraps them."""
INNER = ".base_layer"
"""The suffix for the first of two adapted parameters of a module, since the second's wrapper holds the first's."""
EXPERTS_MODULE = re.compile(rf"(?P<module>.*\.experts)(?P<is_inner>{re.escape(INNER)})?")


def experts_module(of_one_expert: str) -> str:
    """Name the module that holds all experts, given the name that one expert's projection is stored under."""
    return re.sub(r"\.\w+\.experts\..*", ".mlp.experts", of_one_expert)


def as_in_peft(ours: str, module: str, own: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Convert the adapters of our stack `ours` to peft's tensors. transformers keeps that stack in `module`."""
    a, b = own[f"{ours}.lora_a"], own[f"{ours}.lora_b"]
    count, outputs, rank = b.shape

    def read_b(box: Box) -> Tensor:
        rows, columns = box
        return b.read((slice(0, count), rows, slice(0, rank))).permute(1, 2, 0).flatten(1)[:, columns]

    is_inner = ours.endswith("linear_fc1") and f"{ours.removesuffix('linear_fc1')}linear_fc2.lora_a" in own
    wrapper = module + INNER if is_inner else module
    return {
        f"{wrapper}.lora_A.weight": stacked_rows([a.at(index) for index in range(count)]),
        f"{wrapper}.lora_B.weight": LazyTensor(torch.Size([outputs, rank * count]), b.dtype, read_b),
    }


def as_stacks(a: LazyTensor, b: LazyTensor, count: int) -> tuple[LazyTensor, LazyTensor]:
    """Split peft's pair of matrices into a pair for each of `count` experts."""
    rank = a.shape[0] // count

    def read_b(box: Box) -> Tensor:
        experts, rows, columns = box
        block = b.read((rows, slice(0, rank * count)))
        return block.unflatten(1, (rank, count)).permute(2, 0, 1)[experts, :, columns]

    a_stack = stacked([a.rows(index * rank, rank) for index in range(count)])
    return a_stack, LazyTensor(torch.Size([count, b.shape[0], rank]), b.dtype, read_b)
