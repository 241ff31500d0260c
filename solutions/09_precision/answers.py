"""Answers to 09_precision whose verdict is known. They were written to test the checks."""

import math
import statistics
import time
import timeit
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only

from autograder.proving import Answers

answers = Answers()


# move_batch


@answers.right("move_batch")
def maps_over_the_tree(batch, device, dtype):
    return tree_map_only(torch.Tensor, lambda t: t.to(device, dtype) if t.is_floating_point() else t.to(device), batch)


@answers.right("move_batch")
def matches_and_always_copies(batch, device, dtype):
    def move(item):
        match item:
            case torch.Tensor():
                wanted = dtype if item.dtype.is_floating_point else item.dtype
                return torch.empty_like(item, device=device, dtype=wanted).copy_(item)
            case dict():
                return dict(zip(item, map(move, item.values()), strict=True))
            case list():
                return [move(one) for one in item]
            case tuple():
                return tuple(move(one) for one in item)
        return item

    return move(batch)


@answers.wrong("move_batch", "ids-made-float")
def converts_every_tensor(batch, device, dtype):
    return tree_map_only(torch.Tensor, lambda t: t.to(device, dtype), batch)


@answers.wrong("move_batch", "ids-made-float")
def spares_only_int64(batch, device, dtype):
    return tree_map_only(torch.Tensor, lambda t: t.to(device, t.dtype if t.dtype == torch.long else dtype), batch)


@answers.wrong("move_batch", "integer-dtype-changed")
def makes_the_rest_long(batch, device, dtype):
    return tree_map_only(torch.Tensor, lambda t: t.to(device, dtype if t.is_floating_point() else torch.long), batch)


@answers.wrong("move_batch", "to-result-dropped")
def drops_the_result(batch, device, dtype):
    tree_map_only(torch.Tensor, lambda t: t.to(device, dtype if t.is_floating_point() else None), batch)
    return batch


@answers.wrong("move_batch", "integers-left-behind")
def moves_only_floats(batch, device, dtype):
    return tree_map_only(torch.Tensor, lambda t: t.to(device, dtype) if t.is_floating_point() else t, batch)


@answers.wrong("move_batch", "float-not-converted")
def converts_only_float32(batch, device, dtype):
    return tree_map_only(torch.Tensor, lambda t: t.to(device, dtype if t.dtype == torch.float32 else None), batch)


@answers.wrong("move_batch", "wrong-device")
def converts_and_does_not_move(batch, device, dtype):
    return tree_map_only(torch.Tensor, lambda t: t.to(dtype if t.is_floating_point() else t.dtype), batch)


@answers.wrong("move_batch", "container-type-changed")
def makes_lists_of_tuples(batch, device, dtype):
    def move(item):
        if isinstance(item, dict):
            return {key: move(one) for key, one in item.items()}
        if isinstance(item, list | tuple):
            return [move(one) for one in item]
        return item.to(device, dtype if item.is_floating_point() else None) if torch.is_tensor(item) else item

    return move(batch)


@answers.wrong("move_batch", "container-skipped")
def forgets_tuples(batch, device, dtype):
    def move(item):
        if isinstance(item, dict):
            return {key: move(one) for key, one in item.items()}
        if isinstance(item, list):
            return [move(one) for one in item]
        return item.to(device, dtype if item.is_floating_point() else None) if torch.is_tensor(item) else item

    return move(batch)


@answers.wrong("move_batch", "input-changed")
def writes_into_the_dict(batch, device, dtype):
    moved = tree_map_only(torch.Tensor, lambda t: t.to(device, dtype if t.is_floating_point() else None), batch)
    if isinstance(batch, dict):
        batch.update(moved)
    return moved


@answers.wrong("move_batch", "endless-recursion")
def goes_into_strings(batch, device, dtype):
    def move(item):
        if isinstance(item, dict):
            return {key: move(one) for key, one in item.items()}
        if isinstance(item, Sequence):
            return type(item)([move(one) for one in item])
        return item.to(device, dtype if item.is_floating_point() else None) if torch.is_tensor(item) else item

    return move(batch)


