# %% [markdown]
# # 4. Picking values with `gather`
#
# How to read one chosen value from each row, how to write values back with `scatter`, where the gradient goes, and why
# a wrong index so often gives a wrong answer with no error.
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
import warnings

import matplotlib.pyplot as plt

from autograder.display.figures.gather import plot_gather, plot_gather_gradient
from autograder.lessons.data import load_digits
from autograder.notebook import solved, training_device

# %% [markdown]
# ## A loss that runs and teaches nothing
#
# A classifier gives each image ten log-probabilities, one for each digit. The loss picks the one at the image's label,
# changes its sign, and takes the mean over the batch. We train twice from the same start: with PyTorch's own loss, and
# with a line that seems to say the same thing. Neither gives an error.


# %%
def train_on_digits(backward, device="cpu"):
    """`backward(log_probs, labels)` must fill the gradients. Returns the model and its test accuracy at each step."""
    digits = load_digits(device)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10), nn.LogSoftmax(dim=1)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    accuracy = []
    for images, labels in list(zip(digits.train_x.split(100), digits.train_y.split(100), strict=True)) * 5:
        optimizer.zero_grad()
        backward(model(images), labels)
        optimizer.step()
        accuracy.append(100 * (model(digits.test_x).argmax(dim=1) == digits.test_y).float().mean().item())
    return model, accuracy


def plot_accuracy(runs, device="cpu"):
    plt.figure(figsize=(7, 3))
    for (label, backward), style in zip(runs.items(), ["-", "--", ":"], strict=False):
        plt.plot(train_on_digits(backward, device)[1], style, linewidth=2.5, label=label)
    plt.xlabel("step")
    plt.ylabel("test digits right (%)")
    plt.ylim(0, 100)
    plt.legend(loc="center right")
    plt.show()


def built_in(log_probs, labels):
    F.nll_loss(log_probs, labels).backward()


def by_slicing(log_probs, labels):
    (-log_probs[:, labels].mean()).backward()


plot_accuracy({"F.nll_loss(log_probs, labels)": built_in, "-log_probs[:, labels].mean()": by_slicing})

# %% [markdown]
# The second model jumps up and down, but it does not improve. Guessing gives 10%.
#
# A small table shows why. In each of its
# numbers, the first digit marks the row and the second marks the column.
#
# **Predict:** we want column 2 of the first row and column 0 of the second, so `[12, 20]`. What do we get?

# %%
x = torch.tensor([[10, 11, 12], [20, 21, 22]])
print(x[:, torch.tensor([2, 0])])

# %% [markdown]
# *Every* row gave *both* columns. So the loss paired each image with the labels of all the images, and `mean()` hid
# the wrong shape. We need a different position in each row. That is the job of `gather`.
#
# ## One rule
#
# `x.gather(dim, index)`, or `torch.gather(x, dim, index)`, fills one result cell for each cell of `index`. An index
# cell starts from **its own position**, replaces the coordinate `dim` with **the number that it holds**, and reads `x`
# there:
#
# | `dim` | Rule | In words |
# |---|---|---|
# | 1 | `result[i, j] = x[i, index[i, j]]` | Stay in your row. The number chooses the column. |
# | 0 | `result[i, j] = x[index[i, j], j]` | Stay in your column. The number chooses the row. |
#
# So the result always has the shape of `index`.
#
# **Predict:** the two pictures use the same `x` and the same `index`. What is the result for `dim=1`? And for `dim=0`?

# %%
x = torch.tensor([[10, 11, 12], [20, 21, 22], [30, 31, 32]])
index = torch.tensor([[2, 0], [1, 1]])
plot_gather(x, 1, index)
plot_gather(x, 0, index)

# %% [markdown]
# A cell may be read twice, or never. The index may also be smaller than `x`. In the first picture it has no row 2, so
# row 2 of `x` is never read. That freedom is what makes wrong indices silent.
#
# **Predict:** each call tries to pick column 1 of the first row and column 0 of the second, so `[11, 20]`. Which one
# does? Which ones raise an error?

# %%
x = torch.tensor([[10, 11, 12], [20, 21, 22]])
for label, dim, index in [
    ("a column, dim=1", 1, [[1], [0]]),
    ("a row, dim=1", 1, [[1, 0]]),
    ("a column, dim=0", 0, [[1], [0]]),
    ("a flat list", 1, [1, 0]),
    ("floats", 1, [[1.0], [0.0]]),
    ("three rows", 1, [[1], [0], [0]]),
]:
    try:
        print(f"{label:16}", x.gather(dim, torch.tensor(index)).tolist())
    except RuntimeError as error:
        print(f"{label:16} RuntimeError:", *str(error).partition(" int")[0].split()[:9], "...")

