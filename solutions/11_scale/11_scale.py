# %% [markdown]
# # 11. Data, compiling and several processes
#
# How several processes train one model, why they hang or drift apart, how to give each its own data, and what
# `torch.compile` needs from your code.
#
# You need no GPU. The demonstrations start two real processes on your CPU, which talk only to each other. The checks
# simulate several processes inside this one, also on the CPU, and report at once where real ones would hang. In both,
# you write ordinary `torch.distributed` code. The processes are already connected, so do not call `init_process_group`
# or `new_group`. All the usual collectives work, and so do those for Python objects, such as `all_gather_object`.

# %% setup=true
import contextlib
import math

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, get_worker_info

# %%
import time
import warnings

import matplotlib.pyplot as plt
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from autograder.display.figures.scale import plot_compiles, plot_drift, plot_events, plot_shards, plot_token_weights
from autograder.lessons.gpt import GPT, PAD, next_token_loss
from autograder.lessons.scale.compiling import CountGraphs, fresh_compiler
from autograder.lessons.scale.dice import Dice
from autograder.lessons.scale.processes import Portable, RankFailed, on_two_ranks
from autograder.lessons.stories import WORDS, stories, story_batches, tell
from autograder.notebook import solved, training_device

# %% [markdown]
# ## Two processes, two models
#
# In **data-parallel** training, several processes each hold a copy of the model, and each reads its own part of the
# data. A process is called a **rank**, and so is its number: 0, 1, and so on. The number of ranks is the **world
# size**. Usually each rank has a GPU of its own. `DistributedDataParallel`, or DDP, wraps the model and keeps the
# copies equal.
#
# `on_two_ranks(function, ...)` calls a function in two processes at once, and returns both results. Its first call
# takes a few seconds, to start them. We train the GPT of lesson 9 twice. The runs differ in one word.


# %%
def train_on_one_rank(through_ddp):
    torch.manual_seed(0)
    model = GPT(len(WORDS), depth=1)
    ddp = DDP(model)
    optimizer = torch.optim.AdamW(ddp.parameters(), lr=0.01)
    losses, weights = [], []
    for ids in story_batches(30, 8, seed=dist.get_rank()):
        optimizer.zero_grad()
        loss = next_token_loss(ddp if through_ddp else model, ids)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        weights.append(nn.utils.parameters_to_vector(model.parameters()).detach())
    return losses, torch.stack(weights)


plot_drift({"ddp(ids)": on_two_ranks(train_on_one_rank, True), "model(ids)": on_two_ranks(train_on_one_rank, False)})

# %% [markdown]
# Both runs build DDP, both losses fall, and neither gives a warning. But the second calls the model inside the wrapper,
# so DDP never acts. Its ranks train two different models. A program saves the model of rank 0, and all the work of the
# other rank is thrown away. The loss does not show this. The distance between the ranks' weights does.
#
# ## Collectives
#
# Ranks share no memory. They exchange tensors through **collectives**: calls that every rank must make. A *backend*
# carries the tensors. Ours is gloo; between NVIDIA GPUs it is usually NCCL.
#
# | Call | Afterwards |
# |---|---|
# | `dist.all_reduce(t)` | Every rank's `t` holds the sum. `op=dist.ReduceOp.MIN` or `MAX` combine in other ways. |
# | `dist.broadcast(t, src=0)` | Every rank's `t` holds the values of rank 0. |
# | `dist.all_gather(tensors, t)` | Every rank's list `tensors` holds the `t` of each rank. |
#
# **Predict:** what does `all_reduce` return?


# %%
def add_up():
    mine = torch.tensor([1.0, 2.0]) * 10 ** dist.get_rank()
    print("before:", mine)
    returned = dist.all_reduce(mine)
    print("after: ", mine, "and the call returned", returned)


_ = on_two_ranks(add_up)

# %% [markdown]
# It works in place. A collective also has no name: the first call of one rank meets the first call of every other,
# whatever you meant by them.
#
# **Predict:** below, only rank 0 has a gradient for `a`, and only rank 1 has one for `c`. Each rank skips what it does
# not have. Is that an error?


# %%
def add_what_there_is():
    gradients = [{"a": 1.0, "b": 20.0, "c": None}, {"a": None, "b": 30.0, "c": 400.0}][dist.get_rank()]
    for name, value in gradients.items():
        if value is not None:
            dist.all_reduce(total := torch.tensor(value))
            gradients[name] = total.item()
    print(gradients)


_ = on_two_ranks(add_what_there_is)

# %% [markdown]
# No error: rank 0's `a` was added to rank 1's `b`, and its `b` to rank 1's `c`. With other sizes or another number of
# calls, it can crash or hang. So the rule of this lesson is: **every rank makes the same collective calls, in
# the same order, with tensors of the same size and dtype.**
#
# So before it skips a call, a rank must ask the others. Each puts a *flag* into a tensor: 1 for yes, 0 for no. After
# `all_reduce`, every rank knows how many said yes, and all can make the same choice.
#
# With that you can do DDP's main job by hand. If the ranks start from the same weights, and all step with the mean of
# their gradients, their weights stay equal. For the start, DDP broadcasts the weights of rank 0 when you build it.

