"""The list of ops to add, and the cards of the steps."""

from __future__ import annotations

import difflib
import functools
import inspect
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from napari.layers import Layer as AnyLayer
from qtpy.QtCore import QEvent, QObject, QSize, Qt, Signal
from qtpy.QtGui import QColor, QFont, QFontMetrics, QKeyEvent, QPalette
from qtpy.QtWidgets import (
    QApplication,
    QCheckBox,
    QHBoxLayout,
    QLayout,
    QLineEdit,
    QListWidget,
    QListWidgetItem,
    QPushButton,
    QSizePolicy,
    QStyle,
    QStyledItemDelegate,
    QVBoxLayout,
    QWidget,
)

from chunkplan import ops
from chunkplan._errors import ChunkplanError
from chunkplan._graph.op import Op
from chunkplan._grid import ArrayInfo
from chunkplan._pipeline.catalogue import all_ops, format_value, parse_value
from chunkplan._viewer.inputs import url_of
from chunkplan._viewer.napari_private import Layer
from chunkplan._viewer.widgets.auto import (
    USUAL_PERCENTILES,
    Amount,
    Span,
    Traits,
    has_auto,
    uses_percentiles,
)
from chunkplan._viewer.widgets.controls import (
    FLAT,
    Control,
    IconButton,
    Number,
    Picker,
    is_typeable,
    leave_history_to_tab,
    plain_control,
)
from chunkplan._viewer.widgets.draft import Finder, Pace, Problem, Step, Tuner, ops_of
from chunkplan._viewer.widgets.parts import (
    Card,
    ElidedLabel,
    changing_label,
    column_in,
    error_label,
    plain_label,
    restyle,
    show_message,
    tip,
)

# --- Ops by family, and the words that find them.

_OWN = "Your own"
# With what people may call each, besides its name and its summary.
_FAMILIES: dict[str, dict[type[Op], str]] = {
    "Smooth": {
        ops.Gaussian: "blur denoise noise low pass filter",
        ops.Median: "denoise noise despeckle salt pepper hot pixels blur rank filter",
        ops.Mean: "blur denoise average uniform filter",
    },
    "Enhance": {
        ops.TopHat: "background subtraction rolling ball flatten illumination tophat",
        ops.DifferenceOfGaussians: "dog band pass bandpass background blobs spots filter",
        ops.LaplacianOfGaussian: "log blobs spots mexican hat filter",
        ops.GradientMagnitude: "sobel outline border membrane filter",
        ops.UnsharpMask: "deblur crisp high pass filter",
    },
    "Segment": {
        ops.Threshold: "otsu binarize binarise binary cutoff foreground",
        ops.LocalMaxima: "peaks puncta beads detect find maximum points",
        ops.Model: "deep learning neural unet cnn ai predict inference",
    },
    "Morphology": {
        ops.Erode: "erosion shrink minimum thin",
        ops.Dilate: "dilation grow expand maximum",
        ops.Open: "opening clean specks",
        ops.Close: "closing holes gaps",
    },
    "Intensity": {
        ops.Normalize: "normalise contrast stretch rescale percentiles brightness",
        ops.Clip: "clamp limit saturate percentiles outliers",
        ops.Scale: "linear brightness contrast constant",
        ops.Gamma: "power contrast brightness",
        ops.Invert: "negative inverse",
        ops.Cast: "type bit depth 8-bit 16-bit 32-bit uint8 uint16 float",
    },
    "Combine": {
        ops.Add: "sum plus arithmetic",
        ops.Subtract: "minus difference background dark frame arithmetic",
        ops.Multiply: "product times arithmetic",
        ops.Divide: "ratio flat field flatfield shading arithmetic",
        ops.Mask: "apply region roi",
    },
    "Channels and size": {
        ops.SelectChannel: "split extract colour color",
        ops.Downsample: "binning resize shrink resample subsample reduce",
    },
    "Register": {
        ops.BlockMatch: "registration alignment drift motion optical flow correlation",
        ops.Warp: "registration alignment transform affine deform shift rotate",
    },
}
_BUILT_IN = {cls: (name, words) for name, own in _FAMILIES.items() for cls, words in own.items()}


