"""The time of a step, on a simulated GPU with a simulated clock."""

import math
import statistics
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate

from torch import Tensor

from autograder.checking import Answer, Draw, Mistake, expect, expect_type, fail, new_exercise
from autograder.lessons import mistakes as shared
from autograder.lessons.precision.mistakes import expect_autograd_in_step

NO_WARM_UP = Mistake(
    "no-warm-up",
    "You call `step` only `repeats` times in all.",
    "The `warmup` calls come first, and in addition. They pay for loading code and reserving memory.",
)
CALLS_MISCOUNTED = Mistake(
    "calls-miscounted",
    "You do not call `step` exactly `warmup + repeats` times.",
    "Each call trains the model. Make `warmup` calls, which may be none, and then `repeats` timed ones.",
)
OTHER_CLOCK = Mistake(
    "clock-not-used",
    "Your code does not read the `clock` that it is given.",
    "The check simulates a GPU, and only its own clock shows the simulated time.",
)
STOPPED_EARLY = Mistake(
    "clock-stopped-early",
    "You stop the clock while the device is still working.",
    "`step()` only puts work into the queue. Call the given `synchronize()` after it, and read the clock after that.",
)
EARLIER_WORK = Mistake(
    "earlier-work-timed",
    "You start the clock while earlier work is still in the device's queue.",
    "That work, from the warm-up or from before your function, counts in the first time. Synchronise before you "
    "start the clock, also when `warmup` is 0.",
)
WARM_UP_COUNTED = Mistake(
    "warm-up-counted",
    "The times of the warm-up calls count in your median.",
    "The first calls are the slow ones. Leave them out of the list.",
)
MEAN_TIME = Mistake(
    "mean-not-median",
    "You returned the mean of the times.",
    "One disturbed call pulls a mean up. Time each call by itself, and take the median.",
)
OTHER_TIME = Mistake(
    "not-the-median",
    "You returned the time of one of the calls, but not the median.",
    "The median is the middle one after sorting. `statistics.median` finds it.",
)
TIMES_ADD_UP = Mistake(
    "times-add-up",
    "Your result is the time of several calls together.",
    "Read the clock anew before each call, and take the median of the differences.",
)
TIMES_BLENDED = Mistake(
    "times-blended",
    "Your result lies among the times of the calls, but is not one of them.",
    "With an odd number of times, the median is the middle one itself. Keep every time, also equal ones and slow "
    "ones, and take no average.",
)
READINGS_ROUNDED = Mistake(
    "clock-readings-rounded",
    "The readings of the clock were rounded before you subtracted them.",
    "A clock shows a large number, and float32 keeps only 7 digits of it. Subtract the readings as Python floats.",
)
NOT_SECONDS = Mistake(
    "not-in-seconds",
    "Your result is in another unit than seconds.",
    "`clock()` already gives seconds. Convert only when you print.",
)
NEGATIVE_TIME = Mistake(
    "negative-time", "Your time is negative.", "Subtract the earlier reading of the clock from the later one."
)

time_step = new_exercise(
    "time_step",
    hints=[
        "Use two loops: one for the warm-up, and one that collects a time for each call in a list.",
        "The clock is right only when the device's queue is empty. That goes for the start as well as the end.",
        "For each timed call: synchronise, read the clock, step, synchronise, read the clock. `statistics.median` "
        "does the rest.",
    ],
)


class _Gpu:
    """`step` returns almost at once, and its work waits in a queue. `costs` gives the whole time of each call."""

    def __init__(self, costs: Sequence[float], backlog: float = 0.0, start: float = 100.0) -> None:
        self.costs, self.calls = costs, 0
        self.now, self.free_at = start, start + backlog
        self.readings: list[tuple[int, bool]] = []  # For each: the calls so far, and whether the device was busy.

    def step(self) -> None:
        expect_autograd_in_step()
        cost = self.costs[min(self.calls, len(self.costs) - 1)]
        self.free_at = max(self.free_at, self.now) + cost
        self.now += cost / 1000
        self.calls += 1

    def synchronize(self) -> None:
        self.now = max(self.now, self.free_at)

    def clock(self) -> float:
        self.readings.append((self.calls, self.now < self.free_at))
        return self.now


def _result_for(answer: Answer, costs: Sequence[float], warmup: int = 0) -> float:
    """Another run, to tell two causes apart. It gives NaN if it fails."""
    gpu = _Gpu(costs)
    with suppress(Exception):
        return float(answer(gpu.step, gpu.synchronize, warmup, len(costs) - warmup, gpu.clock))
    return math.nan


