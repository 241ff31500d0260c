"""Removing whole filters, so that the layers really become smaller."""

import copy

import torch
from torch import Tensor, nn

from autograder.checking import (
    Answer,
    Draw,
    Exercise,
    Mistake,
    expect,
    expect_close,
    expect_follows_device,
    expect_same_modes,
    expect_type,
    expect_unchanged,
    shares_memory,
)
from autograder.checking.mistakes import WRONG_DEVICE
from autograder.lessons.parameters.mistakes import IN_PLACE_ON_LEAF, MEMORY_SHARED
from autograder.lessons.parameters.models import trained

NOT_SMALLER = Mistake(
    "not-smaller",
    "A tensor still has all its channels.",
    "Each removed filter has a place in the first convolution, in all four of BatchNorm's vectors, and on "
    "axis 1 of the next convolution's weight.",
)
WRONG_FILTERS = Mistake(
    "wrong-filters",
    "You kept the wrong filters.",
    "Filter `i` is `conv.weight[i]`. Its size is the sum of its absolute values, and the smallest ones go.",
)
COUNT_KEPT = Mistake(
    "count-kept",
    "A new tensor has `count` channels.",
    "`count` is the number of filters that go, not the number that stay.",
)
BIAS_ASSUMED = Mistake(
    "bias-assumed",
    "You used None as a tensor.",
    "A convolution that was built with `bias=False` has `bias = None`. Test for that first.",
)
STATISTICS_LOST = Mistake(
    "statistics-lost",
    "The new BatchNorm has the running statistics of an untrained one.",
    "`running_mean` and `running_var` are buffers, so a loop over the parameters misses them.",
)
CHANNELS_MISALIGNED = Mistake(
    "channels-misaligned",
    "The next convolution kept its first channels, not those of the kept filters.",
    "Input channel `i` of the next convolution reads filter `i`. Use the same indices in all three layers.",
)
SETTING_WRONG = Mistake(
    "setting-wrong",
    "A setting of a new layer is wrong.",
    "A new layer starts with default settings, and a copied one keeps its old channel counts. Neither follows "
    "from the tensors that you put in it.",
)
MODE_LOST = Mistake(
    "mode-lost",
    "A new layer is not in the mode of the old one.",
    "A new module starts in training mode. In that mode BatchNorm ignores its running statistics.",
)

prune_filters = Exercise(
    "prune_filters",
    errors=IN_PLACE_ON_LEAF
    | {BIAS_ASSUMED: "'NoneType' object (is not subscriptable|has no attribute '(data|detach)')"},
    hints=[
        "First find the indices of the filters that stay. The same indices then select from every tensor.",
        "A deep copy of a layer keeps its settings, its mode and its device. Then give it smaller tensors.",
        "Wrap a new weight or bias in `nn.Parameter`. Assign a buffer as a plain tensor. Correct the channel counts.",
    ],
)

_NAMES = ("conv", "norm", "next_conv")
_CONV_SETTINGS = ("kernel_size", "stride", "padding", "dilation")


