"""Builds the objective that `model.objective` names."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from isotron.configs.targets import build_target
from isotron.errors import IsotronError
from isotron.losses import CrossEntropy, Objective


def build_objective(configured: Mapping[str, Any] | None, given: Objective | None, reduction: str) -> Objective:
    if given is not None and configured is not None:
        raise IsotronError("The model was given an objective, and model.objective names one too. Set that to null.")
    objective = given or CrossEntropy()
    if configured is not None:
        if "_target_" not in configured:
            raise IsotronError("model.objective needs a _target_, such as isotron.losses.DPO.")
        objective = build_target("model.objective", configured, Objective, (nn.Module,))  # type: ignore[type-abstract]
    name = type(objective).__name__
    if not isinstance(objective, Objective):
        raise IsotronError(f"The objective should be an instance of isotron.losses.Objective, not {objective!r}.")
    if isinstance(objective, nn.Module) and any(each.requires_grad for each in objective.parameters()):
        raise IsotronError(f"{name} has parameters, which would never be trained. Only the model's are.")
    if objective.unit not in ("token", "sample") or isinstance(objective.fields, str):
        raise IsotronError(f"{name}.unit should be 'token' or 'sample', and its fields a list of names.")
    if unread := [field for field in objective.binary_fields if field not in objective.fields]:
        raise IsotronError(f"{name}.binary_fields has {unread[0]!r}, which is not among its fields.")
    if objective.unit == "sample" and reduction != "per_sample":
        raise IsotronError(
            f"model.loss.reduction is {reduction}, but {name} has a term for each sample. Use per_sample."
        )
    return objective
