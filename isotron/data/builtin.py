"""Small generated data, so that every recipe runs offline with no overrides."""

import random
from collections.abc import Iterator

from isotron.configs.data import Split
from isotron.data.records import Record

_NUMBERS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_ANIMALS = ("cat", "dog", "fox", "owl", "hen", "bee", "elk", "yak")
_PLACES = ("garden", "forest", "river", "market", "mill", "bridge")
_RECORDS = {"train": 800, "validation": 50, "test": 50}


def records(split: Split) -> Iterator[Record]:
    """Questions with very uneven answers, which is what tells the reductions apart."""
    draw = random.Random(split)
    for number in range(1, _RECORDS[split] + 1):
        first, last = sorted(draw.choices(range(10), k=2))
        question, answer = draw.choice(
            [
                (f"Count from {first} to {last}.", " ".join(_NUMBERS[first : last + 1])),
                (f"What is {first} + {last}?", str(first + last)),
                (f"Spell {last}.", _NUMBERS[last]),
            ]
        )
        yield Record(f"built-in {split} data:{number}", {"input": question, "output": answer})


def documents() -> Iterator[list[str]]:
    """Short stories, as their sentences."""
    draw = random.Random("documents")
    for _ in range(900):
        animal, place = draw.choice(_ANIMALS), draw.choice(_PLACES)
        yield [f"On day {day} the {animal} went to the {place}. " for day in _NUMBERS[1 : draw.randint(3, 6)]]
