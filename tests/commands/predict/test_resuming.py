"""However a run is split over devices or interrupted, its output is the same."""

import json
import os
import shutil
import time
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest

from isotron.commands.main import main
from isotron.commands.predict.journal import Journal
from isotron.commands.predict.predictor import Predictor
from tests.support import reference
from tests.support.processes import Python
from tests.support.runs import write_jsonl

ROWS = [{"id": number, "text": "ab " * (number % 5)} for number in range(13)]
SAMPLING = ["--max-length=4", "--temperature=1.5", "--batch-size=1"]  # A window has two rows.
JOURNAL = Path("out.csv.unfinished/windows.jsonl")

KILLED = """
import os, sys, psutil
from pathlib import Path
from isotron.commands.main import main
from isotron.commands.predict.journal import Journal

def append_and_die(journal, window, append=Journal.append):
    append(journal, window)
    if journal.num_rows == 4:
        Path("children").write_text(str([child.pid for child in psutil.Process().children(recursive=True)]))
        os.kill(os.getpid(), 9)

Journal.append = append_and_die
main(sys.argv[1:])
"""


@pytest.fixture
def command(gpt):
    shutil.copytree(gpt, "model")
    write_jsonl("in.jsonl", ROWS)
    return ["predict", "model", "in.jsonl", "out.csv", *SAMPLING]


@pytest.fixture
def uninterrupted(command):
    main(command)
    return Path("out.csv").rename("whole.csv").read_bytes()


def interrupt(command, at_row):
    def predict(self, runtime, window, real=Predictor.predict):
        if window.start == at_row:
            raise KeyboardInterrupt
        return real(self, runtime, window)

    with patch.object(Predictor, "predict", predict), pytest.raises(SystemExit, match="130"):
        main(command)


def test_a_run_resumes_after_ctrl_c_and_repeats_only_a_window_that_was_cut_short(command, uninterrupted, capsys):
    interrupt(command, at_row=6)
    assert "6 of 13 rows are done" in capsys.readouterr().err
    assert not Path("out.csv").exists()
    os.truncate(JOURNAL, JOURNAL.stat().st_size - 1)
    with patch.object(Predictor, "predict", autospec=True, side_effect=Predictor.predict) as predict:
        main(command)
    assert [call.args[2].start for call in predict.call_args_list] == [4, 6, 8, 10, 12]
    assert Path("out.csv").read_bytes() == uninterrupted
    assert not JOURNAL.parent.exists()


def test_predictions_of_another_model_input_or_option_are_never_mixed_in(command):
    interrupt(command, at_row=2)
    kept = JOURNAL.read_bytes()
    with pytest.raises(SystemExit, match="2 predictions of an earlier command, but --seed changed"):
        main([*command, "--seed=1"])
    write_jsonl("in.jsonl", ROWS[::-1])
    reference.save_tiny_model("gpt2", "other", n_layer=1, n_positions=64, n_inner=8)
    with pytest.raises(SystemExit, match="but the model, the input changed"):
        main(["predict", "other", *command[2:]])
    assert JOURNAL.read_bytes() == kept
    main([*command, "--restart"])
    main([*command[:3], "fresh.csv", *SAMPLING])
    assert Path("out.csv").read_bytes() == Path("fresh.csv").read_bytes()


def test_an_input_that_changes_during_the_run_gives_no_output(command):
    def append(journal, window, real=Journal.append):
        real(journal, window)
        write_jsonl("in.jsonl", ROWS[1:])

    with patch.object(Journal, "append", append), pytest.raises(SystemExit, match="changed while it was being read"):
        main(command)
    assert not Path("out.csv").exists()


def test_two_commands_cannot_write_one_output(command):
    with Journal(Path("out.csv")).held(), pytest.raises(SystemExit, match="Another `isotron predict` is writing"):
        main(command)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_killed_run_on_three_devices_leaves_no_process_and_resumes_on_two(command, uninterrupted):
    with Python("-c", KILLED, *command, "--devices=3") as process:
        assert process.finish().returncode == -9
        children = json.loads(Path("children").read_text())
        assert len(children) >= 3
        for _ in range(6000):
            if any(map(is_alive, children)):
                time.sleep(0.01)
        assert not any(map(is_alive, children))
    assert not Path("out.csv").exists()
    with Python("-m", "isotron", *command, "--devices=2") as process:
        result = process.finish()
    assert "Resuming after 4 of 13 rows" in result.stderr
    assert "on 2 processes" in result.stderr
    assert Path("out.csv").read_bytes() == uninterrupted


def test_a_replica_that_is_killed_ends_the_command_with_a_message(command):
    program = KILLED.replace("os.kill(os.getpid(), 9)", "[each.kill() for each in multiprocessing.active_children()]")
    write_jsonl("in.jsonl", ROWS * 5)
    with Python("-c", "import multiprocessing" + program, *command, "--devices=2") as process:
        result = process.finish()
    assert result.stderr.endswith("was killed by SIGKILL. Perhaps it ran out of memory.\n")
    assert "Run the same command again to resume" in result.stderr
