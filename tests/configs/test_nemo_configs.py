"""Configs and tokenizer files in NeMo 1's manner."""

import runpy
import sys
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
import transformers
from omegaconf import OmegaConf

from isotron import IsotronError
from isotron.configs.job import parse_job
from isotron.configs.model import TokenizerConfig
from isotron.data import builtin
from isotron.data.text.tokenizer import configured_tokenizer, load_tokenizer
from tests.support.composing import load_recipe
from tests.support.runs import UNEVEN_ROWS, bare_model, final_weights, logged, train, validate, write_jsonl

SCRIPTS = Path(__file__).parents[2] / "scripts"
FINE_TUNING = """
name: tuning_${model.peft.peft_scheme}
trainer: {devices: 1, accelerator: gpu, precision: 16, logger: false, use_distributed_sampler: false, max_steps: 2}
exp_manager:
  name: ${name}
  checkpoint_callback_params:
    monitor: validation_${model.data.validation_ds.metric.name}
    model_parallel_size: ${multiply:${model.tensor_model_parallel_size}, 1}
model:
  restore_from_path: ???
  tensor_model_parallel_size: 1
  global_batch_size: ${sum:1, 2}
  answer_only_loss: true
  bias_activation_fusion: true
  ffn_dropout: 0.0
  peft: {peft_scheme: adapter, adapter_tuning: {adapter_dim: 32}}
  data:
    train_ds: {file_names: [rows.jsonl], global_batch_size: "${model.global_batch_size}", drop_last: true}
    validation_ds: {file_names: [rows.jsonl], drop_last: true, metric: {name: loss}}
"""
TEXTS = ["On day two the fox went to the mill.", " Élan,  42\nnew line ", "好"]


@pytest.fixture
def launch(llama, monkeypatch):
    Path("megatron_gpt_finetuning_config.yaml").write_text(FINE_TUNING)
    write_jsonl("rows.jsonl", UNEVEN_ROWS)

    def run(*overrides):
        monkeypatch.setattr(sys, "argv", ["", "--config-path", ".", f"model.restore_from_path={llama}", *overrides])
        runpy.run_path(str(SCRIPTS / "megatron_gpt_finetuning.py"), run_name="__main__")

    return run


