"""What can be learnt. To add a task, write its file and list its class here."""

from isotron.configs.architecture import Architecture
from isotron.configs.model import ModelConfig
from isotron.losses import Objective
from isotron.tasks.base import Task
from isotron.tasks.classify import ClassifyTask
from isotron.tasks.embed import EmbedTask
from isotron.tasks.masked_lm import MaskedLMTask
from isotron.tasks.picture_chat import PictureChatTask
from isotron.tasks.preference import KTOTask, PreferenceTask
from isotron.tasks.pretrain import PretrainingTask
from isotron.tasks.reward import RewardTask
from isotron.tasks.seq2seq import Seq2SeqTask, SpanCorruptionTask
from isotron.tasks.sft import FineTuningTask
from isotron.tasks.tag import TagTask

TASKS: list[type[Task]] = [
    RewardTask,
    PretrainingTask,
    KTOTask,
    PreferenceTask,
    FineTuningTask,
    ClassifyTask,
    TagTask,
    EmbedTask,
    MaskedLMTask,
    SpanCorruptionTask,
    Seq2SeqTask,
    PictureChatTask,
]
"""For each kind of model, the most particular first. The last of a kind applies to everything."""


def choose_task(kind: str, config: ModelConfig, objective: Objective, restored: Architecture | None) -> Task:
    """By what is asked for and not by a recipe's name, since a model may be given an objective or restored alone."""
    tasks = (task(config, objective, restored) for task in TASKS if task.kind == kind)
    return next(task for task in tasks if task.applies())
