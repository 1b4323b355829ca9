"""Generated answers in validation: against transformers at every layout, and their metrics against hand-worked ones."""

import json
from functools import cache, partial
from pathlib import Path

import pytest
import tokenizers
import torch
from transformers import PreTrainedTokenizerFast

import isotron
from isotron import IsotronError
from isotron.commands.launch.jobs import build_model
from isotron.commands.main import main
from isotron.configs.compose import load_recipe
from isotron.configs.job import parse_job
from isotron.data.text.tokenizer import byte_tokenizer
from isotron.generation.sampling import Generation
from isotron.runs.stored_run import write_job
from isotron.tasks.text_metrics import TextMetric
from tests.support import composing, reference
from tests.support.ranks import CP2, DISTRIBUTED, INTERLEAVED, PP2, SP, TP2, run_cases
from tests.support.runs import QUIET, UNEVEN_ROWS, final_weights, logged, on_rows, train, write_jsonl
from tests.support.tasks import EOS, GPT, FlanT5, Neva

NEW_TOKENS = 8
SET = "model.data.validation_ds"
PREDICTING = [f"{SET}.tokens_to_generate={NEW_TOKENS}", f"{SET}.write_predictions_to_file=true"]
LORA = "model.peft.peft_scheme=lora"
LAYOUTS = {
    1: [(name, []) for name in ("llama", "gpt2", "t5", "neva")],
    2: [
        ("llama", ["model.micro_batch_tokens=70"]),
        ("gpt2", [TP2, SP, LORA]),
        ("llama", [CP2]),
        ("gpt2", [PP2, INTERLEAVED]),
        *(("t5", layout) for layout in ([PP2], [TP2, SP])),
        *(("neva", layout) for layout in ([PP2], [CP2])),
    ],
    4: [("neva", [TP2, PP2, SP, INTERLEAVED]), ("llama", [PP2, CP2])],
}
COLOURS = {"sky": "light blue", "grass": "green", "snow": "white", "coal": "very black"}


def lengths(predictions, labels):
    """It depends on the order, and on each sample counting once."""
    pairs = enumerate(zip(predictions, labels, strict=True))
    return {"sum": sum(i * (len(a) + 100 * len(b)) for i, (a, b) in pairs), "count": len(labels)}


def rows_of(folder, split="validation", name="*"):
    (path,) = Path(folder).glob(f"predictions_{split}_{name}_inputs_preds_labels.jsonl")
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def scored(recipe, folder, *overrides, stage="validate"):
    cfg = composing.load_recipe(recipe, [*QUIET, f"exp_manager.explicit_log_dir={folder}", *overrides])
    model = build_model(parse_job(cfg), isotron.build_trainer(cfg))
    (metrics,) = getattr(model.trainer, stage)(model, verbose=False)
    return model, metrics


class GPT2(GPT):
    model_class = None

    def save(self):
        reference.save_tiny_model("gpt2", self.source)
        self.data = on_rows(write_jsonl(self.folder / "rows.jsonl", UNEVEN_ROWS))

    def load(self):
        return reference.load(self.source)


class Talkative:
    """Its answers are printable, and differ with the prompt and the picture."""

    def _save(self, model, std=0.6, **tokens):
        super()._save(model, std, **tokens)
        with torch.no_grad():
            model.lm_head.weight[94:] = 0
        model.save_pretrained(self.source)


class TalkativeT5(Talkative, FlanT5):
    pass


class TalkativeNeva(Talkative, Neva):
    pass


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    kinds = {"llama": GPT, "gpt2": GPT2, "t5": TalkativeT5, "neva": TalkativeNeva}
    return {name: kind(tmp_path_factory.mktemp(name)) for name, kind in kinds.items()}


