"""Adapters and runs outlast the run that holds the weights that they began with."""

import errno
import os
import shutil
from pathlib import Path

import pytest

import isotron
from isotron import IsotronError
from isotron.convert.saved_model import Description
from isotron.losses import CrossEntropy
from isotron.models import MegatronGPTModel
from tests.support.damage import flip_bit
from tests.support.resuming import KEEP_ALL, At, CrashError, crash
from tests.support.runs import QUIET, UNEVEN_ROWS, final_weights, on_rows, train, write_jsonl

NO_VALIDATION = "trainer.limit_val_batches=0"
LORA = ["model.peft.peft_scheme=lora", "model.optim.lr=0.05", "trainer.max_steps=2", NO_VALIDATION]
LONGER = ["trainer.max_steps=4", "trainer.val_check_interval=2", NO_VALIDATION]
ONLY_THE_LAST = "exp_manager.checkpoint_callback_params.save_top_k=0"
BASES = ["base/model", "base/checkpoints/step-00000001"]


@pytest.fixture
def run(run):
    return lambda folder, *keys, **options: run(folder, "trainer.max_steps=1", NO_VALIDATION, *keys, **options)


def scores(folder):
    return MegatronGPTModel.restore_from(folder).score(UNEVEN_ROWS[:3])


def train_adapters(base, folder="adapters"):
    return train("gpt_sft", folder, *on_rows("rows.jsonl"), *LORA, f"model.restore_from_path={base}")


@pytest.mark.parametrize(("base", "has_hard_links"), [(BASES[0], True), (BASES[1], False)])
def test_adapters_open_after_the_run_of_their_base_has_gone_on(run, monkeypatch, base, has_hard_links):
    def refuse(*args, **kwargs):
        raise OSError(errno.EPERM, "Operation not permitted")

    run("both/base", ONLY_THE_LAST)
    if not has_hard_links:
        monkeypatch.setattr(os, "link", refuse)
    train_adapters(f"both/{base}", "both/adapters")
    expected = scores("both/adapters/model")
    assert expected != scores(f"both/{base}")
    (spare,) = Path("both", base).parent.glob("*base-*")
    assert all(path.samefile(spare / path.name) == has_hard_links for path in Path("both", base).iterdir())

    run("both/base", ONLY_THE_LAST, "trainer.max_steps=2")
    assert not Path("both/base/checkpoints/step-00000001").exists()
    assert scores("both/adapters/model") == scores("both/adapters/checkpoints/step-00000002") == expected
    Path("both").rename("moved")
    assert scores("moved/adapters/model") == expected

    further = [*LORA, "model.peft.restore_from_path=moved/adapters/model"]
    assert train("gpt_sft", "further", *on_rows("rows.jsonl"), *further).global_step == 2
    assert scores("further/model") != expected


def in_runs(recipe, *overrides, **options):
    """Train with the plain command, which names no folder."""
    return train(recipe, "null", "exp_manager.exp_dir=runs", *LONGER, *overrides, **options)


def test_runs_resume_by_themselves_after_the_run_of_their_weights_has_gone_on(run, caplog):
    run("base", ONLY_THE_LAST)
    shutil.copytree("base", "other-base")  # Of this one, no spare is kept.
    train_adapters(BASES[0])
    rows = on_rows("rows.jsonl")
    pairs = write_jsonl("pairs.jsonl", [{"prompt": "A", "chosen": "b" * i, "rejected": "c"} for i in (1, 2)])
    dpo = ["gpt_dpo", f"model.data.train_ds.file_names={pairs}", "model.global_batch_size=2", "model.optim.lr=0.01"]
    jobs = {
        "on-model": ["gpt_sft", *rows, *LORA[:2], f"model.restore_from_path={BASES[0]}"],
        "on-checkpoint": ["gpt_sft", *rows, *LORA[:2], f"model.restore_from_path={BASES[1]}"],
        "further": ["gpt_sft", *rows, *LORA[:2], "model.peft.restore_from_path=adapters/model"],
        "dpo": [*dpo, f"model.restore_from_path={BASES[0]}"],
        "reference": [*dpo, f"model.restore_from_path=other-{BASES[0]}", f"model.reference_path={BASES[1]}"],
        "full": ["gpt_sft", *rows, f"model.restore_from_path=other-{BASES[1]}"],
    }
    for name, job in jobs.items():
        with pytest.raises(CrashError):
            in_runs(*job, f"exp_manager.name={name}", callbacks=[At(3)])
    shutil.copytree("runs", "whole")
    for name, job in jobs.items():
        in_runs(*job, f"exp_manager.name={name}", "exp_manager.exp_dir=whole")
    assert not list(Path("other-base").rglob("base-*"))
    for base in ("base", "other-base"):
        run(base, ONLY_THE_LAST, "trainer.max_steps=2")
    train("gpt_sft", "adapters", *rows, *LORA, f"model.restore_from_path={BASES[0]}", "trainer.max_steps=3")

    for name, job in jobs.items():
        caplog.clear()
        in_runs(*job, f"exp_manager.name={name}", callbacks=[At(0)])  # A run that started over would crash.
        (folder,) = Path("runs").glob(f"{name}-*")
        assert final_weights(folder) == final_weights(Path("whole", folder.name))
        assert ("own checkpoint" if name == "full" else "The run keeps the weights that it began with") in caplog.text
        assert ("To train on the new weights instead" in caplog.text) == (name not in ("on-checkpoint", "full"))

    in_runs(*jobs["on-model"], "exp_manager.name=anew", "trainer.max_steps=1")
    assert [Description.read(path).bases["model"].path for path in Path("runs").glob("anew-*/model")] == [
        str(Path(BASES[0]).resolve())
    ]


