"""A snapshot that later training cannot touch."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from autograder.checking import (
    Answer,
    Draw,
    Mistake,
    expect,
    expect_close,
    expect_follows_device,
    expect_same_modes,
    expect_same_parameters,
    expect_type,
    expect_unchanged,
    matches,
    new_exercise,
    shares_memory,
)
from autograder.checking.compare import describe
from autograder.checking.expectations import otherwise
from autograder.lessons import mistakes as shared
from autograder.lessons.awkward import optimizer_for
from autograder.lessons.parameters.models import block, chain, expect_same_gradients, in_float64, train_on, trained

BUFFERS_MISSING = shared.BUFFERS_MISSING.because(
    "BatchNorm's running statistics are buffers. Without them, the restored model gives other outputs in "
    "evaluation mode. `state_dict()` has both."
)
MODEL_ALIASED = Mistake(
    "model-aliased",
    "Later training changed the model's part of your snapshot.",
    "The tensors in `state_dict()` share their memory with the model. `dict(...)`, `.copy()` and `.detach()` "
    "copy no values, and neither does `.cpu()` for a tensor that is already on the CPU.",
)
OPTIMIZER_ALIASED = Mistake(
    "optimizer-aliased",
    "Later training changed the optimizer's part of your snapshot.",
    "An optimizer's `state_dict()` has dicts inside dicts, and the inner ones are the optimizer's own. The copy "
    "must go all the way down.",
)
TIED_NAME_MISSING = Mistake(
    "tied-name-missing",
    "A tied weight is in your snapshot under only one of its names.",
    "`named_parameters()` gives a tied weight once. `state_dict()` has every name, and `load_state_dict` needs them.",
)
NOT_ALL_TENSORS = Mistake(
    "not-all-tensors",
    "You used a tensor method on something that is not a tensor.",
    "An optimizer's `state_dict()` also holds dicts, lists and numbers, and which ones depends on the optimizer. "
    "Use a way of copying that works for all of them.",
)
MODEL_MOVED = Mistake(
    "model-moved",
    "Your code moved the model to the CPU.",
    "On a tensor, `.cpu()` returns a result. On a module it works in place, so the caller's model moves.",
)
OPTIMIZER_INCOMPLETE = Mistake(
    "optimizer-incomplete",
    "Your snapshot lacks a part of the optimizer's `state_dict()`.",
    "To go on training, an optimizer needs its whole `state`, and the settings of all its `param_groups`.",
)
MODEL_INCOMPLETE = Mistake(
    "model-incomplete",
    "Your snapshot lacks a part of the model's `state_dict()`.",
    "`load_state_dict` needs every key, also those of frozen parameters and of BatchNorm's counter.",
)
NOT_A_STATE_DICT = Mistake(
    "not-a-state-dict",
    "A part of your snapshot is not a dict.",
    "`load_state_dict` takes the dict that a call to `state_dict()` gives, not a model, an optimizer or a method.",
)
SNAPSHOT_REUSED = shared.CALLS_INTERFERE.because(
    "A later call overwrites an earlier snapshot. Make new dicts in each call. A global variable or a "
    "default argument is made only once."
)
VALUES_CONVERTED = Mistake(
    "values-converted",
    "Your snapshot holds a tensor in another dtype.",
    "`.float()` and `.half()` lose digits, and turn a counter into a fraction. Copy each tensor as it is.",
)
OPTIMIZER_MOVED = Mistake(
    "optimizer-moved",
    "Your code moved the optimizer's own state to the CPU.",
    "The inner dicts of its `state_dict()` are the optimizer's own. Copy them before you assign to their keys.",
)

snapshot = new_exercise(
    "snapshot",
    errors={
        NOT_ALL_TENSORS: r"'(int|float|bool|str|list|tuple|dict|NoneType)' object has no attribute "
        r"'(clone|detach|cpu|to|data)'"
    },
    hints=[
        "Start from the two `state_dict()` results. They have the right contents, but not their own memory.",
        "The optimizer's tensors are nested inside other dicts, so copying the outer dict is not enough.",
        "The `copy` module has a function that copies every level, tensors included.",
    ],
)

_MOVED = "The model was on another device before the call."


def _on_cpu(thing: Any) -> Any:
    """A copy for comparing. A snapshot may keep its tensors on any device."""
    if isinstance(thing, Tensor):
        return thing.detach().to("cpu", copy=True)
    if isinstance(thing, Mapping):
        return {key: _on_cpu(value) for key, value in thing.items()}
    return [_on_cpu(item) for item in thing] if isinstance(thing, list | tuple) else thing


def _leaves(thing: Any, path: tuple = ()) -> dict[tuple, Any]:
    if not isinstance(thing, Mapping | list):
        return {path: thing}
    items = thing.items() if isinstance(thing, Mapping) else enumerate(thing)
    return {place: leaf for key, item in items for place, leaf in _leaves(item, (*path, key)).items()}


def _what_differs(yours: Any, right: Any, incomplete: Mistake) -> Mistake | None:
    mine, wanted = _leaves(yours), _leaves(right)
    if mine.keys() != wanted.keys():
        return incomplete if len(mine) < len(wanted) else None
    dtypes = ((getattr(mine[place], "dtype", None), getattr(leaf, "dtype", None)) for place, leaf in wanted.items())
    return VALUES_CONVERTED if any(one and other and one != other for one, other in dtypes) else None


class _Run:
    """A model and its optimizer, one step into training."""

    def __init__(self, draw: Draw, adam: bool = True) -> None:
        self.model = trained(draw, chain(block=block(1, 2), flat=nn.Flatten(), head=nn.Linear(2, 3)))
        self.batch = draw.normal(4, 1, 2, 2), draw.normal(4, 3)
        settings = {"kind": torch.optim.Adam} if adam else {"momentum": 0.9}
        self.optimizer = optimizer_for(draw, self.model.parameters(), draw.number(0.05, 0.2), **settings)
        self.train()

    def train(self) -> None:
        train_on(self.model, self.optimizer, self.batch)


def _take(answer: Answer, model: nn.Module, optimizer: torch.optim.Optimizer) -> dict:
    """Calls the answer, and makes sure that the snapshot is right at this moment."""
    right = _on_cpu({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    device = next(model.parameters()).device
    result = expect_type(answer(model, optimizer), dict)
    expect(next(model.parameters()).device == device, _MOVED, MODEL_MOVED)
    expect_close(sorted(result, key=str), list(right), "the list of the result's keys")
    for part, state in result.items():
        expect(isinstance(state, Mapping), f'`result["{part}"]` is {describe(state)}.', NOT_A_STATE_DICT)
    yours = _on_cpu(result)
    parameters = {name: right["model"].get(name) for name, _ in model.named_parameters()}
    once = parameters | {name: right["model"].get(name) for name, _ in model.named_buffers()}
    mistakes = {BUFFERS_MISSING: parameters, TIED_NAME_MISSING: once}
    for part, incomplete in (("model", MODEL_INCOMPLETE), ("optimizer", OPTIMIZER_INCOMPLETE)):
        with otherwise(partial(_what_differs, yours[part], right[part], incomplete)):
            expect_close(yours[part], right[part], f'`result["{part}"]`', mistakes=mistakes, tolerance=0)
    return result


def _expect_untouched(answer: Answer, draw: Draw, part: str, mistake: Mistake) -> None:
    run = _Run(draw)
    result = _take(answer, run.model, run.optimizer)
    before = _on_cpu(result[part])
    run.train()
    after = _on_cpu(result[part])
    given = "The snapshot was right when you took it. Then the check trained for one step."
    expect_close(after, before, f'`result["{part}"]`', mistakes={mistake: after}, tolerance=0, given=given)


@snapshot.case("it holds the whole state of the model and of the optimizer, each time that it is called")
def holds_everything(answer: Answer, draw: Draw) -> None:
    run = _Run(draw, adam=False)
    first = _take(answer, run.model, run.optimizer)
    before = _on_cpu(first)
    run.train()
    trained_on = _on_cpu(first)
    second = _take(answer, run.model, run.optimizer)
    expect(second is not first, "Two calls returned one dict.", SNAPSHOT_REUSED)
    if matches(trained_on, before, 0):
        expect(matches(_on_cpu(first), before, 0), "The second call changed the first one's result.", SNAPSHOT_REUSED)


@snapshot.case("later training does not change the model's part")
def model_is_copied(answer: Answer, draw: Draw) -> None:
    _expect_untouched(answer, draw, "model", MODEL_ALIASED)


@snapshot.case("later training does not change the optimizer's part")
def optimizer_is_copied(answer: Answer, draw: Draw) -> None:
    _expect_untouched(answer, draw, "optimizer", OPTIMIZER_ALIASED)


@snapshot.case("it works for a model with tied weights, and for an optimizer that keeps lists and numbers")
def takes_anything(answer: Answer, draw: Draw) -> None:
    a, b = draw.sizes(2, high=4)
    model = in_float64(draw, nn.Sequential(nn.Linear(a, b), nn.Linear(b, b, False), nn.Linear(b, b, False)))
    model[2].weight = model[1].weight
    model.get_parameter("0.bias").requires_grad = False
    model.register_buffer("offset", draw.normal(b, a, dtype=torch.float64))
    x = draw.normal(5, a, dtype=torch.float64)
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=1)

    def loss() -> Tensor:
        optimizer.zero_grad()
        (value := model(x).square().mean()).backward()
        return value.detach()

    optimizer.step(loss)
    # Whether a real step fills this list depends on the data.
    (state,) = optimizer.state.values()
    state["old_dirs"].append(state["d"].clone())
    result = _take(answer, model, optimizer)
    before = _on_cpu(result)
    state["old_dirs"][0].add_(1)
    state["old_dirs"].append(state["d"])
    evidence = (
        "The optimizer was `LBFGS`. When a list in its state and a tensor in that list changed, so did your snapshot."
    )
    expect(matches(_on_cpu(result["optimizer"]), before["optimizer"], 0), evidence, OPTIMIZER_ALIASED)
    for name, tensor in model.state_dict().items():
        shared = shares_memory(tensor, result["model"][name])
        expect(not shared, f"`{name}` in your snapshot shares its memory with the model.", MODEL_ALIASED)


@snapshot.case("the model stays on its device")
def does_not_move_the_model(answer: Answer, draw: Draw) -> None:
    model, moved = nn.Linear(2, draw.integer(2, 4)), {}

    def call(device: torch.device) -> None:
        optimizer = torch.optim.SGD(model.to(device).parameters(), lr=0.1, momentum=0.9)
        optimizer.state[model.bias]["momentum_buffer"] = torch.ones(model.out_features).to(device)
        answer(model, optimizer)
        moved["model"] = model.weight.device != device
        moved["optimizer"] = any(t.device != device for state in optimizer.state.values() for t in state.values())

    expect_follows_device(call)
    expect(not moved["model"], _MOVED, MODEL_MOVED)
    expect(not moved["optimizer"], "The momentum was on another device before the call.", OPTIMIZER_MOVED)


@snapshot.case("the model and the optimizer stay as they were, also before the first step")
def leaves_them_alone(answer: Answer, draw: Draw) -> None:
    run = _Run(draw, adam=False)
    run.model.get_submodule("block").eval()
    for optimizer in (run.optimizer, torch.optim.Adam(run.model.get_submodule("head").parameters())):
        with (
            expect_unchanged(model=run.model, optimizer=optimizer),
            expect_same_modes(run.model),
            expect_same_parameters(run.model),
            expect_same_gradients(run.model),
        ):
            _take(answer, run.model, optimizer)
