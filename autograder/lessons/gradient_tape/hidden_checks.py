"""Programs that make this lesson's mistakes. They are near-solutions, and are never handed out."""

from autograder.checking import Mistake, but
from autograder.checking.programs import each
from autograder.lessons import mistakes as shared
from autograder.lessons.gradient_tape import (
    gan_step,
    gradient_penalty,
    input_gradient,
    multitask_step,
    project_conflicts,
)
from autograder.lessons.gradient_tape.conflicts import ALWAYS_PROJECTS
from autograder.lessons.gradient_tape.mistakes import LOSS_AFTER_UPDATE, OUTPUT_ALTERED
from autograder.lessons.gradient_tape.multitask import LOGITS_AS_PROBABILITIES
from autograder.lessons.mistakes import ALL_PAIRS, OLD_SCORES, SUM_NOT_MEAN

PENALTIES_ADDED = Mistake(
    "penalties-added",
    "The gradient includes the model's penalties.",
    "Training adds `model.losses`. This exercise asks for the gradient of `loss_fn` alone.",
)

# input_gradient

GRADIENT, LOSS = "tape.gradient(loss, x)", "loss_fn(y, model(x, training=False))"
input_gradient.mistake(PENALTIES_ADDED, *each(LOSS, "<> + sum(model.losses)"))
input_gradient.mistake(
    "gradient-made-a-picture",
    "You changed the gradient after the tape gave it.",
    "Saliency maps and attacks take its absolute value or its sign, rescale it, or multiply it by `x`. Here, return "
    "the gradient itself.",
    *each(GRADIENT, "tf.abs(<>)", "tf.sign(<>)", "x * <>", "tf.reduce_max(tf.abs(<>), axis=-1)"),
    *each(GRADIENT, "(g := <>) / tf.reduce_max(tf.abs(g))", "(g := <>) / tf.norm(g)"),
)
input_gradient.mistake(
    "gradient-negated",
    "Your result is minus the gradient.",
    "That is the direction of gradient descent. The gradient itself points to where the loss grows.",
    *each(GRADIENT, "-<>"),
)
input_gradient.mistake(
    "gradient-loses-an-axis",
    "Your result has lost an axis of `x`.",
    "The tape's gradient already has the shape of `x`. Do not squeeze it, index it or reduce it.",
    *each(GRADIENT, "tf.squeeze(<>)", "<>[0]", "tf.reduce_mean(<>, axis=0)"),
)
input_gradient.mistake(
    shared.GRADIENT_RESCALED.because(
        "Differentiate `loss_fn(y, output)` as it is. It has already reduced the batch to one number."
    ),
    *each(GRADIENT, "<> * len(x)", "<> / len(x)"),
)
input_gradient.mistake(OUTPUT_ALTERED, *each("model(x, training=False)", "tf.nn.softmax(<>)", "tf.squeeze(<>)"))

# gradient_penalty

