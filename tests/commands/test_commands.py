import os
import signal
from pathlib import Path

import pytest
import torch

import isotron
from isotron.commands.hydra_app import COMMON_KEYS
from isotron.commands.main import main
from isotron.configs.job import RECIPES, parse_job
from isotron.configs.section import flatten
from isotron.data import builtin
from isotron.data.batching.global_batch import GlobalBatch
from isotron.nn import cpu_kernels, kernels
from isotron.parallel.cluster import Cluster
from isotron.parallel.environment import configure_cuda
from tests.support.covering import slow_except
from tests.support.runs import QUIET, UNEVEN_ROWS, command, logged, on_rows, write_jsonl

SFT = ["--config-name", "gpt_sft"]


@pytest.fixture(autouse=True)
def _with_few_built_in_records(monkeypatch):
    monkeypatch.setitem(builtin._RECORDS, "train", 50)  # Each of verify's steps tokenizes them all again.


@pytest.fixture
def rows():
    return [*QUIET, *on_rows(write_jsonl("rows.jsonl", UNEVEN_ROWS), batch_size=3)]


@pytest.mark.parametrize("devices", slow_except([1, 2], [2]))
def test_the_console_is_quiet_and_nothing_but_the_run_folder_is_left(tmp_path, devices):
    """The command and its ranks' fork server are fresh Pythons, so whatever an import prints would show."""
    no_compiler = os.environ | {"CC": "/nonexistent", "CXX": "/nonexistent"}
    result = command("train", *SFT, "trainer.max_steps=2", f"trainer.devices={devices}", env=no_compiler)
    assert result.returncode == 0, result.stderr
    openings = (
        "Warning: No data file is named",
        "Model: ",
        "Running on ",
        "Micro-batches: ",
        *(["Optimizer: "] if devices > 1 else []),
        *("Training data: ", "Validation: ", "Training for", "Trained parameters: "),
        "Run folder: ",
        "Step ",
    )
    assert [line for line in result.stderr.splitlines() if not line.startswith(openings)] == []
    assert result.stdout.startswith("Finished at step 2")
    assert [path.name for path in tmp_path.iterdir()] == ["isotron_experiments"]


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        ("", ["model.data.train_ds.file_names=[row.jsonl]"], "file_names: row.jsonl does not exist. Did you mean rows"),
        ('{"input": "a", "output": "b"}\n{"input": "a', [], "rows.jsonl:2: not valid JSON"),
        ('{"input": "a", "[bold]answer": "b"}', [], r"rows.jsonl:1: no field 'output'.*'\[bold\]answer'"),
        ("\n", [], "rows.jsonl has no records"),
        ("", ["model.micro_batchsize=2"], "Did you mean model.micro_batch_size"),
        ("", ["max_steps=2"], "max_steps"),
        ("", ["model.micro_batch_size=0"], "model.micro_batch_size is 0"),
        ("", ["model.max_position_embeddings=8", "model.data.train_ds.max_seq_length=9"], "the model has 8 positions"),
        ("{", ["trainer.devices=2"], "rows.jsonl:1: not valid JSON"),
        ("", ["--config-name", "gpt_stf"], "no recipe or config 'gpt_stf'. Did you mean gpt_sft"),
        ("", ["--config-name", "job"], r"The recipes are .*gpt_sft.*--config-path\s+\."),
    ],
)
def test_a_mistake_is_a_few_lines_before_anything_starts(rows, monkeypatch, text, overrides, message):
    Path("rows.jsonl").write_text(text)
    monkeypatch.setattr("isotron.commands.launch.jobs.run_on_ranks", lambda *args: pytest.fail("Ranks were started."))
    monkeypatch.setattr("isotron.engine.step.Engine.load", lambda *args: pytest.fail("Weights were loaded."))
    with pytest.raises(SystemExit, match=f"(?s)^Error: .*{message}") as error:
        main(["train", *SFT, *rows, *overrides])
    assert len(str(error.value).splitlines()) <= 4
    assert not Path("isotron_experiments").exists()


def test_a_mistake_exits_non_zero_without_a_traceback():
    result = command("train", *SFT, "model.sead=1")
    assert (result.returncode, result.stdout) == (1, "")
    assert (
        result.stderr == "Error: The config cannot be run:\n  model.sead is not a known key. Did you mean model.seed?\n"
    )


def test_multirun_gives_each_job_its_own_folder(rows, capsys):
    main(
        [
            "validate",
            *SFT,
            *rows,
            "--multirun",
            "model.data.validation_drop_last=true,false",
            "exp_manager.explicit_log_dir=out",
        ]
    )
    assert [logged(f"out/{job}", "val_dropped_samples") for job in range(2)] == [{0: 1}, {0: 0}]
    assert f"{logged('out/1', 'val_loss')[0]:.6f}" in capsys.readouterr().out


def test_validating_in_a_training_folder_leaves_its_log_alone(rows):
    rows += ["exp_manager.explicit_log_dir=run", "model.data.test_ds.file_names=[rows.jsonl]"]
    main(["train", *SFT, *rows])
    before = Path("run/metrics.jsonl").read_text()
    main(["validate", *SFT, *rows, "model.restore_from_path=run/model", "split=test"])
    assert Path("run/metrics.jsonl").read_text() == before
    assert logged("run/test", "test_loss")[0] == pytest.approx(logged("run", "val_loss")[3], rel=1e-12)


def test_a_runs_own_config_runs_again_with_its_text_intact(rows):
    template = r'model.data.train_ds.prompt_template="\${input}: {output}"'
    main(["train", *SFT, *rows, template, "exp_manager.explicit_log_dir=first"])
    main(["train", "--config-path", "first", "--config-name", "config", "exp_manager.explicit_log_dir=second"])
    assert logged("second", "val_loss") == logged("first", "val_loss")


