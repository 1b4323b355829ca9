"""What a run prints at its start and its end, how often it validates, and when it warns."""

import logging
import math
import random
import re
import signal
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from isotron.commands.main import main
from isotron.training.interval import Costs
from isotron.training.runtime import runtime_of
from isotron.training.story.collapse import dominant_answer, missed_classes_warning
from isotron.training.story.opening import Parameters, count_parameters
from isotron.training.story.overfitting import step_before_decline
from tests.support import reference
from tests.support.bert_tasks import JOBS
from tests.support.resuming import At, crash, nine_steps
from tests.support.runs import QUIET, bare_model, logged, train, write_jsonl

NO_VALIDATION = "model.data.validation_ds.file_names=null"


def parameters_of(*overrides):
    model = bare_model("gpt_sft", "trainer.max_steps=1", "trainer.limit_val_batches=0", *overrides)
    model.trainer.fit(model)
    return count_parameters(runtime_of(model).engine)


@pytest.mark.parametrize("split", ["tensor", "pipeline"])
def test_parameters_are_counted_as_transformers_counts_them(on_ranks, llama, split):
    total = reference.load(llama).num_parameters()
    layout = ["trainer.devices=2", f"model.{split}_model_parallel_size=2"]
    assert on_ranks(2, parameters_of, f"model.restore_from_path={llama}", *layout) == [(total, total)] * 2


def test_the_start_gives_the_data_the_schedule_and_the_trained_share(llama, caplog):
    lora = ["model.peft.peft_scheme=lora", "model.peft.lora_tuning.adapter_dim=2"]
    lora += ["model.peft.lora_tuning.target_modules=[attention_dense]", f"model.restore_from_path={llama}"]
    rows = write_jsonl("rows.jsonl", [{"input": "Count.", "output": "1 " * size} for size in range(1, 7)])
    data = [f"model.data.train_ds.file_names=[{rows}]", "model.data.train_ds.max_seq_length=40"]
    with caplog.at_level(logging.INFO, "isotron"):
        train("gpt_sft", "run", *lora, *data, "model.global_batch_size=3", "trainer.max_steps=3", "model.optim.lr=0.01")
    base = reference.load(llama)
    adapters = sum(2 * sum(layer.self_attn.o_proj.weight.shape) for layer in base.model.layers)
    assert "Training data: 6 samples, 1.5 epochs, length limit 40 tokens" in caplog.messages
    assert "Training for 3 steps of 3 samples, at a peak learning rate of 0.01" in caplog.messages
    assert "LoRA: rank 2" in caplog.text
    assert f"Trained parameters: {adapters:,} of {base.num_parameters() + adapters:,} (" in caplog.text
    assert re.search(r"Validation: none\..* model\.data\.validation_fraction=0\.1", caplog.text)


