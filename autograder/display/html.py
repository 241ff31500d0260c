"""Verdicts, hints and scoreboards as HTML.

Styles are inline, because JupyterLab drops style sheets from a notebook that it does not trust. Text keeps
the theme's colour and backgrounds are translucent, so the same HTML suits light and dark themes.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from autograder.checking.verdict import Verdict
from autograder.display import scores, text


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


def verdict_html(verdict: Verdict, *, in_notebook: bool = True) -> Markup:
    """Outside the learner's own notebook, it offers no hint."""
    return Markup(environment.get_template("verdict.html").render(verdict=verdict, in_notebook=in_notebook))


def hints_html(hints: Sequence[str], total: int, then: str = "") -> str:
    return environment.get_template("hints.html").render(hints=hints, total=total, then=then)


def note_html(words: str, code: str = "") -> str:
    return environment.get_template("note.html").render(words=words, code=code)


def scoreboard_html(lesson: str, rows: Sequence[scores.ScoreRow]) -> str:
    return environment.get_template("scoreboard.html").render(heading=scores.score_heading(lesson, rows), rows=rows)


def progress_html(course: scores.Course, folder: Path) -> str:
    """Its links start from `folder`, where the notebook that shows it is."""

    def address(notebook: Path) -> str:
        return quote(Path(os.path.relpath(notebook, folder)).as_posix())

    return environment.get_template("progress.html").render(course=course, address=address)
