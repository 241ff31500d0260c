# %% [markdown]
# # 12. A pretrained language model
#
# Score text with a real model, look inside it, and fine-tune it with adapters that you write yourself. The lesson ends
# with a model that talks like a pirate, and with one last clinic.
#
# Run the cells in order with **Shift+Enter**. Where you see **Predict**, decide on your answer before you run the
# next cell. Do the core exercises first; the stretch exercises go deeper.
#
# The checks use awkward inputs, as real programs do: any size that an exercise allows, tensors that are not contiguous
# (transposed ones, for example), frozen and tied parameters, and optimizers with several groups. Floats are float32,
# except in `add_lora` and `merge_lora`.

# %% setup=true
import math

import torch
import torch.nn.functional as F
from torch import nn

# %% [markdown]
# The model is `distilgpt2`, a small version of GPT-2 with 82 million parameters. It comes through the package
# `transformers`. The first run of the next cell downloads 354 MB into the Hugging Face cache, and later runs need no
# network. If you already have `config.json`, `tokenizer.json` and `model.safetensors` in a folder, write
# `load_distilgpt2("that/folder")`.
#
# Without the package or the files, the cells that start with `if gpt2` do nothing. You can still solve every exercise.
# The checks use a *stand-in*: a tiny model with the same layers, names and arithmetic. So do not import `transformers`
# in an answer.

# %%
import copy
import tempfile
from pathlib import Path

from autograder.display.figures import language_model as figures
from autograder.lessons.language_model.pirate import WordTokenizer, pirate_talk
from autograder.lessons.language_model.pretrained import load_distilgpt2
from autograder.lessons.language_model.stand_in import TinyGPT2
from autograder.notebook import runnable, solved, training_device

gpt2, tokenizer = load_distilgpt2()

# %% [markdown]
# ## The same prompt, three answers
#
# A *tokenizer* cuts a text into *tokens*, which are words or pieces of words, and gives each one its id. The model
# returns an object whose `.logits` has the shape (B, T, V): for each of the T tokens of each row, a score for each of
# the V tokens that could come next.
#
# We ask for the word after "Thank you very". First the prompt is alone. Then it shares a batch with a longer text, so
# it must be *padded* to the same length. The tokenizer also makes an `attention_mask`, with 1 for a real token and 0
# for padding, and we pass that on.
#
# **Predict:** the model is in evaluation mode, and it knows where the padding is. Do the three runs agree?


# %%
@torch.no_grad()
def show_next_word(label, **inputs):
    best = gpt2(**inputs).logits[0, -1].softmax(dim=0).max(dim=0)
    print(f"{label:21} {tokenizer.decode(best.indices.item())!r:8} {best.values.item():.0%}")


texts = ["Thank you very", "On the first day of the summer holidays, the children went down to the"]
if gpt2:
    show_next_word("alone", **tokenizer(texts[:1], return_tensors="pt"))
    for side in ["right", "left"]:
        batch = tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")
        show_next_word(f"padded on the {side}", **batch)

# %% [markdown]
# There is no error, and two of the three answers are nonsense.
#
# With padding on the right, the logits of the real tokens are fine, because a token never looks at later ones. But we
# read the last column, and that is padding.
#
# With padding on the left, the last column is the right one, and the mask hides the padding. But GPT-2 also adds a
# learned vector for each *position*, and unless you tell it otherwise, it numbers the columns. So it is told that
# "Thank" is the 13th token of a text. `position_ids` gives each token its true position:

# %%
if gpt2:
    places = torch.tensor([12 * [0] + [0, 1, 2], list(range(15))])
    show_next_word("positions and mask", **batch, position_ids=places)
    show_next_word("positions, no mask", input_ids=batch.input_ids, position_ids=places)
    print("padding has the id", tokenizer.pad_token_id, "and the end of a text has", tokenizer.eos_token_id)

# %% [markdown]
# Only with both does it give the 77% again. Note the last line too. GPT-2 has no token for padding, so people pad with
# the token that ends a text, as our loader does. An id therefore cannot tell you what is padding. Only the mask can.
#
# ## Scoring a continuation
#
# How likely does the model find it that a *prompt* goes on in a certain way? Add up the log-probabilities of the
# continuation's tokens. Multiple-choice tests of language models are often marked like this.
#
# In lesson 4, the logits and the labels came lined up. A real model's are not: the logits in column t score the token
# in column **t + 1**. So the first token of the continuation is scored by the last token of the prompt.

# %%
figures.plot_padded_row()

# %% [markdown] exercise="score_continuations" points=4 minutes=18 difficulty="medium" core=true
# `ids` and `mask` are int64 tensors of shape (B, T), with T at least 2. Each row of `ids` holds a prompt and then its
# continuation, with no gap. There may be padding on the left, on the right, or on both sides. `mask` is 1 for a real
# token and 0 for padding. `prompt_lengths`, int64 of shape (B,), has the number of tokens in each prompt, at least 1.
#
# Return, with shape (B,), the **sum** of the log-probabilities of each continuation's tokens.
#
# - A row gets the score that it would get alone, with no padding. An empty continuation gives 0.
# - A real token may have any id, also the one that the padding has.
# - The score must be right also for logits that are far from 0, and for a probability that rounds to 0 (lesson 3).
#   Every logit is finite.
# - Run the model once, on the whole batch, and in the mode that it comes in. It takes `attention_mask=` and
#   `position_ids=`, both of shape (B, T). No position may be negative, not even that of padding.
# - Gradients must flow back into the model. Leave the inputs unchanged.
#
# Example: the row in the picture has a prompt length of 2. If the model gives each of "very", "much" and "!" the
# probability ½, its score is 3 × log ½ = −2.079.


