"""Answers to 03_nan_recovery whose verdict is known. They were written to test the checks."""

import copy
import math
import os
import shutil
import tempfile
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from autograder.proving import Answers

answers = Answers()


def finite(tensor):
    return bool(tensor.isfinite().all())


# find_nonfinite


def named_tensors(model):
    gradients = [(f"{name}.grad", p.grad) for name, p in model.named_parameters() if p.grad is not None]
    return [*model.named_parameters(), *gradients, *model.named_buffers()]


@answers.right("find_nonfinite")
def tests_for_nan_and_for_infinity(model):
    return sorted(name for name, t in named_tensors(model) if torch.isnan(t).any() or torch.isinf(t).any())


@answers.right("find_nonfinite")
def walks_the_modules(model):
    names = []
    for prefix, module in model.named_modules():
        for name, tensor in [*module.named_buffers(prefix, False), *module.named_parameters(prefix, False)]:
            for suffix, values in (("", tensor), (".grad", tensor.grad)):
                if values is not None and not all(map(math.isfinite, values.flatten().tolist())):
                    names.append(name + suffix)
    return names


def finds(model, slip):
    bad = {
        "isnan": lambda t: t.isnan().any(),
        "equals nan": lambda t: (t == math.nan).any() or t.isinf().any(),
        "equals inf": lambda t: t.isnan().any() or (t == math.inf).any(),
        "any for all": lambda t: not t.isfinite().any(),
        "sum": lambda t: not t.sum().isfinite(),
        "float": lambda t: not finite(t.float()),
        "extremes": lambda t: not (finite(t.max()) and finite(t.min())),
        "numpy": lambda t: not np.isfinite(t.detach().cpu().numpy()).all(),
        "float32 only": lambda t: t.dtype == torch.float32 and not finite(t),
        "view": lambda t: not finite(t.view(-1)),
    }[slip]
    return [name for name, tensor in named_tensors(model) if bad(tensor)]


for slip, slug in {
    "isnan": "infinity-missed",
    "equals nan": "nan-missed",
    "equals inf": "negative-infinity-missed",
    "any for all": "only-wholly-bad",
    "sum": "total-overflowed",
    "float": "total-overflowed",
    "extremes": "nothing-selected",
    "numpy": "test-refuses-a-dtype",
    "float32 only": "dtype-skipped",
    "view": "view-needs-contiguous",
}.items():
    answers.wrong("find_nonfinite", slug)(partial(finds, slip=slip))


@answers.wrong("find_nonfinite", "gradients-missed")
def reads_the_state_dict(model):
    return [name for name, tensor in model.state_dict().items() if not finite(tensor)]


@answers.wrong("find_nonfinite", "buffers-missed")
def forgets_the_buffers(model):
    return [name for name, t in named_tensors(model) if not finite(t) and name not in dict(model.named_buffers())]


@answers.wrong("find_nonfinite", "gradient-is-none")
def expects_every_gradient(model):
    gradients = [(f"{name}.grad", p.grad) for name, p in model.named_parameters()]
    tensors = [*model.named_parameters(), *gradients, *model.named_buffers()]
    return [name for name, tensor in tensors if not torch.isfinite(tensor).all()]


@answers.wrong("find_nonfinite", "input-changed")
def repairs_what_it_finds(model):
    names = tests_for_nan_and_for_infinity(model)
    for _, tensor in named_tensors(model):
        tensor.detach().nan_to_num_()
    return names


@answers.wrong("find_nonfinite", "only-one")
def stops_at_the_first(model):
    return [name for name, tensor in named_tensors(model) if not finite(tensor)][:1]


@answers.wrong("find_nonfinite", "gradient-misnamed")
def drops_the_suffix(model):
    return [name.removesuffix(".grad") for name in tests_for_nan_and_for_infinity(model)]


def lists(model, slip):
    names = [name for name, buffer in model.named_buffers() if not finite(buffer)]
    for name, p in model.named_parameters():
        if {"no gradient": p.grad is None, "frozen": not p.requires_grad, "root": "." not in name}.get(slip):
            continue
        if not finite(p) and slip != "no parameters":
            names += [name] * (1 + (slip == "twice"))
            if slip == "elif":
                continue
        if p.grad is not None and not finite(p.grad):
            names.append(f"{name}.grad")
    if slip == "eval":
        model.eval()
    if slip == "dot":
        return [name if "." in name else f".{name}" for name in names]
    return [name.split(".")[-1] for name in names] if slip == "short" else names


for slip, slug in {
    "no gradient": "skipped-without-gradient",
    "frozen": "frozen-skipped",
    "root": "root-missed",
    "no parameters": "bad-parameters-missed",
    "twice": "named-twice",
    "elif": "one-of-parameter-and-gradient",
    "eval": "mode-changed",
    "dot": "name-starts-with-dot",
    "short": "short-names",
}.items():
    answers.wrong("find_nonfinite", slug)(partial(lists, slip=slip))

answers.equivalent("find_nonfinite", "swap tensors[name] = parameter", reason="Any order is fine.")


# masked_log


@answers.right("masked_log")
def uses_where_twice(x, mask):
    return torch.where(mask, torch.where(mask, x, torch.full_like(x, 7.0)).log(), torch.zeros_like(x))


@answers.right("masked_log")
def selects_first(x, mask):
    result = torch.zeros_like(x)
    result[mask] = x[mask].log()
    return result


@answers.right("masked_log")
def clamps_to_the_smallest_number(x, mask):
    return x.masked_fill(~mask, 0).clamp(min=torch.finfo(x.dtype).tiny).log() * mask


@answers.wrong("masked_log", "masked-too-late")
def where_after_the_log(x, mask):
    return torch.where(mask, x.log(), 0.0)


