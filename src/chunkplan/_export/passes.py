"""The passes of a whole-volume run: what they read, making them, and keeping them for the next.

A run often works on a reopened pipeline, which shares no summary with the user's. So a run that
ends well keeps its summaries under the user's pipeline and the hash of its sources, and a later run
takes them if the sources still have that hash, and servers still send the same.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from chunkplan._digest import array_summary, digest
from chunkplan._errors import InputError
from chunkplan._export.options import ProgressMeter
from chunkplan._export.provenance import Check, Fingerprint
from chunkplan._export.workspace import LogLine, changed_on_server
from chunkplan._graph.geometry import check_pass
from chunkplan._graph.node import PASS_PREFIX, SourceNode
from chunkplan._graph.plan import Plan
from chunkplan._graph.stage import Stage, ancestry, device_key
from chunkplan._graph.summaries import Summary
from chunkplan._graph.summary import pass_work
from chunkplan._grid import Box, ChunkSet
from chunkplan._pipeline.backend import Backend, Tier
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._pipeline.worker import passes_of
from chunkplan._wording import count_text, size_text

# Running calls and open shards take the rest of the budget.
_HELD_SHARE = 1 / 2
_MAX_LINES_KEPT = 2**18


def pending_of(stage: Stage) -> list[Stage]:
    return [each for each in passes_of(stage) if each.is_pending]


def make_passes(
    passes: Sequence[Stage],
    backend: Backend,
    tier: Tier,
    meter: ProgressMeter,
    check_cancelled: Check,
    gather: Callable[[Stage, Check], None] | None = None,
    on_made: Callable[[], None] = lambda: None,
) -> None:
    """Make passes in turn, each with a progress of its own. `gather` gets the parts elsewhere."""

    def poll(summary: Summary, total_bytes: int) -> None:
        check_cancelled()
        if (gain := int(summary.share_done * total_bytes) - meter.progress.done_bytes) > 0:
            meter.add(gain)

    for number, stage in enumerate(passes, 1):
        summary = pass_work(stage).summary
        total_bytes = source_bytes(stage, summary.chunks.spans())
        meter.announce(f"Pass {number} of {len(passes)} ({_name(stage)})")
        meter.begin(int(summary.share_done * total_bytes), total_bytes)
        if gather is not None:
            gather(stage, partial(poll, summary, total_bytes))
        backend.summarise([stage], tier, partial(poll, summary, total_bytes))
        poll(summary, total_bytes)
        on_made()


def check_sizes(passes: Iterable[Stage]) -> None:
    """Refuse a pass that is too long, before any other has taken its time."""
    for stage in passes:
        check_pass(pass_work(stage).summary.chunks, stage.name)


def hash_of(passes: Iterable[Stage]) -> str:
    """Hash what finished passes have found, alike in every process."""

    def form(value: object) -> object:
        if isinstance(value, tuple | list):
            return list(map(form, value))
        return array_summary(value) if isinstance(value, np.ndarray) else value

    return digest([form(pass_work(each).summary.value) for each in passes])


# Their place in a plan


def pass_rows(passes: Iterable[Stage], first_number: int = 1) -> dict[str, str]:
    """Return a plan's row for each pass."""
    rows = {}
    for number, stage in enumerate(passes, first_number):
        missing = pass_work(stage).summary.missing()
        rows[f"Pass {number}"] = (
            f"{_name(stage)}, over {count_text(len(missing), 'chunk')}, "
            f"made from {size_text(source_bytes(stage, missing.spans()))}"
        )
    return rows


def pass_warnings(passes: Iterable[Stage]) -> tuple[str, ...]:
    try:
        check_sizes(passes)
    except InputError as error:
        return (f"It cannot start: {error}.",)
    return ()


def bytes_read_again(plan: Plan, passes: Iterable[Stage], own_bytes: int, budget_bytes: int) -> int:
    """Return how much more than `plan.read_bytes` a run may read, as each pass starts afresh.

    `own_bytes` is what it reads after its passes, and `budget_bytes` what it can hold meanwhile.
    """
    if plan.hold_bytes <= _HELD_SHARE * budget_bytes:
        return 0
    each_bytes = (source_bytes(s, pass_work(s).summary.missing().spans()) for s in passes)
    return max(own_bytes + sum(each_bytes) - plan.read_bytes, 0)


def source_bytes(stage: Stage, spans: Iterable[Box]) -> int:
    """Return how much storage some spans are made from, held or not, without their passes."""
    needed: defaultdict[Stage, list[Box]] = defaultdict(list)
    for each, span in itertools.chain.from_iterable(ancestry(stage, s) for s in spans if s.size):
        if not each.inputs:
            needed[each].append(span)
    return sum(
        source.span_bytes(span) * source.work.stored_per_voxel
        for source, own in needed.items()
        for span in ChunkSet.of_spans(own).spans()
    )


def _name(stage: Stage) -> str:
    return stage.name.removeprefix(PASS_PREFIX)


# From one run to the next


def is_in_memory(pipeline: Pipeline) -> bool:
    """Return whether a pipeline reads an array in memory.

    Only a process that has read such an array can tell later that it was edited. So what a cluster
    finds in one must not be given to the user's own pipeline.
    """
    nodes = pipeline.node.upstream
    return any(isinstance(each, SourceNode) and each.source.is_in_memory for each in nodes)


class KeptSummaries:
    """What earlier runs have found for the `stage` of a user's pipeline, with sources as `now`."""

    def __init__(self, stage: Stage, now: Fingerprint, backend: Backend) -> None:
        resources = backend.resources
        self._passes = passes_of(stage)
        # The value of each is a summary's, with the lines of the read log that vouch for it.
        self._kept = [
            resources.summaries.of(
                device_key(digest(work.survey.key, now.sources, now.surroundings), resources),
                work.summary.chunks,
                resources.budget_bytes,
            )
            for work in map(pass_work, self._passes)
        ]

    @property
    def would_help(self) -> bool:
        """Whether it has any summary that the user's own pipeline lacks."""
        return any(
            s.is_pending and k.is_ready for s, k in zip(self._passes, self._kept, strict=True)
        )

    def give_to(
        self, pipeline: Pipeline, stage: Stage, check_cancelled: Check, max_lines: int | None = None
    ) -> list[LogLine]:
        """Finish the passes of a run's stage that it can, and return what servers sent for them."""
        found = [(s, k.value) for s, k in self._pairs(stage) if s.is_pending and k.is_ready]
        lines = list(dict.fromkeys(line for _, (_, own) in found for line in own))
        if changed_on_server(pipeline, lines[:max_lines], check_cancelled) is not None:
            return []
        for each, (value, _) in found:
            pass_work(each).summary.adopt(value)
        return lines

    def take_from(self, stage: Stage, lines: Iterable[LogLine]) -> None:
        """Keep a run's summaries. `lines` has all that servers sent for them."""
        if (
            self._kept
            and len(own := list(itertools.islice(lines, _MAX_LINES_KEPT))) < _MAX_LINES_KEPT
        ):
            for each, kept in self._pairs(stage):
                if not each.is_pending:
                    kept.adopt((pass_work(each).summary.value, own))

    def _pairs(self, stage: Stage) -> Iterator[tuple[Stage, Any]]:
        passes = passes_of(stage)
        # A source that has changed may have given the reopened pipeline other passes.
        if [each.grid for each in passes] == [each.grid for each in self._passes]:
            yield from zip(passes, self._kept, strict=True)
