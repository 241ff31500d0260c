"""Runs cells as a notebook's kernel would, but a statement that fails does not take the later ones with it."""

import ast
import os
import re
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from numbers import Real
from typing import Any

from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from autograder.cell_code import without_timing
from autograder.files import valid_text
from autograder.grading.job import Failure, Statement, Step, StepResult
from autograder.grading.sandbox.outputs import KEPT_TYPES, Outputs
from autograder.grading.sandbox.statements import one_name_each, without_bad_syntax

_INSTALLERS = ("pip", "conda", "mamba", "micromamba", "uv", "apt", "apt-get")
_INSTALLS = re.compile(
    rf"\b({'|'.join(_INSTALLERS)})[\d.]*\s+(-\S+\s+)*((un)?install|remove|update|upgrade|add|sync)\b"
)
_MAX_FAILURES, _MAX_CODE = 100, 20_000


class Interrupted(BaseException):
    """The statement has passed a limit. The grader, which sent the signal, knows which."""


class _Publisher(DisplayPublisher):
    shell: Any

    def publish(self, data: dict, *args: Any, **kwargs: Any) -> None:
        self.shell.outputs.display(data)

    def clear_output(self, wait: bool = False) -> None:
        self.shell.outputs.clear()


class _Hook(DisplayHook):
    shell: Any

    def write_output_prompt(self) -> None:
        pass

    def write_format_data(self, format_dict: dict, md_dict: dict | None = None) -> None:
        self.shell.outputs.display(format_dict)


