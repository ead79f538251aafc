"""Read back what a viewer shows."""

import numpy as np

from chunkplan._viewer.overlay.colouring import STATES


def shown(view, number=0):
    """The part of a layer's current slice that is on screen, its level and its box."""
    live = view.live_layers.all[number]
    layer, viewport = live.layer, live.screen.viewport
    level, box = viewport.frame.level, viewport.box
    assert live.part is not None or level == layer.data_level
    image = layer._slice.image.raw
    origin = np.zeros(len(box.start), int) if live.part is None else np.array(live.part[1].start)
    origin[live.pipeline_axes[: layer.ndim]] += layer.corner_pixels[0]
    displayed = list(layer._slice_input.displayed)
    axes = [live.pipeline_axes[axis] for axis in displayed]
    part = image[tuple(slice(box.start[a] - origin[a], box.stop[a] - origin[a]) for a in axes)]
    order = [*np.argsort(displayed), *range(len(displayed), image.ndim)]
    return part.transpose(order).reshape(box.shape), level, box.slices


def assert_shows_exact_values(view):
    numbers = [number for number, layer in enumerate(view.layers) if layer.visible]
    assert numbers
    for pixels, level, box in (shown(view, number) for number in numbers):
        assert pixels.size
        np.testing.assert_array_equal(pixels, view.pipeline.read(level, box))


def painted(view):
    """The plan of the stage that the overlay shows."""
    snapshot = view.inspector.snapshot
    return snapshot.painted.plan if snapshot and snapshot.painted else None


def looks_drawn(view):
    """The overlay's cells, by look, as low and high corners in the layer's voxels."""
    patches = {}
    for look, low, high in view.inspector.snapshot.drawing.scene.patches():
        patches.setdefault(look, []).extend(zip(low.tolist(), high.tolist(), strict=True))
    return patches


def look_at(viewer, centre, zoom):
    viewer.scene.camera.center, viewer.scene.camera.zoom = centre, zoom


def screenshot(viewer):
    return viewer.screenshot(canvas_only=True, flash=False)[..., :3].astype(float)


def states_on_canvas(viewer):
    """The overlay's states whose colours are on a canvas that shows a black image."""
    pixels = screenshot(viewer).reshape(-1, 3)
    pixels = pixels[pixels.max(axis=1) > 70]
    hues = pixels / np.linalg.norm(pixels, axis=1, keepdims=True)
    found = set()
    for look in STATES:
        colour = np.array(list(bytes.fromhex(look.colour[1:])))
        if (hues @ colour / np.linalg.norm(colour) > 0.9995).sum() > 200:
            found.add(look.label)
    return found
