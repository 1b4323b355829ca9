"""Joins the tensors of an archive's ranks into whole ones, with our names and our order of rows."""

import re
from collections.abc import Iterator, Mapping, Sequence

import torch

from isotron.configs.architecture import Stack
from isotron.configs.limits import MAX_LAYERS, MAX_RANKS, require_at_most
from isotron.convert.hf.tables import TensorRule
from isotron.convert.lazy import LazyTensor, stacked_columns, stacked_rows
from isotron.convert.nemo.archive import Archive
from isotron.convert.nemo.config import KeyGroup, NemoConfig
from isotron.convert.nemo.names import SECOND_HALF, our_name
from isotron.convert.nemo.tensor_files import DISTRIBUTED, read_distributed, read_state_dict
from isotron.errors import IsotronError

_RANK_FILE = "model_weights.ckpt"
_LAYER = re.compile(r"(?P<stack>encoder|decoder)\.layers\.((?P<number>\d+)\.)?(?P<rest>.*)")
_SPLIT_BY_ROWS = re.compile(
    r"embedding\.word_embeddings\.weight|output_layer\.\w+"
    r"|(en|de)coder\..*\.(linear_(qkv|q|kv|fc1|fc1_2)\.\w+|lora_b)"
)
_SPLIT_BY_COLUMNS = re.compile(r"(en|de)coder\..*\.linear_(proj|fc2)\.(weight|lora_a)")
_FUSED_PROJECTIONS = {"linear_qkv": 3, "linear_kv": 2}

Tensors = dict[str, LazyTensor]


def read_weights(archive: Archive, config: NemoConfig, stacks: Mapping[str, Stack]) -> Tensors:
    """Open the archive's weights. `stacks` holds the architecture's stacks, under the names in `config.stacks`."""
    whole: Tensors = {}
    for ranks in _stages(archive, config, stacks):
        for name in ranks[0]:
            if not all(name in rank and rank[name].shape == ranks[0][name].shape for rank in ranks):
                raise IsotronError(f"The tensor ranks of {archive.path} disagree about the weight {name}.")
            # A later stage may have a copy of the embeddings or of a table of positions.
            whole.setdefault(name, _joined(name, [rank[name] for rank in ranks], config, stacks))

    for name in [name for name in whole if SECOND_HALF in name]:
        gates = name.replace(SECOND_HALF, "mlp.linear_fc1")
        if gates in whole and whole[gates].shape == whole[name].shape:
            whole[gates] = stacked_rows([whole[gates], whole.pop(name)])
    for stack, keys in config.stacks().items():
        if _has_zero_centered_norms(keys, config):
            scales = [name for name in whole if re.fullmatch(rf"({stack}|embedding)\..*layernorm\.weight", name)]
            whole |= {name: whole[name].to(torch.float32).plus(1) for name in scales}
    return whole


def _stages(archive: Archive, config: NemoConfig, stacks: Mapping[str, Stack]) -> Iterator[list[Tensors]]:
    """Yield each pipeline stage's tensors, by tensor rank. Layers are numbered within the whole model."""
    if any(name.startswith(f"{DISTRIBUTED}/") for name in archive.members):
        yield [_renamed(read_distributed(archive), config, {})]
        return
    if _RANK_FILE in archive.members:
        yield [_renamed(read_state_dict(archive[_RANK_FILE]), config, {})]
        return
    tensor_size = config.count("tensor_model_parallel_size", 1, MAX_RANKS)
    num_stages = config.count("pipeline_model_parallel_size", 1, MAX_LAYERS)
    if tensor_size == num_stages == 1:
        raise IsotronError(f"{archive.path} has no {_RANK_FILE} and no folder {DISTRIBUTED}.")
    if num_stages > 1 and config.get("virtual_pipeline_model_parallel_size", 1) != 1:
        raise IsotronError(f"{archive.path} has a virtual_pipeline_model_parallel_size, whose files are not read.")
    for stage in range(num_stages):
        first_layers = _first_layers(config, stacks, stage, num_stages)
        folders = [
            f"mp_rank_{rank:02d}" if num_stages == 1 else f"tp_rank_{rank:02d}_pp_rank_{stage:03d}"
            for rank in range(tensor_size)
        ]
        yield [_renamed(read_state_dict(archive[f"{each}/{_RANK_FILE}"]), config, first_layers) for each in folders]


def _first_layers(config: NemoConfig, stacks: Mapping[str, Stack], stage: int, num_stages: int) -> dict[str, int]:
    """Find the number of the stage's first layer in each stack that it holds a part of."""
    stages = dict.fromkeys(stacks, range(num_stages))
    if len(stacks) > 1 and num_stages > 1:
        split = config.count("pipeline_model_parallel_split_rank", 1, MAX_LAYERS)
        stages = {"encoder": range(split), "decoder": range(split, num_stages)}
    return {
        name: stack.num_layers // len(stages[name]) * stages[name].index(stage)
        for name, stack in stacks.items()
        if stage in stages[name]
    }


def _renamed(tensors: Tensors, config: NemoConfig, first_layers: Mapping[str, int]) -> Tensors:
    result = {}
    for key, tensor in tensors.items():
        if (name := our_name(key, config)) is None:
            continue
        if (layer := _LAYER.fullmatch(name)) is None:
            result[name] = tensor
        elif layer["number"] is None:  # The tensor stacks all layers along its first axis.
            require_at_most(tensor.shape[0], MAX_LAYERS, f"The number of layers in the archive's {key}")
            result |= {f"{layer['stack']}.layers.{i}.{layer['rest']}": tensor.at(i) for i in range(tensor.shape[0])}
        else:
            number = first_layers.get(layer["stack"], 0) + int(layer["number"])
            result[f"{layer['stack']}.layers.{number}.{layer['rest']}"] = tensor
    return result


def _joined(name: str, parts: Sequence[LazyTensor], config: NemoConfig, stacks: Mapping[str, Stack]) -> LazyTensor:
    if _SPLIT_BY_COLUMNS.fullmatch(name):
        return stacked_columns(parts)
    if not _SPLIT_BY_ROWS.fullmatch(name):
        return parts[0]
    stack_name = name.partition(".")[0]
    module, kind = name.split(".")[-2:]
    if stack_name not in stacks or kind == "lora_a":
        return stacked_rows(parts)
    stack = stacks[stack_name]
    keys = config.stacks()[stack_name]
    if module in _FUSED_PROJECTIONS and keys.get("megatron_legacy") and not config.is_mcore:
        # Each rank has all its queries, then all its keys, then all its values.
        heads = max(stack.num_attention_heads // len(parts), 1)
        by_head = TensorRule([name], groups=heads, fused=_FUSED_PROJECTIONS[module])
        return stacked_rows([by_head.combine([part]) for part in parts])
    if module == "linear_fc1" and stack.is_gated and (config.is_mcore or keys.get("activation").startswith("fast-")):
        # Each rank has its gates, then its values.
        return TensorRule([name], groups=2).combine(parts)
    return stacked_rows(parts)


def _has_zero_centered_norms(keys: KeyGroup, config: NemoConfig) -> bool:
    is_zero_centered = config.is_mcore and keys.get("layernorm_zero_centered_gamma", False)
    return is_zero_centered or str(keys.get("normalization")).lower() == "layernorm1p"