@answers.wrong("move_batch", "taken-for-a-tensor")
def expects_only_tensors(batch, device, dtype):
    return tree_map_only(object, lambda t: t.to(device, dtype if t.is_floating_point() else None), batch)


@answers.wrong("move_batch", "precision-lost")
def goes_through_float32(batch, device, dtype):
    return tree_map_only(
        torch.Tensor, lambda t: (t.float().to(dtype) if t.is_floating_point() else t).to(device), batch
    )


@answers.wrong("move_batch", "ids-made-float")
def lists_the_usual_integers(batch, device, dtype):
    kept = (torch.int64, torch.int32, torch.uint8, torch.bool)
    return tree_map_only(torch.Tensor, lambda t: t.to(device, t.dtype if t.dtype in kept else dtype), batch)


@answers.wrong("move_batch", "container-skipped")
def takes_a_row_for_text(batch, device, dtype):
    def is_text(item):
        return isinstance(item, list | tuple) and len(item) > 0 and isinstance(item[0], str)

    return tree_map_only(
        torch.Tensor, lambda t: t.to(device, dtype if t.is_floating_point() else None), batch, is_leaf=is_text
    )


answers.equivalent(
    "move_batch",
    "swap if isinstance(batch, torch.Tensor)",
    "swap if isinstance(batch, dict)",
    reason="A value is of only one of these types.",
)


# DistanceBias


@answers.right("DistanceBias")
class KeepsTheWholeTable(nn.Module):
    def __init__(self, heads):
        super().__init__()
        self.slopes = nn.Buffer(torch.tensor([1 / 2**h for h in range(1, heads + 1)]), persistent=False)
        place = torch.arange(300)
        table = self.slopes.view(-1, 1, 1) * (place - place[:, None]) + torch.full((300, 300), -math.inf).triu(1)
        self.table = nn.Buffer(table, persistent=False)

    def forward(self, scores):
        return scores + self.table[:, : scores.size(2), : scores.size(3)]


@answers.right("DistanceBias")
class WorksInFloat32(nn.Module):
    def __init__(self, heads):
        super().__init__()
        self.register_buffer("slopes", torch.full((heads,), 0.5).cumprod(0), False)

    def forward(self, scores):
        place = torch.arange(scores.size(-1), dtype=torch.float32).to(scores.device)
        i, j = torch.meshgrid(place, place, indexing="ij")
        lowered = scores.float() - torch.einsum("h,ij->hij", self.slopes.float(), i - j)
        return torch.where(j <= i, lowered, float("-inf")).type_as(scores)


@answers.wrong("DistanceBias", "positions-rounded")
class GrowsItsTableInAnyDtype(WorksInFloat32):
    def __init__(self, heads):
        super().__init__(heads)
        self.register_buffer("table", torch.zeros(0, 0), persistent=False)

    def forward(self, scores):
        length = scores.shape[-1]
        if length > len(self.table):
            place = torch.arange(length).to(scores)
            self.table = place[:, None] - place
        distance = self.table[:length, :length]
        return (scores - self.slopes[:, None, None] * distance).masked_fill(distance < 0, -math.inf)


@answers.wrong("DistanceBias", "attribute-left-behind")
class UsesAPlainAttribute(nn.Module):
    def __init__(self, heads):
        super().__init__()
        self.slopes = 0.5 ** torch.arange(1, heads + 1)

    def forward(self, scores):
        place = torch.arange(scores.shape[-1], device=scores.device)
        distance = place[:, None] - place
        return (scores - self.slopes.to(scores)[:, None, None] * distance).masked_fill(distance < 0, -math.inf)


@answers.wrong("DistanceBias", "wrong-dtype")
class RemembersItsTable(nn.Module):
    def __init__(self, heads):
        super().__init__()
        self.register_buffer("slopes", 0.5 ** torch.arange(1, heads + 1), persistent=False)
        self.tables = {}

    def forward(self, scores):
        place = torch.arange(scores.shape[-1], device=scores.device)
        distance = place[:, None] - place
        table = (self.slopes[:, None, None] * distance).masked_fill(distance < 0, math.inf)
        return scores - self.tables.setdefault(len(place), table)


# autocast_step