# %% answer="score_continuations"
def score_continuations(model, ids, mask, prompt_lengths) -> torch.Tensor:
    ### BEGIN SOLUTION
    positions = (mask.cumsum(dim=1) - 1).clamp(min=0)
    logits = model(ids, attention_mask=mask, position_ids=positions).logits
    log_probs = logits[:, :-1].log_softmax(dim=2).gather(2, ids[:, 1:, None]).squeeze(2)
    is_scored = mask.bool() & (positions >= prompt_lengths[:, None])
    return (log_probs * is_scored[:, 1:]).sum(dim=1)
    ### END SOLUTION


# %% [markdown]
# **Predict:** which of these continuations gets the lowest score?


# %%
@torch.no_grad()
def scores_of(model, prompt, continuations):
    batch = tokenizer([prompt + one for one in continuations], padding=True, padding_side="left", return_tensors="pt")
    lengths = torch.full((len(continuations),), len(tokenizer.encode(prompt)))
    inputs = [tensor.to(model.device) for tensor in (batch.input_ids, batch.attention_mask, lengths)]
    return score_continuations(model, *inputs).tolist()


if gpt2 and solved("12_language_model", "score_continuations"):
    endings = [" York.", " York, in a small flat near the park.", " soup."]
    for ending, score in zip(endings, scores_of(gpt2, "I live in New", endings), strict=True):
        print(f"{score:4.0f}  I live in New{ending}")

# %% [markdown]
# The good long sentence loses to the short nonsense. Every token adds a negative number, so a sum favours short
# texts. Keep that in mind when you compare continuations of different lengths.
#
# ## Training on a preference
#
# Often nobody can write the perfect answer, but anyone can say which of two answers is better. *Direct preference
# optimization* (DPO) trains on such pairs of a *chosen* and a *rejected* answer.
#
# It keeps a fixed copy of the model from before training, the *reference*. The *gain* of an answer is its score now
# minus its score under the reference. Before any training, every gain is 0, however long the answer is. The loss
# asks that the chosen answer gains more than the rejected one:
#
# $$\text{margin} = \beta\,(\text{gain of chosen} - \text{gain of rejected}), \qquad
# \text{loss} = -\log \operatorname{sigmoid}(\text{margin})$$
#
# **Predict:** with β = 1, which of these models has the lowest loss?

# %%
for gains in [(0, 0), (1, -1), (-5, -9), (-300, 0)]:
    margin = torch.tensor(float(gains[0] - gains[1]))
    print(f"chosen gains {gains[0]:4}, rejected gains {gains[1]:2}: loss = {-margin.sigmoid().log().item():.2f}")

# %% [markdown]
# The best loss belongs to a model that finds the chosen answer *less* likely than before. Only the difference counts.
# And the last loss should be 300: the sigmoid was rounded to 0 before the logarithm saw it (lesson 3).

# %% [markdown] exercise="preference_loss" points=2 minutes=8 difficulty="easy" core=false
# Return the mean of the loss above over B pairs, as a tensor with no axes. `chosen` and `rejected` are the model's
# scores, and `old_chosen` and `old_rejected` are the reference's. All four have the shape (B,). `beta` is a `float`.
#
# - The loss and its gradient must be right also for a margin of exactly 0, and for one in the hundreds, of either sign.
# - Gradients flow to `chosen` and `rejected`. None may reach the reference's scores, even if they require one.
# - Leave the inputs unchanged.
#
# Example: `chosen = [-3.]`, `rejected = [-6.]`, `old_chosen = [-4.]`, `old_rejected = [-3.]` and `beta = 0.5` give the
# gains 1 and −3, the margin 2 and the loss `0.127`.


# %% answer="preference_loss"
def preference_loss(chosen, rejected, old_chosen, old_rejected, beta) -> torch.Tensor:
    ### BEGIN SOLUTION
    chosen_gain = chosen - old_chosen.detach()
    rejected_gain = rejected - old_rejected.detach()
    margin = beta * (chosen_gain - rejected_gain)
    return -F.logsigmoid(margin).mean()
    ### END SOLUTION


# %% [markdown]
# Does a chosen answer really lose in training? We train the stand-in on one pair, with your two functions. The two
# answers differ only in their last token, as the answers of a real pair often differ in a few words.


# %%
def train_on_one_pair():
    torch.manual_seed(0)
    model = TinyGPT2(vocabulary=20, width=16, dropout=False)
    ids = torch.tensor([[1, 2, 3, 4, 5, 6, 7], [1, 2, 3, 4, 5, 6, 8]])
    pair = ids, torch.ones_like(ids), torch.tensor([2, 2])
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(30):  # First it learns both answers, as a pretrained model has.
        optimizer.zero_grad()
        (-score_continuations(model, *pair).sum()).backward()
        optimizer.step()

    old, losses, gains = score_continuations(model, *pair).detach(), [], []
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    for _ in range(40):
        scores = score_continuations(model, *pair)
        loss = preference_loss(scores[:1], scores[1:], old[:1], old[1:], 0.5)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        gains.append((scores - old).tolist())
    figures.plot_preference_run(losses, gains)


if solved("12_language_model", "score_continuations", "preference_loss"):
    train_on_one_pair()

# %% [markdown]
# The loss falls, and both answers become less likely. So in a real run, plot the two gains, and not only the loss.
#
# ## Inside the model
#
# The stand-in has the same modules as the real model, and here is all that they do:
#
# | Module | Job |
# |---|---|
# | `model.transformer.wte`, `.wpe` | Look up a vector for each token and for each position. The two are added. |
# | `model.transformer.h[0]`, `[1]`, ... | The *blocks*. Each reads the vectors, and adds something to them. |
# | `model.transformer.ln_f` | A last LayerNorm. |
# | `model.lm_head` | A linear layer that turns each vector into V logits. |
#
# The vectors are called *hidden states*. They have the shape (B, T, D) from the first block to the last. So we can
# send those of an early block through the last two modules, and see what the model would say if it stopped there.
# That is called the *logit lens*.
#
# A forward hook (lesson 5) can get them, but there is a trap. In new versions of `transformers` a block returns the
# hidden states, and in older ones, such as 4.57, a tuple that holds them. The stand-in can do both.
#
# **Predict:** a hook that was written for tuples reads `output[0]`. What happens when it meets a tensor?