@dataclass(frozen=True)
class Entry:
    cls: type[Op]
    family: str
    synonyms: str = ""

    def rank(self, query: Sequence[str]) -> int | None:
        """Lower is better; None unless each word of `query` starts one of its own."""
        name = _words(title_of(self.cls))
        if "".join(query) == "".join(name):
            return 0
        known: list[str] = []
        for rank, text in enumerate(self._texts, 1):
            known += _words(text)
            if all(any(each.startswith(word) for each in known) for word in query):
                return rank
        return None

    @property
    def _texts(self) -> tuple[str, ...]:
        return title_of(self.cls), f"{self.synonyms} {self.family}", summary_of(self.cls)


def entries(installed: Iterable[type[Op]], seen: Iterable[type[Op]] = ()) -> list[Entry]:
    """Family by family. Another package's ops are a family, and so are those of scripts."""
    found = {cls: Entry(cls, *words) for cls, words in _BUILT_IN.items()}
    for cls in sorted(installed, key=_package):
        found.setdefault(cls, Entry(cls, _package(cls)))
    for cls in seen:
        found.setdefault(cls, Entry(cls, _OWN))
    return list(found.values())


def search(among: Sequence[Entry], text: str) -> list[Entry]:
    """Best first. If nothing matches, it is taken for a misspelling."""
    if not (query := _words(text)):
        return list(among)
    if found := _ranked(among, query):
        return found
    known = {word for entry in among for each in entry._texts[:2] for word in _words(each)}
    return _ranked(among, [(difflib.get_close_matches(w, known, 1, 0.8) or [w])[0] for w in query])


def name_of(cls: type[Op]) -> str:
    return str(getattr(cls, "name", cls.__name__))


def title_of(cls: type[Op]) -> str:
    name = name_of(cls).replace("_", " ").strip()
    return name[:1].upper() + name[1:]


def summary_of(cls: type[Op]) -> str:
    """For someone who reads no Python."""
    first = inspect.cleandoc(cls.__doc__ or "").partition("\n")[0]
    return re.sub(r", like `scipy[\w.]+`|`", "", first)


def _ranked(among: Sequence[Entry], query: Sequence[str]) -> list[Entry]:
    ranks = {entry: rank for entry in among if (rank := entry.rank(query)) is not None}
    return sorted(ranks, key=ranks.__getitem__)


def _package(cls: type[Op]) -> str:
    return cls.__module__.partition(".")[0]


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.lower())


# --- The list of ops to add, by family, with a line to search it.

_MIN_HEIGHT = 130
_INDENT = 10
_GAP = 8
_ASIDE = Qt.ItemDataRole.UserRole
_CURRENT = QColor(128, 128, 128, 90)


