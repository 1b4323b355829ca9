"""The CUDA branches, on a pretend GPU: the right numbers, on the right device, with no needless wait."""

from functools import cache
from itertools import product

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from lightning.pytorch import Callback

from isotron.commands.main import main
from isotron.configs.job import RECIPES
from isotron.models import MegatronGPTModel, MegatronT5Model
from isotron.nn.attention_layers import Rotary
from tests.support import balancing, dropout, families, pretend_kernels, reference
from tests.support.covering import rotating_pairs, slow_except
from tests.support.objectives import OBJECTIVE_TASKS
from tests.support.pretend_gpu import pretend_gpu
from tests.support.pretend_runs import (
    BF16,
    GPU,
    KERNELS_OWN_DRAW,
    MOST_WAITS,
    RealAttentionKernels,
    StepWatcher,
    attention_calls,
    second_step,
)
from tests.support.pretend_triton import HAS_TRITON, with_triton
from tests.support.ranks import CP2, DISTRIBUTED, INTERLEAVED, PP2, RECOMPUTE, SP, TP2
from tests.support.recipes import RECIPE_TASKS
from tests.support.runs import (
    BRANCHING_ROWS,
    MANY_BRANCHES,
    UNEVEN_ROWS,
    final_weights,
    logged,
    on_rows,
    only_on_cpu,
    train,
    write_jsonl,
)
from tests.support.tasks import TASKS

pytestmark = only_on_cpu

PADDED, SMALL_BUCKETS = "model.data.packed_sequence=false", "model.optim.bucket_cap_mb=0.02"
SPLIT = ["model.micro_batch_size=4", "model.optim.name=fused_adam"]
MODELS = ["gpt", "bert", "t5", "neva"]
LAYOUTS = {
    "DP2": ("neva", ["model.micro_batch_size=2", SMALL_BUCKETS]),
    "DP2 distributed optimizer": ("gpt", [DISTRIBUTED, SMALL_BUCKETS]),
    "TP2": ("t5", [TP2]),
    "TP2 SP recompute": ("gpt", [TP2, SP, RECOMPUTE]),
    "PP2": ("t5", [PP2]),
    "PP2 interleaved": ("bert", [PP2, INTERLEAVED]),
    "CP2": ("gpt", [CP2]),
    "CP2 padded": ("gpt", [CP2, PADDED]),
    "CP2 bidirectional": ("bert", [CP2]),
    "CP2 pairs": ("dpo", [CP2]),
    "EP2": ("experts", ["model.expert_model_parallel_size=2", "model.micro_batch_size=2", DISTRIBUTED, SMALL_BUCKETS]),
}
ENGINE_LAYOUTS = {"ring": ("gpt", [CP2]), "ring with pictures": ("neva", [CP2]), "thd": ("gpt", [TP2, SP])}
HALF_PRECISIONS = {"bf16": torch.bfloat16, "16": torch.float16}
EXPERT_PASSES = 2 * 3 + 2 * 2  # Two micro-batches through three layers, and a first pass through two of them.
WITH_ENGINE = {"transformer_engine": True, "fp32_flash": True}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    kinds = {name: TASKS[name] for name in MODELS} | OBJECTIVE_TASKS | {"experts": balancing.Experts}
    return {name: task(tmp_path_factory.mktemp(name)) for name, task in kinds.items()}


def step_of(task, *overrides, **options):
    return second_step(task.recipe, *task.overrides, *SPLIT, *overrides, **options)


def on_two_layers(name, folder, rows):
    """A tiny model that the interpreter gets through in seconds, and the job that trains it on `rows`."""
    depth = {"n_layer": 2} if name == "gpt2" else {"num_hidden_layers": 2}
    folder = reference.save_tiny_model(name, folder / name, **depth)
    data = on_rows(write_jsonl(folder / "rows.jsonl", rows), len(rows))
    return folder, [f"model.restore_from_path={folder}", *data, *SPLIT]


def with_masks(*job, **options):
    dropouts = ["model.hidden_dropout=0.2", "model.attention_dropout=0.2"]
    return second_step("gpt_sft", *job, *dropouts, callbacks=[RealAttentionKernels()], **options)


