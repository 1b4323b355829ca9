"""Reading the weights of records and turns: where they land, what is said of them, and what is refused."""

from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import parquet

from isotron import IsotronError
from isotron.commands.launch.jobs import build_model
from isotron.commands.main import main
from isotron.configs.job import parse_job
from isotron.runs.search import training_folder
from isotron.training.trainer import bare_trainer
from tests.data.text.test_served_chats import CALL, NEVER_KEEPS, REPLY, UNENDED, thought
from tests.support.composing import load_recipe
from tests.support.runs import QUIET, bare_model, write_jsonl
from tests.support.shown import TAGS, assistant, dataset_of, user

ROW = {"input": "q", "output": "a"}


def weights_of(dataset):
    return [dataset.counts(index, None).weight for index in range(len(dataset))]


def text_by_weight(dataset):
    """Group the first sample's supervised text by its weight. EOS is $."""
    sample = dataset.sample(0, None)
    assert sample.counts() == dataset.counts(0, None)._replace(segments=sample.counts().segments)
    (labels,) = sample.labels.values()
    labels, weights = labels[labels >= 0], sample.target_weights
    decode = dataset.formatter.tokenizer.ids_to_text
    return {weight: decode(labels[weights == weight].tolist()).replace("<|eos|>", "$") for weight in set(weights)}


def test_each_name_gives_a_weight():
    names = ("weight", "Sample Weight", "loss_weight", "loss_scale")
    rows = [*(ROW | {name: 0.5} for name in names), ROW | {"train": True, "weight": "3"}, ROW | {"weight": None}]
    assert weights_of(dataset_of(rows)) == [0.5] * len(names) + [3, 1]


def test_a_loss_or_a_fold_is_no_weight(caplog):
    Path("rows.csv").write_text("input,output,loss,train\nq,a,2.5,2\nq,b,0.3,yes\nq,c,-1,1\n")
    assert (
        dataset_of(None, name="rows.csv").fingerprint()
        == dataset_of([ROW | {"output": x} for x in "abc"]).fingerprint()
    )
    for name in ("loss", "train"):
        assert f"If the field is something else, set model.data.ignored_fields=[{name}]." in caplog.text


def test_a_run_resumes_once_its_weight_column_is_ignored():
    settings = ["model.data.train_ds.file_names=rows.csv", "model.num_layers=1", "trainer.max_steps=1"]

    def folder(*more):
        job = parse_job(load_recipe("gpt_sft", [*QUIET, *settings, *more]))
        return training_folder(job, build_model(job, bare_trainer(job))._runtime.data)

    Path("rows.csv").write_text("input,output\nq,a\n")
    run = folder()
    main(["train", "--config-name", "gpt_sft", *QUIET, *settings])
    Path("rows.csv").write_text("input,output,weight\nq,a,2 kg\n")
    with pytest.raises(IsotronError, match=r"set model\.data\.ignored_fields=\[weight\]"):
        dataset_of(None, name="rows.csv")
    assert folder("model.data.ignored_fields=[weight]") == run
    Path("rows.csv").write_text("input,output,weight\nq,b,2 kg\n")
    assert folder("model.data.ignored_fields=[weight]") != run


def test_a_table_says_that_its_weights_are_in_use(caplog, capsys):
    Path("rows.csv").write_text("input,output,Weight\nq,a, 2.5\nq,b,\nq,c,0\nq,d,1e-3\n")
    dataset = dataset_of(None, name="rows.csv")
    assert weights_of(dataset) == [2.5, 1, 1, 0.001]
    assert dataset.sample(2, None).is_masked
    main(["check-data", "--config-name", "gpt_sft", "model.data.train_ds.file_names=rows.csv"])
    for text in (caplog.text, " ".join(capsys.readouterr().out.split())):
        assert "with weights from 0.001 to 2.5 in the field 'weight'" in text
        assert "model.data.ignored_fields=[weight]" in text


def test_only_weights_in_use_change_the_fingerprint():
    def fingerprint(weight, *overrides):
        return dataset_of([ROW | weight], *overrides).fingerprint()

    plain = fingerprint({})
    assert plain == fingerprint({"weight": 1}) == fingerprint({"weight": "heavy"}, "model.data.ignored_fields=[weight]")
    chats = [dataset_of([{"messages": [user("q"), assistant("a", weight=each)]}]).fingerprint() for each in (1, 2, 3)]
    assert len({plain, fingerprint({"weight": 2}), fingerprint({"weight": 3}), *chats}) == 6


