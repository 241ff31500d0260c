"""Rules for notebooks. Each yields a sentence for each time that it is broken."""

import re
from collections.abc import Iterator

from nbformat import NotebookNode

_MARKER_LIKE = re.compile(r"^\s*#+\s*(BEGIN|END)\b.*", re.MULTILINE)
_SOLUTION = re.compile(r"### BEGIN SOLUTION\n(.*?)### END SOLUTION", re.DOTALL)
_MARKERS = {f"### {edge} {kind}" for edge in ("BEGIN", "END") for kind in ("SOLUTION", "HIDDEN TESTS")}


def _code_cells(notebook: NotebookNode) -> list[NotebookNode]:
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def name_of(cell: NotebookNode) -> str:
    if grade_id := cell.metadata.get("nbgrader", {}).get("grade_id"):
        return f"the cell {grade_id}"
    return f"the cell that starts {cell.source.strip().partition(chr(10))[0][:60]!r}"


def markers_are_spelt_right(solution: NotebookNode) -> Iterator[str]:
    """nbgrader releases whatever is between markers that it does not know, with no warning."""
    for cell in _code_cells(solution):
        for marker in _MARKER_LIKE.finditer(cell.source):
            if marker[0].strip() not in _MARKERS:
                yield f"{name_of(cell)} has the misspelt marker {marker[0].strip()!r}"


def markers_come_in_pairs(solution: NotebookNode) -> Iterator[str]:
    for cell in _code_cells(solution):
        edges = re.findall(r"### (BEGIN|END) SOLUTION", cell.source)
        if edges != ["BEGIN", "END"] * (len(edges) // 2):
            yield f"{name_of(cell)} needs one ### END SOLUTION after each ### BEGIN SOLUTION"
        elif edges and not cell.metadata.get("nbgrader", {}).get("solution"):
            yield f'{name_of(cell)} has a solution in it, so its `# %%` line needs answer="name" or question="name"'
        elif not edges and cell.metadata.get("nbgrader", {}).get("solution") and "gradschool" not in cell.metadata:
            yield f"{name_of(cell)} needs ### BEGIN SOLUTION and ### END SOLUTION around its solution, or a starter"


def hidden_tests_are_in_test_cells(solution: NotebookNode) -> Iterator[str]:
    for cell in _code_cells(solution):
        grading, edges = cell.metadata.get("nbgrader", {}), re.findall(r"### (BEGIN|END) HIDDEN TESTS", cell.source)
        if edges != ["BEGIN", "END"] * (len(edges) // 2):
            yield f"{name_of(cell)} needs one ### END HIDDEN TESTS after each ### BEGIN HIDDEN TESTS"
        elif edges and (grading.get("solution") or not grading.get("grade")):
            yield f'{name_of(cell)} has hidden tests. Put them in a cell that starts `# %% test="name" points=1`'


def every_exercise_has_an_answer(solution: NotebookNode) -> Iterator[str]:
    cells = {cell.id: cell for cell in solution.cells}
    for exercise in solution.metadata.gradschool.exercises:
        name = exercise["name"]
        if name not in cells or not re.search(rf"^(def|class) {name}\b", cells[name].source, re.MULTILINE):
            yield f'{name} needs a cell marked answer="{name}" that defines a function or class of that name'


def every_cell_ran_cleanly(solution: NotebookNode) -> Iterator[str]:
    """nbval compares nothing in a notebook that was not executed, and accepts stderr that is stored."""
    for cell in _code_cells(solution):
        if cell.execution_count is None:
            yield f"{name_of(cell)} was not executed"
        for output in cell.outputs:
            if output.output_type == "error" or output.get("name") == "stderr":
                yield f"{name_of(cell)} gave an error or wrote to stderr: {output.get('text', output.get('evalue'))}"


def nothing_is_given_away(student: NotebookNode, solution: NotebookNode) -> Iterator[str]:
    for cell in student.cells:
        if cell.get("outputs") or cell.get("execution_count"):
            yield f"{name_of(cell)} holds an output"
        if "hidden=True" in cell.source or "HIDDEN TESTS" in cell.source:
            yield f"{name_of(cell)} holds a hidden test"
    released = "\n".join(cell.source for cell in student.cells)
    for cell in solution.cells:
        if cell.metadata.get("nbgrader", {}).get("solution"):
            secrets = _SOLUTION.findall(cell.source) or [cell.source]
            if all(secret.strip() in released for secret in secrets):
                yield f"the student notebook holds the solution of {cell.id}"
