"""Lists in a table's cells, as JSON, Python, NumPy, pandas and datasets write them."""

import json

import numpy as np
import pytest

from isotron.data.records.record import BadRecordError, Cell, as_json, as_list, as_numbers, as_texts

WRITERS = {
    "json": json.dumps,
    "python": str,
    "tuple": lambda items: str(tuple(items)),
    "numpy": lambda items: str(np.array(items)),
    "numpy objects": lambda items: str(np.array(items, object)),
    "numpy repr": lambda items: repr(np.array(items)),
    "numpy scalars": lambda items: str(list(np.array(items))),
}
TEXTS = ["it's", 'a "b", c', "both ' and \"", "line\nbreak\\", "[1 2]", "...", "", "dtype=x", "北京 😀\xa0", "x " * 60]


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
@pytest.mark.parametrize(
    "items", [[], ["a"], TEXTS, [3], list(range(-100, 60)), [0.0, 1.0], [1e-9, 2.5], [True, False]], ids=len
)
def test_a_printed_list_is_read_back(write, items):
    assert as_json(as_list(Cell(write(items)), "it"), "it") == items


@pytest.mark.parametrize(
    ("cell", "items"),
    [
        ("[ 1. nan]", [1.0, None]),
        ("['a', None, nan, <NA>]", ["a", None, None, None]),
        ("{'a', 'b'}", ["a", "b"]),
        ("set()", []),
        (
            "[{'text': 'a', 'ids': array([1, 2], dtype=int32)}\n {'text': 'b', 'ids': {}}]",
            [{"text": "a", "ids": [1, 2]}, {"text": "b", "ids": {}}],
        ),
    ],
)
def test_gaps_sets_and_nested_values(cell, items):
    assert as_json(as_list(Cell(cell), "it"), "it") == items


@pytest.mark.parametrize("text", ["[deleted]", "[1] Smith", "(1)", "[...]", "[2020-01-02]", "{'a': 1}", "[" * 5000])
def test_other_text_stays_text(text):
    assert as_list(Cell(text), "it") == text


@pytest.mark.parametrize("text", ["[1]", "[1, 2]", "[1 ... 9]", "['Tis true] he said", '("quoted")', "[None]"])
def test_only_a_list_of_strings_is_several_texts(text):
    assert as_texts(Cell(text), "it") == [text]
    assert as_texts(Cell(np.array([text, "b"])), "it") == [text, "b"]


@pytest.mark.parametrize(
    ("cell", "message"), [(str(np.arange(2000)), "NumPy shortened"), ("['it's', 'b']", "looks like a list")]
)
def test_a_damaged_list_is_an_error(cell, message):
    with pytest.raises(BadRecordError, match=message):
        as_list(Cell(cell), "it")


def test_numbers_are_read_from_numpys_form():
    assert as_numbers(Cell("[0.5 1. \n 2. ]"), "it") == [0.5, 1, 2]
