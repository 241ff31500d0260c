"""Hooks that turn each Function into a linear layer."""

import copy
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from autograder.checking import (
    Answer,
    Draw,
    Mistake,
    OneOf,
    expect,
    expect_close,
    expect_no_hooks_left,
    expect_type,
    fail,
    matches,
    new_exercise,
)
from autograder.checking.compare import describe
from autograder.checking.expectations import otherwise
from autograder.checking.mistakes import GRAPH_CUT, INPUT_CHANGED
from autograder.lessons.apply.linear_mistakes import (
    AXIS_KEPT,
    BIAS_LEFT_OUT,
    BIAS_ON_ROWS,
    DTYPE_FORCED,
    FOREIGN_HANDLES,
    FORWARD_REPLACED,
    GRADIENT_DIFFERS,
    HANDLE_MISSING,
    HOOK_CALLS_MODULE,
    HOOKED_SKIPPED,
    HOOKS_PILE_UP,
    NOT_HANDLES,
    NOT_TRANSPOSED,
    OLD_FORWARD_FAILS,
    OLD_FORWARD_LAST,
    OLD_OUTPUT_LEAKS,
    OUTPUT_AS_INPUT,
    OUTPUT_KEPT,
    PARAMETER_CUT,
    PRE_HOOK_SHAPE,
    RESHAPE_FAILS,
    SETTING_MATTERS,
    STALE_VALUES,
    TENSOR_LEFT,
)
from autograder.lessons.apply.mistakes import EARLIER_CALL, FOLLOWS_ORIGINAL, FUNCTION_ERRORS, OTHER_MODULE_CHANGED
from autograder.lessons.apply.model import Function
from autograder.lessons.apply.parts import FunctionTable, function_model, functions, mixed_model, nested_model
from autograder.lessons.apply.watching import (
    classes_as_written,
    expect_none_missed,
    expect_rest_kept,
    expect_uses_apply,
    run,
)
from autograder.lessons.mistakes import ARGS_AS_TENSOR, HOOK_ARGUMENTS, SQUEEZED_TOO_MUCH

_TUPLE_ERROR = (
    r"'tuple' object has no attribute '(unsqueeze|squeeze|view|reshape|shape)'|for @: 'tuple'|"
    r"'input' \(position 1\) must be Tensor, not tuple"
)

linearise = new_exercise(
    "linearise",
    errors=FUNCTION_ERRORS
    | {
        ARGS_AS_TENSOR: _TUPLE_ERROR,
        INPUT_CHANGED: "leaf Variable that requires grad is being used in an in-place operation",
        HOOK_CALLS_MODULE: r"^RecursionError",
        TENSOR_LEFT: "the deepcopy protocol",
        RESHAPE_FAILS: "is invalid for input of size",
        DTYPE_FORCED: r"(?i)(dtype|type).*(float.*double|double.*float)",
    },
    around=classes_as_written,
    hints=[
        "Start with a forward hook that ignores the old output. That works when the batch size is 1 or the size of W.",
        "For other batch sizes, `forward` must not fail. Which shape, made from `(batch, size)` with one more axis, "
        "broadcasts with `(size, size)`? A pre-hook can return that.",
        "The forward hook gets the input as the pre-hook left it, so it must undo the pre-hook's change.",
        "Keep a set of the modules that you have hooked, and a list with the handles of both kinds of hook.",
    ],
)

_TOLERANCE = 1e-3
M = TypeVar("M", bound=nn.Module)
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


def _with_values(model: M, draw: Draw) -> M:
    """Each W is far from symmetric and far from 0, and the entries of each bias are far from each other."""
    for module in model.modules():
        if isinstance(module, Function | FunctionTable):
            size = len(module.W)
            signs = 2 * torch.ones(size, size, device=draw.device).triu() - 1
            module.W.detach().copy_(signs * draw.uniform(size, size, low=0.4, high=0.9))
            if not hasattr(module, "b"):
                module.b = nn.Parameter(module.W.new_zeros(size))
            module.get_parameter("b").detach().copy_(draw.distinct(size) % size - 1 + draw.uniform(size, high=0.5))
    return model


def _model(draw: Draw, size: int, operations: str) -> nn.Sequential:
    model = nn.Sequential(*(Function(f"step{i}", operation, size) for i, operation in enumerate(operations)))
    return _with_values(draw.module(model), draw)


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


def _hooks(module: nn.Module) -> set[int]:
    return {*module._forward_pre_hooks, *module._forward_hooks}


def _is_linear(function: Function, x: Tensor) -> bool:
    try:
        return matches(function(x.clone()), _linear(function, x), _TOLERANCE)
    except (RuntimeError, LookupError, AttributeError, TypeError):
        return False


