"""The config keys of BERT's recipes for classifying, tagging and embedding."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from isotron.configs.architecture import Options
from isotron.configs.architecture.bert import Pooling, ProblemType, Similarity
from isotron.configs.data import SPLITS, Columns, Formatting, Names, RecordData
from isotron.configs.section import Count, Positive

_PROMPT_KEYS = ("prompt_template", "add_bos", "add_eos", "truncation_field")


@dataclass(frozen=True, kw_only=True)
class LabelOptions(Options):
    labels: Names | None = None
    new_head: bool = False
    no_label: Names | None = None
    """The values that mean that a row has no label. None selects the usual ones."""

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
    similarity_fn_name: Similarity | None = None
    similarity_scale: Positive | None = None
    prompts: dict[str, str] = field(default_factory=dict)
    """Prompts by name. Each replaces the restored model's prompt of the same name."""
    default_prompt_name: str | None = None
    """The prompt that `embed` adds. None keeps the restored model's, and an empty name means no prompt."""
    include_prompt: bool | None = None
    min_positive_score: Positive | None = None
    recall_at: tuple[Count, ...] = (1, 5, 10)


@dataclass(frozen=True, kw_only=True)
class TextData(RecordData):
    """Records of bare texts for an encoder, with no prompt template."""

    text_key: Columns | None = None
    text_pair_key: Columns | None = None
    special_tokens_as_text: bool = False
    """Off by default: an encoder has no turns to forge, and users write "title [SEP] abstract" on purpose."""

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
