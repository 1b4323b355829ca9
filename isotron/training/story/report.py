"""Writes report.html, a single page without scripts or links to other files."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup

from isotron.atomic import written_aside
from isotron.errors import IsotronError, counted, printable_text
from isotron.redaction import redacted
from isotron.training.story.charts import Chart
from isotron.training.story.classes import ClassResults
from isotron.training.story.opening import Setting
from isotron.training.story.scored_set import ScoredSet
from isotron.training.story.text import number, shortened
from isotron.training.story.worst_samples import Quote

_OUR_MARK = b'<meta name="generator" content="Isotron">'


class Score(NamedTuple):
    name: str
    value: float
    note: str = ""


@dataclass(frozen=True, kw_only=True)
class Report:
    recipe: str
    folder: Path
    headline: str
    warnings: Sequence[str]
    scores: Sequence[Score]
    places: Sequence[tuple[str, str]] = ()
    charts: Sequence[Chart] = ()
    scored: ScoredSet | None
    weights: str
    """The weights that `scored` describes, in words."""
    classes: ClassResults | None
    quotes: Sequence[Quote]
    settings: Sequence[Setting]
    config: Mapping[str, Any]
    """The job's values under dotted keys, without its secrets."""

    def write(self, path: Path) -> None:
        if path.exists():
            with path.open("rb") as file:
                if _OUR_MARK not in file.read(1024):
                    raise IsotronError("the file there is not one of Isotron's, so it is left alone.")
        page = _template().render(vars(self))
        with written_aside(path) as draft:
            draft.write_text(page, "utf-8", errors="backslashreplace")


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader("isotron.training.story"),
        autoescape=True,
        finalize=_safe,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(counted=counted, shortened=shortened, number=number, setting=_setting)
    return environment.get_template("report.html")


def _safe(value: object) -> object:
    """Take secrets and control characters out of every value that the page shows. Jinja escapes it afterwards."""
    return value if isinstance(value, Markup | int | float) else printable_text(redacted(str(value)))


def _setting(value: object) -> str:
    if isinstance(value, list):  # As JSON, a secret in a list would be spelled in another way.
        return f"[{', '.join(map(_setting, value))}]"
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)