LENGTHS, SCORE = "tf.norm(slopes, axis=1)", "tf.reduce_mean(scores)"
SQUARES = f"({LENGTHS} - 1) ** 2"
gradient_penalty.mistake(
    "penalty-has-no-gradient",
    "The penalty adds nothing to the gradients.",
    "Yours are the gradients of the mean score alone. The outer tape must record every step of the penalty. So the "
    "inner tape's `gradient` call belongs inside the outer `with` block, and no step may go through NumPy.",
    *each("* penalty", "* tf.stop_gradient(penalty)"),
)
gradient_penalty.mistake(
    "score-has-no-gradient",
    "The mean score adds nothing to the gradients.",
    "The last bias changes only the score, so it gets None. Compute the mean score inside the outer block, and "
    "differentiate the whole loss.",
    *each(SCORE, "tf.stop_gradient(<>)", "0"),
)
gradient_penalty.mistake(
    "one-norm-for-the-batch",
    "You took one norm of the whole batch's gradient.",
    "Each sample has its own slope. Take the norm along axis 1, and the mean at the end.",
    *each(LENGTHS, "tf.norm(slopes)"),
)
gradient_penalty.mistake(
    "slopes-of-the-mean",
    "Every slope is divided by the batch size.",
    "That is what the gradient of the *mean* score gives. The gradient of the *sum* has each sample's own slope "
    "in its row.",
    *each("inner.gradient(scores, x)", "<> / len(x)"),
)
gradient_penalty.mistake(
    "norm-of-columns",
    "You took a norm for each feature, not for each sample.",
    "A sample's slope is a row. `axis` names the axis that disappears, so it must be 1.",
    *each("axis=1", "axis=0"),
)
gradient_penalty.mistake(
    "squared-length",
    "The penalty uses the squared length of each slope.",
    "The Euclidean length is the square root of the sum of the squares.",
    *each(LENGTHS, "<> ** 2"),
)
gradient_penalty.mistake(
    "length-not-euclidean",
    "The penalty does not use the Euclidean length of each slope.",
    "That is the square root of the *sum* of a row's squares: `tf.norm` with its default `ord`, along axis 1.",
    *each(LENGTHS, "tf.norm(slopes, 1, axis=1)", "tf.sqrt(tf.reduce_mean(slopes**2, axis=1))"),
)
gradient_penalty.mistake(
    "penalty-one-sided",
    "Slopes that are shorter than 1 get no penalty.",
    "Some papers do that. Here, a slope that is too short counts like one that is too long.",
    *each(SQUARES, f"tf.nn.relu({LENGTHS} - 1) ** 2"),
)
gradient_penalty.mistake(
    "penalty-formula",
    "The penalty is not the mean of `(length - 1) ** 2`.",
    "The order matters: first each sample's length, then minus 1, then the square, and the mean last.",
    *each(SQUARES, f"tf.abs({LENGTHS} - 1)", f"{LENGTHS} ** 2", f"{LENGTHS} ** 2 - 1"),
    *each(SQUARES, f"(tf.reduce_mean({LENGTHS}) - 1) ** 2"),
)
gradient_penalty.mistake(SUM_NOT_MEAN, *each("reduce_mean((", "reduce_sum(("), *each(SCORE, "tf.reduce_sum(scores)"))
gradient_penalty.mistake(
    "weight-misplaced",
    "`weight` does not multiply the penalty, and only the penalty.",
    "The loss is the mean score, plus `weight` times the penalty. Use the argument, not a fixed number.",
    *each("+ weight * penalty", "+ penalty", "+ 10 * penalty", "* weight + weight * penalty"),
)
gradient_penalty.mistake(
    "term-subtracted",
    "One of the two terms of the loss has a minus sign.",
    "Some GANs subtract the score. This loss adds the mean score and the weighted penalty.",
    *each(SCORE, "-<>"),
    *each("+ weight", "- weight"),
)
gradient_penalty.mistake(
    "returns-the-penalty",
    "You returned the penalty, not the whole loss.",
    "Return the same loss that you differentiate: the mean score plus `weight` times the penalty.",
    *each("return loss,", "return penalty,"),
)
gradient_penalty.mistake(
    PENALTIES_ADDED.because("This loss has two terms, and `critic.losses` is not one of them."),
    *each("* penalty", "<> + sum(critic.losses)"),
)
gradient_penalty.mistake(
    "gradients-for-frozen",
    "You returned more gradients than the critic has trainable variables.",
    "`critic.variables` and `critic.weights` also hold the weights of frozen layers.",
    *each("critic.trainable_variables", "critic.weights"),
)

# multitask_step

