"""Plain versions of torch's CUDA-only operators, as strict about their arguments as the real ones."""

import torch

from isotron.nn import cpu_kernels

FLASH_DTYPES = [torch.bfloat16, torch.float16]
calls = []
"""The arguments of each forward pass of flash attention."""


def attend_by_sequence(query, key, value, query_offsets, key_offsets, key_lengths, reach, scale, dropout, seed):
    """`reach` is how far a query sees to the left and to the right, or -1 for no limit.

    A sequence's last query stands at its last key.
    """
    generator, group = torch.Generator().manual_seed(seed), query.shape[1] // key.shape[1]
    left, right = (len(key) + len(query) if each < 0 else each for each in reach)
    outputs = []
    for i, length in enumerate(key_lengths):
        own, theirs = slice(query_offsets[i], query_offsets[i + 1]), slice(key_offsets[i], key_offsets[i] + length)
        keys, values = (each[theirs].float().repeat_interleave(group, 1) for each in (key, value))
        scores = torch.einsum("qhc,khc->hqk", query[own].float(), keys) * scale
        shift = length - scores.shape[1]
        in_sight = torch.ones(scores.shape[1:], dtype=torch.bool).tril(shift + right).triu(shift - left)
        probs = scores.masked_fill(~in_sight, -torch.inf).softmax(2)
        probs = probs * (torch.rand(probs.shape, generator=generator) >= dropout) / (1 - dropout)
        outputs.append(torch.einsum("hqk,khc->qhc", probs, values))
    return torch.cat(outputs).to(query.dtype)


def _flash(given, seed):
    query, key, value = given["query"], given["key"], given["value"]
    assert query.dtype == key.dtype == value.dtype in FLASH_DTYPES
    assert query.ndim == 3
    assert query.shape[2] % 8 == 0
    assert query.shape[2] <= 256
    assert all(each.stride(2) == 1 for each in (query, key, value))
    assert given["cum_seq_q"].dtype == given["cum_seq_k"].dtype == torch.int32
    query_offsets, key_offsets = given["cum_seq_q"].tolist(), given["cum_seq_k"].tolist()
    lengths = given["cum_seq_k"].diff() if given.get("seqused_k") is None else given["seqused_k"]
    assert lengths.dtype == torch.int32
    assert (given["max_q"], given["max_k"]) == (given["cum_seq_q"].diff().max(), lengths.max())
    # The real one leaves the outputs and gradients of whatever no sequence covers as it finds them in memory.
    assert (query_offsets[0], query_offsets[-1], key_offsets[-1]) == (0, len(query), len(key))
    assert key_offsets[0] == 0 or given.get("seqused_k") is not None
    left, right = (-1 if given.get(name) is None else given[name] for name in ("window_size_left", "window_size_right"))
    reach = left, 0 if given["is_causal"] else right
    return attend_by_sequence(
        query, key, value, query_offsets, key_offsets, lengths.tolist(), reach, given["scale"], given["dropout_p"], seed
    )


def flash_forward(given):
    calls.append(given)
    seed = torch.randint(2**31, ()) if given["dropout_p"] else torch.tensor(0)
    return _flash(given, int(seed)), torch.zeros(0), seed, torch.zeros(()), torch.zeros(0)


def flash_backward(given):
    """Like the real one, it is not told of `seqused_k`."""
    inputs = {name: given[name].detach() for name in ("query", "key", "value")}
    # The dispatcher has switched autograd off by the time that it reaches a kernel.
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False), torch.enable_grad():
        inputs = {name: tensor.clone().requires_grad_() for name, tensor in inputs.items()}
        output = _flash(given | inputs, int(given["rng_state"]))
        return torch.autograd.grad(output, list(inputs.values()), given["grad_out"])


def add_half_product(given):
    total, left, right = given["self"], given["mat1"], given["mat2"]
    assert left.dtype == right.dtype in (torch.bfloat16, torch.float16)
    assert total.dtype == given["out"].dtype == given["out_dtype"] == torch.float32
    return given["out"].copy_(total + left.float() @ right.float())


