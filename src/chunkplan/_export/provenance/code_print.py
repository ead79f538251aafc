"""A function's code, without its name, its place, its comments or its annotations."""

from __future__ import annotations

import ast
import dis
import functools
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import TypeAlias

from chunkplan._export.provenance.canonical import Form, NotPlain, scalar, unordered

_Function: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_IDLE_FIELDS = ("annotation", "returns", "type_comment", "kind", "ctx")
# How a call is compiled depends on what else is compiled with it, as in a notebook's cell.
_IDLE_INSTRUCTIONS = ("PUSH_NULL", "PRECALL", "EXTENDED_ARG", "NOP", "RESUME")
_SAME_INSTRUCTIONS = {"LOAD_METHOD": "LOAD_ATTR"}
_CHANGING_METHODS = {
    *("add", "append", "clear", "discard", "extend", "fill", "insert"),
    *("pop", "popitem", "remove", "setdefault", "update"),
}


def code_form(function: FunctionType) -> Form:
    """Its syntax where that can be had, since bytecode changes with Python's version."""
    tree = _tree_of(function)
    return {"bytecode": _bytecode(function.__code__)} if tree is None else syntax_form(tree)


def syntax_form(tree: _Function) -> Form:
    body = [ast.Return(tree.body)] if isinstance(tree, ast.Lambda) else tree.body
    return {"takes": _syntax(tree.args), "does": _syntax(body)}


def names_changed_by(function: FunctionType) -> set[str]:
    """The variables and attributes that it changes in place, as in ``self.calls.append(box)``."""
    names, tree = set(), _tree_of(function)
    for node in () if tree is None else ast.walk(tree):
        match node:
            case ast.Subscript(value=owner, ctx=ast.Store() | ast.Del()):
                pass
            case ast.Attribute(value=owner) if node.attr in _CHANGING_METHODS:
                pass
            case _:
                continue
        while isinstance(owner, ast.Subscript):
            owner = owner.value
        names.add(getattr(owner, "attr", None) or getattr(owner, "id", ""))
    return names


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """It, and all that is nested in it."""
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from codes_in(each)


def _syntax(node: object) -> Form:
    if isinstance(node, list):
        return [_syntax(each) for each in node if not _is_docstring(each)]
    if isinstance(node, ast.Constant):
        return {"constant": scalar(node.value)}
    if not isinstance(node, ast.AST):
        return node
    # Each version of Python adds fields, which are empty in older code.
    fields = {
        name: _syntax(value)
        for name, value in ast.iter_fields(node)
        if name not in _IDLE_FIELDS and value not in (None, [])
    }
    return [type(node).__name__, fields]


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _bytecode(code: CodeType) -> Form:
    every = list(dis.get_instructions(code))
    kept = [each for each in every if each.opname not in _IDLE_INSTRUCTIONS]

    def argument(step: dis.Instruction) -> Form:
        if step.opcode in dis.hasjrel or step.opcode in dis.hasjabs:
            return sum(each.offset < step.argval for each in kept)
        if step.opname == "KW_NAMES":
            return _constant(code.co_consts[step.arg or 0])
        return _constant(step.argval)

    steps = [[_SAME_INSTRUCTIONS.get(each.opname, each.opname), argument(each)] for each in kept]
    return [code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], steps]


def _constant(value: object) -> Form:
    if isinstance(value, CodeType):
        return _bytecode(value)
    if isinstance(value, tuple):
        return list(map(_constant, value))
    if isinstance(value, frozenset):
        return {"set": unordered(map(_constant, value))}
    try:
        return scalar(value)
    except NotPlain:
        return getattr(value, "__name__", None)


def _tree_of(function: FunctionType) -> _Function | None:
    """Only one that compiles to what runs: the file may have been edited since it was loaded."""
    code = function.__code__
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    running = _bytecode(code)
    for compiled, trees in _functions_in(text).get(code.co_name, ()):
        if _bytecode(compiled) == running:
            return _innermost(trees, compiled)
    return None


def _innermost(trees: list[_Function], code: CodeType) -> _Function | None:
    """Several lambdas may start on one line."""
    if len(trees) == 1:
        return trees[0]
    spots = [
        (line, at) for line, _, at, end in code.co_positions() if line and at is not None and end
    ]
    around = [
        tree
        for tree in trees
        if isinstance(body := tree.body, ast.expr)
        and spots
        and (body.lineno, body.col_offset) <= min(spots)
        and max(spots) < (body.end_lineno or 0, body.end_col_offset or 0)
    ]
    return max(around, key=lambda tree: tree.col_offset, default=None)


@functools.lru_cache(maxsize=8)
def _functions_in(text: str) -> dict[str, list[tuple[CodeType, list[_Function]]]]:
    """By name: each one's code, and the syntax of those that start on its line."""
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(text)
            flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
            compiled = compile(module, "", "exec", flags, dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError):
        return {}
    trees: dict[tuple[str, int], list[_Function]] = {}
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            line = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            trees.setdefault((getattr(node, "name", "<lambda>"), line), []).append(node)
    found: dict[str, list[tuple[CodeType, list[_Function]]]] = {}
    for code in codes_in(compiled):
        if (key := (code.co_name, code.co_firstlineno)) in trees:
            found.setdefault(code.co_name, []).append((code, trees[key]))
    return found
