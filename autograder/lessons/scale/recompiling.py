"""FadeIn: a module that counts its calls, and is compiled once."""

import copy

import torch
from torch import Tensor, nn

from autograder.checking import (
    Answer,
    Draw,
    Mistake,
    expect,
    expect_close,
    expect_type,
    expect_unchanged,
    new_exercise,
    shares_memory,
)
from autograder.checking.mistakes import GRAPH_CUT
from autograder.lessons.mistakes import MEMORY_SHARED, OUTPUT_CHANGED_IN_PLACE
from autograder.lessons.scale.compiling import CountGraphs, expect_no_graph_break
from autograder.lessons.scale.mistakes import GRAPH_BREAK

RECOMPILES = Mistake(
    "recompiles-each-call",
    "The module is compiled again when it is called again.",
    "A Python number on a module is a constant of the graph, and a new value needs a new graph. The values in a tensor "
    "are not a part of the graph. Keep the count in a buffer.",
)
COUNT_TRAINS = Mistake(
    "count-is-trained",
    "The module has a parameter that an optimizer would train.",
    "A count is state that no gradient should change. That is what `register_buffer` is for.",
)
COUNT_NOT_SAVED = Mistake(
    "count-not-saved",
    "After loading the `state_dict()`, the module starts again from 0.",
    "A resumed run would fade in a second time. A plain attribute is not in `state_dict()`, even if it is a tensor. "
    "A buffer is.",
)
COUNT_CHANGED_IN_GRAPH = OUTPUT_CHANGED_IN_PLACE.because(
    "`x * self.count` keeps the count for `backward()`, and the next call changes it. Compute the factor as a new "
    "tensor first, and multiply `x` by that."
)
_NOT_NEW = MEMORY_SHARED.because("A caller that changes the result in place would change `x`. Multiply even by 1.")
_BREAKS = GRAPH_BREAK.because(
    "While it traces, the compiler knows no values. So the count must not become a Python number or decide an `if`, as "
    "it does in `min`. Use `clamp`. On an `nn.Buffer`, `+=` can break the graph too: assign the sum instead."
)

fade_in = new_exercise(
    "FadeIn",
    [
        "The compiler treats a module's Python numbers as constants, and its tensors as inputs. Which of `steps` and "
        "the count changes?",
        "`register_buffer` gives a module a tensor that is saved and moved with it, and is not trained.",
        "`if self.training:` is fine, because that is a Python value. An `if` on the count is not: use `clamp`.",
    ],
    {COUNT_CHANGED_IN_GRAPH: "modified by an inplace operation"},
)


def _built(answer: Answer, draw: Draw, steps: int) -> nn.Module:
    return draw.module(expect_type(answer(steps), nn.Module, "`FadeIn(steps)`"))


def _expect_factor(module: nn.Module, x: Tensor, factor: float, given: str, **options: object) -> None:
    with expect_unchanged(x=x):
        result = module(x)
    expect_close(result, x * factor, given=given, **options)  # type: ignore[arg-type]
    expect(not shares_memory(result, x), f"{given} The result shares its memory with `x`.", _NOT_NEW)


def _train(module: nn.Module, x: Tensor, steps: int, calls: range) -> None:
    for call in calls:
        _expect_factor(module, x, min(call, steps) / steps, f"This is training call {call}, and `steps` is {steps}.")


@fade_in.case("the factor grows with each call in training mode, and stops at 1")
def grows(answer: Answer, draw: Draw) -> None:
    x = draw.normal(*draw.sizes(2))
    for steps in (draw.integer(3, 5), 1):
        _train(_built(answer, draw, steps), x, steps, range(1, steps + 3))
    _train(module := _built(answer, draw, 70_001), x * 1e5, 70_001, range(1, 3))
    for _ in range(3, 260):
        module(x)
    _train(module, x * 1e5, 70_001, range(260, 261))


@fade_in.case("in evaluation mode the factor is used, and the call is not counted")
def evaluation(answer: Answer, draw: Draw) -> None:
    module, x = _built(answer, draw, 5), draw.normal(*draw.sizes(3))
    _train(module, x, 5, range(1, 3))
    for _ in range(2):
        _expect_factor(module.eval(), x, 2 / 5, "This is evaluation mode, after 2 training calls, and `steps` is 5.")
    _train(module.train(), x, 5, range(3, 7))
    _expect_factor(module.eval(), x, 1, "This is evaluation mode, after 6 training calls, and `steps` is 5.")
    _expect_factor(_built(answer, draw, 5).eval(), x, 0, "This is evaluation mode, before any training call.")


@fade_in.case("a call in training mode counts also under `no_grad`")
def without_gradients(answer: Answer, draw: Draw) -> None:
    module, x = _built(answer, draw, 3), draw.normal(1)
    with torch.no_grad():
        _train(module, x, 3, range(1, 2))
    _train(module, x, 3, range(2, 3))


@fade_in.case("gradients flow back to `x`, also through two calls, and the module has nothing to train")
def gradients(answer: Answer, draw: Draw) -> None:
    module, x = _built(answer, draw, 4), draw.normal(draw.size()).requires_grad_()
    trained = [name for name, parameter in module.named_parameters() if parameter.requires_grad]
    expect(not trained, f"`parameters()` has {trained}.", COUNT_TRAINS)
    first, second = (expect_type(module(x.clone()), Tensor) for _ in range(2))
    expect(first.requires_grad, "The result does not require a gradient.", GRAPH_CUT)
    expect_close(torch.autograd.grad(first.sum() + second.sum(), x)[0], torch.full_like(x, 3 / 4), "the gradient")
    for factor in (2 / 4, 1):
        result = expect_type(module.eval()(x.clone()), Tensor)
        expect(result.requires_grad, "In evaluation mode, the result has no gradient.", GRAPH_CUT)
        expect_close(torch.autograd.grad(result.sum(), x)[0], torch.full_like(x, factor), "the gradient")
        for _ in range(3):
            expect(module.train()(x.clone()).requires_grad, "A later result has no gradient.", GRAPH_CUT)


@fade_in.case("a new module, or a used one, goes on from a loaded `state_dict()`")
def resumes(answer: Answer, draw: Draw) -> None:
    module, x = _built(answer, draw, 6), draw.normal(draw.size())
    _train(module, x, 6, range(1, 3))
    state, resumed = copy.deepcopy(module.state_dict()), _built(answer, draw, 6)
    resumed.load_state_dict(copy.deepcopy(state))
    given = "The state was saved after 2 training calls, and `steps` is 6."
    _expect_factor(resumed, x, 3 / 6, given, mistakes={COUNT_NOT_SAVED: x / 6})
    _train(resumed, x, 6, range(4, 8))
    resumed.load_state_dict(state)
    _expect_factor(resumed.eval(), x, 2 / 6, f"{given} A module that had made more calls loaded it, to evaluate.")


@fade_in.case("it compiles once, with no graph break")
def compiles_once(answer: Answer, draw: Draw) -> None:
    x, module, backend = draw.normal(*draw.sizes(2)), _built(answer, draw, 3), CountGraphs()
    _train(_built(answer, draw, 3), x, 3, range(1, 5))  # Wrong values are easier to read without the compiler.
    with expect_no_graph_break(_BREAKS):
        compiled = torch.compile(module, backend=backend)
        for call in range(1, 5):
            _train(compiled, x, 3, range(call, call + 1))  # type: ignore[arg-type]
            expect(len(backend.graphs) < 2, f"After {call} calls there are {len(backend.graphs)} graphs.", RECOMPILES)
