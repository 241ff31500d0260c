"""Activation checkpoints, with PyTorch's function and by hand. The oracle is the plain forward pass."""

import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from autograder.checking import (
    Answer,
    Draw,
    Mistake,
    expect,
    expect_close,
    expect_same_modes,
    expect_same_parameters,
    expect_type,
    expect_unchanged,
    fail,
    new_exercise,
)
from autograder.checking.mistakes import GRAPH_CUT, INPUT_CHANGED
from autograder.checking.verdict import CaseFailed
from autograder.lessons import mistakes as shared
from autograder.lessons.awkward import network
from autograder.lessons.memory.common import (
    FUNCTION_ERRORS,
    INPUT_FLAG_CHANGED,
    LEFT_OUT_OF_GRAPH,
    lacks_one,
    only_here,
    take_gradients,
    weighted_sum,
)
from autograder.lessons.memory.meter import Meter
from autograder.lessons.memory.sweeps import SWEEP, Swept, flip, saying
from autograder.lessons.mistakes import CALLS_INTERFERE

DROPOUT_DRAWN_AGAIN = Mistake(
    "dropout-drawn-again",
    "With dropout, the gradients do not belong to the forward pass that ran.",
    "The second run must drop the same values as the first. So it must start from the state that the generator had "
    "before that first run. `checkpoint` sees to that, unless you pass `preserve_rng_state=False`.",
)
OTHER_DROPOUT = Mistake(
    "forward-has-other-dropout",
    "With dropout, your result is not that of a plain forward pass from the same seed.",
    "Run each block once in the forward pass, in the mode that it has, and set no seed.",
)
GENERATOR_MOVED = shared.RANDOM_STATE_LOST.because(
    "The next step may then repeat old dropout masks. In `backward`, note the state first, and set it again after "
    "the second run. The forward pass moves the generator just as `block(x)` does."
)
ACTIVATIONS_KEPT = Mistake(
    "activations-kept",
    "Activations from inside a checkpoint stay in memory until the backward pass.",
    "Only the input should stay. The blocks must run inside the checkpoint, and nothing else may hold on to what "
    "they compute.",
)
LAST_GROUP_RERUN = Mistake(
    "last-group-recomputed",
    "The backward pass runs the last blocks again in place of the earlier ones.",
    "A function that is made in a loop reads the loop's variable when it is called, and by then the loop has ended. "
    "Give the group to `checkpoint` as an argument.",
)
BUILT_IN_CHECKPOINT = Mistake(
    "built-in-checkpoint-used",
    "Your code uses `torch.utils.checkpoint`.",
    "That is the right tool in real code. This exercise asks you to build it from a `Function`.",
)

run_checkpointed = new_exercise(
    "run_checkpointed",
    kind=Swept,
    hints=[
        "Write a helper that takes a group of blocks and a tensor, and runs the plain loop on them.",
        "Go through `blocks` in slices of `every`. A slice that runs past the end is just shorter.",
        "Give `checkpoint` the helper itself, not its result, and then the slice and the tensor as arguments. Do not "
        "forget `use_reentrant`.",
    ],
)
recompute = new_exercise(
    "recompute",
    kind=Swept,
    errors={
        **FUNCTION_ERRORS,
        Mistake(
            "recomputed-without-graph",
            "In `backward`, you ask for a gradient where autograd has recorded nothing.",
            "Run the block inside `torch.enable_grad()`, on a detached input that requires a gradient. Ask only for "
            "the gradients of parameters that are not frozen.",
        ): r"does not require grad",
        Mistake(
            "recomputed-unused-parameter",
            "Your `backward` fails when the block does not use one of its parameters.",
            "Pass `allow_unused=True` to `torch.autograd.grad`. It then gives `None`, which `backward` may return.",
        ): r"not have been used in the graph",
        Mistake(
            "recomputed-input-attached",
            "Your `backward` goes on into the graph that made `x`.",
            "Autograd will go there itself, with the gradient that you return. Detach `x` before the second run.",
        ): r"backward through the graph a second time",
    },
    hints=[
        "`forward` notes the generator's state, saves `x` and runs the block. Keep the block and the state on `ctx`.",
        "`backward` makes a detached `x` that requires a gradient, and runs the block on it under `enable_grad`. Set "
        "the old state before that run, and the current one again after it.",
        "Also give `apply` the parameters that train, as further arguments. Then the result needs a gradient even if "
        "`x` does not, and `backward` can return what `torch.autograd.grad` finds for `x` and for them.",
    ],
)


