"""Render a template for numba. Each statement works on a vector of adjacent voxels.

Vectors are explicit because LLVM will not vectorise around a loop whose length is a launch
argument. A voxel's bits cannot depend on its place in a row, since no scalar code finishes one.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable

import numpy as np

from chunkplan._kernels import layout
from chunkplan._kernels.algebra import TRUE, rewrite
from chunkplan._kernels.cpu.elementary import vectorised
from chunkplan._kernels.ir import DType, Loop, Node, walk
from chunkplan._kernels.render import Renderer, lowered
from chunkplan._kernels.template import TEMPLATES_KEPT, Template

MOST_LANES = 64
# Bytes per value. Several registers' worth hide the latency of each step, unless many values
# are alive at once, or one slow lane can hold up the rest.
_WIDE, _DIVERGING, _NARROW = 128, 64, 32
_MOST_LOADS_WHEN_WIDE = 12


def numba_source(template: Template) -> str:
    """Defines ``run(frame, addresses, first_plane, last_plane)``."""
    return _Numba(template, rewrite(lowered(template.root), vectorised)).source()


@functools.lru_cache(TEMPLATES_KEPT)
def lanes_for(template: Template) -> int:
    """The voxels in a vector."""
    nodes = [n for n in walk([template.root]) if n.varies and n.op != "accumulate"]
    size = _DIVERGING if any(_diverges(Loop.of(n)) for n in nodes if n.op == "loop") else _WIDE
    if sum(node.op == "load" for node in nodes) > _MOST_LOADS_WHEN_WIDE:
        size = _NARROW
    return min(size // max((node.dtype.itemsize for node in nodes), default=1), MOST_LANES)


def _diverges(loop: Loop) -> bool:
    return loop.turns.varies or loop.gate is not TRUE or loop.go_on is not TRUE


class _Numba(Renderer):
    def source(self) -> str:
        self._lanes, self._alive = lanes_for(self.template), "inside"
        self.line("from chunkplan._kernels.cpu.lanes import *")
        self.line("from chunkplan._kernels.cpu.memory import *")
        self.line(f"S, V = scalars, vectors({self._lanes})")
        with self.block("def run(frame, addresses, first_plane, last_plane):"):
            self._read_frame()
            self.write_constants()
            self._write_planes()
        return "\n".join(self.lines) + "\n"

    def _read_frame(self) -> None:
        self.line(f"rows, columns = word(frame, {layout.ROWS}), word(frame, {layout.COLUMNS})")
        self.line(f"origins = word(frame, {layout.ORIGINS})")
        for i, start in enumerate(self.array_words):
            self.line(f"base{i} = word(addresses, word(frame, {start + layout.BUFFER}))")
            self.line(f"down{i} = word(frame, {start + layout.ROW_STRIDE})")
        for i, operand in enumerate(self.template.operands, 1):
            start = self.array_words[i]
            if operand.is_strided:
                self.line(f"across{i} = word(frame, {start + layout.COLUMN_STRIDE})")
            for j in range(operand.directions):
                self.line(f"step{i}_{j} = word(frame, {start + layout.DIRECTIONS + j})")
        for i, slot in enumerate(self.template.slots):
            if slot.is_table:
                self.line(f"table{i} = frame + 8 * word(frame, {self.slot_words + i})")

    def _write_planes(self) -> None:
        arrays, lanes = range(len(self.array_words)), self._lanes
        self.line(f"last_x = ops.max_(columns - {lanes}, 0)")
        with self.block("for plane in range(first_plane, last_plane):"):
            for i in arrays:
                self.line(f"row{i} = word(frame, origins + plane * {len(arrays)} + {i})")
            with self.block("for _ in range(rows):"):
                with self.block(f"for start in range(0, columns, {lanes}):"):
                    # A row's last vector overlaps the one before, rather than passing the end.
                    self.line("x = ops.min_(start, last_x)")
                    self._write_vector()
                for i in arrays:
                    self.line(f"row{i} += down{i}")

    def _write_vector(self) -> None:
        is_reduction = self.root.op == "accumulate"
        first = "start - x" if is_reduction else "0"
        self.line(f"inside = lanes_between({first}, columns - x, V.bool)")
        for i, operand in enumerate(self.template.operands, 1):
            self.line(f"at{i} = row{i} + x" + f" * across{i}" * operand.is_strided)
        if not is_reduction:
            (value,) = self.write(self.root)
            self.line(f"store(base0, row0 + x, {self._spread(value, self.root.dtype)}, columns)")
            return
        names = self.write(*self.root.sources)
        for place, value, node in zip(
            names[::2], names[1::2], self.root.sources[1::2], strict=True
        ):
            value = self._spread(value, node.dtype)
            self.line(f"{self.root.detail}_at(base0 + 8 * row0, {place}, {value}, inside)")

    def assign(self, name: str, node: Node, sources: list[str]) -> None:
        self.line(f"{name} = {self._expression(node, sources)}")

    def _expression(self, node: Node, sources: list[str]) -> str:
        scalar = f"S.{node.dtype}"
        if node.op == "const":
            bits = np.array(node.detail, node.dtype).view(f"i{node.dtype.itemsize}")
            return f"from_bits({bits}, {scalar})"
        if node.op == "parameter":
            return f"load(frame + {8 * (self.slot_words + node.detail)}, 0, {scalar})"
        if node.op == "table":
            return f"look_up(table{node.detail}, {sources[0]}, {scalar})"
        if node.op == "load":
            return self._load(node, sources)
        if node.op in ("cast", "bitcast"):
            return f"{node.op}({sources[0]}, {scalar})"
        return f"ops.{node.op}_({', '.join(sources)})"

    def _load(self, node: Node, offsets: list[str]) -> str:
        i = node.detail + 1
        place = f"at{i}" + "".join(
            f" + {name} * step{i}_{j}"
            for j, (name, offset) in enumerate(zip(offsets, node.sources, strict=True))
            if offset.op != "const" or offset.detail
        )
        if self.template.operands[node.detail].is_strided:
            return f"gather(base{i}, {place}, across{i}, V.{node.dtype})"
        return f"load(base{i}, {place}, V.{node.dtype})"

    def write_loop(self, name: str, node: Node) -> None:
        loop, turn = Loop.of(node), f"{name}_turn"
        state = [f"{name}_{i}" for i in range(len(loop.firsts))]
        for each, first in zip(state, loop.firsts, strict=True):
            self.line(f"{each} = {self._spread(self.names[first], first.dtype)}")
        if not _diverges(loop):
            with self.block(f"for {turn} in range({self.names[loop.turns]}):"):
                nexts = self.turn_of(name, node, turn)[1:]
                self._hand_on(state, map(self._spread, nexts, (n.dtype for n in loop.nexts)))
            return
        # Lanes that have left the loop keep their values until the last one leaves.
        outer, alive = self._alive, f"{name}_alive"
        self.line(f"{alive}, {turn} = ops.and_({outer}, {self.names[loop.gate]}), 0")
        with self.block("while True:"):
            self.line(f"{alive} = ops.and_({alive}, ops.lt_({turn}, {self.names[loop.turns]}))")
            self.line(f"if not any_lane({alive}): break")
            self._alive = alive
            go_on, *nexts = self.turn_of(name, node, turn)
            self._alive = outer
            kept = (
                f"ops.select_({alive}, {new}, {old})" for new, old in zip(nexts, state, strict=True)
            )
            self._hand_on(
                [*state, alive, turn], [*kept, f"ops.and_({alive}, {go_on})", f"{turn} + 1"]
            )

    def _hand_on(self, names: list[str], values: Iterable[str]) -> None:
        """All at once, since one may be another's old value."""
        temporaries = [self.fresh() for _ in names]
        for temporary, value in zip(temporaries, values, strict=True):
            self.line(f"{temporary} = {value}")
        for name, temporary in zip(names, temporaries, strict=True):
            self.line(f"{name} = {temporary}")

    def _spread(self, name: str, dtype: DType) -> str:
        return f"spread({name}, V.{dtype})"
