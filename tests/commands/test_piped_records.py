"""`isotron generate` reads piped JSONL as records, answers in full, and says when a limit cuts an answer."""

import io
import json
import sys

import pytest
import torch

from isotron.commands.main import main
from isotron.data.samples import NO_LABEL
from isotron.data.text.tokenizer import byte_tokenizer
from isotron.generation.sampling import Generation
from isotron.models import MegatronGPTModel, MegatronNevaModel, MegatronT5Model
from tests.support import reference
from tests.support.runs import bare_model
from tests.support.shown import TAGS, assistant, user
from tests.support.tasks import TASKS

FEW = {"max_length": 5}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    options = reference.LLAMA_LIKE | {"max_position_embeddings": 256, "num_hidden_layers": 1}
    folder = reference.save_random_model("llama", tmp_path_factory.mktemp("chat"), options)
    (folder / "chat_template.jinja").write_text(TAGS)
    return folder


@pytest.fixture
def pipe(folder, monkeypatch, capsys):
    def run(given, *options, model=folder):
        """Returns the rows of --json, and standard error."""
        text = given if isinstance(given, str) else "".join(json.dumps(row) + "\n" for row in given)
        monkeypatch.setattr(sys, "stdin", io.StringIO(text))
        main(["generate", str(model), "--json", *options])
        printed = capsys.readouterr()
        return [json.loads(line) for line in printed.out.split("\n")[:-1]], " ".join(printed.err.split())

    return run


def answers(pipe, given, *options, **model):
    return [row["completion"] for row in pipe(given, "--max-length", "5", *options, **model)[0]]


def test_a_row_is_prompted_as_it_is_trained_with_or_without_its_answer(pipe, folder):
    questions = [
        ({"prompt": "Once upon"}, {"completion": " a time"}),
        ({"input": "Name a colour.", "id": 7}, {"output": "Red"}),
        ({"instruction": "Translate.", "input": "Hola"}, {"output": "Hello"}),
        ({"prompt": "Why?", "system": "Be brief."}, {"completion": "So."}),
        ({"question": "Why?"}, {"response": "So."}),
    ]
    rows = [question | answer for question, answer in questions]
    model = MegatronGPTModel.restore_from(folder)
    samples = model._spec.samples_to_score(rows, None)
    lengths = [(sample.labels["lm"] != NO_LABEL).argmax() + 1 for sample in samples]
    prompts = [model.tokenizer.ids_to_text(each.tokens[:length]) for each, length in zip(samples, lengths, strict=True)]
    expected = model.generate(prompts, FEW)["completions"]
    for given in (rows, [question for question, _ in questions]):
        printed, _ = pipe(given, "--max-length", "5")
        assert [(row["prompt"], row["completion"]) for row in printed] == list(zip(prompts, expected, strict=True))
        assert [row["record"] for row in printed] == given


def test_chats_in_any_shape_get_the_answer_of_their_last_question(pipe, folder):
    chat = [user("Hi"), assistant("Hello"), user("More")]
    spoken = [
        {"from": who, "value": turn["content"]} for who, turn in zip(["human", "gpt", "human"], chat, strict=True)
    ]
    rows = [
        {"messages": chat, "id": "a"},
        {"messages": [*chat, assistant("No")]},
        {"conversations": [*spoken, {"from": "gpt", "value": "No"}]},
        {"prompt": chat},
        {"prompt": chat, "chosen": [assistant("Yes")], "rejected": [assistant("No")]},
    ]
    model = MegatronGPTModel.restore_from(folder)
    assert answers(pipe, rows) == model.generate([chat], FEW)["completions"] * len(rows)
    plain = [{"prompt": "Hi"}, {"prompt": "Hi", "completion": "Yes"}, {"text": "Hi"}, {"input": "Hi", "output": "Yes"}]
    assert answers(pipe, plain, "--chat") == model.generate([[user("Hi")]], FEW)["completions"] * len(plain)
    assert answers(pipe, json.dumps(plain, indent=2)) == model.generate(["Hi"], FEW)["completions"] * len(plain)


def test_the_models_own_template_or_a_given_one_lays_out_other_fields(pipe):
    bare_model("gpt_sft", "model.data.train_ds.prompt_template='Q: {q} A: {a}'").save_to("saved")
    rows = [{"q": "Why?", "a": "So."}, {"q": "How?"}]
    printed, _ = pipe(rows, "--max-length", "1", model="saved")
    assert [row["prompt"] for row in printed] == ["Q: Why? A:", "Q: How? A:"]
    printed, _ = pipe(rows, "--max-length", "1", "--prompt-template", "{q} -> {a}")
    assert [row["prompt"] for row in printed] == ["Why? ->", "How? ->"]


def test_t5_bert_and_neva_read_records_too(pipe, tmp_path):
    t5, bert, neva = (TASKS[name](tmp_path / name) for name in ("t5", "bert", "neva"))
    expected = MegatronT5Model.restore_from(t5.source).generate(["Why?"], FEW)["completions"]
    assert answers(pipe, [{"input": "Why?", "output": "So."}, {"prompt": "Why?"}], model=t5.source) == expected * 2
    filled = [pipe(given, model=bert.source)[0][0]["completion"] for given in ([{"text": "a [MASK]"}], "a [MASK]\n")]
    assert filled[0] == filled[1]
    question = {"prompt": "What?", "image": str(neva.folder / "0.png")}
    (result,) = MegatronNevaModel.restore_from(neva.source).generate([question], FEW)
    row = {"id": 1, "image": question["image"], "messages": [user("What?"), assistant("A cat.")]}
    assert answers(pipe, [row, question], model=neva.source) == [result["clean_response"]] * 2


def test_bad_records_are_named_together_and_other_lines_stay_text(pipe):
    rows = [{"prompt": "Fine"}, {"title": "No prompt"}, {"prompt": "Why?", "context": "A page."}]
    with pytest.raises(
        SystemExit, match=r"(?s)stdin:2: it has no prompt.*stdin:3: .* no place for the field 'context'"
    ):
        pipe(rows)
    with pytest.raises(SystemExit, match=r"(?s)stdin:1: not valid JSON.*add --text"):
        pipe('{"name": \n')
    assert pipe('{"name": \n', "--text", "--max-length", "1")[0][0]["prompt"] == '{"name": '
    assert pipe("{name} is\n", "--max-length", "1")[0][0]["prompt"] == "{name} is"


def test_an_answer_is_given_in_full_and_a_cut_is_reported(pipe, monkeypatch):
    whole = "An answer that goes on for a good deal more than thirty tokens."
    ids = byte_tokenizer().text_to_ids(whole + "<|eos|>")
    monkeypatch.setattr(Generation, "_choose", lambda _, logits, going: torch.tensor([ids[len(a.ids)] for a in going]))
    assert pipe("Hi\n") == ([{"prompt": "Hi", "completion": whole}], "")
    rows, errors = pipe([{"prompt": "Hi"}, {"prompt": "Ho"}], "--max-length", "9")
    assert [(row["completion"], row["cut"]) for row in rows] == [(whole[:9], "length")] * 2
    assert "2 of 2 answers (stdin:1, stdin:2) were cut at the limit on new tokens. That is --max-length" in errors


def test_python_fills_the_default_template_as_the_command_does(pipe, folder):
    rows = [{"input": " Name a colour. "}]
    (piped,), _ = pipe(rows, "--max-length", "5")
    result = MegatronGPTModel.restore_from(folder).generate(rows, FEW)
    assert piped["prompt"] == "Name a colour."
    assert result["sentences"] == [piped["prompt"] + piped["completion"]]
