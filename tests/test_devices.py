"""One verdict on every machine. `make test-gpu` runs these tests on a GPU too."""

import functools
import os
import subprocess
import sys

import pytest
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from autograder.checking import Exercise, expect_close
from autograder.checking.devices import choose_device, gpu_trouble, pick_device
from autograder.checking.running import judge
from autograder.classroom.grade import grade
from autograder.display.text import verdict_text
from autograder.errors import UserError
from autograder.lessons import load_exercises
from autograder.paths import SOLUTIONS, lesson_names
from autograder.proving.source import read_exercises
from tests.notebooks import FULL, LESSON, RIGHT, add, hand_in, right_after, save, solved

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HABITS = {
    "to(device)": lambda thing: thing.to(DEVICE),
    # What the same line does on a GPU machine, tried on every machine.
    "to('cuda')": lambda thing: thing.to("cuda"),
    "cuda()": lambda thing: thing.cuda(),
    "cpu()": lambda thing: thing.cpu(),
}
# Their text says that they work on the device of their inputs. docs/students.md states the rule.
FOLLOW_THEIR_INPUT = {
    "02_parameters": {"snapshot", "magnitude_prune", "prune_filters"},
    "03_nan_recovery": {"masked_log", "safe_distance", "masked_log_softmax"},
    "04_gather": set(load_exercises("04_gather", SOLUTIONS)),
    "05_hooks": {"normalise_gradients", "clamp_gradient", "grad_cam"},
    "06_apply": {"fill_parameters", "init_by_type", "add_bias"},
    "08_clinic": {"train_on_messy_data", "learn_distances"},
    "09_precision": {"autocast_step", "pool_tokens", "scaled_epoch"},
    "12_language_model": {"add_lora"},
}
# Lesson 7 gets TensorFlow's tensors, which have none of these methods.
GET_NO_TENSORS = {"TiedStack", "DistanceBias", "time_step", "shard", "evaluate", "seed_worker", "FadeIn"}
COMPILED = {"capped_mean"}  # The wrapper below cannot be: see test_scale.py.
TAKE_TENSORS = [
    (lesson, exercise)
    for lesson in lesson_names()
    if lesson != "07_gradient_tape"
    for exercise in load_exercises(lesson, SOLUTIONS).values()
    if exercise.name not in GET_NO_TENSORS | COMPILED
]


@functools.cache
def solution(lesson, name):
    return _written(lesson)[name].solution


@functools.cache
def _written(lesson):
    return read_exercises(SOLUTIONS / lesson / f"{lesson}.py")


def with_habit(lesson, name, habit, moved, models_too):
    """The solution, with the habit applied to the tensors that it gets. If it gets none, then to its models."""

    def move(thing):
        moved.append(thing)
        return habit(thing)

    def answer(*args, **kwargs):
        if name in ("normalise_gradients", "clamp_gradient"):  # Their tensors arrive in the hook.
            owner, method = args[0], "register_hook" if name == "clamp_gradient" else "register_full_backward_hook"
            register = getattr(type(owner), method)
            setattr(owner, method, lambda hook: register(owner, lambda *a: hook(*tree_map_only(Tensor, move, a))))
        elif name == "step_in_backward":
            args = (map(move, args[0]), *args[1:])
        else:
            has_tensors = any(isinstance(leaf, Tensor) for leaf in tree_leaves((args, kwargs)))
            kinds = Tensor if has_tensors and not models_too else (Tensor, nn.Module)
            args, kwargs = tree_map_only(kinds, move, (args, kwargs))
        return solution(lesson, name)(*args, **kwargs)

    return answer


@pytest.mark.parametrize(("lesson", "exercise"), TAKE_TENSORS, ids=[one.id for _, one in TAKE_TENSORS])
def test_each_habit_gets_the_stated_verdict(lesson, exercise):
    name, follows = exercise.name, exercise.name in FOLLOW_THEIR_INPUT.get(lesson, ())
    for label, habit in HABITS.items():
        answer = with_habit(lesson, name, habit, moved := [], models_too=not follows and label != "to(device)")
        verdict = judge(lesson, exercise, {name: answer}, 0)
        assert moved
        assert verdict.status == ("failed" if follows else "passed"), f"{label}: {verdict_text(verdict)}"
        if follows:
            assert verdict.mistake.slug in ("wrong-device", "model-moved"), f"{label}: {verdict_text(verdict)}"
        elif label == "to(device)" and name != "resume":  # Its text says that it trains on the CPU.
            assert (verdict.caution, verdict.device) == ("", str(pick_device()))


def train_step_verdict(source):
    names = {"torch": torch, "__name__": "learner"}
    exec(compile(source, "<cell>", "exec"), names)
    before = dict(names)
    verdict = judge(LESSON, load_exercises(LESSON, SOLUTIONS)["train_step"], names, 0)
    assert names == before
    return verdict


GLOBAL = 'device = "cuda" if torch.cuda.is_available() else "cpu"\n'


