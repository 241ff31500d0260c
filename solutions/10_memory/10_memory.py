# %% [markdown]
# # 10. Memory and autograd
#
# Where the bytes of a training step go, what autograd keeps for `backward()`, and how to make it keep less: with
# checkpoints, with a loss in chunks, and with backward passes that you write yourself.
#
# Run the cells in order with **Shift+Enter**. Where you see **Predict**, decide on your answer before you run the
# next cell. Do the core exercises first; the stretch exercises go deeper.
#
# The checks use awkward inputs, as real programs do: any size that an exercise allows, tensors that are not contiguous
# (transposed ones, for example), and any model or optimizer that the exercise allows.

# %% setup=true
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.func import functional_call, grad, vmap
from torch.utils.checkpoint import checkpoint

from autograder.lessons.gpt import PAD


def random_state(device):
    """A copy of the state of the generator that dropout uses on `device`."""
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)


def set_random_state(state, device):
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


# %%
import textwrap
import warnings

import matplotlib.pyplot as plt

from autograder.display.figures.memory import plot_step, plot_ways
from autograder.lessons.gpt import GPT, next_token_loss
from autograder.lessons.memory.meter import Meter
from autograder.lessons.memory.timeline import bytes_along, seconds_for
from autograder.lessons.stories import WORDS, story_batches, tell
from autograder.notebook import solved, training_device

# %% [markdown]
# ## A model that should fit
#
# Sooner or later, a training run ends with `torch.OutOfMemoryError: CUDA out of memory`. So we plan ahead, with a
# well-known estimate. Training with AdamW in float32 takes **16 bytes for each parameter**: 4 for the weight, 4 for its
# gradient, and 8 for the optimizer's two running averages.
#
# We test that on the small GPT of lesson 9, with a batch of random tokens. The cell runs two steps. After each
# operation, it adds up the bytes of all the tensors that are alive. On a CUDA GPU, the model and the batch are larger.
#
# **Predict:** how far above the estimate is the peak? And does it come in the forward pass, in `backward()` or in
# `step()`?

# %%
run_device = training_device()
vocabulary, width, length = (16384, 256, 512) if run_device.type == "cuda" else (4096, 64, 128)

torch.manual_seed(0)
big = GPT(vocabulary, width, depth=6, heads=4, context=length).to(run_device)
big_optimizer = torch.optim.AdamW(big.parameters())
big_batch = torch.randint(1, vocabulary, (8, length + 1), device=run_device)

estimate = 16 * sum(parameter.numel() for parameter in big.parameters())
plot_step(bytes_along(big, big_optimizer, lambda: next_token_loss(big, big_batch), steps=2), estimate)

# %% [markdown]
# The peak is many times the estimate. The estimate is right about the blue and the green bands, and it leaves
# out all the rest:
#
# - **The ramp.** Each of the six blocks computes tensors that `backward()` will need, so they stay. They are called
#   *activations*, and they grow with the batch.
# - **The spike**, where the forward pass ends and `backward()` begins. These are the logits and their gradients: one
#   number for each token of the batch and each word of the vocabulary.
#
# Also see that the optimizer's state appears only in the first `step()`. So a run can survive its first step and fail
# in the second.
#
# This lesson first counts each band. Then it takes away most of the ramp and of the spike, and the gradients stay the
# same.
#
# ## Tensors and storages
#
# A tensor holds no numbers itself. It is a way to read a **storage**, which is one block of bytes. A *view*, such as a
# slice, a transpose or the result of `detach()`, is another way to read the same storage. A storage is freed, as a
# whole, when its last tensor is gone.
#
# **Predict:** `table` has 4,000,000 bytes. How many bytes does each of these tensors keep in memory?

# %%
table = torch.zeros(1000, 1000)
for label, tensor in [
    ("table[0]", table[0]),
    ("table[5]", table[5]),
    ("table[5].clone()", table[5].clone()),
    ("torch.zeros(1).expand(1000)", torch.zeros(1).expand(1000)),
]:
    storage = tensor.untyped_storage()
    print(f"{label:28} tensor.nbytes = {tensor.nbytes}   storage.nbytes() = {storage.nbytes():,}")

# `data_ptr()` is an address. A tensor's is that of its own first value.
one, other = table[0], table[5]
print("the rows start at one address:      ", one.data_ptr() == other.data_ptr())
print("their storages start at one address:", one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr())

# %% [markdown]
# One row keeps the whole table alive, and two rows cost no more than one. So to count memory, count **storages**, and
# count each one once. The address of a storage tells it from all the others that are alive on its device.
#
# Models do share storages. Our GPT ties two weights, and some training code makes all the parameters, or all the
# gradients, views of one long tensor.
#
# An optimizer keeps what it remembers in `optimizer.state`, a dict with one dict for each parameter:

# %%
weight = torch.ones(1000, requires_grad=True)
optimizer = torch.optim.AdamW([weight])
print("before the first step:", len(optimizer.state), "entries")
weight.sum().backward()
optimizer.step()
print("after it:", {name: value.nbytes for name, value in optimizer.state[weight].items()})

# %% [markdown] exercise="training_bytes" points=2 minutes=10 difficulty="easy" core=true
# Count the memory that a model and its optimizer hold right now. Return a dict of three Python `int`s:
#
# | Key | The bytes in the storages of |
# |---|---|
# | `"weights"` | all the model's parameters and buffers, frozen or not, in `state_dict()` or not |
# | `"gradients"` | every `.grad` that a parameter of the model has |
# | `"optimizer"` | every tensor in `optimizer.state`, however small |
#
# - Count each storage once, and in full, even if a tensor shows only a part of it.
# - The tensors may have any dtype. The optimizer may be of any kind. It may hold only some of the model's parameters,
#   and also parameters from outside the model.
# - A value in a parameter's state is a tensor, a Python number or `None`. Only the tensors count.
# - You may assume that no tensor is sparse, and that no storage belongs to two keys.
#
# Example: `nn.Linear(10, 10, bias=False)` after one step of AdamW gives
# `{"weights": 400, "gradients": 400, "optimizer": 804}`. Before its first `backward()`, the last two are 0.


