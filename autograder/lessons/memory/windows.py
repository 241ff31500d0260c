"""Truncated backpropagation through time. The model itself notices a wrong window or state."""

import copy
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from autograder.checking import (
    Answer,
    Draw,
    Mistake,
    expect,
    expect_close,
    expect_same_modes,
    expect_type,
    expect_unchanged,
    matches,
    new_exercise,
)
from autograder.checking.compare import describe
from autograder.lessons.awkward import optimizer_for
from autograder.lessons.memory.sweeps import SWEEP, Swept, saying
from autograder.lessons.mistakes import EARLIER_CALL_REMEMBERED, NOT_PYTHON_NUMBERS, RAN_AGAIN, RAN_IN_OTHER_MODE
from autograder.lessons.oracles import parameters_of, weights

State = Tensor | tuple[Tensor, ...] | None

STATE_NOT_DETACHED = Mistake(
    "state-not-detached",
    "The state still points to the graph of the window before.",
    "`backward()` then goes on into that window, whose graph is already freed. `detach()` returns a new tensor, so use "
    "its result, and do that for each part of a tuple.",
)
STATE_RESET = Mistake(
    "state-reset",
    "A later window starts without the state of the one before.",
    "The model then forgets everything at each cut. Keep the state's values, and drop only their graph.",
)
STATE_ALTERED = Mistake(
    "state-altered",
    "A window gets other values than the state that the window before returned.",
    "Pass on every part of the latest state, in the same order.",
)
STATE_FORM = Mistake(
    "state-has-other-form",
    "Your code takes one form of a state for the other.",
    "A tuple has no `detach`, and a loop over one tensor goes through its rows. Ask `torch.is_tensor` which you have: "
    "`len` cannot tell.",
)
CUT_ALONG_BATCH = Mistake(
    "windows-cut-along-batch",
    "You cut the batch into pieces, not the sequences.",
    "The positions are along axis 1. `split` and a plain slice work on axis 0, unless you say otherwise.",
)
END_LEFT_OUT = Mistake(
    "end-of-sequence-left-out",
    "The model never reads the end of the sequences.",
    "What is left after the full windows is one more window. A slice that runs past the end is just shorter.",
)
LOSSES_ARE_TENSORS = NOT_PYTHON_NUMBERS.because("`loss.item()` gives the number, with no graph behind it.")

train_truncated = new_exercise(
    "train_truncated",
    kind=Swept,
    errors={
        STATE_FORM: r"'tuple' object has no attribute '(detach_?|data|clone)'|not enough values to unpack .expected 2",
        Mistake(
            "first-state-detached",
            "Your code treats the first state as a tensor, but it is `None`.",
            "Detach the state after the model has returned it, or test for `None` first.",
        ): r"'NoneType' object (has no attribute '(detach_?|data)'|is not iterable)",
    },
    hints=[
        "`split` takes a size and a `dim`. Each pair of pieces gets an ordinary training step.",
        "Start with the state `None`, before the loop. After each window, replace the state with a detached one.",
        "A tuple has no `detach`. Test which form you have, and for a tuple build a new one from the detached parts.",
    ],
)


def _parts(state: object) -> list:
    return list(state) if isinstance(state, list | tuple) else [state]


class _Cell(nn.Module):
    """Its state has one tensor for each of `shapes`. Only the first window uses the parameter `start`."""

    def __init__(self, inputs: int, hidden: int, shapes: Sequence[tuple[int, ...]] = ((3,),)) -> None:
        super().__init__()
        self.weight, self.start = nn.Parameter(torch.randn(inputs, hidden) / 2), nn.Parameter(torch.rand(()))
        self.shapes = shapes

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        output = (x @ self.weight + (self.start if state is None else _parts(state)[-1].mean() - 2)).tanh()
        parts = tuple((output[0, -1, place] + 2).expand(shape) for place, shape in enumerate(self.shapes))
        return output, parts if len(parts) == 2 else parts[0]


_PAIR = partial(_Cell, shapes=[(2, 3), (2, 3)])


