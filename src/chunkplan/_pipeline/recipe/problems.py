"""What is wrong with a recipe, and where."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from chunkplan._errors import Cancelled, ChunkplanError, InputError, SourceError, describe
from chunkplan._secrets import redacted

_MAX_QUOTED = 60


class Problem(Exception):
    """Only those who know the file's name let it out, through `reported`."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(redacted(cause))
        self.line = line


@contextlib.contextmanager
def at(line: int) -> Iterator[None]:
    try:
        yield
    except Cancelled:
        raise
    except ChunkplanError as error:
        raise Problem(line, describe(error)) from error


@contextlib.contextmanager
def reported(file: str) -> Iterator[None]:
    try:
        yield
    except Problem as problem:
        cause = problem.__cause__
        kind = SourceError if isinstance(cause, SourceError) else InputError
        raise kind(f"{file}, line {problem.line}: {problem}") from cause


def quoted(text: str) -> str:
    text = redacted(text, is_address=True)
    return repr(text if len(text) <= _MAX_QUOTED else f"{text[:_MAX_QUOTED]}...")
