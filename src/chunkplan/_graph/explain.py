"""The dispatches of a pipeline, and why each one starts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from chunkplan._devices import Device
from chunkplan._graph.kernel_op import FormulaOp
from chunkplan._graph.node import Node
from chunkplan._graph.op_node import OpNode
from chunkplan._graph.steps import Chain, Link
from chunkplan._graph.warp import WarpNode
from chunkplan._kernels.program import images_behind
from chunkplan._public import Public


@dataclass(frozen=True)
class Dispatch(Public):
    """Ops that run as one, with no buffer between them.

    Attributes
    ----------
    ops : tuple of str
        Their names.
    why : str or None
        Why its first op could not join the dispatch before. None for the first dispatch.
    stage : str
        Its name in plans and statistics.
    passes : int or None
        Its passes over a block: a filter may take one per axis, and a GPU may run the last two in
        one launch. None for an opaque op.
    """

    __all__ = ("ops", "passes", "stage", "why")

    ops: tuple[str, ...]
    why: str | None
    stage: str
    passes: int | None = None
    _shared_calls: tuple[str, ...] = field(default=(), repr=False)
    """How each helper that holds a loop and is called more than once is emitted."""

    def report(self, number: int) -> str:
        passes = f" ({self.passes} passes)" if (self.passes or 0) > 1 else ""
        notes = (note for note in (self.why, *self._shared_calls) if note)
        return "\n   ".join([f"{number}. {' + '.join(self.ops)}{passes}", *notes])


@dataclass(frozen=True)
class Explanation:
    """What `Pipeline.explain` returns. Print it for a report.

    Attributes
    ----------
    groups : tuple of Dispatch
        First to last.
    dropped : tuple of str
        The ops that need no dispatch: they compute nothing, or nothing uses their result.
    """

    groups: tuple[Dispatch, ...]
    dropped: tuple[str, ...]

    def __str__(self) -> str:
        lines = [group.report(number) for number, group in enumerate(self.groups, 1)]
        if self.dropped:
            lines.append(f"Nothing to compute: {', '.join(self.dropped)}")
        return "\n".join(lines) or "No ops"


def explain(output: Node, level: int, device: Device) -> Explanation:
    """List the dispatches that compute a level of `output` on `device`."""
    groups: list[Dispatch] = []
    dropped: list[str] = []
    level = output.true_level(level)
    for node in output.upstream:
        stage = output.names[node.lineage]
        own_level = node.true_level(min(level, node.num_levels - 1))
        if isinstance(node, WarpNode):
            groups.append(Dispatch((node.name,), f"{node.name} has a kernel of its own", stage, 1))
        for step in node.steps_at(own_level) if isinstance(node, OpNode) else ():
            if not isinstance(step, Chain):
                why = (
                    "is opaque: it is not a kernel" if step.is_opaque else "has kernels of its own"
                )
                groups.append(Dispatch((step.op.name,), f"{step.op.name} {why}", stage))
            else:
                needed = set(images_behind(step.links[-1].gives))
                links = [link for link in step.links if link.images and link.gives in needed]
                dropped += [link.op.name for link in step.links if link not in links]
                for members in _fused_runs(links, step.fuses):
                    why = _why(members[0], groups[-1], stage) if groups else ""
                    groups.append(_dispatch(members, why, stage, step, device))
    return Explanation((*(replace(g, why=None) for g in groups[:1]), *groups[1:]), tuple(dropped))


def _fused_runs(links: list[Link], fuses: bool) -> Iterator[list[Link]]:
    """Cut a chain's links into those of each dispatch."""
    start = 0
    for i, link in enumerate(links):
        if i and (link.reads_neighbours or not fuses):
            yield links[start:i]
            start = i
    if links:
        yield links[start:]


def _why(link: Link, before: Dispatch, stage: str) -> str:
    """Say why an op starts a dispatch, and does not join the one `before`."""
    name = link.op.name
    last = before.ops[-1]
    if link.op.op_changes_grid and link.reads_neighbours:
        return f"{name} changes the grid"
    if link.reads_neighbours:
        why = f"{name} reads neighbours of what {last} computes"
        if isinstance(link.op, FormulaOp):
            why += f", at {link.op.op_formula(link.takes.dtype).neighbour_read}"
        return why
    if before.passes is None:
        return f"{name} follows {last}, which is opaque"
    if before.stage != stage:
        return f"{name} is in a new stage, so the result of {last} is held"
    return "fusion is turned off"


def _dispatch(links: list[Link], why: str, stage: str, chain: Chain, device: Device) -> Dispatch:
    images = {image for link in links for image in link.images}
    templates = [each.template for each in chain.program.passes if each.origin in images]
    shared = tuple(
        f"calls to {', '.join(sorted(set(names.values())))}: {device.shared_calls(template)}"
        for template in templates
        if (names := template.shareable)
    )
    return Dispatch(tuple(link.op.name for link in links), why, stage, len(templates), shared)
