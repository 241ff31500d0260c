"""A report as text, as JSON and as a card."""

import linecache
import os
import sys
from typing import Any

from autograder.checking.keys import id_in, lesson_in
from autograder.diagnosis.findings import Finding, Report
from autograder.diagnosis.places import Place
from autograder.diagnosis.running import CELL
from autograder.display import html, text


def _file(place: Place) -> str:
    """Short, and as the user would name it."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell and (name := shell.compile.format_code_name(place.file)):
        return " ".join(name)
    return os.path.relpath(place.file) if place.file.startswith(os.getcwd() + os.sep) else place.file


def where(finding: Finding) -> str:
    return f"{_file(finding.place)}:{finding.place.line}"


def code(finding: Finding) -> str:
    return linecache.getline(*finding.place).strip()


def lesson(finding: Finding) -> str:
    return f"Lesson {int(lesson_in(finding.lesson)[:2])}, {id_in(finding.lesson)}"


def summary(report: Report) -> str:
    if report.ending == "not_run":
        return report.error
    steps = f"{report.steps} update{'' if report.steps == 1 else 's'}"
    ending = {"crashed": f"The run crashed: {report.error}. ", "interrupted": "The run was stopped with Ctrl-C. "}
    counts = [(sum(one.severity == kind for one in report.findings), kind) for kind in ("fault", "doubt")]
    found = " and ".join(f"{count} {kind}{'' if count == 1 else 's'}" for count, kind in counts if count)
    if not report.saw_training:
        return f"{ending.get(report.ending, '')}No training was seen, so nothing was checked."
    return f"{ending.get(report.ending, '')}{found or 'No fault that gradschool knows'} in {steps}."


def as_text(report: Report) -> str:
    lines = []
    for finding in report.findings:
        lines += [f"{where(finding)}  {finding.severity}  {finding.mistake.headline}", f"    {code(finding)}"]
        lines += [f"  {line}" for line in text.wrap(f"{finding.evidence}\n{finding.advice}   {lesson(finding)}")] + [""]
    unchecked = [] if report.ending == "not_run" else [f"Not checked: {what}" for what in report.not_checked]
    return "\n".join([*lines, summary(report), *unchecked])


def as_object(report: Report) -> dict[str, Any]:
    findings = []
    for one in report.findings:
        file, _, cell = _file(one.place).partition(CELL)
        entry = {"mistake": one.mistake.slug, "severity": one.severity, "file": file, "line": one.place.line}
        entry |= {"message": f"{one.mistake.headline} {one.evidence} {one.advice}", "lesson": one.lesson}
        findings.append(entry | ({"cell": int(cell)} if cell.isdigit() else {}))
    crash = [f"The run crashed: {report.error}."] if report.ending == "crashed" else []
    return {
        "findings": findings,
        "steps": report.steps,
        "not_checked": report.not_checked + crash,
        "ending": report.ending,
    }


def as_html(report: Report) -> str:
    template = html.environment.get_template("diagnosis.html")
    return template.render(report=report, summary=summary(report), where=where, code=code, lesson=lesson)
