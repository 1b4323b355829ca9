"""report.html has the right results at every layout, keeps users' text as text, and never costs a run its model."""

import math
import os
import random
import re
import signal
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock
from xml.etree import ElementTree

import pytest
import torch
from lightning.pytorch import Callback

import isotron
from isotron.commands.launch.jobs import build_model
from isotron.configs.job import parse_job
from isotron.runs.stored_run import read_metrics
from isotron.training.runtime import Runtime
from isotron.training.story import story
from isotron.training.story.charts import charts
from isotron.training.story.classes import class_results
from isotron.training.story.final_scores import score_final_model
from isotron.training.story.history import curves_of
from tests.support.bert_tasks import JOBS
from tests.support.composing import load_recipe
from tests.support.resuming import At
from tests.support.runs import QUIET, final_weights, logged, train, write_jsonl

UNVALIDATED = ["trainer.max_steps=1", "trainer.limit_val_batches=0", "model.global_batch_size=4"]
"""Without validation, a classifier's final model is scored on training samples."""


class Page(HTMLParser):
    """A report as a tree, parsed as a browser would parse it."""

    def __init__(self, path):
        super().__init__()
        self._builder = ElementTree.TreeBuilder()
        self.source = Path(path).read_text("utf-8")
        self.feed(self.source)
        self.root = self._builder.close()

    def handle_starttag(self, tag, attributes):
        self._builder.start(tag, dict(attributes))
        if tag in ("meta", "br"):
            self._builder.end(tag)

    def handle_endtag(self, tag):
        self._builder.end(tag)

    def handle_data(self, data):
        self._builder.data(data)

    def rows(self, table):
        """Map the first cell of each row to the others."""
        (found,) = (each for each in self.root.iter("table") if each.get("class").startswith(table))
        return {text_of(first): list(map(text_of, rest)) for first, *rest in found.iter("tr")}

    def confusions(self):
        (_, names), *rows = self.rows("matrix").items()
        return +Counter({(own, name): int(n) for own, row in rows for name, n in zip(names, row, strict=True)})

    def quotes(self):
        """List each sample's origin, loss and texts."""
        return [
            (text_of(each[0][0]), float(text_of(each[0][1]).split()[1]), list(map(text_of, each.iter("dd"))))
            for each in self.root.iter("li")
        ]


def text_of(element):
    return "".join(element.itertext()).strip()


def score(recipe, *overrides):
    cfg = load_recipe(recipe, [*QUIET, "exp_manager.explicit_log_dir=scored", *overrides])
    trainer = isotron.build_trainer(cfg)
    trainer.validate(build_model(parse_job(cfg), trainer), verbose=False)


@pytest.mark.parametrize("split", [None, "tensor_model", "pipeline_model", "context"])
def test_a_classifiers_report_agrees_with_transformers_at_every_layout(on_ranks, tmp_path, split):
    job = JOBS["Classify"](tmp_path)
    layout = ["trainer.devices=2", *([f"model.{split}_parallel_size=2"] if split else [])]
    on_ranks(2, score, job.recipe, *job.overrides, "model.global_batch_size=4", *layout)
    page, names = Page("scored/report.html"), job.config["id2label"]
    expected = []
    for row, output in zip(job.valid_rows, job.outputs(job.load()), strict=True):
        texts = [row[key] for key in ("text", "text_pair", "label") if key in row]
        loss = pytest.approx(output.loss.item(), abs=1e-4)
        expected.append((f"{job.path}:{job.rows.index(row) + 1}", loss, [*texts, names[int(output.logits.argmax())]]))
    assert page.quotes() == sorted(expected, key=lambda each: -each[1].expected)
    assert page.confusions() == Counter(tuple(texts[-2:]) for _, _, texts in expected)


def test_a_taggers_report_has_each_word_and_each_type(tmp_path):
    job = JOBS["Tag"](tmp_path)
    score(job.recipe, *job.overrides)
    page, names = Page("scored/report.html"), job.config["id2label"]
    sentences = [zip(tags.tolist(), logits.argmax(1).tolist(), strict=True) for logits, tags in job.outputs(job.load())]
    pairs = [(names[wanted], names[predicted]) for sentence in sentences for wanted, predicted in sentence]
    assert page.confusions() == Counter((wanted.split("-")[-1], given.split("-")[-1]) for wanted, given in pairs)
    assert {name: row[3] for name, row in page.rows("results").items()} == {
        "Entity type": "Support", "PET": "6", "PLACE": "2"
    }  # fmt: skip
    words = [word for each in page.root.iter("p") if each.get("class") == "words" for word in each]
    wrong = [tuple(map(text_of, word[1:])) for word in words if word.get("class") == "mistaken"]
    assert Counter(wrong) == Counter(pair for pair in pairs if pair[0] != pair[1])
    assert "this sentence about tom is cut off in rome" in " ".join(text_of(word[0]) for word in words)


