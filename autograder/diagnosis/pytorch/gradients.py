"""Follows each gradient from the backward passes that made it, through clipping and scaling, to its clearing."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.nn.utils import clip_grad

from autograder.diagnosis.events import Clip, GraphKept, NeverScaled, Update
from autograder.diagnosis.places import here, path_here
from autograder.diagnosis.pytorch.records import Backward, Leaf
from autograder.diagnosis.pytorch.scene import Scene, sequence_number, tensors_in

_MAX_SOURCES = 256
_GROWS, _SOON = 3, 4
_LEAF: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


def walk(roots: Iterable[Any]) -> tuple[list[tuple[Tensor, int]], set[int]]:
    """A graph's leaves, each with the sequence number of its last use, and the numbers of all its nodes."""
    waiting: list[Any] = [node for root in roots if (node := getattr(root, "grad_fn", root)) is not None]
    seen, numbers, leaves = {None, *waiting}, set(), {}  # type: ignore[var-annotated]
    while waiting:
        node = waiting.pop()
        numbers.add(number := node._sequence_nr())
        for below, _ in node.next_functions:
            if type(below) is _LEAF:
                leaves[below] = max(leaves.get(below, -1), number)
            elif below not in seen:
                seen.add(below)
                waiting.append(below)
    return [(node.variable, number) for node, number in leaves.items()], numbers


def catch_up(tensor: Tensor, leaf: Leaf, *, carefully: bool = False) -> None:
    """Notices that a gradient was cleared, replaced or edited. Through `.data`, only its values show that."""
    if leaf.gradient is None:
        return
    gradient, (reference, version) = tensor.grad, leaf.gradient
    if gradient is not None and id(gradient) == id(reference()):
        if gradient._version == version and not carefully:
            return
        # A gradient that is 0 by itself has not been cleared, but it cannot do harm either.
        if gradient.is_sparse or gradient.any():
            if gradient._version != version:
                leaf.is_edited = True
                if leaf.applied:
                    leaf.forget_gradient()
                leaf.note_gradient(tensor)
            return
        is_cleared = gradient._version != version
    else:
        is_cleared = gradient is None
    if is_cleared and leaf.sources and not leaf.applied and tensor._version == leaf.version:
        leaf.dropped = leaf.sources[-1]
    leaf.forget_gradient()