@answers.right("autocast_step")
def decorates_and_clears_at_the_end(model, optimizer, loss_fn, x, y):
    @torch.amp.autocast(device_type=next(model.parameters()).device.type, dtype=torch.bfloat16, cache_enabled=False)
    def forward():
        return loss_fn(model.forward(x).float(), y)

    loss = forward()
    loss.backward()
    optimizer.step()
    model.zero_grad(set_to_none=False)
    return torch.tensor(loss.item(), device=x.device)


@answers.right("autocast_step")
def steps_with_a_closure(model, optimizer, loss_fn, x, y):
    def closure():
        optimizer.zero_grad()
        with torch.autocast(str(y.device), torch.bfloat16):
            loss = loss_fn(model(x), y)
        loss.backward()
        return loss.detach()

    return optimizer.step(closure)


answers.equivalent("autocast_step", "swap optimizer.zero_grad()", reason="The forward pass reads no gradient.")


# pool_tokens


@answers.right("pool_tokens")
def uses_the_built_ins(x, scores, real):
    weights = F.softmax(torch.where(real, scores.float(), -1e9), dim=-1)
    p = torch.einsum("bl,blw->bw", weights, x.float())
    return F.rms_norm(p, p.shape[1:], eps=1e-8).type_as(x)


@answers.right("pool_tokens")
def takes_each_row_alone(x, scores, real):
    rows = []
    for vectors, marks, kept in zip(x, scores, real, strict=True):
        p = marks[kept].softmax(0, dtype=torch.float32) @ vectors[kept].float()
        rows.append(p * torch.rsqrt(p.norm() ** 2 / len(p) + 1e-8))
    return torch.stack(rows).to(x)


@answers.wrong("pool_tokens", "squeezed-too-much")
def squeezes_every_axis(x, scores, real):
    p = (scores.float().masked_fill(~real, -math.inf).softmax(1)[:, None] @ x.float()).squeeze()
    return (p / (p.square().mean(-1, keepdim=True) + 1e-8).sqrt()).to(x.dtype)


@answers.wrong("pool_tokens", "nan-gradient")
def masks_after_exp(x, scores, real):
    top = scores.float().masked_fill(~real, -math.inf).amax(1, keepdim=True)
    shares = torch.where(real, (scores.float() - top).exp(), 0)
    p = ((shares / shares.sum(1, keepdim=True))[:, :, None] * x).sum(1)
    return (p / (p.square().mean(1, keepdim=True) + 1e-8).sqrt()).to(x.dtype)


answers.equivalent("pool_tokens", "None] * x).sum", reason="A product with float32 weights is computed in float32.")


# master_update


@answers.right("master_update")
def clears_both_sides(model, masters, optimizer):
    for parameter, master in zip(model.parameters(), masters, strict=True):
        if parameter.grad is not None:
            master.grad, parameter.grad = parameter.grad.to(master), None
    optimizer.step()
    optimizer.zero_grad()
    for parameter, master in zip(model.parameters(), masters, strict=True):
        parameter.data = master.data.to(parameter.dtype)


@answers.right("master_update")
@torch.no_grad()
def copies_back_only_what_moved(model, masters, optimizer):
    optimizer.zero_grad()
    pairs = [(p, master) for p, master in zip(model.parameters(), masters, strict=True) if p.grad is not None]
    for parameter, master in pairs:
        master.grad = torch.zeros_like(master).add_(parameter.grad)
    model.zero_grad()
    optimizer.step()
    for parameter, master in pairs:
        parameter[...] = master


answers.equivalent(
    "master_update",
    "-> pairs = list(zip(model.parameters(), masters))",
    "strict=False",
    reason="There is one master for each parameter.",
)
answers.equivalent(
    "master_update",
    "swap optimizer.step() <-> model.zero_grad()",
    "swap model.zero_grad() <-> with",
    reason="The masters have their own copies of the gradients by then.",
)


# scaled_epoch