@cache
def expected_answers(task):
    """transformers' greedy answer and the label, for each sample that has one."""
    tokenizer, model = byte_tokenizer(), task.load()
    encode = tokenizer.text_to_ids

    def answer(input_ids, pixel_values=None):
        pictures = {} if pixel_values is None else {"pixel_values": pixel_values}
        options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "use_cache": False, "eos_token_id": EOS}
        ids = model.generate(input_ids=input_ids, **pictures, **options)[0].tolist()
        new = ids[1 if isinstance(task, FlanT5) else input_ids.shape[1] :]
        return tokenizer.ids_to_text(each for each in new if each != EOS).strip()

    if isinstance(task, Neva):
        chats = [(images, turns) for images, turns in task.chats if len(turns) > 1]
        whole = [(task.inputs(images, turns)[0], turns[-1]) for images, turns in chats]
        prompts = [(each["input_ids"][:, : -len(encode(label)) - 1], each["pixel_values"]) for each, label in whole]
        return [(answer(*prompt), label) for prompt, (_, label) in zip(prompts, whole, strict=True)]
    rows = [row for row in UNEVEN_ROWS if row["output"]]
    if isinstance(task, FlanT5):
        return [(answer(torch.tensor([[*encode(row["input"]), EOS]])), row["output"]) for row in rows]
    # Without a question, the space before the answer is all the prompt that there is.
    return [(answer(torch.tensor([encode(row["input"] or " ")])), row["output"]) for row in rows]


def answers_at(task, folder, *layout):
    settings = [f"{SET}.metric.name={__name__}.lengths", "model.global_batch_size=3", "model.micro_batch_size=1"]
    model, metrics = scored(task.recipe, folder, *task.overrides, *PREDICTING, *settings, *layout)
    sampled = None
    if task.recipe == "gpt_sft":
        options = {"max_length": 4, "use_greedy": False, "compute_logprob": True}
        sampled = [model.generate(["One", "Another"], options | seed) for seed in ({"seed": 3}, {})]
    return metrics, sampled


@pytest.mark.parametrize("ranks", LAYOUTS)
def test_answers_and_metrics_are_transformers_at_every_layout(tasks, tmp_path, ranks):
    cases = {
        number: partial(answers_at, tasks[name], tmp_path / str(number), f"trainer.devices={ranks}", *layout)
        for number, (name, layout) in enumerate(LAYOUTS[ranks])
    }
    results = run_cases(ranks, cases) if ranks > 1 else {number: [case()] for number, case in cases.items()}
    for number, (name, layout) in enumerate(LAYOUTS[ranks]):
        by_rank = results[number]
        expected = expected_answers(tasks[name])
        assert len({answer for answer, _ in expected}) > 1
        assert [(row["pred"], row["label"]) for row in rows_of(tmp_path / str(number))] == expected, (name, layout)
        values = lengths(*zip(*expected, strict=True))
        for metrics, sampled in by_rank:
            assert (metrics["val_lengths_sum"], metrics["val_lengths_count"]) == (values["sum"], metrics["val_samples"])
            for result in sampled or ():
                ids = torch.tensor(result["token_ids"][1])
                log_probs = tasks[name].load()(ids[None]).logits[0, :-1].log_softmax(1)
                reference.assert_close(torch.tensor(result["logprob"][1]), log_probs.gather(1, ids[1:, None])[:, 0])
        if by_rank[0][1] and {TP2, PP2, CP2} & set(layout):  # Without a seed too, a model's ranks draw alike.
            assert len({str(sampled[1]["token_ids"]) for _, sampled in by_rank}) == 1


def runs_with_and_without_answers(folder, *layout):
    rows = on_rows(folder / "rows.jsonl", 3)
    common = [*rows, *layout, "model.num_layers=2", "model.hidden_dropout=0.1", "trainer.val_check_interval=1"]
    common += ["trainer.max_steps=2", "trainer.limit_val_batches=1", "exp_manager.create_checkpoint_callback=false"]
    train("gpt_sft", folder / "with", *common, *PREDICTING, f"{SET}.tokens_to_generate=2")
    train("gpt_sft", folder / "without", *common)


def test_generating_leaves_training_as_it_was(tmp_path):
    layouts = {"sequence": [TP2, SP], "pipeline": [PP2], "context": [CP2, DISTRIBUTED]}
    for name in layouts:
        (tmp_path / name).mkdir()
        write_jsonl(tmp_path / name / "rows.jsonl", UNEVEN_ROWS)
    run = partial(partial, runs_with_and_without_answers)
    results = run_cases(2, {name: run(tmp_path / name, "trainer.devices=2", *each) for name, each in layouts.items()})
    for name in layouts:
        assert results[name] == [None, None]
        assert rows_of(tmp_path / name / "with")
        assert final_weights(tmp_path / name / "with") == final_weights(tmp_path / name / "without")


