"""Tokens that are added to a pretrained model, against transformers and peft."""

import shutil
from pathlib import Path
from unittest.mock import patch

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from isotron import IsotronError
from isotron.commands.main import main
from isotron.convert.lazy import LazyTensor
from isotron.data.text.tokenizer import byte_tokenizer
from isotron.models import MegatronGPTModel
from isotron.planning.weights import Weights
from isotron.specs.new_tokens import NewTokens
from tests.support import reference
from tests.support.runs import bare_model, final_weights, logged, on_rows, take_steps, train, write_jsonl
from tests.support.tasks import TASKS

ADD = "model.tokenizer.add_tokens=['<tide>',stop,pots,r]"  # Two have the same letters, and r is a token already.
LORA = ("model.peft.peft_scheme=lora", "model.peft.lora_tuning.adapter_dim=4")
OLD, GROWN = 258, 261  # Two tensor ranks need a row of padding.
ROWS = [
    {"input": "<tide>Name a colour.", "output": "Red stop"},
    {"input": "Say nothing at all. pots", "output": ""},
    {"input": "Count.", "output": "one <tide> two three four pots stop stop"},
    {"input": "?", "output": "!"},
    {"input": "stop", "output": "<tide>"},
]
TOKENS = torch.tensor([[258, 5, 6, 260, 7, 259, 257]])


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    def job(is_tied, size=OLD):
        folder = tmp_path_factory.mktemp("base")
        reference.save_tiny_model("llama", folder, vocab_size=size, num_hidden_layers=2, tie_word_embeddings=is_tied)
        data = on_rows(write_jsonl(folder / "rows.jsonl", ROWS), len(ROWS))
        return f"model.restore_from_path={folder}", *data, "model.make_vocab_size_divisible_by=1"

    return {"tied": job(True), "untied": job(False), "one spare row": job(False, 259), "spare rows": job(False, 270)}


def base_of(job):
    return job[0].partition("=")[2]


def exported(model, folder, *options):
    model.save_to(f"{folder}-saved")
    main(["export", f"{folder}-saved", str(folder), *options])
    return folder


def trained(job, folder, *overrides, recipe="gpt_sft"):
    return train(recipe, folder, *job, "model.optim.lr=3e-2", "trainer.max_steps=2", *overrides)


def test_new_rows_start_from_their_pieces_and_leave_old_text_alone(jobs):
    before = reference.load(base_of(jobs["untied"]))
    after = reference.load(exported(bare_model("gpt_sft", *jobs["untied"], ADD), "grown"))
    for layer in ("get_input_embeddings", "get_output_embeddings"):
        old, new = (getattr(model, layer)().weight for model in (before, after))
        assert torch.equal(new[:OLD], old)
        mean = (old[byte_tokenizer().text_to_ids("stop")].sum(0) + old.mean(0)) / 5
        spread = (old - old.mean(0)).norm(dim=1).mean()
        low, high = (0, 0.04 * mean.norm()) if "input" in layer else (0.5 * spread, 1.2 * spread)
        assert all(low < (row - mean).norm() < high for row in new[259:])
        assert not torch.equal(new[259].bfloat16(), new[260].bfloat16())
    text = torch.tensor([byte_tokenizer().text_to_ids("Some old text.")])
    reference.assert_close(after(text).logits[..., :OLD], before(text).logits)
    share = 3 / OLD  # Each new token is about as likely as an average old one.
    assert 0 < after(text, labels=text).loss - before(text, labels=text).loss < 1.5 * share


def test_only_a_reader_of_the_new_rows_reads_the_old_ones():
    boxes = []
    weight = LazyTensor(torch.Size([10, 4]), torch.float32, lambda box: boxes.append(box) or torch.ones(10, 4)[box])
    NewTokens((10,), 10, {10: [1, 2]}).grown(weight).rows(2, 3).whole()
    assert boxes == [(slice(2, 5), slice(0, 4))]


@pytest.mark.parametrize(("name", "size"), [("one spare row", GROWN), ("spare rows", 270)])
def test_spare_rows_are_used_first_and_trained(jobs, name, size):
    model = bare_model("gpt_sft", *jobs[name], ADD, *LORA)
    assert model.tokenizer.text_to_ids("<tide>stoppots") == [258, 259, 260]
    assert {258, 259, 260} <= set(model._spec.description.lora["trainable_tokens"])
    old, new = (reference.load(each).lm_head.weight for each in (base_of(jobs[name]), exported(model, "grown")))
    assert len(new) == size
    assert torch.equal(new[: len(old)], old)


