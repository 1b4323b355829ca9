import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from isotron import load_recipe
from isotron.commands.main import main
from isotron.configs.job import parse_job
from isotron.runs.stored_run import JOB_FILE, write_job
from tests.support.runs import logged, train, write_jsonl


def stored(folder, config, *rows):
    Path(folder).mkdir(parents=True)
    Path(folder, ".job").touch()
    Path(folder, "config.yaml").write_text(json.dumps({"recipe": "gpt_sft", **config}))
    write_jsonl(Path(folder, "metrics.jsonl"), [{"global_step": step, **row} for step, row in enumerate(rows)])


def table(capsys, *arguments):
    main(["runs", *arguments])
    heading, *lines = (re.split(r"\s\s+", line) for line in capsys.readouterr().out.splitlines())
    return [dict(zip(heading, line, strict=True)) for line in lines]


def test_real_runs_are_listed_with_what_differs_and_their_best(capsys):
    short = ["model.num_layers=1", "trainer.limit_val_batches=1", "trainer.val_check_interval=1", "trainer.max_steps=2"]
    train("gpt_sft", "isotron_experiments/slow", *short)
    train("gpt_sft", "isotron_experiments/sweep/0", *short, "model.optim.lr=5", "model.data.train_ds.add_eos=false")
    rows = table(capsys)
    for row, name, rate, eos in zip(rows, ("slow", "sweep/0"), ("0.0001", "5.0"), ("true", "false"), strict=True):
        losses = logged(f"isotron_experiments/{name}", "val_loss")
        best = min(losses, key=losses.get)
        settings = {"optim.lr": rate, "train_ds.add_eos": eos}
        assert row == {"run": name, "step": "2", **settings, "val_loss": f"{losses[best]:.4f} at {best}"}
    assert rows[0]["val_loss"][-1] != rows[1]["val_loss"][-1]

    check = "import sys; from isotron.commands.main import main; main(['runs']); assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", check], capture_output=True).returncode == 0


def test_each_metric_has_its_direction_and_a_spelt_out_default_is_no_difference(capsys):
    metrics = {"data": {"validation_ds": {"metric": {"name": ["rouge", "mine.wer", "mine.odd"]}}}}
    manager = {"checkpoint_callback_params": {"monitor": "val_wer"}}
    rows = [{"val_rouge": value, "val_wer": value, "val_odd": value, "val_loss": 1} for value in (0.2, 0.9, 0.1, 0.5)]
    stored("a", {"model": metrics, "exp_manager": manager}, *rows)
    stored("b", {"model": metrics | {"seed": 1234}, "exp_manager": manager | {"wandb_logger_kwargs": {"a": 1}}})
    first, second = table(capsys, ".")
    best = {"val_loss": "1.0000 at 0", "val_rouge": "0.9000 at 1", "val_wer": "0.1000 at 2"}
    assert first == {"run": "a", "step": "3", **best, "val_odd": "0.5000 at 3 (last)"}
    assert set(second.values()) == {"b", "-"}
    main(["runs", "a", "--json"])
    assert json.loads(capsys.readouterr().out)["best"]["val_rouge"] == {"value": 0.9, "step": 1, "mode": "max"}


def test_text_stays_text_and_a_damaged_run_is_named(capsys):
    stored("[red]a", {"model": {"data": {"train_ds": {"prompt_template": "[b]\x1b[2J\n{output}"}}}})
    stored("b", {"recipe": "bert_pretrain"})
    stored("c", {})
    stored("broken", {"model": 3})
    main(["runs", "."])
    printed = capsys.readouterr()
    assert printed.out.splitlines()[0].split() == ["run", "step", "recipe", "train_ds.prompt_template"]
    assert printed.out.splitlines()[1].split() == ["[red]a", "-", "gpt_sft", r"[b]\x1b[2J\n{output}"]
    assert "broken is left out" in printed.err


@pytest.mark.parametrize(("arguments", "message"), [([], "no folder isotron_experiments"), (["."], "no run in")])
def test_nothing_to_list_is_an_error(arguments, message):
    with pytest.raises(SystemExit, match=message):
        main(["runs", *arguments])


def _differing(capsys, **runs):
    for name, overrides in runs.items():
        Path(name).mkdir()
        Path(name, JOB_FILE).touch()
        write_job(Path(name), parse_job(load_recipe("gpt_sft", overrides)))
    main(["runs", ".", "--json"])
    return [json.loads(line)["settings"] for line in capsys.readouterr().out.splitlines()]


def test_a_count_of_1_differs_from_a_share_of_1(capsys):
    settings = _differing(capsys, a=["trainer.limit_val_batches=1"], b=[])
    assert [repr(each["trainer.limit_val_batches"]) for each in settings] == ["1", "1.0"]


def test_only_runs_with_adapters_have_lora_settings(capsys):
    scheme, rank = "model.peft.peft_scheme", "model.peft.lora_tuning.adapter_dim"
    assert _differing(capsys, a=[], b=[f"{scheme}=lora"], c=[f"{scheme}=lora", f"{rank}=8"]) == [
        {scheme: "none"},
        {scheme: "lora", rank: 32},
        {scheme: "lora", rank: 8},
    ]