def test_a_multi_label_report_counts_each_label(tmp_path):
    job = JOBS["MultiLabel"](tmp_path)
    score(job.recipe, *job.overrides)
    rows, outputs = Page("scored/report.html").rows("results"), job.outputs(job.load())
    for index, name in job.config["id2label"].items():
        pairs = zip(job.valid_rows, outputs, strict=True)
        cases = Counter((name in row["label"], bool(output.logits[0, index] > 0)) for row, output in pairs)
        assert list(map(int, rows[name][3:])) == [
            cases[True, True] + cases[True, False], cases[True, False], cases[False, True]
        ]  # fmt: skip


def test_a_matrix_of_many_classes_shows_the_most_confused_and_loses_no_sample():
    task = SimpleNamespace(chosen_head=SimpleNamespace(labels=tuple(map(str, range(150))), problem_type=None))
    pairs = [(each, each) for each in range(150)] * 3 + [((each + 7) % 150, each) for each in range(150)]
    results = class_results(task, torch.tensor([*pairs, *[(9, 140)] * 5]).split(1))
    names, counts, left_out = results.matrix()
    assert (len(names), left_out, len(results.classes)) == (16, 134, 150)
    assert counts[names.index("140")][names.index("9")] == 5
    assert list(map(sum, counts)) == [9 if name == "140" else 4 for name in names]
    assert results.usual_mistakes()["140"] == "9"


def test_generated_answers_stand_beside_their_labels(run):
    run(
        "run",
        "trainer.max_steps=1",
        "model.data.validation_ds.write_predictions_to_file=true",
        "model.data.validation_ds.tokens_to_generate=3",
    )
    quotes = {origin: texts for origin, _, texts in Page("run/report.html").quotes()}
    assert len(quotes) == 5  # Two rows are fully masked.
    assert quotes["rows.jsonl:1"][:2] == ["Name a colour.", "Red"]
    assert len(quotes["rows.jsonl:1"]) == 3


@pytest.mark.parametrize(
    ("recipe", "row", "texts"),
    [
        ("gpt_dpo", {"chosen": "Yes", "rejected": "No"}, {"chosen": "Yes<|eos|>", "rejected": "No<|eos|>"}),
        ("gpt_reward", {"chosen": "Yes", "rejected": "No"}, {"chosen": "Yes<|eos|>", "rejected": "No<|eos|>"}),
        ("gpt_kto", {"completion": "No", "label": False}, {"bad answer": "No<|eos|>"}),
    ],
)
def test_a_preference_is_quoted_with_what_was_preferred(recipe, row, texts):
    rows = write_jsonl("rows.jsonl", [{"prompt": "Well?", **row}] * 2)
    score(recipe, f"model.data.validation_ds.file_names=[{rows}]")
    quote = next(Page("scored/report.html").root.iter("li"))
    shown = dict(zip(map(text_of, quote.iter("dt")), map(text_of, quote.iter("dd")), strict=True))
    assert shown == {"prompt": "Well?", **texts}


def test_users_text_stays_text_and_secrets_stay_out(monkeypatch, caplog):
    secret = "hf_S3cr3tT0k3nThatMustNeverBeShown"
    monkeypatch.setenv("HF_TOKEN", secret)
    isotron.redaction.conceal_environment()
    attack = "</script></style><img src=x onerror=alert(1)>\"'{{7*7}}\x1b[31m\u202e"
    texts = [attack, f"{'a ' * 220}{secret} {'b ' * 5000}", f"my token is {secret}"]
    rows = [{"text": text, "label": label} for text in texts for label in (attack, "<b>" + "x" * 500)] * 2
    name = write_jsonl(os.fsdecode(b"<svg onload=alert(2)>\xff.jsonl"), rows)
    cfg = load_recipe("bert_classify", [*QUIET, "trainer.max_steps=1", "exp_manager.explicit_log_dir=run"])
    cfg.model.data.train_ds.file_names = cfg.model.data.validation_ds.file_names = [name]
    cfg.exp_manager.name = "<iframe>"
    cfg.exp_manager.wandb_logger_kwargs = {"api_key": "typed-0ut-k3y-123456"}
    trainer = isotron.build_trainer(cfg)
    trainer.fit(build_model(parse_job(cfg), trainer))

    page = Page("run/report.html")
    elements = list(page.root.iter())
    assert not {each.tag for each in elements} & {"script", "img", "iframe", "link", "a"}
    assert not [key for each in elements for key in each.attrib if re.match("on|src|href", key)]
    assert "default-src 'none'" in page.root.find("head/meta[@http-equiv]").get("content")
    shown = attack.replace("\x1b", r"\x1b").replace("\u202e", r"\u202e")
    assert shown in [texts[0] for _, _, texts in page.quotes()]
    assert all(origin.startswith(r"<svg onload=alert(2)>\udcff.jsonl:") for origin, _, _ in page.quotes())
    assert "my token is <hidden>" in text_of(page.root)
    assert "has collapsed" in caplog.text
    assert not re.search("[\x1b\u202e\udcff]|hf_S3|typed-0ut", page.source + "".join(caplog.messages))
    assert len(page.source) < 60_000