# %% [markdown] exercise="average_gradients" points=3 minutes=15 difficulty="medium" core=true
# Every rank calls your function after `backward()`, with its own copy of a plain model. There are two or more ranks.
# The parameters are all float32 or all float64. Some, but not all, may be frozen, and have no gradient. Every gradient
# is finite and contiguous, and none is sparse.
#
# - Leave in each `.grad`, on every rank, the mean of that parameter's gradients over all the ranks. Keep the precision
#   of its dtype.
# - A rank may have `None` for a parameter that its batch did not use. That counts as zeros in the mean.
# - If all the ranks have `None`, it stays `None`, so that the optimizer skips that parameter.
# - Nothing else about the model changes. Return nothing.
#
# Example: two ranks have the gradients `2., 4., None` and `6., None, None`. Both end with `4., 2., None`.


# %% answer="average_gradients"
def average_gradients(model) -> None:
    ### BEGIN SOLUTION
    for parameter in model.parameters():
        users = torch.tensor(int(parameter.grad is not None))
        dist.all_reduce(users)
        if users > 0:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            dist.all_reduce(parameter.grad)
            parameter.grad /= dist.get_world_size()
    ### END SOLUTION


# %% [markdown]
# ## When DDP talks
#
# DDP does this averaging inside `backward()`. With gradient accumulation (lesson 1) that is wasteful: every micro-batch
# sends the whole gradient, though only their sum is used. Inside `with ddp.no_sync():` the gradients only add up in
# `.grad`. The next exchange then averages all that is there.
#
# The cell notes each exchange with a *communication hook*, which DDP calls in place of its own `all_reduce`.
#
# **Predict:** how many exchanges do three micro-batches cause in each of the loops?


# %%
def note_events(inside):
    ddp, events = DDP(nn.Linear(1, 1)), []

    def noted(state, bucket):
        events.append("exchange")
        return allreduce_hook(None, bucket)

    ddp.register_comm_hook(None, noted)
    for is_last in [False, False, True]:
        for call in ["forward", "backward"]:
            with ddp.no_sync() if call in inside and not is_last else contextlib.nullcontext():
                events.append(call)
                if call == "forward":
                    loss = ddp(torch.ones(1)).sum()
                else:
                    loss.backward()
    return events


plot_events({
    "no_sync() is not used": on_two_ranks(note_events, [])[0],
    "no_sync() around backward, except the last": on_two_ranks(note_events, ["backward"])[0],
    "no_sync() around forward and backward, except the last": on_two_ranks(note_events, ["forward", "backward"])[0],
})

# %% [markdown]
# The middle loop looks right, and saves nothing. DDP decides in the **forward** pass whether the next `backward()`
# will exchange. That is also why the opening run failed: it never went through DDP's forward pass.

# %% [markdown] exercise="accumulate_ddp" points=3 minutes=12 difficulty="medium" core=false
# `model` is wrapped in DDP, and has no gradients yet. Each of two or more ranks calls your function with its own
# `micro_batches`, a list of one or more `(x, y)` pairs. All the ranks have equally many pairs, and every pair has the
# same number of samples. The loss of one is `loss_fn(model(x), y)`. The model is float32, and has no buffers. Some
# parameters may be frozen. All the others get a gradient, which is finite and not sparse.
#
# - Leave in each `.grad` the mean gradient over all the micro-batches of all the ranks.
# - Send each parameter's gradient only once. DDP may do that, or collectives of your own.
# - To save memory, run forward and backward on each micro-batch before you start the next.
# - Nothing else about the model changes, and neither does `micro_batches`. Return nothing.
#
# Example: the micro-batches of rank 0 have the gradients 1 and 3, and those of rank 1 have 5 and 7. Both end with 4.


# %% answer="accumulate_ddp"
def accumulate_ddp(model, loss_fn, micro_batches) -> None:
    ### BEGIN SOLUTION
    for count, (x, y) in enumerate(micro_batches, start=1):
        is_last = count == len(micro_batches)
        with contextlib.nullcontext() if is_last else model.no_sync():
            loss = loss_fn(model(x), y) / len(micro_batches)
            loss.backward()
    ### END SOLUTION


# %% [markdown]
# ## Rows of different lengths
#
# A `DataLoader` takes samples from a dataset, and gives a list of them to its `collate_fn`, which makes the batch. The
# default one stacks them. Our stories differ in length:

# %%
try:
    next(iter(DataLoader(stories(4), batch_size=4)))
except RuntimeError as error:
    print("RuntimeError:", error)

# %% [markdown]
# So short rows are filled up with *padding*. It must not count in the loss. `F.cross_entropy` leaves out every place
# whose target is −100.
#
# **Predict:** the "model" below has learned one thing, that padding follows padding. For real tokens it only guesses.
# Do the two losses differ much?

# %%
targets = story_batches(1, 16)[0][:, 1:]
is_padding = targets == PAD
logits = torch.zeros(*targets.shape, len(WORDS))
logits[is_padding, PAD] = 20.0
print(f"{is_padding.float().mean():.0%} of the places are padding")
for label, wanted in [("counted:", targets), ("ignored:", targets.masked_fill(is_padding, -100))]:
    print(f"loss with padding {label} {F.cross_entropy(logits.flatten(0, 1), wanted.flatten()):.2f}")