def test_a_larger_tokenizer_does_the_same_and_vocab_size_may_name_the_result(jobs):
    backend = byte_tokenizer().backend
    backend.add_tokens(["<tide>", "stop", "pots"])
    backend.save_pretrained("bigger")
    named = bare_model("gpt_sft", *jobs["tied"], "model.tokenizer.type=bigger", f"model.vocab_size={GROWN}")
    assert torch.equal(named.eval()(TOKENS), bare_model("gpt_sft", *jobs["tied"], ADD).eval()(TOKENS))
    with pytest.raises(IsotronError, match=r"model\.vocab_size is 300.*model\.tokenizer\.add_tokens"):
        bare_model("gpt_sft", *jobs["tied"], "model.vocab_size=300")


@pytest.mark.parametrize("name", ["tied", "untied"])
def test_adapters_keep_their_rows_through_saves_exports_and_more_tokens(jobs, name):
    logits = trained(jobs[name], "run", ADD, *LORA, "model.peft.lora_tuning.trainable_tokens=[]").eval()(TOKENS)
    stored = load_file("run/model/model_weights.safetensors")
    assert all("lora_" in key or tensor.shape == (3, 32) for key, tensor in stored.items())
    main(["export", "run/model", "merged"])
    main(["export", "run/model", "theirs", "--format", "peft"])
    assert not Path("theirs/base").exists()
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained("theirs", dtype="float64").double()
    for model in (reference.load("merged"), theirs):
        reference.assert_close(logits, model(TOKENS).logits)
    for folder in ("theirs", "run/checkpoints/step-00000002"):
        reference.assert_close(MegatronGPTModel.restore_from(folder)(TOKENS), logits)

    more = "model.tokenizer.add_tokens=[stop,'stop<tide>']"
    further = bare_model("gpt_sft", *jobs[name], "model.peft.restore_from_path=run/model", more)
    assert further._spec.description.lora["trainable_tokens"] == (258, 259, 260, 261)
    on_merged = bare_model("gpt_sft", *jobs[name], "model.restore_from_path=merged", more)
    longer = torch.tensor([[261, 258, 5, 260]])
    reference.assert_close(on_merged.eval()(longer), reference.load(exported(further, "further"))(longer).logits)


@pytest.mark.parametrize("name", ["tied", "untied"])
def test_a_short_lora_run_learns_to_write_a_new_token(jobs, name):
    rows = write_jsonl("tides.jsonl", [{"input": row["input"], "output": "<tide>"} for row in ROWS])
    job = [*jobs[name], *on_rows(rows, len(ROWS)), ADD, *LORA, "model.optim.lr=2e-3", "trainer.max_steps=12"]

    def probabilities(folder):
        model = train("gpt_sft", folder, *job).eval()
        return model(torch.tensor([model.tokenizer.text_to_ids("Count. ")]))[0, -1].softmax(0)

    learnt = probabilities("run")
    assert learnt.argmax() == OLD
    with patch("isotron.training.runtime.row_rate_factors", return_value={}):
        assert learnt[OLD] > 5 * probabilities("at the rate of the adapters")[OLD]


@pytest.mark.parametrize("lora", [(), LORA])
def test_a_run_resumes_bit_for_bit(jobs, lora):
    shutil.copytree(base_of(jobs["tied"]), "base")
    job = [*jobs["tied"], "model.restore_from_path=base", ADD, *lora, "trainer.precision=bf16"]
    trained(job, "whole")
    assert trained(job, "broken", "exp_manager.max_time_per_run=00:00:00:00").global_step == 1
    if not lora:  # The checkpoint stands in for the base, and has the tokens already.
        shutil.rmtree("base")
    trained(job, "broken")
    assert final_weights("broken") == final_weights("whole")


@pytest.mark.parametrize(("name", "lora"), [("tied", ()), ("tied", LORA), ("spare rows", LORA)])
def test_a_run_that_began_without_rows_for_a_larger_tokenizer_resumes_without_them(jobs, name, lora):
    backend = byte_tokenizer().backend
    backend.add_special_tokens({"pad_token": "[PAD]"})
    backend.save_pretrained("bigger")
    job = [*jobs[name], "model.tokenizer.type=bigger", *lora]
    with patch.object(NewTokens, "between", return_value=NewTokens()):
        before = trained(job, "run", "exp_manager.max_time_per_run=00:00:00:00")
    after = trained(job, "run")
    assert (before.global_step, after.global_step) == (1, 2)
    assert after._spec.description == before._spec.description != bare_model("gpt_sft", *job)._spec.description


