"""Giving each Function a new parameter, once."""

import math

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
    fail,
    new_exercise,
    shares_memory,
)
from autograder.checking.compare import describe
from autograder.checking.expectations import otherwise
from autograder.checking.mistakes import REQUIRES_GRAD_CHANGED
from autograder.lessons import mistakes as shared
from autograder.lessons.apply.mistakes import EARLIER_CALL, FUNCTION_ERRORS, OTHER_MODULE_CHANGED
from autograder.lessons.apply.model import Function
from autograder.lessons.apply.parts import Block, function_model, functions, mixed_model, nested_model
from autograder.lessons.apply.watching import (
    classes_as_written,
    expect_model_follows_device,
    expect_none_missed,
    expect_own_memory,
    expect_rest_kept,
    expect_returns_model,
    parameters,
    run,
    same,
)
from autograder.lessons.mistakes import NAN_SURVIVES, NOT_A_PARAMETER

BIAS_AS_CONDITION = shared.TENSOR_AS_CONDITION.because(
    "`if b:` and `not b` do that. Ask `hasattr` whether `b` is there."
)
BIAS_SHARED = Mistake(
    "bias-shared",
    "Two `Function` modules share one bias.",
    "They would always hold the same values. Make a new tensor for each module.",
)
BIAS_RESET = Mistake(
    "bias-reset",
    "A bias that already existed was replaced or overwritten.",
    "Its trained values are lost, or an optimizer is left with an object that the model no longer uses. Ask "
    "`hasattr` whether `b` is there, and leave it alone if it is.",
)
READ_TOO_EARLY = Mistake(
    "bias-read-too-early",
    "Your code read `b` from a `Function` that does not have it yet.",
    "A new `Function` has no attribute `b` at all, not even one that is `None`. Ask `hasattr` first.",
)
NO_BIAS = Mistake(
    "no-bias-added",
    "No `Function` got an attribute `b`.",
    "Assign the parameter to the module under exactly that name. Also make sure that your test for the type and for a "
    "missing `b` lets a new `Function` through.",
)
BIAS_SHAPE = Mistake(
    "bias-shape",
    "`b` does not have one axis with one entry for each row of `W`.",
    "Take the size from the `W` of the module itself: `Function` modules differ in size, and a size can be 1.",
)
BIAS_NOT_ZEROS = Mistake(
    "bias-starts-nonzero",
    "The new `b` is not all zeros.",
    "`torch.empty`, `new_empty` and `torch.Tensor(size)` leave whatever was in memory. Ask for zeros.",
)
STOPS_AT_A_BIAS = Mistake(
    "other-bias-stops-it",
    "A `Function` gets no `b` when other modules already have one.",
    "Decide for each `Function` by itself. One that has a `b` says nothing about the others.",
)
BIAS_FROZEN = shared.PARAMETER_FROZEN.because(
    "The new `b` is frozen. `b` must be trainable, even beside a frozen `W`. An `nn.Parameter` is, unless "
    "you pass `requires_grad`."
)

add_bias = new_exercise(
    "add_bias",
    errors=FUNCTION_ERRORS
    | {BIAS_AS_CONDITION: "Boolean value of Tensor with more than one value"}
    | {READ_TOO_EARLY: r"^AttributeError: '(Function|Step)' object has no attribute 'b'"},
    around=classes_as_written,
    hints=[
        "Your function for one module must ask two things: is this a `Function`, and does it still lack `b`?",
        "Assigning an `nn.Parameter` to an attribute registers it. `hasattr` tells you whether it is there.",
        "A tensor's `new_zeros` method makes zeros with that tensor's dtype and device.",
    ],
)


def _expect_new_biases(new: dict[str, Function]) -> None:
    biases: dict[str, Tensor] = {}
    for path, function in new.items():
        name, bias = f"`{path or 'model'}.b`", function.b
        expect(isinstance(bias, Tensor), f"{name} is {describe(bias)}; it should be an `nn.Parameter`.")
        expect("b" in function._parameters, f"{name} is not in `parameters()`.", NOT_A_PARAMETER)
        bias, zeros = function.get_parameter("b"), function.W.new_zeros(len(function.W))
        if not same(bias, zeros):
            with otherwise(BIAS_NOT_ZEROS if bias.shape == zeros.shape else BIAS_SHAPE):
                spoiled = [0 * function.W[:, 0], 0 * function.W[0], 0 * function.W.sum(1)]
                mistakes = {NAN_SURVIVES: OneOf(*spoiled)} if function.W.isnan().any() else {}
                expect_close(bias, zeros, name, mistakes=mistakes, tolerance=0)
        expect(bias.requires_grad, f"{name} does not require a gradient, so it cannot train.", BIAS_FROZEN)
        for other, earlier in biases.items():
            expect(not shares_memory(bias, earlier), f"{other} and {name} use the same memory.", BIAS_SHARED)
        biases[name] = bias