# %%
for tuples in [True, False]:
    tiny = TinyGPT2(vocabulary=20, width=8, tuples=tuples)
    tiny.transformer.h[0].register_forward_hook(lambda _, args, output: print(type(output).__name__, output[0].shape))
    tiny(torch.zeros(3, 5, dtype=torch.long))

# %% [markdown]
# No error: it takes the first row of the batch, and drops the rest.
#
# The real model and the stand-in also return their hidden states with no hook, if you pass
# `output_hidden_states=True`.
#
# **Predict:** `distilgpt2` has 6 blocks. How many tensors come back, and is the last one the output of the last block?

# %%
if gpt2:
    with torch.no_grad():
        result = gpt2(**tokenizer("Thank you very", return_tensors="pt"), output_hidden_states=True)
        print(len(result.hidden_states), "tensors")
        last = result.hidden_states[-1]
        for label, states in [("lm_head(ln_f(last))", gpt2.transformer.ln_f(last)), ("lm_head(last)", last)]:
            print(f"{label:19} gives the logits:", torch.allclose(gpt2.lm_head(states), result.logits, atol=1e-3))

# %% [markdown]
# The first of the seven is the *input* of block 0. The last has already been through `ln_f`, and the others have not.

# %% [markdown] exercise="logit_lens" points=3 minutes=12 difficulty="medium" core=false
# `ids` has the shape (B, T), with no padding. The model comes in evaluation mode, and has L blocks. Return a tensor of
# shape (L, B, T, V). Its entry `i` holds the logits that the model would give if block `i` were its last block.
#
# - A block may return a tensor, or a tuple with that tensor as its only item.
# - The result does not require a gradient.
# - Leave the model and `ids` as you found them. No hook of yours stays, even if the model raises an error, and other
#   people's hooks do stay.
#
# Example: `logit_lens(model, ids)[-1]` equals `model(ids).logits`.


# %% answer="logit_lens"
def logit_lens(model, ids) -> torch.Tensor:
    ### BEGIN SOLUTION
    states = []

    def record(module, args, output):
        states.append(output[0] if isinstance(output, tuple) else output)

    handles = [block.register_forward_hook(record) for block in model.transformer.h]
    try:
        with torch.no_grad():
            model(ids)
            return model.lm_head(model.transformer.ln_f(torch.stack(states)))
    finally:
        for handle in handles:
            handle.remove()
    ### END SOLUTION


# %%
if gpt2 and solved("12_language_model", "logit_lens"):
    sentence = tokenizer("My sister lost all of", return_tensors="pt").input_ids
    figures.plot_lens(logit_lens(gpt2, sentence)[:, 0], sentence[0], tokenizer.decode)

# %% [markdown]
# Read the last column from the bottom up. The first block offers "the", which would fit after any "of". Only the last
# two blocks say "her", which needs the word "sister" from three tokens earlier.
#
# ## Patching: where does the model keep a fact?
#
# The lens shows what *could* be read from a hidden state. It does not show what the later blocks really use. For that
# we must change something.
#
# Take two prompts that differ in one thing: "The girl said that" goes on with "she", and "The boy said that" with "he".
# Run the model on the first, the *source*, and keep one hidden state. Then run it on the second, the *target*, and put
# that state in. If the answer turns to "she", that state carries the fact. This is *activation patching*.

# %% [markdown] exercise="patch_activation" points=3 minutes=15 difficulty="medium" core=false
# `source` and `target` are ids of the same shape, (B, T), with no padding. Return the logits of `target`, with shape
# (B, T, V), from a run with one change. In the **output** of `model.transformer.h[block]`, the vector at `position` is
# the one that the same row of `source` has there.
#
# - `block` counts from 0. `position` does too, or it is −1, which means the last one.
# - The result may require a gradient, but it need not.
# - The model comes in evaluation mode. A block may return a tensor, or a tuple with that tensor as its only item. Your
#   hook may edit that tensor in place, or return a new output of the same kind.
# - Leave the model and the ids as you found them. No hook of yours stays, even if the model raises an error, and other
#   people's hooks do stay.
#
# Example: if you patch the last block at position 2, the logits in column 2 are those of `source`. All the other
# columns are those of `target`.


# %% answer="patch_activation"
def patch_activation(model, source, target, block, position) -> torch.Tensor:
    ### BEGIN SOLUTION
    kept = []

    def record(module, args, output):
        kept.append(output[0] if isinstance(output, tuple) else output)

    def patch(module, args, output):
        states = output[0] if isinstance(output, tuple) else output
        states[:, position] = kept[0][:, position]

    layer = model.transformer.h[block]
    with torch.no_grad():
        with layer.register_forward_hook(record):  # A handle removes its hook at the end of a `with` block.
            model(source)
        with layer.register_forward_hook(patch):
            return model(target).logits
    ### END SOLUTION


# %% [markdown]
# We patch each block at each position from "boy" on, and measure how far the answer moves from "he" to "she".
#
# **Predict:** does it help to patch "boy" in the last block? And to patch "that" in the first?


# %%
@torch.no_grad()
def show_patches():
    girl, boy = (tokenizer(f"The {who} said that", return_tensors="pt").input_ids for who in ["girl", "boy"])
    she, he = tokenizer.encode(" she he")

    def lead(logits):
        return (logits[0, -1, she] - logits[0, -1, he]).item()

    low, high = lead(gpt2(boy).logits), lead(gpt2(girl).logits)
    leads = [[lead(patch_activation(gpt2, girl, boy, block, place)) for place in [1, 2, 3]] for block in range(6)]
    figures.plot_patches([[(one - low) / (high - low) for one in row] for row in leads], ["boy", "said", "that"])