def _hook(answer: Answer, model: nn.Module, *, again: bool = False) -> Any:
    before, found = dict(model.named_modules()), functions(model)
    kinds = {path: type(module) for path, module in before.items()}
    hooks = {path: _hooks(function) for path, function in found.items()}
    with expect_rest_kept(model, values=True):
        handles = run(answer, model)
        after = dict(model.named_modules())
        for path, module in before.items():
            same = after.get(path) is module and type(module) is kinds[path] and "forward" not in vars(module)
            expect(same, f"`{path or 'model'}` no longer runs its own `forward`.", FORWARD_REPLACED)
    if missed := [path for path, f in found.items() if _hooks(f) <= hooks[path] and not _is_linear(f, f.W.detach())]:
        text = f"`{missed[0]}` got no hook from you."
        expect(not again, f"The check removed the handles and called your function again. {text}", EARLIER_CALL)
        expect(not all(hooks[path] for path in missed), text, HOOKED_SKIPPED)
        expect_none_missed(model, missed, "got no hook from you")
    return handles


def _output(model: nn.Module, x: Tensor) -> Tensor:
    try:
        return expect_type(model(x), Tensor, "the model's output")
    except (RuntimeError, TypeError) as error:
        frame = list(traceback.walk_tb(error.__traceback__))[-1][0]
        if frame.f_globals is vars(nn.modules.module) and "positional argument" in str(error):
            fail(f"Calling the model raised TypeError: {error}", HOOK_ARGUMENTS)
        if frame.f_code is not Function.forward.__code__ or "must match the size" not in str(error):
            raise
        got, weight = frame.f_locals["x"], frame.f_locals["self"].W
        text = f"`x` has shape {tuple(x.shape)} and `W` has shape {tuple(weight.shape)}."
        expect(got.shape != x.shape, f"{text} {error}.", OLD_FORWARD_FAILS)
        # In a stack, the odd input may come from the module before.
        expect(len(functions(model)) > 1, f"{text} `forward` got shape {tuple(got.shape)}.", PRE_HOOK_SHAPE)
        raise


def _expect_linear(model: nn.Module, x: Tensor, given: str = "", more: dict[Mistake, object] | None = None) -> None:
    passed, right = x.clone(), _computed(model, x)
    output = _output(model, passed)
    if not torch.equal(passed, x):
        with otherwise(INPUT_CHANGED):
            expect_close(passed, x, "`x` after the call", tolerance=0)
    mistakes = {m: OneOf(*(partial(_computed, model, x, rule) for rule in rules)) for m, rules in _WRONG_RULES.items()}
    mistakes[SQUEEZED_TOO_MUCH] = OneOf(right.squeeze(), right.squeeze(0), right.squeeze(1))
    expect_close(
        output,
        right,
        "the model's output",
        mistakes=mistakes | (more or {}),
        tolerance=1e-10 if x.dtype == torch.float64 else _TOLERANCE,
        given=f"{given} `x` has shape {tuple(x.shape)}.",
    )


def _expect_own_output(module: nn.Module, x: Tensor, what: str) -> None:
    with otherwise(OTHER_MODULE_CHANGED):
        expect_close(module(x), module.forward(x), f"the output of {what}")


@linearise.case("the output is that of stacked linear layers")
def square_batch(answer: Answer, draw: Draw) -> None:
    # One Function comes first, because a stack turns a simple slip into an output that is hard to read.
    single, outside, x = _model(draw, 3, "+"), _model(draw, 3, "-"), draw.normal(3, 3)
    _hook(answer, single)
    _expect_linear(single, x, "The model holds one `Function`.")
    _expect_own_output(outside, x, "a model that you were not given")
    model = _with_values(function_model(draw, 3), draw)
    _hook(answer, model)
    _expect_linear(model, x)


@linearise.case("it works at any batch size, in any mode, and with zeros in W")
def any_batch(answer: Answer, draw: Draw) -> None:
    model = _model(draw, size := draw.size(3, 5), "/")
    _hook(answer, model)
    for batch in (draw.batch(6, 9), 1, 2, size, 2 * size):
        _expect_linear(model.train(), draw.normal(batch, size))
    x = draw.normal(draw.size(130, 140), size)
    _expect_linear(model, x)
    with torch.no_grad(), otherwise(SETTING_MATTERS):
        _expect_linear(model.eval(), x, "The check used `eval()` and `torch.no_grad()`.")
    model.get_parameter("0.W").detach()[0] = 0
    expect(
        _output(model, x).isfinite().all(), "The `Function` computed `x / W`, and `W` holds zeros.", OLD_OUTPUT_LEAKS
    )
    _expect_linear(model, x)


@linearise.case("every Function counts, of any size, dtype or subclass, and no other module does")
def any_function(answer: Answer, draw: Draw) -> None:
    model = _with_values(mixed_model(draw), draw).to(draw.device_for(torch.float64)).double()
    first, table = model[0].requires_grad_(False), model[2]
    _hook(answer, model)
    x, other = (draw.normal(draw.batch(), len(one.get_parameter("W")), dtype=torch.float64) for one in (first, table))
    _expect_own_output(table, other, "`2`, which is a FunctionTable and no `Function`,")
    _expect_linear(model, x, "The model and `x` are float64.")
    nested = _with_values(nested_model(draw), draw)
    _hook(answer, nested)
    for path, function in functions(nested).items():
        _expect_linear(function, draw.normal(len(x), len(function.W)), f"The check called `{path or 'model'}`.")


