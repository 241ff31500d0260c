"""`diagnose`: each example of the manual, what it must leave alone, and every way in which a run can end."""

import json
import re
import signal
import subprocess
import warnings
from pathlib import Path

import pytest
import torch

import autograder
from autograder.diagnosis import events, showing
from autograder.diagnosis.places import Place
from autograder.diagnosis.rules import report
from autograder.diagnosis.running import Diagnosis
from autograder.paths import PACKAGE
from tests.notebooks import code, program, run, save
from tests.unusual_programs import PROGRAMS

MANUAL = (Path(__file__).parents[1] / "docs/diagnose.md").read_text(encoding="utf-8")
TORCH, TAPE = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
EXAMPLES = {
    found[1]: (TAPE if found.start() > MANUAL.index(TAPE) else TORCH, found[2])
    for found in re.finditer(
        r"^`([a-z-]+)`: [^\n]*\n(?:[^\n]+\n)?\n```diff\n(.*?)```", MANUAL, re.DOTALL | re.MULTILINE
    )
}


def form(slug, sign):
    start, diff = EXAMPLES[slug]
    return start + "".join(line[1:] for line in diff.splitlines(keepends=True) if line[0] in (" ", sign))


def execute(source, folder):
    names = {"__name__": "example"}
    with warnings.catch_warnings(action="ignore"):
        exec(compile(source, str(save(folder / "example.py", source.encode())), "exec"), names)
    return names


def watched(source, folder):
    with Diagnosis(lambda report: None) as diagnosis:
        names = execute(source, folder)
    assert not [what for what in diagnosis.report.not_checked if "failed to follow" in what]
    return diagnosis.report, names


@pytest.mark.parametrize("slug", EXAMPLES)
def test_the_bad_example_is_found_and_the_good_one_is_clean(tmp_path, slug):
    found = watched(form(slug, "-"), tmp_path)[0].findings
    assert {one.mistake.slug for one in found} == {slug}
    assert all(Path(one.place.file).name == "example.py" for one in found)
    lesson, exercise = found[0].lesson.split("/")
    assert f'exercise="{exercise}"' in (PACKAGE.parent / "solutions" / lesson / f"{lesson}.py").read_text()
    good = watched(form(slug, "+"), tmp_path)[0]
    assert good.findings == [] and good.steps > 0


def test_the_manual_has_every_mistake_that_a_rule_names():
    from autograder.checking.mistakes import Mistake
    from autograder.diagnosis.rules import RULES, tape

    rules = [*RULES, *tape.RULES]
    used = [rule.__globals__.get(name) for rule in rules for name in rule.__code__.co_names]
    assert {one.slug for one in used if isinstance(one, Mistake)} == set(EXAMPLES)


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_unusual_program_is_left_in_peace_and_ends_bit_for_bit_the_same(tmp_path, name):
    def state(names):
        return [*names["model"].state_dict().values(), torch.get_rng_state()]

    alone = state(execute(TORCH + PROGRAMS[name], tmp_path))
    found, names = watched(TORCH + PROGRAMS[name], tmp_path)
    assert showing.as_text(found).startswith("No fault")
    assert all(torch.equal(one, other) for one, other in zip(alone, state(names), strict=True))


def everything_that_is_patched():
    owners = [torch, torch.autograd, torch.nn.utils, torch.nn.utils.clip_grad, torch.nn.Module, torch.nn.Parameter]
    owners += [torch.Tensor, torch.optim.Optimizer, torch.amp.GradScaler, torch.optim.lr_scheduler.LRScheduler]
    owners += [torch.nn.parallel.DistributedDataParallel, torch.utils.data.DistributedSampler, torch.utils.checkpoint]
    hooks = [
        dict(value)
        for module in (torch.nn.modules.module, __import__("sys").modules["torch.optim.optimizer"])
        for name, value in vars(module).items()
        if name.startswith("_global_") and isinstance(value, dict)
    ]
    callables = [{name: value for name, value in vars(owner).items() if callable(value)} for owner in owners]
    return callables, hooks, torch.overrides._get_current_function_mode_stack(), list(warnings.filters)


