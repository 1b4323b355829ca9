"""The tasks of `isotron predict` for GPT, T5 and NeVA: generating answers, and scoring those of the records."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from isotron.commands.predict.inputs import LINE_FIELD
from isotron.commands.predict.journal import Prediction
from isotron.commands.predict.predictor import Predictor, column_list, marked, missing_column, rounded
from isotron.commands.predict.request import GENERATION_OPTIONS, Request
from isotron.commands.predict.text_columns import require_columns, value_of
from isotron.data.records.bad_records import BadRecords
from isotron.data.records.encoding import Formatter
from isotron.data.records.formats import Formatted
from isotron.data.records.messages import CONVERSATION_FIELDS, as_turns, conversation_field
from isotron.data.records.pairs import read_pair
from isotron.data.records.reading import ReadOptions
from isotron.data.records.record import BadRecordError, Record
from isotron.data.records.texts import columns_of
from isotron.data.samples import Sample
from isotron.data.text.template import PromptTemplate
from isotron.data.text.tokenizer import prompt_template_of
from isotron.data.vision.images import ImageFolder
from isotron.errors import IsotronError
from isotron.generation.sampling import Generation, Prompt, require_room
from isotron.losses import CrossEntropy
from isotron.models.record_prompts import (
    BESIDE_A_CHAT,
    CHOSEN,
    QUESTIONS,
    RecordPrompts,
    image_prompt,
    image_question,
    with_defaults,
)
from isotron.seeding import derive_seed
from isotron.specs.base import ModelSpec
from isotron.tasks.image_chat import ImageChatFormatter
from isotron.tasks.reward import LastReward, RewardFormatter, RewardTask
from isotron.training.runtime import Runtime

_CHAT_OPTIONS = ("tools", "chat_template_kwargs")
_OPTIONS_BY_KIND = {
    "gpt": ("prompt_template", "chat", *_CHAT_OPTIONS),
    "t5": ("prompt_template", "max_seq_length"),
    "neva": ("image_folder", "chat", *_CHAT_OPTIONS),
}
_ANSWER = "the answer"
_SIDE = "the side"


def _parsed(template: str) -> PromptTemplate:
    return PromptTemplate(template, "--prompt-template", lambda name, is_label: False)


def _image_formatter(spec: ModelSpec[Any], request: Request) -> ImageChatFormatter:
    folder = Path(request.options.get("image_folder") or Path(request.input).parent).expanduser()
    return ImageChatFormatter(spec.task.data, spec.data_context.without_fields(), ImageFolder(folder))


class _Template:
    """A prompt template, which need not end with the answer's placeholder as those of training do."""

    def __init__(self, text: str, spec: ModelSpec[Any], as_chat: bool) -> None:
        parsed = _parsed(text)
        has_answer = parsed.label is not None and len(parsed.field_names) > 1
        self.text = text
        self.inputs = [name for name in parsed.field_names if not (has_answer and name == parsed.label)]
        self.prompts = RecordPrompts(spec, text if has_answer else f"{text}{{{_ANSWER}}}", as_chat)

    def fits(self, record: Record) -> bool:
        return all(map(record.is_present, self.inputs))


