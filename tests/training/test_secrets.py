"""The secrets in a config reach their owner, and no file or listing."""

import re
import shlex
from pathlib import Path

import pytest
import yaml
from lightning.pytorch import Callback
from omegaconf import OmegaConf

import isotron
from isotron.commands.main import main
from isotron.configs.job import parse_job
from tests.support.runs import QUIET, logged

SECRET = "s3cr3t-9f2c"
NOTIFIER = "trainer.callbacks.notify"


class Notifier(Callback):
    def __init__(self, **arguments):
        self.arguments = arguments


def saved_and_read_again(key, value):
    """A value as config.yaml has it, and a function that resolves the config again."""
    cfg = isotron.load_recipe("gpt_sft", [f"++{NOTIFIER}._target_=any.Class"])
    OmegaConf.update(cfg, key, value, force_add=True)
    job = parse_job(cfg)
    text = yaml.safe_dump(job.saved.written)
    return text, lambda: resolved(OmegaConf.create(text), key), resolved(cfg, key)


def resolved(cfg, key):
    value = OmegaConf.select(cfg, key)
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("exp_manager.wandb_logger_kwargs.settings.api_key", "${oc.env:MINE}"),
        ("exp_manager.mlflow_logger_kwargs.tracking_uri", "https://me:${oc.env:MINE}@127.0.0.1/a"),
        (f"{NOTIFIER}.anything", "${oc.env:MINE,none}"),
        (f"{NOTIFIER}.headers", ["a", {"Authorization": "Bearer ${oc.env:MINE}"}]),
        (f"{NOTIFIER}.template", r"\${step} ${oc.env:MINE} ${oc.env:UNSET,b} ${recipe}"),
        (f"{NOTIFIER}.login", {"token": "${oc.env:MINE}", "header": "Bearer ${.token}"}),
        (f"{NOTIFIER}.url", "https://127.0.0.1/log?token=${oc.env:MINE}"),
        (f"{NOTIFIER}.anything", "${oc.decode:${oc.env:MINE}}"),
    ],
)
def test_what_came_from_the_environment_is_saved_by_name(monkeypatch, key, value):
    monkeypatch.setenv("MINE", SECRET)
    text, read_again, given = saved_and_read_again(key, value)
    assert SECRET in str(given)
    assert SECRET not in text
    assert "ISOTRON_" not in text
    assert read_again() == given


def test_a_variable_keeps_its_default_and_its_place(monkeypatch):
    monkeypatch.setenv("MINE", "0")
    _, read_again, given = saved_and_read_again(f"{NOTIFIER}.name", "${recipe}-2020-${oc.env:MINE,none}")
    assert given == "gpt_sft-2020-0"
    monkeypatch.delenv("MINE")
    assert read_again() == "gpt_sft-2020-none"


@pytest.mark.parametrize(
    "arguments",
    [
        {"token": SECRET, "header": "Bearer ${.token}"},
        {"credentials": {"user": "me", "key": SECRET}},
        {"api_keys": [SECRET]},
        {"api_key": f"${{oc.env:UNSET,{SECRET}}}"},
        "${oc.decode:${oc.env:MINE}}",
    ],
)
def test_a_secret_in_a_group_is_not_saved(monkeypatch, arguments):
    monkeypatch.setenv("MINE", f"{{room: {SECRET}}}")
    text, _, given = saved_and_read_again(f"{NOTIFIER}.login", arguments)
    assert SECRET in str(given)
    assert SECRET not in text


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("password", 918273645),
        *((name, SECRET) for name in ("api_key", "apiKey", "token", "slack_token", "password", "webhook_url")),
    ],
)
def test_a_secret_that_is_written_out_is_saved_as_a_variable(monkeypatch, name, value):
    text, read_again, given = saved_and_read_again(f"{NOTIFIER}.{name}", value)
    assert SECRET not in text
    assert str(value) not in text
    monkeypatch.setenv(f"ISOTRON_SECRET_CALLBACKS_NOTIFY_{name.upper()}", str(given))
    assert read_again() == given


