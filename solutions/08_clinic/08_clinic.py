# %% [markdown]
# # 8. The clinic: finding silent faults
#
# Five training programs that run with no error and are wrong. You get a symptom and a description of what each should
# do. You find the faults, which all come from lessons 1 to 6, and repair them.
#
# Run the cells in order with **Shift+Enter**. Where you see **Predict**, decide on your answer before you run the
# next cell. Do the core exercises first; the stretch exercise goes deeper.
#
# The checks use awkward inputs, as real programs do: any size that an exercise allows, tensors that are not contiguous
# (transposed ones, for example), and models and optimizers of any build.

# %% setup=true
import copy

import torch
import torch.nn.functional as F
from torch import nn

# %%
from collections import OrderedDict

import matplotlib.pyplot as plt

from autograder.display.figures import clinic as figures
from autograder.lessons.data import load_digits
from autograder.notebook import diagnose, runnable, training_device

digits = load_digits()

# %% [markdown]
# ## A falling loss proves very little
#
# A *silent fault* gives no error and no warning. The network below has one. It should train three layers to read 8×8
# images of handwritten digits.
#
# **Predict:** will its loss fall?


# %%
class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = [nn.Linear(64, 64), nn.Linear(64, 64)]
        self.out = nn.Linear(64, 10)

    def forward(self, x):
        x = x.flatten(1)
        for layer in self.hidden:
            x = layer(x).relu()
        return self.out(x)


def batches_of(x, y, size):
    return list(zip(x.split(size), y.split(size), strict=True))


@torch.no_grad()
def accuracy(model, x, y):
    return (model.eval()(x).argmax(dim=1) == y).float().mean().item()


def train_plainly(model, batches):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    losses = []
    for x, y in batches:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


digit_batches = batches_of(digits.train_x, digits.train_y, 100)
torch.manual_seed(0)
first_losses = train_plainly(Reader(), digit_batches * 10)

plt.figure(figsize=(7, 3))
plt.plot(first_losses)
plt.xlabel("step")
plt.ylabel("training loss")
plt.ylim(bottom=0)
plt.show()

# %% [markdown]
# It falls, only rather slowly. It is tempting to train for longer or to try another learning rate. That might hide
# the symptom, but the fault would stay.
#
# ## A method
#
# 1. **Say what must be true.** Choose something exact, such as "every layer moves" or "this tensor never changes".
#    "The accuracy should be higher" is not exact.
# 2. **Make the run small.** Use one or two batches and a fixed seed. Take things away for as long as the symptom
#    stays. If it goes, the last thing that you took away is a clue.
# 3. **Measure.** Compare tensors before and after. Print shapes, `.grad` and `.training`. Find the *first* place where
#    a value is not what you expected.
# 4. **Change one thing**, and measure again.
# 5. **Go back to the full run.** One fault can hide another, so a repair may uncover a new symptom.
#
# For `Reader`, step 1 says: one update moves all three layers. For steps 2 and 3 we use one batch, and a small tool
# that compares two copies of the tensors.
#
# **Predict:** which layers move?