# %% [markdown]
# `gather` refuses an index with the wrong number of axes, an index of floats, and an index that is longer than `x`
# along an axis other than `dim`. It cannot know that you meant a column and passed a row, or that you meant the other
# `dim`. Use `torch.int64` for an index: it is what `torch.arange(n)` and `argmax` give.
#
# You will often add an axis of size 1 to make an index, and remove it from the result.
#
# **Predict:** this is a batch of one sample. What are the three shapes?

# %%
column = torch.tensor([7]).unsqueeze(1)
print("unsqueeze(1):   ", tuple(column.shape))
print("then squeeze(1):", tuple(column.squeeze(1).shape))
print("or squeeze():   ", tuple(column.squeeze().shape))

# %% [markdown]
# With no argument, `squeeze()` removes the batch axis too. Always name the axis.
#
# Two rules hold for **every exercise** in this lesson:
#
# - Leave the inputs unchanged.
# - Work on the device of the inputs, which may be a GPU. A new tensor is made on the CPU unless you say otherwise, so
#   write, for example, `torch.arange(n, device=a.device)`. The tests check this even if you have no GPU.

# %% [markdown] exercise="diagonal_2d" points=2 minutes=8 difficulty="easy" core=true
# Return the diagonal of the matrix `a`: the values `a[0, 0]`, `a[1, 1]` and so on.
#
# - `a` has shape (H, W), and both sizes are at least 1. The result has shape (min(H, W),) and the dtype of `a`.
# - Read the values with `gather`: its index must be what picks out the diagonal.
#
# Example: `[[1, 2, 3], [4, 5, 6]]` gives `[1, 5]`, and `[[1, 2], [3, 4], [5, 6]]` gives `[1, 4]`.


# %% answer="diagonal_2d"
def diagonal_2d(a) -> torch.Tensor:
    ### BEGIN SOLUTION
    index = torch.arange(min(a.shape), device=a.device).unsqueeze(1)
    return a.gather(1, index).squeeze(1)
    ### END SOLUTION


# %% [markdown]
# ## Three axes
#
# The rule stays the same: replace one coordinate and keep the others. For `dim=2` it is
# `result[c, i, j] = cube[c, i, index[c, i, j]]`.
#
# Here is a stack of two matrices, which we call *channels*. Their diagonals are `[1, 4]` and `[5, 8]`. We will get them
# in three ways, with indices written by hand.
#
# **Way 1: two gathers.** The first copies each row's diagonal value along the whole row. The second takes column 0
# from row 0 and column 1 from row 1, which lays those values side by side.
#
# **Predict:** the first index is 0 everywhere in row 0, and 1 everywhere in row 1. What does it give?

# %%
cube = torch.tensor([[[1, 2], [3, 4]], [[5, 6], [7, 8]]])

spread = cube.gather(2, torch.tensor([[[0, 0], [1, 1]], [[0, 0], [1, 1]]]))
print("first gather: ", spread.tolist())
rows = spread.gather(1, torch.tensor([[[0, 1]], [[0, 1]]]))
print("second gather:", rows.tolist(), "with shape", tuple(rows.shape))

# %% [markdown]
# That works, but it reads each value twice, and an axis of size 1 is still left.
#
# **Way 2: gather, then view.** Read each value once, as a column. Then `view` gives the same four numbers a new shape.
#
# **Way 3: one gather.** Lay each channel out as one row. The diagonal is then at positions 0 and 3, and the result has
# the right shape at once.

# %%
columns = cube.gather(2, torch.tensor([[[0], [1]], [[0], [1]]]))
print("way 2:", columns.tolist(), "->", columns.view(2, 2).tolist())

flat = cube.reshape(2, 4)
print("way 3:", flat.tolist(), "->", flat.gather(1, torch.tensor([[0, 3], [0, 3]])).tolist())

# %% [markdown]
# Way 3 uses `reshape`, not `view`, for a reason. A tensor's *memory layout* is the order in which its values are
# stored. Transposing or slicing moves no values, so the rows may no longer follow each other in memory. `gather` does
# not mind, but `view` does:

# %%
transposed = cube.transpose(1, 2)
print("gather: ", transposed.gather(2, torch.tensor([[[1]], [[1]]])).tolist())
print("reshape:", transposed.reshape(2, 4).tolist())
try:
    transposed.view(2, 4)
