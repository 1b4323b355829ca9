"""Downloads from the Hugging Face Hub. What is cached prints nothing, and is used while the Hub is down."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from math import inf
from pathlib import Path
from typing import Any

from isotron.progress import console, progress_of

ANSWER_SECONDS = 10.0
_ANNOUNCED_BYTES = 2**20
_REMEMBERED_SECONDS = 120.0
_last_outage: dict[str, float] = {}
"""The time at which each endpoint was last found to be down."""


def download(repository: str, revision: str | None, patterns: list[str], kind: str = "model") -> Path:
    """Fetch the files that match `patterns`, unless they are cached, and return the folder of their snapshot."""
    from huggingface_hub import snapshot_download

    with cached_in_an_outage(repository, kind), progress_of(f"Downloading {repository}", 100) as report:
        bar = _bar_for_real_downloads(repository, report)
        return Path(
            snapshot_download(repository, repo_type=kind, revision=revision, allow_patterns=patterns, tqdm_class=bar)
        )


def _bar_for_real_downloads(repository: str, report_percent: Callable[[int], None]) -> Any:
    """Make a class of progress bar that shows only once bytes arrive. Where bars are off, the log gets lines."""
    from huggingface_hub.utils import tqdm

    is_announced = False

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            self.counts_bytes, self.received = options.get("unit") == "B", 0
            silent = {} if self.counts_bytes else {"disable": True}  # The other bar counts cached files too.
            super().__init__(*arguments, **(options | silent | {"delay": 0.01}))

        def update(self, n: Any = 1) -> Any:
            nonlocal is_announced
            self.received += n if n and self.counts_bytes else 0
            if self.received and not is_announced and (self.total or 0) >= _ANNOUNCED_BYTES:
                is_announced = True
                logging.getLogger("isotron").info(f"Downloading {repository} from the Hugging Face Hub.")
            if self.received and self.disable and not console.is_terminal:
                report_percent(100 * self.received // max(self.total or 0, self.received))
            return super().update(n)

        def display(self, *arguments: Any, **options: Any) -> Any:
            return self.received and super().display(*arguments, **options)

    return Bar


@contextmanager
def without_loading_bars(datasets: Any) -> Iterator[None]:
    """Turn off the bars of the `datasets` library for the block, unless its environment variable decides."""
    if datasets.are_progress_bars_disabled() or datasets.config.HF_DATASETS_DISABLE_PROGRESS_BARS is not None:
        yield
        return
    datasets.disable_progress_bars()
    try:
        yield
    finally:
        datasets.enable_progress_bars()


@contextmanager
def cached_in_an_outage(repository: str, kind: str = "model") -> Iterator[None]:
    """Put the Hub's libraries offline for the block, if the Hub is down and `repository` is in its cache.

    They would fall back to the cache by themselves, but only after minutes of retries, and never if the Hub hangs.
    """
    from huggingface_hub import constants

    cached = Path(constants.HF_HUB_CACHE, "--".join([f"{kind}s", *repository.split("/")]))
    is_cached = os.path.isdir(cached)  # noqa: PTH112  pathlib raises on a long name, as a local path may give.
    if constants.HF_HUB_OFFLINE or not is_cached or not _is_down(constants.ENDPOINT, repository, kind):
        yield
        return
    constants.HF_HUB_OFFLINE = True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = False


def _is_down(endpoint: str, repository: str, kind: str) -> bool:
    from huggingface_hub import HfApi

    if time.monotonic() - _last_outage.get(endpoint, -inf) < _REMEMBERED_SECONDS:
        return True
    try:
        HfApi(endpoint).repo_info(repository, repo_type=kind, timeout=ANSWER_SECONDS)
    except Exception as error:  # The Hub's errors and its HTTP client's share no base.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status is None or status == HTTPStatus.TOO_MANY_REQUESTS or status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            _last_outage[endpoint] = time.monotonic()
            logging.getLogger("isotron").warning("The Hugging Face Hub does not answer, so cached copies are used.")
            return True
    return False
