"""What all watchers share: the log, and patches that are sure to be undone."""

import functools
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from autograder.diagnosis.events import Log


class Enough(BaseException):
    """The run has made the updates that were asked for."""


class Watch:
    """`summaries` are called at the end, and `undo` then leaves the libraries as they were."""

    def __init__(self, limit: int | None = None) -> None:
        self.log, self.undo, self.limit = Log(), ExitStack(), limit
        self.summaries: list[Callable[[], None]] = []
        self.is_on = True

    def stop_if_enough(self) -> None:
        if self.limit is not None and self.log.updates >= self.limit:
            raise Enough

    def safely(self, look: Callable[..., Any], *args: Any) -> Any:
        """A fault of ours must not end the user's run."""
        try:
            return look(*args)
        except Exception as error:
            where = traceback.extract_tb(error.__traceback__)[1:]
            ours = next((one for one in reversed(where) if "diagnosis" in one.filename), None)
            cause = f"{type(error).__name__} in {ours.name if ours else 'a watcher'}"
            self.log.cannot_check(f"Some steps, which gradschool failed to follow ({cause}).")
            return None

    def replace(self, owner: Any, name: str, value: object) -> None:
        if name in vars(owner):
            self.undo.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.undo.callback(delattr, owner, name)
        setattr(owner, name, value)

    def around(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the original first. A script may keep the patch by importing it, so it can be turned off."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs) if self.is_on else original(*args, **kwargs)

        self.replace(owner, name, patched)
