"""Two models and two optimizers that share one graph."""

from torch import nn
from torch.nn.functional import softplus
from torch.optim import Optimizer

from autograder.checking import Answer, Draw, Mistake, new_exercise
from autograder.lessons import mistakes as shared
from autograder.lessons.awkward import SteadyDropout, optimizer_for
from autograder.lessons.mistakes import OLD_SCORES
from autograder.lessons.oracles import weights
from autograder.lessons.zero_grad.mistakes import GRAPH_ERRORS
from autograder.lessons.zero_grad.training import Batch, copy_of, expect_nothing, expect_weights, gradients, step_with
from autograder.lessons.zero_grad.watching import Watch, expect_a_real_step

GENERATOR_CUT_OFF = Mistake(
    "generator-cut-off",
    "No gradient reaches the generator.",
    "Its gradient has to flow back through the fakes. Fakes that are detached, or made under "
    "`torch.no_grad()`, are right for the discriminator's loss only. And `g_loss.backward()` must come before "
    "the generator's step.",
)
SHAPES_DO_NOT_FIT = shared.SHAPES_DO_NOT_BROADCAST.because(
    "`real` and `noise` may have different numbers of samples. Take the mean of each term by itself. If you "
    "make labels, give them the shape of the scores that they go with."
)

gan_step = new_exercise(
    "gan_step",
    errors={
        OLD_SCORES: "modified by an inplace operation",
        SHAPES_DO_NOT_FIT: "must match the size of tensor|[Tt]arget size .* input size|stack expects each tensor",
        **GRAPH_ERRORS,
    },
    hints=[
        "Write two ordinary training steps, one after the other. Each has its own clearing, loss, `backward()` "
        "and `step()`.",
        "Each `backward()` can leave gradients in the other model. If you clear a model just before its own "
        "`backward()`, those do no harm.",
        "Score `fake.detach()` for the discriminator's loss. For the generator's loss, score `fake` itself, "
        "with a new call of the discriminator.",
    ],
)


def _models(draw: Draw, latent: int, width: int) -> nn.Module:
    hidden = draw.size(3, 6)
    generator = nn.Sequential(nn.Linear(latent, width))
    discriminator = nn.Sequential(nn.Linear(width, hidden, bias=not draw.awkward), nn.Tanh(), nn.Linear(hidden, 1))
    if draw.awkward:
        generator.insert(0, SteadyDropout(0.25))
        # A large `eps` keeps rounding errors small when the fakes are close together.
        discriminator.insert(1, nn.BatchNorm1d(hidden, eps=0.1))
    return draw.module(nn.ModuleDict({"generator": generator, "discriminator": discriminator}))


def _optimizers(draw: Draw, g: nn.Module, d: nn.Module) -> tuple[Optimizer, Optimizer]:
    momentum = 0.5 * draw.awkward
    return (
        optimizer_for(draw, g.parameters(), 0.8, momentum=momentum),
        optimizer_for(draw, d.parameters(), 0.5, momentum=momentum),
    )


def _train_by_hand(draw: Draw, models: nn.Module, rounds: list[Batch]) -> None:
    g, d = models.children()
    g_optimizer, d_optimizer = _optimizers(draw, g, d)
    for real, noise in rounds:
        made = g(noise)
        step_with(d_optimizer, gradients(softplus(-d(real)).mean() + softplus(d(made)).mean(), d.parameters()))
        step_with(g_optimizer, gradients(softplus(-d(made)).mean(), g.parameters()))


def _expect_rounds(answer: Answer, draw: Draw, count: int, reals: int, fakes: int, what: str) -> None:
    latent, width = draw.size(3, 5), draw.size(3, 5)
    rounds = [(draw.normal(reals, width) + 1, draw.normal(fakes, latent)) for _ in range(count)]
    twins = _models(draw, latent, width)
    models, start = copy_of(twins), weights(twins)
    _train_by_hand(draw, twins, rounds)
    g, d = models.children()
    g_optimizer, d_optimizer = _optimizers(draw, g, d)
    with Watch() as watch:
        watch.modes(models)
        watch.inputs(g, [noise for _, noise in rounds], "noise")
        watch.rows(d, rounds[0])
        g_steps, d_steps = watch.steps(g_optimizer), watch.steps(d_optimizer)
        with (
            expect_a_real_step(g_optimizer, "g_optimizer", no_gradient=GENERATOR_CUT_OFF),
            expect_a_real_step(d_optimizer, "d_optimizer"),
        ):
            results = [answer(g, d, g_optimizer, d_optimizer, real.clone(), noise.clone()) for real, noise in rounds]
        watch.one_step_each(d_steps, count, "d_optimizer")
        watch.one_step_each(g_steps, count, "g_optimizer")
        expect_weights(weights(models), weights(twins), start, what)
    expect_nothing(results[0])


@gan_step.case("one call updates the discriminator and then the generator, each on its own loss")
def one_round(answer: Answer, draw: Draw) -> None:
    size = draw.batch(6, 9)
    _expect_rounds(answer, draw, 1, size, size, "the models after one call")


@gan_step.case("later calls use no gradient from an earlier one")
def later_rounds(answer: Answer, draw: Draw) -> None:
    _expect_rounds(answer, draw, 3, draw.size(7, 10), draw.size(7, 10), "the models after three calls")
