"""Read back what a viewer shows."""

import numpy as np

from chunkplan._viewer.overlay.looks import LOOKS


def shown(view):
    """The part of napari's current slice that is on screen, its level and its box."""
    layer, plan = view.layers[0], view.plan
    assert plan.level == layer.data_level
    image, origin = layer._slice.image.raw, layer.corner_pixels[0]
    displayed = list(layer._slice_input.displayed)
    part = image[
        tuple(slice(plan.box.start[a] - origin[a], plan.box.stop[a] - origin[a]) for a in displayed)
    ]
    order = [*np.argsort(displayed), *range(len(displayed), image.ndim)]
    return part.transpose(order).reshape(plan.box.shape), plan.level, plan.box.slices


def assert_shows_exact_values(view):
    pixels, level, box = shown(view)
    assert pixels.size
    np.testing.assert_array_equal(pixels, view.pipeline.read(level, box))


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
    for look in LOOKS:
        colour = np.array(list(bytes.fromhex(look.colour[1:])))
        if (hues @ colour / np.linalg.norm(colour) > 0.9995).sum() > 200:
            found.add(look.label)
    return found