RETURN, ERRORS = "return class_loss, value_loss", "(estimates[:, 0] - targets)"
TOTAL, VALUE_LOSS = "task_weights[0] * class_loss + task_weights[1] * value_loss", f"tf.reduce_mean({ERRORS} ** 2)"
multitask_step.mistake(ALL_PAIRS, *each("estimates[:, 0]", "estimates"))
multitask_step.mistake(
    LOGITS_AS_PROBABILITIES,
    *each("from_logits=True", ""),
)
multitask_step.mistake(
    "softmax-twice",
    "The softmax is applied twice.",
    "With `from_logits=True` the loss applies it for you. Pass the logits as they are.",
    *each("(labels, logits)", "(labels, tf.nn.softmax(logits))"),
)
multitask_step.mistake(SUM_NOT_MEAN, *each("reduce_mean", "reduce_sum"), *each("(labels, logits)", "<> * len(x)"))
multitask_step.mistake(
    "cross-entropy-mean-of-too-much",
    "The cross-entropy is a mean over more than one value for each sample.",
    "Each sample gives one value: minus the log-probability of its own label. Sum a one-hot product along axis 1 "
    "before the mean, and give `tf.gather` the argument `batch_dims=1`.",
    *each("(labels, logits)", "<> / logits.shape[1]"),
    *each("(labels, logits)", "<> * 0 - tf.reduce_mean(tf.gather(tf.nn.log_softmax(logits), labels, axis=1))"),
)
multitask_step.mistake(
    shared.NOT_SQUARED_ERROR.because(
        "That loss is `value_loss`. Square each error, and take the mean. There is no root, no absolute value "
        "and no factor of one half."
    ),
    *each(VALUE_LOSS, "tf.sqrt(<>)", "<> / 2", f"tf.reduce_mean(tf.abs({ERRORS}))"),
    *each(VALUE_LOSS, "keras.losses.Huber()(targets, estimates)"),
)
multitask_step.mistake(
    "task-weights-ignored",
    "The update comes from the plain sum of the two losses.",
    "Multiply each loss by its weight inside the tape, and differentiate that total.",
    *each(TOTAL, "class_loss + value_loss"),
)
multitask_step.mistake(
    "task-weights-swapped",
    "Each loss got the other one's weight.",
    "The first weight is for the class loss, and the second for the value loss.",
    *each(TOTAL, "task_weights[1] * class_loss + task_weights[0] * value_loss"),
)
multitask_step.mistake(
    "total-averaged",
    "The update comes from an average of the weighted losses, not from their sum.",
    "The task weights need not add up to 1. Do not divide by their sum, or by 2.",
    *each(TOTAL, "(<>) / sum(task_weights)", "(<>) / 2"),
)
multitask_step.mistake(
    "one-task-weight-wrong",
    "One of the two losses does not get its own weight in the update.",
    "Each loss has a weight of its own, and the tape must record both products. A loss that goes through "
    "`float`, NumPy or `tf.stop_gradient` adds nothing to the gradients.",
    *each("task_weights[1]", "(1 - task_weights[0])", "1", "0"),
    *each("task_weights[0]", "1"),
)
multitask_step.mistake(
    "returns-weighted-losses",
    "You returned the losses after weighting them.",
    "Unweighted losses can be compared between runs that use different weights.",
    *each(RETURN, "return task_weights[0] * class_loss, task_weights[1] * value_loss"),
)
multitask_step.mistake(
    "losses-swapped",
    "The two losses are returned in the opposite order.",
    "Return `class_loss` first and `value_loss` second.",
    *each(RETURN, "return value_loss, class_loss"),
)
AGAIN = "return keras.losses.SparseCategoricalCrossentropy(True)(labels, model(x, training=True)[0]), value_loss"
multitask_step.mistake(LOSS_AFTER_UPDATE, *each(RETURN, AGAIN))

# project_conflicts

