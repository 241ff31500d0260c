"""Hooks that turn each Function into a linear layer."""

import copy
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from autograder.checking import (
    Answer,
    Draw,
    Exercise,
    Mistake,
    OneOf,
    expect,
    expect_close,
    expect_no_hooks_left,
    expect_same_parameters,
    expect_type,
    expect_unchanged,
    fail,
    matches,
)
from autograder.checking.compare import describe
from autograder.checking.mistakes import GRAPH_CUT
from autograder.lessons.apply.linear_mistakes import (
    ARGS_AS_TENSOR,
    AXIS_KEPT,
    BIAS_LEFT_OUT,
    BIAS_ON_ROWS,
    FORWARD_REPLACED,
    HANDLE_MISSING,
    HOOKS_PILE_UP,
    NOT_TRANSPOSED,
    OLD_FORWARD_FAILS,
    OLD_FORWARD_LAST,
    OUTPUT_AS_INPUT,
    OUTPUT_KEPT,
    PARAMETER_CUT,
)
from autograder.lessons.apply.mistakes import FOLLOWS_ORIGINAL, TYPE_NOT_TESTED
from autograder.lessons.apply.model import Function
from autograder.lessons.apply.parts import function_model, functions, mixed_model
from autograder.lessons.apply.watching import classes_as_written, expect_uses_apply, run

_TUPLE_ERROR = (
    r"'tuple' object has no attribute '(unsqueeze|squeeze|view|reshape|shape)'|for @: 'tuple'|"
    r"'input' \(position 1\) must be Tensor, not tuple"
)

linearise = Exercise(
    "linearise",
    errors=TYPE_NOT_TESTED | {ARGS_AS_TENSOR: _TUPLE_ERROR},
    around=classes_as_written,
    hints=[
        "Start with a forward hook that ignores the old output. That works when the batch size is 1 or the size of W.",
        "For other batch sizes, `forward` must not fail. Which shape, made from `(batch, size)` with one more axis, "
        "broadcasts with `(size, size)`? A pre-hook can return that.",
        "The forward hook gets the input as the pre-hook left it, so it must undo the pre-hook's change.",
        "Keep a set of the modules that you have hooked, and a list with the handles of both kinds of hook.",
    ],
)

_SIZE = 3
_TOLERANCE = 1e-3
Rule = Callable[[Any, Tensor], Tensor]
_WRONG_RULES: dict[Mistake, list[Rule]] = {
    # Where there are several rules, the later ones are the same mistake after a pre-hook has added an axis.
    OUTPUT_KEPT: [lambda f, x: f.forward(x), lambda f, x: f.forward(x[:, None])],
    OUTPUT_AS_INPUT: [
        lambda f, x: _linear(f, f.forward(x)),
        lambda f, x: _linear(f, f.forward(x[:, None])),
        lambda f, x: _linear(f, f.forward(x[:, None])[:, 0]),
    ],
    OLD_FORWARD_LAST: [lambda f, x: f.forward(_linear(f, x))],
    AXIS_KEPT: [lambda f, x: _linear(f, x)[:, None]],
    NOT_TRANSPOSED: [lambda f, x: x @ f.W + f.b],
    BIAS_LEFT_OUT: [lambda f, x: x @ f.W.T],
    BIAS_ON_ROWS: [lambda f, x: x @ f.W.T + f.b[:, None]],
}


def _with_values(model: nn.Sequential, draw: Draw) -> nn.Sequential:
    """Each W is far from symmetric and far from 0, and the entries of each bias are far from each other."""
    for function in functions(model).values():
        signs = 2 * torch.ones(_SIZE, _SIZE, device=draw.device).triu() - 1
        function.W.detach().copy_(signs * draw.uniform(_SIZE, _SIZE, low=0.4, high=0.9))
        if not hasattr(function, "b"):
            function.b = nn.Parameter(function.W.new_zeros(_SIZE))
        function.get_parameter("b").detach().copy_(draw.distinct(_SIZE) % _SIZE - 1 + draw.uniform(_SIZE, high=0.5))
    return model


def _model(draw: Draw) -> nn.Sequential:
    return _with_values(function_model(draw, _SIZE), draw)


def _linear(function: Any, x: Tensor) -> Tensor:
    """What `nn.Linear` computes."""
    return nn.functional.linear(x, function.W, function.b)


def _computed(module: nn.Module, x: Tensor, rule: Rule = _linear) -> Tensor:
    """The model's output if each Function followed `rule`. No hook runs."""
    if isinstance(module, Function):
        return rule(module, x)
    if not isinstance(module, nn.Sequential):
        return module.forward(x)
    for child in module:
        x = _computed(child, x, rule)
    return x


def _hook(answer: Answer, model: nn.Module) -> Any:
    before = dict(model.named_modules())
    kinds = {path: type(module) for path, module in before.items()}
    with expect_same_parameters(model), expect_unchanged(model=model):
        handles = run(answer, model)
        after = dict(model.named_modules())
        for path, module in before.items():
            same = after.get(path) is module and type(module) is kinds[path] and "forward" not in vars(module)
            expect(same, f"`{path or 'model'}` no longer runs its own `forward`.", FORWARD_REPLACED)
    return handles


def _output(model: nn.Module, x: Tensor) -> Tensor:
    try:
        return expect_type(model(x), Tensor, "the model's output")
    except RuntimeError as error:
        frame = list(traceback.walk_tb(error.__traceback__))[-1][0]
        # Only if `forward` got the batch as it was. Any other input there is the work of a hook.
        if frame.f_code is not Function.forward.__code__ or frame.f_locals["x"].shape != x.shape:
            raise
        fail(f"`x` has shape {tuple(x.shape)} and `W` has shape {(_SIZE, _SIZE)}. {error}.", OLD_FORWARD_FAILS)


