"""Tell a class's public members from those that only this package uses."""

from typing import ClassVar


class Public:
    """A class that users see. As for a module, `__all__` lists its public members.

    `dir`, and so completion and `help`, show only those. An underscore marks what is private to
    the object itself.
    """

    __all__: ClassVar[tuple[str, ...]]

    def __dir__(self) -> list[str]:
        return list(self.__all__)
