"""Quotes the samples with the highest loss. Only these few are ever built and decoded, on rank 0."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from isotron.data.records.bad_records import BadRecords
from isotron.data.records.dataset import RecordDataset
from isotron.data.records.encoding import Tokenized
from isotron.data.samples import Dataset
from isotron.data.text.tokenizer import Tokenizer
from isotron.errors import IsotronError, first_few
from isotron.tasks.classify import MANY_LABELS, ONE_LABEL, ClassFormatter, problem_type_of
from isotron.tasks.preference import JudgedFormatter
from isotron.tasks.tag import TagFormatter
from isotron.training.runtime import Runtime
from isotron.training.sample_rows import sample_texts, text_of
from isotron.training.story.classes import label_names
from isotron.training.story.scored_set import Answer, ScoredSample, ScoredSet

_MOST_ROWS_REREAD = 200_000
_WORDS_SHOWN = 120
_WORDS_BEFORE_A_MISTAKE = 20
_LABELS_SHOWN = 12
_Place = tuple[Dataset, int]


class Word(NamedTuple):
    text: str
    label: str
    prediction: str


@dataclass(frozen=True)
class Quote:
    origin: str
    loss: float
    texts: dict[str, str] = field(default_factory=dict)
    """The sample's texts by name, such as a query and its document."""
    words: Sequence[Word] = ()
    """A tagger's words, in place of `texts`."""
    answer: Answer | None = None


def quotes(scored: ScoredSet, runtime: Runtime) -> list[Quote]:
    originals: dict[_Place, list[str]] = {}
    for dataset in dict.fromkeys(each.dataset for each in scored.worst):
        if isinstance(dataset, RecordDataset) and isinstance(dataset.formatter, ClassFormatter):
            originals |= _original_texts(dataset, [each.number for each in scored.worst if each.dataset is dataset])
    found = []
    for each in scored.worst:
        quote = _quote(each, runtime)
        if texts := originals.get((each.dataset, each.number)):
            quote = replace(quote, texts=dict(zip(("text", "text_pair"), texts, strict=False)))
        if answer := scored.answers.get(quote.origin):
            inputs = {name: text for name, text in quote.texts.items() if name != "label"}
            quote = replace(quote, texts=inputs, answer=answer)
        found.append(quote)
    return found


def _quote(scored: ScoredSample, runtime: Runtime) -> Quote:
    dataset, number = scored.dataset, scored.number
    sample = dataset.sample(number, None)
    if isinstance(dataset, RecordDataset) and isinstance(dataset.formatter, TagFormatter):
        words = _words(dataset.table[dataset.rows[number]], dataset.formatter, scored.outputs.tolist())
        return Quote(sample.origin, scored.loss, words=words)
    texts = sample_texts(sample, dataset, number, runtime.spec.tokenizer)
    if "source" in texts:
        texts = {"source": texts["source"], "label": texts["text"]}
    if isinstance(dataset, RecordDataset) and isinstance(dataset.formatter, ClassFormatter):
        return Quote(sample.origin, scored.loss, {"text": texts["text"]}, answer=_answer(scored, dataset.formatter))
    if isinstance(dataset, RecordDataset) and "text" in texts and texts.keys() <= {"text", "rejected"}:
        names = ["chosen", "rejected"] if "rejected" in texts else ["label"]
        if isinstance(dataset.formatter, JudgedFormatter):
            names = ["good answer" if np.all(sample.fields["label"]) else "bad answer"]
        texts = _prompt_and_answers(dataset.table[dataset.rows[number]], names, runtime.spec.tokenizer) or texts
    joined = {name: text if isinstance(text, str) else "\n".join(text) for name, text in texts.items() if text}
    return Quote(sample.origin, scored.loss, joined)


def _prompt_and_answers(row: Tokenized, names: Sequence[str], tokenizer: Tokenizer) -> dict[str, Any] | None:
    """Split each side of a row before its last run of supervised tokens, unless the sides share no prompt."""
    last_of_side = dict(zip(row.sides, zip(row.ids, row.supervised, strict=True), strict=True))
    prompts, answers = set(), []
    for ids, is_supervised in last_of_side.values():
        starts = np.flatnonzero(is_supervised[1:] & ~is_supervised[:-1]) + 1
        prompt, answer = np.split(ids, [starts.max(initial=0)])
        prompts.add(text_of(prompt, tokenizer))
        answers.append(text_of(answer, tokenizer, prompt).lstrip())
    if len(prompts) > 1 or "" in prompts:
        return None
    return {"prompt": prompts.pop(), **dict(zip(names, answers, strict=True))}


def _answer(scored: ScoredSample, formatter: ClassFormatter) -> Answer:
    labels, problem_type = formatter.head.labels, problem_type_of(formatter.head)
    if problem_type == ONE_LABEL:
        sides = [[labels[index]] for index in scored.outputs[0].tolist()]
    elif problem_type == MANY_LABELS:
        sides = [label_names(bits, labels) for bits in scored.outputs]
    else:
        sides = [[f"{value:.4g}" for value in values] for values in scored.outputs[0].tolist()]
    prediction, label = (first_few(names, _LABELS_SHOWN) or "no label" for names in sides)
    return Answer(label, prediction)


def _words(row: Tokenized, formatter: TagFormatter, outputs: Sequence[Sequence[int]]) -> list[Word]:
    """Decode the tagged words around the first mistake. A word without a tag joins the one before it."""
    parts = zip(row.ids, row.supervised, strict=True)
    pieces = list(chain.from_iterable(np.split(ids, np.flatnonzero(is_start))[1:] for ids, is_start in parts))
    mistake = next((place for place, (predicted, wanted) in enumerate(outputs) if predicted != wanted), 0)
    start = max(mistake - _WORDS_BEFORE_A_MISTAKE, 0) if len(pieces) > _WORDS_SHOWN else 0
    backend, labels = formatter.tokenizer.backend, formatter.head.labels
    hidden = set(backend.all_special_ids) - {backend.unk_token_id}
    return [
        Word(
            formatter.tokenizer.ids_to_text([token for token in ids.tolist() if token not in hidden]).strip(),
            labels[wanted],
            labels[predicted],
        )
        for ids, (predicted, wanted) in list(zip(pieces, outputs, strict=True))[start : start + _WORDS_SHOWN]
    ]


def _original_texts(dataset: RecordDataset, numbers: Sequence[int]) -> dict[_Place, list[str]]:
    """Read samples' texts as their file has them, since an encoder's tokens lose case and spacing.

    A record counts only if it still gives the same tokens. The file may have been edited or moved during the run.
    """
    formatter, source = dataset.formatter, dataset.table.source
    if source is None or len(dataset.table) > _MOST_ROWS_REREAD:
        return {}
    rows = {number: dataset.table[dataset.rows[number]] for number in numbers}
    wanted = {(row.origin, row.ids[0].tobytes()): number for number, row in rows.items()}
    origins = {origin for origin, _ in wanted}
    texts: dict[_Place, list[str]] = {}
    ignored = formatter.context.reading.ignored_fields or ()
    with suppress(IsotronError, OSError):
        for record in source.records(BadRecords(), formatter.read_options):
            if record.origin not in origins:
                continue
            encoded = list(formatter.encode([record], BadRecords()))
            parts = formatter.expanded(record.without(ignored)) if encoded else ()
            for part, row in zip(parts, encoded, strict=False):
                if (number := wanted.get((row.origin, row.ids[0].tobytes()))) is not None:
                    texts[dataset, number] = [piece.text for piece in formatter.sequences(part)[0]]
            if len(texts) == len(wanted):
                break
    return texts