# %% [markdown]
# Counting the padding gives a lower loss and no better model. Here we found the padding by its id, which works because
# our vocabulary has an id just for it. Many have none, and are padded with the id that ends a text. If you ignore that
# id everywhere, the model never learns to stop.

# %% [markdown] exercise="collate" points=2 minutes=10 difficulty="easy" core=true
# Make one batch for a language model. `rows` is a list of one or more int64 tensors on the CPU. Each has one axis and
# at least two token ids. The ids and `pad` are at least 0, and below a million. Return `(inputs, targets)`, two int64
# tensors of shape `(len(rows), width)`, with the rows in the order of the list.
#
# - A row's inputs are its ids without the last. Its targets are its ids without the first.
# - Fill the inputs up at the end with `pad`, and the targets with −100. `pad` may also be a real token in the rows.
# - `width` is the smallest multiple of `multiple` that has room for the longest input. `multiple` is 1 or more. (The
#   section on compiling shows why it helps.)
# - Leave `rows` unchanged.
#
# Example: the rows `[5, 1, 7, 4]` and `[8, 9]`, with `pad=1` and `multiple=2`, give the inputs
# `[[5, 1, 7, 1], [8, 1, 1, 1]]` and the targets `[[1, 7, 4, -100], [9, -100, -100, -100]]`.


# %% answer="collate"
def collate(rows, pad, multiple) -> tuple[torch.Tensor, torch.Tensor]:
    ### BEGIN SOLUTION
    longest = max(len(row) for row in rows) - 1
    width = math.ceil(longest / multiple) * multiple
    inputs = torch.full((len(rows), width), pad)
    targets = torch.full((len(rows), width), -100)
    for place, row in enumerate(rows):
        inputs[place, : len(row) - 1] = row[:-1]
        targets[place, : len(row) - 1] = row[1:]
    return inputs, targets
    ### END SOLUTION


# %% [markdown]
# ## Every token counts the same
#
# With padding, batches of the same shape hold different numbers of real tokens. `F.cross_entropy` divides by the number
# in its own batch. Accumulation then takes the mean over the micro-batches, and DDP takes the mean over the ranks.
# That is a *mean of means*.
#
# The picture shows the weight of each real token in such a loss. In one large batch, each would have the weight 1.

# %%
plot_token_weights({"rank 0": [[9, 7], [2, 1]], "rank 1": [[4, 3], [1, 1]]})

# %% [markdown]
# A token among few others counts eight times as much as one among many. So the same data trains another model when you
# change the number of GPUs. In lesson 1 you weighted each micro-batch by its share of the samples. Now you need its
# share of the tokens, and no rank knows the total.
#
# **Predict:** rank 0 has three tokens whose gradient is 1, and rank 1 has one token whose gradient is 5. The mean is 2.
# Each rank divides the sum of its losses by the total of 4. Is that right?


# %%
def gradient_of_four_tokens():
    x = [torch.ones(3, 1), torch.full((1, 1), 5.0)][dist.get_rank()]
    ddp = DDP(nn.Linear(1, 1, bias=False))
    for label, divisor in [("its own count:", len(x)), ("the total:    ", 4)]:
        ddp.zero_grad()
        (ddp(x).sum() / divisor).backward()
        if dist.get_rank() == 0:
            print("divided by", label, ddp.module.weight.grad.item())


_ = on_two_ranks(gradient_of_four_tokens)

# %% [markdown]
# Neither gives 2. The parts of the second add up to the right gradient, but DDP does not add them: it takes their mean.

# %% [markdown] exercise="backward_by_token" points=4 minutes=20 difficulty="hard" core=true
# `model` is a float32 language model wrapped in DDP, with no buffers and no gradients yet. No parameter is frozen or
# unused. Each of two or more ranks calls your function with its own `micro_batches`, a list of `(inputs, targets)`
# pairs of shape (B, T). `model(inputs)` gives finite logits of shape (B, T, V). The targets are already shifted. A
# *real* token is a place whose target is not −100.
#
# - The loss is the mean cross-entropy over all the real tokens, in all the micro-batches of all the ranks. Leave its
#   gradient in each `.grad`.
# - Return that loss as a Python `float` on every rank. The precision of float32 is enough.
# - All the ranks have equally many micro-batches, but B and T vary. A micro-batch, or a whole rank, may have no real
#   token. There is at least one somewhere.
# - Nothing else about the model changes, and neither does `micro_batches`. You need not use `no_sync`.
#
# Example: rank 0 has three real tokens, each with the loss 1. Rank 1 has one, with the loss 5. Both return `2.0`.


# %% answer="backward_by_token"
def backward_by_token(model, micro_batches) -> float:
    ### BEGIN SOLUTION
    count = sum((targets != -100).sum() for _, targets in micro_batches)
    dist.all_reduce(count)
    total = 0.0
    for inputs, targets in micro_batches:
        loss = F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten(), reduction="sum") / count
        (loss * dist.get_world_size()).backward()
        total += loss.detach()
    dist.all_reduce(total)
    return total.item()
    ### END SOLUTION


