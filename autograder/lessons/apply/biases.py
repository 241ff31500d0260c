"""Giving each Function a new parameter, once."""

import torch
from torch import Tensor, nn

from autograder.checking import (
    Answer,
    Draw,
    Exercise,
    Mistake,
    expect,
    expect_close,
    expect_same_parameters,
    matches,
    shares_memory,
)
from autograder.checking.compare import describe
from autograder.checking.mistakes import INPUT_CHANGED
from autograder.lessons import mistakes as shared
from autograder.lessons.apply.mistakes import OTHER_MODULE_CHANGED, TYPE_NOT_TESTED
from autograder.lessons.apply.model import Function
from autograder.lessons.apply.parts import Block, function_model, functions, mixed_model
from autograder.lessons.apply.watching import (
    classes_as_written,
    expect_model_follows_device,
    expect_returns_model,
    parameters,
    run,
)

NOT_REGISTERED = shared.NOT_A_PARAMETER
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

add_bias = Exercise(
    "add_bias",
    errors=TYPE_NOT_TESTED | {READ_TOO_EARLY: r"^AttributeError: '(Function|Step)' object has no attribute 'b'"},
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
        expect(hasattr(function, "b"), f"`{path}`, of type {type(function).__name__}, has no attribute `b`.")
        bias = function.b
        expect(isinstance(bias, Tensor), f"`{path}.b` is {describe(bias)}; it should be an `nn.Parameter`.")
        expect("b" in parameters(function), f"`{path}.b` is not in `parameters()`.", NOT_REGISTERED)
        bias = function.get_parameter("b")
        expect_close(bias, function.W.new_zeros(len(function.W)), f"`{path}.b`")
        expect(bias.requires_grad, f"`{path}.b` does not require a gradient, so it cannot train.")
        for other, earlier in biases.items():
            expect(not shares_memory(bias, earlier), f"`{other}.b` and `{path}.b` use the same memory.", BIAS_SHARED)
        biases[path] = bias


def _expect_added(answer: Answer, model: nn.Module, name: str = "") -> None:
    found = {path or name: function for path, function in functions(model).items()}
    run(answer, model)
    _expect_new_biases(found)


def _expect_kept(answer: Answer, model: nn.Module, given: str) -> None:
    before = {name: (p, p.detach().clone()) for name, p in parameters(model).items() if name.endswith(".b")}
    run(answer, model)
    after = parameters(model)
    for name, (bias, values) in before.items():
        expect(after.get(name) is bias, f"{given} `{name}` is now another object.", BIAS_RESET)
        expect(matches(bias, values), f"{given} The values of `{name}` changed.", BIAS_RESET)


@add_bias.case("each Function gets its own trainable bias of zeros")
def adds_biases(answer: Answer, draw: Draw) -> None:
    _expect_added(answer, function_model(draw))
    sizes = draw.sizes(3)
    frozen = Function("frozen", "-", sizes[0]).requires_grad_(False)
    _expect_added(answer, draw.module(Block(frozen=frozen, rest=function_model(draw, sizes[1]))))
    _expect_added(answer, draw.module(Function("alone", "+", sizes[2])), "model")


@add_bias.case("nothing else changes, and subclasses count")
def only_functions(answer: Answer, draw: Draw) -> None:
    model = mixed_model(draw, draw.integer(2, 4))
    before = {name: parameter.detach().clone() for name, parameter in parameters(model).items()}
    with expect_same_parameters(model):
        _expect_added(answer, model)
    for path, module in model.named_modules():
        text = f"`{path or 'model'}` is of type {type(module).__name__}, and now has an attribute `b`."
        expect(isinstance(module, Function) or not hasattr(module, "b"), text, OTHER_MODULE_CHANGED)
    allowed = {f"{path}.b" for path in functions(model)}
    for name, parameter in parameters(model).items():
        expect(name in before or name in allowed, f"The model has a new parameter, `{name}`, that it should not have.")
        expect(name in allowed or matches(parameter, before[name]), f"`{name}` changed.", INPUT_CHANGED)


@add_bias.case("a second call keeps the biases of the first")
def second_call(answer: Answer, draw: Draw) -> None:
    model = function_model(draw)
    _expect_added(answer, model)
    _expect_kept(answer, model, "The check called your function twice.")
    for function in functions(model).values():
        function.get_parameter("b").detach().copy_(draw.uniform(2, low=1, high=2))
    _expect_kept(answer, model, "The check gave the biases new values, and called your function again.")
    model.add_module("late", late := draw.module(Function("late", "+")))
    run(answer, model)
    _expect_new_biases({"late": late})


@add_bias.case("a Function that came with a bias keeps it")
def some_have_one(answer: Answer, draw: Draw) -> None:
    model = function_model(draw)
    found = functions(model)
    path = draw.choice(list(found))
    found.pop(path).b = nn.Parameter(draw.uniform(2, low=1, high=2))
    _expect_kept(answer, model, f"`{path}` had a bias before the call.")
    _expect_new_biases(found)


@add_bias.case("the bias has the dtype and the device of W")
def dtype_and_device(answer: Answer, draw: Draw) -> None:
    _expect_added(answer, function_model(draw).to(draw.device_for(torch.float64)).double())
    expect_model_follows_device(answer, function_model(draw))


@add_bias.case("it returns the model")
def returns_the_model(answer: Answer, draw: Draw) -> None:
    expect_returns_model(answer, function_model(draw))