# %%
def copy_tensors(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def changes(before, module):
    """The largest change in each parameter and buffer since `before = copy_tensors(module)`."""
    return {name: (tensor - before[name]).abs().max().item() for name, tensor in module.state_dict().items()}


def report_moves(model):
    layers = nn.ModuleList([*model.hidden, model.out])
    before = copy_tensors(layers)
    train_plainly(model, digit_batches[:1])
    print("moved:     ", [name for name, change in changes(before, layers).items() if change > 0])
    print("registered:", [name for name, _ in model.named_parameters()])


report_moves(Reader())

# %% [markdown]
# Only the last layer, number 2, moves. The model does not know the other two, because they are in a plain list
# (lesson 2). So the optimizer never got them. Steps 4 and 5: we change that one thing, measure again, and go back to
# the full run.

# %%
torch.manual_seed(0)
reader = Reader()
reader.hidden = nn.ModuleList(reader.hidden)
report_moves(copy.deepcopy(reader))

plt.figure(figsize=(7, 3))
plt.plot(first_losses, "--", label="plain list")
plt.plot(train_plainly(reader, digit_batches * 10), label="nn.ModuleList")
plt.xlabel("step")
plt.ylabel("training loss")
plt.legend()
plt.show()

# %% [markdown]
# Here is one more tool. An optimizer can have hooks too, and a *step pre-hook* runs at the start of every `step()`.
# It sees the gradient that is really used, whatever the loop did before. The *length* of that gradient is its norm
# over all the parameters together, as in clipping.
#
# **Predict:** what does it record for the gradient `[3., 4.]`?


# %%
def watch_gradients(optimizer):
    """Returns a list that receives the length of the gradient at every step."""
    lengths = []

    def record(optimizer, args, kwargs):
        gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        lengths.append(sum(gradient.square().sum().item() for gradient in gradients) ** 0.5)

    optimizer.register_step_pre_hook(record)
    return lengths


w = torch.zeros(2, requires_grad=True)
w.grad = torch.tensor([3.0, 4.0])
probe = torch.optim.SGD([w], lr=0.1)
recorded = watch_gradients(probe)
probe.step()
print(recorded)

# %% [markdown]
# ## How the clinic works
#
# Each exercise has a report of a symptom, a description, a program, some test cells and a **symptom cell**.
#
# 1. Run the program's cell as it is. Skip the test cells for now, and run the symptom cell.
# 2. Find a fault, and edit the program. Each repair takes only a few lines. Add cells for your own experiments.
# 3. Run the program's cell and the symptom cell again. The symptom cell always uses the program that you ran last.
# 4. Run the test cells. There is one for each fault, with its own points and hints, and you may repair the faults in
#    any order. A failed test says what it saw, but not where the fault is.
#
# The cases that start with "as before" pass with the original program. If one of them fails, you have broken
# something that worked, and none of that program's test cells passes.
#
# In all five programs, `batches` is a list, and it is used in order. Except in the first program, it may be empty. A
# model and its data are on the same device, which may be a GPU: the symptom cells train on yours, if you have one.
# Unless the description says otherwise, a model comes with no gradients, in either mode. It may end in either mode.
#
# ## The best model is not the best
#
# A network that trains for too long on a small data set gets worse on other data. So we measure a *validation loss*,
# on images that it does not train on, and keep the model from the epoch in which that loss was lowest.

# %% [markdown] exercise="keep_best" points=[2,2] minutes=12 difficulty="easy" core=true
# **The symptom:** "The program should leave me the best model, but that model is worse than the best point of the
# curve. Also, the length of the gradient looks like the teeth of a saw." There are **two** faults.
#
# What the program should do:
#
# - Train for `epochs` epochs (at least one), in training mode. In each epoch, every `(x, y)` in `batches` gives one
#   update with `optimizer`, from the cross-entropy of that batch alone.
# - Each epoch starts where the one before it ended.
# - After each epoch, call `validate(model)` in evaluation mode. It returns the validation loss as a finite `float`.
# - Leave `model` with the parameters and buffers that it had after the epoch with the lowest validation loss. If
#   several epochs share that loss, any of them is fine.
# - Return the list of validation losses.
#
# Example: if the losses are 0.9, 0.4 and 0.6, the result is `[0.9, 0.4, 0.6]`, and then `validate(model)` gives 0.4.


# %% starter="keep_best"
def keep_best(model, optimizer, batches, validate, epochs) -> list[float]:
    history = []
    for _ in range(epochs):
        model.train()
        optimizer.zero_grad()
        for x, y in batches:
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()

        model.eval()
        history.append(validate(model))
        if history[-1] == min(history):
            best_state = model.state_dict().copy()
    model.load_state_dict(best_state)
    return history


# %% answer="keep_best"
def keep_best(model, optimizer, batches, validate, epochs) -> list[float]:
    ### BEGIN SOLUTION
    history = []
    for _ in range(epochs):
        model.train()
        for x, y in batches:
            optimizer.zero_grad()  # Part 1: once for each update, not once for each epoch.
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()

        model.eval()
        history.append(validate(model))
        if history[-1] == min(history):
            best_state = copy.deepcopy(model.state_dict())  # Part 2: copy the tensors, not only the dict.
    model.load_state_dict(best_state)
    return history
    ### END SOLUTION


# %% [markdown]
# **Symptom cell.** It trains on only 200 images, some with wrong labels, so the best epoch comes early.
#
# **Predict:** if the program is right, where does the dashed line meet the curve of validation losses?


# %%
def show_keep_best():
    device = training_device()
    digits = load_digits(device)
    torch.manual_seed(0)
    labels = digits.train_y[:200].clone()
    labels[::4] = torch.randint(10, (50,)).to(device)
    batches = batches_of(digits.train_x[:200], labels, 25)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 10))
    model.to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    lengths = watch_gradients(optimizer)

    @torch.no_grad()
    def validate(model):
        return F.cross_entropy(model(digits.train_x[1000:]), digits.train_y[1000:]).item()

    history = keep_best(model, optimizer, batches, validate, 30)
    figures.plot_best_epoch(history, validate(model.eval()), lengths, len(batches))