# %% answer="training_bytes"
def training_bytes(model, optimizer) -> dict[str, int]:
    ### BEGIN SOLUTION
    def count(values):
        storages = [value.untyped_storage() for value in values if torch.is_tensor(value)]
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    return {
        "weights": count([*model.parameters(), *model.buffers()]),
        "gradients": count(parameter.grad for parameter in model.parameters()),
        "optimizer": count(value for state in optimizer.state.values() for value in state.values()),
    }
    ### END SOLUTION


# %% [markdown]
# Your function shows where the estimate of 16 bytes comes from, and how to get below it.

# %%
if solved("10_memory", "training_bytes"):
    for label, kind, freeze in [
        ("AdamW", torch.optim.AdamW, False),
        ("plain SGD", torch.optim.SGD, False),
        ("AdamW, blocks frozen", torch.optim.AdamW, True),
    ]:
        model = GPT(len(WORDS))
        model.blocks.requires_grad_(not freeze)
        optimizer = kind(model.parameters())
        next_token_loss(model, story_batches(1, 2)[0]).backward()
        optimizer.step()
        count = sum(parameter.numel() for parameter in model.parameters())
        shares = {key: round(size / count, 1) for key, size in sorted(training_bytes(model, optimizer).items())}
        print(f"{label:21} bytes for each parameter: {shares}")

# %% [markdown]
# ## What autograd saves
#
# Now the ramp. The gradient of `a * b` for `a` needs the values of `b`. So the multiplication **saves** `b` in the
# graph, and `b` stays in memory until `backward()` has used it. An addition saves nothing.
#
# You can watch this. Inside `with saved_tensors_hooks(pack, unpack):`, autograd calls `pack(tensor)` for each tensor
# that it saves, and keeps whatever `pack` returns. In the backward pass, it calls `unpack` on that to get the tensor
# back.
#
# **Predict:** the two networks below differ only in their activation function. Do they save the same?


# %%
def show_saved(activation):
    first, last, x = nn.Linear(3, 8), nn.Linear(8, 2), torch.ones(5, 3)
    saved = []

    def pack(tensor):
        saved.append(tensor.detach())
        return saved[-1]

    with saved_tensors_hooks(pack, lambda tensor: tensor):
        before = first(x)
        after = activation(before)
        last(after)
    known = {"x": x, "before": before, "after": after, "first.weight": first.weight, "last.weight": last.weight}
    names = {tensor.untyped_storage().data_ptr(): name for name, tensor in known.items()}
    print(f"{activation.__name__}:", sorted(names[tensor.untyped_storage().data_ptr()] for tensor in saved))


show_saved(F.relu)
show_saved(F.gelu)

# %% [markdown]
# GELU needs its input. ReLU needs only its output, which the next layer saves anyway: `after` is saved twice, and is in
# memory once. A saved weight costs nothing either, since the model holds it already. (`first.weight` is not saved,
# because only a gradient for `x` would need it.)
#
# Why does `pack` return `tensor.detach()`? We can find out with the `Meter` that made the first picture. `meter.now` is
# the bytes in the storages that were made inside its block and are still alive, and `meter.peak` is the most that there
# were. Below, we run a forward pass and drop its result.

# %%
x = torch.ones(1000, requires_grad=True)
for label, pack in [("tensor.detach()", lambda tensor: tensor.detach()), ("tensor", lambda tensor: tensor)]:
    with Meter() as meter, saved_tensors_hooks(pack, lambda tensor: tensor):
        x.relu()
    print(f"pack returns {label:16} {meter.now} bytes stay in memory")

# %% [markdown]
# An output points to its graph. If the graph also points to that output, each keeps the other alive. Python's garbage
# collector does not free this circle, so without a `backward()` the memory is lost. The graph also holds `pack`, so
# the same happens if `pack` adds the tensor to a list. A detached tensor has the same storage, and does not point to
# the graph.

# %% [markdown] exercise="saved_bytes" points=3 minutes=12 difficulty="medium" core=true
# Return the bytes that autograd saves in the forward pass `model(x)`, as a Python `int`.
#
# - Count each saved storage once, and in full, whatever its dtype. Count just what `pack` is given, also a tensor
#   with no axes. (`pack` is never given a Python number, such as the 2 in `x * 2`.)
# - Leave out the storages of the model's parameters and buffers. The storage of `x` counts if it is saved.
# - Run the model once, in the mode that it comes in, on `x` as it is. Do not change any `.grad` or `requires_grad`.
# - When your function has returned, no tensor of that pass stays in memory.
# - You may assume that autograd is on. During the pass, the model drops no part of its graph, and replaces no
#   parameter or buffer.
#
# An address tells storages apart only while they are alive. Once a storage is freed, a new one may get its address.
#
# Example: the ReLU network above saves `x` and `after`, so the result is `5 * 3 * 4 + 5 * 8 * 4 = 220`. With GELU it
# is 380.


# %% answer="saved_bytes"
def saved_bytes(model, x) -> int:
    ### BEGIN SOLUTION
    storages = {}

    def pack(tensor):
        storage = tensor.untyped_storage()
        storages[storage.data_ptr()] = storage  # This keeps it alive, so no other storage gets its address.
        return tensor.detach()

    with saved_tensors_hooks(pack, lambda tensor: tensor):
        model(x)
    own = {tensor.untyped_storage().data_ptr() for tensor in [*model.parameters(), *model.buffers()]}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in own)
    ### END SOLUTION


# %% [markdown]
# With your function we can ask what the ramp depends on. Each batch below has the same 512 tokens, as many short rows
# or as a few long ones.
#
# **Predict:** do they all save the same?

