"""AdamW, on torch's fused kernel."""

from collections.abc import Sequence

import torch
from torch.optim.adamw import adamw

from isotron.optim.base import MasterWeight, Optimizer


class AdamW(Optimizer):
    def state_names(self, weight: str, whole_shape: torch.Size) -> Sequence[str]:
        return "exp_avg", "exp_avg_sq"

    def update(self, weights: Sequence[MasterWeight], lr: float, weight_decay: float, step: int) -> None:
        # torch adds 1 to each weight's step count in place, so the weights cannot share one.
        steps_done = torch.full([len(weights)], step - 1, dtype=torch.float32, device=weights[0].value.device)
        adamw(
            params=[weight.value for weight in weights],
            grads=[weight.grad for weight in weights],
            exp_avgs=[weight.state["exp_avg"] for weight in weights],
            exp_avg_sqs=[weight.state["exp_avg_sq"] for weight in weights],
            max_exp_avg_sqs=[],
            state_steps=list(steps_done.unbind()),
            lr=lr,
            weight_decay=weight_decay,
            beta1=self.config.betas[0],
            beta2=self.config.betas[1],
            eps=self.config.eps,
            fused=True,
            amsgrad=False,
            maximize=False,
        )
