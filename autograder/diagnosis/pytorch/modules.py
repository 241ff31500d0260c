"""Watches each call of a model: which layers run, in which mode, and what becomes of the output."""

import warnings
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as all_modules
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from autograder.diagnosis.events import Drift, DropoutForced, Ran
from autograder.diagnosis.places import Place, here, is_users, path_here
from autograder.diagnosis.pytorch import mixing
from autograder.diagnosis.pytorch.nonfinite import RISKY
from autograder.diagnosis.pytorch.records import Backward, ById, Leaf
from autograder.diagnosis.pytorch.scene import Operation, Scene, is_compiling, sequence_number, tensors_in
from autograder.diagnosis.pytorch.shapes import LOSSES

_FUSED = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout")
_COMPARES = {"eq", "ne", "sub", *LOSSES}
READS = {"item", "float", "int", "tolist", "numpy", "array", "format", "repr", "bool"}
_MAX_PENDING, _MAX_PROBES = 200, 8
_CLOSELY, _LATER_EVERY = 100, 10  # Calls of a model.


@dataclass(eq=False)
class _Model:
    switched: Place | None = None
    validated: bool = False
    is_probed: bool = False
    is_risky: bool = False
    last_input: Any = None
    calls: int = 0
    leaves: list[Leaf] = field(default_factory=list)


@dataclass(eq=False)
class _Call:
    """Calls of one model from one place, since the last update. `first` and `last` are sequence numbers."""

    name: str
    leaves: list[Leaf]
    path: tuple[Place, ...]
    training: bool
    switched: Place | None
    validated: bool
    first: int
    last: int = 0
    layer: str = ""
    backwards: list[Backward] = field(default_factory=list)
    feeds_training: bool = False
    is_reported: bool = False
    is_repeated: bool = False


def _depends_on_mode(module: nn.Module) -> bool:
    if isinstance(module, _BatchNorm):
        return module.track_running_stats
    if isinstance(module, nn.RNNBase):
        return module.dropout > 0 and module.num_layers > 1
    return (
        module.p > 0
        if isinstance(module, _DropoutNd)
        else isinstance(module, nn.MultiheadAttention) and module.dropout > 0
    )