def reloading(location):
    lines = ["import io", "torch.save(x, file := io.BytesIO())", "file.seek(0)"]
    return right_after(*lines, f"x = torch.load(file, map_location={location})")


@pytest.mark.parametrize(
    "source",
    [
        GLOBAL + right_after("x, y = x.to(device), y.to(device)"),
        GLOBAL + "ONE = torch.ones(1, device=device)\n" + right_after("x = x * ONE"),
        GLOBAL + right_after("x = x + torch.rand(1, generator=torch.Generator(device), device=device) * 0"),
        right_after("x = x.to(torch.device('cuda:0'), non_blocking=True)", "y = y.to(device='cuda')"),
        right_after("x = x * torch.ones(1, device='cuda')", "torch.cuda.synchronize()"),
        right_after("x = x.to('mps')"),
        right_after("x = x.to(0)"),
        right_after("x = x.to(torch.cuda.current_device())"),
        right_after("torch.set_default_device('cuda')", "x = x * torch.ones(1)"),
        reloading("'cuda'"),
        reloading("lambda storage, _: storage.cuda(0)"),
        right_after("x = x.cpu().pin_memory().to(y.device)"),
        right_after("x = torch.tensor(x.numpy())"),
        right_after("x.requires_grad or model(x).register_hook(lambda grad: grad.cuda())"),
        right_after("try: x = x.cuda()", "except Exception: return None"),
    ],
)
def test_other_ways_to_name_a_device_pass_and_a_wrong_twin_fails(source):
    assert train_step_verdict(source).status == "passed"
    assert train_step_verdict(source.replace("optimizer.zero_grad()", "pass")).mistake.slug == "stale-gradients"


def test_a_gpu_that_the_machine_lacks_gets_a_caution():
    for source in (right_after("x = x.cuda()"), reloading("'cuda'")):
        assert ("names the device `cuda`" in train_step_verdict(source).caution) == (not torch.cuda.is_available())
    assert train_step_verdict(RIGHT).caution == ""


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
@pytest.mark.parametrize("line", ["torch.Generator('cuda')", "torch.cuda.FloatTensor(3)"])
def test_what_cannot_do_without_a_gpu_says_so(line):
    verdict = train_step_verdict(right_after(line))
    assert (verdict.mistake, verdict.finding.evidence[:21]) == (None, "Your code needs a GPU")


def test_a_hook_in_the_backward_pass_may_name_a_gpu():
    hooked = RIGHT.replace("    loss.backward()", "    loss.register_hook(lambda g: g.cuda())\n    loss.backward()")
    assert train_step_verdict(hooked).status == "passed"


def test_the_grader_runs_a_cell_that_was_written_on_a_gpu(scored):
    notebook = add(solved(train_step=right_after("x = x * ONE")), "ONE = torch.ones(1).cuda()", before="train_step")
    assert scored(notebook).result.score == FULL


@pytest.fixture
def broken_gpu(monkeypatch):
    """PyTorch reports a GPU, and its first operation raises the error that the test gives."""
    ones = torch.ones

    def break_with(message):
        def failing(*args, device=None, **kwargs):
            if device == "cuda":
                raise RuntimeError(message)
            return ones(*args, device=device, **kwargs)

        monkeypatch.delenv("GRADSCHOOL_DEVICE", raising=False)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch, "ones", failing)

    return break_with


@pytest.mark.parametrize(
    ("error", "says"),
    [
        ("CUDA error: no kernel image is available for execution on the device\nMore text", "no kernel image"),
        ("CUDA error: device-side assert triggered\nMore text", "Restart the kernel"),
        ("CUDA out of memory. Tried to allocate 2.00 MiB", "memory is full"),
    ],
)
def test_a_gpu_that_cannot_run_costs_nothing_and_gets_one_line(broken_gpu, error, says):
    broken_gpu(error)
    verdict = train_step_verdict(GLOBAL + right_after("x = x.to(device)"))
    assert (verdict.status, verdict.device) == ("passed", "cpu")
    assert says in verdict.no_gpu
    assert "\n" not in verdict.no_gpu
    assert says in " ".join(verdict_text(verdict).split())


@pytest.fixture
def on_a_stand_in(monkeypatch):
    """Judges with "cpu:0" for a GPU. The answer is told whether it is running there."""
    monkeypatch.setattr("autograder.checking.running.choose_device", lambda: (torch.device("cpu:0"), ""))
    exercise = Exercise("answer", hints=[])
    exercise.case("it gives 1")(lambda answer, draw: expect_close(answer(draw.device.index == 0), 1))
    exercise.case("it gives 1 again")(lambda answer, draw: expect_close(answer(draw.device.index == 0), 1))
    return lambda answer, **names: judge("lesson", exercise, {"answer": answer, **names}, 0)


