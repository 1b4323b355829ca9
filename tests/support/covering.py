"""Chooses the cases that `make test` runs. The rest of each product is marked `slow`, for `make test-all`."""

from itertools import product

import pytest


def slow_except(cases, quick):
    """Return `cases` for `pytest.mark.parametrize`. A case is one value, or a tuple of them."""
    cases = list(cases)
    assert all(case in cases for case in quick), f"{quick} names a case that does not exist."
    return [
        pytest.param(*(case if isinstance(case, tuple) else [case]), marks=() if case in quick else pytest.mark.slow)
        for case in cases
    ]


def pairs(columns, quick_by_row):
    """Return every row with every column. `quick_by_row` gives each row's quick columns, which must cover them all."""
    quick = [(row, column) for row, chosen in quick_by_row.items() for column in chosen]
    assert all(quick_by_row.values()), "Each row needs a quick case."
    assert {column for _, column in quick} == set(columns), "Each column needs a quick case."
    return slow_except(product(quick_by_row, columns), quick)


def rotating_pairs(rows, columns):
    """Return every row with every column. The quick pairs take the rows and columns in turn, until each has had one."""
    rows, columns = list(rows), list(columns)
    turns = range(max(len(rows), len(columns)))
    return slow_except(product(rows, columns), [(rows[i % len(rows)], columns[i % len(columns)]) for i in turns])
