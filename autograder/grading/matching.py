"""Works out which of a student's cells are the lesson's, whatever has happened to their metadata and order."""

from bisect import bisect_left

from autograder.grading.code import analyse
from autograder.grading.master import Master, MasterCell
from autograder.grading.reading import Cell


def match_cells(master: Master, cells: list[Cell]) -> dict[int, int]:
    """For each of the master's cells that the student still has, its place among `cells`."""
    places: dict[int, int] = {}
    words = [" ".join(cell.source.split()) for cell in cells]
    # Answers choose first: an answer may have been typed into any other cell.
    for index in sorted(range(len(master.cells)), key=lambda index: master.cells[index].role != "answer"):
        wanted, taken = master.cells[index], set(places.values())
        blank = " ".join(wanted.blank.source.split())
        free = [place for place in range(len(cells)) if place not in taken]
        found = [place for place in free if is_marked_as(cells[place], wanted)]
        found = found or [place for place in free if words[place] == blank and not cells[place].grade_id]
        if wanted.defines:
            versions = [place for place in versions_of(wanted, cells) if place in free]
            found = [place for place in found if place in versions] or found or versions
        if found:
            worked = [place for place in found if not wanted.is_untouched(cells[place])]
            places[index] = worked[-1] if worked and wanted.role in ("answer", "written") else found[0]
    return places


def is_marked_as(cell: Cell, wanted: MasterCell) -> bool:
    if cell.grade_id and wanted.grade_id:
        return cell.grade_id == wanted.grade_id
    return bool(cell.id) and cell.id == wanted.blank.id


def defining(wanted: MasterCell, cells: list[Cell]) -> list[int]:
    """The places of the cells that define the answer's name and are not the untouched starter."""
    return [
        place
        for place, cell in enumerate(cells)
        if cell.kind == "code" and wanted.defines in analyse(cell.source).binds and not wanted.is_untouched(cell)
    ]


def versions_of(wanted: MasterCell, cells: list[Cell]) -> list[int]:
    """Like `defining`, but without another lesson's function of the same name, which has other parameters."""
    name, places = wanted.defines, defining(wanted, cells)
    parameters = analyse(wanted.source).parameters.get(name)
    return [place for place in places if analyse(cells[place].source).parameters.get(name) == parameters] or places


def in_order(places: dict[int, int]) -> set[int]:
    """The largest set of the master's cells that the student has kept in order. The others were moved."""
    chains: list[list[int]] = []  # chains[n] is the run of n + 1 cells that ends earliest in the master.
    for index in sorted(places, key=places.__getitem__):
        length = bisect_left(chains, index, key=lambda chain: chain[-1])
        chains[length : length + 1] = [[*(chains[length - 1] if length else []), index]]
    return set(chains[-1] if chains else [])


def count_answers(master: Master, cells: list[Cell]) -> int:
    """How many of the lesson's answers hold work."""
    return sum(
        bool(wanted.defines and defining(wanted, cells))
        or any(is_marked_as(cell, wanted) and not wanted.is_untouched(cell) for cell in cells)
        for wanted in master.cells
        if wanted.role in ("answer", "written")
    )
