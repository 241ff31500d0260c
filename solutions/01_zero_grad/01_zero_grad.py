# %% [markdown]
# # 1. Clearing gradients with `zero_grad`
#
# Why gradients add up, what clearing really does, and who must clear what when you have several models, several
# optimizers or several batches for one update.
#
# Run the cells in order with **Shift+Enter**. Where you see **Predict**, decide on your answer before you run the
# next cell. Do the core exercises first; the stretch exercises go deeper.
#
# The checks use awkward inputs, as real programs do: any size that an exercise allows, tensors that are not contiguous
# (transposed ones, for example), and models and optimizers of any build.

# %% setup=true
import torch
import torch.nn.functional as F
from torch import nn

# %%
import matplotlib.pyplot as plt

from autograder.display.figures.zero_grad import plot_gradient_states
from autograder.lessons.data import load_digits
from autograder.notebook import solved, training_device

# %% [markdown]
# ## A loop that runs and does not learn
#
# We fit a line to points that lie on $y = 3x$. The two runs below differ in one call. Neither gives an error.


# %%
def fit_line(clear):
    x = torch.linspace(-1, 1, 20)
    slope = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([slope], lr=0.2)
    losses = []
    for _ in range(40):
        if clear:
            optimizer.zero_grad()
        loss = F.mse_loss(slope * x, 3 * x)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


plt.figure(figsize=(7, 3))
plt.plot(fit_line(clear=True), label="with zero_grad()")
plt.plot(fit_line(clear=False), "--", label="without")
plt.xlabel("step")
plt.ylabel("loss")
plt.legend(loc="upper left", bbox_to_anchor=(1, 1))
plt.show()

# %% [markdown]
# Without `zero_grad()` the loss falls *faster* at first, which makes the bug easy to miss. Then the slope swings past
# 3, comes back, and never settles.
#
# ## `backward()` adds
#
# The forward pass records how the loss was computed. That record is called the *graph*. `backward()` follows it back
# to the parameters, and each parameter keeps its gradient in the attribute `.grad`.
#
# **Predict:** the gradient of `2 * w` is 2. What is in `w.grad` after each of three calls of `backward()`? Does
# `step()` clear it?

# %%
w = torch.tensor(1.0, requires_grad=True)
print("at the start:", w.grad)
for _ in range(3):
    (2 * w).backward()
    print("after backward:", w.grad)
torch.optim.SGD([w], lr=0.1).step()
print("after step:", w.grad)

# %% [markdown]
# Three calls share `.grad`, and each has one job:
#
# | Call | What it does to `.grad` |
# |---|---|
# | `loss.backward()` | **adds** the new gradient to it |
# | `optimizer.step()` | **reads** it, and changes the weights |
# | `optimizer.zero_grad()` | **clears** it |
#
# The next cell runs three loops and shows `.grad` after every call. *Fresh* is the gradient of the current batch alone.
# *Used* means that `step()` has already applied it. *Stale* is the current gradient with used ones mixed in.
# The middle loop clears with `set_to_none=False`, an option that the next section explains.

# %%
plot_gradient_states()

# %% [markdown]
# `step()` should find a fresh gradient, never a stale one. So where may the clearing go?
#
# **Predict:** the gradient below is always 1, and so is the learning rate. Four correct steps take `w` from 0 to −4.
# Which of these orders end there?

# %%
for order in [
    "clear forward backward step",
    "forward clear backward step",
    "forward backward clear step",
    "forward backward step clear",
    "forward backward step",
]:
    w = torch.tensor(0.0, requires_grad=True)
    optimizer = torch.optim.SGD([w], lr=1.0)
    for call in order.split() * 4:
        if call == "clear":
            optimizer.zero_grad()
        elif call == "forward":
            loss = 1 * w
        elif call == "backward":
            loss.backward()
        else:
            optimizer.step()
    print(f"{order:30} w = {w.item():.0f}")

