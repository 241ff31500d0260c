"""Makes every machine behave like one that has only a CPU, so that a verdict cannot depend on the machine.

While the answer runs, `x.to(device)` on a GPU machine looks just like `x.to("cuda")`, and so does a `.cuda()` behind
an `if`. The first must pass on a laptop, so all of them must: here, the name of any GPU means the CPU.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

# What PyTorch says when code names a GPU that is not there.
NO_SUCH_GPU = re.compile(
    r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|without ATen_cuda|torch\.cuda\.\w+ not available"
    r"|support for mps|deserialize object on a|pin(ned)?.memory|access accelerator",
    re.IGNORECASE,
)
_GPU_NAME = re.compile(r"(cuda|mps)(:\d+)?")


def _gpu_kind(value: object) -> str:
    """The kind of GPU that `value` names, or ""."""
    found = type(value) in (str, torch.device) and _GPU_NAME.fullmatch(str(value))
    return found[1] if found else ""


def _brought_back(tensor: Tensor) -> Tensor:
    return tensor.cpu() if tensor.is_cuda or tensor.is_mps else tensor


class _GpuMeansCpu(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.asked_for: set[str] = set()
        self._gpu_in_use = torch.cuda.is_initialized() or torch.backends.mps.is_available()

    def local(self, value: Any) -> Any:
        if kind := "cuda" if type(value) is int else _gpu_kind(value):
            self.asked_for.add(kind)
            return "cpu"
        return value

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.cuda or func is Tensor.pin_memory:
            self.asked_for.add("cuda")
            return args[0].cpu()
        if func is Tensor.to and len(args) > 1:
            args = (args[0], self.local(args[1]), *args[2:])
        if "device" in kwargs:
            kwargs = kwargs | {"device": self.local(kwargs["device"])}
        if self._gpu_in_use:  # An answer may use a tensor that an earlier cell put on the GPU.
            args, kwargs = tree_map_only(Tensor, _brought_back, (args, kwargs))
        return func(*args, **kwargs)


@contextmanager
def _replaced(names: dict[str, Any], name: str, value: object) -> Iterator[None]:
    before, names[name] = names[name], value
    try:
        yield
    finally:
        if names.get(name) is value:
            names[name] = before


@contextmanager
def gpu_means_cpu() -> Iterator[set[str]]:
    """Yields a set that receives the kinds of GPU that the code asks for."""
    mode, backward = _GpuMeansCpu(), torch.autograd._engine_run_backward

    def backward_with_hooks_in_the_mode(*args: Any, **kwargs: Any) -> Any:
        with mode:  # A mode is off inside the call that it handles, which is where backward hooks run.
            return backward(*args, **kwargs)

    def on_the_cpu(storage: object, device: object = 0, non_blocking: bool = False) -> object:
        mode.local(device)
        return storage

    set_default = torch.set_default_device
    with (
        _replaced(vars(torch.autograd), "_engine_run_backward", backward_with_hooks_in_the_mode),
        _replaced(vars(torch.serialization), "default_restore_location", on_the_cpu),
        patch.object(torch.UntypedStorage, "cuda", on_the_cpu),
        _replaced(vars(torch), "set_default_device", lambda device: set_default(mode.local(device))),
        _replaced(vars(torch.cuda), "current_device", lambda: 0),
        _replaced(vars(torch.cuda), "synchronize", lambda device=None: None),
        mode,
    ):
        yield mode.asked_for


@contextmanager
def as_on_a_laptop(names: Mapping[str, object], *, hide_gpu: bool) -> Iterator[set[str]]:
    """For a machine with a GPU. A global such as `device` holds the CPU too, for `autocast(device)` and the like.

    `hide_gpu` is for a GPU that does not work. Even an optimizer on the CPU asks it a question, and would fail.
    """
    with ExitStack() as undo:
        if isinstance(names, dict):
            for name, value in list(names.items()):
                if "dev" in name.lower() and _gpu_kind(value):
                    undo.enter_context(_replaced(names, name, type(value)("cpu")))
        if hide_gpu:
            undo.enter_context(_replaced(vars(torch.cuda), "is_available", lambda: False))
        yield undo.enter_context(gpu_means_cpu())


@contextmanager
def noting_gpu_errors() -> Iterator[set[str]]:
    """For a machine with no GPU, where code that names one fails. The set says so, also if the code hides the error.

    `gpu_means_cpu` makes a check a third slower, so there it is used only after this.
    """
    asked_for: set[str] = set()

    def noted(function: Callable) -> Callable:
        def call(*args: object, **kwargs: object) -> object:
            asked_for.add("cuda")
            return function(*args, **kwargs)

        return call

    with (
        _replaced(vars(torch.cuda), "_lazy_init", noted(torch.cuda._lazy_init)),
        patch.object(torch.UntypedStorage, "cuda", noted(torch.UntypedStorage.cuda)),
    ):
        yield asked_for
