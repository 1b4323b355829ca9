"""Formats numbers and users' text for a run's messages and its report."""

from isotron.redaction import redacted


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shortened(text: str, limit: int) -> str:
    """Cut the middle out of a long text. Secrets are hidden first, since half of one would not be recognized."""
    text = redacted(text)
    return text if len(text) <= limit else f"{text[: limit // 2]} … {text[-limit // 2 :]}"
