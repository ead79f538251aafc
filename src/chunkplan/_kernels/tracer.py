"""Trace a `kernel` function into a template, for one dtype of voxel.

The tracer steps through the syntax tree with IR nodes for values. Branches become selects, helpers
are written out at each call, and only loops remain as control flow.
"""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any, NamedTuple, TypeAlias

from chunkplan._kernels import arithmetic, ir
from chunkplan._kernels.ir import BOOL, FALSE, TRUE, DType, Node, cast, const
from chunkplan._kernels.language import (
    FUNCTIONS,
    UNDEFINED,
    Definition,
    Numbers,
    Unsupported,
    Value,
    ValueKind,
    dotted_name,
    literal,
    truth_value,
)
from chunkplan._kernels.program import (
    TEMPLATES_KEPT,
    Image,
    Operand,
    Read,
    Slot,
    Template,
    computed,
)

Scope: TypeAlias = dict[str, Value]
"""The variables that are surely set."""

_MAX_AXES = 5
# A helper is traced at each call, and a loop's body up to a few times, so nesting multiplies.
_MAX_STEPS = 20_000

# Control flow is kept in variables that no kernel can name. Each flag implies those after it.
_RESULT = "<result>"
_RETURNED = "<returned>"
_LEFT_LOOP = "<left loop>"
_LEFT_TURN = "<left turn>"
_FLAGS = (_RETURNED, _LEFT_LOOP, _LEFT_TURN)
_YES = truth_value(TRUE)
_NO = truth_value(FALSE)


class Given(NamedTuple):
    """All that a template may know of a parameter's value."""

    kind: ValueKind
    fits_voxel: bool = False
    is_nan: bool = False


@dataclass(frozen=True)
class Formula:
    """A traced kernel."""

    template: Template
    kind: ValueKind
    """The kind of the value that the kernel returns."""
    reach: tuple[int, ...]
    """How far it reads along each direction, the last axis first. Empty if it is pointwise."""
    neighbour_read: str | None
    """The file and line of its first neighbour read that counts."""

    def image(self, source: Image, axes: Sequence[int], values: Sequence[object]) -> Image:
        """Apply the kernel to `source`. `axes` has one axis per direction, the first axis first."""
        reads = (Read(source, tuple(reversed(axes)), self.reach),) if self.template.operands else ()
        return computed(self.template, reads, tuple(values))


@functools.lru_cache(TEMPLATES_KEPT)
def formula_of(definition: Definition, voxel: DType, given: tuple[Given, ...]) -> Formula:
    """Trace a kernel. `given` has an entry for each parameter after the voxel."""
    shared = _Shared(Numbers(voxel))
    slots = tuple(Slot(shared.numbers.dtypes[each.kind]) for each in given)
    values = [Value(ir.load(0, voxel), ValueKind.VOXEL, ())]
    annotation = next(iter(definition.signature.parameters.values())).annotation
    if annotation is int or (isinstance(annotation, str) and annotation == "int"):
        values = [shared.numbers.integer(values[0])]
    for i, (each, slot) in enumerate(zip(given, slots, strict=True)):
        node = const(math.nan, slot.dtype) if each.is_nan else ir.parameter(i, slot.dtype)
        values.append(Value(node, each.kind, None, each.fits_voxel))
    arguments = dict(zip(definition.signature.parameters, values, strict=True))
    try:
        result = _Tracer(definition, shared, TRUE, 0).result(arguments)
    except RecursionError:
        raise definition.refusal(definition.tree, "the code is nested too deeply") from None
    dtypes = {ValueKind.BOOL: ir.UINT8, ValueKind.VOXEL: voxel}
    stored = dtypes.get(result.kind, arithmetic.real_for(voxel))
    root = ir.without_dead_state(cast(result.node, stored))
    loads = [node for node in ir.walk([root]) if node.op == "load"]
    reach = tuple(_reach(loads, i) for i in range(max((len(n.sources) for n in loads), default=0)))
    operands = (Operand(voxel, len(reach)),) if loads else ()
    places = (place for node, place in shared.places.items() if node in loads and node.sources)
    return Formula(Template(root, operands, slots), result.kind, reach, next(places, None))


