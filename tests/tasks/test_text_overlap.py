"""The built-in metrics: the usual values for English, and true ones for every other script."""

import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torchmetrics.functional.text import rouge_score, squad

from isotron.tasks.text_metrics import exact_string_match, rouge, token_f1

WORDS = [
    "The",
    "a",
    "an",
    "cat",
    "Cat,",
    "sat",
    "don't",
    "isn\u2019t",
    "e-mail",
    "3.14",
    "x_1",
    "\u201cso\u201d",
    "—",
    "$5",
]
ENGLISH = st.lists(st.sampled_from(WORDS), max_size=90).map(" ".join)


def scores(answer, label):
    return exact_string_match(answer, label) | rouge(answer, label) | token_f1(answer, label)


@given(ENGLISH, ENGLISH.map(lambda text: f"{text} dogs bark"))
def test_english_scores_equal_torchmetrics(answer, label):
    theirs = rouge_score(answer, label, rouge_keys=("rouge1", "rouge2", "rougeL"))
    f1 = squad({"id": "0", "prediction_text": answer}, {"id": "0", "answers": {"text": [label]}})["f1"] / 100
    expected = [*(theirs[f"rouge{n}_fmeasure"].item() for n in "12L"), f1.item()]
    assert [*rouge(answer, label).values(), token_f1(answer, label)["token_f1"]] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("label", "wrong"),
    [
        ("Yes", "No"),
        ("A", "the"),
        ("A", ""),
        ("?!", "..."),
        ("👍", "👎"),
        ("", "Something"),
        ("東京", "大阪"),
        ("猫", "犬"),
        ("สวัสดี", "ลาก่อน"),
        ("दिन", "दान"),  # They differ only in a vowel sign.
        ("Привет, мир", "До свидания"),
        ("مرحبا بالعالم", "مع السلامة"),
        ("안녕하세요 세계", "잘 가요"),
        ("été", "ôta"),
        pytest.param("word " * 9000, "other " * 9000, id="long"),
    ],
)
def test_a_perfect_answer_scores_one_and_an_unrelated_one_zero(label, wrong):
    assert set(scores(label, label).values()) == {1}
    assert set(scores(unicodedata.normalize("NFD", label), label).values()) == {1}
    assert set(scores(wrong, label).values()) == {0}


@given(st.text())
def test_any_text_is_a_perfect_answer_to_itself(text):
    assert set(scores(text, text).values()) == {1}


@pytest.mark.parametrize(
    ("answer", "label", "words", "bigrams", "subsequence"),
    [
        ("我喜欢狗。", "我喜欢猫", 3 / 4, 2 / 3, 3 / 4),
        ("GPU很快", "很快的GPU", 6 / 7, 2 / 5, 4 / 7),
        ("กินข้าว", "กินน้ำ", 4 / 9, 2 / 7, 4 / 9),  # A vowel or tone mark stays with its consonant.
        ("यह किताब है।", "यह कुतुब है", 2 / 3, 0, 2 / 3),
        ("МИР велик", "велик мир", 1, 0, 1 / 2),
    ],
)
def test_a_partly_right_answer_gets_its_share(answer, label, words, bigrams, subsequence):
    expected = {"exact_string_match": 0, "rouge": words, "rouge2": bigrams, "rougeL": subsequence, "token_f1": words}
    assert scores(answer, label) == pytest.approx(expected)