def whole_run(folder, recipe, *overrides):
    """Train with validation, a checkpoint, a resume and the last save."""
    with pretend_gpu() as record:
        job = [GPU, BF16, "trainer.max_steps=3", "trainer.limit_val_batches=1", "model.global_batch_size=4"]
        job += [*SPLIT, *([] if recipe.startswith(("t5", "neva")) else ["model.num_layers=2"]), *overrides]
        train(recipe, folder, *job, "exp_manager.max_time_per_run=00:00:00:00")
        train(recipe, folder, *job, callbacks=[watcher := StepWatcher(record)])
    return record.faults, watcher.waits


class HostTensorInACollective(Callback):
    def on_train_batch_start(self, *args):
        dist.all_reduce(torch.ones(1))


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return on_two_layers("gpt2", tmp_path_factory.mktemp("gpt2"), UNEVEN_ROWS)


@pytest.fixture(scope="module")
def expected(tasks):
    return cache(lambda name: tasks[name].expected_step())


@pytest.fixture(scope="module")
def at_layout(tasks, on_ranks):
    @cache
    def outcomes(name):
        task, layout = LAYOUTS[name]
        return on_ranks(2, step_of, tasks[task], *layout, fp32_flash=True)

    return outcomes


# Each network, and each task that has a first pass or metrics of its own. `gpt_pretrain` runs on two ranks below.
QUICK_RUNS = ["gpt_kto", "bert_classify", "bert_tag", "bert_embed", "t5_sft", "neva_pretrain"]


@pytest.mark.parametrize("recipe", slow_except(RECIPES, QUICK_RUNS))
def test_every_recipe_runs_and_resumes_cleanly(recipe):
    faults, waits = whole_run("run", recipe)
    assert not faults
    assert 0 < len(waits) <= MOST_WAITS, waits
    assert list(logged("run", "val_loss")) == [0, 3]
    for name in ("peak_memory_gib", "matrix_rate_share"):
        assert min(logged("run", name).values()) > 0


@pytest.mark.parametrize(
    ("name", "rows"),
    [*rotating_pairs(MODELS, ["false", "auto"]), ("dpo", "auto"), ("dpo", "false"), ("clipped", "auto")],
)
def test_the_step_equals_transformers(tasks, expected, name, rows):
    outcome = step_of(tasks[name], f"model.data.packed_sequence={rows}", fp32_flash=True)
    outcome.check_clean()
    expected(name).check(outcome.step)
    # Two micro-batches through four layers. Of T5's attention, only the three layers of cross-attention have no bias.
    # A pair shares its prompt where it is packed, and has a reference model's pass too.
    flash_calls, tiled_calls = {"t5": (6, 10), "dpo": (0, 16) if rows == "auto" else (16, 0)}.get(name, (8, 0))
    if HAS_TRITON:
        assert (outcome.flash_calls, outcome.tiled_calls) == (flash_calls, tiled_calls)
    else:
        assert outcome.flash_calls == (16 if name == "dpo" else flash_calls)


# The pretraining recipes have the steps of the others, on other data. The rest have their step checked above.
REPEATED_STEPS = {"gpt_pretrain", "t5_pretrain", "neva_pretrain", "bert_pretrain", "gpt_dpo", "neva_sft"}


@pytest.mark.parametrize("recipe", slow_except(RECIPES, RECIPES.keys() - REPEATED_STEPS))
def test_every_recipe_is_as_exact_in_fp32_which_has_no_flash_attention(tmp_path, recipe):
    task = RECIPE_TASKS[recipe](tmp_path)
    outcome = step_of(task)
    outcome.check_clean()
    task.expected_step().check(outcome.step)
    assert outcome.flash_calls == 0
    assert (outcome.tiled_calls > 0) == (outcome.backend.unfused_attention is None) == HAS_TRITON


def test_recomputed_layers_each_give_t5s_bias_its_gradient(tasks):
    tasks["t5"].expected_step().check(step_of(tasks["t5"], RECOMPUTE).step)


