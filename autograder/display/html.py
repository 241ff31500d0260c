"""Verdicts, hints and scoreboards as HTML.

Styles are inline, because JupyterLab drops style sheets from a notebook that it does not trust. Text keeps
the theme's colour and backgrounds are translucent, so the same HTML suits light and dark themes.
"""

import re
from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from autograder.checking.verdict import Verdict
from autograder.display import text


def _with_code(words: str) -> Markup:
    """Escapes the text, then sets what is between backticks as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(words))))


environment = Environment(
    loader=PackageLoader("autograder.display"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
environment.filters["with_code"] = _with_code
environment.globals["text"] = text


def verdict_html(verdict: Verdict) -> str:
    return environment.get_template("verdict.html").render(verdict=verdict)


def hints_html(hints: Sequence[str], total: int) -> str:
    return environment.get_template("hints.html").render(hints=hints, total=total)


def scoreboard_html(lesson: str, rows: Sequence[text.ScoreRow]) -> str:
    return environment.get_template("scoreboard.html").render(lesson=lesson, rows=rows)
