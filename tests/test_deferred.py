"""An import that the grader puts off changes no result. Each test needs a Python that has not made it yet."""

import subprocess
import sys

OPTIMIZERS = """
import pytest, sys, torch
from autograder.grading.sandbox.deferred import defer_compiler

def trained(kind, step=lambda optimizer: optimizer.step):
    weight, modes = torch.nn.Parameter(torch.arange(6.0).view(2, 3)), []
    optimizer = kind([weight])
    optimizer.register_step_post_hook(lambda *_: modes.append(torch.is_grad_enabled()))
    def closure():
        optimizer.zero_grad()
        (loss := weight.sin().sum()).backward()
        return loss
    for _ in range(2):
        step(optimizer)(closure)
        optimizer.load_state_dict(optimizer.state_dict())
    return weight.tolist(), weight.is_leaf, modes

def differentiable():
    start = torch.ones(2, requires_grad=True)
    (weight := start.clone()).grad = 3 * start
    optimizer = torch.optim.SGD([torch.ones(1)], lr=0.5, differentiable=True)
    optimizer.param_groups[0]["params"] = [weight]
    optimizer.step()
    return torch.autograd.grad(weight.sum(), start)[0].tolist()

kinds = [getattr(torch.optim, name) for name in "SGD Adam AdamW Adagrad RMSprop Rprop LBFGS".split()]
defer_compiler()
without = [trained(kind) for kind in kinds], differentiable()
start = torch.ones(2, requires_grad=True)
(3 * start).backward(torch.tensor([1.0, 2.0]))
assert start.grad.tolist() == [3, 6] and not {"torch._dynamo", "sympy"} & sys.modules.keys()
with pytest.raises(RuntimeError, match="Mismatch in shape"):
    (3 * start).backward(torch.ones(1, 2))
assert "torch._dynamo" not in sys.modules
import torch._dynamo
assert without == ([trained(kind) for kind in kinds], differentiable())
assert without[1] == [-0.5, -0.5]
assert trained(kinds[0], lambda optimizer: torch.compile(optimizer.step, backend="eager")) == without[0][0]
"""
MODULES = """
import inspect, sys
from autograder.grading.sandbox.deferred import deferring

with deferring("wsgiref.util", "wsgiref.headers"):
    from wsgiref import headers, util
    inspect.getmodule(sys._getframe())
    assert headers.Headers is sys.modules["wsgiref.headers"].Headers
assert "wsgiref.util" not in sys.modules
assert util.guess_scheme({"HTTPS": "on"}) == "https"
assert sys.modules["wsgiref.util"].__file__
"""


def test_optimizers_work_alike_before_and_after_the_compiler_loads():
    subprocess.run([sys.executable, "-c", OPTIMIZERS], check=True)


def test_a_module_that_was_put_off_loads_when_it_is_used():
    subprocess.run([sys.executable, "-c", MODULES], check=True)
