"""Writes the autograded notebook, which formgrader shows and stock nbgrader can read.

Outputs are plain text, or HTML that we render from a verdict. No HTML from a student's code or text is kept.
"""

import json
from typing import Any

from autograder.display import html, student_text, text
from autograder.grading.job import StepResult
from autograder.grading.master import Master
from autograder.grading.repair import Slot
from autograder.grading.result import Result, TestResult
from autograder.grading.scoring import Scored

Json = dict[str, Any]


def notebook_bytes(master: Master, scored: Scored) -> bytes:
    slots = scored.slots or [Slot(cell.blank, cell) for cell in master.cells]
    tests = {test.grade_id: test for test in scored.result.tests}
    cells = _notice(scored.result)
    for place, slot in enumerate(slots):
        test = tests.get(slot.master.grade_id) if slot.master else None
        cells.append(_cell(place, slot, _test_outputs(test) if test else _outputs(scored.outputs.get(place))))
    notebook = {"cells": cells, "metadata": master.metadata, "nbformat": 4, "nbformat_minor": 5}
    return json.dumps(notebook, indent=1, ensure_ascii=False).encode() + b"\n"


def _notice(result: Result) -> list[Json]:
    if not (result.problems or result.repairs):
        return []
    # As an output, not as Markdown: the lines quote the student's file names.
    lines = [*result.problems, *result.repairs]
    cell = {"id": "gradschool-notice", "cell_type": "code", "metadata": {}, "source": "# Notes from the grader"}
    return [cell | {"execution_count": None, "outputs": [_stream("\n".join(lines))]}]


def _cell(place: int, slot: Slot, outputs: list[Json]) -> Json:
    cell: Json = {
        "id": slot.master.blank.id if slot.master and slot.master.blank.id else f"own-{place}",
        "cell_type": slot.cell.kind,
        "metadata": slot.master.metadata if slot.master else {"gradschool": {"own": True}},
        "source": slot.cell.source,
    }
    if slot.cell.kind == "code":
        return cell | {"execution_count": None, "outputs": outputs}
    if slot.master is None or slot.master.role == "written":
        safe = student_text.as_markdown(slot.cell.kind, slot.cell.source, slot.cell.images)
        # The words as they were typed stay in the metadata, for the feedback page.
        ours = cell["metadata"].get("gradschool", {}) | {"typed": slot.cell.source}
        cell |= {"cell_type": "markdown", "source": safe, "metadata": cell["metadata"] | {"gradschool": ours}}
    return cell | ({"attachments": slot.cell.images} if slot.cell.images else {})


def _stream(words: str) -> Json:
    return {"output_type": "stream", "name": "stdout", "text": words}


def _error(name: str, words: str) -> Json:
    return {"output_type": "error", "ename": name, "evalue": words, "traceback": text.wrap(words)}


def _outputs(result: StepResult | None) -> list[Json]:
    if result is None:
        return []
    problem = result.error or (result.stopped and f"Stopped: {result.stopped}.")
    return ([_stream(result.printed)] if result.printed else []) + ([_error("Error", problem)] if problem else [])


def _test_outputs(test: TestResult) -> list[Json]:
    """Outputs from which nbgrader's own rules give the same score."""
    data = {
        "text/html": html.verdict_html(test.verdict, in_notebook=False),
        "text/plain": text.verdict_text(test.verdict),
    }
    outputs: list[Json] = [{"output_type": "display_data", "metadata": {}, "data": data}]
    if test.verdict.status != "passed":
        outputs.append(_error("CheckFailed", text.heading(test.verdict)))
    elif test.score != test.max_score:
        partial = {"text/plain": repr(test.score)}
        outputs.append({"output_type": "execute_result", "metadata": {}, "execution_count": None, "data": partial})
    return outputs
