"""Answers to 11_scale whose verdict is known. They were written to test the checks."""

import random

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DistributedSampler, get_worker_info

from autograder.proving import Answers

answers = Answers()


# average_gradients


@answers.right("average_gradients")
def gathers_objects(model):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, [parameter.grad for parameter in model.parameters()])
    for parameter, gradients in zip(model.parameters(), zip(*everyone, strict=True), strict=True):
        if present := [gradient for gradient in gradients if gradient is not None]:
            parameter.grad = sum(present) / len(everyone)


@answers.right("average_gradients")
def sends_one_bucket(model):
    held = [parameter for parameter in model.parameters() if parameter.requires_grad]
    used = torch.tensor([parameter.grad is not None for parameter in held])
    flat = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in held])
    works = [
        dist.all_reduce(used, dist.ReduceOp.MAX, async_op=True),
        dist.all_reduce(flat, dist.ReduceOp.AVG, None, True),
    ]
    for work in works:
        work.wait()
    for parameter, is_used, part in zip(held, used, flat.split([p.numel() for p in held]), strict=True):
        parameter.grad = part.view_as(parameter) if is_used else None


@answers.wrong("average_gradients", "collective-result-used")
def divides_what_is_returned(model):
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad = dist.all_reduce(parameter.grad) / dist.get_world_size()


answers.equivalent("average_gradients", "swap dist.all_reduce(parameter.grad)", reason="It may divide first.")


# accumulate_ddp


@answers.right("accumulate_ddp")
def treats_the_last_apart(model, loss_fn, micro_batches):
    *early, (x, y) = micro_batches
    with model.no_sync():
        for early_x, early_y in early:
            loss_fn(model(early_x), early_y).backward()
    loss_fn(model(x), y).backward()
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad /= len(micro_batches)


@answers.right("accumulate_ddp")
def exchanges_by_hand(model, loss_fn, micro_batches):
    for x, y in reversed(micro_batches):
        (loss_fn(model.module(x), y) / len(micro_batches)).backward()
    for parameter in model.parameters():
        if parameter.requires_grad:
            dist.all_reduce(parameter.grad, dist.ReduceOp.AVG)


@answers.wrong("accumulate_ddp", "sync-left-off")
def leaves_the_flag_off(model, loss_fn, micro_batches):
    treats_the_last_apart(model, loss_fn, micro_batches)
    model.require_backward_grad_sync = False


# collate


@answers.right("collate")
def uses_pad_sequence(rows, pad, multiple):
    inputs = nn.utils.rnn.pad_sequence([row[:-1] for row in rows], True, pad)
    targets = nn.utils.rnn.pad_sequence([row[1:] for row in rows], True, -100)
    extra = (0, -inputs.shape[1] % multiple)
    return F.pad(inputs, extra, value=pad), F.pad(targets, extra, value=-100)


@answers.right("collate")
def uses_lists(rows, pad, multiple):
    width = (max(map(len, rows)) + multiple - 2) // multiple * multiple
    return [
        torch.tensor([(row.tolist()[part] + [filling] * width)[:width] for row in rows])
        for part, filling in [(slice(-1), pad), (slice(1, None), -100)]
    ]


answers.equivalent("collate", "swap inputs[place", reason="They write to different tensors.")


# backward_by_token


@answers.right("backward_by_token")
def divides_the_gradients_last(model, micro_batches):
    totals = torch.zeros(2, dtype=torch.float64)
    for inputs, targets in micro_batches:
        loss = F.cross_entropy(model(inputs).transpose(1, 2), targets, reduction="none").sum()
        loss.backward()
        totals += torch.tensor([loss.item(), (targets >= 0).sum()])
    dist.all_reduce(totals)
    for parameter in model.parameters():
        parameter.grad *= dist.get_world_size() / totals[1].item()
    return float(totals[0] / totals[1])


@answers.right("backward_by_token")
def gathers_the_counts(model, micro_batches):
    counts = [torch.zeros(()) for _ in range(dist.get_world_size())]
    dist.all_gather(counts, sum(targets.ne(-100).float().sum() for _, targets in micro_batches))
    losses = [F.cross_entropy(model(x)[y >= 0], y[y >= 0], reduction="sum") for x, y in micro_batches]
    loss = sum(losses) / torch.stack(counts).mean()
    loss.backward()
    dist.all_reduce(loss, dist.ReduceOp.AVG)
    return loss.item()


@answers.wrong("backward_by_token", "collective-needs-a-tensor")
def reduces_an_int(model, micro_batches):
    dist.all_reduce(sum((targets != -100).sum().item() for _, targets in micro_batches))


answers.equivalent(
    "backward_by_token",
    "swap (loss * dist",
    "total += loss.detach() -> total += loss",
    reason="Only the value of `total` is used.",
)


# shard


@answers.right("shard")
def uses_the_sampler(size, rank, world_size, seed, epoch):
    sampler = DistributedSampler(range(size), world_size, rank, seed=seed, drop_last=True)
    sampler.set_epoch(epoch)
    return list(sampler)


@answers.right("shard")
def takes_a_block(size, rank, world_size, seed, epoch):
    order, each = random.Random(f"{seed}/{epoch}").sample(range(size), size), size // world_size
    return order[rank * each : (rank + 1) * each]


@answers.right("shard")
def uses_numpy(size, rank, world_size, seed, epoch):
    order = np.random.default_rng(abs(hash((seed, epoch)))).permutation(size)
    return order[size % world_size :].reshape(world_size, size // world_size)[rank].tolist()


@answers.wrong("shard", None)
def rotates_one_shuffle(size, rank, world_size, seed, epoch):
    order, each = random.Random(seed).sample(range(size), size), size // world_size
    return (order[epoch:] + order[:epoch])[rank * each : (rank + 1) * each]


answers.equivalent("shard", "seed - epoch", reason="A negative seed is a seed too.")


# evaluate


@answers.right("evaluate")
def gathers_the_scores(score, samples):
    part = np.array_split(range(len(samples)), dist.get_world_size())[dist.get_rank()]
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, [score(samples[index]) for index in part])
    losses, counts = zip(*sum(everyone, []), strict=True)
    return sum(losses) / sum(counts)


