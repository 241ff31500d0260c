"""Showing each Function's name in the printed model."""

import copy

from torch import nn

from autograder.checking import Answer, Draw, Exercise, Mistake, expect, expect_close, expect_unchanged, fail
from autograder.checking.compare import describe
from autograder.lessons.apply.mistakes import FOLLOWS_ORIGINAL, OTHER_MODULE_CHANGED, TYPE_NOT_TESTED
from autograder.lessons.apply.model import Function
from autograder.lessons.apply.parts import function_model, functions, mixed_model
from autograder.lessons.apply.watching import classes_as_written, expect_returns_model, run

NOT_CALLABLE = Mistake(
    "label-not-callable",
    "`extra_repr` is no longer something that can be called.",
    "Printing a module calls `extra_repr()`. So it must be a function that returns the text, not the text itself.",
)
NOT_BOUND = Mistake(
    "label-not-bound",
    "Your `extra_repr` needs an argument that it does not get.",
    "Python passes `self` only to a function that it finds on the class. A function that is stored on an object "
    "must be bound to that object first.",
)
LAST_NAME = Mistake(
    "last-name-everywhere",
    "Every `Function` shows the name of the last one.",
    "A function that is made in a loop reads the loop variable when it is called, and by then the loop has ended.",
)
NAME_FIXED = Mistake(
    "name-fixed",
    "The label keeps the name that the module had when you labelled it.",
    "Read `name` inside `extra_repr`, so that it is read again each time the model is printed.",
)
WRONG_OWNER = Mistake(
    "label-reads-other-module",
    "The label of a `Function` reads `name` from another module.",
    "Attach each `extra_repr` to the `Function` that it is stored on.",
)
LABEL_NOT_SET = Mistake(
    "label-not-set",
    "No `Function` got a new `extra_repr`.",
    "Store a function under exactly that name on each `Function`. Every module already has an `extra_repr` from its "
    "class, so `hasattr` cannot tell you whether yours is there.",
)

label_modules = Exercise(
    "label_modules",
    errors=TYPE_NOT_TESTED,
    around=classes_as_written,
    hints=[
        "Write a function that takes a module and returns its label. Then give each `Function` its own `extra_repr`.",
        "`extra_repr` is called with no arguments, so the module must be attached to the function in some way.",
        "A lambda that uses an outer variable stays with the original model. Which way of attaching did `deepcopy` "
        "follow in the cell with `rate`?",
    ],
)


def _label(module: nn.Module, path: str) -> object:
    method: object = module.extra_repr
    if not callable(method):
        fail(f"`{path}.extra_repr` is {describe(method)}.", NOT_CALLABLE)
    try:
        return method()
    except AttributeError as error:
        if not isinstance(module, Function) or str(error) != "'Sequential' object has no attribute 'name'":
            raise
        fail(f"`{path}.extra_repr()` raised AttributeError: {error}", WRONG_OWNER)
    except TypeError as error:
        # With a deeper traceback, the error comes from inside the learner's function.
        if "required positional argument" not in str(error) or (error.__traceback__ and error.__traceback__.tb_next):
            raise
        fail(f"`{path}.extra_repr()` raised TypeError: {error}", NOT_BOUND)


def _expect_labels(model: nn.Module, given: str = "", mistakes: dict[Mistake, dict[str, str]] | None = None) -> None:
    """`mistakes` gives, for each, the names that it would show."""
    found = functions(model)
    labels = {path: _label(function, path) for path, function in found.items()}
    for path, function in found.items():
        shown = {m: f"name={names[path]}" for m, names in (mistakes or {}).items() if labels == _as_labels(names)}
        expect_close(labels[path], f"name={function.name}", f"`{path}.extra_repr()`", mistakes=shown, given=given)


def _as_labels(names: dict[str, str]) -> dict[str, str]:
    return {path: f"name={name}" for path, name in names.items()}


def _names(model: nn.Module) -> dict[str, str]:
    return {path: function.name for path, function in functions(model).items()}


def _rename(model: nn.Module, ending: str) -> None:
    for function in functions(model).values():
        function.name += ending


@label_modules.case("each Function shows its own name")
def shows_names(answer: Answer, draw: Draw) -> None:
    model = function_model(draw)
    names = _names(model)
    for given in ("", "The model was labelled twice."):
        run(answer, model)
        expect_close(_names(model), names, "the modules' `name` attributes")
        kept = [getattr(f.extra_repr, "__func__", None) is nn.Module.extra_repr for f in functions(model).values()]
        expect(not all(kept), "Each `extra_repr()` still returns ''.", LABEL_NOT_SET)
        _expect_labels(model, given, {LAST_NAME: dict.fromkeys(names, list(names.values())[-1])})


@label_modules.case("only Functions are labelled, at any depth, and the weights stay")
def only_functions(answer: Answer, draw: Draw) -> None:
    model = mixed_model(draw)
    others = {path or "model": m for path, m in model.named_modules() if not isinstance(m, Function)}
    before = {path: module.extra_repr() for path, module in others.items()}
    with expect_unchanged(model=model):
        run(answer, model)
    for path, module in others.items():
        label = _label(module, path)
        text = f"`{path}` is of type {type(module).__name__}. Its label was {before[path]!r}, and now is {label!r}."
        expect(label == before[path], text, OTHER_MODULE_CHANGED)
    _expect_labels(model)


@label_modules.case("the label follows a change of name")
def follows_the_name(answer: Answer, draw: Draw) -> None:
    model = function_model(draw)
    run(answer, model)
    old = _names(model)
    _rename(model, "_new")
    _expect_labels(model, "The check changed each `name` after your call.", {NAME_FIXED: old})


@label_modules.case("a deep copy shows its own names")
def can_be_copied(answer: Answer, draw: Draw) -> None:
    model = function_model(draw)
    run(answer, model)
    old, twin = _names(model), copy.deepcopy(model)
    _rename(model, "_original")
    _rename(twin, "_copy")
    given = "The check made a deep copy, renamed the modules of both models, and looked at the copy."
    _expect_labels(twin, given, {FOLLOWS_ORIGINAL: _names(model), NAME_FIXED: old})


@label_modules.case("it returns the model")
def returns_the_model(answer: Answer, draw: Draw) -> None:
    expect_returns_model(answer, function_model(draw))
