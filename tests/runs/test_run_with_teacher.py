"""A run with a frozen teacher is found again by the same command, and says so if the teacher is gone."""

from pathlib import Path
from unittest.mock import patch

import pytest

from isotron import IsotronError, tasks
from tests.support import reference
from tests.support.runs import UNEVEN_ROWS, logged, on_rows, train, write_jsonl
from tests.tasks.distillation import DistillationTask


def test_the_same_command_resumes_it_and_names_a_moved_teacher(llama, monkeypatch):
    monkeypatch.setattr(tasks, "TASKS", [DistillationTask, *tasks.TASKS])
    reference.save_tiny_model("gpt2", "teacher")
    job = [
        f"model.restore_from_path={llama}",
        "model.objective={_target_: tests.tasks.distillation.Imitation, teacher: teacher}",
        "exp_manager.exp_dir=runs",
        "trainer.limit_val_batches=0",
        *on_rows(write_jsonl("rows.jsonl", UNEVEN_ROWS), 1),
    ]
    for steps in (1, 2):
        train("gpt_sft", "null", *job, f"trainer.max_steps={steps}")
    (folder,) = Path("runs").iterdir()
    assert list(logged(folder, "lr")) == [1, 2]

    Path("teacher").rename("moved")
    message = r"from teacher: it does not exist \(model\.objective\.teacher\)"
    with patch("isotron.engine.step.Engine.load") as load, pytest.raises(IsotronError, match=message):
        train("gpt_sft", "null", *job, "trainer.max_steps=3")
    assert not load.called
    assert list(Path("runs").iterdir()) == [folder]