@answers.right("evaluate")
def reduces_and_broadcasts(score, samples):
    scores = [score(one) for index, one in enumerate(samples) if index % dist.get_world_size() == dist.get_rank()]
    loss, count = torch.tensor(float(sum(one[0] for one in scores))), torch.tensor(sum(one[1] for one in scores))
    dist.reduce(loss, 0)
    dist.reduce(count, 0)
    dist.broadcast(mean := loss / count, 0)
    return mean.item()


@answers.wrong("evaluate", "ranks-out-of-step")
def has_ints_on_an_empty_rank(score, samples):
    scores = [score(one) for one in samples[dist.get_rank() :: dist.get_world_size()]]
    dist.all_reduce(totals := torch.tensor([sum(one[0] for one in scores), sum(one[1] for one in scores)]))
    return (totals[0] / totals[1]).item()


answers.equivalent("evaluate", "totals -=", reason="The two signs cancel in the quotient.")


# seed_worker


@answers.right("seed_worker")
def leaves_room_for_the_workers(worker_id, rank):
    seed = torch.initial_seed() + rank * get_worker_info().num_workers
    get_worker_info().dataset.rng = np.random.Generator(np.random.Philox(seed % 2**32))


@answers.right("seed_worker")
def jumps_in_place(worker_id, rank):
    bits = np.random.PCG64(np.random.randint(2**31)).jumped(rank + 1)
    get_worker_info().dataset.rng.bit_generator.state = bits.state


@answers.wrong("seed_worker", "seed-too-large")
def seeds_the_global_generator(worker_id, rank):
    np.random.seed(get_worker_info().seed + rank)


# step_together


@answers.right("step_together")
def agrees_before_backward(model, optimizer, loss_fn, x, y):
    loss = loss_fn(model(x), y)
    dist.all_reduce(total := loss.detach().clone())
    if not total.isfinite():
        return False
    loss.backward()
    is_good = all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)
    if is_good:
        optimizer.step()
    model.zero_grad()
    return is_good


@answers.right("step_together")
def spoils_the_gradient(model, optimizer, loss_fn, x, y):
    model.zero_grad(set_to_none=False)
    loss = loss_fn(model(x), y)
    (loss if loss.isfinite() else loss * torch.nan).backward()
    if not nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None]).isfinite():
        return False
    optimizer.step()
    return True


answers.equivalent("step_together", "swap optimizer.zero_grad()", reason="The forward pass reads no gradient.")


# capped_mean


@answers.right("capped_mean")
def chooses_the_factor(losses, real, limit):
    count = real.sum()
    mean = losses.masked_fill(~real, 0).sum() / torch.where(count > 0, count, 1)
    return mean * torch.where(mean > limit, limit / mean, 1).detach()


@answers.right("capped_mean")
def weights_each_place(losses, real, limit):
    mean = (losses.nan_to_num(0, 0, 0) * (real / (real.sum() + 1e-12))).sum()
    with torch.no_grad():
        factor = (limit / mean).clamp(max=1)
    return factor * mean


@answers.wrong("capped_mean", "wrong-device")
def moves_to_the_cpu(losses, real, limit):
    return chooses_the_factor(losses, real, limit).cpu()


# FadeIn


@answers.right("FadeIn")
class AssignsTheBuffer(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps, self.seen = steps, nn.Buffer(torch.zeros(()))

    def forward(self, x):
        self.seen = torch.clamp(self.seen + self.training, max=self.steps)
        return x * self.seen / self.steps


@answers.right("FadeIn")
class CountsInPlace(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps
        self.register_buffer("seen", torch.tensor(0))

    def forward(self, x):
        if self.training:
            self.seen += 1
        return x * (self.seen / self.steps).clamp(max=1)


@answers.right("FadeIn")
class KeepsTheFactor(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.rise, self.factor = 1 / steps, nn.Parameter(torch.zeros(()), requires_grad=False)

    def forward(self, x):
        if self.training:
            self.factor.add_(self.rise).clamp_(max=1)
        return x * self.factor.clone()


@answers.wrong("FadeIn", "count-is-trained")
class CountsInAParameter(KeepsTheFactor):
    def __init__(self, steps):
        super().__init__(steps)
        self.factor.requires_grad_()

    def forward(self, x):
        with torch.no_grad():
            return super().forward(x)


answers.equivalent("FadeIn", "swap super()", "swap self.steps", reason="A plain int may be set at any time.")


# portable_state


@answers.right("portable_state")
def follows_each_key(model):
    state = {}
    for key, tensor in model.state_dict().items():
        owner, kept = model, []
        for part in key.split("."):
            kept += [] if isinstance(owner, DDP) or part == "_orig_mod" else [part]
            owner = getattr(owner, part)
        state[".".join(kept)] = tensor.clone()
    return state


@answers.right("portable_state")
def looks_for_ddp_anywhere(model):
    prefix = "module." if any(isinstance(module, DDP) for module in model.modules()) else ""
    return {key.replace("_orig_mod.", "").removeprefix(prefix): one for key, one in model.state_dict().items()}


@answers.wrong("portable_state", "wrapper-removed")
def takes_the_wrappers_off(model):
    for module in list(model.modules()):
        for name, child in module.named_children():
            setattr(module, name, getattr(child, "_orig_mod", child))
    return looks_for_ddp_anywhere(model)
