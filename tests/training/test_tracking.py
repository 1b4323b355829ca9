"""Loggers and callbacks from the config, with the real wandb and MLflow, offline."""

import json
import sys
from pathlib import Path

import pytest
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

import isotron
from isotron import IsotronError
from isotron.configs.job import parse_job
from isotron.models import MegatronGPTModel
from isotron.training.loggers.files import TensorBoardFile
from tests.support.runs import QUIET, logged, train

SHORT = ["model.num_layers=1", "model.global_batch_size=2", "trainer.limit_val_batches=1", "trainer.max_steps=2"]
WANDB = ["exp_manager.create_wandb_logger=true", "exp_manager.wandb_logger_kwargs={project:mine,offline:true}"]
MLFLOW = ["exp_manager.create_mlflow_logger=true", "exp_manager.mlflow_logger_kwargs={save_dir:store,tags:{n:1}}"]


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_CONSOLE": "off"}
    settings |= {f"WANDB_{name}_DIR": str(tmp_path / "wandb") for name in ("CONFIG", "CACHE", "DATA")}
    settings |= {"WANDB_X_DISABLE_STATS": "true", "WANDB_X_DISABLE_META": "true"}
    # MLflow writes the address that it was given into the last one.
    settings |= {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true", "MLFLOW_TRACKING_URI": ""}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    yield
    if sys.modules.get("wandb"):
        sys.modules["wandb"].teardown()


def wandb_records(path):
    """A log of LevelDB's kind: after a header, blocks of 32 KiB that hold records or pieces of them."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pieces += data[at + 7 : at + 7 + length]
        at += 7 + length
        at += -at % 2**15 if -at % 2**15 < 7 else 0
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


@pytest.mark.parametrize(("key", "is_recorded"), [("password", False), ("colour", True)])
def test_wandb_records_the_command_line_unless_it_may_have_a_secret(monkeypatch, key, is_recorded):
    monkeypatch.delenv("WANDB_X_DISABLE_META")
    arguments = [*SHORT, *WANDB, f"++exp_manager.mlflow_logger_kwargs.tags.{key}=ultramarine"]
    monkeypatch.setattr(sys, "argv", ["isotron", *arguments])
    train("gpt_sft", "run", *arguments)
    files = [path for path in Path("run/wandb").rglob("*") if path.is_file()]
    assert any(b"ultramarine" in path.read_bytes() for path in files) == is_recorded


def test_wandb_gets_settings_and_metrics_and_a_resumed_run_keeps_its_id():
    train("gpt_sft", "run", *SHORT, *WANDB)
    train("gpt_sft", "run", *SHORT, *WANDB, "trainer.max_steps=3")
    train("gpt_sft", "other", *SHORT, *WANDB, "trainer.max_steps=1")

    records = [each for path in sorted(Path("run").glob("wandb/offline-*/*.wandb")) for each in wandb_records(path)]
    runs = {(each.run.run_id, each.run.project, each.run.display_name) for each in records if each.HasField("run")}
    ((run_id, project, name),) = runs
    assert (project, name) == ("mine", "run")
    rows = [as_dict(each.history.item) for each in records if each.HasField("history")]
    for metric in ("reduced_train_loss", "val_loss"):
        assert {row["trainer/global_step"]: row[metric] for row in rows if metric in row} == logged("run", metric)
    settings = [as_dict(each.config.update) for each in records if each.HasField("config")]
    assert [each["trainer.max_steps"] for each in settings if "trainer.max_steps" in each] == [2, 3]
    assert not any("logger_kwargs" in key for each in settings for key in each)
    assert [each.exit.exit_code for each in records if each.HasField("exit")] == [0, 0]
    (other,) = Path("other").glob("wandb/offline-*/*.wandb")
    assert run_id not in other.name


def test_mlflow_gets_settings_and_metrics_and_a_resumed_run_goes_on():
    from mlflow import MlflowClient

    train("gpt_sft", "run", *SHORT, *MLFLOW)
    train("gpt_sft", "run", *SHORT, *MLFLOW, "trainer.max_steps=3")
    client = MlflowClient(f"sqlite:///{Path('store/mlflow.db').absolute()}")
    experiments = [client.get_experiment_by_name("isotron").experiment_id]
    (run,) = client.search_runs(experiments)
    assert (run.info.run_name, run.info.status, run.data.tags["n"]) == ("run", "FINISHED", "1")
    assert (run.data.params["model.optim.lr"], run.data.params["trainer.max_steps"]) == ("0.0001", "2")
    assert {key: value for key, value in run.data.tags.items() if "changed" in key} == {
        "changed.trainer.max_steps": "3"
    }
    for metric in ("reduced_train_loss", "val_loss"):
        history = client.get_metric_history(run.info.run_id, metric)
        assert {each.step: each.value for each in history} == logged("run", metric)

    client.delete_run(run.info.run_id)
    train("gpt_sft", "run", *SHORT, *MLFLOW, "trainer.max_steps=4")
    (successor,) = client.search_runs(experiments)
    assert successor.data.params["trainer.max_steps"] == "4"


def test_tensorboard_and_the_callers_loggers_get_the_settings():
    cfg = isotron.load_recipe("gpt_sft", [*QUIET, *SHORT, "exp_manager.explicit_log_dir=run"])
    trainer = isotron.build_trainer(cfg, loggers=[CSVLogger("csv", "", "")])
    trainer.fit(MegatronGPTModel(cfg.model, trainer))
    assert "model.global_batch_size: 2\n" in Path("csv/hparams.yaml").read_text()
    content = EventAccumulator("run").Reload().PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    settings = metadata.parse_session_start_info_plugin_data(content).hparams
    assert (settings["model.optim.lr"].number_value, settings["recipe"].string_value) == (1e-4, "gpt_sft")


class Marks(Callback):
    def __init__(self, text):
        self.text = text

    def on_train_batch_end(self, trainer, *args):
        Path(f"step-{trainer.global_step}").write_text(self.text)


@pytest.mark.parametrize("form", ["[{}]", "{{mine:{},unwanted:null}}"])
def test_callbacks_come_from_the_config(form):
    entry = rf"{{_target_:{__name__}.Marks,text:'\${{price}}'}}"
    train("gpt_sft", "run", *SHORT, f"trainer.callbacks={form.format(entry)}")
    assert {path.name: path.read_text() for path in Path().glob("step-*")} == dict.fromkeys(
        ("step-1", "step-2"), "${price}"
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["trainer.callbacks=[EarlyStopping]"], r"trainer.callbacks.0 is 'EarlyStopping', but should be a group"),
        (["trainer.callbacks=[{_target_:nowhere.Mine}]"], "cannot be built from nowhere.Mine.*PYTHONPATH"),
        ([f"trainer.callbacks.a={{_target_:{__name__}.Marks}}"], "trainer.callbacks.a cannot be built.*'text'"),
        (["trainer.callbacks=[{_target_:builtins.dict}]"], "should name a class that derives from Callback"),
        ([*WANDB, "exp_manager.wandb_logger_kwargs.entiy=a"], "entiy is not a known key. Did you mean entity"),
        ([*WANDB, "exp_manager.wandb_logger_kwargs.project=a/b"], "Cannot start wandb: .*a/b"),
        ([*MLFLOW, "exp_manager.mlflow_logger_kwargs.log_model=true"], "log_model is for uploading checkpoints"),
        ([*MLFLOW, "exp_manager.mlflow_logger_kwargs.tracking_uri='odd://'"], "Cannot start mlflow: .*odd://"),
    ],
)
def test_mistakes_name_their_key(overrides, message):
    with pytest.raises(IsotronError, match=message):
        train("gpt_sft", "run", *SHORT, *overrides)


def test_a_missing_library_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(IsotronError, match=r"Install isotron\[wandb\]"):
        isotron.build_trainer(isotron.load_recipe("gpt_sft", WANDB))


def test_the_arguments_of_a_tracker_that_is_off_are_named():
    assert "exp_manager.wandb_logger_kwargs" in parse_job(isotron.load_recipe("gpt_sft", WANDB[1:])).note
    assert parse_job(isotron.load_recipe("gpt_sft", WANDB)).note is None


def test_a_callback_that_needs_a_logger_in_setup_writes_to_the_metrics_file():
    monitor = "{_target_:lightning.pytorch.callbacks.DeviceStatsMonitor,cpu_stats:true}"
    train("gpt_sft", "run", *SHORT, "trainer.log_every_n_steps=1", f"trainer.callbacks.memory={monitor}")
    assert len(logged("run", "DeviceStatsMonitor.on_train_batch_end/cpu_vm_percent")) == 2
    assert list(logged("run", "reduced_train_loss")) == [1, 2]


def test_event_files_sort_in_the_order_in_which_they_were_opened(monkeypatch):
    monkeypatch.setattr("tensorboard.summary.writer.event_file_writer._global_uid.get", iter([9, 10]).__next__)
    monkeypatch.setattr("time.time", lambda: 1_700_000_000.0)
    for step in (1, 2):
        logger = TensorBoardFile(Path("run"), None)
        logger.log_metrics({"loss": 1.0}, step)
        logger.finalize("success")
    assert [event.step for event in EventAccumulator("run").Reload().Scalars("loss")] == [1, 2]
