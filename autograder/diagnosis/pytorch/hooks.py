"""Counts the hooks that the user's code leaves on a module or a parameter, and sees what they keep."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.hooks import RemovableHandle

from autograder.diagnosis.events import GraphKept, HooksAlive
from autograder.diagnosis.places import Place, here, is_users
from autograder.diagnosis.pytorch.modules import tensors_in
from autograder.diagnosis.pytorch.records import ById
from autograder.diagnosis.pytorch.scene import Scene, is_compiling
from autograder.diagnosis.pytorch.terms import Alive

_OF_MODULES = ("forward_hook", "forward_pre_hook", "full_backward_hook", "backward_hook")
_MANY = 4


class Hooks:
    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._handles: ById[dict[Place, list[tuple[RemovableHandle, int]]]] = ById()
        self._outputs: ById[tuple[Place, Alive]] = ById()
        self._own = scene.watch.undo.enter_context(ExitStack())
        self._is_watching = False
        scene.on_compile.append(self._own.close)
        for name in _OF_MODULES:
            scene.after(nn.Module, f"register_{name}", self._added)
        for name in ("register_hook", "register_post_accumulate_grad_hook"):
            scene.after(Tensor, name, self._added)

    def _added(self, handle: RemovableHandle, owner: Any, hook: Callable, *args: object, **kwargs: object) -> None:
        code = getattr(getattr(hook, "func", hook), "__code__", None) or getattr(type(hook).__call__, "__code__", None)
        if (isinstance(owner, Tensor) and not owner.is_leaf) or code is None or not is_users(code.co_filename):
            return
        by_place, place = self._handles.get(id(owner)) or self._handles.put(owner, {}), here()
        alive = [pair for pair in by_place.get(place, [])[-_MANY:] if pair[0].id in (pair[0].hooks_dict_ref() or ())]
        by_place[place] = alive = [*alive, (handle, self._scene.log.backwards)]
        # Several hooks at once may be meant. One more for each round is not.
        if len({when for _, when in alive}) >= _MANY:
            self._scene.log.add(HooksAlive(place, _MANY))
        if isinstance(owner, nn.Module) and handle.id in owner._forward_hooks and id(owner) not in self._outputs:
            body = max(line for *_, line in code.co_lines() if line)
            self._outputs.put(owner, (Place(code.co_filename, body), Alive()))
            if not (self._is_watching or self._scene.is_compiled):
                self._is_watching = True
                self._own.enter_context(register_module_forward_hook(self._ran))

    def _ran(self, module: nn.Module, args: tuple, output: Any) -> None:
        if not is_compiling() and id(module) in self._outputs and module._forward_hooks:
            self._scene.look(self._note_output, *self._outputs[id(module)], output)

    def _note_output(self, place: Place, alive: Alive, output: Any) -> None:
        for tensor in tensors_in(output)[:1]:
            if tensor.grad_fn is not None and alive.add(tensor, self._scene.log.updates):
                self._scene.log.add(GraphKept(place, "hooked"))
