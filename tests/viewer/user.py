"""Someone at the widget."""

from contextlib import contextmanager

from qtpy.QtCore import QEvent, QPoint, QPointF, Qt
from qtpy.QtGui import QMouseEvent
from qtpy.QtWidgets import QApplication, QFileDialog, QLineEdit

from chunkplan._viewer.app import add_widget

LEFT, CTRL = Qt.MouseButton.LeftButton, Qt.KeyboardModifier.ControlModifier


class User:
    def __init__(self, viewer, qtbot, until, settle):
        self.widget = add_widget(viewer)
        self._qtbot, self._until, self._settle = qtbot, until, settle

    @property
    def editor(self):
        return self.widget.editor

    @property
    def cards(self):
        return self.editor.op_list.cards

    @property
    def ops(self):
        """Those on screen."""
        return self.widget.view.pipeline.ops

    def click(self, button):
        self._qtbot.mouseClick(button, LEFT, pos=QPoint(8, button.height() // 2))
        self.wait()

    def answer(self, button, path):
        """Press a button, and give its dialog a path."""
        flag = Qt.ApplicationAttribute.AA_DontUseNativeDialogs
        QApplication.setAttribute(flag)
        try:
            self.click(button)
            (dialog,) = filter(QFileDialog.isVisible, self.widget.findChildren(QFileDialog))
            line = dialog.findChild(QLineEdit, "fileNameEdit")
            # Key by key, the dialog would select the folders on the way.
            line.setText(str(path))
            self._qtbot.keyClick(line, Qt.Key.Key_Return)
        finally:
            QApplication.setAttribute(flag, False)
        self.wait()

    def choose(self, combo, text):
        self._qtbot.wait(10)
        self._qtbot.keyClick(combo, Qt.Key.Key_Home)
        for _ in range(combo.findText(text)):
            self._qtbot.keyClick(combo, Qt.Key.Key_Down)
        assert combo.currentText() == text

    def add(self, name):
        self._qtbot.wait(10)
        count = len(self.cards)
        self.enter(self.editor.op_palette.search, name)
        assert [card.step.cls.name for card in self.cards[count:]] == [name]

    def field(self, number, name):
        return self.cards[number].controls[name]

    def control(self, number, name):
        return self.field(number, name).widget

    def type(self, number, name, text):
        self.control(number, name).selectAll()
        self._qtbot.keyClicks(self.control(number, name), text)
        self.wait()

    def fill(self, number, name, text):
        """Type, and press Enter."""
        self.enter(self.control(number, name), text)

    def pick(self, number, name, title):
        """A layer for a further input, from the open list."""
        combo = self.control(number, name)
        combo.showPopup()
        self._qtbot.keyClick(combo.view(), Qt.Key.Key_Home)
        for _ in range(combo.findText(title)):
            self._qtbot.keyClick(combo.view(), Qt.Key.Key_Down)
        self._qtbot.keyClick(combo.view(), Qt.Key.Key_Return)
        self.wait()
        assert combo.currentText() == title

    def enter(self, line, text):
        line.selectAll()
        self._qtbot.keyClicks(line, text) if text else self._qtbot.keyClick(line, Qt.Key.Key_Delete)
        self._qtbot.keyClick(line, Qt.Key.Key_Return)
        self.wait()

    def press(self, number, name, key, modifier=Qt.KeyboardModifier.NoModifier):
        self._qtbot.keyClick(self.control(number, name), key, modifier)
        self.wait()

    @contextmanager
    def holding(self, number, name, share):
        """Press a slider at `share` of its length. Yields a function that moves on to another."""
        slider = self.field(number, name).slider

        def point(share):
            return QPoint(8 + round(share * (slider.width() - 16)), slider.height() // 2)

        def move(share):
            at, nothing = QPointF(point(share)), Qt.MouseButton.NoButton
            where = (at, slider.mapToGlobal(at), nothing, LEFT, Qt.KeyboardModifier.NoModifier)
            QApplication.sendEvent(slider, QMouseEvent(QEvent.Type.MouseMove, *where))
            last.append(share)

        last = [share]
        self._qtbot.mousePress(slider, LEFT, pos=point(share))
        yield move
        self._qtbot.mouseRelease(slider, LEFT, pos=point(last[-1]))

    def drag(self, number, name, first, *shares):
        with self.holding(number, name, first) as move:
            for share in shares:
                move(share)
        self.wait()

    def wait(self):
        self._qtbot.wait(10)
        self._until(lambda: not self.editor.is_busy)
        if self.widget.view is not None:
            self._settle(self.widget.view)
            self._qtbot.wait(10)
