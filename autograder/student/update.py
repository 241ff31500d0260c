"""Moves a learner's answers and own cells into the current edition of a notebook."""

import itertools
import uuid
from pathlib import Path

from autograder.files import write_atomically
from autograder.grading.master import Master, master_cell
from autograder.grading.matching import in_order, match_cells
from autograder.grading.reading import Cell, Unreadable, notebook_from, read_json
from autograder.grading.repair import arrange
from autograder.learner.saved import read_saved
from autograder.paths import OWN_CHECKS
from autograder.student.editions import Json, as_bytes

# Outside the lessons' folders: handed in beside the notebook, an old file would look like other work.
EARLIER = "earlier-editions"


def is_out_of_date(path: Path, current: Json) -> bool:
    saved = read_saved(path)
    return not saved or saved.about.get("edition") != current["metadata"]["gradschool"]["edition"]


def is_an_instructors(path: Path, current: Json) -> bool:
    """It is graded against the instructor's edition, which may have other exercises."""
    about = saved.about if (saved := read_saved(path)) else {}
    if "edition" in about:
        return bool(about.get("from_course"))
    # The first edition did not say where it came from.
    ours = current["metadata"]["gradschool"]
    is_same_lesson = "lesson" in ours and about.get("lesson") == ours["lesson"]
    return is_same_lesson and (about.get("points") != ours["points"] or path.with_name(OWN_CHECKS).is_file())


def update(path: Path, current: Json, folder: Path) -> Path:
    """Returns where in `folder` the old file is kept. Raises Unreadable, and changes nothing, if it is damaged."""
    new = merged(read_json(path), current, path.name)
    names = (folder / EARLIER / f"{path.stem}_before_update_{number}.ipynb" for number in itertools.count(1))
    kept = next(name for name in names if not name.exists())
    write_atomically(kept, path.read_bytes())
    write_atomically(path.resolve(), as_bytes(new))
    return kept


def merged(old: Json, current: Json, name: str) -> Json:
    """The grader's own matching finds the work, so the new notebook earns what the old one did."""
    mine, theirs = notebook_from(old, name), notebook_from(current, name)
    if mine.lesson and mine.lesson != theirs.lesson:
        raise Unreadable(f"{name} holds the lesson {mine.lesson}. Rename it.")
    given = list(zip(theirs.cells, current["cells"], strict=True))
    master = Master(theirs.lesson, [master_cell(cell, cell.source, raw["metadata"]) for cell, raw in given], {}, {})
    places = match_cells(master, mine.cells)
    index_of = {id(wanted): index for index, wanted in enumerate(master.cells)}
    place_of = {id(cell): place for place, cell in enumerate(mine.cells)}

    lesson_texts = {"", *(cell.source.strip() for cell in theirs.cells)}

    def is_own(cell: Cell) -> bool:
        """Stricter than the grader, to which a comment added to a lesson's cell is nothing."""
        return not cell.as_given and cell.source.strip() not in lesson_texts

    cells = []
    for slot in arrange(master, mine.cells, places, in_order(places), is_own):
        if slot.master is None:
            cells.append(_own(old["cells"][place_of[id(slot.cell)]]))
            continue
        cell = current["cells"][index := index_of[id(slot.master)]]
        if slot.master.role in ("answer", "written") and index in places and not slot.cell.as_given:
            cell = _with_work(cell, old["cells"][places[index]])
        cells.append(cell)
    metadata = old["metadata"] if isinstance(old.get("metadata"), dict) else {}  # It holds the learner's kernel.
    ours = {"gradschool": current["metadata"]["gradschool"]}
    return current | {"cells": cells, "metadata": current["metadata"] | metadata | ours}


def _with_work(cell: Json, old: Json) -> Json:
    kept = ("source", "outputs", "execution_count") if cell["cell_type"] == "code" else ("source", "attachments")
    return cell | {key: old[key] for key in kept if key in old}


def _own(cell: Json) -> Json:
    """An edited copy of a lesson's cell is the learner's from now on, and must not be locked or graded."""
    metadata = cell["metadata"] if isinstance(cell.get("metadata"), dict) else {}
    lessons = ("id", "nbgrader", "gradschool", "deletable", "editable")
    new_id = uuid.uuid4().hex
    return cell | {"id": new_id, "metadata": {key: value for key, value in metadata.items() if key not in lessons}}