class Palette(QWidget):
    chosen = Signal(object)
    """With the op's class."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: list[type[Op]] = []
        self._entries = entries(all_ops().values())
        self._rows: list[Entry | None] = []
        """None for a heading."""
        self.search = QLineEdit()
        self.list = QListWidget()
        self.search.setPlaceholderText("Add an op: search, or click below")
        self.search.setToolTip("By name or purpose, such as blur or background. Enter adds it")
        leave_history_to_tab(self.search)
        self.search.installEventFilter(self)
        self.list.setItemDelegate(_Rows(self.list))
        self.list.setMouseTracking(True)
        self.list.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.list.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.list.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Ignored)
        self.list.setMinimumHeight(_MIN_HEIGHT)
        self.list.setStyleSheet("QListView { background: rgba(128, 128, 128, 30); }")
        column = column_in(self, spacing=2)
        column.addWidget(self.search)
        column.addWidget(self.list)
        self.search.textChanged.connect(self._list_ops)
        self.list.itemClicked.connect(self._on_click)
        if (viewport := self.list.viewport()) is not None:
            viewport.installEventFilter(self)
        self._list_ops()

    def offer(self, classes: Iterable[type[Op]]) -> None:
        """Ops from a script can be added again, once a pipeline has shown them."""
        known = {entry.cls for entry in self._entries}
        if new := [cls for cls in classes if cls not in known]:
            self._seen += new
            self._entries = entries(all_ops().values(), self._seen)
            self._list_ops()

    def eventFilter(self, part: QObject | None, event: QEvent | None) -> bool:
        if event is not None and event.type() == QEvent.Type.MouseButtonDblClick:
            # The first click has added the op, and its card has pushed the list down.
            return part is not self.search
        if not isinstance(event, QKeyEvent) or event.type() != QEvent.Type.KeyPress:
            return False
        row = self.list.currentRow()
        key = event.key()
        if key in (Qt.Key.Key_Return, Qt.Key.Key_Enter):
            self._add(row)
        elif key == Qt.Key.Key_Escape:
            self.search.clear()
        elif key in (Qt.Key.Key_Down, Qt.Key.Key_Up):
            rows = range(row + 1, len(self._rows)) if key == Qt.Key.Key_Down else range(row)[::-1]
            self.list.setCurrentRow(next((each for each in rows if self._rows[each]), row))
        else:
            return False
        return True

    def _list_ops(self) -> None:
        text = self.search.text().strip()
        family = None
        self.list.clear()
        self._rows = []
        for entry in search(self._entries, text):
            if not text and entry.family != family:
                self._append(family := entry.family, None)
            self._append(title_of(entry.cls), entry)
        if not self._rows:
            self._append("No op matches", None)
        elif text:
            self.list.setCurrentRow(0)

    def _append(self, title: str, entry: Entry | None) -> None:
        item = QListWidgetItem(title, self.list)
        self._rows.append(entry)
        if entry is None:
            item.setFlags(Qt.ItemFlag.NoItemFlags)
        else:
            item.setData(_ASIDE, summary_of(entry.cls))
            item.setToolTip(tip(f"{title} ({entry.family})", summary_of(entry.cls)))

    def _on_click(self, item: QListWidgetItem) -> None:
        self._add(self.list.row(item))

    def _add(self, row: int) -> None:
        if row >= 0 and (entry := self._rows[row]) is not None:
            self.search.clear()
            self.list.setCurrentRow(-1)
            self.chosen.emit(entry.cls)


class _Rows(QStyledItemDelegate):
    """A name, and as much of its summary as fits."""

    def sizeHint(self, option: Any, index: Any) -> QSize:
        return QSize(0, option.fontMetrics.height() + 5)

    def paint(self, painter: Any, option: Any, index: Any) -> None:
        is_op = bool(index.flags() & Qt.ItemFlag.ItemIsEnabled)
        states = QStyle.StateFlag.State_Selected | QStyle.StateFlag.State_MouseOver
        if is_op and option.state & states:
            painter.fillRect(option.rect, _CURRENT)
        font = QFont(option.font)
        font.setBold(not is_op)
        metrics = QFontMetrics(font)
        room = option.rect.adjusted(3 + _INDENT * is_op, 0, -3, 0)
        colour = option.palette.color(QPalette.ColorGroup.Active, QPalette.ColorRole.Text)
        painter.save()
        painter.setFont(font)
        for text, opacity in ((index.data(), 1.0), (index.data(_ASIDE) or "", 0.55)):
            shown = metrics.elidedText(text, Qt.TextElideMode.ElideRight, room.width())
            colour.setAlphaF(opacity if option.widget.isEnabled() else opacity / 2)
            painter.setPen(colour)
            painter.drawText(room, Qt.AlignmentFlag.AlignVCenter, shown)
            room.setLeft(room.left() + metrics.horizontalAdvance(shown) + _GAP)
        painter.restore()


# --- The card of one step.

_DIM = "color: rgb(128, 128, 128);"
_AUTO_WIDTH = 52
_PERCENTILES_WIDTH = 70


@dataclass(frozen=True)
class Standing:
    """What the rest of the tab knows of a step."""

    number: int
    is_last: bool
    is_viewed: bool
    is_on_screen: bool
    is_finding: bool
    problem: Problem | None
    complaint: str
    """Of the step as a whole, though it runs."""
    info: ArrayInfo | None
    span: Span | None


class OpCard(Card):
    approached = Signal()
    """The pointer or the focus has come to it."""

    def __init__(self, step: Step) -> None:
        super().__init__()
        self.step = step
        self._standing: Standing | None = None
        self.enable_box = QCheckBox()
        self.title = ElidedLabel(bold=True)
        self.view_button = IconButton("eye", "View the result after this step")
        self.up_button = IconButton("up", "Move it earlier")
        self.down_button = IconButton("down", "Move it later")
        self.remove_button = IconButton("cross", "Remove it")
        self.more_button = QPushButton()
        self._folded = QWidget()
        self.auto_button = QPushButton("Auto")
        self.percentiles = QLineEdit()
        self.note = changing_label(wraps=True)
        self.error = error_label()
        self._traits = {name: Traits.of(step.cls, name, v) for name, v in step.values.items()}
        self.controls = {name: self._control(name) for name in step.values}
        self._lay_out_title()
        self._lay_out_controls()
        self.more_button.clicked.connect(self._on_more)
        self._unfold(any(self._is_unusual(name) for name in self.controls))

    def show_step(self, step: Step, standing: Standing) -> None:
        if step is self.step and standing == self._standing:
            return
        self.step = step
        self._standing = standing
        problem = standing.problem or Problem("")
        self.title.setText(f"{standing.number}. {title_of(step.cls)}")
        self.title.setToolTip(tip(title_of(step.cls), summary_of(step.cls)))
        restyle(self.title, self._title_style + _DIM * (not standing.is_on_screen))
        self.enable_box.setChecked(step.is_enabled)
        self.view_button.setChecked(standing.is_viewed)
        self.up_button.setEnabled(standing.number > 1)
        self.down_button.setEnabled(not standing.is_last)
        self.auto_button.setText("…" if standing.is_finding else "Auto")
        for name, control in self.controls.items():
            control.show_value(step.values[name])
            control.mark(problem.text if name == problem.field else "")
            if isinstance(control, Number):
                control.set_surroundings(standing.info, standing.span)
        if problem.field in self._traits and self._traits[problem.field].is_folded:
            self._unfold(True)
        show_message(
            self.error, (problem.text if problem.field is None else "") or standing.complaint
        )
        show_message(self.note, _note(step, standing))

    def set_layers(self, layers: Sequence[Layer]) -> None:
        for control in self.controls.values():
            if isinstance(control, Picker):
                control.set_layers(layers)

    def enterEvent(self, event: QEvent | None) -> None:
        self.approached.emit()

    def _control(self, name: str) -> Control:
        cls = self.step.cls
        value = self.step.values[name]
        traits = self._traits[name]
        field = cls.model_fields[name]
        if name in cls.op_inputs:
            control: Control = Picker(name, field, traits.is_optional)
        elif traits.is_per_channel or (traits.is_number and is_typeable(value)):
            control = Number(name, field, traits)
        else:
            control = plain_control(name, field, value, traits.is_optional)
        control.show_value(value)
        return control

    def _lay_out_title(self) -> None:
        self._title_style = self.title.styleSheet()
        self.enable_box.setToolTip("Untick to skip this step")
        self.enable_box.setAccessibleName("Enabled")
        self.view_button.setCheckable(True)
        line = QHBoxLayout()
        line.setSpacing(0)
        line.addWidget(self.enable_box)
        line.addWidget(self.title, stretch=1)
        for each in (self.view_button, self.up_button, self.down_button, self.remove_button):
            line.addWidget(each)
        self.body.addLayout(line)

    def _lay_out_controls(self) -> None:
        self._folded.setObjectName("clear")
        folded = QVBoxLayout(self._folded)
        footer = QHBoxLayout()
        folded.setContentsMargins(0, 0, 0, 0)
        folded.setSpacing(2)
        for name, control in self.controls.items():
            (folded if self._traits[name].is_folded else self.body).addWidget(control)
        self.more_button.setStyleSheet(FLAT + "QPushButton { padding: 1px 2px; }")
        self.more_button.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        self.percentiles.setText(format_value(USUAL_PERCENTILES))
        self.percentiles.setToolTip("The percentiles that Auto takes for low and high")
        self.percentiles.setFixedWidth(_PERCENTILES_WIDTH)
        leave_history_to_tab(self.percentiles)
        takes_percentiles = uses_percentiles(self.step.cls)
        sign = plain_label("%")
        how = "from these percentiles of" if takes_percentiles else "by Otsu's method, from"
        self.auto_button.setToolTip(f"Set it {how} each channel of this step's input on screen")
        self.auto_button.setFixedWidth(_AUTO_WIDTH)
        self.body.addLayout(footer)
        footer.addWidget(self.more_button)
        footer.addStretch()
        for each in (self.percentiles, sign, self.auto_button):
            footer.addWidget(each)
            each.setVisible(
                has_auto(self.step.cls) if each is self.auto_button else takes_percentiles
            )
        self.more_button.setVisible(folded.count() > 0)
        for widget in (self._folded, self.error, self.note):
            self.body.addWidget(widget)
        self.note.hide()

    def _is_unusual(self, name: str) -> bool:
        value = self.step.values[name]
        field = self.step.cls.model_fields[name]
        return self._traits[name].is_folded and is_typeable(value) and value != field.default

    def _on_more(self) -> None:
        self._unfold(self._folded.isHidden())

    def _unfold(self, is_open: bool) -> None:
        self._folded.setVisible(is_open)
        self.more_button.setText("▾ More" if is_open else "▸ More")


def _note(step: Step, standing: Standing) -> str:
    if step.is_starting and standing.is_finding:
        return "Finding first values in the image…"
    return "Shown up to here" if standing.is_viewed and not standing.is_last else ""


# --- The cards of the steps. An edit updates them, and builds none again.


class OpList(QWidget):
    def __init__(self, tuner: Tuner, finder: Finder) -> None:
        super().__init__()
        self._tuner = tuner
        self._finder = finder
        self.cards: list[OpCard] = []
        self._layers: Sequence[Layer] = []
        self._column = column_in(self, spacing=4)
        tuner.changed.connect(self._show_steps)
        finder.changed.connect(self._show_steps)
        application: Any = QApplication.instance()
        application.focusChanged.connect(self._on_focus)

    def set_layers(self, layers: Sequence[Layer]) -> None:
        self._layers = layers
        for card in self.cards:
            card.set_layers(layers)

    def _show_steps(self) -> None:
        tuner = self._tuner
        steps = self._tuner.draft.steps
        known = {card.step.key: card for card in self.cards}
        cards = [known.pop(s.key) if s.key in known else self._new_card(s) for s in steps]
        for card in known.values():
            if card.isAncestorOf(QApplication.focusWidget()) and (tab := self.parentWidget()):
                tab.setFocus()
            self._column.removeWidget(card)
            card.hide()
            card.deleteLater()
        for number, card in enumerate(cards):
            if self._column.indexOf(card) != number:
                self._column.removeWidget(card)
                self._column.insertWidget(number, card)
                card.show()
        if cards != self.cards:
            self.cards = cards
            _chain_tab_stops(self.parentWidget())
        view = tuner.outlet.view
        active = tuner.session.active
        info = view.shown.root.info() if view else None
        for number, (card, step) in enumerate(zip(cards, steps, strict=True), 1):
            fault = tuner.fault[1] if tuner.fault and tuner.fault[0] is step.key else None
            standing = Standing(
                number=number,
                is_last=number == len(steps),
                is_viewed=step.key is tuner.session.viewed,
                is_on_screen=step in active,
                is_finding=self._finder.is_finding(step),
                problem=step.problem or fault,
                complaint=tuner.complaint_about(step),
                info=info,
                span=self._finder.spans.get(step.key),
            )
            card.show_step(step, standing)

    def _new_card(self, step: Step) -> OpCard:
        card = OpCard(step)
        tuner = self._tuner
        card.set_layers(self._layers)
        actions: list[tuple[Any, Callable[[Step], object]]] = [
            (card.remove_button.clicked, tuner.remove),
            (card.up_button.clicked, lambda s: tuner.commit(tuner.draft.moving(s, -1))),
            (card.down_button.clicked, lambda s: tuner.commit(tuner.draft.moving(s, 1))),
            (card.enable_box.clicked, self._toggle),
            (card.view_button.clicked, self._view_after),
            (card.auto_button.clicked, self._find_values),
            (card.percentiles.returnPressed, self._find_values),
            (card.approached, self._finder.find_span),
        ]
        for signal, action in actions:
            signal.connect(functools.partial(self._act, action, step.key, 0))
        for control in card.controls.values():
            control.edited.connect(functools.partial(self._act, self._set_value, step.key, 3))
            control.finished.connect(tuner.end_gesture)
            if isinstance(control, Number):
                switch = functools.partial(self._act, self._switch_unit, step.key, 1)
                control.unit_switched.connect(switch)
        return card

    def _act(self, action: Callable[..., object], key: object, count: int, *sent: Any) -> None:
        """On the step as it is now, with the first `count` things that the signal sent."""
        if (step := self._tuner.draft.find(key)) is not None:
            action(step, *sent[:count])

    def _toggle(self, step: Step) -> None:
        tuner = self._tuner
        tuner.commit(tuner.draft.replacing(replace(step, is_enabled=not step.is_enabled)))

    def _view_after(self, step: Step) -> None:
        self._tuner.view_after(None if step.key is self._tuner.session.viewed else step)

    def _find_values(self, step: Step) -> None:
        card = next(card for card in self.cards if card.step.key is step.key)
        self._finder.find_values(step, parse_value(card.percentiles.text().replace("%", "")))

    def _set_value(self, step: Step, name: str, value: Any, pace: Pace) -> None:
        outlet = self._tuner.outlet
        try:
            if isinstance(value, AnyLayer):
                value = url_of(value, outlet.viewer, outlet.engine)
        except ChunkplanError as error:
            self._tuner.complain(step, str(error))
        else:
            self._tuner.set_value(step, name, value, pace)

    def _switch_unit(self, step: Step, name: str) -> None:
        tuner = self._tuner
        value = step.values[name]
        ops = ops_of(tuner.session.before(step))
        amount = Amount.of(value)
        if ops is None or amount is None:
            return
        try:
            # An earlier step may have made the voxels larger.
            info = tuner.outlet.pipeline_with(ops).info()
            value = amount.converted(info, Traits.of(step.cls, name, value))
        except ChunkplanError as error:
            tuner.complain(step, str(error))
        else:
            tuner.set_value(step, name, value, Pace.NOW)

    def _on_focus(self, _: QWidget | None, focused: QWidget | None) -> None:
        for card in self.cards:
            if card.isAncestorOf(focused):
                card.approached.emit()


def _chain_tab_stops(tab: QWidget | None) -> None:
    """Tab goes from top to bottom, not in the order that the cards were made."""
    stops = [
        each
        for each in _in_order(tab.layout() if tab else None)
        if each.focusPolicy() & Qt.FocusPolicy.TabFocus
    ]
    for first, second in itertools.pairwise(stops):
        QWidget.setTabOrder(first, second)


def _in_order(layout: QLayout | None) -> Iterator[QWidget]:
    for item in filter(None, map(layout.itemAt, range(layout.count()))) if layout else ():
        if (widget := item.widget()) is not None:
            yield widget
        yield from _in_order(widget.layout() if widget else item.layout())
