"""How a model was trained, in a form that may be published. A run saves it with the model, for the model card.

It has numbers, names on the Hub and the prompts' format. It has no name of a local file and no text of any sample.
"""

import json
import math
import re
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter

from isotron.atomic import written_aside
from isotron.configs.data import RecordData
from isotron.configs.files import read_json_value
from isotron.configs.job import Job
from isotron.convert.checkpoint.manifest import Manifest, is_checkpoint
from isotron.convert.folders import SUMMARY_FILE
from isotron.convert.spares import run_folder_of
from isotron.data.records.bad_records import BadRecords
from isotron.data.records.dataset import RecordDataset
from isotron.data.records.formats import ALPACA, DEFAULT_TEMPLATE
from isotron.data.records.pairs import read_pair
from isotron.data.records.prompts import TemplateFormatter
from isotron.data.records.readers.sources import matching_names, open_records
from isotron.data.records.record import BadRecordError, Record
from isotron.data.samples import Mixture
from isotron.data.text.chat.conversation import Conversation
from isotron.errors import IsotronError
from isotron.runs import stored_run
from isotron.runs.identity import START, fingerprint_key
from isotron.specs.base import ModelSpec
from isotron.tasks.classify import ClassFormatter

CHAT = "chat"
PAIR = "pair"
PLAIN_TEXT = "{text}{continuation}"

_LOCAL = "local"
_OF_ONE_FILE = "val_dropped_samples_"
"""The start of a metric that is logged for each of several validation files, and ends with the file's name."""
_HUB_ID = r"(\w[\w.-]*/)?\w[\w.-]*"


@dataclass(frozen=True, kw_only=True)
class TrainingSummary:
    recipe: str
    start: str | None = None
    """The model that training started from, as `public_name` gives it. None means random weights."""
    datasets: list[str] = field(default_factory=list)
    """The training data's names on the Hub. Local files are not named."""
    input_format: str | None = None
    """`CHAT`, `PAIR` or a prompt template. None means that the tokenizer and the head say all there is to say."""
    step: int | None = None
    settings: dict[str, str | int | float] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    """The validation metrics of this step's weights."""

    @classmethod
    def of_model(cls, folder: Path) -> Self | None:
        """Read a saved model's summary. For a checkpoint or an older model, summarise the run that it is still in."""
        if stored := cls._read(folder):
            return stored
        if (run := run_folder_of(folder)) is None or (job := stored_run.started_job(run)) is None:
            return None
        manifest = Manifest.read(folder) if is_checkpoint(folder) else None
        summary = cls._of_run(job, run, manifest.global_step if manifest else None)
        if final := cls._read(run / "model"):
            return replace(summary, start=final.start, input_format=final.input_format)
        if not summary.start and manifest and manifest.identity.get(fingerprint_key(START)):
            return replace(summary, start=_LOCAL)  # A program gave its model to `restore_from`, and not in the config.
        return summary

    @classmethod
    def of_training(cls, job: Job, spec: ModelSpec[Any], data: Mixture, run: Path, step: int) -> Self:
        summary = cls._of_run(replace(job, model=spec.config), run, step)
        objective = {"objective": type(spec.objective).__name__} if job.model.objective else {}
        return replace(summary, settings=objective | summary.settings, input_format=_input_format(spec, data))

    def write(self, folder: Path) -> None:
        """Add the summary to a saved model, unless that has it already."""
        if folder.is_dir() and self._read(folder) != self:
            with written_aside(folder / SUMMARY_FILE) as draft:
                draft.write_text(json.dumps(asdict(self), indent=2))

    @classmethod
    def _read(cls, folder: Path) -> Self | None:
        with suppress(OSError, ValueError, IsotronError):
            return TypeAdapter(cls).validate_python(read_json_value(folder / SUMMARY_FILE))
        return None

    @classmethod
    def _of_run(cls, job: Job, run: Path, step: int | None) -> Self:
        model = job.model
        schedule = model.optim.sched
        settings: dict[str, Any] = {
            "global batch size": model.global_batch_size,
            "peak learning rate": stored_run.read_chosen(run).get("model.optim.lr", model.optim.lr),
            "schedule": schedule.name if schedule else "constant",
            "weight decay": model.optim.weight_decay,
            "loss reduction": model.loss.reduction,
            "seed": model.seed,
        }
        logged = {
            name: value
            for row in stored_run.read_metrics(run)
            if row["global_step"] == step
            for name, value in row.items()
        }
        if isinstance(logged.get("consumed_samples"), int | float):
            settings = {"samples seen": int(logged["consumed_samples"])} | settings
        language = getattr(getattr(model.options, "mm_cfg", None), "llm", None)
        start = model.restore_from_path or model.peft.restore_from_path or (language and language.from_pretrained)
        files = model.data.train_ds.file_names if isinstance(model.data, RecordData) else None
        datasets = (re.match(r"hf://datasets/(\w[\w.-]*/\w[\w.-]*)", name) for name in files or ())
        return cls(
            recipe=job.recipe,
            start=public_name(start) if start else None,
            datasets=list(dict.fromkeys(match[1] for match in datasets if match)),
            step=step,
            settings=settings,
            metrics=_pooled_metrics(logged),
        )


