"""The masked loss that every model shares. Plain tensor code: it needs torch and nothing else."""

from isotron.losses.masked import masked_loss, per_sample_losses, weighted_loss
from isotron.losses.weights import loss_weights

__all__ = ["loss_weights", "masked_loss", "per_sample_losses", "weighted_loss"]
