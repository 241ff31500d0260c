"""The walk that `apply` makes, written by hand."""

from collections import Counter

from torch import nn

from autograder.checking import Answer, Draw, Exercise, Mistake, expect, fail
from autograder.lessons import mistakes as shared
from autograder.lessons.apply.parts import Block, small_linear
from autograder.lessons.apply.watching import calls_to_apply, expect_returns_model

PARENTS_FIRST = Mistake(
    "parents-first",
    "Each module is visited before its children.",
    "That is the order of `modules()`. `apply` finishes all the children of a module before the module itself.",
)
SIBLINGS_REVERSED = Mistake(
    "siblings-reversed",
    "The children of each module are visited from last to first.",
    "Reversing `modules()` puts children before parents, but it also reverses the order of the children.",
)
ONE_LEVEL = Mistake(
    "one-level",
    "Your walk stops at the direct children.",
    "`children()` goes down one level only. Each child needs the same walk as its parent.",
)
ROOT_MISSED = shared.ROOT_MISSED
LEAVES_ONLY = Mistake(
    "leaves-only",
    "`fn` got only the modules that have no children.",
    "Containers are modules too, and they can own parameters. Call `fn` whether or not there are children.",
)
VISITS_REPEAT = Mistake(
    "visits-repeat",
    "Some modules are visited too often.",
    "An edit such as doubling a weight would then happen several times. Walk only the modules that `children()` "
    "gives, and call `fn` once in the walk of each.",
)
SHARED_ONCE = Mistake(
    "shared-visited-once",
    "A module under two parents is visited only once.",
    "`modules()` remembers what it has seen. `apply` does not, and this exercise copies `apply`.",
)
USED_APPLY = Mistake(
    "used-apply",
    "Your code called `Module.apply`.",
    "This exercise is to write that walk yourself. `children()` gives you one level.",
)
ENDLESS = Mistake(
    "endless-walk",
    "Your walk never ends.",
    "Each call must go one level down. `children()` does that, but `modules()` starts with the module itself.",
)

my_apply = Exercise(
    "my_apply",
    errors={ENDLESS: r"^RecursionError"},
    hints=[
        "Each child is a module too, and needs just the same treatment. A function may call itself.",
        "Loop over `children()`, not over `modules()`. Then decide whether `fn` comes before or after that loop.",
        "Ignore what `fn` returns. The result is the module that you were given.",
    ],
)


def _leaves(draw: Draw) -> nn.Sequential:
    return nn.Sequential(*(nn.Tanh() for _ in range(draw.integer(2, 3))))


def _tree(draw: Draw) -> nn.Module:
    parts = [("a", Block(x=_leaves(draw), y=nn.Linear(1, 1))), ("b", nn.ReLU()), ("c", _leaves(draw))]
    # An empty Sequential counts as false, which `if child:` gets wrong.
    return draw.module(Block(**dict(draw.shuffled([*parts, ("d", nn.Sequential())]))))


def _expect_visits(answer: Answer, model: nn.Module, given: str) -> None:
    names = {module: path or "model" for path, module in model.named_modules()}
    right: list[nn.Module] = []
    model.apply(right.append)
    yours: list[nn.Module] = []

    def fn(module: nn.Module) -> None:
        expect(isinstance(module, nn.Module) and module in names, "`fn` got something that is no module of the model.")
        yours.append(module)

    answer(model, fn)
    if yours == right:
        return
    expect(yours, "Your code never called `fn`.")

    children, first_visits = list(model.children()), list(dict.fromkeys(right))
    signatures = {
        PARENTS_FIRST: yours == list(names),
        SIBLINGS_REVERSED: yours == list(names)[::-1],
        ONE_LEVEL: yours in (children, [*children, model], [model, *children]) and len(names) > len(children) + 1,
        ROOT_MISSED: yours == right[:-1],
        LEAVES_ONLY: yours == [module for module in right if not list(module.children())],
        VISITS_REPEAT: Counter(yours) > Counter(right),
        SHARED_ONCE: yours == first_visits,
    }
    found = [mistake for mistake, shown in signatures.items() if shown]

    def listed(modules: list[nn.Module]) -> str:
        return ", ".join(names[module] for module in modules[:20]) + (", …" if len(modules) > 20 else "")

    evidence = f"{given} `fn` got: {listed(yours)}. It should get: {listed(right)}."
    fail(evidence, found[0] if len(found) == 1 else None)


@my_apply.case("every module is visited, children first and in order")
def children_first(answer: Answer, draw: Draw) -> None:
    _expect_visits(answer, _tree(draw), "Modules are shown by their dotted names.")


@my_apply.case("a module with no children is visited once")
def single_module(answer: Answer, draw: Draw) -> None:
    _expect_visits(answer, draw.module(small_linear(draw)), "The model is one linear layer.")


@my_apply.case("a shared module is visited each time that the walk reaches it")
def shared_module(answer: Answer, draw: Draw) -> None:
    shared = nn.Tanh()
    model = Block(a=Block(x=shared, y=_leaves(draw)), b=Block(x=nn.ReLU(), y=shared))
    _expect_visits(answer, model, "`a.x` and `b.y` are the same module.")
    inner = _leaves(draw)
    _expect_visits(answer, Block(a=Block(x=inner), b=Block(x=inner)), "`a.x` and `b.x` are the same container.")
    model = Block(a=shared, b=_leaves(draw), c=shared)
    _expect_visits(answer, model, "`a` and `c` are the same module, so `children()` gives it once.")


@my_apply.case("it returns the module, whatever fn returns")
def returns_the_module(answer: Answer, draw: Draw) -> None:
    expect_returns_model(answer, _tree(draw), lambda module: None)
    model = _tree(draw)
    before = dict(model.named_modules())
    expect_returns_model(answer, model, lambda module: nn.Identity())
    expect(dict(model.named_modules()) == before, "What `fn` returned was put into the model; it should be ignored.")


@my_apply.case("it does not call apply")
def by_hand(answer: Answer, draw: Draw) -> None:
    with calls_to_apply() as calls:
        answer(_tree(draw), lambda module: None)
    expect(not calls, "`apply` ran during your function.", USED_APPLY)