class Gradients:
    def __init__(self, scene: Scene) -> None:
        self._scene, self._log = scene, scene.log
        self._current: Backward | None = None
        self._touched: list[Tensor] = []
        self._scalings: deque[int] = deque(maxlen=64)  # The nodes in which a GradScaler multiplied a loss.
        self._scale = 1.0
        self._sizes: dict[tuple, tuple[int, int, int]] = {}
        scene.watch.around(torch.autograd, "backward", self._backward)
        scene.watch.around(torch.autograd, "grad", self._grad)
        scene.watch.around(clip_grad, "_clip_grads_with_norm_", self._clip)  # Also if it was imported before us.
        scene.watch.around(torch.nn.utils, "clip_grad_norm_", scene.unseen)
        scene.watch.around(torch.nn.utils, "clip_grad_value_", self._clip)
        scene.after(GradScaler, "scale", self._scaled)
        scene.watch.around(GradScaler, "unscale_", self._unscale)

    def _backward(self, original: Callable, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        return self._pass(lambda: original(tensors, *args, **kwargs), tensors, kwargs.get("inputs"), stores=True)

    def _grad(self, original: Callable, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = (
            inputs
            if isinstance(inputs, Tensor | dict | list | tuple) or not isinstance(inputs, Iterable)
            else tuple(inputs)
        )
        return self._pass(lambda: original(outputs, inputs, *args, **kwargs), outputs, inputs, stores=False)

    def _pass(self, run: Callable[[], Any], roots: Any, only: Any, *, stores: bool) -> Any:
        scene = self._scene
        if not scene.can_look():
            return run()
        is_outermost = not scene.in_backward  # A checkpoint runs passes of its own within this one.
        scene.look(self._begin, tensors_in(roots), tensors_in(only), stores, is_outermost)
        if is_outermost and not scene.optimizers:
            scene.watch.stop_if_enough()
        scene.in_backward += 1
        try:
            return run()
        finally:
            scene.in_backward -= 1
            if is_outermost:
                scene.look(self._end)

    def _begin(self, roots: list[Tensor], only: list[Tensor], stores: bool, is_outermost: bool) -> None:
        scene, (leaves, nodes) = self._scene, walk(roots)
        if is_outermost or self._current is None:
            is_scaled = not nodes.isdisjoint(self._scalings)
            self._current, self._touched = Backward(path_here(), is_scaled, nodes=nodes, stores=stores), []
            self._log.backwards += 1
            for look in scene.before_backward:
                look(roots, self._current)
            self._note_growth(self._current)
        backward, wanted, by_hand = self._current, set(map(id, only)), []
        for tensor, position in leaves:
            leaf = scene.leaf(tensor)
            if (wanted and id(tensor) not in wanted) or id(leaf) in backward.positions:
                continue
            backward.positions[id(leaf)] = position
            leaf.first = leaf.first if leaf.gradients else backward.place
            leaf.gradients, leaf.last = leaf.gradients + 1, backward.place
            # An optimizer that has not stepped yet may be about to, as in SAM. Later, it is only there to clear.
            is_free = not leaf.holder or leaf.gradients > _SOON
            if not (leaf.holder and leaf.holder.tries) and leaf.moved_by_hand(tensor) and is_free:
                leaf.applied = bool(leaf.sources)
                by_hand.append((tensor, leaf))
            if stores:
                self._add(tensor, leaf, backward)
        if by_hand and not any(held.steps for held in scene.all_held):
            stale = next((leaf.name for _, leaf in by_hand if leaf.stale), "")
            self._log.add(Update(backward.place, backward.place, by_hand=True, stale=stale))
            self._log.updates += 1
            scene.updated_at = min(nodes, default=sequence_number())
            for after in scene.after_update:
                after([tensor for tensor, _ in by_hand], [backward])

    def _add(self, tensor: Tensor, leaf: Leaf, backward: Backward) -> None:
        is_other = bool(leaf.sources) and (leaf.sources[-1].path != backward.path or leaf.holder is None)
        catch_up(tensor, leaf, carefully=bool(leaf.applied) or is_other)
        # LBFGS moves the weights between the calls of its closure.
        in_search = (
            leaf.holder is not None and leaf.holder.steps < leaf.holder.tries and leaf.version != tensor._version
        )
        leaf.stale |= bool(leaf.sources) and (bool(leaf.applied) or (in_search and not is_other))
        if leaf.clipped and not leaf.applied and leaf.holder:
            self._log.add(Clip(leaf.clipped, "unfinished"))
        leaf.sources = [backward] if leaf.applied else [*leaf.sources[1 - _MAX_SOURCES :], backward]
        leaf.applied, leaf.clipped, leaf.version = False, None, tensor._version
        leaf.is_scaled |= backward.is_scaled
        self._touched.append(tensor)

    def _end(self) -> None:
        for tensor in self._touched:
            leaf = self._scene.leaf(tensor)
            leaf.note_gradient(tensor)
            if tensor.grad is None:  # A hook has used it and cleared it, within the pass.
                leaf.forget_gradient()
        for look in self._scene.after_backward:
            look(self._touched)
        if self._current:
            self._current.nodes = set()
        self._current, self._touched = None, []

    def _note_growth(self, backward: Backward) -> None:
        """A graph that reaches back before the last update, and is larger each time."""
        size, times, updates = self._sizes.get(backward.path, (0, 0, -1))
        if updates != self._log.updates:
            is_old = min(backward.nodes, default=self._scene.updated_at) < self._scene.updated_at
            times = times + 1 if is_old and len(backward.nodes) > size else 0
            self._sizes[backward.path] = len(backward.nodes), times, self._log.updates
            if times >= _GROWS:
                self._log.add(GraphKept(backward.place, "grows"))

    def _clip(self, original: Callable, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        self._scene.look(self._before_clip, tensors, next(iter([*args, *kwargs.values()]), 0))
        result = self._scene.unseen(original, tensors, *args, **kwargs)
        self._scene.look(self._accept_edits, tensors)
        return result

    def _before_clip(self, tensors: list[Tensor], limit: float) -> None:
        pairs, place = [(tensor, self._scene.leaf(tensor)) for tensor in tensors], here()
        for tensor, leaf in pairs:
            catch_up(tensor, leaf)
        fresh = [leaf for _, leaf in pairs if leaf.sources and not leaf.applied]
        by_hand = any(leaf.gradient is None and tensor.grad is not None and tensor.grad.any() for tensor, leaf in pairs)
        if limit >= 1e9:  # That only measures the norm.
            return
        for leaf in fresh[:1]:
            leaf.clipped = place
        # A limit that was multiplied by the scale is right for scaled gradients.
        if any(leaf.is_scaled and not leaf.is_edited for leaf in fresh) and limit < max(self._scale / 100, 20):
            self._log.add(Clip(place, "scaled"))
        elif fresh or by_hand or any(leaf.gradient and not leaf.sources for _, leaf in pairs):
            self._log.add(Clip(place, "fresh"))
        else:
            self._log.add(Clip(place, "applied" if any(leaf.applied for _, leaf in pairs) else "nothing"))

    def _accept_edits(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if (leaf := self._scene.leaf(tensor)).gradient:
                leaf.note_gradient(tensor)

    def _scaled(self, result: object, scaler: GradScaler, *args: object, **kwargs: object) -> None:
        if scaler.is_enabled():
            self._scale = scaler.get_scale() if scaler._device == "cpu" else scaler._init_scale
            self._scalings += [one.grad_fn._sequence_nr() for one in tensors_in(result) if one.grad_fn]

    def _unscale(self, original: Callable, scaler: GradScaler, optimizer: Any) -> None:
        def before() -> list[Tensor]:
            tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
            for tensor in tensors:
                catch_up(tensor, self._scene.leaf(tensor))
            fresh = [leaf for leaf in map(self._scene.leaf, tensors) if leaf.sources and not leaf.applied]
            if fresh and not any(leaf.is_scaled for leaf in fresh):
                self._log.add(NeverScaled(fresh[0].sources[-1].place))
            for leaf in fresh:
                leaf.is_scaled = False
            return tensors

        tensors = self._scene.look(before) if scaler.is_enabled() else None
        original(scaler, optimizer)
        self._scene.look(self._accept_edits, tensors or [])
