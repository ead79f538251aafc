"""Trace a kernel's statements. Branches become selects, and variables become values."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import replace

from chunkplan._kernels import algebra, loops
from chunkplan._kernels.algebra import FALSE, TRUE, apply, const, negation, select
from chunkplan._kernels.arithmetic import floor_and_remainder
from chunkplan._kernels.ir import BOOL, Loop, Node, make
from chunkplan._kernels.language.definition import Definition
from chunkplan._kernels.language.expressions import Expressions, Scope, Shared, quoted
from chunkplan._kernels.language.values import Kind, Unsupported, Value, truth_value

# Control flow is kept in variables that no kernel can name. Each flag implies those after it.
_RESULT, _RETURNED, _LEFT_LOOP, _LEFT_TURN = "<result>", "<returned>", "<left loop>", "<left turn>"
_FLAGS = (_RETURNED, _LEFT_LOOP, _LEFT_TURN)
_YES, _NO = truth_value(TRUE), truth_value(FALSE)


class Tracer(Expressions):
    def __init__(self, definition: Definition, shared: Shared, gate: Node, depth: int) -> None:
        super().__init__(definition, shared, gate, depth)
        self._skippable: set[str] = set()
        """Variables that a turn of a loop may end without setting."""

    def result(self, arguments: Scope) -> Value:
        flags = dict.fromkeys(_FLAGS, _NO)
        scope = self._block(self.definition.tree.body, arguments | flags)
        if scope[_RETURNED].node is not TRUE:
            last = self.definition.tree.body[-1]
            raise self.definition.refusal(last, "the end can be reached with no return")
        return scope[_RESULT]

    def call_helper(self, helper: Definition, arguments: Scope) -> Value:
        reads_neighbours = ast.Subscript in helper.syntax
        places = (offset for each in arguments.values() for offset in each.offsets or ())
        is_tied_to_caller = reads_neighbours and any(offset.depths for offset in places)
        if ast.For not in helper.syntax or is_tied_to_caller:
            return Tracer(helper, self.shared, self.gate, self.depth).result(arguments)
        # As a call, a GPU can share one copy of its loop.
        given, inner = [self.gate], {}
        for name, value in arguments.items():
            kind = Kind.REAL if value.kind is Kind.FLOAT else value.kind
            node = self.numbers.node(value, kind)
            detail = (len(given), kind is not Kind.INT or node.varies)
            offsets = value.offsets if reads_neighbours else None
            argument = self.numbers.chosen(make("argument", node.dtype, (), detail), kind, value)
            inner[name] = replace(argument, offsets=offsets)
            given.append(node)
        result = Tracer(helper, self.shared, make("argument", BOOL, (), (0, True)), 0).result(inner)
        call = make("call", result.node.dtype, (result.node, *given), helper.name)
        return self.numbers.chosen(call, result.kind, result)

    def _block(self, statements: Sequence[ast.stmt], scope: Scope) -> Scope:
        exits, outer_gate = [], self.gate
        for statement in statements:
            if (has_left := scope[_LEFT_TURN].node) is not FALSE:
                exits.append((has_left, scope | _flags_given(has_left, scope)))
                scope = scope | dict.fromkeys(_FLAGS, _NO)
                self.gate = apply("and", self.gate, negation(has_left))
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
                name, both = _variable(target), (self.value(e, scope) for e in (target, value))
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
                with self.only_if(negation(condition)):
                    return self._merged(condition, chosen, self._block(orelse, scope))
            case ast.For():
                return self._loop(syntax, scope)
            case ast.While():
                raise Unsupported("while is not allowed; use for over a range, with break")
            case ast.Expr(value=value):
                self.value(value, scope)
                raise Unsupported(f"{quoted(syntax)} has no effect")
        raise Unsupported(f"{quoted(syntax)} is not allowed")

    def _merged(self, condition: Node, a: Scope, b: Scope) -> Scope:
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
        counter, (start, step, turns) = _variable(syntax.target), self._range(syntax.iter, scope)
        depth, turn = self.depth, loops.index(self.depth, turns)
        number = Value(apply("add", start, apply("mul", turn, step)), Kind.INT)
        assigned = {n.id for n in ast.walk(syntax) if isinstance(n, ast.Name) and _is_set(n)}
        scope = {counter: Value(start, Kind.INT)} | scope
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
        loop = Loop(
            turns,
            self.gate,
            negation(after[_LEFT_LOOP].node),
            tuple(self.numbers.node(firsts.get(name, _NO), v.kind) for name, v in state.items()),
            tuple(self.numbers.node(after[name], v.kind) for name, v in state.items()),
        )
        nodes = zip(state, loops.results(loop, depth), strict=True)
        results = {name: replace(state[name], node=node) for name, node in nodes}
        returned = _NO if after[_RETURNED] == _NO else results[_RETURNED]
        return scope | results | dict.fromkeys(_FLAGS, returned)

    def _carried(self, depth: int, position: int, *values: Value) -> Value:
        """A loop's variable, able to hold each of `values`."""
        kind = self.numbers.common(*values)
        kind = Kind.REAL if kind is Kind.FLOAT else kind
        node = loops.carried(depth, position, self.numbers.dtypes[kind])
        return self.numbers.chosen(node, kind, *values)

    def _range(self, syntax: ast.expr, scope: Scope) -> tuple[Node, Node, Node]:
        """Its start, its step and its length."""
        if not (isinstance(syntax, ast.Call) and self.outside(syntax.func) is range):
            raise Unsupported(f"for goes over a range, not over {quoted(syntax)}")
        if syntax.keywords or not 1 <= len(syntax.args) <= 3:
            raise Unsupported("range takes 1 to 3 unnamed arguments")
        given = [self.value(each, scope) for each in syntax.args]
        if any(value.kind is not Kind.INT for value in given):
            raise Unsupported("range takes whole numbers; use int(), or an int parameter")
        nodes = [value.node for value in given]
        start, stop = nodes[:2] if len(nodes) > 1 else (const(0), nodes[0])
        step = nodes[2] if len(nodes) > 2 else const(1)
        if algebra.equals(step, 0):
            raise Unsupported("the step of a range cannot be 0")
        length = apply("sub", stop, start)
        if step.op == "const" and abs(step.detail) == 1:
            return start, step, apply("mul", length, step)
        whole, rest = floor_and_remainder(length, step)
        return start, step, apply("add", whole, select(apply("ne", rest, 0), const(1), 0))


def _flags_given(has_left: Node, scope: Scope) -> Scope:
    """The flags that are surely set where `has_left` is."""
    return {name: _YES for name in _FLAGS if scope[name].node is has_left}


def _is_set(name: ast.Name) -> bool:
    return isinstance(name.ctx, ast.Store)


def _variable(target: ast.expr) -> str:
    if not isinstance(target, ast.Name):
        raise Unsupported(f"{quoted(target)} cannot be assigned to; a kernel returns its voxel")
    return target.id


def _assignments(target: ast.expr, value: ast.expr) -> list[tuple[str, ast.expr]]:
    if not isinstance(target, ast.Tuple):
        return [(_variable(target), value)]
    if not isinstance(value, ast.Tuple) or len(value.elts) != len(target.elts):
        raise Unsupported(f"{quoted(target)} needs {len(target.elts)} values, written out")
    return list(zip(map(_variable, target.elts), value.elts, strict=True))
