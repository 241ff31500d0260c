"""A model, a loss and an optimizer that note the state of `autocast` each time that they are used."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch import Tensor, nn

from autograder.checking import (
    Draw,
    Mistake,
    expect,
    expect_follows_device,
    expect_same_modes,
    expect_same_parameters,
    fail,
    matches,
)
from autograder.checking.mistakes import WRONG_DEVICE
from autograder.lessons import mistakes as shared
from autograder.lessons.awkward import network, optimizer_for
from autograder.lessons.mistakes import INPUT_ALTERED, NO_GRAPH, TARGET_ALTERED

MODEL_CONVERTED = Mistake(
    "model-converted",
    "You converted the model itself to another dtype.",
    "That rounds the weights, and small updates are lost. Leave it in float32: `autocast` converts what each "
    "operation needs.",
)
NO_AUTOCAST = Mistake(
    "no-autocast",
    "The model ran outside `autocast`.",
    "`torch.autocast(...)` does nothing by itself. The call of the model must be inside its `with` block.",
)
OTHER_KIND = Mistake(
    "autocast-for-other-device",
    "Your `autocast` block is for another kind of device than the data's.",
    "Such a block has no effect, and gives no error. Take the kind from the data, with `x.device.type`.",
)
OTHER_DTYPE = Mistake(
    "autocast-in-other-dtype",
    "Your `autocast` block uses another dtype than the exercise asks for.",
    "Always pass `dtype=`. Without it you get bfloat16 on a CPU, but float16 on a GPU.",
)
LOSS_OUTSIDE = Mistake(
    "loss-outside-autocast",
    "The loss is computed outside the `autocast` block.",
    "The model's output can be in 16 bits. Inside the block the usual losses convert it to float32, and outside "
    "they do not.",
)
BACKWARD_INSIDE = Mistake(
    "backward-in-autocast",
    "`backward()` runs inside the `autocast` block.",
    "There `autocast` also converts the backward pass of parts that the model keeps in float32. End the block after "
    "the loss.",
)
STEP_INSIDE = Mistake(
    "step-in-autocast",
    "The optimizer steps inside an `autocast` block.",
    "`autocast` keeps its 16-bit copies of the weights until the block ends. Put only the forward pass and the loss "
    "in it.",
)
KIND_NOT_A_STRING = Mistake(
    "device-kind-not-a-string",
    "You gave `autocast` something else than the name of a kind of device.",
    'Its first argument is a string such as "cpu". `x.device.type` is one, and `x.device` is not.',
)
_ZEROS_FOR_UNUSED = shared.ZEROS_NOT_NONE.because(
    "Weight decay moves a parameter that has zeros as its gradient. Leave None in one that is frozen or unused."
)
AUTOCAST_ERRORS = {
    KIND_NOT_A_STRING: "Expected `device_type` of type `str`",
    NO_GRAPH: "does not require grad and does not have a grad_fn",
}

Batch = tuple[Tensor, Tensor]
LossFunction = Callable[[Tensor, Tensor], Tensor]


class Model(nn.Module):
    """If `in_float32`, it computes in float32 inside any block, so that no verdict rests on 16-bit rounding."""

    def __init__(self, inner: nn.Module, in_float32: bool = True) -> None:
        super().__init__()
        self.inner, self.in_float32 = inner, in_float32
        self.note: Callable[[nn.Module, Tensor], None] = lambda model, x: None

    def forward(self, x: Tensor) -> Tensor:
        self.note(self, x)
        if not self.in_float32:
            return self.inner(x)
        with torch.autocast(x.device.type, enabled=False):
            return self.inner(x.float())


def lopsided_error(output: Tensor, y: Tensor) -> Tensor:
    return (output - 2 * y).square().mean()


def regression(draw: Draw, count: int, outputs: int = 0) -> tuple[Model, list[Batch]]:
    """In an awkward case the last of several batches is in 16 bits, so that a conversion of the data shows."""
    size, inputs, outputs = draw.size(4, 6), draw.size(), outputs or draw.size()
    batches = [(draw.normal(size, inputs), draw.normal(size, outputs)) for _ in range(count)]
    if draw.awkward and count > 1:
        batches[-1] = batches[-1][0].half(), batches[-1][1].half()
    return Model(network(draw, inputs, outputs)), batches


def expect_no_extra_zeros(found: dict[str, Tensor], right: dict[str, Tensor]) -> None:
    for name in found:
        expect(name in right or found[name].any(), f"The loss gives `{name}` no gradient.", _ZEROS_FOR_UNUSED)


def partly_stale(found: dict[str, Tensor], right: dict[str, Tensor], stale: dict[str, Tensor]) -> dict[str, Tensor]:
    """What comes out if only those parameters were cleared whose gradient in `found` is right."""
    return {name: one if matches(found.get(name), one) else stale[name] for name, one in right.items()}


@dataclass(frozen=True)
class Update:
    """`batch` is the place of the batch that the model saw last."""

    batch: int
    gradients: dict[str, Tensor]


class Run:
    """What an answer trains with. `twin` is a copy of the model for the oracle, with an optimizer of its own."""

    def __init__(
        self,
        draw: Draw,
        model: Model,
        batches: Sequence[Batch],
        dtype: torch.dtype,
        loss: LossFunction = lopsided_error,
    ) -> None:
        self.model, self.twin, self.batches, self.dtype, self.loss = model, copy.deepcopy(model), batches, dtype, loss
        self.optimizer, self.twin_optimizer = (
            optimizer_for(draw, one.parameters(), 0.05, momentum=0.5) for one in (model, self.twin)
        )
        self.kind = draw.device.type
        self.latest = -1  # The place of the batch that the model saw last.
        self.overflows: set[int] = set()  # The places of the batches whose gradient is not finite.
        # The parameter whose gradient is then infinite, and the sign. With NaN as the sign, the loss is NaN too.
        self.spoiled = "inner.head.weight", 1.0
        self.passes = self.losses = 0
        self.updates: list[Update] = []
        self.slopes: list[float] = []  # The factor that each backward pass gave its loss.
        self.backward_came_first = False  # Whether the latest update had a backward pass before it.
        self._slopes_used = 0
        self._blocks: list[str] = []
        self._backward_inside = False

    def update_twin(self, gradients: dict[str, Tensor]) -> None:
        for name, parameter in self.twin.named_parameters():
            parameter.grad = gradients[name].clone() if name in gradients else None
        self.twin_optimizer.step()

    def loss_fn(self, output: Tensor, y: Tensor) -> Tensor:
        expect(self.latest >= 0, "`loss_fn` was called before the model.")
        target = self.batches[self.latest][1]
        expect(not matches(output, target, 0), "`loss_fn` got `y` first.", shared.LOSS_ARGUMENTS_SWAPPED)
        expect(matches(y, target, 0), _altered("y", y, target), TARGET_ALTERED)
        expect(torch.is_autocast_enabled(self.kind), "The model ran inside it, and `loss_fn` did not.", LOSS_OUTSIDE)
        advice = shared.OUTPUT_ALTERED.because("`autocast` chooses the dtypes. Convert nothing by hand.")
        is_rounded = self.model.in_float32 and output.element_size() < 4
        expect(not is_rounded, f"The model gave float32, and `loss_fn` got {output.dtype}.", advice)
        if self.model.in_float32:
            shapes = f"The model gave the shape {tuple(target.shape)}, and `loss_fn` got {tuple(output.shape)}."
            expect(output.shape == target.shape, shapes, shared.OUTPUT_ALTERED)
        self.losses += 1
        loss = self.loss(output, y)
        if loss.requires_grad:
            loss.register_hook(self._note_backward)
        if loss.requires_grad and self.latest in self.overflows:
            name, sign = self.spoiled
            weight = self.model.get_parameter(name)[0, 0]
            weight.register_hook(lambda gradient: gradient * torch.inf)
            loss = loss + (weight - weight.detach()) * sign
        return loss

    @contextmanager
    def watched(self) -> Iterator[None]:
        self.model.note = lambda model, x: self._note_forward(model, x)  # A copy of the model must call this Run too.
        with (
            self._noting_blocks(),
            self.optimizer.register_step_pre_hook(self._note_step),
            self.optimizer.register_step_post_hook(self._note_update),
            expect_same_modes(self.model),
            expect_same_parameters(self.model),
        ):
            yield
            _expect_float32(self.model)
        self._expect_backward_outside()
        expect(not torch.is_autocast_enabled(self.kind), "`autocast` is still on after your function has returned.")
        expect(self.latest >= 0, "The model was never called.")
        expect(self.losses, "`loss_fn` was never called.", shared.LOSS_FN_NOT_USED)

    def expect_block_follows_device(self, call: Callable[[Batch], object]) -> None:
        """Runs `call` on another kind of device, as far as the first forward pass."""

        def on(device: torch.device) -> None:
            def stop(_: nn.Module, x: Tensor) -> NoReturn:
                expect(
                    x.device == device, f"`x` was on another device, but reached the model on {x.device}.", WRONG_DEVICE
                )
                self._expect_block("cpu", device.type, "The model and the data were on a stand-in for a GPU.")
                raise _Seen

            x, y = self.batches[0]
            self.model.to(device).note = stop
            with self._noting_blocks(stand_in=device.type), suppress(_Seen):
                call((x.to(device), y.to(device)))

        expect_follows_device(on)

    @contextmanager
    def _noting_blocks(self, stand_in: str = "") -> Iterator[None]:
        """`autocast` refuses the `stand_in`. So a block for it becomes one for the CPU, with a GPU's default dtype."""
        start, enter = torch.autocast.__init__, torch.autocast.__enter__

        def noted_start(
            block: Any, device_type: Any, dtype: Any = None, enabled: bool = True, *rest: Any, **more: Any
        ) -> None:
            kind = device_type.partition(":")[0] if isinstance(device_type, str) else None
            if kind == stand_in:
                device_type, dtype = "cpu", dtype or torch.float16
            start(block, device_type, dtype, enabled, *rest, **more)
            block.asked_for = kind if enabled else ""

        def noted_enter(block: Any) -> Any:
            if kind := getattr(block, "asked_for", block.device):
                self._blocks.append(kind)
            return enter(block)

        with patch.multiple(torch.autocast, __init__=noted_start, __enter__=noted_enter):
            yield

    def _expect_block(self, kind: str, asked_for: str, given: str) -> None:
        if self._blocks and asked_for not in self._blocks:
            fail(f'{given} Your block is for "{self._blocks[-1]}".', OTHER_KIND)
        expect(torch.is_autocast_enabled(kind), "`autocast` was off when the model was called.", NO_AUTOCAST)
        found = torch.get_autocast_dtype(kind)
        expect(found == self.dtype, f"{given} Your block uses {found}; it should use {self.dtype}.", OTHER_DTYPE)

    def _note_forward(self, model: nn.Module, x: Tensor) -> None:
        _expect_float32(model)
        places = [place for place, (one, _) in enumerate(self.batches) if one.to(x.dtype).equal(x)]
        given = self.batches[places[0] if places else 0][0]
        expect(places and given.dtype == x.dtype, _altered("x", x, given), INPUT_ALTERED)
        self.latest = places[0]
        self.passes += 1
        expect(model.training, "The model ran in evaluation mode.", shared.RAN_IN_OTHER_MODE)
        self._expect_block(self.kind, self.kind, f'The data is on "{self.kind}".')

    def _note_backward(self, slope: Tensor) -> None:
        self._backward_inside |= torch.is_autocast_enabled(self.kind)
        self.slopes.append(slope.item())

    def _expect_backward_outside(self) -> None:
        expect(not self._backward_inside, "`autocast` was on during the backward pass.", BACKWARD_INSIDE)

    def _note_step(self, *_: object) -> None:
        self._expect_backward_outside()
        expect(not torch.is_autocast_enabled(self.kind), "`autocast` was on during `step()`.", STEP_INSIDE)

    def _note_update(self, *_: object) -> None:
        """After the step, because a closure makes its gradients within it. This optimizer leaves them as they are."""
        found = {name: one.grad.clone() for name, one in self.model.named_parameters() if one.grad is not None}
        self.updates.append(Update(self.latest, found))
        self.backward_came_first, self._slopes_used = len(self.slopes) > self._slopes_used, len(self.slopes)


class _Seen(BaseException):
    """Ends a call that has shown all that the case needs."""


def _expect_float32(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        expect(parameter.dtype == torch.float32, f"`{name}` is now {parameter.dtype}.", MODEL_CONVERTED)


def _altered(name: str, found: Tensor, given: Tensor) -> str:
    forms = [f"{one.dtype} of shape {tuple(one.shape)}" for one in (given, found)]
    if forms[0] == forms[1]:
        return f"`{name}` arrived with other values."
    return f"`{name}` was {forms[0]}, and arrived as {forms[1]}."
