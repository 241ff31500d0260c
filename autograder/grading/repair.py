"""Rebuilds a submission: the instructor's cells, with the student's answers and own cells among them."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from autograder.grading.code import analyse
from autograder.grading.master import Master, MasterCell
from autograder.grading.matching import Index, in_order, match_cells
from autograder.grading.reading import Cell

_Test = Callable[[Cell], bool]
_THE_STUDENTS = ("answer", "written", "open")


@dataclass(frozen=True)
class Slot:
    """A cell of the rebuilt notebook. `master` is None for a student's own cell.

    `replaced` marks a starter that must not run, because the student's answer is in another cell.
    """

    cell: Cell
    master: MasterCell | None = None
    replaced: bool = False
    moved: bool = False

    @property
    def is_given(self) -> bool:
        return (
            self.master is not None
            and self.master.role not in ("answer", "written")
            and self.cell.source == self.master.source
        )

    @property
    def is_students_code(self) -> bool:
        mine = self.master is None or self.master.role in ("answer", "open")
        return mine and self.cell.kind == "code" and not self.replaced


@dataclass
class Rebuilt:
    """`repairs` say what was put right. `doubts` say what the instructor has to decide."""

    slots: list[Slot] = field(default_factory=list)
    repairs: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)


def answer_cell(name: str, slots: list[Slot]) -> MasterCell | None:
    """The lesson's cell for the function or class `name`."""
    return next((slot.master for slot in slots if name and slot.master and slot.master.defines == name), None)


def rebuild(master: Master, cells: list[Cell]) -> Rebuilt:
    """The student's code keeps its order. The lesson's other cells go back to where they belong."""
    places = match_cells(master, cells)
    ordered = in_order(places)
    rebuilt = Rebuilt()
    if not any(cell.grade_id for cell in cells) and any(wanted.grade_id for wanted in master.cells):
        rebuilt.repairs.append("The cells had lost their nbgrader metadata. They were recognised by their content.")
    is_own = _own_cell_test(master)
    cells = _adopt_written_answers(master, cells, places, ordered, rebuilt, is_own)
    _describe(master, Index(cells), places, ordered, rebuilt, is_own)
    rebuilt.slots = arrange(master, cells, places, ordered, is_own)
    return rebuilt


def arrange(
    master: Master, cells: list[Cell], places: dict[int, int], ordered: set[int], is_own: Callable[[Cell], bool]
) -> list[Slot]:
    """`places` says where the student has each of the master's cells, and `ordered` which of them were not moved."""
    slots: list[Slot] = []
    index_at = {place: index for index, place in places.items()}
    restored, lookup = 0, Index(cells)
    code = {place: analyse(cell.source).binds for place, cell in enumerate(cells) if cell.kind == "code"}
    bound = {name for names in code.values() for name in names}
    added = {name for place, names in code.items() if place not in index_at and is_own(cells[place]) for name in names}

    def students_slot(wanted: MasterCell, cell: Cell, moved: bool = False) -> Slot:
        if wanted.role == "open":
            return Slot(cell, wanted, moved=moved)
        starts = analyse(wanted.blank.source).creates if wanted.role == "answer" and not master.is_lesson else set()
        elsewhere = wanted.is_untouched(cell) and bool(lookup.defining(wanted) or (starts and starts <= added))
        # An answer cell that was turned into text by a slip of the keyboard is code again.
        return Slot(replace(cell, kind=wanted.blank.kind), wanted, elsewhere, moved)

    def restore_until(end: int) -> None:
        nonlocal restored
        for index in range(restored, end):
            wanted = master.cells[index]
            if wanted.role not in _THE_STUDENTS:
                slots.append(Slot(replace(wanted.blank, source=wanted.source), wanted))
            elif index not in places and (wanted.role != "open" or _is_missed(wanted, bound)):
                slots.append(students_slot(wanted, wanted.blank))
        restored = max(restored, end)

    for place, cell in enumerate(cells):
        index = index_at.get(place)
        wanted = None if index is None else master.cells[index]
        if index is not None and index in ordered:
            restore_until(index + 1)
        elif index is None and master.is_lesson:
            # It may be another edition's cell. What follows it may use a name from the one that has taken its place.
            gap = itertools.takewhile(lambda other: other not in places, range(restored, len(master.cells)))
            restore_until(_successor(cell, master, gap) + 1)
        if wanted and wanted.role in _THE_STUDENTS:
            slots.append(students_slot(wanted, cell, index not in ordered))
        elif is_own(cell):
            slots.append(Slot(cell))
    restore_until(len(master.cells))
    return slots


def _successor(cell: Cell, master: Master, among: Iterable[int]) -> int:
    """The lesson's text or demonstration that shares most of its words with `cell`, or -1."""
    shares, mine = {-1: 0.5}, set(cell.source.split())
    for index in among:
        if mine and master.cells[index].role == "fixed":
            words = set(master.cells[index].source.split())
            shares[index] = len(mine & words) / len(mine | words)
    return max(shares, key=shares.__getitem__)