def _generator(device: torch.device) -> tuple[Callable[[], Tensor], Callable[[Tensor], None]]:
    """How to read and to set the state of the device's generator."""
    if device.type == "cpu":
        return torch.get_rng_state, torch.set_rng_state
    backend = torch.get_device_module(device)
    return lambda: backend.get_rng_state(device), lambda state: backend.set_rng_state(state, device)


@dataclass
class _Trial:
    """`run` uses the answer, and `plain` is what it must be like. Both use `model`."""

    model: nn.Module
    x: Tensor
    run: Callable[[Tensor], object]
    plain: Callable[[Tensor], Tensor]
    needs_gradient: bool = True
    passes: int = 1
    watches_generator: bool = False
    names_dropout: bool = True

    def _pass(self, forward: Callable[[Tensor], object], expected: Tensor | None = None) -> tuple[Tensor, dict, Tensor]:
        """The output, the gradients, and random numbers that were drawn after each direction."""
        leaf, drawn = self.x.detach().clone().requires_grad_(self.needs_gradient), []
        for _ in range(self.passes):
            # A computed input, with a graph of its own that can be used only once.
            x = leaf * torch.ones_like(leaf)
            with nullcontext() if expected is None else self._no_side_effects(x):
                output = expect_type(forward(x), Tensor)
                if expected is not None:
                    with self._naming_dropout(OTHER_DROPOUT):
                        expect_close(output, expected)
                    with self._naming_a_lost_gradient():
                        lost = GRAPH_CUT if self.needs_gradient else None
                        expect(output.requires_grad, "The result does not require a gradient.", lost)
                drawn.append(torch.rand(2, device=x.device))
                weighted_sum(output).backward()
                drawn.append(torch.rand(2, device=x.device))
            changed = f"`x.requires_grad` was {self.needs_gradient}, and now it is not."
            expect(x.requires_grad == self.needs_gradient, changed, INPUT_FLAG_CHANGED)
        return output, take_gradients(self.model, x=leaf), torch.stack(drawn)

    @contextmanager
    def _no_side_effects(self, x: Tensor) -> Iterator[None]:
        with expect_unchanged(x=x), expect_same_modes(self.model), expect_same_parameters(self.model):
            yield

    def _naming_dropout(self, mistake: Mistake) -> AbstractContextManager[None]:
        layers = [layer for layer in self.model.modules() if type(layer) is nn.Dropout and layer.p]

        def without_dropout() -> None:
            for layer in layers:
                layer.p = 0.0
            self.check()

        return only_here(mistake, without_dropout) if layers and self.names_dropout else nullcontext()

    def _naming_a_lost_gradient(self) -> AbstractContextManager[None]:
        if self.needs_gradient:
            return nullcontext()
        return only_here(LEFT_OUT_OF_GRAPH, replace(self, needs_gradient=True).check)

    def check(self) -> None:
        read, put = _generator(self.x.device)
        state = read()
        self.model.zero_grad()
        output, expected, numbers = self._pass(self.plain)
        put(state)
        _, gradients, drawn = self._pass(self.run, output.detach())
        is_lost = lacks_one(gradients, expected)
        with self._naming_a_lost_gradient() if is_lost else self._naming_dropout(DROPOUT_DRAWN_AGAIN):
            expect_close(gradients, expected, "the gradients")
        if self.watches_generator:
            for when, mine, right in zip(("the forward pass", "`backward()`"), drawn, numbers, strict=False):
                evidence = f"After {when}, `torch.rand` gives other numbers than it does with `block(x)`."
                expect(torch.equal(mine, right), evidence, GENERATOR_MOVED)


def _only_dropout_trains(trial: _Trial) -> _Trial:
    """A module's own mode then does not say whether it draws random numbers."""
    for layer in trial.model.modules():
        layer.training = isinstance(layer, nn.Dropout)
    return trial


class _Block(nn.Module):
    """Notes its number in `log` each time that it starts."""

    def __init__(self, width: int, hidden: int, dropout: float, number: int, log: list[int]) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(width, hidden), nn.Dropout(dropout), nn.Tanh(), nn.Linear(hidden, width))
        self.number, self.log = number, log

    def forward(self, x: Tensor, allowed: Tensor) -> Tensor:
        self.log.append(self.number)
        return x + self.mlp(x) * allowed