def _expect_call(answer: Answer, model: nn.Module, given: str = "", missed: Mistake | None = None) -> None:
    """One call keeps the biases that are there, adds the others and changes nothing else."""
    found, names = functions(model), set(parameters(model))
    new = {path: function for path, function in found.items() if not hasattr(function, "b")}
    old = {path: function.get_parameter("b") for path, function in found.items() if path not in new}
    before = {path: (bias.detach().clone(), bias.requires_grad) for path, bias in old.items()}
    with expect_rest_kept(model, values=True), expect_no_hooks_left(model):
        run(answer, model)
        for path, bias in old.items():
            name, (values, trains) = f"`{path or 'model'}.b`", before[path]
            expect(getattr(found[path], "b", None) is bias, f"{given} {name} is now another object.", BIAS_RESET)
            expect(same(bias, values), f"{given} The values of {name} changed.", BIAS_RESET)
            expect(bias.requires_grad == trains, f"{given} {name} had requires_grad={trains}.", REQUIRES_GRAD_CHANGED)
        if without := [path for path, function in new.items() if not hasattr(function, "b")]:
            expect(not missed, f"{given} `{without[0]}` has no attribute `b`.", missed)
            expect_none_missed(model, without, "has no attribute `b`")
            fail(f"`{without[0] or 'model'}` has no attribute `b`.", NO_BIAS)
        _expect_new_biases(new)
    for path, module in model.named_modules():
        text = f"`{path or 'model'}` is of type {type(module).__name__}, and now has an attribute `b`."
        expect(isinstance(module, Function) or not hasattr(module, "b"), text, OTHER_MODULE_CHANGED)
    for name in parameters(model).keys() - names:
        expect(name.rpartition(".")[2] == "b", "The model has a new parameter that is not called `b`.")
    expect_own_memory(model)


@add_bias.case("each Function gets its own trainable bias of zeros")
def adds_biases(answer: Answer, draw: Draw) -> None:
    _expect_call(answer, function_model(draw))


@add_bias.case("every Function counts, of any size or subclass, and nothing else changes")
def only_functions(answer: Answer, draw: Draw) -> None:
    model = mixed_model(draw)
    frozen, spoiled, _ = functions(model).values()
    frozen.requires_grad_(False)
    spoiled.W.detach()[0, 0] = math.nan
    _expect_call(answer, model.append(nn.Sequential(spoiled)))
    _expect_call(answer, nested_model(draw))


@add_bias.case("a Function that came with a bias keeps it")
def some_have_one(answer: Answer, draw: Draw) -> None:
    model = function_model(draw, size := draw.size())
    for path, trains in (("first.0", True), ("second.0", False)):
        model.get_submodule(path).b = nn.Parameter(draw.uniform(size, low=1, high=2), requires_grad=trains)
    _expect_call(answer, model, "`first.0` and `second.0` had a bias before the call.", STOPS_AT_A_BIAS)


@add_bias.case("a second call keeps the biases of the first")
def second_call(answer: Answer, draw: Draw) -> None:
    size = draw.size()
    model = draw.module(Block(kept=(kept := Function("kept", "+", size)), lost=(lost := Function("lost", "-", size))))
    _expect_call(answer, model)
    lost.get_parameter("b").detach().copy_(draw.uniform(size, low=1, high=2))
    _expect_call(answer, model, "The check gave `lost.b` new values, and called your function again.")
    del lost.b
    kept.get_parameter("b").detach().copy_(draw.uniform(size, low=1, high=2))
    model.late = draw.module(Function("late", "*", draw.size()))
    given = "The check deleted `lost.b`, added a `Function`, and called your function again."
    _expect_call(answer, model, given, EARLIER_CALL)


@add_bias.case("the bias has the dtype and the device of W")
def dtype_and_device(answer: Answer, draw: Draw) -> None:
    model = draw.module(Block(**{name: Function(name, "+", draw.size()) for name in ("single", "wide", "short")}))
    model.get_submodule("wide").to(draw.device_for(torch.float64)).double()
    model.get_submodule("short").half()
    _expect_call(answer, model)
    expect_model_follows_device(answer, nn.Sequential(Function("first", "+"), Function("second", "-")))


@add_bias.case("it returns the model")
def returns_the_model(answer: Answer, draw: Draw) -> None:
    for model in (nn.Sequential(Function("inside", "+")), Function("alone", "+"), nn.Tanh()):
        for _ in range(2):
            expect_returns_model(answer, draw.module(model))
