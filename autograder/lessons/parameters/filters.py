"""Removing whole filters, so that the layers really become smaller."""

from typing import Any

import torch
from torch import nn

from autograder.checking import (
    Answer,
    Draw,
    Mistake,
    OneOf,
    expect,
    expect_close,
    expect_follows_device,
    expect_same_modes,
    expect_same_parameters,
    expect_type,
    expect_unchanged,
    new_exercise,
    shares_memory,
)
from autograder.checking.expectations import otherwise
from autograder.checking.mistakes import WRONG_DEVICE
from autograder.lessons import mistakes as shared
from autograder.lessons.mistakes import MEMORY_SHARED, NOT_A_PARAMETER
from autograder.lessons.parameters.mistakes import BAD_K, IN_PLACE_ON_LEAF, NO_LENGTH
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
FILTER_COUNT_OFF = Mistake(
    "filter-count-off",
    "A new tensor has one channel too many or too few.",
    "In sorted order, the `count` smallest are at the positions 0 to `count - 1`.",
)
ALL_FILTERS_GONE = Mistake(
    "all-filters-gone",
    "With `count` 0, no filter is left.",
    "The slice `[:-count]` is then empty, and the index `count - 1` is the last position.",
)
CANNOT_TRAIN = shared.PARAMETER_FROZEN.because(
    "A new weight or bias must be an `nn.Parameter` that requires a gradient. Indexing a parameter gives a "
    "plain tensor."
)
TENSORS_DIFFER = Mistake(
    "tensors-differ",
    "A new layer does not have the same parameters and buffers as the old one.",
    "A new `Conv2d` has a bias unless you pass `bias=False`, so look at each old one. BatchNorm's running "
    "statistics must stay buffers.",
)
VALUES_NOT_KEPT = Mistake(
    "values-not-kept",
    "A new tensor does not hold the old values of the channels that stay.",
    "A new layer starts with values of its own. Copy every weight, bias and statistic, with the same indices in the "
    "same order, and do not rescale them.",
)
OLD_LAYER_RETURNED = MEMORY_SHARED.because("Return new layers, also when no filter goes.")

prune_filters = new_exercise(
    "prune_filters",
    errors=IN_PLACE_ON_LEAF
    | BAD_K
    | NO_LENGTH
    | {
        BIAS_ASSUMED: "'NoneType' object (is not subscriptable|has no attribute '(data|detach|clone|index_select)')",
        NOT_A_PARAMETER: "cannot assign .* as parameter",
    },
    hints=[
        "First find the indices of the filters that stay. The same indices then select from every tensor.",
        "A deep copy of a layer keeps its settings, its mode and its device. Then give it smaller tensors.",
        "Wrap a new weight or bias in `nn.Parameter`. Assign a buffer as a plain tensor. Correct the channel counts.",
    ],
)

_NAMES = ("conv", "norm", "next_conv")
_CONV_SETTINGS = ("kernel_size", "stride", "padding", "dilation")


