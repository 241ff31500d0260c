"""Searching the module tree."""

from collections.abc import Mapping

from torch import nn

from autograder.checking import (
    Answer,
    Draw,
    Mistake,
    expect,
    expect_close,
    expect_same_modes,
    expect_type,
    new_exercise,
)
from autograder.lessons import mistakes as shared
from autograder.lessons.mistakes import EARLIER_CALL_REMEMBERED, SUBCLASS_MISSED
from autograder.lessons.parameters.mistakes import CHILDREN_ONLY, FIRST_NAME_LOST
from autograder.lessons.parameters.models import block, chain

SHORT_NAMES = shared.SHORT_NAMES.because(
    "A child's own name, such as `0`, repeats all over the tree. The dotted name is the whole path from the model."
)
SHARED_LISTED_TWICE = Mistake(
    "shared-listed-twice",
    "One module is in your result under two names.",
    "A walk of your own reaches a shared module once for each parent. `named_modules()` skips those that it has seen.",
)
ROOT_MISSED = shared.ROOT_MISSED.because(
    'The model is the root of the tree. Its name is the empty string `""`, which counts as false in an `if`.'
)
CONTAINERS_MISSED = Mistake(
    "containers-missed",
    "You found none of the containers.",
    "A module that has children can be of the class `kind` too. Test every module, not only the last ones in the tree.",
)
NOT_FIRST_NAME = FIRST_NAME_LOST.because(
    "The first name is the one that `named_modules()` gives. It finishes one child, with all that is inside "
    "it, before it starts the next."
)
NESTED_MISSED = Mistake(
    "nested-missed",
    "Your search does not look inside a module that it has found.",
    "A module of the class `kind` can contain more of them.",
)
CLASS_NAME_COMPARED = Mistake(
    "class-name-compared",
    "You found a module that has only the name of the class `kind`.",
    "Two classes can have the same name, or one name can contain another. Ask `isinstance`.",
)
COPIES_RETURNED = Mistake(
    "copies-returned",
    "Your result does not hold the model's own modules.",
    "The caller wants to change the layers that you found. A change to another object does not reach the model.",
)

find_layers = new_exercise(
    "find_layers",
    hints=[
        "You need names, and you need every depth. One of the four methods in the table above gives both.",
        "Keep a pair only if its module is an instance of `kind`.",
    ],
)


def _expect_found(
    answer: Answer, model: nn.Module, kind: type, names: list[str], mistakes: Mapping[Mistake, list[str]], given: str
) -> None:
    modules = {name: model.get_submodule(name) for name in names}
    with expect_same_modes(model):
        result = expect_type(answer(model, kind), dict)
    keys, again = list(result), expect_type(answer(model, kind), dict)
    is_fresh = again is not result and list(again) == keys
    expect(is_fresh, "Two equal calls gave different keys, or the very same dict.", EARLIER_CALL_REMEMBERED)
    expect_close(
        sorted(result, key=str),
        sorted(names),
        "the sorted list of your keys",
        mistakes={mistake: sorted(set(wrong)) for mistake, wrong in mistakes.items()},
        given=f"`kind` was `nn.{kind.__name__}`. {given}".strip(),
    )
    for name, module in modules.items():
        expect_type(result[name], nn.Module, f"the value for `{name!r}`")
        expect(
            result[name] is module,
            f"The value for `{name!r}` is not the model's own module of that name.",
            COPIES_RETURNED,
        )


@find_layers.case("it finds layers at every depth, under their dotted names")
def searches_the_tree(answer: Answer, draw: Draw) -> None:
    depth = draw.integer(2, 4)
    body = nn.Sequential(*(block(2, 2) for _ in range(depth)))
    model = draw.module(chain(stem=nn.Conv2d(1, 2, 1), squash=nn.Tanh(), body=body))
    for kind, child, place in [(nn.Conv2d, "stem", "0"), (nn.Tanh, "squash", "2")]:
        names = [child, *(f"body.{index}.{place}" for index in range(depth))]
        _expect_found(answer, model, kind, names, {CHILDREN_ONLY: [child], SHORT_NAMES: [child, place]}, "")
    _expect_found(answer, model, nn.Linear, [], {}, "The model has no such layer.")


class _Projection(nn.Linear):
    """A subclass whose name does not show what it is."""


# Not a subclass, although it has the name.
_Namesake = type("Linear", (nn.Module,), {})


@find_layers.case("a subclass counts too")
def finds_subclasses(answer: Answer, draw: Draw) -> None:
    plain, special, other = draw.shuffled(["first", "second", "third"])
    deeper = type("Deeper", (_Projection,), {})
    model = draw.module(chain(**{plain: nn.Linear(2, 2), special: deeper(2, 2).eval(), other: _Namesake()}))
    model.register_module("absent", None)
    mistakes = {SUBCLASS_MISSED: [plain], CLASS_NAME_COMPARED: [plain, other]}
    given = f"The class of `{special}` is a subclass of it. That of `{other}` only has the same name."
    _expect_found(answer, model, nn.Linear, [plain, special], mistakes, given)


@find_layers.case("a module that is used in two places appears once, under its first name")
def lists_shared_once(answer: Answer, draw: Draw) -> None:
    first, second = draw.choice([("right", "left"), ("upper", "lower")])
    shared, tied = nn.Linear(2, 2), nn.Linear(2, 2).requires_grad_(False)
    tied.weight = shared.weight
    # The first name is neither the shortest nor the first in the alphabet.
    deep = nn.Sequential(nn.Sequential(nn.Sequential(nn.Sequential(shared))))
    model = draw.module(chain(**{first: deep, second: nn.Sequential(shared, tied)}))
    names = [f"{first}.0.0.0.0", f"{second}.1"]
    given = f"`{names[0]}` and `{second}.0` are one module. `{second}.1` is another, with a tied weight."
    mistakes = {SHARED_LISTED_TWICE: [*names, f"{second}.0"], NOT_FIRST_NAME: [f"{second}.0", names[1]]}
    _expect_found(answer, model, nn.Linear, names, mistakes, given)


@find_layers.case("containers count, and so does the model itself")
def finds_containers(answer: Answer, draw: Draw) -> None:
    name = draw.choice(["body", "trunk", "features"])
    model = draw.module(chain(**{name: nn.Sequential(block(1, 2))}))
    names = [name, f"{name}.0"]
    mistakes = {ROOT_MISSED: names, CONTAINERS_MISSED: [], NESTED_MISSED: [""]}
    _expect_found(answer, model, nn.Sequential, ["", *names], mistakes, "The model is one itself.")
    # An empty container counts as false in an `if`.
    tree = nn.ModuleDict({name: nn.ModuleList([nn.Sequential(), nn.Tanh()])})
    _expect_found(answer, tree, nn.Module, ["", *names, f"{name}.1"], {}, f"`{name}.0` is an empty container.")
    _expect_found(answer, nn.Tanh(), nn.Tanh, [""], {ROOT_MISSED: []}, "The model is one itself, with no children.")
