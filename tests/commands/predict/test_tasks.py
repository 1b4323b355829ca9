"""Each head's predictions equal those of transformers, which gets one record at a time."""

import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image

from isotron.commands.main import main
from isotron.data.text.tokenizer import byte_tokenizer
from isotron.models import MegatronBertModel, MegatronGPTModel, MegatronNevaModel
from tests.support import reference
from tests.support.bert_tasks import VOCABULARY
from tests.support.predicting import PETS, TEXTS, outputs_of, predict, predictions, save_encoder
from tests.support.pretend_gpu import pretend_gpu
from tests.support.runs import only_on_cpu
from tests.support.shown import assistant, user
from tests.support.tasks import EOS, TASKS

ROWS = [{"text": text} for text in TEXTS]
CLASSIFIER = transformers.BertForSequenceClassification
TAGS = ["O", "B-PET", "I-PET", "B-PLACE"]
encode, decode = byte_tokenizer().text_to_ids, byte_tokenizer().ids_to_text


def close_to(values):
    return pytest.approx(torch.as_tensor(values).detach().tolist(), abs=2e-5)


def test_a_classifier_gives_labels_and_probabilities_and_counts_truncated_texts(classifier, capsys):
    model = reference.load(classifier, CLASSIFIER)
    for length, too_long in ((24, [3]), (8, [1, 3])):
        rows = predict(classifier, ROWS, "--probabilities", *["--max-seq-length", length] * (length == 8))
        for row in rows:
            probs = outputs_of(model, row["text"], max_length=length).logits[0].softmax(0)
            assert row["prediction"] == PETS[int(probs.argmax())]
            assert row["prediction_probability"] == close_to(probs.max())
            assert [row["prediction_probabilities"][name] for name in PETS.values()] == close_to(probs)
        assert [number for number, row in enumerate(rows) if row.get("prediction_truncated")] == too_long
        assert f"{len(too_long)} of 5 rows were truncated" in capsys.readouterr().err


def test_several_labels_and_several_numbers():
    for problem_type in ("multi_label_classification", "regression"):
        folder = save_encoder(Path(problem_type), id2label=PETS, problem_type=problem_type)
        model = reference.load(folder, CLASSIFIER)
        for row in predict(folder, ROWS):
            logits = outputs_of(model, row["text"]).logits[0]
            if problem_type == "regression":
                assert row["prediction"] == close_to(logits)
            else:
                assert row["prediction"] == [name for number, name in PETS.items() if logits[number] > 0]
                assert row["prediction_probability"] == close_to(logits[logits > 0].sigmoid())


def test_a_reranker_scores_a_pair_or_each_of_a_list_of_documents():
    folder = save_encoder(Path("model"), num_labels=1, problem_type="multi_label_classification")
    model = reference.load(folder, CLASSIFIER)
    scores = [outputs_of(model, "dog?", text).logits.sigmoid().item() for text in TEXTS]
    rows = [{"query": "dog?", "passage": TEXTS[1]}, {"query": "dog?", "documents": TEXTS, "labels": [1] * 5}]
    assert predictions(folder, rows) == [close_to(scores[1]), close_to(scores)]


def test_a_tagger_gives_tags_for_words_and_spans_for_a_text_in_any_file():
    folder = save_encoder(Path("model"), transformers.BertForTokenClassification, id2label=dict(enumerate(TAGS)))
    model = reference.load(folder, transformers.BertForTokenClassification)
    words = [*"abcdefghijklmnop", "the", "cat", "dog", "."]  # Each is one token.
    probs, outputs = outputs_of(model, words, is_split_into_words=True).logits[0, 1:-1].softmax(1).max(1)
    tags = [TAGS[output] for output in outputs]
    runs = []
    for place, tag in enumerate(tags):
        if tag == "I-PET" and place and tags[place - 1].endswith("PET"):
            runs[-1][1] += 1
        elif tag != "O":
            runs.append([place, place + 1, tag[2:]])
    assert len(runs) > 1
    assert any(end - start > 1 for start, end, _ in runs)

    text = "  ".join(words)
    listed, raw, exported = predict(folder, [{"tokens": words}, {"text": text}, {"data": {"text": text}}])
    assert listed["prediction"] == tags
    assert [[each["start"], each["end"], each["label"]] for each in listed["prediction_entities"]] == runs
    assert exported["prediction"] == raw["prediction"]
    for span, (start, end, label) in zip(raw["prediction"], runs, strict=True):
        assert text[span["start"] : span["end"]] == span["text"] == "  ".join(words[start:end])
        assert (span["label"], span["probability"]) == (label, close_to(probs[start:end].mean()))

    Path("tagged.txt").write_text("".join(f"{word} O\n" for word in words) + "\na O\n")
    Path("bare.conll").write_text("\n".join(words) + "\n\na\n")
    Path("lists.csv").write_text(f'tokens\n"{words}"\n"[\'a\']"\n')
    Path("words.csv").write_text("word,tag\n" + "".join(f"{word},O\n" for word in words) + ",\na,O\n")
    for name in ("tagged.txt", "bare.conll", "lists.csv", "words.csv"):
        first, second = predictions(folder, name)
        assert (first, len(second)) == (tags, 1)
    Path("lines.txt").write_text(f"{text}\n{text}\n")
    assert predictions(folder, "lines.txt") == [[pytest.approx(span, abs=2e-5) for span in raw["prediction"]]] * 2


