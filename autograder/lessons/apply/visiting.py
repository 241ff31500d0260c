"""The walk that `apply` makes, written by hand."""

from collections import Counter

from torch import nn

from autograder.checking import Answer, Draw, Mistake, expect, expect_raises, expect_same_modes, fail, new_exercise
from autograder.checking.compare import describe
from autograder.checking.expectations import otherwise
from autograder.lessons.apply.mistakes import NAME_COMES_ALONG, PAIR_ERROR
from autograder.lessons.apply.parts import Block, small_linear
from autograder.lessons.apply.watching import calls_to_apply, expect_returns_model
from autograder.lessons.mistakes import EMPTY_CONTAINER_MISSED, ERROR_SWALLOWED, ROOT_MISSED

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
OTHER_ORDER = Mistake(
    "children-out-of-order",
    "Each module comes after its children, but the order is not that of `apply`.",
    "Finish the first child, with everything below it, before you start the second. A set, or sorting by name or by "
    "depth, loses that order.",
)
MODULES_MISSED = Mistake(
    "modules-missed",
    "Some modules never reach `fn`.",
    "Every child needs the whole walk, whatever its type, name or depth. Look for a test that skips a child, a "
    "`return` inside the loop, or a `map` or generator that nothing runs.",
)
HAS_MEMORY = Mistake(
    "walk-has-memory",
    "A module that the walk reaches twice is not visited both times.",
    "`apply` keeps no memory. At a shared container it goes through everything below that container again.",
)
NEVER_CALLED = Mistake(
    "fn-never-called",
    "No module reached `fn`.",
    "Call it as `fn(module)`. A function with `yield`, a `map` and a generator do nothing until something runs them.",
)
NOT_A_MODULE = Mistake(
    "fn-gets-no-module",
    "`fn` got something that is not a module of the model.",
    "`fn` must get the module itself, not a copy. `named_children()` gives pairs, `_modules` can hold `None`, and "
    "`_apply` works on tensors.",
)
RESULT_USED = Mistake(
    "fn-result-used",
    "What `fn` returns changes what your function does.",
    "`apply` ignores that result. It does not stop the walk, and it does not replace a module.",
)
EMPTY_SLOT = Mistake(
    "none-among-children",
    "Your walk took `None` for a module.",
    "After `model.part = None`, `_modules` holds `None` under that name. `children()` leaves it out.",
)
NOT_ITERABLE = Mistake(
    "children-not-listed",
    "Your code looped over something that is not a sequence of modules.",
    "Only some containers can be looped over. `children()`, with its brackets, works for every module.",
)
FN_NOT_PASSED = Mistake(
    "fn-not-passed-on",
    "A call in your walk leaves out `fn`.",
    "The walk of each child needs the same `fn`, so pass it on.",
)

my_apply = new_exercise(
    "my_apply",
    errors={
        NAME_COMES_ALONG: PAIR_ERROR,
        NOT_ITERABLE: r"^TypeError: '(method|[A-Z]\w*)' object is not iterable",
        ENDLESS: r"^RecursionError",
        EMPTY_SLOT: r"^AttributeError: 'NoneType' object has no attribute '(children|named_children|_modules)'",
        FN_NOT_PASSED: r"^TypeError: .* missing 1 required positional argument: 'fn'",
    },
    hints=[
        "Each child is a module too, and needs just the same treatment. A function may call itself.",
        "Loop over `children()`, not over `modules()`. Then decide whether `fn` comes before or after that loop.",
        "Ignore what `fn` returns. The result is the module that you were given.",
    ],
)


def _leaves(draw: Draw) -> nn.Sequential:
    return nn.Sequential(*(nn.Tanh() for _ in range(draw.integer(2, 3))))


def _tree(draw: Draw) -> nn.Module:
    # An empty Sequential counts as false, which `if child:` gets wrong.
    parts = [("a", Block(y=_leaves(draw), x=nn.Linear(1, 1))), ("b", nn.ReLU()), ("c", _leaves(draw))]
    return draw.module(Block(**dict(draw.shuffled([*parts, ("d", nn.Sequential())]))))


