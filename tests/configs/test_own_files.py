"""`load_recipe` on a user's own YAML file."""

from pathlib import Path

import pytest

import isotron
from isotron import IsotronError
from isotron.configs.job import parse_job
from isotron.models import MegatronGPTModel
from tests.configs.test_nemo_configs import FINE_TUNING
from tests.support.runs import QUIET, UNEVEN_ROWS, logged, write_jsonl


def test_a_file_builds_on_a_recipe_and_on_the_files_beside_it():
    Path("my conf/sizes").mkdir(parents=True)
    Path("my conf/sizes/deep.yaml").write_text("# @package model\nnum_layers: 6")
    Path("my conf/a.b.yaml").write_text("defaults: [gpt_sft, sizes/deep, _self_]\nmodel: {seed: 5}")
    expected = isotron.load_recipe("gpt_sft", ["model.num_layers=6", "model.seed=5", "trainer.max_steps=3"])
    assert isotron.load_recipe("my conf/a.b.yaml", ["trainer.max_steps=3"]) == expected


def test_nemos_file_trains_from_python_and_its_runs_config_loads_again(llama):
    Path("nemo.yaml").write_text(FINE_TUNING)
    write_jsonl("rows.jsonl", UNEVEN_ROWS)
    overrides = [f"model.restore_from_path={llama}", "model.peft.peft_scheme=none", "exp_manager.explicit_log_dir=run"]
    cfg = isotron.load_recipe(Path("nemo.yaml"), [*QUIET, *overrides])
    trainer = isotron.build_trainer(cfg)
    trainer.fit(MegatronGPTModel(cfg.model, trainer))
    assert logged("run", "consumed_samples") == {1: 3, 2: 6}
    assert parse_job(isotron.load_recipe("run/config.yaml")).model == parse_job(cfg).model


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("gpt_stf", None, "no recipe 'gpt_stf'. Did you mean gpt_sft"),
        ("mine.yaml", None, "no file mine.yaml"),
        ("mine.yml", "a: 1", "end in .yaml"),
        ("mine.yaml", "a: [1", "(?s)mine.yaml cannot be read as a config.*line 1"),
        ("mine.yaml", "- a", "mine.yaml cannot be read as a config"),
        ("mine.yaml", "defaults: [gpt_stf]", "name gpt_stf, which is no recipe"),
        ("gpt_sft.yaml", "defaults: [gpt_sft, _self_]", "among its own defaults"),
    ],
)
def test_a_bad_file_is_explained(name, text, message):
    if text:
        Path(name).write_text(text)
    with pytest.raises(IsotronError, match=message):
        isotron.load_recipe(name)
