"""A failure that no case names: the mistake programs, and the patterns."""

import copy
import json

import pytest
import torch
from torch import nn

from autograder.checking import Draw, Mistake, but, expect, expect_close, new_exercise
from autograder.checking.mistakes import WRONG_DEVICE
from autograder.checking.patterns import pattern_of
from autograder.checking.programs import LessonSource
from autograder.checking.running import judge
from autograder.checking.signatures import Signature
from autograder.checking.verdict import Comparison
from autograder.lessons.awkward import network, optimizer_for
from autograder.lessons.hidden import read_signatures, recall_signatures, write_signatures
from autograder.lessons.zero_grad.training import copy_of

CPU = torch.device("cpu")
RIGHT = torch.tensor([[1.5, -2.0, 3.25, 0.5], [4.0, 5.5, -6.0, 2.5], [-7.0, 8.0, 9.5, 1.25]])
SQUARE = RIGHT[:, :3]


def said(actual, expected=RIGHT, start=None):
    pattern = pattern_of(Comparison("the result", actual, expected, start, None))
    return pattern.text if pattern else ""


def with_row(row, value):
    return RIGHT.index_fill(0, torch.tensor(row), value)


@pytest.mark.parametrize(
    ("actual", "expected", "words"),
    [
        (RIGHT * 3, RIGHT, "Every value is 3 times what"),
        (RIGHT / 12, RIGHT, "Every value is 1/12 of what"),
        (RIGHT * 0.9, RIGHT, "0.9 times"),
        (-RIGHT, RIGHT, "wrong sign"),
        (RIGHT.abs(), RIGHT, "absolute values"),
        (RIGHT.relu(), RIGHT, "negative values set to 0"),
        (RIGHT + 1, RIGHT, "Every value is 1 too large"),
        (RIGHT.T, RIGHT, "transposed"),
        (SQUARE.T, SQUARE, "transposed"),
        (RIGHT.flip(0), RIGHT, "another order"),
        (RIGHT[None], RIGHT, "only the shape"),
        (RIGHT, RIGHT.mean(), "The mean of your values is the right result"),
        (RIGHT.sum(1), RIGHT, "sum of the right values along axis 1"),
        (RIGHT[:1].expand(3, 4), RIGHT, "Every row equals the first"),
        (with_row([1, 2], 7.0), RIGHT, "Only the first row"),
        (with_row([2], 7.0), RIGHT, "Only the last row along the first axis is wrong"),
        (RIGHT * 0, RIGHT, "All your values are 0"),
        (6.3, 2.1, "The value is 3 times"),
        ({"a": RIGHT, "b": 2 * RIGHT}, {"a": RIGHT, "b": RIGHT}, "in `b` is 2 times what it should be. The rest is"),
    ],
)
def test_a_pattern_is_said_only_while_it_holds_for_every_value(actual, expected, words):
    assert words in said(actual, expected)
    if isinstance(actual, torch.Tensor):
        nearly = actual.clone(memory_format=torch.contiguous_format)
        nearly.view(-1)[0] += 0.05
        assert words not in said(nearly, expected)


@pytest.mark.parametrize(
    ("actual", "expected"),
    [(RIGHT.square(), RIGHT), (RIGHT * torch.nan, RIGHT), (2.5, 1.7), (None, RIGHT), ("text", 1.0), (RIGHT[:0], RIGHT)],
)
def test_nothing_is_said_of_a_difference_with_no_pattern(actual, expected):
    assert said(actual, expected) == ""


def test_nothing_is_said_of_a_difference_that_is_finer_than_the_patterns():
    symmetric = (SQUARE + SQUARE.T).double()
    assert pattern_of(Comparison("the result", symmetric + 1e-9, symmetric, None, 1e-12)) is None


def test_an_update_is_described_by_its_changes():
    start = {"a": RIGHT, "b": RIGHT, "frozen": RIGHT}
    step = RIGHT.cos() / 10
    right = start | {"a": RIGHT + step, "b": RIGHT - step}
    assert said(right | {"a": RIGHT}, right, start) == "These did not move: `a`. The rest is right."
    assert said(start, right, start) == "Nothing moved at all."
    assert said(right | {"frozen": RIGHT + step}, right, start) == "These moved, and should not: `frozen`."
    assert "is 2 times" in said(start | {"a": RIGHT + 2 * step, "b": RIGHT - 2 * step}, right, start)