class Generator(Predictor[tuple[Prompt, bool]]):
    task = "generate"
    doing = "Answering"
    option_names = ("text_key", *GENERATION_OPTIONS, *(name for each in _OPTIONS_BY_KIND.values() for name in each))

    def __init__(self, spec: ModelSpec[Any], request: Request) -> None:
        super().__init__(spec, request)
        options = self.options
        self.require_only(("text_key", *GENERATION_OPTIONS, *_OPTIONS_BY_KIND[spec.kind]))
        config = request.generation()
        # As a prompt's own limit, --max-length lets a long prompt have as many new tokens as the model has room for.
        self._max_length = config.max_length
        self._config = replace(config, max_length=None) if config.max_length else config
        self.rows_at_once = 2 * config.batch_size
        self._defaults = {name: options[name] for name in _CHAT_OPTIONS if name in options}
        if options.get("chat") is False and (self._defaults or spec.kind == "neva"):
            raise IsotronError("NeVA, --tools and --chat-template-kwargs need a chat. Leave out --no-chat.")
        as_chat = options.get("chat", bool(self._defaults) or self.trained.prompt_format == "chat")
        self._source_limit = spec.data_context.length_limit(options.get("max_seq_length"), "--max-seq-length")

        self._template = None
        if spec.kind == "neva":
            self._images = _image_formatter(spec, request)
        else:
            self._by_fields = RecordPrompts(spec, None, as_chat)
            if (text := options.get("prompt_template", prompt_template_of(spec.tokenizer))) is not None:
                self._template = _Template(text, spec, as_chat)
        self._place = self._place_for_a_bare_text()
        named = [*(self._template.inputs if self._template else ()), *columns_of(options.get("text_key"))]
        usual = [*QUESTIONS, LINE_FIELD, *CONVERSATION_FIELDS]
        self.read_options = ReadOptions(field_names=[*named, *self.trained.names, *usual])

    def _place_for_a_bare_text(self) -> str:
        """Name the field in which a text is laid out as the prompts of training were."""
        last_format = None if "prompt_template" in self.options else self.trained.prompt_format
        if self._template and len(self._template.inputs) == 1 and not last_format:
            return self._template.inputs[0]
        return "instruction" if last_format == "alpaca" else "prompt"

    def prepare(self, record: Record, index: int) -> tuple[Prompt, bool]:
        prompt = self._prompt(self._question(record))
        prompt = replace(prompt, max_length=self._max_length, seed=derive_seed(self._config.seed or 0, index))
        source = prompt.sample.source
        is_truncated = source is not None and len(source) > self._source_limit
        if source is not None and is_truncated:  # The last token stays, since it marks the end.
            kept = np.append(source[: self._source_limit - 1], source[-1])
            prompt = replace(prompt, sample=replace(prompt.sample, source=kept))
        require_room(prompt, "its prompt", self.spec.architecture, self._config)
        return prompt, is_truncated

    def _question(self, record: Record) -> Record:
        """Put a bare text where the model expects its question, and add the options' tools."""
        if key := require_columns(record, self.options.get("text_key"), "--text-key") or self._bare_text(record):
            _require_text(record, columns_of(key))
            beside = {name: record.get(name) for name in BESIDE_A_CHAT if record.has(name)}
            record = Record(record.origin, {**beside, self._place: value_of(record, key)})
        return with_defaults(record, self._defaults)

    def _bare_text(self, record: Record) -> str | None:
        """Name the field that is the record's whole question, if its own name would choose the wrong layout."""
        has_a_layout = self._place != "prompt" or self.options.get("chat") is False
        if not has_a_layout or self._uses_template(record) or conversation_field(record) or record.has("context"):
            return None
        names = list(filter(record.has, QUESTIONS)) or list(filter(record.is_present, [LINE_FIELD]))
        if len(names) != 1 or ("prompt_template" in self.options and names != [LINE_FIELD]):
            return None
        return None if isinstance(as_turns(record.peek(names[0])), list) else names[0]

    def _uses_template(self, record: Record) -> bool:
        return self._template is not None and self._template.fits(record)

    def _prompt(self, record: Record) -> Prompt:
        template = self._template
        if template and ("prompt_template" in self.options or template.fits(record)):
            require_columns(record, template.inputs, "--prompt-template")
            _require_text(record, template.inputs)
            return template.prompts.prompt(record)
        names = [*QUESTIONS, LINE_FIELD, "segments", *CHOSEN]
        if not conversation_field(record):
            if not any(map(record.is_present, names)):
                raise self._no_prompt(record)
            _require_text(record, list(filter(record.is_present, names)))
        if self.spec.kind == "neva":
            return image_prompt(Record(record.origin, image_question(record)), self._images, None)
        return self._by_fields.prompt(record)

    def _no_prompt(self, record: Record) -> BadRecordError:
        flags = "--text-key" + ", or lay out several with --prompt-template" * (self.spec.kind != "neva")
        if self._template is None:
            mapped = [column for name, column in record.column_map.items() if name in (*QUESTIONS, "messages")]
            usual = "'messages' or 'prompt', or of another usual name"
            return missing_column(record, f"{mapped[0]!r}, which the model was trained on" if mapped else usual, flags)
        missing = next(name for name in self._template.inputs if not record.is_present(name))
        return missing_column(record, f"{missing!r}, which the model's template {self._template.text!r} has", flags)

    def remarks(self, record: Record) -> Iterator[str]:
        question = self._question(record)
        if self._template and not (self._uses_template(question) or self.trained.prompt_format):
            yield (
                f"The model's prompt template, {self._template.text!r}, is not used, since the input has the columns "
                f"{column_list(record)}. --prompt-template can lay those out."
            )
        if self.spec.kind != "gpt" or conversation_field(question) or "chat" in self.options or self._defaults:
            return
        if self.trained.prompt_format == "chat":
            yield "The model was trained on chats, so each prompt is a user's turn. --no-chat continues it as a text."
        elif self.spec.tokenizer.backend.chat_template and not (self._template or self.trained.column_map):
            is_continued = question.first_of("prompt", LINE_FIELD) and not self._prompt(question).end_marker
            if is_continued:
                yield "The model continues each text. To make each a user's turn of a chat, add --chat."

    def run(self, runtime: Runtime, prepared: Sequence[tuple[Prompt, bool]]) -> Iterator[Prediction]:
        prompts, truncated = zip(*prepared, strict=True)
        results = Generation(runtime.engine, self.spec.tokenizer, self._config).run(prompts)
        answers = zip(results["completions"], results["finish_reasons"], truncated, strict=True)
        for text, reason, is_truncated in answers:
            # One space only joins the answer to its prompt. Several are the answer's own indentation.
            answer = text if text.startswith("  ") else text.removeprefix(" ")
            yield marked({"prediction": answer} | ({} if reason == "stop" else {"cut": reason}), is_truncated)


