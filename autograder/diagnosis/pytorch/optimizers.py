"""Looks at the gradients that each step of an optimizer has used, and at what was never trained."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from autograder.diagnosis.events import OptimizerSummary, Rebuilt, Untrained, Update, Window
from autograder.diagnosis.places import Place, here
from autograder.diagnosis.pytorch.gradients import catch_up
from autograder.diagnosis.pytorch.records import Backward, Held, Leaf
from autograder.diagnosis.pytorch.scene import Scene, sequence_number


@dataclass
class _Step:
    """`wraps` says that another optimizer did the work, as under Lookahead."""

    pauses: bool
    frozen: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    wraps: bool = False


def _tensors(optimizer: Optimizer) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


class Optimizers:
    def __init__(self, scene: Scene) -> None:
        self._scene, self._log = scene, scene.log
        self._steps: list[_Step] = []
        self._cleared_at, self._in_scaler = Place(), False
        scene.watch.undo.enter_context(register_optimizer_step_pre_hook(self._before))
        scene.watch.undo.enter_context(register_optimizer_step_post_hook(self._after))
        scene.after(Optimizer, "add_param_group", self._given)
        for owner in (Optimizer, nn.Module):
            scene.watch.around(owner, "zero_grad", self._clear)
        scene.watch.around(GradScaler, "step", self._scaler_step)
        scene.watch.summaries.append(self._summarise)

    def _given(self, _: None, optimizer: Optimizer, *args: object, **kwargs: object) -> None:
        held, tensors = self._scene.held(optimizer, here), _tensors(optimizer)
        held.leaves = [self._scene.leaf(tensor) for tensor in tensors]
        for leaf in held.leaves:
            leaf.holder = held

    def _clear(self, original: Callable, *args: Any, **kwargs: Any) -> Any:
        if self._scene.can_look():
            self._cleared_at = here()
        return self._scene.unseen(original, *args, **kwargs)

    def _scaler_step(self, original: Callable, scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        self._in_scaler, held = True, self._scene.optimizers.get(id(optimizer))
        tries = held.tries if held else 0
        try:
            return original(scaler, optimizer, *args, **kwargs)
        finally:
            self._in_scaler = False
            if held and held.tries == tries:
                held.skipped += 1
                for leaf in held.leaves:
                    leaf.forget_gradient()

    def _before(self, optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
        if self._scene.can_look():
            has_closure = any(map(callable, (*args[1:], *kwargs.values())))
            self._steps.append(step := _Step(pauses=not has_closure))
            self._scene.pause(step.pauses)
            self._scene.look(self._prepare, optimizer, step)

    def _prepare(self, optimizer: Optimizer, step: _Step) -> None:
        held, tensors = self._scene.held(optimizer, here), _tensors(optimizer)
        held.tries += 1
        if len(held.leaves) != len(tensors) or not held.steps:
            held.leaves = [self._scene.leaf(tensor) for tensor in tensors]
        if not held.steps:
            self._note_takeover(optimizer, held, tensors)
        for tensor in tensors:
            leaf = self._scene.leaf(tensor)
            leaf.holder, leaf.trains = held, tensor.requires_grad
            catch_up(tensor, leaf)
            if not tensor.requires_grad and tensor.grad is not None and len(step.frozen) < 4:
                step.frozen.append((tensor, tensor.detach().clone()))

    def _note_takeover(self, optimizer: Optimizer, held: Held, tensors: list[Tensor]) -> None:
        seen: set[int] = set()
        for tensor, leaf in zip(tensors, held.leaves, strict=True):
            held.twice = leaf.name if id(leaf) in seen and tensor.requires_grad else held.twice
            seen.add(id(leaf))
        trained = frozenset(
            id(leaf) for tensor, leaf in zip(tensors, held.leaves, strict=True) if tensor.grad is not None
        )
        pairs = [(tensor, leaf) for tensor, leaf in zip(tensors, held.leaves, strict=True) if id(leaf) in trained]
        before = pairs[0][1].stepped_by if pairs else None
        if before and before.place == held.place and before.has_state and before.trained == trained:
            # Weights that were reset or loaded in between start another run, as in cross-validation.
            goes_on = all(leaf.after_step == tensor._version for tensor, leaf in pairs)
            if goes_on and not optimizer.state and before.total == _total(pairs[0][0]):
                self._log.add(Rebuilt(held.place, min(before.steps, 2)))

    def _after(self, optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
        if not (self._scene.can_look() and self._steps):
            return
        step = self._steps.pop()
        self._scene.look(self._record, optimizer, step)
        self._scene.pause(-step.pauses)
        if self._steps:
            self._steps[-1].wraps = True
        elif not self._scene.in_backward:
            self._scene.watch.stop_if_enough()

    def _record(self, optimizer: Optimizer, step: _Step) -> None:
        scene, held, tensors = self._scene, self._scene.held(optimizer, here), _tensors(optimizer)
        held.steps += 1
        if step.wraps:
            return
        pairs = [(tensor, scene.leaf(tensor)) for tensor in tensors]
        used = [(tensor, leaf) for tensor, leaf in pairs if tensor.grad is not None]
        fresh = [leaf for _, leaf in used if leaf.sources and not leaf.applied]
        sources = max((leaf.sources for leaf in fresh), key=len, default=[])
        update = Update(sources[-1].place if sources else here(), here())
        if not fresh and not scene.in_backward and not any(t.grad.is_sparse or t.grad.any() for t, _ in used):  # type: ignore[union-attr]
            was_there = any(leaf.dropped or leaf.gradients for _, leaf in pairs)
            update = replace(update, is_empty=True, cleared_at=self._cleared_at if was_there else None)
        elif any(leaf.dropped and leaf.dropped.path == leaf.sources[-1].path and not leaf.is_edited for leaf in fresh):
            update = replace(update, cleared_at=self._cleared_at)
        self._log.add(self._with_faults(update, held, [leaf for _, leaf in used], fresh, step))
        if len(sources) > 1 and not any(leaf.is_edited or leaf.stale for leaf in fresh):
            self._note_window(sources)
        for backward in {id(one): one for leaf in fresh for one in leaf.sources}.values():
            backward.served |= {
                id(leaf): backward.positions[id(leaf)] for leaf in fresh if id(leaf) in backward.positions
            }
        for tensor, leaf in pairs:
            leaf.dropped = None
            if tensor.grad is not None:
                leaf.applied, leaf.stepped_by, leaf.after_step, leaf.has_moved = held, held, tensor._version, True
                leaf.stale = False
                leaf.note_gradient(tensor)
            elif held.steps < 10:
                leaf.moved_by_hand(tensor)
        self._note_rate_and_state(optimizer, held, used)
        for after in scene.after_update:
            after([tensor for tensor, _ in used], sources)
        self._log.updates += 1
        scene.updated_at = sequence_number()

    def _with_faults(self, update: Update, held: Held, used: list[Leaf], fresh: list[Leaf], step: _Step) -> Update:
        leaks = ((leaf, other) for leaf in fresh if len(leaf.sources) > 1 and (other := _leak(leaf)))
        leaked, other = next(leaks, (None, None))
        repeats = (
            leaf for leaf in used if isinstance(leaf.applied, Held) and leaf.applied is not held and leaf.sources
        )
        return replace(
            update,
            stale=next((leaf.name for leaf in fresh if leaf.stale), ""),
            leaked=leaked.name if leaked else "",
            other=other.place if other else None,
            frozen=next((self._scene.leaf(t).name for t, before in step.frozen if not torch.equal(t, before)), ""),
            again=next((leaf.name for leaf in repeats), ""),
            is_scaled=not self._in_scaler and any(leaf.is_scaled and not leaf.is_edited for leaf in fresh),
        )

    def _note_window(self, sources: list[Backward]) -> None:
        factors = [one.factor for one in sources if one.factor is not None and one.path == sources[0].path]
        if len(factors) == len(sources):
            ignores_sizes = len(set(factors)) == 1 and len({one.samples for one in sources}) > 1
            self._log.add(Window(sources[0].place, len(sources), float(f"{sum(factors):.3g}"), ignores_sizes))

    def _note_rate_and_state(self, optimizer: Optimizer, held: Held, used: list[tuple[Tensor, Leaf]]) -> None:
        rates = [group.get("lr") for group in optimizer.param_groups]
        rate = max((one for one in rates if isinstance(one, float | int)), default=0.0)
        held.top_rate = max(held.top_rate, rate)
        held.dead += rate < held.top_rate / 1000
        if held.steps == 1:
            held.has_state = any(isinstance(v, Tensor) for state in optimizer.state.values() for v in state.values())
            held.trained = frozenset(id(leaf) for _, leaf in used)
        if used and held.has_state:
            held.total = _total(used[0][0])

    def _summarise(self) -> None:
        scene = self._scene
        working = [held for held in scene.all_held if held.steps]
        for held in scene.all_held:
            waiting = [] if any(leaf.has_moved for leaf in held.leaves) else held.leaves
            last = max(waiting, key=lambda leaf: leaf.gradients, default=Leaf("", True))
            absent = sum(not (leaf.gradients or leaf.ran) for leaf in held.leaves)
            self._log.add(
                OptimizerSummary(held.place, held.steps + held.skipped, last.gradients, last.first, held.twice, absent)
            )
        for leaf in scene.all_leaves() if working else ():
            is_alone = leaf.gradients and not (leaf.has_moved or leaf.holder or leaf.is_fixed)
            why: Any = leaf.why_alone or ("left out" if leaf.is_parameter else "")
            if is_alone and why and (leaf.gradients >= 3 or why == "made in forward"):
                nearest = next((one for one in reversed(working) if one.number <= leaf.made_after), None)
                at_work = next(
                    (one for one in reversed(working) if any(other.last == leaf.last for other in one.leaves)), None
                )
                if at_work:
                    self._log.add(Untrained(leaf.made, leaf.name, why, at_work.place, nearest is at_work))


def _total(tensor: Tensor) -> float | None:
    """Tells whether a parameter was written through `.data`. On a GPU that is not worth the wait."""
    return float(tensor.detach().sum().abs()) if tensor.is_cpu else None


def _leak(leaf: Leaf) -> Backward | None:
    """An earlier pass that is in this gradient, although it was made for other parameters and has been used for those.

    With several tasks, a shared trunk rightly collects the passes of all the heads. There, the trunk comes before the
    parameters that were served, and no later pass goes through them.
    """
    last = leaf.sources[-1]
    for earlier in leaf.sources[:-1]:
        if earlier.served and earlier.path != last.path and id(leaf) not in earlier.served:
            comes_after = earlier.positions[id(leaf)] > max(earlier.served.values())
            if comes_after or not earlier.served.keys().isdisjoint(last.positions):
                return earlier
    return None
