"""A kernel as it was written: its syntax tree, its parameters and the names that it uses."""

from __future__ import annotations

import ast
import builtins
import inspect
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from types import FunctionType, ModuleType
from typing import Any

from chunkplan._errors import InputError

UNDEFINED = inspect.Parameter.empty


class KernelError(InputError):
    """A function is outside the subset. The message gives the file, the line and the reason."""


@dataclass(frozen=True, eq=False)
class Definition:
    function: FunctionType
    name: str
    file: str
    tree: ast.FunctionDef
    """Its line numbers are the file's."""
    signature: inspect.Signature
    outside: dict[str, Any]
    """What each outside name, dotted or not, meant when this was made."""
    syntax: frozenset[type[ast.AST]]
    """The kinds of syntax in its body, and in those of the kernels that it calls."""
    _latest: list[Definition] = field(default_factory=list, init=False)

    @classmethod
    def of(cls, function: Callable[..., Any]) -> Definition:
        if not isinstance(function, FunctionType):
            raise KernelError(f"a kernel is made from a function, not from {function!r}")
        code = function.__code__
        where = f"{code.co_filename}, line {code.co_firstlineno}: {function.__name__}"
        if code.co_name == "<lambda>":
            raise KernelError(f"{where} cannot be a kernel; write it with def")
        if hasattr(function, "__wrapped__"):
            raise KernelError(f"{where} has another decorator, which a kernel would ignore")
        try:
            lines, first = inspect.getsourcelines(function)
            # Inside a block, any indentation parses.
            prefix = "if 1:\n" * lines[0][0].isspace()
            tree = ast.parse(prefix + "".join(lines)).body[0]
        except (OSError, SyntaxError):
            raise KernelError(
                f"{where} has no source to read; "
                "define it in a file, a notebook, IPython or napari's console"
            ) from None
        except RecursionError:
            raise KernelError(f"{where} is nested too deeply") from None
        tree = tree.body[0] if isinstance(tree, ast.If) else tree
        if not isinstance(tree, ast.FunctionDef) or tree.name != code.co_name:
            raise KernelError(f"{where} is not a plain def in the source of that file")
        ast.increment_lineno(tree, first - 1 - bool(prefix))
        signature, outside = inspect.signature(function), _outside_names(function, tree)
        known = (function, function.__name__, code.co_filename, tree, signature, outside)
        definition = cls(*known, _syntax_of(tree, outside))
        definition._check_signature()
        return definition

    def as_now(self, callers: tuple[FunctionType, ...] = ()) -> Definition:
        """With what its outside names mean now. One that is gone, or leads back here, stays."""
        outside = _meanings(self.function, self.outside)
        callers += (self.function,)
        for name, value in outside.items():
            if value is UNDEFINED or (isinstance(value, Definition) and value.function in callers):
                outside[name] = self.outside[name]
            elif isinstance(value, Definition):
                outside[name] = value.as_now(callers)
        for known in (self, *self._latest):
            if all(value is known.outside[name] for name, value in outside.items()):
                return known
        latest = replace(self, outside=outside, syntax=_syntax_of(self.tree, outside))
        self._latest[:] = [latest]
        return latest

    @property
    def parameters(self) -> list[inspect.Parameter]:
        """All but the voxel."""
        return list(self.signature.parameters.values())[1:]

    def place(self, node: ast.AST) -> str:
        return f"{self.file}, line {getattr(node, 'lineno', self.tree.lineno)}"

    def refusal(self, node: ast.AST, reason: str) -> KernelError:
        return KernelError(f"{self.place(node)}: in the kernel {self.name}, {reason}")

    def _check_signature(self) -> None:
        given = self.tree.args
        if given.vararg or given.kwarg:
            raise self.refusal(self.tree, "*args and **kwargs are not allowed")
        if not (given.posonlyargs or given.args):
            raise self.refusal(self.tree, "the first parameter must be the voxel")


def dotted_name(node: ast.AST) -> str | None:
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join((node.id, *parts[::-1])) if isinstance(node, ast.Name) else None


def _body_of(tree: ast.FunctionDef) -> Iterator[ast.AST]:
    return (node for statement in tree.body for node in ast.walk(statement))


def _syntax_of(tree: ast.FunctionDef, outside: dict[str, Any]) -> frozenset[type[ast.AST]]:
    helpers = (each for each in outside.values() if isinstance(each, Definition))
    return frozenset(map(type, _body_of(tree))).union(*(each.syntax for each in helpers))


def _outside_names(function: FunctionType, tree: ast.FunctionDef) -> dict[str, Any]:
    names = filter(None, map(dotted_name, _body_of(tree)))
    own = function.__code__.co_varnames
    return _meanings(function, [name for name in names if name.partition(".")[0] not in own])


def _meanings(function: FunctionType, names: Iterable[str]) -> dict[str, Any]:
    code, cells = function.__code__, {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            cells[name] = cell.cell_contents
        except ValueError:
            cells[name] = UNDEFINED
    scope, found = ChainMap(cells, function.__globals__, vars(builtins)), {}
    for dotted in names:
        first, *rest = dotted.split(".")
        value = scope.get(first, UNDEFINED)
        for part in rest:
            value = getattr(value, part, UNDEFINED) if isinstance(value, ModuleType) else None
        is_op = isinstance(value, type) and "_definition" in vars(value)
        found[dotted] = value._definition if is_op else value
    return found
