"""Tells what a file's columns hold from its first rows, to suggest the settings that would read the file."""

import difflib
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

from isotron.data.records.reading import COLUMN_MAP, Need, ReadOptions
from isotron.data.records.record import Record, plain_name
from isotron.errors import first_few

_MAX_COLUMNS = 200
_SHOWN_CHARACTERS = 300
NUMBER = re.compile(r"[-+]?[0-9]+([.,][0-9]+)?")
_WORD = re.compile(r"[\u0e00-\u0eff]{1,5}|[\u3040-\u9fff]{1,2}|[^\s\u0e00-\u0eff\u3040-\u9fff]+")
"""Matches roughly a word, also in Thai, Lao, Japanese and Chinese, which have no spaces."""
_ID = re.compile(r"[\w-]{0,40}[0-9][\w-]{0,40}", re.ASCII)
_ID_NAME = re.compile(r"(.*_)?(id|idx|index|uuid|url|date|time)|unnamed.*")
_PLACEHOLDER_NAME = re.compile(r"\w[\w ./-]{0,60}")
_CHAT = re.compile(r"""\[\s*\{.{0,100}?["'](role|from)["']\s*:""", re.DOTALL)
_LIST = re.compile(r"""\[\s*(['"\[{\]]|[-0-9., ]+\]?$)""")
_IMAGE = re.compile(r"\.(jpe?g|png|webp|gif|bmp|tiff?)\W*$|^\{'bytes'", re.IGNORECASE)
_YES_OR_NO = {"0", "1", "0.0", "1.0", "true", "false", "yes", "no"}
_PROMPT = "prompt|question|query|instruction|input|request"
_HINTS = {
    "label": "label|class|categor|target|sentiment|intent|topic|rating|score",
    "text": "^(subject|title|headline|body|description|message)$",
    "prompt": _PROMPT,
    "query": _PROMPT,
    "completion": "answer|response|reply|output|completion|summary|target|solution",
    "chosen": "chosen|good|better|best|win|accept|^prefer|pos",
    "rejected": "reject|bad|wors|los[ei]|dispref|neg",
}
"""Patterns for the names that people give to a recipe's fields."""


def count_words(text: str) -> int:
    return len(_WORD.findall(text[:_SHOWN_CHARACTERS]))


@dataclass(frozen=True, eq=False)
class Column:
    name: str
    values: Sequence[str]
    """The start of each value that is not empty, as text."""

    @classmethod
    def of(cls, name: str, values: Iterable[Any]) -> "Column":
        texts = (str(value)[:_SHOWN_CHARACTERS].strip() for value in values if value is not None)
        return cls(name, list(filter(None, texts)))

    def matches(self, pattern: re.Pattern[str]) -> bool:
        return bool(self.values) and all(map(pattern.fullmatch, self.values))

    @cached_property
    def mean_words(self) -> float:
        return sum(map(count_words, self.values)) / max(len(self.values), 1)

    @property
    def length(self) -> float:
        return sum(map(len, self.values)) / max(len(self.values), 1)

    @property
    def variety(self) -> float:
        """The share of the values that are distinct."""
        return len(set(self.values)) / max(len(self.values), 1)

    @property
    def is_chat(self) -> bool:
        return any(map(_CHAT.match, self.values))

    @property
    def is_list(self) -> bool:
        return bool(self.values) and all(map(_LIST.match, self.values))

    @property
    def is_image(self) -> bool:
        return bool(self.values) and all(map(_IMAGE.search, self.values))

    @property
    def is_yes_or_no(self) -> bool:
        return bool(self.values) and {value.lower() for value in self.values} <= _YES_OR_NO

    @property
    def is_label(self) -> bool:
        """True if the column has two values or more, which are short and repeat, or say yes and no."""
        is_short = self.mean_words <= 3 and self.length <= 40
        return len(set(self.values)) > 1 and is_short and (self.is_yes_or_no or self.variety <= 0.5)

    @property
    def is_id(self) -> bool:
        return not self.is_label and self.variety == 1 and self.matches(_ID)

    @property
    def is_text(self) -> bool:
        return self.mean_words >= 2 and not (self.is_label or self.is_list)


def advice_on_fields(options: ReadOptions, records: Sequence[Record]) -> str:
    """Suggest a setting for each field that `records` lack, with the column that most likely holds it."""
    record = records[0]
    names = list(record.fields)[:_MAX_COLUMNS]
    columns = [Column.of(name, (each.fields.get(name) for each in records)) for name in names]
    met = [need for need in options.needs if _is_met(need, record)]
    taken = {plain_name(record.column_for(name) or "") for need in met for name in need.names}
    free = [each for each in columns if plain_name(each.name) not in taken]
    unmet = [need for need in options.needs if need not in met]
    if any(need.kind == "chat" for need in met) or (options.need("chat") and any(each.is_chat for each in free)):
        unmet = [need for need in unmet if need.kind != "text"]
    found = likely_columns([need for need in unmet if need.key], free)
    if not found:
        keys = dict.fromkeys(need.key for need in unmet if need.key and need.kind not in ("chat", "image"))
        return f"To read another column, name it in {' or '.join(keys)}." if keys else ""
    settings = " ".join(_override(need, chosen) for need, chosen in found)
    advice = f"Name the column{'s' * (len(found) > 1)} to read, as in: {settings}"
    if any(need.kind == "texts" and len(chosen) == 2 for need, chosen in found):
        advice += "\nThe two texts are joined. To read them as a pair, name the second in model.data.text_pair_key."
    if others := _other_labels(found, free):
        advice += f"\nThe label could also be in {first_few(others)}."
    return advice


