"""Records in memory train as the same records in a file do, and a dict of overrides needs no quoting."""

import json
import re
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed as dist
import yaml
from PIL import Image

import isotron
from isotron.commands.launch.jobs import build_model
from isotron.configs.data import FineTuningData
from isotron.configs.job import parse_job
from isotron.data.records.in_memory import stored_records
from isotron.errors import IsotronError
from isotron.training.callbacks.probe import GradientProbe
from tests.support.composing import load_recipe
from tests.support.runs import QUIET, UNEVEN_ROWS, bare_model, write_jsonl
from tests.tasks.specs import bare_spec

TICKETS = [{"text": f"Ticket {number}", "label": ["billing", "bug", "other"][number % 3]} for number in range(12)]


def model_with_folder(recipe, *overrides):
    job = load_recipe(
        recipe, [*QUIET, "trainer.max_steps=1", "exp_manager.create_tensorboard_logger=false", *overrides]
    )
    return build_model(parse_job(job), isotron.build_trainer(job))


def first_step(recipe, overrides, *records):
    probe = GradientProbe()
    model = bare_model(recipe, "trainer.max_steps=1", "trainer.limit_val_batches=0", *overrides, callbacks=[probe])
    model.trainer.fit(model, *records)
    return probe.steps[0]


def fingerprint_of(name):
    spec = bare_spec("gpt_sft", f"model.data.train_ds.file_names=[{name}]")
    return spec.load_split("train").datasets[0].fingerprint()


def stored(records):
    return stored_records(records, "train", FineTuningData())


@pytest.mark.parametrize(
    ("recipe", "rows", "keys"),
    [
        ("gpt_sft", UNEVEN_ROWS, []),
        (
            "bert_classify",
            [{"body": row["text"], "is_bug": row["label"] == "bug"} for row in TICKETS],
            ["model.data.text_key=body", "model.data.train_ds.label_key=is_bug"],
        ),
    ],
)
def test_a_list_trains_as_its_file_does(recipe, rows, keys):
    from_file = first_step(recipe, [*keys, f"model.data.train_ds.file_names=[{write_jsonl('a.jsonl', rows)}]"])
    from_list = first_step(recipe, keys, rows)
    assert from_list.loss == from_file.loss
    torch.testing.assert_close(from_list.gradient, from_file.gradient, rtol=0, atol=0)


@pytest.mark.parametrize("container", [list, datasets.Dataset.from_list, pd.DataFrame])
def test_a_bad_record_is_named_by_its_index(container):
    rows = [*TICKETS, {"text": " ", "label": "bug"}]
    with pytest.raises(IsotronError, match=r"^train records\[12\]: the field 'text' is empty.\nFill in or delete"):
        first_step("bert_classify", [], container(rows))


def test_rows_with_neither_text_nor_label_are_masked():
    blank = [{"text": "", "label": ""}, {"text": None, "label": None}, {"text": float("nan"), "label": float("nan")}]
    keys = ["model.global_batch_size=15", "model.hidden_dropout=0", "model.attention_dropout=0"]
    with_blanks = first_step("bert_classify", keys, [*blank, *TICKETS])
    unlabelled = first_step("bert_classify", keys, [*[{"text": "a", "label": None}] * 3, *TICKETS])
    torch.testing.assert_close(with_blanks.gradient, unlabelled.gradient)


def test_the_trainer_says_how_to_predict():
    model = bare_model("bert_classify")
    with pytest.raises(IsotronError, match=r"model\.classify.* isotron predict") as raised:
        model.trainer.predict(model, TICKETS)
    assert all(hasattr(model, name) for name in re.findall(r"model\.(?!generate)(\w+)", str(raised.value)))


def test_images_in_memory_and_in_the_working_directory_are_read():
    (image := Image.new("RGB", (8, 8), "red")).save("red.png")
    rows = [{"image": each, "query": "<image> Colour?", "response": "Red"} for each in (image, "red.png")]
    assert first_step("neva_sft", ["model.data.validation_fraction=0"], rows).loss > 0


def test_a_data_set_is_read_and_named_by_its_present_content():
    source = datasets.Dataset.from_list([{"input": f"Is {n} odd?", "output": n % 2, "hidden": "x"} for n in range(20)])
    source = source.cast_column("output", datasets.ClassLabel(names=["no", "yes"]))

    def made(seed):
        changed = source.map(lambda row: {"input": row["input"].upper()}).filter(lambda row: "1" not in row["input"])
        return changed.shuffle(seed=seed).select(range(5))

    rows = [{"input": row["input"], "output": ["no", "yes"][row["output"]]} for row in made(0)]
    expected = fingerprint_of(write_jsonl("a.jsonl", rows))
    formatted = made(0).with_format("torch", columns=["input", "output"])
    transformed = datasets.Dataset.from_dict({"n": range(5)}).with_transform(
        lambda batch: {key: [rows[n][key] for n in batch["n"]] for key in rows[0]}
    )
    for records in (made(0), formatted, transformed, pd.DataFrame(rows), tuple(rows)):
        assert fingerprint_of(stored(records)) == expected
    assert datasets.load_from_disk(stored(formatted)).column_names == ["input", "output"]
    assert stored(made(0)) == stored(made(0)) != stored(made(1))


