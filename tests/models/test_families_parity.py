"""Each later family against transformers: on one rank, split, with adapters, and exported."""

from functools import cache

import pytest
import torch
import transformers

from isotron.commands.main import main
from isotron.models import MegatronGPTModel, MegatronT5Model
from tests.support import families, reference
from tests.support.covering import slow_except
from tests.support.ranks import CP2, PP2, SP, TP2
from tests.support.runs import UNEVEN_ROWS, bare_model, on_rows, take_steps, write_jsonl
from tests.support.tasks import EOS, FlanT5

TOKENS = torch.randint(reference.VOCAB_SIZE, (2, 50), generator=torch.Generator().manual_seed(0))
PROMPTS = ["A", "A prompt that is longer than the window"]
LAYOUTS = {"TP2 SP": [TP2, SP], "PP2": [PP2], "CP2": [CP2], "EP2": ["model.expert_model_parallel_size=2"]}
SPLITS = [(name, layout) for name in families.GPTS for layout in ("TP2 SP", "PP2", "CP2")]
SPLITS += [(name, "EP2") for name in families.WITH_EXPERTS]
# Tensor ranks meet unusual norms and biases, stages meet layers that differ, and context ranks meet unusual attention.
QUICK_SPLITS = [
    *((name, "TP2 SP") for name in ("gemma3_text", "olmo2", "granite", "nemotron", "qwen2_moe")),
    *((name, "PP2") for name in ("olmo3", "granite", "smollm3", "qwen2", "qwen3_moe")),
    *((name, "CP2") for name in ("gemma2", "phi3")),
    *((name, "EP2") for name in ("mixtral", "qwen2_moe")),
]
LORA_SCALE = 6 / 4
LORA = [
    "model.peft.peft_scheme=lora",
    *(f"model.peft.lora_tuning.{key}" for key in ("adapter_dim=4", "alpha=6", "target_modules=[all]")),
    "model.peft.lora_tuning.row_init_method=xavier",
]


class MT5(FlanT5):
    model_class = transformers.MT5ForConditionalGeneration

    def save(self):
        sizes = {"d_model": 32, "d_kv": 4, "d_ff": 48, "num_heads": 4, "num_layers": 2, "num_decoder_layers": 3}
        tokens = {"vocab_size": 259, "eos_token_id": EOS, "pad_token_id": 258, "decoder_start_token_id": 258}
        model = self.model_class(transformers.MT5Config(**sizes, **tokens))
        model.lm_head.weight = torch.nn.Parameter(model.shared.weight.clone())
        self._save(model, std=0.1, pad_token="<pad>")
        self.data = on_rows(write_jsonl(self.folder / "rows.jsonl", UNEVEN_ROWS))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    write_jsonl(folder / "rows.jsonl", UNEVEN_ROWS)
    for name in families.GPTS:
        families.save(name, folder / name)
    return folder


@pytest.fixture(scope="module")
def mt5(folder):
    return MT5(folder / "mt5")


@pytest.fixture(scope="module")
def expected(folder):
    return cache(lambda name: reference.expected_step(folder / name, UNEVEN_ROWS))


def overrides(folder, name):
    split = ["model.micro_batch_size=2", "model.make_vocab_size_divisible_by=1"]
    return [f"model.restore_from_path={folder / name}", *on_rows(folder / "rows.jsonl"), *split]


def one_step(recipe, *overrides):
    return take_steps(recipe, *overrides)[0]


def greedy(model, ids):
    options = {"max_new_tokens": 12, "do_sample": False, "use_cache": False, "eos_token_id": EOS}
    return model.generate(torch.tensor([ids]), repetition_penalty=1.5, **options)[0].tolist()


def generated(model):
    return model.generate(PROMPTS, {"max_length": 12}, {"repetition_penalty": 1.5})["token_ids"]


@pytest.mark.parametrize("name", families.GPTS)
def test_logits_and_greedy_output_equal_transformers(folder, name):
    ours = MegatronGPTModel.restore_from(folder / name)
    theirs = reference.load(folder / name)
    reference.assert_close(ours(TOKENS), theirs(TOKENS).logits)
    assert generated(ours) == [greedy(theirs, ours.tokenizer.text_to_ids(prompt)) for prompt in PROMPTS]


@pytest.mark.parametrize("name", families.GPTS)
def test_loss_and_gradient_equal_transformers(folder, expected, name):
    expected(name).check(one_step("gpt_sft", *overrides(folder, name), "model.data.packed_sequence=false"))


@pytest.mark.parametrize(("name", "layout"), slow_except(SPLITS, QUICK_SPLITS))
def test_loss_and_gradient_equal_transformers_when_split(on_ranks, folder, expected, name, layout):
    expected(name).check(on_ranks(2, one_step, "gpt_sft", *overrides(folder, name), *LAYOUTS[layout])[0])


@pytest.mark.parametrize("name", families.GPTS)
def test_adapters_get_their_gradient_and_merge_into_an_export(folder, name):
    """transformers gets the weight W + sBA, so A's gradient is s B' dW and B's is s dW A'."""
    model = bare_model("gpt_sft", *overrides(folder, name), *LORA).eval()
    model.save_to("saved")
    main(["export", "saved", "out"])
    theirs = reference.load("out")
    assert theirs.config.model_type == name
    reference.assert_close(model(TOKENS), theirs(TOKENS).logits)

    whole = reference.expected_step("out", UNEVEN_ROWS)
    ours = {shard.name: shard.parameter.detach().double().cpu() for shard in model._runtime.engine.shards}
    gradient = {}
    for weight, grad in whole.gradient.items():
        module = weight.removesuffix(".weight")
        if ".linear_" in module and module != weight:
            gradient[f"{module}.lora_a"] = LORA_SCALE * ours[f"{module}.lora_b"].mT @ grad
            gradient[f"{module}.lora_b"] = LORA_SCALE * grad @ ours[f"{module}.lora_a"].mT
    reference.Expected(whole.loss, gradient).check(one_step("gpt_sft", *overrides(folder, name), *LORA))


def test_mt5_has_the_gradient_of_transformers_on_one_rank_and_split(mt5, on_ranks):
    expected = mt5.expected_step()
    expected.check(one_step("t5_sft", *mt5.overrides))
    for layout in (TP2, PP2):
        expected.check(on_ranks(2, one_step, "t5_sft", *mt5.overrides, layout)[0])


def test_mt5_has_the_logits_and_greedy_output_of_transformers(mt5):
    ours = MegatronT5Model.restore_from(mt5.source)
    theirs = mt5.load()
    reference.assert_close(ours(TOKENS, TOKENS), theirs(TOKENS, decoder_input_ids=TOKENS).logits)
    assert generated(ours) == [greedy(theirs, [*ours.tokenizer.text_to_ids(prompt), EOS])[1:] for prompt in PROMPTS]


def test_mt5_with_adapters_is_exported_as_an_mt5(mt5):
    model = bare_model("t5_sft", *mt5.overrides, *LORA).eval()
    model.save_to("saved")
    main(["export", "saved", "out"])
    theirs = reference.load("out", transformers.AutoModelForSeq2SeqLM)
    assert type(theirs) is mt5.model_class
    reference.assert_close(model(TOKENS, TOKENS), theirs(TOKENS, decoder_input_ids=TOKENS).logits)