# %%
if solved("10_memory", "saved_bytes"):
    model = GPT(vocabulary=50, width=32, depth=2, heads=4, context=512)
    for rows in [32, 8, 2, 1]:
        ids = torch.ones(rows, 512 // rows, dtype=torch.long)
        print(f"{rows:2} rows of {512 // rows:3} tokens: {saved_bytes(model, ids) / 1e6:2.0f} MB")

# %% [markdown]
# Our attention saves a weight for each *pair* of tokens in a row. So for the same number of tokens, longer rows cost
# more.
#
# ## Checkpoints: compute it again
#
# An activation need not be kept, because it can be computed again. `checkpoint(function, *args, use_reentrant=False)`
# returns `function(*args)`, but keeps only `args` and none of the activations inside. When `backward()` gets there, it
# calls `function` a second time. This is **activation checkpointing**. It has nothing to do with the checkpoint files
# of lesson 3.
#
# **Predict:** we put checkpoints around a stack of 16 layers in three ways. Which has the lowest peak?


# %%
def run_stack(parts, x):
    for part in parts:
        x = checkpoint(part, x, use_reentrant=False)
    return x


stack = nn.Sequential(*(nn.Tanh() for _ in range(16)))
x = torch.ones(250_000, requires_grad=True)  # 1 MB, and so is each layer's output.
for label, forward in [
    ("no checkpoint", lambda: stack(x)),
    ("one around all 16", lambda: run_stack([stack], x)),
    ("one around each 4", lambda: run_stack([stack[:4], stack[4:8], stack[8:12], stack[12:]], x)),
    ("one around each layer", lambda: run_stack(stack, x)),
]:
    with Meter() as meter:
        loss = forward().sum()
        kept = meter.now
        loss.backward()
    print(f"{label:22} kept for backward: {kept / 1e6:2.0f} MB    peak: {meter.peak / 1e6:2.0f} MB")

# %% [markdown]
# One checkpoint around everything keeps only its input, `x`, which the meter leaves out. But it gains nothing: in the
# backward pass, all the activations come back at once. A checkpoint around each layer keeps every layer's input, which
# here is all that there was to keep. The peak is about **the inputs of all the groups, plus the activations of one
# group**. A block of our GPT has far more activations than input, so there small groups are best.
#
# The second call must compute just what the first one did. There are two traps, and neither gives an error.
#
# The first is `use_reentrant=True`, an older version that is still in much code. It sees only the arguments, and not
# the parameters inside the function. If no argument needs a gradient, as after a frozen embedding, then the checkpoint
# is left out of the graph:

# %%
for use_reentrant in [False, True]:
    layer, last = nn.Linear(2, 2), nn.Linear(2, 1)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        last(checkpoint(layer, torch.ones(2), use_reentrant=use_reentrant)).backward()
    print(f"use_reentrant={use_reentrant}: the layer has a gradient: {layer.weight.grad is not None}")
    for warning in warned:
        print("   UserWarning:", warning.message)

# %% [markdown]
# The second trap is Python's. A function that is made in a loop reads the loop's variable when it is *called*, as the
# hooks of lesson 5 did.
#
# **Predict:** the result below is `x * 2 * 5`. What is its gradient?

# %%
x = torch.tensor(1.0, requires_grad=True)
y = x
for factor in torch.tensor([2.0, 5.0]):
    y = checkpoint(lambda value: value * factor, y, use_reentrant=False)  # noqa: B023
y.backward()
print(f"result: {y.item():.0f}   gradient: {x.grad.item():.0f}")

# %% [markdown]
# In the backward pass the loop has ended, so both second calls used 5. Give such a value to `checkpoint` as an
# argument. The arguments need not be tensors.

# %% [markdown] exercise="run_checkpointed" points=3 minutes=12 difficulty="medium" core=true
# Our GPT runs `for block in blocks: x = block(x, allowed)`. Return the same result, with checkpoints. `blocks` is a
# list or an `nn.ModuleList` of one or more modules. The same module may be in it several times. No block writes into
# its input.
#
# - Take the blocks in order, in groups of `every`. The last group may be shorter. Each group, also the last, is one
#   checkpoint: only its input and `allowed` are kept, and the backward pass computes its activations again.
# - After `backward()`, `x` and the parameters have the same gradients as with the plain loop. The blocks may have
#   dropout, any parameters may be frozen, and `x` may need no gradient.
# - Leave `blocks` and `x` as they are, also `x.requires_grad`. No block has BatchNorm, whose statistics a second run
#   would update again.
#
# Example: with 5 blocks and `every=2`, the forward pass runs the blocks 0, 1, 2, 3, 4. Then `backward()` runs 4, then 2
# and 3, and then 0 and 1.


# %% answer="run_checkpointed"
def run_checkpointed(blocks, x, allowed, every) -> torch.Tensor:
    ### BEGIN SOLUTION
    def run_group(group, x):
        for block in group:
            x = block(x, allowed)
        return x

    for start in range(0, len(blocks), every):
        x = checkpoint(run_group, blocks[start : start + every], x, use_reentrant=False)
    return x
    ### END SOLUTION


# %% [markdown]
# ## The spike: a loss in chunks
#
# A language model's last layer, its *head*, turns a short vector for each token into a score for every word. With 8,192
# tokens in a batch and 128,000 words, those logits take 4.2 GB in float32. The loss and its gradient need several
# tensors of that size.
#
# But each token's loss needs only its own row of the logits. So we can take a *chunk* of the tokens at a time.
#
# **Predict:** the logits below take 8 MB. We split the tokens into 10 chunks. By how much does the peak fall?

# %%
head = nn.Linear(8, 2000)
features, targets = torch.ones(1000, 8, requires_grad=True), torch.ones(1000, dtype=torch.long)
for size in [1000, 100]:
    with Meter() as meter:
        chunks = zip(features.split(size), targets.split(size), strict=True)
        loss = sum(F.cross_entropy(head(rows), wanted, reduction="sum") for rows, wanted in chunks)
        kept = meter.now
        loss.backward()
    print(f"chunks of {size:4} tokens: kept for backward: {kept / 1e6:.0f} MB    peak: {meter.peak / 1e6:.0f} MB")

# %% [markdown]
# The peak falls, but not to a tenth. Each chunk saves its log-probabilities for the backward pass, and together those
# are as large as all the logits. Splitting frees nothing while the graph holds every piece. You have just seen how to
# stop that.
#
# Take care with the mean, too. As with the micro-batches of lesson 1, chunks have different numbers of real tokens. A
# chunk may have none:

# %%
logits, padding = torch.zeros(2, 5), torch.tensor([PAD, PAD])
for reduction in ["mean", "sum"]:
    loss = F.cross_entropy(logits, padding, ignore_index=PAD, reduction=reduction)
    print(f"the {reduction} of only padding:", loss.item())

# %% [markdown] exercise="chunked_loss" points=4 minutes=18 difficulty="hard" core=true
# `head` is an `nn.Linear`, with or without a bias. `features` has the shape (batch, length, width), and `targets` has
# the shape (batch, length). They are already lined up, so shift nothing. Return the same tensor as
#
# ```python
# F.cross_entropy(head(features).flatten(0, 1), targets.flatten(), ignore_index=PAD)
# ```
#
# - Compute the logits of at most `size` tokens at a time, and let them go before the next ones. That holds for the
#   backward pass too. `size` need not divide the number of tokens, and may be larger than it.
# - Any targets may be `PAD`, but at least one is not. The logits are float32 or float64. They may be in the
#   thousands, where `exp` overflows.
# - The caller may scale your result, and then calls `backward()`. Only that changes a `.grad`, and it gives the same
#   gradients as the formula does. `features` or `head` may need no gradient.
# - Leave `features` and `targets` unchanged. You may call `head`, or use its weight and bias yourself.
#
# Example: one chunk has three real tokens that each have the loss 1. Another has one real token with the loss 5, and
# two of padding. The result is `tensor(2.)`.


# %% answer="chunked_loss"
def chunked_loss(head, features, targets, size) -> torch.Tensor:
    ### BEGIN SOLUTION
    def summed(rows, wanted):
        return F.cross_entropy(head(rows), wanted, ignore_index=PAD, reduction="sum")

    total = 0
    for rows, wanted in zip(features.flatten(0, 1).split(size), targets.flatten().split(size), strict=True):
        total = total + checkpoint(summed, rows, wanted, use_reentrant=False)
    return total / (targets != PAD).sum()
    ### END SOLUTION


# %% [markdown]
# ## Your own backward pass
#
# A formula with several operations saves something for each of them. A subclass of `torch.autograd.Function` is *one*
# operation to autograd, and you decide what it saves.
#
# - `forward(ctx, ...)` computes the result. Autograd records nothing inside it. `ctx` is an object that carries things
#   over to `backward`.
# - `backward(ctx, grad_output)` gets the gradient of the loss for the result. It returns the gradient of the loss for
#   each argument of `forward`, in order, or `None` for an argument that needs none. By the chain rule, that is
#   `grad_output` times the derivative. Never write into `grad_output`: autograd may give the same tensor to another
#   branch of the graph.
#
# You call it with `.apply(...)`. Here is $a x^3$:


# %%
class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, a):
        ctx.save_for_backward(x, a)
        return a * x * x * x

    @staticmethod
    def backward(ctx, grad_output):
        x, a = ctx.saved_tensors
        return grad_output * 3 * a * x * x, (grad_output * x * x * x).sum_to_size(a.shape)


