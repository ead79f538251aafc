"""Names as people spell them."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable

_MOST_COMPARED = 60


def folded(name: str) -> str:
    """Equal for ``per_plane``, ``Per-Plane`` and ``PerPlane``."""
    return re.sub(r"[\s_-]", "", name).casefold()


def spelt(name: str, known: Iterable[str]) -> str | None:
    """The known name that is meant, if it is only written another way."""
    alike = [each for each in known if folded(each) == folded(name)]
    return name if name in alike else alike[0] if len(alike) == 1 else None


def suggestion(name: str, known: Iterable[str]) -> str:
    names = {folded(each): each for each in known}
    near = difflib.get_close_matches(folded(name[:_MOST_COMPARED]), names, n=1, cutoff=0.7)
    return f" (did you mean {names[near[0]]!r}?)" if near else ""
