"""Apply a list of ops to a node."""

from __future__ import annotations

from collections.abc import Sequence

from chunkplan._errors import InputError
from chunkplan._graph.blend import BlendNode, BlocksNode
from chunkplan._graph.chain import Chain
from chunkplan._graph.group import cut, is_tuned, overlaps, stands_alone
from chunkplan._graph.kernel_op import KernelOp, Site, is_compiled
from chunkplan._graph.limits import MOST_STAGES_IN_A_ROW
from chunkplan._graph.node import Node, Settings
from chunkplan._graph.op import Op
from chunkplan._graph.op_node import OpNode


def extended(node: Node, ops: Sequence[Op], settings: Settings) -> Node:
    """The node that applies `ops` to `node`."""
    first, groups = node, list(cut(ops))[::-1]
    while groups:
        members, before = groups.pop(), node
        if isinstance(node, OpNode) and node is not first and _can_lead(node, members[0]):
            members, before = [*node.group.ops, *members], node.inputs[0]
        if (at := _first_to_regrid(before, members, settings)) is None:
            node = _node_for(before, members, settings)
            if node.depth > MOST_STAGES_IN_A_ROW:
                raise InputError(
                    f"the pipeline has over {MOST_STAGES_IN_A_ROW} stages in a row; export its "
                    "first part, and open that"
                )
        else:
            node = before
            groups += filter(None, (members[at + 1 :], members[at : at + 1], members[:at]))
    return node


def _node_for(before: Node, ops: Sequence[Op], settings: Settings) -> Node:
    last = ops[-1]
    if (own := last._node(before, settings)) is not None:
        return own
    if overlaps(last):
        return BlendNode(BlocksNode(before, ops, settings))
    return OpNode(before, ops, settings)


def _first_to_regrid(before: Node, ops: Sequence[Op], settings: Settings) -> int | None:
    """An opaque op that changes the grid is a stage of its own, which only its input can tell."""
    for at, op in enumerate(ops if len(ops) > 1 else ()):
        may_regrid = op.mixes_channels or type(op).output_info is not Op.output_info
        if (
            may_regrid
            and not is_compiled(op)
            and OpNode(before, ops[: at + 1], settings).changes_grid_last
        ):
            return at
    return None


def _can_lead(node: OpNode, op: Op) -> bool:
    """An op that changes the grid needs no new stage if it, or all before it, does nothing."""
    if not (node.is_open and isinstance(op, KernelOp) and op._changes_grid):
        return False
    first, *rest = node.steps_at(0)
    if stands_alone(op) or is_tuned(op) or first.regrid.changes_grid or not is_compiled(op):
        return False
    if not op._regrid(Site(node.info(0), node.info(0), node.group.padding)).changes_grid:
        return True
    return (
        isinstance(first, Chain)
        and not rest
        and first.is_unchanged
        and all(link.op._is_pointwise for link in first.links)
    )
