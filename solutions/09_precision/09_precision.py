# %% [markdown]
# # 9. Devices and mixed precision
#
# How to move a model and its data to a GPU, how to train with 16-bit numbers without losing the updates, and how to
# measure whether it is faster.
#
# You need no GPU. Every exercise is checked on the CPU, and the cells that measure time use a GPU if you have one.
# Where you see **Predict**, decide on your answer before you run the next cell. Do the core exercises first.

# %% setup=true
import math
import statistics
import time

import torch
import torch.nn.functional as F
from torch import nn

# %%
import inspect
import warnings

import matplotlib.pyplot as plt
from IPython.display import Markdown

from autograder.display.figures.precision import plot_bits, plot_queue, plot_runs, plot_scaling, plot_times
from autograder.lessons import gpt
from autograder.lessons.gpt import GPT, next_token_loss
from autograder.lessons.stories import WORDS, as_text, stories, story_batches, tell
from autograder.notebook import solved, training_device

# %% [markdown]
# ## Half the bits, and the learning stalls
#
# Lessons 9 to 11 train a small **GPT**: a model that reads a text and predicts each next *token*. Here a token is a
# word, and the model gets it as a whole number, its *id*. The texts are short stories that a program writes.

# %%
for ids in stories(3, seed=1):
    print(as_text(ids))
print("\nThe last one starts with the ids", ids[:6].tolist(), "and there are", len(WORDS), "different tokens.")

# %% [markdown]
# A number in PyTorch usually has 32 bits. The dtype **bfloat16** has 16, so it needs half the memory. It takes one call
# to convert a model. We train the same model in both dtypes, with a small learning rate, as is usual in fine-tuning.


# %%
def small_gpt(dtype=torch.float32, device="cpu"):
    torch.manual_seed(0)
    return GPT(len(WORDS), depth=1, dropout=0.0).to(device, dtype)


def train_in(dtype):
    model = small_gpt(dtype)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
    losses, moved = [], []
    for ids in story_batches(250, size=4):
        before = nn.utils.parameters_to_vector(model.parameters())
        optimizer.zero_grad()
        loss = next_token_loss(model, ids)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        moved.append(100 * (nn.utils.parameters_to_vector(model.parameters()) != before).float().mean().item())
    return losses, moved


plot_runs({"float32": train_in(torch.float32), "bfloat16": train_in(torch.bfloat16)})

# %% [markdown]
# There is no error and no NaN. But in bfloat16 the loss falls far more slowly, and the right plot shows why: most of
# the weights do not move at all.
#
# ## What 16 bits can hold
#
# A floating-point number has a sign, an *exponent* and a *fraction*. The exponent sets the **range**: how large and how
# small the number can be. The fraction sets the **precision**: how many digits it has. The two 16-bit dtypes divide
# their bits in different ways.

# %%
plot_bits()

# %% [markdown]
# **Predict:** a weight is 1, and we add an update of 0.001 to it, 1000 times. Where does it end in each dtype?

# %%
for dtype in [torch.float32, torch.float16, torch.bfloat16]:
    w = torch.tensor(1.0, dtype=dtype)
    for _ in range(1000):
        w += 0.001
    print(f"{dtype!s:15} the next number after 1 is {1 + torch.finfo(dtype).eps:.7f}, and w = {w.item():.2f}")

# %% [markdown]
# Every result is rounded to the nearest number that the dtype has. In bfloat16 the nearest number to 1.001 is 1, so the
# update is lost, every time. The gaps grow with the size of the number. An update below about 1/500 of its weight is
# always lost. Adam's updates above were about 0.0001, so only the weights close to 0 could move.
#
# The cure is **mixed precision**: compute in 16 bits, but keep the weights in 32. We come to it after the basics of
# moving and converting.
#
# ## The model
#
# This is all of the GPT. You need not follow every line now. Note three things:
#
# - It gets ids of shape (batch, length). Short stories are filled up with the id `PAD`, which is called *padding*.
# - In `Attention`, each token gives a *score* to every token. A mask of bools, `allowed`, hides the later tokens and
#   the padding: their scores become minus infinity, so `softmax` gives them a weight of 0.
# - It never names a device. `embed` makes a new tensor, and takes the device for it from `ids`.

# %%
Markdown(f"```python\n{inspect.getsource(gpt)}```")

# %% [markdown]
# ## `.to` does two different things
#
# A tensor lives on a **device**: `"cpu"`, `"cuda"` (an NVIDIA GPU) or `"mps"` (an Apple GPU). The tensors of one
# operation must be on the same device, or you get the error `Expected all tensors to be on the same device`.
# `.to(device, dtype)` moves and converts. To try it without a GPU we use `"meta"`, a device that keeps the shape and
# the dtype of a tensor, but no values.
#
# **Predict:** we make the same call on a layer and on a tensor. Where is each of them afterwards?

# %%
layer, x = nn.Linear(2, 2), torch.ones(2)
layer.to("meta", torch.bfloat16)
x.to("meta", torch.bfloat16)
print("the layer: ", layer.weight.device, layer.weight.dtype)
print("the tensor:", x.device, x.dtype)