def _stack(
    answer: Answer, draw: Draw, count: int, every: int, *, dropout: float = 0.0, hidden: int = 7
) -> tuple[_Trial, list[int]]:
    log: list[int] = []
    x = draw.normal(*draw.sizes(2, 3, 6))
    allowed = draw.distinct(*x.shape) % 4 > 0
    blocks = draw.module(nn.ModuleList(_Block(x.shape[1], hidden, dropout, number, log) for number in range(count)))

    def plain(x: Tensor) -> Tensor:
        for block in blocks:
            x = block(x, allowed)
        return x

    def run(x: Tensor) -> object:
        log.clear()
        given, before = list(blocks) if len(blocks) % 2 else blocks, list(blocks)
        output = answer(given, x, allowed, every)
        expect(list(given) == before, "`blocks` has changed.", INPUT_CHANGED.because("Take slices, and pop nothing."))
        return output

    return _Trial(blocks, x, run, plain), log


@contextmanager
def _naming_late_binding(log: list[int], count: int) -> Iterator[None]:
    try:
        yield
    except (CaseFailed, RuntimeError):
        again = log[count:]
        if log[:count] == list(range(count)) and again.count(count - 1) > 1 and 0 not in again:
            fail(f"The backward pass ran the blocks {again}, and never block 0.", LAST_GROUP_RERUN)
        raise


