"""Decides which cells of a rebuilt notebook run, and in what order."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from autograder.grading.code import DYNAMIC, analyse
from autograder.grading.job import Step
from autograder.grading.matching import Index
from autograder.grading.repair import Slot, answer_cell

_VERSIONS = 5  # How many versions of one answer are tried, counting back from the last.


def plan(slots: list[Slot], *, demonstrations: bool = False, is_lesson: bool = True) -> list[Step]:
    """The set-up, then the notebook from the top as Run All would run it, then second tries.

    A lesson's demonstration runs only if the student's code needs a name from it, or if `demonstrations` is true.
    """
    roles = [slot.master.role if slot.master else None for slot in slots]
    demos = {place for place, slot in enumerate(slots) if roles[place] == "fixed" and slot.cell.kind == "code"}
    mine = {place for place, slot in enumerate(slots) if slot.is_students_code}
    tests = [place for place, role in enumerate(roles) if role == "test"]
    setups = [place for place, role in enumerate(roles) if role == "setup"]

    def step(place: int, unless_passed: int | None = None) -> Step:
        slot = slots[place]
        is_marked = slot.master is not None and slot.master.points is not None
        check, is_test = _check(slot), roles[place] == "test"
        return Step(
            "check" if check else "test" if is_test else "code",
            place,
            slot.cell.source,
            check,
            place if is_test else unless_passed,
            is_given=slot.is_given,
            draws=is_marked or not is_lesson,
        )

    reads = {name for place in mine for name in _reads(slots[place])}
    # Nothing is known about what an instructor's plain test relies on.
    if is_lesson and not (demonstrations or reads & DYNAMIC or any(not _check(slots[place]) for place in tests)):
        demos = _providers(reads, demos, slots, {name for place in setups for name in _binds(slots[place])})

    first = min(mine, default=len(slots))
    steps = [step(place) for place in setups]
    steps += [step(place) for place in sorted({*tests, *mine, *demos, *(one for one in setups if one > first)})]
    # Students run cells in any order. If a test fails where it stands, try what they may have seen pass.
    steps += [step(place) for place in _needing_a_later_cell(tests, mine, slots, is_lesson)]
    # A student's copy of a set-up cell may hold a helper that the instructor has mended since.
    own = {name for place in mine for name in analyse(slots[place].cell.source).creates}
    replaced = [place for place in setups if _binds(slots[place]) & own]
    for test in tests if replaced else ():
        steps += [*(step(place, test) for place in replaced), step(test)]
    index = Index([slot.cell for slot in slots])
    for test in (test for test in tests if _check(slots[test])):
        answer = answer_cell(_exercise(slots[test]), slots)
        versions = [place for place in index.defining(answer) if place in mine] if answer else []
        steps += [one for place in reversed(versions[-_VERSIONS:-1]) for one in (step(place, test), step(test))]
    return steps


def _check(slot: Slot) -> str:
    return slot.master.check if slot.master else ""


def _exercise(slot: Slot) -> str:
    return slot.master.checked_answer if slot.master else ""


def _binds(slot: Slot) -> frozenset[str]:
    return analyse(slot.cell.source).binds


def _reads(slot: Slot) -> frozenset[str]:
    return analyse(slot.cell.source).reads


def _providers(names: Iterable[str], among: set[int], slots: list[Slot], given: set[str]) -> set[int]:
    """The cells that set one of `names`, and the cells that those need in turn. `given` names need no cell."""
    setting = defaultdict(list)
    for place in among:
        for name in _binds(slots[place]) - given:
            setting[name].append(place)
    found: set[int] = set()
    waiting = list(names)
    while waiting:
        for place in setting.pop(waiting.pop(), ()):
            waiting += _reads(slots[place]) if place not in found else ()
            found.add(place)
    return found


def _settled_imports(slots: list[Slot]) -> set[str]:
    """The names that the set-up imports, and that any other cell sets only by repeating that import."""
    codes = [(slot.master, analyse(slot.cell.source)) for slot in slots if slot.cell.kind == "code"]
    setups = [code for master, code in codes if master and master.role == "setup"]
    names = {name for code in setups for name in code.binds} - {name for code in setups for name in code.creates}
    given = {shape for code in setups for shape in code.shapes}
    for _, code in codes:
        for part, shape in zip(code.parts, code.shapes, strict=True):
            if part.uses & DYNAMIC or (part.is_definition and not part.sets):  # `import *` may set any name.
                return set()
            names -= set() if shape in given else part.sets
    return names


def _needing_a_later_cell(tests: list[int], mine: set[int], slots: list[Slot], is_lesson: bool) -> Iterator[int]:
    # Other notebooks use a name again in a later question. There, only a cell that was added or moved can be late.
    late = {place for place in mine if is_lesson or slots[place].master is None or slots[place].moved}
    in_place = [p for p, slot in enumerate(slots) if slot.master and slot.master.role != "test" and p not in late]
    reused = {} if is_lesson else {n: p for p in in_place if slots[p].cell.kind == "code" for n in _binds(slots[p])}
    reading, looking_up = defaultdict(list), defaultdict(list)
    for place in mine:
        for name in _reads(slots[place]):
            reading[name].append(place)
        for name in analyse(slots[place].cell.source).looks_up:
            looking_up[name].append(place)
    settled = _settled_imports(slots)
    variables = {name for place in mine for name in analyse(slots[place].cell.source).creates}
    latest: dict[str, int] = {}  # For each name, the last cell that it depends on.
    for start in sorted(late, reverse=True):
        # No cell runs again. So a new value reaches an earlier cell only through a function that looks it up.
        changed = _binds(slots[start]) - settled
        latest |= dict.fromkeys(changed - latest.keys(), start)
        waiting = [other for name in changed for place in looking_up.pop(name, ()) for other in _binds(slots[place])]
        # A value that is changed in place reaches all that hold it. Other notebooks also change theirs for new uses.
        waiting += analyse(slots[start].cell.source).alters & (variables if is_lesson else changed)
        while waiting:
            latest.setdefault(name := waiting.pop(), start)
            waiting += [other for place in reading.pop(name, ()) for other in _binds(slots[place])]
    for test in tests:
        names = [_exercise(slots[test])] if _check(slots[test]) else _reads(slots[test])
        if any(latest.get(name, -1) > test for name in names) and all(reused.get(name, -1) < test for name in names):
            yield test
