"""What a cell's code defines and uses, found without running it."""

import ast
import functools
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from autograder.cell_code import digest, global_names, meant_to_define, parse

# With one of these, code can reach any name.
DYNAMIC = frozenset({"globals", "eval", "exec", "vars", "locals", "__main__"})

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom)


class Part(NamedTuple):
    sets: set[str]
    uses: set[str]
    is_definition: bool


@dataclass(frozen=True)
class Code:
    """`shape` is equal for two cells that differ only in comments and layout.

    `binds` are the global names that the cell sets, `creates` those of them that are no imports, and `reads` those
    that it needs from other cells. `looks_up` are those of `reads` that its functions need when they are called.
    `alters` are the names whose values it changes in place, as `sizes += [1]` and `sizes.append(1)` do.
    `parameters` has the parameter names of each function. `parts` and `shapes` say the same of each statement.
    """

    shape: str
    binds: frozenset[str] = frozenset()
    reads: frozenset[str] = frozenset()
    parameters: dict[str, tuple[str, ...]] = field(default_factory=dict)
    parts: tuple[Part, ...] = ()
    creates: frozenset[str] = frozenset()
    shapes: tuple[str, ...] = ()
    looks_up: frozenset[str] = frozenset()
    alters: frozenset[str] = frozenset()


@functools.lru_cache(maxsize=8192)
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
    in_functions: set[str] = set()
    parts = []
    for statement in tree.body:
        sets, uses, later = global_names(statement)
        in_functions |= later
        parts.append(Part(sets, uses, isinstance(statement, _DEFINITIONS)))
        reads |= uses - binds
        binds |= sets
        creates |= set() if isinstance(statement, ast.Import | ast.ImportFrom) else sets
    shapes = tuple(digest(ast.dump(statement))[:16] for statement in tree.body)
    functions = [statement for statement in tree.body if isinstance(statement, ast.FunctionDef)]
    return Code(
        digest("".join(shapes)),
        frozenset(binds),
        frozenset(reads),
        {function.name: tuple(argument.arg for argument in function.args.args) for function in functions},
        tuple(parts),
        frozenset(creates),
        shapes,
        frozenset(reads & in_functions),
        frozenset(_altered(tree)),
    )


def _altered(node: ast.AST) -> Iterator[str]:
    match node:
        case (
            ast.AugAssign(target=value)
            | ast.Expr(value=ast.Call(func=ast.Attribute(value=value)))
            | ast.Attribute(value=value, ctx=ast.Store() | ast.Del())
            | ast.Subscript(value=value, ctx=ast.Store() | ast.Del())
        ):
            while isinstance(value, ast.Attribute | ast.Subscript):
                value = value.value
            yield from [value.id] if isinstance(value, ast.Name) else ()
        case _ if not isinstance(node, _DEFINITIONS):
            for child in ast.iter_child_nodes(node):
                yield from _altered(child)


class Flow:
    """Which global names each one may depend on, in some cells. In doubt it names too many."""

    def __init__(self, sources: Iterable[str]) -> None:
        parts = [part for source in sources for part in analyse(source).parts]
        self._variables = {name for part in parts if not part.is_definition for name in part.sets}
        self._uses: dict[str, set[str]] = defaultdict(set)
        for part in parts:
            # A call or an assignment to an item may change any variable in it.
            for name in part.sets | (set() if part.is_definition else part.uses & self._variables):
                self._uses[name] |= part.uses

    def needs(self, names: Iterable[str]) -> set[str]:
        found = set(waiting := list(names))
        while waiting:
            waiting += (more := self._uses.get(waiting.pop(), set()) - found)
            found |= more
        return found

    def changes(self, statement: str) -> set[str]:
        code = analyse(statement)
        is_run = not all(part.is_definition for part in code.parts)
        return {*code.binds, *(self.needs(code.reads) & self._variables if is_run else ())}

    def may_change(self, statement: str, needed: set[str]) -> bool:
        return bool(needed & DYNAMIC or self.changes(statement) & needed)
