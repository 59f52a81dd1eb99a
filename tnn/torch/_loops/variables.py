"""Which variables some statements assign, and which of those one iteration may hand to the next."""

import ast
from collections.abc import Iterable, Iterator

from tnn.torch._loops.source import SCOPES


def in_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """They and all within them, but for the inside of a nested function or class, and a comprehension's variables."""
    for node in nodes:
        yield node
        if not isinstance(node, SCOPES):
            target = node.target if isinstance(node, ast.comprehension) else None
            yield from in_scope(child for child in ast.iter_child_nodes(node) if child is not target)


def assigned(nodes: Iterable[ast.AST]) -> set[str]:
    names: set[str | None] = set()
    for node in in_scope(nodes):
        if isinstance(node, ast.Name):
            names.add(None if isinstance(node.ctx, ast.Load) else node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        else:  # A def, a class, an except clause or a pattern.
            names.add(getattr(node, "name", None) or getattr(node, "rest", None))
    return set(filter(None, names))


def read(nodes: Iterable[ast.AST]) -> set[str]:
    """Within nested functions too."""
    names = set()
    for node in nodes:
        own = read(ast.iter_child_nodes(node))
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            own.add(node.id)
        elif isinstance(node, ast.AugAssign):
            own |= assigned([node.target])
        elif isinstance(node, ast.FunctionDef | ast.Lambda):
            own -= {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)} - read([node.args])
        elif loops := getattr(node, "generators", None):
            own -= assigned(loop.target for loop in loops) - read([loops[0].iter])
        names |= own
    return names


def temporaries(loop: ast.For | ast.While, function: ast.FunctionDef) -> set[str]:
    """Those that the body always assigns before it reads them, and that no other function can read meanwhile."""
    read_first: set[str] = set()

    def after(statements: list[ast.stmt], known: set[str]) -> set[str]:
        for statement in statements:
            if isinstance(statement, ast.If):
                read_first.update(read([statement.test]) - known)
                known = after(statement.body, known) & after(statement.orelse, known)
            elif isinstance(statement, ast.For):
                read_first.update(read([statement.iter, statement.target]) - known)
                after(statement.body, known | assigned([statement.target]))
                after(statement.orelse, known)
            elif isinstance(statement, ast.With):
                read_first.update(read(statement.items) - known)
                known = after(statement.body, known)
            else:
                read_first.update(read([statement]) - known)
                if isinstance(statement, ast.Assign):
                    known = known | assigned(statement.targets)
                elif isinstance(statement, ast.AnnAssign) and statement.value:
                    known = known | assigned([statement.target])
                elif isinstance(statement, ast.FunctionDef):
                    known = known | {statement.name}
        return known

    target = [loop.target] if isinstance(loop, ast.For) else []
    after(loop.body, assigned(target))
    inside = set(ast.walk(loop))
    others = [own for own in ast.walk(function) if isinstance(own, (*SCOPES, ast.GeneratorExp)) and own not in inside]
    shared = {name for own in ast.walk(function) if isinstance(own, ast.Global | ast.Nonlocal) for name in own.names}
    return assigned([*target, *loop.body]) - read_first - shared - read(others[1:])