def test_the_built_in_metrics_give_hand_worked_values():
    predictions = ["the cat sat down", "Yes", "", "blue sky"]
    labels = ["The cat, down!", "Yes", "no", "sky blue"]
    values = {}
    for name in ("exact_string_match", "rouge", "token_f1"):
        values |= TextMetric(name, "")(predictions, labels)
    assert values == pytest.approx(
        {
            "exact_string_match": 1 / 4,
            "rouge": (6 / 7 + 1 + 0 + 1) / 4,
            "rouge2": (2 / 5 + 1 + 0 + 0) / 4,
            "rougeL": (6 / 7 + 1 + 0 + 1 / 2) / 4,
            "token_f1": (4 / 5 + 1 + 0 + 1) / 4,  # Articles do not count.
        }
    )


@pytest.mark.parametrize("is_chat", [False, True])
def test_a_model_that_learns_its_answers_reaches_one_and_the_best_is_kept(is_chat, capsys):
    """A chat in NeMo's markers has no EOS, so its answers must end at the marker."""
    rows = [{"input": thing, "output": colour} for thing, colour in COLOURS.items()]
    if is_chat:
        turns = [(("User", thing), ("Assistant", colour)) for thing, colour in COLOURS.items()]
        rows = [{"conversations": [{"from": who, "value": text} for who, text in each]} for each in turns]
    write_jsonl("rows.jsonl", [row | {"id": number} for number, row in enumerate(rows)])
    settings = [f"model.data.{split}_ds.file_names=rows.jsonl" for split in ("train", "validation")]
    settings += [f"model.data.chat={is_chat}", f"{SET}.metric.name=[exact_string_match,token_f1]"]
    settings += ["model.num_layers=1", "model.optim.lr=0.01", "trainer.max_steps=90", "trainer.val_check_interval=45"]
    saving = "exp_manager.checkpoint_callback_params={monitor:validation_exact_string_match}"
    settings += [saving, f"{SET}.write_predictions_to_file=true", "exp_manager.explicit_log_dir=run"]
    main(["train", "-cn", "gpt_sft", *QUIET, *settings])

    matches = logged("run", "val_exact_string_match")
    assert (matches[0], matches[90], logged("run", "val_token_f1")[90]) == (0, 1, 1)
    assert "val_exact_string_match  0.0000 -> 1.0000" in capsys.readouterr().out
    written = rows_of("run")
    assert [(row["pred"], row["label"]) for row in written] == [(colour, colour) for colour in COLOURS.values()]
    assert [(row["id"], row["line"]) for row in written] == [(0, 1), (1, 2), (2, 3), (3, 4)]
    assert written[0].keys() == {"input", "pred", "label", "file", "line", "id"}
    assert written[0]["input"].endswith("sky\n<extra_id_1>Assistant\n" if is_chat else "sky")
    stored = json.loads(Path("run/checkpoints/step-00000090/checkpoint.json").read_text())
    assert stored["metrics"]["val_exact_string_match"] == 1


def falling(predictions, labels):
    Path("calls").write_text(calls := (Path("calls").read_text() if Path("calls").exists() else "") + "x")
    return -abs(len(calls) - 3)


def test_a_function_of_the_users_is_not_called_by_commands_that_score_nothing():
    settings = [f"{SET}.metric.name={__name__}.falling", "model.num_layers=1"]
    Path("runs/a").mkdir(parents=True)
    write_job(Path("runs/a"), parse_job(load_recipe("gpt_sft", settings)))
    Path("runs/a/.job").touch()
    main(["runs", "runs"])
    for name in ("plan", "check-data"):
        main([name, "--config-path", "runs/a", "--config-name", "config"])
    assert not Path("calls").exists()


def test_a_function_of_the_users_chooses_the_best_checkpoint():
    settings = [f"{SET}.metric.name={__name__}.falling", f"{SET}.tokens_to_generate=1", "trainer.limit_val_batches=1"]
    nemos_name = f"validation_{__name__}.falling"
    settings += [f"exp_manager.checkpoint_callback_params={{monitor:{nemos_name},mode:max}}", "model.num_layers=1"]
    train("gpt_sft", "run", *settings, "trainer.max_steps=4", "trainer.val_check_interval=1")
    assert logged("run", "val_falling") == {0: -2, 1: -1, 2: 0, 3: -1, 4: -2}
    assert sorted(path.name[-1] for path in Path("run/checkpoints").glob("step-*")) == ["2", "4"]


