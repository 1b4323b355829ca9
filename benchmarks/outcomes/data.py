"""Small training and held-out sets for every recipe, made from public files. Labels follow from the text by rule."""

import json
import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Rows = list[dict[str, Any]]

_TOPICS = 10


@dataclass(frozen=True)
class Split:
    train: Rows
    held_out: Rows


Maker = Callable[[Path], Split]


def instructions(folder: Path) -> Split:
    """The short rows of Self-Instruct's seed tasks, and of its user-oriented tasks."""
    train, held_out = (
        [
            {"prompt": row["input"] + "\n", "completion": row["output"]}
            for row in read_jsonl(folder / f"instructions_{name}.jsonl")
            if len(row["input"] + row["output"]) < 400
        ]
        for name in ("train", "val")
    )
    return Split(_shuffled(train)[:72], held_out)


def chats(folder: Path) -> Split:
    """Chats that teach a model who it is."""
    roles = {"human": "user", "gpt": "assistant"}
    rows = [
        {"messages": [{"role": roles[turn["from"]], "content": turn["value"]} for turn in row["conversations"]]}
        for row in json.loads((folder / "sharegpt_identity.json").read_text())
    ]
    return _drawn(rows, 40, 16)


def preferences(folder: Path) -> Split:
    """A sentence's true ending is preferred to another sentence's ending of the same length."""
    sentences = [row["words"] for row in _shuffled(_sentences(folder)) if len(row["words"]) >= 20]
    rows = [
        {"prompt": " ".join(own[:12]), "chosen": " " + " ".join(own[12:20]), "rejected": " " + " ".join(other[12:20])}
        for own, other in zip(sentences[::2], sentences[1::2], strict=False)
    ]
    return _drawn(rows, 96, 96)


def word_order(folder: Path) -> Split:
    """A sentence's true ending is preferred to the same words in a random order."""
    rng = random.Random(0)
    rows = [
        {
            "prompt": " ".join(words[:4]),
            "chosen": " " + " ".join(ending),
            "rejected": " " + " ".join(rng.sample(ending, 8)),
        }
        for words in (row["words"] for row in _sentences(folder))
        if len(ending := words[4:12]) == 8
    ]
    return _drawn(rows, 128, 200)


def judgements(folder: Path) -> Split:
    """Half as many preferences, with a row for each side. The held-out rows stay pairs."""
    pairs = preferences(folder)
    rows = [
        {"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"}
        for pair in pairs.train[:48]
        for side in ("chosen", "rejected")
    ]
    return Split(_shuffled(rows), pairs.held_out)


def documents(folder: Path) -> Split:
    """Sections of Wikipedia's articles. The held-out ones are from other articles."""
    articles = _articles(folder)
    train, held_out = (
        [{"text": section} for article in part for section in article if 500 < len(section) < 2000]
        for part in (articles[::2], articles[1::2])
    )
    return Split(_shuffled(train)[:72], _shuffled(held_out)[:20])


def topics(folder: Path) -> Split:
    """Label each sentence with which of ten articles it is from."""
    sentences = [row for row in _sentences(folder) if row["article"] < _TOPICS]
    return _drawn([{"text": " ".join(row["words"]), "label": row["article"]} for row in sentences], 256, 400)


def names(folder: Path) -> Split:
    """Tag the spans of a lower-cased sentence that were capitalised."""
    rows = []
    for row in _sentences(folder):
        words = row["words"][1:]
        is_name = [word[0].isupper() for word in words]
        tags = [("I-NAME" if i and is_name[i - 1] else "B-NAME") if flag else "O" for i, flag in enumerate(is_name)]
        rows.append({"tokens": [word.lower() for word in words], "tags": tags})
    return _drawn(rows, 256, 400)


def retrieval(folder: Path) -> Split:
    """GSM8K's questions, and the sums that their answers work out."""
    rows = [
        {"anchor": row["question"], "positive": ", ".join(sums)}
        for row in read_jsonl(folder / "gsm8k_test.jsonl")
        if (sums := re.findall("<<(.*?)>>", row["answer"]))
    ]
    return _drawn(rows, 256, 400)


def read_jsonl(path: Path | str) -> Rows:
    return [json.loads(line) for line in Path(path).read_text().splitlines() if line.strip()]


def write_jsonl(path: Path, rows: Rows) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def _articles(folder: Path) -> list[list[str]]:
    """Split WikiText into articles, and those into sections."""
    text = (folder / "wikitext2_valid.txt").read_text().replace("<unk>", "unknown")
    articles = re.split(r"\n = [^=\n]+ = \n", text)[1:]
    return [[" ".join(each.split()) for each in re.split(r"\n (?:= ){2,}[^\n]+\n", article)] for article in articles]


def _sentences(folder: Path) -> Rows:
    return [
        {"article": number, "words": words}
        for number, article in enumerate(_articles(folder))
        for sentence in " ".join(article).split(" . ")
        if 10 <= len(words := sentence.split()) <= 30
    ]


def _shuffled(rows: Rows) -> Rows:
    return random.Random(0).sample(rows, len(rows))


def _drawn(rows: Rows, train: int, held_out: int) -> Split:
    rows = _shuffled(rows)
    return Split(rows[:train], rows[train : train + held_out])
