"""How a running op learns that nobody wants its result."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

cancel_check: ContextVar[Callable[[], bool] | None] = ContextVar("cancel_check", default=None)


def cancelled() -> bool:
    """Whether none of the running call's blocks is wanted any more.

    A long op polls this and raises `Cancelled`. Outside a call it is always false.
    """
    check = cancel_check.get()
    return check is not None and check()
