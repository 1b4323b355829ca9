"""The size limit for a micro-batch, which shrinks when a rank runs out of memory."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Budget:
    tokens: int | None
    """The token limit, which a single sample may exceed. If it is None, `model.micro_batch_size` applies."""
    recomputed_layers: int = 0
    """The number of layers in each pipeline chunk that recompute activations, in the steps that need it."""
    recompute_above: int = 0
    """A step needs recompute if one of its micro-batches has more tokens than this."""

    def layers_to_recompute(self, heaviest_micro_batch: int) -> int:
        return self.recomputed_layers if heaviest_micro_batch > self.recompute_above else 0

    def below(self, failed_tokens: int) -> "Budget":
        """Limit micro-batches to half the tokens of one that did not fit."""
        half = max(failed_tokens // 2, 1)
        return replace(self, tokens=min(self.tokens or half, half))

    def recomputing(self, failed_tokens: int, layers: int) -> "Budget":
        """Recompute `layers` layers in each step that has a sample near the size of one that did not fit alone."""
        half = max(failed_tokens // 2, 1)
        threshold = min(self.recompute_above, half) if self.recomputed_layers else half
        return Budget(self.tokens and min(self.tokens, half), layers, min(threshold, failed_tokens - 1))