if runnable("keep_best"):
    show_keep_best()

# %% [markdown]
# With a right program, the dashed line touches the lowest point of the curve. The length of the gradient changes from
# batch to batch, but it does not build up during an epoch.
#
# ## The frozen backbone forgets
#
# A model has learned the digits 0 to 4. Its first layers, the *backbone*, compute features, and its last layer, the
# *head*, turns them into scores. We now train the head again for the digits 5 to 9. The backbone must stay as it is,
# because the old task still uses it, with a saved copy of the old head.

# %% [markdown] exercise="fine_tune" points=[2,2,2] minutes=20 difficulty="medium" core=true
# **The symptom:** "The new task works. But the old task has stopped working, although I froze the backbone." There are
# **three** faults.
#
# What the program should do:
#
# - `model(x)` is `model.head(model.backbone(x))`. Both parts may contain any layers. The model may come straight from
#   earlier training, with its gradients.
# - First give the head new weights: call `init(module)` on the head and on every module inside it, in any order. It
#   writes into the parameters that the module has.
# - Then train the head, in training mode, with SGD at the rate `lr` and momentum 0.9. Every `(x, y)` in `batches` gives
#   one update, from the cross-entropy of that batch alone.
# - The backbone runs in evaluation mode. None of its parameters and buffers changes. Only their values count, not
#   `.grad` or `requires_grad`.
# - Return the list of losses, each from before its update, as Python floats.
#
# Example: after `before = copy_tensors(model.backbone)` and a call with 20 batches, the result has 20 losses, and every
# value in `changes(before, model.backbone)` is 0.


# %% starter="fine_tune"
def fine_tune(model, init, batches, lr) -> list[float]:
    model.backbone.requires_grad_(False)
    model.backbone.eval()
    model.apply(init)

    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)
    model.train()
    losses = []
    for x, y in batches:
        model.head.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


# %% answer="fine_tune"
def fine_tune(model, init, batches, lr) -> list[float]:
    ### BEGIN SOLUTION
    model.backbone.requires_grad_(False)
    model.head.apply(init)  # Part 1: apply() also visits frozen modules.

    # Part 3: the backbone may hold old gradients, and an optimizer uses every gradient that it finds.
    optimizer = torch.optim.SGD(model.head.parameters(), lr=lr, momentum=0.9)
    model.train()
    model.backbone.eval()  # Part 2: after train(), which would undo it.
    losses = []
    for x, y in batches:
        model.head.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses
    ### END SOLUTION


# %% [markdown]
# **Symptom cell.** It trains on the old task, saves the old head, and then calls `fine_tune`.
#
# **Predict:** the backbone has a linear layer and BatchNorm. If the program is right, which of its tensors may change?


# %%
def show_fine_tune():
    def task(x, y, first):
        chosen = (first <= y) & (y < first + 5)
        return x[chosen], y[chosen] - first

    def init(module):
        if isinstance(module, nn.Linear):
            nn.init.kaiming_normal_(module.weight)
            nn.init.zeros_(module.bias)

    device = training_device()
    digits = load_digits(device)
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Flatten(), nn.Linear(64, 96), nn.BatchNorm1d(96), nn.ReLU())
    model = nn.Sequential(OrderedDict(backbone=backbone, head=nn.Linear(96, 5))).to(device)
    train_plainly(model, batches_of(*task(digits.train_x, digits.train_y, 0), 120) * 3)
    old_model = nn.Sequential(backbone, copy.deepcopy(model.head))
    old_test, new_test = task(digits.test_x, digits.test_y, 0), task(digits.test_x, digits.test_y, 5)
    accuracies = {"0 to 4,\nbefore": accuracy(old_model, *old_test)}

    before = copy_tensors(backbone)
    fine_tune(model, init, batches_of(*task(digits.train_x, digits.train_y, 5), 120) * 15, 0.05)
    accuracies["0 to 4,\nafter"] = accuracy(old_model, *old_test)
    accuracies["5 to 9,\nafter"] = accuracy(model, *new_test)
    figures.plot_fine_tuning(accuracies, changes(before, backbone))