SOURCE = """# %% setup=true
import torch

# %% answer="centre"
def centre(x):
    ### BEGIN SOLUTION
    if not len(x):
        raise ValueError
    return x - x.mean(dim=1, keepdim=True)
    ### END SOLUTION
"""


def new_centre():
    centre = new_exercise("centre", ["One.", "Two."])

    def values(answer, draw):
        x = draw.normal(draw.batch(), draw.size())
        expect_close(answer(x), x - x @ x.new_ones(x.shape[1], 1) / x.shape[1])

    def refuses(answer, draw):
        try:
            answer(torch.ones(0, 3))
        except ValueError:
            return
        expect(False, "No error.")

    for title, case in (("plain", values), ("awkward", values), ("empty", refuses)):
        centre.case(title)(case)
    return centre


@pytest.fixture
def centre(tmp_path):
    exercise = new_centre()
    exercise.mistake("columns", "Columns.", "Why.", but({"dim=1": "dim=0"}))
    exercise.mistake(Mistake("no-error", "No error.", "Why."), but({"raise ValueError": "pass"}))
    (path := tmp_path / "lesson.py").write_text(SOURCE)
    for program in exercise.programs:
        program.source = LessonSource(path)
    return exercise


def verdict_of(exercise, result, refuses=True, seed=0):
    names = {"torch": torch}
    exec(f"def centre(x):\n    if {refuses} and not len(x): raise ValueError\n    return {result}", names)
    return judge("lesson", exercise, names, seed)


def slugs(verdict):
    return [case.finding.mistake and case.finding.mistake.slug for case in verdict.cases if case.finding]


@pytest.mark.parametrize(
    ("result", "refuses", "named"),
    [
        ("x - sum(x) / len(x)", True, ["columns", "columns"]),
        ("x - x.mean(1)[:, None]", False, ["no-error"]),
        # With a second fault, measured values still count as evidence, and a bare "no error" does not.
        ("x - x.mean(0)", False, ["columns", "columns", None]),
        ("x - x.mean(0) if x.is_contiguous() else x", True, [None, None]),
        ("x - 1.01 * x.mean(0)", True, [None, None]),
    ],
)
def test_an_answer_gets_the_name_of_the_program_that_fails_alike(centre, result, refuses, named):
    assert slugs(verdict_of(centre, result, refuses)) == named


def test_recorded_signatures_name_the_same_mistakes_and_hold_no_code(centre, tmp_path):
    write_signatures(path := tmp_path / "signatures.json", [centre], "digest")
    assert "dim=" not in path.read_text()
    read_signatures(path, {"centre": (handed_out := new_centre())})
    assert verdict_of(handed_out, "x - x.mean(0)").mistake.headline == "Columns."
    assert slugs(verdict_of(handed_out, "x - x.mean(0)", seed=1)) == [None, None]
    assert slugs(verdict_of(handed_out, "x - 1.01 * x.mean(0)")) == [None, None]


def test_a_signature_allows_for_the_rounding_of_its_large_values():
    on_one_processor, on_another = (Signature(1, (small, 86.2428), 1e-4) for small in (-0.6723972, -0.6724656))
    assert on_one_processor.matches(on_another)
    assert not on_one_processor.matches(Signature(1, (-0.673, 86.2428), 1e-4))
    assert not Signature(1, (-0.6723972, 1.0), 1e-4).matches(Signature(1, (-0.6724656, 1.0), 1e-4))


@pytest.mark.parametrize("is_same_torch", [True, False])
def test_a_grader_runs_the_programs_only_if_another_pytorch_made_the_signatures(centre, tmp_path, is_same_torch):
    write_signatures(path := tmp_path / "signatures.json", [centre], "digest")
    about, *rows = json.loads(path.read_text())
    about["with"]["torch"] = about["with"]["torch"] if is_same_torch else "1.0"
    path.write_text(json.dumps([about, *rows]))
    for program in centre.programs:
        program.signatures, program.defined = {}, None
    recall_signatures(path, {"centre": centre})
    assert verdict_of(centre, "x - x.mean(0)").mistake.headline == "Columns."
    assert slugs(verdict_of(centre, "x - 1.01 * x.mean(0)")) == [None, None]
    assert any(program.defined for program in centre.programs) is not is_same_torch


