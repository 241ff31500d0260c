"""Global magnitude pruning that survives fine-tuning."""

import copy
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import smooth_l1_loss
from torch.optim import Optimizer

from autograder.checking import (
    Answer,
    Draw,
    OneOf,
    expect,
    expect_close,
    expect_follows_device,
    expect_no_hooks_left,
    expect_same_modes,
    expect_same_parameters,
    fail,
    matches,
    new_exercise,
)
from autograder.checking.expectations import otherwise
from autograder.checking.mistakes import HOOKS_LEFT
from autograder.lessons.awkward import optimizer_for
from autograder.lessons.mistakes import FROZEN_SKIPPED
from autograder.lessons.oracles import parameters_of, state_of, update
from autograder.lessons.parameters.mistakes import (
    BAD_K,
    CHILDREN_ONLY,
    IN_PLACE_ON_LEAF,
    PRECISION_LOST,
    expect_no_result,
)
from autograder.lessons.parameters.models import Batch, State, block, chain, in_float64, trained
from autograder.lessons.parameters.pruning_mistakes import (
    ALL_ZEROS_HELD,
    COUNT_STAYS,
    EXTRAS_LEFT,
    KIND_MISSED,
    LARGEST_PRUNED,
    NOT_FINE_TUNED,
    NOTHING_PRUNED,
    OFF_BY_ONE,
    OTHERS_PRUNED,
    PRUNED_PER_LAYER,
    PRUNING_NOT_FINISHED,
    SIGN_COUNTED,
    SUBCLASS_NOT_PRUNED,
    THRESHOLD_MISCOUNTS,
    ZERO_COUNT_PRUNES,
    ZEROS_NOT_COUNTED,
)

magnitude_prune = new_exercise(
    "magnitude_prune",
    errors=IN_PLACE_ON_LEAF | BAD_K,
    hints=[
        "Flatten the absolute values of the chosen weights and join them in one long vector. Rank that vector once.",
        "Make one long mask from the positions of the smallest values. `split` cuts it into a piece for each layer.",
        "Keep the masks. Apply them before the first batch and after every step, inside `torch.no_grad()`.",
    ],
)

# Each size divides by 6, so that pruning a half or a third of every layer needs no rounding.
_SIZES = {"block.0.weight": 12, "head.1.weight": 18, "head.3.weight": 12}
_TOTAL = sum(_SIZES.values())


def _split(flat: Tensor, like: State) -> State:
    return {name: part.view_as(like[name]) for name, part in zip(_SIZES, flat.split([*_SIZES.values()]), strict=True)}


def _flat(state: State) -> Tensor:
    return torch.cat([state[name].flatten() for name in _SIZES])


def _zeroed(values: Tensor, scores: Tensor, count: int) -> Tensor:
    """`values`, with zeros at the `count` lowest scores."""
    lowest = sorted(range(len(scores)), key=scores.tolist().__getitem__)[:count]
    return values.new_tensor([0 if place in lowest else value for place, value in enumerate(values.tolist())])


def _loss(output: Tensor, target: Tensor) -> Tensor:
    """No built-in loss equals it, and the order of its arguments matters."""
    return smooth_l1_loss(output, 0.5 * target)


def _attached(model: nn.Module) -> set[str]:
    owners = [*model.named_modules(), *model.named_parameters()]
    names = {f"{name}.{key}".lstrip(".") for name, owner in owners for key in vars(owner)}
    return names | dict(model.named_buffers()).keys() | dict(model.named_parameters()).keys()


