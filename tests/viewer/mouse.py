"""The mouse on napari's canvas."""

import numpy as np
from qtpy.QtCore import QEvent, QPoint, QPointF, Qt
from qtpy.QtGui import QMouseEvent
from qtpy.QtWidgets import QApplication

from chunkplan._viewer.napari_private import canvas_widget

LEFT, NONE = Qt.MouseButton.LeftButton, Qt.MouseButton.NoButton


class Mouse:
    """Positions are voxels of a layer, in 2D."""

    def __init__(self, viewer, layer, qtbot):
        self._viewer, self._layer, self._qtbot = viewer, layer, qtbot
        self.canvas = canvas_widget(viewer)

    def pixel(self, voxel):
        camera = self._viewer.scene.camera
        world = np.take(self._layer.data_to_world(voxel), self._viewer.dims.displayed)
        row, column = (world[-2:] - camera.center[1:]) * camera.zoom
        return self.canvas.rect().center() + QPoint(round(column), round(row))

    def rest_on(self, voxel):
        self._qtbot.mouseMove(self.canvas, self.pixel(voxel) + QPoint(1, 1))
        self._qtbot.wait(20)
        self._qtbot.mouseMove(self.canvas, self.pixel(voxel))

    def click(self, voxel):
        self._qtbot.mouseClick(self.canvas, LEFT, pos=self.pixel(voxel))

    def drag(self, first, last):
        start, end = self.pixel(first), self.pixel(last)
        self._qtbot.mousePress(self.canvas, LEFT, pos=start)
        for point in map(QPointF, ((start + end) / 2, end)):
            self._qtbot.wait(30)
            where = (point, self.canvas.mapToGlobal(point), NONE, LEFT)
            event = QMouseEvent(QEvent.Type.MouseMove, *where, Qt.KeyboardModifier.NoModifier)
            QApplication.sendEvent(self.canvas, event)
        self._qtbot.wait(30)
        self._qtbot.mouseRelease(self.canvas, LEFT, pos=end)


def open_tab(user, title):
    bar = user.widget.tabs.tabBar()
    at = [bar.tabText(each) for each in range(bar.count())].index(title)
    user._qtbot.mouseClick(bar, LEFT, pos=bar.tabRect(at).center())
    assert bar.currentIndex() == at
