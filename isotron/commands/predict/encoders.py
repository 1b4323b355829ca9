"""The tasks of `isotron predict` for an encoder: classifying, tagging, embedding and filling masks."""

from collections.abc import Iterator, Sequence
from itertools import islice
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

from isotron.commands.predict.inputs import LINE_FIELD
from isotron.commands.predict.journal import Prediction
from isotron.commands.predict.predictor import Predictor, marked, missing_column, rounded
from isotron.commands.predict.request import Request
from isotron.configs.architecture.bert import DOCUMENT_PROMPTS, QUERY_PROMPT
from isotron.configs.data import Columns
from isotron.data.records.record import BadRecordError, Record, as_texts
from isotron.data.records.retrieval import _DOCUMENT_LISTS, _DOCUMENTS, _QUERIES
from isotron.data.records.texts import PARTNER_FIELDS, columns_of, joined_text, text_piece
from isotron.data.samples import Sample
from isotron.models import bert_serving as serving
from isotron.models.bert_serving import Framed, Words
from isotron.specs.base import ModelSpec
from isotron.tasks.classify import _TEXT_FIELDS
from isotron.tasks.label_metrics import as_bio, entity_tags
from isotron.tasks.masked_lm import encode_text
from isotron.tasks.text_task import TextTask
from isotron.training.runtime import Runtime

T = TypeVar("T")


class _TextPredictor(Predictor[T]):
    """Finds a record's text: in the column that an option names, the one of training, or one with a usual name."""

    usual_names: Sequence[str] = (LINE_FIELD, "sentence")

    def __init__(self, spec: ModelSpec[Any], request: Request) -> None:
        super().__init__(spec, request)
        trained = self.trained
        named = [*map(self.options.get, ("text_key", "text_pair_key")), trained.text_key, trained.text_pair_key]
        self.field_names = [*(name for key in named for name in columns_of(key)), *self.usual_names]
        context = spec.data_context
        length = context.length_limit(self.options.get("max_seq_length"), "--max-seq-length")
        if isinstance(spec.task, TextTask):
            self.head = spec.architecture.head
            self.formatter = spec.task.serving_formatter(context, length if "max_seq_length" in self.options else None)

    def columns(self, record: Record) -> list[Columns]:
        return [self.text_column(record, self.trained.text_key)]

    def text_column(self, record: Record, *trained: Columns | None, usual: Sequence[str] | None = None) -> Columns:
        if name := self.options.get("text_key"):
            return _required(record, name, "--text-key")
        known = list(filter(None, trained))
        usual = self.without_label(usual or self.usual_names)
        if name := next((key for key in known if _has(record, key)), None) or record.first_of(*usual):
            return name
        if name := next(filter(record.is_present, usual), None):
            return name
        wanted = f"{known[0]!r}, which the model was trained on" if known else f"{usual[0]!r}, or of another usual name"
        raise missing_column(record, wanted, "--text-key")

    def without_label(self, names: Sequence[str]) -> list[str]:
        label = Record("", dict.fromkeys(columns_of(self.trained.label_key)))
        return [name for name in names if not label.is_present(name)]

    def remarks(self, record: Record) -> Iterator[str]:
        names = self.columns(record)
        yield f"The model reads the column{'s' * (len(names) > 1)} {' and '.join(map(repr, names))}."


def _required(record: Record, name: str, flag: str) -> str:
    if not record.is_present(name):
        raise missing_column(record, repr(name), flag)
    return name


def _has(record: Record, key: Columns) -> bool:
    return all(map(record.is_present, columns_of(key)))


def _value(record: Record, key: Columns) -> Any:
    """Return a column's value, or the texts of several columns, joined as in training."""
    return record.get(key) if isinstance(key, str) else joined_text(record, key, "the model").text


def _what(name: Columns) -> str:
    return f"the field {name!r}"


class _Pairs(NamedTuple):
    samples: list[Framed]
    is_list: bool
    """True if the second column lists documents, which each make a pair with the first."""


