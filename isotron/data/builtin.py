"""Small generated data, so that every recipe runs offline with no overrides."""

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
    """The right answer against the wrong one."""
    for number, record in enumerate(records(split)):
        right = f" {record.fields['output']}"
        wrong = f" {_ANIMALS[number % len(_ANIMALS)]}?"
        yield Record(record.origin, {"prompt": record.fields["input"], "chosen": right, "rejected": wrong})


def judgements(split: Split) -> Iterator[Record]:
    """The wrong answer and the right one by turns, each with its label."""
    for number, pair in enumerate(preferences(split)):
        completion = pair.fields["chosen" if number % 2 else "rejected"]
        yield Record(pair.origin, {"prompt": pair.fields["prompt"], "completion": completion, "label": number % 2})


def documents() -> Iterator[list[str]]:
    """Short stories, as their sentences."""
    draw = random.Random("documents")
    for _ in range(900):
        animal = draw.choice(_ANIMALS)
        place = draw.choice(_PLACES)
        yield [f"On day {day} the {animal} went to the {place}. " for day in _NUMBERS[1 : draw.randint(3, 6)]]


def topics(split: Split) -> Iterator[Record]:
    """The questions, each with its kind."""
    for record in records(split):
        question = record.fields["input"]
        kind = {"Count": "counting", "What": "adding", "Spell": "spelling"}[question.split()[0]]
        yield Record(record.origin, {"text": question, "label": kind})


def entities(split: Split) -> Iterator[Record]:
    """Sentences of very uneven length, with their animals and places marked."""
    draw = random.Random(split)
    for record in records(split):
        tagged = [("The", "O"), (draw.choice(_COLOURS), "B-ANIMAL"), (draw.choice(_ANIMALS), "I-ANIMAL"), ("ran", "O")]
        for place in draw.sample(_PLACES, draw.randint(0, 3)):
            tagged += [("past", "O"), ("the", "O"), (place, "B-PLACE")]
        yield Record(record.origin, {"tokens": [word for word, _ in tagged], "tags": [tag for _, tag in tagged]})


def searches(split: Split) -> Iterator[Record]:
    """Questions and their answers. Every other one has a negative that differs in one word."""
    draw = random.Random(split)
    for number, record in enumerate(records(split)):
        colour = draw.choice(_COLOURS)
        animal, other = draw.sample(_ANIMALS, 2)
        place = _PLACES[(_COLOURS.index(colour) + _ANIMALS.index(animal)) % len(_PLACES)]
        fields = {"query": f"Where is the {colour} {animal}?", "pos_doc": f"The {colour} {animal} is at the {place}."}
        yield Record(record.origin, fields | ({"neg_doc": f"The {colour} {other} is away."} if number % 2 else {}))


def picture_chats(split: Split) -> Iterator[Record]:
    """Questions about `Shapes`, and now and then one without a picture."""
    draw = random.Random(split)
    for number, record in enumerate(records(split), start=1):
        question = record.fields["input"]
        answer = record.fields["output"]
        image = None
        if number % 5:
            colour = draw.choice(_COLOURS)
            shape = draw.choice(_SHAPES)
            question = "<image>\nWhat is it?"
            answer = f"A {colour} {shape}."
            image = f"{colour} {shape} {split}{number}"
        turns = [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]
        yield Record(record.origin, {"image": image, "conversations": turns})


class Shapes(ImageFolder):
    """Draws each picture from its name: a colour, a shape, and a seed for its size and place."""

    def open(self, name: str) -> Image.Image:
        colour, shape, seed = name.split()
        draw = random.Random(seed)
        image = Image.new("RGB", (64, 64), "white")
        circle = (draw.randint(24, 40), draw.randint(24, 40), draw.randint(16, 24))
        ImageDraw.Draw(image).regular_polygon(circle, {"circle": 32, "square": 4, "triangle": 3}[shape], fill=colour)
        return image
