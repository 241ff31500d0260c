"""An update that goes through float32 copies of 16-bit weights."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from autograder.checking import (
    Answer,
    Draw,
    Mistake,
    expect,
    expect_close,
    expect_same_modes,
    expect_same_parameters,
    fail,
    matches,
    new_exercise,
)
from autograder.checking.expectations import otherwise
from autograder.checking.mistakes import GRADIENT_IS_NONE, WRITE_WAS_RECORDED
from autograder.lessons import mistakes as shared
from autograder.lessons.awkward import network, optimizer_for
from autograder.lessons.mistakes import DTYPE_CHANGED, NO_STEP, ZEROS_NOT_NONE
from autograder.lessons.precision.mistakes import expect_nothing

NO_GRADIENTS = Mistake(
    "masters-have-no-gradient",
    "The optimizer stepped while the masters had no gradients.",
    "`backward()` fills the `.grad` of the model only. Give each master its parameter's gradient before the step, "
    "and clear only after that.",
)
MASTERS_ROUNDED = Mistake(
    "masters-rounded",
    "A master lost its extra digits.",
    "Those digits are the small updates that are waiting. Values go only from the masters to the model, never back.",
)
NOT_COPIED_BACK = Mistake(
    "masters-not-copied-back",
    "The model did not get the new values of the masters.",
    "After the step, write each master into its parameter with `copy_`. `parameter = ...` changes only a variable.",
)
OTHER_VALUES = Mistake(
    "not-the-rounded-masters",
    "The masters are right, but a parameter does not hold the rounded value of its master.",
    "Write the whole value of each master, after the step. `copy_` rounds it once, to the parameter's own dtype, which "
    "may be float16 or bfloat16.",
)
GRADIENT_ALTERED = Mistake(
    "master-gets-other-gradient",
    "A master got another gradient than the one that its parameter had.",
    "float32 holds every 16-bit number exactly. Convert straight to it, and do not clip or scale.",
)
GRADIENT_NOT_PASSED = Mistake(
    "gradient-not-passed-on",
    "A parameter had a gradient, but its master got none.",
    "Pass on every gradient that is not None, in every call. Zeros count too: momentum and weight decay then act.",
)
MISPAIRED = Mistake(
    "masters-mispaired",
    "A parameter was paired with the master of another.",
    "`masters` has the order of `model.parameters()`, frozen ones included. The optimizer's groups and "
    "`state_dict()` can have another order or other items.",
)
STALE_GRADIENTS = shared.STALE_GRADIENTS.because(
    "`optimizer.zero_grad()` clears only the masters, and `model.zero_grad()` only the model. Neither of the two may "
    "keep a gradient for the next step."
)

master_update = new_exercise(
    "master_update",
    errors={
        shared.DTYPES_DO_NOT_MATCH.because("A gradient must have the dtype of its tensor. Use `.float()`."): (
            "attempting to assign a gradient with dtype"
        ),
        MISPAIRED: r"assign a gradient of size|zip\(\) argument \d is (shorter|longer)|must match the size"
        "|size mismatch for",
        GRADIENT_IS_NONE: r"'NoneType' object has no attribute '(float|to|data|detach|clone|type|zero_|copy_|add_)'"
        r"|must be Tensor, not NoneType",
        WRITE_WAS_RECORDED: "leaf Variable that requires grad is being used in an in-place",
    },
    hints=[
        "There are four jobs: gradients to the masters, the step, clearing the model, and values back to the model.",
        "`zip(model.parameters(), masters)` gives the pairs. Where a parameter's `.grad` is None, its master's must "
        "be None too, and not the one from the last step.",
        "Clear the model to None, not to zeros. Write back with `copy_`, inside `torch.no_grad()`.",
    ],
)

Gradients = dict[str, Tensor]


class _Training:
    """The usual gradients are small multiples of 1/8, so they and their sums are exact in 16 bits."""

    def __init__(self, draw: Draw, dtype: torch.dtype, rate: float, **settings: Any) -> None:
        self.draw, self.dtype, self.model = draw, dtype, network(draw, draw.size(), draw.size())
        if draw.awkward:
            self.model.head.gain = nn.Parameter(draw.normal())
        self.masters = {name: one.detach().clone() for name, one in self.model.named_parameters()}
        self.twins = {name: one.clone() for name, one in self.masters.items()}
        if draw.awkward:
            self.model.spare.weight.requires_grad_(False)  # The first one: to skip it shifts every pair after it.
            self.masters = {name: nn.Parameter(one) for name, one in self.masters.items()}
        self.parameters = dict(self.model.to(dtype).named_parameters())
        self.optimizer, self.twin_optimizer = (
            optimizer_for(draw, one.values(), rate, **settings) for one in (self.masters, self.twins)
        )
        self.given: list[Gradients] = []
        self.seen: list[Gradients] = []  # What the optimizer found, in each of its steps in the latest call.
        self.optimizer.register_step_post_hook(self._note_step)

    def _note_step(self, *_: object) -> None:
        self.seen.append({name: one.grad.clone() for name, one in self.masters.items() if one.grad is not None})

    def _gradient(self, name: str, sizes: Sequence[float]) -> Tensor:
        shape = self.masters[name].shape
        if not sizes:
            return (1 + self.draw.integers(*shape, below=16)) / 8
        return (
            (self.draw.normal(*shape).clamp(-3, 3) * sizes[list(self.masters).index(name) % len(sizes)])
            .to(self.dtype)
            .float()
        )

    def expect_step(
        self, answer: Answer, without: Collection[str] = (), all_zero: bool = False, sizes: Sequence[float] = ()
    ) -> None:
        """The parameters in `without` get no gradient, and with `all_zero` the others get one of zeros.

        With `sizes`, the gradients take turns to be about that large, and use all the digits of the dtype.
        """
        used = [name for name, one in self.parameters.items() if one.requires_grad and not name.startswith("spare")]
        given = {name: self._gradient(name, sizes) * (not all_zero) for name in used if name not in without}
        self.given.append(given)
        torch.stack([(self.parameters[name].float() * one).sum() for name, one in given.items()]).sum().backward()
        for name, twin in self.twins.items():
            twin.grad = given.get(name)
        self.twin_optimizer.step()

        old_masters, old_model = _copies(self.masters), _copies(self.parameters)
        self.seen.clear()
        with expect_same_parameters(self.model), expect_same_modes(self.model):
            result = answer(self.model, list(self.masters.values()), self.optimizer)
        call = f"call {len(self.given)}"
        self._expect_masters(old_masters, f"the masters after {call}")
        if sizes and self.seen:  # A tiny gradient hardly moves a master under SGD, but it would under Adam.
            with otherwise(GRADIENT_ALTERED):
                seen = {name: self.seen[0].get(name) for name in given}
                expect_close(seen, given, f"the masters' gradients in {call}", tolerance=0)
        for name, parameter in self.parameters.items():
            expect(
                parameter.dtype == self.dtype, f"`{name}` was {self.dtype}; now it is {parameter.dtype}.", DTYPE_CHANGED
            )
        rounded = {name: one.detach().to(self.dtype) for name, one in self.masters.items()}
        what = f"the model after {call}"
        with otherwise(OTHER_VALUES):
            expect_close(_copies(self.parameters), rounded, what, tolerance=0, mistakes={NOT_COPIED_BACK: old_model})
        expect_nothing(result)

    def _expect_masters(self, old: Gradients, what: str) -> None:
        found = _copies(self.masters)
        if matches(found, self.twins, 1e-5):
            return
        skipped = shared.UPDATES_MISCOUNTED.because("Make an update in every call. Gradients of zeros count too.")
        unmoved = skipped if len(self.given) > 1 else NO_STEP
        expect(
            self.seen, "The optimizer made no update.", unmoved if matches(found, old, 0) else shared.OPTIMIZER_NOT_USED
        )
        if any(one.any() for one in self.given[-1].values()) and not any(
            one.any() for step in self.seen for one in step.values()
        ):
            fail("The model had gradients when your function was called.", NO_GRADIENTS)
        mistakes = dict.fromkeys(self._causes(found), found)
        given = "".join(
            f"`{name}` got no gradient from this batch. " for name in self.given[0] if name not in self.given[-1]
        )
        expect_close(found, self.twins, what, tolerance=1e-5, start=old, mistakes=mistakes, given=given.strip())

    def _causes(self, found: Gradients) -> Sequence[Mistake]:
        wrong = [name for name, one in found.items() if not matches(one, self.twins[name], 1e-5)]
        if all(matches(found[name], self.twins[name].to(self.dtype).float(), 0) for name in wrong):
            return [MASTERS_ROUNDED]
        if len(self.seen) > 1:
            return [shared.EXTRA_STEPS]
        seen, given = self.seen[0], self.given[-1]
        extra = {name: one for name, one in seen.items() if name not in given}
        sums = {name: sum(step.get(name, 0) for step in self.given) for name in given}
        if any(one.any() for one in extra.values()) or (matches(seen, sums) and not matches(seen, given)):
            return [STALE_GRADIENTS]
        if extra:
            advice = "An optimizer skips None, but not zeros. Clear to None, and pass None on to the master."
            return [ZEROS_NOT_NONE.because(advice)]
        if seen.keys() != given.keys():
            return [GRADIENT_NOT_PASSED]
        return [] if matches(seen, given, 0) else [GRADIENT_ALTERED]


def _copies(tensors: dict[str, Any]) -> dict[str, Tensor]:
    return {name: one.detach().clone() for name, one in tensors.items()}


@master_update.case("the masters get the update, and the model gets their rounded values")
def one_update(answer: Answer, draw: Draw) -> None:
    _Training(draw, torch.bfloat16, 0.1).expect_step(answer)


@master_update.case("small updates add up in the masters, each from its own batch alone")
def small_updates(answer: Answer, draw: Draw) -> None:
    training = _Training(draw, torch.bfloat16, 0.001)
    for _ in range(3):
        training.expect_step(answer)


@master_update.case("in float16 with momentum, a parameter that gets no gradient stays as it is")
def missing_gradients(answer: Answer, draw: Draw) -> None:
    training = _Training(draw, torch.float16, 0.05, momentum=0.9)
    training.expect_step(answer, without=["body.3.bias"])
    training.expect_step(answer, without=["head.weight"])
    training.expect_step(answer, all_zero=True)


@master_update.case("very small and very large gradients reach the masters with all their digits")
def any_gradient(answer: Answer, draw: Draw) -> None:
    for dtype, sizes in [(torch.bfloat16, [1e-20, 1, 1e8]), (torch.float16, [1e-6, 1, 2e4])]:
        _Training(draw, dtype, 0.1 / sizes[-1]).expect_step(answer, sizes=sizes)
