"""Secrets that are planted in every way are in no file and no output, whichever command runs, and however it ends."""

import logging
import os
import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
from lightning.pytorch import Callback

import isotron
from isotron import redaction
from isotron.commands.main import main
from isotron.data import builtin
from isotron.losses import CrossEntropy
from isotron.models import MegatronGPTModel
from tests.support.processes import run_isotron
from tests.support.runs import QUIET, UNEVEN_ROWS, logged, write_jsonl

MADE_UP = "madeup"
ENVIRONMENT = {name: f"{MADE_UP}-{name.lower()}-1" for name in ("ROOM", "JUDGE", "MY_TOKEN", "HF_TOKEN")}
CONFIG = f"""
defaults: [gpt_sft, _self_]
trainer:
  callbacks:
    notify:
      _target_: {__name__}.Notifier
      room: ${{oc.env:ROOM}}
      password: "{MADE_UP}'s \\\\ file"
      header: Bearer ${{.password}}
      url: https://me:{MADE_UP}-user@127.0.0.1/log?sig={MADE_UP}-parameter
model:
  objective:
    _target_: {__name__}.Judged
    judge: ${{oc.env:JUDGE}}
    header: Bearer ${{oc.env:MY_TOKEN}}
"""
JOB = [
    *("--config-path", "configs", "--config-name", "mine", *QUIET, "exp_manager.exp_dir=runs", "trainer.max_steps=1"),
    *("model.num_layers=1", "trainer.limit_val_batches=1", "trainer.validate_at_start=false"),
    f"model.objective.api_key={MADE_UP}-objective",
    f"trainer.callbacks.notify.login={{user: me, slack_token: {MADE_UP}-nested}}",
    f"exp_manager.mlflow_logger_kwargs.tracking_uri='https://{MADE_UP}-tracker@127.0.0.1'",
]


class Notifier(Callback):
    """A callback that is careless with its arguments, as a library may be."""

    def __init__(self, fails=False, **arguments):
        self.fails, self.arguments = fails, arguments

    def on_train_start(self, trainer, pl_module):
        assert str(self.arguments).count(MADE_UP) >= 6, "It must be given the secrets themselves."
        print("Notifying", self.arguments, os.environ["HF_TOKEN"])
        if self.fails:
            warnings.warn(f"Retrying {self.arguments}", stacklevel=1)
            logging.getLogger("library").error(self.arguments["room"])
            raise ConnectionError(f"No answer to {self.arguments}")


class Judged(CrossEntropy):
    def __init__(self, api_key, judge="", header=""):
        self.api_key, self.judge, self.header = api_key, judge, header


@pytest.fixture(autouse=True)
def planted(monkeypatch):
    monkeypatch.setitem(builtin._RECORDS, "train", 50)  # Each command tokenizes them all again.
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PYTHONPATH", str(Path(isotron.__file__).parent.parent), prepend=os.pathsep)
    Path("configs").mkdir()
    Path("configs/mine.yaml").write_text(CONFIG)


@pytest.fixture
def run(capsys):
    """Run a command as if in a new process, and return all that it printed, which must have no secret."""

    def run(*arguments, fails=False):
        redaction._known.clear()
        try:
            main(list(map(str, arguments)))
            status = None
        except SystemExit as stop:
            status = stop.code
        printed = "".join([*capsys.readouterr(), str(status)])
        assert MADE_UP not in printed
        assert bool(status) == fails, printed
        return printed

    return run


def files_with_secrets():
    files = [path for path in Path().rglob("*") if path.is_file() and path.parent != Path("configs")]
    return [path for path in files if MADE_UP.encode() in path.read_bytes() or MADE_UP in str(path)]


def test_no_command_writes_or_prints_a_secret(run, llama):
    adapters = [f"model.restore_from_path={llama}", "model.num_layers=null", "model.peft.peft_scheme=lora"]
    assert "Notifying {'room': '<hidden>'" in run("train", *JOB, *adapters)
    (model,) = Path("runs").glob("*/model")
    run("validate", *JOB)
    assert "ISOTRON_SECRET_OBJECTIVE_API_KEY" in run("plan", *JOB, "plan_file=plan.json")
    run("check-data", *JOB)
    run("verify", *JOB, "trainer.devices=1")
    for kind in ("huggingface", "peft", "isotron"):
        run("export", model, kind, "--format", kind)
    run("generate", model, "Hello", "--max-length", 2)
    write_jsonl("text.jsonl", [{"text": row["input"]} for row in UNEVEN_ROWS if row["input"]])
    run("preprocess", "--input", "text.jsonl", "--output-prefix", "corpus", "--tokenizer-type", model)
    assert "Job 1" in run("train", *JOB, "-m", f"model.objective.api_key={MADE_UP}-first,{MADE_UP}-second")
    assert "api_key" in run("runs", "runs", "--json") + run("runs", "runs")
    for options in (["--cfg", "job"], ["--cfg", "all"], ["--cfg", "job", "--resolve"], ["--help"]):
        assert "notify" in run("train", *JOB, *options)
    assert not files_with_secrets()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (f"trainer.callbacks.notify.token='{MADE_UP}(a b", "Cannot read the override"),
        (f"trainer.callbacks.other={{api_key: {MADE_UP}-unclosed", "Cannot read the override"),
        (f"trainer.callbacks.other={{api_key: {MADE_UP}-untargeted}}", "should be a group of keys"),
        ("trainer.max_steps=${oc.env:MY_TOKEN}", "trainer.max_steps is '<hidden>', but"),
        ("trainer.max_steps='${sum:1,${oc.env:MY_TOKEN}}'", "trainer.max_steps has no value"),
        (f"model.restore_from_path='https://me:{MADE_UP}-model@127.0.0.1/a'", "restore_from_path has a secret"),
        (f"model.data.train_ds.file_names=['s3://a/b?token={MADE_UP}-data']", "file_names.0 has a secret"),
        (f"model.data.chat_template_kwargs.api_key={MADE_UP}-template", "api_key has a secret"),
    ],
)
def test_a_mistake_is_reported_without_a_secret(run, mistake, message):
    assert message in run("check-data", *JOB, mistake, fails=True)


