"""A process group that needs no sockets. `torch.distributed` and DistributedDataParallel use it like any other."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autograder.lessons.scale.turns import Turns

_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.fmin,  # These drop a NaN. In gloo, that depends on which rank has it.
    "MAX": torch.fmax,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
Sent = Sequence[Sequence[Tensor]]  # The tensors of each rank.


def _name_of(options: Any) -> str:
    return next(name for name in _COMBINE if options.reduceOp == getattr(dist.ReduceOp, name))


def _reduced(sent: Sent, operation: str) -> list[Tensor]:
    totals = [functools.reduce(_COMBINE[operation], tensors) for tensors in zip(*sent, strict=True)]
    return [total.clone().div_(len(sent)) for total in totals] if operation == "AVG" else totals


def _described(tensors: Sequence[Tensor]) -> str:
    """As in gloo, the shapes may differ if the numbers of values do not."""
    return " and ".join(f"size {one.numel()}, {one.dtype}" for one in tensors)


def _require_alike(lists: Sent, tensor: Tensor) -> None:
    for shape in {tuple(one.shape) for tensors in lists for one in tensors} - {tensor.shape}:
        raise RuntimeError(f"invalid tensor size: expected {tuple(tensor.shape)}, got {shape}")


@dataclass
class Exchange:
    """What the ranks share. The n-th collective of one rank meets the n-th of each other, whatever it was meant for."""

    turns: Turns
    collectives: dict[int, dict[int, tuple[str, list[Tensor]]]] = field(default_factory=lambda: defaultdict(dict))
    routes: dict[tuple[int, int, int], dict[str, list[Tensor]]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(list))
    )


class _Work(dist.Work):
    """The result arrives only when the rank waits for it, which is all that a real group promises."""

    def __init__(self, finish: Callable[[], object], outputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.is_pending, self._finish, self._outputs = True, finish, list(outputs)
        self.source = -1  # Whose tensor a `recv` from any rank got.

    def wait(self, timeout: object = None) -> bool:
        if self.is_pending:
            self.is_pending = False
            self._finish()
        return True

    is_completed = wait

    def get_future(self) -> torch.futures.Future:
        self.wait()
        future: torch.futures.Future = torch.futures.Future()
        future.set_result(self._outputs)
        return future

    def _source_rank(self) -> int:
        return self.source


class SimulatedGroup(dist.ProcessGroup):
    """One rank's end of an Exchange. `values_sent` counts by the kind of collective."""

    def __init__(self, rank: int, exchange: Exchange) -> None:
        super().__init__(rank, exchange.turns.size)  # type: ignore[call-arg]
        self._rank, self._exchange, self._turns = rank, exchange, exchange.turns
        self.works: list[_Work] = []  # C++ does not keep a Python object alive.
        self.values_sent = Counter[str]()
        self._joined = 0

    def getBackendName(self) -> str:
        return "simulated"

    @property
    def group_name(self) -> Any:
        return f"simulated-{id(self)}"

    def _started(self, finish: Callable[[], object], outputs: Sequence[Tensor]) -> _Work:
        self.works.append(_Work(finish, outputs))
        return self.works[-1]

    def _join(
        self,
        kind: str,
        details: str,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        result: Callable[[Sent], Sequence[Tensor]],
    ) -> _Work:
        call = f"`{kind}` ({details})" if details else f"`{kind}`"
        met = self._exchange.collectives[self._joined]
        self._joined += 1
        for other, (theirs, _) in met.items():
            if theirs != call:
                evidence = f"Rank {self._rank} calls {call} where rank {other} calls {theirs}."
                self._turns.fail(self._rank, f"{evidence} Real processes would hang, crash or mix the values up.")
        met[self._rank] = call, [one.detach().flatten().clone() for one in inputs]
        self.values_sent[kind] += sum(one.numel() for one in inputs)

        def finish() -> None:
            self._turns.wait(self._rank, lambda: len(met) == self._turns.size, f"`{kind}`")
            values = result([met[rank][1] for rank in sorted(met)]) if outputs else []
            for output, value in zip(outputs, values, strict=True):
                output.data.copy_(value.view(output.shape))  # Autograd does not see a collective.

        return self._started(finish, outputs)

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> _Work:  # type: ignore[override]
        name = _name_of(opts or dist.AllreduceOptions())
        details = f"{name}, {_described(tensors)}"
        return self._join("all_reduce", details, tensors, tensors, lambda sent: _reduced(sent, name))

    allreduce_coalesced = allreduce

    def reduce(self, tensors: list[Tensor], opts: Any) -> _Work:  # type: ignore[override]
        name, outputs = _name_of(opts), tensors if self._rank == opts.rootRank else []
        details = f"{name} to rank {opts.rootRank}, {_described(tensors)}"
        return self._join("reduce", details, tensors, outputs, lambda sent: _reduced(sent, name))

    def broadcast(self, tensors: list[Tensor], opts: Any) -> _Work:  # type: ignore[override]
        source = opts.rootRank
        details = f"from rank {source}, {_described(tensors)}"
        return self._join("broadcast", details, tensors, tensors, lambda sent: sent[source])

    def allgather(self, lists: list[list[Tensor]], tensors: list[Tensor], opts: Any = None) -> _Work:  # type: ignore[override]
        _require_alike(lists, tensors[0])
        return self._join("all_gather", _described(tensors), tensors, lists[0], lambda sent: [one[0] for one in sent])

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> _Work:
        return self.allgather([list(output.chunk(self._turns.size))], [tensor])

    def gather(self, lists: list[list[Tensor]], tensors: list[Tensor], opts: Any) -> _Work:  # type: ignore[override]
        _require_alike(lists, tensors[0])
        details, outputs = f"to rank {opts.rootRank}, {_described(tensors)}", lists[0] if lists else []
        return self._join("gather", details, tensors, outputs, lambda sent: [one[0] for one in sent])

    def scatter(self, tensors: list[Tensor], lists: list[list[Tensor]], opts: Any) -> _Work:  # type: ignore[override]
        _require_alike(lists, tensors[0])
        source, inputs = opts.rootRank, lists[0] if lists else []
        details = f"from rank {source}, {_described(tensors)}"
        return self._join("scatter", details, inputs, tensors, lambda sent: [sent[source][self._rank]])

    def reduce_scatter(self, tensors: list[Tensor], lists: list[list[Tensor]], opts: Any) -> _Work:  # type: ignore[override]
        name, rank = _name_of(opts), self._rank
        details = f"{name}, {_described(lists[0])}"
        return self._join("reduce_scatter", details, lists[0], tensors, lambda sent: [_reduced(sent, name)[rank]])

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any) -> _Work:
        return self.reduce_scatter([output], [list(tensor.chunk(self._turns.size))], opts)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> _Work:
        return self._join("all_to_all", "", inputs, outputs, lambda sent: [one[self._rank] for one in sent])

    def all_to_all_single(self, output: Tensor, tensor: Tensor, *options: Any) -> _Work:
        outputs, inputs = (
            list(whole.split(sizes) if sizes else whole.chunk(self._turns.size))
            for whole, sizes in zip((output, tensor), options, strict=False)
        )
        return self.alltoall(outputs, inputs)

    # Their names in PyTorch 2.10.
    _allgather_base, _reduce_scatter_base, alltoall_base = all_gather_single, reduce_scatter_single, all_to_all_single  # type: ignore[assignment]

    def barrier(self, opts: Any = None) -> _Work:
        for work in self.works:  # As in gloo, it also waits for all that this rank has started.
            work.wait()
        return self._join("barrier", "", [], [], lambda sent: [])

    def monitored_barrier(self, timeout: object = None, wait_all_ranks: bool = False) -> None:
        self.barrier().wait()

    def send(self, tensors: list[Tensor], to: int, tag: int) -> _Work:
        self.values_sent["send"] += tensors[0].numel()
        return self._connect("send", (self._rank, to, tag), tensors[0])

    def recv(self, tensors: list[Tensor], source: int, tag: int) -> _Work:
        return self._connect("recv", (source, self._rank, tag), tensors[0])

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> _Work:
        def senders() -> list[int]:
            routes = [self._exchange.routes[source, self._rank, tag] for source in range(self._turns.size)]
            return [source for source, calls in enumerate(routes) if len(calls["send"]) > len(calls["recv"])]

        def finish() -> None:
            self._turns.wait(self._rank, lambda: bool(senders()), "`recv`")
            work.source = senders()[0]
            self.recv(tensors, work.source, tag).wait()

        work = self._started(finish, tensors)
        return work

    def _connect(self, kind: str, route: tuple[int, int, int], tensor: Tensor) -> _Work:
        """The n-th `send` on a route meets its n-th `recv`. Each waits until the other has been called."""
        calls = self._exchange.routes[route]
        place = len(calls[kind])
        calls[kind].append(tensor.detach().clone())

        def finish() -> None:
            self._turns.wait(self._rank, lambda: min(len(calls["send"]), len(calls["recv"])) > place, f"`{kind}`")
            sent, wanted = (_described([calls[end][place]]) for end in ("send", "recv"))
            if sent != wanted:
                self._turns.fail(self._rank, f"Rank {route[0]} sends {sent} where rank {route[1]} expects {wanted}.")
            if kind == "recv":
                tensor.data.copy_(calls["send"][place].reshape(tensor.shape))

        return self._started(finish, [tensor])
