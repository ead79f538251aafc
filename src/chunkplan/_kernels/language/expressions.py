"""Trace a kernel's expressions."""

from __future__ import annotations

import ast
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, TypeAlias

from chunkplan._kernels.algebra import TRUE, apply, cast, const, equals, load, negation
from chunkplan._kernels.ir import BOOL, Node
from chunkplan._kernels.language.definition import UNDEFINED, Definition, dotted_name
from chunkplan._kernels.language.functions import FUNCTIONS
from chunkplan._kernels.language.values import (
    Kind,
    Numbers,
    Unsupported,
    Value,
    literal,
    truth_value,
)
from chunkplan._kernels.loops import bounds

Scope: TypeAlias = dict[str, Value]
"""The variables that are surely set."""

_MOST_AXES = 5
# A helper is traced at each call, and a loop's body up to a few times, so nesting multiplies.
_MOST_STEPS = 20_000


@dataclass
class Shared:
    """What a kernel and its helpers have in common."""

    numbers: Numbers
    places: dict[Node, str] = field(default_factory=dict)
    """The file and line of each neighbour read."""
    steps: int = 0
    """The statements and expressions that have been traced."""


class Expressions(ABC):
    def __init__(self, definition: Definition, shared: Shared, gate: Node, depth: int) -> None:
        self.definition, self.shared, self.numbers = definition, shared, shared.numbers
        self.gate = gate
        """Both sides of a branch are computed, but a loop runs only where this is true."""
        self.depth = depth

    @abstractmethod
    def call_helper(self, helper: Definition, arguments: Scope) -> Value: ...

    @contextmanager
    def only_if(self, condition: Node) -> Iterator[None]:
        outer, self.gate = self.gate, apply("and", self.gate, condition)
        yield
        self.gate = outer

    @contextmanager
    def located(self, syntax: ast.AST) -> Iterator[None]:
        self.shared.steps += 1
        if self.shared.steps > _MOST_STEPS:
            raise self.definition.refusal(
                syntax,
                f"it takes over {_MOST_STEPS:,} steps to write out the helpers and loops; "
                "nest fewer of them, or split the work between ops",
            )
        try:
            yield
        except Unsupported as error:
            raise self.definition.refusal(syntax, str(error)) from None

    def condition(self, syntax: ast.expr, scope: Scope) -> Node:
        return cast(self.value(syntax, scope).node, BOOL)

    def value(self, syntax: ast.expr, scope: Scope) -> Value:
        with self.located(syntax):
            return self._value(syntax, scope)

    def _value(self, syntax: ast.expr, scope: Scope) -> Value:
        match syntax:
            case ast.Constant(value=number):
                return literal(number)
            case ast.Name(id=name) if name in scope:
                return scope[name]
            case ast.Name() | ast.Attribute():
                return self._outside_number(syntax)
            case ast.UnaryOp(op=operator, operand=operand):
                return self.numbers.unary(operator, self.value(operand, scope))
            case ast.BinOp():
                return self._arithmetic(syntax, scope)
            case ast.Compare():
                return self._comparison(syntax, scope)
            case ast.BoolOp():
                return self._logic(isinstance(syntax.op, ast.And), syntax.values, scope)
            case ast.IfExp(test=test, body=body, orelse=orelse):
                condition = self.condition(test, scope)
                with self.only_if(condition):
                    chosen = self.value(body, scope)
                with self.only_if(negation(condition)):
                    return self.numbers.choice(condition, chosen, self.value(orelse, scope))
            case ast.Subscript():
                return self._neighbour(syntax, scope)
            case ast.Call():
                return self._call(syntax, scope)
        raise Unsupported(f"{quoted(syntax)} is not allowed: values are single numbers")

    def outside(self, syntax: ast.expr) -> Any:
        name = dotted_name(syntax)
        if name not in self.definition.outside:
            if isinstance(syntax, ast.Name):
                raise Unsupported(f"{name} may not have a value here")
            raise Unsupported(f"{quoted(syntax)} is not allowed: a number has no attributes here")
        found = self.definition.outside[name]
        # In Python the name would mean this kernel, whatever it meant before.
        if name == self.definition.name:
            raise Unsupported("recursion is not allowed")
        if found is UNDEFINED:
            raise Unsupported(f"{name} is not defined yet")
        return found

    def _outside_number(self, syntax: ast.expr) -> Value:
        found = self.outside(syntax)
        try:
            return literal(found)
        except Unsupported as error:
            raise Unsupported(f"{quoted(syntax)} cannot be used: {error}") from None

    def _arithmetic(self, syntax: ast.expr, scope: Scope) -> Value:
        # A long sum leans left, further than Python can recurse.
        links = []
        while isinstance(syntax, ast.BinOp):
            links.append(syntax)
            syntax = syntax.left
        value = self.value(syntax, scope)
        for link in reversed(links):
            with self.located(link):
                value = self.numbers.binary(link.op, value, self.value(link.right, scope))
        return value

    def _comparison(self, syntax: ast.Compare, scope: Scope) -> Value:
        result, left = TRUE, self.value(syntax.left, scope)
        for operator, each in zip(syntax.ops, syntax.comparators, strict=True):
            if isinstance(operator, ast.Is | ast.IsNot | ast.In | ast.NotIn):
                raise Unsupported("'is' and 'in' are not allowed")
            with self.only_if(result):
                right = self.value(each, scope)
            result, left = apply("and", result, self.numbers.compare(operator, left, right)), right
        return truth_value(result)

    def _logic(self, is_and: bool, parts: list[ast.expr], scope: Scope) -> Value:
        result = self.value(parts[0], scope)
        for part in parts[1:]:
            holds = cast(result.node, BOOL)
            goes_on = holds if is_and else negation(holds)
            with self.only_if(goes_on):
                other = self.value(part, scope)
            if result.kind is other.kind is Kind.BOOL:
                result = truth_value(apply("and" if is_and else "or", holds, other.node))
            else:
                result = self.numbers.choice(goes_on, other, result)
        return result

    def _neighbour(self, syntax: ast.Subscript, scope: Scope) -> Value:
        centre = self.value(syntax.value, scope)
        if centre.offsets is None:
            raise Unsupported(
                f"{quoted(syntax.value)} is computed, and only the input has neighbours; "
                "compute it in an op of its own"
            )
        parts = syntax.slice.elts if isinstance(syntax.slice, ast.Tuple) else [syntax.slice]
        if not 1 <= len(parts) <= _MOST_AXES or any(isinstance(p, ast.Slice) for p in parts):
            raise Unsupported(f"a neighbour is 1 to {_MOST_AXES} offsets, such as x[0, -1]")
        steps = [self._offset(part, scope) for part in reversed(parts)]
        pairs = zip_longest(centre.offsets, steps, fillvalue=const(0))
        offsets = tuple(const(0) if bounds(o := apply("add", *p)) == (0, 0) else o for p in pairs)
        if any(bounds(offset) is None for offset in offsets):
            raise Unsupported(f"{quoted(syntax)} is too far away")
        if offsets == centre.offsets or all(equals(each, 0) for each in steps):
            return centre
        node = load(0, centre.node.dtype, *offsets)
        self.shared.places.setdefault(node, self.definition.place(syntax))
        return Value(node, Kind.VOXEL, offsets)

    def _offset(self, syntax: ast.expr, scope: Scope) -> Node:
        offset = self.value(syntax, scope)
        if offset.kind is not Kind.INT or bounds(offset.node) is None:
            raise Unsupported(
                f"the offset {quoted(syntax)} is not a constant whole number, "
                "so the halo cannot be inferred"
            )
        return offset.node

    def _call(self, syntax: ast.Call, scope: Scope) -> Value:
        name = quoted(syntax.func)
        if isinstance(syntax.func, ast.Name) and syntax.func.id in scope:
            raise Unsupported(f"{name} is a number, and cannot be called")
        callee = self.outside(syntax.func)
        function = next((each for known, each in FUNCTIONS.items() if known is callee), None)
        if function is None and not isinstance(callee, Definition):
            twin = getattr(math, short := name.strip("`").rpartition(".")[2], None)
            hint = f"use math.{short}" if twin in FUNCTIONS else "only math and kernels can be"
            raise Unsupported(f"{name} cannot be called; {hint}")
        given = [self.value(each, scope) for each in syntax.args]
        named = {str(each.arg): self.value(each.value, scope) for each in syntax.keywords}
        if function is not None:
            if named or not function.least <= len(given) <= function.most:
                more = " or more" * (function.most > function.least)
                raise Unsupported(f"{name} takes {function.least}{more} unnamed argument(s) here")
            return function.evaluate(self.numbers, *given)
        try:
            arguments = dict(callee.signature.bind(*given, **named).arguments)
        except TypeError as error:
            raise Unsupported(f"{name} cannot be called like this: {error}") from None
        return self.call_helper(
            callee,
            {
                key: arguments[key] if key in arguments else literal(each.default)
                for key, each in callee.signature.parameters.items()
            },
        )


def quoted(syntax: ast.AST) -> str:
    try:
        text = ast.unparse(syntax).partition("\n")[0]
    except ValueError:  # Python does not write an int of thousands of digits.
        text = "..."
    return f"`{text if len(text) <= 40 else text[:37] + '...'}`"
