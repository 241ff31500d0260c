"""Finds the operation that first made a NaN or an infinity, if one goes on to spoil the model."""

import math

from torch import Tensor

from autograder.diagnosis.events import NotFinite
from autograder.diagnosis.places import Place, here
from autograder.diagnosis.pytorch.records import Backward
from autograder.diagnosis.pytorch.scene import Operation, Scene
from autograder.diagnosis.pytorch.shapes import LOSSES

# Any other operation only passes such a value on, or overflows.
RISKY = {"log", "log2", "log10", "log1p", "sqrt", "rsqrt", "div", "reciprocal", "pow", "exp", "acos", "asin", "atanh"}
RISKY |= {"arccos", "arcsin", "logit", "softmax", "log_softmax", "logsumexp", "std", "var", "mean", "xlogy", *LOSSES}
_ON_A_GPU_EVERY, _CLOSELY, _ALL_EVERY = 50, 100, 10  # Updates.


def _is_finite(tensor: Tensor) -> bool:
    if not tensor.is_floating_point() or tensor.is_sparse:
        return True
    return math.isfinite(tensor.detach().sum()) or bool(tensor.detach().isfinite().all())


def _has_no_slope(operation: Operation, output: Tensor) -> bool:
    """Whether a finite result has an infinite derivative."""
    name, power = operation.name, operation.argument(1, "exponent")
    if name == "sqrt" or (name == "pow" and isinstance(power, float) and 0 < power < 1):
        return not output.detach().all()
    return name in ("acos", "asin", "arccos", "arcsin") and bool((operation.tensors[0].detach().abs() == 1).any())


class NonFinite:
    def __init__(self, scene: Scene) -> None:
        self._scene, self._log = scene, scene.log
        self._made: tuple[Place, str] | None = None
        self._steep: tuple[Place, str] | None = None
        self._last_made: tuple[Place, str] | None = None
        self._loss_is_finite, self._is_spoiled, self._backward_at = True, False, Place()
        for name in RISKY:
            scene.on_operation[name].append(self._operation)
        scene.before_backward.append(self._backward)
        scene.after_update.append(self._update)
        scene.watch.summaries.append(self._buffers)

    def _is_due(self, tensor: Tensor) -> bool:
        """Reading a value makes the program wait for the GPU."""
        updates = self._log.updates
        is_due = tensor.is_cpu or updates < _ON_A_GPU_EVERY or updates % _ON_A_GPU_EVERY == 0
        if not is_due:
            self._log.cannot_check(f"On a GPU, NaN is looked for in only one of {_ON_A_GPU_EVERY} later updates.")
        return is_due and not self._is_spoiled

    def _operation(self, operation: Operation) -> None:
        output = operation.output
        if output is None or self._made or not self._is_due(output):
            return
        if _is_finite(output):
            if output.requires_grad and not self._steep and _has_no_slope(operation, output):
                self._steep = here(), f"`{operation.name}`"
            return
        given = [tensor.detach() for tensor in operation.tensors if tensor is not output and tensor.is_floating_point()]
        if any(tensor.isnan().any() for tensor in given):
            self._made = self._last_made = here(), "The data, or an overflow before this line,"
        elif output.detach().isnan().any() or all(map(_is_finite, given)):
            self._made = self._last_made = here(), f"`{operation.name}`"

    def _backward(self, roots: list[Tensor], backward: Backward) -> None:
        self._backward_at = backward.place
        self._loss_is_finite = all(_is_finite(root) for root in roots if self._is_due(root))

    def _update(self, updated: list[Tensor], sources: list[Backward]) -> None:
        made, steep, self._made, self._steep = self._made, self._steep, None, None
        if not updated or not self._is_due(updated[0]):
            return
        # A NaN in the backward pass flows on to the first layer, so later that one is usually enough.
        is_routine = self._log.updates > _CLOSELY and self._log.updates % _ALL_EVERY and self._loss_is_finite
        looked_at = updated[:1] if is_routine and not (made or steep) else updated
        spoiled = next((tensor for tensor in looked_at if not _is_finite(tensor)), None)
        if spoiled is None:
            if made or self._last_made:
                self._buffers()
            return
        self._is_spoiled = True
        reached = f"the weights ({self._scene.leaf(spoiled).name})"
        reached += " and the optimizer's state" if (held := self._scene.leaf(spoiled).holder) and held.has_state else ""
        is_forward = not self._loss_is_finite
        if not (made or steep) and spoiled.grad is not None and _is_finite(spoiled.grad) and not is_forward:
            made = here(), f"The update itself, in {str(spoiled.dtype).removeprefix('torch.')},"
        place, operation = (made if is_forward else steep or made) or (self._backward_at, "An overflow")
        self._log.add(NotFinite(place, operation, "forward" if is_forward else "backward", reached))

    def _buffers(self) -> None:
        """A batch that is skipped has already been through BatchNorm."""
        made, self._last_made = self._last_made, None
        for model, _ in self._scene.models.alive() if made and not self._is_spoiled else ():
            for name, buffer in model.named_buffers():
                if made and name.endswith(("running_mean", "running_var")) and not _is_finite(buffer):
                    self._is_spoiled = True
                    return self._log.add(NotFinite(*made, "forward", f"BatchNorm's statistics (`{name}`)"))
        return None
