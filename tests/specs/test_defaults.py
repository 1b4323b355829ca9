"""The defaults that follow the model: dropout, windows, the learning rate and the length limit."""

import pytest
import torch
import transformers

import isotron
from isotron import IsotronError
from isotron.configs.job import parse_job
from isotron.data.text.tokenizer import byte_tokenizer
from isotron.runs.data_module import DataModule
from isotron.specs.kinds import job_spec
from tests.support.runs import bare_model, take_steps, write_jsonl

RESTORED = "model.restore_from_path=model"
LORA = "model.peft.peft_scheme=lora"
TINY = {"vocab_size": 258, "num_hidden_layers": 1, "num_attention_heads": 2}


def llama(width=16, positions=8192, **others):
    return transformers.LlamaConfig(
        hidden_size=width, intermediate_size=32, max_position_embeddings=positions, **TINY, **others
    )


def spec_for(recipe, *overrides, config=None, with_weights=None):
    if config is not None:
        (with_weights.from_config(config) if with_weights else config).save_pretrained("model")
        byte_tokenizer().backend.save_pretrained("model")
    job = parse_job(isotron.load_recipe(recipe, [*([RESTORED] if config else []), *overrides]))
    return job_spec(job)


def dropout_of(spec):
    return spec.config.hidden_dropout, spec.config.attention_dropout


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (llama(), (0, 0)),
        (llama(attention_dropout=0.2), (0, 0.2)),
        (transformers.GPT2Config(resid_pdrop=0.05, attn_pdrop=0.15), (0.05, 0.15)),
        (None, (0, 0)),
    ],
    ids=["llama", "llama with dropout", "gpt2", "new"],
)
def test_pretraining_takes_the_models_own_dropout(config, expected):
    assert dropout_of(spec_for("gpt_pretrain", config=config)) == expected


def test_encoders_take_their_own_dropout_and_new_ones_the_usual():
    bert = transformers.BertConfig(hidden_size=16, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.3, **TINY)
    assert dropout_of(spec_for("bert_pretrain", config=bert, with_weights=transformers.AutoModelForMaskedLM)) == (
        0,
        0.3,
    )
    assert dropout_of(spec_for("bert_pretrain")) == dropout_of(spec_for("t5_pretrain")) == (0.1, 0.1)


def test_a_bert_goes_on_with_the_objective_that_it_had():
    def objective(*keys, **model):
        spec = spec_for("bert_pretrain", *keys, **model)
        return spec.architecture.bert_binary_head, spec.config.data.whole_word_masking

    bare_model("bert_pretrain").save_to("ours")
    assert objective() == objective("model.restore_from_path=ours") == (True, True)
    theirs = {
        "config": transformers.BertConfig(hidden_size=16, **TINY),
        "with_weights": transformers.AutoModelForPreTraining,
    }
    assert objective(**theirs) == (False, False)
    assert objective("model.bert_binary_head=true", **theirs) == (True, False)


def test_keys_that_are_set_win_over_the_model():
    keys = ["model.hidden_dropout=0", "model.optim.lr=0.3", "model.data.seq_length=77"]
    spec = spec_for("gpt_pretrain", *keys, config=transformers.GPT2Config())
    assert (*dropout_of(spec), spec.config.optim.lr, spec.config.data.seq_length) == (0, 0.1, 0.3, 77)


def test_the_first_step_of_further_pretraining_has_the_loss_that_transformers_gives():
    torch.manual_seed(0)
    spec = spec_for("gpt_pretrain", config=llama(positions=96), with_weights=transformers.AutoModelForCausalLM)
    (step,) = take_steps("gpt_pretrain", RESTORED, "model.global_batch_size=1")
    limits = parse_job(isotron.load_recipe("gpt_pretrain")).trainer
    sample = DataModule(spec, limits, print, lambda: 0).training.batch(0).samples[0]
    logits = transformers.AutoModelForCausalLM.from_pretrained("model")(torch.tensor(sample.tokens)[None]).logits[0]
    assert len(sample.tokens) == 96
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor(sample.labels["lm"])).item()
    assert step.loss == pytest.approx(expected, rel=1e-5)


def test_shared_prefixes_are_refused_with_the_models_own_dropout():
    with pytest.raises(IsotronError, match=r"model\.hidden_dropout and model\.attention_dropout to 0"):
        spec_for("gpt_pretrain", "model.data.share_prefixes=true", config=transformers.GPT2Config())


@pytest.mark.parametrize(
    ("recipe", "config", "keys", "window"),
    [
        ("gpt_pretrain", llama(), [], 2048),
        ("gpt_pretrain", transformers.GPT2Config(), [], 1024),
        ("gpt_pretrain", None, [], 128),
        ("gpt_pretrain", None, ["model.hidden_size=768"], 1024),
        ("gpt_pretrain", None, ["model.max_position_embeddings=300"], 300),
        ("bert_pretrain", None, ["model.hidden_size=768"], 512),
        ("t5_pretrain", None, ["model.encoder.hidden_size=512", "model.decoder.hidden_size=512"], 512),
    ],
)
def test_windows_suit_the_model(recipe, config, keys, window):
    spec = spec_for(recipe, *keys, config=config)
    assert spec.config.data.seq_length == window <= spec.architecture.max_position_embeddings