except RuntimeError as error:
    print("view:    RuntimeError:", *str(error).split()[:5], "...")

# %% [markdown]
# ### The index does not broadcast
#
# Arithmetic *broadcasts*: it repeats an axis of size 1 to match the other tensor.
#
# **Predict:** both channels need the same index, so we write it only once, with shape (1, 1, 1). It asks for column 1
# of the first row. How many values come back?

# %%
index = torch.tensor([[[1]]])
print("gather:         ", cube.gather(2, index).tolist())
print("gather, expand: ", cube.gather(2, index.expand(2, 1, 1)).tolist())
print("take_along_dim: ", cube.take_along_dim(index, dim=2).tolist())

# %% [markdown]
# One index cell gives one value, so the second channel is lost, with no error. `expand` repeats an axis of size 1.
# `take_along_dim` is a `gather` that first expands the index along **all** the other axes, here the rows too. The tests
# accept it wherever an exercise asks for `gather`. But along those axes its index must have size 1 or the full size.
# With 2 index rows for a matrix of 3 rows, only `gather` works:

# %%
x, index = torch.tensor([[10, 11], [20, 21], [30, 31]]), torch.tensor([[1], [1]])
print("gather:        ", x.gather(1, index).tolist())
try:
    x.take_along_dim(index, dim=1)
except RuntimeError as error:
    print("take_along_dim:", type(error).__name__)

# %% [markdown] exercise="diagonal_3d" points=3 minutes=15 difficulty="medium" core=true
# `a` has shape (C, H, W). Return the diagonal of each channel, with shape (C, min(H, W)).
#
# - Read the values with `gather`: its index must be what picks out the diagonal.
# - All three sizes are at least 1. `a` may have any dtype, device and memory layout. The result keeps the dtype and the
#   device.
# - Gradients must flow from the result back to `a`, and `a` must not change.
#
# Example: `torch.arange(12).reshape(2, 2, 3)` gives `[[0, 4], [6, 10]]`.


# %% answer="diagonal_3d"
def diagonal_3d(a) -> torch.Tensor:
    ### BEGIN SOLUTION
    channels, height, width = a.shape
    n = min(height, width)
    index = torch.arange(n, device=a.device).view(1, n, 1).expand(channels, n, 1)
    return a.gather(2, index).squeeze(2)
    ### END SOLUTION


# %% [markdown]
# ## Positions that do not exist
#
# So far we made the indices ourselves. Labels come from data, and data can be wrong. We compare `gather` with plain
# indexing, which takes one tensor of rows and one of columns: `x[rows, columns]` reads `x[rows[i], columns[i]]` for
# each `i`.
#
# **Predict:** a row has three columns. Which way refuses column −1? Which refuses column 9?

# %%
x = torch.tensor([[10, 11, 12]])
ways = {
    "gather": lambda column: x.gather(1, torch.tensor([[column]])),
    "x[rows, columns]": lambda column: x[torch.tensor([0]), torch.tensor([column])],
}
for label, read in ways.items():
    for column in [-1, 9]:
        try:
            outcome = read(column).item()
        except (RuntimeError, IndexError) as error:
            outcome = type(error).__name__
        print(f"{label:17} column {column:2}: {outcome}")

# %% [markdown]
# Only `gather` refuses both. Plain indexing counts a negative position from the end, so a label of −1 that meant
# "unknown" becomes the last class.
#
# Do not trust `take_along_dim` to refuse a position. In PyTorch 2.13, `x.take_along_dim(torch.tensor([[9]]), dim=1)`
# gives 10 with no error: after the last column, it starts again at column 0. Try it in your version.
#
# This is all on the CPU. On a CUDA GPU, the error for a bad index is a *device-side assert*, and after it you must
# restart the kernel. So test the range of the labels yourself, before you use them.
#
# `take_along_dim` has one more trap. **Predict:** we want `[12, 20]` again. What if we forget `dim`?

# %%
x = torch.tensor([[10, 11, 12], [20, 21, 22]])
print(x.take_along_dim(torch.tensor([[2], [0]])))

# %% [markdown]
# With no `dim` it flattens `x`, so small positions all land in the first row.

# %% [markdown] exercise="pick_labels" points=2 minutes=10 difficulty="easy" core=true
# `scores` is a float tensor of shape (N, C), and `labels` is an int64 tensor of shape (N,). Both sizes are at least 1.
# Return each row's score at its own label, with shape (N,). From here on, use any way of indexing that you like.
#
# - If any label is outside 0 to C − 1, raise `ValueError`. Test this before you use the labels as positions.
# - The scores are float32 or float64, and the result keeps their dtype. A class that is ruled out scores `-inf`.
# - Gradients must flow back to `scores`.
#
# Example: `[[10., 11., 12.], [20., 21., 22.]]` with the labels `[2, 0]` gives `[12., 20.]`. The labels `[2, -1]` raise
# `ValueError`.