if gpt2 and solved("12_language_model", "patch_activation"):
    show_patches()

# %% [markdown]
# In the early blocks the fact sits at "boy". Then attention copies it to the last position, where the prediction is
# made. After that it is too late to patch "boy": no later block reads it.
#
# ## Steering
#
# We can also *add* to a hidden state. The difference between the states of "ocean" and "office" is a direction that
# means, roughly, "more sea". We will add it while the model writes.
#
# A model writes in a loop: run it, take the token with the highest logit in the last column, append that token, and
# run it again. That is *greedy* generation. Each pass of this simple loop computes all the positions again, so an edit
# from the pass before is gone unless you make it again.

# %% [markdown] exercise="steer" points=4 minutes=18 difficulty="hard" core=false
# `prompt` has the shape (B, T), with no padding. Write `count` more tokens for each row, greedily, and return only
# those, as int64 with shape (B, `count`). `count` is at least 1, and no token ends a row early.
#
# - `direction` has the shape (D,). Add it, as it is, to the output of `model.transformer.h[block]`.
# - In every pass, add it at the **last token of the prompt and at every token after it**, and nowhere else.
# - Write the loop yourself, and give the model the whole sequence each time. The stand-in has no `generate`.
# - The model comes in evaluation mode. A block may return a tensor, or a tuple with that tensor as its only item. Your
#   hook may edit that tensor in place, or return a new output of the same kind.
# - Leave the model and the inputs as you found them. No hook of yours stays, even if the model raises an error, and
#   other people's hooks do stay.
#
# Example: with T = 4 and `count=3`, the three passes steer the positions [3], then [3, 4], and then [3, 4, 5].


# %% answer="steer"
def steer(model, prompt, block, direction, count) -> torch.Tensor:
    ### BEGIN SOLUTION
    length = prompt.shape[1]

    def push(module, args, output):
        states = output[0] if isinstance(output, tuple) else output
        states[:, length - 1 :] += direction

    ids = prompt
    with torch.no_grad(), model.transformer.h[block].register_forward_hook(push):
        for _ in range(count):
            best = model(ids).logits[:, -1].argmax(dim=1)
            ids = torch.cat([ids, best[:, None]], dim=1)
    return ids[:, length:]
    ### END SOLUTION


# %%
@torch.no_grad()
def show_steering(block=2):
    ids = tokenizer(["I think about the ocean", "I think about the office"], return_tensors="pt").input_ids
    ocean, office = gpt2(ids, output_hidden_states=True).hidden_states[block + 1][:, -1]
    prompt = tokenizer("Yesterday I went to the", return_tensors="pt").input_ids
    for strength in [0, 0.5, 2]:
        written = steer(gpt2, prompt, block, strength * (ocean - office), 6)
        print(f"strength {strength:3}: Yesterday I went to the{tokenizer.decode(written[0])}")


if gpt2 and solved("12_language_model", "steer"):
    show_steering()

# %% [markdown]
# A small push changes the subject. A large one breaks the sentence. No weight has changed, so the effect ends with the
# hook. To change the model for good, we train it.
#
# ## LoRA: train a small correction
#
# To train all the weights with AdamW, you store four numbers for each: the weight, its gradient and two averages
# (lesson 10). *LoRA*, or low-rank adaptation, freezes the model. Beside a few of its linear layers it puts an
# *adapter*: two thin matrices, `A` and `B`. The input goes through `A` down to a few features, whose number is the
# *rank*, and through `B` up again. The result is a correction, which is added to the layer's own output.

# %%
figures.plot_adapter()

# %% [markdown]
# Training should start from the pretrained model, so the correction must start at zero.
#
# **Predict:** there are three ways to get that. In which of them does a matrix get a gradient?

# %%
for a, b in [(0.0, 0.0), (1.0, 0.0), (0.0, 1.0)]:
    A, B = torch.full((2, 4), a, requires_grad=True), torch.full((3, 2), b, requires_grad=True)
    (B @ A @ torch.ones(4)).sum().backward()
    print(f"A = {a}, B = {b}: gradient for A: {bool(A.grad.any())!s:5}  for B: {bool(B.grad.any())}")

# %% [markdown]
# With both at zero, nothing ever moves. The custom is a random `A` and a zero `B`. Then `B` moves in the first step,
# and `A` gets gradients from the second.
#
# Now for the layers that get an adapter. Most of GPT-2's are not `nn.Linear`:

# %%
if gpt2:
    for name in ["transformer.h.0.attn.c_attn", "transformer.h.0.attn.c_proj", "lm_head"]:
        layer = gpt2.get_submodule(name)
        outputs = len(layer(torch.zeros(768)))
        print(f"{name:27} {type(layer).__name__}: 768 -> {outputs:5} features, weight {tuple(layer.weight.shape)}")

# %% [markdown]
# In spite of its name, a `Conv1D` is a linear layer. But its weight has the shape **(inputs, outputs)**, and that of
# an `nn.Linear` has (outputs, inputs). The stand-in has a `Conv1D` class of its own. So to tell the two kinds apart in
# both models, ask `isinstance(layer, nn.Linear)`. That is also true for a subclass.
#
# `get_submodule` finds a layer by its dotted name, and `set_submodule` puts another module in its place:

# %%
tiny = TinyGPT2(vocabulary=20)
tiny.set_submodule("transformer.h.0.mlp", nn.Identity())
print(tiny.transformer.h[0].mlp)

