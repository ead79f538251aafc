"""The plots' colours in one of napari's themes."""

from __future__ import annotations

from typing import NamedTuple

from napari.utils.theme import get_theme


class Colours(NamedTuple):
    background: str
    track: str
    axis: str
    text: str
    data: str
    accent: str


def colours_of(theme_id: str) -> Colours:
    theme = get_theme(theme_id)
    own = (theme.background, theme.foreground, theme.secondary, theme.text)
    background, track, axis, text = (each.as_hex(format="long") for each in own)
    # Okabe and Ito's blues and oranges, whichever stand out more from the background.
    data, accent = ("#56B4E9", "#E69F00") if theme.type == "dark" else ("#0072B2", "#D55E00")
    return Colours(background, track, axis, text, data, accent)
