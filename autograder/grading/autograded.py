"""Writes the autograded notebook, which Formgrader shows and stock nbgrader can read.

Formgrader passes HTML on as it is, so nothing that a student wrote or displayed is kept unless it was made safe.
"""

import json
from typing import Any

from autograder.display import html, student_text, text
from autograder.grading.job import Output, StepResult
from autograder.grading.master import Master
from autograder.grading.repair import Slot
from autograder.grading.result import Result, TestResult
from autograder.grading.scoring import Scored

Json = dict[str, Any]


def notebook_bytes(master: Master, number: int, scored: Scored) -> bytes:
    """`number` is the notebook's place in its assignment."""
    slots = scored.parts[number].rebuilt.slots if scored.parts else [Slot(cell.blank, cell) for cell in master.cells]
    ran, tests = scored.outputs[number] if scored.parts else {}, {test.grade_id: test for test in scored.result.tests}
    cells = _notice(scored.result)
    for place, slot in enumerate(slots):
        test, outputs = tests.get(master.key(slot.master)) if slot.master else None, _outputs(ran.get(place))
        cells.append(_cell(place, slot, _test_outputs(test, outputs) if test else outputs))
    notebook = {"cells": cells, "metadata": master.metadata, "nbformat": 4, "nbformat_minor": 5}
    # No indent: with one, Python's encoder is ten times as slow.
    return json.dumps(notebook, ensure_ascii=False).encode() + b"\n"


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
    if not slot.is_given:
        safe = student_text.as_markdown(slot.cell.kind, slot.cell.source, slot.cell.images)
        # The words as they were typed stay in the metadata, for the feedback page.
        ours = cell["metadata"].get("gradschool", {}) | {"typed": slot.cell.source}
        cell |= {"cell_type": "markdown", "source": safe, "metadata": cell["metadata"] | {"gradschool": ours}}
    return cell | ({"attachments": slot.cell.images} if slot.cell.images else {})


def _stream(words: str) -> Json:
    """Also for what went to stderr, which to nbgrader would mean a failed test."""
    return {"output_type": "stream", "name": "stdout", "text": words}


def _error(name: str, words: str) -> Json:
    return {"output_type": "error", "ename": name, "evalue": words, "traceback": words.splitlines()}


def _display(data: Json) -> Json:
    return {"output_type": "display_data", "metadata": {}, "data": data}


def _output(output: Output) -> Json:
    words = output.data.get("text/plain", "")
    if output.kind == "display":
        return _display({"text/plain": words} | student_text.safe_display(output.data))
    return _error("Error", words) if output.kind == "error" else _stream(words)


def _outputs(result: StepResult | None) -> list[Json]:
    if result is None:
        return []
    stops = [_error("Error", f"Stopped: {failure.stopped}.") for failure in result.failures if failure.stopped]
    return [*map(_output, result.outputs), *stops]


def _test_outputs(test: TestResult, shown: list[Json]) -> list[Json]:
    """Outputs from which nbgrader's own rules give the same score."""
    data = {
        "text/html": html.verdict_html(test.verdict, in_notebook=False),
        "text/plain": text.verdict_text(test.verdict),
    }
    outputs = [*shown, _display(data)]
    if test.verdict.status != "passed":
        outputs.append(_error("CheckFailed", text.heading(test.verdict)))
    elif test.score != test.max_score:
        partial = {"text/plain": repr(test.score)}
        outputs.append({"output_type": "execute_result", "metadata": {}, "execution_count": None, "data": partial})
    return outputs
