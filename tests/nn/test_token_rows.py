"""The token rows that LoRA trains, against peft's `trainable_token_indices`."""

from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from isotron import IsotronError
from isotron.commands.main import main
from isotron.convert.lazy import LazyTensor
from isotron.data.text.tokenizer import byte_tokenizer
from isotron.models import MegatronGPTModel
from isotron.specs.untrained_tokens import unlearnt_tokens
from isotron.training.callbacks.probe import relative_error
from tests.support import reference
from tests.support.ranks import CP2, DISTRIBUTED, INTERLEAVED, PP2, RECOMPUTE, SP, TP2, run_cases
from tests.support.runs import bare_model, final_weights, logged, on_rows, take_steps, tiles_of, train, write_jsonl
from tests.support.tasks import TASKS

TUNING = "model.peft.lora_tuning"
LORA = ["model.peft.peft_scheme=lora", f"{TUNING}.adapter_dim=4", "model.make_vocab_size_divisible_by=1"]
ROWS = [
    {"input": "<open>Name a colour.", "output": "Red<close>"},
    {"input": "Say nothing at all.<close>", "output": ""},
    {"input": "Count.<tool>", "output": "one <tool> two three four five<close><close>"},
    {"input": "?", "output": "!"},
    {"input": "<open>Hush<learnt>", "output": "No<learnt>"},
]
UNLEARNT = (258, 259, 260)
TOKENS = torch.tensor([[258, 5, 6, 260, 7, 259, 261, 257]])
GEMMA = {**reference.LLAMA_LIKE, "head_dim": 8, "final_logit_softcapping": 3.0, "attn_logit_softcapping": None}
BASES = {
    "tied": ("llama", {**reference.LLAMA_LIKE, "tie_word_embeddings": True}),
    "untied": ("llama", reference.LLAMA_LIKE),
    "scaled and capped": ("gemma2", GEMMA),
}
SPLITS = {
    "TP2": [TP2],
    "TP2 SP recompute": [TP2, SP, RECOMPUTE],
    "PP2": [PP2],
    "PP2 interleaved": [PP2, INTERLEAVED, RECOMPUTE],
    "CP2": [CP2, DISTRIBUTED],
}
CASES = [("tied", split) for split in SPLITS] + [("untied", "TP2"), ("untied", "PP2")]
ON_BOTH_RANKS = (33, 81, 258, 259, 260)  # The ids of B and r lie in the first tensor rank's half.
NAMED = f"{TUNING}.trainable_tokens=[259,r,B,258,'<tool>']"


def save_base(name, folder):
    """<open> and <close> are twins of the row of a byte, and <tool>, which is not called special, is all zeros."""
    model_type, options = BASES[name]
    reference.save_random_model(model_type, folder, options | {"vocab_size": 263})
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        outputs = model.lm_head.weight
        outputs[258:260] = outputs[200] + 0.05 * outputs[258:260]
        model.get_input_embeddings().weight[260] = 0
    model.save_pretrained(folder)
    backend = byte_tokenizer().backend
    backend.add_tokens(["<open>", "<close>"], special_tokens=True)
    backend.add_tokens(["<tool>", "<learnt>"])
    backend.save_pretrained(folder)
    data = [*on_rows(write_jsonl(folder / "rows.jsonl", ROWS)), "model.data.special_tokens_as_text=false"]
    return [f"model.restore_from_path={folder}", *data, *LORA]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    return {name: save_base(name, tmp_path_factory.mktemp("base")) for name in BASES}


def trained(job, folder, *overrides, recipe="gpt_sft"):
    return train(recipe, folder, *job, "model.optim.lr=3e-2", "trainer.max_steps=2", *overrides)


@pytest.fixture(scope="module")
def starts(jobs, tmp_path_factory):
    """Adapters whose every tensor is far from its initial value: the job that goes on with them, and peft's copy."""

    @cache
    def start(name):
        folder = tmp_path_factory.mktemp("start")
        model = bare_model("gpt_sft", *jobs[name], NAMED)
        generator = torch.Generator().manual_seed(1)
        for parameter in model._runtime.engine.chunks.parameters():
            if parameter.requires_grad:
                parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator)
        model.save_to(folder / "ours")
        main(["export", str(folder / "ours"), str(folder / "theirs"), "--format", "peft"])
        return [*jobs[name], f"model.peft.restore_from_path={folder / 'ours'}"], folder / "theirs"

    return start


