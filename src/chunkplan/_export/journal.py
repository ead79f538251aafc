"""Which shards are finished. An absent file cannot tell, as a shard of zeros has none."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self

import numpy as np

from chunkplan._export.layout import Layout
from chunkplan._export.store import files_of
from chunkplan._export.stream import Round
from chunkplan._grid import Index

_WORD = np.dtype("<u8")
_WORDS_PER_READ = 2**14


class Journal:
    """A word for each shard, round by round in C order: 0, or one more than its bytes on disk.

    A word is written after its shard is on the disk, so losing one only repeats work.
    """

    def __init__(self, file: Path, folder: Path, layout: Layout, *, writes: bool = False) -> None:
        self.rounds = [Round(folder, layout, levels) for levels in layout.rounds]
        self.file, self._file = file, file.open("r+b" if writes else "rb", buffering=0)
        firsts = itertools.accumulate((each.span.size for each in self.rounds), initial=0)
        self._firsts = dict(zip(layout.rounds, firsts, strict=False))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def is_finished(self, round_: Round, shard: Index) -> bool:
        self._seek(round_, shard)
        return any(self._file.read(_WORD.itemsize))

    def finish(self, round_: Round, shard: Index, size_bytes: int) -> None:
        self._put(round_, shard, size_bytes + 1)

    def finished(self, round_: Round) -> Iterator[tuple[Index, int]]:
        """Each shard, and its bytes on disk."""
        for first in range(0, round_.span.size, _WORDS_PER_READ):
            self._file.seek((self._firsts[round_.levels] + first) * _WORD.itemsize)
            count = min(_WORDS_PER_READ, round_.span.size - first)
            if not (content := self._file.read(count * _WORD.itemsize)):
                return
            words = np.frombuffer(content, _WORD, len(content) // _WORD.itemsize)
            for at in np.flatnonzero(words).tolist():
                shard = np.unravel_index(first + at, round_.span.shape)
                yield tuple(map(int, shard)), int(words[at]) - 1

    def finished_bytes(self) -> int:
        """Of voxels, before they are compressed."""
        sizes = (
            round_.box(shard).size * round_.bytes_per_voxel
            for round_ in self.rounds
            for shard, _ in self.finished(round_)
        )
        return round(sum(sizes))

    def is_complete(self, round_: Round) -> bool:
        return sum(1 for _ in self.finished(round_)) == round_.span.size

    def forget_damaged(
        self, is_readable: Callable[[range, Index], bool] = lambda levels, shard: True
    ) -> int:
        """Count and forget shards that have gone, changed size or do not read, and coarser ones."""
        damaged, is_tainted = 0, False
        for round_ in self.rounds:
            for shard, size_bytes in self.finished(round_):
                is_whole = not is_tainted and round_.bytes_on_disk(shard) == size_bytes
                if not (is_whole and is_readable(round_.levels, shard)):
                    damaged += 1
                    for file in files_of(round_.folder, round_.layout, round_.levels, shard):
                        file.unlink(missing_ok=True)
                    self._put(round_, shard, 0)
            is_tainted = is_tainted or not self.is_complete(round_)
        return damaged

    def _put(self, round_: Round, shard: Index, word: int) -> None:
        self._seek(round_, shard)
        self._file.write(word.to_bytes(_WORD.itemsize, "little"))

    def _seek(self, round_: Round, shard: Index) -> None:
        number = int(np.ravel_multi_index(shard, round_.span.shape))
        self._file.seek((self._firsts[round_.levels] + number) * _WORD.itemsize)
