"""Answers to 08_clinic whose verdict is known. They were written to test the checks.

Each `..._with` function is a program with switches. With its defaults it is right.
"""

import copy
from functools import partial
from itertools import combinations

import torch
import torch.nn.functional as F
from torch import nn

from autograder.proving import Answers

answers = Answers()

FORWARD = "The forward pass does not read the gradients."
APART = "Neither line reads what the other one changes."


def add_every_state(name, program, faults):
    """Adds the program in each state of repair. `faults` has one (switch, slug) pair for each part."""
    parts = range(len(faults))
    for count in range(len(faults) + 1):
        for left in combinations(parts, count):
            answer = partial(program, **{key: value for part in left for key, value in faults[part][0].items()})
            for part in left:
                answers.wrong(f"{name}/{part + 1}", faults[part][1])(answer)
            if count == len(faults) - 1:
                (repaired,) = set(parts) - set(left)
                answers.repair(f"{name}/{repaired + 1}")(answer)
            if count == 0:
                answers.right(name)(answer)


def add_broken(name, program, *switches):
    """These have no fault of the starter's left, but have lost something that worked. They pass no part."""
    answers.wrong(name, "new-fault")(lambda *arguments: [])
    for switch in switches:
        answers.wrong(name, "new-fault")(partial(program, **switch))


# keep_best


def keep_best_with(model, optimizer, batches, validate, epochs, clear="batch", save="deep", keep="lowest", modes="te"):
    history, best = [], {}
    for epoch in range(epochs):
        if "t" in modes:
            model.train()
        if clear == "epoch":
            optimizer.zero_grad()
        for x, y in batches:
            if clear == "batch":
                optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
        if "e" in modes:
            model.eval()
        loss = validate(model)
        better = {
            "lowest": all(loss < old for old in history),
            "going back": all(loss < old for old in history),
            "clearly lower": all(loss < old - 1e-4 for old in history),
            "highest": all(loss > old for old in history),
            "improved": not history or loss < history[-1],
            "not the first": epoch and all(loss < old for old in history[1:]),
        }[keep]
        history.append(loss)
        if better and save == "parameters":
            best = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
        elif better:
            copier = {"deep": torch.clone, "detach": torch.detach, "half": torch.Tensor.half}[save]
            best = {name: copier(tensor) for name, tensor in model.state_dict().items()}
        if keep == "going back":
            model.load_state_dict(best)
    model.load_state_dict(best, strict=False)
    return history


add_every_state(
    "keep_best", keep_best_with, [({"clear": "epoch"}, "stale-gradients"), ({"save": "detach"}, "last-epoch-kept")]
)
add_broken("keep_best", keep_best_with, {"clear": "never"}, {"keep": "highest"}, {"modes": "e"}, {"modes": "t"})
answers.wrong("keep_best/2", "buffers-not-kept")(partial(keep_best_with, save="parameters"))
answers.wrong("keep_best/2", "last-epoch-kept")(partial(keep_best_with, keep="improved"))
answers.wrong("keep_best/2", "last-epoch-kept")(partial(keep_best_with, keep="not the first"))
answers.wrong("keep_best/2", "training-goes-back")(partial(keep_best_with, keep="going back"))
answers.wrong("keep_best/2", "other-epoch-kept")(partial(keep_best_with, keep="clearly lower"))
answers.wrong("keep_best", "new-fault")(partial(keep_best_with, save="half"))
answers.equivalent("keep_best", "swap optimizer.zero_grad() <-> loss =", reason=FORWARD)


@answers.wrong("keep_best/2", "untrained-model-kept")
def lets_the_untrained_model_win(model, optimizer, batches, validate, epochs):
    first, start = validate(model.eval()), copy.deepcopy(model.state_dict())
    history = keep_best_with(model, optimizer, batches, validate, epochs)
    if first < min(history):
        model.load_state_dict(start)
    return history