# %% answer="pick_labels"
def pick_labels(scores, labels) -> torch.Tensor:
    ### BEGIN SOLUTION
    classes = scores.shape[1]
    if ((labels < 0) | (labels >= classes)).any():
        raise ValueError(f"Every label must be between 0 and {classes - 1}.")
    return scores.gather(1, labels.unsqueeze(1)).squeeze(1)
    ### END SOLUTION


# %% [markdown]
# ## Sequences and padding
#
# A language model reads a sequence of *tokens*, which are numbered pieces of text. At each position it gives one raw
# score, a *logit*, to each possible token. `log_softmax` normalises the logits into log-probabilities.
#
# **Predict:** it would be less work to pick the label's logit first, and normalise only that. Is the result the same?

# %%
logits = torch.tensor([[0.0, 1.0, 2.0], [0.0, 1.0, 2.0]])
index = torch.tensor([[2], [0]])
for label, result in [
    ("normalise, then pick", logits.log_softmax(dim=1).gather(1, index)),
    ("pick, then normalise", logits.gather(1, index).log_softmax(dim=1)),
]:
    print(f"{label}:", [round(value, 3) for value in result.flatten().tolist()])

# %% [markdown]
# A logit that is normalised alone has probability 1, whatever its value. Normalise first.
#
# Sequences differ in length, so the short ones in a batch are filled up with *padding*. Its label is usually −100,
# because `cross_entropy` and `nll_loss` skip that label. The binary losses do not: they take it for a target.

# %%
print("binary loss for a logit of 1 and the label -100:", end=" ")
print(round(F.binary_cross_entropy_with_logits(torch.tensor(1.0), torch.tensor(-100.0)).item()))

# %% [markdown]
# **Predict:** the first label below is padding, so only the 20 should count. What do the three attempts give?

# %%
x = torch.tensor([[10.0, 11.0, 12.0], [20.0, 21.0, 22.0]])
labels = torch.tensor([-100, 0])
print("nll_loss:       ", -F.nll_loss(x, labels, reduction="sum").item())
try:
    x.gather(1, labels.unsqueeze(1))
except RuntimeError as error:
    print("gather:          RuntimeError:", *str(error).split()[:6])
print("clamp and gather:", x.gather(1, labels.clamp(min=0).unsqueeze(1)).sum().item())

# %% [markdown]
# `gather` knows nothing about padding. Clamping stops the error, but now the padding reads a real value, the 10. You
# need two steps: give the padding a valid position, **and** remove what it reads.

# %% [markdown] exercise="sequence_log_probs" points=3 minutes=15 difficulty="medium" core=true
# `logits` has shape (B, T, V): B sequences, T positions and V possible tokens. `labels` is an int64 tensor of shape
# (B, T). `logits[b, t]` holds the scores for `labels[b, t]`, so no shift is needed. Return, with shape (B,), the
# **sum** of the log-probabilities of each sequence's labels.
#
# - The label −100 is padding. It may be anywhere, and it adds nothing. A sequence that is all padding gives 0.
# - B and T may be 1, and V is at least 2. The logits are float32 and finite, but they may be in the hundreds.
# - Gradients must flow back to `logits`, unless every label is padding.
#
# Example: with V = 2 and all logits 0, each token has probability ½. The labels `[[1, 0], [0, -100]]` give
# `[-1.386, -0.693]`.


# %% answer="sequence_log_probs"
def sequence_log_probs(logits, labels) -> torch.Tensor:
    ### BEGIN SOLUTION
    padding = labels == -100
    index = labels.masked_fill(padding, 0).unsqueeze(2)
    picked = logits.log_softmax(dim=2).gather(2, index).squeeze(2)
    return picked.masked_fill(padding, 0.0).sum(dim=1)
    ### END SOLUTION


# %% [markdown]
# ### Where does a sequence end?
#
# To classify a text, a model often uses the vector at its last real token. A *mask* says where the real tokens are: 1
# for real, 0 for padding. Some programs pad on the right, and others pad on the left.
#
# **Predict:** the last real tokens below are 2 and 4. Which of the two popular recipes finds both?