class Classifier(_TextPredictor[_Pairs]):
    task = "classify"
    doing = "Classifying"
    option_names = ("text_key", "text_pair_key", "max_seq_length", "probabilities")
    _usual_pairs = (*_TEXT_FIELDS, *((query, documents) for query in _QUERIES for documents in _DOCUMENT_LISTS))
    usual_names = tuple(dict.fromkeys(first for first, _ in _usual_pairs))

    def __init__(self, spec: ModelSpec[Any], request: Request) -> None:
        super().__init__(spec, request)
        if len(self.head.labels) == 1 or self.head.problem_type == "regression":
            self.require_only(set(self.option_names) - {"probabilities"})

    def columns(self, record: Record) -> list[Columns]:
        trained = self.trained
        pairs = [
            pair for pair in self._usual_pairs if len(self.without_label(pair)) == 2 and record.is_present(pair[1])
        ]
        first = self.text_column(record, trained.text_key, usual=[*(first for first, _ in pairs), *self.usual_names])
        if second := self.options.get("text_pair_key"):
            return [first, _required(record, second, "--text-pair-key")]
        if trained.text_pair_key and _has(record, trained.text_pair_key):
            return [first, trained.text_pair_key]
        partners = [second for name, second in pairs if name == first]
        if second := record.first_of(*partners):
            return [first, second]
        if trained.text_pair_key:
            raise missing_column(
                record, f"{trained.text_pair_key!r}, which the model was trained on", "--text-pair-key"
            )
        if isinstance(first, str) and first in PARTNER_FIELDS and "text_key" not in self.options:
            return [first, _required(record, PARTNER_FIELDS[first], "--text-pair-key")]
        return [first]

    def prepare(self, record: Record, index: int) -> _Pairs:
        first, *others = self.columns(record)
        text = text_piece(_value(record, first), _what(first))
        rows = [[text]]
        is_list = False
        for name in others:
            seconds = as_texts(_value(record, name), _what(name))
            is_list = seconds != [_value(record, name)]
            rows = [[text, text_piece(each, _what(name))] for each in seconds]
        formatter = self.formatter
        return _Pairs([serving.framed(formatter, record.origin, formatter.tokenized(row)) for row in rows], is_list)

    def run(self, runtime: Runtime, prepared: Sequence[_Pairs]) -> Iterator[Prediction]:
        samples = [sample for row in prepared for sample, _ in row.samples]
        results = map(self._prediction, serving.classified(runtime, samples))
        for row in prepared:
            own = list(islice(results, len(row.samples)))
            lists = {name: [each[name] for each in own] for name in (own[0] if own else ["prediction"])}
            yield marked(lists if row.is_list else own[0], any(each.is_truncated for each in row.samples))

    def _prediction(self, result: dict[str, Any]) -> Prediction:
        if len(self.head.labels) == 1:
            return {"prediction": rounded(result["score"])}
        label = result["label"]
        if (probabilities := result.get("probabilities")) is None:
            return {"prediction": rounded(label)}
        own = [probabilities[name] for name in label] if isinstance(label, list) else probabilities[label]
        prediction = {"prediction": label, "probability": rounded(own)}
        if "probabilities" in self.options:
            prediction["probabilities"] = {name: rounded(value) for name, value in probabilities.items()}
        return prediction


class Tagger(_TextPredictor[tuple[Words, str | None]]):
    """Predicts in the form of training's labels: a tag for each of a list of words, and spans for a text."""

    task = "tag"
    doing = "Tagging"
    option_names = ("text_key", "max_seq_length")
    usual_names = ("tokens", "words", *_TextPredictor.usual_names)

    def __init__(self, spec: ModelSpec[Any], request: Request) -> None:
        super().__init__(spec, request)
        self._entity_tags = dict(zip(self.head.labels, entity_tags(self.head.labels) or (), strict=False))

    def prepare(self, record: Record, index: int) -> tuple[Words, str | None]:
        (name,) = self.columns(record)
        value = _value(record, name)
        words = as_texts(value, _what(name))
        text = text_piece(value, _what(name)).text if words == [value] else None
        return serving.in_words(self.formatter, record.origin, text or words, _what(name)), text

    def run(self, runtime: Runtime, prepared: Sequence[tuple[Words, str | None]]) -> Iterator[Prediction]:
        results = serving.tagged(runtime, [words for words, _ in prepared])
        for words, (_, text) in zip(results, prepared, strict=True):
            spans = [_span(words, start, end, label, text) for start, end, label in self._runs(words)]
            if text is not None:
                yield {"prediction": spans}
            else:
                yield {"prediction": [word["tag"] for word in words]} | (
                    {"entities": spans} if self._entity_tags else {}
                )

    def _runs(self, words: Sequence[dict[str, Any]]) -> list[tuple[int, int, str]]:
        """List the words at which each entity starts and ends, and its type. Other tags give a run for each word."""
        if not self._entity_tags:
            return [(index, index + 1, word["tag"]) for index, word in enumerate(words)]
        runs: list[tuple[int, int, str]] = []
        for index, tag in enumerate(as_bio([self._entity_tags[word["tag"]] for word in words])):
            if tag != "O":
                runs.append((index if tag.startswith("B") else runs.pop()[0], index + 1, tag[2:]))
        return runs