def grouped_matmul(given):
    """Hopper's. What it would stop at with a device-side assertion is asserted too."""
    left, right, ends = given["self"], given["mat2"], given["offs"]
    assert left.dtype == right.dtype == torch.bfloat16
    assert ends.dtype == torch.int32
    assert len(ends) < 1024
    for matrix in (left, right):
        assert matrix.data_ptr() % 16 == 0
        assert sorted(stride % 8 for stride in matrix.stride()) == [0] * (matrix.ndim - 1) + [1]
        assert 1 in matrix.stride()[-2:]
    counts = ends.diff(prepend=ends.new_zeros(1)).tolist()
    if right.ndim == 3:
        return torch.cat([run @ matrix for run, matrix in zip(left.split(counts), right, strict=True)])
    # The weights' gradient. Only with these strides may a run be empty, or of any length.
    assert left.stride(0) == right.stride(1) == 1
    return torch.stack([run @ other for run, other in zip(left.split(counts, 1), right.split(counts), strict=True)])


def _attend_in_spans(given, query, key, value, bias):
    """Compute what our Triton kernels do from their table of spans, with all scores at once."""
    assert all(each.is_contiguous() for each in given.values() if isinstance(each, torch.Tensor))
    in_span = torch.zeros(len(query), len(key), dtype=torch.bool)
    key_positions = torch.zeros(len(query), len(key), dtype=torch.long)
    for query_start, query_stop, key_start, key_stop, shift in given["spans"].tolist():
        in_span[query_start:query_stop, key_start:key_stop] = True
        key_positions[query_start:query_stop, key_start:key_stop] = torch.arange(key_start, key_stop) + shift
    distances = key_positions - given["positions"][:, None]
    is_seen = in_span & (-given["behind"] <= distances) & (distances <= given["ahead"])
    key, value = (each.repeat_interleave(given["HEADS"] // given["GROUPS"], 1) for each in (key, value))
    scores = cpu_kernels.soft_capped(torch.einsum("qhc,khc->hqk", query, key) * given["scale"], given["cap"])
    if bias is not None:
        scores = scores + bias[:, distances.clamp(-given["REACH"], given["REACH"]) + given["REACH"]]
    probs = scores.masked_fill(~is_seen, -torch.inf).softmax(2)
    if given["places"] is not None:
        ones = torch.ones(*given["places"].shape, int(key_positions.max()) + 1)
        factors = cpu_kernels.dropout(ones, given["places"], given["seed"], 0, given["threshold"] / 2**16)
        probs = probs * factors.gather(2, key_positions.expand_as(probs))
    return torch.einsum("hqk,khc->qhc", probs, value)


def _tiled_inputs(given):
    names = ("query", "key", "value", "bias")
    return {name: None if given[name] is None else given[name].detach().float().requires_grad_() for name in names}


def tiled_forward(given):
    assert given["sinks"] is None
    given["output"].copy_(_attend_in_spans(given, **_tiled_inputs(given)).detach())


def tiled_backward(given):
    """Stand in for either backward kernel. The bias's whole gradient goes to the first query's row."""
    with torch.enable_grad():
        inputs = _tiled_inputs(given)
        _attend_in_spans(given, **inputs).backward(given["output_grad"].float())
    for name, tensor in inputs.items():
        if (grad := given.get(f"{name}_grad")) is not None:
            (grad[:, 0] if name == "bias" else grad).copy_(tensor.grad)


TILED_ATTENTION = {
    "forward_kernel": tiled_forward,
    "query_gradient_kernel": tiled_backward,
    "key_gradient_kernel": tiled_backward,
}
KERNELS = {
    torch.ops.aten._grouped_mm.default: grouped_matmul,
    torch.ops.aten._flash_attention_forward.default: flash_forward,
    torch.ops.aten._flash_attention_backward.default: flash_backward,
    torch.ops.aten.addmm.dtype_out: add_half_product,
}
