"""Adapters outlast the run that holds their base."""

import errno
import os
import re
import shutil
from pathlib import Path

import pytest

from isotron import IsotronError
from isotron.models import MegatronGPTModel
from tests.support.resuming import assert_same_run, crash
from tests.support.runs import UNEVEN_ROWS, on_rows, train

LORA = ["model.peft.peft_scheme=lora", "model.optim.lr=0.05", "trainer.max_steps=2"]
LONGER = ["trainer.max_steps=4", "trainer.val_check_interval=2"]
ONLY_THE_LAST = "exp_manager.checkpoint_callback_params.save_top_k=0"
BASES = ["base/model", "base/checkpoints/step-00000009"]


def scores(folder):
    return MegatronGPTModel.restore_from(folder).score(UNEVEN_ROWS)


def train_adapters(base, folder="adapters"):
    return train("gpt_sft", folder, *on_rows("rows.jsonl"), *LORA, f"model.restore_from_path={base}")


@pytest.mark.parametrize("has_hard_links", [True, False])
@pytest.mark.parametrize("base", BASES)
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

    run("both/base", ONLY_THE_LAST, "trainer.max_steps=12")
    assert not Path("both/base/checkpoints/step-00000009").exists()
    assert scores("both/adapters/model") == scores("both/adapters/checkpoints/step-00000002") == expected
    Path("both").rename("moved")
    assert scores("moved/adapters/model") == expected

    further = [*LORA, "model.peft.restore_from_path=moved/adapters/model"]
    assert train("gpt_sft", "further", *on_rows("rows.jsonl"), *further).global_step == 2
    assert scores("further/model") != expected


@pytest.mark.parametrize("base", BASES)
def test_adapters_resume_on_the_kept_base_that_the_error_names(run, base):
    def adapt(folder, *overrides, **options):
        return train("gpt_sft", folder, *on_rows("rows.jsonl"), *LORA, *LONGER, *overrides, **options)

    run("base", ONLY_THE_LAST)
    adapt("whole", f"model.restore_from_path={base}")
    crash(adapt, "broken", 3, f"model.restore_from_path={base}")
    adapt("further-whole", "model.peft.restore_from_path=whole/model")
    crash(adapt, "further-broken", 3, "model.peft.restore_from_path=whole/model")
    run("base", ONLY_THE_LAST, "trainer.max_steps=12")

    with pytest.raises(IsotronError, match=r"kept in \S*base-") as refusal:
        adapt("broken", f"model.restore_from_path={base}")
    spare = re.search(r"kept in (\S*base-\w+)", str(refusal.value))[1]
    adapt("broken", f"model.restore_from_path={spare}")
    assert_same_run("broken", "whole")
    adapt("further-broken", "model.peft.restore_from_path=whole/model")
    assert_same_run("further-broken", "further-whole")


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