# %%
tokens = torch.tensor([[1, 2, 3, 4], [1, 2, 3, 4]])
mask = torch.tensor([[1, 1, 0, 0], [0, 0, 1, 1]])
print("the last column:  ", tokens[:, -1].tolist())
print("the count minus 1:", tokens.gather(1, mask.sum(dim=1, keepdim=True) - 1).flatten().tolist())

# %% [markdown]
# Neither. Each works for one side only, so the code reads the wrong token when somebody changes the padding.

# %% [markdown] exercise="last_token" points=3 minutes=12 difficulty="medium" core=false
# `hidden` has shape (B, T, D): a vector of D features at each position. `mask` is an int64 tensor of ones and zeros,
# with shape (B, T). Return the vector at each sequence's last real token, with shape (B, D).
#
# - Each row of `mask` has at least one 1. The zeros may be on the left, on the right or in the middle.
# - The features are finite, and float32 or float64. The result keeps their dtype.
# - Any size may be 1. Gradients must flow back to `hidden`.
#
# Example: for the mask `[[1, 1, 0], [0, 1, 1]]`, the two rows of the result are `hidden[0, 1]` and `hidden[1, 2]`.


# %% answer="last_token"
def last_token(hidden, mask) -> torch.Tensor:
    ### BEGIN SOLUTION
    batch, length, features = hidden.shape
    last = (mask * torch.arange(length, device=mask.device)).amax(dim=1)
    index = last.view(batch, 1, 1).expand(batch, 1, features)
    return hidden.gather(1, index).squeeze(1)
    ### END SOLUTION


# %% [markdown]
# ## Writing back with `scatter`
#
# `scatter` follows the same arrows as `gather`, but it writes. For `dim=1`:
#
# | Call | Rule |
# |---|---|
# | `x.gather(1, index)` | `result[i, j] = x[i, index[i, j]]` |
# | `x.scatter(1, index, values)` | start from a copy of `x`, then `result[i, index[i, j]] = values[i, j]` |
#
# `sort` and `topk` return two tensors: the values, and the positions that they came from. Those positions are an index,
# ready for `gather` or `scatter`.
#
# **Predict:** we sort a row and try to undo it. Does a second `gather` with the same index bring the row back?

# %%
for row in [[30, 20, 10], [30, 10, 20]]:
    values, index = torch.tensor(row).sort()
    again = values.gather(0, index)
    back = torch.zeros_like(values).scatter(0, index, values)
    print(f"{row}: gather again gives {again.tolist()}, scatter gives {back.tolist()}")

# %% [markdown]
# Only `scatter` undoes the sort for both rows. A reversed row hides the bug, because reversing twice changes nothing.
# Keep that in mind when you choose test data.
#
# `topk(k)` gives the `k` largest values, largest first. Suppose that we want them in the order of the row.
#
# **Predict:** we should get `[8, 9]`. Which way of ordering the positions gives that?

# %%
row = torch.tensor([1, 2, 8, 9])
index = row.topk(2).indices
print("positions:", index.tolist())
for label, ordered in [("index.argsort()", index.argsort()), ("index.sort().values", index.sort().values)]:
    print(f"{label:19} is {ordered.tolist()} and reads {row[ordered].tolist()}")

# %% [markdown]
# `argsort` gives places in the short list of positions, not in the row. They are always 0 to `k - 1`, so they read the
# start of the row.

# %% [markdown] exercise="top_k_and_back" points=3 minutes=15 difficulty="hard" core=false
# Some models save time by sending only the most important items through an expensive layer. `x` is a float32 or float64
# tensor of shape (B, T). The values in a row are finite and all different, and `k` is from 1 to T.
#
# 1. Take the `k` largest values of each row, **in the order that they have in the row**.
# 2. Call `layer` once, on that tensor of shape (B, k). It leaves that tensor unchanged, and returns a new one of
#    the same shape and dtype, with any finite values.
# 3. Return a copy of `x` in which each selected value is replaced by its output. Gradients must flow back to `x`.
#
# Example: with `x = [[7., 1., 9., 8.]]` and `k=3`, `layer` gets `[[7., 9., 8.]]`. If it multiplies by 10, the result is
# `[[70., 1., 90., 80.]]`.


# %% answer="top_k_and_back"
def top_k_and_back(x, k, layer) -> torch.Tensor:
    ### BEGIN SOLUTION
    index = x.topk(k, dim=1).indices.sort(dim=1).values
    return x.scatter(1, index, layer(x.gather(1, index)))
    ### END SOLUTION


