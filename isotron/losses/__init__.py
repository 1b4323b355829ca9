"""The masked loss that every model shares, and objectives. Plain tensor code: it needs torch and nothing else."""

from isotron.losses.megatron import undo_megatron_averaging
from isotron.losses.objective import CrossEntropy, Objective
from isotron.losses.preferences import DPO, KTO, BradleyTerry
from isotron.losses.token_batch import TokenBatch
from isotron.losses.weights import loss_weights, masked_loss, per_sample_losses, weighted_loss

__all__ = [
    "DPO",
    "KTO",
    "BradleyTerry",
    "CrossEntropy",
    "Objective",
    "TokenBatch",
    "loss_weights",
    "masked_loss",
    "per_sample_losses",
    "undo_megatron_averaging",
    "weighted_loss",
]