@answers.right("scaled_epoch")
def tests_the_norm_and_divides_late(model, optimizer, scaler, scheduler, loss_fn, groups, max_norm):
    kind = next(model.parameters()).device.type
    for group in groups:
        for x, y in group:
            with torch.autocast(kind, torch.float16):
                scaled = scaler.scale(loss_fn(model(x), y))
            scaled.backward()
        scaler.unscale_(optimizer)
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.grad /= len(group)
        if nn.utils.clip_grad_norm_(model.parameters(), max_norm).isfinite():
            optimizer.step()
            scheduler.step()
        scaler.update()
        model.zero_grad(set_to_none=False)


@answers.right("scaled_epoch")
def schedules_in_a_hook(model, optimizer, scaler, scheduler, loss_fn, groups, max_norm):
    with optimizer.register_step_post_hook(lambda *_: scheduler.step()):
        for group in groups:
            with torch.autocast(group[0][0].device.type, dtype=torch.float16):
                loss = torch.stack([loss_fn(model(x), y) for x, y in reversed(group)]).mean()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), max_norm)
            scaler.step(optimizer)
            scaler.update()


@answers.wrong("scaled_epoch", "bad-group-repaired")
def replaces_bad_values(model, optimizer, scaler, scheduler, loss_fn, groups, max_norm):
    hooks = [p.register_hook(lambda g: g.nan_to_num(0, 0, 0)) for p in model.parameters() if p.requires_grad]
    schedules_in_a_hook(model, optimizer, scaler, scheduler, loss_fn, groups, max_norm)
    for hook in hooks:
        hook.remove()


answers.equivalent("scaled_epoch", "swap scaler.step(optimizer)", reason="Only `update` changes the scale.")


# time_step


@answers.right("time_step")
def uses_timeit(step, synchronize, warmup=3, repeats=9, clock=time.perf_counter):
    times = timeit.repeat(lambda: (step(), synchronize()), synchronize, clock, repeat=warmup + repeats, number=1)
    return sorted(times[warmup:])[repeats // 2]


@answers.right("time_step")
def reads_the_clock_once_for_each_call(step, synchronize, warmup=3, repeats=9, clock=time.perf_counter):
    for _ in range(warmup):
        step()
    synchronize()
    marks = [clock()]
    for _ in range(repeats):
        step()
        synchronize()
        marks.append(clock())
    return torch.tensor(np.diff(marks), dtype=torch.float32).median().item()


@answers.wrong("time_step", "not-the-median")
def counts_equal_times_once(step, synchronize, warmup=3, repeats=9, clock=time.perf_counter):
    times = timeit.repeat(lambda: (step(), synchronize()), synchronize, clock, repeat=warmup + repeats, number=1)
    return statistics.median(set(times[warmup:]))


answers.wrong("time_step", "results-rounded")(lambda *arguments: round(uses_timeit(*arguments), 9))


# train_and_log


@answers.right("train_and_log")
def reads_a_slice_at_once(step, batches, every, log):
    for start in range(0, len(batches), every):
        losses = [step(batch).detach() for batch in batches[start : start + every]]
        log(start + len(losses), statistics.mean(torch.stack(losses).tolist()))


@answers.right("train_and_log")
def adds_in_place(step, batches, every, log):
    total = None
    for place, batch in enumerate(batches):
        loss = step(batch)
        if total is None:
            total = torch.zeros((), device=loss.device)
        with torch.no_grad():
            total += loss
        if (place + 1) % every == 0:
            log(place + 1, float(total.cpu() / every))
            total.zero_()
    if rest := len(batches) % every:
        log(len(batches), (total / rest).item())


@answers.right("train_and_log")
def keeps_a_running_mean(step, batches, every, log):
    for start in range(0, len(batches), every):
        mean = 0.0
        for count, batch in enumerate(batches[start : start + every], start=1):
            mean = mean + (step(batch).detach().float() - mean) / count
        log(start + count, mean.item())


@answers.wrong("train_and_log", "old-total-costs-digits")
def subtracts_the_old_total(step, batches, every, log):
    total, logged = 0.0, 0.0
    for start in range(0, len(batches), every):
        stretch = batches[start : start + every]
        for batch in stretch:
            total = total + step(batch).detach().float()
        log(start + len(stretch), (total.item() - logged) / len(stretch))
        logged = total.item()


answers.equivalent("train_and_log", "swap total = total +", reason="The total and the count do not use each other.")
