"""Two models that take turns, each with its own optimizer."""

from functools import partial

from torch import Tensor
from torch.nn.functional import softplus

from autograder.checking import Answer, Draw, Mistake, expect, expect_close, matches
from autograder.lessons.gradient_tape.exercise import TapeExercise
from autograder.lessons.gradient_tape.mistakes import NO_UPDATE
from autograder.lessons.gradient_tape.networks import (
    TwoLayers,
    Weights,
    expect_mode,
    far_apart,
    normal,
    sgd,
    to_tf,
    weights_of,
)
from autograder.tensorflow_setup import keras

ONE_OPTIMIZER = Mistake(
    "optimizer-shared",
    "An optimizer was given variables that are not its own.",
    "A Keras optimizer belongs to the variables of its first update. Use `d_optimizer` for the discriminator's "
    "variables only, and `g_optimizer` for the generator's only.",
)
OPTIMIZERS_SWAPPED = Mistake(
    "optimizers-swapped",
    "Each model was updated by the other one's optimizer.",
    "The two have different learning rates. `d_optimizer` is the discriminator's.",
)
LEFT_FROZEN = Mistake(
    "left-frozen",
    "A model is still frozen when it should train.",
    "With `trainable = False`, its `trainable_variables` is empty. You need no freezing: a step "
    "changes only the variables that you hand to the optimizer.",
)
OLD_SCORES = Mistake(
    "old-scores",
    "The generator's loss uses scores from before the discriminator's update.",
    "A tape remembers the old weights, and gives no error. Score the fakes again after that update, on a new tape.",
)
GENERATOR_FIRST = Mistake(
    "generator-first",
    "The generator was updated before the discriminator.",
    "The discriminator then learnt from the fakes of the new generator. Update the discriminator first.",
)

gan_step = TapeExercise(
    "gan_step",
    errors={ONE_OPTIMIZER: "Unknown variable"},
    hints=[
        "Write two ordinary training steps, one after the other. Each has its own tape, loss, variables and optimizer.",
        "You need neither `trainable = False` nor `tf.stop_gradient`. Ask each tape only for one model's variables.",
        "The second tape must record the generator's call too, so make the fakes again inside it.",
    ],
)


class _Game:
    def __init__(self, draw: Draw) -> None:
        self.generator, self.discriminator = TwoLayers(draw, 2, 3, "g_"), TwoLayers(draw, 3, 1, "d_")
        self.rates = draw.number(0.7, 0.9), draw.number(0.3, 0.5)
        self.rounds = [(normal(draw, rows, 3) + 1, normal(draw, rows, 2)) for rows in draw.sizes(2, low=4)]

    def d_loss(self, real: Tensor, fake: Tensor, d: Weights) -> Tensor:
        return softplus(-self.discriminator(d, real)).mean() + softplus(self.discriminator(d, fake)).mean()

    def g_loss(self, noise: Tensor, d: Weights, g: Weights) -> Tensor:
        return softplus(-self.discriminator(d, self.generator(g, noise))).mean()

    def oracle(self, rounds: int, slip: Mistake | None = None) -> Weights:
        g, d = self.generator.weights, self.discriminator.weights
        g_rate, d_rate = self.rates[::-1] if slip is OPTIMIZERS_SWAPPED else self.rates
        for real, noise in self.rounds[:rounds]:
            early = sgd(g, partial(self.g_loss, noise, d), g_rate) if slip in (OLD_SCORES, GENERATOR_FIRST) else {}
            fake = self.generator(early if slip is GENERATOR_FIRST else g, noise)
            d = sgd(d, partial(self.d_loss, real, fake), d_rate)
            g = early or sgd(g, partial(self.g_loss, noise, d), g_rate)
        return d | g


def _expect_rounds(answer: Answer, draw: Draw, rounds: int, what: str) -> None:
    game = _Game(draw)
    while not far_apart(game.oracle(1), game.oracle(1, OLD_SCORES), 0.005):
        game = _Game(draw)
    models = {"generator": game.generator.in_keras(), "discriminator": game.discriminator.in_keras()}
    optimizers = [keras.optimizers.SGD(rate) for rate in game.rates]
    for real, noise in game.rounds[:rounds]:
        try:
            answer(*models.values(), *optimizers, to_tf(real), to_tf(noise))
        except ValueError as error:
            frozen = not all(model.trainable_variables for model in models.values())
            expect(not (frozen and "(expected 2, got 0)" in str(error)), "An optimizer got no variables.", LEFT_FROZEN)
            raise
        for name, model in models.items():
            expect(len(model.trainable_variables) == 4, f"After your call, the {name} is frozen.", LEFT_FROZEN)
    for (name, model), network in zip(models.items(), (game.generator, game.discriminator), strict=True):
        expect_mode(network.calls, training=True, what=f"the {name}")
        expect(not matches(weights_of(model), network.weights, 0), f"The {name} is as it was.", NO_UPDATE)
    expect_close(
        weights_of(models["discriminator"]) | weights_of(models["generator"]),
        game.oracle(rounds),
        what,
        mistakes={s: partial(game.oracle, rounds, s) for s in (OLD_SCORES, GENERATOR_FIRST, OPTIMIZERS_SWAPPED)},
    )


@gan_step.case("one call updates the discriminator and then the generator, each on its own loss")
def one_round(answer: Answer, draw: Draw) -> None:
    _expect_rounds(answer, draw, 1, "the models after one call")


@gan_step.case("a second call trains both models again")
def two_rounds(answer: Answer, draw: Draw) -> None:
    _expect_rounds(answer, draw, 2, "the models after two calls")
