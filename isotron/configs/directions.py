"""The direction in which each built-in metric improves. A monitor of any other metric must state its `mode`."""

import re
from typing import Literal

Mode = Literal["min", "max"]

_SPLIT = "(train|val|test)_"
_PATTERNS: dict[Mode, str] = {
    "min": rf"{_SPLIT}((token_|lm_|sop_)?loss|(rewards|logps)_rejected|kl)|reduced_(lm_|sop_)?train_loss|grad_norm"
    r"|moe_(aux_loss|z_loss|max_load)|peak_memory_gib",
    "max": rf"{_SPLIT}((lm_|sop_)?accuracy|(token_)?f1|f1_micro|precision|recall(_at_\d+)?|mrr|pearson|spearman"
    r"|rouge[2L]?|exact_string_match|rewards_margin|(rewards|logps)_chosen)"
    r"|moe_min_load|consumed_samples|tokens_per_second|shared_prefix_saving|matrix_rate_share",
}


def known_mode(metric: str, *, of_one_file: bool = False) -> Mode | None:
    """Return "min" or "max", or None for a user's metric and for one that measures no quality, such as `lr`.

    With `of_one_file`, the name may end in that of a validation file, as in `val_loss_news`.
    """
    suffix = "(_.+)?" if of_one_file else ""
    return next((mode for mode, names in _PATTERNS.items() if re.fullmatch(f"({names}){suffix}", metric)), None)