# %% [markdown]
# A module changes itself. A tensor does not: its `.to` returns the result, so you must write `x = x.to(...)`.
#
# There is a second difference. A module converts only its floating-point tensors. A tensor converts whatever it holds,
# even token ids. The model refuses those, and it is too late to convert them back:

# %%
ids = torch.tensor([[7, 257, 1001, 50257]]).to(torch.bfloat16)
try:
    small_gpt(torch.bfloat16)(ids)
except RuntimeError as error:
    print("RuntimeError:", error)
print("converted back:", ids.long().tolist())

# %% [markdown] exercise="move_batch" points=2 minutes=10 difficulty="easy" core=true
# A real batch is often more than one tensor. `batch` is a tensor, or a plain `dict`, `list` or `tuple`. These may be
# empty, and may hold each other to any depth. Return a batch with the same structure and the same container types.
#
# - Every tensor is on `device`, which is a `torch.device`. It may be `"meta"`.
# - Every floating-point tensor, of 16, 32 or 64 bits, has `dtype`. Integers and bools keep their dtype and values.
# - The only other values are strings, numbers and `None`. They stay as they are.
# - Leave `batch` itself unchanged. The result may share a tensor with it that needed no change.
#
# Example: `{"ids": int64 tensor, "extra": [float32 tensor, "fox"]}` with `dtype=torch.bfloat16` gives
# `{"ids": int64 tensor, "extra": [bfloat16 tensor, "fox"]}`, with both tensors on `device`.


