"""A checkpoint resumes only with an optimizer whose state it holds."""

from pathlib import Path
from unittest.mock import patch

import pytest

from isotron import IsotronError
from tests.optim.test_new_optimizer import registered
from tests.support.runs import UNEVEN_ROWS, on_rows, train, write_jsonl


def test_another_optimizer_is_refused_before_weights_load_and_leaves_the_run_as_it_was():
    job = [*on_rows(write_jsonl("rows.jsonl", UNEVEN_ROWS), 3), "trainer.limit_val_batches=0"]
    train("gpt_sft", "run", *job, "trainer.max_steps=1")
    config = Path("run/config.yaml").read_text()
    message = r"step-00000001: it lacks the state that model\.optim\.name=damped needs \(squares, velocity\)"
    with registered(), patch("isotron.engine.step.Engine.load") as load, pytest.raises(IsotronError, match=message):
        train("gpt_sft", "run", *job, "trainer.max_steps=2", "model.optim.name=damped")
    assert not load.called
    assert Path("run/config.yaml").read_text() == config
