"""Notifications. They quote names from files, which Qt must not take for markup."""

from __future__ import annotations

from napari.utils import notifications


def show_error(message: str) -> None:
    notifications.show_error(plain(message))


def show_warning(message: str) -> None:
    notifications.show_warning(plain(message))


def plain(text: str) -> str:
    """For a widget of napari's, which guesses the format. No tag starts with a joiner."""
    return text.replace("<", "<\N{WORD JOINER}").replace("&lt;", "&\N{WORD JOINER}lt;")