class Modules:
    def __init__(self, scene: Scene) -> None:
        self._scene, self._log = scene, scene.log
        self._stack: list[tuple[nn.Module, bool]] = []
        self._models: ById[_Model] = ById()
        self._known: ById[list[bool]] = ById()
        self._outputs: ById[tuple[_Call, bool]] = ById()
        self._pending: dict[tuple, _Call] = {}
        self._trains_from: set[tuple] = set()
        self._figures: dict[tuple, tuple[Ran, list[Leaf]]] = {}
        self._frozen: dict[tuple[Place, int], tuple[str, Leaf, int, int]] = {}
        self._call: _Call | None = None
        self._probes, self._is_unseen = 0, False
        hooks = scene.watch.undo.enter_context(ExitStack())
        hooks.enter_context(all_modules.register_module_forward_pre_hook(self._before))
        after = all_modules.register_module_forward_hook(self._after, always_call=True)
        hooks.callback(all_modules._global_forward_hooks_always_called.pop, after.id, None)
        hooks.enter_context(after)
        scene.watch.undo.enter_context(all_modules.register_module_parameter_registration_hook(self._made))
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
        scene.watch.undo.callback(_unfilter, warnings.filters[0])
        scene.on_compile.append(hooks.close)
        scene.after(nn.Module, "train", self._switched)
        scene.followers.append((self._outputs, self._follow))
        for name in _DROPOUTS:
            scene.on_operation[name].append(self._dropout)
        for name in RISKY:
            scene.on_operation[name].append(self._risky)
        scene.before_backward.append(self._backward)
        scene.after_update.append(self._settle)
        scene.watch.summaries.append(self._summarise)

    def _made(self, module: nn.Module, name: str, parameter: Tensor | None) -> None:
        if isinstance(parameter, nn.Parameter) and not nn.parameter.is_lazy(parameter):
            self._scene.look(self._note_made, module, name, parameter)

    def _note_made(self, module: nn.Module, name: str, parameter: Tensor) -> None:
        if not any((leaf := self._scene.leaf(parameter)).made):
            leaf.made, leaf.name = here(), f"`{type(module).__name__}.{name}`"
            leaf.made_after = self._scene.all_held[-1].number if self._scene.all_held else 0
            leaf.why_alone = "made in forward" if self._stack else ""

    def _switched(self, _: object, module: nn.Module, *args: object, **kwargs: object) -> None:
        place = here()
        for inner in module.modules():
            if inner is module or id(inner) in self._models:
                model = self._models.get(id(inner)) or self._models.put(inner, _Model())
                model.switched, model.validated = place, False

    def _before(self, module: nn.Module, args: tuple) -> None:
        scene = self._scene
        if is_compiling() or self._is_unseen or scene.in_backward or not scene.can_look():
            return
        known = self._known.get(id(module))
        if not self._stack or known is None or known[0] or not known[1]:
            scene.look(self._enter, module, args)
        self._is_unseen = not self._stack and self._is_routine(module)
        pauses = self._is_unseen or (not module.training and isinstance(module, _FUSED))
        self._stack.append((module, pauses))
        if pauses:
            scene.pause(1)

    def _is_routine(self, module: nn.Module) -> bool:
        """Whether this training pass may go by unseen. It may not if the model has an operation that can make a NaN."""
        model = self._models.get(id(module))
        if model is None or model.is_risky or not (module.training and torch.is_grad_enabled()):
            return False
        return model.calls > _CLOSELY and model.calls % _LATER_EVERY > 0

    def _risky(self, operation: Operation) -> None:
        if self._stack and (model := self._models.get(id(self._stack[0][0]))):
            model.is_risky = True

    def _enter(self, module: nn.Module, args: tuple) -> None:
        if not self._stack:
            self._begin(module, args)
        # Whether the mode matters to it, and whether it has run with gradients.
        known = self._known.get(id(module)) or self._known.put(module, [_depends_on_mode(module), False])
        if not known[1]:
            known[1] = torch.is_grad_enabled()
            self._note_running(module)
        if known[0] and self._call and module.training == self._call.training:
            self._call.layer = self._call.layer or type(module).__name__
        if isinstance(module, _BatchNorm) and known[0] and module.training and args and not args[0].requires_grad:
            self._note_frozen(module)

    def _note_running(self, module: nn.Module) -> None:
        parameters = [
            one
            for one in module._parameters.values()
            if isinstance(one, nn.Parameter) and not nn.parameter.is_lazy(one)
        ]
        is_stray = bool(parameters and self._stack) and not any(
            module is inner for outer, _ in self._stack[::-1] for inner in outer.modules()
        )
        for leaf in map(self._scene.leaf, parameters):
            leaf.ran = leaf.ran or (self._call.path[0] if self._call else here())
            leaf.ran_with_gradients |= torch.is_grad_enabled()
            leaf.is_fixed |= not (module.training or is_stray)
            leaf.why_alone = leaf.why_alone or ("unregistered" if is_stray else "")
        for name, value in vars(module).items():
            if isinstance(value, Tensor) and value.is_leaf and value.requires_grad:
                leaf = self._scene.leaf(value)
                leaf.name, leaf.why_alone = f"`{type(module).__name__}.{name}`", "plain tensor"
            elif type(value) in (list, dict) and not name.startswith("_"):
                for one in (one for one in tensors_in(value) if isinstance(one, nn.Parameter)):
                    self._scene.leaf(one).why_alone = "unregistered"

    def _note_frozen(self, norm: _BatchNorm) -> None:
        if norm.weight is not None and not norm.weight.requires_grad and self._call:
            leaf, key = self._scene.leaf(norm.weight), (self._call.path[0], id(norm))
            if key not in self._frozen and len(self._frozen) < _MAX_PENDING:
                leaf.moved_by_hand(norm.weight)
                self._frozen[key] = leaf.name.replace(".weight", ""), leaf, self._log.updates, self._log.updates
            elif key in self._frozen and (entry := self._frozen[key])[3] != self._log.updates and entry[3] >= 0:
                self._frozen[key] = (*entry[:3], -1 if leaf.moved_by_hand(norm.weight) else self._log.updates)

    def _begin(self, module: nn.Module, args: tuple) -> None:
        scene, self._call = self._scene, None
        if type(module).__name__ == "OptimizedModule":
            return scene.stand_back()
        if isinstance(module, nn.modules.loss._Loss):
            return None
        model = self._models.get(id(module)) or self._models.put(module, _Model())
        if not model.calls:
            scene.models.put(module, True)
            for name, parameter in module.named_parameters():
                if not nn.parameter.is_lazy(parameter):
                    model.leaves.append(leaf := scene.leaf(parameter))
                    leaf.name = f"`{name}`" if "." in name else f"`{type(module).__name__}.{name}`"
        model.calls += 1
        path, has_gradients = path_here(), torch.is_grad_enabled()
        key = (id(module), path, module.training)
        if key not in self._pending and len(self._pending) < _MAX_PENDING:
            self._pending[key] = _Call(
                type(module).__name__,
                model.leaves,
                path,
                module.training,
                model.switched,
                model.validated,
                sequence_number(),
            )
        self._call, model.validated = self._pending.get(key), model.validated or not has_gradients
        if self._call and args and isinstance(args[0], Tensor):
            # The same input again is Monte Carlo dropout. With a step in between, it is only the next validation.
            mark = (
                (args[0].data_ptr(), args[0].shape, self._log.updates, path, float(args[0].detach().sum()))
                if not has_gradients and module.training
                else None
            )
            self._call.is_repeated |= mark is not None and mark == model.last_input
            model.last_input = mark
        if has_gradients and not model.is_probed and self._probes < _MAX_PROBES and mixing.can_probe(args):
            model.is_probed, self._probes, scene.recording = True, self._probes + 1, mixing.Recording()
        return None

    def _after(self, module: nn.Module, args: tuple, output: Any) -> None:
        if is_compiling() or not self._stack or self._stack[-1][0] is not module or self._scene.in_backward:
            return
        if self._stack.pop()[1]:
            self._is_unseen = False
            self._scene.pause(-1)
        if not self._stack:
            self._scene.look(self._end, args, output)
            self._scene.recording = None

    def _end(self, args: tuple, output: Any) -> None:
        call, self._call = self._call, None
        if call:
            call.last = sequence_number()
            for tensor in tensors_in(output) if call.layer and call.training else ():
                self._outputs.put(tensor, (call, False))
        if isinstance(recording := self._scene.recording, mixing.Recording) and (outputs := tensors_in(output)):
            self._scene.recording = None
            if found := mixing.probe(recording, args, outputs[0]):
                self._log.add(found)

    def _dropout(self, operation: Operation) -> None:
        if self._call and self._stack and operation.argument(1, "p", 0.5) > 0:
            module, is_on = self._stack[-1][0], operation.argument(2, "training", True)
            if is_on == self._call.training == module.training:
                self._call.layer = self._call.layer or "Dropout"
            elif is_on and not module.training and is_users(type(module).forward.__code__.co_filename):
                self._log.add(DropoutForced(here()))

    def _follow(self, operation: Operation) -> None:
        marks = [self._outputs.get(id(tensor)) for tensor in operation.tensors]
        output = operation.output
        for call, is_compared in filter(None, marks):
            is_compared |= operation.name in _COMPARES and any(
                not m and t.dim() for m, t in zip(marks, operation.tensors, strict=True)
            )
            if output is None:
                call.is_reported |= is_compared and operation.name in READS
            elif output.requires_grad and call.first == call.last:
                call.feeds_training = True
            else:
                self._outputs.put(output, (call, is_compared))

    def _backward(self, roots: list[Tensor], backward: Backward) -> None:
        for call in self._pending.values():
            if call.layer and call.last > call.first and any(call.first <= node < call.last for node in backward.nodes):
                call.backwards = [*call.backwards[-7:], backward]

    def _settle(self, updated: list[Tensor], sources: list[Backward]) -> None:
        stepped = set(map(self._scene.leaf, updated)) if any(call.layer for call in self._pending.values()) else set()
        for key, call in list(self._pending.items()):
            if not call.layer:
                del self._pending[key]
                continue
            if call.backwards or call.feeds_training:
                self._trains_from.add(call.path)
            ran = Ran(call.path[0], call.name, call.layer, call.training, "update", call.switched, call.validated)
            if any(one in sources for one in call.backwards) and not stepped.isdisjoint(call.leaves):
                self._log.add(ran)
            elif call.is_reported and not call.is_repeated and len(self._figures) < _MAX_PENDING:
                self._figures[call.path] = Ran(ran.place, ran.model, ran.layer, True, "figure"), call.leaves
            del self._pending[key]

    def _summarise(self) -> None:
        self._settle([], [])
        for path, (ran, leaves) in self._figures.items():
            if path not in self._trains_from and any(leaf.stepped_by or leaf.is_fixed for leaf in leaves):
                self._log.add(ran)
        for (place, _), (name, _, first, last) in self._frozen.items():
            if last - first >= 3:
                self._log.add(Drift(place, name))


def _unfilter(entry: Any) -> None:
    if entry in warnings.filters:
        warnings.filters.remove(entry)  # type: ignore[attr-defined]
