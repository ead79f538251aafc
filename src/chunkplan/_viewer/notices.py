"""Notifications. They quote names from files, which Qt must not take for markup."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from napari.utils import notifications


def show_error(message: str) -> None:
    notifications.show_error(plain(message))


def show_warning(message: str) -> None:
    notifications.show_warning(plain(message))


def show_info(message: str) -> None:
    notifications.show_info(plain(message))


def ask(message: str, answer: str, on_answer: Callable[..., None], *arguments: object) -> None:
    """`on_answer` is a method. napari keeps its notifications, which must not keep its object."""
    method = weakref.WeakMethod(on_answer)

    def answered(_: object) -> None:
        if (alive := method()) is not None:
            alive(*arguments)

    actions = [(answer, answered)]
    notice = notifications.Notification(plain(message), "warning", actions)
    notifications.notification_manager.dispatch(notice)


def plain(text: str) -> str:
    """For a widget of napari's, which guesses the format. No tag starts with a joiner."""
    return text.replace("<", "<\N{WORD JOINER}").replace("&lt;", "&\N{WORD JOINER}lt;")
