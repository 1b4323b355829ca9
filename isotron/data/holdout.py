"""Chooses the rows that `model.data.validation_fraction` holds out of training, by their content alone.

Rows with one subject form a group, and a group is never divided. Groups are taken in the order of their hashes, from
each class in proportion to its size, until every file has given its share. A run's training samples follow from this
choice, so a change to it stops earlier runs from resuming.
"""

import hashlib
from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

HELD_OUT = " (held out)"
"""The end of the name of a file's held-out part."""
_LEVELS = 3
_BOILERPLATE_SHARE = 0.2
_BOILERPLATE_ROWS = 50
"""A text is boilerplate, such as a greeting, if it opens more than this many rows and more than that share of them."""


class Subject(NamedTuple):
    """The untokenized texts and the classes of a row, which decide whether it is held out."""

    parts: Sequence[str]
    """Up to three texts, such as a question and its answer. The first groups the rows, unless it is boilerplate."""
    classes: Collection[str] = ()


def choose_held_out(files: Sequence[Iterable[Subject | None]], fraction: float) -> list[np.ndarray]:
    """Return a mask of the held-out rows of each file. A row without a subject is never held out."""
    rows = _Rows(files)
    chosen = _Choice(rows, fraction).held_out_rows() if len(rows.hashes) else np.zeros(0, bool)
    return np.split(chosen, np.cumsum(rows.file_sizes)[:-1])


def held_out_count(size: int, fraction: float) -> int:
    """Count the rows to hold out of `size`: the nearest number that leaves a row on each side."""
    return min(max(int(fraction * size + 0.5), 1), max(size - 1, 0))


class _Rows:
    """The hashes and the classes of all files' rows."""

    def __init__(self, files: Sequence[Iterable[Subject | None]]) -> None:
        hashes = bytearray()
        numbers = array("q")
        class_sets: dict[frozenset[str], int] = {}
        self.file_sizes: list[int] = []
        for subjects in files:
            for subject in subjects:
                hashes += _hashes(subject.parts) if subject else bytes(8 * _LEVELS)
                numbers.append(class_sets.setdefault(frozenset(subject.classes if subject else ()), len(class_sets)))
            self.file_sizes.append(len(numbers) - sum(self.file_sizes))
        self.hashes = np.frombuffer(hashes, "<u8").reshape(-1, _LEVELS)
        self.files = np.repeat(np.arange(len(files)), self.file_sizes)
        self.class_sets = list(class_sets)
        self.class_set_numbers = np.array(numbers)

    def group_hashes(self) -> np.ndarray:
        """Hash each row's group. Rows that share only boilerplate are grouped by their next part."""
        hashes = self.hashes[:, 0]
        for finer in self.hashes.T[1:]:
            _, groups, sizes = np.unique(hashes, return_inverse=True, return_counts=True)
            is_boilerplate = (sizes > max(_BOILERPLATE_SHARE * len(hashes), _BOILERPLATE_ROWS)) | (len(sizes) == 1)
            hashes = np.where(is_boilerplate[groups], finer, hashes)
        return hashes


class _Choice:
    """Takes groups one at a time, and counts what each file and each class has left for training."""

    def __init__(self, rows: _Rows, fraction: float) -> None:
        self._rows = rows
        self._hashes, self._groups, self._sizes = np.unique(
            rows.group_hashes(), return_inverse=True, return_counts=True
        )
        self._by_group = np.argsort(self._groups)
        self._starts = np.cumsum(self._sizes) - self._sizes
        self._is_taken = np.zeros(len(self._sizes), bool)
        self._wanted = [held_out_count(size, fraction) for size in rows.file_sizes]
        self._given = [0] * len(rows.file_sizes)
        self._class_sizes = self._count_classes(rows.class_set_numbers)
        self._can_divide_classes = 2 * len(self._class_sizes) <= len(self._groups)

    def held_out_rows(self) -> np.ndarray:
        order = self._order()
        # Whole numbers that seldom repeat are quantities, such as prices, and training does not need each of them.
        are_quantities = not self._can_divide_classes and all(name.lstrip("-").isdigit() for name in self._class_sizes)
        for group in order:
            if self._given == self._wanted:
                break
            self._take_within(group, self._wanted, keeps_classes=not are_quantities)
        for file, wanted in enumerate(self._wanted):
            if self._given[file] < wanted:
                self._top_up(file, order)
        return self._is_taken[self._groups]

    def _top_up(self, file: int, order: np.ndarray) -> None:
        """Take a file's smallest remaining group if that brings it nearer to its share, or if it has given nothing."""
        left = order[np.isin(order, self._groups[self._rows.files == file]) & ~self._is_taken[order]]
        smallest_first = left[np.argsort(self._sizes[left], kind="stable")]
        limits = [size - 1 for size in self._rows.file_sizes]
        if given := self._given[file]:
            limits[file] = min(limits[file], 2 * self._wanted[file] - given - 1)
        for keeps_classes in [True] if given else [True, False]:
            if any(self._take_within(group, limits, keeps_classes) for group in smallest_first):
                return

    def _order(self) -> np.ndarray:
        """Order the groups so that any number of the first has each class of each file in proportion."""
        rows = self._rows
        # Groups with several classes are one stratum. So are all groups, if most classes are too small to divide.
        is_one_class = np.array([self._can_divide_classes and len(classes) == 1 for classes in rows.class_sets])
        classes = np.where(is_one_class[rows.class_set_numbers], rows.class_set_numbers + 1, 0)[self._by_group]
        lowest, highest = (each.reduceat(classes, self._starts) for each in (np.minimum, np.maximum))
        files = np.minimum.reduceat(rows.files[self._by_group], self._starts)
        strata = np.where(lowest == highest, lowest, 0) * len(rows.file_sizes) + files
        _, strata, sizes = np.unique(strata, return_inverse=True, return_counts=True)
        ranks = np.argsort(np.argsort(strata, kind="stable")) - (np.cumsum(sizes) - sizes)[strata]
        order = np.argsort((ranks + 0.5) / sizes[strata], kind="stable")
        return order[self._hashes[order] != 0]

    def _take_within(self, group: int, limits: Sequence[int], keeps_classes: bool) -> bool:
        """Take a group, unless a file would give more rows than its limit, or training would lose a class."""
        members = self._by_group[self._starts[group] :][: self._sizes[group]]
        files = Counter(self._rows.files[members].tolist())
        if any(self._given[file] + count > limits[file] for file, count in files.items()):
            return False
        classes = self._count_classes(self._rows.class_set_numbers[members])
        if keeps_classes and any(count == self._class_sizes[name] for name, count in classes.items()):
            return False
        self._is_taken[group] = True
        self._class_sizes.subtract(classes)
        for file, count in files.items():
            self._given[file] += count
        return True

    def _count_classes(self, numbers: np.ndarray) -> Counter[str]:
        return Counter(name for number in numbers.tolist() for name in self._rows.class_sets[number])


def _hashes(parts: Sequence[str]) -> bytes:
    """Hash the first part, the first two and all three, without regard to letter case or spacing."""
    digest = hashlib.blake2b(digest_size=8)
    hashes = b""
    for part in [*parts, *[""] * _LEVELS][:_LEVELS]:
        digest.update(" ".join(part.casefold().split()).encode(errors="replace") + b"\n")
        hashes += digest.digest()
    return hashes