# %% answer="move_batch"
def move_batch(batch, device, dtype):
    ### BEGIN SOLUTION
    if isinstance(batch, torch.Tensor):
        return batch.to(device, dtype if batch.is_floating_point() else batch.dtype)
    if isinstance(batch, dict):
        return {key: move_batch(value, device, dtype) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        return type(batch)(move_batch(item, device, dtype) for item in batch)
    return batch
    ### END SOLUTION


# %% [markdown]
# ## What moves with a model
#
# Models often hold fixed tensors, such as a mask or a table of constants. Lesson 2 registered one as a *buffer*: a
# tensor that belongs to the module, but is not trained.
#
# **Predict:** which of these four tensors change their device? Which change their dtype? Which are saved?

# %%
module = nn.Module()
module.attribute = torch.ones(2)
module.register_buffer("table", torch.ones(2))
module.register_buffer("mask", torch.ones(2, dtype=torch.bool))
module.register_buffer("constant", torch.ones(2), persistent=False)

module.to("meta", torch.bfloat16)
for name in ["attribute", "table", "mask", "constant"]:
    tensor = getattr(module, name)
    print(f"{name:10} {tensor.device!s:5} {tensor.dtype!s:15} in state_dict: {name in module.state_dict()}")

# %% [markdown]
# A plain attribute stays behind. On a laptop you do not notice, because everything is on the CPU. `persistent=False`
# makes a buffer that moves but is not saved, which suits a table that `__init__` can always compute again.
#
# A tensor that `forward` makes has the same problem. `torch.ones` and `torch.arange` use the CPU, and `torch.ones` uses
# float32, unless you say otherwise. So take the device from an input. Take its dtype too, but not for positions:

# %%
x = torch.ones(4, dtype=torch.bfloat16)
print("x + torch.ones(4) is", (x + torch.ones(4)).dtype)
print("x + x.new_ones(4) is", (x + x.new_ones(4)).dtype)
print("the positions 254 to 261 in bfloat16:", torch.arange(254, 262).to(x.dtype).int().tolist())

# %% [markdown]
# One float32 tensor silently turns the result into float32. And above 256, bfloat16 gives neighbours the same position.
# Count and subtract positions as integers, and convert afterwards.

# %% [markdown] exercise="DistanceBias" points=3 minutes=15 difficulty="medium" core=true
# Some GPTs tell attention about positions by lowering the scores of distant tokens. Write a module for that. Attention
# has several *heads*, here from 1 to 32, which each have their own scores.
#
# - `DistanceBias(heads)` has an attribute `slopes`: a float32 tensor of shape (heads,) with 1/2, 1/4, 1/8 and so on.
#   It follows the module through `.to(...)`. The module has no parameters, and its `state_dict()` is empty.
# - `forward` gets finite `scores` of shape (batch, heads, length, length), with the module's device and dtype:
#   float32, float16 or bfloat16. In float16 they lie between −60000 and 60000. The length may be anything from 1 to
#   300, and another in each call. The module may be moved between calls.
# - At `[b, h, i, j]` the result is `scores[b, h, i, j] - slopes[h] * (i - j)` if `j <= i`, and minus infinity
#   otherwise. It has the device and the dtype of `scores`.
# - Compute `i - j` exactly. Once the module has been in 16 bits, that difference, the slopes and each later step may be
#   rounded to 16 bits. A tiny slope may then be 0.
# - Leave `scores` unchanged, and let gradients flow back to it from the places with `j <= i`.
#
# Example: with one head, 3×3 scores of 0 give the rows `[0, -inf, -inf]`, `[-0.5, 0, -inf]` and `[-1, -0.5, 0]`.


# %% answer="DistanceBias"
class DistanceBias(nn.Module):
    def __init__(self, heads):
        ### BEGIN SOLUTION
        super().__init__()
        self.register_buffer("slopes", 0.5 ** torch.arange(1, heads + 1), persistent=False)
        ### END SOLUTION

    def forward(self, scores):
        ### BEGIN SOLUTION
        place = torch.arange(scores.shape[-1], device=scores.device)
        distance = place[:, None] - place
        return (scores - self.slopes[:, None, None] * distance).masked_fill(distance < 0, -math.inf)
        ### END SOLUTION


# %% [markdown]
# ## `autocast` chooses a dtype for each operation
#
# With `torch.autocast` you do not convert the model. Inside its block, PyTorch converts the inputs of each operation as
# it runs. Matrix products, which are most of the work, run in 16 bits. Operations that need more digits, such as the
# usual losses, run in float32.
#
# **Predict:** which of these six tensors are bfloat16?

# %%
model, ids = small_gpt(), story_batches(1, size=4)[0]
with torch.autocast("cpu", dtype=torch.bfloat16):
    embedded, logits, loss = model.tokens(ids), model(ids), next_token_loss(model, ids)
loss.backward()
loss_outside = F.cross_entropy(logits[0, :-1], ids[0, 1:])

for label, tensor in [
    ("the embedded tokens", embedded),
    ("the logits, from a Linear layer", logits),
    ("the loss, inside the block", loss),
    ("a loss outside the block", loss_outside),
    ("a weight", model.head.weight),
    ("its gradient", model.head.weight.grad),
]:
    print(f"{label:32}", tensor.dtype)

# %% [markdown]
# The weights and their gradients stay in float32, so small updates are not lost. The loss belongs inside the block.
#
# The first argument is the *kind* of device, as a string. `x.device.type` gives it for a tensor `x`. A block has no
# effect on tensors of another kind, so `autocast("cuda")` does nothing on a CPU, and `autocast("cpu")` nothing on a
# GPU. Always give `dtype` as well: the default is bfloat16 on a CPU, but float16 on a GPU.
#
# ### Where the block must end
#
# It is tempting to put the whole loop inside the block.
#
# **Predict:** the layer below multiplies 1 by its weight. Each step lowers that weight by 1. What are the outputs?

# %%
layer = nn.Linear(1, 1, bias=False)
nn.init.constant_(layer.weight, 5.0)
optimizer = torch.optim.SGD(layer.parameters(), lr=1.0)
with torch.autocast("cpu", dtype=torch.bfloat16):
    for _ in range(3):
        output = layer(torch.ones(1, 1))
        print(f"weight {layer.weight.item()}, output {output.item()}")
        optimizer.zero_grad()
        output.backward()
        optimizer.step()

# %% [markdown]
# `autocast` converts each weight once, and keeps that copy until the outermost block ends. The optimizer changes the
# real weight, and the model goes on using the old copy. So leave the block in every step.
#
# What about `backward()`? It needs no block: each operation goes backward in the dtype that it had going forward.
# Inside a block it gives no error, and often just the same gradients. But the backward pass is made of operations too,
# and `autocast` converts them like any others. That matters where a model keeps a delicate part in float32, with
# `autocast(enabled=False)`. The true gradient here is 1.001:

# %%
for where in ["after", "inside"]:
    w = torch.ones(1, 1, requires_grad=True)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        with torch.autocast("cpu", enabled=False):
            loss = torch.tensor([[1.001]]) @ w
        if where == "inside":
            loss.backward()
    if where == "after":
        loss.backward()
    print(f"backward() {where:6} the block: {w.grad.item():.3f}")

# %% [markdown] exercise="autocast_step" points=3 minutes=8 difficulty="easy" core=true
# Write one training step in mixed precision. It is called once for each batch. The first call gets a model that has no
# gradients. The model is in float32 and in training mode, and stays so. `optimizer` holds exactly its parameters; some
# may be frozen or unused, the same ones in every batch. The loss and the gradients are finite.
#
# - The loss is `loss_fn(model(x), y)`. Compute it once, all of it under **bfloat16** `autocast`. The backward pass
#   and the update go outside the block. Pass on `x` and `y` as they are: they may be token ids.
# - The model, `x` and `y` are on one device, the CPU or any kind of GPU. Take the kind from one of them.
# - Make one update with `optimizer`, from this batch alone. Its `step()` needs no argument.
# - Return the loss from before the update, as a **tensor** with no graph. (The last exercise shows why not a `float`.)
#
# Example: a model with one weight of 1, `x = [[1.]]`, `y = [[0.]]`, `F.mse_loss` and SGD with rate 0.0001. The call
# returns `tensor(1.)` and leaves the weight at 0.9998, which bfloat16 could not hold.


# %% answer="autocast_step"
def autocast_step(model, optimizer, loss_fn, x, y) -> torch.Tensor:
    ### BEGIN SOLUTION
    optimizer.zero_grad()
    with torch.autocast(x.device.type, dtype=torch.bfloat16):
        loss = loss_fn(model(x), y)
    loss.backward()
    optimizer.step()
    return loss.detach()
    ### END SOLUTION


# %% [markdown]
# ## Your own formulas in 16 bits
#
# `autocast` knows single operations, not your formula. And a model that was converted by hand has no such help at all.
# Sums, squares and small constants are where it goes wrong.
#
# **Predict:** we add up 1000 ones in bfloat16, in two ways. Do both give 1000?

# %%
ones = torch.ones(1000, dtype=torch.bfloat16)
total = ones.new_zeros(())
for one in ones:
    total += one
print("one at a time:", total.item())
print("ones.sum():   ", ones.sum().item())

# %% [markdown]
# At 256, adding 1 changes nothing. `sum()` does better, because it adds in float32 and rounds only its result. But
# between two operations, every result is rounded.
#
# float16 has more digits than bfloat16, and a far smaller range. A number that is too large *overflows* to infinity,
# and one that is too small *underflows* to 0. Below we divide a vector by its *root mean square*, as many language
# models do. The small constant, called *epsilon*, is there to prevent a division by 0.

# %%
for value in [3.0, 300.0, 0.0001, 0.0]:
    results = []
    for dtype in [torch.float32, torch.float16]:
        x = torch.full((4,), value, dtype=dtype)
        results.append((x / (x.square().mean() + 1e-8).sqrt())[0].item())
    print(f"x = {value:<7} float32 gives {results[0]:.2f}, float16 gives {results[1]:.2f}")

try:
    torch.zeros(2, dtype=torch.float16).masked_fill(torch.tensor([True, False]), -1e9)
except RuntimeError as error:
    print("\nA mask of -1e9 gives RuntimeError:", error)

# %% [markdown]
# The input and the right result both fit in float16. The steps between them do not: 300² overflows, and both 0.0001²
# and the epsilon underflow. The popular mask value of −1e9 does not fit either.
#
# For overflow and underflow, convert to float32 **before** the first delicate step, and back after the last. For a
# mask, use minus infinity, which fits in all these dtypes. A mask that just fits, such as −65504, is not safe even in
# float32: added to a score of 60000, it leaves that score above a real one of −60000.
#
# `.float()` makes no copy of a tensor that is already float32. So a change in place after it can change your input.

# %% [markdown] exercise="pool_tokens" points=3 minutes=15 difficulty="medium" core=false
# To *pool* is to turn the vectors of a text's tokens into one vector. `x` has the shape (batch, length, width).
# `scores` and `real` have the shape (batch, length). `real` is True for a token and False for padding, and each row has
# at least one True. For each row:
#
# 1. The weights are the softmax of the scores of the real tokens. Padding has the weight 0.
# 2. `p` is the sum of the tokens' vectors, each multiplied by its weight.
# 3. The result is `p / sqrt(mean(p²) + 1e-8)`, with the mean over the width.
#
# `x` and `scores` have the same dtype: float32, float16 or bfloat16. They may hold any values from −60000 to 60000,
# also in the padding. Return shape (batch, width), with the dtype and the device of `x`. The result must be as accurate
# as if you had computed it all in float32 and rounded it at the end. Where large values cancel, float32 loses digits
# too, and that is fine. Leave the inputs unchanged, and let gradients flow back to `x` and `scores`, with no NaN. The
# function is not called inside `autocast`, or on `"meta"`.
#
# Example: `x = [[[600, 0], [0, 200], [5, 5]]]`, `scores = [[0, 0, 9]]` and `real = [[True, True, False]]` give
# `p = [300, 100]`, and the result is about `[[1.342, 0.447]]`.


# %% answer="pool_tokens"
def pool_tokens(x, scores, real) -> torch.Tensor:
    ### BEGIN SOLUTION
    weights = scores.float().masked_fill(~real, -math.inf).softmax(dim=1)
    p = (weights[:, :, None] * x.float()).sum(dim=1)
    mean_square = p.square().mean(dim=1, keepdim=True)
    return (p / (mean_square + 1e-8).sqrt()).to(x.dtype)
    ### END SOLUTION


# %% [markdown]
# ## Master weights
#
# There is a second way to mix precisions. Convert the whole model to 16 bits, and keep a float32 copy of each
# parameter, its **master weight**. The optimizer holds only the masters. They collect the small updates, and the model
# gets their rounded values. Here is the weight from the start of the lesson again:

# %%
master = torch.tensor(1.0)
w = master.to(torch.bfloat16)
for count in range(1, 7):
    master += 0.001
    w.copy_(master)  # copy_ converts to the dtype of w
    print(f"update {count}: master = {master.item():.3f}, w = {w.item():.4f}")

# %% [markdown]
# No update is lost now. It only waits until enough others have joined it.
#
# `backward()` knows nothing of the masters: it fills the `.grad` of the model. So the gradients must travel one way,
# and the new weights the other way.
#
# **Predict:** the gradient of `w` is 1 in every step. The loop clears through the optimizer, as usual. Which gradients
# does the master get?

# %%
w = torch.tensor(1.0, dtype=torch.bfloat16, requires_grad=True)
master = w.detach().float()
optimizer = torch.optim.SGD([master], lr=0.001)
for _ in range(3):
    optimizer.zero_grad()
    w.backward()
    master.grad = w.grad.float()  # a gradient must have the dtype of its tensor
    print(master.grad)

# %% [markdown]
# An optimizer clears only the tensors that it holds, as in lesson 1. Here nothing clears the model.

# %% [markdown] exercise="master_update" points=3 minutes=12 difficulty="medium" core=true
# `model` is in bfloat16 or float16. `masters` is a list with one float32 tensor for each of `model.parameters()`, in
# that order, also for frozen ones. `optimizer` holds the masters, which may or may not have `requires_grad`. At the
# start, each parameter holds the value of its master, rounded. All gradients are finite. The loop is only this, so any
# clearing is your job:
#
# ```python
# for x, y in batches:
#     loss_fn(model(x), y).backward()
#     master_update(model, masters, optimizer)
# ```
#
# - Make one update of the masters with `optimizer`, from the gradients of this batch alone.
# - A parameter may get a gradient from one batch and none from the next. If it gets none, its master must not move,
#   even with momentum or weight decay. A gradient of zeros still counts as a gradient.
# - Afterwards each parameter holds the value of its master, rounded. It is still the same object, with the same dtype.
#   The masters keep all their digits. Change nothing else in the model, and return nothing.
#
# Example: a bfloat16 weight of 1, a gradient of −1 in each step, and SGD with rate 0.001. After three calls the master
# is 1.003 and the weight is 1. After the fourth they are 1.004 and 1.0078.


# %% answer="master_update"
def master_update(model, masters, optimizer) -> None:
    ### BEGIN SOLUTION
    pairs = list(zip(model.parameters(), masters, strict=True))
    for parameter, master in pairs:
        master.grad = None if parameter.grad is None else parameter.grad.float()
    optimizer.step()
    model.zero_grad()
    with torch.no_grad():
        for parameter, master in pairs:
            parameter.copy_(master)
    ### END SOLUTION


# %% [markdown]
# ## float16 in a whole loop
#
# bfloat16 has the range of float32, so small gradients do not underflow in it. But NVIDIA's GPUs before the A100, such
# as the T4, have no hardware for it. There you use float16, and for that you need the `GradScaler` of lesson 3. It
# multiplies the loss by a large *scale*, divides the gradients by it again, and skips the update if they have
# overflowed. After a skip it lowers the scale. After many good updates it raises it.
#
# Two other parts of a loop must fit in with it. The first is gradient accumulation. Here two micro-batches each have a
# gradient of 1, and we unscale after each of them:

# %%
w = torch.tensor(0.0, requires_grad=True)
optimizer = torch.optim.SGD([w], lr=1.0)
scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
try:
    for _ in range(2):
        scaler.scale(w).backward()
        print("after backward:", w.grad.item())
        scaler.unscale_(optimizer)
except RuntimeError as error:
    print("RuntimeError:", error)

# %% [markdown]
# 1025 is an unscaled gradient plus a scaled one, and no division can repair that. All the gradients of one update must
# have the same scale. So unscale, step and update the scale only after the last micro-batch:

# %%
w = torch.tensor(0.0, requires_grad=True)
optimizer = torch.optim.SGD([w], lr=1.0)
scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
for _ in range(2):
    scaler.scale(w / 2).backward()  # divided by 2, for the mean of two micro-batches
    print("after backward:", w.grad.item())
scaler.unscale_(optimizer)
print("after unscale_:", w.grad.item())

# %% [markdown]
# The second part is the scheduler, which sets the learning rate. A scaler starts with a large scale, so it often skips
# the first updates.
#
# **Predict:** the schedule below starts gently, with the rates 0.1, 0.2, 0.3 and so on. Which rate does the first real
# update use?

# %%
w = torch.tensor(0.0, requires_grad=True)
optimizer = torch.optim.SGD([w], lr=0.1)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda count: count + 1)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18)
with warnings.catch_warnings(record=True, action="always") as caught:
    for _ in range(4):
        optimizer.zero_grad()
        scaler.scale(w.half().float()).backward()  # the gradient passes through float16
        scaler.step(optimizer)
        scaler.update()
        print(f"rate {scheduler.get_last_lr()[0]:.1f}, w = {w.item():4.1f}, new scale {scaler.get_scale():.0f}")
        scheduler.step()
