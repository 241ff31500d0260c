"""The example lesson of docs/authors.md, taken from the manual itself."""

import re
from pathlib import Path

MANUAL = (Path(__file__).parents[1] / "docs/authors.md").read_text(encoding="utf-8")
SOURCE, CHECKS, HIDDEN, ANSWERS = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)


def write_lesson(root, checks=CHECKS, answers=ANSWERS, source=SOURCE, hidden=HIDDEN):
    folder = root / "solutions" / "13_sums"
    folder.mkdir(parents=True)
    files = {"checks.py": checks, "answers.py": answers, "13_sums.py": source, "hidden_checks.py": hidden}
    for name, text in files.items():
        if text is not None:
            (folder / name).write_text(text, encoding="utf-8")
    return folder