class Shell(InteractiveShell):
    """`pause` is called before each statement. `given_files` hold the instructor's code."""

    def __init__(self, **options: Any) -> None:
        self.outputs = Outputs()
        self.pause: Callable[[Statement], None] = lambda statement: None
        self.given_files: set[str] = set()
        self.can_be_interrupted = False
        self._step, self._statement, self._depth = Step("code", 0), Statement(), 0
        self._failures: list[Failure] = []
        super().__init__(displayhook_class=_Hook, display_pub_class=_Publisher, **options)
        self.db = {}  # `%cd` and `%store` write to it, and IPython's own is a folder.

    def interrupt(self, *_: object) -> None:
        if self.can_be_interrupted:
            raise Interrupted

    def _tee(self, channel: str) -> AbstractContextManager[None]:  # type: ignore[override]
        """IPython 9 would keep all that is printed, without a limit."""
        return nullcontext()

    def enable_gui(self, gui: str | None = None) -> None:
        """`%pylab` calls this, and must not fail."""

    def ask_exit(self) -> None:
        raise SystemExit

    def system(self, command: str) -> None:
        for line in self._command(command):
            print(line, end="")

    def getoutput(self, cmd: str, split: bool = True, depth: int = 0) -> Any:
        return super().getoutput("echo" if _INSTALLS.search(cmd) else cmd, split, depth + 1)

    def _command(self, command: str) -> Any:
        """IPython's own way needs a terminal."""
        if _INSTALLS.search(command):
            yield "Nothing is installed in grading.\n"
            return
        command, last = self.var_expand(command, depth=2), ""
        options: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
        bash = "/bin/bash" if os.path.exists("/bin/bash") else None
        process = subprocess.Popen(command, shell=True, executable=bash, **options)
        assert process.stdout
        while line := process.stdout.readline(10_000):
            yield line
            last = (last + line)[-300:]
        self.user_ns["_exit_code"] = code = process.wait()
        if code and self._step.kind == "code":  # In a test, nbgrader does not count it.
            self._fail(f"The command ended with status {code}: {' '.join(last.split())}")

    def run_line_magic(self, magic_name: str, line: str, _stack_depth: int = 1) -> Any:
        if magic_name in _INSTALLERS:
            return self.system("pip install")
        # A student's `%reset` would take the set-up and the earlier answers with it.
        ignored = ("matplotlib", "autoreload", "aimport", "debug", "pdb", *(() if self._step.is_given else ("reset",)))
        if magic_name in ignored or line.strip() == "autoreload":
            return None
        return super().run_line_magic(magic_name, line, _stack_depth + 1)

    def run_cell_magic(self, magic_name: str, line: str, cell: str) -> Any:
        if magic_name in ("bash", "sh", "script"):
            cell = re.sub(rf"(?m)^.*{_INSTALLS.pattern}.*$", ":", cell)
        return super().run_cell_magic(magic_name, line, cell)

    def showtraceback(self, exc_tuple: Any = None, *args: Any, **kwargs: Any) -> None:
        """Whatever a kernel would show as an error comes here. A coloured traceback is slow to make."""
        error = (exc_tuple or sys.exc_info())[1]
        if error is None or isinstance(error, Interrupted):
            self._failures.append(Failure(self._statement))
            return
        name = type(error).__name__
        words = f"{name}: {error.msg} (line {error.lineno})" if isinstance(error, SyntaxError) else name
        with suppress(Exception):
            words = words if isinstance(error, SyntaxError) else f"{name}: {error}"[:500].strip().removesuffix(":")
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f"line {one.lineno}: {one.line}" for one in frames if one.filename.startswith("<ipython")]
        self._fail(words)
        self.outputs.error("\n".join([*(line[:200] for line in lines[-5:]), words]))

    def showsyntaxerror(self, *args: Any, **kwargs: Any) -> None:
        self.showtraceback()

    showindentationerror = showsyntaxerror

    def _fail(self, words: str) -> None:
        self._failures.append(Failure(self._statement, valid_text(words)))

    async def run_ast_nodes(  # type: ignore[override]
        self, nodelist: list[ast.stmt], cell_name: str, interactivity: str = "last_expr", **options: Any
    ) -> bool:
        step, is_top = self._step, self._depth == 0  # `%%capture` and `%run` run cells within a cell.
        if step.is_given:
            self.given_files.add(cell_name)
        nodes = one_name_each(nodelist) if step.kind == "code" else nodelist
        self._depth += 1
        try:
            for number, node in enumerate(nodes):
                if is_top and not self._may_run(number, _code_of(node)):
                    self._failures += [Failure(self._statement)] if step.kind == "test" else []
                else:
                    shown = interactivity if node is nodes[-1] or interactivity == "all" else "none"
                    try:
                        self.can_be_interrupted = True
                        await super().run_ast_nodes([node], cell_name, shown, **options)
                    except Interrupted:
                        self._failures.append(Failure(self._statement))
                    finally:
                        self.can_be_interrupted = not is_top
                if self._failures and step.kind == "test":
                    break
            if is_top:
                self._draw(len(nodes))
        finally:
            self._depth -= 1
        return False

    def _may_run(self, number: int, code: str) -> bool:
        self._statement = Statement(number, code)
        if number not in self._step.left_out:
            self.pause(self._statement)
        return number not in self._step.left_out

    def _draw(self, number: int) -> None:
        """The figures that the cell left open. As a statement of its own, so that no other is blamed for its time."""
        pyplot = sys.modules.get("matplotlib.pyplot")
        if pyplot and pyplot.get_fignums():
            if self._step.draws and self._may_run(number, "plt.show()"):
                try:
                    sys.modules["matplotlib_inline.backend_inline"].flush_figures()
                except Exception as error:
                    self.outputs.error(f"A figure could not be drawn. {type(error).__name__}: {error}"[:500])
            pyplot.close("all")

    def listen(self, output_limit: int) -> None:
        """Gives what runs next working streams, whatever the student did to them."""
        self.outputs.begin(output_limit)
        sys.stdout, sys.stderr = self.outputs.streams

    def run(self, step: Step, output_limit: int) -> StepResult:
        """`passed` says that the last line was reached, whatever settings earlier cells have changed."""
        self.listen(output_limit)
        self._step, self._statement, self._failures = step, Statement(), []
        self.outputs.testers = self.given_files if step.kind == "test" else set()
        assert self.display_formatter
        self.display_formatter.active_types = ["text/plain", *(KEPT_TYPES if step.draws else ())]
        theirs = self.ast_node_interactivity
        if step.kind == "test":
            self.ast_node_interactivity = "last_expr"
        result = self.run_cell(without_timing(step.source) if step.kind == "code" else step.source, store_history=True)
        if step.kind == "test":
            self.ast_node_interactivity = theirs
        elif isinstance(result.error_before_exec, SyntaxError):
            with suppress(Exception):  # IPython's translation has errors of its own.
                rest, failures = without_bad_syntax(self.transform_cell(without_timing(step.source)))
                self._failures = failures or self._failures
                self.run_cell(rest)
        if self.outputs.complaint.strip() and not self._failures:
            self._fail(f"The test wrote to stderr: {self.outputs.complaint.strip()}")
        is_number = isinstance(result.result, Real) and not isinstance(result.result, bool)
        return StepResult(
            passed=not self._failures and result.success,
            value=float(max(min(result.result, 1e300), -1e300)) if is_number else None,
            outputs=self.outputs.end(),
            failures=tuple(self._failures[:_MAX_FAILURES]),
        )


def _code_of(node: ast.stmt) -> str:
    with suppress(RecursionError, ValueError):
        return ast.unparse(node)[:_MAX_CODE]
    return ""


def make_shell(folder: str) -> Shell:
    """`folder` takes IPython's own files, so that the instructor's profile is neither read nor written."""
    config = Config()
    config.HistoryManager.enabled = False
    return Shell.instance(config=config, ipython_dir=folder)