# %% [markdown]
# Any place works, except the gap between `backward()` and `step()`.
#
# If you want to look at a gradient, do it before the step. An optimizer may use `.grad` as scratch space. SGD does so
# with *Nesterov* momentum and `foreach=True`, which is the default on a CUDA GPU:

# %%
for foreach in [False, True]:
    w = torch.tensor(0.0, requires_grad=True)
    w.backward()
    torch.optim.SGD([w], lr=0.1, momentum=0.9, nesterov=True, foreach=foreach).step()
    print(f"foreach={foreach!s:5} the gradient was 1.0, and after the step it is {w.grad.item():.1f}")

# %% [markdown] exercise="train_step" points=2 minutes=5 difficulty="easy" core=true
# Write one training step. It is called once for each batch. The first call gets a model that has no gradients.
# `optimizer` holds exactly the model's parameters, and the loss gives each of them a gradient.
#
# - Make one update with `optimizer`, from this batch alone. The loss is `loss_fn(model(x), y)`.
# - The model comes in training mode, and must run in that mode. It is fine to run it more than once.
# - Return the loss from before the update, as a Python `float`, not rounded.
# - Leave `x` and `y` unchanged.
#
# Example: a model with one weight of 1, `x = [[1.]]`, `y = [[0.]]`, `F.mse_loss` and SGD with rate 0.25. The first
# call returns `1.0` and leaves the weight at 0.5. The second returns `0.25` and leaves it at 0.25.


# %% answer="train_step"
def train_step(model, optimizer, loss_fn, x, y) -> float:
    ### BEGIN SOLUTION
    optimizer.zero_grad()
    loss = loss_fn(model(x), y)
    loss.backward()
    optimizer.step()
    return loss.item()
    ### END SOLUTION


# %% [markdown]
# ## Clearing does not write zeros
#
# **Predict:** what does each line print?

# %%
w = torch.ones(2, requires_grad=True)
optimizer = torch.optim.SGD([w], lr=0.1)

optimizer.zero_grad(set_to_none=False)
print("set_to_none=False, before any backward:", w.grad)

w.sum().backward()
optimizer.zero_grad(set_to_none=False)
print("set_to_none=False, after a backward:   ", w.grad)

optimizer.zero_grad()
print("the default:                           ", w.grad)

try:
    w.grad + 1
except TypeError as error:
    print("TypeError:", error)

# %% [markdown]
# In spite of its name, `zero_grad()` sets `.grad` to `None`. That frees the memory, and the next `backward()` stores
# its result with no addition. Code that reads `.grad` must therefore be ready for `None`.

# %% [markdown] exercise="clear_gradients" points=2 minutes=8 difficulty="easy" core=true
# Do the work of `zero_grad` by hand, without calling it. `parameters` is any iterable of parameters, such as
# `model.parameters()`. They may have any shape, and some may have `requires_grad = False`.
#
# - If `set_to_none` is true, every `.grad` becomes `None`.
# - Otherwise, fill each existing gradient tensor with zeros, in place. It may hold any values, even NaN.
# - A parameter that has no gradient keeps `None`, in both modes.
# - The parameters themselves do not change. Return nothing.
#
# Example: with `set_to_none=False`, the gradients `[1., 2.]` and `None` become `[0., 0.]` and `None`.


# %% answer="clear_gradients"
def clear_gradients(parameters, set_to_none=True) -> None:
    ### BEGIN SOLUTION
    for parameter in parameters:
        if set_to_none:
            parameter.grad = None
        elif parameter.grad is not None:
            parameter.grad.zero_()
    ### END SOLUTION


# %% [markdown]
# ## `None` and zeros are different to an optimizer
#
# To *freeze* a parameter is to stop training it. `requires_grad = False` tells `backward()` to give it no more
# gradients.
#
# An optimizer with **momentum** repeats a part of its last move in each step. Below we take one such step, which
# moves `w` to −1. Then we freeze `w`, set its `.grad` in one of three ways, and step once more.
#
# **Predict:** in which of the three runs does `w` stay at −1?

