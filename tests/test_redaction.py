"""Ordinary words and numbers are not taken for secrets, and the secrets beside them still are."""

import json

import pytest

import isotron
from isotron.configs.job import parse_job
from isotron.redaction import conceal_environment, is_secret, redacted
from isotron.runs.identity import training_settings


@pytest.mark.parametrize(
    ("variable", "value", "text"),
    [
        ("TOKENIZERS_PARALLELISM", "disabled", "It is disabled."),
        ("MAX_TOKENS", "10000000", "10000000 tokens"),
        ("TEXT_KEY", "cleanedArticleBodyText_version_2", "the field cleanedArticleBodyText_version_2"),
        ("DOCKER_HOST", "ssh://ec2-user@127.0.0.1", "/home/ec2-user/runs"),
        ("ARTIFACTS", "abfss://ml-runs@127.0.0.1/a", "ml-runs/model"),
        ("REMOTE", "https://alexander@127.0.0.1/a.git", "/home/alexander/runs"),
        ("DB_PASSWORD", "123456", "[2.1234567, 0.123456, 91234560, 123456.5]"),
    ],
)
def test_a_variable_leaves_ordinary_text_alone(monkeypatch, variable, value, text):
    monkeypatch.setenv(variable, value)
    conceal_environment()
    assert redacted(text) == text


@pytest.mark.parametrize(
    ("variable", "value", "secret"),
    [
        ("DB_PASSWORD", "123456", "123456"),
        ("HF_TOKEN", "abcdefgh", "abcdefgh"),
        ("SLACK_TOKEN", "abcdefghijklmnopqrst", "abcdefghijklmnopqrst"),
        ("JUDGE_KEY", "sk-madeup0123456789abcdef", "sk-madeup0123456789abcdef"),
        ("DOCKER_HOST", "ssh://me:madeup@127.0.0.1", "madeup"),
        ("URL", *2 * ["https://127.0.0.1/api/webhooks/12/madeupmadeupmadeupmadeup"]),
        ("CACHE", "redis://:madeup@127.0.0.1", "madeup"),
        ("REMOTE", "https://made-up-1@127.0.0.1/a.git", "made-up-1"),
        ("REMOTE", "https://127.0.0.1/a?key=madeup", "madeup"),
    ],
)
def test_a_secret_that_looks_much_like_that_text_is_hidden(monkeypatch, variable, value, secret):
    monkeypatch.setenv(variable, value)
    conceal_environment()
    assert redacted(f"Refused {secret}.") == "Refused <hidden>."


def test_json_with_a_secret_in_a_url_stays_json():
    assert json.loads(redacted(json.dumps('Open "/a?key=b" now'))) == 'Open "/a?key=<hidden>" now'


def test_a_trackers_entity_stays_readable_in_paths(monkeypatch):
    monkeypatch.setenv("USER", "alexander")
    job = parse_job(isotron.load_recipe("gpt_sft", ["exp_manager.wandb_logger_kwargs.entity=${oc.env:USER}"]))
    assert "alexander" not in str(job.saved)
    assert redacted("/home/alexander/runs") == "/home/alexander/runs"


def test_an_objective_with_another_token_of_the_vocabulary_is_another_run():
    def identity(token):
        objective = {"_target_": "mine.Objective", "good_token": token}
        return json.dumps(training_settings(parse_job({"recipe": "gpt_sft", "model": {"objective": objective}})))

    tokens = ["positive", "negative", "\u2581positive", "\u0120positive", "### Response:", "\n\nAssistant:"]
    assert len(set(map(identity, tokens))) == len(tokens)
    assert not any(is_secret(["good_token"], token) for token in tokens)
    assert identity("made-up-1") == identity("made-up-2")
