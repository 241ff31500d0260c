"""Grad-CAM: a layer's output and its gradient, taken just before an in-place ReLU."""

import torch
from torch import Tensor, nn

from autograder.checking import (
    Answer,
    Draw,
    Mistake,
    expect_close,
    expect_follows_device,
    expect_type,
    expect_unchanged,
)
from autograder.checking.expectations import otherwise
from autograder.checking.mistakes import GRADIENT_IS_NONE
from autograder.lessons.hooks.exercise import hook_exercise
from autograder.lessons.hooks.mistakes import AXIS_SQUEEZED, FULL_HOOK_BEFORE_IN_PLACE
from autograder.lessons.hooks.models import Tripwire
from autograder.lessons.hooks.traces import (
    NO_TRACE,
    NO_TRACE_AFTER_ERROR,
    expect_detached,
    expect_no_trace,
    expect_no_trace_after_error,
    expect_same_gradients,
)

NEGATIVES_KEPT = Mistake(
    "negatives-kept",
    "The map still has its negative values.",
    "Grad-CAM shows the evidence for the class, so its last step is a ReLU.",
)
PREDICTED_CLASS = Mistake(
    "predicted-class",
    "The maps are for the predicted classes, not for `targets`.",
    "Pick each image's score by its entry in `targets`.",
)
SCORES_AVERAGED = Mistake(
    "scores-averaged",
    "The maps are too small by a factor of the batch size.",
    "The mean of the scores divides each gradient by N. Their sum gives each image the gradient of its own score.",
)
GRADIENT_SUMMED = Mistake(
    "gradient-summed",
    "The maps are too large by a factor of H × W.",
    "A channel's weight is the mean of its gradient over the positions, not the sum.",
)
CHANNELS_AVERAGED = Mistake(
    "channels-averaged",
    "The maps are too small by a factor of the number of channels.",
    "The weighted channels are added up, not averaged.",
)
MAPS_RESIZED = Mistake(
    "maps-resized",
    "The maps have the size of the images, not that of the layer's output.",
    "People often enlarge a map to draw it over the image. This exercise leaves that to the caller.",
)
NOT_ON_THE_PATH = Mistake(
    "not-on-the-path",
    "You asked for the gradient of a tensor that the scores were not computed from.",
    "A copy that you only keep is not used by the model. Keep the output itself, and return the clone from the hook.",
)
OUTSIDE_GRAPH = Mistake(
    "outside-the-graph",
    "The scores, or the tensor whose gradient you asked for, are not in the autograd graph.",
    "Run the model outside `torch.no_grad()`, and detach the layer's output only after you have its gradient.",
)

grad_cam = hook_exercise(
    "grad_cam",
    errors={
        FULL_HOOK_BEFORE_IN_PLACE: r"BackwardHookFunction\w* is a view and is being modified inplace",
        NOT_ON_THE_PATH: "appears to not have been used in the graph",
        OUTSIDE_GRAPH: "does not require grad|hook on a tensor that doesn't require gradient",
        GRADIENT_IS_NONE.because(
            "Autograd fills `.grad` only in leaves, and the layer's output is not one. Ask `torch.autograd.grad` for "
            "its gradient."
        ): "'NoneType' object has no attribute '(mean|sum|detach|clone|flatten)'",
    },
    hints=[
        "Take the layer's output in a forward hook. A full backward hook would fail at the in-place ReLU.",
        "If the hook keeps the output and returns a clone of it, the ReLU changes only the clone. The output that "
        "you kept is still in the graph.",
        "Gather each image's target score and add them up. `torch.autograd.grad` gives the gradient of that sum "
        "for the kept output. Average it over the last two axes, with `keepdim=True`.",
    ],
)


class _Classifier(nn.Module):
    """`conv` does not get the images themselves, and its output is smaller than its input. All its sizes differ."""

    def __init__(self, draw: Draw, in_place: bool) -> None:
        super().__init__()
        channels, self.height, self.width = draw.sizes(3, 2, 5)
        self.gain = nn.Parameter(torch.ones(1))  # So that the input of `conv` is in the graph too.
        self.conv = nn.Conv2d(channels, channels, 1, stride=2, bias=False)
        self.relu = nn.ReLU(inplace=in_place)
        self.tripwire = Tripwire()  # The head has its gradients before a backward pass fails here.
        self.head = nn.Linear(channels * self.height * self.width, draw.size(6, 8))
        nn.init.orthogonal_(self.conv.weight, gain=2)
        nn.init.normal_(self.head.weight, std=0.2)
        self.to(draw.device).eval()

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.tripwire(self.relu(self.conv(self.gain * x[..., ::2, ::2]))).flatten(1))