def test_a_stopped_run_has_a_report_which_later_stages_leave_alone(run):
    run("run", callbacks=[At(2, lambda: signal.raise_signal(signal.SIGTERM))])
    assert re.search("Stopped at step 3 of 9.*with the weights of step 2\\.", Page("run/report.html").source, re.DOTALL)
    model = run("run")
    finished = Page("run/report.html")
    assert "Finished at step 9" in finished.source
    dots = [text_of(each) for each in finished.root.iter("circle")]
    assert dots == [f"step {step}: {loss:.5g}" for step, loss in logged("run", "val_loss").items()]
    model.trainer.validate(model, verbose=False)
    assert Page("run/report.html").source == finished.source
    assert Page("run/report-validation.html").quotes() == finished.quotes()


def test_a_failed_report_costs_nothing_and_is_made_up(run, monkeypatch, caplog):
    with monkeypatch.context() as broken:
        broken.setattr(story, "quotes", lambda *_: 1 / 0)
        run("run", "trainer.max_steps=2")
    assert "run/report.html was not written: division by zero" in caplog.text
    weights = final_weights("run")
    run("run", "trainer.max_steps=2")
    assert len(Page("run/report.html").quotes()) == 5
    assert final_weights("run") == weights

    Path("run/report.html").write_text("The user's own.")
    run("run", "trainer.max_steps=3")
    assert Path("run/report.html").read_text() == "The user's own."
    assert "not one of Isotron's" in caplog.text


class AtTheEnd(Callback):
    def __init__(self, action):
        self.action = action

    def on_train_end(self, trainer, pl_module):
        self.action(trainer)


def classify_until_a_signal_to_the_last_rank():
    def stop(trainer):
        if trainer.global_rank == 1:
            signal.raise_signal(signal.SIGTERM)

    train("bert_classify", "run", *UNVALIDATED, "trainer.devices=2", callbacks=[AtTheEnd(stop)])


def test_a_signal_to_one_rank_puts_off_the_report_and_keeps_the_model(on_ranks):
    on_ranks(2, classify_until_a_signal_to_the_last_rank)
    assert not Path("run/report.html").exists()
    weights = final_weights("run")
    train("bert_classify", "run", *UNVALIDATED)
    assert "training samples" in Page("run/report.html").source
    assert final_weights("run") == weights


def test_running_out_of_memory_in_the_final_scoring_is_only_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(Runtime, "evaluate", Mock(side_effect=MemoryError("no room")))
    train("bert_classify", "run", *UNVALIDATED)
    assert "report.html was not written: no room" in caplog.text
    assert final_weights("run")


def test_the_final_scoring_leaves_no_trace(monkeypatch):
    def state(runtime):
        network = runtime.network
        tensors = [torch.get_rng_state(), *network.parameters()]
        counters = runtime.trainer.global_step, dict(runtime.trainer.callback_metrics), read_metrics(Path("run"))
        modes = [each.training for each in network.modules()]
        return [each.tolist() for each in tensors], counters, modes, random.getstate()

    def watched(runtime, *arguments):
        before = state(runtime)
        scored = score_final_model(runtime, *arguments)
        results.append((scored.split, state(runtime) == before))
        return scored

    results = []
    monkeypatch.setattr(story, "score_final_model", watched)
    train("bert_classify", "run", *UNVALIDATED)
    assert results == [("training", True)]


def test_a_chart_of_a_million_steps_is_small_and_keeps_its_spike():
    loss = dict.fromkeys(range(1, 1_000_001), 2.0) | {600_000: 10.0}
    (chart,) = charts({"reduced_train_loss": loss}, [], 250_000)
    (line,) = chart.lines
    assert len(line.points + line.band) < 10_000
    x, y = min((tuple(map(float, point.split(","))) for point in line.band.split()), key=lambda point: point[1])
    assert x == pytest.approx(60, abs=0.5)
    assert y == {tick.label: tick.position for tick in chart.y_ticks}["10"]
    assert chart.best.position == 25


@pytest.mark.parametrize(
    "values", [[0.0], [3.5], [1e-320] * 2, [-1e308, 1e308], [1e-9, 1e-9, 1e9], [math.nan, 1, math.inf, 1 + 1e-15]]
)
def test_any_values_stay_inside_their_chart(values):
    (chart,) = charts(curves_of({"global_step": step, "val_loss": each} for step, each in enumerate(values)), [], None)
    dots = chart.lines[0].dots
    assert len(dots) == sum(map(math.isfinite, values))
    assert all(0 <= each <= 100 for dot in dots for each in (dot.x, dot.y))
    assert 2 <= len({tick.label for tick in chart.y_ticks}) == len(chart.y_ticks) <= 8
