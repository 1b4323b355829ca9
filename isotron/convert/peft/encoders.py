"""The head of an encoder with adapters. peft stores a head's weights, but leaves its labels to the base."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from isotron.configs.architecture import BertArchitecture, BertHead, parse_architecture
from isotron.configs.limits import MAX_LABELS, require_at_most
from isotron.convert.hf.architectures.shared.bert_like import WITHOUT_WORD_HEAD, label_head_of
from isotron.convert.hf.sentence_transformers import as_embedding_model
from isotron.convert.hf.source import HuggingFaceSource
from isotron.convert.lazy import LazyTensor
from isotron.convert.location import MODULES_FILE, Location
from isotron.convert.peft.settings import BASE_FOLDER, PeftSettings
from isotron.convert.tensors import read_json
from isotron.errors import IsotronError, first_few, warn_once

HEAD = ("classifier.", "pooler.")
"""The prefixes of the names of a label head's weights."""
_TASKS = {"SEQ_CLS": "classify", "TOKEN_CLS": "tag"}
_NO_HEAD = "FEATURE_EXTRACTION"


def task_type(architecture: BertArchitecture) -> str | None:
    """Return peft's task type for an encoder. A masked-word model has none."""
    if head := label_head_of(architecture):
        return next(theirs for theirs, ours in _TASKS.items() if ours == head.task)
    return None if architecture.add_lm_head else _NO_HEAD


def with_head(
    adapters: Location, settings: PeftSettings, base: HuggingFaceSource[Any], saved: Mapping[str, LazyTensor]
) -> BertArchitecture:
    """Return the base's architecture with the adapters' head. `saved` holds peft's `modules_to_save`."""
    their_task = settings.values.get("task_type")
    if their_task not in (None, _NO_HEAD, *_TASKS):
        raise IsotronError(
            f"{adapters.name} has the task_type {their_task!r}. "
            f"For an encoder, Isotron reads {', '.join(_TASKS)} and {_NO_HEAD}."
        )
    values = asdict(base.architecture)
    base_head = label_head_of(base.architecture)
    outputs = saved.get("classifier.out_proj.weight") or saved.get("classifier.weight")
    if outputs is not None:
        task = _TASKS.get(str(their_task)) or (base_head and base_head.task)
        if not task:
            raise IsotronError(f"{adapters.name} has a classifier, so its task_type should be {' or '.join(_TASKS)}.")
        head = _label_head(adapters, task, outputs.shape[0], base_head)
        values |= {**WITHOUT_WORD_HEAD, "lm_head_activation": None, "add_pooler": task == "classify", "head": head}
    elif their_task in _TASKS and (base_head is None or base_head.task != _TASKS[their_task]):
        raise IsotronError(f"{adapters.name} is for {their_task}, but neither it nor {base.name} has such a head.")
    elif (adapters.path / MODULES_FILE).exists() and base_head is None:
        values = as_embedding_model(adapters.path, values)
    architecture = parse_architecture(BertArchitecture, values, f"The model in {adapters.name} cannot be built")
    _require_head_weights(adapters, architecture, base, saved)
    return architecture


def _label_head(adapters: Location, task: str, size: int, base_head: BertHead | None) -> dict[str, Any]:
    """Build the head's keys. The label names come from a config.json beside the adapters, or else from the base."""
    require_at_most(size, MAX_LABELS, f"The number of labels in {adapters.name}")
    paths = [folder / "config.json" for folder in (adapters.path, adapters.path / BASE_FOLDER)]
    config = next((read_json(path) for path in paths if path.exists()), {})
    names = config.get("id2label")
    if isinstance(names, dict) and names.keys() == set(map(str, range(size))):
        labels = [str(names[str(number)]) for number in range(size)]
        # The base's head may have settings that a config.json lacks, such as a cross-encoder's activation.
        known = asdict(base_head) if base_head and (base_head.task, list(base_head.labels)) == (task, labels) else {}
        return known | {"task": task, "labels": labels, "problem_type": config.get("problem_type")}
    if base_head and base_head.task == task and len(base_head.labels) == size:
        return asdict(base_head)
    warn_once(f"{adapters.name} does not name its {size} labels, so they are LABEL_0 and so on.")
    return {"task": task, "labels": [f"LABEL_{number}" for number in range(size)]}


def _require_head_weights(
    adapters: Location, architecture: BertArchitecture, base: HuggingFaceSource[Any], saved: Mapping[str, LazyTensor]
) -> None:
    """Reject adapters that lack a head's weight. peft saves a newly initialized pooler only if it is told to."""
    of_base = base.family.rules(base.architecture)
    rules = base.family.rules(architecture)
    needed = [rule.sources[0] for name, rule in rules.items() if rule != of_base.get(name)]
    if missing := [name for name in needed if name not in saved]:
        raise IsotronError(
            f"{adapters.name} lacks {first_few(missing)}, which {base.name} does not provide either. "
            "Merge the adapters with peft's merge_and_unload."
        )
