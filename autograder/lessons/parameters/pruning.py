"""Global magnitude pruning that survives fine-tuning."""

import copy
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import smooth_l1_loss
from torch.optim import SGD

from autograder.checking import (
    Answer,
    Draw,
    Exercise,
    Mistake,
    OneOf,
    expect,
    expect_close,
    expect_no_hooks_left,
    matches,
)
from autograder.lessons.parameters.devices import expect_stays_on_device
from autograder.lessons.parameters.mistakes import IN_PLACE_ON_LEAF, MODEL_UNCHANGED
from autograder.lessons.parameters.models import Batch, State, block, chain, expect_same_parameters, state_of, trained

SIGN_COUNTED = Mistake(
    "sign-counted",
    "You pruned the most negative weights.",
    "A large negative weight matters as much as a large positive one. Rank the absolute values.",
)
LARGEST_PRUNED = Mistake(
    "largest-pruned",
    "You pruned the largest weights.",
    "`topk` gives the largest values unless you pass `largest=False`.",
)
PRUNED_PER_LAYER = Mistake(
    "pruned-per-layer",
    "You pruned each layer by itself.",
    "Global pruning ranks the weights of all the layers together, so some layers lose more than others.",
)
OTHERS_PRUNED = Mistake(
    "others-pruned",
    "You pruned a bias or a BatchNorm weight.",
    "BatchNorm has a parameter called `weight` too. Choose the layers by their type.",
)
THRESHOLD_MISCOUNTS = Mistake(
    "threshold-miscounts",
    "The count goes wrong at the boundary between pruned and kept weights.",
    "A comparison with a threshold takes all the weights of that size, or none of them. Choose positions, with "
    "`topk` or `argsort`, to get an exact count.",
)
PRUNED_WEIGHTS_RETURN = Mistake(
    "pruned-weights-return",
    "The pruned weights grew back.",
    "A weight of zero still gets a gradient, so each step moves it. Set it to zero again after every step.",
)
ONLY_GRADIENT_MASKED = Mistake(
    "only-gradient-masked",
    "Momentum moved the pruned weights.",
    "Yours is what comes out if only their gradients are set to zero. The optimizer still has momentum from "
    "before the pruning.",
)
PRUNED_ONLY_AT_THE_END = Mistake(
    "pruned-only-at-the-end",
    "The pruned weights were not zero during fine-tuning.",
    "The other weights then learn to rely on them, and the last pruning does new damage.",
)
PRUNING_NOT_FINISHED = Mistake(
    "pruning-not-finished",
    "A layer is still in the form that `torch.nn.utils.prune` gives it.",
    "Its parameter is now `weight_orig`, which has no zeros. Call `prune.remove` on each pruned layer.",
)

