"""Adapters, against transformers with each update written into its weight."""

import shutil
from functools import cache, partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from isotron import IsotronError
from isotron.commands.main import main
from isotron.configs.job import RECIPES
from isotron.convert.lazy import LazyTensor
from isotron.convert.source import open_source
from isotron.models import MegatronGPTModel
from tests.support import reference
from tests.support.ranks import CP2, DISTRIBUTED, INTERLEAVED, PP2, RECOMPUTE, SP, TP2, run_cases
from tests.support.runs import bare_model, final_weights, take_steps, train
from tests.support.tasks import TASKS

TUNING = "model.peft.lora_tuning"
LORA = ["model.peft.peft_scheme=lora", f"{TUNING}.adapter_dim=4", f"{TUNING}.alpha=6", f"{TUNING}.target_modules=[all]"]
NON_ZERO = [*LORA, f"{TUNING}.row_init_method=xavier"]
SPLITS = {
    "recompute": (1, [RECOMPUTE]),
    "TP2": (2, [TP2]),
    "TP2 SP recompute": (2, [TP2, SP, RECOMPUTE]),
    "PP2 recompute": (2, [PP2, RECOMPUTE]),
    "PP2 interleaved": (2, [PP2, INTERLEAVED]),
    "CP2": (2, [CP2, DISTRIBUTED]),
    "DP2": (2, [DISTRIBUTED]),
}
CASES = [(name, split) for name in ("gpt", "t5", "neva") for split in list(SPLITS)[: None if name == "gpt" else 4]]
TOKENS = torch.arange(40).view(2, 20)


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    return {name: TASKS[name](tmp_path_factory.mktemp(name)) for name in ("gpt", "t5", "neva")}


def step_of(task, *split):
    return take_steps(task.recipe, *task.overrides, *NON_ZERO, *split)[0]


def train_adapters(task, folder, *overrides):
    return train(task.recipe, folder, *task.overrides, *LORA, "model.optim.lr=1e-2", "trainer.max_steps=2", *overrides)


def train_split(task, folder, *split):
    train_adapters(task, folder, *split)


@pytest.fixture(scope="module")
def on_two_ranks(tasks):
    cases = {case: partial(step_of, tasks[case[0]], *SPLITS[case[1]][1]) for case in CASES if SPLITS[case[1]][0] == 2}
    runs = {
        name: partial(train_split, tasks["gpt"], tasks["gpt"].folder / name, x)
        for name, x in (("tp", TP2), ("pp", PP2))
    }
    return run_cases(2, cases | runs)


@pytest.fixture(scope="module")
def expected(tasks):
    @cache
    def by_the_chain_rule(name):
        """With W + sBA in transformers, A's gradient is s B' dW and B's is s dW A'."""
        task, scale = tasks[name], 6 / 4
        engine = bare_model(task.recipe, *task.overrides, *NON_ZERO)._runtime.engine
        ours = {shard.name: shard.parameter.detach().double() for shard in engine.shards}
        modules = [key.removesuffix(".lora_a") for key in ours if key.endswith("lora_a")]
        source = open_source(str(task.source), name, RECIPES[task.recipe].schema.architecture)
        rules, model = source.family.rules(source.architecture), task.load()
        theirs = reference.by_stored_name(dict(model.named_parameters()), source.family)
        for module in modules:
            rule = rules[f"{module}.weight"]
            updates = rule.split(LazyTensor.of(scale * ours[f"{module}.lora_b"] @ ours[f"{module}.lora_a"]))
            for key, update in zip(rule.sources, updates, strict=True):
                theirs[key].data += update.whole()
        whole = reference.Expected.of(reference.reduce(*task.losses(model, "train")), model, task.source, task.recipe)
        gradient = {key: grad for key, grad in whole.gradient.items() if key.startswith(("projector.", "vision_"))}
        for module in modules:
            grad = scale * whole.gradient[f"{module}.weight"]
            gradient[f"{module}.lora_a"] = ours[f"{module}.lora_b"].T @ grad
            gradient[f"{module}.lora_b"] = grad @ ours[f"{module}.lora_a"].T
            assert gradient[f"{module}.lora_a"].any()
        return reference.Expected(whole.loss, gradient)

    return by_the_chain_rule


@pytest.mark.parametrize(("name", "split"), CASES)
def test_adapter_gradients_equal_transformers(tasks, expected, on_two_ranks, name, split):
    ranks, overrides = SPLITS[split]
    expected(name).check(on_two_ranks[name, split][0] if ranks > 1 else step_of(tasks[name], *overrides))