# %% [markdown]
# ## Who reads which sample
#
# DDP does not split the data. Each rank must pick its own part, its **shard**. `DistributedSampler` does that with no
# collective: every rank shuffles the indices with the same seed, and takes every n-th.
#
# **Predict:** we shard 11 samples between 3 ranks, with `shuffle=True`. Do the epochs differ?


# %%
def sampled(set_epoch):
    samplers = [DistributedSampler(range(11), num_replicas=3, rank=rank, shuffle=True) for rank in range(3)]
    epochs = []
    for epoch in range(3):
        if set_epoch:
            for sampler in samplers:
                sampler.set_epoch(epoch)
        epochs.append([list(sampler) for sampler in samplers])
    return epochs


plot_shards({"without set_epoch": sampled(False), "with set_epoch": sampled(True)})

# %% [markdown]
# The sampler cannot know that a new epoch has begun. Unless you call `set_epoch`, every epoch has the same batches.
#
# The red boxes show a second thing: 11 samples became 12. Each update needs an exchange, so every rank needs the
# same number of batches. The sampler repeats samples to get there. With `drop_last=True` it leaves some out instead.

# %% [markdown] exercise="shard" points=3 minutes=12 difficulty="medium" core=true
# Return the indices of the samples that `rank` trains on in `epoch`, as a list of Python ints. The dataset has `size`
# samples. All five arguments are ints, and none is negative. `rank` is below `world_size`, and `seed` and `epoch` are
# below 1000. There is no process group here.
#
# - Each of the `world_size` ranks gets `size // world_size` indices, and no index is given out twice.
# - Each `epoch` has its own random shuffle of all the samples. It decides the order, which samples a rank gets, and
#   which are left out. Another `seed` gives another shuffle too. Seed 1 in epoch 0 may equal seed 0 in epoch 1, as in
#   `DistributedSampler`.
# - The same arguments always give the same list, in any process.
# - Do not change the global generators of `torch`, `random` or NumPy.
#
# Example: with `size=7` and `world_size=2`, the ranks might get `[4, 5, 2]` and `[0, 3, 6]`, and in the next epoch
# `[1, 6, 0]` and `[5, 4, 2]`. Any fair shuffle passes.


# %% answer="shard"
def shard(size, rank, world_size, seed, epoch) -> list[int]:
    ### BEGIN SOLUTION
    generator = torch.Generator().manual_seed(seed + epoch)
    order = torch.randperm(size, generator=generator)
    used = size - size % world_size
    return order[rank:used:world_size].tolist()
    ### END SOLUTION


# %% [markdown]
# ### Evaluation is different
#
# In training, a repeated sample does little harm. In evaluation it changes the number that you report.
#
# **Predict:** a model gets the first of 10 samples wrong, and the others right. What accuracy do 4 ranks measure?

# %%
is_right = torch.arange(10) > 0
for ranks in [1, 2, 4, 8]:
    seen = [index for rank in range(ranks) for index in DistributedSampler(range(10), ranks, rank, shuffle=False)]
    print(f"{ranks} ranks score {len(seen)} samples, and report {is_right[seen].float().mean():.1%}")

# %% [markdown]
# The model is the same each time. Evaluation has no `backward()`, so its shards need not be equal. Use the plain model
# for it, `ddp.module`: if a model has buffers, DDP's forward pass may broadcast them, and that is a collective.

# %% [markdown] exercise="evaluate" points=3 minutes=12 difficulty="medium" core=false
# Each of two or more ranks calls your function with the same `samples`, a list of one or more strings. `score(sample)`
# gives a float and an int: the **sum** of the losses of that sample's tokens, and their number (1 or more).
#
# - Return the mean loss of a token over all the samples, as a Python `float`, on every rank. The precision of float32
#   is enough.
# - Call `score` exactly once for each sample, on just one of the ranks. One that is in the list twice counts as two.
# - Share the work: no rank scores all the samples, unless there are fewer samples than ranks.
# - Leave `samples` unchanged.
#
# Example: three samples with the scores `(2.0, 2)`, `(1.0, 1)` and `(5.0, 1)` give `2.0`, on any number of ranks.


# %% answer="evaluate"
def evaluate(score, samples) -> float:
    ### BEGIN SOLUTION
    totals = torch.zeros(2)
    for sample in samples[dist.get_rank() :: dist.get_world_size()]:
        totals += torch.tensor(score(sample))
    dist.all_reduce(totals)
    loss, count = totals.tolist()
    return loss / count
    ### END SOLUTION


# %% [markdown]
# ## Workers and their randomness
#
# With `num_workers=2`, a `DataLoader` starts two more processes that load samples. These **workers** are not ranks:
# each rank has its own. Each worker gets a copy of the dataset. In each epoch new workers get new copies, unless you
# ask for `persistent_workers`.
#
# Datasets often draw random numbers, to crop an image or to mask a word. `Dice` rolls dice with four generators. Three
# are the global ones of PyTorch, Python and NumPy. The fourth is its own: `self.rng = np.random.default_rng(0)`.
#
# **Predict:** which of the four repeat themselves?


