"""The checks of lesson 9 reach into `autocast` and use a stand-in for a GPU. `prove` sees neither go wrong."""

import pytest
import torch

from autograder.checking.running import judge
from autograder.checking.second_device import _second_device
from autograder.lessons import built_in
from autograder.paths import SOLUTIONS
from autograder.proving.source import read_exercises

LESSON = "09_precision"


def autocast_state():
    torch.autocast_increment_nesting()
    depth = torch.autocast_decrement_nesting()
    return depth, torch.is_autocast_enabled("cpu"), torch.autocast.__init__, torch.autocast.__enter__


def test_an_answer_that_leaves_a_block_open_does_not_spoil_the_kernel():
    def leaves_it_open(model, optimizer, loss_fn, x, y):
        torch.autocast(x.device.type, torch.bfloat16).__enter__()
        return loss_fn(model(x), y).detach()

    before = autocast_state()
    assert judge(LESSON, built_in(LESSON)["autocast_step"], {"autocast_step": leaves_it_open}, 0).status == "failed"
    assert autocast_state() == before


@pytest.mark.skipif(_second_device() is None, reason="this build of PyTorch has no second device")
def test_every_case_is_checked_on_the_solutions():
    for name, written in read_exercises(SOLUTIONS / LESSON / f"{LESSON}.py").items():
        verdict = judge(LESSON, built_in(LESSON)[name], {name: written.solution}, 0)
        assert (verdict.status, [case.title for case in verdict.cases if case.not_checked]) == ("passed", []), name