x, a = torch.ones(250, 1000, requires_grad=True), torch.ones(1000, requires_grad=True)
for label, cube in [("a * x * x * x", lambda: a * x * x * x), ("Cube.apply(x, a)", lambda: Cube.apply(x, a))]:
    with Meter() as meter:
        loss = cube().sum()
    print(f"{label:17} keeps {meter.now / 1e6:.0f} MB besides its inputs")

# %% [markdown]
# `a` was broadcast: each of its values was used in 250 rows. So its gradient is the **sum** over those rows, which
# `sum_to_size` computes for any broadcast. If you return a gradient that still has the broadcast shape, autograd takes
# this sum for you.
#
# Autograd does not test your formula. `gradcheck` does: it moves each input a little, and compares the change in the
# result with what `backward` says. It needs float64. Below, `Careless` forgets to multiply by `grad_output`.
#
# **Predict:** does a test with `.sum().backward()` notice?


# %%
class Careless(Cube):
    @staticmethod
    def backward(ctx, grad_output):
        return Cube.backward(ctx, torch.ones_like(grad_output))


x = torch.tensor([1.0, 2.0], dtype=torch.float64, requires_grad=True)
a = torch.tensor(1.0, dtype=torch.float64, requires_grad=True)
for function in [Cube, Careless]:
    x.grad = None
    function.apply(x, a).sum().backward()
    print(f"{function.__name__}: the gradient of the sum is", x.grad.tolist())
    try:
        print("   gradcheck:", torch.autograd.gradcheck(function.apply, (x, a)))
    except RuntimeError as error:
        print("   GradcheckError:", str(error).splitlines()[0])

# %% [markdown]
# After a plain sum, `grad_output` is all ones, so that test cannot see the fault.
#
# Why `save_for_backward`, when `ctx.x = x` is shorter? Below, we look at the memory after `backward()`, while `loss` is
# still there. Then we change `x` in place between the two passes. The right gradient is 3.


# %%
class OnCtx(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, a):
        ctx.x, ctx.a = x, a
        return a * x * x * x

    @staticmethod
    def backward(ctx, grad_output):
        return grad_output * 3 * ctx.a * ctx.x * ctx.x, None