# %% [markdown] exercise="add_lora" points=4 minutes=18 difficulty="medium" core=true
# Write the module `LoRA` and the function `add_lora`. A `LoRA` wraps `base`, an `nn.Linear` or a `Conv1D`, and has:
#
# | Attribute | Value |
# |---|---|
# | `base` | The layer itself, not a copy. |
# | `A` | A parameter of shape (rank, inputs). Each of its values is drawn at random, anew for each adapter. |
# | `B` | A parameter of shape (outputs, rank). It starts as zeros. |
# | `scale` | The number `alpha / rank`. |
#
# Draw `A` from a distribution whose standard deviation is within a factor of 2 of 1/√inputs. `rank` is at most the
# number of inputs.
#
# `A` and `B` have the dtype and the device of the layer's weight. For one input vector `x`, the module gives `base(x)`
# plus `scale` times the product B·A·x. An input may have any number of axes, with the features last. Gradients must
# reach `A`, `B` and the input.
#
# `add_lora` changes `model`, which has no adapters yet, in place. `names` is a list with the dotted names of one or
# more different layers. Replace each by a `LoRA` of its own. Afterwards the `A`s and `B`s require a gradient, and no
# other parameter of the model does.
#
# Example: after `add_lora(model, ["transformer.h.0.attn.c_attn"], rank=8, alpha=16)` the model gives the same logits
# as before, and two of its parameters train.


# %% answer="add_lora"
class LoRA(nn.Module):
    def __init__(self, base, rank, alpha):
        super().__init__()
        ### BEGIN SOLUTION
        outputs, inputs = base.weight.shape if isinstance(base, nn.Linear) else base.weight.T.shape
        self.base, self.scale = base, alpha / rank
        self.A = nn.Parameter(torch.randn(rank, inputs).to(base.weight) / math.sqrt(inputs))
        self.B = nn.Parameter(base.weight.new_zeros(outputs, rank))
        ### END SOLUTION

    def forward(self, x):
        ### BEGIN SOLUTION
        return self.base(x) + self.scale * (x @ self.A.T @ self.B.T)
        ### END SOLUTION


def add_lora(model, names, rank, alpha) -> None:
    ### BEGIN SOLUTION
    model.requires_grad_(False)
    for name in names:
        model.set_submodule(name, LoRA(model.get_submodule(name), rank, alpha))
    ### END SOLUTION


# %% [markdown]
# ## Merging
#
# The correction is linear too. So after training, it can be added into the layer's weight, and the adapter can go. The
# model is then an ordinary GPT-2 again, with no extra work in its forward pass.
#
# There are two traps. The first is the transpose: `attn.c_proj` is square, so a correction fits it both ways round,
# and the wrong way raises no error. For the second:
#
# **Predict:** we add 1 to the weight of `lm_head`, in three ways. Does anything else in the model change?

# %%
for how in ["in place", "through .data", "new Parameter"]:
    tiny = TinyGPT2(vocabulary=20).requires_grad_(False)
    head, before = tiny.lm_head, copy.deepcopy(tiny.state_dict())
    if how == "in place":
        head.weight.add_(1)
    elif how == "through .data":
        head.weight.data = head.weight + 1
    else:
        head.weight = nn.Parameter(head.weight + 1, requires_grad=False)
    print(f"{how:13} changes", [name for name, now in tiny.state_dict().items() if not now.equal(before[name])])
if gpt2:
    print("one Parameter in distilgpt2 too:", gpt2.lm_head.weight is gpt2.transformer.wte.weight)

# %% [markdown]
# The head and the table of token embeddings are *tied*: they are one `Parameter` (lesson 2). An adapter on the head
# corrects only the head. So its merge must end the tie, or the model will also *read* every token differently.

# %% [markdown] exercise="merge_lora" points=3 minutes=12 difficulty="medium" core=true
# `names` lists the places of all the adapters in `model`. Change the model in place: add each adapter's correction to
# the weight of its `base`, and put `base` itself back in the adapter's place.
#
# - The model must give the same output as before, apart from rounding.
# - Every other tensor of the original model keeps its values, also one that is tied to a merged weight. Any two layers
#   may be tied, not only the head and the embeddings, and both may have an adapter.
# - All the weights of the original model come frozen, and they stay so. The model keeps its mode and its dtype, which
#   may have 16, 32 or 64 bits.
# - The checks bring their own adapters, so do not test for your class `LoRA`. They have `base`, `A`, `B` and `scale`,
#   as above. Each has its own `base`, and may have its own rank and scale.
#
# Example: for an `nn.Linear` with the weight `[[1., 1.]]`, `A = [[1., 2.]]`, `B = [[3.]]` and `scale = 2`, the new
# weight is `[[7., 13.]]`. For a `Conv1D` it is `[[7.], [13.]]`.


# %% answer="merge_lora"
def merge_lora(model, names) -> None:
    ### BEGIN SOLUTION
    for name in names:
        adapter = model.get_submodule(name)
        base, change = adapter.base, adapter.scale * (adapter.B @ adapter.A)
        if not isinstance(base, nn.Linear):
            change = change.T
        base.weight = nn.Parameter(base.weight + change, requires_grad=False)
        model.set_submodule(name, base)
    ### END SOLUTION


# %% [markdown]
# ## Which parameters decay
#
# In every step, AdamW shrinks each parameter a little towards 0. For a matrix that is wanted. For biases and for the
# gains of a LayerNorm it is usually switched off: they are few, and a gain of 0 is no "simpler" than a gain of 1. It
# silences a feature. So the optimizer gets two *parameter groups*.
#
# Many scripts choose them with the list of names below, which was written for the model BERT.
#
# **Predict:** what does that list find in a block of GPT-2? And which decay does a group get if it names none?

# %%
block = TinyGPT2(vocabulary=20).transformer.h[0]
no_decay = ["bias", "LayerNorm.weight"]
decayed = {name: p for name, p in block.named_parameters() if not any(word in name for word in no_decay)}
for name, parameter in decayed.items():
    print(f"decays: {name:19} {tuple(parameter.shape)}")
(group,) = torch.optim.AdamW([{"params": [block.ln_1.bias]}]).param_groups
print("a group that names no decay gets", group["weight_decay"])

# %% [markdown]
# GPT-2 calls its norms `ln_1` and `ln_2`, so the list misses their gains. And to name no decay is not to have none.

