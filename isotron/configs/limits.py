"""The largest sizes that a config may ask for. Each is far above any real model's, and is listed in docs/limits.md."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from isotron.errors import IsotronError

MAX_LAYERS = 1024
MAX_EXPERTS = 8192
MAX_EXPERTS_IN_ALL_LAYERS = 200_000
MAX_SENTINELS = 10_000
MAX_LABELS = 1_000_000
MAX_RANKS = 65_536

_PositiveInt = Annotated[int, Field(strict=True, ge=1)]
Layers = Annotated[_PositiveInt, Field(le=MAX_LAYERS)]
ExpertCount = Annotated[_PositiveInt, Field(le=MAX_EXPERTS)]
Heads = Annotated[_PositiveInt, Field(le=4096)]
Width = Annotated[_PositiveInt, Field(le=2**18)]
MLPWidth = Annotated[_PositiveInt, Field(le=2**20)]
Vocabulary = Annotated[_PositiveInt, Field(le=2**24)]
Positions = Annotated[_PositiveInt, Field(le=2**27)]
ImageSide = Annotated[_PositiveInt, Field(le=4096)]
SpanLength = Annotated[_PositiveInt, Field(le=10_000)]
BatchSize = Annotated[_PositiveInt, Field(le=2**20)]
Devices = Annotated[_PositiveInt, Field(le=256)]
Ranks = Annotated[_PositiveInt, Field(le=MAX_RANKS)]
Sentinels = Annotated[int, Field(strict=True, ge=0, le=MAX_SENTINELS)]

# transformers builds lists of these lengths while it reads a config, so our own schema would see them too late.
_LISTED_FIELDS = {r"(n|num)_(\w+_)?layers?": MAX_LAYERS, "num_labels": MAX_LABELS, "extra_ids": MAX_SENTINELS}


def require_at_most(count: float, limit: int, what: str) -> None:
    if count > limit:
        raise IsotronError(f"{what} is {count:,}, but the limit is {limit:,}.")


def check_hugging_face_counts(values: Any, file: object) -> None:
    """Check the values of a config.json or a tokenizer_config.json before transformers reads them."""
    for key, value in values.items() if isinstance(values, Mapping) else ():
        check_hugging_face_counts(value, file)
        for pattern, limit in _LISTED_FIELDS.items():
            if isinstance(value, int | float) and len(key) < 100 and re.fullmatch(pattern, key):
                require_at_most(value, limit, f"{key} in {file}")