@answers.wrong("masked_log", "masked-too-late")
def cleans_up_after_the_log(x, mask):
    return x.log().nan_to_num(0.0, 0.0, 0.0) * mask


@answers.wrong("masked_log", "multiplied-by-mask")
def multiplies_the_log(x, mask):
    return x.log() * mask


@answers.wrong("masked_log", "multiplied-by-mask")
def multiplies_the_input(x, mask):
    return (x * mask + ~mask).log()


@answers.wrong("masked_log", "epsilon-changes-values")
def clamps_to_an_epsilon(x, mask):
    return torch.where(mask, x.clamp(min=1e-8).log(), 0.0)


@answers.wrong("masked_log", "mask-ignored")
def masks_by_sign(x, mask):
    return torch.where(x > 0, x, 1.0).log()


@answers.wrong("masked_log", "input-changed")
def fills_the_input(x, mask):
    return x.masked_fill_(~mask, 1.0).log()


@answers.wrong("masked_log", "graph-cut")
def detaches_to_be_safe(x, mask):
    return torch.where(mask, x.detach().log(), 0.0)


@answers.wrong("masked_log", "wrong-device")
def makes_ones_on_the_cpu(x, mask):
    return torch.where(mask, x, torch.ones(x.shape)).log()


@answers.wrong("masked_log", "masked-not-zero")
def fills_with_zero(x, mask):
    return torch.where(mask, x, 0.0).log()


@answers.wrong("masked_log", "masked-not-zero")
def fills_with_an_epsilon(x, mask):
    return torch.where(mask, x, 1e-8).log()


@answers.wrong("masked_log", "mask-inverted")
def inverts_the_mask(x, mask):
    return x.masked_fill(mask, 1.0).log()


def logs(x, mask, slip):
    safe = x.masked_fill(~mask, 1.0)
    match slip:
        case "leaves early" if not mask.any():
            return torch.zeros_like(x)
        case "cleans the input":
            x.nan_to_num_()
        case "float32":
            return safe.float().log().to(x.dtype)
        case "float mask":
            return safe.log() * mask.float()
        case "upper limit":
            return safe.clamp(max=1e30).log()
        case "threshold":
            return safe.masked_fill(safe < 1e-12, 1.0).log()
        case "selects":
            return x[mask].log()
        case "writes unseen":
            safe = x.clone()
            safe.data[~mask] = 1
        case "writes into a copy":
            safe = x.clone()
            safe.reshape(-1)[~mask.reshape(-1)] = 1
        case "limits the gradient" if safe.requires_grad:
            safe.register_hook(lambda gradient: gradient.clamp(-1e6, 1e6))
    return safe.log()


for slip, slug in {
    "leaves early": "graph-cut",
    "cleans the input": "input-changed",
    "float32": "precision-lost",
    "float mask": "wrong-dtype",
    "upper limit": "large-values-cut",
    "threshold": "small-values-lost",
    "selects": "only-allowed-returned",
    "writes unseen": "masked-place-has-gradient",
    "writes into a copy": "right-only-if-contiguous",
    "limits the gradient": "gradient-limited",
}.items():
    answers.wrong("masked_log", slug)(partial(logs, slip=slip))


# safe_distance


@answers.right("safe_distance")
def uses_the_norm(a, b):
    return torch.linalg.vector_norm(a - b, dim=-1)


@answers.right("safe_distance")
def loops_over_points(a, b):
    return torch.stack([torch.dist(p, q) for p, q in zip(a, b, strict=True)])


@answers.right("safe_distance")
def adds_an_epsilon_inside(a, b):
    return (((a - b) ** 2).sum(1) + 1e-6).sqrt()


@answers.right("safe_distance")
def clamps_above_zero(a, b):
    return (a - b).square().sum(1).clamp(min=1e-12) ** 0.5


@answers.wrong("safe_distance", "root-of-zero")
def adds_an_epsilon_outside(a, b):
    return (a - b).square().sum(1).sqrt() + 1e-8


@answers.wrong("safe_distance", "root-of-zero")
def masks_after_the_root(a, b):
    squared = (a - b).square().sum(1)
    return torch.where(squared > 0, squared.sqrt(), 0.0)


@answers.wrong("safe_distance", "root-of-zero")
def protects_only_equal_points(a, b):
    equal = (a == b).all(1)
    return (a - b).square().sum(1).masked_fill(equal, 1.0).sqrt().masked_fill(equal, 0.0)


@answers.wrong("safe_distance", "no-root")
def leaves_out_the_root(a, b):
    return (a - b).square().sum(1)


@answers.wrong("safe_distance", "epsilon-too-large")
def adds_a_large_epsilon(a, b):
    return ((a - b).square().sum(1) + 1e-4).sqrt()


@answers.wrong("safe_distance", "epsilon-too-large")
def adds_an_epsilon_to_each_square(a, b):
    return ((a - b).square() + 1e-6).sum(1).sqrt()


@answers.wrong("safe_distance", "equal-points-pushed")
def uses_pairwise_distance(a, b):
    return F.pairwise_distance(a, b)


@answers.wrong("safe_distance", "graph-cut")
def detaches_one_side(a, b):
    return (a - b.detach()).norm(dim=1)


@answers.wrong("safe_distance", "wrong-device")
def makes_the_epsilon_on_the_cpu(a, b):
    return ((a - b).square().sum(1) + torch.full((len(a),), 1e-12)).sqrt()


@answers.wrong("safe_distance", "distance-of-columns")
def sums_the_wrong_axis(a, b):
    return (a - b).norm(dim=0)


@answers.wrong("safe_distance", "wrong-far-from-origin")
def takes_the_diagonal_of_cdist(a, b):
    return torch.cdist(a, b).diagonal()


