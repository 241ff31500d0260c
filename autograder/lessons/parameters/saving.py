"""A snapshot that later training cannot touch."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from autograder.checking import (
    Answer,
    Draw,
    Exercise,
    Mistake,
    expect,
    expect_close,
    expect_follows_device,
    expect_same_modes,
    expect_same_parameters,
    expect_type,
    expect_unchanged,
    matches,
)
from autograder.lessons import mistakes as shared
from autograder.lessons.parameters.models import block, chain, train_on, trained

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

snapshot = Exercise(
    "snapshot",
    errors={NOT_ALL_TENSORS: r"'(int|float|bool|list|dict|NoneType)' object has no attribute '(clone|detach|cpu)'"},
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


class _Run:
    """A model and its optimizer, one step into training."""

    def __init__(self, draw: Draw, adam: bool = True) -> None:
        self.model = trained(draw, chain(block=block(1, 2), flat=nn.Flatten(), head=nn.Linear(2, 3)))
        self.batch = draw.normal(4, 1, 2, 2), draw.normal(4, 3)
        parameters, rate = self.model.parameters(), draw.number(0.05, 0.2)
        self.optimizer: torch.optim.Optimizer = (
            torch.optim.Adam(parameters, rate) if adam else torch.optim.SGD(parameters, rate, 0.9)
        )
        self.train()

    def train(self) -> None:
        train_on(self.model, self.optimizer, self.batch)

    def take(self, answer: Answer) -> dict:
        """Calls the answer, and makes sure that the snapshot is right at this moment."""
        model, optimizer = _on_cpu(self.model.state_dict()), _on_cpu(self.optimizer.state_dict())
        parameters = _on_cpu(dict(self.model.named_parameters()))
        result = expect_type(answer(self.model, self.optimizer), dict)
        expect(next(self.model.parameters()).device == self.batch[0].device, _MOVED, MODEL_MOVED)
        expect_close(sorted(result, key=str), ["model", "optimizer"], "the list of the result's keys")
        once = parameters | _on_cpu(dict(self.model.named_buffers()))
        mistakes = {BUFFERS_MISSING: parameters, TIED_NAME_MISSING: once}
        expect_close(_on_cpu(result["model"]), model, '`result["model"]`', mistakes=mistakes)
        expect_close(_on_cpu(result["optimizer"]), optimizer, '`result["optimizer"]`')
        return result


def _expect_untouched(answer: Answer, draw: Draw, part: str, mistake: Mistake) -> None:
    run = _Run(draw)
    result = run.take(answer)
    before = _on_cpu(result[part])
    run.train()
    after = _on_cpu(result[part])
    given = "The snapshot was right when you took it. Then the check trained for one step."
    expect_close(after, before, f'`result["{part}"]`', mistakes={mistake: after}, tolerance=0, given=given)


@snapshot.case("it holds the whole state of the model and of the optimizer, each time that it is called")
def holds_everything(answer: Answer, draw: Draw) -> None:
    run = _Run(draw, adam=False)
    first = run.take(answer)
    run.train()
    expect(run.take(answer) is not first, "Two calls returned one dict, so the second overwrote the first.")


@snapshot.case("later training does not change the model's part")
def model_is_copied(answer: Answer, draw: Draw) -> None:
    _expect_untouched(answer, draw, "model", MODEL_ALIASED)


@snapshot.case("later training does not change the optimizer's part")
def optimizer_is_copied(answer: Answer, draw: Draw) -> None:
    _expect_untouched(answer, draw, "optimizer", OPTIMIZER_ALIASED)


@snapshot.case("it works for a model with tied weights, and for an optimizer that keeps lists and numbers")
def takes_anything(answer: Answer, draw: Draw) -> None:
    run = _Run(draw)
    run.model = model = draw.module(nn.Sequential(nn.Flatten(), nn.Linear(4, 3), nn.Linear(3, 3), nn.Linear(3, 3)))
    model[3].weight = model[2].weight
    model.register_buffer("offset", draw.normal(3))
    run.optimizer = optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=1)

    def loss() -> Tensor:
        optimizer.zero_grad()
        (value := mse_loss(model(run.batch[0]), run.batch[1])).backward()
        return value.detach()

    optimizer.step(loss)
    saved = run.take(answer)["optimizer"]
    before = _on_cpu(saved)
    # Whether a real step appends to these lists depends on the data.
    for state in optimizer.state.values():
        state["old_dirs"].append(state["d"])
    evidence = "The optimizer was `LBFGS`. When it added an item to a list in its state, your snapshot got it too."
    expect(matches(_on_cpu(saved), before, 0), evidence, OPTIMIZER_ALIASED)


@snapshot.case("the model stays on its device")
def does_not_move_the_model(answer: Answer, draw: Draw) -> None:
    model, moved = nn.Linear(2, draw.integer(2, 4)), []

    def call(device: torch.device) -> None:
        answer(model.to(device), torch.optim.SGD(model.parameters(), lr=0.1))
        moved.append(model.weight.device != device)

    expect_follows_device(call)
    expect(not any(moved), _MOVED, MODEL_MOVED)


@snapshot.case("the model and the optimizer stay as they were")
def leaves_them_alone(answer: Answer, draw: Draw) -> None:
    run = _Run(draw, adam=False)
    with (
        expect_unchanged(model=run.model, optimizer=run.optimizer),
        expect_same_modes(run.model),
        expect_same_parameters(run.model),
    ):
        run.take(answer)
