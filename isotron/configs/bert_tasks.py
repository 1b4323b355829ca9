"""The keys of BERT's recipes for classifying, tagging and embedding."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from isotron.configs.architecture import Options
from isotron.configs.architecture.bert import Pooling, ProblemType
from isotron.configs.data import SPLITS, Formatting, Names, RecordData
from isotron.configs.section import Count, Positive

HIGHER_IS_BETTER = re.compile(r"val_(accuracy|f1|precision|recall|mrr|pearson|spearman)(_.+)?")
_PROMPT_KEYS = ("prompt_template", "add_bos", "add_eos", "truncation_field")


@dataclass(frozen=True, kw_only=True)
class LabelOptions(Options):
    labels: Names | None = None
    new_head: bool = False

    def problems(self) -> Iterator[str]:
        if self.labels is not None and not 0 < len(self.labels) == len(set(self.labels)):
            yield "model.labels should name each label once."


@dataclass(frozen=True, kw_only=True)
class ClassifyOptions(LabelOptions):
    task: Literal["classify"] = "classify"
    problem_type: ProblemType | None = None


@dataclass(frozen=True, kw_only=True)
class TagOptions(LabelOptions):
    task: Literal["tag"] = "tag"


@dataclass(frozen=True, kw_only=True)
class EmbedOptions(Options):
    task: Literal["embed"] = "embed"
    pooling: Pooling | None = None
    normalize_embeddings: bool | None = None
    similarity_scale: Positive = 20.0
    recall_at: tuple[Count, ...] = (1, 5, 10)


@dataclass(frozen=True, kw_only=True)
class TextData(RecordData):
    """Records of texts that an encoder reads as they are, with no prompt around them."""

    text_key: str | None = None
    text_pair_key: str | None = None

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        for key in _PROMPT_KEYS:
            harmless = (getattr(Formatting, key), "auto")  # truncation_field=auto trims any text, as BERT's tasks do.
            changed = [split for split in SPLITS if getattr(self.files(split), key) not in harmless]
            if changed:
                yield (
                    f"model.data.{changed[0]}_ds.{key} is for prompts, and BERT's tokenizer frames its texts itself. "
                    "Leave it out. model.data.text_key and text_pair_key name the fields."
                )