def measures(a, b, slip):
    right = (a - b).norm(dim=1)
    return {
        "expands": lambda: (a.square() + b.square() - 2 * a * b).sum(1).clamp(min=1e-12).sqrt(),
        "isclose": lambda: right * ~torch.isclose(a, b).all(1),
        "float32": lambda: (a.float() - b.float()).norm(dim=1).to(a.dtype),
        "threshold": lambda: right * (right.square() > 1e-5),
        "small epsilon in each": lambda: ((a - b).square() + 1e-8).sum(1).sqrt(),
        "upper limit": lambda: right.clamp(max=100),
        "sums to 0": lambda: right * ((a - b).sum(1) != 0),
        "leaves early": lambda: torch.zeros_like(right) if torch.equal(a, b) else right,
        "absolute": lambda: (a - b).norm(p=1, dim=1),
        "mean": lambda: ((a - b).square().mean(1) + 1e-12).sqrt(),
        "no dim": lambda: (a - b).norm(),
        "keepdim": lambda: right[:, None],
        "squeeze": lambda: right.squeeze(),
        "all pairs": lambda: torch.cdist(a, b),
        "detached divisor": lambda: (a - b).square().sum(1) / right.detach().clamp(min=1e-9),
    }[slip]()


for slip, slug in {
    "expands": "wrong-far-from-origin",
    "isclose": "wrong-far-from-origin",
    "float32": "wrong-far-from-origin",
    "threshold": "small-distances-wrong",
    "small epsilon in each": "epsilon-too-large",
    "upper limit": "large-distances-wrong",
    "sums to 0": "taken-for-equal",
    "leaves early": "graph-cut",
    "absolute": "absolute-differences",
    "mean": "mean-of-squares",
    "no dim": "one-number-for-all-rows",
    "keepdim": "extra-axis",
    "squeeze": "squeezed-too-much",
    "all pairs": "all-pairs",
    "detached divisor": "values-right-gradient-wrong",
}.items():
    answers.wrong("safe_distance", slug)(partial(measures, slip=slip))

answers.equivalent("safe_distance", "squared, 2.0)", reason="The outer `where` throws the stand-in away.")


# masked_log_softmax


@answers.right("masked_log_softmax")
def fills_twice(logits, mask):
    return logits.masked_fill(~mask, -math.inf).log_softmax(-1).masked_fill(~mask, 0.0)


@answers.right("masked_log_softmax")
def subtracts_logsumexp(logits, mask):
    safe = torch.where(mask, logits, -1e9)
    return (safe - safe.logsumexp(-1, keepdim=True)) * mask


@answers.right("masked_log_softmax")
def loops_over_rows(logits, mask):
    rows = zip(logits.flatten(0, -2), mask.flatten(0, -2), strict=True)
    results = [torch.zeros_like(row).masked_scatter(keep, row[keep].log_softmax(0)) for row, keep in rows]
    return torch.stack(results).reshape(logits.shape)


@answers.wrong("masked_log_softmax", "exp-overflows")
def sums_exponentials(logits, mask):
    safe = logits.masked_fill(~mask, -math.inf)
    return torch.where(mask, safe - safe.exp().sum(-1, keepdim=True).log(), 0.0)


@answers.wrong("masked_log_softmax", "log-of-softmax")
def takes_the_log_of_softmax(logits, mask):
    return logits.masked_fill(~mask, -1e9).softmax(-1).masked_fill(~mask, 1.0).log()


@answers.wrong("masked_log_softmax", "nan-gradient")
def fills_only_after_the_log(logits, mask):
    return logits.masked_fill(~mask, -math.inf).softmax(-1).log().masked_fill(~mask, 0.0)


@answers.wrong("masked_log_softmax", "normalised-over-all")
def masks_only_the_result(logits, mask):
    return logits.log_softmax(-1).masked_fill(~mask, 0.0)


@answers.wrong("masked_log_softmax", "normalised-over-all")
def sets_masked_logits_to_zero(logits, mask):
    return logits.masked_fill(~mask, 0.0).log_softmax(-1).masked_fill(~mask, 0.0)


@answers.wrong("masked_log_softmax", "masked-not-zero")
def leaves_minus_infinity(logits, mask):
    return logits.masked_fill(~mask, -math.inf).log_softmax(-1)


@answers.wrong("masked_log_softmax", "empty-row")
def adds_the_mask(logits, mask):
    return (logits + mask.to(logits.dtype).log()).log_softmax(-1).masked_fill(~mask, 0.0)


@answers.wrong("masked_log_softmax", "empty-row")
def replaces_only_infinities(logits, mask):
    result = logits.masked_fill(~mask, -math.inf).log_softmax(-1)
    return result.masked_fill(result.isinf(), 0.0)


@answers.wrong("masked_log_softmax", "wrong-axis")
def assumes_two_axes(logits, mask):
    return logits.masked_fill(~mask, -math.inf).log_softmax(1).masked_fill(~mask, 0.0)


@answers.wrong("masked_log_softmax", "wrong-device")
def makes_zeros_on_the_cpu(logits, mask):
    return torch.where(mask, logits.masked_fill(~mask, -1e9).log_softmax(-1), torch.zeros(logits.shape))


@answers.wrong("masked_log_softmax", "no-logarithm")
def returns_probabilities(logits, mask):
    return logits.masked_fill(~mask, -1e9).softmax(-1) * mask


@answers.wrong("masked_log_softmax", "fill-too-high")
def fills_with_the_lowest_allowed_logit(logits, mask):
    return logits.masked_fill(~mask, -1000.0).log_softmax(-1).masked_fill(~mask, 0.0)


@answers.wrong("masked_log_softmax", "fill-too-high")
def fills_with_too_small_a_number(logits, mask):
    return logits.masked_fill(~mask, -100.0).log_softmax(-1).masked_fill(~mask, 0.0)