print("\nUserWarning:", str(caught[0].message).partition(". ")[0])

# %% [markdown]
# The scheduler counted three updates that never happened, so the gentle start is gone. PyTorch warns only if the very
# first update is skipped, and the warning blames the order of the calls, which is right here. A few skips matter little
# in a long schedule, but they do in a short one. Step the scheduler only after a real update.
#
# How do you know that there was one? `scaler.step` returns None either way. But the scale **falls** only after a skip.
# After an update it stays or grows. The next cell shows all three. It also clips the gradient, as in lesson 3. That
# comes after `unscale_`, because the limit is meant for the true gradient, which is 1 here.

# %%
w = torch.tensor(0.0, requires_grad=True)
optimizer = torch.optim.SGD([w], lr=1.0)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**16, growth_interval=2)
for _ in range(4):
    optimizer.zero_grad()
    scaler.scale(w.half().float()).backward()
    scaler.unscale_(optimizer)
    norm = nn.utils.clip_grad_norm_([w], max_norm=0.5)  # returns the norm from before the clipping
    before = scaler.get_scale()
    scaler.step(optimizer)
    scaler.update()
    after = scaler.get_scale()
    print(f"norm {norm:.1f}, w = {w.item():4.1f}, scale {before:.0f} -> {after:.0f}, skipped: {after < before}")

