"""A line in napari's activity dock."""

from __future__ import annotations

from collections.abc import Callable

from napari.utils import cancelable_progress

from chunkplan._export.values import Progress, progress_text
from chunkplan._viewer.notices import plain

STEPS = 1000
# The dock does not grow, and a long name would push Cancel out of it.
_MOST_LETTERS = 14


class Activity(cancelable_progress):  # type: ignore[misc]
    """Making one and `show` both run Qt's pending events, so anything may happen in them."""

    def __init__(self, name: str, on_cancel: Callable[[], None]) -> None:
        short = name.partition(".")[0]
        short = short if len(short) <= _MOST_LETTERS else f"{short[: _MOST_LETTERS - 1]}…"
        # As `gui`, it prints nothing in the terminal.
        super().__init__(desc=plain(short), total=STEPS, cancel_callback=on_cancel, gui=True)

    def show(self, progress: Progress) -> None:
        self.events.eta(value="\n".join(in_two_lines(progress)))
        if (steps := int(STEPS * progress.share)) != self.n:
            self.n: int = steps
            self.events.value(value=steps)

    def cancel(self) -> None:
        """napari would call back only at the next turn of a loop."""
        super().cancel()
        self.cancel_callback()

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        """tqdm's own rate would be in steps."""


def in_two_lines(progress: Progress) -> tuple[str, str]:
    """How much is done, and then the rate and the time left."""
    done, _, pace = progress_text(progress).partition(", ")
    return done, pace
