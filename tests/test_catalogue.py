"""Each mistake has one slug, one meaning and one home, and the simulated class can make every known one."""

import ast
import builtins
from collections import defaultdict
from pathlib import Path

import pytest

from autograder.checking.programs import LessonSource
from autograder.demo.simulation import known_answers
from autograder.grading.code import analyse
from autograder.grading.one_notebook import built_in_master
from autograder.lessons import built_in
from autograder.paths import PACKAGE, SOLUTIONS, lesson_names
from autograder.proving.source import read_answers


def definitions():
    """The files that define each slug, and its headline."""
    found = defaultdict(list)
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            match node:
                case ast.Call(ast.Name("Mistake") | ast.Attribute(attr="mistake"), [ast.Constant(slug), headline, *_]):
                    found[slug].append((path.relative_to(PACKAGE).as_posix(), ast.unparse(headline)))
    return found


def test_no_slug_and_no_headline_is_defined_twice():
    found = definitions()
    assert {slug: homes for slug, homes in found.items() if len(homes) > 1} == {}
    by_headline = defaultdict(list)
    for slug, ((_, headline),) in found.items():
        by_headline[headline].append(slug)
    assert [slugs for slugs in by_headline.values() if len(slugs) > 1] == []


def test_every_released_slug_is_still_there():
    released = (Path(__file__).parent / "fixtures/0.1.0/slugs.txt").read_text().split()
    assert set(released) - set(definitions()) == set()


@pytest.mark.parametrize("lesson", lesson_names())
def test_every_exercise_has_awkward_inputs_and_the_simulated_class_has_all_its_answers(lesson):
    exercises = built_in(lesson).values()
    assert all(exercise.awkward for exercise in exercises)
    listed = read_answers(SOLUTIONS / lesson / "answers.py")
    programs = sum(len(exercise.programs) for exercise in exercises)
    known = known_answers(SOLUTIONS / lesson / "answers.py")
    assert sum(one.is_right for one in known) == len(listed.rights)
    assert sum(not one.is_right for one in known) == len(listed.wrongs) + len(listed.repairs) + programs
    source = LessonSource(SOLUTIONS / lesson / f"{lesson}.py")
    assert all(callable(source.define(one.exercise, one.source)) for one in known)
    # A cell must bring its helpers, and replace no other answer.
    names = {exercise.name for exercise in exercises}
    set_up = [cell.source for cell in built_in_master(lesson).cells if cell.role == "setup"]
    given = {*dir(builtins), *analyse("\n".join(set_up)).binds}
    for one in known:
        code = analyse(one.source)
        assert [name for part in code.parts for name in part.sets & names] == [one.exercise]
        assert code.reads - code.binds <= given, one.source
