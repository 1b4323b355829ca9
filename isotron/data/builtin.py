"""Small generated data, so that every recipe runs offline with no overrides."""

import random
from collections.abc import Iterator

from PIL import Image, ImageDraw

from isotron.configs.data import Split
from isotron.data.images import ImageFolder
from isotron.data.records import Record

_NUMBERS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_ANIMALS = ("cat", "dog", "fox", "owl", "hen", "bee", "elk", "yak")
_PLACES = ("garden", "forest", "river", "market", "mill", "bridge")
_COLOURS, _SHAPES = ("red", "green", "blue", "yellow"), ("circle", "square", "triangle")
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


def preferences(split: Split) -> Iterator[Record]:
    """The right answer against the wrong one. Each record serves as a pair, and as one labelled completion."""
    for number, record in enumerate(records(split)):
        right, wrong = f" {record.fields['output']}", f" {_ANIMALS[number % len(_ANIMALS)]}?"
        pair = {"prompt": record.fields["input"], "chosen": right, "rejected": wrong}
        yield Record(record.origin, pair | {"completion": right if number % 2 else wrong, "label": number % 2})


def documents() -> Iterator[list[str]]:
    """Short stories, as their sentences."""
    draw = random.Random("documents")
    for _ in range(900):
        animal, place = draw.choice(_ANIMALS), draw.choice(_PLACES)
        yield [f"On day {day} the {animal} went to the {place}. " for day in _NUMBERS[1 : draw.randint(3, 6)]]


def picture_chats(split: Split) -> Iterator[Record]:
    """Questions about `Shapes`, and now and then one without a picture."""
    draw = random.Random(split)
    for number, record in enumerate(records(split), start=1):
        question, answer, image = record.fields["input"], record.fields["output"], None
        if number % 5:
            colour, shape = draw.choice(_COLOURS), draw.choice(_SHAPES)
            question, answer, image = (
                "<image>\nWhat is it?",
                f"A {colour} {shape}.",
                f"{colour} {shape} {split}{number}",
            )
        turns = [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]
        yield Record(record.origin, {"image": image, "conversations": turns})


class Shapes(ImageFolder):
    """Draws each picture from its name: a colour, a shape, and a seed for its size and place."""

    def open(self, name: str) -> Image.Image:
        colour, shape, seed = name.split()
        draw, image = random.Random(seed), Image.new("RGB", (64, 64), "white")
        circle = (draw.randint(24, 40), draw.randint(24, 40), draw.randint(16, 24))
        ImageDraw.Draw(image).regular_polygon(circle, {"circle": 32, "square": 4, "triangle": 3}[shape], fill=colour)
        return image