def test_a_weight_in_a_template_is_text(caplog):
    rows = [{"item": "box", "weight": each} for each in (0, 2.5, "-3 kg")]
    dataset = dataset_of(rows, "model.data.train_ds.prompt_template='{item} weighs {weight}'")
    assert weights_of(dataset) == [1, 1, 1]
    assert not caplog.text


def test_scoring_reads_no_weights():
    (sample,) = bare_model("gpt_sft")._spec.samples_to_score([ROW | {"weight": "5 kg"}], None)
    assert sample.weight == 1


def test_every_bad_weight_is_an_error_with_its_line():
    values = ["-1", "NaN", "-Infinity", "1e999", '"heavy"', '"0,5"', "[1, 2]", "1e-999", '2, "loss_scale": 3']
    lines = [f'{{"input": "q", "output": "a", "weight": {value}}}' for value in values]
    lines.append('{"messages": [{"role": "assistant", "content": "a", "weight": NaN}]}')
    Path("rows.jsonl").write_text("\n".join(lines))
    with pytest.raises(SystemExit) as raised:
        main(["check-data", "--config-name", "gpt_sft", "model.data.train_ds.file_names=rows.jsonl"])
    *problems, advice = str(raised.value).removeprefix("Error: ").splitlines()
    reasons = [*["a weight must be a finite number of 0 or more"] * 7, "too small", "two weights", "weight of turn 1"]
    for line, (problem, reason) in enumerate(zip(problems, reasons, strict=True), start=1):
        assert problem.startswith(f"rows.jsonl:{line}: ")
        assert reason in problem
    assert "model.data.ignored_fields" in advice


def test_nan_in_parquet_is_no_weight():
    parquet.write_table(
        pa.Table.from_pylist([ROW | {"weight": each} for each in (2.0, None, float("nan"))]), "a.parquet"
    )
    with pytest.raises(IsotronError, match=r"^a.parquet:.*3: the field 'weight' is"):
        dataset_of(None, name="a.parquet")


TWO_ANSWERS = [user("a"), thought("b", "x", weight=2), user("c"), thought("d", "y", weight=0.5)]


@pytest.mark.parametrize(
    ("record", "template", "expected"),
    [
        ({"messages": TWO_ANSWERS}, TAGS, {2: "<think>x</think>b$", 0.5: "<think>y</think>d$"}),
        ({"messages": TWO_ANSWERS}, NEVER_KEEPS, {2: "x\n</think>\n\nb$", 0.5: "y\n</think>\n\nd$"}),
        (
            {"messages": [user("a"), assistant("", tool_calls=[CALL], loss_scale=3), REPLY, assistant("b")]},
            UNENDED,
            {3: "<call>f</call><|tool|>", 1: "b<|user|>"},
        ),
        (
            {"instruction": "q", "history": [user("h"), assistant("i", weight=4)], "output": "a"},
            None,
            {4: "i$", 1: "a$"},
        ),
        (
            {"segments": [{"text": "ab", "label": True, "weight": 2}, {"text": "c", "label": True, "weight": 3}]},
            None,
            {2: "b", 3: "c$"},
        ),
    ],
)
def test_a_turns_weight_covers_its_own_tokens(record, template, expected, caplog):
    assert text_by_weight(dataset_of([record], template=template)) == expected
    assert f"with weights from {min(expected):g} to {max(expected):g} on their turns" in caplog.text


@pytest.mark.parametrize("recipe", ["gpt_dpo", "gpt_reward"])
def test_a_pair_has_one_weight(recipe):
    pair = {"prompt": [user("q")], "chosen": [assistant("yes", weight=0.5)], "rejected": [assistant("no", weight=0.5)]}
    assert dataset_of([pair], recipe=recipe).counts(0, None).mean_target_weight == 0.5
    with pytest.raises(IsotronError, match=r"rows.jsonl:1: its answers have different weights"):
        dataset_of([pair | {"rejected": [assistant("no")]}], recipe=recipe)


@pytest.mark.parametrize(
    ("turns", "overrides", "message"),
    [
        ([assistant([{"text": "a", "weight": 2}])], [], "Other numbers go in a whole turn's weight"),
        ([assistant("a", loss=0.5)], [], "the loss of turn 2 should be 0 or 1"),
        ([assistant("a", weight=2), {"role": "tool_call", "content": '{"name": "f"}'}], [], "has another weight"),
        ([assistant("a", weight=2)], ["model.data.answer_only_loss=false"], "needs model.data.answer_only_loss=true"),
    ],
)
def test_a_turns_weight_that_cannot_be_honoured_is_refused(turns, overrides, message):
    write_jsonl("rows.jsonl", [{"messages": [user("q"), *turns]}])
    with pytest.raises(IsotronError, match=f"rows.jsonl:1: .*{message}"):
        dataset_of(None, *overrides)