def normalises(logits, mask, slip):
    safe = logits.masked_fill(~mask, -1e9)
    if slip == "leaves early" and not mask.any():
        return torch.zeros_like(logits)
    result = {
        "adds": lambda: (logits - 1e9 * ~mask).log_softmax(-1),
        "cleans and adds": lambda: (logits.nan_to_num(0, 0, 0) - 1e9 * ~mask).log_softmax(-1),
        "allows empty rows": lambda: safe.where(mask.any(-1, keepdim=True), logits).log_softmax(-1),
        "epsilon": lambda: (safe.softmax(-1) + 1e-12).log(),
        "lower limit": lambda: safe.log_softmax(-1).clamp(min=-1000),
        "detaches": lambda: safe - safe.logsumexp(-1, keepdim=True).detach(),
        "float32": lambda: safe.float().log_softmax(-1).to(logits.dtype),
        "three axes at most": lambda: safe.log_softmax(min(2, safe.dim() - 1)),
    }.get(slip, lambda: safe.log_softmax(-1))()
    result = result.masked_fill(~mask, 0.0)
    return result.squeeze() if slip == "squeeze" else result


for slip, slug in {
    "leaves early": "graph-cut",
    "adds": "masked-logit-leaks",
    "cleans and adds": "masked-logit-leaks",
    "allows empty rows": "nan-gradient",
    "epsilon": "epsilon-changes-values",
    "lower limit": "log-probability-limited",
    "detaches": "row-total-detached",
    "float32": "precision-lost",
    "three axes at most": "wrong-axis",
    "squeeze": "squeezed-too-much",
}.items():
    answers.wrong("masked_log_softmax", slug)(partial(normalises, slip=slip))

answers.equivalent(
    "masked_log_softmax",
    "~mask.any(keepdim=True)",
    "masked_fill(empty, 1.0)",
    reason="`empty` only keeps NaN out of values on the way. The two masks remove it from the result and the gradient.",
)


# guarded_step


def gradients_of(model):
    return [parameter.grad for parameter in model.parameters() if parameter.grad is not None]


@answers.right("guarded_step")
def steps_and_then_undoes(model, optimizer, loss_fn, x, y):
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    loss = loss_fn(model(x), y)
    loss.backward()
    optimizer.step()
    good = all(map(finite, [loss, *gradients_of(model), *model.buffers()]))
    if not good:
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
    model.zero_grad()
    return good


@answers.right("guarded_step")
def tries_a_copy_first(model, optimizer, loss_fn, x, y):
    trial = copy.deepcopy(model)
    trial.zero_grad()
    loss = loss_fn(trial(x), y)
    loss.backward()
    if not all(map(finite, [loss, *gradients_of(trial), *trial.buffers()])):
        return False
    optimizer.zero_grad(set_to_none=False)
    loss_fn(model(x), y).backward()
    optimizer.step()
    return True


@answers.right("guarded_step")
def leaves_early_and_rebinds_the_buffers(model, optimizer, loss_fn, x, y):
    saved = [(m, name, buffer.clone()) for m in model.modules() for name, buffer in m.named_buffers(recurse=False)]
    loss = loss_fn(model(x), y)
    if math.isfinite(loss.item()) and all(map(finite, model.buffers())):
        model.zero_grad()
        loss.backward()
        if all(map(finite, gradients_of(model))):
            optimizer.step()
            return True
    for module, name, buffer in saved:
        setattr(module, name, buffer)
    return False


def guards(model, optimizer, loss_fn, x, y, slip):
    saved = model.state_dict() if slip == "no copy" else copy.deepcopy(model.state_dict())
    if slip not in ("clears only after a step", "never clears a finite gradient"):
        optimizer.zero_grad()
    if slip == "tests the input" and not finite(x):
        return False
    if slip == "sets one mode":
        model.train(model.training)
    if slip == "switches to training":
        model.train()
    if slip == "looks first":
        with torch.no_grad():
            model(x)
    loss = loss_fn(model(x).squeeze() if slip == "squeezes" else model(x), y)
    if slip == "copies after forward":
        saved = copy.deepcopy(model.state_dict())
    loss.backward()

    gradients = gradients_of(model)
    if slip == "every .grad":
        gradients = [parameter.grad for parameter in model.parameters()]
    elif slip == "norms":
        gradients = [gradient.norm() for gradient in gradients]
    elif slip == "sums":
        gradients = [gradient.sum() for gradient in gradients]
    elif slip == "largest":
        gradients = [gradient.max() for gradient in gradients]
    elif slip == "first group":
        gradients = [p.grad for p in optimizer.param_groups[0]["params"] if p.grad is not None]
    tested = {
        "no loss": [*gradients, *model.buffers()],
        "no gradients": [loss, *model.buffers()],
        "no buffers": [loss, *gradients],
        "tests only BatchNorm": [loss, *gradients, *(b for name, b in model.named_buffers() if "running" in name)],
    }.get(slip, [loss, *gradients, *model.buffers()])
    test = {"isnan": lambda t: not t.isnan().any(), "equals nan": lambda t: not (t == math.nan).any()}.get(slip, finite)
    good = all(map(test, tested)) and not (slip == "threshold" and loss > 1e4)

    if good:
        if slip == "clips":
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        if slip == "clips far out":
            nn.utils.clip_grad_value_(model.parameters(), 1e6)
        if slip == "clears before the step":
            optimizer.zero_grad()
        optimizer.step()
        if slip == "clears only after a step":
            optimizer.zero_grad()
        if slip == "always restores":
            model.load_state_dict({name: saved[name] for name, _ in model.named_buffers()}, strict=False)
        return torch.tensor(True) if slip == "tensor" else slip != "inverts the result"

    if slip in ("zero gradients", "restores only the model"):
        optimizer.zero_grad(set_to_none=False)
        optimizer.step()
    if slip == "never clears a finite gradient":
        optimizer.zero_grad()
    if slip == "returns nothing":
        return None
    if slip == "restores only BatchNorm":
        model.load_state_dict({name: value for name, value in saved.items() if "." in name}, strict=False)
    elif slip == "statistics only":
        model.load_state_dict({name: value for name, value in saved.items() if "running" in name}, strict=False)
    elif slip not in ("zero gradients", "no restore"):
        model.load_state_dict(saved, assign=slip == "assign")
    return slip in ("inverts the result", "always returns True")


