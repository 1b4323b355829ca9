"""What a dataset needs to know about the model that it feeds."""

from collections.abc import Sequence
from dataclasses import dataclass

from isotron.configs.data import DEFAULT_MAX_SEQ_LENGTH
from isotron.data.records import PROBLEMS_SHOWN
from isotron.data.tokenizer import Tokenizer
from isotron.errors import IsotronError


@dataclass(frozen=True)
class DataContext:
    tokenizer: Tokenizer
    seed: int
    vocab_size: int
    positions: int
    positions_are_learned: bool
    """Learned positions end at `positions`. Computed ones go on."""
    fields: Sequence[str] = ()
    """The record's fields that the objective reads."""
    flags: Sequence[str] = ()
    """Those of them that must be true or false."""
    cache_folder: str | None = None
    problems_shown: int = PROBLEMS_SHOWN

    def length_limit(self, configured: int | None, key: str) -> int:
        if configured is None:
            return min(DEFAULT_MAX_SEQ_LENGTH, self.positions)
        if self.positions_are_learned and configured > self.positions:
            raise IsotronError(
                f"{key} is {configured}, but the model has {self.positions} positions "
                "(model.max_position_embeddings). Lower it."
            )
        return configured

    def require_in_vocabulary(self, lowest: int, highest: int, origin: str) -> None:
        if lowest < 0 or highest >= self.vocab_size:
            raise IsotronError(
                f"{origin} has the token id {lowest if lowest < 0 else highest}, but the model's vocabulary has "
                f"{self.vocab_size} entries. The data and the model must use one tokenizer (model.tokenizer.type)."
            )