def test_frozen_weights_get_no_buffer_no_state_and_no_place_on_disk(tasks):
    model = train_adapters(
        tasks["gpt"], "run", f"{TUNING}.target_modules=[attention_qkv]", f"{TUNING}.layer_selection=[2]"
    )
    adapters = {f"decoder.layers.1.self_attention.linear_qkv.lora_{matrix}" for matrix in "ab"}
    assert {shard.name for shard in model._runtime.engine.shards if hasattr(shard.parameter, "main_grad")} == adapters
    assert len(model._runtime.optimizer.state) == 2
    assert set(load_file("run/model/model_weights.safetensors")) == adapters
    assert sum(path.stat().st_size for path in Path("run/checkpoints").glob("*/*.distcp")) < 30_000


def test_merged_models_have_the_adapter_models_logits(tasks, on_two_ranks):
    logits = train_adapters(tasks["gpt"], "run").eval()(TOKENS)
    assert not torch.allclose(logits.double(), tasks["gpt"].load()(TOKENS).logits, atol=0.1)
    torch.testing.assert_close(MegatronGPTModel.restore_from("run/model")(TOKENS), logits)
    main(["export", "run/model", "merged"])
    reference.assert_close(logits, reference.load("merged")(TOKENS).logits)
    for layout in ("tp", "pp"):
        on_two_ranks[layout]
        main(["export", str(tasks["gpt"].folder / layout / "checkpoints/step-00000002"), layout])
        # Adam's first steps magnify rounding in the smallest gradients.
        torch.testing.assert_close(reference.load(layout)(TOKENS).logits.float(), logits, atol=1e-3, rtol=0)


def test_a_resumed_run_is_bit_identical_with_dropout(tasks):
    job = [f"{TUNING}.adapter_dropout=0.3", "trainer.precision=bf16", "trainer.max_steps=3"]
    train_adapters(tasks["gpt"], "whole", *job)
    assert train_adapters(tasks["gpt"], "broken", *job, "exp_manager.max_time_per_run=00:00:00:00").global_step == 1
    train_adapters(tasks["gpt"], "broken", *job)
    assert final_weights("broken") == final_weights("whole")


def test_training_goes_on_from_saved_adapters(tasks):
    task, again = tasks["gpt"], "model.peft.restore_from_path=run/model"
    logits = train_adapters(task, "run").eval()(TOKENS)
    assert torch.equal(bare_model("gpt_sft", *task.overrides, *LORA, again).eval()(TOKENS), logits)
    with pytest.raises(IsotronError, match=r"They have adapter_dim 4, but model\.peft\.lora_tuning gives 8"):
        bare_model("gpt_sft", *task.overrides, *LORA, again, f"{TUNING}.adapter_dim=8")


def test_adapters_find_their_base_or_say_what_became_of_it(llama):
    MegatronGPTModel.restore_from(llama).save_to("here/base")
    model = bare_model("gpt_sft", "model.restore_from_path=here/base", *NON_ZERO).eval()
    with pytest.raises(IsotronError, match="may be the model that these adapters belong to"):
        model.save_to("here/base")
    model.save_to("here/adapters")
    shutil.move("here", "there")
    restored = MegatronGPTModel.restore_from("there/adapters")
    torch.testing.assert_close(restored(TOKENS), model(TOKENS))
    restored.save_to("merged")
    shutil.rmtree("there/base")
    shutil.move("merged", "there/base")
    with pytest.raises(IsotronError, match="holds only adapters"):
        MegatronGPTModel.restore_from("there/adapters")


@pytest.mark.parametrize(
    ("recipe", "overrides", "message"),
    [
        ("gpt_sft", [f"{TUNING}.adapter_dim=4"], "need model.peft.peft_scheme=lora"),
        ("gpt_sft", ["model.peft.peft_scheme=adapter"], "peft_scheme is 'adapter'"),
        ("gpt_sft", [*LORA, f"{TUNING}.layer_selection=[5]"], "between 1 and the model's 4 layers"),
        ("bert_pretrain", LORA, "is not for pretraining BERT"),
    ],
)
def test_settings_that_cannot_be_honoured(recipe, overrides, message):
    with pytest.raises(IsotronError, match=message):
        bare_model(recipe, *overrides)