for slip, slug in {
    "equals nan": "nan-accepted",
    "isnan": "infinity-accepted",
    "no loss": "infinity-accepted",
    "first group": "gradients-not-tested",
    "no gradients": "gradients-not-tested",
    "no buffers": "buffers-not-tested",
    "no restore": "buffers-not-restored",
    "no copy": "buffers-not-restored",
    "copies after forward": "buffers-not-restored",
    "statistics only": "counter-not-restored",
    "zero gradients": "stepped-anyway",
    "restores only the model": "optimizer-changed",
    "clears only after a step": "bad-gradient-kept",
    "never clears a finite gradient": "stale-gradients",
    "clears before the step": "no-update",
    "looks first": "forward-twice",
    "always restores": "always-restored",
    "assign": "parameters-replaced",
    "every .grad": "gradient-is-none",
    "tensor": "result-is-tensor",
    "switches to training": "mode-changed",
    "norms": "total-overflowed",
    "inverts the result": "update-misreported",
    "always returns True": "update-misreported",
    "threshold": "size-limited",
    "clips": "update-shortened",
    "clips far out": "update-shortened",
    "tests the input": "data-tested",
    "sets one mode": "mode-changed",
    "sums": "total-overflowed",
    "largest": "infinity-accepted",
    "tests only BatchNorm": "other-buffer-not-tested",
    "restores only BatchNorm": "other-buffer-not-restored",
    "returns nothing": "not-a-bool",
    "squeezes": "loss-input-reshaped",
}.items():
    answers.wrong("guarded_step", slug)(partial(guards, slip=slip))

answers.equivalent(
    "guarded_step",
    "swap saved =",
    "swap optimizer.zero_grad() <-> loss =",
    "swap for buffer, old in",
    reason="Clearing the gradients has nothing to do with the buffers or the forward pass.",
)
answers.equivalent(
    "guarded_step",
    "-> for buffer, old in zip(model.buffers(), saved):",
    "strict=False",
    reason="The two have the same length.",
)
answers.equivalent(
    "guarded_step",
    "drop optimizer.zero_grad() (2)",
    "swap optimizer.zero_grad() <-> return False",
    reason="The next call clears the gradients before it uses them.",
)


# Rollback


@answers.right("Rollback")
class CopiesTheObjects:
    def __init__(self, model, optimizer, scheduler=None):
        self.live = (model, optimizer, scheduler)
        self.save()

    def save(self):
        self.saved = copy.deepcopy(self.live)

    def restore(self):
        for live, saved in zip(self.live, copy.deepcopy(self.saved), strict=True):
            if live is not None:
                live.load_state_dict(saved.state_dict())
        self.live[1].zero_grad(set_to_none=False)


@answers.right("Rollback")
class WritesByHand:
    def __init__(self, model, optimizer, scheduler=None):
        self.model, self.optimizer, self.scheduler = model, optimizer, scheduler
        self.save()

    def save(self):
        self.tensors = [(t, t.detach().clone()) for t in [*self.model.parameters(), *self.model.buffers()]]
        self.state = {parameter: copy.deepcopy(state) for parameter, state in self.optimizer.state.items()}
        self.groups = [dict(group) for group in self.optimizer.param_groups]
        self.schedule = self.scheduler and copy.deepcopy(self.scheduler.state_dict())

    def restore(self):
        for tensor, saved in self.tensors:
            tensor.data.copy_(saved)
            tensor.grad = None
        self.optimizer.state.clear()
        self.optimizer.state.update({parameter: copy.deepcopy(state) for parameter, state in self.state.items()})
        for group, saved in zip(self.optimizer.param_groups, self.groups, strict=True):
            group.update(saved)
        if self.scheduler:
            self.scheduler.load_state_dict(self.schedule)