start, a = torch.tensor(1.0, requires_grad=True), torch.tensor(1.0)
for function in [Cube, OnCtx]:
    with Meter() as meter:
        loss = function.apply(start.repeat(250_000), a).sum()
        loss.backward()
    print(f"{function.__name__}: {meter.now / 1e6:.0f} MB stay after backward()")

    x = start.clone()
    loss = function.apply(x, a)
    x += 1
    try:
        print("   no error, and the gradient is", torch.autograd.grad(loss, start)[0].item())
    except RuntimeError as error:
        print("   RuntimeError:", str(error).partition(":")[0])

# %% [markdown]
# Autograd frees a saved tensor once it is used, and notices if it was changed. It does neither for an attribute of
# `ctx`. Use attributes for numbers, shapes and other small things.

# %% [markdown] exercise="swish" points=3 minutes=15 difficulty="medium" core=true
# *Swish* is the activation function `x * torch.sigmoid(beta * x)`, where `beta` can be learned. Written like that, it
# keeps the sigmoid for the backward pass, which is as large as `x`. Complete the `Function` that does without it.
#
# - `x` and `beta` are tensors of one dtype, float32 or float64. `beta` has any shape that broadcasts to that of `x`.
# - Give the right gradients for both. Either may need none. Second derivatives are not checked.
# - Keep no more than `x` and `beta` for the backward pass, with no copies. Keep them with `save_for_backward`.
# - `x` goes from -200 to 200, and `beta` from -10 to 10. The gradients are finite everywhere, also at 0, and as
#   accurate as autograd's.
# - Do not write into `x`, `beta` or `grad_output`.
#
# With $s = \mathrm{sigmoid}(z)$, the derivative of $s$ for $z$ is $s(1 - s)$.
#
# Example: at `x = 2` and `beta = 0`, the result is 1. The gradient is 0.5 for `x`, and 1 for `beta`. Try
# `torch.autograd.gradcheck` on your function before you run the test.


# %% answer="swish"
class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, beta):
        ### BEGIN SOLUTION
        ctx.save_for_backward(x, beta)
        return x * torch.sigmoid(beta * x)
        ### END SOLUTION

    @staticmethod
    def backward(ctx, grad_output):
        ### BEGIN SOLUTION
        x, beta = ctx.saved_tensors
        gate = torch.sigmoid(beta * x)
        inner = grad_output * x * gate * (1 - gate)  # The gradient for `beta * x`.
        return grad_output * gate + inner * beta, (inner * x).sum_to_size(beta.shape)
        ### END SOLUTION


def swish(x, beta) -> torch.Tensor:
    return Swish.apply(x, beta)


# %% [markdown]
# ### A gradient that is wrong on purpose
#
# To *quantise* a weight is to round it to one of a few levels, so that a few bits can store it. We would like to train
# with the rounded weights, so that the model gets used to them. But rounding is a staircase, and its slope is 0.
#
# The **straight-through estimator** rounds in the forward pass, and acts in the backward pass as if it had not. Below,
# `w` starts at 0, and its rounded value should get to 3.

# %%
plt.figure(figsize=(7, 2.8))
for label, rounded, style in [
    ("w.round()", lambda w: w.round(), "--"),
    ("w + (w.round() - w).detach()", lambda w: w + (w.round() - w).detach(), "-"),
]:
    w = torch.tensor(0.0, requires_grad=True)
    optimizer, path = torch.optim.SGD([w], lr=0.04), []
    for _ in range(30):
        optimizer.zero_grad()
        path.append(w.round().item())
        (rounded(w) - 3).square().backward()
        optimizer.step()
    plt.plot(path, style, drawstyle="steps-post", label=label)
plt.xlabel("step")
plt.ylabel("rounded weight")
plt.legend()
plt.show()

# %% [markdown]
# A real quantiser also has a highest and a lowest level. It is usual to stop the gradient beyond them, or a weight
# could be pushed further and further with no effect. So the backward pass must know *where* the input was in range, but
# not its values.
#
# Take care with the formula above when `w` is far beyond the last level. In float32, `w + (1 - w)` is 0 for `w = 1e9`,
# because the 1 is lost in the subtraction.
#
# Also think of what each operation saves. `clamp` saves its whole input. `torch.where` and `masked_fill` save only
# their mask.

# %% [markdown] exercise="quantise" points=3 minutes=10 difficulty="medium" core=false
# Clamp `x` to the range from `-limit` to `limit`, and round it to the nearest multiple of `step`. A tie may go either
# way. `x` is a tensor of any shape, in float32 or float64. Its values are finite, but may be very large. `step` and
# `limit` are positive Python floats. `limit` is a multiple of `step`, as nearly as floats allow: 0.3 and 0.1 are such a
# pair, although `0.3 / 0.1` is a little below 3. `limit` is at most 50,000 steps.
#
# - The result has the shape and the dtype of `x`, and is right up to the rounding errors of that dtype. Leave `x`
#   unchanged. It may need no gradient.
# - Where `x.abs() <= limit`, the gradient passes through unchanged. Elsewhere it is 0. This holds exactly as PyTorch
#   compares them, also for a value at the limit or next to it.
# - Keep at most **one byte** for each value of `x` for the backward pass. `x` itself is too large. A `torch.bool`
#   takes one byte.
# - The backward pass frees what you kept, even if the result is still in use.
# - You do not need a `Function`, but you may write one in the same cell. It must not write into `grad_output`.
#
# Example: with `step=0.5` and `limit=1.0`, `[0.3, -1.0, 1.1]` gives `[0.5, -1.0, 1.0]`. The gradient of the sum is
# `[1., 1., 0.]`.


