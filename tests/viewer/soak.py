"""Someone who uses the viewer at random, and knows what each result should look like."""

import random
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from qtpy.QtCore import QPoint, Qt
from scipy import ndimage

import chunkplan as cp
from tests.support.canvas import look_at, shown
from tests.support.reference import gaussian, noise
from tests.viewer.mouse import LEFT, open_tab

LEVELS, DEPTH, SIDE = 3, 12, 1024
MAX_STEPS, MAX_RESULTS = 3, 3
# More than any chain's halos together.
MARGIN = 8 + MAX_STEPS
# A sum in float32 may fall on the other side of a threshold.
ROUNDING = 1e-3
WEIGHTS = {
    "pan": 20,
    "zoom": 14,
    "step": 16,
    "edit": 14,
    "add_op": 8,
    "remove_op": 6,
    "add_result": 3,
    "remove_result": 3,
    "switch_result": 3,
    "toggle_overlay": 4,
    "toggle_3d": 3,
    "switch_tab": 6,
}


class Lift(cp.Op):
    amount: int = 1
    any_level = True

    def apply(self, block):
        return block.astype(np.float32) + self.amount

    def output_info(self, info):
        return replace(info, dtype=np.dtype(np.float32), kind="image")


class Widen(Lift):
    name = "widen"
    halo = (0, 1, 1)
    batch = 8

    def apply_batch(self, blocks, boxes):
        return self.apply(ndimage.maximum_filter(blocks, (1, 1, 3, 3)))


class Above(cp.Op):
    """Its result needs another type of layer, and its coarse levels are made from level 0."""

    low: int = 60

    def apply(self, block):
        return (block >= self.low).astype(np.uint8)

    def output_info(self, info):
        return replace(info, dtype=np.dtype(np.uint8), kind="mask")


class Kind(NamedTuple):
    field: str
    values: tuple[int, ...]
    reference: Callable
    """Of an array, the field's value and the level. No voxel falls as another rises."""


KINDS = {
    "lift": Kind("amount", (0, 1, 2, 3), lambda x, amount, _: x + amount),
    "widen": Kind("amount", (0, 1, 2), lambda x, n, _: ndimage.maximum_filter(x, (1, 3, 3)) + n),
    "above": Kind("low", (1, 55, 60, 65), lambda x, low, _: (x >= low) * 1.0),
    "gaussian": Kind("sigma", (1, 2), lambda x, s, k: gaussian(x, (s, s / 2**k, s / 2**k))),
}


