"""The training tasks. To add one, write its file and list its class in `TASKS`."""

from isotron.configs.architecture import Architecture
from isotron.configs.model import ModelConfig
from isotron.losses import Objective
from isotron.tasks.base import Task
from isotron.tasks.classify import ClassifyTask
from isotron.tasks.embed import EmbedTask
from isotron.tasks.image_chat import ImageChatTask
from isotron.tasks.masked_lm import MaskedLMTask
from isotron.tasks.preference import KTOTask, PreferenceTask
from isotron.tasks.pretrain import PretrainingTask
from isotron.tasks.reward import RewardTask
from isotron.tasks.seq2seq import Seq2SeqTask, SpanCorruptionTask
from isotron.tasks.sft import FineTuningTask
from isotron.tasks.tag import TagTask

TASKS: list[type[Task]] = [
    *(RewardTask, PretrainingTask, KTOTask, PreferenceTask, FineTuningTask),
    *(ClassifyTask, TagTask, EmbedTask, MaskedLMTask),
    *(SpanCorruptionTask, Seq2SeqTask),
    ImageChatTask,
]
"""The tasks of each kind of model, with the most specific first. The last of a kind is its default."""


def choose_task(kind: str, config: ModelConfig, objective: Objective, restored: Architecture | None) -> Task:
    """Return the first task that applies. The recipe's name cannot decide, since a model may be built without one."""
    tasks = (task(config, objective, restored) for task in TASKS if task.kind == kind)
    return next(task for task in tasks if task.applies())