# %% [markdown] exercise="scaled_epoch" points=4 minutes=20 difficulty="hard" core=false
# Train for one epoch in float16 mixed precision. `groups` is a list of one or more groups. A group is a list of one or
# more `(x, y)` micro-batches, and groups may differ in that number. The micro-batches all have the same size. The
# function is called once for each epoch. The first call gets a model that has no gradients. The model is in float32 and
# in training mode, and stays so. `optimizer` holds exactly its parameters; some may be frozen or unused, the same ones
# in every micro-batch. It was not made with `fused=True`. `scaler` is an enabled `GradScaler`, with any settings.
#
# - The loss of a micro-batch is `loss_fn(model(x), y)`. Compute it under **float16** `autocast`. The model and the
#   data are on one device, the CPU or any kind of GPU. Take the kind from one of them. Pass on `x` and `y` as they are.
# - Run the backward pass on the scaled loss. It and the update go outside the block.
# - Each group gives one update, from the **mean** of its own micro-batches' true gradients. Clip that mean to the norm
#   `max_norm`, over all the parameters together. For the mean, you may divide before or after the backward pass.
# - If a group's gradient is not finite, its update is skipped. Its losses may still be finite. Every other gradient
#   has a finite norm, which may be 0.
# - Let the scaler adjust its scale once after every group.
# - Step `scheduler` once after each update that was made, and never after a skip.
# - Leave `groups` unchanged, and return nothing.
#
# Example: of three groups, the second overflows. The scale falls once. The optimizer and the scheduler each step twice,
# and the third group uses the second rate of the schedule.


