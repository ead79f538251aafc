"""The kernel that follows a plan, and so runs a whole program in one call. See `tiling.py`.

It is written as LLVM IR, like the kernels that it calls, so that no pipeline waits for numba.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from chunkplan._kernels.cpu import machine, tiling
from chunkplan._kernels.cpu.machine import I1, I8, I32, I64, Value
from chunkplan._kernels.cpu.tiling import ArrayRecord, AxisRecord, LoopRecord, PadRecord, PassRecord
from chunkplan._kernels.ir import INT64

# A table of borders says how to pad, and has the volume's shape and each block's start in it.
_IS_ZERO = 0
_VOLUME = 1
_STRIDES = LoopRecord._fields.index("strides")


def llvm_source() -> str:
    """Return a kernel that takes the addresses of a plan, its buffers' table, and borders or 0."""
    builder = machine.new_kernel()
    _Sweep(*(_Word(builder, each) for each in builder.function.args[2:5])).write()
    builder.ret(I32(0))
    return str(builder.module)


class _Sweep:
    """A writer of the kernel. `_when` and `_each` are its ``if`` and its ``for``."""

    def __init__(self, plan: _Word, addresses: _Word, borders: _Word) -> None:
        self._plan = plan
        self._addresses = addresses
        self._borders = borders
        self._builder = plan.builder
        self._header = _Record(tiling.Header, plan)
        self._axes = self._header.axes
        self._sliding = self._header.sliding

    def write(self) -> None:
        header = self._header
        with _each(header.tiles) as tile:
            self._go_to(tile)
            with _each(header.passes) as number:
                positions = self._axis(self._axes).address
                each = _Record(PassRecord, self._plan.skip(positions[number]))
                target = self._addresses[_Record(ArrayRecord, each.end).buffer]
                with _when(header.keeps):
                    ahead = self._axis(self._sliding).step * each.slab_bytes
                    self._move(target, target + ahead, each.kept_bytes)
                self._launch(each)
                with _when(self._borders), _when(each.padded_bytes):
                    self._pad(each, target)

    def _axis(self, number: _Word | int) -> _Record:
        return _Record(AxisRecord, self._header.end, number)

    def _block_start(self, axis: _Word) -> _Word:
        """Return where the current block starts in the volume."""
        return self._borders[self._axes * (self._axis(0).start + 1) + axis + _VOLUME]

    def _go_to(self, tile: _Word) -> None:
        with _each(self._axes) as number:
            axis = self._axis(number)
            index = tile // axis.period % axis.tiles
            axis.start = index * axis.step
            axis.extent = axis.step
            with _when(axis.tiles.equals(index + 1)):
                axis.extent = axis.side - axis.start
        sliding = self._axis(self._sliding)
        before = sliding.start - sliding.step
        self._header.keeps = before.at_least(0).equals(before)
        with _when(self._borders), _when(before + self._block_start(self._sliding) < 0):
            # A tile that began outside the volume may not have reached the edge that pads it.
            self._header.keeps = 0

    def _launch(self, each: _Record) -> None:
        """Call a pass's kernel once for each turn of the loops that the kernel does not have."""
        header = self._header
        outer = (each.loops - 3).at_least(0)
        header.calls = 1
        with _each(outer) as level:
            header.calls *= self._loop(each, level)[2]
        with _each(header.calls) as call:
            frame = self._plan.skip(each.frame)
            addresses = frame.skip(tiling.ADDRESSES)
            with _each(each.arrays) as i:
                array = _Record(ArrayRecord, each.end, i)
                addresses[i] = self._addresses[array.buffer] + array.origin
            header.call = call
            with _each(each.loops) as level:
                loop, first, turns = self._loop(each, level)
                # The kernel's own loops come last, when no digit of the call is left.
                turn = first + header.call % turns
                header.call //= turns
                with _when(outer <= level):
                    frame[level - each.loops + (tiling.COUNTS + 3)] = turns
                start = self._axis(loop.axis).start * loop.scale
                with _each(each.arrays) as i:
                    moves = _Record(ArrayRecord, each.end, i).moves
                    addresses[i] += (turn + start * moves) * loop.address[i + _STRIDES]
            unused = I8.as_pointer()(None)
            arguments = [unused, unused, frame.value, *[I64(0)] * 3]
            self._builder.call(each.kernel.pointer(machine.PROTOTYPE), arguments)

    def _loop(self, each: _Record, level: _Word) -> tuple[_Record, _Word, _Word]:
        """Return a loop, its first turn that the last tile did not keep, and the turns left."""
        loops = _Record(ArrayRecord, each.end, each.arrays).address
        loop = _Record(LoopRecord, loops.skip(level * (each.arrays + _STRIDES)))
        kept = loop.span * (self._header.keeps & loop.axis.equals(self._sliding))
        left = self._axis(loop.axis).extent + loop.span - kept
        return loop, kept * loop.scale, left * loop.scale

    def _pad(self, each: _Record, target: _Word) -> None:
        """Overwrite what is outside the volume, one axis after another."""
        with _each(self._axes - 1) as spatial:
            number = spatial + 1
            axis = self._axis(number)
            pad = _Record(PadRecord, self._plan.skip(each.pads), number)
            first = pad.margin - self._block_start(number) - axis.start
            stop = first + self._borders[number + _VOLUME]
            used = axis.extent + pad.margin * 2
            before = first.at_least(0)
            outside = before + (used - stop).at_least(0)
            stride = pad.stride
            line = pad.length * stride
            # A tile that is all outside gives nothing that is used.
            with (
                _when(outside * (outside < used)),
                _each(each.padded_bytes // line) as row,
                _each(outside) as count,
            ):
                index = count + (before <= count) * (stop - before)
                edge = index.at_least(first).at_most(stop - 1)
                start = target + row * line
                is_zero = self._borders[_IS_ZERO] + each.pads_zeros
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


class _Record:
    """The words of a plan that one of the named tuples in `tiling.py` wrote, by their names."""

    address: _Word
    end: _Word
    _names: tuple[str, ...]

    def __init__(self, layout: Any, first: _Word, number: _Word | int = 0) -> None:
        """Take the record with this number, of those that lie end to end from `first`."""
        address = first.skip(number * len(layout._fields))
        end = address.skip(len(layout._fields))
        vars(self).update(address=address, end=end, _names=layout._fields)

    def __getattr__(self, name: str) -> _Word:
        return self.address[self._names.index(name)]

    def __setattr__(self, name: str, word: _Word | int) -> None:
        self.address[self._names.index(name)] = word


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
