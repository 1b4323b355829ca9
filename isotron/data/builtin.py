"""Generates small datasets, so that every recipe runs offline with no overrides."""

import random
from collections.abc import Iterator

from PIL import Image, ImageDraw

from isotron.configs.data import Split
from isotron.data.records.record import Record
from isotron.data.vision.images import ImageFolder

_NUMBERS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_ANIMALS = ("cat", "dog", "fox", "owl", "hen", "bee", "elk", "yak")
_PLACES = ("garden", "forest", "river", "market", "mill", "bridge")
_COLOURS = ("red", "green", "blue", "yellow")
_SHAPES = ("circle", "square", "triangle")
_RECORDS = {"train": 800, "validation": 50, "test": 50}


def records(split: Split) -> Iterator[Record]:
    """Yield questions whose answers differ widely in length, so that the loss reductions give different results."""
    rng = random.Random(split)
    for number in range(1, _RECORDS[split] + 1):
        first, last = sorted(rng.choices(range(10), k=2))
        question, answer = rng.choice(
            [
                (f"Count from {first} to {last}.", " ".join(_NUMBERS[first : last + 1])),
                (f"What is {first} + {last}?", str(first + last)),
                (f"Spell {last}.", _NUMBERS[last]),
            ]
        )
        yield Record(f"built-in {split} data:{number}", {"input": question, "output": answer})


def preferences(split: Split) -> Iterator[Record]:
    """Yield preference pairs of a right answer and a wrong one."""
    for number, record in enumerate(records(split)):
        right = f" {record.fields['output']}"
        wrong = f" {_ANIMALS[number % len(_ANIMALS)]}?"
        yield Record(record.origin, {"prompt": record.fields["input"], "chosen": right, "rejected": wrong})


def judgements(split: Split) -> Iterator[Record]:
    """Yield wrong and right answers alternately, each with its label."""
    for number, pair in enumerate(preferences(split)):
        completion = pair.fields["chosen" if number % 2 else "rejected"]
        yield Record(pair.origin, {"prompt": pair.fields["prompt"], "completion": completion, "label": number % 2})


def documents() -> Iterator[list[str]]:
    """Yield short stories as lists of sentences."""
    rng = random.Random("documents")
    for _ in range(900):
        animal = rng.choice(_ANIMALS)
        place = rng.choice(_PLACES)
        yield [f"On day {day} the {animal} went to the {place}. " for day in _NUMBERS[1 : rng.randint(3, 6)]]


def topics(split: Split) -> Iterator[Record]:
    """Yield the questions, labelled with their topics."""
    for record in records(split):
        question = record.fields["input"]
        kind = {"Count": "counting", "What": "adding", "Spell": "spelling"}[question.split()[0]]
        yield Record(record.origin, {"text": question, "label": kind})


def entities(split: Split) -> Iterator[Record]:
    """Yield sentences that differ widely in length, with their animals and places tagged."""
    rng = random.Random(split)
    for record in records(split):
        tagged = [("The", "O"), (rng.choice(_COLOURS), "B-ANIMAL"), (rng.choice(_ANIMALS), "I-ANIMAL"), ("ran", "O")]
        for place in rng.sample(_PLACES, rng.randint(0, 3)):
            tagged += [("past", "O"), ("the", "O"), (place, "B-PLACE")]
        yield Record(record.origin, {"tokens": [word for word, _ in tagged], "tags": [tag for _, tag in tagged]})


def searches(split: Split) -> Iterator[Record]:
    """Yield queries and their documents. Every other query has a negative about a different animal."""
    rng = random.Random(split)
    for number, record in enumerate(records(split)):
        colour = rng.choice(_COLOURS)
        animal, other = rng.sample(_ANIMALS, 2)
        place = _PLACES[(_COLOURS.index(colour) + _ANIMALS.index(animal)) % len(_PLACES)]
        fields = {"query": f"Where is the {colour} {animal}?", "pos_doc": f"The {colour} {animal} is at the {place}."}
        yield Record(record.origin, fields | ({"neg_doc": f"The {colour} {other} is away."} if number % 2 else {}))


def image_chats(split: Split) -> Iterator[Record]:
    """Yield questions about `Shapes` images. Every fifth record has no image."""
    rng = random.Random(split)
    for number, record in enumerate(records(split), start=1):
        question = record.fields["input"]
        answer = record.fields["output"]
        image = None
        if number % 5:
            colour = rng.choice(_COLOURS)
            shape = rng.choice(_SHAPES)
            question = "<image>\nWhat is it?"
            answer = f"A {colour} {shape}."
            image = f"{colour} {shape} {split}{number}"
        turns = [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]
        yield Record(record.origin, {"image": image, "conversations": turns})


class Shapes(ImageFolder):
    """Generates each image from its name: a colour, a shape, and a seed for its size and position."""

    def open(self, name: str) -> Image.Image:
        colour, shape, seed = name.split()
        rng = random.Random(seed)
        image = Image.new("RGB", (64, 64), "white")
        circle = (rng.randint(24, 40), rng.randint(24, 40), rng.randint(16, 24))
        ImageDraw.Draw(image).regular_polygon(circle, {"circle": 32, "square": 4, "triangle": 3}[shape], fill=colour)
        return image
