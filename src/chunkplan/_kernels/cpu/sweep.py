"""The kernel that follows a plan, and so runs a whole program in one call. See `words.py`.

It is written as LLVM IR, like the kernels that it calls, so that no pipeline waits for numba.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from chunkplan._kernels.cpu import machine
from chunkplan._kernels.cpu import tiling as w
from chunkplan._kernels.cpu.machine import ENTRY, I1, I8, I32, I64, Value
from chunkplan._kernels.ir import INT64


def llvm_source() -> str:
    """It takes the addresses of a plan, of its buffers' addresses, and of the borders or 0."""
    function = ir.Function(ir.Module(), machine.PROTOTYPE, ENTRY)
    builder = ir.IRBuilder(function.append_basic_block())
    _Sweep(*(_Word(builder, each) for each in function.args[2:5])).write()
    builder.ret(I32(0))
    return str(function.module)


def _operator(op: str) -> Callable[[_Word, _Word | int], _Word]:
    def method(self: _Word, other: _Word | int) -> _Word:
        value = machine.apply(self.builder, op, INT64, [self.value, _value(other)])
        return _Word(self.builder, self.builder.zext(value, I64))

    return method


class _Word:
    """An int64 of the running kernel. As an address, it may be indexed by words."""

    def __init__(self, builder: Any, value: Value) -> None:
        self.builder = builder
        self.value = value

    __add__ = _operator("add")
    __sub__ = _operator("sub")
    __mul__ = _operator("mul")
    __floordiv__ = _operator("quotient")
    __mod__ = _operator("fmod")
    __and__ = _operator("and")
    __lt__ = _operator("lt")
    __le__ = _operator("le")
    equals = _operator("eq")
    at_least = _operator("max")
    at_most = _operator("min")

    def skip(self, words: _Word | int) -> _Word:
        return self + words * 8

    def pointer(self, kind: Any = I8) -> Value:
        return self.builder.inttoptr(self.value, kind.as_pointer())

    def __getitem__(self, index: _Word | int) -> _Word:
        return _Word(self.builder, self.builder.load(self.skip(index).pointer(I64)))

    def __setitem__(self, index: _Word | int, word: _Word | int) -> None:
        self.builder.store(_value(word), self.skip(index).pointer(I64))


def _value(word: _Word | int) -> Value:
    return word.value if isinstance(word, _Word) else I64(word)


@contextmanager
def _when(word: _Word) -> Iterator[None]:
    with word.builder.if_then(word.builder.icmp_signed("!=", word.value, I64(0))):
        yield


@contextmanager
def _each(count: _Word) -> Iterator[_Word]:
    with machine.counting(count.builder, count.value) as index:
        yield _Word(count.builder, index)


