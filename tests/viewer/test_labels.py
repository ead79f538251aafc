"""An OME-Zarr image, shown as its file says, gains labels from the Export tab."""

import numpy as np
from napari.layers import Labels

import chunkplan as cp
from chunkplan import ops
from chunkplan._viewer.export import checked_path
from chunkplan._viewer.view import view_of
from tests.export.test_readers import OMERO
from tests.formats.writers import DATA, write_ome
from tests.support.reference import noise
from tests.viewer.mouse import open_tab


def test_an_open_image_has_its_windows_and_gains_labels(
    viewer, user, settle, until, notices, tmp_path
):
    image = write_ome(tmp_path / "image.ome.zarr", "0.4", {"omero": OMERO})
    dapi, gfp = viewer.open(image, plugin="napari-chunkplan")
    settle(source := view_of(dapi))
    assert (dapi.contrast_limits, gfp.contrast_limits) == ([9, 900], [5, 50])
    assert (dapi.visible, gfp.visible) == (True, False)
    settle(view := cp.show(cp.Pipeline(source.pipeline, [ops.Gaussian(1)]), viewer))
    assert view.layers[0].contrast_limits == [9, 900]
    view.pipeline = cp.Pipeline(source.pipeline, [ops.Scale(-1)])
    until(lambda: view.layers[0].contrast_limits[1] <= 0)

    view.pipeline = cp.Pipeline(source.pipeline, [ops.Threshold(100)])
    user.wait()
    open_tab(user, "Export")
    tab = user.widget.export_tab
    until(tab.destination.as_labels.isVisible)
    user.click(tab.destination.as_labels)
    user.enter(tab.destination.name, "nuclei")
    until(tab.plan.start_button.isEnabled)
    user.click(tab.plan.start_button)
    until(next(iter(tab.cards.values())).open_button.isVisible)
    assert notices.pop().startswith("Exported")
    viewer.dims.set_current_step(0, 9)
    settle(source)
    assert source.pipeline.node.ended is None

    viewer.layers.clear()
    *_, nuclei = viewer.open(image, plugin="napari-chunkplan")
    assert (type(nuclei), nuclei.name) == (Labels, "nuclei")
    np.testing.assert_array_equal(nuclei.data[0], DATA[0] >= 100)

    viewer.layers.clear()
    photo = cp.open(noise((30, 40, 3), np.uint8) // 4, axes="yxc")
    settle(view := cp.show(cp.Pipeline(photo), viewer))
    assert view.layers[0].contrast_limits == [0, 255]


def test_a_typed_path_of_labels_gets_no_ending(tmp_path):
    assert checked_path(str(tmp_path), "plate.zarr/A/1/0/labels/cells").name == "cells"
    assert checked_path(str(tmp_path), "labels/cells").name == "cells.ome.zarr"
