"""Whether a zoomed-out view costs so much that it should stop, and ask the user."""

from __future__ import annotations

from chunkplan._graph.plan import Plan, StagePlan
from chunkplan._wording import duration_text

UNASKED_SECONDS = 5.0
"""How long such a view fills in first. It goes on if what is left would take no longer."""
# Of a stage that has not been measured yet.
_MOST_VOXELS = 2**24


def question_for(plan: Plan) -> str | None:
    """For the plan of a level that is pooled from a finer one."""
    costly = [stage for stage in plan.stages if _is_costly(stage)]
    if not costly:
        return None
    stage = max(
        costly,
        key=lambda each: (
            not each.name.startswith(("source", "pyramid:")),
            each.seconds or 0,
            _voxels(each),
        ),
    )
    seconds = max(plan.seconds or 0, *(each.seconds or 0 for each in costly))
    takes = f", which takes about {_duration(seconds)}" if seconds > UNASKED_SECONDS else ""
    return (
        "The dimmed part is not computed. Zoom in, or press Compute: it is made from "
        f"{len(stage.compute):,} chunks of {stage.name} at a finer level{takes}."
    )


def _is_costly(stage: StagePlan) -> bool:
    if stage.seconds is None:
        return _voxels(stage) > _MOST_VOXELS
    return stage.seconds > UNASKED_SECONDS


def _voxels(stage: StagePlan) -> int:
    return stage.compute_bytes // stage._info.dtype.itemsize


def _duration(seconds: float) -> str:
    return duration_text(seconds) if seconds >= 120 else f"{seconds:.0f} seconds"
