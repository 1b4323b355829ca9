"""Plain CPU code behind the signatures of the CUDA kernels, so that the code that calls them runs without a GPU."""

import ast
import inspect
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import torch
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from isotron.engine import adapter, attention, fused_attention, layers, mcore, step
from isotron.engine.backend import Backend

# On CUDA, megatron-core's own code runs in place of these.
KERNELS = {
    "linear_with_grad_accumulation_and_async_allreduce",
    "linear_with_frozen_weight",
    "apply_rotary_pos_emb",
    "F",
}
calls = Counter()


@cache
def signature(name, method):
    """Without Transformer Engine, megatron-core's classes for it are mocks, so the signature comes from the source."""
    tree = ast.parse(Path(mcore.transformer_engine.__file__).read_text())
    (owner,) = (node for node in tree.body if isinstance(node, ast.ClassDef) and node.name == name)
    (function,) = (node for node in owner.body if getattr(node, "name", None) == method)
    for argument in (*function.args.args, *function.args.kwonlyargs):
        argument.annotation = None
    return inspect.signature(eval(f"lambda {ast.unparse(function.args)}: None"))


def fit(owner, method, /, *args, **kwargs):
    signature(owner, method).bind(None, *args, **kwargs)
    calls[owner] += 1


def checked(name, local):
    class Checked(local):
        def __init__(self, *args, **kwargs):
            fit(name, "__init__", *args, **kwargs)
            super().__init__(*args, **kwargs)

    return Checked


def norm(*args, **kwargs):
    fit("TENorm", "__new__", *args, **kwargs)
    return layers.Norm(*args, **kwargs)


def by_sequence(query, key, value, query_borders, key_borders, window, scale):
    """`window` is how far a query sees to the left and to the right, or -1 for no limit."""
    assert query_borders.dtype == key_borders.dtype == torch.int32
    assert (query_borders[-1], key_borders[-1]) == (len(query), len(key))
    outputs, (left, right) = [], (len(key) if reach < 0 else reach for reach in window)
    for own, theirs in zip(pairwise(query_borders), pairwise(key_borders), strict=True):
        pieces = query[slice(*own)], key[slice(*theirs)], value[slice(*theirs)]
        mask = torch.ones(len(pieces[0]), len(pieces[1]), dtype=torch.bool).tril(right).triu(-left)
        heads_first = (piece.transpose(0, 1) for piece in pieces)
        outputs.append(scaled_dot_product_attention(*heads_first, mask, scale=scale, enable_gqa=True).transpose(0, 1))
    return torch.cat(outputs)


def torchs_kernel(*args, **kwargs):
    given = inspect.signature(varlen_attn).bind(*args, **kwargs).arguments
    assert (given["max_q"], given["max_k"]) == (given["cu_seq_q"].diff().max(), given["cu_seq_k"].diff().max())
    calls["varlen_attn"] += 1
    return by_sequence(*args[:5], given["window_size"], given["scale"])


class Attention(torch.nn.Module):
    def __init__(self, config, **arguments):
        super().__init__()
        fit("TEDotProductAttention", "__init__", config, **arguments)
        self.config, self.scale, self.group = config, arguments["softmax_scale"], arguments["pg_collection"].cp

    def forward(self, query, key, value, mask, attn_mask_type, packed_seq_params):
        packing, size = packed_seq_params, self.config.context_parallel_size
        assert (mask, packing.qkv_format) == (None, "thd")
        window = self.config.window_size or (-1, 0 if attn_mask_type.name == "causal" else -1)
        sizes = packing.cu_seqlens_q, packing.cu_seqlens_kv, window, self.scale
        calls["ring" if size > 1 else "thd"] += 1
        if size == 1:
            return by_sequence(query, key, value, *sizes).flatten(1)
        # Of every sequence's 2 * size chunks, a rank has the one of its number from the start, and from the end.
        chunks = [torch.arange(*each).view(2 * size, -1) for each in pairwise(packing.cu_seqlens_q_padded.tolist())]
        places = [torch.cat([each[[rank, -1 - rank]].flatten() for each in chunks]) for rank in range(size)]
        gather, order = mcore.tensor_parallel.gather_from_sequence_parallel_region, torch.cat(places).argsort()
        whole = (gather(tensor, group=self.group)[order] for tensor in (query, key, value))
        return by_sequence(*whole, *sizes)[places[self.group.rank()]].flatten(1)


@contextmanager
def as_if_on_cuda(transformer_engine):
    calls.clear()
    local, bindings = mcore.tensor_parallel, adapter._bindings
    classes = {
        "TEColumnParallelLinear": checked("TEColumnParallelLinear", local.ColumnParallelLinear),
        "TERowParallelLinear": checked("TERowParallelLinear", local.RowParallelLinear),
        "TENorm": type("TENorm", (), {"__new__": lambda _, *args, **kwargs: norm(*args, **kwargs)}),
        "TEDotProductAttention": Attention,
    }
    with ExitStack() as stack:
        for replacement in (
            patch.multiple(mcore.transformer_engine, **classes),
            patch.object(Backend, "choose", lambda *_: Backend(True, transformer_engine, False, transformer_engine)),
            patch.object(
                adapter, "_bindings", lambda *key: [each for each in bindings(*key) if each[1] not in KERNELS]
            ),
            patch.object(attention, "has_fused_kernel", lambda _: True),
            patch.object(fused_attention, "varlen_attn", torchs_kernel),
            patch.object(step, "suits_flash_attention", lambda *_: True),
        ):
            stack.enter_context(replacement)
        yield calls
