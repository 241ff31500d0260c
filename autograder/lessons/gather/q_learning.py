"""The loss of deep Q-learning."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from autograder.checking import (
    Answer,
    Draw,
    Exercise,
    Mistake,
    OneOf,
    expect,
    expect_close,
    expect_follows_device,
    expect_gradient,
    expect_type,
)
from autograder.lessons import mistakes as shared
from autograder.lessons.gather.mistakes import INDEX_ERRORS
from autograder.lessons.gather.picking import call

ALL_PAIRS_LOSS = shared.ALL_PAIRS_LOSS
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
SUM_NOT_MEAN = shared.SUM_NOT_MEAN
TARGET_LEARNS = Mistake(
    "target-not-detached",
    "A gradient flows into `next_q`.",
    "Then training also moves the target towards the prediction. Use `.detach()` or `torch.no_grad()` for it.",
)

q_loss = Exercise(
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
        actions=draw.integers(rows, below=choices),
        rewards=draw.uniform(rows, low=-2, high=2),
        next_q=draw.uniform(rows, choices, low=-3, high=3),
        done=torch.tensor(draw.shuffled(done), device=draw.device),
        gamma=draw.number(0.5, 0.85),
    )


def _telling_batch(draw: Draw) -> tuple[_Batch, dict[Mistake, list[Tensor]]]:
    """A loss is one number, so draws until each mistake's is clearly unlike the right one and the others'."""
    while True:
        batch = _batch(draw, [True, True, False, False, False])
        wrong = batch.wrong_losses()
        groups = [[loss.item() for loss in group] for group in [[batch.loss()], *wrong.values()]]
        pairs = (pair for two in itertools.combinations(groups, 2) for pair in itertools.product(*two))
        if all(abs(first - second) > 0.003 * max(first, second) for first, second in pairs):
            return batch, wrong


# First, because a failure with no named mistake is then shown on numbers that can be checked by hand.
@q_loss.case("the batch may have one row, and the values may all be negative")
def small_batches(answer: Answer, draw: Draw) -> None:
    for done in [[False], [True], [True, False, False]]:
        batch = _batch(draw, done, choices=4)._replace(
            q=draw.distinct(len(done), 4) - 100,  # Far from every target, so rounding does not matter.
            rewards=draw.integers(len(done), below=4) + 1.0,
            next_q=-draw.distinct(len(done), 4),
        )
        inputs = batch._asdict()
        shown = (f"`{name}` is {value.tolist()}" for name, value in inputs.items() if name != "gamma")
        given = f"{', '.join(shown)} and `gamma` is {batch.gamma}."
        expect_close(call(answer, **inputs), batch.loss(), "the loss", given=given)


@q_loss.case("it is the mean squared distance between each prediction and its own target")
def mean_squared_error(answer: Answer, draw: Draw) -> None:
    batch, wrong = _telling_batch(draw)
    mistakes = {mistake: OneOf(*losses) for mistake, losses in wrong.items()}
    expect_close(call(answer, **batch._asdict()), batch.loss(), "the loss", mistakes=mistakes)


@q_loss.case("the gradient flows back to q")
def q_gradient(answer: Answer, draw: Draw) -> None:
    batch = _batch(draw, [True, False, False, False])
    expect_gradient(lambda q: answer(q, *batch[1:]), lambda q: batch._replace(q=q).loss(), batch.q, "`q`")


@q_loss.case("no gradient flows to next_q")
def target_is_constant(answer: Answer, draw: Draw) -> None:
    batch = _batch(draw, [True, False, False, False])
    q, next_q = batch.q.requires_grad_(), batch.next_q.requires_grad_()
    loss = expect_type(answer(*batch._replace(q=q.clone(), next_q=next_q.clone())), Tensor)
    if loss.requires_grad:
        (gradient,) = torch.autograd.grad(loss.sum(), next_q, allow_unused=True)
        expect(gradient is None or not gradient.any(), "`backward()` on your loss reaches `next_q`.", TARGET_LEARNS)


@q_loss.case("it works on the device of its inputs")
def loss_on_any_device(answer: Answer, draw: Draw) -> None:
    batch = _batch(draw, [True, False, False, False])
    expect_follows_device(lambda device: answer(*batch.to(device)))