@with_triton
def test_t5_equals_transformers_through_the_attention_kernels_themselves(tmp_path):
    """The kernels compute the gradient of T5's bias, and its cross-attention."""
    task = RECIPE_TASKS["t5_sft"](tmp_path)
    outcome = step_of(task, callbacks=[RealAttentionKernels()])
    outcome.check_clean()
    task.expected_step().check(outcome.step)
    assert outcome.tiled_calls == 2 * (2 + 2 * 3)


@pytest.mark.parametrize(("name", "precision"), rotating_pairs(["gpt", "bert", "kto"], HALF_PRECISIONS))
def test_half_precision_rounds_as_transformers_does(tasks, name, precision):
    outcome = step_of(tasks[name], f"trainer.precision={precision}", "model.native_amp_init_scale=256")
    outcome.check_clean()
    assert {"attention", "gradient accumulation"} <= set(outcome.backend.fused_kernels)
    tasks[name].check_rounding(outcome.step, HALF_PRECISIONS[precision])


@pytest.mark.parametrize(
    ("precision", "dtype", "capability", "is_grouped"),
    [
        ("bf16", torch.bfloat16, (9, 0), True),
        ("bf16", torch.bfloat16, (8, 0), False),
        ("16", torch.float16, (9, 0), False),
    ],
)
def test_experts_and_their_losses_round_as_transformers_does(tasks, precision, dtype, capability, is_grouped):
    job = [f"trainer.precision={precision}", "model.native_amp_init_scale=256"]
    outcome = step_of(tasks["experts"], *job, capability=capability)
    outcome.check_clean()
    assert ("grouped matmul" in outcome.backend.fused_kernels) == is_grouped
    # The grouped matmul reads the counts of tokens on the device. A loop over the experts waits for them once.
    assert len(outcome.expert_waits) == (0 if is_grouped else EXPERT_PASSES)
    tasks["experts"].check_rounding(outcome.step, dtype)


