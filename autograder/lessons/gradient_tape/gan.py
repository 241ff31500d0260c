"""Two models that take turns, each with its own optimizer."""

from collections.abc import Callable

from torch import Tensor
from torch.nn.functional import softplus

from autograder.checking import Answer, Draw, Mistake, expect, expect_close, matches
from autograder.lessons import mistakes as shared
from autograder.lessons.gradient_tape.exercise import tape_exercise
from autograder.lessons.gradient_tape.networks import (
    Network,
    Weights,
    expect_mode,
    expect_updates,
    gradients_of,
    normal,
    to_tf,
    to_torch,
    weights_of,
)
from autograder.tensorflow_setup import keras

ONE_OPTIMIZER = Mistake(
    "optimizer-shared",
    "An optimizer was given variables that are not its own.",
    "A Keras optimizer belongs to the variables of its first update. Use `d_optimizer` for the discriminator's "
    "variables only, and `g_optimizer` for the generator's only.",
)
LEFT_FROZEN = Mistake(
    "left-frozen",
    "A model is still frozen when it should train.",
    "With `trainable = False`, its `trainable_variables` is empty. You need no freezing: a step "
    "changes only the variables that you hand to the optimizer.",
)
OTHER_NOISE = Mistake(
    "other-noise",
    "The generator ran on something other than `noise`.",
    "Both updates use the fakes that come from the `noise` that you were given.",
)
SOFTPLUS_OVERFLOWS = Mistake(
    "softplus-overflows",
    "Large scores turn the weights into NaN.",
    "In float32, `exp(100)` is infinite and `1 - sigmoid(100)` is 0. `tf.nn.softplus` computes the same loss safely.",
)
SIZES_ASSUMED_EQUAL = shared.SHAPES_DO_NOT_BROADCAST.because(
    "`real` and `noise` need not have the same number of rows. Take the mean of each term by itself, and then add."
)

gan_step = tape_exercise(
    "gan_step",
    errors={ONE_OPTIMIZER: "Unknown variable", SIZES_ASSUMED_EQUAL: "Incompatible shapes|must have the same shape"},
    hints=[
        "Write two ordinary training steps, one after the other. Each has its own tape, loss, variables and optimizer.",
        "You need neither `trainable = False` nor `tf.stop_gradient`. Ask each tape only for one model's variables.",
        "The second tape must record the generator's call too, so make the fakes again inside it.",
    ],
)


class _Player:
    """A model with its optimizer, and the weights that it should have."""

    def __init__(self, name: str, net: Network, rate: float) -> None:
        self.name, self.net, self.rate = name, net, rate
        self.model, self.optimizer = net.in_keras(), keras.optimizers.SGD(rate)
        self.weights = net.weights

    def __call__(self, x: Tensor, weights: Weights | None = None) -> Tensor:
        return self.net(weights or self.weights, x, training=True)

    def expect_update(self, loss: Callable[[Weights], Tensor], what: str, given: str) -> None:
        start, gradients = self.weights, gradients_of(loss, self.weights)
        self.weights = {name: start[name] - self.rate * gradients[name] for name in start}
        expect_close(weights_of(self.model), self.weights, f"{self.name} after {what}", given=given, start=start)


def _call(answer: Answer, g: _Player, d: _Player, real: Tensor, noise: Tensor, count: int) -> None:
    g.net.calls.clear()
    try:
        answer(g.model, d.model, g.optimizer, d.optimizer, to_tf(real), to_tf(noise))
    except ValueError as error:
        frozen = not (g.model.trainable_variables and d.model.trainable_variables)
        expect(not (frozen and "(expected 2, got 0)" in str(error)), "An optimizer got no variables.", LEFT_FROZEN)
        raise
    for one in (g, d):
        expect(len(one.model.trainable_variables) == 4, f"After your call, {one.name} is frozen.", LEFT_FROZEN)
        expect_mode(one.net.calls, training=True, what=one.name)
    for one in (g, d):
        expect_updates(one.optimizer, count, not matches(weights_of(one.model), one.net.weights, 0), one.name)
    for x in (to_torch(call.x) for call in g.net.calls if call.eager):
        is_noise = x.shape != noise.shape or matches(x, noise)
        expect(is_noise, "The generator's input had the shape of `noise`, but other values.", OTHER_NOISE)


def _expect_round(g: _Player, d: _Player, real: Tensor, noise: Tensor, what: str, given: str = "") -> None:
    d.expect_update(lambda w: softplus(-d(real, w)).mean() + softplus(d(g(noise), w)).mean(), what, given)
    g.expect_update(lambda w: softplus(-d(g(noise, w))).mean(), what, f"{given} The discriminator's update is right.")


@gan_step.case("each call updates the discriminator and then the generator, each on its own loss")
def two_rounds(answer: Answer, draw: Draw) -> None:
    (inputs, features), rows = draw.sizes(2, high=3), draw.size(7, 9)
    g = _Player("the generator", Network(draw, inputs, features, ["dropout"]), draw.number(1.1, 1.3))
    d = _Player("the discriminator", Network(draw, features, 1, ["dropout"]), draw.number(0.3, 0.5))
    real, noise = normal(draw, rows, features) + 1, normal(draw, rows, inputs)
    _call(answer, g, d, real, noise, 1)
    _expect_round(g, d, real, noise, "one call")

    # The second round is the awkward one. A case of its own would have to build both models again.
    real, noise = normal(draw, rows, features) + 1, normal(draw, draw.size(4, 6), inputs)
    d.weights["last/bias"] = d.weights["last/bias"] + 100
    d.model.get_layer("last").bias.assign(d.weights["last/bias"].numpy())
    _call(answer, g, d, real, noise, 2)
    given = f"In the second call, `real` has {rows} rows, `noise` has {len(noise)}, and the scores are near 100."
    weights = [weight for one in (g, d) for weight in weights_of(one.model).values()]
    expect(all(weight.isfinite().all() for weight in weights), given, SOFTPLUS_OVERFLOWS)
    _expect_round(g, d, real, noise, "two calls", given)