def test_tokens_that_cannot_be_added_as_written_are_named(jobs):
    warnings = bare_model("gpt_sft", *jobs["tied"], ADD)._spec.warnings()
    assert any("add_tokens does not add 'r', which" in each for each in warnings)
    assert bare_model("gpt_sft", *jobs["tied"], "model.tokenizer.add_tokens=stop")._spec.new_tokens.ids == (OLD,)
    for tokens in ("[1.50]", "[[X]]", "['']"):
        with pytest.raises(IsotronError, match=r"add_tokens is .*, but should be non-empty texts, with quotes"):
            bare_model("gpt_sft", f"model.tokenizer.add_tokens={tokens}")


def test_a_reference_without_the_tokens_gets_the_rows_that_the_model_starts_with(jobs):
    pairs = [{"input": row["input"], "chosen": row["output"], "rejected": "pots no"} for row in ROWS if row["output"]]
    job = [*jobs["untied"], *on_rows(write_jsonl("pairs.jsonl", pairs), 4), ADD, *LORA]
    trained(job, "default", recipe="gpt_dpo")
    trained(job, "named", f"model.reference_path={base_of(job)}", recipe="gpt_dpo")
    assert logged("default", "val_loss") == pytest.approx(logged("named", "val_loss"), rel=1e-5)


def test_a_plan_counts_the_new_rows(jobs):
    for options, key in (((), "total"), (LORA, "trained")):
        old, new = (Weights(bare_model("gpt_sft", *jobs["untied"], *options, *add)._spec) for add in ((), (ADD,)))
        assert getattr(new, key) - getattr(old, key) == 2 * 3 * 32


@pytest.mark.parametrize("name", ["t5", "bert", "neva"])
def test_every_kind_of_model_grows(name, tmp_path):
    task = TASKS[name](tmp_path)
    before = task.load()
    size = before.get_input_embeddings().num_embeddings
    job = [*task.overrides, "model.tokenizer.add_tokens=[zq1,zq2,zq3]"]
    step = take_steps(task.recipe, *job)[0]
    task.source = exported(bare_model(task.recipe, *job), tmp_path / "grown")
    after = task.load()
    assert after.get_output_embeddings().out_features > size
    for key, old in before.state_dict().items():
        assert torch.equal(after.state_dict()[key][: len(old)], old)
    if name != "neva":  # Its export has one more row, for <image>.
        task.expected_step().check(step)


@pytest.mark.parametrize("name", ["t5", "flan-t5", "neva", "classifier"])
def test_peft_loads_the_new_rows_of_every_kind_of_model(name, tmp_path):
    task = TASKS["bert" if name == "classifier" else name](tmp_path)
    recipe, job, model_class = task.recipe, task.overrides, task.model_class
    if name == "classifier":
        rows = write_jsonl("labelled.jsonl", [{"text": "a zq1", "label": "a"}, {"text": "zq3", "label": "b"}])
        job = [job[0], f"model.data.train_ds.file_names=[{rows}]", "model.global_batch_size=2"]
        recipe, model_class = "bert_classify", transformers.BertForSequenceClassification
    model = trained(job, "run", "model.tokenizer.add_tokens=[zq1,zq2,zq3]", *LORA, recipe=recipe)
    main(["export", "run/model", "merged"])
    main(["export", "run/model", "theirs", "--format", "peft"])
    automatic = {"neva": peft.AutoPeftModel, "classifier": peft.AutoPeftModelForSequenceClassification}
    theirs = automatic.get(name, peft.AutoPeftModelForSeq2SeqLM).from_pretrained("theirs").double().eval()
    ids = torch.tensor([model.tokenizer.text_to_ids("zq3 or zq2zq1")])
    inputs = {"input_ids": ids, **({"decoder_input_ids": ids} if "t5" in name else {})}
    ours = reference.load("merged", model_class)(**inputs).logits
    size = model.tokenizer.vocab_size  # An exported NeVA has one more row, which only stands for <image>.
    reference.assert_close(ours[..., :size], theirs(**inputs).logits[..., :size])
