"""What is wrong with a recipe, and where."""

from __future__ import annotations

import contextlib
import difflib
import re
from collections.abc import Iterable, Iterator

from chunkplan._errors import Cancelled, ChunkplanError, InputError, SourceError, describe
from chunkplan._formats.remote import redacted

_MOST_QUOTED = 60


class Problem(Exception):
    """Only those who know the file's name let it out, through `reported`."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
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
        raise kind(f"{file}, line {problem.line}: {redacted(str(problem))}") from cause


def quoted(text: str) -> str:
    text = redacted(text)
    return repr(text if len(text) <= _MOST_QUOTED else f"{text[:_MOST_QUOTED]}...")


def folded(name: str) -> str:
    """Equal for ``per_plane``, ``Per-Plane`` and ``PerPlane``."""
    return re.sub(r"[\s_-]", "", name).casefold()


def spelt(name: str, known: Iterable[str]) -> str | None:
    """The known name that is meant, if it is only written another way."""
    alike = [each for each in known if folded(each) == folded(name)]
    return name if name in alike else alike[0] if len(alike) == 1 else None


def suggestion(name: str, known: Iterable[str]) -> str:
    names = {folded(each): each for each in known}
    near = difflib.get_close_matches(folded(name[:_MOST_QUOTED]), names, n=1, cutoff=0.7)
    return f" (did you mean {names[near[0]]!r}?)" if near else ""
