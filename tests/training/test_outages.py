"""Trackers that are down, hang or refuse, with the real clients and servers on this machine."""

import os
import pickle
import shutil
import signal
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger, Logger, MLFlowLogger

import isotron
from isotron import IsotronError
from isotron.models import MegatronGPTModel
from isotron.training.loggers import outbox, run_loggers, trackers
from isotron.training.loggers.files import TensorBoardFile
from isotron.training.loggers.spool import Row, Spool
from tests.support.composing import load_recipe
from tests.support.resuming import At, nine_steps, steps_kept
from tests.support.runs import QUIET, logged
from tests.support.trackers import MLflowServer, WandbServer

LOSS = "reduced_train_loss"
PASSWORD = "ultramarine"
LONG, SHORT = 100.0, 0.2


@pytest.fixture(autouse=True)
def wait(monkeypatch, tmp_path):
    """Sets how long a run waits for a service: long enough for a loaded machine, unless the service is down."""
    settings = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_TRACKING_URI": "", "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}
    settings |= {"MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "false"}
    settings |= {"WANDB_ERROR_REPORTING": "false", "WANDB_CONSOLE": "off", "WANDB_DISABLE_GIT": "true"}
    settings |= {"WANDB_X_DISABLE_STATS": "true", "WANDB_X_DISABLE_META": "true", "WANDB_MODE": "online"}
    settings |= {f"WANDB_{name}_DIR": str(tmp_path / "wandb") for name in ("CONFIG", "CACHE", "DATA")}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(outbox, "FIRST_RETRY_SECONDS", 0.01)

    def wait(seconds):
        monkeypatch.setattr(outbox, "OPENING_SECONDS", seconds)
        monkeypatch.setattr(outbox, "SILENCE_SECONDS", seconds)

    wait(LONG)
    return wait


@pytest.fixture
def mlflow():
    with MLflowServer().running() as server:
        server.uri = f"http://me:{PASSWORD}@{server.host}"
        uri = f"++exp_manager.mlflow_logger_kwargs.tracking_uri='{server.uri}'"
        server.settings = ["exp_manager.create_mlflow_logger=true", uri]
        yield server


@pytest.fixture
def wandb(monkeypatch):
    with WandbServer().running() as server:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://{server.host}")
        monkeypatch.setenv("WANDB_API_KEY", "a" * 40)
        monkeypatch.setenv("WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL", "1")  # With a fraction, wandb waits 15 seconds.
        monkeypatch.setattr(trackers, "WANDB_FINISH_SECONDS", LONG)
        server.settings = ["exp_manager.create_wandb_logger=true"]
        yield server
        sys.modules["wandb"].teardown()


def fit(*overrides, folder="run", **extras):
    cfg = load_recipe("gpt_sft", [*QUIET, *nine_steps(), f"exp_manager.explicit_log_dir={folder}", *overrides])
    trainer = isotron.build_trainer(cfg, **extras)
    trainer.fit(MegatronGPTModel(cfg.model, trainer))
    return trainer


def until(condition):
    assert any(condition() or threading.Event().wait(0.01) for _ in range(10_000))


def goes_down(server, step, outage):
    """Once the server has every step up to this one."""

    def action():
        until(lambda: step in dict(server.history("val_loss")))
        server.outage = outage

    return At(step, action)


def comes_back(server):
    """Once no request of the run that has ended is under way, which would deliver a row twice."""
    server.is_gone.set()  # Requests that hang end without an answer.
    until(lambda: not any(thread.name == "isotron-mlflow" for thread in threading.enumerate()))
    server.outage = None


def assert_has_everything(server, folder="run"):
    for name in (LOSS, "val_loss"):
        assert server.history(name) == list(logged(folder, name).items())
    assert not list(Path(folder).glob(".unsent-*"))


def test_a_503_in_mid_run_costs_no_step_and_no_metric(mlflow, caplog, capsys):
    def ends_after_a_retry():
        requests = mlflow.requests
        until(lambda: mlflow.requests > requests + 1)
        mlflow.outage = None

    fit(*mlflow.settings, callbacks=[goes_down(mlflow, 2, 503), At(7, ends_after_a_retry)])
    assert_has_everything(mlflow)
    assert mlflow.run["status"] == "FINISHED"
    assert caplog.text.count("Cannot log to mlflow") == 1
    assert "503" in caplog.text
    assert PASSWORD not in caplog.text + "".join(capsys.readouterr())


@pytest.mark.parametrize(("outage", "step"), [("hangs", 0), (503, 8), (401, 4)])
def test_the_same_command_sends_what_a_finished_run_could_not(mlflow, wait, caplog, outage, step):
    caplog.set_level("INFO", "isotron")
    if step:
        fit(*mlflow.settings, callbacks=[goes_down(mlflow, step, outage), At(step, lambda: wait(SHORT))])
    else:
        mlflow.outage = outage
        wait(SHORT)
        fit(*mlflow.settings)
    assert Path("run/model").exists()
    assert caplog.text.count("Run the same command again") == 1

    comes_back(mlflow)
    wait(LONG)
    fit(*mlflow.settings)
    assert_has_everything(mlflow)
    assert mlflow.run["status"] == "FINISHED"
    assert {"key": "trainer.max_steps", "value": "9"} in mlflow.run["params"]
    assert caplog.text.count("Sending mlflow") == 1

    requests = mlflow.requests
    fit(*mlflow.settings)
    assert mlflow.requests == requests


def test_a_finished_run_without_checkpoints_sends_its_backlog_too(mlflow, wait):
    settings = [*mlflow.settings, "exp_manager.create_checkpoint_callback=false"]
    mlflow.outage = 503
    wait(SHORT)
    fit(*settings)
    comes_back(mlflow)
    wait(LONG)
    with pytest.raises(IsotronError, match="holds a finished run"):
        fit(*settings)
    assert_has_everything(mlflow)


def test_after_a_kill_and_after_a_signal_the_same_mlflow_run_gets_every_step_once(mlflow, monkeypatch):
    """The server hangs, and only the haste after a signal can end the wait for it within the test's timeout."""
    monkeypatch.setattr(run_loggers, "HURRIED_SECONDS", SHORT)
    monkeypatch.setattr(run_loggers, "ENDING_SECONDS", float("inf"))
    monkeypatch.setattr(outbox, "SILENCE_SECONDS", float("inf"))
    as_a_kill_leaves_it = At(5, lambda: shutil.copytree("run", "killed"))
    sigterm = At(5, lambda: os.kill(os.getpid(), signal.SIGTERM))
    saved = At(5, lambda: until(lambda: steps_kept("run") == [4]))
    fit(*mlflow.settings, callbacks=[goes_down(mlflow, 2, "hangs"), saved, as_a_kill_leaves_it, sigterm])
    assert steps_kept("run")[-1] == 6
    comes_back(mlflow)
    so_far = list(mlflow.run["metrics"])

    for folder in ("run", "killed"):
        mlflow.outage, mlflow.run["metrics"] = 503, list(so_far)  # It is still down as the run resumes.
        fit(*mlflow.settings, folder=folder, callbacks=[At(7, lambda: setattr(mlflow, "outage", None))])
        assert_has_everything(mlflow, folder)


@pytest.mark.parametrize("is_users", [False, True])
def test_wrong_credentials_are_an_error_before_the_first_step(mlflow, is_users):
    mlflow.outage = 401
    settings, loggers = ([], [MLFlowLogger(tracking_uri=mlflow.uri)]) if is_users else (mlflow.settings, [])
    with pytest.raises(IsotronError, match=r"(?i)Cannot start mlflow.*401") as caught:
        fit(*settings, loggers=loggers, callbacks=[At(0)])
    assert PASSWORD not in "".join(traceback.format_exception(caught.value))


def test_a_users_logger_that_is_down_at_the_start_misses_nothing(mlflow):
    class Notes(Callback):
        def on_train_batch_start(self, trainer, *args):
            assert trainer.logger is mine
            assert isinstance(trainer.logger, MLFlowLogger)
            if trainer.global_step == 1:
                trainer.logger.experiment.set_tag(trainer.logger.run_id, "a", "b")
                trainer.logger.log_metrics({"mine": (value := torch.tensor(1.5))}, 1)
                value.zero_()
                mlflow.outage = None
            if trainer.global_step == 8:
                until(lambda: mlflow.runs and mlflow.history("mine"))
                assert trainer.logger.experiment.get_run(trainer.logger.run_id).info.status == "RUNNING"

    mlflow.outage = 503
    mine = MLFlowLogger(tracking_uri=mlflow.uri)
    fit(loggers=[mine], callbacks=[Notes()])
    assert_has_everything(mlflow)
    assert mlflow.history("mine") == [(1, 1.5)]
    assert type(mine) is MLFlowLogger


class Picky(Logger):
    name = version = ""

    def __init__(self):
        self.steps, self.threads, self.statuses = [], set(), []

    def log_hyperparams(self, params):
        raise NotImplementedError

    def log_metrics(self, metrics, step=None):
        self.threads.add(threading.current_thread())
        if step == 3:
            raise ValueError("Not three")
        self.steps += [step] if LOSS in metrics else []

    def finalize(self, status):
        self.statuses.append(status)


def test_a_write_that_is_refused_holds_up_no_other(caplog):
    fit(loggers=[picky := Picky(), csv := CSVLogger("csv")])
    assert (picky.steps, picky.statuses) == ([1, 2, 4, 5, 6, 7, 8, 9], ["success"])
    assert threading.current_thread() not in picky.threads
    assert caplog.text.count("Picky refused a write") == 1
    assert type(pickle.loads(pickle.dumps(csv))) is CSVLogger


def test_wandb_gets_what_it_had_not_uploaded_when_the_same_command_runs_again(wandb, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(trackers, "WANDB_FINISH_SECONDS", SHORT)
        patch.setattr(run_loggers, "ENDING_SECONDS", 1)
        fit(*wandb.settings, callbacks=[goes_down(wandb, 4, 503)])
    assert "Run the same command again" in caplog.text
    until(lambda: sys.modules["wandb"].run is None)
    wandb.outage = None
    fit(*wandb.settings)
    assert dict(wandb.history(LOSS)) == logged("run", LOSS)
    assert [step for step, _ in wandb.history(LOSS)] == [1, 2, 3, 4, 4, 5, 6, 7, 8, 9]
    assert (len(wandb.ids), wandb.exit_codes) == (1, [0])
    assert not list(Path("run").glob(".unsent-*"))


def test_wandb_tells_a_wrong_key_from_an_outage(wandb, monkeypatch):
    wandb.outage = 401
    with pytest.raises(IsotronError, match="Cannot start wandb"):
        fit(*wandb.settings, callbacks=[At(0)])
    wandb.outage = 503
    with suppress(ImportError, AttributeError):  # Some versions of wandb ask who the user is, twice for 5 seconds.
        monkeypatch.setattr("wandb.sdk.lib.identity._RESOLVE_TIMEOUT_SECONDS", SHORT)
    timeout = "++exp_manager.wandb_logger_kwargs.settings.init_timeout=1"
    fit(*wandb.settings, timeout, callbacks=[At(7, lambda: setattr(wandb, "outage", None))])
    assert_has_everything(wandb)


def test_a_setting_that_tensorboard_cannot_store_is_only_a_warning(caplog):
    TensorBoardFile(Path(), None).log_hyperparams({"file": os.fsdecode(b"caf\xe9.jsonl")})
    assert "TensorBoard did not take the run's settings" in caplog.text


def test_a_spool_keeps_what_is_unsent_through_a_torn_write():
    spool = Spool(path := Path("spool"), 0)
    for step in (1, 2, 3):
        spool.add(Row({"loss": float("inf"), "picture": object()}, step))
    spool.mark_sent()
    path.write_bytes(path.read_bytes() + b'\0\0\0[{"loss": 1')
    assert Spool(path, 2).backlog == [Row({"loss": float("inf")}, 2)]