# %%
def show_rolls(worker_init_fn=None):
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):  # A machine with one core advises against two workers.
        loader = DataLoader(Dice(), batch_size=None, num_workers=2, worker_init_fn=worker_init_fn)
        rolls = [roll for epoch in range(2) for roll in loader]
    for name in rolls[0]:
        print(f"{name:18} {len({roll[name] for roll in rolls})} different, from 2 workers in 2 epochs")


show_rolls()

# %% [markdown]
# You may have read that NumPy's global generator repeats in workers. That was so in old versions of PyTorch. Today, for
# each epoch, the loader draws one *base seed* from PyTorch's generator. A worker's seed is the base seed plus its id,
# and the worker seeds all three global generators from these.
#
# It does not know about a generator that your dataset holds. Every worker gets a copy in the same state. The original
# never moves, so the next epoch gets that state again.
#
# The cure is a `worker_init_fn`, which each worker calls with its id before it loads anything. In a worker,
# `get_worker_info()` has `.dataset`, the worker's copy, and `.seed`. One trap is left. Ranks often all call
# `torch.manual_seed(0)`, and then they all draw the same base seed:


# %%
def show_base_seed():
    torch.manual_seed(0)
    print("the next draw is", torch.empty((), dtype=torch.int64).random_().item())  # As in DataLoader.


_ = on_two_ranks(show_base_seed)

# %% [markdown]
# So a seed must be made from more than one number. NumPy takes a list for that: `np.random.default_rng([1, 2])` and
# `np.random.default_rng([2, 1])` draw unrelated numbers, though the sums are equal.

# %% [markdown] exercise="seed_worker" points=2 minutes=10 difficulty="medium" core=false
# Your function is used as `worker_init_fn=functools.partial(seed_worker, rank=rank)`. The worker's dataset has a NumPy
# `Generator` in its attribute `rng`. Give it a new `Generator`, or a new state. Return nothing.
#
# - Each worker of each rank gets its own stream of numbers. No two streams overlap, so one must not be another with
#   its start left out. A worker draws up to 10,000 numbers in an epoch.
# - All the ranks have the same base seed, and equally many workers. There are at most 32 ranks, with at most 32 each.
# - Each epoch draws new numbers. The loader does not use `persistent_workers`, so each epoch calls your function again.
# - A second run of the program, with the same `torch.manual_seed`, draws the same numbers as the first.
#
# Example: 2 ranks with 2 workers each draw 12 different streams of numbers in 3 epochs.


# %% answer="seed_worker"
def seed_worker(worker_id, rank) -> None:
    ### BEGIN SOLUTION
    info = get_worker_info()
    info.dataset.rng = np.random.default_rng([info.seed, rank])
    ### END SOLUTION


# %%
if solved("11_scale", "seed_worker"):
    show_rolls(Portable(lambda worker_id: seed_worker(worker_id, 0)))  # Portable can send a notebook's function.

# %% [markdown]
# ## Skipping together
#
# In lesson 3 you skipped a batch whose loss was not finite. Here is that guard on two ranks. Rank 1 meets a NaN in
# step 2.
#
# **Predict:** in which step does the trouble show, and on which rank?


# %%
def skip_alone():
    ddp = DDP(nn.Linear(1, 1, bias=False))
    for step in range(4):
        ddp.zero_grad()
        x = math.nan if (dist.get_rank(), step) == (1, 2) else float(step)
        loss = ddp(torch.tensor([x])).sum()
        if not loss.isfinite():
            print(f"step {step} is skipped")
            continue
        loss.backward()
        print(f"step {step} has the gradient {ddp.module.weight.grad.item()}")


try:
    on_two_ranks(skip_alone, timeout=3)
except RankFailed as error:
    print(error)
print("gloo's usual timeout:", dist.default_pg_timeout)

# %% [markdown]
# The gradient of each step should equal its number. Rank 0's step 2 met rank 1's step 3, with no error. Only at the end
# is rank 0 left waiting, far from the cause, and on the rank that did nothing wrong. We cut the wait to 3 seconds. In a
# real run nothing happens for half an hour, and then gloo raises
# `Timed out waiting 1800000ms for recv operation to complete`.
#
# Whatever changes which collectives come next must be decided by all the ranks together. That goes for skipping a
# batch, and also for stopping early. If all the ranks leave out a `backward()` together, nobody waits.

# %% [markdown] exercise="step_together" points=4 minutes=18 difficulty="hard" core=true
# Write a training step for a DDP model. Each of two or more ranks calls it once for each batch, with its own `x` and
# `y`. The loss is `loss_fn(model(x), y)`. At the first call there are no gradients. The model is float32, and has no
# buffers. Some parameters may be frozen. All the others are in `optimizer`, and get a gradient that is not sparse. No
# finite value is so large that a sum or a norm overflows.
#
# - If the loss or a gradient is not finite on **any** rank, every rank returns `False`. The weights and the optimizer's
#   state stay as they were, and later calls are not affected. A loss can be bad while its gradients are finite, and
#   the other way round.
# - Otherwise every rank makes one update from this call's batches alone, with no clipping, and returns `True`.
# - The result is a Python `bool`. Nothing else about the model changes. You need not leave `.grad` empty.
#
# Example: the batches of rank 0 are *good, good, good* and those of rank 1 are *good, bad, good*. Both ranks return
# `True, False, True`, and their weights stay equal.


