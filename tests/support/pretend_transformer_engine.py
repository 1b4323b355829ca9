"""Plain code behind the signatures of Transformer Engine's modules, for use on the pretend GPU."""

import ast
import inspect
from collections import Counter
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import torch

from isotron.nn import layers
from isotron.parallel import mcore
from tests.support.pretend_gpu import as_a_kernel
from tests.support.pretend_kernels import attend_by_sequence

calls = Counter()


@cache
def signature(name, method):
    """Read the signature from the source, because without Transformer Engine, megatron-core's classes are mocks."""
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
            self.fuse_wgrad_accumulation = False

        def forward(self, hidden):
            calls["accumulating"] += self.fuse_wgrad_accumulation
            self.gradient_accumulation_fusion = self.fuse_wgrad_accumulation
            return super().forward(hidden)

    return Checked


def norm(*args, **kwargs):
    fit("TENorm", "__new__", *args, **kwargs)
    return layers.Norm(*args, **kwargs)


class Attention(torch.nn.Module):
    def __init__(self, config, **arguments):
        super().__init__()
        fit("TEDotProductAttention", "__init__", config, **arguments)
        self.config, self.group = config, arguments["pg_collection"].cp
        self.scale = arguments["softmax_scale"] or config.kv_channels**-0.5

    def forward(self, query, key, value, mask, attn_mask_type, packed_seq_params):
        packing = packed_seq_params
        assert (mask, packing.qkv_format) == (None, "thd")
        assert packing.cu_seqlens_q_padded is packing.cu_seqlens_kv_padded is None  # They would cost a wait.
        reach = self.config.window_size or (-1, 0 if attn_mask_type.name == "causal" else -1)
        calls["ring" if self.config.context_parallel_size > 1 else "thd"] += 1
        return as_a_kernel(self._attend, query, key, value, packing.cu_seqlens_q, packing.cu_seqlens_kv, reach)

    def _attend(self, query, key, value, query_offsets, key_offsets, reach):
        assert query_offsets.dtype == torch.int32
        assert torch.equal(query_offsets, key_offsets)
        offsets, size = query_offsets.tolist(), self.config.context_parallel_size
        assert offsets[-1] == len(query) * size
        dropout = self.config.attention_dropout if self.training else 0
        rest = offsets, offsets, key_offsets.diff().tolist(), reach, self.scale, dropout, int(torch.randint(2**31, ()))
        if size == 1:
            return attend_by_sequence(query, key, value, *rest).flatten(1)
        # Of every sequence's 2 * size chunks, a rank has the one of its number from the start, and from the end.
        chunks = [torch.arange(*each).view(2 * size, -1) for each in pairwise(offsets)]
        places = [torch.cat([each[[rank, -1 - rank]].flatten() for each in chunks]) for rank in range(size)]
        gather, order = mcore.tensor_parallel.gather_from_sequence_parallel_region, torch.cat(places).argsort()
        whole = (gather(tensor, group=self.group)[order] for tensor in (query, key, value))
        return attend_by_sequence(*whole, *rest)[places[self.group.rank()]].flatten(1)


@contextmanager
def pretend_transformer_engine():
    """Yields how often each part was used."""
    calls.clear()
    local = mcore.tensor_parallel
    with patch.multiple(
        mcore.transformer_engine,
        HAVE_TE=True,
        TEColumnParallelLinear=checked("TEColumnParallelLinear", local.ColumnParallelLinear),
        TERowParallelLinear=checked("TERowParallelLinear", local.RowParallelLinear),
        TENorm=type("TENorm", (), {"__new__": lambda _, *args, **kwargs: norm(*args, **kwargs)}),
        TEDotProductAttention=Attention,
    ):
        yield calls
