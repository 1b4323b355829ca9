"""The keys under `model.data`."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator

from isotron.configs.limits import Positions, SpanLength
from isotron.configs.predictions import PredictionConfig
from isotron.configs.section import Count, Positive, Probability, Section, Share, flatten

Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = ("train", "validation", "test")
Overlong = Literal["truncate", "drop", "error"]
DEFAULT_MAX_SEQ_LENGTH = 1024
_DEFAULT_HELD_OUT_OF_TEXT = 0.05
_RESERVED_TEMPLATE_KWARGS = {
    *("conversation", "conversations", "messages", "tools", "chat_template", "add_generation_prompt"),
    *("continue_final_message", "tokenize", "tokenizer_kwargs", "padding", "truncation", "max_length"),
    *("return_tensors", "return_dict", "return_assistant_tokens_mask", "sanitize_control_tokens"),
}
"""The arguments of transformers' `apply_chat_template` itself."""

Names = Annotated[list[str], BeforeValidator(lambda value: value if isinstance(value, list) else [str(value)])]


@dataclass(frozen=True, kw_only=True)
class DataConfig(Section):
    validation_fraction: Probability | None = None
    validation_drop_last: bool = False
    packed_sequence: Literal["auto", True, False] = "auto"
    share_prefixes: Literal["auto", True, False] = "auto"
    on_empty_mask: Literal["warn", "error"] = "warn"
    index_mapping_dir: str | None = None

    @classmethod
    def with_inherited_keys(cls, values: dict[str, Any]) -> dict[str, Any]:
        return values

    @property
    def held_out_fraction(self) -> float | None:
        """The share of the training data that becomes the validation set, if any does."""
        return self.validation_fraction or None

    def holds_out(self, split: Split) -> bool:
        """Tell whether `split` is one side of the training data."""
        return bool(self.held_out_fraction) and split != "test"

    @property
    def is_built_in(self) -> bool:
        """True if the user named no data at all."""
        raise NotImplementedError

    @property
    def sequence_length(self) -> int:
        """The number of positions that a new model needs for this data."""
        raise NotImplementedError

    def keys_for(self, split: Split) -> str:
        """Name the keys that give `split` its data, for error messages."""
        raise NotImplementedError

    def keys_naming(self, files: Mapping[Split, str], is_training: bool) -> dict[str, Any]:
        """Return the keys that make these files the data of their splits, for training or only for scoring."""
        return {"validation_fraction": None} if "validation" in files and not is_training else {}

    def with_keys(self, keys: Mapping[str, Any]) -> Self:
        """Set keys that are already valid, such as `train_ds.file_names`."""
        changed = self
        for key, value in keys.items():
            group, _, name = key.rpartition(".")
            value = replace(getattr(changed, group), **{name: value}) if group else value
            changed = replace(changed, **{group or name: value})
        return changed


def text_codec(name: str) -> str:
    try:
        "".encode(name)
    except LookupError as error:
        raise ValueError("the name of one of Python's text encodings, such as latin-1 or gbk") from error
    return name


def _distinct_names(names: list[str]) -> list[str]:
    if not 0 < len(names) == len({name.strip().casefold() for name in names} - {""}):
        raise ValueError("a list with a different name for each column")
    return names


Columns = str | Annotated[list[str], AfterValidator(_distinct_names)]
"""The name of a column, or of several."""


@dataclass(frozen=True, kw_only=True)
class RecordReading(Section):
    """The settings for reading any file of records."""

    encoding: Annotated[str, AfterValidator(text_codec)] | None = None
    column_names: Annotated[Names, AfterValidator(_distinct_names)] | None = None
    column_map: dict[str, str] = field(default_factory=dict)
    """The file's column for each field, by the field's usual name."""
    ignored_fields: Names | None = None
    special_tokens_as_text: bool = True


@dataclass(frozen=True, kw_only=True)
class ChatReading(RecordReading):
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    def problems(self) -> Iterator[str]:
        if problem := template_kwargs_problem(self.chat_template_kwargs):
            yield f"model.data.chat_template_kwargs {problem}"


def template_kwargs_problem(kwargs: Mapping[str, Any]) -> str | None:
    reserved = sorted(kwargs.keys() & _RESERVED_TEMPLATE_KWARGS)
    return f"has {reserved[0]!r}, which Isotron sets itself and is not a template argument." if reserved else None


