"""Finds the cells and the solutions in a lesson's source, without Jupyter."""

import re
from pathlib import Path

CELL = re.compile(r"^# %%(?P<marker>.*)\n(?P<code>(?:(?!# %%).*\n?)*)", re.MULTILINE)
SOLUTION = re.compile(r"^( *)### BEGIN SOLUTION[ \t]*\n(.*?)^ *### END SOLUTION", re.MULTILINE | re.DOTALL)


def worked_solution(source: Path, name: str) -> str:
    """The answer cell for `name`, without its markers. "" if there is none."""
    cells = CELL.finditer(source.read_text(encoding="utf-8") if source.is_file() else "")
    code = next((cell["code"] for cell in cells if f'answer="{name}"' in cell["marker"]), "")
    return SOLUTION.sub(lambda region: region[2].rstrip(), code).strip()
