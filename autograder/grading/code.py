"""What a cell's code defines and uses, found without running it."""

import ast
import functools
import warnings
from dataclasses import dataclass, field

from autograder.cell_code import meant_to_define, parse, sets_and_uses

# With one of these, code can reach any name.
DYNAMIC = frozenset({"globals", "eval", "exec", "vars", "locals", "__main__"})

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom)


@dataclass(frozen=True)
class Code:
    """`shape` is equal for two cells that differ only in comments and layout.

    `binds` are the global names that the cell sets, `creates` those of them that are no imports, and `reads` those
    that it needs from other cells.
    `parameters` has the parameter names of each function. `definitions` is the code that only defines things.
    """

    shape: str
    binds: frozenset[str] = frozenset()
    reads: frozenset[str] = frozenset()
    parameters: dict[str, tuple[str, ...]] = field(default_factory=dict)
    definitions: str = ""
    creates: frozenset[str] = frozenset()


@functools.lru_cache(maxsize=4096)
def analyse(source: str) -> Code:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _analyse(parse(source))
    except Exception:
        return Code(source.strip(), frozenset(meant_to_define(source)))


def _analyse(tree: ast.Module) -> Code:
    binds: set[str] = set()
    reads: set[str] = set()
    creates: set[str] = set()
    for statement in tree.body:
        sets, uses = sets_and_uses(statement)
        reads |= uses - binds
        binds |= sets
        creates |= set() if isinstance(statement, ast.Import | ast.ImportFrom) else sets
    functions = [statement for statement in tree.body if isinstance(statement, ast.FunctionDef)]
    return Code(
        ast.dump(tree),
        frozenset(binds),
        frozenset(reads),
        {function.name: tuple(argument.arg for argument in function.args.args) for function in functions},
        "\n".join(ast.unparse(statement) for statement in tree.body if _only_defines(statement)),
        frozenset(creates),
    )


def _only_defines(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        return isinstance(statement.value, ast.Constant | ast.Lambda | ast.Name | ast.Attribute)
    return isinstance(statement, _DEFINITIONS)
