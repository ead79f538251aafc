"""Engines that behave as on a quiet machine, whatever this one is doing."""

from chunkplan._graph import op_stage
from chunkplan._schedule import driver
from chunkplan._schedule.costs import Costs


def hide_stalls(replace=setattr):
    """Have each call seem quick, and no pause long.

    The sizes of regions and batches follow from measured times, and buffers are freed at rest.
    """
    replace(Costs, "measure", _measure)
    replace(op_stage, "_OVERDUE_SECONDS", 3600)
    replace(driver, "_IDLE_SECONDS", 3600)


def _measure(costs, call, now):
    timings = costs.timings(call.stage, call.batch.report.device)
    timings.warmed.add(call.bucket)
    timings.warm.add(call.padded_size, 200e-6 + 20e-6 * call.padded_size)