def test_a_config_of_ones_own_builds_on_a_recipe(capsys):
    Path("mine.yaml").write_text("defaults: [gpt_sft, _self_]\nmodel: {seed: 77}\n")
    main(["train", "--config-path", ".", "--config-name", "mine", "--cfg", "job"])
    assert "seed: 77" in capsys.readouterr().out


def test_verify_fails_on_micro_batch_mean(rows, capsys):
    with pytest.raises(SystemExit, match="steps differ from the first"):
        main(
            ["verify", *SFT, *rows, "trainer.devices=1", "model.num_layers=1", "model.loss.reduction=micro_batch_mean"]
        )
    assert "DIFFERS" in capsys.readouterr().out


@pytest.mark.parametrize("recipe", [recipe for recipe in RECIPES if recipe != "gpt_sft"])
def test_verify_passes_on_every_recipe(recipe, capsys):
    stacks = ["model.encoder", "model.decoder"] if recipe.startswith("t5") else ["model"]
    small = [*(f"{stack}.num_layers=1" for stack in stacks), "model.global_batch_size=3", "model.micro_batch_size=1"]
    main(["verify", "--config-name", recipe, *small, "trainer.devices=1", "trainer.precision=32"])
    with_sharing = recipe in ("gpt_dpo", "gpt_kto", "gpt_reward")
    assert f"All {6 + with_sharing} steps agree" in capsys.readouterr().out


@pytest.mark.parametrize(("precision", "name"), [("bf16", "bf16"), ("16", "fp16")])
def test_verify_runs_a_row_in_the_jobs_own_precision(rows, capsys, monkeypatch, precision, name):
    """The loss scale is so high that fp16 overflows at first."""
    job = [*SFT, *rows, "trainer.devices=1", "model.micro_batch_size=1", f"trainer.precision={precision}"]
    job += ["model.num_layers=1", f"model.native_amp_init_scale={2**24}"]
    main(["verify", *job])
    (row,) = (line.split() for line in capsys.readouterr().out.splitlines() if line.startswith(f"one rank, {name}"))
    assert row[-1] == "ok"
    assert float(row[-2]) > 1e-4

    def wrong_in_half_precision(logits, *rest):
        return cpu_kernels.tile_gradient(logits, *rest) * (1 if logits.dtype == torch.float32 else 1.3)

    monkeypatch.setitem(vars(kernels.tile_gradient), "plain", wrong_in_half_precision)
    with pytest.raises(SystemExit, match=r"1 of 7 steps differ .* in half precision"):
        main(["verify", *job])


@pytest.mark.parametrize(("layout", "expected"), [("model.context_parallel_size=2", "1"), ("model.seed=1", None)])
def test_cuda_gets_one_queue_where_collectives_overlap_with_matmuls(monkeypatch, layout, expected):
    monkeypatch.setattr(os, "environ", {})
    configure_cuda(parse_job(isotron.load_recipe("gpt_sft", [layout])))
    assert os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == expected


def test_ranks_share_the_cores(monkeypatch):
    threads = []
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(8), raising=False)
    monkeypatch.setattr("torch.set_num_threads", threads.append)
    for devices in (1, 4, 16):
        Cluster("cpu", None, devices, 1, None).share_cores()
    assert threads == [2, 1]


def test_scoring_neither_replaces_a_users_config_nor_blocks_a_training(rows):
    Path("mine").mkdir()
    Path("mine/config.yaml").write_text("precious: true")
    main(["validate", *SFT, *rows, "exp_manager.explicit_log_dir=mine"])
    assert Path("mine/config.yaml").read_text() == "precious: true"

    for name in ("validate", "train"):
        main([name, *SFT, *rows, "exp_manager.explicit_log_dir=run"])
    assert list(logged("run", "lr")) == [1, 2, 3]
    assert logged(next(Path("run").glob("scored-*")), "val_loss")[0] == logged("run", "val_loss")[0]


@pytest.mark.parametrize("name", ["verify", "validate"])
def test_sigterm_is_never_a_success(rows, monkeypatch, name):
    weighted = GlobalBatch.weighted

    def terminate(*arguments):
        if callable(signal.getsignal(signal.SIGTERM)):
            signal.raise_signal(signal.SIGTERM)
        return weighted(*arguments)

    monkeypatch.setattr(GlobalBatch, "weighted", terminate)
    with pytest.raises(SystemExit, match="SIGTERM came before there was a result"):
        main([name, *SFT, *rows, "trainer.devices=1"])


def test_an_impossible_size_and_broken_yaml_are_explained():
    with pytest.raises(SystemExit, match=r"model.hidden_size is 1000000000000, but .* 262144"):
        main(["train", *SFT, "model.hidden_size=1000000000000"])
    with pytest.MonkeyPatch.context() as changes:
        changes.setattr("isotron.commands.hydra_app.configure_cuda", lambda _: bytes(2**62))
        with pytest.raises(SystemExit, match=r"Out of memory.*model.hidden_size"):
            main(["train", *SFT])
    Path("broken.yaml").write_text("a: [")
    with pytest.raises(SystemExit, match="not valid YAML"):
        main(["train", "--config-path", ".", "--config-name", "broken"])


def test_help_lists_the_recipes_and_keys_that_exist(capsys):
    main(["train", "--help"])
    text = capsys.readouterr().out
    assert all(f"  {name} " in text for name in [*RECIPES, *COMMON_KEYS])
    assert "hydra" not in text.lower()
    known = {key for recipe in ("gpt_sft", "gpt_pretrain") for key in flatten(isotron.load_recipe(recipe))}
    assert set(COMMON_KEYS) <= known
    assert "bert_binary_head" in command("train", "--config-name", "bert_pretrain", "--help").stdout
