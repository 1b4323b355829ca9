"""Warnings about a stored model, which one command may open several times."""

import logging
from functools import cache


@cache
def warn_once(message: str) -> None:
    logging.getLogger("isotron").warning(message)