# %% [markdown]
# ## The gradient goes back along the arrows
#
# During `backward()`, each operation receives the gradient of the loss with respect to its result. We call that
# `grad_output`, and it has the shape of the result. The operation must turn it into the gradient for its input. You can
# supply it yourself, as in `result.backward(grad_output)`.
#
# `gather` only copies values, so each gradient goes back to the cell that was copied.
#
# **Predict:** `x[1, 1]` is read twice, and the two copies get the gradients 4 and 8. What is its gradient? What is the
# gradient of a cell that was never read?

# %%
x = torch.tensor([[10, 11, 12], [20, 21, 22], [30, 31, 32]])
index = torch.tensor([[2, 0], [1, 1]])
plot_gather_gradient(x, 1, index, grad_output=torch.tensor([[1.0, 2.0], [4.0, 8.0]]))

# %% [markdown]
# Gradients that meet add up, and a cell that was never read gets 0. So to go backwards we need a write that adds.
#
# **Predict:** we send 1, 2 and 4 to the positions 0, 0 and 1, and want `[3, 4]`. Which of the four attempts gives that?

# %%
values, index = torch.tensor([1.0, 2.0, 4.0]), torch.tensor([0, 0, 1])
print("scatter:                ", torch.zeros(2).scatter(0, index, values).tolist())

total = torch.zeros(2)
total[index] += values
print("total[index] += values: ", total.tolist())

total = torch.zeros(2)
total.scatter_add(0, index, values)
print("scatter_add, on its own:", total.tolist())

total = total.scatter_add(0, index, values)
print("scatter_add, assigned:  ", total.tolist())

# %% [markdown]
# `scatter` keeps only one write for each position, and PyTorch does not promise which. Even `+=` keeps only one: it
# reads all the old values, adds, and then writes. `scatter_add` adds them all, but it returns a new tensor. Only the
# forms that end in `_`, such as `scatter_add_`, work in place.
#
# Repeated positions in `scatter` also give a wrong gradient. The 1 below is overwritten and has no effect on the sum,
# but it still gets a gradient:

# %%
values = torch.tensor([1.0, 2.0, 4.0], requires_grad=True)
torch.zeros(2).scatter(0, index, values).sum().backward()
print(values.grad)

# %% [markdown] exercise="gather_backward" points=3 minutes=12 difficulty="medium" core=true
# A tensor `x` with the given `shape` went through `x.gather(dim, index)`, and the result got the gradient
# `grad_output`. Return the gradient for `x`. Compute it yourself, without autograd.
#
# - `shape` is a tuple with one or more sizes, and `dim` may be negative.
# - `index` is an int64 tensor that `gather` accepts. It may repeat positions, and it may be smaller than `x`, but it
#   is not empty.
# - `grad_output` is finite, and may have any float dtype. The result has that dtype.
#
# Example: `grad_output = [[1., 2., 4.]]`, `dim=1`, `index = [[2, 0, 2]]` and `shape=(1, 4)` give `[[2., 0., 5., 0.]]`.


# %% answer="gather_backward"
def gather_backward(grad_output, dim, index, shape) -> torch.Tensor:
    ### BEGIN SOLUTION
    return grad_output.new_zeros(shape).scatter_add(dim, index, grad_output)
    ### END SOLUTION


# %% [markdown]
# ## One result for each group
#
# `scatter_reduce` combines the values that meet in other ways, such as `"mean"`, or `"amax"` for the largest.
#
# **Predict:** we send −2 and −4 to position 0 of a tensor of zeros. What are their mean and their maximum?

# %%
values, index = torch.tensor([-2.0, -4.0]), torch.tensor([0, 0])
for how in ["mean", "amax"]:
    default = torch.zeros(2).scatter_reduce(0, index, values, how)
    without = torch.zeros(2).scatter_reduce(0, index, values, how, include_self=False)
    print(f"{how}: {default.tolist()} by default, {without.tolist()} with include_self=False")

# %% [markdown]
# By default, the zero that was already there counts as a member of the group. Position 1 receives nothing, so it keeps
# its zero in both modes.
#
# Two earlier traps come back when we write.
#
# **Predict:** first we add up two rows of ones, with an index of shape (2, 1). Then we mark the positions 0 and 2 with
# a 1, from a list whose last entry, −1, is padding and writes a 0. Do we get `[[2, 2]]` and `[1, 0, 1]`?

# %%
print("index not expanded:", torch.zeros(1, 2).scatter_add(0, torch.tensor([[0], [0]]), torch.ones(2, 2)).tolist())

