"""The loss of deep Q-learning."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from autograder.checking import (
    Answer,
    Draw,
    Mistake,
    expect,
    expect_close,
    expect_follows_device,
    matches,
    new_exercise,
)
from autograder.lessons.gather.mistakes import INDEX_ERRORS, ONLY_ALONE
from autograder.lessons.gather.picking import Probes, call, expect_backward, expect_picked, probing
from autograder.lessons.mistakes import ALL_PAIRS_LOSS, SUM_NOT_MEAN

DONE_IGNORED = Mistake(
    "done-ignored",
    "The target includes a future even where the game has ended.",
    "Where `done` is true there is no next state, so the target is the reward alone.",
)
DONE_INVERTED = Mistake(
    "done-inverted",
    "The future counts only where the game has ended.",
    "It should be the other way round. `~done` is true where the game goes on.",
)
LAST_REWARD_LOST = Mistake(
    "last-reward-lost",
    "Where the game has ended, your target is 0.",
    "The last reward still counts. Remove only the value of the next state.",
)
NO_DISCOUNT = Mistake(
    "no-discount",
    "Your target does not use `gamma`.",
    "Multiply the best value of the next state by `gamma` before you add the reward.",
)
POSITION_AS_VALUE = Mistake(
    "position-as-value",
    "Your target uses the number of the best action, not its value.",
    "`argmax` says where the largest value is. `amax` gives the value itself.",
)
BEST_NOT_TAKEN = Mistake(
    "best-not-taken",
    "Your prediction is the value of the best action, not of the action that was taken.",
    "The reward says something only about the action that was taken. The maximum belongs in the target.",
)
BATCH_MAXIMUM = Mistake(
    "batch-maximum",
    "You took one maximum over the whole of `next_q`.",
    "Each row has its own next state, so take the maximum along the action axis.",
)
ROWS_MIXED = ONLY_ALONE.because(
    "Each row has its own action and its own `done`. `q[:, actions]` pairs every row with all the actions, and an "
    "index of shape (1, B) reads only row 0. Print the shapes of the prediction and the target."
)
TARGET_LEARNS = Mistake(
    "target-not-detached",
    "A gradient flows into `next_q`.",
    "Then training also moves the target towards the prediction. Use `.detach()` or `torch.no_grad()` for it.",
)

q_loss = new_exercise(
    "q_loss",
    errors=INDEX_ERRORS,
    hints=[
        "Compute the prediction and the target separately, and print their shapes. Both should be (B,).",
        "`amax(dim=1)` gives each row's largest value; `max(dim=1)` gives a pair of values and positions. "
        "A bool tensor has no `1 - done`; its opposite is `~done`.",
        "The target is a constant, so cut it off from the graph before you compare the two.",
    ],
)


class _Batch(NamedTuple):
    q: Tensor
    actions: Tensor
    rewards: Tensor
    next_q: Tensor
    done: Tensor
    gamma: float

    def to(self, device: torch.device) -> "_Batch":
        return self._replace(**{name: getattr(self, name).to(device) for name in self._fields[:-1]})

    def rows(self) -> list["_Batch"]:
        columns = {name: getattr(self, name).split(1) for name in self._fields[:-1]}
        return [self._replace(**{name: column[row] for name, column in columns.items()}) for row in range(len(self.q))]

    def taken(self) -> Tensor:
        return torch.stack([self.q[row, action] for row, action in enumerate(self.actions.tolist())])

    def loss(self) -> Tensor:
        rows = zip(self.rewards.tolist(), self.next_q.tolist(), self.done.tolist(), strict=True)
        targets = [reward if done else reward + self.gamma * max(future) for reward, future, done in rows]
        return (self.taken() - self.q.new_tensor(targets)).square().mean()

    def broadcast_losses(self) -> list[Tensor]:
        """The loss for each way in which some of its four terms can be columns while the others are flat."""
        taken, rewards, best, going_on = self.taken(), self.rewards, self.next_q.amax(1), ~self.done
        # Rows and columns can swap without changing the mean, so `taken` is always a column.
        forms = list(itertools.product(*([term[:, None], term] for term in (rewards, best, going_on))))[1:]
        return [(taken[:, None] - r - self.gamma * b * g).square().mean() for r, b, g in forms]

    def wrong_losses(self) -> dict[Mistake, list[Tensor]]:
        return {
            ALL_PAIRS_LOSS: self.broadcast_losses(),
            DONE_IGNORED: [self._replace(done=torch.zeros_like(self.done)).loss()],
            DONE_INVERTED: [self._replace(done=~self.done).loss()],
            LAST_REWARD_LOST: [self._replace(rewards=self.rewards * ~self.done).loss()],
            NO_DISCOUNT: [self._replace(gamma=1.0).loss()],
            POSITION_AS_VALUE: [self._replace(next_q=self.next_q.argmax(1, keepdim=True)).loss()],
            BEST_NOT_TAKEN: [self._replace(actions=self.q.argmax(1)).loss()],
            BATCH_MAXIMUM: [self._replace(next_q=self.next_q.max().expand_as(self.next_q)).loss()],
            SUM_NOT_MEAN: [self.loss() * len(self.q)],
        }


def _batch(draw: Draw, done: list[bool], choices: int = 3) -> _Batch:
    rows = len(done)
    return _Batch(
        q=draw.uniform(rows, choices, low=-3, high=3),
        actions=draw.labels(rows, below=choices),
        rewards=draw.uniform(rows, low=-2, high=2),
        next_q=draw.uniform(rows, choices, low=-3, high=3),
        done=torch.tensor(draw.shuffled(done), device=draw.device),
        gamma=draw.number(0.5, 0.85),
    )


def _with_best_at(draw: Draw, values: Tensor, places: Tensor) -> Tensor:
    """Each row's largest value changes places with the one at `places`."""
    best, places = values.max(1, keepdim=True), places[:, None] % values.shape[1]
    return draw.laid_out(values.scatter(1, best.indices, values.gather(1, places)).scatter(1, places, best.values))