@linearise.case("the gradients for x, W and b are those of linear layers")
def gradients(answer: Answer, draw: Draw) -> None:
    model = _model(draw, size := draw.size(3, 5), "*/")
    _hook(answer, model)
    x, weights = draw.normal(batch := draw.batch(), size).requires_grad_(), draw.normal(batch, size)
    _expect_linear(model, x)
    tensors = {"x": x, **dict(model.named_parameters())}
    output = _output(model, x)
    expect(output.requires_grad, "The model's output does not require a gradient.", GRAPH_CUT)
    yours = torch.autograd.grad((output * weights).sum(), list(tensors.values()), allow_unused=True)
    right = torch.autograd.grad((_computed(model, x) * weights).sum(), list(tensors.values()))
    for name, mine, theirs in zip(tensors, yours, right, strict=True):
        expect(mine is not None, f"`{name}` gets no gradient.", GRAPH_CUT if name == "x" else PARAMETER_CUT)
        with otherwise(GRADIENT_DIFFERS):
            expect_close(mine, theirs, f"the gradient of `{name}`", tolerance=_TOLERANCE)


@linearise.case("the model and a deep copy each use their own current W and b")
def current_values(answer: Answer, draw: Draw) -> None:
    model = _model(draw, size := draw.size(3, 5), "+*")
    x = draw.normal(draw.batch(), size)
    _hook(answer, model)
    _expect_linear(model, x)
    twin = _with_values(copy.deepcopy(model), draw)
    with otherwise(STALE_VALUES):
        _expect_linear(_with_values(model, draw), x, "The check changed each W and b after your call.")
    given = "The check ran a deep copy, with other values in W and b."
    _expect_linear(twin, x, given, {FOLLOWS_ORIGINAL: partial(_computed, model, x)})
    model[0].W, model[0].b = (nn.Parameter(-p.detach()) for p in model[0].parameters())
    with otherwise(STALE_VALUES):
        _expect_linear(model, x, "The check assigned new parameters to W and b after your call.")


@linearise.case("a Function under two parents is linear in both places")
def shared_function(answer: Answer, draw: Draw) -> None:
    model = _model(draw, size := draw.size(3, 5), "+-")
    x, (single, shared) = draw.normal(draw.batch(), size), functions(model).values()
    model.append(nn.Sequential(shared))
    _hook(answer, model)
    # Hooks that do no harm when they run twice are fine, so the count is only used to explain a wrong result.
    once, twice = len(_hooks(single)), len(_hooks(shared))
    if twice > once > 0 and _is_linear(single, x) and not _is_linear(shared, x):
        fail(f"`1` has two parents, and its output is wrong. It has {twice} hooks, and `0` has {once}.", HOOKS_PILE_UP)
    _expect_linear(model, x, "`1` has two parents.")


@linearise.case("removing the handles undoes it, and it can then be done again")
def handles_undo_it(answer: Answer, draw: Draw) -> None:
    size = draw.size(3, 5)
    model, earlier, x = _model(draw, size, "+-*"), _model(draw, size, "+"), draw.normal(size, size)
    model.append(nn.Sequential(model[1]))
    # Two of them have the same name, so a dict of handles by name loses some.
    model[2].name = model[1].name
    model[0].register_forward_hook(lambda *_: None)
    model[2].register_forward_pre_hook(lambda *_: None)
    old, hooks = model(x), {path: _hooks(function) for path, function in functions(model).items()}
    run(answer, earlier)
    earlier_hooks = _hooks(earlier[0])
    first = "`0` and `2` already had somebody else's hook, and `1` has two parents."
    for given in (first, "The check removed the handles and called your function again."):
        with expect_no_hooks_left(model):
            handles = _hook(answer, model, again=given is not first)
            _expect_linear(model, x, given)
            with otherwise(NOT_HANDLES):
                for handle in expect_type(handles, list):
                    is_handle = hasattr(handle, "remove") and not isinstance(handle, list)
                    expect(is_handle, f"The result holds {describe(handle)}; it should hold only hook handles.")
                    handle.remove()
            for path, function in functions(model).items():
                text = f"The check removed all your handles, but `{path}` still has a hook of yours."
                expect(_hooks(function) <= hooks[path], text, HANDLE_MISSING)
        expect_close(model(x), old, "the output after the handles were removed")
    expect(_hooks(earlier[0]) == earlier_hooks, "Removing the handles took hooks from another model.", FOREIGN_HANDLES)


@linearise.case("it uses apply")
def uses_apply(answer: Answer, draw: Draw) -> None:
    expect_uses_apply(answer, _model(draw, draw.size(), "+"))
    with otherwise(NOT_HANDLES):
        expect_type(run(answer, nn.Tanh()), list, "for a model with no `Function`, the result")