@pytest.mark.parametrize(
    ("recipe", "lowest", "highest"),
    [("gpt_sft", 5e-6, 2e-5), ("gpt_pretrain", 5e-6, 3e-5), ("gpt_reward", 3e-6, 2e-5), ("gpt_dpo", 5e-7, 1e-6)],
)
def test_an_8b_model_gets_a_rate_in_the_published_range_and_lora_a_higher_one(recipe, lowest, highest):
    full, adapters = (spec_for(recipe, *keys, config=llama(4096)).config.optim.lr for keys in ([], [LORA]))
    assert lowest <= full <= highest
    assert 5 * full <= adapters <= 5e-4


def test_a_floor_above_the_chosen_rate_is_refused():
    with pytest.raises(IsotronError, match=r"min_lr \(5e-05\) is above model\.optim\.lr"):
        spec_for("gpt_sft", "model.optim.sched.min_lr=5e-5", config=llama(4096))


def training_set(recipe, rows, *overrides, config=None):
    files = f"model.data.train_ds.file_names={write_jsonl('rows.jsonl', rows)}"
    spec = spec_for(recipe, files, *overrides, config=config)
    (dataset,) = spec.load_split("train").datasets
    return spec.tokenizer, dataset


def test_a_row_that_fits_the_model_is_not_cut():
    question = "A long document. " * 150 + "What was it?"
    tokenizer, dataset = training_set("gpt_sft", [{"input": question, "output": "Long."}], config=llama())
    assert tokenizer.ids_to_text(dataset.sample(0, None).tokens) == f"{question} Long."
    assert not dataset.scan_report.truncated


@pytest.mark.parametrize("field", ["input", "instruction"])
def test_a_long_answer_is_cut_and_its_question_stays(field):
    rows = [{field: "Why do herons stand still?", "output": "They wait for fish. " * 40}]
    tokenizer, dataset = training_set("gpt_sft", rows, config=llama(positions=256))
    sample = dataset.sample(0, None)
    assert "Why do herons stand still?" in tokenizer.ids_to_text(sample.tokens)
    assert (len(sample.tokens), sample.is_masked) == (255, False)


@pytest.mark.parametrize("recipe", ["gpt_sft", "t5_sft"])
def test_no_answer_is_trained_whose_question_was_cut(recipe):
    rows = [{"input": "Read this first. " * 4 + "Why?", "output": "So."}, {"input": "Why?", "output": "So."}]
    limit = "model.data.train_ds.max_seq_length=32"
    _, dataset = training_set(recipe, rows, limit)
    assert [dataset.sample(index, None).is_masked for index in range(2)] == [True, False]
    masked = {cause: list(origins) for cause, origins in dataset.scan_report.masked.items()}
    assert masked == {"no answer is left within max_seq_length, 32": ["rows.jsonl:1"]}

    _, trimmed = training_set(recipe, rows, limit, "model.data.train_ds.truncation_field=input")
    assert not trimmed.sample(0, None).is_masked


def test_a_side_to_trim_needs_a_field_to_trim():
    with pytest.raises(IsotronError, match="truncation_method=left trims the fields that truncation_field names"):
        training_set("gpt_sft", [{"input": "Q", "output": "A"}], "model.data.train_ds.truncation_method=left")


def test_a_new_model_whose_tokens_take_one_expert_can_teach_its_routers():
    keys = ["model.num_moe_experts=4", "model.moe_router_topk=1", "model.moe_aux_loss_coeff=0", "model.num_layers=1"]
    (step,) = take_steps("gpt_pretrain", *keys)
    (router,) = [gradient for name, gradient in step.gradient.items() if "router" in name]
    assert router.norm() > 1e-6


@pytest.mark.parametrize(
    ("recipe", "keys", "steps_per_epoch", "steps"),
    [
        ("gpt_sft", [], 10, 30),
        ("bert_classify", [], 4000, 8000),
        ("gpt_pretrain", [], 50_000, 50_000),
        ("gpt_dpo", [], 10, 10),
        ("gpt_sft", ["trainer.max_epochs=1"], 10, 10),
        ("gpt_sft", ["trainer.max_epochs=3"], 50_000, 150_000),
        ("gpt_sft", ["trainer.max_steps=45"], 10, 45),
    ],
)
def test_only_small_data_is_repeated_where_no_limit_is_set(recipe, keys, steps_per_epoch, steps):
    assert parse_job(isotron.load_recipe(recipe, keys)).trainer.total_steps(steps_per_epoch) == steps