def _with_other_bests(draw: Draw, batch: _Batch) -> _Batch:
    """The action that was taken, the best one now and the best one in the next state are all different."""
    q, next_q = _with_best_at(draw, batch.q, batch.actions + 1), _with_best_at(draw, batch.next_q, batch.actions + 2)
    return batch._replace(q=q, next_q=next_q)


def _given(batch: _Batch) -> str:
    shown = (f"`{name}` is {getattr(batch, name).tolist()}" for name in batch._fields[:-1])
    return f"{', '.join(shown)} and `gamma` is {batch.gamma}."


def _in_whole_numbers(draw: Draw, done: list[bool], choices: int) -> _Batch:
    return _batch(draw, done, choices)._replace(
        q=draw.distinct(len(done), choices) - 100,  # Far from every target, so rounding does not matter.
        rewards=draw.integers(len(done), below=4) + 2.0,
        next_q=-draw.distinct(len(done), choices),
    )


# First, because a failure with no named mistake is then shown on numbers that can be checked by hand.
@q_loss.case("the batch may have one row, and the values may all be negative")
def small_batches(answer: Answer, draw: Draw) -> None:
    for done in [[False], [True], [True, False, False]]:
        batch = _with_other_bests(draw, _in_whole_numbers(draw, done, 4))
        expect_close(call(answer, **batch._asdict()), batch.loss(), "the loss", given=_given(batch))


@q_loss.case("it is the mean squared distance between each prediction and its own target")
def mean_squared_error(answer: Answer, draw: Draw) -> None:
    # A loss is one number, which can equal a mistake's by chance. So a mistake must fit both batches.
    first, second = (_with_other_bests(draw, _batch(draw, [True, True, False, False, False])) for _ in range(2))
    batches = [first, second._replace(done=~first.done)]
    results = [call(answer, **batch._asdict()) for batch in batches]
    if matches(results, [batch.loss() for batch in batches]):
        return
    wrong = [batch.wrong_losses() for batch in batches]
    fits = [
        mistake
        for mistake in wrong[0]
        if any(matches(results, pair) for pair in zip(*(one[mistake] for one in wrong), strict=True))
    ]
    alone = [one for batch in batches for one in batch.rows()]
    probes: Probes = {
        **{mistake: lambda: len(fits) == 1 for mistake in fits},
        ROWS_MIXED: lambda: all(matches(answer(*one), one.loss()) for one in alone),
    }
    with probing(probes):
        for result, batch in zip(results, batches, strict=True):
            expect_picked(result, batch.loss())


@q_loss.case("gamma may be 0 or 1, the best actions may tie, and there may be just one action")
def edges(answer: Answer, draw: Draw) -> None:
    batch = _in_whole_numbers(draw, [True, False, False], 4)
    for one in [
        batch._replace(gamma=0.0, actions=batch.actions % 3),  # The last action is never taken.
        batch._replace(gamma=1.0, next_q=draw.with_ties(batch.next_q), rewards=0 * batch.rewards),
        _in_whole_numbers(draw, [True, False, False], 1),
    ]:
        expect_close(call(answer, **one._asdict()), one.loss(), "the loss", given=_given(one))


@q_loss.case("the gradient flows back to q")
def q_gradient(answer: Answer, draw: Draw) -> None:
    batch = _batch(draw, [True, False, False, False])
    expect_backward(lambda q: answer(q, *batch[1:]), lambda q: batch._replace(q=q).loss(), batch.q, "`q`")


@q_loss.case("no gradient flows to next_q")
def target_is_constant(answer: Answer, draw: Draw) -> None:
    batch = _batch(draw, [True, False, False, False])
    q, next_q = batch.q.requires_grad_(), batch.next_q.requires_grad_()
    loss = call(answer, **batch._replace(q=q.clone(), next_q=next_q.clone())._asdict())
    if loss.requires_grad:
        (gradient,) = torch.autograd.grad(loss.sum(), next_q, allow_unused=True)
        expect(gradient is None or not gradient.any(), "`backward()` on your loss reaches `next_q`.", TARGET_LEARNS)


@q_loss.case("it works on the device of its inputs")
def loss_on_any_device(answer: Answer, draw: Draw) -> None:
    batch = _batch(draw, [True, False, False, False])
    expect_follows_device(lambda device: answer(*batch.to(device)))