class Restores:
    shared = {}

    def __init__(self, model, optimizer, scheduler=None, slip=None):
        self.parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        if slip == "no scheduler" or (scheduler is None and slip != "scheduler needed"):
            del self.parts["scheduler"]
        self.slip, self.saved = slip, self.shared if slip == "class attribute" else {}
        if slip == "creating clears":
            model.zero_grad()
        if slip != "no first snapshot":
            self.save()

    def save(self):
        if self.saved and self.slip == "saves once":
            return
        if self.slip == "save clears":
            self.parts["model"].zero_grad()
        for name, part in self.parts.items():
            self.saved[name] = part.state_dict() if self.slip == f"live {name}" else copy.deepcopy(part.state_dict())
        if self.slip == "clones only tensors":
            for key, state in self.parts["optimizer"].state_dict()["state"].items():
                self.saved["optimizer"]["state"][key] |= {k: v for k, v in state.items() if not torch.is_tensor(v)}
        if self.slip == "shared optimizer":
            self.shared["optimizer"] = self.saved["optimizer"]

    def restore(self):
        model, optimizer = self.parts["model"], self.parts["optimizer"]
        for name, part in self.parts.items():
            state = self.saved[name] if self.slip == "no copy on load" else copy.deepcopy(self.saved[name])
            match name, self.slip:
                case "model", "rebinds":
                    self.parts["model"] = copy.deepcopy(model)
                    self.parts["model"].load_state_dict(state)
                case "model", "parameters only":
                    model.load_state_dict({key: state[key] for key, _ in model.named_parameters()}, strict=False)
                case "model", "no frozen":
                    frozen = [key for key, p in model.named_parameters() if not p.requires_grad]
                    model.load_state_dict({key: state[key] for key in state if key not in frozen}, strict=False)
                case "model", "float32":
                    model.load_state_dict({key: value.float() for key, value in state.items()})
                case "model", "trains":
                    model.train().load_state_dict(state)
                case "model", "pops":
                    model.load_state_dict(self.saved.pop(name))
                case "scheduler", "count only":
                    part.last_epoch = state["last_epoch"]
                case "scheduler", "copies the scheduler":
                    part.load_state_dict(state | {"optimizer": copy.deepcopy(optimizer)})
                case "optimizer", "rates only":
                    optimizer.load_state_dict(optimizer.state_dict() | {"state": state["state"]})
                    for group, saved in zip(optimizer.param_groups, state["param_groups"], strict=True):
                        group["lr"] = saved["lr"]
                case "model", "assign":
                    model.load_state_dict(state, assign=True)
                case "optimizer", "shared optimizer":
                    optimizer.load_state_dict(copy.deepcopy(self.shared["optimizer"]))
                case "optimizer", "empties":
                    optimizer.state.clear()
                case "optimizer", "keeps the rates":
                    optimizer.load_state_dict(optimizer.state_dict() | {"state": state["state"]})
                case "optimizer", "no optimizer":
                    pass
                case _:
                    part.load_state_dict(state)
        if self.slip == "keeps finite gradients" and all(map(finite, gradients_of(model))):
            return
        if self.slip != "keeps gradients":
            model.zero_grad()


for slip, slug in {
    "live model": "weights-not-restored",
    "rebinds": "weights-not-restored",
    "parameters only": "buffers-not-restored",
    "assign": "parameters-replaced",
    "live optimizer": "optimizer-not-restored",
    "no optimizer": "optimizer-not-restored",
    "empties": "optimizer-reset",
    "keeps the rates": "settings-not-restored",
    "no copy on load": "snapshot-spoiled",
    "no scheduler": "scheduler-not-restored",
    "scheduler needed": "scheduler-is-none",
    "saves once": "old-snapshot",
    "keeps gradients": "bad-gradient-kept",
    "save clears": "input-changed",
    "creating clears": "input-changed",
    "shared optimizer": "snapshot-shared",
    "no first snapshot": "no-first-snapshot",
    "class attribute": "snapshot-shared",
    "no frozen": "frozen-skipped",
    "float32": "snapshot-rounded",
    "trains": "mode-changed",
    "pops": "snapshot-used-up",
    "count only": "partly-restored",
    "rates only": "partly-restored",
    "clones only tensors": "partly-restored",
    "copies the scheduler": "scheduler-cut-off",
    "keeps finite gradients": "gradients-survive-restore",
}.items():
    answers.wrong("Rollback", slug)(partial(Restores, slip=slip))

answers.equivalent("Rollback", "swap self.model = model", "swap for part, state in", reason="Neither needs the other.")
answers.equivalent(
    "Rollback",
    "-> zip(self.parts, copy.deepcopy(self.snapshot))",
    "strict=False",
    reason="The two have the same length.",
)


# train_through_faults


@answers.right("train_through_faults")
def saves_before_each_batch(step, rollback, optimizer, batches, factor, limit):
    bad = []
    for index, batch in enumerate(batches):
        rollback.save()
        if not step(*batch):
            rollback.restore()
            for group in optimizer.param_groups:
                group["lr"] = factor * group["lr"]
            bad.append(index)
            if bad[-limit:] == list(range(index - limit + 1, index + 1)):
                raise RuntimeError(f"batch #{index}")
    return bad


@answers.right("train_through_faults")
def cuts_by_a_power(step, rollback, optimizer, batches, factor, limit):
    bad, last_good = [], -1
    for index, (x, y) in enumerate(batches):
        if step(x.clone(), y.clone()):
            rollback.save()
            last_good = index
            continue
        rollback.restore()
        bad.append(index)
        if index - last_good >= limit:
            raise RuntimeError(f"Batches {last_good + 1}-{index} all failed.")
        for group in optimizer.param_groups:
            group["lr"] *= factor ** (index - last_good)
    return bad


def trains_through(step, rollback, optimizer, batches, factor, limit, slip):
    bad, in_a_row, groups = [], int(slip == "starts at 1"), optimizer.param_groups

    def cut():
        for group in groups if slip == "old groups" else optimizer.param_groups:
            group["lr"] *= factor

    for index, (x, y) in enumerate(batches):
        good = step(x, y)
        if good and slip == "steps twice":
            step(x, y)
        if slip == "always saves" or (
            good and slip != "never saves" and not (slip == "saves seldom" and index % 2 and bad)
        ):
            rollback.save()
        if good:
            in_a_row = {"counts all": in_a_row, "counts down": max(in_a_row - 1, 0)}.get(slip, 0)
            continue
        bad.append(index + (slip == "counts from 1"))
        in_a_row += 1
        if slip == "raises first" and in_a_row == limit:
            raise RuntimeError(f"batch {index}")
        if slip == "cuts first":
            cut()
        rollback.restore()
        if in_a_row == limit + (slip == "one too late") - (slip == "one too early"):
            if slip == "returns":
                return bad
            if slip == "another error":
                raise ValueError(f"batch {index}")
            raise RuntimeError("Too many faults." if slip == "no index" else f"batch {index}")
        if slip != "cuts first":
            cut()
        rollback.save()
        if slip == "stops":
            break
        if slip == "retries":
            step(x, y)
    return (bad or None) if slip == "none for empty" else bad