def _pooled_metrics(logged: dict[str, Any]) -> dict[str, float]:
    """Select the metrics of all validation data together. Those of a single file would give its name away."""
    files = [name.removeprefix(_OF_ONE_FILE) for name in logged if name.startswith(_OF_ONE_FILE)]
    of_one_file = {f"{name}_{file}" for name in logged for file in files}
    return {
        name: value
        for name, value in logged.items()
        if name.startswith("val_") and name not in of_one_file and isinstance(value, int | float)
        if math.isfinite(value)
    }


def public_name(model: str) -> str:
    """Return `hf://org/name` for a model that is on the Hub or descends from one there, and otherwise "local"."""
    if match := re.match(f"hf://{_HUB_ID}", model, re.ASCII):
        return match[0]
    path = Path(model).expanduser()
    if match := re.search(r"/models--([\w.-]+?)--([\w.-]+)/snapshots/\w+$", str(path), re.ASCII):
        return f"hf://{match[1]}/{match[2]}"
    earlier = TrainingSummary._read(path)
    return earlier.start if earlier and earlier.start and hub_id(earlier.start) else _LOCAL


def hub_id(name: str | None) -> str | None:
    """Return the `org/name` of a `public_name`, if the model is on the Hub."""
    return name.removeprefix("hf://") if name and re.fullmatch(f"hf://{_HUB_ID}", name, re.ASCII) else None


def _input_format(spec: ModelSpec[Any], data: Mixture) -> str | None:
    """Find the format that the fields of the first training record chose."""
    config, dataset = spec.config.data, data.datasets[0]
    if not isinstance(config, RecordData) or not isinstance(dataset, RecordDataset) or not config.train_ds.file_names:
        return None
    formatter, key = dataset.formatter, config.keys_for("train")
    with suppress(IsotronError, BadRecordError, StopIteration):  # The file may have gone while the run trained.
        source = open_records(matching_names(config.train_ds.file_names[0], key)[0], key)
        record = formatter.expanded(next(iter(source.records(BadRecords(), formatter.read_options))))[0]
        if isinstance(formatter, TemplateFormatter):
            return _prompt_format(formatter, record, spec.objective.pairs)
        if isinstance(formatter, ClassFormatter) and len(formatter.sequences(record)[0]) > 1:
            return PAIR
    return None


def _prompt_format(formatter: TemplateFormatter, record: Record, is_pair: bool) -> str | None:
    formats = formatter.formats
    if isinstance(read_pair(record, formats)[0] if is_pair else formatter.formatted(record), Conversation):
        return CHAT
    if not formats.goes_by_fields or formats.remembered_for(record):
        return None  # The tokenizer has that template.
    if record.has("instruction"):
        return ALPACA[next(filter(record.has, ("input", "context")), None)]
    if record.has("prompt"):
        return "{prompt}{completion}"
    return DEFAULT_TEMPLATE if record.has("input") else PLAIN_TEXT
