"""The tasks of `isotron predict` for an encoder: classifying, tagging, embedding and filling masks."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from statistics import fmean
from typing import Any, ClassVar, NamedTuple, TypeVar

from isotron.commands.predict.inputs import LINE_FIELD
from isotron.commands.predict.journal import Prediction
from isotron.commands.predict.predictor import Predictor, marked, rounded
from isotron.commands.predict.request import Request
from isotron.commands.predict.text_columns import TextColumns, name_of, value_of
from isotron.configs.architecture.bert import DOCUMENT_PROMPTS, QUERY_PROMPT
from isotron.configs.data import Columns
from isotron.data.records.annotations import TEXT_FIELDS, WORD_FIELDS
from isotron.data.records.reading import Need, ReadOptions
from isotron.data.records.record import BadRecordError, Record, as_list, as_texts, plain_name
from isotron.data.records.retrieval import DOCUMENT_LISTS, DOCUMENTS, QUERIES
from isotron.data.records.texts import PARTNER_FIELDS, columns_of, text_piece
from isotron.data.samples import Sample
from isotron.data.text.piece import Piece
from isotron.models import bert_serving as serving
from isotron.models.bert_serving import Framed, Words
from isotron.specs.base import ModelSpec
from isotron.tasks.classify import TEXT_PAIRS
from isotron.tasks.label_metrics import as_bio, entity_tags
from isotron.tasks.masked_lm import encode_text
from isotron.tasks.tag import TagFormatter
from isotron.tasks.text_task import TextTask
from isotron.training.runtime import Runtime

T = TypeVar("T")


_BARE_TEXTS = (LINE_FIELD, "sentence")


class _TextPredictor(Predictor[T]):
    usual_names: ClassVar[Sequence[str]] = _BARE_TEXTS
    usual_pairs: ClassVar[Sequence[tuple[str, str]]] = ()

    def __init__(self, spec: ModelSpec[Any], request: Request) -> None:
        super().__init__(spec, request)
        self.texts = TextColumns(self.options, self.trained, self.usual_names, self.usual_pairs)
        self.read_options = ReadOptions(field_names=self.texts.names)
        if length := self.options.get("max_seq_length"):
            spec.data_context.length_limit(length, "--max-seq-length")
        if isinstance(spec.task, TextTask):
            self.head = spec.architecture.head
            self.formatter = spec.task.serving_formatter(spec.data_context, length)

    def columns(self, record: Record) -> list[Columns]:
        return [self.texts.first(record)]

    def remarks(self, record: Record) -> Iterator[str]:
        names = [name_of(record, key) for key in self.columns(record)]
        yield f"The model reads the column{'s' * (len(names) > 1)} {' and '.join(names)}."


def _what(record: Record, key: Columns) -> str:
    return f"the field {name_of(record, key)}"


def _text(record: Record, key: Columns) -> Piece:
    return text_piece(value_of(record, key), _what(record, key))


class _Pairs(NamedTuple):
    samples: list[Framed]
    is_list: bool
    """True if the second column lists documents, which each make a pair with the first."""


class Classifier(_TextPredictor[_Pairs]):
    task = "classify"
    doing = "Classifying"
    option_names = ("text_key", "text_pair_key", "max_seq_length", "probabilities")
    usual_pairs = (*TEXT_PAIRS, *((query, documents) for query in QUERIES for documents in DOCUMENT_LISTS))
    usual_names = tuple(dict.fromkeys(first for first, _ in TEXT_PAIRS))

    def __init__(self, spec: ModelSpec[Any], request: Request) -> None:
        super().__init__(spec, request)
        if len(self.head.labels) == 1 or self.head.problem_type == "regression":
            self.require_only(set(self.option_names) - {"probabilities"})
        needs = [Need("text", "texts", self.texts.names, "--text-key")]
        self.read_options = replace(self.read_options, needs=needs, guesses_columns="text_key" not in self.options)

    def columns(self, record: Record) -> list[Columns]:
        first = self.texts.first(record)
        return list(filter(None, [first, self.texts.second(record, first)]))

    def prepare(self, record: Record, index: int) -> _Pairs:
        first, *second = self.columns(record)
        text = _text(record, first)
        rows = [[text]]
        is_list = False
        if second:
            value, what = value_of(record, *second), _what(record, *second)
            documents = as_texts(value, what)
            rows, is_list = [[text, text_piece(each, what)] for each in documents], documents != [value]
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
    usual_names = (*WORD_FIELDS, *TEXT_FIELDS)

    def __init__(self, spec: ModelSpec[Any], request: Request) -> None:
        super().__init__(spec, request)
        self._entity_tags = dict(zip(self.head.labels, entity_tags(self.head.labels) or (), strict=False))
        words, tags = TagFormatter.needs
        trained = self.trained
        # Training may have chosen CoNLL's columns by their numbers.
        places = [list(filter(str.isdigit, columns_of(key))) for key in (trained.text_key, trained.label_key)]
        words = replace(words, key="--text-key", chosen=columns_of(self.options.get("text_key"))[:1] or places[0])
        tags = replace(tags, key="--column-names", chosen=places[1])
        self.read_options = replace(self.read_options, needs=[words, tags])

    def readable(self, record: Record) -> Record:
        """Find the text in the exports of annotation tools, whose offsets count its characters."""
        record = super().readable(record)
        if isinstance(nested := record.peek("data"), Mapping):  # Label Studio's.
            return replace(record, fields={**nested, **record.without(["data"]).fields})
        tokens = record.peek("tokens")
        is_prodigys = isinstance(tokens, list) and bool(tokens) and isinstance(tokens[0], Mapping)
        return record.without(["tokens"]) if is_prodigys else record

    def prepare(self, record: Record, index: int) -> tuple[Words, str | None]:
        (key,) = self.columns(record)
        value, what = value_of(record, key), _what(record, key)
        # A table's cell may spell a list, but a text may also begin with a bracket.
        is_list = key in WORD_FIELDS or (isinstance(value, str) and value.lstrip().startswith(("['", '["')))
        words = as_list(value, what) if is_list else value
        text = None if isinstance(words, list) else text_piece(value, what).text
        return serving.in_words(self.formatter, record.origin, text or words, what), text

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
    usual_names = (*_BARE_TEXTS, *QUERIES, *DOCUMENTS, *PARTNER_FIELDS)

    def __init__(self, spec: ModelSpec[Any], request: Request) -> None:
        super().__init__(spec, request)
        head = self.head
        name, text = self.options.get("prompt_name"), self.options.get("prompt")
        by_role = {QUERY_PROMPT: head.query_prompt, DOCUMENT_PROMPTS[0]: head.document_prompt}
        self._chosen = by_role[name] if name in by_role else serving.chosen_prompt(head, name, text)
        prompts = {self._chosen, *by_role.values()}
        self._unpooled = {prompt: self.formatter.unpooled_tokens(prompt) for prompt in prompts}

    def columns(self, record: Record) -> list[Columns]:
        return [self.texts.first(record, self.trained.text_pair_key)]

    def _prompt(self, column: Columns) -> str:
        """Choose the prompt that an option names, or else the one that training gives that column."""
        if self.options.keys() & {"prompt", "prompt_name"}:
            return self._chosen
        query, document = self.head.query_prompt, self.head.document_prompt
        trained = self.trained
        roles = [(columns_of(trained.text_key), query), (columns_of(trained.text_pair_key), document)]
        roles += [(QUERIES, query), (DOCUMENTS, document)]
        own = plain_name(columns_of(column)[0])
        return next((prompt for names, prompt in roles if own in map(plain_name, names)), self._chosen)

    def remarks(self, record: Record) -> Iterator[str]:
        yield from super().remarks(record)
        if prompt := self._prompt(*self.columns(record)):
            yield f"Each text gets the prompt {prompt!r}."
        elif any(self.head.prompts.values()) and not self.options.keys() & {"prompt", "prompt_name"}:
            yield f"Texts get no prompt. --prompt-name chooses one of the model's: {', '.join(self.head.prompts)}."

    def prepare(self, record: Record, index: int) -> tuple[Framed, int]:
        (name,) = self.columns(record)
        prompt = self._prompt(name)
        tokenized = self.formatter.tokenized_with_prompt(_text(record, name).text, prompt)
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
        tokens = encode_text(_text(record, name).text, "it", self.spec.data_context)
        if backend.mask_token_id not in tokens:
            problem = BadRecordError(f"{_what(record, name)} has no {backend.mask_token} to fill.")
            problem.advice = "This model has no other head. To embed the texts, add --task embed."
            raise problem
        return Sample(origin=record.origin, tokens=tokens, labels={})

    def run(self, runtime: Runtime, prepared: Sequence[Sample]) -> Iterator[Prediction]:
        for masks in serving.filled_masks(runtime, prepared, top_k=1):
            yield {
                "prediction": [best["token"].strip() for (best,) in masks],
                "probability": [rounded(best["probability"]) for (best,) in masks],
            }