def test_an_embedder_takes_the_prompt_of_the_columns_role_unless_an_option_names_one():
    base = save_encoder(Path("base"), transformers.BertModel)
    keys = {"task": "embed", "prompts": {"query": "q? ", "passage": "the doc. "}}
    MegatronBertModel.restore_from(base, keys).save_to("model")
    model = reference.load(base, transformers.BertModel)

    def embedded(text):
        return close_to(torch.nn.functional.normalize(outputs_of(model, text).last_hidden_state.mean(1))[0])

    rows = [{"text": "a cat"}, {"query": "a cat"}, {"passage": "a cat"}]
    assert predictions("model", rows) == [embedded(prompt + "a cat") for prompt in ("", "q? ", "the doc. ")]
    assert predictions("model", rows, "--prompt-name", "document") == [embedded("the doc. a cat")] * 3
    assert predictions("model", rows[1:2], "--prompt", "dog ") == [embedded("dog a cat")]
    assert predictions(base, rows[:1]) == [embedded("a cat")]


def test_a_pretrained_encoder_fills_masks_or_embeds_on_request():
    folder = save_encoder(Path("model"), transformers.BertForMaskedLM)
    model = reference.load(folder, transformers.BertForMaskedLM)
    filled, unmasked = predict(folder, [{"text": "the [MASK] dog [MASK]"}, {"text": "the cat"}])
    probs, tokens = outputs_of(model, filled["text"]).logits[0, [2, 4]].softmax(1).max(1)
    assert filled["prediction"] == [VOCABULARY[token] for token in tokens]
    assert filled["prediction_probability"] == close_to(probs)
    assert unmasked["prediction_error"] == "the field 'text' has no [MASK] to fill."
    mean = outputs_of(model.bert, "the cat").last_hidden_state[0].mean(0)
    assert predictions(folder, ROWS[:1], "--task", "embed") == [close_to(mean / mean.norm())]


def answer_of(model, ids, count):
    answer = model.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False, use_cache=False)[0].tolist()
    answer = answer[1:] if model.config.is_encoder_decoder else answer[len(ids) :]
    return decode([token for token in answer if token != EOS]).removeprefix(" ")


def test_a_gpt_never_sees_the_records_answer_and_a_prompt_that_cannot_fit_fails_alone(gpt, capsys):
    model = reference.load(gpt)
    cases = [
        ({"prompt": "Once upon", "completion": " a time"}, "Once upon"),
        ({"input": "Name a colour.", "output": "Red", "label": "easy"}, "Name a colour."),
        ({"messages": [user("Hi"), assistant("Hello")]}, "<user>Hi<|eos|><assistant>"),
        ({"prompt": "Why?", "chosen": " So.", "rejected": " No."}, "Why?"),
        ({"text": "x" * 62}, "x" * 62),
    ]
    *rows, too_long, empty = predict(
        gpt, [*(row for row, _ in cases), {"text": "x" * 64}, {"prompt": " "}], "--max-length", 4
    )
    prompts = [encode(prompt) for _, prompt in cases]
    assert [row["prediction"] for row in rows] == [answer_of(model, ids, min(4, 64 - len(ids))) for ids in prompts]
    assert rows[0]["prediction_cut"] == "length"
    assert "its prompt has 64 tokens, but the model has 64 positions" in too_long["prediction_error"]
    assert empty["prediction_error"] == "the field 'prompt' is empty."
    assert "2 of 7 rows have no prediction" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "prompt"),
    [
        (["--prompt-template", "Q: {ask} A: {reply}"], "Q: Why? A:"),
        (["--prompt-template", "Q: {ask} A:"], "Q: Why? A:"),
        (["--prompt-template", "Answer: {ask}"], "Answer: Why?"),
        (["--text-key", "ask", "--chat"], "<user>Why?<|eos|><assistant>"),
    ],
)
def test_options_lay_out_a_prompt(gpt, options, prompt):
    expected = answer_of(reference.load(gpt), encode(prompt), 4)
    assert predictions(gpt, [{"ask": "Why?", "reply": "So."}], "--max-length", 4, *options) == [expected]