@answers.wrong("keep_best/2", "saved-models-compared")
def takes_the_least_pair(model, optimizer, batches, validate, epochs):
    pairs = []
    for _ in range(epochs):
        (loss,) = keep_best_with(model, optimizer, batches, validate, 1)
        pairs.append((loss, copy.deepcopy(model)))
    model.load_state_dict(min(pairs)[1].state_dict())
    return [loss for loss, _ in pairs]


@answers.right("keep_best")
def keeps_every_model_and_prints(model, optimizer, batches, validate, epochs):
    models, history = [], []
    print("at the start:", validate(model.eval()))
    for _ in range(epochs):
        for x, y in batches:
            F.nll_loss(model.train()(x).log_softmax(1), y).backward()
            optimizer.step()
            model.zero_grad(set_to_none=False)
        history.append(validate(model.eval()))
        models.append(copy.deepcopy(model))
    model.load_state_dict(models[history.index(min(history))].state_dict())
    print("at the end:", validate(model))
    return history


@answers.wrong("keep_best/1", "updates-miscounted")
def steps_once_for_each_epoch(model, optimizer, batches, validate, epochs):
    merged = [(torch.cat([x for x, _ in batches]), torch.cat([y for _, y in batches]))]
    return keep_best_with(model, optimizer, merged, validate, epochs)


# fine_tune


def fine_tune_with(model, init, batches, lr, reset="head", frozen="all", clear="optimizer", momentum=0.9, undo=False):
    saved = copy.deepcopy(model.backbone.state_dict())
    model.backbone.requires_grad_(False)
    if reset == "top":
        init(model.head)
    else:
        (model if reset == "model" else model.head).apply(init)
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=momentum)
    model.train(frozen != "head too")
    for module in model.backbone.modules():
        if frozen == "all" or (frozen == "batch norm" and isinstance(module, nn.BatchNorm1d)):
            module.eval()
    if frozen == "children's flags":
        for child in model.backbone.children():
            child.training = False
    losses = []
    for x, y in batches:
        if clear != "late":
            (model.head if clear == "head" else optimizer).zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        if clear == "late":
            optimizer.zero_grad()
        losses.append(loss.item())
    if undo:
        model.backbone.load_state_dict(saved)
    return losses


add_every_state(
    "fine_tune",
    fine_tune_with,
    [
        ({"reset": "model"}, "backbone-initialised"),
        ({"frozen": "nothing"}, "backbone-statistics-drift"),
        ({"clear": "head"}, "frozen-weights-move"),
    ],
)
add_broken("fine_tune", fine_tune_with, {"reset": "top"}, {"frozen": "head too"}, {"clear": "late"}, {"momentum": 0})
answers.wrong("fine_tune/2", "backbone-in-training-mode")(partial(fine_tune_with, frozen="batch norm"))
answers.wrong("fine_tune/2", "backbone-statistics-drift")(partial(fine_tune_with, frozen="children's flags"))
# Putting the backbone back at the end hides the symptom, but the head has learned from the wrong features.
answers.wrong("fine_tune/1", "backbone-put-back")(partial(fine_tune_with, reset="model", undo=True))
answers.wrong("fine_tune/2", "backbone-in-training-mode")(partial(fine_tune_with, frozen="nothing", undo=True))
answers.wrong("fine_tune/3", "backbone-put-back")(partial(fine_tune_with, clear="head", undo=True))
answers.equivalent(
    "fine_tune",
    "drop model.backbone.requires_grad_(False)",
    "model.backbone.requires_grad_(True)",
    reason="The optimizer holds only the head, and the backbone's gradients do not count.",
)
answers.equivalent(
    "fine_tune",
    "swap model.backbone.requires_grad_(False) <->",
    "swap model.head.apply(init) <-> optimizer",
    "momentum=0.9) <-> model.train()",
    "swap optimizer.step() <-> losses.append",
    reason=APART,
)
answers.equivalent("fine_tune", "swap model.head.zero_grad() <-> loss =", reason=FORWARD)


