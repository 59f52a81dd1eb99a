"""A function's code, changed so that a follower sees its calls, its subscripts and its loops.

    f(x)                  follower.follow(f)(x)
    x[t]                  follower.watch(x)[t]
    a is b, {t: y}        follower.pin(a) is follower.pin(b), {follower.pin(t): y}
    for t in steps: ...   def body(item): nonlocal t; ...
                          follower.run(steps, body, statement)
    while test: ...       turn = follower.count(location, lambda: variables)
                          while test: turn(); ...

Each node keeps its line, so tracebacks point at the user's own. The follower is a constant of the new code, which so
keeps the globals and the closure of the old, and follows wherever it is called from.
"""

import ast
import threading
from collections.abc import Hashable
from types import CodeType
from typing import Any, NamedTuple

from tnn.torch._loops.source import Source
from tnn.torch._loops.variables import assigned, in_scope, temporaries
from tnn.torch._refusals import Location

_FOLLOWER = "\0follower"
_BODY, _ITEM, _EXIT = "__tnn_body__", "__tnn_item__", "__tnn_exit__"  # Python mangles no such name.
_SEE_THE_FRAME = {"locals", "eval", "exec"}
BROKEN = ()  # What a body returns for `break`. For `return` it gives the value in a tuple, and otherwise None.
_parsing = threading.RLock()  # ast.parse is not safe in threads.

_LOOP = f"""
def {_BODY}({_ITEM}):
    for TARGET in ({_ITEM},):
        BODY
    else:
        return None
    return {BROKEN}
{_EXIT} = FOLLOWER.run(ITERABLE, {_BODY}, STATEMENT)
if {_EXIT} is None:
    pass
elif {_EXIT}:
    return {_EXIT}[0]
"""


class Statement(NamedTuple):
    """A `for` statement."""

    location: Location
    temporaries: frozenset[str]


def rewritten(code: CodeType, scope: dict[str, Any], follower: Hashable, with_loops: bool) -> CodeType | None:
    """None if the source is not to be had."""
    with _parsing:
        if (source := Source.of(code, scope)) is None:
            return None
        rewriter = _Rewriter(code, with_loops)
        new = source.compiled(rewriter.visit(source.tree))
    return _with_constants(new, rewriter.constants | {_FOLLOWER: follower}, code)


def is_rewritten(code: CodeType) -> bool:
    """Or else it has no call and no subscript."""
    return not {"follow", "watch"}.isdisjoint(code.co_names)