# %% answer="quantise"
def quantise(x, step, limit) -> torch.Tensor:
    ### BEGIN SOLUTION
    values = x.detach()
    rounded = (values.clamp(-limit, limit) / step).round() * step
    # `x - values` is 0, and has the gradient 1. `where` saves only its condition.
    return rounded + torch.where(values.abs() <= limit, x - values, 0)
    ### END SOLUTION


# %% [markdown]
# ### A checkpoint by hand
#
# A checkpoint can be a `Function` too. Its `forward` runs a block, and saves only the input. Its `backward` runs the
# block again, this time with a graph, and sends `grad_output` back through that graph. Autograd is off inside
# `backward` as well, so this needs `with torch.enable_grad():`.
#
# Run the block on `x.detach().requires_grad_()`. The saved `x` still points to the graph that made it, and the gradient
# could go on into that graph. If the same block made `x`, its parameters can get wrong gradients, with no error.
#
# You may run a backward pass inside your `backward`. `torch.autograd.grad(output, inputs, grad_output)` returns a
# gradient for each of the `inputs`, and changes no `.grad`. All the inputs must require a gradient. An unused one is an
# error, unless you pass `allow_unused=True`:

# %%
used, unused = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
grad_output = torch.tensor([1.0, 10.0])
print(torch.autograd.grad(3 * used, [used, unused], grad_output, allow_unused=True))

# %% [markdown]
# The result is a tuple. To return `None` and then all its entries, however many, write `return None, *gradients`.
#
# With dropout, a second run is a different function. To repeat the first one, put the random generator back to
# where it was. The set-up cell has two helpers that do this on any device.

# %%
torch.manual_seed(0)
ones = torch.ones(1000)
state = random_state(ones.device)
first = F.dropout(ones)
print("the next call drops the same values:", torch.equal(F.dropout(ones), first))
set_random_state(state, ones.device)
print("after set_random_state, it does:    ", torch.equal(F.dropout(ones), first))

# %% [markdown]
# That has a side effect. If `backward()` leaves the generator in the past, the next training step draws numbers that
# have been used before.
#
# You have also met the other difficulty, in `use_reentrant=True`: autograd calls your `backward` only if some tensor
# that was given to `apply` needs a gradient. You may give `apply` a tensor that `forward` never reads, such as a
# parameter of the block. Autograd adds the gradient that `backward` returns for it to its `.grad`.

# %% [markdown] exercise="recompute" points=4 minutes=25 difficulty="hard" core=false
# Return `block(x)` as a checkpoint would, without `torch.utils.checkpoint`. `block` is a module that takes one
# floating-point tensor, and computes another from it. It does not write into its input, and has no layer that changes
# its own state, such as BatchNorm. It uses no other tensor that needs a gradient than its input and its parameters,
# and none of them has a hook. Until `backward()` has run, the caller does not change `x`, the result, the block or its
# mode.
#
# Only `recompute` is checked, so you may change the `Function` or do without it. Its `more` is for any further tensors
# that you want to give to `apply`.
#
# - Keep none of the block's inner activations between the forward and the backward pass. You may keep `x`, and need
#   not free it.
# - After `backward()`, every `.grad` is as it would be with `block(x)`, also if `x` needs no gradient. So gradients add
#   up, and a frozen or unused parameter keeps `None`. The check does not call `torch.autograd.grad` on your result.
# - The block may have dropout. After each pass, the random generator is where it would be with `block(x)`.
# - There may be several calls before one `backward()`, with the same block or with others.
# - Leave `x` as it is, with its `requires_grad`.
#
# Example: from the same seed, `recompute(block, recompute(block, x)).sum().backward()` gives the same gradients as
# `block(block(x)).sum().backward()`.


# %% answer="recompute"
class Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, block, x, *more):
        ### BEGIN SOLUTION
        ctx.block, ctx.state = block, random_state(x.device)
        ctx.save_for_backward(x, *more)
        return block(x)
        ### END SOLUTION

    @staticmethod
    def backward(ctx, grad_output):
        ### BEGIN SOLUTION
        x, *trained = ctx.saved_tensors
        x = x.detach().requires_grad_()
        now = random_state(x.device)
        set_random_state(ctx.state, x.device)
        with torch.enable_grad():
            output = ctx.block(x)
        set_random_state(now, x.device)
        return None, *torch.autograd.grad(output, [x, *trained], grad_output, allow_unused=True)
        ### END SOLUTION


def recompute(block, x) -> torch.Tensor:
    ### BEGIN SOLUTION
    return Recompute.apply(block, x, *(parameter for parameter in block.parameters() if parameter.requires_grad))
    ### END SOLUTION


# %% [markdown]
# ## A graph that never ends
#
# A *recurrent* network reads a sequence one position at a time, and carries a **state** from each to the next. Its
# graph grows with the sequence. So a long sequence is cut into windows, with one update for each. The state goes on
# from window to window, so that the model can remember. But the state also points to the graph that made it:

# %%
rnn, state = nn.GRU(1, 4, batch_first=True), None
try:
    for piece in torch.ones(1, 20, 1).split(10, dim=1):
        output, state = rnn(piece, state)
        output.sum().backward()
except RuntimeError as error:
    print("RuntimeError:", str(error).partition(" (")[0])

# %% [markdown]
# The full message suggests `retain_graph=True`. Here that is bad advice. We try it, and we try `state.detach()`, which
# keeps the values and drops their past.

# %%
plt.figure(figsize=(7, 2.8))
for label, retain, style in [("retain_graph=True", True, "--"), ("state.detach()", False, "-")]:
    state, sizes = None, []
    with Meter() as meter:
        for piece in torch.ones(64, 32, 1).split(4, dim=1):
            output, state = rnn(piece, state)
            output.sum().backward(retain_graph=retain)
            state = state if retain else state.detach()
            sizes.append(meter.now / 1e3)
    plt.plot(range(1, 9), sizes, style, marker="o", label=label)