index = torch.tensor([0, 2, -1])
real = index >= 0
print("padding clamped:   ", torch.zeros(3).scatter(0, index.clamp(min=0), real.float()).tolist())
print("padding removed:   ", torch.zeros(3).scatter(0, index[real], 1.0).tolist())

# %% [markdown]
# The index does not broadcast here either. And clamping is more dangerous than it was for reading: the padding lands on
# position 0 and can erase a real entry, which no mask can repair afterwards. Remove the padding before you write.
# The last line also shows that `scatter` accepts a single number, which it writes at every position in the index.

# %% [markdown] exercise="segment_mean" points=3 minutes=15 difficulty="medium" core=false
# `values` is a float32 tensor of shape (N, D). `segments` is an int64 tensor of shape (N,) that puts each row in one of
# `count` groups, numbered from 0, in any order. Return the mean row of each group, with shape (count, D).
#
# - A group with no rows gets zeros.
# - A row marked −1 is padding and belongs to no group. Every row may be padding.
# - Any size may be 1. All the values are finite, also those of the padding.
# - Gradients must flow back to `values`, and be finite. If every row is padding, none is needed.
#
# Example: `values = [[2.], [9.], [4.], [7.]]`, `segments = [0, -1, 0, 2]` and `count=4` give
# `[[3.], [0.], [7.], [0.]]`.


# %% answer="segment_mean"
def segment_mean(values, segments, count) -> torch.Tensor:
    ### BEGIN SOLUTION
    real = segments != -1
    rows = values[real]
    index = segments[real].unsqueeze(1).expand_as(rows)
    zeros = values.new_zeros(count, values.shape[1])
    return zeros.scatter_reduce(0, index, rows, "mean", include_self=False)
    ### END SOLUTION


# %% [markdown]
# ## The axis that you forgot to remove
#
# The index of `gather` does not broadcast, but the result does, like any other tensor.
#
# **Predict:** the picked values below equal the targets exactly. What is the mean squared error?

# %%
x = torch.tensor([[10.0, 11.0, 12.0], [20.0, 21.0, 22.0]])
picked = x.gather(1, torch.tensor([[2], [0]]))
targets = torch.tensor([12.0, 20.0])
print("differences:", (picked - targets).tolist())
print("mean squared error:", (picked - targets).square().mean().item())

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    print("F.mse_loss:", F.mse_loss(picked, targets).item(), "and a", caught[0].category.__name__)

# %% [markdown]
# Shapes (2, 1) and (2,) broadcast to (2, 2), so each prediction is compared with every target. The best that a model
# can then do is to predict the mean target everywhere. The built-in loss at least warns; your own formula does not.
#
# This bug is common in *deep Q-learning*, where a network learns to play a game. For a state of the game, it predicts
# one value for each possible action: the total reward that will follow. The player takes an action, gets a reward and
# reaches the next state. The prediction for that action is then trained towards a *target*: the reward, plus the best
# value in the next state times a discount `gamma`.

# %% [markdown] exercise="q_loss" points=3 minutes=15 difficulty="medium" core=false
# `q` and `next_q` have shape (B, A): the values of A actions, in this state and in the next. `actions` (int64),
# `rewards` and `done` (bool) have shape (B,). B and A may be 1. The values and rewards are float32 and finite, also
# where the game has ended. `gamma` is a Python float from 0 to 1. For row `i`:
#
# - The prediction is `q[i, actions[i]]`.
# - The target is `rewards[i] + gamma * max(next_q[i])`. If `done[i]` is true the game has ended, and the target is
#   `rewards[i]` alone.
#
# Return the mean squared difference between the two, as a tensor with no axes. Gradients must flow back to `q`, and
# none may flow to `next_q`.
#
# Example: `q = [[1., 5.]]`, `actions = [0]`, `rewards = [1.]`, `next_q = [[2., 4.]]`, `done = [False]` and `gamma=0.5`
# give the prediction 1, the target 3 and the loss `tensor(4.)`.


# %% answer="q_loss"
def q_loss(q, actions, rewards, next_q, done, gamma) -> torch.Tensor:
    ### BEGIN SOLUTION
    prediction = q.gather(1, actions.unsqueeze(1)).squeeze(1)
    future = next_q.detach().amax(dim=1).masked_fill(done, 0.0)
    return F.mse_loss(prediction, rewards + gamma * future)
    ### END SOLUTION


# %% [markdown]
# ## Your functions on real data
#
# Back to the classifier from the start. We train it three times, on your GPU if you have one:
#
# - with PyTorch's own loss;
# - with a loss made from your `pick_labels`;
# - with no loss at all. The loss would be minus the mean of N picked values, so each of them has the gradient −1/N.
#   Your `gather_backward` sends that to `log_probs`, and autograd does the rest.
#
# **Predict:** how close will the three curves be?

