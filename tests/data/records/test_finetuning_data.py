import json
from pathlib import Path

import pytest
import tokenizers
import transformers

from isotron import IsotronError
from isotron.configs.architecture import GPTArchitecture
from isotron.configs.data import FineTuningData, TrainingFiles
from isotron.data.context import DataContext
from isotron.data.records.dataset import encode_records
from isotron.data.records.prompts import PromptFormatter
from isotron.data.records.record import Record
from isotron.data.text.tokenizer import byte_tokenizer
from tests.support.runs import bare_model, train, write_jsonl

LONG, SHORT = {"input": "p" * 20, "output": "ab"}, {"input": "p", "output": "ab"}
CUT_AT_16 = ["model.data.train_ds.max_seq_length=16"]
AUTO = {"truncation_field": "auto"}


def render(fields, limit=100, tokenizer=None, **formatting):
    """The prompt and the supervised answer, as text."""
    tokenizer = tokenizer or byte_tokenizer()
    config = FineTuningData(train_ds=TrainingFiles(max_seq_length=limit, **formatting))
    formatter = PromptFormatter(config, "train", DataContext(tokenizer, 0, GPTArchitecture(vocab_size=258)))
    row = encode_records("", [Record("", fields)], formatter)[0]
    ids, supervised = row.ids[0], row.supervised[0]
    return tokenizer.ids_to_text(ids[~supervised]), tokenizer.ids_to_text(ids[supervised])


def prepare(rows, *overrides):
    model = bare_model("gpt_sft", f"model.data.train_ds.file_names={write_jsonl('rows.jsonl', rows)}", *overrides)
    model._runtime.data.prepare("fit")
    return model._runtime.data.training


@pytest.mark.parametrize(
    ("fields", "formatting", "expected"),
    [
        ({"input": " Q ", "output": " A "}, {}, ("Q", " A<|eos|>")),
        ({"input": "Q", "output": ""}, {}, ("Q", "<|eos|>")),
        ({"input": "Q", "output": "A"}, {"add_bos": True, "add_eos": False}, ("<|bos|>Q", " A")),
        ({"input": "{output} {{", "output": "${x}"}, {}, ("{output} {{", " ${x}<|eos|>")),
        ({"q": "é", "a": "ü"}, {"prompt_template": r"Frage für: {q}\n{ }:  {a}"}, ("Frage für: é\n{ }:", "  ü<|eos|>")),
    ],
)
def test_templates(fields, formatting, expected):
    assert render(fields, **formatting) == expected


@pytest.mark.parametrize("add_bos", [None, True])
@pytest.mark.parametrize("template", ["{input} {output}", "<|bos|>{input} {output}"])
def test_there_is_exactly_one_bos(template, add_bos):
    tokenizer = byte_tokenizer()
    adds_bos = tokenizers.processors.TemplateProcessing(single="<|bos|> $A", special_tokens=[("<|bos|>", 256)])
    tokenizer.backend.backend_tokenizer.post_processor = adds_bos
    prompt, _ = render({"input": "Q", "output": "A"}, tokenizer=tokenizer, prompt_template=template, add_bos=add_bos)
    assert prompt == "<|bos|>Q"


@pytest.mark.parametrize(
    ("limit", "formatting", "expected"),
    [
        (12, {}, ("abcdef|12|", "Z<|eos|>")),
        (10, AUTO, ("abcde|1|", "Z<|eos|>")),
        (6, AUTO, ("ab||", "Z<|eos|>")),
        (10, AUTO | {"truncation_method": "left"}, ("bcdef|2|", "Z<|eos|>")),
        (10, {"truncation_field": "x"}, ("abcd|12|", "Z<|eos|>")),
        (9, {"truncation_field": "y"}, ("abcdef||", "Z")),
        (11, {}, ("abcdef|12|", "Z")),
        (8, {}, ("abcdef|1", "")),
    ],
)
def test_truncation(limit, formatting, expected):
    assert render({"x": "abcdef", "y": "12", "z": "Z"}, limit, prompt_template="{x}|{y}|{z}", **formatting) == expected


@pytest.mark.parametrize(
    ("formatting", "message"),
    [
        ({"prompt_template": "{input} {output}."}, "must end with the label's placeholder"),
        ({"label_key": "input"}, r"must end with the label's placeholder, \{input\}"),
        ({"truncation_field": "context"}, "truncation_field names 'context'"),
    ],
)
def test_bad_templates(formatting, message):
    with pytest.raises(IsotronError, match=message):
        render({}, **formatting)