PROJECTED, DIVISIONS = "(p - along_b * q) + (q - along_a * p)", "overlap / dot(b, b), overlap / dot(a, a)"
project_conflicts.mistake(
    "never-projects",
    "Conflicting gradients were added as they are.",
    "When the dot product of the two whole gradients is negative, each must first lose its part along the other.",
    *each("overlap < 0", "False", "overlap < -1e-3"),
)
project_conflicts.mistake(ALWAYS_PROJECTS, *each("overlap < 0", "True"))
project_conflicts.mistake(
    "projects-per-variable",
    "Each variable was projected by itself.",
    "A task's gradient is one long vector. Sum the dot products, and the squared lengths, over all the variables.",
    *each(PROJECTED, "p + q - (d * (q / dot([q], [q]) + p / dot([p], [p])) if (d := dot([p], [q])) < 0 else 0)"),
)
project_conflicts.mistake(
    "projects-only-one",
    "Only one of the two gradients was projected.",
    "That also happens if the second projection uses the result of the first. Both use the original gradients.",
    *each(PROJECTED, "(p - along_b * q) + q", "p + (q - along_a * p)"),
)
project_conflicts.mistake(
    "uses-changed-gradient",
    "The second projection uses the gradient that the first one has changed.",
    "Both formulas use the original `a` and `b`. Give the results new names.",
    *each(
        PROJECTED, "(new := p - along_b * q) + (q - along_a * new)", "(new := q - along_a * p) + (p - along_b * new)"
    ),
    *(
        but({"return [(p": f"{new}\n{along} = overlap / dot(new, new) if overlap < 0 else 0.0\nreturn [(p", **rest})
        for new, along, rest in [
            (
                "new = [p - along_b * q for p, q in zip(a, b)]",
                "along_a",
                {"along_a * p)": "along_a * (p - along_b * q))"},
            ),
            (
                "new = [q - along_a * p for p, q in zip(a, b)]",
                "along_b",
                {"(p - along_b * q)": "(p - along_b * (q - along_a * p))"},
            ),
        ]
    ),
)
project_conflicts.mistake(
    "norm-not-squared",
    "The projection divides by a length, not by a squared length.",
    "The divisor is the dot product of the other gradient with itself. It needs no square root.",
    *each(DIVISIONS, "overlap / dot(b, b) ** 0.5, overlap / dot(a, a) ** 0.5"),
)
project_conflicts.mistake(
    "divisors-swapped",
    "Each projection divides by the other one's squared length.",
    "To take from `a` its part along `b`, divide by the dot product of `b` with itself.",
    *each(DIVISIONS, "overlap / dot(a, a), overlap / dot(b, b)"),
)
project_conflicts.mistake(
    "one-divisor-for-both",
    "Both projections use the same divisor.",
    "One divides by the dot product of `b` with itself, and the other by that of `a`.",
    *each(DIVISIONS, *(f"[overlap / {one}] * 2" for one in ("dot(b, b)", "(dot(a, a) * dot(b, b)) ** 0.5"))),
)
project_conflicts.mistake(
    "not-one-long-vector",
    "A dot product or a length is not that of the whole, long vector.",
    "Multiply the values pair by pair, and add up all the products of all the variables. Take no mean, and no root "
    "on the way.",
    *each("tf.reduce_sum", "tf.reduce_mean"),
    *each(DIVISIONS, "overlap / sum(map(tf.norm, b)) ** 2, overlap / sum(map(tf.norm, a)) ** 2"),
    *each(PROJECTED, "p + q - (overlap * (q / dot([q], [q]) + p / dot([p], [p])) if overlap < 0 else 0)"),
)
project_conflicts.mistake(
    "projection-added",
    "Each gradient's part along the other was added, not taken away.",
    "In a conflict the dot product is negative. Keep its sign, and subtract.",
    *each(PROJECTED, "(p + along_b * q) + (q + along_a * p)"),
)
project_conflicts.mistake(
    "gradients-averaged",
    "You returned the mean of the two gradients, not their sum.",
    "Some versions of the method divide by the number of tasks. This one does not.",
    *each(PROJECTED, "(<>) / 2", "(<>) / (2 if overlap < 0 else 1)"),
)
project_conflicts.mistake(
    "result-not-reshaped",
    "The result does not have one tensor for each variable, with its shape.",
    "If you work on long vectors, split the result at the end, and reshape each piece.",
    *each(PROJECTED, "tf.reshape(<>, [-1])"),
    but(
        {
            "return [(p": "return tf.concat([tf.reshape((p",
            "p) for p, q in zip(a, b, strict=True)]": "p), [-1]) for p, q in zip(a, b)], 0)",
        }
    ),
)
project_conflicts.mistake(
    "epsilon-changes-projection",
    "An epsilon in the divisors changes the result for small gradients.",
    "A squared length can be as small as your epsilon. You need none: in a conflict, neither gradient is zero.",
    *each(DIVISIONS, *(f"overlap / (dot(b, b) + 1e-{n}), overlap / (dot(a, a) + 1e-{n})" for n in (3, 4, 6))),
)

# gan_step

