"""Watches what runs inside an `autocast` block, and what rounding does to updates and to gradients."""

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from autograder.diagnosis.events import BackwardInAutocast, Flattened, OldCopy, Rounding
from autograder.diagnosis.places import Place, here
from autograder.diagnosis.pytorch.gradients import walk
from autograder.diagnosis.pytorch.records import Backward, ById
from autograder.diagnosis.pytorch.scene import Operation, Scene, sequence_number

_CLOSELY, _SAMPLE = 30, 1024  # Updates, and values of each parameter.
_STAIRS = ("round", "floor", "ceil", "trunc", "sign")


def _sample(tensor: Tensor) -> Tensor:
    return tensor.detach().flatten()[:: 1 + tensor.numel() // _SAMPLE]


class Precision:
    def __init__(self, scene: Scene) -> None:
        self._scene, self._log = scene, scene.log
        self._stepped_in_block: ById[tuple[int, Place]] = ById()
        self._before: list[tuple[Tensor, Tensor, Tensor]] = []
        self._stairs: dict[int, tuple[Place, str, set[int]]] = {}
        self._passed: list[tuple[Place, str, set[int]]] = []
        scene.watch.undo.enter_context(register_optimizer_step_pre_hook(self._step))
        scene.before_backward.append(self._backward)
        scene.after_backward.append(self._look_for_zeros)
        scene.after_update.append(self._update)
        for name in _STAIRS:
            scene.on_operation[name].append(self._stair)

    def _stair(self, operation: Operation) -> None:
        output = operation.output
        if output is not None and output.grad_fn and self._log.backwards < _CLOSELY:
            self._stairs[output.grad_fn._sequence_nr()] = (
                here(),
                operation.name,
                {id(one) for one, _ in walk([output])[0]},
            )

    def _look_for_zeros(self, tensors: list[Tensor]) -> None:
        for place, operation, above in self._passed:
            for tensor in (one for one in tensors if id(one) in above and one.grad is not None):
                if not (tensor.grad.is_sparse or tensor.grad.any()):  # type: ignore[union-attr]
                    self._log.add(Flattened(place, self._scene.leaf(tensor).name, operation))

    def _step(self, optimizer: Optimizer, *_: object) -> None:
        self._scene.look(self._note_weights, optimizer)

    def _note_weights(self, optimizer: Optimizer) -> None:
        # During a warm-up, the updates are meant to be small. So look now and then, and not only at the start.
        if self._log.updates >= _CLOSELY and self._log.updates % _CLOSELY:
            return
        tensors = [one for group in optimizer.param_groups if group.get("lr", 1) > 0 for one in group["params"]]
        self._before = [
            (one, _sample(one).clone(), _sample(one.grad) != 0)
            for one in tensors
            if one.element_size() == 2 and one.grad is not None and not one.grad.is_sparse
        ]

    def _update(self, updated: list[Tensor], sources: list[Backward]) -> None:
        before, self._before = self._before, []
        if pushed := sum(int(has_gradient.sum()) for _, _, has_gradient in before):
            still = sum(int(((_sample(one) == old) & has_gradient).sum()) for one, old, has_gradient in before)
            self._log.add(Rounding(here(), str(before[0][0].dtype).removeprefix("torch."), round(still / pushed, 1)))
        if updated and torch.is_autocast_enabled(updated[0].device.type):
            for tensor in updated:
                self._stepped_in_block.put(tensor, (sequence_number(), here()))

    def _backward(self, roots: list[Tensor], backward: Backward) -> None:
        self._passed = [stair for node, stair in self._stairs.items() if node in backward.nodes]
        self._stairs = {}
        if backward.stores and any(torch.is_autocast_enabled(root.device.type) for root in roots):
            self._log.add(BackwardInAutocast(backward.place))
        # A weight that enters this graph before its last step does so as the copy that autocast has kept.
        for tensor, last_use in walk(roots)[0] if self._stepped_in_block else ():
            stepped_at, step = self._stepped_in_block.get(id(tensor), (-1, Place()))
            if last_use < stepped_at:
                return self._log.add(OldCopy(step, self._scene.leaf(tensor).name))
        return None
