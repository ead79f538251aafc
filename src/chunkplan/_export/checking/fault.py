"""Find the op that makes two chunkings differ, and say what to do about it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from chunkplan._export.checking.chunkings import Chunkings
from chunkplan._export.checking.recut import recut_stage
from chunkplan._export.checking.regions import nearest_inside, regions_behind
from chunkplan._export.checking.seams import Cut
from chunkplan._graph.op import Op
from chunkplan._graph.op_stage import OpSetup, setup_of
from chunkplan._graph.stage import Stage
from chunkplan._graph.step import total_halo
from chunkplan._grid import Box
from chunkplan._grid.box import grow, intersect
from chunkplan.ops import Model

_SEARCHED_MARGIN = 64


class Fault(NamedTuple):
    op: Op
    stage: Stage
    is_rounding: bool

    @property
    def advice(self) -> str:
        name, stage = self.op.name, self.stage
        if self.is_rounding:
            return (
                f"The result of {name} depends on its blocks by no more than rounding, which later "
                "ops may enlarge. To allow that, set a tolerance."
            )
        if isinstance(self.op, Model):
            return (
                f"The result of {name} depends on where its blocks meet. If you set its halo, now "
                f"{self.op.halo}, leave that to be found. No halo helps a network that uses all of "
                "its block, as instance normalisation and resizing with align_corners do. Blend "
                "its blocks with overlap, or set a block as large as the volume."
            )
        causes = [
            f"The result of {name} depends on where its blocks meet. Raise its halo, now "
            f"{self.op.halo}, to as far as it looks. No halo helps an op that labels its block, or "
            "uses its statistics, positions within it or random numbers. Find statistics "
            "beforehand and pass them as parameters, give the pipeline chunks as large as the "
            "volume, or blend an image's blocks with overlap."
        ]
        if "c" in stage.axes and setup_of(stage).steps[0].regrid.added is None:
            causes.append("If it looks at other channels, set mixes_channels.")
        if "t" in stage.axes:
            causes.append("A halo reaches along t only if it has a value for every axis.")
        return " ".join(causes)


def fault_near(chunkings: Chunkings, voxel: Box, box: Box) -> Fault | None:
    """An earlier op may have its seams beside the voxel, and a warp is followed only in part."""
    margins = tuple(_SEARCHED_MARGIN * (letter in "zyx") for letter in chunkings.own.axes)
    around = intersect(grow(voxel, margins), box)
    return _first_fault(chunkings, around) or _first_fault(chunkings, voxel)


def _first_fault(chunkings: Chunkings, box: Box) -> Fault | None:
    """The first op that changes what a box is made from, by more than rounding if any does."""
    regions = regions_behind(chunkings.own, box, chunkings.read, with_halo=True)
    rounding = None
    for stage in chunkings.suspects:
        fault = next(_faults(chunkings, stage, regions[stage.key]), None)
        if fault is not None and not fault.is_rounding:
            return fault
        rounding = rounding or fault
    return rounding


def up_to_each_op(setup: OpSetup) -> Iterator[OpSetup]:
    """The stage as far as each of its opaque ops."""
    for at, step in enumerate(setup.steps):
        if step.is_opaque:
            steps = setup.steps[: at + 1]
            sources = setup.sources[: 1 + sum(len(each.others) for each in steps)]
            yield replace(setup, steps=steps, sources=sources)


def _faults(chunkings: Chunkings, stage: Stage, region: Box) -> Iterator[Fault]:
    """Each op in turn is made the stage's last. The inputs stay, so that it alone can differ."""
    setup = setup_of(stage)
    parts = list(up_to_each_op(setup))
    for part in parts:
        steps = part.steps
        later = tuple(map(int.__sub__, total_halo(setup.steps), total_halo(steps)))
        own: Stage = recut_stage(part, Cut(setup.chunks, (0,) * len(later)))
        found = chunkings.compare(
            stage if len(steps) == len(setup.steps) else own,
            [recut_stage(part, cut) for cut in chunkings.cuts_of(stage)],
            # Seams lie further out where later ops have a halo, and so may what they change.
            nearest_inside(grow(region, tuple(each + 1 for each in later)), stage.info.shape),
        )
        if found.count:
            yield Fault(steps[-1].op, stage, found.is_rounding)
    whole_stage = [recut_stage(setup, cut) for cut in chunkings.cuts_of(stage)]
    if (found := chunkings.compare(stage, whole_stage, region)).count:
        yield Fault(parts[0].steps[-1].op, stage, found.is_rounding)