@pytest.mark.parametrize(("name", "layers", "calls"), [("gemma2", 2, (0, 4 * HAS_TRITON)), ("gemma3_text", 4, (8, 0))])
def test_gemmas_layers_equal_transformers(tmp_path, name, layers, calls):
    """Output norms, zero-centred norms and mixed windows. Gemma 2 also caps its scores, which only our kernel does."""
    shape = {"num_hidden_layers": layers, "layer_types": ["sliding_attention", "full_attention"] * (layers // 2)}
    folder = families.save(name, tmp_path / "m", **shape)
    job = [f"model.restore_from_path={folder}", *on_rows(write_jsonl("rows.jsonl", UNEVEN_ROWS)), *SPLIT]
    outcome = second_step("gpt_sft", *job, fp32_flash=True, callbacks=[RealAttentionKernels()])
    outcome.check_clean()
    reference.expected_step(folder, UNEVEN_ROWS).check(outcome.step)
    assert (outcome.flash_calls, outcome.tiled_calls) == calls


@pytest.mark.parametrize("transformer_engine", [False, True])
def test_the_kernels_are_told_of_a_sliding_window(tmp_path, transformer_engine):
    folder, rows = reference.save_tiny_model("mistral-window", tmp_path / "m"), write_jsonl("rows.jsonl", UNEVEN_ROWS)
    job = [f"model.restore_from_path={folder}", *on_rows(rows), f"model.transformer_engine={transformer_engine}"]
    outcome = second_step("gpt_sft", *job, *SPLIT, **WITH_ENGINE)
    reference.expected_step(folder, UNEVEN_ROWS).check(outcome.step)
    assert outcome.flash_calls == (2 if transformer_engine else 8)  # The last layer has fewer queries than keys.


def test_dropout_and_heads_of_256_channels_take_one_call_for_a_layer():
    shape = ["model.num_layers=1", "model.kv_channels=256", "model.num_query_groups=2", "model.window_size=9"]
    sizes = ["model.micro_batch_size=8", "model.data.seq_length=16"]
    outcome = second_step("gpt_pretrain", BF16, *shape, *sizes, *KERNELS_OWN_DRAW)
    outcome.check_clean()
    assert outcome.flash_calls == 1


@pytest.mark.parametrize("ranks", [1, 2])
def test_exact_dropout_has_the_masks_of_its_definition(on_ranks, gpt2, ranks):
    folder, job = gpt2
    outcome = with_masks(*job, fp32_flash=True) if ranks == 1 else on_ranks(2, with_masks, *job, CP2)[0]
    outcome.check_clean()
    dropout.expected_step(folder, UNEVEN_ROWS, 0.2, step=1).check(outcome.step)
    assert (outcome.flash_calls, outcome.tiled_calls) == (0, 4 * HAS_TRITON)


@pytest.mark.parametrize("transformer_engine", [False, True])
def test_shared_prefixes_take_one_call_for_a_layer(tmp_path, transformer_engine):
    folder, job = on_two_layers("mistral-window", tmp_path, BRANCHING_ROWS)
    job += [f"model.micro_batch_size={len(BRANCHING_ROWS)}", f"model.transformer_engine={transformer_engine}"]
    outcome = second_step(
        "gpt_sft", *job, **WITH_ENGINE, callbacks=[] if transformer_engine else [RealAttentionKernels()]
    )
    outcome.check_clean()
    reference.expected_step(folder, BRANCHING_ROWS).check(outcome.step)
    assert (outcome.flash_calls, outcome.tiled_calls) == ((0, 2) if HAS_TRITON else (2, 0))
    assert outcome.metrics["shared_prefix_saving"] > 0.3


def test_many_branches_take_one_call_for_a_layer_and_without_triton_a_few(tmp_path):
    folder, job = on_two_layers("llama", tmp_path, MANY_BRANCHES)
    outcome = second_step("gpt_sft", *job, f"model.micro_batch_size={len(MANY_BRANCHES)}", **WITH_ENGINE)
    outcome.check_clean()
    reference.expected_step(folder, MANY_BRANCHES).check(outcome.step)
    layers, parts = 2, 4  # 52 branches have 41 keys each, and a part takes 4 rows of 143.
    assert (outcome.flash_calls, outcome.tiled_calls) == ((0, layers) if HAS_TRITON else (2 * layers * parts, 0))


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_kind_of_layout_equals_transformers(expected, at_layout, name):
    for outcome in at_layout(name):
        outcome.check_clean()
        assert outcome.metrics["peak_memory_gib"] == 2  # That of the rank with the most.
    expected(LAYOUTS[name][0]).check(at_layout(name)[0].step)
    assert at_layout(name)[1].flash_calls + at_layout(name)[1].tiled_calls


def test_expert_ranks_wait_once_in_each_pass_through_an_expert_layer(at_layout):
    assert [len(outcome.expert_waits) for outcome in at_layout("EP2")] == [EXPERT_PASSES] * 2


def test_communication_overlaps_by_default_wherever_there_is_any(at_layout):
    expected = {
        "DP2": (True, False),
        "DP2 distributed optimizer": (True, True),
        "CP2": (True, False),
        "TP2": (False, False),
    }
    assert {name: at_layout(name)[0].overlaps for name in expected} == expected


def test_a_run_on_two_ranks_is_clean(on_ranks):
    for faults, waits in on_ranks(2, whole_run, "run", "gpt_pretrain", DISTRIBUTED):
        assert (faults, len(waits)) == ([], 1)


@pytest.mark.parametrize("name", MODELS)
def test_transformer_engine_is_called_rightly_and_names_its_weights_alike(tasks, expected, name):
    outcome = step_of(tasks[name], "model.transformer_engine=true", **WITH_ENGINE)
    outcome.check_clean()
    expected(name).check(outcome.step)
    assert outcome.backend.transformer_engine
    assert outcome.backend.transformer_engine_attention == (name != "t5")
    # torch's kernel takes cross-attention, and a last layer that has only the supervised queries.
    assert outcome.flash_calls == (6 if name == "t5" else 2)
    assert outcome.engine_calls["accumulating"] >= 2 * 2 * 4 * 4  # Steps, micro-batches, layers and their matrices.


@pytest.mark.parametrize("name", ENGINE_LAYOUTS)
def test_rows_are_cut_as_transformer_engine_expects(tasks, expected, on_ranks, name):
    task, layout = ENGINE_LAYOUTS[name]
    outcome, _ = on_ranks(2, step_of, tasks[task], *layout, "model.transformer_engine=true", **WITH_ENGINE)
    outcome.check_clean()
    assert (outcome.flash_calls, outcome.backend.has_ring) == (0, name != "thd")
    expected(task).check(outcome.step)


def test_a_checkpoint_moves_between_the_gpu_and_the_cpu(tasks):
    job = [*tasks["gpt"].overrides, "trainer.max_steps=2", "model.optim.eps=1e-2"]
    train("gpt_sft", "plain", *job)
    with pretend_gpu():
        train("gpt_sft", "mixed", *job, GPU, "exp_manager.max_time_per_run=00:00:00:00")
    train("gpt_sft", "mixed", *job)
    torch.testing.assert_close(*(safetensors.torch.load(final_weights(name)) for name in ("mixed", "plain")))


@pytest.mark.parametrize(
    ("name", "has_flash"),
    [*product(["llama", "mistral-window", "t5"], [True]), pytest.param("mistral-window", False, marks=with_triton)],
)
def test_generation_takes_one_call_for_a_layer_and_gives_the_cpus_tokens(tasks, tmp_path, name, has_flash):
    model_class, folder = MegatronT5Model, tasks["t5"].source
    if name != "t5":
        model_class, folder = MegatronGPTModel, reference.save_tiny_model(name, tmp_path / name)
    prompts, on_cpu = ["A", "A much longer prompt than the first", "Some more"], model_class.restore_from(folder)
    # The second answer ends early, which takes its row out of the cache.
    on_cpu.tokenizer.backend.eos_token_id = on_cpu.generate(prompts, {"max_length": 4})["token_ids"][1][-1]
    expected = on_cpu.generate(prompts, {"max_length": 12}, {"repetition_penalty": 2})["token_ids"]
    with pretend_gpu(fp32_flash=has_flash) as record:
        model = on_cpu.to("cuda")
        model.generate(["Checks the kernels"], {"max_length": 1})
        attention_calls()
        result = model.generate(prompts, {"max_length": 12}, {"repetition_penalty": 2})
    assert (result["token_ids"], record.faults) == (expected, [])
    new = [len(ids) - (name != "t5") * len(text) for ids, text in zip(expected, prompts, strict=True)]
    if name == "t5":  # Its two encoder layers run once. Only cross-attention has no bias.
        assert attention_calls() == (3 * max(new), (2 + 3 * max(new)) * HAS_TRITON)
    else:
        assert attention_calls() == ((4 * max(new), 0) if has_flash else (0, 4 * max(new)))


def test_verify_runs_a_row_with_the_jobs_own_kernels(capsys):
    with pretend_gpu() as record:
        sizes = ["model.num_layers=1", "model.micro_batch_size=1", "model.global_batch_size=4"]
        main(["verify", "--config-name", "gpt_sft", "trainer.devices=1", *sizes])
    (row,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("one rank, bf16"))
    assert (row.split()[-1], record.faults) == ("ok", [])
    assert {call["query"].dtype for call in pretend_kernels.calls} == {torch.bfloat16}


def test_a_planted_host_tensor_is_caught(tasks, monkeypatch):
    monkeypatch.setattr("isotron.nn.attention_layers.to_device", lambda tensor, device: tensor)
    with pytest.raises(AssertionError, match=r"mixed devices in mul at nn/attention_layers\.py"):
        step_of(tasks["gpt"]).check_clean()


def test_a_planted_wait_is_caught(tasks, monkeypatch):
    angles = Rotary.angles
    monkeypatch.setattr(Rotary, "angles", lambda self, positions: angles(self, positions + int(positions.min())))
    with pytest.raises(AssertionError, match="test_pretend_gpu_parity"):
        step_of(tasks["gpt"]).check_clean()


def test_a_planted_host_tensor_in_a_collective_is_caught(tasks, on_ranks):
    outcome, _ = on_ranks(2, step_of, tasks["gpt"], callbacks=[HostTensorInACollective()])
    with pytest.raises(AssertionError, match="a host tensor in NCCL's allreduce"):
        outcome.check_clean()