def test_empty_answers_are_counted_and_a_minimum_length_forbids_them(gpt, capsys):
    model = reference.load(gpt)
    with torch.no_grad():  # EOS is always the likeliest token.
        model.transformer.ln_f.weight.zero_()
        model.transformer.ln_f.bias.fill_(1)
        model.lm_head.weight[[*encode("x"), EOS]] = torch.tensor([[9.0], [10.0]]).to(model.dtype)
    model.save_pretrained(shutil.copytree(gpt, "silent"))
    assert predictions("silent", ROWS[:2]) == ["", ""]
    assert re.search(r"2 of 2 answers are empty, first at in\.jsonl:1.*--min-length", capsys.readouterr().err)
    assert predictions("silent", ROWS[:2], "--min-length=2") == ["xx", "xx"]
    assert "empty" not in capsys.readouterr().err
    main(["generate", "silent", "Hi"])
    assert re.search("The answer was empty.*--min-length", capsys.readouterr().err)


def test_a_sampled_answer_depends_on_the_seed_and_the_rows_place_and_not_on_the_batch(gpt):
    expected = MegatronGPTModel.restore_from(gpt).generate(["Hi"] * 5, {"max_length": 4, "top_k": 9, "seed": 3})
    answers = predictions(gpt, [{"text": "Hi"}] * 5, "--max-length=4", "--top-k=9", "--seed=3", "--batch-size=1")
    assert answers == [text.removeprefix(" ") for text in expected["completions"]]
    assert len(set(answers)) > 1


def test_t5_truncates_a_long_source():
    task = TASKS["flan-t5"](Path("t5"))
    rows = predict(task.source, [{"input": "Short", "output": "Yes"}, ROWS[3]], "--max-length=4", "--max-seq-length=9")
    expected = [answer_of(task.load(), [*encode(text)[:8], EOS], 4) for text in ("Short", TEXTS[3])]
    assert [row["prediction"] for row in rows] == expected
    assert ["prediction_truncated" in row for row in rows] == [False, True]


def test_neva_finds_images_beside_the_input_and_a_missing_one_fails_alone():
    task = TASKS["neva"](Path("neva"))
    Path("neva/asked.csv").write_text("question,image\nWhat?,0.png\nWhat?,gone.png\nWhat?,1.png\n")
    first, gone, second = predict(task.source, "neva/asked.csv", "--max-length=3")
    asked = [{"prompt": "What?", "image": Image.open(f"neva/{number}.png")} for number in (0, 1)]
    expected = MegatronNevaModel.restore_from(task.source).generate(asked, {"max_length": 3})
    assert [row["prediction"].strip() for row in (first, second)] == [each["clean_response"] for each in expected]
    assert gone["prediction_error"] == "the image neva/gone.png does not exist. Check --image-folder."


def test_a_language_model_gives_its_loss_on_request(gpt):
    rows = [{"input": "Count.", "output": "one two three", "weight": 3}, {"input": "?", "output": "!"}]
    losses = reference.answer_losses(reference.load(gpt), gpt, rows, eos=True)
    *scores, unanswered = predictions(gpt, [*rows, {"input": "Hm."}], "--task", "score")
    assert (scores, unanswered) == (close_to([each.mean().item() for each in losses]), None)


def test_a_reward_model_scores_an_answer_or_both_sides_of_a_pair():
    options = reference.LLAMA_LIKE | {"num_labels": 1, "num_hidden_layers": 1}
    model_class = transformers.AutoModelForSequenceClassification
    folder = reference.save_random_model("llama", Path("model"), options, model_class)
    model = reference.load(folder, model_class)
    good, bad = (close_to(model(torch.tensor([[*encode(text), EOS]])).logits[0, 0]) for text in ("Hi. Yes", "Hi. No"))
    one, pair = predict(
        folder, [{"prompt": "Hi.", "completion": " No"}, {"prompt": "Hi.", "chosen": " Yes", "rejected": " No"}]
    )
    assert (one["prediction"], pair["prediction"], pair["prediction_rejected"]) == (bad, good, bad)


@only_on_cpu
def test_a_gpu_is_used_by_default(classifier, capsys):
    expected = [row["prediction_probability"] for row in predict(classifier, ROWS)]
    with pretend_gpu() as record:
        rows = predict(classifier, ROWS)
        with pytest.raises(SystemExit, match="--devices is 9, but this machine has 8 GPUs"):
            predict(classifier, ROWS, "--devices", 9)
    assert "on cuda:0" in capsys.readouterr().err
    assert record.operators
    assert not record.faults
    assert [row["prediction_probability"] for row in rows] == close_to(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--temperature", 2], "task is classify, and it has no use for --temperature"),
        (["--task", "tag"], "has no head for that. Choose classify or embed"),
        (["--max-seq-length", 99], "--max-seq-length is 99, but the model has 24 positions"),
        (["--text-key", "body"], r"no column 'body'\. It has: 'text'\.\nName the column to use in --text-key"),
        (["--text-pair-key", "b"], "Name the column to use in --text-pair-key"),
    ],
)
def test_options_that_do_not_fit_are_refused_and_leave_nothing_behind(classifier, options, message):
    with pytest.raises(SystemExit, match=message):
        predict(classifier, ROWS, *options)
    assert [path.name for path in Path().iterdir()] == ["in.jsonl"]