# %% answer="step_together"
def step_together(model, optimizer, loss_fn, x, y) -> bool:
    ### BEGIN SOLUTION
    optimizer.zero_grad()
    loss = loss_fn(model(x), y)
    loss.backward()
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    good = torch.tensor(int(all(tensor.isfinite().all() for tensor in [loss, *gradients])))
    dist.all_reduce(good, op=dist.ReduceOp.MIN)
    if good:
        optimizer.step()
    return bool(good)
    ### END SOLUTION


# %% [markdown]
# ## Compiling: graph breaks
#
# `torch.compile` *traces* your Python code: it records the tensor operations as a graph. (This is not autograd's
# graph.) It hands that to a compiler backend, which can join many operations into one. While it traces, it knows each
# tensor's shape and dtype, but not its values.
#
# Where your code needs a value, the graph ends. Python runs that line, and a new graph begins. This is a **graph
# break**. The result is still right, but nothing can be joined across the break.
#
# Our backend, `CountGraphs`, only keeps the graphs that it gets. So nothing becomes faster here, and you need no C++
# compiler. `fresh_compiler()` makes PyTorch forget what it has compiled.
#
# **Predict:** which of these break the graph?

# %%
pieces = {
    "if x.shape[0] > 2": lambda x: x.sin() if x.shape[0] > 2 else x,
    "if x.sum() > 0": lambda x: x.sin() if x.sum() > 0 else x,
    "x.sum().item()": lambda x: x * x.sum().item(),
    "x[x > 0]": lambda x: x[x > 0],
    "torch.where(x > 0, x, 0)": lambda x: torch.where(x > 0, x, 0),
}
for label, piece in pieces.items():
    with fresh_compiler():
        backend = CountGraphs()
        torch.compile(lambda x, piece=piece: piece(x.exp()).cos(), backend=backend)(torch.ones(3))
    print(f"{label:26}", "one graph" if len(backend.graphs) == 1 else "a break")

# %% [markdown]
# An `if` on a shape is fine. `x[mask]` is not, because the shape of its result depends on values.
#
# To find a break, compile with `fullgraph=True`, which raises an error where it cannot go on. That mode also tries
# harder, so it can accept an `.item()` or an `x[mask]` at which plain compiling breaks. To see each break of a script,
# run it with the environment variable `TORCH_LOGS=graph_breaks`.

# %%
with fresh_compiler():
    try:
        torch.compile(pieces["if x.sum() > 0"], backend="eager", fullgraph=True)(torch.ones(3))
    except RuntimeError as error:
        print(f"{type(error).__name__}:", str(error).splitlines()[0])

# %% [markdown]
# The next function has all three kinds of break. It takes the mean of the real tokens' losses. If that is above
# `limit`, it scales it down, so that one very bad batch cannot give a very large gradient. `.item()` gives a
# Python number, so to autograd the factor is a constant.


# %%
def capped_mean_with_breaks(losses, real, limit):
    if not real.any():
        return losses.new_zeros(())
    mean = losses[real].mean()
    if mean.item() > limit:
        mean = mean * (limit / mean.item())
    return mean


losses = torch.tensor([2.0, 6.0, math.nan], requires_grad=True)
capped = capped_mean_with_breaks(losses, torch.tensor([True, True, False]), 2.0)
capped.backward()
print("result:", capped.item(), " gradient:", losses.grad)

# %% [markdown] exercise="capped_mean" points=3 minutes=15 difficulty="hard" core=false
# Rewrite `capped_mean_with_breaks` so that plain `torch.compile` meets no graph break in it. The check compiles it.
#
# - It gives the same result, a tensor of shape `()`, and the same gradient. With no real place, the result is 0. It
#   then needs no graph, but if it has one, its gradient is zeros.
# - `losses` is a float32 tensor of any shape, and `real` is a bool tensor of that shape. The real places hold values
#   from 0 to a million. The others may hold anything, even NaN. `limit` is a finite Python float of 0.1 or more.
# - It works on the device of its inputs, and leaves them unchanged.
#
# Remember from lesson 3: the side that `torch.where` does not choose can still put a NaN into the gradient.
#
# Example: the inputs of the cell above give `tensor(2.)`, with the gradient `[0.25, 0.25, 0.]`.


# %% answer="capped_mean"
def capped_mean(losses, real, limit) -> torch.Tensor:
    ### BEGIN SOLUTION
    mean = torch.where(real, losses, 0).sum() / real.sum().clamp(min=1)
    return mean * (limit / mean.detach().clamp(min=limit))
    ### END SOLUTION


# %% [markdown]
# ## Compiling again, and again
#
# A graph is right only under the assumptions that were made while tracing: these shapes, these Python values. They are
# tested at every call, by **guards**. If a guard fails, the function is compiled again.
#
# The first time that a size changes, PyTorch compiles a graph that works for many sizes. `dynamic=False` turns that
# off, and gives each shape a graph of its own. An int that is stored on a module stays a constant of the graph.
#
# **Predict:** each run below makes 12 calls. How many graphs does each compile?


