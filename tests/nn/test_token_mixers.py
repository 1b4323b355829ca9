"""A new kind of layer is one class and a registration. This file adds a gated linear recurrence to a GPT."""

import math
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

import isotron
from isotron import IsotronError
from isotron.commands.main import main
from isotron.commands.plan.planner import make_plan
from isotron.configs.job import parse_job
from isotron.convert.lazy import LazyTensor
from isotron.data.samples import Sample
from isotron.data.text.tokenizer import byte_tokenizer
from isotron.engine.flops import training_flops
from isotron.generation.decoding import decoding
from isotron.models import MegatronGPTModel
from isotron.nn.attention.blocks import Blocks
from isotron.nn.blocks import TOKEN_MIXERS
from isotron.nn.initial_weights import new_weight, residual_normal, set_initializer
from isotron.nn.layers import linear_classes
from isotron.nn.sublayer import Flops, Footprint, TokenMixer
from isotron.parallel.shards import Sharding, set_sharding
from tests.support import reference
from tests.support.ranks import CP2, PP2, RECOMPUTE, SP, TP2, run_cases
from tests.support.runs import BRANCHING_ROWS, UNEVEN_ROWS, bare_model, on_rows, take_steps, write_jsonl


class State:
    last = None

    def keep(self, rows):
        self.last = self.last[rows]


def slow_to_fast(init):
    return LazyTensor.of(torch.linspace(3, -1, init.shape[0]))


