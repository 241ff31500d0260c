"""`gradschool prove` must notice a bad check."""

import pytest

from autograder.proving.report import prove
from tests.manual import ANSWERS, CHECKS, write_lesson

COMPARISON = "expect_close(answer(x), x @ x.new_ones(x.shape[1]), mistakes={WRONG_AXIS: x.sum(0)})"


def test_a_sound_lesson_holds_and_is_counted(tmp_path, capsys):
    assert prove([write_lesson(tmp_path)], seeds=10)
    assert "1 exercises, 2 other right answers accepted, 3 wrong answers refused" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        (COMPARISON, "expect_close(tuple(answer(x).shape), (len(x),))", "too loose"),
        ("x.sum(0)})", "x.sum(0)}, tolerance=1e6)", "too loose"),
        (COMPARISON, f"{COMPARISON}\n    expect_close(answer(x).is_contiguous(), True)", "too strict"),
        ("x.sum(0)}", "x.mean(1)}", "gets wrong-axis, not None"),
        ("EXERCISES =", "row_sums.case('always')(lambda answer, draw: None)\nEXERCISES =", 'fails the case "always"'),
        ("answer(x),", "answer(x).clone(),", "trips the check"),
        ('"Which axis should disappear?", ', "", "two hints"),
        ("Which axis should disappear?", "Write return x.sum(dim=1)", "quote most of the solution"),
    ],
)
def test_a_bad_check_does_not_hold(tmp_path, capsys, old, new, problem):
    assert old in CHECKS
    assert not prove([write_lesson(tmp_path, checks=CHECKS.replace(old, new))])
    assert problem in capsys.readouterr().out


def test_too_few_known_answers_do_not_hold(tmp_path, capsys):
    assert not prove([write_lesson(tmp_path, answers=ANSWERS.partition('answers.right("row_sums")(')[0])])
    said = capsys.readouterr().out
    assert "needs two other right answers" in said
    assert "needs three wrong answers" in said