plt.xlabel("window")
plt.ylabel("kB after backward()")
plt.legend()
plt.show()

# %% [markdown]
# With `retain_graph=True`, every window stays in memory, and each `backward()` goes back to the start. To cut the graph
# at each window is called **truncated backpropagation through time**. Unlike a checkpoint, it changes the gradient: a
# loss can no longer teach the model what it should have remembered in an earlier window.

# %% [markdown] exercise="train_truncated" points=3 minutes=12 difficulty="medium" core=false
# Train a recurrent model on one batch of long sequences. `x` and `y` have the shape (batch, length, ...), and any
# dtype. Cut both along the length into windows of `window` positions. The last may be shorter.
#
# - For each window, in order, call `output, state = model(x_window, state)` once. Then make one update with
#   `optimizer`, from `loss_fn(output, y_window)` alone.
# - The first window gets the state `None`. Each later one gets the values of the state that the window before it
#   returned, but no gradient flows back into that window.
# - The state is one tensor, as in `nn.GRU`, or a tuple of two tensors, as in `nn.LSTM`. Each holds floats, may
#   have any shape, and shares no memory with a parameter.
# - `optimizer` holds the model's parameters, and its `step()` needs no arguments. It may have weight decay.
# - The model may come with old gradients, which must not count. An update must not move a parameter that is frozen, or
#   that its window does not use. Each window uses at least one that trains.
# - Leave `x` and `y` unchanged. The model comes in training mode, and stays in it. At the end, `.grad` may hold
#   anything.
# - Return a list with each window's loss, as Python `float`s.
#
# Example: a length of 10 and `window=4` give three updates, from the positions 0 to 3, 4 to 7, and 8 to 9.


# %% answer="train_truncated"
def train_truncated(model, optimizer, loss_fn, x, y, window) -> list[float]:
    ### BEGIN SOLUTION
    state, losses = None, []
    for x_window, y_window in zip(x.split(window, dim=1), y.split(window, dim=1), strict=True):
        output, state = model(x_window, state)
        loss = loss_fn(output, y_window)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        state = state.detach() if torch.is_tensor(state) else tuple(part.detach() for part in state)
        losses.append(loss.item())
    return losses
    ### END SOLUTION


# %% [markdown]
# ## A gradient for each sample
#
# Sometimes you want to spend memory. `backward()` gives one gradient for the whole batch. To find the samples that pull
# hardest on the weights, or to clip each sample's gradient for privacy, you need one for each sample. That takes the
# bytes of the gradients once for every sample.
#
# `torch.func` does it with no loop. It works on functions, and never writes to `.grad`:
#
# | Call | Gives |
# |---|---|
# | `grad(f)` | a function that returns the gradient of `f` for its first argument, which may be a dict of tensors |
# | `vmap(f, in_dims)` | a function that runs `f` on each row of its arguments, all at once |
# | `functional_call(model, tensors, (x,))` | `model(x)`, with the dict `tensors` in place of those parameters |
#
# `in_dims` has a 0 for each argument that is split into rows, and `None` for one that all the rows share.
#
# **Predict:** which shape does `row` have inside the function?


# %%
def squared_output(weights, row):
    print("called with a row of shape", tuple(row.shape))
    return functional_call(layer, weights, (row,)).square().sum()


layer = nn.Linear(2, 1, bias=False)
rows = torch.tensor([[1.0, 0.0], [0.0, 2.0], [1.0, 1.0]])
print(vmap(grad(squared_output), in_dims=(None, 0))({"weight": torch.ones(1, 2)}, rows)["weight"].tolist())

# %% [markdown]
# The function is called once, and sees one sample **with no batch axis**. A Linear layer accepts that. Many models and
# losses do not, and some take another axis for the batch and give no error.
#
# `grad` does not switch autograd off. If you give it a model's own parameters, its results can require a gradient, and
# hold a graph. Detached parameters avoid that.
#
# These tools do not work on every model. `vmap` fails on `nn.GRU`. And do not use `functional_call` on a model that
# holds the same layer twice: after the call, that layer can still have your tensors in place of its parameters.

# %% [markdown] exercise="per_sample_gradients" points=3 minutes=15 difficulty="medium" core=false
# `x` and `y` hold N samples, in any dtype, and need no gradient. The loss of sample `i` is
# `loss_fn(model(x[i : i + 1]), y[i : i + 1])`, a tensor of the shape `()`. Return a dict that has the gradients of
# these N losses.
#
# - Its keys are the names in `model.named_parameters()` of the parameters that require a gradient. There is at
#   least one.
# - Each value has the shape `(N, *parameter.shape)`, and its row `i` is the gradient for sample `i`. An unused
#   parameter gets zeros. The values do not require a gradient themselves.
# - The model's `forward` runs only once, not once for each sample.
# - The model comes in evaluation mode, and may have buffers. Leave it unchanged, with every `.grad`.
# - The model's output for one sample does not depend on the other samples of a batch.
# - Two layers may share a weight. No layer is registered twice, and `vmap` can run them all, and `loss_fn`.
#
# Example: a model with one weight of 1, `x = [[1.], [2.]]`, `y = [[0.], [0.]]` and `F.mse_loss` give
# `{"weight": [[[2.]], [[8.]]]}`.


# %% answer="per_sample_gradients"
def per_sample_gradients(model, loss_fn, x, y) -> dict[str, torch.Tensor]:
    ### BEGIN SOLUTION
    def loss_of(weights, sample, target):
        return loss_fn(functional_call(model, weights, (sample[None],)), target[None])

    trained = {name: weight.detach() for name, weight in model.named_parameters() if weight.requires_grad}
    return vmap(grad(loss_of), in_dims=(None, 0, 0))(trained, x, y)
    ### END SOLUTION


# %% [markdown]
# Below, a line already fits 20 points well, but one label has the wrong sign. The batch's gradient cannot say which.