# %%
for label, gradient in [("None", None), ("zeros", torch.tensor(0.0)), ("the old one", torch.tensor(1.0))]:
    w = torch.tensor(0.0, requires_grad=True)
    optimizer = torch.optim.SGD([w], lr=1.0, momentum=0.9)
    w.backward()
    optimizer.step()

    w.requires_grad = False
    w.grad = gradient
    optimizer.step()
    print(f"gradient is {label:12} w = {w.item():.1f}")

# %% [markdown]
# The optimizer never looks at `requires_grad`. It skips a parameter only if `.grad` is `None`. A gradient of zeros is
# still a gradient, so momentum goes on pushing. So does **weight decay**, which pulls each weight a little
# towards 0 in every step. Here it moves a frozen weight away from 1:

# %%
w = torch.tensor(1.0)  # frozen from the start
w.grad = torch.tensor(0.0)
torch.optim.SGD([w], lr=1.0, weight_decay=0.1).step()
print(f"w = {w.item():.1f}")

# %% [markdown] exercise="freeze_mid_run" points=2 minutes=8 difficulty="medium" core=true
# Freeze `layer`, a module that may contain other modules, in the middle of a training run. You do not get the
# optimizer.
#
# - After the call, none of the layer's parameters requires a gradient, and none of them ever moves again.
# - The call may come just after `zero_grad()`, or between `backward()` and `step()`.
# - The optimizer may use momentum and weight decay, and the loop may clear with `set_to_none=False`.
# - Some parameters may have `requires_grad = False` already.
# - The parameters keep their values. Return nothing.
#
# Example: after `loss.backward(); freeze_mid_run(model[0]); optimizer.step()`, every layer has moved except `model[0]`.


# %% answer="freeze_mid_run"
def freeze_mid_run(layer) -> None:
    ### BEGIN SOLUTION
    for parameter in layer.parameters():
        parameter.requires_grad = False
        parameter.grad = None
    ### END SOLUTION


# %% [markdown]
# ## Who clears what
#
# Modules have a `zero_grad()` too. It is often said that the optimizer's version just calls the model's.
#
# A *loose* parameter is one that belongs to no module.
#
# **Predict:** the optimizer below holds the layer's weight and a loose parameter, `scale`, but not the layer's bias.
# Which gradients does each call leave?

# %%
layer = nn.Linear(1, 1)
scale = nn.Parameter(torch.tensor(1.0))
optimizer = torch.optim.SGD([layer.weight, scale], lr=0.1)
tensors = {"weight": layer.weight, "bias": layer.bias, "scale": scale}

for label, owner in [("optimizer.zero_grad()", optimizer), ("layer.zero_grad()", layer)]:
    (scale * layer(torch.ones(1))).sum().backward()
    owner.zero_grad()
    print(f"{label:22} leaves", [name for name, tensor in tensors.items() if tensor.grad is not None])

# %% [markdown]
# An optimizer has never seen your model. It has only the tensors that you gave it, and it clears those. A module
# clears its own parameters. The two calls do the same only when the two sets are the same.

# %% [markdown] exercise="step_two_models" points=2 minutes=6 difficulty="easy" core=true
# One `optimizer` trains two modules, `encoder` and `decoder`, and a loose parameter, `scale`. Write its training step.
# It is called once for each batch. At the first call there are no gradients.
#
# - The loss is `F.mse_loss(scale * decoder(encoder(x)), x)`.
# - Make one update from this batch alone. Some parameters of the modules may be frozen or unused.
# - The modules come in training mode, and must run in that mode. It is fine to run them more than once.
# - Return the loss from before the update, as a Python `float`, not rounded.
#
# Example: `step_two_models(encoder, decoder, scale, optimizer, x)` moves all three parts and returns a number such
# as `1.37`.