# %% answer="scaled_epoch"
def scaled_epoch(model, optimizer, scaler, scheduler, loss_fn, groups, max_norm) -> None:
    ### BEGIN SOLUTION
    for group in groups:
        optimizer.zero_grad()
        for x, y in group:
            with torch.autocast(x.device.type, dtype=torch.float16):
                loss = loss_fn(model(x), y) / len(group)
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        scaler.step(optimizer)
        old_scale = scaler.get_scale()
        scaler.update()
        if scaler.get_scale() >= old_scale:
            scheduler.step()
    ### END SOLUTION


# %% [markdown]
# ## Python does not wait for the GPU
#
# Is mixed precision faster on your machine? To find out you must measure, and a GPU makes that easy to get wrong.
#
# A call such as `a @ b` only puts the work into the GPU's queue, and returns at once. To **synchronise** is to wait
# until that queue is empty. `torch.cuda.synchronize()` and `torch.mps.synchronize()` do that. The next cell times the
# same matrix product ten times in each of two ways, on your GPU if you have one.

# %%
run_device = training_device()
on_gpu = run_device.type != "cpu"
wait_for_device = torch.get_device_module(run_device).synchronize
matrix = torch.randn(2 * [4096 if on_gpu else 384], device=run_device)

times = {"with synchronize()": [], "without": []}
for label, found in times.items():
    wait_for_device()
    for _ in range(10):
        start = time.perf_counter()
        matrix @ matrix
        if label != "without":
            wait_for_device()
        found.append(time.perf_counter() - start)

plt.figure(figsize=(7, 3))
for (label, found), style in zip(times.items(), ["o-", "s--"], strict=True):
    plt.semilogy(range(1, 11), [1000 * seconds for seconds in found], style, label=label)
plt.ylim(0.001, 3000 * max(times["with synchronize()"]))
plt.xlabel("call")
plt.ylabel("milliseconds (log scale)")
plt.legend(loc="upper left", bbox_to_anchor=(1, 1))
plt.show()

# %% [markdown]
# On a CPU the two lines are close, because a CPU does the work during the call. On a GPU the line without
# `synchronize()` lies far lower. It shows only the time that it takes to ask for the work.
#
# An honest measurement needs two more things:
#
# - The first calls are often slower: they load code and reserve memory. So make some **warm-up** calls, and do not
#   count them.
# - Another program can disturb any single call. So report the **median**, the middle one of the sorted times. One slow
#   call pulls a mean up, but hardly moves the median.

# %% [markdown] exercise="time_step" points=3 minutes=10 difficulty="medium" core=true
# Measure how long one call of `step()` takes, up to the moment when the device has finished its work. `synchronize()`
# waits for the device. `clock()` gives the time in seconds. Use no other way to wait and no other clock: the check
# passes in its own, which simulate a GPU. `step` trains a model, so it needs autograd.
#
# - First call `step()` `warmup` times, which may be 0. These calls do not count.
# - Then call it `repeats` more times, and time each call by itself. `repeats` is odd, and may be 1.
# - The device may still be busy when your function starts. No earlier work may count in a call's time.
# - Return the median of the times, in seconds, as a Python `float`. Do not round it to a number of decimals.
#   The clock's readings may be large numbers, so subtract them before you convert anything to float32.
#
# Example: with `warmup=1` and `repeats=3`, calls that take 5, 0.2, 0.9 and 0.1 seconds give `0.2`.


