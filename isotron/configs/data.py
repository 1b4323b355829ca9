"""The keys under `model.data` that all recipes share, and those for files of records."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator

from isotron.configs.predictions import PredictionConfig
from isotron.configs.section import Count, Positive, Probability, Section

Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = ("train", "validation", "test")
Overlong = Literal["truncate", "drop", "error"]
DEFAULT_MAX_SEQ_LENGTH = 1024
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


def two_validation_sets(key: str) -> str:
    return f"model.data.validation_fraction and model.data.{key} both choose the validation set. Set one of them."
