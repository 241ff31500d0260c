"""A Keras model rebuilt in PyTorch. Here Keras itself is the oracle."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from autograder.checking import Answer, Draw, Mistake, expect, expect_close, expect_type, matches
from autograder.lessons.gradient_tape import networks as nets
from autograder.lessons.gradient_tape.exercise import tape_exercise
from autograder.lessons.gradient_tape.mistakes import MODEL_CHANGED
from autograder.lessons.gradient_tape.networks import Weights, normal, to_tf, to_torch, weights_of
from autograder.lessons.mistakes import PARAMETER_FROZEN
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
LAYERS_MISSING = Mistake(
    "layer-count-differs",
    "The twin does not have one module for each layer.",
    "Go through all of `model.layers`. `keras.Input` is not in that list, so the first item is a real layer.",
)
KERNEL_LOST = Mistake(
    "kernel-not-copied",
    "An `nn.Linear` does not hold the numbers of its layer's kernel.",
    "A new module starts with random weights. Copy the transposed kernel into its `weight`.",
)
BIAS_LOST = Mistake(
    "bias-not-copied",
    "An `nn.Linear` does not hold the bias of its layer.",
    "A new module starts with a random bias. If the layer has one, copy it too.",
)
OTHER_EPSILON = Mistake(
    "epsilon-not-copied",
    "Batch normalisation does not use its layer's epsilon.",
    "Each layer can have its own. Pass `layer.epsilon` as `eps`.",
)
OTHER_MOMENTUM = Mistake(
    "momentum-not-copied",
    "Batch normalisation's momentum does not follow its layer's.",
    "Each layer can have its own. PyTorch's is 1 minus `layer.momentum`.",
)
NORM_MIXED_UP = Mistake(
    "norm-values-differ",
    "Batch normalisation holds other values than its Keras layer.",
    "`get_weights()` gives gamma, beta, the moving mean and the moving variance, in that order. Copy each as it is. "
    "A call in training mode changes the last two.",
)
OTHER_ACTIVATIONS = Mistake(
    "activations-differ",
    "The twin does not have each `Dense` layer's own activation right after it.",
    "Look at `layer.activation` of every `Dense` layer, the last one too. `linear` means no activation.",
)

torch_twin = tape_exercise(
    "torch_twin",
    hints=[
        "Go through `model.layers`, and collect PyTorch modules in a list. A `Dense` layer may need two of them.",
        "`layer.get_weights()` gives NumPy arrays: the kernel and perhaps a bias, or gamma, beta, the moving mean "
        "and the moving variance. Copy them in under `torch.no_grad()`.",
        "Three things differ between the libraries: the layout of the kernel, the default epsilon, and the meaning "
        "of the momentum.",
    ],
)

_ACTIVATIONS: dict[str, list[type]] = {"tanh": [nn.Tanh], "relu": [nn.ReLU], "linear": []}
# For each value of a normalisation: its name in Keras, its name and start in PyTorch, and the mistake if it stays so.
_NORM_VALUES = [
    ("gamma", "weight", 1, SCALE_LOST),
    ("beta", "bias", 0, SCALE_LOST),
    ("moving_mean", "running_mean", 0, STATISTICS_LOST),
    ("moving_variance", "running_var", 1, STATISTICS_LOST),
]


def _all(twin: nn.Sequential, kind: type) -> list[Any]:
    return [module for module in twin.modules() if isinstance(module, kind)]


def _in_order(module: nn.Module) -> list[type]:
    """Unlike `modules()`, it lists a module each time that it is used."""
    if isinstance(module, nn.Sequential):
        return [kind for child in module for kind in _in_order(child)]
    return [] if isinstance(module, nn.Identity) else [type(module)]


class _Original:
    """`plan` has a name and an activation for each Dense layer, and a name and None for a normalisation."""

    def __init__(self, draw: Draw, plan: list[tuple[str, str | None]], widths: list[int]) -> None:
        self.plan, self.x = plan, normal(draw, draw.size(8, 10), widths[0])
        self.weights: Weights = {}
        self.denses: list[Any] = []
        self.norms: list[Any] = []
        layers = []
        for (name, activation), inputs, outputs in zip(plan, widths, widths[1:], strict=False):
            new = nets.draw_dense(draw, name, inputs, outputs) if activation else nets.draw_norm(draw, name, inputs)
            self.weights |= {key: value for key, value in new.items() if key != "no_bias/bias"}
            if activation:
                layers.append(nets.dense_layer(self.weights, name, activation))
            else:
                low = 0.2 if self.norms else 0.6  # So the second has other settings than the first.
                settings = {"epsilon": draw.number(low / 2, low / 2 + 0.1), "momentum": draw.number(low, low + 0.2)}
                layers.append(nets.norm_layer(self.weights, name, **settings))
            (self.denses if activation else self.norms).append(layers[-1])
        self.model = keras.Sequential([keras.Input(widths[:1]), *layers])

    def twin(self, answer: Answer) -> nn.Sequential:
        twin = expect_type(answer(self.model), nn.Sequential)
        expect(matches(weights_of(self.model), self.weights, 0), "The Keras model has changed.", MODEL_CHANGED)
        expect(all(layer.trainable for layer in self.model.layers), "The Keras model is now frozen.", MODEL_CHANGED)
        for name, tensor in twin.state_dict().items():
            expect(tensor.device.type == "cpu", f"`{name}` is on {tensor.device}; the twin should be on the CPU.")
        for kind, layers in [(nn.Linear, self.denses), (nn.BatchNorm1d, self.norms)]:
            count = len(_all(twin, kind))
            evidence = f"The twin has {count} `nn.{kind.__name__}`; it should have {len(layers)}."
            expect(count == len(layers), evidence, LAYERS_MISSING)
        return twin

    def expect_same_output(self, twin: nn.Sequential) -> None:
        output, right = twin.eval()(self.x), to_torch(self.model(to_tf(self.x), training=False))
        given, mistake = ("", None) if matches(output, right) else next(self.differences(twin), ("", None))
        mistakes = {mistake: output} if mistake else {}
        expect_close(output, right, "the twin's output in evaluation mode", mistakes=mistakes, given=given)

    def differences(self, twin: nn.Sequential) -> Iterator[tuple[str, Mistake]]:
        """What a look into the twin shows. It only explains outputs that differ."""
        for layer, linear in zip(self.denses, _all(twin, nn.Linear), strict=True):
            kernel, weight = self.weights[f"{layer.name}/kernel"], linear.weight
            if not matches(weight.T, kernel):
                as_it_is = matches(weight.flatten(), kernel.flatten())
                yield "An `nn.Linear` has the wrong weight.", NOT_TRANSPOSED if as_it_is else KERNEL_LOST
            if not matches(linear.bias, self.weights.get(f"{layer.name}/bias")):
                yield "An `nn.Linear` has the wrong bias.", BIAS_LOST
        for layer, norm in zip(self.norms, _all(twin, nn.BatchNorm1d), strict=True):
            if not matches(norm.eps, layer.epsilon):
                text = f"A layer has the epsilon {layer.epsilon}, and its twin has {norm.eps:g}."
                yield text, DEFAULT_EPSILON if norm.eps == 1e-5 else OTHER_EPSILON
            for theirs, ours, start, lost in _NORM_VALUES:
                if not matches(value := getattr(norm, ours), self.weights[f"{layer.name}/{theirs}"]):
                    is_new = value is None or (value == start).all()
                    yield f"`{ours}` is not the layer's `{theirs}`.", lost if is_new else NORM_MIXED_UP
        right = [
            kind for _, act in self.plan for kind in ([nn.Linear, *_ACTIVATIONS[act]] if act else [nn.BatchNorm1d])
        ]
        found = _in_order(twin)
        weighted = [[kind for kind in kinds if kind in (nn.Linear, nn.BatchNorm1d)] for kinds in (found, right)]
        if found != right and weighted[0] == weighted[1]:
            yours, wanted = (", ".join(kind.__name__ for kind in kinds) for kinds in (found, right))
            text = f"The twin is {yours}; it should act like {wanted}."
            yield text, ACTIVATIONS_LOST if found == weighted[0] else OTHER_ACTIVATIONS


@torch_twin.case("Dense layers give the same outputs")
def same_outputs(answer: Answer, draw: Draw) -> None:
    # Square kernels: one that is not transposed still fits, and so gives a wrong value and not an error.
    original = _Original(draw, [("first", "relu"), ("last", "tanh")], [draw.size(4, 6)] * 3)
    original.expect_same_output(original.twin(answer))


@torch_twin.case("with batch normalisation, both modes give the same outputs, and training gives the same gradients")
def same_gradients(answer: Answer, draw: Draw) -> None:
    inputs, width, outputs = draw.sizes(3, low=3)
    plan = [("first_norm", None), ("no_bias", "tanh"), ("norm", None), ("last", "linear")]
    original = _Original(draw, plan, [inputs, inputs, width, width, outputs])
    twin, model = original.twin(answer), original.model
    expect(_all(twin, nn.Linear)[0].bias is None, "The first `Dense` layer has `use_bias=False`.", EXTRA_BIAS)
    original.expect_same_output(twin)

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
    expect(count == len(parameters) == len(expected), evidence, PARAMETER_FROZEN if count < len(parameters) else None)
    found = torch.autograd.grad((twin_output * y).sum(), list(parameters.values()), materialize_grads=True)
    yours, right = (dict(zip(parameters, gradients, strict=True)) for gradients in (found, expected))
    expect_close(yours, right, "the twin's gradients", tolerance=1e-3)

    for layer, norm in zip(original.norms, _all(twin, nn.BatchNorm1d), strict=True):
        known = {layer.momentum: MOMENTUM_NOT_FLIPPED, 0.1: DEFAULT_MOMENTUM}
        is_right = matches(norm.momentum, 1 - layer.momentum)
        expect_close(
            norm.running_mean,
            to_torch(layer.moving_mean),
            "`running_mean` after one batch",
            mistakes={} if is_right else {known.get(norm.momentum, OTHER_MOMENTUM): norm.running_mean},
            given=f"The layer has the momentum {layer.momentum}.",
            start=original.weights[f"{layer.name}/moving_mean"],
        )
