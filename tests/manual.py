"""The example lesson of docs/authors.md, taken from the manual itself."""

import re
from pathlib import Path

CHECKS, ANSWERS, SOURCE = re.findall(
    r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs/authors.md").read_text(encoding="utf-8"), re.DOTALL
)


def write_lesson(root, checks=CHECKS, answers=ANSWERS, source=SOURCE):
    folder = root / "solutions" / "09_sums"
    folder.mkdir(parents=True)
    for name, text in (("checks.py", checks), ("answers.py", answers), ("09_sums.py", source)):
        (folder / name).write_text(text, encoding="utf-8")
    return folder