def _run(answer: Answer, model: nn.Module, count: int, optimizer: Optimizer, batches: list[Batch]) -> State:
    """Calls the answer, and makes sure that the model is an ordinary one again."""
    shapes, attached = {name: tensor.shape for name, tensor in model.state_dict().items()}, _attached(model)
    with expect_no_hooks_left(model), expect_same_parameters(model), expect_same_modes(model):
        result = answer(model, count, optimizer, _loss, list(batches))
        state = state_of(model)
        for name in state:
            expect(not name.endswith("weight_orig"), f"The model now has `{name}`.", PRUNING_NOT_FINISHED)
    for name in sorted(_attached(model) - attached):
        fail(f"The model now has `{name}`.", EXTRAS_LEFT)
    has_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    expect(not has_hooks, "The optimizer has a hook that it did not have before.", HOOKS_LEFT)
    if (found := {name: tensor.shape for name, tensor in state.items()}) != shapes:
        expect_close(found, shapes, "the shapes in `state_dict()`")
    if batches:
        expect_no_result(result)
    return state


class _Problem:
    """A model whose weights differ clearly in size, with both signs in every range of sizes."""

    def __init__(self, draw: Draw, level: int = 1) -> None:
        """`level` weights share each size."""
        self.draw = draw
        head = nn.Sequential(nn.Flatten(), nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 2))
        self.model = trained(draw, chain(block=block(1, 3), head=head))
        # The layers overlap in size only a little, so that global and per-layer pruning always differ.
        offsets = [
            0.8 * rank for rank, n in zip(draw.shuffled(range(3)), _SIZES.values(), strict=True) for _ in range(n)
        ]
        noise = draw.uniform(_TOTAL)
        ranks = (noise + noise.new_tensor(offsets)).argsort().argsort()
        live = self.model.state_dict()
        for name, values in _split((ranks // level + 1) * level * (1 - 2 * (ranks % 2)) / 50, live).items():
            live[name].copy_(values)
        # The smallest values of all are ones that must not be pruned.
        live["block.1.weight"][0], live["head.1.bias"][0] = 0.01, 0.005
        self.state = state_of(self.model)
        self.flat = _flat(self.state)
        self.momentum = {name: draw.uniform(*p.shape, low=0.3, high=0.6) for name, p in self.model.named_parameters()}
        # One step makes the smallest weight large, so ranking again after each step cannot give the same result.
        self.momentum |= _split(_flat(self.momentum) + 8 * (ranks == 0), self.state)

    def start(self, device: torch.device | None = None) -> tuple[nn.Module, Optimizer]:
        model = copy.deepcopy(self.model).to(device)
        optimizer = optimizer_for(self.draw, model.parameters(), 0.1, momentum=0.9)
        for name, parameter in model.named_parameters():
            optimizer.state[parameter]["momentum_buffer"] = self.momentum[name].to(parameter.device, copy=True)
        return model, optimizer

    def run(self, answer: Answer, count: int, batches: list[Batch]) -> State:
        model, optimizer = self.start()
        return _run(answer, model, count, optimizer, batches)

    def holding(self, flat: Tensor) -> State:
        return self.state | _split(flat, self.state)

    def pruned(self, count: int, scores: Tensor | None = None) -> State:
        return self.holding(_zeroed(self.flat, self.flat.abs() if scores is None else scores, count))

    def per_layer(self, count: int, shared_out: bool) -> State:
        parts = self.flat.split([*_SIZES.values()])
        counts = [count * len(part) // _TOTAL if shared_out else count for part in parts]
        return self.holding(torch.cat([_zeroed(p, p.abs(), n) for p, n in zip(parts, counts, strict=True)]))

    def batches(self, count: int) -> list[Batch]:
        return [(self.draw.normal(n, 1, 2, 2), self.draw.normal(n, 2) + 2) for n in self.draw.sizes(count, 4, 8)]

    def tuned(self, count: int, batches: list[Batch]) -> State:
        model, optimizer = self.start()
        pruned, live = self.pruned(count), model.state_dict()
        for batch in [None, *batches]:
            if batch:
                update(optimizer, torch.autograd.grad(_loss(model(batch[0]), batch[1]), parameters_of(optimizer)))
            for name in _SIZES:
                live[name][pruned[name] == 0] = 0
        return state_of(model)


def _given(count: int) -> str:
    return f"The check asked for {count} of {_TOTAL} weights, with no batches."


@magnitude_prune.case("the smallest weights of the whole model become zero, and nothing else changes")
def prunes_globally(answer: Answer, draw: Draw) -> None:
    problem, count = _Problem(draw), _TOTAL // draw.choice([3, 6])
    state = problem.run(answer, count, [])
    for name in ("block.1.weight", "head.1.bias"):
        expect(state[name].all(), f"{_given(count)} `{name}` now has a zero.", OTHERS_PRUNED)
    mistakes = {
        NOTHING_PRUNED: problem.state,
        SIGN_COUNTED: partial(problem.pruned, count, problem.flat),
        LARGEST_PRUNED: OneOf(*(partial(problem.pruned, n, -problem.flat.abs()) for n in (count, _TOTAL - count))),
        COUNT_STAYS: partial(problem.pruned, _TOTAL - count),
        PRUNED_PER_LAYER: OneOf(partial(problem.per_layer, count, True), partial(problem.per_layer, count, False)),
        OFF_BY_ONE: OneOf(partial(problem.pruned, count - 1), partial(problem.pruned, count + 1)),
    }
    expect_close(state, problem.pruned(count), "the model", mistakes=mistakes, given=_given(count))


class _Projection(nn.Linear):
    """A subclass whose name does not show what it is."""


@magnitude_prune.case("it prunes both kinds of layer and no others, also with a new optimizer")
def chooses_by_class(answer: Answer, draw: Draw) -> None:
    others = {"embed": nn.Embedding(2, 2), "line": nn.Conv1d(2, 2, 1), "up": nn.ConvTranspose2d(2, 2, 1)}
    layers = {"conv": nn.Conv2d(4, 2, 1, groups=2), "head": nn.Linear(2, 2), "special": _Projection(2, 2)}
    layers |= {"frozen": nn.Linear(2, 2).requires_grad_(False), "inner.0": nn.Linear(2, 2, bias=False)}
    inner = nn.Sequential(layers["inner.0"], layers["head"])  # `head` is used twice.
    model = in_float64(draw, chain(**others, **{n: m for n, m in layers.items() if "." not in n}, inner=inner))
    live, size = model.state_dict(), draw.number(0.5, 2)
    # The other layers have the smallest weights, apart from one zero. Each candidate layer has one small weight.
    for place, name in enumerate([*others, *layers]):
        values = [1 + place, -20 - place, 40 + place, -60 - place] if name in layers else [0.1, 0.2, 0.3, 0.4]
        live[f"{name}.weight"].view(-1).copy_(torch.tensor(values, dtype=torch.float64) * size / 3)
    live["conv.weight"].view(-1)[-1] = 0
    before, count = state_of(model), len(layers) + 1

    def pruned(*left_out: str, count: int = count) -> State:
        names = [f"{name}.weight" for name in layers if name not in left_out]
        flat = torch.cat([before[name].flatten() for name in names])
        parts = _zeroed(flat, flat.abs(), count).split(4)
        state = before | {name: part.view_as(before[name]) for name, part in zip(names, parts, strict=True)}
        return state | {"inner.1.weight": state["head.weight"]}

    state = _run(answer, model, count, optimizer_for(draw, model.parameters(), 0.1, momentum=0.9), [])
    given = f"The model had several kinds of layer, in float64. One weight was already 0, and `count` was {count}."
    for name, layer in others.items():
        evidence = f"{given} The weight of the `{type(layer).__name__}` now has a zero."
        expect(state[f"{name}.weight"].all(), evidence, OTHERS_PRUNED)
    mistakes = {
        KIND_MISSED: OneOf(partial(pruned, "conv"), partial(pruned, *list(layers)[1:])),
        SUBCLASS_NOT_PRUNED: partial(pruned, "special"),
        FROZEN_SKIPPED: partial(pruned, "frozen"),
        CHILDREN_ONLY: partial(pruned, "inner.0"),
        ZEROS_NOT_COUNTED: partial(pruned, count=count + 1),
    }
    expected = pruned()
    with otherwise(
        lambda: PRECISION_LOST if matches({k: t.double() for k, t in state.items()}, expected, 1e-6) else None
    ):
        expect_close(state, expected, "the model", mistakes=mistakes, given=given, tolerance=1e-12)


@magnitude_prune.case("the count is exact when weights are equal in size")
def breaks_ties(answer: Answer, draw: Draw) -> None:
    level = 6
    below = level * draw.integer(1, 4)
    problem, count = _Problem(draw, level), below + draw.integer(2, 4)
    flat = _flat(problem.run(answer, count, []))
    gone, sizes = flat == 0, problem.flat.abs()
    all_or_none = any(matches(flat, _flat(problem.pruned(n))) for n in (below, below + level))
    evidence = (
        f"{_given(count)} {level} weights have the size at the boundary. Zeros in your result: {int(gone.sum())}."
    )
    expect(gone.sum() == count, evidence, THRESHOLD_MISCOUNTS if all_or_none else None)
    expect(sizes[gone].max() <= sizes[~gone].min(), f"{_given(count)} A pruned weight is larger than one that stays.")
    expect_close(flat[~gone], problem.flat[~gone], "the list of the weights that stay", given=_given(count))


@magnitude_prune.case("`count` may be zero, or all the weights")
def takes_the_extremes(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw)
    state = problem.run(answer, 0, [])
    expect(_flat(state).all(), f"{_given(0)} The model now has a zero.", ZERO_COUNT_PRUNES)
    expect_close(state, problem.state, "the model", given=_given(0))
    # One layer is a model too.
    layer = draw.module(nn.Linear(draw.size(), draw.size()))
    wanted = state_of(layer) | {"weight": torch.zeros_like(layer.weight)}
    state = _run(answer, layer, layer.weight.numel(), optimizer_for(draw, layer.parameters(), 0.1), [])
    expect_close(state, wanted, "the model", given="The model was one `nn.Linear`, and `count` was all its weights.")


@magnitude_prune.case("the pruned weights stay at zero while the others train")
def stays_pruned(answer: Answer, draw: Draw) -> None:
    problem, count = _Problem(draw), draw.integer(7, 10)
    batches = problem.batches(3)
    state, expected = problem.run(answer, count, batches), problem.tuned(count, batches)
    given = f"The check pruned {count} weights and fine-tuned on 3 batches, with momentum."
    if returned := int(_flat(state)[_flat(expected) == 0].count_nonzero()):
        given += f" Of the {count} smallest, {returned} are not zero at the end."
    expect_close(state, expected, "the model", given=given, start=problem.pruned(count))
    expect(not returned, given)


@magnitude_prune.case("a zero that is not pruned can train")
def frees_other_zeros(answer: Answer, draw: Draw) -> None:
    outputs, inputs, rows = draw.sizes(3, 3, 6)
    for count in (2, 0):
        model = draw.module(nn.Sequential(nn.Linear(inputs, outputs)))
        weight = model.get_parameter("0.weight")
        weight.detach()[0] = 0
        before, batch = state_of(model), (draw.uniform(rows, inputs, low=0.1), draw.uniform(rows, outputs) + 9)
        state = _run(answer, model, count, optimizer_for(draw, model.parameters(), 0.1), [batch])
        given = f"{inputs} weights were already 0, `count` was {count}, and there was one batch."
        expect(not matches(state, before, 0), f"{given} The model did not change.", None if count else NOT_FINE_TUNED)
        zeros = int((state["0.weight"] == 0).sum())
        is_held = (
            not state["0.weight"][0].any() and zeros == inputs and not matches(state["0.weight"], before["0.weight"], 0)
        )
        expect(zeros == count, f"{given} Zeros at the end: {zeros}.", ALL_ZEROS_HELD if is_held else None)


@magnitude_prune.case("it works on the model's device")
def follows_the_device(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw)

    def call(device: torch.device) -> object:
        model, optimizer = problem.start(device)
        answer(model, _TOTAL // 2, optimizer, _loss, [])
        return list(model.parameters())

    expect_follows_device(call)