# %% answer="step_two_models"
def step_two_models(encoder, decoder, scale, optimizer, x) -> float:
    ### BEGIN SOLUTION
    optimizer.zero_grad()
    loss = F.mse_loss(scale * decoder(encoder(x)), x)
    loss.backward()
    optimizer.step()
    return loss.item()
    ### END SOLUTION


# %% [markdown]
# Another popular rule says: with several optimizers, always clear through the model. That is safe only if they all
# step together. Suppose that one layer should collect the gradients of three batches before its optimizer steps.
#
# **Predict:** each batch gives that layer a gradient of 1. A second optimizer, `fast`, steps after every batch. How
# much has the slow layer collected after three batches, if we clear through the model? And through `fast`?

# %%
for label in ["model", "fast"]:
    model = nn.ParameterDict({"slow_weight": torch.zeros(()), "fast_weight": torch.zeros(())})
    fast = torch.optim.SGD([model.fast_weight], lr=0.1)
    for _ in range(3):
        (model if label == "model" else fast).zero_grad()
        (model.slow_weight + model.fast_weight).backward()
        fast.step()
    print(f"with {label}.zero_grad():", model.slow_weight.grad)

# %% [markdown]
# Clearing through the model also throws away what the slow layer has collected. An optimizer clears only its own part.

# %% [markdown] exercise="step_two_optimizers" points=3 minutes=12 difficulty="medium" core=false
# Two optimizers, `fast` and `slow`, hold different layers of one `model`. Train on `batches`, a list of one or more
# `(x, y)` pairs. The model starts with no gradients, and the loss of a batch is `loss_fn(model(x), y)`. Some parameters
# may be frozen or unused.
#
# - `fast` steps after every batch, with the gradient of that batch alone.
# - `slow` steps after every `every` batches, with the **sum** of the gradients since its last step.
# - Each batch has one forward pass, which comes before the steps for that batch.
# - Batches that are left over at the end cause no slow step. You may keep their gradients or clear them.
# - The model comes in training mode, and must run in that mode. Leave `batches` unchanged, and return nothing.
#
# Example: with 7 batches and `every=3`, `fast` steps 7 times. `slow` steps after the third batch and after the sixth.


# %% answer="step_two_optimizers"
def step_two_optimizers(model, fast, slow, loss_fn, batches, every) -> None:
    ### BEGIN SOLUTION
    for count, (x, y) in enumerate(batches, start=1):
        loss_fn(model(x), y).backward()
        fast.step()
        fast.zero_grad()
        if count % every == 0:
            slow.step()
            slow.zero_grad()
    ### END SOLUTION


# %% [markdown]
# ## Adding up on purpose
#
# Why does `backward()` add at all? One reason is **gradient accumulation**. If a batch does not fit in memory, split it
# into *micro-batches*, and run forward and backward on one at a time. Each `backward()` frees the graph of its
# micro-batch, and the gradients add up in `.grad`.
#
# The sum must be scaled with care, because a loss is usually a *mean* over its samples. Below, four samples have the
# gradients 1, 1, 1 and 5. The full batch's gradient is their mean, 2. We split it into three samples and one.
#
# **Predict:** which scaling gives 2?

# %%
parts = [torch.tensor([1.0, 1.0, 1.0]), torch.tensor([5.0])]
for label, factors in [("no scaling", [1, 1]), ("1/2 and 1/2", [1 / 2, 1 / 2]), ("3/4 and 1/4", [3 / 4, 1 / 4])]:
    w = torch.tensor(0.0, requires_grad=True)
    for part, factor in zip(parts, factors, strict=True):
        (factor * (w * part).mean()).backward()
    print(f"{label:12} gradient = {w.grad.item():.0f}")

# %% [markdown]
# Dividing by the number of micro-batches is right only if they all have the same size.
#
# All this needs a model that treats each sample alone. BatchNorm does not: it subtracts the mean of the batch that it
# is given. So a micro-batch gets other outputs than it would in the full batch, and no scaling can repair that:

# %%
x, norm = torch.tensor([[0.0], [2.0], [4.0], [6.0]]), nn.BatchNorm1d(1)
for label, parts in [("one batch of 4:  ", [x]), ("two batches of 2:", x.split(2))]:
    print(label, [round(output.item(), 1) for part in parts for output in norm(part)])

# %% [markdown] exercise="accumulate" points=3 minutes=15 difficulty="medium" core=true
# `micro_batches` is a list of `(x, y)` pairs. Each has at least one sample, and they may differ in their number of
# samples, but not in the shape of a sample. `loss_fn(model(x), y)` is the mean loss over the `len(x)` samples of one
# of them; `loss_fn` takes no other arguments. The model has no BatchNorm. It comes in training mode, and must run in
# that mode.
#
# - Leave in each `.grad` the gradient of the mean loss over **all** the samples. Do not change the weights.
# - The model may hold gradients from earlier, with any values. They must not count. That includes the old gradient of a
#   parameter that is now frozen or unused: it must end as `None` or as zeros.
# - To save memory, run forward and backward on each micro-batch before you start the next. Let each
#   `backward()` free its graph.
# - Return the mean loss over all the samples, as a Python `float`, not rounded. Leave `micro_batches` unchanged.
#
# Example: micro-batches of 3 samples and 1 sample, with mean losses 1 and 5, return `2.0`.


# %% answer="accumulate"
def accumulate(model, loss_fn, micro_batches) -> float:
    ### BEGIN SOLUTION
    model.zero_grad()
    samples = sum(len(x) for x, _ in micro_batches)
    total = 0.0
    for x, y in micro_batches:
        loss = loss_fn(model(x), y) * len(x) / samples
        loss.backward()
        total += loss.item()
    return total
    ### END SOLUTION


# %% [markdown]
# ### Clipping an accumulated gradient
#
# **Clipping** limits the size of an update. `nn.utils.clip_grad_norm_(parameters, max_norm)` treats all the gradients
# as one long vector. The length of that vector is its *norm*. If the norm is above `max_norm`, the function scales
# all the gradients down, in place, until the norm is `max_norm`.
#
# **Predict:** two batches add 4 and then −1 to the gradient, and `max_norm` is 1. The sum is 3, so the right update
# moves `w` by −1. What do the other two places for clipping give?

# %%
for when in ["before the step", "after each batch", "after the step"]:
    w = torch.tensor(0.0, requires_grad=True)
    for gradient in [4.0, -1.0]:
        (gradient * w).backward()
        if when == "after each batch":
            nn.utils.clip_grad_norm_([w], 1.0)
    if when == "before the step":
        nn.utils.clip_grad_norm_([w], 1.0)
    torch.optim.SGD([w], lr=1.0).step()
    if when == "after the step":
        nn.utils.clip_grad_norm_([w], 1.0)
    print(f"clipped {when:17} w = {round(w.item())}")

# %% [markdown] exercise="train_epoch" points=4 minutes=20 difficulty="hard" core=false
# Train for one epoch on `batches`, a list of one or more `(x, y)` pairs that all have the same size. The function is
# called once for each epoch. The first call gets a model that has no gradients. `optimizer` holds exactly the model's
# parameters, and the loss of a batch, `loss_fn(model(x), y)`, gives each of them a gradient.
#
# - Take the batches in order, in groups of `window`. The last group may be shorter.
# - Each group gives one update, from the **mean** of its batches' gradients. A `step()` that finds only `None` does
#   nothing, and is fine.
# - Clip that mean gradient to the norm `max_norm`, over all the parameters together.
# - The model comes in training mode, and must run in that mode. It may have BatchNorm, so do not join batches.
# - Leave `batches` unchanged, and return nothing.
#
# Example: batches with the gradients 1, 3 and 8, and `window=2`, give two updates. They use the gradients 2 and 8. With
# `max_norm=5` they use 2 and 5.