@answers.right("fine_tune")
def computes_the_features_first(model, init, batches, lr):
    with torch.no_grad():
        features = [model.backbone.eval()(x) for x, _ in batches]
    for module in model.head.train().modules():
        init(module)
    optimizer = torch.optim.SGD(model.head.parameters(), lr=lr, momentum=0.9)
    losses = []
    for x, (_, y) in zip(features, batches, strict=True):
        loss = F.cross_entropy(model.head(x), y)
        optimizer.zero_grad(set_to_none=False)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


# train_on_messy_data


def messy_with(model, optimizer, batches, max_norm, damage="restore", labels="mask", clip="always", train=True):
    if train:
        model.train()
    parameters = list(model.parameters())
    clipped = {"always": parameters, "once": (p for p in parameters), "never": []}[clip]
    skipped = []
    for number, (x, y) in enumerate(batches):
        saved = copy.deepcopy(model.state_dict())
        if labels == "in place":
            y[y < 0] = -100
        each = F.cross_entropy(model(x), y.clamp(min=0), reduction="none")
        known = y > 0 if labels == "not zero" else y >= 0
        if labels == "on the CPU":
            each = each * torch.ones(len(y))
        loss = (each if "clamp" in labels else each * known).sum() / (len(y) if "mean" in labels else known.sum())
        optimizer.zero_grad(set_to_none=False)
        if loss.isnan():
            if damage == "restore":
                model.load_state_dict(saved)
            for module in model.modules():
                if damage == "reset" and isinstance(module, nn.modules.batchnorm._BatchNorm):
                    module.reset_running_stats()
            if damage == "step":
                optimizer.step()
            skipped += [] if damage == "unlisted" else [number]
            continue
        loss.backward()
        nn.utils.clip_grad_norm_(clipped, max_norm)
        optimizer.step()
    return skipped


add_every_state(
    "train_on_messy_data",
    messy_with,
    [
        ({"damage": "skip"}, "buffers-poisoned"),
        ({"labels": "clamp"}, "missing-label-is-zero"),
        ({"clip": "once"}, "clips-only-once"),
    ],
)
add_broken(
    "train_on_messy_data",
    messy_with,
    {"damage": "step"},
    {"damage": "unlisted"},
    {"labels": "not zero"},
    {"clip": "never"},
    {"train": False},
)
answers.wrong("train_on_messy_data", "wrong-device")(partial(messy_with, labels="on the CPU"))
answers.wrong("train_on_messy_data/1", "skip-changes-buffers")(partial(messy_with, damage="reset"))
answers.wrong("train_on_messy_data/2", "mean-counts-missing-labels")(partial(messy_with, labels="mean"))
answers.wrong("train_on_messy_data/2", "missing-label-is-zero")(partial(messy_with, labels="clamp and mean"))
answers.wrong("train_on_messy_data/2", "input-changed")(partial(messy_with, labels="in place"))
answers.equivalent(
    "train_on_messy_data",
    "swap model.train() <-> trainable",
    "strict=True): <-> skipped.append(number)",
    reason=APART,
)
answers.equivalent(
    "train_on_messy_data",
    "swap if not loss.isfinite(): <-> optimizer.zero_grad()",
    reason="The gradients are cleared before each update anyway.",
)
answers.equivalent("train_on_messy_data", "F.log_softmax(model(x))", reason="For two axes, the default is axis 1.")
answers.equivalent(
    "train_on_messy_data", "zip(model.buffers(), saved):", "strict=False", reason="The two have the same length."
)


@answers.right("train_on_messy_data")
def looks_at_the_pixels_first(model, optimizer, batches, max_norm):
    model.train()
    skipped = [number for number, (x, _) in enumerate(batches) if x.isnan().any()]
    for number, (x, y) in enumerate(batches):
        if number not in skipped:
            F.cross_entropy(model(x), y, ignore_index=-1).backward()
            nn.utils.clip_grad_norm_(model.parameters(), max_norm)
            optimizer.step()
            optimizer.zero_grad()
    return skipped


@answers.right("train_on_messy_data")
def drops_the_images_with_no_label(model, optimizer, batches, max_norm):
    return messy_with(model, optimizer, [(x[y != -1], y[y != -1]) for x, y in batches], max_norm)


