"""Tells a service's temporary outage from a lasting mistake. Loggers' errors share no base class."""

import re
from collections.abc import Iterator
from http import HTTPStatus

from isotron.errors import first_line
from isotron.redaction import redacted

_OUTAGE = re.compile(
    r"timed? ?out|deadline exceeded|connect|unavailable|unreachable|name resolution|gaierror|\b(429|50[0234])\b(?!/)",
    re.IGNORECASE,
)
_DENIAL = re.compile(r"authenticat|unauthori[sz]ed|forbidden|(permission|access) denied", re.IGNORECASE)


def is_outage(error: BaseException) -> bool:
    if status := _http_status(error):
        is_busy = status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
        return is_busy or status >= HTTPStatus.INTERNAL_SERVER_ERROR
    text = " ".join(f"{type(each).__name__} {each}" for each in _with_causes(error))
    return bool(_OUTAGE.search(text)) and not _DENIAL.search(text)


def is_bad_value(error: BaseException) -> bool:
    """Tell whether a logger rejected the value itself, so that retrying cannot help."""
    if status := _http_status(error):
        return status == HTTPStatus.BAD_REQUEST
    return isinstance(error, TypeError | ValueError | LookupError | AttributeError) and not is_outage(error)


def is_missing(error: BaseException) -> bool:
    """Tell whether a service says that what was asked for does not exist, or has been deleted."""
    return _http_status(error) in (HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_FOUND)


def reason_of(error: BaseException) -> str:
    """Return the first line of an error, without any credentials in its URLs."""
    return redacted(first_line(error))[:400].rstrip(".")


def _http_status(error: BaseException) -> int | None:
    for each in _with_causes(error):
        if hasattr(each, "get_http_status_code"):  # MLflow's
            return int(each.get_http_status_code())
        if isinstance(status := getattr(getattr(each, "response", None), "status_code", None), int):
            return status
    return None


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = []
    while error is not None and error not in seen:
        yield error
        seen.append(error)
        error = error.__cause__ or error.__context__