@dataclass(frozen=True, kw_only=True)
class Truncation(Section):
    on_overlong: Overlong = "truncate"
    truncation_field: str | None = None
    truncation_method: Literal["right", "left"] = "right"


@dataclass(frozen=True, kw_only=True)
class Formatting(Truncation):
    """The settings that turn a record into tokens."""

    max_seq_length: Count | None = None
    prompt_template: str | None = None
    label_key: Columns | None = None
    add_bos: bool | None = None
    add_eos: bool = True


@dataclass(frozen=True, kw_only=True)
class RecordFiles(Formatting):
    file_names: Names | None = None


@dataclass(frozen=True, kw_only=True)
class TrainingFiles(RecordFiles):
    shuffle: bool = True
    drop_last: bool = False
    concat_sampling_probabilities: list[Positive] | None = None


@dataclass(frozen=True, kw_only=True)
class EvaluationFiles(RecordFiles, PredictionConfig):
    names: Names | None = None


@dataclass(frozen=True, kw_only=True)
class RecordData(DataConfig, RecordReading):
    """Files of records for each split."""

    train_ds: TrainingFiles = TrainingFiles()
    validation_ds: EvaluationFiles = EvaluationFiles()
    test_ds: EvaluationFiles = EvaluationFiles()

    @classmethod
    def with_inherited_keys(cls, values: dict[str, Any]) -> dict[str, Any]:
        sections = {f"{split}_ds": values.get(f"{split}_ds") or {} for split in SPLITS}
        if not all(isinstance(section, Mapping) for section in sections.values()):
            return values
        train = sections["train_ds"]
        inherited = {key.name: train[key.name] for key in fields(Formatting) if key.name in train}
        return values | {name: {**inherited, **section} for name, section in sections.items()}

    def for_scoring(self, prompt_template: str | None, positions: int) -> Self:
        """Return settings under which every record is scored, truncated to what the model can see."""
        files = self.validation_ds
        if prompt_template is not None:
            files = replace(files, prompt_template=prompt_template, label_key=None)
        length = files.max_seq_length or positions
        return replace(self, validation_ds=replace(files, on_overlong="truncate", max_seq_length=length))

    def files(self, split: Split) -> RecordFiles:
        return {"train": self.train_ds, "validation": self.validation_ds, "test": self.test_ds}[split]

    def has_records(self, split: Split) -> bool:
        return bool(self.files("train" if self.holds_out(split) else split).file_names) or self.is_built_in

    @property
    def is_built_in(self) -> bool:
        return all(self.files(split).file_names is None for split in SPLITS)

    @property
    def sequence_length(self) -> int:
        return max(self.files(split).max_seq_length or DEFAULT_MAX_SEQ_LENGTH for split in SPLITS)

    def keys_for(self, split: Split) -> str:
        return f"model.data.{'train' if self.holds_out(split) else split}_ds.file_names"

    def keys_naming(self, files: Mapping[Split, str], is_training: bool) -> dict[str, Any]:
        names = {f"{split}_ds.file_names": [name] for split, name in files.items()}
        return super().keys_naming(files, is_training) | names

    def problems(self) -> Iterator[str]:
        if self.validation_fraction and self.validation_ds.file_names:
            yield two_validation_sets("validation_ds.file_names")
        for key, section in (("validation_ds", self.validation_ds), ("test_ds", self.test_ds)):
            names = section.names
            files = section.file_names or []
            if names is not None and not len(names) == len(set(names)) >= max(len(files), 1):
                yield f"model.data.{key}.names must give a different name to each of the {len(files)} files."
        shares = self.train_ds.concat_sampling_probabilities
        files = self.train_ds.file_names or []
        if shares is not None and len(shares) != len(files):
            yield f"model.data.train_ds.concat_sampling_probabilities needs {len(files)} numbers, as file_names has."


@dataclass(frozen=True, kw_only=True)
class PromptData(RecordData):
    """Records of a prompt and its answer."""

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        for split in SPLITS:
            files = self.files(split)
            if files.file_names and files.truncation_method == "left" and files.truncation_field is None:
                yield (
                    f"model.data.{split}_ds.truncation_method=left trims the fields that truncation_field names, "
                    "and that is null. Name them there, or set it to auto for all but the label."
                )
                return