def _other_labels(found: Sequence[tuple[Need, list[str]]], columns: Sequence[Column]) -> list[str]:
    """Name the other columns that look like labels, if a label's column was guessed."""
    if not any(need.kind in ("label", "labels") and not need.chosen for need, _ in found):
        return []
    taken = {name for _, names in found for name in names}
    left = [each for each in columns if each.name not in taken and not _ID_NAME.fullmatch(plain_name(each.name))]
    return [repr(each.name[:100]) for each in sorted(left, key=lambda each: each.variety) if each.is_label]


def template_columns(record: Record) -> list[str]:
    """Choose the columns for a prompt template: those that hold text, with the likeliest answer last."""
    texts = {name: value for name, value in islice(record.fields.items(), 20) if isinstance(value, str)}
    columns = [Column.of(name, [value]) for name, value in texts.items() if _PLACEHOLDER_NAME.fullmatch(name)]
    columns = [each for each in columns if not _ID_NAME.fullmatch(plain_name(each.name))]
    names = [each.name for each in columns if len(columns) <= 2 or not each.matches(NUMBER)]
    return sorted(names, key=lambda name: bool(re.search(_HINTS["completion"], plain_name(name))))


def _is_met(need: Need, record: Record) -> bool:
    return (all if need.chosen else any)(map(record.column_for, need.names))


def likely_columns(needs: Sequence[Need], columns: Sequence[Column]) -> list[tuple[Need, list[str]]]:
    """Choose columns for as many of `needs` as possible. Plain texts take what the other kinds leave."""
    found: dict[int, list[str]] = {}

    def free() -> list[Column]:
        taken = {name for names in found.values() for name in names}
        return [each for each in columns if each.values and each.name not in taken]

    def candidates() -> list[Column]:
        return [each for each in free() if not _ID_NAME.fullmatch(plain_name(each.name))]

    for number, need in sorted(enumerate(needs), key=lambda item: item[1].kind in ("text", "texts", "words")):
        if names := _respelt(need, free()) or [each.name for each in _fitting(need, candidates())]:
            found[number] = names
    texts = [number for number, need in enumerate(needs) if need.kind.startswith("text") and number not in found]
    left = [each for each in candidates() if not each.matches(NUMBER)]
    longest = sorted(left, key=lambda each: -each.length)[: len(texts)]
    found |= {number: [each.name] for number, each in zip(texts, sorted(longest, key=left.index), strict=False)}
    return [(needs[number], found[number]) for number in sorted(found)]


def _respelt(need: Need, columns: Sequence[Column]) -> list[str]:
    """Correct the typing mistakes in the columns that the user chose, or return nothing if some have no near match."""
    names = [each.name for each in columns]
    nearest = [match for name in need.chosen for match in difflib.get_close_matches(name, names, 1, 0.7)]
    return nearest if len(set(nearest)) == len(need.chosen) else []


def _fitting(need: Need, columns: Sequence[Column]) -> list[Column]:
    hint = _HINTS.get(need.name)
    named = [each for each in columns if hint and re.search(hint, plain_name(each.name))]
    lists = [each for each in columns if each.is_list]
    match need.kind:
        case "chat":
            return [each for each in columns if each.is_chat][:1]
        case "image":
            return [each for each in columns if each.is_image][:1]
        case "tags":
            return (sorted(lists, key=_item_variety) or [each for each in columns if "O" in each.values])[:1]
        case "words":
            words = [each for each in columns if not each.matches(NUMBER)]
            return (lists or sorted(words, key=lambda each: (each.is_text, each.variety, each.length)))[-1:]
        case "number":
            numbers = [each for each in columns if each.is_yes_or_no or each.matches(NUMBER)]
            return sorted(numbers, key=lambda each: (each not in named, not each.is_yes_or_no))[:1]
        case "texts":
            return [each for each in columns if each in named or (each.is_text and each.mean_words >= 3)]
        case "text":
            return sorted((each for each in named if not each.is_yes_or_no), key=lambda each: -each.length)[:1]
    flags = [each for each in columns if each.is_yes_or_no]
    if need.kind == "labels" and len(flags) > 1 and not named:
        return flags
    short = [each for each in columns if not each.is_text]
    likely = [each for each in named if each in short] or flags or short[::-1]
    return sorted(likely, key=lambda each: (not each.is_label, each.variety))[:1]


def _item_variety(column: Column) -> tuple[bool, int]:
    """Rank a column of lists by how much its items look like words, and not like tags."""
    items = set(re.findall(r"[\w-]+", " ".join(column.values)))
    return "O" not in items, len(items)


def _override(need: Need, columns: Sequence[str]) -> str:
    """Write a setting as a shell and Hydra read it."""
    key = f"{COLUMN_MAP}.{need.name}" if need.key == COLUMN_MAP else need.key
    values = [name if re.fullmatch(r"[A-Za-z_][\w-]*", name, re.ASCII) else _quoted(name[:100]) for name in columns]
    is_list = len(values) > 1 or len(need.chosen) > 1
    return shlex.quote(f"{key}=[{','.join(values)}]" if is_list else f"{key}={values[0]}")


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '\\"') + '"'
