"""Verdicts and hints as plain text. The HTML uses the same words."""

import textwrap
from collections.abc import Sequence

from autograder.checking.keys import id_in
from autograder.checking.verdict import CaseResult, Grid, Picture, Verdict

MARKS = {"passed": "✓", "failed": "✗", "not_attempted": "○"}


def exercise_title(exercise_id: str) -> str:
    return exercise_id.replace("/", ", part ")


def outcome(verdict: Verdict) -> str:
    if verdict.status == "not_attempted":
        return "not attempted yet"
    if verdict.stopped:
        return "stopped before it ended"
    if not verdict.cases:
        return "passes" if verdict.status == "passed" else "does not pass"
    checked = [case for case in verdict.cases if not case.not_checked]
    if not checked:
        return "cannot be checked"
    passed = sum(case.finding is None for case in checked)
    kind = "hidden case" if verdict.hidden else "case"
    return f"{passed} of {len(checked)} {kind}{'s pass' if len(checked) > 1 else ' passes'}"


def heading(verdict: Verdict) -> str:
    return f"{MARKS[verdict.status]} {exercise_title(id_in(verdict.key))} · {outcome(verdict)}"


def case_line(case: CaseResult) -> str:
    if case.not_checked:
        return f"– {case.title} (not checked: {case.not_checked})"
    # A title says what should be true. Bare after a cross, it would read as a claim about the answer.
    return f"{MARKS['failed']} fails the case “{case.title}”" if case.finding else f"{MARKS['passed']} {case.title}"


def can_hint(verdict: Verdict) -> bool:
    """A hint is no help where a cell must be run or corrected first."""
    return bool(verdict.cases) or "NotImplementedError" in verdict.note


def printed_by(verdict: Verdict) -> str:
    return verdict.shown_case.printed if verdict.shown_case else verdict.printed


def message(verdict: Verdict) -> str:
    """The mistake, the evidence and the reason, as one paragraph."""
    finding, mistake = verdict.finding, verdict.mistake
    if finding is None:
        return verdict.note or f"{outcome(verdict)}."
    evidence = finding.evidence + (f" ({finding.code[-1]})" if finding.code else "")
    return f"{mistake.headline} {evidence} {mistake.why}" if mistake else evidence


def number(value: float) -> str:
    return f"{value + 0.0:.4g}"  # Adding 0.0 turns -0.0 into 0.


def wrap(text: str, width: int = 100) -> list[str]:
    return [line for part in text.splitlines() for line in textwrap.wrap(part, width)]


def _grid_lines(grid: Grid, wrong: Sequence[tuple[int, int]]) -> list[str]:
    cells = [
        [number(value) + ("*" if (r, c) in wrong else " ") for c, value in enumerate(row)]
        for r, row in enumerate(grid.rows)
    ]
    width = max(len(cell) for row in cells for cell in row)
    return [f"{grid.label}:", *("  " + " ".join(cell.rjust(width) for cell in row).rstrip() for row in cells)]


def _picture_lines(picture: Picture) -> list[str]:
    lines = [f"{picture.caption}{' (* marks a wrong value)' if picture.wrong else ''}"]
    yours, expected = picture.grids[:2]
    return lines + _grid_lines(yours, picture.wrong) + _grid_lines(expected, [])


def verdict_text(verdict: Verdict) -> str:
    body = wrap(verdict.note)
    if finding := verdict.finding:
        body += wrap(finding.mistake.headline if finding.mistake else "")
        body += wrap(finding.evidence) + [f"  {line}" for line in finding.code]
        body += wrap(finding.mistake.why if finding.mistake else "")
        body += _picture_lines(finding.picture) if finding.picture else []
    body += [case_line(case) for case in verdict.cases if verdict.status == "failed" or case.not_checked]
    body += wrap(verdict.caution) + wrap(verdict.no_gpu)
    if printed := printed_by(verdict):
        body += ["Your code printed:", *(f"  {line}" for line in printed.splitlines())]
    if verdict.status != "passed" and can_hint(verdict):
        body.append(f'Stuck? autograder.hint("{verdict.key}")')
    device = f" · checked on {verdict.device}" if verdict.cases else ""
    return "\n".join([heading(verdict) + device, *(f"  {line}" for line in body)])


def hints_text(hints: Sequence[str], total: int, then: str = "") -> str:
    lines = [f"Hint {step} of {total}: {hint}" for step, hint in enumerate(hints, 1)]
    return "\n".join(lines + ([then] if then else []))
