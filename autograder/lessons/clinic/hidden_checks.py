"""Programs that make this lesson's mistakes. They are near-solutions, and are never handed out.

A program belongs to the part whose own cases it fails. The name for one of the original faults shows only its symptom.
"""

from dataclasses import replace

from autograder.checking import but
from autograder.lessons import mistakes as shared
from autograder.lessons.clinic import best, distances, distilling, fine_tuning, messy
from autograder.lessons.clinic.fine_tuning import FROZEN_WEIGHTS_MOVE

# keep_best

_CLEARED = "optimizer.zero_grad()  # Part 1"
_LOAD = "model.load_state_dict(best_state)"
best.updates.mistake(
    replace(
        shared.STALE_GRADIENTS,
        headline="The first update of an epoch is right, and the later ones are not.",
        why="Your weights are exactly what comes out if each update also follows the earlier batches of its epoch.",
    ),
    but({_CLEARED: "#", "model.train()": "model.train()\noptimizer.zero_grad()"}),
)
best.updates.mistake(
    "loss-divided-by-batches",
    "Each update is too small by a factor of the number of batches.",
    "Dividing a loss is for batches that share one update. Here each batch has an update of its own.",
    but({"loss.backward()": "(loss / len(batches)).backward()"}),
)
best.updates.mistake(
    shared.BATCHES_OUT_OF_ORDER,
    but({"in batches:": "in reversed(batches):"}),
)
best.choice.mistake(
    "training-goes-back",
    "After an epoch that is not the best, training goes back to the best model so far.",
    "Each epoch should start where the one before it ended, even if that one made the model worse.",
    but({_LOAD: f"    {_LOAD}"}),
    but({_LOAD: f"    {_LOAD}\n    if history[-1] > min(history):\n        optimizer.state.clear()"}),
    but(
        {
            "best_state = copy.deepcopy(model.state_dict())": "best_state, kept = copy.deepcopy(both())",
            "history = []": "history, both = [], lambda: (model.state_dict(), optimizer.state_dict())",
            _LOAD: f"    {_LOAD}\n    optimizer.load_state_dict(copy.deepcopy(kept))",
        }
    ),
)

# fine_tune

_ALL_HELD = {"SGD(model.head.parameters()": "SGD(model.parameters()"}
_FROZEN = "model.backbone.requires_grad_(False)"
fine_tuning.start.mistake(
    "backbone-initialised",
    "A layer of the backbone has lost what it had learned.",
    "Its new values are not the result of training: they have nothing to do with its old ones.",
    but({"model.head.apply": "model.apply"}),
)
fine_tuning.drift.mistake(
    FROZEN_WEIGHTS_MOVE,
    but(_ALL_HELD),
    but(_ALL_HELD | {"optimizer.step()": "optimizer.step()\noptimizer.zero_grad(set_to_none=False)"}),
    but(
        _ALL_HELD
        | {_FROZEN: f"for p in model.parameters():\n    p.grad = None if p.requires_grad else p.grad\n{_FROZEN}"}
    ),
    but(
        {
            _FROZEN: f"held = [p for p in model.parameters() if p.requires_grad]\n{_FROZEN}",
            "SGD(model.head.parameters()": "SGD(held",
        }
    ),
)
fine_tuning.drift.mistake(
    "frozen-weights-move-once",
    "The backbone's parameters move in the first update, and then stay.",
    "What moves them is already there when your function starts, and it is gone only after the first `step()`.",
    but(_ALL_HELD | {"optimizer.step()": "optimizer.step()\noptimizer.zero_grad()"}),
)

# train_on_messy_data

_LOSS = "-(picked * (y >= 0)).sum() / (y >= 0).sum()"
_SAFE_INDEX = "y.clamp(min=0)"
_UNMASKED = ["-picked.sum() / (y >= 0).sum()", "-picked.mean()"]
_CLIP = "nn.utils.clip_grad_norm_(trainable, max_norm)"
messy.labels.mistake(
    "missing-label-is-zero",
    "The model is learning that images with no label show the digit 0.",
    "Your weights are exactly what comes out if those images count as examples of that digit.",
    *(but({_LOSS: loss}) for loss in _UNMASKED),
)
messy.labels.mistake(
    "missing-label-is-a-class",
    "The model is learning that all images with no label belong to one class.",
    "As an index, -1 picks the last class. Another safe index only moves the problem to another class.",
    *(but({_LOSS: loss, _SAFE_INDEX: to}) for loss in _UNMASKED for to in ["(y % log_probs.shape[1])", "y.abs()"]),
)
messy.labels.mistake(
    "mean-counts-missing-labels",
    "The gradient has the right direction, but it is too short.",
    "Your weights are exactly what comes out if the images with no label count in the mean, each with a loss of 0.",
    but({_LOSS: "-(picked * (y >= 0)).mean()"}),
)
messy.labels.mistake(
    "labelled-images-lose-their-labels",
    "The labels are matched with the wrong images.",
    "If you drop the missing labels, drop the same rows of the scores. `gather` does not complain about extra rows.",
    but({_SAFE_INDEX: "y[y >= 0]", _LOSS: "-picked.mean()"}),
)
messy.labels.mistake(
    "partly-labelled-batch-dropped",
    "A batch with a missing label gives no update at all.",
    "Only the images with no label are left out. The other images of their batch still count.",
    but({"optimizer.zero_grad()": "if (y < 0).any():\n    continue\noptimizer.zero_grad()"}),
)
messy.limit.mistake(
    "clips-only-once",
    "Only the first update keeps to the limit.",
    "Your weights are exactly what comes out if the later gradients keep their full length.",
    but({"    skipped = []": "    skipped, trainable = [], iter(trainable)"}),
)

