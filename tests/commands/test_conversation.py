"""`isotron generate --chat` at a terminal."""

import io
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

from isotron.commands.main import main
from isotron.data.text.tokenizer import byte_tokenizer
from isotron.generation.decoding import Decoder
from isotron.generation.sampling import Generation, streamed_to
from isotron.models import MegatronGPTModel
from tests.support import reference
from tests.support.shown import TAGS, assistant, user
from tests.support.tasks import Neva

SETTINGS = {"max_length": 12}


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(scope="module")
def folder(llama, tmp_path_factory):
    folder = shutil.copytree(llama, tmp_path_factory.mktemp("chat") / "model")
    model = reference.load(folder)
    model.lm_head.weight.data[94:] = 0  # So that its answers are printable.
    model.float().save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(TAGS)
    return folder


@pytest.fixture(scope="module")
def reply(folder):
    model = MegatronGPTModel.restore_from(folder)
    return lambda *messages, **settings: model.generate([list(messages)], SETTINGS | settings)["completions"][0].strip()


@pytest.fixture
def talk(folder, monkeypatch, capsys):
    def run(typed, *options, model=folder, keyboard=Terminal):
        monkeypatch.setattr(sys, "stdin", keyboard(typed))
        main(["generate", str(model), "--chat", "--max-length", "12", *options])
        return capsys.readouterr().out

    return run


def completions(printed):
    return [json.loads(line.lstrip("> "))["completion"] for line in printed.split("\n") if "{" in line]


def test_each_answer_sees_the_turns_before_until_the_user_starts_again(talk, reply):
    first = reply(user("Hi"))
    second = reply(user("Hi"), assistant(first), user("More"))
    alone = reply(user("More"))
    assert second != alone
    assert completions(talk("Hi\n\nMore\n/new\nMore\n", "--json")) == [first, second, alone]
    assert talk("Hi\nMore\n") == "".join(f">>> {each}\n" for each in (first, second)) + ">>> "


def test_piped_lines_are_still_separate_prompts(talk, reply):
    printed = talk("Hi\nMore\n", "--json", keyboard=io.StringIO)
    assert [each.strip() for each in completions(printed)] == [reply(user("Hi")), reply(user("More"))]


def test_an_answer_is_printed_as_it_is_made_and_ctrl_c_ends_only_that_answer(talk, reply, monkeypatch, capsys):
    whole = reply(user("Hi"))
    advance, steps, so_far = Decoder.advance, [], []

    def interrupted(self, tokens):
        steps.append(tokens)
        if len(steps) == 8:
            so_far.append(capsys.readouterr().out.removeprefix(">>> "))
            raise KeyboardInterrupt
        advance(self, tokens)

    monkeypatch.setattr(Decoder, "advance", interrupted)
    assert talk("Hi\nMore\n").count(">>> ") == 2
    assert (so_far, len(whole)) == ([whole[:8]], 12)


@pytest.fixture
def say(monkeypatch):
    def script(text):
        tokens = iter(byte_tokenizer().text_to_ids(text))
        monkeypatch.setattr(Generation, "_choose", lambda *_: torch.tensor([next(tokens)]))

    return script


def test_a_models_control_characters_are_not_obeyed(talk, say):
    say("a\x1b[2J\tb\nc<|eos|>")
    assert talk("Hi\n") == ">>> a\\x1b[2J\tb\nc\n>>> "


def test_only_a_file_and_json_get_a_models_exact_text(talk, say, monkeypatch):
    text = "a\x1b[2J\x9b\u202e\rb\tc"
    say(f"{text}<|eos|>" * 3)
    options = ["Hi", "--max-length", "30"]
    assert talk("", *options) == "a\\x1b[2J\\x9b\\u202e\\rb\tc\n"
    line = talk("", *options, "--json").strip()
    assert line.isprintable()
    assert json.loads(line)["completion"] == text
    with Path("answers.txt").open("w", encoding="utf-8") as file, monkeypatch.context() as patched:
        patched.setattr(sys, "stdout", file)
        talk("", *options)
    assert Path("answers.txt").read_bytes().decode() == f"{text}\n"


def test_nothing_is_shown_that_a_later_token_takes_back(llama, say):
    model = MegatronGPTModel.restore_from(llama)
    say("é<a<end>x")
    shown = []
    with streamed_to(shown.append):
        assert model.generate(["A"], {"end_strings": ["<end>"]})["completions"] == ["é<a"]
    assert shown == ["", "é", "é", *["é<a"] * 6]


def test_neva_talks_about_its_picture(talk, tmp_path):
    task = Neva(tmp_path / "neva")
    printed = talk("What?\nWhy?\n", "--json", "--image", str(task.folder / "0.png"), model=task.source)
    assert len(completions(printed)) == 2


def test_a_model_without_a_template_is_refused_before_the_first_turn(talk, llama):
    with pytest.raises(SystemExit, match="no chat template"):
        talk("", model=llama)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param("{a: 1}", "cannot read it as JSON", id="no JSON"),
        *(pytest.param("[" * n + "]" * n, "nested more than 100 deep", id=f"{n} deep") for n in (101, 50_000)),
    ],
)
def test_template_arguments_that_cannot_be_read_are_refused(capsys, text, message):
    with pytest.raises(SystemExit):
        main(["generate", "model", "Hi", "--chat-template-kwargs", text])
    assert message in capsys.readouterr().err