@dataclass(frozen=True, kw_only=True)
class ChatMarkers(Section):
    system_turn_start: str = "<extra_id_0>"
    turn_start: str = "<extra_id_1>"
    end_of_turn: str = "\n"
    end_of_name: str = "\n"


@dataclass(frozen=True, kw_only=True)
class FineTuningData(PromptData, ChatReading):
    answer_only_loss: bool = True
    chat: bool = False
    chat_prompt_tokens: ChatMarkers = ChatMarkers()
    chat_template: str | None = None

    @property
    def chat_template_name(self) -> str:
        """The phrase by which error messages refer to the chat template."""
        if self.chat:
            return "the template of model.data.chat=true"
        return f"the chat template {self.chat_template}" if self.chat_template else "the tokenizer's chat template"

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        yield from ChatReading.problems(self)
        if self.chat and self.chat_template:
            yield "model.data.chat=true chooses NeMo's markers, so model.data.chat_template must be null."
        if not self.chat and self.chat_prompt_tokens != ChatMarkers():
            yield "model.data.chat_prompt_tokens needs model.data.chat=true."


@dataclass(frozen=True)
class Blend:
    """The names of corpora. Without weights, each counts in proportion to its size."""

    prefixes: list[str]
    weights: list[float] | None

    @classmethod
    def parse(cls, value: Any) -> "Blend":
        items = value if isinstance(value, list) else [value]
        if not items or not all(isinstance(item, str | int | float) for item in items):
            raise ValueError("should be a path or a prefix, a list of them, or [weight, prefix, weight, prefix]")
        weights = [_number(item) for item in items[::2]]
        if len(items) == 1 or all(weight is None for weight in weights):
            return cls([str(item) for item in items], None)
        positive = [weight for weight in weights if weight is not None and weight > 0]
        if len(items) != 2 * len(positive):
            raise ValueError("should give a positive weight before every prefix, or no weights")
        return cls([str(item) for item in items[1::2]], positive)