@pytest.mark.parametrize(
    ("url", "credentials"),
    [
        ("https://127.0.0.1/log?key=%s", SECRET),
        ("https://127.0.0.1/log?run=1&access_token=%s&b=2", SECRET),
        ("https://127.0.0.1/a?X-Amz-Signature=%s", SECRET),
        ("https://%s@127.0.0.1", f"me:a/{SECRET}"),
        ("https://%s@127.0.0.1", SECRET),
        ("postgresql://%s@127.0.0.1/runs", f"me@home:{SECRET}"),
        ("https://%s@${oc.env:HOST}", f"me:{SECRET}"),
        ("https://${oc.env:HOST}:%s@127.0.0.1", SECRET),
        ("${oc.env:UNSET,https://%s@127.0.0.1}", f"me:{SECRET}"),
    ],
)
def test_a_url_is_saved_with_a_variable_for_its_credentials(monkeypatch, url, credentials):
    monkeypatch.setenv("HOST", "localhost")
    text, read_again, given = saved_and_read_again(f"{NOTIFIER}.url", url % credentials)
    assert url % "${oc.env:ISOTRON_SECRET_CALLBACKS_NOTIFY_URL}" in text
    monkeypatch.setenv("ISOTRON_SECRET_CALLBACKS_NOTIFY_URL", credentials)
    assert read_again() == given


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("think_token", "/no_think"),
        ("model", "hf://gpt2@main"),
        ("sig", 0.5),
        ("eos_token", "</s>"),
        ("tokenizer", "gpt2"),
        ("max_tokens", "many"),
        ("author", "me@example.org"),
        ("url", "https://127.0.0.1:5000/a@b?run=1"),
        ("template", r"\${oc.env:HOME}"),
        ("start_token", 50256),
        ("image_token", "IMG"),
        ("end_token", "<|endoftext|>"),
        ("key", "val_loss"),
    ],
)
def test_other_arguments_are_saved_as_they_are(name, value):
    text, read_again, given = saved_and_read_again(f"{NOTIFIER}.{name}", value)
    assert "ISOTRON_" not in text
    assert read_again() == given


def test_no_file_of_a_run_and_no_listing_has_a_secret(run, monkeypatch, capsys, caplog):
    monkeypatch.setenv("MINE", f"{SECRET}-a")
    settings = [
        f"++{NOTIFIER}._target_={__name__}.Notifier",
        f"++{NOTIFIER}.room=${{oc.env:MINE}}",
        f"++{NOTIFIER}.token={SECRET}-b",
        f"++exp_manager.mlflow_logger_kwargs.tracking_uri=https://me:{SECRET}-c@127.0.0.1",
    ]
    run("runs/other", "trainer.max_steps=1")
    for steps in (1, 2):
        model = run("runs/mine", *settings, f"trainer.max_steps={steps}")
    assert "Changes to trainer.max_steps apply" in caplog.text
    assert re.search("To run that file, set .*ISOTRON_SECRET_CALLBACKS_NOTIFY_TOKEN", caplog.text)
    assert model.trainer.callbacks[0].arguments == {"room": f"{SECRET}-a", "token": f"{SECRET}-b"}
    assert not [path for path in Path("runs").rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]

    config = Path("runs/mine/config.yaml")  # Isotron 0.1 wrote such values out.
    config.write_text(config.read_text().replace("${oc.env:ISOTRON_SECRET_CALLBACKS_NOTIFY_TOKEN}", SECRET))
    main(["runs", "runs", "--json"])
    listing = capsys.readouterr().out
    assert "${oc.env:MINE}" in listing
    assert SECRET not in listing + caplog.text


def test_a_config_that_has_its_secret_keeps_it_when_it_is_run(run):
    run("mine", "trainer.max_steps=1", f"++{NOTIFIER}._target_={__name__}.Notifier", f"++{NOTIFIER}.token={SECRET}")
    config = Path("mine/config.yaml")  # Isotron 0.1 wrote such values out.
    config.write_text(config.read_text().replace("${oc.env:ISOTRON_SECRET_CALLBACKS_NOTIFY_TOKEN}", SECRET))
    for steps in (2, 3):
        main(["train", "--config-path", "mine", "--config-name", "config", f"trainer.max_steps={steps}"])
    assert list(logged("mine", "lr")) == [1, 2, 3]


@pytest.mark.parametrize("values", ["'${oc.env:MINE}-a','${oc.env:MINE}-b'", f"{SECRET}-a,{SECRET}-b"])
def test_each_job_of_a_sweep_over_secrets_resumes_its_own_run(monkeypatch, values):
    monkeypatch.setenv("MINE", SECRET)
    settings = [*QUIET, "model.num_layers=1", "trainer.limit_val_batches=0", "exp_manager.exp_dir=runs"]
    swept = f"++exp_manager.wandb_logger_kwargs.settings.api_key={values}"
    for steps in (1, 2):
        main(["train", "--config-name", "gpt_sft", "-m", *settings, swept, f"trainer.max_steps={steps}"])
        assert [list(logged(folder, "lr"))[-1] for folder in Path("runs").iterdir()] == [steps, steps]


@pytest.mark.parametrize("sweep", [[], ["-m", "model.seed=1,2"]])
def test_a_plan_hands_a_variable_on_by_name(monkeypatch, capsys, sweep):
    monkeypatch.setenv("MINE", SECRET)
    key = "exp_manager.wandb_logger_kwargs.settings.api_key"
    main(["plan", "--config-name", "gpt_sft", f"{key}=${{oc.env:MINE}}", *sweep])
    printed = capsys.readouterr()
    assert SECRET not in printed.out + printed.err
    given = shlex.split(next(line for line in printed.out.splitlines() if line.startswith(f"  '{key}")).rstrip("\\&"))
    assert OmegaConf.select(isotron.load_recipe("gpt_sft", given), key) == SECRET