class Recurrence(TokenMixer):
    """Computes state = sigmoid(decay) * state + value for each token, and projects silu(gate) * state."""

    def __init__(self, config, stage, **_):
        super().__init__()
        width, group = config.hidden_size, stage.groups.tensor
        column, row = linear_classes(stage)
        shared = {"config": config, "init_method": config.init_method, "bias": False, "skip_bias_add": True}
        shared |= {"is_expert": False, "tp_group": group}
        self.linear_in = column(width, 2 * width, gather_output=False, **shared)
        self.linear_out = row(width, width, input_is_parallel=True, **shared)
        self.decay = new_weight([width // group.size()], slow_to_fast, Sharding(dim=0))
        set_sharding(self.linear_in.weight, Sharding(dim=0, parts=2))
        set_initializer(self.linear_out.weight, residual_normal)
        self._state = None

    @contextmanager
    def decoding(self):
        self._state = State()
        try:
            yield self._state
        finally:
            self._state = None

    def forward(self, hidden, attention_mask, **_):
        gate, value = self.linear_in(hidden)[0].transpose(0, 1).chunk(2, -1)
        if self._state and self._state.last is not None:
            states = self.decay.sigmoid() * self._state.last + value
        else:
            blocks = Blocks.of(attention_mask, value.shape[1], True, None, value.device)
            scanned = [self._scan(seen[0])[-own.shape[1] :] for own, seen, _ in blocks.each(value, value, value)]
            states = torch.cat(scanned).view(value.shape)
        if self._state:
            self._state.last = states[:, -1:]
        return self.linear_out((functional.silu(gate) * states).transpose(0, 1).contiguous())

    def _scan(self, values):
        steps = torch.arange(len(values), device=values.device)
        ago = (steps[:, None] - steps)[..., None]
        return ((ago >= 0) * self.decay.sigmoid() ** ago.clamp(min=0) * values).sum(1)

    @classmethod
    def footprint(cls, sizes):
        return Footprint(saved=100 * sizes.sharded(sizes.stack.hidden_size))

    @classmethod
    def flops(cls, stack, layer, lengths):
        return Flops(6 * stack.hidden_size**2 * lengths.tokens)


def registered():
    return patch.dict(TOKEN_MIXERS, recurrence=Recurrence)


WIDTH, HEADS = 32, 4
TYPES = ["recurrence", "attention", "attention", "recurrence"]
ROWS = [*UNEVEN_ROWS, *BRANCHING_ROWS]
PROMPTS = [list(b"A longer prompt"), list(b"?"), list(b"Count.")]


def job(*overrides, types=TYPES):
    model = [f"hidden_size={WIDTH}", "bias=false", "normalization=rmsnorm", "activation=silu", "init_method_std=0.2"]
    model += [f"layer_types=[{','.join(types)}]", "hidden_dropout=0", "attention_dropout=0"]
    return [*(f"model.{key}" for key in model), *on_rows("rows.jsonl", len(ROWS)), *overrides]


@pytest.fixture(autouse=True)
def _with_recurrence():
    write_jsonl("rows.jsonl", ROWS)
    with registered():
        yield


@pytest.fixture
def weights():
    """The initial weights in fp64, read from the saved model in the folder `start`."""
    bare_model("gpt_sft", *job()).save_to("start")
    saved = load_file(Path("start", "model_weights.safetensors"))
    return {name: tensor.double().requires_grad_() for name, tensor in saved.items()}


def plain_logits(weights, ids):
    """Run one sample through the model, with a loop over its tokens and none of Isotron's code."""
    embeddings = weights["embedding.word_embeddings.weight"]
    hidden = embeddings[ids] + weights["embedding.position_embeddings.weight"][: len(ids)]

    def norm(name):
        return functional.rms_norm(hidden, [WIDTH], weights[f"{name}.weight"], 1e-5)

    for index, kind in enumerate(TYPES):
        layer = f"decoder.layers.{index}"
        mixer, inputs = f"{layer}.self_attention", norm(f"{layer}.input_layernorm")
        if kind == "recurrence":
            gates, values = (inputs @ weights[f"{mixer}.linear_in.weight"].T).chunk(2, -1)
            states = [0]
            for value in values:
                states.append(weights[f"{mixer}.decay"].sigmoid() * states[-1] + value)
            output = (functional.silu(gates) * torch.stack(states[1:])) @ weights[f"{mixer}.linear_out.weight"].T
        else:
            heads = (inputs @ weights[f"{mixer}.linear_qkv.weight"].T).view(len(ids), HEADS, 3, -1).permute(2, 1, 0, 3)
            attended = functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(0, 1).flatten(1)
            output = attended @ weights[f"{mixer}.linear_proj.weight"].T
        hidden = hidden + output
        inner = norm(f"{layer}.pre_mlp_layernorm") @ weights[f"{layer}.mlp.linear_fc1.weight"].T
        hidden = hidden + functional.silu(inner) @ weights[f"{layer}.mlp.linear_fc2.weight"].T
    return norm("decoder.final_layernorm") @ embeddings.T


def plain_step(weights):
    losses = []
    for row in ROWS:
        prompt = byte_tokenizer().text_to_ids(row["input"])
        ids = torch.tensor(prompt + byte_tokenizer().text_to_ids(f" {row['output']}" if row["output"] else ""))
        each = functional.cross_entropy(plain_logits(weights, ids)[:-1], ids[1:], reduction="none")
        losses.append(each[max(len(prompt) - 1, 0) :])
    loss = reference.reduce(losses)
    loss.backward()
    return reference.Expected(loss.item(), {name: weight.grad for name, weight in weights.items()})


def first_step(*overrides):
    with registered():
        return take_steps("gpt_sft", *job(*overrides))[0]


def test_its_gradient_is_that_of_each_sample_alone_however_the_batch_is_split(weights):
    expected = plain_step(weights)
    for split in (
        ["model.micro_batch_size=1"],
        ["model.micro_batch_size=5", "model.data.share_prefixes=false", RECOMPUTE],
        ["model.micro_batch_size=5", "model.data.packed_sequence=false"],
        [f"model.micro_batch_size={len(ROWS)}", "model.data.share_prefixes=true"],
    ):
        expected.check(first_step(*split))
    layouts = {"TP": [TP2], "TP and SP": [TP2, SP], "PP": [PP2]}
    results = run_cases(2, {name: partial(first_step, *layout) for name, layout in layouts.items()})
    for name in layouts:
        expected.check(results[name][0])


def test_it_starts_from_its_own_initial_weights(weights):
    mixer = "decoder.layers.3.self_attention"
    assert torch.equal(weights[f"{mixer}.decay"].float(), torch.linspace(3, -1, WIDTH))
    assert weights[f"{mixer}.linear_in.weight"].std().item() == pytest.approx(0.2, rel=0.1)
    assert weights[f"{mixer}.linear_out.weight"].std().item() == pytest.approx(0.2 / math.sqrt(2 * 4), rel=0.1)


def test_a_restored_model_decodes_from_its_cache_as_the_plain_code_does_without(weights):
    engine = MegatronGPTModel.restore_from("start")._runtime.engine
    texts = [list(prompt) for prompt in PROMPTS]
    with decoding(engine, [Sample(origin="", tokens=np.array(text), labels={}) for text in texts]) as decoder:
        for step in range(4):
            expected = torch.stack([plain_logits(weights, torch.tensor(text))[-1] for text in texts])
            reference.assert_close(decoder.logits.cpu(), expected)
            rows = [0, 2] if step == 1 else list(range(len(texts)))
            decoder.keep(rows)
            tokens = expected.argmax(1)[rows]
            texts = [[*texts[row], token] for row, token in zip(rows, tokens.tolist(), strict=True)]
            decoder.advance(tokens.to(engine.device))


def plan_of(*overrides, types=TYPES):
    on_gpus = ["trainer.accelerator=gpu", "trainer.precision=32", f"model.micro_batch_size={len(ROWS)}"]
    config = isotron.load_recipe("gpt_sft", job(*on_gpus, *overrides, types=types))
    return make_plan(parse_job(config, is_planned=True))


def test_the_plan_and_the_throughput_follow_its_own_figures():
    model = bare_model("gpt_sft", *job("model.data.share_prefixes=false"))
    batch, spec = model._runtime.data.training.batch(0), plan_of().layouts.memory.spec
    tokens = sum(sum(counts.segments) for counts in batch.counts)

    def figures():
        return plan_of().own.peak.parts["activations"], training_flops(batch, spec.architecture, spec.config)

    activations, flops = figures()
    with patch.multiple(Recurrence, footprint=lambda *_: Footprint(), flops=lambda *_: Flops(0)):
        other_activations, other_flops = figures()
    assert activations - other_activations == 2 * 100 * tokens * WIDTH * 4
    assert flops - other_flops == 2 * 3 * 6 * WIDTH**2 * tokens


def test_context_parallelism_is_neither_proposed_nor_accepted_unless_the_layer_supports_it():
    def context_sizes(types):
        return {choice.config.context_parallel_size for choice in plan_of("trainer.devices=2", types=types).fitting}

    assert (context_sizes(TYPES), context_sizes(["attention"] * 4)) == ({1}, {1, 2})
    with pytest.raises(IsotronError, match=r"recurrence .* need model\.context_parallel_size=1"):
        plan_of("trainer.devices=2", CP2)


@pytest.mark.parametrize(
    ("types", "message"),
    [(["mamba"] * 4, "'mamba', but the known types are: attention, recurrence"), (TYPES[:3], "has 3 entries")],
)
def test_wrong_layer_types_are_named(types, message):
    with pytest.raises(IsotronError, match=message):
        plan_of(types=types)


def test_an_export_in_our_own_format_keeps_the_layers_weights(weights):
    main(["export", "start", "copied", "--format", "isotron"])
    copied, saved = (load_file(f"{folder}/model_weights.safetensors") for folder in ("copied", "start"))
    assert "decoder.layers.0.self_attention.decay" in copied
    torch.testing.assert_close(copied, saved, rtol=0, atol=0)


def test_an_export_that_would_lose_the_layer_is_refused(weights):
    with pytest.raises(SystemExit, match="layer_types"):
        main(["export", "start", "exported"])