class _Sweep:
    def __init__(self, plan: _Word, addresses: _Word, borders: _Word) -> None:
        self._plan = plan
        self._addresses = addresses
        self._borders = borders
        self._builder = plan.builder
        self._axes = plan[w.AXES]
        self._sliding = plan[w.SLIDING]

    def write(self) -> None:
        plan = self._plan
        with _each(plan[w.TILES]) as tile:
            self._go_to(tile)
            with _each(plan[w.PASSES]) as number:
                each = plan.skip(self._axis(self._axes)[number])
                target = self._addresses[each[w.PASS_WORDS + w.BUFFER]]
                with _when(plan[w.KEEPS]):
                    ahead = self._axis(self._sliding)[w.STEP] * each[w.SLAB_BYTES]
                    self._move(target, target + ahead, each[w.KEPT_BYTES])
                self._launch(each)
                with _when(self._borders), _when(each[w.PADDED_BYTES]):
                    self._pad(each, target)

    def _axis(self, number: _Word) -> _Word:
        return self._plan.skip(number * w.AXIS_WORDS + w.HEADER_WORDS)

    def _block_start(self, axis: _Word) -> _Word:
        """In the volume."""
        block = self._plan[w.HEADER_WORDS + w.START]
        return self._borders[self._axes * (block + 1) + axis + w.VOLUME]

    def _go_to(self, tile: _Word) -> None:
        with _each(self._axes) as number:
            axis = self._axis(number)
            index = tile // axis[w.PERIOD] % axis[w.COUNT]
            axis[w.START] = index * axis[w.STEP]
            axis[w.EXTENT] = axis[w.STEP]
            with _when(axis[w.COUNT].equals(index + 1)):
                axis[w.EXTENT] = axis[w.SIDE] - axis[w.START]
        sliding = self._axis(self._sliding)
        before = sliding[w.START] - sliding[w.STEP]
        self._plan[w.KEEPS] = before.at_least(0).equals(before)
        with _when(self._borders), _when(before + self._block_start(self._sliding) < 0):
            # A tile that began outside the volume may not have reached the edge that pads it.
            self._plan[w.KEEPS] = 0

    def _launch(self, each: _Word) -> None:
        """Once for each turn of the loops that the kernel does not have."""
        plan = self._plan
        outer = (each[w.LOOPS] - 3).at_least(0)
        plan[w.CALLS] = 1
        with _each(outer) as level:
            plan[w.CALLS] *= self._loop(each, level)[2]
        with _each(plan[w.CALLS]) as call:
            frame = plan.skip(each[w.FRAME])
            addresses = frame.skip(w.ADDRESSES)
            with _each(each[w.ARRAYS]) as i:
                array = each.skip(i * w.ARRAY_WORDS + w.PASS_WORDS)
                addresses[i] = self._addresses[array[w.BUFFER]] + array[w.ORIGIN]
            plan[w.CALL] = call
            with _each(each[w.LOOPS]) as level:
                loop, first, turns = self._loop(each, level)
                # The kernel's own loops come last, when no digit of the call is left.
                turn = first + plan[w.CALL] % turns
                plan[w.CALL] //= turns
                with _when(outer <= level):
                    frame[level - each[w.LOOPS] + (w.COUNTS + 3)] = turns
                start = self._axis(loop[w.AXIS])[w.START] * loop[w.SCALE]
                with _each(each[w.ARRAYS]) as i:
                    moves = each[i * w.ARRAY_WORDS + (w.PASS_WORDS + w.MOVES)]
                    addresses[i] += (turn + start * moves) * loop[i + w.STRIDES]
            unused = I8.as_pointer()(None)
            arguments = [unused, unused, frame.value, *[I64(0)] * 3]
            self._builder.call(each[w.KERNEL].pointer(machine.PROTOTYPE), arguments)

    def _loop(self, each: _Word, level: _Word) -> tuple[_Word, _Word, _Word]:
        """Its record, the first turn that was not kept from the last tile, and the turns left."""
        arrays = each[w.ARRAYS]
        loop = each.skip(arrays * w.ARRAY_WORDS + level * (arrays + w.STRIDES) + w.PASS_WORDS)
        kept = loop[w.SPAN] * (self._plan[w.KEEPS] & loop[w.AXIS].equals(self._sliding))
        left = self._axis(loop[w.AXIS])[w.EXTENT] + loop[w.SPAN] - kept
        return loop, kept * loop[w.SCALE], left * loop[w.SCALE]

    def _pad(self, each: _Word, target: _Word) -> None:
        """Overwrite what is outside the volume, one axis after another."""
        with _each(self._axes - 1) as spatial:
            number = spatial + 1
            axis = self._axis(number)
            pad = self._plan.skip(each[w.PADS] + number * w.PAD_WORDS)
            first = pad[w.MARGIN] - self._block_start(number) - axis[w.START]
            stop = first + self._borders[number + w.VOLUME]
            used = axis[w.EXTENT] + pad[w.MARGIN] * 2
            before = first.at_least(0)
            outside = before + (used - stop).at_least(0)
            stride = pad[w.STRIDE]
            line = pad[w.LENGTH] * stride
            # A tile that is all outside gives nothing that is used.
            with (
                _when(outside * (outside < used)),
                _each(each[w.PADDED_BYTES] // line) as row,
                _each(outside) as count,
            ):
                index = count + (before <= count) * (stop - before)
                edge = index.at_least(first).at_most(stop - 1)
                start = target + row * line
                is_zero = self._borders[w.IS_ZERO] + each[w.PADS_ZEROS]
                with _when(is_zero):
                    self._fill("memset", start + index * stride, I8(0), stride)
                with _when(is_zero.equals(0)):
                    self._move(start + index * stride, start + edge * stride, stride)

    def _move(self, target: _Word, source: _Word, size: _Word) -> None:
        self._fill("memmove", target, source.pointer(), size)

    def _fill(self, how: str, target: _Word, source: Value, size: _Word) -> None:
        kinds = [I8.as_pointer()] * (1 if how == "memset" else 2)
        function = self._builder.module.declare_intrinsic(f"llvm.{how}", [*kinds, I64])
        self._builder.call(function, [target.pointer(), source, size.value, I1(0)])