# %% answer="train_epoch"
def train_epoch(model, optimizer, loss_fn, batches, window, max_norm) -> None:
    ### BEGIN SOLUTION
    for start in range(0, len(batches), window):
        group = batches[start : start + window]
        optimizer.zero_grad()
        for x, y in group:
            (loss_fn(model(x), y) / len(group)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()
    ### END SOLUTION


# %% [markdown]
# ## Two models in one graph
#
# In a GAN (generative adversarial network), a *generator* makes fake samples and a *discriminator* scores them. Each
# has its own loss and its own optimizer. But `backward()` knows nothing about optimizers: it fills `.grad` in every
# parameter that helped to compute the loss. `tensor.detach()` gives the same values with the path back cut off.
#
# **Predict:** which of the two models gets a gradient from each loss?

# %%
models = {"generator": nn.Linear(1, 1), "discriminator": nn.Linear(1, 1)}
for label in ["fake", "fake.detach()"]:
    for model in models.values():
        model.zero_grad()
    fake = models["generator"](torch.ones(1))
    models["discriminator"](fake if label == "fake" else fake.detach()).sum().backward()
    print(f"scoring {label:14} reaches", [name for name, model in models.items() if model.weight.grad is not None])

# %% [markdown]
# So the generator's loss always leaves gradients in the discriminator, and they must be gone before the discriminator's
# next update.
#
# There is a second trap. A graph remembers the weights that it was computed with, and `step()` changes them in place.
# Below, the score is `d * g` with `d = 3`, so the gradient for `g` is 3. We step `d` first, and then use the old score.
# We try it with the usual optimizer and with `fused=True`, a faster version of the same update.

# %%
for fused in [False, True]:
    g = torch.tensor([2.0], requires_grad=True)
    d = torch.tensor([3.0], requires_grad=True)
    score = (d * g).sum()
    d.grad = torch.tensor([2.0])
    torch.optim.SGD([d], lr=0.1, fused=fused).step()
    try:
        score.backward()
        print(f"fused={fused}: no error, and the gradient for g is {g.grad.item():.1f}")
    except RuntimeError as error:
        print(f"fused={fused}: RuntimeError:", str(error).partition(":")[0])

# %% [markdown]
# The usual optimizer makes `backward()` stop with an error. The fused one lets it mix the old graph with the new
# weight, and gives no warning. After a model's step, run that model again.

# %% [markdown] exercise="gan_step" points=4 minutes=20 difficulty="hard" core=false
# Write one round of GAN training. It is called once for each batch. At the first call there are no gradients. The fakes
# are `fake = generator(noise)`; it is fine to compute them twice. `real` and `noise` may have different numbers of
# samples. The scores of N samples have the shape (N, 1).
#
# 1. Update the discriminator once, from this loss alone:
#    `d_loss = F.softplus(-discriminator(real)).mean() + F.softplus(discriminator(fake)).mean()`
# 2. Then update the generator once, from this loss alone, scored by the **updated** discriminator:
#    `g_loss = F.softplus(-discriminator(fake)).mean()`
#
# Both models come in training mode, and must run in that mode. None of their parameters is frozen or unused. They may
# have BatchNorm, so do not join the real samples and the fakes into one batch.
#
# Return nothing. `F.softplus(-score)` is small when the score is high, so the discriminator learns to score real
# samples high and fakes low, while the generator learns to get high scores.
#
# Example: after `gan_step(generator, discriminator, g_optimizer, d_optimizer, real, noise)`, each optimizer has stepped
# exactly once.


# %% answer="gan_step"
def gan_step(generator, discriminator, g_optimizer, d_optimizer, real, noise) -> None:
    ### BEGIN SOLUTION
    fake = generator(noise)

    d_optimizer.zero_grad()
    d_loss = F.softplus(-discriminator(real)).mean() + F.softplus(discriminator(fake.detach())).mean()
    d_loss.backward()
    d_optimizer.step()

    g_optimizer.zero_grad()
    g_loss = F.softplus(-discriminator(fake)).mean()
    g_loss.backward()
    g_optimizer.step()
    ### END SOLUTION


# %% [markdown]
# ## Your functions on real data
#
# We train a small network to read 8×8 images of handwritten digits, three times from the same start:
#
# - with your `train_step`, on batches of 100;
# - with your `accumulate`, on the same batches split into micro-batches of 64 and 36;
# - with a loop that never clears.
#
# The model and the data are put on your GPU, if you have one.
#
# **Predict:** how close will the first two curves be?

# %%
run_device = training_device()


def train_on_digits(step):
    digits = load_digits(run_device)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)).to(run_device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    batches = list(zip(digits.train_x.split(100), digits.train_y.split(100), strict=True))
    losses = [step(model, optimizer, F.cross_entropy, x, y) for x, y in batches * 10]
    return losses, (model(digits.test_x).argmax(dim=1) == digits.test_y).float().mean().item()


def step_in_parts(model, optimizer, loss_fn, x, y):
    loss = accumulate(model, loss_fn, list(zip(x.split(64), y.split(64), strict=True)))
    optimizer.step()
    return loss


def step_without_clearing(model, optimizer, loss_fn, x, y):
    loss = loss_fn(model(x), y)
    loss.backward()
    optimizer.step()
    return loss.item()


if solved("01_zero_grad", "train_step", "accumulate"):
    plt.figure(figsize=(7, 3.5))
    for label, step, style in [
        ("train_step", train_step, "-"),
        ("accumulate", step_in_parts, ":"),
        ("never cleared", step_without_clearing, "--"),
    ]:
        losses, accuracy = train_on_digits(step)
        plt.plot(losses, style, linewidth=2, label=f"{label}: {accuracy:.0%} of test digits right")
    plt.yscale("log")
    plt.xlabel("step")
    plt.ylabel("training loss (log scale)")
    plt.legend(loc="lower left", bbox_to_anchor=(0, 1))
    plt.show()

# %% [markdown]
# The first two curves lie on top of each other: this network has no BatchNorm, so accumulation gives the same updates
# with less memory. The loop that never clears starts well, and then the old gradients in `.grad` push its loss up
# again.
#
# ### Written question
#
# A colleague says: "Clearing with `None` or with zeros is only a matter of speed. The trained weights are the same."
# Describe a situation in which the weights differ, and explain why. Two or three sentences are enough. (2 points,
# marked by a person. Double-click the cell below to write in it.)

# %% [markdown] question="none_or_zeros"
# They differ when a parameter gets no gradient in some step, for example because it is frozen or because its branch of
# the model did not run. With `None` the optimizer skips that parameter. With zeros it still applies momentum and weight
# decay, so the parameter keeps moving.

# %% [markdown]
# ## Your score

# %% scoreboard=true

# %% [markdown]
# ## Recap
#
# - `backward()` adds to `.grad`, `step()` reads it, and only clearing empties it. Clear once for each update, anywhere
#   except between `backward()` and `step()`.
# - `zero_grad()` sets `.grad` to `None`. An optimizer skips `None`, but it does not skip zeros.
# - An optimizer clears the tensors that it was given, and a module clears its own parameters.
# - To accumulate, weight each loss by its share of the samples. Clip once, just before the step.
# - `backward()` reaches every model in the graph, whichever optimizer you mean to step.
#
# In the PyTorch documentation:
# [Optimizer.zero_grad](https://docs.pytorch.org/docs/stable/generated/torch.optim.Optimizer.zero_grad.html),
# [Module.zero_grad](https://docs.pytorch.org/docs/stable/generated/torch.nn.Module.html#torch.nn.Module.zero_grad),
# [clip_grad_norm_](https://docs.pytorch.org/docs/stable/generated/torch.nn.utils.clip_grad_norm_.html) and
# [Autograd mechanics](https://docs.pytorch.org/docs/stable/notes/autograd.html).

# %% [markdown] tags=["navigation"]
# **Next:** [2. Reading and changing parameters](../02_parameters/02_parameters.ipynb) ·
# [Contents and your progress](../contents.ipynb)
