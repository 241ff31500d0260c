"""Parses a cell, and finds what its statements define and use."""

import ast
import functools
import hashlib
import re
import symtable
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

_WRAPPING_MAGIC = re.compile(r"\A\s*%%(time|capture|prun)\b.*")


@dataclass(frozen=True)
class Definition:
    """How a cell sets one name. Comments and layout do not change `digest`."""

    digest: str
    reads: frozenset[str] = frozenset()
    is_def: bool = False


def without_timing(source: str) -> str:
    """`%%time` runs a cell as one statement."""
    return re.sub(r"\A\s*%%(time|prun)\b.*", "", source)


def parse(source: str) -> ast.Module:
    """Python's parser and IPython's each have several errors of their own, so catch `Exception`."""
    source = _WRAPPING_MAGIC.sub("", source)
    try:
        return ast.parse(source)
    except SyntaxError:
        from IPython.core.inputtransformer2 import TransformerManager

        # IPython's own syntax. Its translation is slow on a huge cell, and such a cell is data, not an answer.
        return ast.parse(TransformerManager().transform_cell(source) if len(source) < 50_000 else source)


def meant_to_define(source: str) -> list[str]:
    """A cell that cannot be parsed will not run, but it still shows which exercise it was meant for."""
    return re.findall(r"^[ \t]*(?:def|class)[ \t]+(\w+)", source, re.MULTILINE)


def sets_and_uses(statement: ast.stmt) -> tuple[set[str], set[str]]:
    """The global names that a statement sets, and those that it needs."""
    return global_names(statement)[:2]


def global_names(statement: ast.stmt) -> tuple[set[str], set[str], set[str]]:
    """Like `sets_and_uses`. The third set has the names that its functions look up each time that they are called."""
    table = symtable.symtable(ast.unparse(statement), "cell", "exec")
    symbols = [(scope, one) for scope in _scopes(table) for one in scope.get_symbols() if one.is_global()]
    sets = {symbol.get_name() for _, symbol in symbols if symbol.is_assigned() or symbol.is_imported()}
    uses = {symbol.get_name() for _, symbol in symbols if symbol.is_referenced()}
    later = {symbol.get_name() for scope, symbol in symbols if symbol.is_referenced() and scope is not table}
    return sets, uses | (sets if isinstance(statement, ast.AugAssign) else set()), later


def _scopes(table: symtable.SymbolTable) -> Iterator[symtable.SymbolTable]:
    yield table
    for child in table.get_children():
        yield from _scopes(child)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def text_id(source: str) -> str:
    """The id of a lesson's cell that nbgrader does not know. It also shows later that the cell was not edited."""
    return digest(source)[:8]


@functools.lru_cache(maxsize=1024)
def definitions(source: str) -> dict[str, Definition]:
    found: dict[str, Definition] = {}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for statement in parse(source).body:
                # Cells import the same module in many ways, and none of them changes an answer.
                text = "import" if isinstance(statement, ast.Import | ast.ImportFrom) else ast.unparse(statement)
                sets, uses = sets_and_uses(statement)
                for name in sets:
                    before = found.get(name, Definition(""))
                    is_def = before.is_def or isinstance(statement, ast.FunctionDef | ast.ClassDef)
                    found[name] = Definition(digest(before.digest + text)[:16], before.reads | uses, is_def)
    except Exception:
        return dict.fromkeys(meant_to_define(source), Definition(digest(source)[:16], is_def=True))
    return found


def with_helpers(name: str, defined: dict[str, Definition]) -> dict[str, str]:
    """The digest of `name`, and of each name in `defined` that it needs, directly or not."""
    found: dict[str, str] = {}
    waiting = [name]
    while waiting:
        if (one := waiting.pop()) in defined and one not in found:
            found[one] = defined[one].digest
            waiting += sorted(defined[one].reads)
    return found