# %%
run_device = training_device()


def with_pick_labels(log_probs, labels):
    (-pick_labels(log_probs, labels).mean()).backward()


def with_gather_backward(log_probs, labels):
    grad_output = torch.full((len(labels), 1), -1 / len(labels), device=labels.device)
    log_probs.backward(gather_backward(grad_output, 1, labels.unsqueeze(1), tuple(log_probs.shape)))


if solved("04_gather", "pick_labels", "gather_backward"):
    runs = {"F.nll_loss": built_in, "pick_labels": with_pick_labels, "gather_backward": with_gather_backward}
    plot_accuracy(runs, run_device)

# %% [markdown]
# They lie on top of each other: you have rebuilt `nll_loss`, forwards and backwards.
#
# Which digits does the model find hard? Your `segment_mean` averages its ten probabilities over the test images of each
# digit. That gives a 10×10 table, and your `diagonal_2d` reads the probability of the right answer from it.

# %%
if solved("04_gather", "diagonal_2d", "segment_mean"):
    model, _ = train_on_digits(built_in, run_device)
    digits = load_digits(run_device)
    table = segment_mean(model(digits.test_x).detach().exp(), digits.test_y, 10)
    figure, (left, right) = plt.subplots(1, 2, figsize=(8.5, 3.3), layout="constrained")
    figure.colorbar(left.imshow(table.cpu(), cmap="Blues", vmin=0, vmax=1), label="mean probability")
    left.set(title="segment_mean", xlabel="digit that is scored", ylabel="true digit")
    left.set(xticks=range(10), yticks=range(10))
    right.bar(range(10), diagonal_2d(table).tolist())
    right.set(title="diagonal_2d", xlabel="true digit", ylabel="mean probability of that digit")
    right.set(xticks=range(10), ylim=(0, 1))
    plt.show()

# %% [markdown]
# The shortest bar belongs to the digit that the model is least sure about. Its row in the table shows where the rest of
# the probability went.
#
# ### Written question
#
# A colleague writes the loss as `-log_probs.gather(1, labels.unsqueeze(0)).mean()`, for `log_probs` of shape (N, 10).
# It raises no error, and it passes a test with a batch of one image. Which entries does it read when N is larger? Which
# rows of `log_probs` get a gradient that is not zero, and why? Two or three sentences are enough. (2 points, marked by
# a person. Double-click the cell below to write in it.)

# %% [markdown] question="row_shaped_index"
# The index has shape (1, N), so all its cells are in row 0, and it reads `log_probs[0, labels[j]]` for each `j`: the
# first image's scores at everybody's labels. The gradient goes back only to the cells that were read, so only row 0
# gets one, and it adds up where labels repeat. With one image, the shapes (1, N) and (N, 1) are the same, which is why
# the test passes.

# %% [markdown]
# ## Your score

# %% scoreboard=true

# %% [markdown]
# ## Recap
#
# - An index cell keeps its own position, except along `dim`, where it uses its number. The result has the shape of
#   the index.
# - The index does not broadcast, and one that is too small raises no error. `expand` it.
# - Remove the extra axis with `squeeze(dim)`, before it broadcasts in a loss.
# - Test the range of positions that come from data. For reading, give padding a valid position and mask the result. For
#   writing, remove it first.
# - `scatter` undoes a `gather` that has no repeats. The gradient of `gather` is a `scatter_add` into zeros.
# - Test with sizes that are all different, with a size of 1, and with repeated positions.
#
# In the PyTorch documentation:
# [gather](https://docs.pytorch.org/docs/stable/generated/torch.gather.html),
# [take_along_dim](https://docs.pytorch.org/docs/stable/generated/torch.take_along_dim.html),
# [scatter_](https://docs.pytorch.org/docs/stable/generated/torch.Tensor.scatter_.html),
# [scatter_add_](https://docs.pytorch.org/docs/stable/generated/torch.Tensor.scatter_add_.html),
# [scatter_reduce_](https://docs.pytorch.org/docs/stable/generated/torch.Tensor.scatter_reduce_.html) and
# [Broadcasting semantics](https://docs.pytorch.org/docs/stable/notes/broadcasting.html).

# %% [markdown] tags=["navigation"]
# **Next:** [5. Looking inside a model with hooks](../05_hooks/05_hooks.ipynb) ·
# [Contents and your progress](../contents.ipynb)