def test_drop_last_several_files_and_the_test_split():
    """Two samples that are alike count as two."""
    write_jsonl("a.jsonl", [{"input": "Q", "output": "好 \u2028\x9b\n!"}] * 3)
    write_jsonl("b.jsonl", [{"input": "Q", "output": str(number)} for number in range(5)])
    keys = f"file_names:[a.jsonl,b.jsonl],metric:{{name:{__name__}.lengths}},tokens_to_generate:2"
    keys += ",write_predictions_to_file:true,output_file_path_prefix:out/predictions"
    settings = [f"model.data.test_ds={{{keys}}}", "model.data.validation_drop_last=true", "model.global_batch_size=2"]
    _, metrics = scored("gpt_sft", "run", *settings, stage="test")
    assert [metrics[f"test_lengths_count{suffix}"] for suffix in ("", "_a", "_b")] == [6, 2, 4]
    assert [row["label"] for row in rows_of("out", "test", "a")] == ["好 \u2028\x9b\n!"] * 2
    assert [row["label"] for row in rows_of("out", "test", "b")] == list("0123")
    assert "好 \\u2028\\u009b" in Path("out/predictions_test_a_inputs_preds_labels.jsonl").read_text("utf-8")


def test_an_answer_ends_where_learned_positions_do_and_a_pairs_label_is_the_chosen_one():
    write_jsonl("rows.jsonl", [{"prompt": "abcdefg", "chosen": "hi", "rejected": "no"}])
    files = [f"{SET}.file_names=rows.jsonl", "model.max_position_embeddings=10"]
    scored("gpt_dpo", "run", *files, *PREDICTING)
    (row,) = rows_of("run")
    assert (row["input"], row["label"]) == ("abcdefg", "hi")
    assert 0 < len(row["pred"]) <= 3


def test_samples_whose_scores_would_mislead_are_named(caplog):
    write_jsonl("rows.jsonl", [{"text": "café"}, {"input": "Hello?", "output": "привет"}])
    scored("gpt_sft", "run", f"{SET}.file_names=rows.jsonl", f"{SET}.metric.name=rouge", *PREDICTING)
    assert "2 of 2 answers had not ended at their limit" in caplog.text
    assert "1 of 2 samples have one token for a prompt, as a text alone has (rows.jsonl:1)" in caplog.text


@pytest.fixture
def knows(monkeypatch):
    """Makes any model with the byte tokenizer give these answers, by the first letter of each prompt."""

    def script(answers):
        tokenizer = byte_tokenizer()
        ids = {tokenizer.text_to_ids(key)[0]: [*tokenizer.text_to_ids(text), EOS] for key, text in answers.items()}

        def choose(self, logits, going):
            return torch.tensor([ids[each.prompt.sample.tokens[0]][len(each.ids)] for each in going])

        monkeypatch.setattr(Generation, "_choose", choose)

    return script


@pytest.mark.parametrize("limit", ["null", 20])
def test_perfect_answers_score_one_at_any_length_also_where_the_label_is_truncated(knows, limit, caplog):
    answers = {"a": "吾輩は猫である。名前はまだ無い。" * 4, "b": "Yes", "c": "?!"}
    knows(answers)
    write_jsonl("rows.jsonl", [{"prompt": key, "completion": text} for key, text in answers.items()])
    keys = f"file_names:[rows.jsonl],metric:{{name:[rouge,token_f1,exact_string_match]}},max_seq_length:{limit}"
    _, metrics = scored("gpt_sft", "run", f"{SET}={{{keys}}}", "model.num_layers=1")
    names = ("rouge", "rouge2", "rougeL", "token_f1", "exact_string_match")
    assert [metrics[f"val_{name}"] for name in names] == [1] * 5
    assert "had not ended" not in caplog.text


@pytest.mark.parametrize("batch_size", [1, 2])
def test_the_default_limit_follows_each_samples_own_label(knows, batch_size, caplog):
    knows({"a": "x" * 300, "b": "y" * 300})
    write_jsonl("rows.jsonl", [{"prompt": "a", "completion": "z"}, {"prompt": "b", "completion": "z" * 9}])
    settings = [f"{SET}.file_names=rows.jsonl", f"{SET}.write_predictions_to_file=true", "model.num_layers=1"]
    scored("gpt_sft", "run", *settings, f"model.global_batch_size={batch_size}", "model.micro_batch_size=1")
    assert [len(row["pred"]) for row in rows_of("run")] == [2 * 2 + 128, 2 * 10 + 128]  # A label ends with EOS.
    assert "2 of 2 answers had not ended at their limit" in caplog.text