# distil


def distil_with(student, adapter, teacher, layer, optimizer, batches, k, pick="teacher", clear="all", **more):
    teacher.train(more.get("teacher_trains", False))
    student.train(more.get("student_trains", True))
    adapter.train(more.get("adapter_trains", True))
    seen = []
    copier = more.get("copier", torch.clone)
    handle = layer.register_forward_hook(lambda module, inputs, output: seen.append(copier(output)))
    losses = []
    for x in batches:
        with torch.no_grad():
            wanted = teacher(x)
            if more.get("calls_layer"):
                layer(x.flatten(1))
        features = student.body(x)
        scores = student.head(features)
        theirs, mine = wanted.topk(k).indices, scores.topk(k).indices
        scores = scores.take_along_dim(theirs if pick == "teacher" else mine, dim=1)
        wanted = wanted.take_along_dim(theirs, dim=1)
        loss = F.mse_loss(scores, wanted) + more.get("weight", 1) * F.mse_loss(adapter(features), seen.pop())
        {"all": optimizer, "student": student, "adapter": adapter}[clear].zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    if not more.get("leaves_hook"):
        handle.remove()
    return losses


add_every_state(
    "distil",
    distil_with,
    [
        ({"pick": "each its own"}, "own-top-k"),
        ({"clear": "student"}, "adapter-not-cleared"),
        ({"copier": torch.detach}, "activation-overwritten"),
    ],
)
add_broken(
    "distil",
    distil_with,
    {"clear": "adapter"},
    {"weight": 0},
    {"calls_layer": True},
    {"leaves_hook": True},
    {"teacher_trains": True},
    {"student_trains": False},
    {"adapter_trains": False},
)
answers.equivalent(
    "distil",
    "swap teacher.eval() <->",
    "swap student.train() <->",
    "swap with torch.no_grad(): <->",
    "<-> optimizer.zero_grad()",
    "swap optimizer.step() <-> losses.append",
    reason=APART,
)
answers.equivalent("distil", "= output.clone()", reason="Under no_grad() the output has no graph.")
answers.equivalent(
    "distil", "unwrap with torch.no_grad()", reason="No optimizer holds the teacher, and its `.grad` does not matter."
)
answers.equivalent("distil", "teacher(x).topk(k)", reason="The last axis is axis 1.")
answers.equivalent(
    "distil", "F.mse_loss(top.values, scores)", "F.mse_loss(seen['output'],", reason="The squared error is symmetric."
)


@answers.right("distil")
def asks_the_teacher_first(student, adapter, teacher, layer, optimizer, batches, k):
    targets = []

    def hand_on_a_copy(module, inputs, output):
        targets.append(output)
        return output.clone()

    with torch.no_grad(), layer.register_forward_hook(hand_on_a_copy):
        all_scores = [teacher.eval()(x) for x in batches]
    losses = []
    for x, wanted, target in zip(batches, all_scores, targets, strict=True):
        features = student.train().body(x)
        rows, columns = torch.arange(len(x))[:, None], wanted.argsort(1)[:, -k:]
        first = (student.head(features) - wanted)[rows, columns].square().mean()
        loss = first + (adapter.train()(features) - target).square().mean()
        loss.backward()
        optimizer.step()
        student.zero_grad()
        adapter.zero_grad()
        losses.append(loss.item())
    return losses


# learn_distances

ROOTS = {
    "epsilon inside": lambda squares: (squares + 1e-6).sqrt(),
    "1e-5": lambda squares: (squares + 1e-5).sqrt(),
    "1e-4": lambda squares: (squares + 1e-4).sqrt(),
    "high clamp": lambda squares: squares.clamp(min=1e-5).sqrt(),
    "clamp": lambda squares: squares.clamp(min=1e-12).sqrt(),
    "0.001 added": lambda squares: squares.clamp(min=1e-12).sqrt() + 0.001,
    "0.01 added": lambda squares: squares.clamp(min=1e-12).sqrt() + 0.01,
    "plain": torch.sqrt,
    "epsilon outside": lambda squares: squares.sqrt() + 1e-8,
    "where": lambda squares: torch.where(squares > 0, squares.sqrt(), 0),
    "none": lambda squares: squares,
    "on the CPU": lambda squares: torch.maximum(squares, torch.tensor([1e-12])).sqrt(),
}