def test_a_filtered_column_is_read_in_order():
    assert stored(pd.Series(TICKETS)[3:]) == stored(TICKETS[3:])


def test_a_new_head_takes_its_labels_from_records_beside_a_validation_file():
    spec = bare_spec("bert_classify", f"model.data.validation_ds.file_names=[{write_jsonl('a.jsonl', TICKETS[:1])}]")
    with pytest.raises(IsotronError, match="A new head needs two labels"):
        spec.load_split("validation")
    spec = spec.with_data({"train_ds.file_names": [stored(TICKETS)]}, keeps_head=False)
    assert spec.architecture.head.labels == ("billing", "bug", "other")
    assert len(spec.load_split("validation").datasets[0]) == 1


def test_values_of_numpy_and_torch_are_plain_numbers():
    name = stored([{"a": np.int64(1), "b": torch.tensor([1, 2]), "c": Path("x.png"), "d": pd.NaT}])
    assert json.loads(Path(name).read_text()) == {"a": 1, "b": [1, 2], "c": "x.png", "d": None}


def test_the_same_records_resume_and_others_start_another_run(caplog):
    def fit(rows, *overrides):
        model = model_with_folder("bert_classify", "model.data.validation_fraction=0.25", *overrides)
        model.trainer.fit(model, rows)
        return model

    caplog.set_level("INFO", "isotron")
    fit(TICKETS)
    model = fit(list(TICKETS), "trainer.max_steps=2")
    assert "Resuming from" in caplog.text
    assert "built-in" not in caplog.text
    (folder,) = Path("isotron_experiments").iterdir()
    (name,) = yaml.safe_load((folder / "config.yaml").read_text())["model"]["data"]["train_ds"]["file_names"]
    assert list(map(json.loads, Path(name).read_text().splitlines())) == TICKETS

    trainer = model.trainer
    assert trainer.validate(model, TICKETS[:1], verbose=False)[0]["val_samples"] == 1
    assert trainer.test(dataloaders=TICKETS[:2], model=model, verbose=False)[0]["test_samples"] == 2
    assert trainer.validate(model, verbose=False)[0]["val_samples"] == 3
    trainer.fit(model, TICKETS[:2] + TICKETS[3:5])
    assert len(list(Path("isotron_experiments").iterdir())) == 2
    assert model._spec.architecture.head.labels == ("billing", "bug", "other")


def fit_on_two_ranks(differs):
    model = model_with_folder("gpt_sft", "trainer.devices=2", "exp_manager.create_checkpoint_callback=false")
    try:
        model.trainer.fit(model, UNEVEN_ROWS[dist.get_rank() if differs else 0 :], UNEVEN_ROWS)
    except IsotronError as error:
        return str(error)
    return model.trainer.global_step


def test_ranks_need_the_same_records(on_ranks):
    assert on_ranks(2, fit_on_two_ranks, False) == [1, 1]
    assert all("different records" in each for each in on_ranks(2, fit_on_two_ranks, True))


@pytest.mark.parametrize(
    ("records", "message"),
    [
        (datasets.DatasetDict(learn=datasets.Dataset.from_list(TICKETS)), r'as in data\["learn"\]'),
        (datasets.Dataset.from_list(TICKETS).to_iterable_dataset(), r"list\(records\)"),
        (iter(TICKETS), r"list\(records\)"),
        (TICKETS[0], "a dict for each record"),
        ("train.jsonl", "A file is named in the config"),
        ([], "is empty"),
        ([*TICKETS, "text"], "at index 12: it is a str"),
        ([{"text": {1}}], "at index 0: .* the type set"),
    ],
)
def test_other_inputs_are_explained(records, message):
    with pytest.raises(IsotronError, match=message):
        stored(records)


def test_a_dict_of_overrides_takes_python_values():
    template = "Q, \"a\" or 'b': ${cost} \\${ [x] = {input}\n{output}"
    overrides = {
        "model.data": {"train_ds.prompt_template": template, "train_ds": {"file_names": (Path("a, b.jsonl"),)}},
        "model.optim.lr": np.float64(1e-3),
        "trainer": {"gradient_clip_val": None},
        "model.data.chat_template_kwargs.documents": [{"title": "${x}"}],
    }
    job = parse_job(isotron.load_recipe("gpt_sft", overrides))
    data = job.model.data
    assert data.train_ds.prompt_template == data.validation_ds.prompt_template == template
    assert (data.train_ds.file_names, data.chat_template_kwargs) == (["a, b.jsonl"], {"documents": [{"title": "${x}"}]})
    assert (job.model.optim.lr, job.trainer.gradient_clip_val, job.trainer.default_epochs) == (1e-3, None, 3)

    weights = {"model": {"loss": {"class_weights": {"v1.2": 2, "[other]": 3}}}}
    assert parse_job(isotron.load_recipe("bert_classify", weights)).model.loss.class_weights == {
        "v1.2": 2,
        "[other]": 3,
    }
    with pytest.raises(IsotronError, match=r"model\.lr is not a known key\. Did you mean model\.optim\.lr"):
        parse_job(isotron.load_recipe("gpt_sft", {"model": {"lr": 1}}))
    with pytest.raises(IsotronError, match=r"trainer\.fit\(model, records\)"):
        isotron.load_recipe("gpt_sft", {"model.data.train_ds.file_names": TICKETS})