@dataclass(frozen=True, kw_only=True)
class CorpusData(DataConfig):
    """Pretraining data: text files, record files, or tokens in Megatron's `.bin/.idx` format."""

    data_prefix: Any = None
    splits_string: str | None = None
    seq_length: Positions = 128
    text_key: str | None = None
    document_unit: Literal["file", "paragraph", "line"] = "file"
    encoding: Annotated[str, AfterValidator(text_codec)] | None = None
    column_names: Names | None = None

    @classmethod
    def with_inherited_keys(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Accept the other recipes' `file_names` for `data_prefix`. Their other keys stay, to be reported by name."""
        groups = {key: value for key, value in values.items() if key.endswith("_ds") and isinstance(value, Mapping)}
        values = {key: value for key, value in values.items() if key not in groups} | flatten(groups)
        if values.get("data_prefix") is not None:
            return values
        named = {split: names for split in SPLITS if (names := values.pop(f"{split}_ds.file_names", None))}
        return values | {"data_prefix": named["train"] if list(named) == ["train"] else named or None}

    @property
    def text_field(self) -> str:
        return self.text_key or "text"

    @property
    def text_settings(self) -> list[Any]:
        """The keys that say how files become documents."""
        return [self.text_field, self.document_unit, self.encoding, self.column_names]

    @property
    def has_default_split(self) -> bool:
        return self.validation_fraction is None and self.splits_string is None and not self._names_each_split

    @property
    def held_out_fraction(self) -> float | None:
        return self.validation_fraction  # Here 0 differs from null, which selects the default split.

    @property
    def held_out_of_text(self) -> float | None:
        """The share to hold out of a corpus that is given as text, or None if it is not divided by its content."""
        return _DEFAULT_HELD_OUT_OF_TEXT if self.has_default_split else self.held_out_fraction

    @property
    def _names_each_split(self) -> bool:
        return isinstance(self.data_prefix, Mapping)

    def prefix_key(self, split: Split) -> str:
        """Name the key that has the corpora of `split`."""
        named = "train" if self.holds_out(split) else split
        return "model.data.data_prefix" + f".{named}" * self._names_each_split

    @property
    def is_built_in(self) -> bool:
        return self.data_prefix is None

    @property
    def sequence_length(self) -> int:
        return self.seq_length

    def keys_for(self, split: Split) -> str:
        return f"model.data.data_prefix.{split}, or a share for it in model.data.splits_string"

    def keys_naming(self, files: Mapping[Split, str], is_training: bool) -> dict[str, Any]:
        if not is_training:
            return {"data_prefix": dict(files), "splits_string": None, "validation_fraction": None}
        named = self.data_prefix if isinstance(self.data_prefix, Mapping) else {"train": self.data_prefix}
        prefixes = {**named, **files}
        return {"data_prefix": prefixes if len(prefixes) > 1 else prefixes["train"]}

    def blend(self, split: Split) -> Blend | None:
        named = "train" if self.holds_out(split) else split
        value = self.data_prefix.get(named) if isinstance(self.data_prefix, Mapping) else self.data_prefix
        return None if value is None else Blend.parse(value)

    def share(self, split: Split) -> tuple[float, float]:
        """Return where `split` starts and ends among a corpus's documents, as fractions from 0 to 1."""
        if self.validation_fraction and split != "test":
            return (0, 1 - self.validation_fraction) if split == "train" else (1 - self.validation_fraction, 1)
        if isinstance(self.data_prefix, Mapping):
            return 0, 1
        if self.validation_fraction is not None and self.splits_string is None:
            return (0, 1) if split == "train" else (1, 1)
        parts = [_number(part) for part in re.split("[,/]", self.splits_string or "900,50,50")]
        weights = [part for part in parts if part is not None and part >= 0]
        if len(weights) != len(parts) or len(weights) > len(SPLITS) or not sum(weights):
            raise ValueError("should be up to three weights, for training, validation and test: 900,50,50")
        position = SPLITS.index(split)
        return sum(weights[:position]) / sum(weights), sum(weights[: position + 1]) / sum(weights)

    def problems(self) -> Iterator[str]:
        if self.validation_fraction and self.splits_string is not None:
            yield two_validation_sets("splits_string")
        if isinstance(self.data_prefix, Mapping):
            if self.validation_fraction and self.data_prefix.get("validation") is not None:
                yield two_validation_sets("data_prefix.validation")
            for name in self.data_prefix.keys() - set(SPLITS):
                yield f"model.data.data_prefix.{name} is not a split. Use train, validation or test."
            if self.splits_string is not None:
                yield "model.data.splits_string must be null when model.data.data_prefix names each split."
        for key, read in (("data_prefix", self.blend), ("splits_string", self.share)):
            try:
                for split in SPLITS:
                    read(split)
            except ValueError as error:
                yield f"model.data.{key} is {getattr(self, key)!r}, but {error}."


@dataclass(frozen=True, kw_only=True)
class GPTPretrainingData(CorpusData):
    shuffle_documents: bool = True
    eod_mask_loss: bool = False
    reset_position_ids: bool = False
    reset_attention_mask: bool = False


@dataclass(frozen=True, kw_only=True)
class MaskedCorpusData(CorpusData):
    masked_lm_prob: Share = 0.15
    whole_word_masking: bool = True

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if self.seq_length < 5:
            yield f"model.data.seq_length is {self.seq_length}, which leaves no room beside the special tokens."


@dataclass(frozen=True, kw_only=True)
class BertData(MaskedCorpusData):
    short_seq_prob: Probability = 0.1


@dataclass(frozen=True, kw_only=True)
class SpanCorruptionData(MaskedCorpusData):
    shuffle_documents: bool = True
    seq_length_dec: Positions = 128
    max_ngram_size: SpanLength = 10
    geometric_dist: bool = True
    respect_document_boundaries: bool = False

    @property
    def sequence_length(self) -> int:
        return max(self.seq_length, self.seq_length_dec)

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if (needed := max(round(self.masked_lm_prob * self.seq_length), 1) + 2) > self.seq_length_dec:
            yield f"model.data.seq_length_dec must be at least {needed} to hold model.data.masked_lm_prob of a window."


def names_a_corpus(model_keys: Mapping[str, Any]) -> bool:
    """Tell whether `model` keys that come without a recipe are for pretraining and not for fine-tuning."""
    data = model_keys.get("data")
    return isinstance(data, Mapping) and bool(data.keys() & {"data_prefix", "splits_string"})


def two_validation_sets(key: str) -> str:
    return f"model.data.validation_fraction and model.data.{key} both choose the validation set. Set one of them."


def _number(value: Any) -> float | None:
    try:
        number = float(value)
    except ValueError:
        return None
    return number if abs(number) < float("inf") else None