def test_a_launcher_runs_nemos_file_and_lists_the_keys_without_effect_once(launch, capsys):
    launch(
        "trainer.val_check_interval=2",
        "trainer.accelerator=cpu",
        "trainer.precision=32",
        "model.peft.peft_scheme=none",
        "model.sequence_parallel=true",
    )
    (folder,) = Path("isotron_experiments").glob("tuning_none-*")
    assert logged(folder, "consumed_samples") == {1: 3, 2: 6}
    assert logged(folder, "val_dropped_samples") == {0: 1, 2: 1}
    assert capsys.readouterr().err.count("model.bias_activation_fusion") == 1
    assert not OmegaConf.has_resolver("multiply")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([], "peft_scheme is 'adapter', but should be 'none', 'lora'"),
        (["model.peft.peft_scheme=none"], "finds no GPU. Set trainer.accelerator=cpu"),
        (["model.ffn_dropout=0.1", "+model.fp8=true"], "(?s)model.ffn_dropout is 0.1.*model.fp8 is True"),
        (["+model.bias_activation_fusoin=true"], "bias_activation_fusoin is not a known key"),
        (["+model.data.pad_samples_to_global_batch_size=true"], "are one setting here, but they disagree"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(launch, monkeypatch, overrides, message):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(SystemExit, match=message):
        launch(*overrides)


@pytest.mark.parametrize(
    ("recipe", "override", "drops"),
    [
        ("gpt_pretrain", "model.data.validation_drop_last=true", True),
        ("gpt_pretrain", "model.data.pad_samples_to_global_batch_size=true", False),
        ("gpt_sft", "model.data.validation_ds.drop_last=true", True),
        ("bert_pretrain", "model.drop_last=true", True),
        ("t5_pretrain", "model.drop_last=false", False),
    ],
)
def test_the_four_drop_last_keys_are_one(recipe, override, drops):
    assert parse_job(load_recipe(recipe, [override])).model.data.validation_drop_last is drops


def test_early_stopping_and_the_best_model():
    """The learning rate is so high that the last step is not the best."""
    settings = ["trainer.val_check_interval=1", "trainer.validate_at_start=false", "trainer.limit_val_batches=1"]
    settings += ["model.optim.lr=5", "model.optim.sched.warmup_steps=50", "model.optim.sched.max_steps=100"]
    stopping = ["create_early_stopping_callback=true", "early_stopping_callback_params.patience=2"]
    stopping += ["early_stopping_callback_params.min_delta=100", "checkpoint_callback_params.save_best_model=true"]
    train("gpt_sft", "run", *settings, *(f"exp_manager.{each}" for each in stopping))
    losses = logged("run", "val_loss")
    best = min(losses, key=losses.get)
    assert list(losses) == [1, 2, 3]
    assert best < 3
    train("gpt_sft", "short", *settings, f"trainer.max_steps={best}")
    assert final_weights("run") == final_weights("short")


def write_text():
    Path("text.txt").write_text("\n".join("".join(story) for story in builtin.documents()))
    return "text.txt"


@pytest.mark.parametrize(
    "options",
    [
        {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False},
        {"model_type": "unigram"},
    ],
    ids=["as Llama's", "as T5's"],
)
def test_a_sentencepiece_model_gives_its_own_ids_also_once_saved(options):
    sizes = {"vocab_size": 300, "byte_fallback": True, "hard_vocab_limit": False, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(input=write_text(), model_prefix="sp", **sizes, **options)
    tokenizer = configured_tokenizer(TokenizerConfig(library="sentencepiece", model="sp.model"))
    tokenizer.backend.save_pretrained("saved")
    # As in NeMo's fine-tuning data, a leading space is not added to the one that SentencePiece puts there.
    expected = sentencepiece.SentencePieceProcessor("sp.model").encode([text.removeprefix(" ") for text in TEXTS])
    assert tokenizer.texts_to_ids(TEXTS) == load_tokenizer("saved").texts_to_ids(TEXTS) == expected

    # The same process can still have transformers read such a file.
    Path("bare").mkdir()
    Path("bare/tokenizer.model").write_bytes(Path("sp.model").read_bytes())
    assert len(transformers.PreTrainedTokenizerFast.from_pretrained("bare")) == len(tokenizer.backend)

    write_jsonl("rows.jsonl", [{"prompt": "The for", "completion": "est"}])
    files = ["model.tokenizer.model=sp.model", "model.data.train_ds.file_names=rows.jsonl"]
    (sample,) = (
        bare_model("gpt_sft", "model.tokenizer.library=sentencepiece", *files)._runtime.data.training.batch(0).samples
    )
    if options["model_type"] == "bpe":  # The other kind reads a line break as a space.
        assert tokenizer.ids_to_text(sample.tokens) == "The forest"


@pytest.mark.parametrize("kind", ["GPT2BPETokenizer", "BertWordPieceLowerCase"])
def test_megatrons_vocabulary_files(kind):
    theirs = tokenizers.ByteLevelBPETokenizer() if "GPT2" in kind else tokenizers.BertWordPieceTokenizer()
    theirs.train(write_text(), show_progress=False)
    files = dict(zip(("vocab_file", "merge_file"), theirs.save_model("."), strict=False))
    tokenizer = configured_tokenizer(TokenizerConfig(library="megatron", type=kind, **files))
    assert tokenizer.texts_to_ids(TEXTS) == [theirs.encode(text, add_special_tokens=False).ids for text in TEXTS]


def test_a_missing_tokenizer_file_names_its_key():
    with pytest.raises(IsotronError, match=r"model\.tokenizer\.model: sp\.model does not exist"):
        validate("gpt_sft", "model.tokenizer.library=sentencepiece", "model.tokenizer.model=sp.model")
