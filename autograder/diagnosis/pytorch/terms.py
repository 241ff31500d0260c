"""Follows the terms of a loss: where their graph is cut, what they are multiplied by, and what keeps them alive."""

import gc
import weakref
from collections import deque
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from autograder.diagnosis.events import DeadTerm, GraphKept, Starved
from autograder.diagnosis.places import Place, here
from autograder.diagnosis.pytorch.gradients import walk
from autograder.diagnosis.pytorch.records import Backward, ById, Leaf
from autograder.diagnosis.pytorch.scene import Operation, Scene
from autograder.diagnosis.pytorch.shapes import LOSSES

_CUTS = ("detach", "data", "item", "float", "tolist", "numpy", "tensor", "argmax", "long", "int")
_WALKS, _ROUNDS, KEPT = 2, 5, 12


@dataclass(frozen=True)
class _Cut:
    """`node` is the sequence number of what was cut, or -1 for a parameter."""

    place: Place
    operation: str
    node: int


@dataclass(frozen=True)
class _Scalar:
    """`factor` times a mean over `samples`, if `factor` is known. `dead` are constants that were added."""

    factor: float | None = None
    samples: int = 0
    dead: tuple[_Cut, ...] = ()


class Alive:
    """Tells when tensors from many updates all still hold their graphs."""

    def __init__(self) -> None:
        self._recent: deque[weakref.ref] = deque(maxlen=KEPT)
        self._update, self._is_known = -1, False

    def add(self, tensor: Tensor, update: int) -> bool:
        if update == self._update or self._is_known:
            return False
        self._update = update
        self._recent.append(weakref.ref(tensor))
        if len(self._recent) < KEPT or not self._all_hold():
            return False
        gc.collect()
        self._is_known = True
        return self._all_hold()

    def _all_hold(self) -> bool:
        return all((tensor := one()) is not None and tensor.grad_fn is not None for one in self._recent)