def _is_missed(wanted: MasterCell, bound: set[str]) -> bool:
    """Whether an open cell that is gone is put back. If its names are set elsewhere, it was only edited."""
    names = analyse(wanted.blank.source).binds
    return wanted.blank.kind != "code" or bool(names and names.isdisjoint(bound))


def _own_cell_test(master: Master) -> Callable[[Cell], bool]:
    """It is false for an empty cell, and for a copy of a given cell that adds nothing to it."""
    # To run an open cell twice may be what the student meant.
    code = [wanted for wanted in master.cells if wanted.blank.kind == "code" and wanted.role != "open"]
    given = [wanted.blank.source for wanted in code] + [wanted.source for wanted in code if wanted.role == "test"]
    shapes = {analyse(source).shape for source in given}
    texts = {wanted.blank.source.strip() for wanted in master.cells}

    def is_own(cell: Cell) -> bool:
        if cell.as_given or not cell.source.strip():
            return False
        return analyse(cell.source).shape not in shapes if cell.kind == "code" else cell.source.strip() not in texts

    return is_own


def _adopt_written_answers(
    master: Master, cells: list[Cell], places: dict[int, int], ordered: set[int], rebuilt: Rebuilt, is_own: _Test
) -> list[Cell]:
    """Takes the text beside an untouched or deleted written answer as that answer. Updates `places` and `ordered`."""
    for index, wanted in enumerate(master.cells):
        if wanted.role != "written" or (index in places and not wanted.is_untouched(cells[places[index]])):
            continue
        after = max((places[other] for other in ordered if other < index), default=-1)
        before = min((places[other] for other in ordered if other > index), default=len(cells))
        taken = set(places.values())
        near = [p for p in range(after + 1, before) if p not in taken and is_own(cells[p]) and _is_prose(cells[p])]
        if near:
            text = "\n\n".join(cells[place].source for place in near)
            images = {title: image for place in near for title, image in cells[place].images.items()}
            cells = [Cell("raw", "") if place in near else cell for place, cell in enumerate(cells)]
            cells[near[0]] = Cell(wanted.blank.kind, text, wanted.blank.id, wanted.grade_id, images)
            places[index] = near[0]
            ordered.add(index)
            rebuilt.repairs.append(f"The text beside the question `{wanted.grade_id}` was taken as its answer.")
    return cells


def _is_prose(cell: Cell) -> bool:
    """Text, or a code cell that holds only comments or sentences."""
    return cell.kind != "code" or not (analyse(cell.source).binds or analyse(cell.source).reads)


def _describe(
    master: Master, lookup: Index, places: dict[int, int], ordered: set[int], rebuilt: Rebuilt, is_own: _Test
) -> None:
    cells = lookup.cells
    for index, wanted in enumerate(master.cells):
        if not wanted.grade_id:
            continue
        name, cell = f"`{wanted.grade_id}`", cells[places[index]] if index in places else None
        copies = lookup.marked_as(wanted)
        if cell is None:
            rebuilt.repairs.append(f"The cell {name} was missing. It was restored.")
        elif index not in ordered:
            rebuilt.repairs.append(f"The cell {name} had been moved.")
        if len(copies) > 1:
            rebuilt.repairs.append(f"The cell {name} was there {len(copies)} times.")
        if cell and cell.kind != wanted.blank.kind:
            rebuilt.repairs.append(f"The cell {name} had become a {cell.kind} cell. It was changed back.")
        if cell and wanted.role in ("setup", "test", "fixed") and is_own(cell):
            rebuilt.repairs.append(f"The cell {name} had been edited. It was restored, and the edit kept below it.")
        if any(place != places.get(index) for place in lookup.defining(wanted)):
            rebuilt.repairs.append(f"{name} is defined outside its answer cell.")
        if wanted.role in ("answer", "written") and _copies_disagree(wanted, lookup):
            rebuilt.doubts.append(f"Copies of the cell {name} hold different answers. Check which one should count.")
    known = {wanted.grade_id for wanted in master.cells}
    for grade_id in dict.fromkeys(cell.grade_id for cell in cells if cell.grade_id and cell.grade_id not in known):
        rebuilt.repairs.append(f"The cell `{grade_id[:60]}` is from another lesson. It was kept as an ordinary cell.")


def _copies_disagree(wanted: MasterCell, lookup: Index) -> bool:
    versions = lookup.versions_of(wanted)
    copies = [lookup.cells[place] for place in lookup.marked_as(wanted) if place in versions or not wanted.defines]
    worked = [cell.source for cell in copies if not wanted.is_untouched(cell)]
    return len({analyse(source).shape if wanted.role == "answer" else source.strip() for source in worked}) > 1