@pytest.mark.parametrize("crash", ["1 / 0", "model(x[:, :2])", "optimizer.step(lambda: 1 / 0)"])
def test_nothing_is_left_behind_after_a_crash(tmp_path, capsys, crash):
    watched(TORCH + "train()", tmp_path)
    before = everything_that_is_patched()
    with pytest.raises((ZeroDivisionError, RuntimeError)), autograder.diagnose():
        execute(form("stale-gradients", "-") + crash, tmp_path)
    assert everything_that_is_patched() == before
    assert re.search("Old gradients.*The run crashed.*1 fault in 5 updates", capsys.readouterr().out, re.DOTALL)


def test_a_nan_that_starts_late_within_a_model_is_still_traced_to_its_line(tmp_path):
    late = """
class Late(nn.Sequential):
    calls = 0
    def forward(self, x):
        self.calls += 1
        return super().forward((x.abs() - 9 * (self.calls == 115)).log())
net = Late(model)
train(lambda: loss(net), steps=120)
"""
    (found,) = watched(TORCH + late, tmp_path)[0].findings
    assert "`log`" in found.evidence and "(x.abs()" in (TORCH + late).splitlines()[found.place.line - 1]


def test_a_rule_needs_only_events_and_equal_events_take_no_room():
    log, step = events.Log(), Place("train.py", 7)
    for log.updates in range(100):
        log.add(
            events.Update(
                step, step, is_empty=log.updates % 50 == 0, cleared_at=step if log.updates % 50 == 0 else None
            )
        )
    assert len(list(log.of(events.Update))) == 2 and report(log).findings == []
    log.add(events.Update(step, step, is_empty=True, cleared_at=step), count=200)
    assert [one.mistake.slug for one in report(log).findings] == ["cleared-before-step"]


def test_the_card_keeps_the_users_code_as_text(tmp_path):
    found = watched(
        form("stale-gradients", "-").replace("    loss().backward()\n    opt", "    loss().backward()  # <b>\n    opt"),
        tmp_path,
    )[0]
    __import__("linecache").clearcache()
    assert "# &lt;b&gt;" in showing.as_html(found)


def diagnose(folder, *arguments, status):
    return json.loads(run("gradschool", "diagnose", "--json", *arguments, cwd=folder, status=status).stdout)


ENDLESS = (
    TORCH
    + "import sys\nassert sys.argv[1:] == ['--lr', '1']\nwhile True:\n    loss().backward()\n    optimizer.step()\n"
)


def test_a_script_gets_its_arguments_and_stops_after_the_steps(tmp_path):
    save(tmp_path / "train.py", f"print('mine')\n{ENDLESS}".encode())
    found = diagnose(tmp_path, "--steps", 7, "train.py", "--", "--lr", "1", status=1)
    assert (found["steps"], found["ending"]) == (7, "steps")
    assert [(one["file"], one["line"], one["severity"]) for one in found["findings"]] == [
        ("train.py", ENDLESS.count("\n"), "fault")
    ]


def test_ctrl_c_ends_in_a_report(tmp_path):
    save(
        tmp_path / "train.py", f"{form('stale-gradients', '-')}print('ready', flush=True)\nwhile True: train()".encode()
    )
    with subprocess.Popen(
        [program("gradschool"), "diagnose", "train.py"],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        said = process.stdout.read()
    assert "stopped with Ctrl-C. 1 fault" in said and process.returncode == 1


def test_a_notebook_is_named_by_cell_and_line(tmp_path):
    cells = [
        code(f"%matplotlib inline\n{TORCH}"),
        code("\n\nfor _ in range(3):\n    loss().backward()\n    optimizer.step()"),
    ]
    save(tmp_path / "a.ipynb", {"cells": cells})
    (finding,) = diagnose(tmp_path, "a.ipynb", status=1)["findings"]
    assert (finding["file"], finding["cell"], finding["line"]) == ("a.ipynb", 2, 4)


@pytest.mark.parametrize(
    ("content", "status", "said"),
    [
        (None, 2, "is not a file"),
        (b"def (", 2, "syntax error"),
        (b"1 / 0", 2, "ZeroDivisionError"),
        (b"x = 1", 0, "No training"),
    ],
)
def test_a_run_without_training_is_never_called_clean(tmp_path, content, status, said):
    if content:
        save(tmp_path / "a.py", content)
    output = run("gradschool", "diagnose", "a.py", cwd=tmp_path, status=status).stdout
    assert said in output and "No fault" not in output
