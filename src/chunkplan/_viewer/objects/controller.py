"""What the Measure tab shows and does, apart from its widgets.

`MeasureController.update` compares the choices, the layers and the camera with the results at hand,
and starts whatever is missing in the background. Each result that lands calls it again.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from qtpy.QtCore import QObject, QTimer, Signal

from chunkplan._errors import ChunkplanError, describe
from chunkplan._export.table import save_table
from chunkplan._grid import Box
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._viewer.background import in_background
from chunkplan._viewer.markers import Dots
from chunkplan._viewer.napari_private import Layer, Viewer
from chunkplan._viewer.objects import locating, measuring
from chunkplan._viewer.objects.jobs import Latest, Ticket
from chunkplan._viewer.objects.marks import Marks, Style, picture_of
from chunkplan._viewer.objects.subject import Intensity, Subject, SubjectFinder
from chunkplan._viewer.objects.table import (
    Histogram,
    Name,
    ObjectTable,
    Order,
    histogram_of,
    order_by,
)
from chunkplan._viewer.sight import Sight, Site
from chunkplan._viewer.view import View

# No signal tells of progress, or of a change in a layer that is no result.
_POLL_MILLISECONDS = 100
_IDLE_POLL_MILLISECONDS = 500


class Scope(enum.Enum):
    VIEW = "View"
    BOX = "Box"
    WHOLE = "Whole volume"


@dataclass
class Choices:
    """What the user has chosen."""

    layer: Layer | None = None
    view: View | None = None
    scope: Scope = Scope.VIEW
    box: Sight | None = None
    """The box of `Scope.BOX`."""
    intensity: Intensity | Layer = Intensity.SOURCE
    sorted_by: str | None = None
    is_descending: bool = False
    column: str = "area"
    """That of the histogram and the colours."""
    is_coloured: bool = False
    shows_points: bool = False
    is_tab_shown: bool = False


class Request(NamedTuple):
    """What a table is of."""

    subject: Subject
    box: Box | None
    """None for the whole volume."""


class MeasureController(QObject):
    """Keeps the table, its order, its histogram and its marks in step with the viewer."""

    changed = Signal()

    def __init__(self, viewer: Viewer, parent: QObject) -> None:
        super().__init__(parent)
        self.choices = Choices()
        self.site: Site | None = None
        self.request: Request | None = None
        """What the choices ask for. None if there is nothing to measure."""
        self.advice = ""
        """What to do, if there is nothing to measure."""
        self.selected: Name | None = None
        self.news = ""
        """What came of the user's last action."""
        self.problem = ""
        """Why that has failed."""
        self._viewer = viewer
        self._finder = SubjectFinder(viewer)
        self._subject: Subject | None = None
        self._measured_layer: Layer | None = None
        self._polled_request: Request | None = None
        self._jumped: tuple[Sight, Box] | None = None
        """The sight after going to an object, and the view that the table stays of meanwhile."""
        self._saves = 0
        self._tables = {scope: Latest[ObjectTable](self, self.update) for scope in Scope}
        self._plan = Latest[str](self, self.update)
        self._order = Latest[Order](self, self.update)
        self._histogram = Latest[Histogram](self, self.update)
        self._search = Latest[Callable[[], None]](self, self._on_found)
        self._marks = Marks(self, self.update)
        self._poll = QTimer(self)
        self._poll.timeout.connect(self._on_poll)
        self._jobs: list[Latest[Any]] = [self._plan, self._order, self._histogram, self._search]
        self._jobs += [*self._tables.values(), *self._marks.jobs]
        self.destroyed.connect(partial(_close, self._jobs, self._marks))

    # What the tab shows

    @property
    def objects(self) -> Pipeline | None:
        """The mask or the labels that are measured."""
        return None if self._subject is None else self._subject.objects

    @property
    def is_paused(self) -> bool:
        return self.objects is not None and self.objects.engine.backend.settings.is_paused

    @property
    def table(self) -> ObjectTable | None:
        """The latest table of the chosen scope, which may be outdated."""
        return None if self.request is None else self._measuring.value

    @property
    def is_outdated(self) -> bool:
        """Whether `table` is of other objects or another image than those on screen."""
        request = self._measuring.value_key
        return self.table is not None and (request is None or request.subject != self._subject)

    @property
    def is_current(self) -> bool:
        """Whether `table` is what the choices ask for."""
        is_asked_for = self.table is not None and self._measuring.value_key == self.request
        return is_asked_for and not self.is_outdated

    @property
    def is_of_earlier_view(self) -> bool:
        """Whether the camera has gone to an object, and the table has stayed."""
        return self._jumped is not None and self.choices.scope is Scope.VIEW

    @property
    def must_be_asked(self) -> bool:
        """Whether it measures only on `start`."""
        if self.request is None or self.choices.scope is Scope.VIEW:
            return False
        return self.request.box is None or self.request.box.size > measuring.MAX_UNASKED_VOXELS

    @property
    def plan(self) -> str | None:
        """What `start` would take, once that is known."""
        return self._plan.current

    @property
    def progress(self) -> tuple[str, float] | None:
        ticket = self._measuring.ticket
        return None if ticket is None else ticket.progress()

    @property
    def failure(self) -> Exception | None:
        """Why there is no table, or no plan."""
        return self._measuring.error or self._plan.error

    @property
    def error_text(self) -> str:
        """What has gone wrong last, if anything."""
        others = [self._order.error, self._histogram.error]
        others += [each.error for each in self._marks.jobs]
        error = self.failure or next(filter(None, others), None)
        return self.problem if error is None else describe(error)

    @property
    def order(self) -> Order | None:
        order = self._order.value
        return order if order is not None and order.table is self.table else None

    @property
    def histogram(self) -> Histogram | None:
        """The latest histogram. It is that of the table before, until the next has been made."""
        return None if self.table is None else self._histogram.value

    @property
    def dots(self) -> Dots | None:
        return self._marks.dots.value

    @property
    def layers(self) -> list[Layer]:
        """The layers that it has added."""
        return self._marks.layers

    @property
    def is_busy(self) -> bool:
        """Whether anything will change without the user."""
        follows = self.request is not None and not self.must_be_asked and self._is_active
        is_due = follows and not self.is_current and self.failure is None
        is_running = self._saves > 0 or any(each.ticket for each in self._jobs)
        return is_due or is_running or self._marks.is_waiting

    @property
    def _measuring(self) -> Latest[ObjectTable]:
        return self._tables[self.choices.scope]

    @property
    def _usable(self) -> ObjectTable | None:
        """The table, if its IDs are those on screen."""
        return None if self.is_outdated else self.table

    @property
    def _is_active(self) -> bool:
        return self.choices.is_tab_shown or self.choices.is_coloured or self.choices.shows_points

    # What the user does

    def choose(self, **changes: Any) -> None:
        """Change fields of `choices`."""
        for name, value in changes.items():
            setattr(self.choices, name, value)
        self.update()

    def start(self) -> None:
        """Measure what has to be asked for, or try again."""
        self.update()
        self._tell()
        # If it is the plan that has failed, that comes first.
        is_planned = self._plan.error is None
        self._plan.clear()
        self._measuring.stop()
        if is_planned:
            self._measure()
        self.update()

    def cancel(self) -> None:
        self._measuring.stop()
        self._plan.clear()
        self._tell("Cancelled. What has been done is kept for the next time.")
        self.update()

    def go_to(self, row: int) -> None:
        """Select the object of a row, and bring it onto the canvas."""
        if (table := self._usable) is None or (site := self.site) is None:
            return
        self.selected = table.name_of(row)
        sight = site.sight()

        def find(ticket: Ticket) -> Callable[[], None]:
            return partial(self._jump, table, row, locating.voxel_of(table, row, sight, ticket))

        self._start_search(find)

    def pick(self, world: Sequence[float], direction: Sequence[float] | None) -> None:
        """Select the object at a position on the canvas. In 3D the click has a `direction`."""
        if (table := self._usable) is None or (site := self.site) is None:
            return
        sight = site.sight()
        point = site.voxel_at(world)
        if len(sight.displayed) == 3 and direction is not None:
            ahead = site.voxel_at(np.add(world, direction).tolist())
            along = partial(locating.object_along, table, sight, point, ahead)
            self._start_search(lambda _: partial(self._select, along()))
            return
        sides = {letter: stop - start for letter, (start, stop) in sight.ends.items()}
        pixels = zip(sight.displayed, self._viewer.canvas.size, strict=False)
        slack = {a: locating.SLACK_PIXELS * sides[a] / count for a, count in pixels}
        picture = picture_of(site, sight)
        # A coarse level of a mask has no IDs, and to label one takes all that lies under it.
        is_labels = self.objects is not None and self.objects.info().kind == "label"
        level = picture.level if picture and is_labels else 0
        at = partial(locating.object_at, table, point, slack, level)
        self._start_search(lambda ticket: partial(self._select, at(ticket)))

    def save(self, path: Path) -> None:
        # The file dialog was open for a while.
        self.update()
        if (table := self.table) is None or not self.is_current:
            self._tell(problem="Nothing was saved: the table is no longer current.")
        else:
            self._saves += 1
            self._tell(f"Saving {path.name}…")
            in_background(
                self, lambda: save_table(table.frame(), path), partial(self._on_saved, path)
            )
        self.changed.emit()

    # Keeping up

    def update(self) -> None:
        self._find_subject()
        sight = self.site.sight() if self.site else None
        self.request = self._request_for(sight)
        self._stop_unwanted()
        if self.must_be_asked:
            self._follow_plan()
        else:
            self._plan.stop()
        self._follow_table()
        self._follow_marks(sight)
        if self.is_busy:
            self._poll_every(_POLL_MILLISECONDS)
        elif self._is_active:
            self._poll_every(_IDLE_POLL_MILLISECONDS)
        else:
            self._poll.stop()
        self.changed.emit()

    def wake(self) -> None:
        """Update soon, because the camera has moved."""
        if self._is_active:
            self._poll_every(_POLL_MILLISECONDS)

    def _poll_every(self, milliseconds: int) -> None:
        if not self._poll.isActive() or self._poll.interval() != milliseconds:
            self._poll.start(milliseconds)

    def _on_poll(self) -> None:
        self.update()
        # A view is measured once it has come to rest, and after its own picture.
        is_at_rest = self.request == self._polled_request and self._is_picture_complete
        self._polled_request = self.request
        if is_at_rest and self._is_active and not self.must_be_asked:
            self._measure()

    @property
    def _is_picture_complete(self) -> bool:
        lives = self.site.live_layers.all if self.site and self.site.live_layers else []
        return all(each.screen.is_complete for each in lives)

    def _find_subject(self) -> None:
        choices = self.choices
        before = self._subject
        self.site = self._subject = None
        self.advice = ""
        if choices.intensity not in (*Intensity, *self._viewer.layers):
            choices.intensity = Intensity.SOURCE
        has_work = any(self._tables[scope].ticket for scope in (Scope.BOX, Scope.WHOLE))
        if self._is_active or has_work:
            try:
                found = self._finder.find(choices.layer, choices.view, choices.intensity)
                self.site, self._subject = found
                self._measured_layer = self.site.layer
            except ChunkplanError as error:
                self.advice = describe(error)
        if self.site is None and self._measured_layer not in self._viewer.layers:
            # The results would keep the layer's pipeline and its source.
            self._measured_layer = None
            self._finder.forget()
            for each in self._jobs:
                each.clear()
        if self._subject != before:
            self._jumped = None
            self._search.clear()
            self._tell()

    def _request_for(self, sight: Sight | None) -> Request | None:
        if (subject := self._subject) is None or sight is None:
            return None
        info = subject.objects.info()
        if self.choices.scope is Scope.WHOLE:
            return Request(subject, None)
        if self.choices.scope is Scope.BOX:
            box = _without_channel(self.choices.box or sight).box_in(info)
        elif self._jumped is not None and self._jumped[0] == sight:
            box = self._jumped[1]
        else:
            self._jumped = None
            box = _without_channel(sight).box_in(info)
            if box.size and measuring.surroundings(info, box).size > measuring.MAX_UNASKED_VOXELS:
                self.advice = (
                    "Too much is in view to measure. Zoom in, or choose Box or Whole volume."
                )
                return None
        if not box.size:
            self.advice = "None of the volume is there."
            return None
        return Request(subject, box)

    def _stop_unwanted(self) -> None:
        for scope, job in self._tables.items():
            is_chosen = scope is self.choices.scope
            if job.value is not None and job.value.is_superseded:
                job.expire()
            if job.key is None:
                continue
            is_wanted = job.key == self.request if is_chosen else scope is not Scope.VIEW
            if job.key.subject != self._subject or not is_wanted:
                if job.ticket is not None and scope is Scope.WHOLE:
                    self._tell("Measuring has stopped, because the objects or the image changed.")
                job.stop()

    def _measure(self) -> None:
        if (request := self.request) is None or self.is_current:
            return
        job = self._measuring
        subject, box = request
        if box is None:
            job.want(request, partial(measuring.measure_whole, subject))
        elif self.choices.scope is Scope.VIEW:
            job.want(request, partial(measuring.measure_view, subject, box))
        else:
            job.want(request, partial(measuring.measure_box, subject, box))

    def _follow_plan(self) -> None:
        if self.request is None or self.is_current or self._measuring.ticket is not None:
            self._plan.clear()
        elif self.choices.is_tab_shown:
            self._plan.want(self.request, partial(measuring.plan_text, *self.request))

    def _follow_table(self) -> None:
        table = self.table
        choices = self.choices
        usable = self._usable
        if not choices.is_tab_shown or (table is not None and usable is None) or not self._subject:
            self.selected = None
            self._search.clear()
        elif usable is not None and self.selected and usable.row_of(self.selected) is None:
            self.selected = None
        if table is None:
            return
        if (by := choices.sorted_by) in table.columns and by is not None:
            sort = partial(order_by, table, by, is_descending=choices.is_descending)
            self._order.want((table, by, choices.is_descending), lambda _: sort())
        else:
            self._order.clear()
        column = choices.column if choices.column in table.columns else "area"
        self._histogram.want((table, column), lambda _: histogram_of(table, column))

    def _follow_marks(self, sight: Sight | None) -> None:
        choices = self.choices
        # To remove a layer is to switch off what it shows.
        has_lost_raster, has_lost_dots = self._marks.take_removals()
        if has_lost_raster or (has_lost_dots and not choices.shows_points):
            choices.is_coloured = False
            self.selected = None
        choices.shows_points &= not has_lost_dots
        style = Style(choices.is_coloured, choices.shows_points, self.selected)
        self._marks.follow(self.site, sight, self._usable, self.histogram, style)

    def _start_search(self, find: Callable[[Ticket], Callable[[], None]]) -> None:
        self._tell()
        self._search.clear()
        self._search.want(find, find)
        self.update()

    def _on_found(self) -> None:
        act = self._search.current
        if self._search.error is not None:
            self._tell(problem=describe(self._search.error))
        self._search.clear()
        self.update()
        if act is not None:
            act()
            self.update()

    def _jump(self, table: ObjectTable, row: int, voxel: dict[str, int]) -> None:
        if self._usable is None or (site := self.site) is None:
            return
        site.go_to(voxel, table.bounds_of(row))
        # Were the table to follow, its rows would change under the pointer.
        if self.choices.scope is Scope.VIEW:
            self._jumped = (site.sight(), self._measuring.value_key.box)

    def _select(self, name: Name | None) -> None:
        if (usable := self._usable) is not None:
            self.selected = name
            if name is not None and usable.row_of(name) is None:
                self._tell("That object is not in this table.")

    def _on_saved(self, path: Path, outcome: object) -> None:
        self._saves -= 1
        if isinstance(outcome, Exception):
            self._tell(problem=f"Cannot save {path.name}: {describe(outcome)}")
        else:
            self._tell(f"Saved {path.name}")
        self.changed.emit()

    def _tell(self, news: str = "", problem: str = "") -> None:
        self.news = news
        self.problem = problem


def _without_channel(sight: Sight) -> Sight:
    return sight._replace(ends={a: ends for a, ends in sight.ends.items() if a != "c"})


def _close(jobs: Sequence[Latest[Any]], marks: Marks) -> None:
    for each in jobs:
        each.clear()
    if marks.layers:
        # If the whole window is going, it has gone by then.
        QTimer.singleShot(0, lambda: marks.close())
