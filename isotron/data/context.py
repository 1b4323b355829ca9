"""The facts about a model and its objective that datasets need."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from isotron.configs.architecture import Architecture
from isotron.configs.data import RecordReading
from isotron.data.records.bad_records import PROBLEMS_SHOWN
from isotron.data.text.tokenizer import Tokenizer
from isotron.errors import IsotronError


@dataclass(frozen=True)
class DataContext:
    tokenizer: Tokenizer
    seed: int
    architecture: Architecture
    fields: Sequence[str] = ()
    """The record fields that the objective reads."""
    binary_fields: Sequence[str] = ()
    """The subset of `fields` that must be true or false."""
    spare_fields: Sequence[str] = ()
    """The objective's fields, if the objective is not in use. A record may have them without a warning."""
    reads_weights: bool = True
    """False if records are only scored one by one, where a weight has no effect."""
    reading: RecordReading = RecordReading()
    cache_folder: str | None = None
    problems_shown: int = PROBLEMS_SHOWN

    @property
    def vocab_size(self) -> int:
        return self.architecture.vocab_size

    @property
    def positions(self) -> int:
        """The architecture's position limit or, if it has none, the length that it was designed for."""
        return self.architecture.position_limit or self.architecture.max_position_embeddings

    def without_fields(self) -> "DataContext":
        return replace(self, fields=(), binary_fields=(), spare_fields=self.fields, reads_weights=False)

    def length_limit(self, configured: int | None, key: str) -> int:
        if configured is None:
            return self.positions
        if self.architecture.position_limit and configured > self.positions:
            raise IsotronError(
                f"{key} is {configured}, but the model has {self.positions} positions "
                f"({self.architecture.position_limit_key}). Lower it."
            )
        return configured

    def require_in_vocabulary(self, lowest: int, highest: int, origin: str) -> None:
        if lowest < 0 or highest >= self.vocab_size:
            raise IsotronError(
                f"{origin} has the token id {lowest if lowest < 0 else highest}, but the model's vocabulary has "
                f"{self.vocab_size} entries. The data and the model must use one tokenizer (model.tokenizer.type)."
            )