def _require_text(record: Record, names: Sequence[str]) -> None:
    """Refuse a record in which all the fields that make up the prompt are empty."""
    if names and not any(record.has(name) and str(record.peek(name)).strip() for name in names):
        raise BadRecordError(f"the field {names[0]!r} is empty.")


class _EitherSideFormatter(RewardFormatter):
    """Formats a prompt and its answer, or else each side of a preference pair as a sample of its own."""

    def expanded(self, record: Record) -> Sequence[Record]:
        if not record.first_of(*CHOSEN, "rejected_response", "rejected_messages"):
            return [record]
        return [replace(record, fields={**record.fields, _SIDE: side}) for side in (0, 1)]

    def formatted(self, record: Record) -> Formatted:
        side = record.get(_SIDE)
        return super().formatted(record) if side is None else read_pair(record, self.formats)[side]


class _RaisedAtOnce(BadRecords):
    def add(self, origin: str, problem: object) -> None:
        error = BadRecordError(str(problem))
        error.advice = "Name the columns in --prompt-template, which ends with the answer: '{question} {answer}'."
        raise error


class _Scored(NamedTuple):
    samples: list[Sample]
    is_truncated: bool


class Scorer(Predictor[_Scored]):
    """Computes a reward model's reward for each record's answer, or a language model's mean loss over its tokens."""

    task = "score"
    doing = "Scoring"
    option_names = ("prompt_template", "image_folder")

    def __init__(self, spec: ModelSpec[Any], request: Request) -> None:
        super().__init__(spec, request)
        self.require_only(["image_folder" if spec.kind == "neva" else "prompt_template"])
        self._is_reward = isinstance(spec.task, RewardTask)
        context = spec.data_context.without_fields()
        template = self.options.get("prompt_template")
        self._formatter: Formatter
        if spec.kind == "neva":
            self._formatter = _image_formatter(spec, request)
        elif self._is_reward:
            data = spec.task.data.for_scoring(template, context.positions)
            self._formatter = _EitherSideFormatter(data, "validation", context)
        else:
            self._formatter = spec.task.scoring_formatter(template, context)
        self.read_options = ReadOptions(field_names=[*self._formatter.field_names, *self.trained.names])

    def prepare(self, record: Record, index: int) -> _Scored:
        rows = list(self._formatter.encode([record], _RaisedAtOnce()))
        if not all(row.targets for row in rows):
            reason = "its answer begins past the length limit" if rows[0].excess else "it has no answer to score"
            raise BadRecordError(f"{reason}.")
        samples = list(map(self._formatter.sample, rows))
        for sample in samples:
            self.spec.data_context.require_in_vocabulary(0, int(sample.tokens.max()), "it")
            for load in sample.images:  # A missing image must fail this row alone.
                load()
        return _Scored(samples, any(row.excess for row in rows))

    def run(self, runtime: Runtime, prepared: Sequence[_Scored]) -> Iterator[Prediction]:
        samples = [sample for row in prepared for sample in row.samples]
        values = iter(runtime.evaluate_each(samples, LastReward() if self._is_reward else CrossEntropy()))
        for row in prepared:
            names = ("prediction", "rejected")[: len(row.samples)]
            yield marked({name: rounded(next(values)) for name in names}, row.is_truncated)
