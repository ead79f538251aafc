"""Slices that have a start, a stop and perhaps a step."""

from __future__ import annotations

from collections.abc import Iterator


def positions(axis: slice) -> range:
    return range(axis.start, axis.stop, axis.step or 1)


def cut_slice(axis: slice, side: int) -> Iterator[tuple[int, slice, slice]]:
    """Each chunk that a slice touches, with the slice's place in it and in the result."""
    wanted, done = positions(axis), 0
    while done < len(wanted):
        index, start = divmod(wanted[done], side)
        count = min(len(wanted) - done, len(range(start, side, wanted.step)))
        stop = start + (count - 1) * wanted.step + 1
        yield index, slice(start, stop, wanted.step), slice(done, done + count)
        done += count