def test_an_eos_inside_the_text_moves_no_mask():
    rows = [{"input": "a<|eos|>b", "output": "c<|eos|>d"}]
    (sample,) = prepare(rows, "model.data.special_tokens_as_text=false").batch(0).samples
    assert (sample.labels["lm"] >= 0).tolist() == [False, False, True, True, True, True, True]


def test_without_answer_only_loss_every_token_but_the_first_is_supervised():
    (sample,) = prepare([SHORT], "model.data.answer_only_loss=false").batch(0).samples
    assert sample.supervised("lm") == len("p ab")


def test_bad_lines_are_reported_together():
    Path("rows.jsonl").write_text('{"a": "fine"}\n{"a": "cut\n{"b": ""}\n{"a": null}\n7\n{"a": "\\ud800"}\n{\n')
    with pytest.raises(IsotronError) as error:
        train(
            "gpt_sft", "run", "model.data.train_ds.file_names=rows.jsonl", "model.data.train_ds.prompt_template='{a}'"
        )
    expected = [
        "2: not valid JSON",
        "3: no field 'a'",
        "4: the field 'a' is null",
        "5: a record",
        "6: the field 'a' has",
    ]
    assert all(f"rows.jsonl:{text}" in str(error.value) for text in expected)
    assert "1 more bad records" in str(error.value)


def test_masked_and_truncated_rows_are_summed_up_once_in_a_run(caplog):
    write_jsonl("rows.jsonl", [SHORT] * 5 + [LONG] + [SHORT] * 2)
    train("gpt_sft", "run", "model.data.train_ds.file_names=rows.jsonl", "trainer.max_epochs=3", *CUT_AT_16)
    assert [record.message for record in caplog.records if record.name == "isotron"] == [
        "rows.jsonl: 1 of 8 samples were truncated to max_seq_length, 16 (rows.jsonl:6).",
        "rows.jsonl: 1 of 8 samples have an all-zero loss mask: no answer is left within max_seq_length, 16 "
        "(rows.jsonl:6). None of their tokens adds to the loss.",
    ]


def test_trimming_the_prompt_saves_the_answer(caplog):
    (sample,) = prepare([LONG], *CUT_AT_16, "model.data.train_ds.truncation_field=auto").batch(0).samples
    assert (len(sample.tokens), sample.supervised("lm")) == (15, 4)
    assert "all-zero" not in caplog.text


def test_a_wholly_masked_dataset_stops_the_run():
    with pytest.raises(IsotronError, match=r"Every sample of the training data .*rows\.jsonl:1.*no answer is left"):
        prepare([LONG] * 8, *CUT_AT_16)


def test_on_empty_mask_error_stops_on_any():
    with pytest.raises(IsotronError, match=r"1 of 2 samples have an all-zero loss mask.*rows\.jsonl:2"):
        prepare([SHORT, LONG], "model.data.on_empty_mask=error", *CUT_AT_16)


def test_each_epoch_has_every_sample_once_in_an_order_of_its_own():
    def epochs(*overrides):
        loader = prepare([SHORT] * 10, "model.global_batch_size=4", *overrides)
        batches = [[sample.origin for sample in loader.batch(step).samples] for step in range(2 * len(loader))]
        return [
            [origin for batch in half for origin in batch] for half in (batches[: len(loader)], batches[len(loader) :])
        ]

    first, second = epochs()
    assert first != second
    assert sorted(first) == sorted(second) == sorted(f"rows.jsonl:{line}" for line in range(1, 11))
    assert epochs("trainer.max_steps=500", "model.micro_batch_size=3") == [first, second]
    assert epochs("model.seed=1") != [first, second]
    assert epochs("model.data.train_ds.drop_last=true") == [first[:8], second[:8]]


def test_built_in_data_is_not_validated_on_once_a_file_is_named():
    write_jsonl("rows.jsonl", [SHORT])
    train("gpt_sft", "run", "model.data.train_ds.file_names=rows.jsonl")
    assert "val_loss" not in json.dumps(Path("run/metrics.jsonl").read_text())


def test_answers_that_the_vocabulary_cannot_spell_are_counted(caplog):
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "</s>": 1, "<unk>": 2, "a": 3}, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    roles = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **roles).save_pretrained("tokenizer")
    rows = write_jsonl("rows.jsonl", [{"input": "{", "output": "a"}, {"input": "a", "output": "{"}])
    model = bare_model("t5_sft", f"model.data.train_ds.file_names={rows}", "model.tokenizer.type=tokenizer")
    model._runtime.data.prepare("fit")
    assert "1 of 2 samples with characters in the answer that the model's vocabulary lacks" in caplog.text
    assert "lacks (rows.jsonl:2)" in caplog.text
