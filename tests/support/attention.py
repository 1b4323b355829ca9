"""Attention from its definition in fp64, and the cases on which our kernel is compared with it."""

from dataclasses import dataclass, field

import torch

from isotron.nn.attention.blocks import Blocks
from isotron.nn.attention.scoring import Bias, Scoring
from isotron.nn.dropout import Mask
from tests.support import dropout
from tests.support.runs import ON_GPU

DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
SEED, PROB, REACH = 2**63 - 25, 0.3, 11


@dataclass(frozen=True)
class Case:
    """A table as in `masks.py`, and the features of one call."""

    table: list
    row_length: int
    is_causal: bool = True
    window: int | None = None
    heads: tuple = (2, 1)
    channels: int = 16
    scale: float | None = None
    cap: float | None = None
    features: set = field(default_factory=set)

    @property
    def rows(self):
        return self.table[-1][0] + 1

    def keys_of_queries(self):
        """Give each query's keys in order, and its own position among them."""
        keys = []
        for row, count, start, stop, *trailing in self.table:
            keys = [*keys, *range(row * self.row_length + start, row * self.row_length + stop)]
            end = len(keys) - sum(trailing)
            yield from ((keys, position) for position in range(end - count, end))
            keys = [] if count else keys

    def sees(self, distance):
        return abs(distance) < (self.window or 10**6) and not (self.is_causal and distance > 0)

    def inputs(self, dtype):
        generator = torch.Generator().manual_seed(0)
        heads, groups = self.heads
        of_keys = self.rows, self.row_length, groups, self.channels
        shapes = {"query": (self.rows, sum(line[1] for line in self.table) // self.rows, heads, self.channels)}
        shapes |= {"key": of_keys, "value": of_keys, "output": shapes["query"]}
        shapes |= {"bias": (heads, 2 * REACH + 1)} if "bias" in self.features else {}
        shapes |= {"sinks": (heads,)} if "sinks" in self.features else {}
        return {name: torch.randn(shape, generator=generator).to(dtype) for name, shape in shapes.items()}


def place(head, query):
    return (head << 54) + (query // 7 << 32) + query


def by_definition(case, query, key, value, bias=None, sinks=None):
    """One query at a time."""
    heads, groups = case.heads
    key, value = (each.flatten(0, 1).repeat_interleave(heads // groups, 1) for each in (key, value))
    outputs = []
    for index, (own, (keys, position)) in enumerate(zip(query.flatten(0, 1), case.keys_of_queries(), strict=True)):
        seen = torch.tensor([each for each in range(len(keys)) if case.sees(each - position)])
        keys = torch.tensor(keys)[seen]
        scores = torch.einsum("hc,khc->hk", own, key[keys]) * (case.scale or case.channels**-0.5)
        if case.cap:
            scores = case.cap * torch.tanh(scores / case.cap)
        if bias is not None:
            scores = scores + bias[:, (seen - position).clamp(-REACH, REACH) + REACH]
        probs = scores.exp() / (scores.exp().sum(1) + (0 if sinks is None else sinks.exp()))[:, None]
        if "dropout" in case.features:
            factors = [dropout.factors(SEED, place(head, index), int(seen[-1]) + 1, PROB) for head in range(heads)]
            probs = probs * torch.tensor(factors, dtype=probs.dtype)[:, seen]
        outputs.append(torch.einsum("hk,khc->hc", probs, value[keys]))
    return torch.stack(outputs).view(query.shape)


def through(function):
    def attend(case, query, key, value, bias=None, sinks=None):
        device = query.device
        places = torch.tensor([[place(h, q) for q in range(query.shape[:2].numel())] for h in range(case.heads[0])])
        mask = Mask(places.to(device), SEED, PROB) if "dropout" in case.features else None
        scoring = Scoring(case.scale, case.cap, None if bias is None else Bias(lambda: bias), sinks, mask)
        blocks = Blocks.of(torch.tensor(case.table), case.row_length, case.is_causal, case.window, device)
        return function(query, key, value, blocks, scoring)

    return attend


def results(attend, case, rounded_to, dtype, device):
    """The output, and the gradient of each input."""
    inputs = {name: each.to(device, dtype) for name, each in case.inputs(rounded_to).items()}
    output_grad = inputs.pop("output")
    output = attend(case, **{name: each.requires_grad_() for name, each in inputs.items()})
    grads = torch.autograd.grad(output, list(inputs.values()), output_grad)
    return {
        name: each.detach().cpu().double() for name, each in zip(["output", *inputs], [output, *grads], strict=True)
    }


def errors(function, case, dtype=torch.float32, device=DEVICE):
    """The largest error of each result, as a share of the result's largest element."""
    ours = results(through(function), case, dtype, dtype, device)
    exact = results(by_definition, case, dtype, torch.float64, "cpu")
    return {name: float((ours[name] - exact[name]).abs().max() / exact[name].abs().max()) for name in exact}


ALL = {"dropout", "bias", "sinks"}
PACKED = [[0, 9, 0, 9], [0, 1, 9, 10], [0, 101, 10, 111], [0, 32, 111, 143]]
# A trunk with two branches, of which the second has a branch of its own, and then another tree.
FOREST = [[0, 70, 0, 70], [0, 0, 0, 58], [0, 3, 70, 73], [0, 0, 0, 41], [0, 38, 73, 111]]
FOREST += [[0, 0, 0, 41], [0, 0, 73, 80], [0, 2, 111, 113], [0, 5, 113, 118]]
UNSEEN_KEYS = [[0, 3, 4, 41], [0, 35, 4, 90], [0, 1, 97, 140]]
# A context rank's queries, in the middle of their segments, at the start and at the end.
LOCATED = [[0, 9, 0, 9, 0], [0, 37, 9, 110, 41], [0, 1, 9, 110, 100], [0, 20, 110, 143, 0]]
CASES = {
    "packed": Case(PACKED, 143),
    "dropout": Case(PACKED, 143, heads=(4, 2), features={"dropout"}),
    "a window with dropout": Case(PACKED, 143, window=38, features={"dropout"}),
    "a window of one, with sinks": Case(PACKED, 143, window=1, features={"sinks"}),
    "a cap that seldom bites": Case(PACKED, 143, cap=50, scale=1.0),
    "a cap that bites": Case(PACKED, 143, cap=1.5, window=40),
    "a causal bias": Case(PACKED, 143, scale=1.0, heads=(2, 2), features={"bias"}),
    "everything, both ways": Case(PACKED, 143, is_causal=False, cap=3.0, features=ALL),
    "a window, both ways": Case(PACKED, 143, is_causal=False, window=6),
    "located queries, with a window": Case(LOCATED, 143, is_causal=False, window=14, features={"dropout"}),
    "located queries, with a bias": Case(LOCATED, 143, is_causal=False, features={"bias"}),
    "padded rows": Case([[0, 70, 0, 70], [1, 33, 0, 33], [1, 37, 33, 70]], 70, is_causal=False, features=ALL),
    "cross-attention": Case([[0, 50, 0, 7], [0, 2, 7, 80], [0, 9, 7, 80]], 80, is_causal=False, features={"dropout"}),
    "a context rank": Case([[0, 21, 0, 21], [0, 30, 0, 99], [0, 6, 99, 105]], 126, features={"dropout"}),
    "a context rank with a window": Case([[0, 21, 0, 21], [0, 45, 0, 99]], 99, window=50, features={"dropout"}),
    "few queries, and unseen keys": Case(UNSEEN_KEYS, 150, features=ALL),
    "a cache": Case([[0, 1, 5, 70], [1, 1, 0, 70], [2, 1, 69, 70]], 96, features={"bias", "sinks"}),
    "shared prefixes": Case(FOREST, 118, heads=(4, 2), features=ALL),
    "shared prefixes with a window": Case(FOREST, 118, window=20, cap=2.0),
    "keys whose queries are not adjacent": Case([[0, 3, 9, 50], [0, 9, 0, 9], [0, 40, 9, 50]], 50, is_causal=False),
    "6 channels": Case(PACKED, 143, channels=6),
    "80 channels": Case(UNSEEN_KEYS, 150, channels=80),
    "512 channels": Case([[0, 37, 0, 37], [0, 5, 37, 42]], 42, channels=512, features={"sinks"}),
}
