"""Lets a run start from the Hugging Face Hub's cache while the Hub is down."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from math import inf
from pathlib import Path

ANSWER_SECONDS = 10.0
_REMEMBERED_SECONDS = 120.0
_last_outage: dict[str, float] = {}
"""The time at which each endpoint was last found to be down."""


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