@pytest.mark.parametrize(("way", "base"), [("opened", BASES[1]), ("beside", BASES[1]), ("untouched", BASES[0])])
def test_adapters_for_which_no_spare_was_kept_still_open(run, way, base):
    run("base", ONLY_THE_LAST)
    folder = Path("adapters" if way == "beside" else "far/away")
    train_adapters(base, folder)
    expected = scores(folder / "model")
    shutil.rmtree(next(Path("base").rglob("base-*")))  # Isotron 0.1 left neither of these.
    (folder / ".inputs").unlink()
    if way == "opened":
        scores(folder / "model")
    run("base", ONLY_THE_LAST, "trainer.max_steps=2")
    assert not Path(BASES[1]).exists()
    assert scores(folder / "model") == expected


def test_a_fine_tune_resumes_without_its_start_even_if_its_newest_checkpoint_is_damaged():
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format-1" / "bert", "start")
    texts = write_jsonl("texts.jsonl", [{"text": f"Text {i}", "label": "ab"[i % 2]} for i in range(4)])
    data = [f"model.data.train_ds.file_names={texts}", "model.global_batch_size=2", "trainer.val_check_interval=1"]

    def classify(folder, *overrides, **options):
        job = [*data, "model.restore_from_path=start", "trainer.max_steps=4", KEEP_ALL]
        return train("bert_classify", folder, *job, *overrides, **options)

    crash(classify, "broken", 3)
    classify(shutil.copytree("broken", "whole"))
    shutil.rmtree("start")
    flip_bit(next(Path("broken/checkpoints/step-00000003").glob("*.distcp")), 500)
    classify("broken")
    assert final_weights("broken") == final_weights("whole")
    assert classify("broken", "trainer.max_steps=5", callbacks=[At(3)]).global_step == 5


def test_a_fine_tune_whose_start_was_trained_on_meanwhile_goes_on_and_says_so(run, caplog):
    run("base")
    run("tuned", "model.restore_from_path=base/model")
    run("base", "trainer.max_steps=2")
    assert run("tuned", "trainer.max_steps=2", "model.restore_from_path=base/model", callbacks=[At(0)]).global_step == 2
    assert "base/model has other weights now. The run resumes from its own checkpoint" in caplog.text
    with pytest.raises(IsotronError, match=r"restore_from_path \(its weights\) was"):
        run("tuned", "trainer.max_steps=3", "model.restore_from_path=base/checkpoints/step-00000002")


def test_a_model_that_is_built_on_other_weights_than_it_names_says_so_before_any_use(run, caplog):
    job = ["trainer.max_steps=1", "model.restore_from_path=base/model"]
    run("base")
    run("tuned", *job)
    run("base", "trainer.max_steps=2")
    cfg = isotron.load_recipe("gpt_sft", [*QUIET, *job, "exp_manager.explicit_log_dir=tuned"])
    MegatronGPTModel(cfg.model, isotron.build_trainer(cfg))
    assert "base/model has other weights now" in caplog.text


def test_no_new_run_starts_from_the_weights_that_stand_in_for_an_old_ones(run):
    def fine_tune(objective):
        keys = [*QUIET, *on_rows("rows.jsonl"), "model.restore_from_path=base/model", "trainer.max_steps=1"]
        cfg = isotron.load_recipe("gpt_sft", keys)
        trainer = isotron.build_trainer(cfg)
        trainer.fit(MegatronGPTModel(cfg.model, trainer, objective=objective))

    class Another(CrossEntropy):
        pass

    run("base")
    fine_tune(CrossEntropy())
    run("base", "trainer.max_steps=2")
    with pytest.raises(IsotronError, match=r"give this run another exp_manager\.name"):
        fine_tune(Another())


def test_a_base_is_kept_once_and_only_in_a_run_folder(run):
    run("base")
    shutil.copytree("base/model", "own/model")
    for number, base in enumerate(["base/model", "base/model", "own/model"]):
        train_adapters(base, f"adapters-{number}")
    train("gpt_sft", "whole", *on_rows("rows.jsonl"), "trainer.max_steps=1", f"model.restore_from_path={BASES[1]}")
    assert [str(path.parent) for path in Path().rglob("*base-*")] == ["base"]


def test_a_base_that_cannot_be_kept_is_named(run, monkeypatch, caplog):
    def refuse(*args, **kwargs):
        raise OSError(errno.EROFS, "Read-only file system")

    run("base")
    monkeypatch.setattr(shutil, "copytree", refuse)
    train_adapters("base/model")
    assert "Read-only file system. To be safe, train on a copy of it." in caplog.text
    assert not list(Path("base").glob("*base-*"))
