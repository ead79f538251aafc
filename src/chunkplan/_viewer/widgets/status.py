"""The line at the foot of the dock."""

from __future__ import annotations

from chunkplan._devices import CPU
from chunkplan._kernels.cache import is_compiling
from chunkplan._pipeline.engine import Engine
from chunkplan._viewer.survey import Survey
from chunkplan._viewer.view import View
from chunkplan._wording import count_text, duration_text


def status_of(view: View | None, survey: Survey | None, engine: Engine) -> str:
    """What the machine is doing, and where."""
    device = "CPU" if engine._resources.device.so_far is CPU else "GPU"
    if view is None or survey is None:
        return f"{'Paused' if engine._driver.is_paused else 'No result chosen'} · {device}"
    plan, run, screens = survey.on_screen, view._inspector.run, [p.screen for p in view._panes.all]
    if plan is None:
        return f"Nothing in view · {device}"
    left, failed = len(plan.stages[-1].compute), len(plan.stages[-1].failed)
    if engine._driver.is_paused:
        doing = "paused"
    elif view.question:
        doing = "waiting for you"
    elif not all(screen.is_complete for screen in screens):
        rest = duration_text(plan.seconds) if plan.seconds else count_text(left, "chunk")
        doing = "compiling" if is_compiling() else f"{rest} to go"
    elif failed:
        doing = f"{failed:,} failed"
    elif run is not None and run.is_under_way:
        doing = f"computing the box, {run.finished / run.total:.0%}"
    else:
        doing = "prefetching" if any(screen.is_prefetching for screen in screens) else "done"
    level = f"Preview, level {plan.level}" if plan.level else "Full resolution"
    return f"{level} · {doing} · {device}"