if runnable("fine_tune"):
    show_fine_tune()

# %% [markdown]
# With a right program, the first two bars are equal, and every change is exactly 0. Trust the changes more than the
# accuracy. A small drift hardly shows in the accuracy, and a faulty program can even do better on the new task.
#
# ## Messy data
#
# Real data is rarely clean. Here many images have no label, and in a few batches the scanner failed. The program was
# written to deal with both, and it clips the gradient for safety.

# %% [markdown] exercise="train_on_messy_data" points=[2,2,2] minutes=20 difficulty="medium" core=true
# **The symptom:** "The program skips the damaged batches, and the training loss is finite on all the others. But when
# I evaluate the model, every score is NaN. Some updates also look too large." There are **three** faults, and one of
# them hides the symptom of another.
#
# What the program should do:
#
# - Train in training mode on the `(x, y)` pairs in `batches`, and leave those tensors unchanged.
# - The label −1 means "no label". The loss of a batch is the mean cross-entropy over the images that have a label.
#   Every batch has at least one. The other images may go through the model or be left out.
# - In a *damaged* batch, every image has a NaN pixel. Skip such a batch: the parameters, the buffers and the
#   optimizer's state end as if it had not been in the list.
# - Every other batch gives one update with `optimizer`, from that batch alone. Clip its gradient to the norm
#   `max_norm`, over all the parameters together.
# - Work on the device of the inputs, whichever it is.
# - Return the list of the positions of the skipped batches, counted from 0.
#
# Example: with the batches `[good, damaged, good]`, the result is `[1]`, and the model ends as it does with
# `[good, good]`.


# %% starter="train_on_messy_data"
def train_on_messy_data(model, optimizer, batches, max_norm) -> list[int]:
    model.train()
    trainable = filter(lambda parameter: parameter.requires_grad, model.parameters())
    skipped = []
    for number, (x, y) in enumerate(batches):
        log_probs = F.log_softmax(model(x), dim=1)
        picked = log_probs.gather(1, y.clamp(min=0).unsqueeze(1)).squeeze(1)
        loss = -picked.sum() / (y >= 0).sum()
        if not loss.isfinite():
            skipped.append(number)
            continue

        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(trainable, max_norm)
        optimizer.step()
    return skipped


# %% answer="train_on_messy_data"
def train_on_messy_data(model, optimizer, batches, max_norm) -> list[int]:
    ### BEGIN SOLUTION
    model.train()
    # Part 3: a list, because an iterator is empty after the first batch.
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    skipped = []
    for number, (x, y) in enumerate(batches):
        saved = [buffer.clone() for buffer in model.buffers()]
        log_probs = F.log_softmax(model(x), dim=1)
        picked = log_probs.gather(1, y.clamp(min=0).unsqueeze(1)).squeeze(1)
        loss = -(picked * (y >= 0)).sum() / (y >= 0).sum()  # Part 2: mask out what the safe index picked.
        if not loss.isfinite():
            # Part 1: the forward pass has already written NaN into BatchNorm's statistics.
            for buffer, old in zip(model.buffers(), saved, strict=True):
                buffer.copy_(old)
            skipped.append(number)
            continue

        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(trainable, max_norm)
        optimizer.step()
    return skipped
    ### END SOLUTION


# %% [markdown]
# **Symptom cell.** Half of the labels are missing, and three batches are damaged.
#
# **Predict:** if the program is right, can any point in the left-hand plot lie above the dashed line?


# %%
def show_messy_data():
    device = training_device()
    digits = load_digits(device)
    torch.manual_seed(0)
    labels = digits.train_y.clone()
    labels[::2] = -1
    batches = [(x.clone(), y) for x, y in batches_of(digits.train_x, labels, 100) * 6]
    for number in [10, 35, 60]:
        batches[number][0][:, 0, 3, :] = torch.nan
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 10))
    model.to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    lengths = watch_gradients(optimizer)

    print("skipped batches:", train_on_messy_data(model, optimizer, batches, 0.5))
    figures.plot_messy_run(lengths, 0.5, model.eval()(digits.test_x).detach(), digits.test_y)


