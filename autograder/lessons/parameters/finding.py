"""Searching the module tree."""

from collections.abc import Mapping

from torch import nn

from autograder.checking import Answer, Draw, Exercise, Mistake, expect, expect_close, expect_type
from autograder.lessons import mistakes as shared
from autograder.lessons.parameters.models import block, chain

CHILDREN_ONLY = Mistake(
    "children-only",
    "You found only the direct children of the model.",
    "`children()` goes down one level. `modules()` visits the whole tree. Each has a `named_` form.",
)
SHORT_NAMES = Mistake(
    "short-names",
    "Your names have only their last part.",
    "A child's own name, such as `0`, repeats all over the tree. The dotted name is the whole path from the model.",
)
SUBCLASS_MISSED = Mistake(
    "subclass-missed",
    "You missed a layer whose class is a subclass of `kind`.",
    "Comparing `type(module)` or a class name finds one exact class. `isinstance` accepts subclasses too.",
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

find_layers = Exercise(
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
    result = expect_type(answer(model, kind), dict)
    expect_close(
        sorted(result, key=str),
        sorted(names),
        "the sorted list of your keys",
        mistakes={mistake: sorted(set(wrong)) for mistake, wrong in mistakes.items()},
        given=f"`kind` was `nn.{kind.__name__}`. {given}".strip(),
    )
    for name, module in modules.items():
        expect_type(result[name], nn.Module, f"the value for `{name!r}`")
        expect(result[name] is module, f"The value for `{name!r}` is not the model's own module of that name.")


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


@find_layers.case("a subclass counts too")
def finds_subclasses(answer: Answer, draw: Draw) -> None:
    plain, special = draw.shuffled(["first", "second", "third"])[:2]
    model = draw.module(chain(**{plain: nn.Linear(2, 2), special: _Projection(2, 2)}))
    given = f"The class of `{special}` is a subclass of it."
    _expect_found(answer, model, nn.Linear, [plain, special], {SUBCLASS_MISSED: [plain]}, given)


@find_layers.case("a module that is used in two places appears once, under its first name")
def lists_shared_once(answer: Answer, draw: Draw) -> None:
    first, second = draw.shuffled(["left", "right", "middle"])[:2]
    shared = nn.Linear(2, 2)
    model = draw.module(chain(**{first: nn.Sequential(shared), second: nn.Sequential(shared, nn.Linear(2, 2))}))
    names = [f"{first}.0", f"{second}.1"]
    given = f"`{first}.0` and `{second}.0` are one module."
    _expect_found(answer, model, nn.Linear, names, {SHARED_LISTED_TWICE: [*names, f"{second}.0"]}, given)


@find_layers.case("containers count, and so does the model itself")
def finds_containers(answer: Answer, draw: Draw) -> None:
    name = draw.choice(["body", "trunk", "features"])
    model = draw.module(chain(**{name: nn.Sequential(block(1, 2))}))
    names = [name, f"{name}.0"]
    mistakes = {ROOT_MISSED: names, CONTAINERS_MISSED: []}
    _expect_found(answer, model, nn.Sequential, ["", *names], mistakes, "The model is one itself.")