# %% answer="time_step"
def time_step(step, synchronize, warmup=3, repeats=9, clock=time.perf_counter) -> float:
    ### BEGIN SOLUTION
    for _ in range(warmup):
        step()
    times = []
    for _ in range(repeats):
        synchronize()
        start = clock()
        step()
        synchronize()
        times.append(clock() - start)
    return statistics.median(times)
    ### END SOLUTION


# %% [markdown]
# ## Reading a value makes Python wait
#
# In training, the queue is a good thing. While the GPU works on one batch, Python can prepare the next. But Python
# cannot know a value before the GPU has computed it. So everything that **reads a value back** must wait: `.item()`,
# `float(loss)`, `.tolist()`, `.cpu()`, `print(loss)` and `if loss > 0`. This sketch shows what it costs:

# %%
plot_queue()

# %% [markdown]
# Now we measure it. The matrix product stands for a training step. A pause of the same length stands for loading a
# batch.

# %%
pause, waits = statistics.median(times["with synchronize()"]), {}
(0.0 + matrix.mean()).item()  # a warm-up for the two new operations
for label in [".item() in every step", ".item() at the end"]:
    wait_for_device()
    start, total = time.perf_counter(), 0.0
    for _ in range(30):
        time.sleep(pause)
        loss = (matrix @ matrix).mean()
        total = total + (loss.item() if "every" in label else loss)
    float(total)
    waits[label] = (time.perf_counter() - start) / 30
plot_times(waits)

# %% [markdown]
# On a CPU the two bars are about equal. On a GPU the second is shorter, because the loading and the work overlap.
#
# So add up the losses as tensors, on their device, and read the total only now and then. That has two traps of its own.
#
# **Predict:** the loss below is 3 in each of 1000 steps. What is the mean? Does `total` hold anything besides a number?

# %%
w = torch.tensor(3.0, dtype=torch.bfloat16, requires_grad=True)
total = 0.0
for _ in range(1000):
    loss = 1 * w
    loss.backward()
    total = total + loss
print(f"mean: {total.item() / 1000:.2f}, dtype: {total.dtype}, graph: {type(total.grad_fn).__name__}")

# %% [markdown]
# The total took the dtype of the loss, and stopped growing. It also has a graph, which keeps the graphs of all 1000
# steps in memory. `.item()` had protected us from both.

# %% [markdown] exercise="train_and_log" points=3 minutes=12 difficulty="medium" core=false
# Call `step(batch)` once for each item of the list `batches`, in order. The list may be empty. `step` does all the
# training, and returns its loss: a new tensor of shape `()` that may still have its graph. The losses are all on one
# device, of any kind. They may be in 16 bits. A finite loss lies between −1e10 and 1e10. `every` is at least 1.
#
# - After every `every` steps, call `log(done, mean)` at once. `done` is the number of steps so far. `mean` is the plain
#   mean of the losses since the last log, as a Python `float`. It is as accurate as if you computed it all in float32.
# - If steps are left over at the end, log their mean too.
# - A loss that is NaN or infinite makes its own mean NaN or infinite, and no other.
# - Read values back, or copy them to the CPU, only when a log is due. Until then they stay on their device.
# - Keep no graph, except that of the latest loss. Leave `batches` unchanged, and return nothing.
#
# Example: the losses 4, 2, 3, 1 and 5 with `every=2` give `log(2, 3.0)`, `log(4, 2.0)` and `log(5, 5.0)`.


# %% answer="train_and_log"
def train_and_log(step, batches, every, log) -> None:
    ### BEGIN SOLUTION
    total, count = 0.0, 0
    for done, batch in enumerate(batches, start=1):
        total = total + step(batch).detach().float()
        count += 1
        if count == every or done == len(batches):
            log(done, total.item() / count)
            total, count = 0.0, 0
    ### END SOLUTION


# %% [markdown]
# ## Your functions on the GPT
#
# We repeat the run from the start of the lesson, on your GPU if you have one. Beside plain float32 and plain bfloat16,
# it now runs with your `autocast_step` and with your `master_update`. Your `move_batch` brings the data to the device.


# %%
def token_loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=gpt.PAD)


def make_step(way, model, rate):
    """Returns a function that trains the float32 `model` on a batch of ids, in one of the four ways."""
    masters = [parameter.detach().clone() for parameter in model.parameters()]
    if way in ("bfloat16", "master_update"):
        model.to(torch.bfloat16)
    optimizer = torch.optim.Adam(masters if way == "master_update" else model.parameters(), lr=rate)

    def step(ids):
        if way == "autocast_step":
            return autocast_step(model, optimizer, token_loss, ids[:, :-1], ids[:, 1:])
        loss = token_loss(model(ids[:, :-1]).float(), ids[:, 1:])
        loss.backward()
        if way == "master_update":
            master_update(model, masters, optimizer)
        else:
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    return step