class Terms:
    def __init__(self, scene: Scene) -> None:
        self._scene, self._log = scene, scene.log
        self._constants: ById[_Cut] = ById()
        self._scalars: ById[_Scalar] = ById()
        self._numbers: deque[_Cut] = deque(maxlen=8)
        self._upstream: dict[tuple[Place, str], tuple[int, set[Leaf]]] = {}
        self._entries: deque[tuple[int, _Cut]] = deque(maxlen=16)  # Where a constant came back into a graph.
        self._terms: dict[tuple, tuple[int, Backward, list[tuple[_Cut, set[int]]]]] = {}
        self._losses: dict[tuple, Alive] = {}
        for names, look in (
            (_CUTS, self._cut),
            ({"mean", *LOSSES}, self._mean),
            (("add", "sub"), self._add),
            (("mul", "div"), self._scale),
        ):
            for name in names:
                scene.on_operation[name].append(look)
        scene.followers.append((self._constants, self._follow))
        scene.before_backward.append(self._backward)
        scene.watch.summaries.append(self._summarise)

    def _cut(self, operation: Operation) -> None:
        given, output = [tensor for tensor in operation.tensors if tensor.requires_grad], operation.output
        if (
            not given
            or (output is not None and output.grad_fn is not None)
            or (operation.name == "float" and output is not None)
        ):
            return
        node = given[0].grad_fn
        cut = _Cut(here(), operation.name, node._sequence_nr() if node else -1)
        if output is not None and output.is_floating_point():
            self._constants.put(output, cut)
        elif output is None:
            self._numbers.append(cut)
        walks, leaves = self._upstream.get(key := (cut.place, cut.operation), (0, set()))
        if node is not None and walks < _WALKS:
            self._upstream[key] = walks + 1, leaves | {self._scene.leaf(tensor) for tensor, _ in walk(given)[0]}

    def _follow(self, operation: Operation) -> None:
        cut = next(filter(None, (self._constants.get(id(tensor)) for tensor in operation.tensors)))
        if (output := operation.output) is None:
            self._numbers.append(cut)
        elif not output.requires_grad and output.is_floating_point():
            self._constants.put(output, cut)
        elif output.grad_fn is not None and cut.node >= 0:
            self._entries.append((output.grad_fn._sequence_nr(), cut))

    def _mean(self, operation: Operation) -> None:
        output, given = operation.result, operation.tensors[0]
        if (
            output.requires_grad
            and not output.dim()
            and given.dim()
            and operation.kwargs.get("reduction", "mean") == "mean"
        ):
            samples = len(given) if operation.name != "mean" else given.numel()
            labels = operation.tensors[1] if operation.name in ("cross_entropy", "nll_loss") else None
            if labels is not None and labels.is_cpu and not labels.is_floating_point():
                samples = int((labels != operation.kwargs.get("ignore_index", -100)).sum())
            self._scalars.put(output, _Scalar(1.0, samples))

    def _scale(self, operation: Operation) -> None:
        output = operation.result
        if len(operation.args) != 2 or not isinstance(output, Tensor) or output.dim():
            return
        loss, other = operation.args if id(operation.args[0]) in self._scalars else operation.args[::-1]
        if not (known := self._scalars.get(id(loss))):
            return
        is_plain = (
            isinstance(other, int | float)
            and other
            and "rdiv" not in operation.function.__name__
            and loss is operation.args[0]
        )
        factor = known.factor * (other if operation.name == "mul" else 1 / other) if is_plain and known.factor else None
        self._scalars.put(output, replace(known, factor=factor))

    def _add(self, operation: Operation) -> None:
        output = operation.result
        if not isinstance(output, Tensor) or output.dim() or not output.requires_grad or len(operation.args) < 2:
            return
        dead: list[_Cut] = []
        for term in operation.args[:2]:
            if not isinstance(term, Tensor):
                # A number that someone typed is short.
                dead += list(self._numbers)[-1:] if isinstance(term, float) and len(repr(term)) > 12 else []
            elif not term.requires_grad:
                dead += filter(None, [self._constants.get(id(term))])
            elif known := self._scalars.get(id(term)):
                dead += known.dead
        self._scalars.put(output, _Scalar(dead=tuple(dead[-4:])))
        numbers = [node._sequence_nr() for node, _ in output.grad_fn.next_functions if node] if output.grad_fn else []
        is_sum = type(output.grad_fn).__name__.startswith("Add") and len(numbers) == 2
        if is_sum and min(numbers) < self._scene.updated_at:
            self._log.add(GraphKept(here(), "summed"))

    def _backward(self, roots: list[Tensor], backward: Backward) -> None:
        self._numbers.clear()
        if len(roots) != 1 or roots[0].grad_fn is None:
            return
        if known := self._scalars.get(id(roots[0])):
            backward.factor, backward.samples = known.factor, known.samples
            # In `x - x.detach()`, the part that is cut is also there uncut.
            for cut in (cut for cut in known.dead if cut.node not in backward.nodes):
                self._log.add(DeadTerm(cut.place, cut.operation))
        self._note_terms(roots[0], backward)
        if len(self._losses) < 100 and self._losses.setdefault(backward.path, Alive()).add(roots[0], self._log.updates):
            self._log.add(GraphKept(backward.place, "stored"))

    def _note_terms(self, loss: Tensor, backward: Backward) -> None:
        """A term whose input is cut off may reach only parameters that this loss is not for, as in a GAN."""
        times, earlier, terms = self._terms.get(backward.path, (0, backward, []))
        if times > _ROUNDS or len(self._terms) > 100:
            return
        for cut, leaves in terms:
            if earlier.served and leaves and leaves.isdisjoint(earlier.served):
                self._log.add(DeadTerm(cut.place, cut.operation, feeds_others=True))
        waiting, terms = [loss.grad_fn], []
        while waiting and self._entries:
            node: Any = waiting.pop()
            below = [one for one, _ in node.next_functions if one is not None and one.next_functions]
            if node.name() == "AddBackward0" and not node._input_metadata[0].shape:
                waiting += below
            elif node is not loss.grad_fn:
                above, numbers = walk([node])
                leaves = {id(leaf) for tensor, _ in above if (leaf := self._scene.leaf(tensor)).holder}
                terms += [(cut, leaves) for number, cut in self._entries if number in numbers][:1]
        self._terms[backward.path] = times + 1, backward, terms

    def _summarise(self) -> None:
        for held in (held for held in self._scene.all_held if held.steps >= 3):
            starved = [
                leaf for leaf in held.leaves if leaf.ran and not (leaf.gradients or leaf.has_moved) and leaf.trains
            ]
            # The cut nearest to the parameter has the least above it.
            for leaf in starved:
                cuts = [(len(above), key) for key, (_, above) in self._upstream.items() if leaf in above]
                if leaf.cut_off_at:
                    self._log.add(Starved(leaf.cut_off_at, leaf.name, "checkpoint"))
                elif cuts:
                    place, operation = min(cuts, key=lambda cut: (cut[1][1] == "argmax", cut[0]))[1]
                    self._log.add(Starved(place, leaf.name, operation))
                elif not leaf.ran_with_gradients and leaf.ran:
                    self._log.add(Starved(leaf.ran, leaf.name, "no_grad"))
