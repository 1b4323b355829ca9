"""A model remembers its columns, for `isotron predict`, for validation and for further training."""

import shutil
from pathlib import Path
from unittest.mock import patch

import pytest

from isotron.commands.main import main
from isotron.data.records.formats import ALPACA
from isotron.data.records.trained_columns import TrainedColumns
from isotron.models import MegatronBertModel, MegatronGPTModel
from tests.support.predicting import predict, predictions
from tests.support.runs import bare_model, train, validate, write_jsonl
from tests.support.shown import assistant, user

FIXTURES = Path(__file__).parents[2] / "fixtures"
TICKETS = [
    {"subject": "cat", "body": "it is gone", "reply": "the dog", "text": "decoy", "answer": pet}
    for pet in ("cat", "dog")
]
KEYS = ["model.data.text_key=[subject,body]", "model.data.text_pair_key=reply", "model.data.train_ds.label_key=answer"]


def probabilities(*arguments):
    return [row["prediction_probability"] for row in predict(*arguments)]


def save_as_trained(model, recipe, name, *overrides):
    keys = [f"model.restore_from_path={model}", f"model.data.train_ds.file_names={name}", *overrides]
    bare_model(recipe, *keys).save_to("trained")


@pytest.fixture(scope="module")
def run(classifier, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    rows = write_jsonl(tmp_path_factory.mktemp("data") / "rows.jsonl", TICKETS)
    lora = ["model.peft.peft_scheme=lora", "trainer.max_steps=1", "model.global_batch_size=2"]
    data = [f"model.data.train_ds.file_names={rows}", *KEYS]
    train("bert_classify", folder, f"model.restore_from_path={classifier}", *data, *lora)
    return folder


def test_a_run_its_checkpoint_and_its_exports_need_no_options(run):
    (result,) = MegatronBertModel.restore_from(run / "model").classify(["cat\nit is gone"], ["the dog"])
    main(["export", str(run / "model"), "merged"])
    main(["export", str(run / "model"), "adapters", "--format", "peft"])
    for model in (run, *run.glob("checkpoints/step-*"), "merged", "adapters"):
        assert probabilities(model, TICKETS[:1]) == [pytest.approx(max(result["probabilities"].values()), abs=1e-5)]
    renamed = [{"a": "cat", "b": "it is gone", "c": "the dog"}]
    options = ["--text-key=a", "--text-key=b", "--text-pair-key=c"]
    assert probabilities(run, renamed, *options) == probabilities(run, TICKETS[:1])


def test_a_missing_column_is_named_with_its_option_and_the_columns_that_exist(run):
    with pytest.raises(SystemExit, match=r"'body', which the model was trained on. It has: 'subject'.\n.* --text-key"):
        predict(run, [{"subject": "a"}])
    with pytest.raises(SystemExit, match=r"'reply', which .* It has: 'question', 'answer'.\n.* --text-pair-key"):
        predict(run, [{"question": "a", "answer": "cat"}])  # These are a usual pair, but the second is the label.
    shutil.copytree(run, "unfinished", ignore=shutil.ignore_patterns("model"))
    with pytest.raises(SystemExit, match=r"has not saved its model yet.* unfinished/checkpoints/step-0*1"):
        predict("unfinished", TICKETS)


def test_validation_and_further_training_default_to_the_columns_if_the_file_has_them(run):
    keys = [f"model.restore_from_path={run}/model", "model.data.validation_ds.file_names=rows.jsonl"]
    write_jsonl("rows.jsonl", [{"text": "cat\nit is gone", "text_pair": "the dog", "label": "dog"}])
    expected = validate("bert_classify", *keys)["val_loss"]
    save_as_trained(run / "model", "bert_classify", "rows.jsonl")
    assert TrainedColumns.read(Path("trained")) == TrainedColumns()

    write_jsonl("rows.jsonl", TICKETS[1:])
    assert validate("bert_classify", *keys)["val_loss"] == expected
    assert validate("bert_classify", *keys, "model.data.text_key=text")["val_loss"] != expected
    save_as_trained(run / "model", "bert_classify", "rows.jsonl")
    assert TrainedColumns.read(Path("trained")) == TrainedColumns.read(run / "model") != TrainedColumns()


def test_a_classifier_of_single_texts_reads_no_answer_and_one_of_pairs_needs_it(classifier):
    single, pair = {"question": "the cat?"}, {"question": "the cat?", "answer": "a dog"}
    for name, row in (("single", single), ("pair", pair)):
        rows = write_jsonl(f"{name}.jsonl", [row | {"label": "cat"}])
        model = bare_model(
            "bert_classify", f"model.restore_from_path={classifier}", f"model.data.train_ds.file_names={rows}"
        )
        model._runtime.data.mixture("train")
        model.save_to(name)
    assert probabilities("single", [pair]) == probabilities(classifier, [single])
    assert probabilities("pair", [pair]) == probabilities(classifier, [pair]) != probabilities(classifier, [single])
    with pytest.raises(SystemExit, match=r"trained on pairs. It has: 'question'.\n.*--text-pair-key"):
        predict("pair", [single])


def test_a_table_without_a_header_is_read_as_in_training_with_or_without_its_labels(classifier):
    texts = ["my cat has been gone for days", "the dog is at home again now"]
    expected = probabilities(classifier, [{"text": text} for text in texts])
    Path("labelled.txt").write_text(f"cat\t{texts[0]}\ndog\t{texts[1]}\n")
    Path("bare.tsv").write_text("\n".join(texts))
    Path("headed.tsv").write_text(f"text\tid\n{texts[0]}\t1\n{texts[1]}\t2\n")
    save_as_trained(classifier, "bert_classify", "labelled.txt", "model.data.column_names=[label,text]")
    for name in ("labelled.txt", "bare.tsv", "headed.tsv"):
        assert probabilities("trained", name) == expected
    keys = ["model.restore_from_path=trained", "model.data.validation_ds.file_names=labelled.txt"]
    assert validate("bert_classify", *keys)["val_samples"] == 2


@pytest.mark.parametrize(
    ("keys", "prompt"),
    [
        (["model.data.train_ds.prompt_template='Q: {ask} A: {reply}'"], "Q: Why? A:"),
        (["model.data.column_map={prompt:ask,completion:reply}", "model.data.ignored_fields=[system]"], "Why?"),
    ],
)
def test_a_gpt_is_prompted_as_in_training(gpt, keys, prompt):
    row = {"ask": "Why?", "reply": "So.", "system": "billing"}
    save_as_trained(gpt, "gpt_sft", write_jsonl("rows.jsonl", [row]), *keys)
    (expected,) = MegatronGPTModel.restore_from(gpt).generate([prompt], {"max_length": 6})["completions"]
    rows = [row, row | {"reply": None}, {"ask": "Why?"}, {"text": "Why?"}]
    assert predictions("trained", rows, "--max-length=6") == [expected.removeprefix(" ")] * 4
    assert predictions("trained", [row], "--max-length=6", "--text-key=ask") == [expected.removeprefix(" ")]
    with pytest.raises(SystemExit, match=r"no column 'ask', .* It has: 'other'.\n.*--text-key.*--prompt-template"):
        predict("trained", [{"other": "Why?"}])


def trained_on(model, recipe, rows, name):
    keys = [f"model.restore_from_path={model}", f"model.data.train_ds.file_names={write_jsonl('rows.jsonl', rows)}"]
    trained = bare_model(recipe, *keys)
    trained._runtime.data.mixture("train")
    trained.save_to(name)
    return name


def test_plain_prompts_get_the_layout_of_the_last_training(gpt, capsys):
    def answers(model, rows, *options):
        return predictions(model, rows, "--max-length=6", *options)

    chat, alpaca = {"messages": [user("Hi"), assistant("Hello")]}, {"instruction": "Hi", "output": "Hello"}
    plain = [{"text": "Why?"}, {"question": "Why?", "answer": "So."}, {"prompt": "Why?"}]
    continued, asked = answers(gpt, [{"text": "Why?"}, {"messages": [user("Why?")]}])
    assert continued != asked
    trained_on(gpt, "gpt_sft", [chat], "chat")
    assert answers("chat", plain) == [asked] * 3
    assert "was trained on chats" in capsys.readouterr().err
    assert answers("chat", plain, "--no-chat") == [continued] * 3
    main(["generate", "chat", "Why?", "--max-length=1"])
    assert "add --chat" in capsys.readouterr().err

    pair = {"prompt": [user("Hi")], "chosen": [assistant("Hello")], "rejected": [assistant("No")]}
    for recipe, rows, expected in (("gpt_dpo", [pair], "chat"), ("gpt_sft", [chat, alpaca], None)):
        assert TrainedColumns.read(Path(trained_on("chat", recipe, rows, recipe))).prompt_format == expected
    with patch.dict(ALPACA, {None: "Task: {instruction} Answer: {output}"}):  # The model has few positions.
        trained_on("chat", "gpt_sft", [alpaca], "alpaca")
        assert answers("alpaca", plain) == answers(gpt, [{"text": "Task: Why? Answer:"}]) * 3


def test_a_model_that_was_stored_without_columns_reads_the_usual_ones():
    folder = FIXTURES / "format-5/reranker"
    (result,) = MegatronBertModel.restore_from(folder).classify(["a cat"], ["the dog"])
    assert predictions(folder, [{"query": "a cat", "passage": "the dog"}]) == [pytest.approx(result["score"], abs=1e-6)]
