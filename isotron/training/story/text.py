"""Formats numbers and users' text for a run's messages and its report."""

from isotron.redaction import redacted


def number(value: float | None, decimals: int = 4) -> str:
    """Format a metric, with fewer decimals if it is large."""
    if value is None:
        return "\N{EN DASH}"
    return f"{value:.{decimals}f}" if abs(value) < 100 else f"{value:,.1f}" if abs(value) < 1e7 else f"{value:.4g}"


def shortened(text: str, limit: int) -> str:
    """Cut the middle out of a long text. Secrets are hidden first, since half of one would not be recognized."""
    text = redacted(text)
    return text if len(text) <= limit else f"{text[: limit // 2]} … {text[-limit // 2 :]}"
