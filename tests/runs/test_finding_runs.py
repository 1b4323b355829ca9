"""What cannot change the weights does not change the run."""

import shutil
from pathlib import Path

import pytest
import yaml

from isotron.commands.main import main
from tests.support.runs import QUIET, UNEVEN_ROWS, logged, on_rows, write_jsonl


@pytest.fixture
def launch(capsys):
    rows = on_rows(write_jsonl("rows.jsonl", UNEVEN_ROWS), batch_size=3)
    job = [*QUIET, *rows, "model.num_layers=1", "exp_manager.exp_dir=runs", "trainer.limit_val_batches=0"]

    def jobs_that_trained(*overrides):
        steps = [] if any("max_steps" in each for each in overrides) else ["trainer.max_steps=1"]
        main(["train", "-cn", "gpt_sft", *job, *steps, *overrides])
        return capsys.readouterr().out.count("Finished")

    return jobs_that_trained


def test_how_a_run_is_validated_is_no_part_of_it(launch):
    assert launch() == 1
    write_jsonl("other.jsonl", UNEVEN_ROWS[:4])
    for key in ("validation_drop_last=true", "test_ds.file_names=other.jsonl", "validation_ds.names=[a]"):
        assert launch(f"model.data.{key}") == 0
    assert launch("model.optim.lr=0.1") == 1
    assert len(list(Path("runs").iterdir())) == 2


@pytest.mark.parametrize("place", [[], ["exp_manager.explicit_log_dir=runs"]])
def test_a_jobs_place_in_a_sweep_is_no_part_of_it(launch, place):
    assert launch("-m", "model.seed=1,2", *place) == 2
    assert launch("-m", "model.seed=3,2,1", *place) == 1
    assert launch("-m", "model.seed=1,3", "trainer.max_steps=2", *place) == 2
    assert sorted(max(logged(folder, "lr")) for folder in Path("runs").iterdir()) == [1, 2, 2]
    if not place:
        assert launch("model.seed=2") == 0


def test_jobs_that_differ_only_in_what_is_swept_get_a_folder_each(launch):
    assert launch("-m", "trainer.max_steps=1,2") == 2
    assert launch("-m", "trainer.max_steps=3,1") == 1
    assert launch("trainer.max_steps=4") == 1
    assert sorted(max(logged(folder, "lr")) for folder in Path("runs").iterdir()) == [1, 2, 3, 4]


def test_a_sweeps_folder_as_format_1_left_it_is_found(launch):
    launch("model.data.validation_drop_last=true")
    (folder,) = Path("runs").iterdir()
    (folder / ".job").write_text("0123456789")  # The releases stored a hash there.
    config = yaml.safe_load((folder / "config.yaml").read_text())
    config["exp_manager"]["name"] = "gpt_sft-7"
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    shutil.move(folder, folder.with_name(folder.name.replace("gpt_sft", "gpt_sft-7")))
    assert launch() == 0
    assert launch("-m", "model.seed=5,1234") == 1


def test_a_sweep_over_a_config_group_trains_each_job(launch):
    Path("conf/speed").mkdir(parents=True)
    for size in (1, 2):
        Path(f"conf/speed/of{size}.yaml").write_text(f"# @package _global_\nmodel:\n  micro_batch_tokens: {size}\n")
    sweep = ["--config-dir", "conf", "-m", "exp_manager.explicit_log_dir=runs"]
    assert launch(*sweep, "+speed=of1,of2") == 2
    assert launch(*sweep, "+speed=of2,of1", "trainer.max_steps=2") == 2
    assert sorted(folder.name for folder in Path("runs").iterdir()) == ["0", "1"]
