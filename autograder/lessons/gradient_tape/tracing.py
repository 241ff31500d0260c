"""One trace that serves every batch size and every noise level."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autograder.checking import Answer, Draw, Mistake, OneOf, expect, expect_close, fail, matches
from autograder.checking.compare import describe
from autograder.lessons.gradient_tape.exercise import tape_exercise
from autograder.lessons.gradient_tape.mistakes import NOT_TRACED
from autograder.lessons.gradient_tape.networks import (
    Call,
    dense_layer,
    expect_mode,
    normal,
    sequential,
    to_tf,
    to_torch,
)

RETRACES_ALWAYS = Mistake(
    "retraces-always",
    "The same call is traced again.",
    "Each `tf.function` keeps its own graphs. Make it once, not inside the function that you return.",
)
RETRACES_ON_NUMBERS = Mistake(
    "retraces-on-numbers",
    "Each new noise level causes a new trace.",
    "A Python number becomes a constant of the graph, so another number needs another graph. An `input_signature` "
    "with a scalar `tf.TensorSpec` turns it into a tensor.",
)
RETRACES_ON_SHAPES = Mistake(
    "retraces-on-shapes",
    "A new batch size causes a new trace.",
    "A graph is made for one shape, unless an `input_signature` has `None` for the size that varies.",
)
NOISE_FROZEN = Mistake(
    "noise-frozen",
    "Every call adds the same noise.",
    "NumPy runs only during the trace, so its numbers become a constant. `keras.random` with an integer seed "
    "repeats too. `tf.random.normal` draws again in each call.",
)
LEVEL_FROZEN = Mistake(
    "level-frozen",
    "The noise level of the first call is used in later calls too.",
    "A Python value that the function reads from outside is fixed when it is traced. Pass it as an argument.",
)
NOISE_SHARED = Mistake(
    "noise-shared",
    "All the samples of a batch get the same noise.",
    "A smaller tensor of noise is broadcast over the batch. Draw it with the shape `tf.shape(x)`.",
)
STATIC_SHAPE = Mistake(
    "static-shape",
    "You used a size that is not known while tracing.",
    "With `None` in the signature, `x.shape[0]` is None. `tf.shape(x)` is a tensor that holds the real sizes when "
    "the graph runs.",
)
SIGNATURE_MISFIT = Mistake(
    "signature-does-not-fit",
    "The `input_signature` does not fit the arguments.",
    "It needs one `tf.TensorSpec` for each argument. `x` has any number of rows and `features` columns. `level` is "
    "one float, so its shape is `[]`.",
)
NOISE_ON_OUTPUT = Mistake(
    "noise-on-output",
    "The noise is added to the model's output.",
    "Add it to `x`, before the model runs.",
)
NOISE_PER_SAMPLE = Mistake(
    "noise-per-sample",
    "All the features of a sample get the same noise.",
    "A column of noise is broadcast over the features. Draw it with the shape `tf.shape(x)`.",
)
NOISE_NOT_NORMAL = Mistake(
    "noise-not-standard-normal",
    "The noise grows with the level, but it is not standard normal.",
    "`tf.random.normal`, with its default mean and `stddev`, is. Uniform, truncated and rescaled noise are not.",
)
NOISE_MULTIPLIED = Mistake(
    "noise-multiplied",
    "The noise is multiplied by `x`.",
    "It must not depend on the input. Add `level * noise` to `x`.",
)
LEVEL_MISUSED = Mistake(
    "level-misused",
    "The size of the noise is not in proportion to `level`.",
    "`level` is the standard deviation, not the variance or the mean. Multiply by it exactly once: as a factor, or "
    "as `stddev`, but not both.",
)
NO_NOISE = Mistake(
    "no-noise",
    "The noise does not reach the model.",
    "Give the model `x + level * noise`. A level that is fixed at 0, or turned into an integer, has this effect too.",
)
INPUT_ALTERED = Mistake(
    "input-clipped-or-scaled",
    "Your code clips `x`, or multiplies it by the level.",
    "The model gets `x + level * noise`, and nothing else. With a level of 0 that is `x` itself.",
)

trace_once = tape_exercise(
    "trace_once",
    errors={
        STATIC_SHAPE: r"partially known TensorShape|Failed to convert elements of [(\[]None",
        SIGNATURE_MISFIT: "Can not cast TensorSpec|input_signature missing type constraint|to EagerTensor of dtype int",
    },
    hints=[
        "Two things change between calls: the shape of `x`, and the value of a Python number. An `input_signature` "
        "deals with both.",
        "Give one `tf.TensorSpec` for each argument. `None` stands for any size, and a scalar has the shape `[]`.",
        "Inside the graph, the noise must come from a TensorFlow operation, and its shape from `tf.shape`.",
    ],
)


class _Noisy:
    """The model multiplies each feature by a number and adds 1, so the noise can be read off its output."""

    def __init__(self, answer: Answer, draw: Draw) -> None:
        self.draw, self.features = draw, draw.size(4, 7)
        self.scales = draw.uniform(self.features, low=2, high=3).cpu()
        self.calls: list[Call] = []
        weights = {"dense/kernel": self.scales.diag(), "dense/bias": torch.ones(self.features)}
        predict = answer(sequential(self.features, [dense_layer(weights, "dense")], self.calls), self.features)
        if not callable(predict):
            fail(f"The result is {describe(predict)}; it should be the function `predict`.")
        self.predict: Callable[..., Any] = predict
        # An answer may try the model out before it makes `predict`.
        self.calls[:] = [call for call in self.calls if not call.eager]

    def run(self, rows: int, level: float) -> tuple[Tensor, Tensor]:
        """The output, and what it would be with no noise."""
        self.x = x = 3 + 2 * normal(self.draw, rows, self.features)  # Not standard, so that it cannot pass for noise.
        output, clean = to_torch(self.predict(to_tf(x), level), "the result of `predict`"), x * self.scales + 1
        if output.shape != clean.shape:
            expect_close(output, clean, "the result of `predict`")
        return output, clean

    def traces(self) -> tuple[int, int]:
        """`predict` can be traced again even if a graph inside it, which holds the model, is not."""
        return len(self.calls), getattr(self.predict, "experimental_get_tracing_count", int)()

    def noise(self, rows: int, level: float) -> Tensor:
        output, clean = self.run(rows, level)
        return (output - clean) / self.scales


@trace_once.case("the model runs in a graph, and only the first call traces it")
def one_trace(answer: Answer, draw: Draw) -> None:
    noisy, rows, other_rows = _Noisy(answer, draw), draw.size(), draw.size()
    output, clean = noisy.run(rows, 0.0)
    altered = [x * noisy.scales + 1 for x in (noisy.x.clamp(0, 1), noisy.x.clamp(-1, 1), 0 * noisy.x)]
    expect_close(output, clean, "the result of `predict` with a level of 0", mistakes={INPUT_ALTERED: OneOf(*altered)})
    expect_mode(noisy.calls, training=False)
    expect(not any(call.eager for call in noisy.calls), "The model ran eagerly.", NOT_TRACED)
    traces, level = noisy.traces(), draw.number(0.5, 1.5)
    for size, new_level, change, mistake in [
        (rows, 0.0, "the same batch size and level", RETRACES_ALWAYS),
        (rows, level, f"the same batch size and the level {level}", RETRACES_ON_NUMBERS),
        (other_rows, level, f"a batch of {other_rows}", RETRACES_ON_SHAPES),
        (1, level, "a batch of 1", RETRACES_ON_SHAPES),
    ]:
        noisy.run(size, new_level)
        evidence = f"The first call had a batch of {rows} and the level 0. A call with {change} was traced again."
        expect(noisy.traces() == traces, evidence, mistake)


@trace_once.case("every call adds new standard normal noise, scaled by that call's level")
def fresh_noise(answer: Answer, draw: Draw) -> None:
    # With 4,000 values or more, each limit below is over seven standard errors away from a right answer.
    noisy, rows, low, high = _Noisy(answer, draw), 1000, draw.number(0.4, 0.6), draw.number(4, 5)
    first, second, third = noisy.noise(rows, low), noisy.noise(rows, low), noisy.noise(rows, high)
    expect(first.abs().max() > 1e-3, f"With the level {low}, the result has no noise in it.", NO_NOISE)
    expect(not matches(first, second, 1e-3), "Two calls in a row got equal noise.", NOISE_FROZEN)
    expect(first.std(0).max() > 1e-3, "Every row of the batch got equal noise.", NOISE_SHARED)
    expect(first.std(1).max() > 1e-3, "Every column of the batch got equal noise.", NOISE_PER_SAMPLE)
    levels = [(first, low), (third, high)]
    # The model makes noise on its input two to three times as large.
    if all(abs((noise * noisy.scales).std() / level - 1) < 0.1 for noise, level in levels):
        fail(
            f"With the level {low}, the model did not scale the noise.",
            NOISE_ON_OUTPUT,
        )
    is_relative = abs((third / noisy.x).nan_to_num().abs().median() / high - 0.674) < 0.07
    if is_relative and third[noisy.x.abs() < 0.5].std() < 0.5 * high:
        fail("The noise is small where `x` is near 0, and large where `x` is large.", NOISE_MULTIPLIED)
    growth, cause = float(third.std() / first.std()), None
    if abs(growth * low / high - 1) < 0.15:
        cause = NOISE_NOT_NORMAL
    elif abs(growth - 1) < 0.15 and abs(first.std() / low - 1) < 0.1:
        cause = LEVEL_FROZEN
    elif any(abs(growth / (high / low) ** power - 1) < 0.15 for power in (0, 0.5, 2)):
        cause = LEVEL_MISUSED
    for noise, level in levels:
        mean, spread = float(noise.mean()), float(noise.std())
        expect(
            abs(mean) < 0.15 * level and abs(spread / level - 1) < 0.1,
            f"With the level {level}, the noise on the model's input has mean {mean:z.2f} and standard deviation "
            f"{spread:.2f}. They should be about 0 and {level}.",
            cause,
        )
    sizes = torch.cat([first / low, second / low, third / high]).abs()
    near, largest = float((sizes < 1).float().mean()), float(sizes.max())
    evidence = (
        f"{near:.0%} of the noise is within one standard deviation, and the largest value is {largest:.1f} of them "
        "out. With normal noise that is about 68%, and more than 3."
    )
    expect(abs(near - 0.683) < 0.035 and largest > 3.02, evidence, NOISE_NOT_NORMAL)
