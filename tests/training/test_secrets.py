"""Secrets among the arguments of trackers and callbacks reach their owner, and no file or listing."""

from pathlib import Path

import pytest
import yaml
from lightning.pytorch import Callback
from omegaconf import OmegaConf

import isotron
from isotron.commands.main import main
from isotron.configs.job import parse_job
from isotron.training.stored_run import escaped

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
    assert OmegaConf.select(OmegaConf.create(escaped(job.values)), key) == OmegaConf.select(cfg, key)
    text = yaml.safe_dump(escaped(job.public_values))
    return text, lambda: OmegaConf.select(OmegaConf.create(text), key), OmegaConf.select(cfg, key)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("exp_manager.wandb_logger_kwargs.settings.api_key", "${oc.env:MINE}"),
        ("exp_manager.mlflow_logger_kwargs.tracking_uri", "https://me:${oc.env:MINE}@127.0.0.1/a"),
        (f"{NOTIFIER}.anything", "${oc.env:MINE,none}"),
        (f"{NOTIFIER}.headers", ["a", {"Authorization": "Bearer ${oc.env:MINE}"}]),
        (f"{NOTIFIER}.template", r"\${step} ${oc.env:MINE} ${oc.env:UNSET,b} ${recipe}"),
    ],
)
def test_what_came_from_the_environment_is_saved_by_name(monkeypatch, key, value):
    monkeypatch.setenv("MINE", SECRET)
    text, read_again, given = saved_and_read_again(key, value)
    assert SECRET in str(OmegaConf.to_container(given, resolve=True) if OmegaConf.is_config(given) else given)
    assert SECRET not in text
    assert read_again() == given


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, SECRET) for name in ("api_key", "apiKey", "token", "slack_token", "password", "webhook_url")),
        ("url", f"postgresql://me:{SECRET}@127.0.0.1/runs"),
        ("url", f"https://{SECRET}@127.0.0.1"),
        ("url", f"https://127.0.0.1/log?run=1&access_token={SECRET}"),
        ("url", f"https://me:{SECRET}@${{oc.env:HOST}}"),
    ],
)
def test_a_secret_that_is_written_out_is_saved_as_a_variable(monkeypatch, name, value):
    monkeypatch.setenv("HOST", "127.0.0.1")
    text, read_again, given = saved_and_read_again(f"{NOTIFIER}.{name}", value)
    assert SECRET not in text
    monkeypatch.setenv(f"ISOTRON_CALLBACKS_NOTIFY_{name.upper()}", given)
    assert read_again() == given


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("eos_token", "</s>"),
        ("tokenizer", "gpt2"),
        ("max_tokens", "many"),
        ("author", "me@example.org"),
        ("url", "https://127.0.0.1:5000/a@b?run=1"),
        ("template", r"\${oc.env:HOME}"),
        ("token", 5),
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
    assert model.trainer.callbacks[0].arguments == {"room": f"{SECRET}-a", "token": f"{SECRET}-b"}
    assert not [path for path in Path("runs").rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]

    config = Path("runs/mine/config.yaml")  # Isotron 0.1 wrote such values out.
    config.write_text(config.read_text().replace("${oc.env:ISOTRON_CALLBACKS_NOTIFY_TOKEN}", SECRET))
    main(["runs", "runs", "--json"])
    listing = capsys.readouterr().out
    assert "${oc.env:MINE}" in listing
    assert SECRET not in listing + caplog.text