class _Recurrent(nn.Module):
    """While `windows` is set, each call must bring the next of them, and the state that the last call returned."""

    def __init__(self, kind: Callable[[int, int], nn.Module], inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.rnn, self.head = kind(inputs, hidden), nn.Linear(hidden, outputs)
        self.watch([])

    def watch(self, windows: list[Tensor]) -> None:
        self.windows, self.calls = windows, 0
        self.returned: list[Tensor] = []

    def forward(self, x: Tensor, state: State = None) -> tuple[Tensor, State]:
        if self.windows:
            expect(self.training, "The model ran in evaluation mode.", RAN_IN_OTHER_MODE)
            self._expect_window(expect_type(x, Tensor, "the model's input"))
            self._expect_state(state)
        output, state = self.rnn(x.float(), state)
        self.calls, self.returned = self.calls + 1, [part.detach().clone() for part in _parts(state)]
        return self.head(output), state

    def _expect_window(self, x: Tensor) -> None:
        again = self.calls and matches(x.cpu(), self.windows[self.calls - 1].cpu())
        expect(not again, f"The model ran twice on window {self.calls}.", RAN_AGAIN)
        expect(self.calls < len(self.windows), f"The model ran again after the last of {self.calls} windows.")
        whole, expected = torch.cat(self.windows, dim=1), self.windows[self.calls]
        mistakes = {CUT_ALONG_BATCH: whole[: expected.shape[1]]} if expected.shape[1] < len(whole) else {}
        expect_close(x.to(expected.device), expected, f"window {self.calls + 1} of `x`", mistakes=mistakes)

    def _expect_state(self, state: State) -> None:
        got = f"Window {self.calls + 1} got"
        if not self.calls:
            return expect(state is None, f"{got} {describe(state)} as its state, not None.", EARLIER_CALL_REMEMBERED)
        expect(state is not None, f"{got} None as its state.", STATE_RESET)
        parts, is_one = _parts(state), len(self.returned) == 1
        fits = (
            torch.is_tensor(state) == is_one and len(parts) == len(self.returned) and all(map(torch.is_tensor, parts))
        )
        returned = "one tensor" if is_one else "a tuple of two tensors"
        expect(fits, f"The model returned {returned} as its state. {got} {describe(state)}.", STATE_FORM)
        expect(all(part.grad_fn is None for part in parts), f"{got} a state that has a `grad_fn`.", STATE_NOT_DETACHED)
        expect(any(part.any() for part in parts), f"{got} a state of zeros.", STATE_RESET)
        expect(matches(parts, self.returned), f"{got} a state with other values.", STATE_ALTERED)


def _loss(output: Tensor, target: Tensor, scale: float) -> Tensor:
    shapes = f"`loss_fn` got the shapes {tuple(output.shape)} and {tuple(target.shape)}."
    expect(output.shape[:2] == target.shape[:2], shapes)
    expect(target.is_floating_point() == (target.dim() == 3), f"`loss_fn` got targets in {target.dtype}, unlike `y`.")
    return scale * F.softplus(output - 2 * (target if target.dim() == 3 else target[..., None])).mean()


def _by_hand(
    model: _Recurrent, optimizer: Optimizer, loss_fn: Callable, x: Tensor, y: Tensor, places: list[list[int]]
) -> list[float]:
    trained, state, losses = [weight for weight in parameters_of(optimizer) if weight.requires_grad], None, []
    for place in places:
        loss = loss_fn(model(x[:, place], state)[0], y[:, place])
        state = tuple(model.returned) if len(model.returned) == 2 else model.returned[0]
        for weight, gradient in zip(trained, torch.autograd.grad(loss, trained, allow_unused=True), strict=True):
            weight.grad = gradient
        optimizer.step()
        losses.append(loss.item())
    return losses


def _expect_training(
    answer: Answer, draw: Draw, kind: Callable[[int, int], nn.Module], length: int, window: int, *, calls: int = 1
) -> None:
    batch, (inputs, hidden, outputs) = draw.size(5, 7), draw.sizes(3, 2, 4)
    model = _Recurrent(kind, inputs, hidden, outputs)
    model.head.bias.requires_grad_(not draw.awkward)
    twin = draw.module(copy.deepcopy(model))
    model = draw.module(model)
    scale = 50 if kind is _PAIR else 1  # Large gradients, so that clipping shows.
    loss_fn = partial(_loss, scale=scale)
    optimizer, twins = (
        optimizer_for(draw, one.parameters(), 0.5 / scale, momentum=0.5, weight_decay=0.05) for one in (model, twin)
    )
    places = [[place for place in range(length) if place // window == n] for n in range((length - 1) // window + 1)]
    given = f"The length was {length}, and `window` was {window}."
    for call in range(calls):
        x, y, start = draw.normal(batch, length, inputs), draw.normal(batch, length, outputs), weights(model)
        if kind is _PAIR:  # Integers, and one target for each position, as with token ids.
            x, y = draw.integers(*x.shape, below=7) - 3, draw.integers(batch, length, below=3) - 1
        if call:
            given += " The model came with old gradients, also for the frozen `head.bias`."
            for weight in model.head.parameters():
                weight.grad = torch.ones_like(weight)
        expected = _by_hand(twin, twins, loss_fn, x, y, places)
        model.watch([x[:, place] for place in places])
        with expect_unchanged(x=x, y=y), expect_same_modes(model):
            losses = answer(model, optimizer, loss_fn, x, y, window)
        missing = f"{given} The model ran on {model.calls} of the {len(places)} windows."
        expect(model.calls == len(places), missing, END_LEFT_OUT if 0 < model.calls == len(places) - 1 else None)
        expect_close(weights(model), weights(twin), "the trained model", given=given, start=start)
        has_tensors = isinstance(losses, list) and any(map(torch.is_tensor, losses))
        expect(not has_tensors, "Your list holds tensors; it should hold Python floats.", LOSSES_ARE_TENSORS)
        expect_close(expect_type(losses, list), expected, given=given)


@train_truncated.case("each window gives one update, and the state goes on without its graph")
def one_tensor(answer: Answer, draw: Draw) -> None:
    _expect_training(answer, draw, _Cell, 6, 2)


@train_truncated.case("the state may be a tuple or one tensor, and a window may leave a parameter unused")
def two_tensors(answer: Answer, draw: Draw) -> None:
    _expect_training(answer, draw, _PAIR, 2, 1)
    _expect_training(answer, draw, partial(_Cell, shapes=[(2, 3)]), 2, 1)


@train_truncated.case("the last window may be shorter, and may be the only one")
def short_window(answer: Answer, draw: Draw) -> None:
    _expect_training(answer, draw, _Cell, 4, 3)
    _expect_training(answer, draw, _Cell, 1, 2)


@train_truncated.case("a second call starts with no state, and old gradients do not count")
def second_call(answer: Answer, draw: Draw) -> None:
    _expect_training(answer, draw, _Cell, 2, 2, calls=2)


class _Counter(nn.Module):
    """Its state counts the windows."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(-0.5))

    def forward(self, x: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        state = x.new_ones(()) if state is None else state + 1
        return x * state + self.weight, state


def _excess(output: Tensor, target: Tensor) -> Tensor:
    expect(output.shape == target.shape, f"`loss_fn` got the shapes {tuple(output.shape)} and {tuple(target.shape)}.")
    return (output - target).mean()


@train_truncated.case(SWEEP)
def any_windows(answer: Answer, draw: Draw) -> None:
    _expect_training(answer, draw, partial(nn.LSTM, batch_first=True), 3, 2)
    for shapes in (((1, 1, 1),), ((), (2, 1))):
        with saying(f"The tensors of the state had the shapes {shapes}."):
            _expect_training(answer, draw, partial(_Cell, shapes=shapes), 3, 2)
    pairs = [(length, window) for length in range(1, 8) for window in range(1, length + 2)]
    for length, window in [*pairs, (259, 2)]:
        model, x = draw.module(_Counter()), torch.ones(1, length, device=draw.device)
        losses = answer(model, SGD(model.parameters(), lr=2), _excess, x, 1 - x.cumsum(1), window)
        starts = range(0, length, window)
        # The targets give a window's middle position. Each window adds 1 to the state, and takes 2 from the weight.
        expected = [start + (min(window, length - start) - 1) / 2 + 0.5 - start // window for start in starts]
        given = f"There was one sequence of the length {length}, and `window` was {window}."
        expect_close(losses, expected, given=given)
