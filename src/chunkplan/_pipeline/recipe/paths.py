"""Paths in a recipe start from its folder."""

from __future__ import annotations

import functools
import os
import re
from pathlib import Path, PurePath, PureWindowsPath

from chunkplan._errors import InputError
from chunkplan._formats.place import cleaned, local_path
from chunkplan._secrets import redacted

# Data that lies further off is not likely to be moved along with the recipe.
_MAX_STEPS_UP = 2
SECRET_REASON = "a URL with a password, a query or a fragment, which may be a secret"


def may_be_secret(text: str) -> bool:
    return redacted(text, is_address=True) != text


def is_absolute(text: str) -> bool:
    """Whether it is an absolute path here, unlike the name of a dataset such as ``/raw/s0``."""
    path = PurePath(text)
    return path.is_absolute() and len(path.parts) > 2 and os.path.lexists(Path(*path.parts[:2]))


def from_recipe(text: str, folder: Path) -> str:
    """An absolute path, or a URL. `folder` has no links in it, so ``..`` means what it says."""
    if not (text := cleaned(text)):
        raise InputError("the path is empty")
    if (path := local_path(text)) is None:
        return text
    if os.name != "nt" and not os.path.lexists(folder / path):
        if re.search(r"[\0-\x1f]", text):
            raise InputError(
                f"the path {text!r} has a control character; put a Windows path in single quotes"
            )
        if PureWindowsPath(text).drive and not text.startswith("/"):
            return text
        path = Path(str(path).replace("\\", "/"))
    return os.path.normpath(folder / path)


class Shortener:
    """Makes paths relative to a folder that has no links in it. With None they stay absolute.

    A path far from the folder stays absolute too, unless the recipe `is_shared`.
    """

    def __init__(self, folder: Path | None, *, is_shared: bool = False) -> None:
        self._folder = folder
        self._is_shared = is_shared
        self._nearest = functools.cache(self._nearest_way_to)

    def __call__(self, text: str) -> str:
        if (path := local_path(text)) is None:
            return text
        if (way := self._nearest(path.parent)) is None:
            if self._is_shared:
                raise InputError(f"{path.name} is on another drive, so it has no relative path")
            return path.as_posix()
        if isinstance(way, str):
            return f"{way}/{path.name}"
        short = (way / path.name).as_posix()
        is_misread = short.startswith("~") or cleaned(short) != short
        return f"./{short}" if is_misread else short

    def _nearest_way_to(self, place: Path) -> Path | str | None:
        """A relative path, or text that starts with ``~``.

        The recipe's folder may have been reached through a link, and so may the data.
        """
        if self._folder is None:
            return None
        spellings = [
            Path(os.path.realpath(above)) / place.relative_to(above)
            for above in (place, *place.parents)[::-1]
        ]
        home = Path(os.path.realpath(os.path.expanduser("~")))  # noqa: PTH111
        for steps, top in enumerate((self._folder, *self._folder.parents)):
            is_far = steps > _MAX_STEPS_UP or home.is_relative_to(top) or top == top.parent
            if steps and is_far and not self._is_shared:
                break
            for spelling in spellings:
                if not spelling.is_relative_to(top):
                    continue
                # The way down from above the home folder would spell out the user's name.
                if self._is_shared and top in home.parents and spelling.is_relative_to(home):
                    return ("~" / spelling.relative_to(home)).as_posix()
                return Path(*[".."] * steps) / spelling.relative_to(top)
        return None
