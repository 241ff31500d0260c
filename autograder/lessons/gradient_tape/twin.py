"""A Keras model rebuilt in PyTorch. Here Keras itself is the oracle."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from autograder.checking import Answer, Draw, Mistake, OneOf, expect, expect_close, expect_type, matches
from autograder.lessons.gradient_tape import networks as nets
from autograder.lessons.gradient_tape.exercise import TapeExercise
from autograder.lessons.gradient_tape.mistakes import MODEL_CHANGED
from autograder.lessons.gradient_tape.networks import Weights, normal, to_tf, to_torch, weights_of
from autograder.tensorflow_setup import keras, tf

NOT_TRANSPOSED = Mistake(
    "kernel-not-transposed",
    "A kernel was copied without being transposed.",
    "Keras stores (inputs, outputs), and `nn.Linear` stores (outputs, inputs). A square kernel fits either way, "
    "and `reshape` makes any kernel fit, but only a transpose puts each number in its place.",
)
ACTIVATIONS_LOST = Mistake(
    "activations-lost",
    "The twin has no activations.",
    "In Keras the activation is a part of the `Dense` layer. In PyTorch it is a module of its own.",
)
DEFAULT_EPSILON = Mistake(
    "default-epsilon",
    "Batch normalisation uses PyTorch's default `eps`.",
    "That is 1e-5, and Keras's default is 1e-3. Copy `layer.epsilon`.",
)
STATISTICS_LOST = Mistake(
    "statistics-not-copied",
    "The moving statistics were not all copied.",
    "They are not trainable, but inference uses them. PyTorch calls them `running_mean` and `running_var`.",
)
MOMENTUM_NOT_FLIPPED = Mistake(
    "momentum-not-flipped",
    "The momentum was copied as it is.",
    "In Keras it is the share of the old value that stays. In PyTorch it is the share of the new batch.",
)
DEFAULT_MOMENTUM = Mistake(
    "default-momentum",
    "Batch normalisation uses PyTorch's default momentum.",
    "Work it out from `layer.momentum`, which is the share of the old value that stays.",
)
SCALE_LOST = Mistake(
    "gamma-beta-not-copied",
    "`gamma` and `beta` were not copied.",
    "They are the `weight` and the `bias` of `nn.BatchNorm1d`, which start as ones and zeros.",
)
EXTRA_BIAS = Mistake(
    "extra-bias",
    "The twin has a bias where the Keras layer has none.",
    "`nn.Linear` has a bias unless you pass `bias=False`. Even a bias of zeros would train. Look at `layer.use_bias`.",
)

torch_twin = TapeExercise(
    "torch_twin",
    hints=[
        "Go through `model.layers`, and collect PyTorch modules in a list. A `Dense` layer may need two of them.",
        "`layer.get_weights()` gives NumPy arrays: the kernel and perhaps a bias, or gamma, beta, the moving mean "
        "and the moving variance. Copy them in under `torch.no_grad()`.",
        "Three things differ between the libraries: the layout of the kernel, the default epsilon, and the meaning "
        "of the momentum.",
    ],
)

_ACTIVATIONS = {"tanh": torch.tanh, "relu": torch.relu, "linear": torch.clone}


class _Original:
    """`plan` has a name and an activation for each Dense layer, and a name and None for a normalisation."""

    def __init__(self, draw: Draw, plan: list[tuple[str, str | None]], widths: list[int]) -> None:
        self.plan, self.x = plan, normal(draw, 8, widths[0])
        self.epsilon, self.momentum = draw.number(0.2, 0.4), draw.number(0.6, 0.8)
        self.weights: Weights = {}
        for (name, activation), inputs, outputs in zip(plan, widths, widths[1:], strict=False):
            new = nets.draw_dense(draw, name, inputs, outputs) if activation else nets.draw_norm(draw, name, inputs)
            self.weights |= {key: value for key, value in new.items() if key != "no_bias/bias"}
        layers = [
            nets.dense_layer(self.weights, name, activation)
            if activation
            else nets.norm_layer(self.weights, name, epsilon=self.epsilon, momentum=self.momentum)
            for name, activation in plan
        ]
        self.model = keras.Sequential([keras.Input(widths[:1]), *layers])

    def twin(self, answer: Answer) -> nn.Sequential:
        twin = expect_type(answer(self.model), nn.Sequential)
        expect(matches(weights_of(self.model), self.weights, 0), "The Keras model has changed.", MODEL_CHANGED)
        for name, tensor in twin.state_dict().items():
            expect(tensor.device.type == "cpu", f"`{name}` is on {tensor.device}; the twin should be on the CPU.")
        return twin

    def output(self, slip: Mistake, variant: bool = False) -> Tensor:
        """What a twin with this mistake gives in evaluation mode. Some mistakes have a second form."""
        x, weights = self.x, dict(self.weights)
        for name, activation in self.plan:
            if activation is None:
                if slip is STATISTICS_LOST:
                    weights[f"{name}/moving_variance"] = torch.ones(())
                    weights |= {} if variant else {f"{name}/moving_mean": torch.zeros(())}
                if slip is SCALE_LOST:
                    weights |= {f"{name}/gamma": torch.ones(()), f"{name}/beta": torch.zeros(())}
                x = nets.norm(weights, name, x, False, 1e-5 if slip is DEFAULT_EPSILON else self.epsilon)
                continue
            if slip is NOT_TRANSPOSED:
                kernel = weights[f"{name}/kernel"]
                weights[f"{name}/kernel"] = (kernel.reshape(kernel.shape[::-1]) if variant else kernel).T
            x = _ACTIVATIONS["linear" if slip is ACTIVATIONS_LOST else activation](nets.dense(weights, name, x))
        return x

    def expect_same_output(self, twin: nn.Sequential, *slips: Mistake) -> None:
        output, right = twin.eval()(self.x), to_torch(self.model(to_tf(self.x), training=False))
        expect_close(
            output,
            right,
            "the twin's output in evaluation mode",
            mistakes={s: OneOf(partial(self.output, s), partial(self.output, s, True)) for s in slips},
            given="" if matches(output, right) else self.first_difference(twin),
        )

    def first_difference(self, twin: nn.Sequential) -> str:
        """Where to look, if the twin has the modules that it should have."""
        linears = [module for module in twin.modules() if isinstance(module, nn.Linear)]
        names = [name for name, activation in self.plan if activation]
        if len(linears) != len(names):
            return f"The model has {len(names)} `Dense` layers, and the twin has {len(linears)} `nn.Linear`."
        for name, linear in zip(names, linears, strict=True):
            if not matches(linear.weight.T, self.weights[f"{name}/kernel"]):
                return "An `nn.Linear` does not have the weight of its `Dense` layer."
            if not matches(linear.bias, self.weights.get(f"{name}/bias")):
                return "An `nn.Linear` does not have the bias of its `Dense` layer."
        layers = ", ".join(f"Dense ({kind})" if kind else "BatchNormalization" for _, kind in self.plan)
        return f"The model is {layers}. Every `nn.Linear` of the twin has the right weights."


@torch_twin.case("Dense layers give the same outputs")
def same_outputs(answer: Answer, draw: Draw) -> None:
    # Square kernels: one that is not transposed still fits, and so gives a wrong value and not an error.
    original = _Original(draw, [("first", "tanh"), ("second", "relu"), ("last", "linear")], [4, 4, 4, 4])
    original.expect_same_output(original.twin(answer), NOT_TRANSPOSED, ACTIVATIONS_LOST)


def _with_norm(draw: Draw) -> _Original:
    inputs, width, outputs = draw.sizes(3, low=3)
    plan = [("no_bias", "linear"), ("norm", None), ("last", "tanh")]
    return _Original(draw, plan, [inputs, width, width, outputs])


def _running_mean(twin: nn.Sequential) -> Any:
    norms = [module for module in twin.modules() if isinstance(module, nn.BatchNorm1d)]
    expect(len(norms) == 1, f"The twin has {len(norms)} `nn.BatchNorm1d` modules; it should have 1.")
    return norms[0].running_mean


@torch_twin.case("with batch normalisation, both modes give the same outputs, and training gives the same gradients")
def same_gradients(answer: Answer, draw: Draw) -> None:
    original = _with_norm(draw)
    twin, model = original.twin(answer), original.model
    first = next((module for module in twin.modules() if isinstance(module, nn.Linear)), None)
    expect(first is None or first.bias is None, "The model's first layer has `use_bias=False`.", EXTRA_BIAS)
    original.expect_same_output(twin, NOT_TRANSPOSED, ACTIVATIONS_LOST, DEFAULT_EPSILON, STATISTICS_LOST, SCALE_LOST)

    with tf.GradientTape() as tape:
        output = model(to_tf(original.x), training=True)
        y = normal(draw, *output.shape)
        loss = tf.reduce_sum(output * to_tf(y))
    expected = [to_torch(gradient).t() for gradient in tape.gradient(loss, model.trainable_variables)]
    twin_output = twin.train()(original.x)
    expect_close(twin_output, to_torch(output), "the twin's output in training mode", tolerance=1e-3)

    parameters = dict(twin.named_parameters())
    count = sum(parameter.requires_grad for parameter in parameters.values())
    evidence = (
        f"The twin has {len(parameters)} parameters, of which {count} train. All {len(expected)} of Keras's train."
    )
    expect(count == len(parameters) == len(expected), evidence)
    found = torch.autograd.grad((twin_output * y).sum(), list(parameters.values()), materialize_grads=True)
    yours, right = (dict(zip(parameters, gradients, strict=True)) for gradients in (found, expected))
    expect_close(yours, right, "the twin's gradients", tolerance=1e-3)

    old, batch = original.weights["norm/moving_mean"], nets.dense(original.weights, "no_bias", original.x).mean(0)
    expect_close(
        _running_mean(twin),
        weights_of(model)["norm/moving_mean"],
        "`running_mean` after one batch",
        mistakes={
            MOMENTUM_NOT_FLIPPED: torch.lerp(old, batch, original.momentum),
            DEFAULT_MOMENTUM: old.lerp(batch, 0.1),
        },
    )
