"""A student's Markdown and outputs as HTML that can do nothing but show them."""

import base64
import re
from typing import Any

import nh3
from markupsafe import Markup, escape
from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath

Images = dict[str, dict[str, str]]

_PICTURE = re.compile(r"data:image/(?:png|jpeg|gif|webp);base64,[\w+/=]+")
# The parser can take minutes over a long run of brackets.
_MAX_MARKDOWN = 20_000


class _Renderer(IPythonRenderer):
    def image(self, text: str, url: str, title: str | None = None) -> str:
        for mime, data in self.attachments.get(url.removeprefix("attachment:"), {}).items():
            url = f"data:{mime};base64,{''.join(data.split())}"
        # A picture from elsewhere would tell its server who reads the page.
        return f'<img src="{url}">' if _PICTURE.fullmatch(url) else f"[picture not shown: {escape(url[:200])}]"


def _attribute(tag: str, name: str, value: str) -> str | None:
    allowed = _PICTURE.fullmatch(value) if name == "src" else name != "href" or re.match(r"https?://", value)
    return value if allowed else None


def _as_listing(source: str) -> Markup:
    return Markup('<pre style="white-space:pre-wrap">{}</pre>').format(source)


def as_html(source: str, images: Images) -> Markup:
    """Tags that the student typed are shown as text. The sanitiser then checks what Markdown itself made."""
    if len(_PICTURE.sub("", source)) > _MAX_MARKDOWN:
        return _as_listing(source)
    options: dict[str, Any] = {"escape": True, "exclude_anchor_links": True, "attachments": images}
    try:
        html = MarkdownWithMath(renderer=_Renderer(**options)).render(source)
    except Exception:  # Whatever trips the parser must not stop the class from being graded.
        return _as_listing(source)
    return Markup(_cleaned(html))


def _cleaned(html: str) -> str:
    spans = {"colspan", "rowspan"}
    attributes = {"a": {"href"}, "img": {"src"}, "ol": {"start"}, "td": spans, "th": spans}
    return nh3.clean(html, attributes=attributes, url_schemes={"http", "https", "data"}, attribute_filter=_attribute)


def safe_display(data: dict[str, str]) -> dict[str, str]:
    """What a student's code displayed, by media type, in a form that can only be looked at."""
    for kind, content in data.items():
        if kind in ("image/png", "image/jpeg") and re.fullmatch(r"[A-Za-z0-9+/=\s]+", content):
            return {kind: content}
        if kind == "image/svg+xml":  # As a picture, its scripts do not run.
            return {"text/html": f'<img src="data:{kind};base64,{base64.b64encode(content.encode()).decode()}">'}
        if kind == "image/gif" and _PICTURE.fullmatch(url := f"data:{kind};base64,{content.strip()}"):
            return {"text/html": f'<img src="{url}">'}
        if kind in ("text/markdown", "text/latex"):
            return {"text/html": str(as_html(content, {}))}
        if kind == "text/html" and (cleaned := _cleaned(content)).strip():
            return {kind: cleaned}
    return {}


def as_markdown(kind: str, source: str, images: Images) -> str:
    """The text for a Markdown cell that shows a student's Markdown or raw cell. Formgrader sanitises neither."""
    if kind == "markdown" and len(source) < _MAX_MARKDOWN and not re.search(r"[<>\[&\\]|```|~~~", source):
        return source
    html = str(as_html(source, images) if kind == "markdown" else _as_listing(source))
    # A block of HTML on one line is passed through as it is. After an empty line, Markdown would start again.
    return "<div>" + re.sub(r"\r\n?|[\n\v\f\x1c-\x1e\x85\u2028\u2029]", "&#10;", html) + "</div>"
