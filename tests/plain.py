"""Plain nbgrader courses for tests, with none of our checks."""

import copy

from tests.notebooks import code, markdown, save


def graded(cell, grade_id, points=None, solution=False, task=False):
    grading = {"grade_id": grade_id, "schema_version": 3, "solution": solution, "locked": not solution, "task": task}
    grading |= {"grade": points is not None and not task} | ({} if points is None else {"points": points})
    return (code(cell) if isinstance(cell, str) else cell) | {"metadata": {"nbgrader": grading}}


def answer(grade_id, text, points=None):
    return graded(text, grade_id, points, solution=True)


def written(grade_id, points, text="Because."):
    return graded(markdown(text), grade_id, points, solution=True)


def notebook_of(*cells, kernel="python3", language="python"):
    metadata = {"kernelspec": {"name": kernel, "language": language, "display_name": kernel}}
    made = [copy.deepcopy(code(cell) if isinstance(cell, str) else cell) for cell in cells]
    return {"cells": [cell | {"id": f"cell{n}"} for n, cell in enumerate(made)], "metadata": metadata} | {
        "nbformat": 4,
        "nbformat_minor": 5,
    }


def write_source(course, assignment, name, *cells, folder="solutions", **options):
    return save(course / folder / assignment / f"{name}.ipynb", notebook_of(*cells, **options))