class _Problem:
    def __init__(self, draw: Draw, biases: tuple[bool, bool] = (False, False), count: int | None = None) -> None:
        """With a bias, the layers also have settings that are not the defaults. A negative `count` is from the end."""
        self.channels, inputs, outputs = draw.integer(8, 9), *draw.shuffled([2, 3])
        self.count = draw.integer(2, 3) if count is None else count % self.channels
        first: dict[str, Any] = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}
        second: dict[str, Any] = {"stride": (1, 2), "padding": (2, 1), "dilation": (2, 1)}
        averaging: dict[str, Any] = {"eps": 0.05, "momentum": 0.3 if biases[0] else None}
        if not any(biases):
            first = second = averaging = {}
        self.conv = nn.Conv2d(inputs, self.channels, (3, 2), bias=biases[0], **first)
        self.norm = nn.BatchNorm2d(self.channels, **averaging)
        self.next_conv = nn.Conv2d(self.channels, outputs, (2, 1), bias=biases[1], **second)
        self.layers = trained(draw, nn.Sequential(self.conv, self.norm, self.next_conv)).eval()
        self.x = draw.normal(4, inputs, 5, 6)

        # From small to large. Filter 0 always goes and the last always stays, so no slice is right.
        order = [0, *draw.shuffled(range(1, self.channels - 1)), self.channels - 1]
        self.kept = sorted(order[self.count :])
        weight = self.conv.weight.detach()
        weight[order[-1]] = -weight[order[-1]].abs()  # A sum with signs would drop this one,
        weight[0, 0, 0, 0] = 50  # and a sum of squares would keep this one.
        for rank, index in enumerate(order):
            weight[index] *= (2 + 0.2 * rank) / weight[index].abs().sum()
        if self.conv.bias is not None:
            self.conv.bias.detach()[0] = 3  # So would a sum that includes the bias.

    def run(self, answer: Answer) -> nn.Sequential:
        """Calls the answer, and makes sure that the new layers have the right sizes and filters."""
        shapes = {name: list(tensor.shape) for name, tensor in self.layers.state_dict().items()}
        with (
            expect_unchanged(conv=self.conv, norm=self.norm, next_conv=self.next_conv),
            expect_same_modes(self.layers),
            expect_same_parameters(self.layers),
        ):
            result = answer(*self.layers, self.count)
        result = expect_type(tuple(result) if isinstance(result, list) else result, tuple)
        expect(len(result) == 3, f"The length of the result is {len(result)}; it should be 3.")
        for index, (name, old, new) in enumerate(zip(_NAMES, self.layers, result, strict=True)):
            state = expect_type(new, type(old), f"the new `{name}`").state_dict()
            for kind in ("parameters", "buffers"):
                yours, right = (sorted(dict(getattr(layer, f"named_{kind}")())) for layer in (new, old))
                expect(
                    yours == right, f"The new `{name}` has the {kind} {yours}; the old one has {right}.", TENSORS_DIFFER
                )
            for key, tensor in state.items():
                before = shapes[f"{index}.{key}"]
                after = [len(self.kept) if size == self.channels else size for size in before]
                if list(tensor.shape) != after:
                    counts = {
                        NOT_SMALLER: [self.channels],
                        FILTER_COUNT_OFF: [len(self.kept) + step for step in (1, -1)],
                    }
                    counts[COUNT_KEPT if self.count else ALL_FILTERS_GONE] = [self.count]
                    mistakes = {
                        mistake: OneOf(*([count if n == self.channels else n for n in before] for count in wrong))
                        for mistake, wrong in counts.items()
                    }
                    what = f"the shape of the new `{name}.{key}`"
                    expect_close(list(tensor.shape), after, what, mistakes=mistakes, given=self.given)
        layers = nn.Sequential(*result)
        found = sorted(self.order(layers))
        expect_close(found, self.kept, "the list of kept filters", mistakes={WRONG_FILTERS: found}, given=self.given)
        return layers

    def order(self, layers: nn.Sequential) -> list[int]:
        """Which old filter each new one is."""
        new, old = layers.get_parameter("0.weight").detach().cpu(), self.conv.weight.detach().cpu()
        nearest = (new[:, None] - old).abs().flatten(2).amax(dim=2).min(dim=1)
        expect(
            nearest.values.max() < 1e-5, "The new `conv` has a filter that the old one does not have.", VALUES_NOT_KEPT
        )
        return nearest.indices.tolist()

    @property
    def given(self) -> str:
        return f"The check asked to remove {self.count} of {self.channels} filters."

    def expect_values(self, layers: nn.Sequential) -> None:
        order, old, new = self.order(layers), self.layers.state_dict(), layers.state_dict()
        for key, tensor in old.items():
            index, kind = key.split(".")
            mistakes: dict[Mistake, object] = {}
            if kind == "num_batches_tracked":
                continue
            wanted = tensor if key == "2.bias" else tensor[:, order] if key == "2.weight" else tensor[order]
            if key == "2.weight":
                mistakes[CHANNELS_MISALIGNED] = tensor[:, : len(order)]
            elif kind.startswith("running"):
                mistakes[STATISTICS_LOST] = torch.full_like(wanted, kind == "running_var")
            with otherwise(lambda: VALUES_NOT_KEPT):
                what = f"the new `{_NAMES[int(index)]}.{kind}`"
                expect_close(new[key], wanted, what, mistakes=mistakes, given=self.given)

    def expect_settings(self, layers: nn.Sequential) -> None:
        counts = ("out_channels", "num_features", "in_channels")
        kept = (("in_channels", *_CONV_SETTINGS), ("eps", "momentum"), ("out_channels", *_CONV_SETTINGS))
        for name, old, new, count, settings in zip(_NAMES, self.layers, layers, counts, kept, strict=True):
            for key, wanted in ({count: len(self.kept)} | {key: getattr(old, key) for key in settings}).items():
                found = getattr(new, key)
                expect(found == wanted, f"The new `{name}.{key}` is {found}; it should be {wanted}.", SETTING_WRONG)

    def expect_output(self, layers: nn.Sequential) -> None:
        """The old layers' output, with the removed channels set to zero after the ReLU."""
        conv, norm, next_conv = layers.eval()
        mask = self.x.new_tensor([index in self.kept for index in range(self.channels)])
        masked = self.next_conv(self.norm(self.conv(self.x)).relu() * mask[:, None, None])
        output = next_conv(norm(conv(self.x)).relu())
        expect_close(output, masked, "the output in evaluation mode", given=self.given)


@prune_filters.case("the smallest filters go, and all three layers shrink")
def removes_the_smallest(answer: Answer, draw: Draw) -> None:
    _Problem(draw).run(answer)


@prune_filters.case("the output is the same as with those channels set to zero")
def equals_masking(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw)
    problem.expect_values(layers := problem.run(answer))
    problem.expect_output(layers)


@prune_filters.case("biases and settings are kept, and the channel counts are correct")
def keeps_settings(answer: Answer, draw: Draw) -> None:
    for biases, count in (((True, False), None), ((False, True), -1)):
        problem = _Problem(draw, biases, count)
        problem.expect_settings(layers := problem.run(answer))
        problem.expect_values(layers)


@prune_filters.case("the new layers keep the mode, can train, and have their own memory, also if `count` is 0")
def are_independent(answer: Answer, draw: Draw) -> None:
    for training, count in ((False, None), (True, 0)):
        problem = _Problem(draw, (True, True), count)
        problem.layers.train(training)
        for name, old, new in zip(_NAMES, problem.layers, problem.run(answer), strict=True):
            expect(new is not old, f"{problem.given} The new `{name}` is the old object.", OLD_LAYER_RETURNED)
            expect(new.training == training, f"`{name}.training` was {training}; the new one's is not.", MODE_LOST)
            for key, parameter in new.named_parameters():
                trains = parameter.requires_grad and parameter.is_leaf
                expect(trains, f"The new `{name}.{key}` will get no `.grad`.", CANNOT_TRAIN)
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
