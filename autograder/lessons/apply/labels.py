"""Showing each Function's name in the printed model."""

import copy

from torch import nn

from autograder.checking import Answer, Draw, Mistake, expect, expect_close, fail, new_exercise
from autograder.checking.compare import describe
from autograder.checking.expectations import otherwise
from autograder.lessons.apply.mistakes import (
    CLASS_CHANGED,
    EARLIER_CALL,
    FOLLOWS_ORIGINAL,
    FUNCTION_ERRORS,
    OTHER_MODULE_CHANGED,
)
from autograder.lessons.apply.model import Function
from autograder.lessons.apply.parts import function_model, functions, mixed_model, nested_model
from autograder.lessons.apply.watching import (
    classes_as_written,
    expect_none_missed,
    expect_rest_kept,
    expect_returns_model,
    run,
)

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
WRONG_TEXT = Mistake(
    "label-text-wrong",
    "The label is not exactly `name=` followed by the module's `name`.",
    "Return that text; do not print it. Add no quotes, spaces or old label, and use the attribute `name` as it is, not "
    "the module's path in the model.",
)
SECOND_CALL_HARMS = Mistake(
    "second-label-differs",
    "A second call changes the labels.",
    "Probably your label builds on the `extra_repr` that was there before. Let it depend on `name` alone.",
)
CLASS_REPLACED = Mistake(
    "class-replaced",
    "A `Function` now has another class.",
    "With a new `__class__` it prints under that class's name, and a subclass can lose its methods. Store "
    "`extra_repr` on the object.",
)

label_modules = new_exercise(
    "label_modules",
    errors=FUNCTION_ERRORS,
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
        what = f"`{path or 'model'}.extra_repr()`"
        expect_close(labels[path], f"name={function.name}", what, mistakes=shown, given=given)


def _as_labels(names: dict[str, str]) -> dict[str, str]:
    return {path: f"name={name}" for path, name in names.items()}


def _names(model: nn.Module) -> dict[str, str]:
    return {path: function.name for path, function in functions(model).items()}


def _rename(model: nn.Module, ending: str) -> None:
    for function in functions(model).values():
        function.name += ending


def _expect_labelled(answer: Answer, model: nn.Module) -> None:
    found, names = functions(model), _names(model)
    kinds = {path: type(function) for path, function in found.items()}
    before = {path: function.extra_repr() for path, function in found.items()}
    with expect_rest_kept(model, values=True):
        run(answer, model)
    expect_close(_names(model), names, "the modules' `name` attributes")
    missed = [path for path, f in found.items() if getattr(f.extra_repr, "__func__", None) is kinds[path].extra_repr]
    missed = [path for path in missed if _label(found[path], path) == before[path]]
    expect(len(missed) < len(found), "Each `extra_repr()` still returns what it did.", LABEL_NOT_SET)
    expect_none_missed(model, missed, "has no new label")
    with otherwise(WRONG_TEXT):
        _expect_labels(model, "", {LAST_NAME: dict.fromkeys(names, list(names.values())[-1])})
    for path, function in found.items():
        is_kept = isinstance(function, kinds[path]) and function._get_name() == kinds[path].__name__
        text = f"`{path or 'model'}` was of type {kinds[path].__name__}, and now is of type {type(function).__name__}."
        expect(is_kept, text, CLASS_REPLACED)


@label_modules.case("each Function shows its own name")
def shows_names(answer: Answer, draw: Draw) -> None:
    model, outside = function_model(draw), Function("outside", "+")
    _expect_labelled(answer, model)
    text = "A `Function` that is not in the model got a label too."
    expect(not _label(outside, "outside"), text, OTHER_MODULE_CHANGED.because(CLASS_CHANGED.why))
    run(answer, model)
    with otherwise(SECOND_CALL_HARMS):
        _expect_labels(model, "The model was labelled twice.")


@label_modules.case("only Functions are labelled, at any depth, and the weights stay")
def only_functions(answer: Answer, draw: Draw) -> None:
    model = mixed_model(draw)
    for function, name in zip(functions(model).values(), ("", " Old Oak 2.0 {x}"), strict=False):
        function.name = name
    others = {path or "model": m for path, m in model.named_modules() if not isinstance(m, Function)}
    before = {path: module.extra_repr() for path, module in others.items()}
    _expect_labelled(answer, model)
    for path, module in others.items():
        label = _label(module, path)
        text = f"`{path}` is of type {type(module).__name__}. Its label was {before[path]!r}, and now is {label!r}."
        expect(label == before[path], text, OTHER_MODULE_CHANGED)
    _expect_labelled(answer, nested_model(draw))
    model.append(late := draw.module(Function("late", "+")))
    run(answer, model)
    expect(_label(late, "late"), "A `Function` that was added before a second call has no label.", EARLIER_CALL)
    with otherwise(SECOND_CALL_HARMS):
        _expect_labels(model, "The model was labelled twice.")


@label_modules.case("the label follows a change of name")
def follows_the_name(answer: Answer, draw: Draw) -> None:
    model = function_model(draw)
    run(answer, model)
    old = _names(model)
    _expect_labels(model)  # A label that is cached on its first use must be caught too.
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
    for model in (nn.Sequential(Function("inside", "+")), Function("alone", "+"), nn.Tanh()):
        for _ in range(2):
            expect_returns_model(answer, draw.module(model))
