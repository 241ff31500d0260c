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
    OneOf,
    expect,
    expect_close,
    expect_follows_device,
    expect_no_hooks_left,
    expect_same_parameters,
    fail,
    matches,
)
from autograder.lessons.oracles import state_of
from autograder.lessons.parameters.mistakes import IN_PLACE_ON_LEAF
from autograder.lessons.parameters.models import Batch, State, block, chain, trained
from autograder.lessons.parameters.pruning_mistakes import (
    GRADIENTS_ADD_UP,
    KIND_MISSED,
    LARGEST_PRUNED,
    MOMENTUM_LOST,
    NOTHING_PRUNED,
    OFF_BY_ONE,
    ONLY_GRADIENT_MASKED,
    OTHERS_PRUNED,
    PRUNED_ONLY_AT_THE_END,
    PRUNED_PER_LAYER,
    PRUNED_WEIGHTS_RETURN,
    PRUNING_NOT_FINISHED,
    SIGN_COUNTED,
    THRESHOLD_MISCOUNTS,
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
        """Prunes and fine-tunes. `when` lists the moments at which the masks are applied again, and any faults."""
        model, optimizer = self.start()
        pruned = self.pruned(count)
        masks = {model.get_parameter(name): pruned[name] == 0 for name in _SIZES}

        def mask(moment: str) -> None:
            for weight, gone in masks.items() if moment in ("start", *when) else ():
                (weight.grad if moment == "gradient" else weight).detach().masked_fill_(gone, 0)  # type: ignore[union-attr]

        mask("start")
        if "no momentum" in when:
            optimizer.state.clear()
        for x, y in batches:
            mask("before forward")
            if "no zero_grad" not in when:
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
        NOTHING_PRUNED: problem.state,
        SIGN_COUNTED: partial(problem.pruned, count, problem.flat),
        LARGEST_PRUNED: partial(problem.pruned, count, -problem.flat.abs()),
        PRUNED_PER_LAYER: OneOf(partial(problem.per_layer, count, True), partial(problem.per_layer, count, False)),
        OFF_BY_ONE: OneOf(partial(problem.pruned, count - 1), partial(problem.pruned, count + 1)),
    }
    expect_close(state, problem.pruned(count), "the model", mistakes=mistakes, given=_given(count))


@magnitude_prune.case("it prunes both kinds of layer and no others, also with a new optimizer")
def chooses_by_class(answer: Answer, draw: Draw) -> None:
    model = draw.module(chain(embed=nn.Embedding(2, 2), conv=nn.Conv2d(2, 2, 1), head=nn.Linear(2, 2)))
    live, size = model.state_dict(), draw.number(0.5, 2)
    for name, values in {"embed": [1, 2, 3, 4], "conv": [5, -7, 9, -11], "head": [-6, 8, -10, 12]}.items():
        live[f"{name}.weight"].view(-1).copy_(size * torch.tensor(values))
    before = state_of(model)

    def without(conv: int, head: int) -> State:
        state = copy.deepcopy(before)
        state["conv.weight"].view(-1)[:conv], state["head.weight"].view(-1)[:head] = 0, 0
        return state

    answer(model, 2, SGD(model.parameters(), lr=0.1, momentum=0.9), smooth_l1_loss, [])
    state, given = state_of(model), "The model had an Embedding, a Conv2d and a Linear, and `count` was 2."
    expect(
        state.get("embed.weight", before["embed.weight"]).all(), f"{given} `embed.weight` has a zero.", OTHERS_PRUNED
    )
    mistakes = {KIND_MISSED: OneOf(partial(without, 2, 0), partial(without, 0, 2))}
    expect_close(state, without(1, 1), "the model", mistakes=mistakes, given=given)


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
        causes = {
            PRUNED_WEIGHTS_RETURN: ("never", "before forward", "before step"),
            ONLY_GRADIENT_MASKED: ("gradient",),
        }
        found = [mistake for mistake, moments in causes.items() if any(matches(state, tuned(m)) for m in moments)]
        fail(
            f"{given} Of the {count} smallest, {returned} are not zero at the end.",
            found[0] if len(found) == 1 else None,
        )
    mistakes = {
        PRUNED_ONLY_AT_THE_END: partial(tuned, "end"),
        GRADIENTS_ADD_UP: partial(tuned, "after step", "no zero_grad"),
        MOMENTUM_LOST: partial(tuned, "after step", "no momentum"),
    }
    expect_close(state, expected, "the model", mistakes=mistakes, given=given)


@magnitude_prune.case("it works on the model's device")
def follows_the_device(answer: Answer, draw: Draw) -> None:
    problem = _Problem(draw)

    def call(device: torch.device) -> object:
        model, optimizer = problem.start(device)
        answer(model, _TOTAL // 2, optimizer, smooth_l1_loss, [])
        return list(model.parameters())

    expect_follows_device(call)