def _expect_linear(model: nn.Module, x: Tensor, given: str = "", more: dict[Mistake, object] | None = None) -> None:
    mistakes = {m: OneOf(*(partial(_computed, model, x, rule) for rule in rules)) for m, rules in _WRONG_RULES.items()}
    passed = x.clone()
    with expect_unchanged(x=passed):
        output = _output(model, passed)
    expect_close(
        output,
        _computed(model, x),
        "the model's output",
        mistakes=mistakes | (more or {}),
        tolerance=_TOLERANCE,
        given=f"{given} `x` has shape {tuple(x.shape)}.",
    )


@linearise.case("the output is that of stacked linear layers")
def square_batch(answer: Answer, draw: Draw) -> None:
    # One Function comes first, because a stack turns a simple slip into an output that is hard to read.
    single = _with_values(draw.module(nn.Sequential(Function("plus", "+", _SIZE))), draw)
    _hook(answer, single)
    _expect_linear(single, draw.normal(_SIZE, _SIZE), "The model holds one `Function`.")
    for model in (_model(draw), _with_values(mixed_model(draw, _SIZE), draw)):
        _hook(answer, model)
        _expect_linear(model, draw.normal(_SIZE, _SIZE))


@linearise.case("it works at any batch size")
def any_batch(answer: Answer, draw: Draw) -> None:
    model = _model(draw)
    _hook(answer, model)
    for batch in (draw.integer(4, 7), 1, 2):
        _expect_linear(model, draw.normal(batch, _SIZE))


@linearise.case("the gradients for x, W and b are those of linear layers")
def gradients(answer: Answer, draw: Draw) -> None:
    model = _model(draw)
    _hook(answer, model)
    x, weights = draw.normal(_SIZE, _SIZE).requires_grad_(), draw.normal(_SIZE, _SIZE)
    _expect_linear(model, x)
    tensors = {"x": x, **dict(model.named_parameters())}
    output = _output(model, x.clone())
    expect(output.requires_grad, "The model's output does not require a gradient.", GRAPH_CUT)
    yours = torch.autograd.grad(output, list(tensors.values()), weights, allow_unused=True)
    right = torch.autograd.grad(_computed(model, x), list(tensors.values()), weights)
    for name, mine, theirs in zip(tensors, yours, right, strict=True):
        expect(mine is not None, f"`{name}` gets no gradient.", GRAPH_CUT if name == "x" else PARAMETER_CUT)
        expect_close(mine, theirs, f"the gradient of `{name}`", tolerance=_TOLERANCE)


@linearise.case("the model and a deep copy each use their own current W and b")
def current_values(answer: Answer, draw: Draw) -> None:
    model, x = _model(draw), draw.normal(_SIZE, _SIZE)
    _hook(answer, model)
    twin = _with_values(copy.deepcopy(model), draw)
    _expect_linear(_with_values(model, draw), x, "The check changed each W and b after your call.")
    given = "The check ran a deep copy, with other values in W and b."
    _expect_linear(twin, x, given, {FOLLOWS_ORIGINAL: partial(_computed, model, x)})


def _hook_count(module: nn.Module) -> int:
    return len(module._forward_pre_hooks) + len(module._forward_hooks)


@linearise.case("a Function under two parents is linear in both places")
def shared_function(answer: Answer, draw: Draw) -> None:
    model, x = _model(draw), draw.normal(_SIZE, _SIZE)
    single, shared, *_ = functions(model).values()
    model.append(nn.Sequential(shared))
    _hook(answer, model)
    # Hooks that do no harm when they run twice are fine, so the count is only used to explain a wrong result.
    if _hook_count(shared) == 2 * _hook_count(single) > 0 and _is_linear(single, x) and not _is_linear(shared, x):
        counts = f"{_hook_count(shared)} hooks, and `first.0` has {_hook_count(single)}"
        fail(f"`first.1` has two parents, and its output is wrong. It has {counts}.", HOOKS_PILE_UP)
    _expect_linear(model, x, "`first.1` has two parents.")


def _is_linear(function: Function, x: Tensor) -> bool:
    try:
        return matches(function(x.clone()), _linear(function, x), _TOLERANCE)
    except (RuntimeError, LookupError, AttributeError):
        return False


@linearise.case("removing the handles undoes it, and it can then be done again")
def handles_undo_it(answer: Answer, draw: Draw) -> None:
    model, x = _model(draw), draw.normal(_SIZE, _SIZE)
    model.append(nn.Sequential(model.get_submodule("first.1")))
    model.get_submodule("first.0").register_forward_hook(lambda *_: None)
    old = model(x)
    counts = {path: _hook_count(function) for path, function in functions(model).items()}
    first = "`first.0` already had somebody else's hook, and `first.1` has two parents."
    for given in (first, "The check removed the handles and called your function again."):
        with expect_no_hooks_left(model):
            handles = expect_type(_hook(answer, model), list)
            _expect_linear(model, x, given)
            for handle in handles:
                is_handle = hasattr(handle, "remove") and not isinstance(handle, list)
                expect(is_handle, f"The result holds {describe(handle)}; it should hold only hook handles.")
                handle.remove()
            for path, function in functions(model).items():
                text = f"The check removed all your handles, but `{path}` still has a hook of yours."
                expect(_hook_count(function) <= counts[path], text, HANDLE_MISSING)
        expect_close(model(x), old, "the output after the handles were removed")


@linearise.case("it uses apply")
def uses_apply(answer: Answer, draw: Draw) -> None:
    expect_uses_apply(answer, _model(draw))
