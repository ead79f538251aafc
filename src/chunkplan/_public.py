"""Tell a class's public members from those that only this package uses."""

from typing import ClassVar


class Public:
    """A class that users see. As for a module, `__all__` lists its public members.

    `dir` of an instance, and so completion, shows only those; `help` and `dir` of the class show
    all. An underscore marks what is private to the object itself.
    """

    __all__: ClassVar[tuple[str, ...]]

    def __dir__(self) -> list[str]:
        return list(self.__all__)
