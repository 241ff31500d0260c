"""The checker: what it compares, what it says, and what it leaves as it was."""

import logging
import random
import sys
import warnings

import numpy as np
import pytest
import torch

import autograder
from autograder.checking import Exercise, Mistake, expect_close, expect_gradient, matches
from autograder.checking.running import judge
from autograder.display.html import verdict_html
from autograder.display.text import message, verdict_text
from autograder.errors import UserError

HALVED = Mistake("halved", "You halved it.", "Why.")
double = Exercise("double", hints=["One.", "Two."])


@double.case("it doubles")
def doubles(answer, draw):
    x = draw.normal(2, 3)
    expect_close(answer(x), x + x, mistakes={HALVED: x / 2})


@double.case("gradients flow")
def has_a_gradient(answer, draw):
    expect_gradient(answer, lambda x: x + x, draw.normal(2, 3))


def verdict_of(source, seed=0):
    names = {"torch": torch}
    exec(compile(source, "<cell>", "exec"), names)
    return judge("lesson", double, names, seed)


@pytest.mark.parametrize(
    ("body", "says", "slug"),
    [
        ("x * 2", "2 of 2 cases pass", None),
        ("x / 2", "You halved it.", "halved"),
        ("x * 3", "it should be", None),
        ("None", "Is a `return` missing?", None),
        ("(x * 2).tolist()", "is a list", None),
        ("(x * 2)[None]", "has shape (1, 2, 3)", None),
        ("(x * 2).double()", "torch.float64", "wrong-dtype"),
        ("x.detach() * 2", "No gradient flows", "graph-cut"),
        ("x + x.detach()", "gradient with respect to the input is", None),
        ("x[9]", "Your code raised IndexError", None),
        ("exit()", "SystemExit", None),
    ],
)
def test_each_kind_of_answer_gets_a_plain_message(body, says, slug):
    verdict = verdict_of(f"from sys import exit\ndef double(x): return {body}")
    assert says in message(verdict)
    assert (verdict.mistake and verdict.mistake.slug) == slug
    assert (verdict.status == "passed") == (body == "x * 2")
    assert "Traceback" not in verdict_text(verdict)
    assert ".py" not in verdict_text(verdict)


@pytest.mark.parametrize(
    ("source", "status", "says"),
    [
        ("", "not_attempted", "is not defined"),
        ("def double(x): raise NotImplementedError()", "not_attempted", "Replace"),
        ("double = 2", "failed", "cannot be called"),
        ("def double(): pass", "failed", "Keep the arguments"),
    ],
)
def test_an_answer_that_cannot_be_run(source, status, says):
    verdict = verdict_of(source)
    assert (verdict.status, says in message(verdict)) == (status, True)


def test_nothing_is_broadcast_and_nan_equals_only_an_expected_nan():
    assert not matches(torch.ones(1, 3), torch.ones(3))
    assert not matches(torch.tensor(torch.nan), torch.tensor(1.0))
    assert matches(torch.tensor(torch.nan), torch.tensor(torch.nan))


def test_a_mistake_is_not_named_if_another_gives_the_same_result():
    twice = Exercise("twice", hints=[])
    signatures = {HALVED: 1, Mistake("other", "", ""): 1}
    twice.case("case")(lambda answer, draw: expect_close(answer(), 4, mistakes=signatures))
    verdict = judge("lesson", twice, {"twice": lambda: 1}, 0)
    assert (verdict.status, verdict.mistake) == ("failed", None)


def test_an_answer_that_memorises_the_visible_inputs_fails_the_hidden_ones():
    first_only = Exercise("double", hints=[], cases=double.cases[:1])
    seen = []
    names = {"double": lambda x: seen.append(2 * x) or seen[0]}
    assert [judge("lesson", first_only, names, seed).status for seed in (0, 1)] == ["passed", "failed"]


def test_the_kernels_state_does_not_matter_and_is_left_as_found():
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad():
            before = torch.get_rng_state(), random.getstate()
            verdict = verdict_of(
                "def double(x):\n torch.manual_seed(5)\n return x * torch.full((1,), 2.0).to(x.device)"
            )
            assert not torch.is_grad_enabled()
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert verdict.status == "passed"
    assert torch.equal(torch.get_rng_state(), before[0])
    assert random.getstate() == before[1]


def test_numpys_random_numbers_go_on_where_they_were():
    np.random.seed(7)
    verdict_of("def double(x): return 2 * x")
    assert np.random.rand() == np.random.RandomState(7).rand()


def test_each_case_has_its_own_random_numbers_whatever_the_case_before_it_drew():
    def first_draws(more):
        seen = []

        def answer(x):
            seen.append((random.random(), np.random.rand(), torch.rand(()).item()))
            random.choices("ab", k=more), np.random.rand(more), torch.rand(more)
            return 2 * x

        judge("lesson", double, {"double": answer}, 0)
        return seen[:2]  # The first case calls it once.

    assert first_draws(0) == first_draws(5)
    assert all(first != second for first, second in zip(*first_draws(0), strict=True))


def test_a_global_hook_is_off_in_a_check_and_back_after_it():
    with torch.nn.modules.module.register_module_forward_hook(lambda module, inputs, output: output + 1):
        assert verdict_of("def double(x): return torch.nn.Identity()(2 * x)").status == "passed"
        assert torch.nn.Identity()(0) == 1


def test_a_pass_writes_nothing_to_stderr(capfd):
    def noisy(x):
        warnings.warn("careful", stacklevel=1)
        print("hello", file=sys.stderr)
        logging.StreamHandler(sys.stderr).emit(logging.makeLogRecord({"msg": "logged"}))
        return 2 * x

    verdict = judge("lesson", double, {"double": noisy}, 0)
    assert (verdict.status, capfd.readouterr().err) == ("passed", "")
    assert all(word in verdict.printed for word in ("careful", "hello", "logged"))


def test_a_librarys_deprecation_warning_is_not_shown_as_the_answers():
    source = "import warnings\ndef double(x):\n warnings.warn('old', DeprecationWarning)\n return 2 * x"
    printed = [verdict_of(f"__name__ = {name!r}\n{source}").printed for name in ("autograph", "__main__")]
    assert printed == ["", "DeprecationWarning: old"]


def test_a_learners_text_stays_text_in_html():
    page = verdict_html(verdict_of("def double(x):\n print('<img src=x>')\n raise ValueError('`<script>`')"))
    assert "&lt;script&gt;" in page and "&lt;img src=x&gt;" in page
    assert "<script" not in page
    assert "<img" not in page


def clear_gradients(parameters, set_to_none=True):
    """A wrong answer, for the notebook calls below."""


def test_the_notebook_calls(capsys):
    with pytest.raises(AssertionError, match="clear_gradients"):
        autograder.check("01_zero_grad/clear_gradients")
    autograder.hint("01_zero_grad/clear_gradients")
    assert "Hint 2" not in capsys.readouterr().out
    autograder.hint("01_zero_grad/clear_gradients")
    autograder.scoreboard("01_zero_grad")
    said = capsys.readouterr().out
    assert all(words in said for words in ("Hint 2", "✗ clear_gradients", "0 of 22 points", "not run yet"))


@pytest.mark.parametrize(
    ("key", "says"), [("01_zero_grad/step", "has no exercise.*train_step"), ("train_step", "no lesson.*01_zero_grad")]
)
def test_a_wrong_name_lists_the_right_ones(key, says):
    with pytest.raises(UserError, match=says):
        autograder.check(key)