class _Problem:
    def __init__(self, draw: Draw, *, unusual: bool = False) -> None:
        """`unusual` layers have biases, and settings that are not the defaults."""
        self.channels, self.count, outputs = draw.integer(6, 7), draw.integer(2, 3), 2
        step = 2 if unusual else 1
        self.conv = nn.Conv2d(2, self.channels, 3, stride=step, padding=step - 1, bias=unusual)
        self.norm = nn.BatchNorm2d(self.channels, **({"eps": 0.05, "momentum": 0.3} if unusual else {}))  # type: ignore[arg-type]
        self.next_conv = nn.Conv2d(self.channels, outputs, 2, dilation=step, padding=step - 1, bias=unusual)
        self.layers = trained(draw, nn.Sequential(self.conv, self.norm, self.next_conv)).eval()
        self.x = draw.normal(3, 2, 5, 5)

        # From small to large. Filter 0 always goes and the last always stays, so no slice is right.
        order = [0, *draw.shuffled(range(1, self.channels - 1)), self.channels - 1]
        self.kept = sorted(order[self.count :])
        weight = self.conv.weight.detach()
        weight[order[-1]] = -weight[order[-1]].abs()  # A sum with signs would drop this one,
        weight[0, 0, 0, 0] = 50  # and a sum of squares would keep this one.
        for rank, index in enumerate(order):
            weight[index] *= (2 + 0.2 * rank) / weight[index].abs().sum()

    def run(self, answer: Answer) -> nn.Sequential:
        """Calls the answer, and makes sure that the new layers have the right sizes."""
        shapes = {name: list(tensor.shape) for name, tensor in self.layers.state_dict().items()}
        with expect_unchanged(conv=self.conv, norm=self.norm, next_conv=self.next_conv), expect_same_modes(self.layers):
            result = answer(*self.layers, self.count)
        result = expect_type(tuple(result) if isinstance(result, list) else result, tuple)
        expect(len(result) == 3, f"The length of the result is {len(result)}; it should be 3.")
        for index, (name, old, new) in enumerate(zip(_NAMES, self.layers, result, strict=True)):
            state = expect_type(new, type(old), f"the new `{name}`").state_dict()
            keys = dict.fromkeys(old.state_dict())
            expect_close(dict.fromkeys(state), keys, f"the new `{name}`'s `state_dict()`")
            for key in keys:
                before = shapes[f"{index}.{key}"]
                after = [len(self.kept) if size == self.channels else size for size in before]
                what, given = f"the shape of the new `{name}.{key}`", self.given
                mistakes = {NOT_SMALLER: before, COUNT_KEPT: [self.count if n == self.channels else n for n in before]}
                expect_close(list(state[key].shape), after, what, mistakes=mistakes, given=given)
        return nn.Sequential(*result)

    @property
    def given(self) -> str:
        return f"The check asked to remove {self.count} of {self.channels} filters."

    def masked(self, layers: nn.Sequential | None = None) -> Tensor:
        """The old layers' output, with the removed channels set to zero after the ReLU."""
        conv, norm, next_conv = layers or self.layers
        mask = self.x.new_tensor([index in self.kept for index in range(self.channels)])
        return next_conv(norm(conv(self.x)).relu() * mask[:, None, None])

    def without_statistics(self) -> Tensor:
        norm = copy.deepcopy(self.norm)
        norm.reset_running_stats()
        return self.masked(nn.Sequential(self.conv, norm, self.next_conv))

    def misaligned(self) -> Tensor:
        next_conv = copy.deepcopy(self.next_conv)
        next_conv.weight.detach()[:, self.kept] = self.next_conv.weight.detach()[:, : len(self.kept)]
        return self.masked(nn.Sequential(self.conv, self.norm, next_conv))

    def expect_output(self, layers: nn.Sequential) -> None:
        conv, norm, next_conv = layers.eval()
        mistakes = {STATISTICS_LOST: lambda: self.without_statistics(), CHANNELS_MISALIGNED: lambda: self.misaligned()}
        output = next_conv(norm(conv(self.x)).relu())
        expect_close(output, self.masked(), "the output in evaluation mode", mistakes=mistakes, given=self.given)


@prune_filters.case("the smallest filters go, and all three layers shrink")
def removes_the_smallest(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw)
    new, old = problem.run(answer).get_parameter("0.weight"), problem.conv.weight
    distances = (new.detach().cpu()[:, None] - old.detach().cpu()).abs().flatten(2).amax(dim=2)
    nearest = distances.min(dim=1)
    expect(nearest.values.max() < 1e-5, "The new `conv` has a filter that the old one does not have.")
    found = sorted(nearest.indices.tolist())
    expect_close(found, problem.kept, "the list of kept filters", mistakes={WRONG_FILTERS: found}, given=problem.given)


@prune_filters.case("the output is the same as with those channels set to zero")
def equals_masking(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw)
    problem.expect_output(problem.run(answer))


@prune_filters.case("biases and settings are kept, and the channel counts are correct")
def keeps_settings(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw, unusual=True)
    layers = problem.run(answer)
    counts = ("out_channels", "num_features", "in_channels")
    kept = (("in_channels", *_CONV_SETTINGS), ("eps", "momentum"), ("out_channels", *_CONV_SETTINGS))
    for name, old, new, count, settings in zip(_NAMES, problem.layers, layers, counts, kept, strict=True):
        for key, wanted in ({count: len(problem.kept)} | {key: getattr(old, key) for key in settings}).items():
            found = getattr(new, key)
            expect(found == wanted, f"The new `{name}.{key}` is {found}; it should be {wanted}.", SETTING_WRONG)
    problem.expect_output(layers)


@prune_filters.case("the new layers keep the mode, can train, and have their own memory")
def are_independent(answer: Answer, draw: Draw) -> None:
    for training in (False, True):
        problem = _Problem(draw, unusual=True)
        problem.layers.train(training)
        for name, old, new in zip(_NAMES, problem.layers, problem.run(answer), strict=True):
            expect(new.training == training, f"`{name}.training` was {training}; the new one's is not.", MODE_LOST)
            for key, parameter in new.named_parameters():
                expect(parameter.requires_grad and parameter.is_leaf, f"The new `{name}.{key}` cannot train.")
            for key, tensor in new.state_dict().items():
                shared = shares_memory(tensor, old.state_dict()[key])
                expect(not shared, f"Training the new `{name}` would change `{key}` in the old one.", MEMORY_SHARED)


@prune_filters.case("the new layers are on the device of the old ones")
def follows_the_device(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw)

    def call(device: torch.device) -> None:
        for name, layer in zip(_NAMES, answer(*problem.layers.to(device), problem.count), strict=True):
            for key, tensor in layer.state_dict().items():
                evidence = f"The old layers were on another device, but the new `{name}.{key}` is on {tensor.device}."
                expect(tensor.device == device, evidence, WRONG_DEVICE)

    expect_follows_device(call)
