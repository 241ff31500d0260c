"""`gradschool prove` must notice a bad check."""

import pytest

from autograder.errors import UserError
from autograder.proving.report import prove
from tests.manual import ANSWERS, CHECKS, SOURCE, write_lesson

COMPARISON = "expect_close(answer(x), x @ x.new_ones(x.shape[1]), mistakes={WRONG_AXIS: x.sum(0)})"


def test_a_sound_lesson_holds_and_is_counted(tmp_path, capsys):
    assert prove([write_lesson(tmp_path)], seeds=10)
    assert "1 exercise, 2 other right answers accepted, 3 wrong answers refused" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        (COMPARISON, "expect_close(tuple(answer(x).shape), (len(x),))", "too loose"),
        ("x.sum(0)})", "x.sum(0)}, tolerance=1e6)", "too loose"),
        (COMPARISON, f"{COMPARISON}\n    expect_close(answer(x).is_contiguous(), True)", "too strict"),
        ("x.sum(0)}", "x.mean(1)}", "gets wrong-axis, not None"),
        ("EXERCISES =", "row_sums.case('always')(lambda answer, draw: None)\nEXERCISES =", 'fails the case "always"'),
        ("answer(x),", "answer(x).clone(),", "trips the check"),
        ("draw.normal", "draw.normall", "raised in the check, not in the answer"),
        ('"Which axis should disappear?", ', "", "two hints"),
        ("Which axis should disappear?", "Write return x.sum(dim=1)", "quote most of the solution"),
    ],
)
def test_a_bad_check_does_not_hold(tmp_path, capsys, old, new, problem):
    assert old in CHECKS
    assert not prove([write_lesson(tmp_path, checks=CHECKS.replace(old, new))])
    said = capsys.readouterr().out
    assert problem in said
    assert "Proved" not in said


@pytest.mark.parametrize(
    ("file", "text", "problem"),
    [
        ("checks", CHECKS.replace('("each row is summed")', ""), r"checks.py, line 7: TypeError: a case needs a title"),
        ("checks", CHECKS.replace("[row_sums]", "row_sums"), "must define EXERCISES, a list"),
        ("answers", ANSWERS.replace("(x):", "(x)"), r"answers.py, line 7: SyntaxError: expected ':'\."),
        ("answers", ANSWERS.replace("answers = Answers()", ""), "answers.py, line 6: NameError"),
        ("source", SOURCE.replace("import torch", ""), "09_sums.py, line 14: NameError: name 'torch'"),
    ],
    ids=["no title", "no list", "no colon", "no answers", "no import"],
)
def test_a_slip_in_an_authors_file_is_named_with_its_line(tmp_path, file, text, problem):
    with pytest.raises(UserError, match=problem):
        prove([write_lesson(tmp_path, **{file: text})])


def test_a_lesson_with_no_exercise_is_not_proved(tmp_path, capsys):
    folder = write_lesson(tmp_path, source=SOURCE.partition("# %% [markdown] exercise")[0])
    assert not prove([folder])
    assert "no exercise to prove" in capsys.readouterr().out


def test_too_few_known_answers_do_not_hold(tmp_path, capsys):
    assert not prove([write_lesson(tmp_path, answers=ANSWERS.partition('answers.right("row_sums")(')[0])])
    said = capsys.readouterr().out
    assert "needs two other right answers" in said
    assert "needs three wrong answers" in said