magnitude_prune = Exercise(
    "magnitude_prune",
    errors=IN_PLACE_ON_LEAF,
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


class _Problem:
    """A model whose weights differ clearly in size, with both signs in every range of sizes."""

    def __init__(self, draw: Draw, level: int = 1) -> None:
        """`level` weights share each size."""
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

    def start(self, device: torch.device | None = None) -> tuple[nn.Module, SGD]:
        model = copy.deepcopy(self.model).to(device)
        optimizer = SGD(model.parameters(), lr=0.1, momentum=0.9)
        for name, parameter in model.named_parameters():
            optimizer.state[parameter]["momentum_buffer"] = self.momentum[name].to(parameter.device, copy=True)
        return model, optimizer

    def run(self, answer: Answer, count: int, batches: list[Batch]) -> State:
        model, optimizer = self.start()
        with expect_no_hooks_left(model), expect_same_parameters(model):
            answer(model, count, optimizer, smooth_l1_loss, list(batches))
            for name in model.state_dict():
                expect(not name.endswith("weight_orig"), f"The model now has `{name}`.", PRUNING_NOT_FINISHED)
        state = state_of(model)
        expect_close(dict.fromkeys(state), dict.fromkeys(self.state), "`state_dict()`")
        for name, tensor in state.items():
            expect_close(tuple(tensor.shape), tuple(self.state[name].shape), f"the shape of `{name}`")
        return state

    def holding(self, flat: Tensor) -> State:
        return self.state | _split(flat, self.state)

    def pruned(self, count: int, scores: Tensor | None = None) -> State:
        return self.holding(_zeroed(self.flat, self.flat.abs() if scores is None else scores, count))

    def per_layer(self, count: int, shared_out: bool) -> State:
        parts = self.flat.split([*_SIZES.values()])
        counts = [count * len(part) // _TOTAL if shared_out else count for part in parts]
        return self.holding(torch.cat([_zeroed(p, p.abs(), n) for p, n in zip(parts, counts, strict=True)]))

    def tuned(self, count: int, batches: list[Batch], *when: str) -> State:
        """Prunes and fine-tunes. `when` lists the moments at which the masks are applied again."""
        model, optimizer = self.start()
        pruned = self.pruned(count)
        masks = {model.get_parameter(name): pruned[name] == 0 for name in _SIZES}

        def mask(moment: str) -> None:
            for weight, gone in masks.items() if moment in ("start", *when) else ():
                (weight.grad if moment == "gradient" else weight).detach().masked_fill_(gone, 0)  # type: ignore[union-attr]

        mask("start")
        for x, y in batches:
            mask("before forward")
            optimizer.zero_grad()
            smooth_l1_loss(model(x), y).backward()
            mask("gradient")
            mask("before step")
            optimizer.step()
            mask("after step")
        mask("end")
        return state_of(model)


def _given(count: int) -> str:
    return f"The check asked for {count} of {_TOTAL} weights, with no batches."


@magnitude_prune.case("the smallest weights of the whole model become zero, and nothing else changes")
def prunes_globally(answer: Answer, draw: Draw) -> None:
    problem, count = _Problem(draw), _TOTAL // draw.choice([2, 3])
    state = problem.run(answer, count, [])
    for name in ("block.1.weight", "head.1.bias"):
        expect(state[name].all(), f"{_given(count)} `{name}` now has a zero.", OTHERS_PRUNED)
    mistakes = {
        MODEL_UNCHANGED: problem.state,
        SIGN_COUNTED: partial(problem.pruned, count, problem.flat),
        LARGEST_PRUNED: partial(problem.pruned, count, -problem.flat.abs()),
        PRUNED_PER_LAYER: OneOf(partial(problem.per_layer, count, True), partial(problem.per_layer, count, False)),
        THRESHOLD_MISCOUNTS: OneOf(partial(problem.pruned, count - 1), partial(problem.pruned, count + 1)),
    }
    expect_close(state, problem.pruned(count), "the model", mistakes=mistakes, given=_given(count))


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


@magnitude_prune.case("`count` may be zero, or all the weights")
def takes_the_extremes(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw)
    for count in (0, _TOTAL):
        expect_close(problem.run(answer, count, []), problem.pruned(count), "the model", given=_given(count))


@magnitude_prune.case("the pruned weights stay at zero while the others train")
def stays_pruned(answer: Answer, draw: Draw) -> None:
    problem, count = _Problem(draw), draw.integer(7, 10)
    batches = [(draw.normal(6, 1, 2, 2), draw.normal(6, 2) + 1) for _ in range(3)]
    tuned = partial(problem.tuned, count, batches)
    state, expected = problem.run(answer, count, batches), tuned("after step")
    given = f"The check pruned {count} weights and fine-tuned on 3 batches, with momentum."
    if returned := int(_flat(state)[_flat(expected) == 0].count_nonzero()):
        given += f" Pruned weights that are not zero at the end: {returned}."
    expect_close(
        state,
        expected,
        "the model",
        mistakes={
            PRUNED_WEIGHTS_RETURN: OneOf(tuned, partial(tuned, "before forward"), partial(tuned, "before step")),
            ONLY_GRADIENT_MASKED: partial(tuned, "gradient"),
            PRUNED_ONLY_AT_THE_END: partial(tuned, "end"),
        },
        given=given,
    )


@magnitude_prune.case("it works on the model's device")
def follows_the_device(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw)

    def call(device: torch.device) -> object:
        model, optimizer = problem.start(device)
        answer(model, _TOTAL // 2, optimizer, smooth_l1_loss, [])
        return list(model.parameters())

    expect_stays_on_device(call)
