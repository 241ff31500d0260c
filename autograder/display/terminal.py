"""Keeps a student's text from acting on the terminal that shows it."""

import re


def printable(text: str) -> str:
    """Replaces control characters, with which text could move the cursor or recolour the screen."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", text)
