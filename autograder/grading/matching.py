"""Works out which of a student's cells are the lesson's, whatever has happened to their metadata and order."""

import functools
from bisect import bisect_left
from collections import defaultdict

from autograder.grading.code import analyse
from autograder.grading.master import Master, MasterCell
from autograder.grading.reading import Cell


class Index:
    """Looks a student's cells up. Each method gives their places, in order."""

    def __init__(self, cells: list[Cell]) -> None:
        self.cells = cells
        self._places: dict[tuple[str, str], list[int]] = defaultdict(list)
        for place, cell in enumerate(cells):
            self._places["id", cell.id].append(place)
            self._places[("grade_id", cell.grade_id) if cell.grade_id else ("words", words(cell))].append(place)

    @functools.cached_property
    def _binding(self) -> dict[str, list[int]]:
        places = defaultdict(list)
        for place, cell in enumerate(self.cells):
            for name in analyse(cell.source).binds if cell.kind == "code" and not cell.as_given else ():
                places[name].append(place)
        return places

    def marked_as(self, wanted: MasterCell) -> list[int]:
        same_id = self._places["id", wanted.blank.id] if wanted.blank.id else []
        marked = self._places["grade_id", wanted.grade_id]
        if not wanted.in_lesson:  # Some editors number the cells anew, so an id is only the last resort.
            return marked or [place for place in same_id if not self.cells[place].grade_id]
        return sorted([*marked, *(place for place in same_id if not (wanted.grade_id and self.cells[place].grade_id))])

    def worded_as(self, wanted: MasterCell) -> list[int]:
        return self._places["words", words(wanted.blank)]

    def defining(self, wanted: MasterCell) -> list[int]:
        """The cells that define the answer's name and are not the untouched starter."""
        places = self._binding.get(wanted.defines, []) if wanted.defines else []
        return [place for place in places if not wanted.is_untouched(self.cells[place])]

    def versions_of(self, wanted: MasterCell) -> list[int]:
        """Like `defining`, but without another lesson's function of the same name, which has other parameters."""
        name, places = wanted.defines, self.defining(wanted)
        parameters = analyse(wanted.source).parameters.get(name)
        return [p for p in places if analyse(self.cells[p].source).parameters.get(name) == parameters] or places


def words(cell: Cell) -> str:
    return " ".join(cell.source.split())


def match_cells(master: Master, cells: list[Cell]) -> dict[int, int]:
    """For each of the master's cells that the student still has, its place among `cells`."""
    places: dict[int, int] = {}
    taken: set[int] = set()
    index = Index(cells)
    # Answers choose first: an answer may have been typed into any other cell.
    for number in sorted(range(len(master.cells)), key=lambda number: master.cells[number].role != "answer"):
        wanted = master.cells[number]
        found = [place for place in index.marked_as(wanted) if place not in taken]
        # Plain notebooks give many answers the same starter. Its words then say nothing about which one it is.
        if master.is_lesson or wanted.role not in ("answer", "written"):
            found = found or [place for place in index.worded_as(wanted) if place not in taken]
        if wanted.defines:
            versions = [place for place in index.versions_of(wanted) if place not in taken]
            found = [place for place in found if place in versions] or found or versions
        if found:
            is_answer = wanted.role in ("answer", "written")
            worked = [place for place in found if is_answer and not wanted.is_untouched(cells[place])]
            places[number] = worked[-1] if worked else found[0]
            taken.add(places[number])
    return places


def in_order(places: dict[int, int]) -> set[int]:
    """The largest set of the master's cells that the student has kept in order. The others were moved."""
    chains: list[list[int]] = []  # chains[n] is the run of n + 1 cells that ends earliest in the master.
    for index in sorted(places, key=places.__getitem__):
        length = bisect_left(chains, index, key=lambda chain: chain[-1])
        chains[length : length + 1] = [[*(chains[length - 1] if length else []), index]]
    return set(chains[-1] if chains else [])


def count_answers(master: Master, cells: list[Cell]) -> int:
    """How many of the lesson's answers hold work."""
    index = Index(cells)
    return sum(
        bool(index.defining(wanted)) or any(not wanted.is_untouched(cells[place]) for place in index.marked_as(wanted))
        for wanted in master.cells
        if wanted.role in ("answer", "written")
    )
