"""Shortens users' text for a run's messages and its report."""

from isotron.redaction import redacted


def shortened(text: str, limit: int) -> str:
    """Cut the middle out of a long text. Secrets are hidden first, since half of one would not be recognized."""
    text = redacted(text)
    return text if len(text) <= limit else f"{text[: limit // 2]} … {text[-limit // 2 :]}"
