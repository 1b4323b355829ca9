"""Opens a stored model without its weights, and chooses the task of `isotron predict` by its head."""

from typing import Any

from isotron.commands.predict.decoders import Generator, Scorer
from isotron.commands.predict.encoders import Classifier, Embedder, MaskFiller, Tagger
from isotron.commands.predict.predictor import Predictor
from isotron.commands.predict.request import Request
from isotron.configs.job import parse_model_alone
from isotron.errors import IsotronError
from isotron.specs.base import ModelSpec
from isotron.specs.kinds import BertSpec
from isotron.specs.stored import stored_spec
from isotron.tasks.reward import RewardTask
from isotron.tasks.text_task import TextTask

_PREDICTORS: dict[str, type[Predictor[Any]]] = {
    each.task: each for each in (Generator, Scorer, Classifier, Tagger, Embedder, MaskFiller)
}


def open_predictor(request: Request) -> Predictor[Any]:
    spec = stored_spec(request.model)
    tasks = _tasks_of(spec)
    if not tasks:
        raise IsotronError(
            f"{request.model} has a head that `isotron predict` does not know. Call the model in Python."
        )
    task = request.task or tasks[0]
    if task not in tasks:
        raise IsotronError(f"--task is {task}, but {request.model} has no head for that. Choose {' or '.join(tasks)}.")
    if task == "embed" and getattr(spec.task, "name", None) != task:
        config = parse_model_alone({"restore_from_path": request.model, "task": task}, "bert_embed")
        spec = BertSpec(config, source=spec.source)
    return _PREDICTORS[task](spec, request)


def _tasks_of(spec: ModelSpec[Any]) -> list[str]:
    """List what the model can do, beginning with what its head is for. Any encoder can embed."""
    predicts_tokens = spec.architecture.predicts_tokens
    if spec.kind == "bert":
        own = [spec.task.name] if isinstance(spec.task, TextTask) else ["fill-mask"] * predicts_tokens
        return list(dict.fromkeys([*own, "embed"]))
    return ["generate", "score"] if predicts_tokens else ["score"] * isinstance(spec.task, RewardTask)