# %%
if solved("10_memory", "per_sample_gradients"):
    line, x = nn.Linear(1, 1).eval(), torch.linspace(-1, 1, 20)[:, None]
    line.load_state_dict({"weight": torch.tensor([[2.7]]), "bias": torch.tensor([0.1])})
    y = 3 * x
    y[15] *= -1
    gradients = per_sample_gradients(line, F.mse_loss, x, y)
    plt.figure(figsize=(7, 2.5))
    plt.bar(range(20), torch.cat([rows.flatten(1) for rows in gradients.values()], dim=1).norm(dim=1).tolist())
    plt.xticks(range(20))
    plt.xlabel("sample")
    plt.ylabel("norm of its gradient")
    plt.show()

# %% [markdown]
# ## Your functions on the GPT
#
# Back to the model of the first picture. We measure one step in four ways: plain, with each of your two functions, and
# with both.
#
# **Predict:** which of the two lowers the peak more? What do they cost in time?

# %%
if solved("10_memory", "run_checkpointed", "chunked_loss"):

    def lean_loss(model, ids, checkpoints=True, chunks=True):
        if checkpoints:
            features = model.norm(run_checkpointed(model.blocks, *model.embed(ids[:, :-1]), 1))
        else:
            features = model.features(ids[:, :-1])
        targets = ids[:, 1:]
        if chunks:
            return chunked_loss(model.head, features, targets, targets.numel() // 8)
        return F.cross_entropy(model.head(features).flatten(0, 1), targets.flatten(), ignore_index=PAD)

    ways = {
        "plain": lambda: next_token_loss(big, big_batch),
        "run_checkpointed": lambda: lean_loss(big, big_batch, chunks=False),
        "chunked_loss": lambda: lean_loss(big, big_batch, checkpoints=False),
        "both": lambda: lean_loss(big, big_batch),
    }
    timelines = {name: bytes_along(big, big_optimizer, way) for name, way in ways.items()}
    plot_ways(timelines, {name: seconds_for(way, run_device) for name, way in ways.items()})

# %% [markdown]
# Each function alone leaves the other's part of the peak. Together they turn the mountain into a row of teeth: one for
# each chunk, and one for each block. The titles also give the time. Most of the forward pass now runs twice, and
# what that costs depends on the machine, so measure it on yours.
#
# Is it still the same training? We train a GPT on the stories twice from one seed, with dropout on.

# %%
if solved("10_memory", "run_checkpointed", "chunked_loss"):
    plt.figure(figsize=(8, 3.5))
    for label, loss_fn, style in [("plain", next_token_loss, "-"), ("with your functions", lean_loss, ":")]:
        torch.manual_seed(0)
        model = GPT(len(WORDS), width=48, depth=2).to(run_device)
        optimizer, losses = torch.optim.AdamW(model.parameters(), lr=0.01), []
        for ids in story_batches(80, 8, run_device):
            optimizer.zero_grad()
            loss = loss_fn(model, ids)
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        plt.plot(torch.stack(losses).tolist(), style, linewidth=2.5, label=label)
    plt.title(textwrap.fill(f"It writes: {tell(model.eval())}", 95), loc="left", fontsize=10)
    plt.xlabel("step")
    plt.ylabel("training loss")
    plt.legend()
    plt.show()

# %% [markdown]
# The curves lie on top of each other. Only the rounding differs, because the chunks add up their losses in another
# order.
#
# The `Meter` counts tensors. It does not see scratch space inside an operation, or freed memory that PyTorch keeps for
# later. On a CUDA GPU, `torch.cuda.max_memory_allocated()` gives the peak of what PyTorch had in use, and
# `torch.cuda.memory_reserved()` also counts what it keeps.
#
# ### Written question
#
# A colleague's model has 1 billion parameters, and trains with AdamW in float32. It runs out of memory on a GPU with
# 12 GB. They plan to put a checkpoint around every block, and to use a batch of one short row. Will it fit? Say which
# memory these two changes reduce, and name one change that would help. Three or four sentences are enough. (2 points,
# marked by a person. Double-click the cell below to write in it.)

# %% [markdown] question="will_it_fit"
# No. The weights take 4 GB, the gradients 4 GB and AdamW's state 8 GB, which is 16 GB before any activation.
# Checkpoints and a smaller batch reduce only the activations. It would help to freeze most of the parameters, because a
# frozen one has no gradient and no optimizer state, or to use an optimizer with less state, such as plain SGD.

# %% [markdown]
# ## Your score

# %% scoreboard=true

# %% [markdown]
# ## Recap
#
# - Memory belongs to storages. Count each one once. A small view keeps its whole storage alive.
# - Weights, gradients and optimizer state grow with the model. Activations also grow with the batch, and are often the
#   larger part.
# - A checkpoint keeps its input and computes the rest again. Pass `use_reentrant=False`, and make sure that the second
#   call computes the same as the first.
# - Chunks help most when the graph does not keep them. Add up the sums, and divide once by the number of real tokens.
# - In a `Function`, keep tensors with `save_for_backward`, multiply by `grad_output`, and test with `gradcheck`.
# - A tensor that you carry into the next step carries its graph. Detach it.
#
# In the PyTorch documentation:
# [torch.utils.checkpoint](https://docs.pytorch.org/docs/stable/checkpoint.html),
# [Extending PyTorch](https://docs.pytorch.org/docs/stable/notes/extending.html),
# [Autograd mechanics](https://docs.pytorch.org/docs/stable/notes/autograd.html),
# [torch.func](https://docs.pytorch.org/docs/stable/func.html) and
# [Understanding CUDA memory usage](https://docs.pytorch.org/docs/stable/torch_cuda_memory.html).

# %% [markdown] tags=["navigation"]
# **Next:** [11. Data, compiling and several processes](../11_scale/11_scale.ipynb) ·
# [Contents and your progress](../contents.ipynb)
