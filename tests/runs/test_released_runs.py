"""A run that a release began resumes from its own config.yaml, and today's defaults never continue it."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from omegaconf import OmegaConf

import isotron
from isotron import IsotronError
from isotron.commands.main import main
from isotron.configs.job import parse_job
from isotron.models import MegatronGPTModel
from isotron.runs.search import new_folder, training_folder
from tests.support.resuming import crash
from tests.support.runs import QUIET, logged, train

FIXTURES = Path(__file__).parents[1] / "fixtures"
FUSION_RUN = Path("runs/gpt_sft-23b6dcea0a")
ALLOW = "exp_manager.resume_on_changed_data=true"


def copy_of(fixture):
    shutil.copytree(FIXTURES / fixture, ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


def fit(cfg, **options):
    trainer = isotron.build_trainer(cfg)
    trainer.fit(MegatronGPTModel(cfg.model, trainer), **options)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def later_losses(folder):
    return {step: loss for step, loss in logged(folder, "reduced_train_loss").items() if step > 1}


@pytest.mark.parametrize("by_ckpt_path", [False, True])
def test_a_run_whose_masks_were_corrected_names_its_file_and_can_go_on(by_ckpt_path):
    overrides = copy_of("format-1-samples")["overrides"]
    folder = "branch" if by_ckpt_path else "run"

    def resume(*more, ckpt_path="run/checkpoints/step-00000002" if by_ckpt_path else None):
        job = [*QUIET, *overrides, f"exp_manager.explicit_log_dir={folder}", *more]
        fit(isotron.load_recipe("gpt_sft", job), ckpt_path=ckpt_path)

    with pytest.raises(IsotronError, match=r"sft.jsonl:3: it has 'images'.*model.data.ignored_fields"):
        resume()
    overrides.append("model.data.ignored_fields=[images,context]")  # That release left them out in silence.
    with pytest.raises(IsotronError, match=rf"(?s)sft\.jsonl.*{ALLOW}"):
        resume()
    resume(ALLOW)
    losses = later_losses(folder)
    assert list(losses) == [3, 4, 5]
    shutil.rmtree(f"{folder}/checkpoints/step-00000005")
    resume(ckpt_path=None)
    assert later_losses(folder) == losses


def test_a_run_whose_fusion_key_was_ignored_is_told_the_keys_for_its_activation():
    expected = copy_of("format-1-fusion")
    with pytest.raises(IsotronError, match=r"set model\.activation=gelu model\.bias_activation_fusion=false") as error:
        train("gpt_sft", FUSION_RUN, *expected["overrides"])
    keys = str(error.value).partition("that it had, set ")[2].split()[:2]
    train("gpt_sft", FUSION_RUN, *expected["overrides"], *keys)
    assert later_losses(FUSION_RUN) == pytest.approx(dict(expected["later losses"]), rel=1e-5)
    assert "activation: gelu\n" in (FUSION_RUN / "model" / "model_config.yaml").read_text()


@pytest.mark.parametrize("way", ["command", "python"])
def test_its_own_config_resumes_it_in_its_own_folder_again_and_again(way):
    expected = copy_of("format-1-fusion")
    for limit in (["exp_manager.exp_dir=runs"], ["exp_manager.max_time_per_run=null"]):
        if way == "command":
            main(["train", "--config-path", str(FUSION_RUN), "--config-name", "config", *limit])
        else:
            fit(OmegaConf.merge(OmegaConf.load(FUSION_RUN / "config.yaml"), OmegaConf.from_dotlist(limit)))
    assert list(Path("runs").iterdir()) == [FUSION_RUN]
    assert later_losses(FUSION_RUN) == pytest.approx(dict(expected["later losses"]), rel=1e-5)


def test_its_own_config_still_finds_it_with_a_key_that_its_files_now_need():
    copy_of("format-1-fusion")
    keys = ["exp_manager.exp_dir=runs", "model.data.train_ds.max_seq_length=1024"]
    assert training_folder(parse_job(isotron.load_recipe(FUSION_RUN / "config.yaml", keys))) == FUSION_RUN
    other = isotron.load_recipe(FUSION_RUN / "config.yaml", [*keys, "model.data.train_ds.file_names=other.jsonl"])
    assert training_folder(parse_job(other)) != FUSION_RUN


def test_the_same_short_command_starts_a_new_run_and_says_how_to_resume_the_old(caplog):
    overrides = [each for each in copy_of("format-1-fusion")["overrides"] if "fusion" not in each]
    cfg = isotron.load_recipe("gpt_sft", [*overrides, "exp_manager.exp_dir=runs"])
    old = FUSION_RUN.rename(new_folder(parse_job(cfg), "fit"))  # Even where the two hash alike.
    before = contents(old)
    for _ in range(2):
        fit(cfg)
    (new,) = set(Path("runs").iterdir()) - {old}
    assert list(logged(new, "lr")) == [1, 2, 3, 4, 5]
    assert contents(old) == before
    assert caplog.text.count(f"isotron train --config-path {old} --config-name config") == 1


def test_a_named_folder_is_not_continued_with_a_default_that_differs():
    overrides = [each for each in copy_of("format-1-fusion")["overrides"] if "fusion" not in each and ".lr" not in each]
    before = contents(FUSION_RUN)
    with pytest.raises(IsotronError, match=rf"(?s)model.optim.lr was 0.02 .* --config-path {FUSION_RUN}"):
        train("gpt_sft", FUSION_RUN, *overrides)
    assert contents(FUSION_RUN) == before


def test_a_job_of_an_old_sweep_is_found_below_the_folder_that_its_config_names():
    copy_of("format-1-fusion")
    job = FUSION_RUN.rename("runs/3")
    config = job / "config.yaml"
    config.write_text(config.read_text().replace("explicit_log_dir: null", "explicit_log_dir: runs"))
    assert training_folder(parse_job(isotron.load_recipe(config))).samefile(job)


def test_a_null_window_in_an_old_config_is_still_128_tokens():
    def pretrain(folder, *overrides, **options):
        job = ["model.num_layers=1", "model.hidden_size=128", "model.global_batch_size=1", "model.data.seq_length=128"]
        limits = ["trainer.max_steps=2", "trainer.val_check_interval=1", "trainer.limit_val_batches=0"]
        return train("gpt_pretrain", folder, *job, *limits, *overrides, **options)

    crash(pretrain, "run", 1)
    values = yaml.safe_load(Path("run/config.yaml").read_text())
    del values["config_version"]
    values["model"]["data"]["seq_length"] = None
    Path("run/config.yaml").write_text(yaml.safe_dump(values))
    fit(isotron.load_recipe("run/config.yaml"))
    assert list(logged("run", "lr")) == [1, 2]


def test_a_side_to_trim_that_had_no_effect_does_not_keep_an_old_config_from_opening():
    keys = ["model.data.train_ds.file_names=a.jsonl", "model.data.train_ds.truncation_method=left"]
    values = OmegaConf.to_container(isotron.load_recipe("gpt_dpo", keys), resolve=True)
    del values["config_version"]
    assert parse_job(values).model.data.train_ds.truncation_method == "right"
