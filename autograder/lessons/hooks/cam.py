"""Grad-CAM: a layer's output and its gradient, taken just before an in-place ReLU."""

from functools import partial

import torch
from torch import Tensor, nn

from autograder.checking import Answer, Draw, Mistake, OneOf, expect_close, expect_follows_device, expect_type
from autograder.lessons.hooks.exercise import HookExercise
from autograder.lessons.hooks.mistakes import FULL_HOOK_BEFORE_IN_PLACE, OUTPUT_OVERWRITTEN
from autograder.lessons.hooks.models import Tripwire
from autograder.lessons.hooks.traces import (
    NO_TRACE,
    NO_TRACE_AFTER_ERROR,
    expect_detached,
    expect_no_trace,
    expect_no_trace_after_error,
    expect_same_gradients,
)

GRADIENT_AFTER_RELU = Mistake(
    "gradient-after-in-place",
    "Your gradient is the one for the ReLU's output, not for the layer's.",
    "After an in-place operation, the tensor that you kept stands for that operation's result. Pass a clone on "
    "to the rest of the model, or put a tensor hook on the output inside the forward hook.",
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
ALL_TARGETS = Mistake(
    "all-targets",
    "Each image's map uses the targets of all the images.",
    "`scores[:, targets]` has shape (N, N). Take one score from each row, with `gather` or with an index for the rows.",
)
NOT_ON_THE_PATH = Mistake(
    "not-on-the-path",
    "You asked for the gradient of a tensor that the scores were not computed from.",
    "A copy that you only keep is not used by the model. Keep the output itself, and return the clone from the hook.",
)

grad_cam = HookExercise(
    "grad_cam",
    errors={
        FULL_HOOK_BEFORE_IN_PLACE: r"BackwardHookFunction\w* is a view and is being modified inplace",
        NOT_ON_THE_PATH: "appears to not have been used in the graph",
    },
    hints=[
        "Take the layer's output in a forward hook. A full backward hook would fail at the in-place ReLU.",
        "If the hook keeps the output and returns a clone of it, the ReLU changes only the clone. The output that "
        "you kept is still in the graph.",
        "Gather each image's target score and add them up. `torch.autograd.grad` gives the gradient of that sum "
        "for the kept output. Average it over the last two axes, with `keepdim=True`.",
    ],
)
_CLASSES = 4


class _Classifier(nn.Module):
    """The images have a mean of zero and the convolution has no bias, so every map has both signs."""

    def __init__(self, draw: Draw, in_place: bool) -> None:
        super().__init__()
        self.images, height, width = draw.sizes(3, low=2, high=4)
        self.shape = (self.images, 2, height + 1, width + 1)
        self.conv = nn.Conv2d(2, 5, 1, bias=False)
        self.relu = nn.ReLU(inplace=in_place)
        self.head = nn.Linear(5 * (height + 1) * (width + 1), _CLASSES)
        self.tripwire = Tripwire()
        nn.init.normal_(self.head.weight)
        self.to(draw.device).eval()

    def forward(self, x: Tensor) -> Tensor:
        return self.tripwire(self.head(self.relu(self.conv(x)).flatten(1)))


def _problem(draw: Draw, in_place: bool = False) -> tuple[_Classifier, Tensor, Tensor]:
    model = _Classifier(draw, in_place)
    x = draw.normal(*model.shape)
    x -= x.mean(dim=(2, 3), keepdim=True)
    # No target is the predicted class.
    targets = (model(x).argmax(dim=1) + 1 + draw.integers(len(x), below=_CLASSES - 1)) % _CLASSES
    return model, x, targets


@torch.no_grad()
def _signed_maps(model: _Classifier, x: Tensor, targets: Tensor, *slips: str) -> Tensor:
    """The head is linear, so a score's gradient is that class's row of weights, where the ReLU is open."""
    output = model.conv(x)
    gradient = model.head.weight[targets].reshape(output.shape)
    if "all targets" in slips:
        gradient = gradient.sum(dim=0)
    if "late gradient" not in slips:
        gradient = gradient * (output > 0)
    if "late output" in slips:
        output = output.relu()
    return torch.einsum("nc,nchw->nhw", gradient.flatten(2).mean(2), output)


def _maps(model: _Classifier, x: Tensor, targets: Tensor, *slips: str) -> Tensor:
    return _signed_maps(model, x, targets, *slips).relu()


@grad_cam.case("it returns a detached map for each image and its target class")
def maps(answer: Answer, draw: Draw) -> None:
    model, x, targets = _problem(draw)
    expected = _maps(model, x, targets)
    result = answer(model, model.conv, x.clone(), targets.clone())
    expect_close(
        result,
        expected,
        mistakes={
            NEGATIVES_KEPT: partial(_signed_maps, model, x, targets),
            PREDICTED_CLASS: lambda: _maps(model, x, model(x).argmax(dim=1)),
            SCORES_AVERAGED: expected / len(x),
            GRADIENT_SUMMED: expected * expected[0].numel(),
            CHANNELS_AVERAGED: expected / model.conv.out_channels,
            ALL_TARGETS: partial(_maps, model, x, targets, "all targets"),
        },
    )
    expect_detached(result)
    expect_close(answer(model, model.conv, x[:1], targets[:1]), expected[:1], given="The batch has one image.")


@grad_cam.case("an in-place ReLU after the layer makes no difference")
def in_place_relu(answer: Answer, draw: Draw) -> None:
    model, x, targets = _problem(draw, in_place=True)
    oracle = partial(_maps, model, x, targets)
    expect_close(
        answer(model, model.conv, x.clone(), targets.clone()),
        oracle(),
        mistakes={
            OUTPUT_OVERWRITTEN: partial(oracle, "late output"),
            GRADIENT_AFTER_RELU: OneOf(
                partial(oracle, "late gradient"), partial(oracle, "late gradient", "late output")
            ),
        },
        given="The layer is followed by `nn.ReLU(inplace=True)`.",
    )


@grad_cam.case("every `.grad` stays as it was")
def same_gradients(answer: Answer, draw: Draw) -> None:
    model, x, targets = _problem(draw)
    with expect_same_gradients(model):
        expect_type(answer(model, model.conv, x, targets), Tensor)


@grad_cam.case(NO_TRACE)
def no_trace(answer: Answer, draw: Draw) -> None:
    model, x, targets = _problem(draw)
    with expect_no_trace(model, x):
        expect_type(answer(model, model.conv, x, targets), Tensor)


@grad_cam.case(NO_TRACE_AFTER_ERROR)
def no_trace_after_error(answer: Answer, draw: Draw) -> None:
    model, x, targets = _problem(draw)
    for stage in ("forward", "backward"):
        expect_no_trace_after_error(model, x, lambda: answer(model, model.conv, x, targets), stage)


@grad_cam.case("the maps are on the images' device")
def any_device(answer: Answer, draw: Draw) -> None:
    model, x, targets = _problem(draw)

    def call(device: torch.device) -> object:
        return answer(model.cpu().to(device), model.conv, x.cpu().to(device), targets.cpu().to(device))

    expect_follows_device(call)
