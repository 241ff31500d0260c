"""Two models and two optimizers that share one graph."""

import copy
from functools import partial

from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.optim import SGD

from autograder.checking import Answer, Draw, Exercise, Mistake, OneOf
from autograder.lessons import mistakes as shared
from autograder.lessons.oracles import added, update, weights
from autograder.lessons.zero_grad.mistakes import GRAPH_ERRORS, STALE_GRADIENTS
from autograder.lessons.zero_grad.training import Weights, expect_a_real_step, expect_weights, gradients

GENERATOR_LOSS_LEAKS = Mistake(
    "generator-loss-leaks",
    "The generator's loss leaked into the discriminator's update.",
    "`g_loss.backward()` passes through the discriminator and leaves gradients there too. Clear them before "
    "the discriminator's next `backward()`.",
)
DISCRIMINATOR_LOSS_LEAKS = Mistake(
    "discriminator-loss-leaks",
    "The discriminator's loss leaked into the generator's update.",
    "Unless the fakes are detached, `d_loss.backward()` reaches the generator too. Detach them there, or "
    "clear the generator after it.",
)
GENERATOR_CUT_OFF = Mistake(
    "generator-cut-off",
    "No gradient reaches the generator.",
    "Its gradient has to flow back through the fakes. Fakes that are detached, or made under "
    "`torch.no_grad()`, are right for the discriminator's loss only. And `g_loss.backward()` must come before "
    "the generator's step.",
)
OLD_SCORES = shared.OLD_SCORES

gan_step = Exercise(
    "gan_step",
    errors={OLD_SCORES: "modified by an inplace operation", **GRAPH_ERRORS},
    hints=[
        "Write two ordinary training steps, one after the other. Each has its own clearing, loss, `backward()` "
        "and `step()`.",
        "Each `backward()` can leave gradients in the other model. If you clear a model just before its own "
        "`backward()`, those do no harm.",
        "Score `fake.detach()` for the discriminator's loss. For the generator's loss, score `fake` itself, "
        "with a new call of the discriminator.",
    ],
)


class _Game:
    def __init__(self, draw: Draw, rounds: int) -> None:
        self.generator = draw.module(nn.Linear(2, 3))
        self.discriminator = draw.module(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)))
        self.rounds = [(draw.normal(5, 3) + 1, draw.normal(5, 2)) for _ in range(rounds)]

    def start(self) -> tuple[nn.Module, nn.Module, SGD, SGD]:
        g, d = copy.deepcopy((self.generator, self.discriminator))
        return g, d, SGD(g.parameters(), lr=0.8), SGD(d.parameters(), lr=0.5)


def _both(generator: nn.Module, discriminator: nn.Module) -> Weights:
    return weights(nn.ModuleDict({"discriminator": discriminator, "generator": generator}))


def _oracle(game: _Game, *slips: str) -> Weights:
    g, d, g_optimizer, d_optimizer = game.start()
    g_total: list[Tensor] = []
    d_total: list[Tensor] = []
    for real, noise in game.rounds:
        d_loss = softplus(-d(real)).mean() + softplus(d(g(noise))).mean()
        d_total = added(d_total, gradients(d_loss, d.parameters()))
        if "d leaks" in slips:
            g_total = added(g_total, gradients(d_loss, g.parameters()))
        judge = copy.deepcopy(d) if "old scores" in slips else d
        if "steps last" in slips:
            d_total = added(d_total, gradients(softplus(-d(g(noise))).mean(), d.parameters()))
        update(d_optimizer, d_total)
        d_total = d_total if "d stale" in slips else []

        g_loss = softplus(-judge(g(noise))).mean()
        g_total = added(g_total, gradients(g_loss, g.parameters()))
        if "g leaks" in slips:
            d_total = added(d_total, gradients(g_loss, judge.parameters()))
        update(g_optimizer, g_total)
        g_total = g_total if "g stale" in slips else []
    return _both(g, d)


def _expect_rounds(answer: Answer, draw: Draw, rounds: int, what: str) -> None:
    game = _Game(draw, rounds)
    g, d, g_optimizer, d_optimizer = game.start()
    with (
        expect_a_real_step(g_optimizer, "g_optimizer", no_gradient=GENERATOR_CUT_OFF),
        expect_a_real_step(d_optimizer, "d_optimizer"),
    ):
        for real, noise in game.rounds:
            answer(g, d, g_optimizer, d_optimizer, real.clone(), noise.clone())
    oracle = partial(_oracle, game)
    stale = [("g stale",), ("d stale", "g leaks"), ("g stale", "d stale", "g leaks")]
    expect_weights(
        _both(g, d),
        oracle(),
        what,
        mistakes={
            GENERATOR_LOSS_LEAKS: partial(oracle, "g leaks"),
            DISCRIMINATOR_LOSS_LEAKS: partial(oracle, "d leaks"),
            OLD_SCORES: OneOf(partial(oracle, "old scores"), partial(oracle, "old scores", "steps last")),
            STALE_GRADIENTS: OneOf(*(partial(oracle, *slips) for slips in stale)),
        },
    )


@gan_step.case("one call updates the discriminator and then the generator, each on its own loss")
def one_round(answer: Answer, draw: Draw) -> None:
    _expect_rounds(answer, draw, 1, "the models after one call")


@gan_step.case("later calls use no gradient from an earlier one")
def later_rounds(answer: Answer, draw: Draw) -> None:
    _expect_rounds(answer, draw, 3, "the models after three calls")