def _mistake(answer: Answer, result: float, gpu: _Gpu, warmup: int) -> Mistake | None:
    def is_one_of(*values: float) -> bool:
        return any(math.isclose(result, value, rel_tol=1e-5) for value in values)

    times = gpu.costs[warmup:]
    median = statistics.median(times)
    starts = [is_busy for calls, is_busy in gpu.readings if calls == warmup]
    ends = [is_busy for calls, is_busy in gpu.readings if calls == gpu.calls]
    with_quick_warm_up = _result_for(answer, [min(times) / 2] * warmup + list(times), warmup)
    _result_for(answer, [7.0] * 1001)
    causes = {
        shared.EARLIER_CALL_REMEMBERED: _result_for(answer, [3.0]) == 7.0,
        OTHER_CLOCK: not gpu.readings,
        STOPPED_EARLY: ends and all(ends),
        EARLIER_WORK: starts and all(starts),
        NEGATIVE_TIME: result < 0,
        NOT_SECONDS: is_one_of(median * 1e3, median * 1e6, median * 1e9, median / 1e3),
        shared.RESULTS_ROUNDED.because("Round only when you print."): result in [round(median, n) for n in range(15)],
        READINGS_ROUNDED: abs(result - median) < 2**-16
        and (result * 2**17).is_integer(),  # The gaps of float32 at 100.
        MEAN_TIME: is_one_of(statistics.mean(times)),
        WARM_UP_COUNTED: with_quick_warm_up < 0.999 * result and any(calls < warmup for calls, _ in gpu.readings),
        OTHER_TIME: is_one_of(*times),
        TIMES_ADD_UP: is_one_of(*accumulate(times)),
        TIMES_BLENDED: min(times) < result < max(times),
    }
    return next((mistake for mistake, fits in causes.items() if fits), None)


def _expect_time(answer: Answer, draw: Draw, warm: Sequence[int], timed: Sequence[int], backlog: float = 0.0) -> None:
    """`warm` and `timed` are about the milliseconds of each call."""
    costs = [(cost + draw.number(0.1, 0.4)) * math.pi / 3000 for cost in [*warm, *timed]]
    _expect_median(answer, _Gpu(costs, backlog), len(warm))


def _expect_median(answer: Answer, gpu: _Gpu, warmup: int) -> None:
    costs, repeats = gpu.costs, len(gpu.costs) - warmup
    result = answer(gpu.step, gpu.synchronize, warmup, repeats, gpu.clock)
    given = f"`warmup` is {warmup} and `repeats` is {repeats}."
    if gpu.calls != len(costs):
        fail(f"{given} You made {gpu.calls} calls.", NO_WARM_UP if gpu.calls == repeats > 1 else CALLS_MISCOUNTED)
    advice = shared.RESULT_IS_TENSOR.because("`.item()` gives a float. `statistics.median` needs no tensor.")
    expect(not isinstance(result, Tensor), "The result is a tensor.", advice)
    right = statistics.median(costs[warmup:])
    if not math.isclose(expect_type(result, float), right, rel_tol=1e-6):
        took = ", ".join(f"{cost:.4g}" for cost in costs)
        evidence = f"{given} The calls take {took} seconds."
        mistake = _mistake(answer, result, gpu, warmup)
        # A time from a real clock would make the message differ from run to run.
        fail(evidence + f" The result is {result:.8g}; it should be {right:.8g}." * bool(gpu.readings), mistake)


@time_step.case("it returns the median time of the calls after the warm-up")
def median_time(answer: Answer, draw: Draw) -> None:
    _expect_time(answer, draw, warm=[900, 70], timed=[2, 6, 1, 40, 4, 3, 8])


@time_step.case("it follows `warmup` and `repeats`")
def other_counts(answer: Answer, draw: Draw) -> None:
    _expect_time(answer, draw, warm=[500, 90, 80, 70, 60], timed=[3, 50, 7])
    _expect_time(answer, draw, warm=[300], timed=[5])
    for repeats in [*range(3, 16, 2), 31, 101]:
        times = range(1, repeats + 1)
        for timed in (times, times[::-1], draw.shuffled(times)):
            _expect_time(answer, draw, warm=[900] * draw.integer(0, 12), timed=timed)


@time_step.case("work from before the call does not count, also with no warm-up")
def busy_at_the_start(answer: Answer, draw: Draw) -> None:
    _expect_time(answer, draw, warm=[], timed=[4, 2, 9], backlog=draw.number(1, 2))
    _expect_time(answer, draw, warm=[], timed=[4], backlog=draw.number(1, 2))
    _expect_time(answer, draw, warm=[70], timed=[2, 4, 9], backlog=draw.number(1, 2))


@time_step.case("times may be equal, very short or very long")
def any_times(answer: Answer, draw: Draw) -> None:
    for whole in ([2, 2, 2, 5, 9], [9, 1, 9, 4, 9], [3, 3, 3], [0, 0, 1, 5, 7], [0, 4, 0], [1, 2, 5000, 6000, 7000]):
        _expect_median(answer, _Gpu([float(cost) for cost in whole]), warmup=0)  # Equal times stay exactly equal.
    for unit in (1e-6, 1e-9):
        costs = [(cost + draw.number(0.1, 0.4)) * math.pi * unit for cost in (9, 3, 1, 2)]
        _expect_median(answer, _Gpu(costs, start=0.0), warmup=1)