@torch.no_grad()
def _problem(draw: Draw, in_place: bool = False) -> tuple[_Classifier, Tensor, Tensor]:
    model = _Classifier(draw, in_place)
    x = draw.normal(draw.batch(), model.conv.in_channels, 4 * model.height, 4 * model.width)
    x -= x[..., ::4, ::4].mean(dim=(2, 3), keepdim=True)  # There is no bias, so every map then has both signs.
    # The last class is predicted for every image, and is never a target. Class 0 always is one.
    scores = model(x)
    model.head.bias[-1] += (scores.amax(dim=1) - scores[:, -1]).max() + 0.1
    targets = draw.labels(len(x), below=model.head.out_features - 1)
    return model, x, (targets - targets[-1]) % (model.head.out_features - 1)


@torch.no_grad()
def _signed_maps(model: _Classifier, layer: nn.Module, x: Tensor, targets: Tensor) -> Tensor:
    """The head is linear, so the gradient after the ReLU is that class's row of weights."""
    output = model.conv(x[..., ::2, ::2])
    gradient = model.head.weight[targets].reshape(output.shape)
    output, gradient = (output.relu(), gradient) if layer is model.relu else (output, gradient * (output > 0))
    return torch.einsum("nc,nchw->nhw", gradient.flatten(2).mean(2), output)


@grad_cam.case("it returns a detached map for each image and its target class")
def maps(answer: Answer, draw: Draw) -> None:
    model, x, targets = _problem(draw)
    signed = _signed_maps(model, model.conv, x, targets)
    expected = signed.relu()
    result = answer(model, model.conv, x.clone(), targets.clone())
    with otherwise(MAPS_RESIZED if isinstance(result, Tensor) and result.shape[-2:] == x.shape[-2:] else None):
        expect_close(
            result,
            expected,
            mistakes={
                NEGATIVES_KEPT: signed,
                PREDICTED_CLASS: lambda: _signed_maps(model, model.conv, x, model(x).argmax(dim=1)).relu(),
                SCORES_AVERAGED: expected / len(x),
                GRADIENT_SUMMED: expected * expected[0].numel(),
                CHANNELS_AVERAGED: expected / model.conv.out_channels,
            },
        )
    expect_detached(result)
    result = answer(model, model.conv, x[:1], targets[:1])
    expect_close(result, expected[:1], mistakes={AXIS_SQUEEZED: expected[0]}, given="The batch has one image.")


@grad_cam.case("an in-place ReLU may follow the layer, or be the layer")
def in_place_relu(answer: Answer, draw: Draw) -> None:
    model, x, targets = _problem(draw, in_place=True)
    repeated = torch.cat([targets[-1:], targets[1:]])
    trials = [
        (model.conv, targets, "The layer is followed by `nn.ReLU(inplace=True)`."),
        (model.relu, repeated, "The layer is an in-place ReLU, and two images have the same target."),
    ]
    # Worked out first, because a hook that the answer leaves behind would run in the oracle too.
    right = [_signed_maps(model, layer, x, classes).relu() for layer, classes, _ in trials]
    for (layer, classes, given), expected in zip(trials, right, strict=True):
        expect_close(answer(model, layer, x.clone(), classes.clone()), expected, given=given)


@grad_cam.case("every `.grad` stays as it was")
def same_gradients(answer: Answer, draw: Draw) -> None:
    model, x, targets = _problem(draw)
    with expect_same_gradients(model, x.requires_grad_()):
        expect_type(answer(model, model.conv, x, targets), Tensor)


@grad_cam.case(NO_TRACE)
def no_trace(answer: Answer, draw: Draw) -> None:
    model, x, targets = _problem(draw)
    with expect_no_trace(model, x), expect_unchanged(targets=targets):
        expect_type(answer(model, model.conv, x, targets), Tensor)


@grad_cam.case(NO_TRACE_AFTER_ERROR)
def no_trace_after_error(answer: Answer, draw: Draw) -> None:
    model, x, targets = _problem(draw)
    expect_no_trace_after_error(model, x, lambda: answer(model, model.conv, x, targets), "forward", "backward")


@grad_cam.case("the maps are on the images' device")
def any_device(answer: Answer, draw: Draw) -> None:
    model, x, targets = _problem(draw)

    def call(device: torch.device) -> object:
        return answer(model.cpu().to(device), model.conv, x.cpu().contiguous().to(device), targets.cpu().to(device))

    expect_follows_device(call)