if runnable("train_on_messy_data"):
    show_messy_data()

# %% [markdown]
# With a right program, no gradient is longer than `max_norm`. No answer is NaN, and the model gives each digit about
# as often as it really occurs.
#
# ## A student that does not learn from its teacher
#
# In *distillation*, a small *student* network learns to copy a large, trained *teacher*. It needs no labels. This
# student copies two things: the teacher's highest scores, and the output of one of the teacher's hidden layers. That
# layer is wider than the student's, so a small *adapter* maps the student's features to the same width.

# %% [markdown] exercise="distil" points=[3,2,3] minutes=25 difficulty="hard" core=true
# **The symptom:** "The loss falls, but the gradient grows and shrinks in big waves. The teacher reads the digits
# well and the student does not. And the adapter copies only part of the teacher's layer." There are **three** faults.
#
# What the program should do:
#
# - `teacher` may be any module in which the submodule `layer` runs once. It runs in evaluation mode, and ends with the
#   parameters, buffers and hooks that it began with. Its `.grad` and `requires_grad` do not matter.
# - `optimizer` holds the parameters of `student` and of `adapter`. Both run in training mode. Every tensor `x` in
#   `batches` gives one update, from that batch alone.
# - The student's features are `student.body(x)`, and its scores are `student.head(features)`.
# - The loss is the sum of two mean squared errors:
#   1. For each image, take the `k` classes that the **teacher** scores highest. Compare the student's scores for those
#      classes with the teacher's.
#   2. Compare `adapter(features)` with the output of `layer`, as it left that layer.
# - Return the list of losses, each from before its update, as Python floats.
#
# Example: with one image and `k = 2`, the teacher's scores `[4, 0, 2]` and the student's `[3, 1, 2]` give a first
# error of ((3 − 4)² + (2 − 2)²) / 2 = 0.5.


# %% starter="distil"
def distil(student, adapter, teacher, layer, optimizer, batches, k) -> list[float]:
    teacher.eval()
    student.train()
    adapter.train()
    seen = {}

    def remember(module, inputs, output):
        seen["output"] = output.detach()

    handle = layer.register_forward_hook(remember)
    losses = []
    for x in batches:
        with torch.no_grad():
            top = teacher(x).topk(k, dim=1)
        features = student.body(x)
        scores = student.head(features).topk(k, dim=1).values
        loss = F.mse_loss(scores, top.values) + F.mse_loss(adapter(features), seen["output"])

        student.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    handle.remove()
    return losses


# %% answer="distil"
def distil(student, adapter, teacher, layer, optimizer, batches, k) -> list[float]:
    ### BEGIN SOLUTION
    teacher.eval()
    student.train()
    adapter.train()
    seen = {}

    def remember(module, inputs, output):
        seen["output"] = output.detach().clone()  # Part 3: a later layer may overwrite this tensor in place.

    handle = layer.register_forward_hook(remember)
    losses = []
    for x in batches:
        with torch.no_grad():
            top = teacher(x).topk(k, dim=1)
        features = student.body(x)
        scores = student.head(features).gather(1, top.indices)  # Part 1: the teacher chooses the classes.
        loss = F.mse_loss(scores, top.values) + F.mse_loss(adapter(features), seen["output"])

        optimizer.zero_grad()  # Part 2: the student does not own the adapter's parameters.
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    handle.remove()
    return losses
    ### END SOLUTION


# %% [markdown]
# **Symptom cell.** It trains a teacher, and then calls `distil`. Each point in the right-hand plot is one unit of the
# teacher's layer, for one test image.
#
# **Predict:** the student never sees a label. If the program is right, can it still learn to read the digits?