# %%
class CountsInPython(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


def graphs_and_seconds(function, widths, **options):
    with fresh_compiler():
        backend, history = CountGraphs(), []
        compiled = torch.compile(function, backend=backend, **options)
        for width in widths:
            start = time.perf_counter()
            compiled(torch.ones(width))
            history.append((len(backend.graphs), time.perf_counter() - start))
    return history


widths = [len(story) for story in stories(12)]
rounded_up = [math.ceil(width / 16) * 16 for width in widths]
plot_compiles({
    "an int on the module counts the calls": graphs_and_seconds(CountsInPython(), [8] * 12),
    "widths vary, dynamic=False": graphs_and_seconds(lambda x: x.sin(), widths, dynamic=False),
    "widths in multiples of 16, dynamic=False": graphs_and_seconds(lambda x: x.sin(), rounded_up, dynamic=False),
    "widths vary": graphs_and_seconds(lambda x: x.sin(), widths),
})

# %% [markdown]
# A call that compiles is far slower than one that does not, even with a backend that does nothing. Rounding the width
# up, as your `collate` does, leaves few shapes to compile.
#
# Two runs stop at 8 graphs, and that is no good news. PyTorch has reached its `recompile_limit`. It logs a warning,
# which `fresh_compiler` hides, and from then on a call that fits none of the graphs runs as plain Python.
# `TORCH_LOGS=recompiles` shows which guard failed.
#
# A number that changes belongs in a tensor. Write `self.calls = self.calls + 1`, which makes a new tensor. `+=` changes
# the old one in place, and that has two risks:
#
# - On an `nn.Buffer`, it can break the graph.
# - PyTorch's default backend may keep the old tensor for the backward pass. If you call the module again before
#   `backward()`, you then get the error "modified by an inplace operation". Our backend does not show this.

# %% [markdown] exercise="FadeIn" points=3 minutes=12 difficulty="medium" core=false
# Write a module that fades a new branch of a network in. `FadeIn(steps)` takes an int of 1 or more. It counts its
# calls in training mode, and returns `x * min(count / steps, 1)` as a new tensor. `x` is float32, and has at least
# one axis.
#
# - A call in training mode counts itself, also under `no_grad`, so the first has `count = 1`. A call in evaluation mode
#   only uses the count, which starts at 0.
# - Gradients flow back to `x`. Without compiling, that also works for several calls before one `backward()`.
# - The count is in `state_dict()`, so that a module with the same `steps` can load it and go on from there. The stored
#   count may stop at `steps`. The module has nothing to train.
# - Under plain `torch.compile`, training calls with one shape and with autograd on give one graph in all, and no
#   graph break.
#
# Example: `FadeIn(4)` turns `tensor([8.])` into 2, 4, 6, 8, 8 and so on.


# %% answer="FadeIn"
class FadeIn(nn.Module):
    def __init__(self, steps):
        ### BEGIN SOLUTION
        super().__init__()
        self.steps = steps
        self.register_buffer("count", torch.tensor(0))
        ### END SOLUTION

    def forward(self, x):
        ### BEGIN SOLUTION
        if self.training:
            self.count = self.count + 1
        return x * (self.count / self.steps).clamp(max=1)
        ### END SOLUTION


# %% [markdown]
# ## One checkpoint for every wrapper
#
# DDP holds your model as a child called `module`. `torch.compile` holds it as a child called `_orig_mod`. Both names
# end up in the keys of `state_dict()`.
#
# **Predict:** we load such a checkpoint into a plain model. It fails, so we add `strict=False`. What is loaded then?


# %%
def wrapped_state():
    ddp = DDP(nn.Linear(1, 1, bias=False))
    nn.init.constant_(ddp.module.weight, 7.0)
    return torch.compile(ddp, backend="eager").state_dict()


checkpoint, plain = on_two_ranks(wrapped_state)[0], nn.Linear(1, 1, bias=False)
nn.init.zeros_(plain.weight)
try:
    plain.load_state_dict(checkpoint)
except RuntimeError as error:
    print("RuntimeError:", error)
plain.load_state_dict(checkpoint, strict=False)
print("with strict=False, the weight is", plain.weight.item())

# %% [markdown]
# Nothing. In lesson 2 you removed a prefix while loading. It is better to save the plain names in the first place: the
# program that loads should not need to know how you trained. Then load into the plain model, and wrap it afterwards.

# %% [markdown] exercise="portable_state" points=3 minutes=12 difficulty="medium" core=false
# Return what `state_dict()` would give if `model` had no wrappers: the same keys, with the same values. These are
# all tensors, and you need not copy them.
#
# - The whole model may be wrapped in DDP, by `torch.compile`, in both in either order, or in neither.
# - Layers inside it, at any depth, may have been replaced by `torch.compile(layer)`, also inside a compiled layer.
# - A layer may have two names. Any name may occur, even `module`. But no name contains the text `_orig_mod`.
# - `model` stays as it is, with its wrappers.
#
# Example: the key `"module.blocks.0._orig_mod.norm1.weight"` of a model in DDP becomes `"blocks.0.norm1.weight"`.


# %% answer="portable_state"
def portable_state(model) -> dict:
    ### BEGIN SOLUTION
    model = getattr(model, "_orig_mod", model)
    if isinstance(model, DDP):
        model = model.module
    return {key.replace("_orig_mod.", ""): tensor for key, tensor in model.state_dict().items()}
    ### END SOLUTION


# %% [markdown]
# ## Your functions on two processes
#
# Two ranks now train the GPT with your `shard`, `collate` and `backward_by_token`. In each step, each rank takes 16
# stories in two micro-batches. To compare, one process trains on the same 32 stories as a single batch, on your GPU if
# you have one. Dropout is off, since it would draw other masks.
#
# At the end we load the weights of rank 0 into a plain model, and let it tell a story.
#
# **Predict:** how close will the curves be?

# %%
run_device = training_device()


def new_run(device):
    torch.manual_seed(0)
    model = GPT(len(WORDS), depth=1, dropout=0.0).to(device)
    return model, torch.optim.AdamW(model.parameters(), lr=0.01)


def rows_for_each_step(rank):
    data = stories(1024)
    order = [index for epoch in range(3) for index in shard(len(data), rank, 2, 0, epoch)]
    return [[data[index] for index in order[start : start + 16]] for start in range(0, len(order), 16)]


def train_as_a_rank():
    model, optimizer = new_run("cpu")
    ddp, losses = DDP(model), []
    for rows in rows_for_each_step(dist.get_rank()):
        optimizer.zero_grad()
        losses.append(backward_by_token(ddp, [collate(rows[:6], PAD, 8), collate(rows[6:], PAD, 8)]))
        optimizer.step()
    return losses, model.state_dict()


def train_alone():
    model, optimizer = new_run(run_device)
    losses = []
    for first, second in zip(rows_for_each_step(0), rows_for_each_step(1), strict=True):
        inputs, targets = (part.to(run_device) for part in collate(first + second, PAD, 1))
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if solved("11_scale", "shard", "collate", "backward_by_token"):
    (shared_losses, state), (_, other_state) = on_two_ranks(train_as_a_rank)
    print("The ranks' weights are equal:", all(torch.equal(state[key], other_state[key]) for key in state))
    teller, _ = new_run(run_device)
    teller.load_state_dict(state)
    plt.figure(figsize=(8, 3.5))
    plt.plot(train_alone(), linewidth=4, alpha=0.5, label="one process, one batch")
    plt.plot(shared_losses, "k--", linewidth=1, label="two ranks, two micro-batches each")
    plt.title(f"“{tell(teller.eval())}”", fontsize=10, wrap=True)
    plt.xlabel("step")
    plt.ylabel("loss")
    plt.legend()
    plt.show()

# %% [markdown]
# The curves lie on top of each other. That is the test for any distributed training: apart from rounding, the number of
# ranks must not change the result. Run it on a few steps before you pay for many GPUs.
#
# ### Written question
#
# A colleague's program has `if rank == 0: print(evaluate(score, samples))`, so that the result is printed only once. It
# works with one process. What happens with two, and why? How would you repair it? Two or three sentences are enough.
# (2 points, marked by a person. Double-click the cell below to write in it.)

# %% [markdown] question="only_rank_zero"
# `evaluate` makes a collective call, and only rank 0 reaches it. Rank 0 waits there until the timeout, or its call
# meets the next collective of rank 1, such as the one in `backward()`, and the run crashes or mixes up their values.
# Every rank must call `evaluate`; only the `print` belongs inside the `if`.

# %% [markdown]
# ## Your score

# %% scoreboard=true

# %% [markdown]
# ## Recap
#
# - Every rank makes the same collective calls in the same order. DDP's `backward()` is one, so decide together whether
#   to skip.
# - DDP averages gradients, and only after its own forward pass. `no_sync()` must hold that forward pass too.
# - Divide by the real tokens of all the ranks, and undo DDP's division by the world size.
# - Shuffle with the same seed on every rank, and a new one in each epoch. In evaluation, score each sample once.
# - A `DataLoader` seeds the global generators in its workers. Seed your own, from the worker's seed and the rank.
# - Compiled code must not branch on a tensor's values. Keep numbers that change in tensors.
# - Save the names of the plain model.
#
# To run a script of your own on two ranks, call `dist.init_process_group()` at its start, and launch it with
# `torchrun --nproc-per-node 2 train.py`.
#
# In the PyTorch documentation:
# [torch.distributed](https://docs.pytorch.org/docs/stable/distributed.html),
# [DistributedDataParallel](https://docs.pytorch.org/docs/stable/generated/torch.nn.parallel.DistributedDataParallel.html),
# [torch.utils.data](https://docs.pytorch.org/docs/stable/data.html) and
# [torch.compile](https://docs.pytorch.org/docs/stable/generated/torch.compile.html).

# %% [markdown] tags=["navigation"]
# **Next:** [12. A pretrained language model](../12_language_model/12_language_model.ipynb) ·
# [Contents and your progress](../contents.ipynb)
