"""Choose among the images of a file that holds several."""

from __future__ import annotations

from collections.abc import Sequence

from chunkplan._errors import SourceError
from chunkplan._graph.source import Member
from chunkplan._secrets import redacted

_MOST_NAMES_LISTED = 20


class SeveralImages(SourceError):
    members: Sequence[Member] = ()


def only(members: Sequence[Member], container: object) -> Member:
    """The image that a container stands for, if it has just one."""
    if len(members) == 1:
        return members[0]
    if not members:
        raise SourceError("there is no image in it")
    error = SeveralImages(
        f"{redacted(str(container))} holds {len(members):,} images: {listed(members)}. "
        f"Open one of them, such as {redacted(members[0].target)}"
    )
    error.members = members
    raise error


def listed(members: Sequence[Member]) -> str:
    names = ", ".join(
        f"{each.name} ({each.detail})" if each.detail else each.name
        for each in members[:_MOST_NAMES_LISTED]
    )
    return names + ", and more that `chunkplan info` lists" * (len(members) > _MOST_NAMES_LISTED)


def summary(shape: Sequence[int], dtype: object) -> str:
    return f"{'×'.join(map(str, shape))} {dtype}"