@cache
def pefts_step(folder):
    """The loss, and the gradients of the trained rows under our names."""
    options = {"is_trainable": True, "dtype": "float64", "attn_implementation": "eager"}
    model = peft.AutoPeftModelForCausalLM.from_pretrained(folder, **options).double().eval()
    loss = reference.reduce(reference.answer_losses(model, folder, ROWS))
    loss.backward()
    gradient = {
        f"{'output_layer' if 'lm_head' in name else 'embedding.word_embeddings'}.token_rows.update": parameter.grad
        for name, parameter in model.named_parameters()
        if "trainable_tokens_delta" in name
    }
    return loss.item(), gradient


def first_step(job):
    return take_steps("gpt_sft", *job)[0]


@cache
def step_on_one_rank(*job):
    return first_step(job)


def t5_step(folder, *split):
    job = [f"model.restore_from_path={folder / 'model'}", *on_rows(folder / "rows.jsonl"), "model.hidden_dropout=0"]
    return take_steps("t5_sft", *job, *LORA, f"{TUNING}.trainable_tokens=[e,r,257]", *split)[0]


def train_and_list_rows(job, folder, *split):
    return trained(job, folder, *split)._spec.description.lora["trainable_tokens"]


@pytest.fixture(scope="module")
def on_two_ranks(jobs, starts, tmp_path_factory):
    cases = {(name, split): partial(first_step, [*starts(name)[0], *SPLITS[split]]) for name, split in CASES}
    folder = tmp_path_factory.mktemp("runs")
    cases["t5"] = partial(t5_step, folder / "t5", PP2)
    TASKS["t5"](folder / "t5")
    for split in ("TP2", "PP2"):
        cases[split] = partial(train_and_list_rows, jobs["tied"], folder / split, *SPLITS[split])
    return run_cases(2, cases), folder


def check_against_peft(step, folder):
    loss, gradient = pefts_step(folder)
    assert step.loss == pytest.approx(loss, rel=reference.TOLERANCE)
    assert {name for name in step.gradient if "token_rows" in name} == gradient.keys()
    for name, expected in gradient.items():
        assert relative_error({name: step.gradient[name]}, {name: expected}) < reference.TOLERANCE


@pytest.mark.parametrize("name", BASES)
def test_row_gradients_equal_pefts_in_small_tiles_too(starts, name):
    job, theirs = starts(name)
    check_against_peft(step_on_one_rank(*job), theirs)
    with tiles_of(7, 37):  # 259 starts a tile.
        check_against_peft(first_step([*job, "model.micro_batch_size=2"]), theirs)


@pytest.mark.parametrize(("name", "split"), CASES)
def test_the_layout_changes_no_gradient(starts, on_two_ranks, name, split):
    job, theirs = starts(name)
    step = on_two_ranks[0][name, split][0]
    check_against_peft(step, theirs)
    alone = step_on_one_rank(*job)
    reference.Expected(alone.loss, alone.gradient).check(step)


def test_t5s_two_stages_add_up_the_gradients_of_their_rows(on_two_ranks):
    results, folder = on_two_ranks
    alone = t5_step(folder / "t5")
    assert alone.gradient["embedding.word_embeddings.token_rows.update"].all()
    reference.Expected(alone.loss, alone.gradient).check(results["t5"][0])


def test_every_layout_trains_the_unlearnt_rows_and_no_others(jobs, on_two_ranks):
    results, folder = on_two_ranks
    model = trained(jobs["tied"], "run")
    logits = model.eval()(TOKENS)
    shards = model._runtime.engine.shards
    assert all("lora_" in each.name or "token_rows" in each.name for each in shards if each.is_trained)
    assert not any(hasattr(each.parameter, "main_grad") for each in shards if not each.is_trained)
    stored = load_file("run/model/model_weights.safetensors")
    assert stored["embedding.word_embeddings.token_rows.update"].shape == (3, 32)
    assert {name.split(".")[-2] for name in stored if "lora_" in name} == {
        f"linear_{each}" for each in ("qkv", "proj", "fc1", "fc2")
    }

    main(["export", "run/model", "merged"])
    merged = reference.load("merged")
    reference.assert_close(logits, merged(TOKENS).logits)
    base = reference.load(model._spec.source.path)
    assert (merged.lm_head.weight != base.lm_head.weight).any(1).nonzero().flatten().tolist() == list(UNLEARNT)
    for split in ("TP2", "PP2"):
        assert results[split] == [UNLEARNT, UNLEARNT]
        restored = MegatronGPTModel.restore_from(folder / split / "checkpoints/step-00000002")
        # Adam's first steps magnify rounding in the smallest gradients.
        torch.testing.assert_close(restored(TOKENS), logits, atol=1e-3, rtol=0)