def test_a_label_that_the_tokenizer_cannot_spell_is_compared_as_it_was_written():
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<unk>": 0, "</s>": 1, "say": 2, "it": 3}, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>", eos_token="</s>").save_pretrained("words")
    write_jsonl("rows.jsonl", [{"input": "say", "output": "it 日本"}])
    scored("t5_sft", "run", f"{SET}.file_names=rows.jsonl", "model.tokenizer.type=words", *PREDICTING)
    assert [row["label"] for row in rows_of("run")] == ["it 日本"]


def test_keys_that_had_no_effect_are_named_and_leave_an_earlier_run_its_folder():
    short = ["model.num_layers=1", "trainer.limit_val_batches=0", "exp_manager.explicit_log_dir=null"]
    idle = [f"{SET}.tokens_to_generate=32", f"{SET}.output_file_path_prefix=x"]
    train("gpt_sft", "", *short, "trainer.max_steps=1")
    train("gpt_sft", "", *short, *idle, "trainer.max_steps=2")
    (folder,) = Path("isotron_experiments").iterdir()
    assert list(logged(folder, "lr")) == [1, 2]
    note = parse_job(isotron.load_recipe("gpt_sft", idle)).note
    assert note.endswith(f"{SET}.tokens_to_generate, {SET}.output_file_path_prefix.")


def loss(predictions, labels):
    return 0


@pytest.mark.parametrize(
    ("recipe", "overrides", "message"),
    [
        ("gpt_sft", ["rogue"], "metric.name is 'rogue', but should be loss, .*Did you mean rouge"),
        ("gpt_sft", ["nowhere.f1"], "cannot import nowhere.f1.*PYTHONPATH"),
        ("gpt_sft", ["nowhere.__main__.f1"], "but should be loss"),
        ("gpt_sft", ["math.pi"], "should be a function"),
        ("gpt_sft", ["operator.sub"], "operator.sub raised TypeError"),
        ("gpt_sft", ["operator.add"], "should give a number or a dict of numbers"),
        ("gpt_sft", [f"{__name__}.loss"], "would be logged in place of loss"),
        ("gpt_sft", ["rouge", "model.data.answer_only_loss=false"], "only model.data.answer_only_loss=true"),
        ("gpt_kto", ["rouge"], "some of KTO's completions are bad"),
        ("gpt_reward", ["rouge"], "a model with a reward_head generates no text"),
    ],
)
def test_mistakes_are_explained(recipe, overrides, message):
    name, *others = overrides
    with pytest.raises(IsotronError, match=message):
        scored(recipe, "run", f"{SET}.metric.name={name}", f"{SET}.tokens_to_generate=1", *others)


@pytest.mark.parametrize("name", ["llama", "t5", "neva"])
def test_sample_losses_show_each_samples_text(tasks, name):
    task = tasks[name]
    scored(task.recipe, "run", *task.overrides, "write_sample_losses=true", "model.global_batch_size=3")
    rows = [json.loads(line) for line in Path("run/sample_losses.jsonl").read_text("utf-8").splitlines()]
    rows.sort(key=lambda row: row["line"])
    if name == "llama":
        assert [row["text"].strip() for row in rows] == ["{input} {output}".format(**r).strip() for r in UNEVEN_ROWS]
    elif name == "t5":
        expected = [(row["input"] + "<|eos|>", row["output"]) for row in UNEVEN_ROWS]
        assert [(row["source"], row["text"]) for row in rows] == expected
    else:
        assert rows[0]["text"] == f"{task.system}USER: <image>\nWhat? ASSISTANT: A cat.<|eos|>"


@pytest.mark.parametrize("recipe", ["gpt_dpo", "gpt_pretrain", "bert_pretrain", "t5_pretrain"])
def test_sample_losses_have_text_for_pairs_and_corpora(recipe):
    scored(recipe, "run", "write_sample_losses=true", "trainer.limit_val_batches=1")
    row = json.loads(Path("run/sample_losses.jsonl").read_text("utf-8").splitlines()[0])
    assert len(row["text"]) > 5
    assert "[MASK]" not in row["text"]
    assert row.keys() & {"rejected", "source"} == {"gpt_dpo": {"rejected"}, "t5_pretrain": {"source"}}.get(
        recipe, set()
    )
