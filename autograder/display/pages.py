"""The feedback page and the class report. Each is one file that loads nothing and runs no script."""

import functools

from markupsafe import Markup
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from autograder.display import html, student_text

_FORMATTER = HtmlFormatter(nowrap=True)


@functools.lru_cache(maxsize=512)  # A class hands in the same answers many times.
def _python(source: str) -> Markup:
    return Markup(highlight(source, PythonLexer(), _FORMATTER))


def _points(value: float) -> str:
    return f"{round(value, 2):g}"


_environment = html.environment.overlay()
_environment.filters = _environment.filters | {
    "python": _python,
    "points": _points,
    "prose": student_text.as_html,
    "card": functools.partial(html.verdict_html, in_notebook=False),
}


def render(template: str, **values: object) -> str:
    return _environment.get_template(template).render(**values)