ways = {"float32": "-", "bfloat16": "--", "autocast_step": "-.", "master_update": ":"}
if solved("09_precision", "move_batch", "autocast_step", "master_update"):
    batches = move_batch(story_batches(250, size=4), run_device, torch.bfloat16)
    plt.figure(figsize=(7, 3.5))
    for way, style in ways.items():
        step = make_step(way, small_gpt(device=run_device), rate=1e-4)
        losses = torch.stack([step(ids) for ids in batches])
        plt.plot(range(10, 251, 10), losses.reshape(-1, 10).mean(dim=1).tolist(), style, linewidth=2, label=way)
    plt.xlabel("step")
    plt.ylabel("loss (mean of 10 steps)")
    plt.legend()
    plt.show()

# %% [markdown]
# Both kinds of mixed precision follow the float32 curve. Only plain bfloat16 is left behind.
#
# And the speed? Your `time_step` measures it. A tiny model cannot keep a GPU busy, so there we use a far larger one.

# %%
if solved("09_precision", "autocast_step", "master_update", "time_step"):
    width, depth, size = (768, 4, 128) if on_gpu else (64, 2, 8)
    ids, seconds = story_batches(1, size, run_device)[0], {}
    for way in ways:
        step = make_step(way, GPT(len(WORDS), width, depth, heads=4).to(run_device), rate=1e-4)
        seconds[way] = time_step(lambda step=step: step(ids), wait_for_device, warmup=2, repeats=5)
    plot_times(seconds)

# %% [markdown]
# What you see depends on your hardware. With hardware for bfloat16, as in NVIDIA's GPUs from the A100 on, a large model
# is faster in 16 bits. Without it, as on many CPUs, 16 bits can be *slower*. So measure before you decide.
#
# Now float16, with your `scaled_epoch`. The scale starts far too high, so the first groups overflow. The learning rate
# should wait at the start of its schedule until the scale has come down.

# %%
if solved("09_precision", "scaled_epoch"):
    where = run_device if run_device.type == "cuda" else torch.device("cpu")  # a scaler may not work on an Apple GPU
    model = small_gpt(device=where)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=10)
    scaler = torch.amp.GradScaler(where.type, init_scale=2.0**26)
    scales, rates = [], []
    for ids in story_batches(30, size=4, device=where):
        scales.append(scaler.get_scale())
        rates.append(scheduler.get_last_lr()[0])
        group = [(half[:, :-1], half[:, 1:]) for half in ids.chunk(2)]
        scaled_epoch(model, optimizer, scaler, scheduler, token_loss, [group], 1.0)
    plot_scaling(scales, rates)

# %% [markdown]
# Last, a larger learning rate lets your `autocast_step` teach the model to tell a story.

# %%
if solved("09_precision", "autocast_step"):
    model = small_gpt(device=run_device)
    step = make_step("autocast_step", model, rate=1e-2)
    losses = torch.stack([step(ids) for ids in story_batches(200, size=8, device=run_device)])
    plt.figure(figsize=(7, 3), layout="constrained")
    plt.plot(losses.tolist())
    plt.title(tell(model.eval(), "the old fox").replace(". ", ".\n"), loc="left", fontsize=10)
    plt.xlabel("step")
    plt.ylabel("loss")
    plt.show()

# %% [markdown]
# ### Written question
#
# A colleague fine-tunes with `model.to(torch.bfloat16)` and Adam, and the loss hardly falls. They say: "The gradients
# must be underflowing. I will add a `GradScaler`." Explain why that will not help, and what will. Three or four
# sentences are enough. (2 points, marked by a person. Double-click the cell below to write in it.)

# %% [markdown] question="scaler_for_bfloat16"
# bfloat16 has the range of float32, so the gradients do not underflow. The problem is precision: an update that is tiny
# beside its weight is rounded away when it is added. A scaler divides the gradients by the scale again before the step,
# so the update is just as small as before. The updates must go into float32 weights, with `autocast` on a float32 model
# or with master weights.

# %% [markdown]
# ## Your score

# %% scoreboard=true

# %% [markdown]
# ## Recap
#
# - bfloat16 has few digits, and float16 has a small range. Keep the weights that the optimizer updates in float32.
# - A module's `.to` changes the module, and a tensor's returns the result. Never convert ids or masks to a float dtype.
# - Only parameters and buffers move with a model. In `forward`, take the device from an input.
# - Put the forward pass and the loss inside `autocast`, and nothing else.
# - Compute your own sums, norms and softmaxes in float32, and convert back at the end.
# - With a `GradScaler`, unscale once for each update, and step the scheduler only if the update was made.
# - A GPU works behind Python. Synchronise when you measure time. In training, read values back only now and then.
#
# In the PyTorch documentation:
# [Tensor.to](https://docs.pytorch.org/docs/stable/generated/torch.Tensor.to.html),
# [Automatic mixed precision](https://docs.pytorch.org/docs/stable/amp.html), its
# [examples](https://docs.pytorch.org/docs/stable/notes/amp_examples.html),
# [Numerical accuracy](https://docs.pytorch.org/docs/stable/notes/numerical_accuracy.html) and
# [Asynchronous execution](https://docs.pytorch.org/docs/stable/notes/cuda.html#asynchronous-execution).

# %% [markdown] tags=["navigation"]
# **Next:** [10. Memory and autograd](../10_memory/10_memory.ipynb) ·
# [Contents and your progress](../contents.ipynb)
