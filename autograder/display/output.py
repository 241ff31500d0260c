"""Shows a card in a notebook, or its text anywhere else."""

import sys

from autograder.display import html, text


def show(markup: str, plain: str) -> None:
    ipython = sys.modules.get("IPython")
    if ipython and ipython.get_ipython():
        ipython.display.display({"text/html": markup, "text/plain": plain}, raw=True)
    else:
        print(plain)


def show_note(words: str, code: str = "") -> None:
    show(html.note_html(words, code), "\n".join([*text.wrap(words), *([code] if code else [])]))
