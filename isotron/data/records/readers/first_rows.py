"""Tells whether a table starts with a header, and names the columns of one that does not.

Each function takes the table's first rows, which all have the same number of cells.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from isotron.data.records.columns import NUMBER, Column, count_words, likely_columns
from isotron.data.records.reading import Need

_ENTITY_TAG = re.compile(r"O|[BIESLU]-\S+")


def _columns_of(rows: Sequence[Sequence[str]]) -> list[Column]:
    return [Column.of(str(place), cells) for place, cells in enumerate(zip(*rows, strict=True))]


def starts_with_data(rows: Sequence[Sequence[str]]) -> bool:
    """Tell whether the first row is like the others: it has a number above numbers, a label again, or a sentence."""
    for cell, column in zip(map(str.strip, rows[0]), _columns_of(rows), strict=True):
        is_repeated = column.is_label and column.values.count(cell) > 1
        is_of_a_kind = column.matches(NUMBER) or column.matches(_ENTITY_TAG) or column.is_list
        is_sentence = count_words(cell) >= (min(max(column.mean_words / 2, 4), 6) if len(rows) > 1 else 6)
        if cell and (is_of_a_kind or is_repeated or is_sentence):
            return True
    return False


def starts_with_names(rows: Sequence[Sequence[str]]) -> bool:
    """Tell whether the first row has a word above a column of numbers."""
    below = zip(map(str.strip, rows[0]), _columns_of(rows[1:]), strict=False)
    return any(cell.isidentifier() and column.matches(NUMBER) for cell, column in below)


def may_start_with_names(rows: Sequence[Sequence[str]]) -> bool:
    """Tell whether the first row stands out as a header would: above numbers, above sentences, or above labels."""
    pairs = list(zip(map(str.strip, rows[0]), _columns_of(rows[1:]), strict=False))
    texts = [(cell, column) for cell, column in pairs if column.is_text]
    are_short = all(count_words(cell) == 1 and min(map(count_words, column.values)) > 2 for cell, column in texts)
    is_unlike_labels = any(column.is_label for _, column in pairs) and not starts_with_data(rows)
    return starts_with_names(rows) or (bool(texts) and are_short) or is_unlike_labels


def certain_names(rows: Sequence[Sequence[str]]) -> list[str] | None:
    """Name the columns of labelled texts, if there is one column of labels, one or two of texts, and else only ids."""
    columns = _columns_of(rows)
    labels = [each for each in columns if each.is_label]
    texts = [each for each in columns if each.is_text]
    others = [each for each in columns if each.values and each not in (*labels, *texts)]
    if len(labels) != 1 or len(texts) not in (1, 2) or not all(each.is_id for each in others):
        return None
    # Where a doubt remains that the first row is data, it must not become a sample.
    first = dict(zip(columns, map(str.strip, rows[0]), strict=True))
    is_known_label = labels[0].is_yes_or_no or labels[0].values.count(first[labels[0]]) > 1
    if not is_known_label or may_start_with_names(rows) or any(first[each].isdigit() for each in texts):
        return None
    return _named(columns, dict(zip([*labels, *texts], ("label", "text", "text_pair"), strict=False)))


def likely_names(rows: Sequence[Sequence[str]], needs: Sequence[Need]) -> list[str]:
    """Give each of a recipe's fields the column that most likely holds it."""
    columns = _columns_of(rows)
    if len(columns) == 1 and not columns[0].is_chat:
        return ["text"]
    has_chat = any(each.is_chat for each in columns) and any(need.kind == "chat" for need in needs)
    needs = [need for need in needs if not (has_chat and need.kind == "text")]
    unchosen = [replace(need, kind="label" if need.kind == "labels" else need.kind, chosen=()) for need in needs]
    without_ids = [each for each in columns if not each.is_id]
    found = likely_columns(unchosen, without_ids if len(without_ids) >= len(needs) else columns)
    names = {need.name: [need.names[0], "text_pair"] for need in needs}
    pairs = (pair for need, places in found for pair in zip(places, names[need.name], strict=False))
    return _named(columns, {columns[int(place)]: name for place, name in pairs})


def _named(columns: Sequence[Column], names: Mapping[Column, str]) -> list[str]:
    ids = [each for each in columns if each.is_id and each not in names]
    return [
        names.get(each) or ("id" if ids == [each] else f"column_{place}") for place, each in enumerate(columns, start=1)
    ]