def test_a_run_with_rows_resumes_bit_for_bit(jobs):
    job = [*jobs["untied"], "trainer.precision=bf16"]
    assert trained(job, "whole")._spec.description.lora["trainable_tokens"] == UNLEARNT
    assert trained(job, "broken", "exp_manager.max_time_per_run=00:00:00:00").global_step == 1
    trained(job, "broken")
    assert final_weights("broken") == final_weights("whole")


def test_dpo_compares_with_the_base_without_its_trained_rows(jobs):
    pairs = [{"input": row["input"], "chosen": row["output"], "rejected": "<tool>no"} for row in ROWS if row["output"]]
    job = [*jobs["untied"], *on_rows(write_jsonl("pairs.jsonl", pairs))]
    by_default = trained(job, "default", recipe="gpt_dpo")
    trained(job, "named", f"model.reference_path={by_default._spec.source.path}", recipe="gpt_dpo")
    assert load_file("default/model/model_weights.safetensors")["output_layer.token_rows.update"].any()
    assert logged("default", "val_loss") == pytest.approx(logged("named", "val_loss"), rel=1e-5)


def test_rows_can_be_named_or_turned_off(jobs):
    assert bare_model("gpt_sft", *jobs["tied"], NAMED)._spec.description.lora["trainable_tokens"] == ON_BOTH_RANKS
    bare_model("gpt_sft", *jobs["tied"], f"{TUNING}.trainable_tokens=[]").save_to("off")
    assert all("lora_" in name for name in load_file("off/model_weights.safetensors"))
    assert "trainable_tokens: []" in Path("off/model_config.yaml").read_text()


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ("['<clos>']", "'<clos>', which is not a token.*Did you mean <close>"),
        ("[263]", "has 263 tokens"),
        ("[-1]", "0"),
    ],
)
def test_a_token_that_the_model_lacks_is_refused(jobs, tokens, message):
    with pytest.raises(IsotronError, match=f"trainable_tokens.*{message}"):
        bare_model("gpt_sft", *jobs["tied"], f"{TUNING}.trainable_tokens={tokens}")


def test_each_kind_of_unlearnt_row_is_found_across_blocks(monkeypatch):
    monkeypatch.setattr("isotron.convert.lazy.BLOCK_ELEMENTS", 256 * 70)
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    matrix = draw(256) + draw(20, 256).repeat(25, 1) + draw(500, 256)  # Learnt rows have a topic, and so neighbours.
    matrix[3] = matrix[400] + 0.05 * draw(256)
    matrix[80] = matrix[490] + 0.05 * draw(256)
    matrix[150] = 0.05 * matrix[150]
    matrix[151] = 2 * draw(256)
    matrix[499] = matrix.mean(0)
    candidates = [0, 3, 70, 80, 150, 151, 300, 490, 499]
    lazy = LazyTensor.of(matrix)
    assert unlearnt_tokens(candidates, [lazy]) == (3, 80, 150, 151, 490, 499)
    assert unlearnt_tokens([80, 490], [lazy]) == (80, 490)
    assert unlearnt_tokens([], [replace(lazy, read=None)]) == ()


@pytest.mark.parametrize(
    ("template", "expected"),
    [("{% for turn in messages %}<open>{{ turn.content }}<close>{% endfor %}", UNLEARNT), (None, (258, 260))],
)
def test_the_padding_token_is_trained_if_it_also_marks_turns(template, expected):
    job = save_base("tied", Path("base").resolve())
    tokenizer = transformers.AutoTokenizer.from_pretrained("base", pad_token="<close>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained("base")
    assert bare_model("gpt_sft", *job)._spec.network_config.peft.lora.trainable_tokens == expected