for slip, slug in {
    "always saves": "not-rolled-back",
    "raises first": "not-rolled-back",
    "never saves": "rolled-back-too-far",
    "retries": "batch-retried",
    "cuts first": "rate-not-lowered",
    "old groups": "rate-not-lowered",
    "counts all": "streak-not-reset",
    "one too early": "gave-up-early",
    "one too late": "gave-up-late",
    "returns": "gave-up-silently",
    "another error": "not-a-runtime-error",
    "no index": "index-not-in-message",
    "counts from 1": "wrong-bad-indices",
    "none for empty": "wrong-bad-indices",
    "starts at 1": "gave-up-early",
    "counts down": "gave-up-early",
    "steps twice": "good-batch-repeated",
    "saves seldom": "good-batch-lost",
    "stops": "batches-left-out",
}.items():
    answers.wrong("train_through_faults", slug)(partial(trains_through, slip=slip))

answers.equivalent("train_through_faults", "swap if step(x, y):", reason="A save before each batch is as good.")
answers.equivalent(
    "train_through_faults",
    "swap rollback.restore() <-> bad",
    "swap bad.append(index)",
    reason="Neither needs the other.",
)
answers.equivalent(
    "train_through_faults", "swap if in_a_row == limit:", reason="The rates do not matter after the error."
)


# scaled_step


@answers.right("scaled_step")
def looks_at_the_gradients(model, optimizer, scaler, loss_fn, x, y, max_norm):
    scaler.scale(loss_fn(model(x), y)).backward()
    scaler.unscale_(optimizer)
    good = all(map(finite, gradients_of(model)))
    if good:
        nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()
    scaler.update()
    model.zero_grad()
    return good


@answers.right("scaled_step")
def scales_the_limit(model, optimizer, scaler, loss_fn, x, y, max_norm):
    optimizer.zero_grad(set_to_none=False)
    scaler.scale(loss_fn(model(x), y)).backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), max_norm * scaler.get_scale())
    scaler.step(optimizer)
    scaler.update()
    return math.isfinite(norm)


def scales(model, optimizer, scaler, loss_fn, x, y, max_norm, slip):
    if slip != "never clears":
        optimizer.zero_grad()
    if slip == "evaluation mode":
        model.eval()
    with torch.autocast(x.device.type) if slip == "autocast" else nullcontext():
        loss = loss_fn(model(x), y)
    if slip == "skips an infinite loss" and loss.isinf():
        return False
    scaled = loss if slip == "never scales" else scaler.scale(loss)
    with torch.autograd.set_detect_anomaly(slip == "anomaly mode"):
        (loss if slip == "drops the scaled loss" else scaled).backward()
    if slip == "every .grad":
        all(finite(parameter.grad) for parameter in model.parameters())
    if slip == "clears late":
        optimizer.zero_grad()
    for _ in range(2 if slip == "unscales twice" else 1):
        scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), max_norm, error_if_nonfinite=slip == "strict clipping")
    returned = optimizer.step() if slip == "plain step" else scaler.step(optimizer)
    old = scaler.get_scale()
    if slip != "no update":
        scaler.update(max(old, 16.0) if slip == "sets the scale" else None)
    if slip == "expects a half":
        return scaler.get_scale() != old / 2
    results = {"same scale": scaler.get_scale() == old, "finite loss": finite(loss), "step's result": bool(returned)}
    return results.get(slip, scaler.get_scale() >= old)


for slip, slug in {
    "never scales": "loss-not-scaled",
    "drops the scaled loss": "loss-not-scaled",
    "unscales twice": "unscaled-twice",
    "no update": "scale-not-updated",
    "plain step": "stepped-on-overflow",
    "never clears": "stale-gradients",
    "same scale": "update-misreported",
    "finite loss": "update-misreported",
    "step's result": "update-misreported",
    "anomaly mode": "anomaly-mode",
    "every .grad": "gradient-is-none",
    "evaluation mode": "mode-changed",
    "autocast": "autocast-used",
    "strict clipping": "clipping-raises",
    "clears late": "scaler-saw-no-gradients",
    "skips an infinite loss": "skipped-for-the-loss",
    "expects a half": "update-misreported",
    "sets the scale": "scale-not-the-scalers",
}.items():
    answers.wrong("scaled_step", slug)(partial(scales, slip=slip))

answers.equivalent(
    "scaled_step", "swap scaler.step(optimizer) <-> old_scale", reason="Only `update` changes the scale."
)


# resume


@answers.right("resume")
def counts_with_the_scheduler(path, model, optimizer, make_scheduler, run_epoch, epochs):
    scheduler = make_scheduler(optimizer)
    try:
        *states, generator = torch.load(path, map_location="cpu")
    except FileNotFoundError:
        pass
    else:
        for part, state in zip((model, optimizer, scheduler), states, strict=True):
            part.load_state_dict(state)
        torch.random.set_rng_state(generator)
    while scheduler.last_epoch < epochs:
        run_epoch(scheduler.last_epoch)
        scheduler.step()
        handle, name = tempfile.mkstemp(dir=path.parent)
        with os.fdopen(handle, "wb") as file:
            torch.save(
                [model.state_dict(), optimizer.state_dict(), scheduler.state_dict(), torch.get_rng_state()], file
            )
        os.replace(name, path)


@answers.right("resume")
def replays_the_schedule(path, model, optimizer, make_scheduler, run_epoch, epochs):
    scheduler = make_scheduler(optimizer)

    def save(done):
        torch.save((done, model.state_dict(), optimizer.state_dict()["state"], torch.get_rng_state()), f"{path}.new")
        os.replace(f"{path}.new", path)

    if not path.exists():
        save(0)
    done, weights, state, generator = torch.load(path)
    for _ in range(done):
        scheduler.step()
    model.load_state_dict(weights)
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    torch.set_rng_state(generator)
    for epoch in range(done, epochs):
        run_epoch(epoch)
        scheduler.step()
        save(epoch + 1)