# %%
def show_distil():
    device = training_device()
    digits = load_digits(device)
    batches = batches_of(digits.train_x, digits.train_y, 100)
    torch.manual_seed(0)
    teacher = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(inplace=True), nn.Linear(64, 10)).to(device)
    train_plainly(teacher, batches * 5)
    body = nn.Sequential(nn.Flatten(), nn.Linear(64, 24), nn.BatchNorm1d(24), nn.Tanh())
    student = nn.Sequential(OrderedDict(body=body, head=nn.Linear(24, 10))).to(device)
    adapter = nn.Linear(24, 64).to(device)
    optimizer = torch.optim.SGD([*student.parameters(), *adapter.parameters()], lr=0.1)
    lengths = watch_gradients(optimizer)

    losses = distil(student, adapter, teacher, teacher[1], optimizer, [x for x, _ in batches] * 25, 5)
    print("the loss fell by more than half:", losses[-1] < losses[0] / 2)
    models = {"teacher": teacher, "student": student}
    accuracies = {name: accuracy(model, digits.test_x, digits.test_y) for name, model in models.items()}
    with torch.no_grad():
        x = digits.test_x[:60]
        figures.plot_distillation(lengths, accuracies, teacher[1](x.flatten(1)), adapter(body(x)))


if runnable("distil"):
    show_distil()

# %% [markdown]
# With a right program, the gradient shrinks with no big waves, and the student is almost as good as its teacher. The
# points lie along the dashed line from end to end.
#
# ## All digits look alike
#
# This network maps each image to a point. It trains on pairs of images: two images of the same digit should be at
# distance 0, and two different digits at distance 1. As in dropout, each batch switches off a few hidden units, but
# they are the same units for both images of a pair.

# %% [markdown] exercise="learn_distances" points=[2,3,3] minutes=25 difficulty="hard" core=false
# **The symptom:** "The distances say little about the digits. The program skips far more batches than are damaged.
# And after training, many hidden units give 0 for every image." There are **three** faults.
#
# What the program should do:
#
# - Each batch is `(a, b, target, keep)`. `a` and `b` hold N images each, and `target` has shape `(N,)`. A pair may be
#   the same image twice, with target 0. `model` has no buffers, it works the same in both modes, and each of its
#   parameters gets a gradient.
# - During a batch, and only then, the output of `layer`, a submodule of `model`, is multiplied by that batch's `keep`.
#   `layer` may be of any kind, and `keep` holds one factor for each of its units, not always 0 or 1. The model ends
#   with the hooks that it began with.
# - The distance of pair `i` is the Euclidean distance between `model(a)[i]` and `model(b)[i]`. You may use an epsilon,
#   if it changes no distance by more than 0.001.
# - The loss is the mean of `(distance[i] - target[i]) ** 2` over the N pairs.
# - A batch with even one NaN pixel is *damaged*. Skip it: it has no effect on the model or on the optimizer's state.
# - Every other batch gives one update with `optimizer`, from that batch alone.
# - Work on the device of the inputs, whichever it is.
# - Return the list of the positions of the skipped batches, counted from 0.
#
# Example: two pairs with the distances 0.2 and 0.6 and the targets 0 and 1 have the loss (0.2² + 0.4²) / 2 = 0.1.


# %% starter="learn_distances"
def learn_distances(model, layer, optimizer, batches) -> list[int]:
    skipped = []
    for number, (a, b, target, keep) in enumerate(batches):
        handle = layer.register_forward_hook(lambda module, inputs, output, keep=keep: output * keep)
        gap = model(a) - model(b)
        distance = gap.square().sum(dim=1, keepdim=True).sqrt()
        loss = (distance - target).square().mean()

        optimizer.zero_grad()
        loss.backward()
        if not all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None):
            skipped.append(number)
            continue
        optimizer.step()
        handle.remove()
    return skipped


# %% answer="learn_distances"
def learn_distances(model, layer, optimizer, batches) -> list[int]:
    ### BEGIN SOLUTION
    skipped = []
    for number, (a, b, target, keep) in enumerate(batches):
        handle = layer.register_forward_hook(lambda module, inputs, output, keep=keep: output * keep)
        try:
            gap = model(a) - model(b)
        finally:
            handle.remove()  # Part 3: before `continue` can jump over it.
        # Part 1: shape (N,), like the target. Part 2: unlike sqrt(), this norm has a finite gradient at 0.
        distance = torch.linalg.vector_norm(gap, dim=1)
        loss = (distance - target).square().mean()

        optimizer.zero_grad()
        loss.backward()
        if not all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None):
            skipped.append(number)
            continue
        optimizer.step()
    return skipped
    ### END SOLUTION


# %% [markdown]
# **Symptom cell.** It draws random pairs, about half of them of the same digit, and damages three batches.
#
# **Predict:** there are 250 batches. If the program is right, how many batches does it skip?