@pytest.mark.parametrize("content", [b"", b"\xff", b"{}", b"[1, 2]", b'[{}, ["centre", [], {}]]'])
def test_damaged_signatures_cost_only_the_names(tmp_path, content):
    (path := tmp_path / "signatures.json").write_bytes(content)
    read_signatures(path, {"centre": (handed_out := new_centre())})
    assert slugs(verdict_of(handed_out, "x - x.mean(0)")) == [None, None]


def test_a_factor_is_compared_with_the_sizes_of_the_arguments(centre):
    evidence = verdict_of(centre, "(x - x.mean(1, True)) * x.shape[1]").finding.evidence
    assert evidence.endswith("is also `x.shape[1]`.")
    assert "also" not in verdict_of(centre, "(x - x.mean(1, True)) * 97").finding.evidence


def test_right_for_one_sample_is_said_only_if_it_was_seen(centre):
    assert "With one sample" in verdict_of(centre, "x - x.mean()").finding.evidence
    assert "With one sample" not in verdict_of(centre, "x - x.max()").finding.evidence


def test_a_result_that_cannot_be_explained_still_gets_its_verdict(centre):
    verdict = verdict_of(centre, "(lambda a: a.append(a) or a)([])")
    assert verdict.finding.evidence.startswith("The result is a list")


def test_a_wrong_device_does_not_hide_a_failure_on_the_cpu(centre):
    centre.case("device")(lambda answer, draw: expect(False, "Elsewhere.", WRONG_DEVICE))
    assert verdict_of(centre, "x").shown_case.title == "plain"
    assert verdict_of(centre, "x - x.mean(0)").mistake.slug == "columns"
    assert verdict_of(centre, "x - x.mean(1, True)").mistake == WRONG_DEVICE


def test_the_first_case_is_plain_and_the_others_are_not(centre):
    assert slugs(verdict_of(centre, "x.view(-1).view(x.shape) - x.mean(1, True)")) == ["view-needs-contiguous"]


@pytest.mark.parametrize("seed", range(5))
def test_what_an_awkward_draw_gives(seed):
    plain, draw = Draw(seed, "topic", CPU), Draw(seed, "topic", CPU, awkward=True)
    assert torch.equal(x := draw.normal(3, 4), plain.normal(3, 4)) and not x.is_contiguous()
    assert len({*draw.sizes(2), *draw.sizes(2), draw.batch(), *(draw.size() for _ in range(5))}) == 10
    assert (draw.with_ties(x) == x.amax(1, True)).sum(1).tolist() == [2, 2, 2]
    masked = draw.with_minus_infinity(x, keep=(labels := draw.labels(3, below=4)))
    assert masked.isinf().sum(1).tolist() == [1, 1, 1] and masked.gather(1, labels[:, None]).isfinite().all()
    assert len(labels.unique()) == 3 and {0, 1, 5} < set(draw.counts(5))


def test_the_shared_model_is_awkward_only_in_an_awkward_case():
    for awkward in (False, True):
        draw = Draw(0, "topic", CPU, awkward=awkward)
        model, x = network(draw, 3, 2), draw.normal(5, 3)
        (output := model(x)).sum().backward()
        traits = [
            any(not p.requires_grad for p in model.parameters()),
            any(p.requires_grad and p.grad is None for p in model.parameters()),
            len(list(model.named_parameters(remove_duplicate=False))) > len(list(model.parameters())),
            any(isinstance(module, nn.Dropout) for module in model.modules()),
            len({group["lr"] for group in optimizer_for(draw, model.parameters(), 0.1).param_groups}) == 2,
        ]
        assert torch.equal(model(x), output)
        assert [*traits, not torch.equal(model.eval()(x), output)] == [awkward] * 6


def test_a_quick_copy_of_a_model_is_a_deep_copy():
    model = network(draw := Draw(0, "copy", CPU, awkward=True), 3, 2)
    ours, deep, before = copy_of(model), copy.deepcopy(model), copy.deepcopy(model.state_dict())
    x = draw.normal(5, 3)
    for one in (ours, deep):
        one.head.register_forward_hook(lambda module, inputs, output: 2 * output)
        one(x).square().sum().backward()
        torch.optim.SGD(one.parameters(), 0.1).step()
    torch.testing.assert_close(ours.state_dict(), deep.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert [p.requires_grad for p in ours.parameters()] == [p.requires_grad for p in deep.parameters()]
    assert repr(ours) == repr(deep) and not model.head._forward_hooks