def _reach(loads: Sequence[Node], direction: int) -> int:
    spans = [ir.bounds(n.sources[direction]) for n in loads if len(n.sources) > direction]
    return max(abs(end) for span in spans if span is not None for end in span)


@dataclass
class _Shared:
    """The state that the tracers of a kernel and of its helpers have in common."""

    numbers: Numbers
    places: dict[Node, str] = field(default_factory=dict)
    """The file and line of each neighbour read."""
    steps: int = 0
    """The statements and expressions that have been traced."""


class _Tracer:
    """A tracer of one call of a kernel or a helper. Each statement turns a scope into the next."""

    def __init__(self, definition: Definition, shared: _Shared, gate: Node, depth: int) -> None:
        self.definition = definition
        self.shared = shared
        self.numbers = shared.numbers
        self.gate = gate
        """Both sides of a branch are computed, but a loop runs only where this is true."""
        self.depth = depth
        self._skippable: set[str] = set()
        """Variables that a turn of a loop may end without setting."""

    def result(self, arguments: Scope) -> Value:
        flags = dict.fromkeys(_FLAGS, _NO)
        scope = self._block(self.definition.tree.body, arguments | flags)
        if scope[_RETURNED].node is not TRUE:
            last = self.definition.tree.body[-1]
            raise self.definition.refusal(last, "the end can be reached with no return")
        return scope[_RESULT]

    # Statements

    def _block(self, statements: Sequence[ast.stmt], scope: Scope) -> Scope:
        exits = []
        outer_gate = self.gate
        for statement in statements:
            if (has_left := scope[_LEFT_TURN].node) is not FALSE:
                exits.append((has_left, scope | _flags_given(has_left, scope)))
                scope = scope | dict.fromkeys(_FLAGS, _NO)
                self.gate &= ~has_left
            with self.located(statement):
                scope = self._statement(statement, scope)
        for has_left, before in reversed(exits):
            scope = self._merged(has_left, before, scope)
        self.gate = outer_gate
        return scope

    def _statement(self, syntax: ast.stmt, scope: Scope) -> Scope:
        match syntax:
            case ast.Pass() | ast.Expr(value=ast.Constant(value=str())):
                return scope
            case ast.Assign(targets=targets, value=value):
                pairs = [pair for target in targets for pair in _assignments(target, value)]
                return scope | {name: self.value(each, scope) for name, each in pairs}
            case ast.AnnAssign(target=target, value=ast.expr() as value):
                return scope | {_variable(target): self.value(value, scope)}
            case ast.AugAssign(target=target, op=operator, value=value):
                name = _variable(target)
                both = (self.value(e, scope) for e in (target, value))
                return scope | {name: self.numbers.binary(operator, *both)}
            case ast.Return(value=ast.expr() as value):
                flags = dict.fromkeys(_FLAGS, _YES)
                return scope | flags | {_RESULT: self.value(value, scope)}
            case ast.Return():
                raise Unsupported("return needs a value")
            case ast.Break():
                return scope | {_LEFT_LOOP: _YES, _LEFT_TURN: _YES}
            case ast.Continue():
                return scope | {_LEFT_TURN: _YES}
            case ast.If(test=test, body=body, orelse=orelse):
                condition = self.condition(test, scope)
                with self.only_if(condition):
                    chosen = self._block(body, scope)
                with self.only_if(~condition):
                    return self._merged(condition, chosen, self._block(orelse, scope))
            case ast.For():
                return self._loop(syntax, scope)
            case ast.While():
                raise Unsupported("while is not allowed; use for over a range, with break")
            case ast.Expr(value=value):
                self.value(value, scope)
                raise Unsupported(f"{_quoted(syntax)} has no effect")
        raise Unsupported(f"{_quoted(syntax)} is not allowed")

    def _merged(self, condition: Node, a: Scope, b: Scope) -> Scope:
        """Return the scope after a branch, which is `a` where `condition` holds and else `b`."""
        # A branch that has returned has no more use for its variables.
        merged = dict(b if a[_RETURNED] == _YES else a if b[_RETURNED] == _YES else {})
        for name in (_RESULT, *_FLAGS) if merged else a | b:
            if name in a and name in b:
                merged[name] = self.numbers.choice(condition, a[name], b[name])
            elif name == _RESULT and name in a | b:
                merged[name] = (a | b)[name]
            elif name in a | b and (b if name in a else a)[_LEFT_TURN] == _YES:
                merged[name] = (a | b)[name]
                self._skippable.add(name)
        return merged

    def _loop(self, syntax: ast.For, scope: Scope) -> Scope:
        if syntax.orelse:
            raise Unsupported("for with else is not allowed")
        counter = _variable(syntax.target)
        start, step, turns = self._range(syntax.iter, scope)
        depth = self.depth
        number = Value(start + ir.index(depth, turns) * step, ValueKind.INT)
        assigned = {n.id for n in ast.walk(syntax) if isinstance(n, ast.Name) and _is_set(n)}
        scope = {counter: Value(start, ValueKind.INT)} | scope
        firsts = {name: scope[name] for name in scope if name in assigned or name == _RESULT}
        state = {name: self._carried(depth, i, firsts[name]) for i, name in enumerate(firsts)}
        self.depth += 1
        # A variable that starts whole may come round real, and then it was real all along.
        while True:
            after = self._block(syntax.body, scope | state | {counter: number})
            widened = {n: self._carried(depth, i, state[n], after[n]) for i, n in enumerate(state)}
            if widened == state:
                break
            state = widened
        self.depth -= 1
        runs = turns.op == "const" and turns.detail > 0
        for name, value in after.items():
            is_set = runs and name in assigned and name not in self._skippable
            if name not in state and (name in (_RESULT, _RETURNED) or is_set):
                state[name] = self._carried(depth, len(state), value)
        loop = ir.Loop(
            depth,
            turns,
            self.gate,
            ~after[_LEFT_LOOP].node,
            tuple(self.numbers.node(firsts.get(name, _NO), v.kind) for name, v in state.items()),
            tuple(self.numbers.node(after[name], v.kind) for name, v in state.items()),
        )
        nodes = zip(state, loop.results(), strict=True)
        results = {name: replace(state[name], node=node) for name, node in nodes}
        returned = _NO if after[_RETURNED] == _NO else results[_RETURNED]
        return scope | results | dict.fromkeys(_FLAGS, returned)

    def _carried(self, depth: int, position: int, *values: Value) -> Value:
        """Return a loop's variable, of a kind that can hold each of `values`."""
        kind = self.numbers.common(*values)
        kind = ValueKind.REAL if kind is ValueKind.FLOAT else kind
        node = ir.carried(depth, position, self.numbers.dtypes[kind])
        return self.numbers.chosen(node, kind, *values)

    def _range(self, syntax: ast.expr, scope: Scope) -> tuple[Node, Node, Node]:
        """Return the start, the step and the length of a range."""
        if not (isinstance(syntax, ast.Call) and self.outside(syntax.func) is range):
            raise Unsupported(f"for goes over a range, not over {_quoted(syntax)}")
        if syntax.keywords or not 1 <= len(syntax.args) <= 3:
            raise Unsupported("range takes 1 to 3 unnamed arguments")
        given = [self.value(each, scope) for each in syntax.args]
        if any(value.kind is not ValueKind.INT for value in given):
            raise Unsupported("range takes whole numbers; use int(), or an int parameter")
        nodes = [value.node for value in given]
        start, stop = nodes[:2] if len(nodes) > 1 else (const(0), nodes[0])
        step = nodes[2] if len(nodes) > 2 else const(1)
        if ir.equals(step, 0):
            raise Unsupported("the step of a range cannot be 0")
        if step.op == "const" and abs(step.detail) == 1:
            return start, step, (stop - start) * step
        whole, rest = arithmetic.floor_and_remainder(stop - start, step)
        return start, step, whole + ir.select(rest.ne(0), const(1), 0)

    # Expressions

    @contextmanager
    def only_if(self, condition: Node) -> Iterator[None]:
        """Trace what Python would run only where `condition` holds."""
        outer = self.gate
        self.gate &= condition
        yield
        self.gate = outer

    @contextmanager
    def located(self, syntax: ast.AST) -> Iterator[None]:
        """Count a step, and give whatever is refused inside it the line of `syntax`."""
        self.shared.steps += 1
        if self.shared.steps > _MAX_STEPS:
            raise self.definition.refusal(
                syntax,
                f"it takes over {_MAX_STEPS:,} steps to write out the helpers and loops; "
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
                with self.only_if(~condition):
                    return self.numbers.choice(condition, chosen, self.value(orelse, scope))
            case ast.Subscript():
                return self._neighbour(syntax, scope)
            case ast.Call():
                return self._call(syntax, scope)
        raise Unsupported(f"{_quoted(syntax)} is not allowed: values are single numbers")

    def outside(self, syntax: ast.expr) -> Any:
        """Return what a name from outside the kernel means."""
        name = dotted_name(syntax)
        if name not in self.definition.outside:
            if isinstance(syntax, ast.Name):
                raise Unsupported(f"{name} may not have a value here")
            raise Unsupported(f"{_quoted(syntax)} is not allowed: a number has no attributes here")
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
            raise Unsupported(f"{_quoted(syntax)} cannot be used: {error}") from None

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
        result = TRUE
        left = self.value(syntax.left, scope)
        for operator, each in zip(syntax.ops, syntax.comparators, strict=True):
            if isinstance(operator, ast.Is | ast.IsNot | ast.In | ast.NotIn):
                raise Unsupported("'is' and 'in' are not allowed")
            with self.only_if(result):
                right = self.value(each, scope)
            result &= self.numbers.compare(operator, left, right)
            left = right
        return truth_value(result)

    def _logic(self, is_and: bool, parts: list[ast.expr], scope: Scope) -> Value:
        result = self.value(parts[0], scope)
        for part in parts[1:]:
            holds = cast(result.node, BOOL)
            goes_on = holds if is_and else ~holds
            with self.only_if(goes_on):
                other = self.value(part, scope)
            if result.kind is other.kind is ValueKind.BOOL:
                result = truth_value(holds & other.node if is_and else holds | other.node)
            else:
                result = self.numbers.choice(goes_on, other, result)
        return result

    def _neighbour(self, syntax: ast.Subscript, scope: Scope) -> Value:
        centre = self.value(syntax.value, scope)
        if centre.offsets is None:
            raise Unsupported(
                f"{_quoted(syntax.value)} is computed, and only the input has neighbours; "
                "compute it in an op of its own"
            )
        parts = syntax.slice.elts if isinstance(syntax.slice, ast.Tuple) else [syntax.slice]
        if not 1 <= len(parts) <= _MAX_AXES or any(isinstance(p, ast.Slice) for p in parts):
            raise Unsupported(f"a neighbour is 1 to {_MAX_AXES} offsets, such as x[0, -1]")
        steps = [self._offset(part, scope) for part in reversed(parts)]
        pairs = zip_longest(centre.offsets, steps, fillvalue=const(0))
        offsets = tuple(const(0) if ir.bounds(a + b) == (0, 0) else a + b for a, b in pairs)
        if any(ir.bounds(offset) is None for offset in offsets):
            raise Unsupported(f"{_quoted(syntax)} is too far away")
        if offsets == centre.offsets or all(ir.equals(each, 0) for each in steps):
            return centre
        node = ir.load(0, centre.node.dtype, *offsets)
        self.shared.places.setdefault(node, self.definition.place(syntax))
        return Value(node, ValueKind.VOXEL, offsets)

    def _offset(self, syntax: ast.expr, scope: Scope) -> Node:
        offset = self.value(syntax, scope)
        if offset.kind is not ValueKind.INT or ir.bounds(offset.node) is None:
            raise Unsupported(
                f"the offset {_quoted(syntax)} is not a constant whole number, "
                "so the halo cannot be inferred"
            )
        return offset.node

    def _call(self, syntax: ast.Call, scope: Scope) -> Value:
        name = _quoted(syntax.func)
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
            least = function.min_arguments
            if named or not least <= len(given) <= function.max_arguments:
                more = " or more" * (function.max_arguments > least)
                raise Unsupported(f"{name} takes {least}{more} unnamed argument(s) here")
            return function.evaluate(self.numbers, *given)
        try:
            arguments = dict(callee.signature.bind(*given, **named).arguments)
        except TypeError as error:
            raise Unsupported(f"{name} cannot be called like this: {error}") from None
        inner = {
            key: arguments[key] if key in arguments else literal(each.default)
            for key, each in callee.signature.parameters.items()
        }
        return self._call_helper(callee, inner)

    def _call_helper(self, helper: Definition, arguments: Scope) -> Value:
        reads_neighbours = ast.Subscript in helper.syntax
        places = (offset for each in arguments.values() for offset in each.offsets or ())
        is_tied_to_caller = reads_neighbours and any(offset.depths for offset in places)
        if ast.For not in helper.syntax or is_tied_to_caller:
            return _Tracer(helper, self.shared, self.gate, self.depth).result(arguments)
        # As a call, a GPU can share one copy of its loop.
        given = [self.gate]
        inner = {}
        for name, value in arguments.items():
            kind = ValueKind.REAL if value.kind is ValueKind.FLOAT else value.kind
            node = self.numbers.node(value, kind)
            detail = (len(given), kind is not ValueKind.INT or node.varies)
            offsets = value.offsets if reads_neighbours else None
            argument = self.numbers.chosen(ir.make("argument", node.dtype, (), detail), kind, value)
            inner[name] = replace(argument, offsets=offsets)
            given.append(node)
        result = _Tracer(helper, self.shared, ir.make("argument", BOOL, (), (0, True)), 0).result(
            inner
        )
        call = ir.make("call", result.node.dtype, (result.node, *given), helper.name)
        return self.numbers.chosen(call, result.kind, result)


def _flags_given(has_left: Node, scope: Scope) -> Scope:
    """Return the flags that are surely set where `has_left` is."""
    return {name: _YES for name in _FLAGS if scope[name].node is has_left}


def _is_set(name: ast.Name) -> bool:
    return isinstance(name.ctx, ast.Store)


def _variable(target: ast.expr) -> str:
    if not isinstance(target, ast.Name):
        raise Unsupported(f"{_quoted(target)} cannot be assigned to; a kernel returns its voxel")
    return target.id


def _assignments(target: ast.expr, value: ast.expr) -> list[tuple[str, ast.expr]]:
    if not isinstance(target, ast.Tuple):
        return [(_variable(target), value)]
    if not isinstance(value, ast.Tuple) or len(value.elts) != len(target.elts):
        raise Unsupported(f"{_quoted(target)} needs {len(target.elts)} values, written out")
    return list(zip(map(_variable, target.elts), value.elts, strict=True))


def _quoted(syntax: ast.AST) -> str:
    try:
        text = ast.unparse(syntax).partition("\n")[0]
    except ValueError:  # Python does not write an int of thousands of digits.
        text = "..."
    return f"`{text if len(text) <= 40 else text[:37] + '...'}`"