def _groups_backwards(count: int, every: int) -> Sequence[int]:
    return sorted(range(count), key=lambda number: -(number // every))


@run_checkpointed.case("the result and the gradients are those of the plain loop")
def like_the_loop(answer: Answer, draw: Draw) -> None:
    trial, log = _stack(answer, draw, 4, 2)
    with _naming_late_binding(log, 4):
        trial.check()


@run_checkpointed.case("each group of `every` blocks runs again as one, also a last, shorter group")
def groups(answer: Answer, draw: Draw) -> None:
    orders, expected = {}, {}
    for count, every, needs_gradient, frozen in [
        (5, 3, True, False),
        (6, 2, True, True),
        (2, 1, False, False),
        (1, 3, True, False),
    ]:
        trial, log = _stack(answer, draw, count, every, hidden=2)
        trial.model.train(count > 1).requires_grad_(not frozen)
        given = f"len(blocks)={count}, {every=}, x.requires_grad={needs_gradient}, training={count > 1}, {frozen=}"
        output = expect_type(trial.run(trial.x.requires_grad_(needs_gradient)), Tensor)
        expect_close(log, list(range(count)), "the order of the blocks in the forward pass", given=f"With `{given}`:")
        expect(output.requires_grad, f"With `{given}`, the result needs no gradient.")
        output.sum().backward()
        orders[given], expected[given] = log[count:], _groups_backwards(count, every)
    # All at once: different ways to group the blocks can agree on one of them.
    expect_close(orders, expected, "the order of the blocks in the backward pass")


@run_checkpointed.case("a block may come several times")
def shared_block(answer: Answer, draw: Draw) -> None:
    trial, _ = _stack(answer, draw, 2, 2, hidden=2)
    trial.model.add_module("2", trial.model.get_submodule("0"))
    trial.check()


@run_checkpointed.case("only the input of each group is kept")
def keeps_the_inputs(answer: Answer, draw: Draw) -> None:
    trial, _ = _stack(answer, draw, 6, 3, hidden=32)
    with Meter(only_floats=True) as meter:
        output = expect_type(trial.run(trial.x.requires_grad_()), Tensor)
        kept = meter.kept()
    # The second group's input, the result, and room for a copy of `x`.
    limit = 3 * trial.x.nbytes
    evidence = f"With two groups, {kept} bytes of new tensors stay after the call. `x` has {trial.x.nbytes} bytes."
    expect(kept <= limit, evidence)
    expect_close(output, trial.plain(trial.x))


@run_checkpointed.case("the gradients are right with dropout")
def with_dropout(answer: Answer, draw: Draw) -> None:
    _only_dropout_trains(_stack(answer, draw, 3, 2, dropout=0.4)[0]).check()


@run_checkpointed.case("the parameters get gradients when `x` needs none, and frozen ones do not")
def after_a_frozen_embedding(answer: Answer, draw: Draw) -> None:
    trial, _ = _stack(answer, draw, 4, 2, dropout=0.4)
    trial.model.get_submodule("0").requires_grad_(False)
    trial.model.get_parameter("2.mlp.0.bias").requires_grad_(False)
    replace(trial, needs_gradient=False).check()


class _Scale(nn.Module):
    """The cheapest block that saves a tensor, and can have dropout."""

    def __init__(self, like: Tensor, number: int, log: list[int], *, drops: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.rand((), dtype=like.dtype, device=like.device) + 0.5)
        self.number, self.log, self.drops = number, log, drops

    def forward(self, x: Tensor, allowed: Tensor | None = None) -> Tensor:
        self.log.append(self.number)
        x = x if allowed is None else x * allowed
        return (F.dropout(x, 0.2, self.drops) + self.weight).sin()


def _small_input(draw: Draw, *shape: int) -> Tensor:
    """Contiguous, because dropout on an answer's contiguous copy would otherwise drop other values."""
    return draw.normal(*shape, dtype=draw.choice([torch.float32, torch.float64])).contiguous()


def _expect_groups(answer: Answer, draw: Draw, count: int, every: int) -> None:
    x, log = _small_input(draw, 2, 3), list[int]()
    allowed = x > -1
    kinds = [_Scale(x, number, log, drops=flip(draw)).requires_grad_(flip(draw)) for number in range(min(count, 7))]
    blocks = kinds if count == len(kinds) and draw.integer(0, 2) else [draw.choice(kinds) for _ in range(count)]
    trains = [block.weight.requires_grad for block in blocks]
    x.requires_grad_(flip(draw) or not any(trains))
    model, numbers = nn.ModuleList(blocks).train(flip(draw)), [block.number for block in blocks]
    read, put = _generator(x.device)
    state, expected = read(), x
    for block in blocks:
        expected = block(expected, allowed)
    expected.sum().backward()
    right = take_gradients(model, x=x)
    put(state)
    log.clear()
    with saying(f"With `len(blocks)={count}, {every=}, {x.requires_grad=}`, and some blocks frozen or repeated:"):
        output = expect_type(answer(draw.choice([blocks, model]), x, allowed, every), Tensor)
        expect_close(log, numbers, "the order of the blocks in the forward pass")
        expect_close(output, expected.detach())
        expect(output.requires_grad, "The result does not require a gradient.")
        output.sum().backward()
        expect_close(take_gradients(model, x=x), right, "the gradients")
        # The first groups need not run again, if nothing in them or before them needs a gradient.
        needed = count - (0 if x.requires_grad else trains.index(True) // every * every)
        again, order = log[count:], [numbers[place] for place in _groups_backwards(count, every)]
        ran = f"The forward pass ran the blocks {numbers}. The backward pass ran {again}; it should run {order}."
        expect(again == order[: max(needed, len(again))], ran)


@run_checkpointed.case(SWEEP)
def any_groups(answer: Answer, draw: Draw) -> None:
    for count in range(1, 8):
        for every in range(1, count + 2):
            _expect_groups(answer, draw, count, every)
    _expect_groups(answer, draw, 70, 33)


def _refuse_the_built_in(*_: object) -> None:
    for frame, _line in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            fail("The block was called by `torch.utils.checkpoint`.", BUILT_IN_CHECKPOINT)


def _one_block(answer: Answer, draw: Draw, *, dropout: float = 0.0, hidden: int = 7) -> _Trial:
    x = draw.normal(draw.size(3, 6), draw.size())
    layers = nn.Linear(x.shape[1], hidden), nn.Dropout(dropout), nn.Tanh(), nn.Linear(hidden, x.shape[1])
    block = draw.module(nn.Sequential(*layers))
    block[0].register_forward_pre_hook(_refuse_the_built_in)
    return _Trial(block, x, lambda x: answer(block, x), block, watches_generator=True)


@recompute.case("the result and the gradients are those of `block(x)`")
def like_the_block(answer: Answer, draw: Draw) -> None:
    _one_block(answer, draw).check()


@recompute.case("the block's activations are not kept")
def keeps_no_activation(answer: Answer, draw: Draw) -> None:
    for needs_gradient, trains in [(True, True), (False, True), (True, False)]:
        trial = _one_block(answer, draw, hidden=128)
        trial.model.train(trains).requires_grad_(trains)
        with Meter(only_floats=True) as meter:
            output = expect_type(trial.run(trial.x.requires_grad_(needs_gradient)), Tensor)
            kept = meter.kept()
        expect_close(output, trial.plain(trial.x))
        evidence = f"After the call, {kept} bytes of new tensors are alive. The result has {output.nbytes} bytes."
        expect(kept < 4 * 128 * len(trial.x), evidence, ACTIVATIONS_KEPT)


@recompute.case("with dropout, the gradients and the generator are as after a plain pass")
def repeats_the_dropout(answer: Answer, draw: Draw) -> None:
    _one_block(answer, draw, dropout=0.4).check()


@recompute.case("the parameters get gradients when `x` needs none")
def input_needs_none(answer: Answer, draw: Draw) -> None:
    replace(_only_dropout_trains(_one_block(answer, draw, dropout=0.4)), needs_gradient=False).check()


@recompute.case("gradients add up, and frozen and unused parameters keep None")
def any_block(answer: Answer, draw: Draw) -> None:
    x = draw.normal(*draw.sizes(3))
    block = network(draw, x.shape[-1], draw.size(), without=["batch_norm"])
    trial = _Trial(block, x, lambda x: answer(block, x), block, passes=2)
    trial.check()
    block.requires_grad_(False)
    replace(trial, passes=1).check()


@recompute.case("several calls share one backward pass")
def several_calls(answer: Answer, draw: Draw) -> None:
    trial = _one_block(answer, draw, dropout=0.4)
    first, width = trial.model, trial.x.shape[1]
    other = draw.module(nn.Sequential(nn.Linear(width, width), nn.Dropout(0.2)))

    def run(x: Tensor) -> Tensor:
        for block in (first, other, first):
            x = expect_type(answer(block, x), Tensor)
        return x

    together = nn.Sequential(first, other, first)
    shared = CALLS_INTERFERE.because(
        "One call is right. Each call must keep its own block and state, on its `ctx`. Its second run needs a detached "
        "`x`, or the inner backward pass goes on into the call before."
    )

    def one_call_for_each_pass() -> None:
        trial.check()
        replace(_one_block(answer, draw), passes=2).check()

    with only_here(shared, one_call_for_each_pass):
        replace(trial, model=together, run=run, plain=together, names_dropout=False).check()


def _two_branches(call: Callable[[Tensor], object], x: Tensor) -> Tensor:
    return expect_type(call(x), Tensor) * expect_type(call(x), Tensor)


def _many_times(call: Callable[[Tensor], object], x: Tensor) -> Tensor:
    return torch.stack([expect_type(call(x), Tensor) for _ in range(40)])


@recompute.case(SWEEP)
def any_small_block(answer: Answer, draw: Draw) -> None:
    for needs_gradient, *trains in product([True, False], repeat=3):
        if not needs_gradient and not any(trains):
            continue
        for tied in (False, True)[: 1 + (trains[0] == trains[1])]:
            x = _small_input(draw, *draw.choice([(), (5,), (2, 1, 3)]))
            first, second = (_Scale(x, 0, [], drops=flip(draw)).requires_grad_(flag) for flag in trains)
            second.weight = first.weight if tied else second.weight
            block = nn.Sequential(first, second).train(flip(draw))
            block.spare = nn.Parameter(x.clone(), requires_grad=flip(draw))
            run, plain = partial(_two_branches, partial(answer, block)), partial(_two_branches, block)
            given = f"`x` has the shape {tuple(x.shape)}, in {x.dtype}, and `x.requires_grad` is {needs_gradient}."
            with saying(f"{given} Two calls get it. The two layers train: {trains}. They share a weight: {tied}."):
                _Trial(block, x, run, plain, needs_gradient).check()
    x = _small_input(draw, 2, 3)
    for layer in (nn.Tanh(), nn.Dropout(0.3), nn.Flatten(0), _Scale(x, 0, [], drops=True)):
        with saying(f"The block is one small layer, of the type `{type(layer).__name__}`."):
            _Trial(layer, x, partial(answer, layer), layer, watches_generator=True, names_dropout=False).check()
    with saying("40 calls came before one `backward()`."):
        _Trial(layer, x, partial(_many_times, partial(answer, layer)), partial(_many_times, layer)).check()
