"""Small changes to a solution. A check that lets one pass has a hole, unless the change makes no difference."""

import ast
import copy
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from autograder.source_text import SOLUTION


def _both_ways(*pairs: tuple[Any, Any]) -> dict[Any, Any]:
    return dict(pairs) | {second: first for first, second in pairs}


_OPERATORS = _both_ways(
    *((ast.Add, ast.Sub), (ast.Mult, ast.Div), (ast.FloorDiv, ast.Mod), (ast.BitAnd, ast.BitOr), (ast.And, ast.Or)),
    *((ast.Lt, ast.LtE), (ast.Gt, ast.GtE), (ast.Eq, ast.NotEq), (ast.Is, ast.IsNot), (ast.In, ast.NotIn)),
)
_NAMES = _both_ways(
    *(("mean", "sum"), ("any", "all"), ("min", "max"), ("amin", "amax"), ("train", "eval")),
    *(("reduce_mean", "reduce_sum"), ("modules", "children"), ("named_modules", "named_children")),
)
_LONGEST = 60  # Characters of context in a label.


@dataclass(frozen=True)
class Mutant:
    """`label` says what was changed. It has no line number, so it outlasts an edit elsewhere."""

    label: str
    code: str


def _changed(node: Any, **fields: object) -> Any:
    new = copy.copy(node)
    vars(new).update(fields)
    return new


def _variants(node: ast.AST) -> Iterator[ast.AST]:
    match node:
        case ast.BinOp(op=op) | ast.BoolOp(op=op) | ast.AugAssign(op=op) if type(op) in _OPERATORS:
            yield _changed(node, op=_OPERATORS[type(op)]())
        case ast.Compare(ops=ops):
            for place, one in enumerate(ops):
                yield _changed(node, ops=[*ops[:place], _OPERATORS[type(one)](), *ops[place + 1 :]])
        case ast.UnaryOp(operand=operand):
            yield operand
        case ast.Constant(bool(value)):
            yield ast.Constant(not value)
        case ast.Constant(int(value)):
            yield ast.Constant(0 if value == 1 else value + 1)
        case ast.Constant(float(value)):
            yield ast.Constant(2 * value or 1.0)
        case ast.Call(func, args, keywords):
            if len(args) > 1:
                yield _changed(node, args=[args[1], args[0], *args[2:]])
            yield from (_changed(node, keywords=[k for k in keywords if k is not one]) for one in keywords)
            if isinstance(func, ast.Attribute) and not args and not keywords:
                yield func.value
            if isinstance(func, ast.Attribute) and func.attr in _NAMES:
                yield _changed(node, func=_changed(func, attr=_NAMES[func.attr]))
            if isinstance(func, ast.Name) and func.id in ("any", "all", "min", "max"):
                yield _changed(node, func=_changed(func, id=_NAMES[func.id]))


def _head(node: ast.AST) -> str:
    return ast.unparse(node).partition("\n")[0]


def _only_binds(statement: ast.stmt) -> bool:
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    plain = all(isinstance(part, ast.Name | ast.Tuple | ast.Store) for one in targets for part in ast.walk(one))
    return isinstance(statement, ast.FunctionDef) or (bool(targets) and plain)


def _worth_swapping(pair: list[ast.stmt]) -> bool:
    """Two lines that only give names to values either commute or raise a NameError. Neither tests a check."""
    is_inert = [
        isinstance(one, ast.FunctionDef | ast.Global | ast.Nonlocal | ast.Import | ast.ImportFrom)
        or (_only_binds(one) and not any(isinstance(part, ast.Call) for part in ast.walk(one)))
        for one in pair
    ]
    names = [{id_ for part in ast.walk(one) if (id_ := _bound(part))} for one in pair]
    return bool(names[0] & names[1]) or not (any(is_inert) or all(map(_only_binds, pair)))


def _bound(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) else ""


def _blocks(block: list[ast.stmt], place: int) -> Iterator[tuple[str, list[ast.stmt]]]:
    before, one, after = block[:place], block[place], block[place + 1 :]
    if not isinstance(one, ast.FunctionDef | ast.ClassDef | ast.Pass):
        yield f"drop {_head(one)}", [*before, ast.Pass(), *after]
    if isinstance(one, ast.With) or (isinstance(one, ast.If) and not one.orelse):
        yield f"unwrap {_head(one)}", [*before, *one.body, *after]
    if after and _worth_swapping([one, after[0]]):
        yield f"swap {_head(one)} <-> {_head(after[0])}", [*before, after[0], one, *after[1:]]


def _changes(parent: ast.AST, around: ast.AST, lines: set[int]) -> Iterator[str]:
    """Yields a label while the tree holds that change, and then undoes it. `around` is the context for a label."""
    for name, value in list(ast.iter_fields(parent)):
        is_list = isinstance(value, list)
        for place, node in enumerate(value if is_list else [value]):
            is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
            if not isinstance(node, ast.AST) or is_docstring or name in ("annotation", "returns"):
                continue
            has_text = isinstance(node, ast.expr | ast.stmt)
            is_new = isinstance(node, ast.stmt) or len(_head(around)) > _LONGEST
            if getattr(node, "lineno", 0) in lines:
                for label, block in _blocks(value, place) if isinstance(node, ast.stmt) else ():
                    setattr(parent, name, block)
                    yield label
                    setattr(parent, name, value)
                for variant in _variants(node):
                    if isinstance(parent, ast.Expr) and not isinstance(variant, ast.Call | ast.Yield):
                        continue  # That is the statement dropped.
                    old = _head(node if is_new else around)
                    setattr(parent, name, [*value[:place], variant, *value[place + 1 :]] if is_list else variant)
                    yield f"{old} -> {_head(variant if is_new else around)}"
                    setattr(parent, name, value)
            yield from _changes(node, node if has_text and is_new else around, lines)


def mutants_of(cell: str) -> list[Mutant]:
    """Only what a learner writes is changed: the lines between the markers, or all of a cell that has none."""
    spans = [region.span(2) for region in SOLUTION.finditer(cell)] or [(0, len(cell))]
    lines = {
        line for start, end in spans for line in range(cell.count("\n", 0, start) + 1, cell.count("\n", 0, end) + 2)
    }
    tree = ast.parse(cell)
    found, seen, labels = [], {ast.unparse(tree)}, Counter[str]()
    for label in _changes(tree, tree, lines):
        if (code := ast.unparse(tree)) not in seen:
            seen.add(code)
            labels[label] += 1
            found.append(Mutant(label if labels[label] == 1 else f"{label} ({labels[label]})", code))
    return found