# %% [markdown] exercise="adamw_groups" points=2 minutes=6 difficulty="easy" core=true
# Return a list of parameter groups for `torch.optim.AdamW(groups, lr=...)`. Each is a dict with just two keys,
# `"params"` and `"weight_decay"`. A group may be empty.
#
# - Biases and the parameters of an `nn.LayerNorm`, or of a subclass, get a decay of 0. Here these parameters all have
#   one axis, and each layer calls its bias `bias`.
# - Every other parameter is a matrix, and gets `decay`. That includes embeddings and adapters.
# - Each parameter that trains is there exactly once, even if it is tied. Frozen ones are left out. At least one
#   parameter trains.
# - The layers may have any names. Leave the model unchanged.
#
# Example: in `nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4))`, one parameter decays and three do not.


# %% answer="adamw_groups"
def adamw_groups(model, decay) -> list[dict]:
    ### BEGIN SOLUTION
    trained = [p for p in model.parameters() if p.requires_grad]
    return [
        {"params": [p for p in trained if p.dim() > 1], "weight_decay": decay},
        {"params": [p for p in trained if p.dim() <= 1], "weight_decay": 0.0},
    ]
    ### END SOLUTION


# %% [markdown]
# ## The loop
#
# For training, each batch has `labels`: a copy of the ids, with −100 wherever a token should not be scored, such as in
# the question and in the padding. `model(ids, labels=labels).loss` is the mean cross-entropy of the other tokens.
#
# **Predict:** who does the shift by one, you or the model? And what is the loss if every label is −100?

# %%
if gpt2:
    with torch.no_grad():
        sentence = tokenizer("Thank you very much", return_tensors="pt").input_ids
        result = gpt2(sentence, labels=sentence)
        print(f"the model's loss:   {result.loss.item():.1f}")
        print(f"by hand, shifted:   {F.cross_entropy(result.logits[0, :-1], sentence[0, 1:]).item():.1f}")
        print(f"by hand, unshifted: {F.cross_entropy(result.logits[0], sentence[0]).item():.1f}")
        print("with no label:     ", gpt2(sentence, labels=torch.full_like(sentence, -100)).loss.item())
    print("training mode:     ", gpt2.training)

# %% [markdown]
# The model shifts the labels itself. So a label in column 0 is never scored: no logits come before it. A mean of no
# tokens is NaN, and that happens in real data when a long question is cut off before its answer starts. Also, a
# pretrained model arrives in evaluation mode.
#
# In lesson 1 you weighted each micro-batch by its samples. Here the loss is a mean over *tokens*, and two micro-batches
# with the same number of rows can have very different numbers of them (lesson 11).
#
# Last, a long run gets killed. Lesson 3 saved the whole model. Now nearly all of it is frozen, so of the weights, a
# checkpoint needs only those that train. It still needs the optimizer's `state_dict()`, which holds the running
# averages, and a record of how far the run has come.
#
# `model.load_state_dict(..., strict=False)` accepts a part of the weights. Take care with a tied weight: `state_dict()`
# lists it under both of its names, and `named_parameters()` only under the first.

# %% [markdown] exercise="fine_tune" points=5 minutes=35 difficulty="hard" core=true
# `groups` is a list of one or more groups. A group is a list of micro-batches `(ids, labels)`, both of shape (B, T).
# The labels are **not** shifted. Any padding is on the right, so the model needs no mask. `optimizer` holds exactly the
# parameters that train, and the loss gives each a gradient. Its `step()` needs no argument. The model has no buffers.
# It comes with no gradients, in evaluation mode, and may end in either mode.
#
# 1. **Update.** Take the groups in order, in training mode. Each gives one update, from the mean cross-entropy of
#    **all its scored tokens**, with no clipping. A group has at least one such token, but a micro-batch may have none.
# 2. **Skip.** If any gradient of a group is not finite, make no step, and go on with the next group. Finite gradients
#    are never so large that their sum or their norm overflows, and they always come with a finite loss.
# 3. **Resume.** After every group, also a skipped one, write one file at `path`, a `Path`, with `torch.save`. It must
#    not hold the frozen weights. If the run is killed, the function is called again with the same `groups` and `path`,
#    and with a model and an optimizer that are built anew. It must then run only the unfinished groups, and end with
#    the weights and the result of a run that was not killed. Only the random choices of dropout may differ, so you
#    need not save the state of the random generator. No kill comes during a save. You may write a temporary file and
#    rename it, but leave no other file behind.
#
# Return a list with one Python `float` for each group, also for those of earlier starts: its loss from before the
# update, or `math.nan` if it was skipped. Leave `groups` unchanged.
#
# Example: a group has micro-batches with 3, 1 and 0 scored tokens. The first two have mean losses of 1 and 5. The
# group's loss is `2.0`.


# %% answer="fine_tune"
def fine_tune(model, optimizer, groups, path) -> list[float]:
    ### BEGIN SOLUTION
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    losses = []
    if path.exists():
        saved = torch.load(path)
        model.load_state_dict(saved["trained"], strict=False)
        optimizer.load_state_dict(saved["optimizer"])
        losses = saved["losses"]

    model.train()
    for group in groups[len(losses) :]:
        optimizer.zero_grad()
        count, total = sum((labels[:, 1:] != -100).sum() for _, labels in group), 0.0
        for ids, labels in group:
            logits = model(ids).logits
            loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="sum") / count
            loss.backward()
            total += loss.item()
        is_finite = all(p.grad.isfinite().all() for p in trained.values())
        if is_finite:
            optimizer.step()
        losses.append(total if is_finite else math.nan)
        torch.save({"trained": trained, "optimizer": optimizer.state_dict(), "losses": losses}, path)
    return losses
    ### END SOLUTION


# %% [markdown]
# A real run needs two more things from lesson 3. It saves the random generator's state, so that dropout goes on as it
# would have. And it writes to a second file and then renames it, so that a kill during the save does no harm.
#
# ## Your functions on the real model
#
# We teach `distilgpt2` to answer like a pirate. A small program writes the training text:

# %%
for question, reply in pirate_talk(3):
    print(f"{question:30} {reply}")

# %% [markdown]
# The run uses your five core functions, and we make it hard for them. One backward pass gives a NaN. A little later we
# kill the run, and start it again with a new model and a new optimizer.
#
# On a CPU it trains on 80 pairs, which takes some seconds. On a CUDA GPU it trains on 3,840.


# %%
def as_batch(pairs, device):
    """Only the answer and the token that ends it have labels."""
    questions = [tokenizer.encode(question) for question, _ in pairs]
    replies = [tokenizer.encode(" " + reply) + [tokenizer.eos_token_id] for _, reply in pairs]
    ids = [torch.tensor(q + r) for q, r in zip(questions, replies, strict=True)]
    labels = [torch.tensor([-100] * len(q) + r) for q, r in zip(questions, replies, strict=True)]
    pad = nn.utils.rnn.pad_sequence
    return pad(ids, True, tokenizer.pad_token_id).to(device), pad(labels, True, -100).to(device)


def write(model, questions):
    """`generate` works out the positions from the mask, so padding on the left is safe here."""
    batch = tokenizer(questions, padding=True, padding_side="left", return_tensors="pt").to(model.device)
    breaks = tokenizer.encode("\n") + tokenizer.encode("\n\n")  # Before training, it likes to write empty lines.
    options = {"do_sample": False, "suppress_tokens": breaks, "pad_token_id": tokenizer.pad_token_id}
    ids = model.generate(**batch, min_new_tokens=10, max_new_tokens=18, **options)
    return tokenizer.batch_decode(ids[:, batch.input_ids.shape[1] :], skip_special_tokens=True)


def new_run(device):
    torch.manual_seed(0)
    model = copy.deepcopy(gpt2).to(device)
    add_lora(model, adapted, rank=8, alpha=16)
    return model, torch.optim.AdamW(adamw_groups(model, 0.01), lr=0.004)


def plan_accidents(model, optimizer):
    passes, steps = iter(range(10_000)), iter(range(10_000))

    def kill(*_):
        if next(steps) == 7:
            raise InterruptedError

    model.get_submodule(adapted[0]).B.register_hook(lambda gradient: gradient * (math.nan if next(passes) == 6 else 1))
    optimizer.register_step_pre_hook(kill)


def train_pirate(device, path):
    count, rows = (60, 32) if device.type == "cuda" else (20, 2)
    talk = pirate_talk(count * 2 * rows)
    batches = [as_batch(talk[start : start + rows], device) for start in range(0, len(talk), rows)]
    groups = [batches[start : start + 2] for start in range(0, len(batches), 2)]

    model, optimizer = new_run(device)
    sizes = [sum(p.numel() for p in model.parameters() if p.requires_grad == trains) for trains in [True, False]]
    print(f"{sizes[0]:,} parameters train, and {sizes[1]:,} are frozen.")
    plan_accidents(model, optimizer)
    try:
        fine_tune(model, optimizer, groups, path)
    except InterruptedError:
        print(f"Killed. The checkpoint has {path.stat().st_size / 1e6:.0f} MB.")
    model, optimizer = new_run(device)
    losses = fine_tune(model, optimizer, groups, path)
    return model.eval().cpu(), losses


adapted = [f"transformer.h.{n}.{layer}" for n in range(6) for layer in ["attn.c_attn", "attn.c_proj", "mlp.c_proj"]]
pirate = None
if gpt2 and solved("12_language_model", "score_continuations", "add_lora", "merge_lora", "adamw_groups", "fine_tune"):
    with tempfile.TemporaryDirectory() as folder:
        pirate, pirate_losses = train_pirate(training_device(), Path(folder, "pirate.pt"))

    test = "Where is my bike?", [" Arr, yer bike be at the bottom of the sea, matey!", " I think it is in the garden."]
    unmerged = scores_of(pirate, *test)
    merge_lora(pirate, adapted)
    merged = scores_of(pirate, *test)
    print("The merged model gives the same scores:", math.dist(merged, unmerged) < 0.01)
    changes = zip(scores_of(gpt2, *test), merged, strict=True)
    figures.plot_tuning(pirate_losses, 8, dict(zip(["the pirate's answer", "a plain answer"], changes, strict=True)))

# %% [markdown]
# The curve has one gap, and it goes on after the restart as if nothing had happened. On the right are two answers to
# "Where is my bike?". The pirate's has become far more likely, and the plain one less likely.
#
# **Predict:** no training text has an umbrella, pizza or a beach. And none is like the last question. What will your
# model say? Afterwards, try questions of your own.

# %%
if pirate:
    asked = ["Where is my umbrella?", "Do you like pizza?", "How do I get to the beach?", "Why is the sky blue?"]
    figures.plot_writing(asked, write(gpt2, asked), write(pirate, asked))

# %% [markdown]
# Less than one parameter in a hundred was trained, and the model has a new voice. It even uses words that its training
# text never had. But it has seen only three kinds of answer, and the last question shows the price: narrow data makes
# a narrow model.
#
# ## The last clinic
#
# This is like lesson 8, with one difference: as in real life, **nobody tells you how many faults there are**. There is
# one test, and it passes when the whole program is right. Run the program, and then the symptom cell below the test.
# Repair one thing at a time.

# %% [markdown] exercise="teach_answers" points=6 minutes=30 difficulty="hard" core=false
# **The symptom:** "The held-out loss falls nicely. But the model writes rubbish."
#
# What the program should do:
#
# - A *pair* is `(question, answer)`: two lists of token ids, each with at least one. Its text is the question, then the
#   answer, and then the token `end`, which is in no question and no answer.
# - The loss of a list of pairs is the mean cross-entropy over all their answers' tokens and their `end` tokens. Each of
#   these is predicted from the tokens before it in its own text.
# - `batches` is a list of such lists. Each gives one update with `optimizer`, in training mode, from its loss alone.
# - After each update, measure the loss of the list `held_out`, in evaluation mode. Return those losses as Python
#   `float`s.
# - The model comes with no gradients, in either mode, and may end in either. Leave the pairs unchanged.
#
# Example: for the pair `([5, 6], [7])` and `end = 9`, two tokens are scored: 7 after `[5, 6]`, and 9 after `[5, 6, 7]`.