REAL, FAKE = "tf.reduce_mean(tf.nn.softplus(-real_scores))", "tf.reduce_mean(tf.nn.softplus(fake_scores))"
D_LOSS, G_LOSS = f"{REAL} + {FAKE}", "tf.reduce_mean(tf.nn.softplus(-fake_scores))"
D_UPDATE, G_UPDATE = "update(discriminator, d_optimizer, tape, d_loss)", "update(generator, g_optimizer, tape, g_loss)"
FAKE_SCORES = "discriminator(generator(noise, training=True), training=True)"
gan_step.mistake(
    "optimizers-swapped",
    "Each model was updated by the other one's optimizer.",
    "The two have different learning rates. `d_optimizer` is the discriminator's.",
    but({"d_optimizer, tape": "g_optimizer,  tape", "g_optimizer, tape": "d_optimizer, tape"}),
)
gan_step.mistake(
    OLD_SCORES.because(
        "A tape remembers the old weights, and gives no error. Score the fakes again after that update, on a new tape."
    ),
    but({D_UPDATE: "d_tape = tape", G_UPDATE: f"{G_UPDATE}\n{D_UPDATE.replace('tape', 'd_tape')}"}),
)
gan_step.mistake(
    "generator-first",
    "The generator was updated before the discriminator.",
    "The discriminator then learnt from the fakes of the new generator. Update the discriminator first.",
    but(
        {
            G_UPDATE: "",
            "fake = generator(": f"with tf.GradientTape() as tape:\n    fake_scores = {FAKE_SCORES}\n"
            f"    g_loss = {G_LOSS}\n{G_UPDATE}\nfake = generator(",
        }
    ),
)
gan_step.mistake(
    shared.GENERATOR_LOWERS_SCORES.because(
        "It wants high scores for its fakes, so its loss has a minus sign in front of `fake_scores`."
    ),
    *each(G_LOSS, FAKE, "-<>"),
)
gan_step.mistake(
    "minus-outside-softplus",
    "The generator's loss has its minus sign outside the softplus.",
    "That loss is nearly flat when the fakes get low scores, just when the generator has most to learn. Put the "
    "minus sign in front of `fake_scores`.",
    *each(G_LOSS, f"-{FAKE}"),
)
gan_step.mistake(
    shared.DISCRIMINATOR_LOSS_HALVED.because(
        "Some GANs average the real and the fake term, and so does one mean over both batches. This exercise adds them."
    ),
    *each(D_LOSS, "(<>) / 2"),
)
gan_step.mistake(
    shared.DISCRIMINATOR_SIGNS.because(
        "It is trained to give the fakes high scores, and the real samples low ones. The minus sign belongs in "
        "front of `real_scores`."
    ),
    *each(D_LOSS, f"{REAL.replace('-', '')} + {G_LOSS}"),
)
gan_step.mistake(
    SUM_NOT_MEAN.because("A tape also sums a loss that has one value for each sample. Take the mean of each term."),
    *each(D_LOSS, D_LOSS.replace("mean", "sum")),
    *each(G_LOSS, G_LOSS.replace("mean", "sum")),
)
gan_step.mistake(
    shared.OTHER_GAN_LOSS.because(
        "Apply the softplus to each raw score, then take the mean of each term. Use no sigmoid, and no smoothed labels."
    ),
    *each(D_LOSS, f"{REAL} + {G_LOSS}", "<> + 0.1 * tf.reduce_mean(real_scores)"),
    *each(D_LOSS, "tf.nn.softplus(-tf.reduce_mean(real_scores)) + tf.nn.softplus(tf.reduce_mean(fake_scores))"),
    *each(D_LOSS, "2 * tf.reduce_mean(tf.nn.softplus(tf.concat([-real_scores, fake_scores], 0)))"),
    *each(
        D_LOSS,
        D_LOSS.replace("real_scores", "tf.sigmoid(real_scores)").replace("fake_scores", "tf.sigmoid(fake_scores)"),
    ),
    *each(G_LOSS, "-tf.reduce_mean(fake_scores)"),
)
gan_step.mistake(
    "loss-goes-flat",
    "The discriminator learns nothing from a fake that has a large score.",
    "`1 - sigmoid(100)` is 0, and with an epsilon or a clip the loss is flat there. `tf.nn.softplus` keeps its slope.",
    *each(FAKE, "-tf.reduce_mean(tf.math.log(1 - tf.sigmoid(fake_scores) + 1e-8))"),
)
gan_step.mistake(
    "both-models-updated",
    "The generator's update also changes the discriminator.",
    "Ask the second tape only for the generator's variables.",
    but(
        {
            G_UPDATE: "both = generator.trainable_variables + discriminator.trainable_variables\n"
            "g_optimizer.apply(tape.gradient(g_loss, both), both)"
        }
    ),
)
