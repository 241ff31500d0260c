"""Decides which cells of a rebuilt notebook run, and in what order."""

from collections.abc import Iterable, Iterator

from autograder.grading.code import DYNAMIC, analyse
from autograder.grading.job import Step
from autograder.grading.matching import defining
from autograder.grading.repair import Slot, answer_cell

_VERSIONS = 5  # How many versions of one answer are tried, counting back from the last.


def plan(slots: list[Slot], *, demonstrations: bool = False) -> list[Step]:
    """The set-up, then the notebook from the top as Run All would run it, then second tries.

    A demonstration runs only if the student's code needs a name from it, or if `demonstrations` is true.
    """
    roles = [slot.master.role if slot.master else None for slot in slots]
    demos = {place for place, slot in enumerate(slots) if roles[place] == "fixed" and slot.cell.kind == "code"}
    mine = {place for place, slot in enumerate(slots) if slot.is_students_code}
    tests = [place for place, role in enumerate(roles) if role == "test"]

    reads = {name for place in mine for name in analyse(slots[place].cell.source).reads}
    # Nothing is known about what an instructor's plain test relies on.
    if not (demonstrations or reads & DYNAMIC or any(not _check(slots[place]) for place in tests)):
        given = {name for place, role in enumerate(roles) if role == "setup" for name in _binds(slots[place])}
        demos = _providers(reads, demos, slots, given)

    steps = [_run(place, slots) for place, role in enumerate(roles) if role == "setup"]
    for place, role in enumerate(roles):
        if role == "test":
            steps.append(_test(place, slots))
        elif place in mine or place in demos or (role == "setup" and any(other < place for other in mine)):
            steps.append(_run(place, slots))
    # Students run cells in any order. If a test fails where it stands, try what they may have seen pass.
    steps += [_test(place, slots) for place in tests if _needs_a_later_cell(place, mine, slots)]
    # A student's copy of a set-up cell may hold a helper that the instructor has mended since.
    own = {name for place in mine for name in analyse(slots[place].cell.source).creates}
    replaced = [place for place, role in enumerate(roles) if role == "setup" and _binds(slots[place]) & own]
    for test in tests if replaced else ():
        steps += [*(_run(place, slots, unless_passed=test) for place in replaced), _test(test, slots)]
    return steps + [step for place in tests for step in _earlier_versions(place, mine, slots)]


def _check(slot: Slot) -> str:
    return slot.master.check if slot.master else ""


def _binds(slot: Slot) -> frozenset[str]:
    return analyse(slot.cell.source).binds


def _run(place: int, slots: list[Slot], unless_passed: int | None = None) -> Step:
    source = slots[place].cell.source
    return Step("code", place, source, unless_passed=unless_passed, fallback=analyse(source).definitions)


def _test(place: int, slots: list[Slot]) -> Step:
    check = _check(slots[place])
    return Step("check" if check else "test", place, slots[place].cell.source, check, unless_passed=place)


def _providers(names: Iterable[str], among: set[int], slots: list[Slot], given: Iterable[str] = ()) -> set[int]:
    """The cells that set one of `names`, and the cells that those need in turn. `given` names need no cell."""
    needed, given = set(names), set(given)
    found: set[int] = set()
    while more := {place for place in among - found if _binds(slots[place]) & (needed - given)}:
        found |= more
        needed |= {name for place in more for name in analyse(slots[place].cell.source).reads}
    return found


def _exercise(slot: Slot) -> str:
    return slot.master.checked_answer if slot.master else ""


def _needs_a_later_cell(test: int, mine: set[int], slots: list[Slot]) -> bool:
    name = _exercise(slots[test])
    used = _providers([name] if name else analyse(slots[test].cell.source).reads, mine, slots)
    return any(place > test for place in used)


def _earlier_versions(test: int, mine: set[int], slots: list[Slot]) -> Iterator[Step]:
    answer = answer_cell(_exercise(slots[test]), slots)
    versions = defining(answer, [slot.cell for slot in slots]) if answer else []
    for place in reversed([place for place in versions if place in mine][-_VERSIONS:-1]):
        yield _run(place, slots, unless_passed=test)
        yield _test(test, slots)