@answers.right("resume")
def keeps_a_backup(path, model, optimizer, make_scheduler, run_epoch, epochs):
    parts = [model, optimizer, scheduler := make_scheduler(optimizer)]
    if path.exists():
        *states, generator = torch.load(path)
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)
        torch.set_rng_state(generator)
    for epoch in range(scheduler.last_epoch, epochs):
        run_epoch(epoch)
        scheduler.step()
        if path.exists():
            shutil.copy(path, path.with_suffix(".old"))
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            torch.save([*(part.state_dict() for part in parts), torch.get_rng_state()], f"{folder}/new")
            os.replace(f"{folder}/new", path)


@answers.right("resume")
def swaps_a_link(path, model, optimizer, make_scheduler, run_epoch, epochs):
    parts = [model, optimizer, scheduler := make_scheduler(optimizer)]
    if path.exists():
        *states, generator = torch.load(path)
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)
        torch.set_rng_state(generator)
    for epoch in range(scheduler.last_epoch, epochs):
        run_epoch(epoch)
        scheduler.step()
        numbered, link = path.with_name(f"{epoch % 2}.pt"), path.with_name("link.tmp")
        states = [*(part.state_dict() for part in parts), torch.get_rng_state()]
        torch.save(states, numbered, _use_new_zipfile_serialization=False)
        link.unlink(missing_ok=True)
        link.symlink_to(numbered.name)
        link.replace(path)


def resumes(path, model, optimizer, make_scheduler, run_epoch, epochs, slip):
    found = path.exists() or slip == "no test for the file"
    saved = torch.load(path, weights_only=False) if found else {}
    if saved and slip == "builds late":
        optimizer.load_state_dict(saved.pop("optimizer"))
    scheduler = make_scheduler(optimizer)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    for name, part in parts.items():
        if name in saved and slip == f"count of the {name}":
            part.last_epoch = saved["done"]
        elif name in saved and slip == f"memory of the {name}":
            part.load_state_dict(part.state_dict() | {"state": saved[name]["state"]})
        elif name in saved and slip != f"no {name}":
            part.load_state_dict(saved[name])
    if saved and slip == "evaluation mode":
        model.eval()
    if saved and slip == "steps again":
        scheduler.step()
    if saved and slip == "second file":
        path.with_suffix(".rng").read_bytes()
    if slip == "that many more":
        epochs += saved.get("done", 0)
    if saved and slip == "0 is false" and not saved["done"] - 1:
        saved["done"] = 0
    if saved and slip == "seeds again":
        torch.manual_seed(0)
    elif saved and slip != "no generator":
        torch.set_rng_state(saved["generator"])

    for epoch in range(0 if slip == "no epoch" else saved.get("done", 0), epochs):
        run_epoch(epoch)
        if slip != "saves before the scheduler steps":
            scheduler.step()
        checkpoint = {name: part.state_dict() for name, part in parts.items()}
        checkpoint |= {"generator": torch.get_rng_state(), "done": epoch + {"same": 0, "skips": 2}.get(slip, 1)}
        if slip == "counts this start only":
            checkpoint["done"] -= saved.get("done", 0)
        if slip == "numpy":
            checkpoint["numpy"] = np.random.get_state()
        if slip == "not the last" and epoch == epochs - 1:
            break
        in_place = slip == "in place" or (slip == "first in place" and not path.exists())
        target = path if in_place else path.with_suffix(".tmp")
        if slip == "replaces .pt":
            target = path.with_name(path.name.replace(".pt", ".tmp"))
        if slip == "temporary folder":
            with tempfile.TemporaryDirectory() as folder:
                torch.save(checkpoint, f"{folder}/new")
                shutil.move(f"{folder}/new", path)
            continue
        torch.save(checkpoint, target)
        if slip == "deletes first":
            path.unlink(missing_ok=True)
        if slip == "moves the old one first" and path.exists():
            path.replace(path.with_suffix(".old"))
        if slip == "copies":
            shutil.copy(target, path)
        elif slip != "no rename":
            target.replace(path)
        if slip == "saves before the scheduler steps":
            scheduler.step()


for slip, slug in {
    "no test for the file": "no-file-yet",
    "no epoch": "starts-over",
    "same": "epoch-repeated",
    "no model": "model-not-loaded",
    "no optimizer": "optimizer-not-loaded",
    "no scheduler": "scheduler-not-loaded",
    "builds late": "scheduler-built-late",
    "saves before the scheduler steps": "schedule-behind",
    "no generator": "random-state-lost",
    "seeds again": "random-state-lost",
    "numpy": "unsafe-file",
    "in place": "overwritten-in-place",
    "copies": "overwritten-in-place",
    "deletes first": "removed-first",
    "moves the old one first": "removed-first",
    "no rename": "no-checkpoint",
    "skips": "resumed-at-wrong-epoch",
    "counts this start only": "resumed-at-wrong-epoch",
    "count of the scheduler": "scheduler-partly-loaded",
    "memory of the optimizer": "settings-not-loaded",
    "evaluation mode": "mode-changed",
    "steps again": "schedule-ahead",
    "second file": "second-file-needed",
    "that many more": "ends-at-wrong-epoch",
    "0 is false": "starts-over",
    "not the last": "epoch-not-saved",
    "first in place": "overwritten-in-place",
    "replaces .pt": "overwritten-in-place",
    "temporary folder": "written-on-another-disk",
}.items():
    answers.wrong("resume", slug)(partial(resumes, slip=slip))

answers.equivalent("resume", "swap for name, part in parts.items():", reason="Loading draws no random numbers.")