def test_only_an_answer_that_passes_every_case_reaches_the_gpu(on_a_stand_in):
    for results, status, places in [
        ([1, 1, 1, 1], "passed", [False, False, True, True]),
        ([1, 0], "failed", [False] * 2),
    ]:
        seen = []
        verdict = on_a_stand_in(lambda on_gpu, seen=seen, results=results: seen.append(on_gpu) or results.pop(0))
        assert (verdict.status, seen, verdict.device) == (status, places, "cpu:0" if status == "passed" else "cpu")


def test_what_goes_wrong_only_on_the_gpu_costs_nothing(on_a_stand_in):
    verdict = on_a_stand_in(lambda on_gpu: 1 + on_gpu)
    assert (verdict.status, verdict.device) == ("passed", "cpu")
    assert "On cpu:0 it fails the case “it gives 1”. The result is 2" in verdict.caution

    def asserts(on_gpu):
        if on_gpu:
            raise RuntimeError("CUDA error: device-side assert triggered")
        return 1

    verdict = on_a_stand_in(asserts)
    assert (verdict.status, verdict.caution, "Restart the kernel" in verdict.no_gpu) == ("passed", "", True)


STAND_IN = """
import builtins, os, torch
from autograder.checking import devices

def choose_device():
    if os.environ.get("GRADSCHOOL_DEVICE") == "cpu":
        return torch.device("cpu"), ""
    return (torch.device("cpu"), "It has stopped.") if hasattr(builtins, "stopped") else (torch.device("cpu:0"), "")

devices.choose_device = choose_device
"""


def test_the_grader_starts_again_on_the_cpu_when_the_gpu_stops_or_is_full(course, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(save(tmp_path / "site/sitecustomize.py", STAND_IN.encode()).parent))
    right = right_after("x = x * ONE")
    troubles = {"asserts": "builtins.stopped = True; 1 / 0", "full": "raise RuntimeError('CUDA out of memory')"}
    for name, trouble in troubles.items():
        cell = f"import builtins, os\nif os.environ['GRADSCHOOL_DEVICE'] != 'cpu': {trouble}\nONE = 1"
        for twin, answer in {"right": right, "wrong": right.replace("    optimizer.zero_grad()\n", "")}.items():
            hand_in(course, f"{name}_{twin}", add(solved(train_step=answer), cell, before="train_step"))
    hand_in(course, "untroubled", solved())
    results = grade(course, LESSON, device="cuda", jobs=1)
    seen = [(result.score, result.tests[0].verdict.device, len(result.repairs)) for result in results.values()]
    assert seen == [(FULL, "cpu", 1), (FULL - 2, "cpu", 1)] * 2 + [(FULL, "cpu:0", 0)]


def test_an_ordinary_error_is_not_blamed_on_the_gpu():
    assert gpu_trouble("IndexError: index 5 is out of bounds") == ""


@pytest.mark.parametrize("name", ["gpu", "cuda:99", "cuda:x", "meta"])
def test_a_device_that_is_not_there_is_refused(monkeypatch, name):
    monkeypatch.setenv("GRADSCHOOL_DEVICE", name)
    with pytest.raises(UserError, match="cannot use the device"):
        choose_device()


def test_choosing_the_cpu_hides_the_gpu():
    code = "import autograder.notebook, os, torch; print(torch.cuda.is_available(), os.environ['CUDA_VISIBLE_DEVICES'])"
    environment = os.environ | {"GRADSCHOOL_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": "0"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).split() == ["False"]


def precision_settings():
    backends = torch.backends
    owners = [backends, backends.cuda.matmul, backends.cudnn, backends.cudnn.conv, backends.mkldnn.matmul]
    return [owner.fp32_precision for owner in owners]


@pytest.mark.parametrize(
    "setting",
    [
        "torch.set_float32_matmul_precision('high')",
        "torch.set_float32_matmul_precision('medium')",
        "torch.backends.cuda.matmul.allow_tf32 = True",
        "torch.backends.fp32_precision = 'tf32'",
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
        "torch.backends.cudnn.conv.fp32_precision = 'ieee'",
        "torch.backends.mkldnn.matmul.fp32_precision = 'bf16'",
        "torch.set_float32_matmul_precision('high'); torch.backends.cuda.matmul.fp32_precision = 'ieee'",
    ],
)
def test_lower_precision_is_off_in_a_check_and_back_after_it(setting):
    from autograder.checking.precision import full_float32

    product, inside = Exercise("product", hints=[]), []

    @product.case("a large product is exact")
    def is_exact(answer, draw):
        inside.extend([*precision_settings(), torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32])
        a = draw.uniform(256, 256)
        expect_close(answer(a), (a.double() @ a.double()).float(), tolerance=1e-5)

    with full_float32():  # Only to put this process back as it was.
        exec(setting)
        before = precision_settings()
        verdict = judge("lesson", product, {"product": lambda a: a @ a}, 0)
        assert precision_settings() == before
    assert (verdict.status, verdict.caution) == ("passed", "")
    assert set(inside) <= {"none", "ieee", "highest", False}
