"""The keys under `model.data` for pretraining, which reads corpora."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator

from isotron.configs.data import SPLITS, DataConfig, Names, Split, text_codec, two_validation_sets
from isotron.configs.limits import Positions, SpanLength
from isotron.configs.section import Probability, Share, flatten

_DEFAULT_HELD_OUT_OF_TEXT = 0.05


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


def _number(value: Any) -> float | None:
    try:
        number = float(value)
    except ValueError:
        return None
    return number if abs(number) < float("inf") else None