# %%
def draw_pairs(x, y, count):
    first = torch.randint(len(x), (count,))
    same = torch.rand(count, 1) < 0.5
    allowed = (y[first].unsqueeze(1) == y) == same
    second = torch.multinomial(allowed.float(), 1).squeeze(1)
    return x[first], x[second], (y[first] != y[second]).float()


def show_distances():
    device = training_device()
    torch.manual_seed(0)
    batches = [(*draw_pairs(digits.train_x, digits.train_y, 32), (torch.rand(64) > 0.03).float()) for _ in range(250)]
    damaged = [50, 100, 150]
    for number in damaged:
        batches[number][0][:, 0, 3, :] = torch.nan
    batches = [tuple(tensor.to(device) for tensor in batch) for batch in batches]
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10)).to(device)

    skipped = learn_distances(model, model[1], torch.optim.Adam(model.parameters(), lr=0.005), batches)
    model.cpu()
    with torch.no_grad():
        a, b, target = draw_pairs(digits.test_x, digits.test_y, 1000)
        distances = torch.linalg.vector_norm(model(a) - model(b), dim=1)
        figures.plot_distances(distances, target, skipped, damaged, model[1](digits.test_x.flatten(1)))


if runnable("learn_distances"):
    show_distances()

# %% [markdown]
# With a right program, the two kinds of pair form two hills that overlap only a little. Only the three damaged batches
# are skipped, and every unit has an output.
#
# ### Written question
#
# A colleague says: "I tested my training loop. I ran one step on one clean batch, and the new weights are exactly those
# that I worked out by hand." Name two faults from this lesson that such a test cannot find. For each, give the smallest
# run that would show it, and say what you would measure. (2 points, marked by a person. Double-click the cell below to
# write in it.)

# %% [markdown] question="smallest_test"
# Gradients that are cleared once for each epoch are right in the first step. Run two batches, and check that `.grad`
# is empty before the second `backward()`. A skipped batch that leaves NaN in BatchNorm's buffers needs a damaged batch.
# Run one such batch on a model with BatchNorm, and check that no entry of the `state_dict` has changed. (Any two faults
# that need a second step or a special input will do.)

# %% [markdown]
# ## Your own programs
#
# Tomorrow no test cell will stand under your loop. `autograder.diagnose()` watches any training loop while it runs,
# and reports the silent faults that it knows. It needs no correct run to compare with.
#
# **Predict:** the loss of this loop falls. It still has two faults. Find them before you run the cell.


# %%
def fit_curve():
    torch.manual_seed(0)
    x = torch.randn(32, 3)
    y = x.sum(dim=1) + 2
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(10):
        loss = (model(x) - y).square().mean()
        loss.backward()
        optimizer.step()


with diagnose():
    fit_curve()

# %% [markdown]
# Repair both, and run the cell again. A *fault* is wrong whatever you meant. A *doubt* is usually wrong, and says when
# it is not. For a whole script or notebook, run `gradschool diagnose train.py` in a terminal.
#
# A clean report does not prove that a program is right. `diagnose` cannot know what you meant to compute, so keep your
# small, exact tests.

# %% [markdown]
# ## Your score

# %% scoreboard=true

# %% [markdown]
# ## Recap
#
# - A falling loss does not prove that a program is right. Test statements that are exact.
# - Make the run small, but keep what the fault needs. Many faults need a second step, a special input or a special
#   layer.
# - Measure the whole state: parameters, buffers, gradients, modes and hooks.
# - Code that skips a batch can hide a fault, and it is seldom tested. Count the skips, and run that path on purpose.
# - Change one thing at a time, and go back to the full run after each repair. Keep the small run as a test.
#
# In the PyTorch documentation:
# [Reproducibility](https://docs.pytorch.org/docs/stable/notes/randomness.html),
# [torch.testing](https://docs.pytorch.org/docs/stable/testing.html),
# [register_step_pre_hook](https://docs.pytorch.org/docs/stable/generated/torch.optim.Optimizer.register_step_pre_hook.html),
# [Modules](https://docs.pytorch.org/docs/stable/notes/modules.html) and
# [Autograd mechanics](https://docs.pytorch.org/docs/stable/notes/autograd.html).

# %% [markdown] tags=["navigation"]
# **Next:** [9. Devices and mixed precision](../09_precision/09_precision.ipynb) ·
# [Contents and your progress](../contents.ipynb)