class Soak:
    """Each name in `WEIGHTS` is a method. No action waits for the view."""

    def __init__(self, viewer, user, qtbot, until, engine, seed, *, compiles):
        self.until = until
        self.viewer, self.user, self.qtbot, self.engine = viewer, user, qtbot, engine
        self.random, self.done = random.Random(seed), Counter()
        self.names = [name for name in KINDS if compiles or name != "gaussian"]
        # Unrelated levels, so that a preview cannot pass for the result.
        self.levels = [noise((DEPTH, SIDE >> k, SIDE >> k), seed=k) for k in range(LEVELS)]
        self.source = cp.open(self.levels, chunks=(4, 128, 128))
        self.input = cp.show(cp.Pipeline(self.source, engine=engine, name="input"), viewer)
        self.input.layers[0].visible = False
        self.steps = {}
        """By view, the name and the value of each op."""
        user.editor.op_palette.offer([Lift, Widen, Above])
        self.add_result()
        self.lasting = self.view

    @property
    def view(self):
        return self.user.widget.view

    def act(self, count):
        for _ in range(count):
            names = [name for name in WEIGHTS if self._can(name)]
            self.do(*self.random.choices(names, [WEIGHTS[name] for name in names]))

    def do(self, *names):
        for name in names:
            getattr(self, name)()
            self.done[name] += 1
            self.qtbot.wait(self.random.choice([1, 1, 10, 40]))

    def try_everything(self):
        """Each action, and each type of layer in 2D and in 3D."""
        self.do(*WEIGHTS)
        self._choose(self.lasting)
        while self._can("remove_op"):
            self.remove_op()
        self.check_pixels()
        self.add_op("above")
        self.check_pixels()
        self.toggle_3d()
        self.check_pixels()

    def pan(self):
        camera = self.viewer.scene.camera
        moves = [self.random.uniform(-200, 200) / camera.zoom for _ in "yx"]
        camera.center = (camera.center[0], *np.clip(np.add(camera.center[1:], moves), 0, SIDE - 1))

    def zoom(self):
        self.viewer.scene.camera.zoom = 2 ** self.random.uniform(-3, 2)

    def step(self):
        dims = self.viewer.dims
        dims.set_current_step(0, (dims.current_step[0] + self.random.choice([1, 1, 1, -1])) % DEPTH)

    def edit(self, number=None):
        steps = self.steps[self.view]
        open_tab(self.user, "Pipeline")
        number = self.random.randrange(len(steps)) if number is None else number
        name, _ = steps[number]
        steps[number] = name, self.random.choice(KINDS[name].values)
        self._enter(self.user.control(number, KINDS[name].field), str(steps[number][1]))

    def add_op(self, name=None):
        steps = self.steps[self.view]
        # One Gaussian, or there would be no end of kernels to compile.
        name = name or self.random.choice(
            [n for n in self.names if n != "gaussian" or n not in dict(steps)]
        )
        open_tab(self.user, "Pipeline")
        self._enter(self.user.editor.op_palette.search, name)
        steps.append((name, None))
        self.edit(len(steps) - 1)

    def remove_op(self):
        steps = self.steps[self.view]
        open_tab(self.user, "Pipeline")
        del steps[number := self.random.randrange(len(steps))]
        self._click(self.user.cards[number].remove_button)

    def add_result(self):
        self._choose(self.input)
        open_tab(self.user, "Pipeline")
        self._click(self.user.editor.header.input_button)
        self._enter(self.user.editor.op_palette.search, "lift")
        self.until(lambda: self.view not in (None, self.input, *self.steps))
        self.steps[self.view] = [("lift", 1)]

    def remove_result(self):
        view = self.random.choice([each for each in self.steps if each is not self.lasting])
        del self.steps[view]
        self.viewer.layers.remove(view.layers[0])
        self.switch_result()

    def switch_result(self):
        self._choose(self.random.choice(list(self.steps)))

    def toggle_overlay(self):
        open_tab(self.user, "Plan")
        was_shown = self.view.overlay
        self._click(self.user.widget.plan_tab.overlay_box)
        assert self.view.overlay is not was_shown

    def toggle_3d(self):
        self.viewer.dims.ndisplay = 5 - self.viewer.dims.ndisplay

    def switch_tab(self):
        open_tab(self.user, self.random.choice(self._tabs))

    def check_pixels(self):
        self.user.wait()
        for view, steps in self.steps.items():
            self.until(lambda view=view: view.done)
            pixels, level, box = shown(view)
            low, high = self._bounds(steps, level, box, view.pipeline.info().kind)
            assert pixels.size
            assert np.all((low <= pixels) & (pixels <= high)), (steps, level, box)
            self.done[f"check in {self.viewer.dims.ndisplay}D"] += 1

    def _bounds(self, steps, level, box, kind):
        runs_at = 0 if "above" in dict(steps) else level
        step = 2 ** (level - runs_at)
        box = (box[0], *(slice(s.start * step, s.stop * step) for s in box[1:]))
        around = tuple(slice(max(s.start - MARGIN, 0), s.stop + MARGIN) for s in box)
        own = tuple(
            slice(s.start - a.start, s.stop - a.start) for s, a in zip(box, around, strict=True)
        )
        for rounding in (-ROUNDING, ROUNDING):
            x = self.levels[runs_at][around].astype(float)
            for name, value in steps:
                x = KINDS[name].reference(x, value, runs_at) + rounding * (name == "gaussian")
            x = x[own]
            if kind == "mask" or step == 1:
                yield x[:, ::step, ::step]
            else:
                yield x.reshape(len(x), -1, step, x.shape[2] // step, step).mean((2, 4)) + rounding

    def go_home(self):
        """The same picture each time, in a view that has lived through everything."""
        while self._can("remove_result"):
            self.remove_result()
        self._choose(self.lasting)
        while self._can("remove_op"):
            self.remove_op()
        self.viewer.dims.ndisplay, self.lasting.overlay = 2, False
        self.viewer.dims.set_current_step(0, 0)
        look_at(self.viewer, (SIDE / 2, SIDE / 2), 2)
        self.check_pixels()
        # A tab keeps what it last showed.
        for title in self._tabs:
            open_tab(self.user, title)
            self.user.wait()
        self.until(self.user.widget.export_tab.plan.start_button.isEnabled)
        self.until(lambda: not self.lasting.live.screen.is_prefetching)
        self.engine.backend.clear()

    @property
    def _tabs(self):
        return [self.user.widget.tabs.tabText(at) for at in range(self.user.widget.tabs.count())]

    def _can(self, name):
        steps, results = len(self.steps[self.view]), len(self.steps)
        return {
            "edit": steps > 0,
            "add_op": steps < MAX_STEPS,
            "remove_op": steps > 0,
            "add_result": results < MAX_RESULTS,
            "remove_result": results > 1,
        }.get(name, True)

    def _choose(self, view):
        self.until(lambda: not self.user.editor.is_busy)
        self.user.widget.choose(view.layers[0])
        assert self.view is view

    def _enter(self, line, text):
        line.selectAll()
        self.qtbot.keyClicks(line, text)
        self.qtbot.keyClick(line, Qt.Key.Key_Return)

    def _click(self, button):
        self.until(button.isVisible)
        self.qtbot.mouseClick(button, LEFT, pos=QPoint(8, button.height() // 2))
