"""Remembers which cell last set each name, and whether that cell got as far as setting it."""

from collections.abc import Mapping

from autograder.cell_code import Definition, definitions, parse, with_helpers


class History:
    """`failed` has the error that kept the latest `def` or `class` of a name from running."""

    def __init__(self) -> None:
        self.defined: dict[str, Definition] = {}
        self.failed: dict[str, str] = {}
        # The names that the running cell should change. Ids, so that the old values can be freed.
        self._changing: dict[str, int] = {}

    def cell_starts(self, source: str, names: Mapping[str, object]) -> None:
        new = definitions(source)
        changed = [name for name in new if name in self.failed or new[name] != self.defined.get(name)]
        self._changing = {name: id(names.get(name)) for name in changed if new[name].is_def}
        self.defined |= new
        self.failed = {name: error for name, error in self.failed.items() if name not in new}

    def cell_ended(self, error: BaseException | None, names: Mapping[str, object]) -> None:
        if error is not None:
            cause = f"{error.msg} (line {error.lineno})" if isinstance(error, SyntaxError) else str(error)
            summary = f"{type(error).__name__}: {cause}".strip().partition("\n")[0].removesuffix(":")[:300]
            self.failed |= {name: summary for name, old in self._changing.items() if id(names.get(name)) == old}
        self._changing = {}

    def catch_up(self, source: str) -> None:
        """For a cell that ran before we were imported. Only an error in its syntax can still be seen."""
        self.cell_starts(source, {})
        try:
            parse(source)
        except Exception as error:
            self.cell_ended(error, {})
        self._changing = {}

    def failure(self, name: str) -> tuple[str, str] | None:
        """The answer or one of its helpers whose cell failed, and the error."""
        return next(((one, self.failed[one]) for one in with_helpers(name, self.defined) if one in self.failed), None)