@pytest.mark.parametrize(
    ("settings", "interval"),
    [
        (["trainer.max_steps=40"], 4),
        (["trainer.max_steps=3"], 1),
        (["trainer.max_steps=5000"], 100),
        (["trainer.max_steps=40", "trainer.val_check_interval=100"], 100),
        (["trainer.max_steps=40", NO_VALIDATION], 100),
        (["trainer.max_steps=40", "model.data.validation_ds.metric.name=rouge"], 7),
        (["trainer.max_steps=40", "model.data.validation_ds.file_names=[many.jsonl]"], 40),
    ],
)
def test_a_short_run_validates_often_unless_that_would_take_most_of_its_time(monkeypatch, settings, interval):
    write_jsonl("many.jsonl", [{"input": "a", "output": "b"}] * 1600)
    model = bare_model("gpt_sft", *nine_steps(), "trainer.val_check_interval=null", *settings)
    monkeypatch.setattr(model.trainer, "_run_stage", lambda: None)
    model.trainer.fit(model)
    assert model.trainer.val_check_interval == interval


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("total", [22_000_000, 135_000_000, 1_000_000_000, 8_000_000_000])
def test_typical_short_runs_get_a_curve(device, total):
    for steps, epochs, tokens, trained in product([9, 20, 60, 300], [1, 3], [500, 30_000], [total, total // 200]):
        costs = Costs.estimate(Parameters(trained, total), tokens, device, steps / epochs / 9, generates=False)
        validations = math.ceil(steps / costs.interval(steps))
        assert (3 if trained == total else 9) <= validations <= 10, (steps, epochs, tokens, trained)


def test_a_resumed_run_keeps_its_interval_until_it_is_extended(run, monkeypatch):
    job = ["trainer.max_steps=4", "trainer.val_check_interval=null"]
    with monkeypatch.context() as other_machine:
        other_machine.setattr(Costs, "interval", lambda *_: 2)
        crash(run, "run", 2, *job)
    run("run", *job)
    run("run", *job, "trainer.max_steps=6")
    assert list(logged("run", "val_loss")) == [0, 2, 4, 5, 6]


def test_a_run_whose_checkpoint_has_no_interval_goes_on_as_it_began(run, monkeypatch, caplog):
    with monkeypatch.context() as older:
        older.setattr("isotron.training.run.interval_state", lambda _: {})
        stop = At(0, lambda: signal.raise_signal(signal.SIGTERM))
        run("run", "trainer.max_steps=3", "trainer.val_check_interval=100", callbacks=[stop])
    run("run", "trainer.max_steps=3", "trainer.val_check_interval=null")
    assert list(logged("run", "val_loss")) == [0, 3]
    assert "Changes to" not in caplog.text


def test_a_run_that_only_got_worse_names_its_starting_weights_as_the_best(capsys):
    job = [*nine_steps(), "trainer.max_steps=2", "trainer.val_check_interval=1", "model.optim.lr=3"]
    job += ["exp_manager.checkpoint_callback_params.save_best_model=true"]
    main(["train", "-cn", "gpt_sft", *QUIET, *job, "exp_manager.explicit_log_dir=run"])
    start, *trained = logged("run", "val_loss").values()
    assert start < min(trained)
    out, err = capsys.readouterr()
    assert re.search(f"best +step 0, val_loss {start:.4f}, the starting weights", out)
    assert "best and last" not in out
    assert "the training loss did not fall either" in err
    assert "best, step 0<" in Path("run/report.html").read_text()


def test_the_start_announces_each_kind_of_weight_once(caplog):
    rows = [{"text": "a" * size, "label": "xy"[size % 2], "weight": size} for size in range(2, 12)]
    job = [f"model.data.train_ds.file_names=[{write_jsonl('rows.jsonl', rows)}]", "model.data.validation_fraction=0.3"]
    with caplog.at_level(logging.INFO, "isotron"):
        train("bert_classify", "run", *job, "model.loss.class_weights={x:2}", "trainer.max_steps=1")
    assert sum("in the field 'weight'" in each for each in caplog.messages) == 1
    assert caplog.messages.count("Class weights: x 2, y 1") == 1


def test_a_resumed_run_that_overfits_tells_its_whole_story(run, capsys):
    write_jsonl("other.jsonl", [{"input": "Count.", "output": "no new TOWER or seven hens"}])
    job = ["model.data.validation_ds.file_names=[other.jsonl]", "model.optim.sched=null", "model.optim.lr=1e-2"]
    job += ["trainer.max_steps=30", "trainer.val_check_interval=5"]
    crash(run, "run", 22, *job)
    command = ["train", "-cn", "gpt_sft", *QUIET, *nine_steps(), *job, "exp_manager.explicit_log_dir=run"]
    main(command)
    out, err = capsys.readouterr()
    losses = logged("run", "val_loss")
    best = min(losses, key=losses.get)
    assert 0 < best < 20
    assert f"{losses[0]:.4f} -> {losses[30]:.4f}  ({losses[best]:.4f} at step {best})" in out
    assert re.search(rf"best +step {best}, val_loss {losses[best]:.4f}, run/checkpoints/step-0+{best}\n", out)
    assert re.search(rf"last +step 30, val_loss {losses[30]:.4f}, run/checkpoints/step-0+30\n", out)
    assert "run/model (the last step)" in out
    assert f"overfitted: val_loss rose from {losses[best]:.4f} at step {best}" in err.splitlines()[-1]

    main([*command, re.search(r"the same command with (\S+)\. ", err)[1]])
    assert "overfitted" not in capsys.readouterr().err
    page = Path("run/report.html").read_text()
    assert f"the weights of step {best}, which the model holds" in page
    assert f"loss {losses[best]:.4f}</span>" in page  # There is one sample.


@pytest.mark.parametrize(
    ("recipe", "names"),
    [
        ("bert_tag", ["val_accuracy", "val_f1", "val_precision", "val_recall"]),
        ("bert_embed", ["val_recall_at_1", "val_recall_at_5", "val_recall_at_10", "val_mrr"]),
        ("gpt_dpo", ["val_rewards_chosen", "val_rewards_rejected", "val_rewards_margin", "val_accuracy"]),
        ("gpt_pretrain", ["val_perplexity"]),
        ("t5_sft", []),
    ],
)
def test_the_summary_has_the_metrics_of_the_task(recipe, names, capsys):
    small = ["trainer.max_steps=1", "trainer.limit_val_batches=1", "model.global_batch_size=2"]
    main(["train", "-cn", recipe, *QUIET, *small, "exp_manager.explicit_log_dir=run"])
    shown = dict(re.findall(r"(val_\w+) +\S+ -> (\S+)", capsys.readouterr().out))
    assert list(shown) == ["val_loss", *names]
    for name, value in shown.items():
        if name == "val_perplexity":
            assert value == f"{math.exp(logged('run', 'val_token_loss')[1]):.1f}"
        else:
            assert value == f"{logged('run', name)[1]:.4f}"
    assert Path("run/report.html").read_text().count('class="origin"') == 2


@pytest.mark.parametrize(
    ("loss", "f1", "lowest"),
    [
        ([2.6, 2.0, 1.8, 1.9, 2.1, 2.4], None, 2),
        ([2.0, 2.1, 2.3, 2.6], None, 0),
        ([2.6, 1.8, 2.6], None, 1),
        ([2.6, 2.0, 1.8, 1.7], None, None),
        ([2.6, 2.0, 1.80, 1.82, 1.83, 1.85], None, None),
        ([2.6, 1.9, 1.8, 1.81, 1.8, 1.95], None, None),
        ([2.6, 1.9, 2.1, 1.8, 2.1, 1.9, 2.0, 2.05], None, None),
        ([0.7, 0.001, 0.002, 0.004, 0.006], None, None),
        ([1.1], None, None),
        ([1.1, 0.30, 0.35, 0.45, 0.55], [0.2, 0.85, 0.87, 0.88, 0.89], None),
        ([1.1, 0.30, 0.35, 0.45, 0.55], [0.2, 0.85, 0.89, 0.88, 0.88], None),
        ([1.1, 0.30, 0.33, 0.36, 0.38], [0.2, 0.88, 0.88, 0.87, 0.87], None),
        ([1.1, 0.30, 0.35, 0.45, 0.55], [0.2, 0.88, 0.86, 0.82, 0.78], 1),
        ([0.70, 0.69, 0.9, 1.5, 2.2], [0.33, 0.35, 0.52, 0.49, 0.50], 1),
    ],
)
def test_overfitting_is_told_from_noise_and_from_a_classifier_that_grows_surer(loss, f1, lowest):
    curves = {"val_loss": dict(enumerate(loss)), "val_samples": {0: 200}}
    assert step_before_decline(curves | ({"val_f1": dict(enumerate(f1))} if f1 else {})) == lowest


def test_noise_around_a_plateau_is_seldom_taken_for_overfitting():
    rng = random.Random(0)
    curves = [{step: 1 + 2 * 0.3**step + rng.gauss(0, 0.03) for step in range(11)} for _ in range(1000)]
    assert sum(step_before_decline({"val_loss": curve}) is not None for curve in curves) < 30
    rising = [{step: loss + 0.08 * max(step - 3, 0) for step, loss in curve.items()} for curve in curves]
    assert sum(step_before_decline({"val_loss": curve}) is not None for curve in rising) > 970


@pytest.mark.parametrize(
    ("predicted", "wanted", "has_collapsed"),
    [
        ([0] * 120, [0, 1, 2, 3] * 30, True),
        ([0] * 116 + [1] * 4, [0, 1, 2, 3] * 30, True),
        ([0] * 200, [0] * 190 + [1] * 10, True),
        ([0] * 193 + [1] * 7, [0] * 190 + [1] * 10, False),
        ([0] * 200, [0] * 198 + [1] * 2, False),
        ([0] * 50, [0] * 50, False),
        ([0, 1] * 60, [0, 1, 2, 3] * 30, False),
    ],
)
def test_a_collapse_is_told_from_unbalanced_labels(predicted, wanted, has_collapsed):
    assert (dominant_answer(predicted, wanted) is not None) == has_collapsed


def test_a_class_that_is_never_predicted_is_named():
    task = SimpleNamespace(chosen_head=SimpleNamespace(labels=list("abcd"), problem_type=None))
    pairs = [(0, 0)] * 9 + [(1, 1), *[(0, 1)] * 4, *[(0, 2)] * 3, (1, 3)]
    warning = missed_classes_warning(task, SimpleNamespace(split="validation", outputs=[torch.tensor(pairs)]))
    assert "the validation labels have: 'c' (3 times). " in warning


def with_constant_head(name, folder, bias):
    job = JOBS[name](folder)
    model = job.model_class.from_pretrained(job.source)
    model.classifier.weight.data.zero_()
    model.classifier.bias.data.copy_(torch.tensor(bias))
    model.save_pretrained(job.source)
    write_jsonl(job.path, job.rows * 3)
    return job


@pytest.mark.parametrize(
    ("name", "bias", "stage", "symptom"),
    [
        ("Classify", [0, 9, 0], "train", "answers 'none' for all 18 validation samples, which is right for 33%"),
        ("Classify", [0, 9, 0], "validate", "answers 'none' for all 18 validation samples"),
        ("Tag", [9, 0, 0, 0], "train", "answers 'O' for all 63 training words"),
        ("MultiLabel", [-9, -9, -9], "train", "answers no label for all 18 training samples"),
        (
            "Regress",
            [2.5],
            "validate",
            "answers about 2.5 for all 18 validation samples, whose labels range from -1.25",
        ),
    ],
)
def test_a_collapsed_model_ends_with_a_warning(tmp_path, capsys, name, bias, stage, symptom):
    job = with_constant_head(name, tmp_path, bias)
    settings = ["trainer.max_steps=3", "model.optim.lr=1e-6", *([NO_VALIDATION] if "training" in symptom else [])]
    capsys.readouterr()
    main([stage, "-cn", job.recipe, *QUIET, *job.overrides, *settings, "exp_manager.explicit_log_dir=run"])
    assert symptom in capsys.readouterr().err.splitlines()[-1]
    assert "has collapsed" in Path("run/report.html").read_text()


def test_a_classifier_that_has_learnt_gets_no_warning(caplog):
    rows = write_jsonl(
        "rows.jsonl", [{"text": letter * size, "label": letter} for size in range(4, 10) for letter in "ab"]
    )
    data = [f"model.data.{split}_ds.file_names=[{rows}]" for split in ("train", "validation")]
    train("bert_classify", "run", *data, "trainer.max_steps=12", "model.optim.lr=3e-3", "trainer.val_check_interval=3")
    assert logged("run", "val_accuracy")[12] == 1
    assert not re.search("collapsed|overfitted|got worse|not written", caplog.text)


@pytest.mark.parametrize("documents", [1, 2])
def test_an_embedding_run_without_any_negative_says_so(caplog, documents):
    rows = [{"query": f"question {number}", "pos_doc": f"answer {number % documents}"} for number in range(4)]
    train("bert_embed", "run", f"model.data.train_ds.file_names=[{write_jsonl('rows.jsonl', rows)}]")
    assert ("No query had a negative" in caplog.text) == (documents == 1)
