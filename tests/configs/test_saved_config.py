"""A run's config.yaml and the sbatch script mean what the job's config meant, wherever they are read."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml
from hydra.core.override_parser.types import Quote, QuotedString
from hypothesis import example, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

import isotron
from isotron.commands.main import main
from isotron.configs.job import parse_job
from isotron.configs.secrets import escaped
from isotron.configs.section import plain
from isotron.models import MegatronGPTModel
from isotron.runs.stored_run import changed_settings, stored_job, write_job
from tests.support.composing import load_recipe
from tests.support.runs import QUIET, UNEVEN_ROWS, logged, write_jsonl

PIECES = ["\\", "$", "{", "}", "${", "${oc.env:HOME}", "${recipe}", "a", " ", "'", '"', "\n", "\x85", "1e3", "é", ","]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)
LITERAL = r"${oc.env:HOME} \${a} \\${ 'b' \ "
TINY = [*QUIET, "model.num_layers=1", "trainer.limit_val_batches=0", "exp_manager.exp_dir=runs"]


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.lists(TEXTS, max_size=20))
@example(["1e3", "a\x85b", LITERAL])
def test_literal_text_stays_literal_in_a_runs_config(tmp_path_factory, texts):
    folder = tmp_path_factory.mktemp("run")
    callbacks = [{"_target_": "any.Class", "texts": list(map(escaped, texts))}]
    write_job(folder, parse_job(OmegaConf.create({"recipe": "gpt_sft", "trainer": {"callbacks": callbacks}})))
    for values in (plain(OmegaConf.load(folder / "config.yaml")), stored_job(folder).values):
        assert values["trainer"]["callbacks"][0]["texts"] == texts


def script_arguments(capsys, *arguments, **environment):
    """Run the script that `plan` prints, with an `srun` that lists its arguments."""
    rows = f"model.data.train_ds.file_names=[{write_jsonl('rows.jsonl', UNEVEN_ROWS)}]"
    main(["plan", "--config-name", "gpt_sft", "model.num_layers=1", rows, *arguments])
    script = "#!/bin/bash" + capsys.readouterr().out.split("#!/bin/bash")[1]
    fake = """srun() { printf '%s\\0' "${@:6}"; }\n"""
    result = subprocess.run(["bash", "-c", fake + script], capture_output=True, text=True, env=os.environ | environment)
    return script, result, result.stdout.split("\0")[:-1]


@pytest.mark.parametrize("sweep", [[], ["-m"]])
def test_the_sbatch_script_keeps_literal_text_and_asks_for_a_typed_secret(capsys, monkeypatch, sweep):
    text = QuotedString(escaped(LITERAL), Quote.double).with_quotes()
    overrides = [f"trainer.callbacks.mine={{_target_: any.Class, text: {text}, token: made-up-token}}", *sweep]
    variable = "ISOTRON_SECRET_CALLBACKS_MINE_TOKEN"
    script, result, _ = script_arguments(capsys, *overrides)
    assert "made-up-token" not in script
    assert result.returncode
    assert f"{variable}: This script leaves out a secret" in result.stderr

    overrides.append(f"model.data.chat_template_kwargs.text={text}")
    _, result, arguments = script_arguments(capsys, *overrides, **{variable: "made-up-token"})
    monkeypatch.setenv(variable, "made-up-token")
    cfg = isotron.load_recipe("gpt_sft", arguments)
    assert plain(cfg.trainer.callbacks.mine) == {"_target_": "any.Class", "text": LITERAL, "token": "made-up-token"}
    assert cfg.model.data.chat_template_kwargs.text == LITERAL


def test_a_saved_model_keeps_a_literal_template():
    template = r"\${{oc.env:HOME}} ${input} {output}"
    cfg = isotron.load_recipe("gpt_sft", ["model.num_layers=1"])
    cfg.model.data.train_ds.prompt_template = escaped(template)
    MegatronGPTModel(cfg.model).save_to("first")
    main(["export", "first", "second", "--format", "isotron"])
    assert json.dumps(template) in Path("second/tokenizer_config.json").read_text()


def test_nothing_in_a_stored_run_is_resolved(capsys):
    write_job(Path(), parse_job({"recipe": "gpt_sft"}))
    Path("config.yaml").write_text(Path("config.yaml").read_text() + "exp_manager: {name: '${counted:}'}\n")
    calls = []
    OmegaConf.register_new_resolver("counted", lambda: calls.append(1))
    try:
        assert stored_job(Path()).exp_manager.name == "${counted:}"
    finally:
        OmegaConf.clear_resolver("counted")
    assert not calls


def test_a_run_with_settings_from_the_environment_is_listed_and_resumed_without_them(monkeypatch, capsys, tmp_path):
    write_jsonl("rows.jsonl", UNEVEN_ROWS)
    from_environment = [
        "model.data.train_ds.file_names=['${oc.env:DATA_DIR}/rows.jsonl']",
        "model.optim.lr='${oc.decode:${oc.env:LR}}'",
        "model.optim.sched.min_lr='${multiply:${model.optim.lr},0.5}'",
    ]
    train = ["train", "--config-name", "gpt_sft", *TINY, *from_environment]
    monkeypatch.setenv("DATA_DIR", str(tmp_path))
    for lr, steps in (("0.002", 1), ("0.004", 1), ("0.002", 2)):
        monkeypatch.setenv("LR", lr)
        main([*train, f"trainer.max_steps={steps}"])
    runs = {stored_job(folder).model.optim.lr: folder for folder in Path("runs").iterdir()}
    assert {lr: list(logged(folder, "lr")) for lr, folder in runs.items()} == {0.002: [1, 2], 0.004: [1]}
    saved = yaml.safe_load((runs[0.004] / "config.yaml").read_text())["model"]
    assert saved["data"]["train_ds"]["file_names"] == ["${oc.env:DATA_DIR}/rows.jsonl"]
    assert saved["optim"]["sched"]["min_lr"] == "${multiply:${oc.decode:${oc.env:LR}},0.5}"
    main(["check-data", *train[1:]])
    assert f"train: {tmp_path}/rows.jsonl" in capsys.readouterr().out

    monkeypatch.delenv("DATA_DIR")
    monkeypatch.delenv("LR")
    main(["runs", "runs", "--json"])
    listed = [json.loads(line)["settings"]["model.optim.lr"] for line in capsys.readouterr().out.splitlines()]
    assert sorted(listed) == [0.002, 0.004]
    assert isotron.load_recipe(runs[0.002] / "config.yaml").model.optim.sched.min_lr == 0.001
    main(["train", "--config-path", str(runs[0.004]), "--config-name", "config", "trainer.max_steps=2"])
    assert list(logged(runs[0.004], "lr")) == [1, 2]

    (runs[0.002] / ".environment").unlink()  # As in a copy without the hidden files.
    assert stored_job(runs[0.002]).trainer.max_steps == 2


def test_a_count_of_1_is_a_change_from_a_share_of_1(tmp_path):
    def job(*overrides):
        return parse_job(load_recipe("gpt_sft", overrides))

    write_job(tmp_path, job())
    assert changed_settings(job(), stored_job(tmp_path)) == []
    counted = job("trainer.limit_val_batches=1", "trainer.gradient_clip_val=1")
    assert changed_settings(counted, stored_job(tmp_path)) == ["trainer.limit_val_batches"]


def test_all_unset_variables_are_named_with_their_places(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "made-up-token")
    mine = {"_target_": "any.Class", "token": "${oc.env:MY_TOKEN}", "room": "${oc.env:UNSET,a}"}
    mine["url"] = "https://me:made-up@127.0.0.1/a?token=made-up-too"
    write_job(tmp_path, parse_job(OmegaConf.create({"recipe": "gpt_sft", "trainer": {"callbacks": {"n": mine}}})))
    monkeypatch.delenv("MY_TOKEN")
    saved = OmegaConf.load(tmp_path / "config.yaml")
    saved.trainer.callbacks.n.proxy = "https://${oc.env:UNSET}:abc@127.0.0.1"
    with pytest.raises(isotron.IsotronError, match="Set these environment variables") as error:
        parse_job(saved)
    url = "ISOTRON_SECRET_CALLBACKS_N_URL"
    assert str(error.value).splitlines()[1:] == [
        "  MY_TOKEN, for trainer.callbacks.n.token: ${oc.env:MY_TOKEN}",
        f"  {url} and {url}_PART2, for trainer.callbacks.n.url: "
        f"https://${{oc.env:{url}}}@127.0.0.1/a?token=${{oc.env:{url}_PART2}}",
        "  UNSET, for trainer.callbacks.n.proxy: https://${oc.env:UNSET}:<hidden>@127.0.0.1",
    ]
