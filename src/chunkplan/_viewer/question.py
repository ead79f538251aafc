"""Whether a zoomed-out view costs so much that the user should be asked first."""

from __future__ import annotations

from chunkplan._graph.plan import Plan, StagePlan
from chunkplan._wording import duration_text

_MOST_SECONDS = 10
# Of a stage that has not been measured yet.
_MOST_VOXELS = 2**24


def question_for(plan: Plan) -> str | None:
    """For the plan of a level that is pooled from a finer one."""
    costly = [stage for stage in plan.stages if _is_costly(stage)]
    if not costly:
        return None
    stage = max(
        costly,
        key=lambda each: (not each.name.startswith("source"), each.seconds or 0, _voxels(each)),
    )
    seconds = max(plan.seconds or 0, *(each.seconds or 0 for each in costly))
    takes = f", which takes about {_duration(seconds)}" if seconds > _MOST_SECONDS else ""
    return (
        "Zoom in, or press Compute. This view is made from "
        f"{len(stage.compute):,} chunks of {stage.name} at a finer level{takes}."
    )


def _is_costly(stage: StagePlan) -> bool:
    return _voxels(stage) > _MOST_VOXELS if stage.seconds is None else stage.seconds > _MOST_SECONDS


def _voxels(stage: StagePlan) -> int:
    return stage.compute_bytes // stage._info.dtype.itemsize


def _duration(seconds: float) -> str:
    return duration_text(seconds) if seconds >= 120 else f"{seconds:.0f} seconds"