def distances_with(model, layer, optimizer, batches, column=False, root="epsilon inside", remove="always", **more):
    skipped, times = [], more.get("times", torch.mul)
    for number, (a, b, target, keep) in enumerate(batches):
        factor = 1 if more.get("no_mask") else keep
        handle = layer.register_forward_hook(lambda module, inputs, output, factor=factor: times(output, factor))
        squares = (model(a) - model(b)).square().sum(dim=1, keepdim=column)
        if remove == "always":
            handle.remove()
        elif remove == "all hooks":
            layer._forward_hooks.clear()
        loss = (ROOTS[root](squares) - target).square().mean()
        optimizer.zero_grad()
        loss.backward()
        bad = not all(parameter.grad.isfinite().all() for parameter in model.parameters())
        if more.get("looks_at_loss"):
            bad = loss.isnan()
        if a.isnan().any() if more.get("looks_at_a") else bad:
            if remove == "all hooks on a skip":
                layer._forward_hooks.clear()
            skipped.append(number)
            continue
        optimizer.step()
        handle.remove()
    return skipped


add_every_state(
    "learn_distances",
    distances_with,
    [
        ({"column": True}, "all-pairs-loss"),
        ({"root": "plain"}, "good-batch-skipped"),
        ({"remove": "after the step"}, "hook-outlives-skip"),
    ],
)
add_broken(
    "learn_distances",
    distances_with,
    {"root": "none"},
    {"no_mask": True},
    {"remove": "all hooks"},
    {"looks_at_a": True},
    {"times": torch.Tensor.mul_},
    {"times": lambda output, keep: output.masked_fill(keep == 0, 0)},
)
answers.right("learn_distances")(partial(distances_with, root="clamp"))
answers.wrong("learn_distances", "wrong-device")(partial(distances_with, root="on the CPU"))
answers.wrong("learn_distances/2", "good-batch-skipped")(partial(distances_with, root="epsilon outside"))
answers.wrong("learn_distances/2", "good-batch-skipped")(partial(distances_with, root="where"))
for root in ["1e-5", "1e-4", "high clamp"]:
    answers.wrong("learn_distances/2", "epsilon-too-large")(partial(distances_with, root=root))
answers.wrong("learn_distances/2", "good-batch-gives-nan")(partial(distances_with, root="plain", looks_at_loss=True))
answers.wrong("learn_distances/3", "other-hooks-removed")(partial(distances_with, remove="all hooks on a skip"))
answers.equivalent("learn_distances", "mean() <-> optimizer.zero_grad()", reason=FORWARD)
answers.wrong("learn_distances/2", "epsilon-too-large")(partial(distances_with, root="0.01 added"))
answers.right("learn_distances")(partial(distances_with, root="0.001 added"))


@answers.right("learn_distances")
def splits_one_output(model, layer, optimizer, batches):
    skipped = []
    for number, (a, b, target, keep) in enumerate(batches):
        with layer.register_forward_hook(lambda module, inputs, output, keep=keep: output * keep):
            first, second = model(torch.cat([a, b])).chunk(2)
        loss = ((first - second).norm(dim=1) - target).square().mean()
        if loss.isnan():
            skipped.append(number)
            continue
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return skipped


@answers.right("learn_distances")
def one_hook_and_one_forward_pass(model, layer, optimizer, batches):
    skipped, masks = [], []
    with layer.register_forward_hook(lambda module, inputs, output: output * masks[-1]):
        for number, (a, b, target, keep) in enumerate(batches):
            both = torch.cat([a, b])
            if not both.isfinite().all():
                skipped.append(number)
                continue
            masks.append(keep)
            F.mse_loss(F.pairwise_distance(*model(both).chunk(2)), target).backward()
            optimizer.step()
            model.zero_grad()
    return skipped
