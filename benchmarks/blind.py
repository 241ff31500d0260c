"""Judges answers that were written from the student notebooks alone: `python -m benchmarks.blind [FILE ...]`.

A file is named after its lesson. A line `# %% exercise | right or wrong | what it does` starts each answer.
Whether a name is true cannot be counted, so each one is printed beside the writer's own words.
"""

import sys
from collections import Counter
from pathlib import Path

from autograder.checking.programs import LessonSource
from autograder.checking.running import HIDDEN_SEED, VISIBLE_SEED, judge
from autograder.checking.stopping import time_limit
from autograder.checking.verdict import Verdict
from autograder.lessons import load_exercises
from autograder.paths import SOLUTIONS
from autograder.source_text import CELL

ROUND = Path(__file__).parent / "blind_answers"


def failures(source: LessonSource, name: str, code: str) -> list[Verdict]:
    """As a grader finds them: for each part, on the visible inputs and then on the hidden ones."""
    lesson, here, found = source.path.stem, sys._getframe(), []
    names = {name: source.define(name, code)}
    for part in load_exercises(lesson, SOLUTIONS).values():
        for seed in (VISIBLE_SEED, HIDDEN_SEED) if part.name == name else ():
            verdict = judge(lesson, part, names, seed, guard=lambda _: time_limit(15, here))
            if verdict.status != "passed":
                found.append(verdict)
                break
    return found


def main(files: list[Path]) -> None:
    counts = Counter[str]()
    for file in files:
        lesson = file.name.partition(".")[0]
        source = LessonSource(SOLUTIONS / lesson / f"{lesson}.py")
        for cell in CELL.finditer(file.read_text(encoding="utf-8")):
            name, label, words = (part.strip() for part in cell["marker"].split("|", 2))
            failed = failures(source, name, cell["code"])
            # The clinic's "new-fault" says only that something broke.
            is_named = any(verdict.mistake and verdict.mistake.slug != "new-fault" for verdict in failed)
            if label == "right":
                outcome = "right, REFUSED" if failed else "right, passed"
            else:
                outcome = "wrong, named" if is_named else "wrong, not named" if failed else "wrong, PASSED"
            counts[outcome] += 1
            if outcome != "right, passed":
                print(f"[{outcome}] {lesson}/{name}: {words}")
            for verdict in failed:
                mistake, evidence = verdict.mistake, verdict.finding.evidence if verdict.finding else verdict.note
                said = f"{mistake.slug}: {mistake.headline}" if mistake and label == "wrong" else evidence
                print(f"    {'(hidden inputs only) ' * verdict.hidden}{said}")
    print(*(f"{outcome}: {count}" for outcome, count in sorted(counts.items())), sep="\n")


if __name__ == "__main__":
    main([Path(name) for name in sys.argv[1:]] or sorted(ROUND.iterdir()))