def _odd_tree(draw: Draw) -> nn.Module:
    """It is deep, and has a private name, a ModuleDict, a frozen layer with a child and an empty slot."""
    deep: nn.Module = nn.Linear(1, 1).requires_grad_(False)
    deep.norm = nn.Identity().eval()
    for _ in range(draw.integer(3, 4)):
        deep = nn.Sequential(deep)
    model = Block(_own=nn.Tanh(), table=nn.ModuleDict({"deep": deep}))
    model.add_module("gone", None)
    return draw.module(model)


def _mistake(model: nn.Module, yours: list[nn.Module], right: list[nn.Module]) -> Mistake | None:
    modules, children = list(model.modules()), list(model.children())
    missing, counts = set(right) - set(yours), Counter(yours)
    is_complete = not missing and counts == Counter(right) == Counter(modules)
    links = [(parent, child) for parent in modules for child in parent.children()] if is_complete else []
    parent_first = {yours.index(parent) < yours.index(child) for parent, child in links}
    # The first that fits is named, so the more exact signatures come first.
    signatures = {
        PARENTS_FIRST: yours == modules or parent_first == {True},
        SIBLINGS_REVERSED: yours == modules[::-1],
        OTHER_ORDER: parent_first == {False},
        ROOT_MISSED: missing == {model},
        ONE_LEVEL: yours in (children, [*children, model], [model, *children]),
        LEAVES_ONLY: missing and yours == [module for module in right if not list(module.children())],
        EMPTY_CONTAINER_MISSED: missing and all(isinstance(module, nn.Sequential) and not module for module in missing),
        MODULES_MISSED: missing,
        VISITS_REPEAT: counts - Counter(right),
        SHARED_ONCE: len(yours) == len(modules) < len(right),
        HAS_MEMORY: len(yours) < len(right),
    }
    return next((mistake for mistake, shown in signatures.items() if shown), None)


def _expect_visits(answer: Answer, model: nn.Module, given: str, result: object = None) -> None:
    """`fn` returns `result`."""
    names = {module: path or "model" for path, module in model.named_modules()}
    right: list[nn.Module] = []
    model.apply(right.append)
    yours: list[nn.Module] = []

    def fn(module: nn.Module) -> object:
        found = "a module from somewhere else" if isinstance(module, nn.Module) else describe(module)
        expect(
            isinstance(module, nn.Module) and module in names, f"`fn` got {found}.", None if result else NOT_A_MODULE
        )
        yours.append(module)
        return result

    answer(model, fn)
    if yours == right:
        return
    expect(yours, "Your code never called `fn`.", ROOT_MISSED if len(right) == 1 else NEVER_CALLED)

    def listed(modules: list[nn.Module]) -> str:
        return ", ".join(names[module] for module in modules[:20]) + (", …" if len(modules) > 20 else "")

    evidence = f"{given} `fn` got: {listed(yours)}. It should get: {listed(right)}."
    fail(evidence, _mistake(model, yours, right) if result is None else None)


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


@my_apply.case("it returns the module, and ignores what fn returns")
def returns_the_module(answer: Answer, draw: Draw) -> None:
    model, other = _odd_tree(draw), nn.Identity()
    with expect_same_modes(model):
        _expect_visits(answer, model, "The model is deep, and its child `gone` is None.")
    expect_returns_model(answer, nn.Sequential(), lambda module: None)
    model = Block(a=_leaves(draw), b=nn.ReLU())
    before = dict(model.named_modules())
    for result in (None, other):
        expect_returns_model(answer, model, lambda module, result=result: result)
    expect(dict(model.named_modules()) == before, "What `fn` returned was put into the model.", RESULT_USED)
    with otherwise(RESULT_USED):
        for returned in (False, True, other):
            _expect_visits(answer, model, f"`fn` returns {describe(returned)}.", returned)


@my_apply.case("an error in fn reaches the caller")
def error_gets_through(answer: Answer, draw: Draw) -> None:
    model = _leaves(draw)

    def fn(module: nn.Module) -> None:
        if module is model[0]:
            raise AttributeError("the check's `fn` fails on purpose")

    expect_raises(AttributeError, lambda: answer(model, fn), "with an `fn` that fails, your function", ERROR_SWALLOWED)


@my_apply.case("it does not call apply")
def by_hand(answer: Answer, draw: Draw) -> None:
    with calls_to_apply() as calls:
        answer(Block(a=_leaves(draw)), lambda module: None)
    expect(not calls, "`apply` ran during your function.", USED_APPLY)