def test_an_address_outside_a_config_is_quoted_without_its_credentials(run):
    for arguments in (["export", "%s", "out"], ["generate", "%s", "Hi"], ["runs", "%s"]):
        run(*(each.replace("%s", f"https://me:{MADE_UP}-path@127.0.0.1/a") for each in arguments), fails=True)


def test_a_record_is_quoted_without_credentials_and_control_codes(run):
    odd = "\x1b[2J\x9b\u202e\r"
    turns = [{"from": "human", "value": f"<image>{odd}"}, {"from": "gpt", "value": odd}]
    write_jsonl("a.jsonl", [{"image": f"https://me:{MADE_UP}@127.0.0.1/{odd}.png", "conversations": turns}])
    write_jsonl("b.jsonl", [{"input": odd, "output": odd, odd: odd}, {odd: odd}])
    printed = run("check-data", "--config-name", "neva_sft", "model.data.data_path=a.jsonl", fails=True)
    assert "https://<hidden>@127.0.0.1" in printed
    write_jsonl("c.jsonl", [{"input": odd, "output": odd}])
    printed += run("check-data", *JOB, "model.data.train_ds.file_names=[b.jsonl,c.jsonl]", fails=True)
    assert "[[\\x1b[2J" in printed.replace("[[ ", "[[")
    assert printed.replace("\n", "").isprintable()


def test_ranks_that_fail_show_no_secret_and_give_wandb_none(tmp_path):
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_X_DISABLE_STATS": "true"}
    offline |= {f"WANDB_{name}_DIR": str(tmp_path / "wandb") for name in ("CONFIG", "CACHE", "DATA")}
    failing = ["trainer.devices=2", "trainer.callbacks.notify.fails=true", "exp_manager.create_wandb_logger=true"]
    result = run_isotron("train", *JOB, *failing, env=offline)
    printed = result.stdout + result.stderr
    assert result.returncode == 1
    assert "ConnectionError: No answer to {'room': '<hidden>'" in printed
    assert printed.count("UserWarning: Retrying {'room': '<hidden>'") == 2
    assert MADE_UP not in printed
    assert any(b"Notifying" in path.read_bytes() for path in Path("runs").rglob("*.wandb"))
    assert not files_with_secrets()


def test_submitit_stores_no_secret_with_a_job_that_fails():
    mistake = f"trainer.callbacks.other={{api_key: {MADE_UP}-untargeted, room: '${{oc.env:ROOM}}'}}"
    result = run_isotron("train", *JOB, mistake, "--multirun", "hydra/launcher=submitit_local")
    assert "should be a group of keys" in result.stderr
    assert MADE_UP not in result.stdout + result.stderr
    assert list(Path("multirun").rglob("*_result.pkl"))
    assert not files_with_secrets()


def test_a_traceback_has_no_secret_and_no_control_code():
    script = "from isotron.commands.main import main; import os; main(['--version'])\n"
    script += "raise OSError(os.environ['HF_TOKEN'] + chr(27))"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stderr.endswith("OSError: <hidden>\\x1b\n")


def test_a_rotated_secret_continues_the_run_and_another_argument_does_not(run, monkeypatch):
    run("train", *JOB)
    (folder,) = Path("runs").iterdir()
    for name in ("MY_TOKEN", "ROOM"):
        monkeypatch.setenv(name, f"{MADE_UP}-rotated-{name}")
    assert "Changes to trainer.max_steps apply" in run(
        "train", *JOB, f"model.objective.api_key={MADE_UP}-rotated", "trainer.max_steps=2"
    )

    saved = ["train", "--config-path", folder, "--config-name", "config", "trainer.max_steps=3"]
    assert "ISOTRON_SECRET_" in run(*saved, fails=True)
    for name in re.findall(r"ISOTRON_SECRET_\w+", (folder / "config.yaml").read_text()):
        monkeypatch.setenv(name, f"{MADE_UP}-{name}")
    run(*saved)
    assert list(logged(folder, "lr")) == [1, 2, 3]

    monkeypatch.setenv("JUDGE", f"{MADE_UP}-another-judge")
    assert "another objective" in run("train", *JOB)
    assert not files_with_secrets()


def test_python_gets_no_secret_in_a_checkpoint_an_error_or_a_log_line(caplog):
    for steps in (1, 2):
        cfg = isotron.load_recipe("gpt_sft", [*QUIET, "exp_manager.exp_dir=runs", f"trainer.max_steps={steps}"])
        trainer = isotron.build_trainer(cfg)
        trainer.fit(MegatronGPTModel(cfg.model, trainer, objective=Judged(api_key=f"{MADE_UP}-{steps}")))
    assert [list(logged(folder, "lr")) for folder in Path("runs").iterdir()] == [[1, 2]]
    assert not files_with_secrets()

    with pytest.raises(isotron.IsotronError, match="is '<hidden>'") as error:
        isotron.build_trainer(isotron.load_recipe("configs/mine.yaml", ["trainer.max_steps=${oc.env:MY_TOKEN}"]))
    logging.getLogger("isotron").warning("No answer from %s", f"{ENVIRONMENT['ROOM']}\x1b")
    assert caplog.messages[-1] == "No answer from <hidden>\\x1b"
    assert MADE_UP not in repr(error.value)
