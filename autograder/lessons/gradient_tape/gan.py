"""Two models that take turns, each with its own optimizer."""

from functools import partial

from torch import Tensor
from torch.nn.functional import softplus

from autograder.checking import Answer, Draw, Mistake, expect, expect_close, matches
from autograder.lessons import mistakes as shared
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
OLD_SCORES = shared.OLD_SCORES.because(
    "A tape remembers the old weights, and gives no error. Score the fakes again after that update, on a new tape."
)
GENERATOR_FIRST = Mistake(
    "generator-first",
    "The generator was updated before the discriminator.",
    "The discriminator then learnt from the fakes of the new generator. Update the discriminator first.",
)
GENERATOR_HELPS = Mistake(
    "generator-lowers-scores",
    "The generator is trained to get low scores.",
    "It wants high scores for its fakes, so its loss has a minus sign in front of `fake_scores`.",
)
MINUS_OUTSIDE = Mistake(
    "minus-outside-softplus",
    "The generator's loss has its minus sign outside the softplus.",
    "That loss is nearly flat when the fakes get low scores, just when the generator has most to learn. Put the "
    "minus sign in front of `fake_scores`.",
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

    def g_loss(self, noise: Tensor, d: Weights, g: Weights, slip: Mistake | None = None) -> Tensor:
        scores = self.discriminator(d, self.generator(g, noise))
        if slip is MINUS_OUTSIDE:
            return -softplus(scores).mean()
        return softplus(scores if slip is GENERATOR_HELPS else -scores).mean()

    def oracle(self, rounds: int, slip: Mistake | None = None) -> Weights:
        g, d = self.generator.weights, self.discriminator.weights
        g_rate, d_rate = self.rates[::-1] if slip is OPTIMIZERS_SWAPPED else self.rates
        for real, noise in self.rounds[:rounds]:
            early = sgd(g, partial(self.g_loss, noise, d), g_rate) if slip in (OLD_SCORES, GENERATOR_FIRST) else {}
            fake = self.generator(early if slip is GENERATOR_FIRST else g, noise)
            d = sgd(d, partial(self.d_loss, real, fake), d_rate)
            g = early or sgd(g, partial(self.g_loss, noise, d, slip=slip), g_rate)
        return d | g


def _draw_game(draw: Draw) -> _Game:
    """Two of the mistakes can give nearly the right weights."""
    while True:
        game = _Game(draw)
        right = game.oracle(1)
        if all(far_apart(right, game.oracle(1, slip), 0.005) for slip in (OLD_SCORES, MINUS_OUTSIDE)):
            return game


@gan_step.case("each call updates the discriminator and then the generator, each on its own loss")
def two_rounds(answer: Answer, draw: Draw) -> None:
    game = _draw_game(draw)
    models = {"generator": game.generator.in_keras(), "discriminator": game.discriminator.in_keras()}
    optimizers = [keras.optimizers.SGD(rate) for rate in game.rates]
    for rounds, (real, noise) in enumerate(game.rounds, 1):
        try:
            answer(*models.values(), *optimizers, to_tf(real), to_tf(noise))
        except ValueError as error:
            frozen = not all(model.trainable_variables for model in models.values())
            expect(not (frozen and "(expected 2, got 0)" in str(error)), "An optimizer got no variables.", LEFT_FROZEN)
            raise
        for (name, model), network in zip(models.items(), (game.generator, game.discriminator), strict=True):
            expect(len(model.trainable_variables) == 4, f"After your call, the {name} is frozen.", LEFT_FROZEN)
            expect_mode(network.calls, training=True, what=f"the {name}")
        for (name, model), network in zip(models.items(), (game.generator, game.discriminator), strict=True):
            expect(not matches(weights_of(model), network.weights, 0), f"The {name} is as it was.", NO_UPDATE)
        d, right = weights_of(models["discriminator"]), game.oracle(rounds)
        d_is_right = matches(d, {name: right[name] for name in d})
        slips = (OLD_SCORES, GENERATOR_FIRST, OPTIMIZERS_SWAPPED, GENERATOR_HELPS, MINUS_OUTSIDE)
        expect_close(
            d | weights_of(models["generator"]),
            right,
            f"the models after {'one call' if rounds == 1 else 'two calls'}",
            mistakes={slip: partial(game.oracle, rounds, slip) for slip in slips},
            given="The discriminator's update is " + ("right, but the generator's is not." if d_is_right else "wrong."),
        )