def _with_constants(code: CodeType, constants: dict[str, Any], named_as: CodeType) -> CodeType:
    def new(own: Any) -> Any:
        if isinstance(own, CodeType):
            return _with_constants(own, constants, named_as if own.co_name == _BODY else own)
        return constants.get(own, own) if type(own) is str else own

    name, consts = named_as.co_qualname.rpartition("____")[2], tuple(map(new, code.co_consts))
    return code.replace(co_consts=consts, co_name=named_as.co_name, co_qualname=name)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, code: CodeType, with_loops: bool) -> None:
        self.constants: dict[str, Any] = {}
        self._file, self._with_loops, self._has_class = code.co_filename, with_loops, "__class__" in code.co_freevars
        self._statements: dict[ast.For, Statement] = {}
        self._carried: dict[ast.While, set[str]] = {}
        self._globals: set[str] = set()
        self._self: str | None = None

    def visit_ClassDef(self, node: ast.AST) -> ast.AST:
        return node

    visit_AsyncFunctionDef = visit_ClassDef

    def visit_arguments(self, node: ast.arguments) -> ast.AST:
        node.defaults = list(map(_pinned, node.defaults))
        return node

    def generic_visit(self, node: ast.AST) -> ast.AST:
        """A stand-in would outlive the step in these places, or be told from a number."""
        match super().generic_visit(node):
            case ast.Compare(left, [ast.Is() | ast.IsNot()], [right]) as own if getattr(right, "value", 0) is not None:
                own.left, own.comparators = _pinned(left), [_pinned(right)]
            case ast.Assign(targets) as own if any(isinstance(target, ast.Attribute) for target in targets):
                own.value = _pinned(own.value)
            case ast.Dict(keys) as own:
                own.keys = [key and _pinned(key) for key in keys]
            case ast.Set(items) as own:
                own.elts = list(map(_pinned, items))
            case ast.Match(subject) as own:
                own.subject = _pinned(subject)
            case ast.comprehension(_, iterable) as own:
                own.iter = _pinned(iterable)
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        nodes, outer = list(in_scope(node.body)), (self._globals, self._self)
        self._globals = {name for own in nodes if isinstance(own, ast.Global) for name in own.names}
        self._self = next((own.arg for own in (*node.args.posonlyargs, *node.args.args)), None)
        loops = [own for own in nodes if isinstance(own, ast.For) and self._with_loops]
        calls = (own for own in nodes if isinstance(own, ast.Call))
        sees_frame = any(getattr(own.func, "id", "") in {*_SEE_THE_FRAME, *["vars"] * (not own.args)} for own in calls)
        movable = [own for own in loops if _can_move(own) and not sees_frame]
        for loop in movable:
            self._statements[loop] = Statement(Location(self._file, loop.lineno), frozenset(temporaries(loop, node)))
        if self._with_loops and not sees_frame:
            whiles = (own for own in nodes if isinstance(own, ast.While))
            self._carried |= {own: assigned(own.body) - temporaries(own, node) for own in whiles}
        # They may be assigned nowhere but in a loop's body, which becomes a function.
        names = assigned(movable) - self._globals
        declarations = [own for own in nodes if isinstance(own, ast.Global | ast.Nonlocal)]
        self.generic_visit(node)
        first = [*declarations, *_placed(f"if False: {'='.join(names)} = None" * bool(names), node)]
        after_docstring = ast.get_docstring(node) is not None
        node.body[after_docstring:after_docstring] = first
        self._globals, self._self = outer
        return node

    def visit_Global(self, node: ast.AST) -> ast.AST:
        return ast.copy_location(ast.Pass(), node)

    visit_Nonlocal = visit_Global

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        """A nonlocal cannot have an annotation."""
        plain = ast.Assign([node.target], node.value) if node.value else ast.Pass()
        return self.visit(ast.copy_location(plain, node))

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.func, ast.Name) or node.func.id not in {"super", "globals", "vars", *_SEE_THE_FRAME}:
            node.func = _asking("follow", node.func)
        elif node.func.id == "super" and not node.args and self._self and self._has_class:
            node.args = [ast.Name("__class__", ast.Load()), ast.Name(self._self, ast.Load())]
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        node.value = _asking("watch", node.value)
        return node

    def visit_For(self, node: ast.For) -> Any:
        names = assigned([node.target, *node.body])
        self.generic_visit(node)
        if node not in self._statements:
            if self._with_loops:
                node.iter = _asking("pass_by", node.iter, self._constant(Location(self._file, node.lineno)))
            return node
        body, run, ending = template = _placed(_LOOP, node)
        once = body.body[0]
        once.target, once.body = node.target, node.body
        for own in in_scope(node.body):
            if isinstance(own, ast.Return):
                own.value = ast.Tuple([own.value or ast.Constant(None)], ast.Load())
        for kind, group in (ast.Nonlocal, names - self._globals), (ast.Global, names & self._globals):
            body.body[:0] = [kind(sorted(group))] * bool(group)
        run.value.func.value = ast.Constant(_FOLLOWER)
        run.value.args[::2] = node.iter, self._constant(self._statements[node])
        ending.body = node.orelse or ending.body
        return template

    def visit_While(self, node: ast.While) -> Any:
        self.generic_visit(node)
        if not (names := self._carried.get(node)):
            return node
        turn, variables = f"__tnn_turn{node.lineno}__", ", ".join(sorted(names))
        start, count = _placed(f"{turn} = FOLLOWER.count(LOCATION, lambda: [{variables}])\n{turn}()", node)
        start.value.func.value = ast.Constant(_FOLLOWER)
        start.value.args[0] = self._constant(Location(self._file, node.lineno))
        node.body.insert(0, count)
        return [start, node]

    def _constant(self, value: Any) -> ast.Constant:
        self.constants[name := f"\0{len(self.constants)}"] = value
        return ast.Constant(name)


def _can_move(loop: ast.For) -> bool:
    return not any(isinstance(own, ast.Yield | ast.YieldFrom) for own in in_scope(loop.body))


def _asking(method: str, node: ast.expr, *more: ast.expr) -> ast.expr:
    call = ast.Call(ast.Attribute(ast.Constant(_FOLLOWER), method, ast.Load()), [node, *more], [])
    return ast.copy_location(call, node)


def _pinned(node: ast.expr) -> ast.expr:
    return node if isinstance(node, ast.Constant | ast.Starred) else _asking("pin", node)


def _placed(text: str, at: ast.stmt) -> list[Any]:
    """Its statements, all on the line where another begins."""
    module = ast.parse(text)
    for node in ast.walk(module):
        vars(node).update(lineno=at.lineno, end_lineno=at.lineno, col_offset=-1, end_col_offset=-1)
    return module.body