def _span(words: Sequence[dict[str, Any]], start: int, end: int, label: str, text: str | None) -> dict[str, Any]:
    """Describe a run of words. Its `start` and `end` count the characters of a text, or else the words."""
    own = words[start:end]
    if text is not None:
        start, end = own[0]["start"], own[-1]["end"]
    spelt = " ".join(str(word["word"]) for word in own) if text is None else text[start:end]
    probability = rounded(fmean(word["probability"] for word in own))
    return {"text": spelt, "label": label, "start": start, "end": end, "probability": probability}


class Embedder(_TextPredictor[tuple[Framed, int]]):
    task = "embed"
    doing = "Embedding"
    option_names = ("text_key", "max_seq_length", "prompt", "prompt_name")
    usual_names = (*_TextPredictor.usual_names, *_QUERIES, *_DOCUMENTS)

    def __init__(self, spec: ModelSpec[Any], request: Request) -> None:
        super().__init__(spec, request)
        head = self.head
        name, text = self.options.get("prompt_name"), self.options.get("prompt")
        by_role = {QUERY_PROMPT: head.query_prompt, DOCUMENT_PROMPTS[0]: head.document_prompt}
        self._chosen = by_role[name] if name in by_role else serving.chosen_prompt(head, name, text)
        prompts = {self._chosen, *by_role.values()}
        self._unpooled = {prompt: self.formatter.unpooled_tokens(prompt) for prompt in prompts}

    def columns(self, record: Record) -> list[Columns]:
        return [self.text_column(record, self.trained.text_key, self.trained.text_pair_key)]

    def _prompt(self, column: Columns) -> str:
        """Choose the prompt that an option names, or else the one that training gives that column."""
        if self.options.keys() & {"prompt", "prompt_name"}:
            return self._chosen
        is_named = Record("", dict.fromkeys(columns_of(column))).is_present
        for names, prompt in (
            (columns_of(self.trained.text_key), self.head.query_prompt),
            (columns_of(self.trained.text_pair_key), self.head.document_prompt),
            (_QUERIES, self.head.query_prompt),
            (_DOCUMENTS, self.head.document_prompt),
        ):
            if any(map(is_named, names)):
                return prompt
        return self._chosen

    def remarks(self, record: Record) -> Iterator[str]:
        yield from super().remarks(record)
        if prompt := self._prompt(*self.columns(record)):
            yield f"Each text gets the prompt {prompt!r}."
        elif any(self.head.prompts.values()) and not self.options.keys() & {"prompt", "prompt_name"}:
            yield f"Texts get no prompt. --prompt-name chooses one of the model's: {', '.join(self.head.prompts)}."

    def prepare(self, record: Record, index: int) -> tuple[Framed, int]:
        (name,) = self.columns(record)
        prompt = self._prompt(name)
        tokenized = self.formatter.tokenized_with_prompt(text_piece(_value(record, name), _what(name)).text, prompt)
        return serving.framed(self.formatter, record.origin, tokenized), self._unpooled[prompt]

    def run(self, runtime: Runtime, prepared: Sequence[tuple[Framed, int]]) -> Iterator[Prediction]:
        texts, unpooled = zip(*prepared, strict=True)
        vectors = serving.embedded(runtime, [text.sample for text in texts], unpooled, None)
        for vector, text in zip(vectors.tolist(), texts, strict=True):
            yield marked({"prediction": rounded(vector)}, text.is_truncated)


class MaskFiller(_TextPredictor[Sample]):
    task = "fill-mask"
    doing = "Filling the masks of"
    option_names = ("text_key",)

    def prepare(self, record: Record, index: int) -> Sample:
        (name,) = self.columns(record)
        backend = self.spec.tokenizer.backend
        tokens = encode_text(text_piece(_value(record, name), _what(name)).text, "it", self.spec.data_context)
        if backend.mask_token_id not in tokens:
            problem = BadRecordError(f"{_what(name)} has no {backend.mask_token} to fill.")
            problem.advice = "This model has no other head. To embed the texts, add --task embed."
            raise problem
        return Sample(origin=record.origin, tokens=tokens, labels={})

    def run(self, runtime: Runtime, prepared: Sequence[Sample]) -> Iterator[Prediction]:
        for masks in serving.filled_masks(runtime, prepared, top_k=1):
            yield {
                "prediction": [best["token"].strip() for (best,) in masks],
                "probability": [rounded(best["probability"]) for (best,) in masks],
            }
