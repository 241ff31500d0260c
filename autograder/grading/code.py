"""What a cell's code defines and uses, found without running it."""

import ast
import functools
import re
import symtable
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field

from IPython.core.inputtransformer2 import TransformerManager

# With one of these, code can reach any name.
DYNAMIC = frozenset({"globals", "eval", "exec", "vars", "locals", "__main__"})

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom)
_WRAPPING_MAGIC = re.compile(r"\A\s*%%(time|capture|prun)\b.*")


@dataclass(frozen=True)
class Code:
    """`shape` is equal for two cells that differ only in comments and layout.

    `binds` are the global names that the cell sets, and `reads` those that it needs from other cells.
    `parameters` has the parameter names of each function. `definitions` is the code that only defines things.
    """

    shape: str
    binds: frozenset[str] = frozenset()
    reads: frozenset[str] = frozenset()
    parameters: dict[str, tuple[str, ...]] = field(default_factory=dict)
    definitions: str = ""


@functools.lru_cache(maxsize=4096)
def analyse(source: str) -> Code:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _analyse(_parse(source))
    except Exception:  # Python's parser and IPython's each have several errors of their own.
        # It will not run, but it still shows which exercise it was meant for.
        return Code(source.strip(), frozenset(re.findall(r"^[ \t]*(?:def|class)[ \t]+(\w+)", source, re.MULTILINE)))


def _parse(source: str) -> ast.Module:
    source = _WRAPPING_MAGIC.sub("", source)
    try:
        return ast.parse(source)
    except SyntaxError:
        # IPython's own syntax. Its translation is slow on a huge cell, and such a cell is data, not an answer.
        return ast.parse(TransformerManager().transform_cell(source) if len(source) < 50_000 else source)


def _analyse(tree: ast.Module) -> Code:
    binds: set[str] = set()
    reads: set[str] = set()
    for statement in tree.body:
        table = symtable.symtable(ast.unparse(statement), "cell", "exec")
        symbols = [symbol for scope in _scopes(table) for symbol in scope.get_symbols() if symbol.is_global()]
        sets = {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}
        uses = {symbol.get_name() for symbol in symbols if symbol.is_referenced()}
        reads |= (uses | (sets if isinstance(statement, ast.AugAssign) else set())) - binds
        binds |= sets
    functions = [statement for statement in tree.body if isinstance(statement, ast.FunctionDef)]
    return Code(
        ast.dump(tree),
        frozenset(binds),
        frozenset(reads),
        {function.name: tuple(argument.arg for argument in function.args.args) for function in functions},
        "\n".join(ast.unparse(statement) for statement in tree.body if _only_defines(statement)),
    )


def _scopes(table: symtable.SymbolTable) -> Iterator[symtable.SymbolTable]:
    yield table
    for child in table.get_children():
        yield from _scopes(child)


def _only_defines(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        return isinstance(statement.value, ast.Constant | ast.Lambda | ast.Name | ast.Attribute)
    return isinstance(statement, _DEFINITIONS)