# distil

_PICKED = "student.head(features).gather(1, top.indices)"
distilling.classes.mistake(
    "own-top-k",
    "The student learns how high the teacher's best scores are, but not which classes they belong to.",
    "With your loss, a student that gives the teacher's scores to the wrong classes has made no error.",
    but({_PICKED: "student.head(features).topk(k, dim=1).values"}),
)
distilling.classes.mistake(
    "student-chooses-classes",
    "The scores are compared for the classes that the student likes best.",
    "So a class that the teacher scores high and the student low is never corrected.",
    but(
        {
            "top = teacher(x).topk(k, dim=1)": "wanted = teacher(x)",
            f"scores = {_PICKED}": "scores, own = student.head(features).topk(k, dim=1)",
            "top.values": "wanted.gather(1, own)",
        }
    ),
)
distilling.classes.mistake(
    "same-classes-for-all-images",
    "One choice of classes is used for all the images of a batch.",
    "The teacher has other best classes for each image. Each row of scores needs its own row of indices.",
    *(
        but({"top.indices": f"({classes}).expand(len(x), k)"} | values)
        for classes in ["top.indices[0]", "top.indices[-1]", "teacher(x).mean(0).topk(k).indices"]
        for values in [{}, {"top.values": f"teacher(x).detach()[:, {classes}]"}]
    ),
)
distilling.classes.mistake(
    "picked-scores-reordered",
    "You pick the right classes, but then compare their scores in another order.",
    "Sorting the student's scores breaks the link between a score and its class.",
    but({_PICKED: f"{_PICKED}.sort(dim=1, descending=True).values"}),
)
distilling.adapter_updates.mistake(
    "adapter-not-cleared",
    "The first update is right. After it, the adapter's updates go wrong.",
    "Your weights are exactly what comes out if each update of the adapter also follows all the earlier batches.",
    but({"optimizer.zero_grad()": "student.zero_grad()"}),
)
distilling.targets.mistake(
    "activation-overwritten",
    "The adapter is learning something other than the output of `layer`.",
    "Your weights are exactly what comes out if its target is a value from a little later in the teacher.",
    but({".detach().clone()": ".detach()"}),
    but(
        {
            ".detach().clone()": ".detach()",
            "seen = {}": "seen = {}\nfor one in teacher.modules():\n    one.inplace = False",
        }
    ),
)

# learn_distances

_NORM = "torch.linalg.vector_norm(gap, dim=1)"
_ERRORS = "(distance - target).square()"
_ROOT = {_NORM: "gap.square().sum(dim=1).sqrt()"}
_ZEROED = "for p in model.parameters() if loss.isfinite() else []:\n    p.grad.nan_to_num_(0)"
_APART = {_NORM: "gap.norm(dim=1)", _ERRORS: f"{_ERRORS}[distance > 0]"}
distances.own_targets.mistake(
    replace(
        shared.ALL_PAIRS_LOSS,
        headline="Every pair is pulled towards the same distance.",
        why="Your weights are exactly what comes out if each pair has the mean target of its batch, and not its own.",
    ),
    but({"gap, dim=1": "gap, dim=1, keepdim=True"}),
)
distances.own_targets.mistake(
    "first-target-for-all",
    "Every pair is compared with the first target of its batch.",
    "The pairs of one batch can have different targets.",
    but({"distance - target": "distance - target[0]"}),
)
distances.equal_images.mistake(
    "equal-pairs-left-out",
    "The pairs at distance 0 are left out of the mean.",
    "They add nothing to the sum, but they still count: the mean is over all N pairs.",
    but(_APART),
    but(_APART | {"optimizer.zero_grad()": "if not distance.any():\n    continue\noptimizer.zero_grad()"}),
)
distances.equal_images.mistake(
    "nan-gradient-zeroed",
    "A batch with a pair at distance 0 loses its whole gradient.",
    "One NaN spreads to all the weights during `backward()`. Zeros in its place also wipe out what the other pairs "
    "gave, and so does leaving out the step. The NaN must not arise at all.",
    but(_ROOT | {"loss.backward()": f"loss.backward()\n{_ZEROED}"}),
    but(_ROOT | {"skipped.append(number)": "skipped += [number] if loss.isnan() else []"}),
)
distances.equal_images.mistake(
    "zero-loss-no-update",
    "A batch whose loss is 0 gives no update.",
    "Every batch that is not damaged gives one. With momentum, the weights move even if the gradient is 0.",
    but({"optimizer.step()": "if loss > 0:\n    optimizer.step()"}),
)
distances.after_a_skip.mistake(
    distances.SKIP_HAS_EFFECT,
    but(
        {
            "skipped = []": "skipped, handles = [], []",
            "handle.remove()": "handles.append(handle)",
            "optimizer.step()": "optimizer.step()\nhandle.remove()",
            "return skipped": "for handle in handles:\n    handle.remove()\nreturn skipped",
        }
    ),
)