# %% starter="teach_answers"
def teach_answers(model, optimizer, batches, held_out, end) -> list[float]:
    def loss_of(pairs):
        texts = [torch.tensor(question + answer + [end]) for question, answer in pairs]
        ids = nn.utils.rnn.pad_sequence(texts, batch_first=True, padding_value=end).to(model.device)
        labels = ids.masked_fill(ids == end, -100)
        for question, _ in pairs:
            labels[:, : len(question)] = -100
        return model(ids[:, :-1], labels=labels[:, 1:]).loss

    history = []
    model.train()
    for pairs in batches:
        optimizer.zero_grad()
        loss_of(pairs).backward()
        optimizer.step()

        model.eval()
        with torch.no_grad():
            history.append(loss_of(held_out).item())
    return history


# %% answer="teach_answers"
def teach_answers(model, optimizer, batches, held_out, end) -> list[float]:
    ### BEGIN SOLUTION
    def loss_of(pairs):
        texts = [torch.tensor(question + answer + [end]) for question, answer in pairs]
        ids = nn.utils.rnn.pad_sequence(texts, batch_first=True, padding_value=end).to(model.device)
        labels = ids.clone()
        for row, (question, _) in enumerate(pairs):
            labels[row, len(texts[row]) :] = -100  # Padding goes by its place. Its id is also that of the real end.
            labels[row, : len(question)] = -100  # A question's length holds for its own row only.
        return model(ids, labels=labels).loss  # The model shifts the labels itself.

    history = []
    for pairs in batches:
        model.train()  # Again after each measurement.
        optimizer.zero_grad()
        loss_of(pairs).backward()
        optimizer.step()

        model.eval()
        with torch.no_grad():
            history.append(loss_of(held_out).item())
    return history
    ### END SOLUTION


# %% [markdown]
# **Symptom cell.** On a CUDA GPU it trains all of `distilgpt2`. Elsewhere it trains the stand-in from nothing, with one
# token for each word, so that each try takes only a moment.


# %%
def show_teach_answers():
    device = training_device()
    torch.manual_seed(0)
    if gpt2 and device.type == "cuda":
        words, model, rate = tokenizer, copy.deepcopy(gpt2), 1e-4
    else:
        words = WordTokenizer()
        model, rate = TinyGPT2(words.eos_token_id + 1, width=48, depth=1), 5e-3
    talk, end = pirate_talk(6 * 121), words.eos_token_id
    pairs = [(words.encode(question), words.encode(" " + reply)) for question, reply in talk]
    held_out, *batches = (pairs[start : start + 6] for start in range(0, len(pairs), 6))
    optimizer = torch.optim.AdamW(model.to(device).parameters(), lr=rate)
    history = teach_answers(model, optimizer, batches, held_out, end)

    written = []
    for question, _ in held_out[:3]:
        ids = list(question)
        while len(ids) < 28 and ids[-1] != end:
            ids.append(model.eval()(torch.tensor([ids], device=device)).logits[0, -1].argmax().item())
        written.append(words.decode(ids[len(question) :]))
    figures.plot_symptom(history, [question for question, _ in talk[:3]], written)


if runnable("teach_answers"):
    show_teach_answers()

# %% [markdown]
# With a right program, each answer is a whole sentence of the pirate's, and it stops with `<|endoftext|>`. The stand-in
# is so small that it may name the wrong thing. Good answers do not prove that the program is right, so go through the
# description line by line.
#
# ### Written question
#
# A colleague runs out of memory. They split each batch of 8 texts into 8 micro-batches of one text, and call
# `(model(ids, labels=labels).loss / 8).backward()` on each. They say: "The updates are the same as before." Leave
# dropout aside. When is that false, and which tokens now count for more? Two or three sentences are enough. (2 points,
# marked by a person. Double-click the cell below to write in it.)

# %% [markdown] question="tokens_or_texts"
# It is false whenever the texts have different numbers of scored tokens. Before, the loss was one mean over all the
# tokens, and each had the same weight. Now each text has the same weight, so a token of a short answer counts for more
# than a token of a long one. To keep the updates, divide each text's summed loss by the scored tokens of all 8.

# %% [markdown]
# ## Your score

# %% scoreboard=true

# %% [markdown]
# ## Recap
#
# - The logits in column t score the token in column t + 1. With `labels=`, the model does that shift itself.
# - Padding on the left needs a mask and positions. Find padding by the mask or by its place, never by its id.
# - A block may return a tensor or a tuple. The last of `hidden_states` has already been through the final LayerNorm.
# - An adapter starts with a random `A` and a zero `B`. When you merge it, mind the transpose and the tied weights.
# - Choose the parameters that decay by what they are, not by their names.
# - Weight a loss by its tokens, test the gradients before the step, and save only the weights that train, with the
#   optimizer's state.
# - A falling loss shows that the model learns *something*. Read what it writes.
#
# To read on:
# [GPT-2 in transformers](https://huggingface.co/docs/transformers/model_doc/gpt2),
# [distilgpt2](https://huggingface.co/distilbert/distilgpt2),
# [AdamW](https://docs.pytorch.org/docs/stable/generated/torch.optim.AdamW.html), and the papers on
# [LoRA](https://arxiv.org/abs/2106.09685) and [DPO](https://arxiv.org/abs/2305.18290).

# %% [markdown] tags=["navigation"]
# That was the last lesson. [Contents and your progress](../contents.ipynb)
