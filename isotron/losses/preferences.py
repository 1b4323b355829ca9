"""Objectives that learn from judgements of completions."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from isotron.losses.objective import Objective, Scorer, Terms
from isotron.losses.token_batch import TokenBatch


@dataclass
class DPO(Objective):
    """Direct preference optimisation (Rafailov et al., 2023)."""

    beta: float = 0.1

    unit = "sample"
    pairs = True
    needs_reference = True

    def __post_init__(self) -> None:
        _require_positive(beta=self.beta)

    def __call__(self, batch: TokenBatch) -> Terms:
        sides = (batch.sequence(0), batch.sequence(1))
        log_ratios = batch.log_probs - batch.fields["reference"]
        chosen, rejected = (self.beta * side.sum_per_sample(log_ratios) for side in sides)
        logps_chosen, logps_rejected = (side.sum_per_sample(batch.log_probs) for side in sides)
        metrics = _pair_metrics(chosen, rejected) | {"logps_chosen": logps_chosen, "logps_rejected": logps_rejected}
        return -logsigmoid(chosen - rejected), metrics


@dataclass
class KTO(Objective):
    """Kahneman-Tversky optimisation (Ethayarajh et al., 2024), on completions that are each good or bad."""

    beta: float = 0.1
    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0

    unit = "sample"
    fields = ("label",)
    binary_fields = ("label",)
    needs_reference = True

    def __post_init__(self) -> None:
        _require_positive(**vars(self))

    def prepare(self, batch: TokenBatch, score: Scorer) -> Mapping[str, Tensor]:
        # The KL estimate gives each valid record the completion of the one before it.
        donors = torch.arange(batch.num_samples)
        valid = batch.valid.cpu()
        donors[valid] = donors[valid].roll(1)
        policy, reference = (score(reference=flag, completions=donors.tolist()) for flag in (False, True))
        log_ratios = policy.sum_per_sample(policy.log_probs - reference.log_probs)
        kl = (log_ratios.sum() / valid.sum().clamp(min=1)).clamp(min=0)
        return {**super().prepare(batch, score), "kl": kl}

    def __call__(self, batch: TokenBatch) -> Terms:
        log_ratios = batch.sum_per_sample(batch.log_probs - batch.fields["reference"])
        is_good = batch.fields["label"] > 0
        kl = batch.fields["kl"]
        gains = self.beta * torch.where(is_good, log_ratios - kl, kl - log_ratios)
        metrics = {
            "rewards_chosen": torch.where(is_good, self.beta * log_ratios, torch.nan),
            "rewards_rejected": torch.where(is_good, torch.nan, self.beta * log_ratios),
            "kl": kl.expand_as(gains),
        }
        return torch.where(is_good, self.desirable_weight, self.undesirable_weight) * torch.sigmoid(-gains), metrics


@dataclass
class BradleyTerry(Objective):
    """The reward-model loss: the chosen sequence's last token should score above the rejected one's."""

    unit = "sample"
    pairs = True

    def __call__(self, batch: TokenBatch) -> Terms:
        chosen, rejected = (batch.sequence(side).last_token(batch.scores) for side in (0, 1))
        return -logsigmoid(chosen - rejected), _pair_metrics(chosen, rejected)


_PAIR_METRICS = ("rewards_chosen", "rewards_rejected", "rewards_margin", "accuracy")
METRIC_NAMES = {
    DPO: (*_PAIR_METRICS, "logps_chosen", "logps_rejected"),
    KTO: ("rewards_chosen", "rewards_rejected", "kl"),
    BradleyTerry: _PAIR_METRICS,
}


def _pair_metrics(chosen: Tensor, rejected: Tensor) -> dict[str, Tensor]:
    margins = chosen - rejected
    return {"rewards_chosen": chosen, "rewards_rejected": rejected, "rewards_margin": margins, "accuracy": margins > 0}


def _require_positive(**values: float) -> None:
    for name, value in values.items():
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise ValueError(f"{name} is {value!r}, but should be a positive number.")
