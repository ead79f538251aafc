"""Someone at the widget."""

from qtpy.QtCore import QPoint, Qt

from chunkplan._viewer.app import add_widget


class User:
    def __init__(self, viewer, qtbot, until, settle):
        self.widget = add_widget(viewer)
        self._qtbot, self._until, self._settle = qtbot, until, settle

    def click(self, button):
        self._qtbot.mouseClick(
            button, Qt.MouseButton.LeftButton, pos=QPoint(8, button.height() // 2)
        )
        self.wait()

    def choose(self, combo, text):
        self._qtbot.wait(10)
        self._qtbot.keyClick(combo, Qt.Key.Key_Home)
        for _ in range(combo.findText(text)):
            self._qtbot.keyClick(combo, Qt.Key.Key_Down)
        assert combo.currentText() == text

    def add(self, name):
        self.choose(self.widget.editor.op_list.chooser, name)
        self.click(self.widget.editor.op_list.add_button)

    def control(self, number, name):
        return self.widget.editor.op_list.cards[number].controls[name].widget.native

    def type(self, number, name, text):
        self.control(number, name).selectAll()
        self._qtbot.keyClicks(self.control(number, name), text)
        self.wait()

    def pick(self, number, name, title):
        """A layer for a further input. The list then starts with it."""
        combo = self.control(number, name)
        combo.setCurrentIndex(combo.findText(title))
        assert combo.currentText().strip() == title
        self.wait()

    def enter(self, line, text):
        line.selectAll()
        self._qtbot.keyClicks(line, text)
        self._qtbot.keyClick(line, Qt.Key.Key_Return)
        self.wait()

    def press(self, number, name, key):
        self._qtbot.keyClick(self.control(number, name), key)
        self.wait()

    def wait(self):
        self._qtbot.wait(10)
        self._until(lambda: not self.widget.editor.op_list._pause.isActive())
        self._until(lambda: self.widget.editor._loader.pending is None)
        if self.widget.view is not None:
            self._settle(self.widget.view)
            self._qtbot.wait(10)
