"""The arrays behind the Measure tab, and how they are measured. None of it needs a window."""

import numpy as np
import pytest
from scipy import ndimage

import chunkplan as cp
from chunkplan import ops
from chunkplan._grid import Box
from chunkplan._viewer.objects.jobs import Ticket
from chunkplan._viewer.objects.measuring import measure_box, measure_view
from chunkplan._viewer.objects.subject import Subject
from chunkplan._viewer.objects.table import ObjectTable, Status, histogram_of, order_by
from tests.support.objects import balls


def table_of(**columns):
    columns = {name: np.asarray(values) for name, values in columns.items()}
    count = len(next(iter(columns.values())))
    return ObjectTable({"label": np.arange(1, count + 1), **columns}, None)


@pytest.mark.parametrize(
    ("values", "ascending", "descending"),
    [
        (np.array([2, 0, 2**64 - 1, 2], np.uint64), [1, 0, 3, 2], [2, 0, 3, 1]),
        (np.array([2, -(2**63), 5, 2]), [1, 0, 3, 2], [2, 0, 3, 1]),
        (np.array([2, np.nan, -np.inf, 2]), [2, 0, 3, 1], [0, 3, 2, 1]),
    ],
)
def test_sorting_keeps_ties_in_order_and_nan_last(values, ascending, descending):
    for is_descending, rows in ((False, ascending), (True, descending)):
        order = order_by(table_of(x=values), "x", is_descending=is_descending)
        assert order.rows.tolist() == rows
        assert order.positions[rows].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "values",
    [np.arange(1000) % 50, np.full(9, 7), np.full(9, 1e30), np.zeros(9), np.geomspace(1e-9, 1, 99)],
)
def test_a_histogram_counts_each_whole_object_once(values):
    status = (np.arange(len(values)) == 0).astype(np.uint8)
    histogram = histogram_of(table_of(x=values, status=status), "x")
    assert histogram.counts.tolist() == np.histogram(values[1:], histogram.edges)[0].tolist()
    assert histogram.counts.sum() == len(values) - 1
    assert histogram.median == pytest.approx(np.median(values[1:]))


def test_a_histogram_leaves_out_what_is_not_finite():
    assert histogram_of(table_of(x=[np.nan, 1, np.inf]), "x").counts.sum() == 1
    assert not len(histogram_of(table_of(x=[np.nan]), "x").counts)


@pytest.mark.parametrize("box", [Box((50, 0, 0), (51, 40, 420)), Box((8, 4, 30), (99, 40, 400))])
def test_no_part_of_an_object_passes_for_all_of_it(engine, box, monkeypatch):
    monkeypatch.setattr("chunkplan._viewer.objects.measuring.SMALL_VOXELS", 0)
    mask = balls((110, 40, 420), 40, (3, 9), np.random.default_rng(0))
    # Rods that one tile sees whole and the next does not.
    mask[:, :8] = 0
    mask[28:90, 5, 100] = mask[50, 5, 170:260] = 1
    objects = cp.Pipeline(cp.open(mask, kind="mask"), engine=engine)
    truth = ndimage.label(mask)[0]
    image = cp.Pipeline(truth.astype(np.float32), engine=engine)
    measure = measure_view if box.shape[0] == 1 else measure_box
    table = measure(Subject.of(objects, image, False), box, Ticket())
    assert table.skipped_passes
    assert not table.is_superseded
    ids = table.columns["intensity_max"].astype(int)
    assert set(ids) == set(np.unique(truth[box.slices])) - {0}
    is_whole = table.columns["status"] == Status.WHOLE
    is_right = table.columns["num_pixels"] == np.bincount(truth.ravel())[ids]
    assert is_right[is_whole].all()
    assert is_whole.sum() > is_right.sum() / 2
    assert not is_right.all()
    assert list(table.frame())[:2] == ["provisional_label", "status"]

    final = cp.measure(objects, image)
    assert table.is_superseded
    assert final["num_pixels"].tolist() == np.bincount(truth.ravel())[1:].tolist()
    table = measure(Subject.of(objects, image, False), box, Ticket())
    assert not table.skipped_passes
    assert table.columns["label"].tolist() == table.columns["intensity_max"].tolist()


def test_a_default_image_on_another_grid_is_left_out_and_a_chosen_one_refused(engine):
    source = cp.Pipeline(200 * balls((40, 60), 5, (3, 6), np.random.default_rng(0)), engine=engine)
    objects = cp.Pipeline(source, [ops.Downsample(2), ops.Threshold(100)])
    box = Box((0, 0), (20, 30))
    table = measure_box(Subject.of(objects, source, True), box, Ticket())
    assert len(table)
    assert "intensity_mean" not in table.columns
    assert "another grid" in table.note
    with pytest.raises(cp.ChunkplanError, match="same Downsample"):
        measure_box(Subject.of(objects, source, False), box, Ticket())
