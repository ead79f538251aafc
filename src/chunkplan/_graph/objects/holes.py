"""Find the label that encloses each patch of background, from which objects touch which."""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkplan._graph.objects.runs import Integers


def hole_owners(labels: NDArray[Any], is_outer: NDArray[Any], pairs: Integers) -> NDArray[Any]:
    """Give each object of background the innermost label that every way in must cross, if any.

    `labels` has each connected object's label, `is_outer` whether it touches the volume's faces,
    and `pairs` two rows of objects that touch. A label may be in pieces, as a diagonal ring is.
    """
    from scipy.sparse import csr_array

    ends = np.concatenate([pairs, pairs[::-1]], axis=1)
    is_open = is_outer.copy()
    is_open[ends[1][(is_outer & (labels == 0))[ends[0]]]] = True
    holes = np.flatnonzero(~is_open & (labels == 0))
    if not len(holes):
        return labels
    graph = csr_array((np.ones(ends.shape[1], bool), tuple(ends)), (len(labels),) * 2)

    # The labels on every way to an object, outermost first. They shrink as more ways are found.
    beside_inner = np.unique(ends[0][is_open[ends[0]] & ~is_open[ends[1]]])
    crossed: dict[int, tuple[int, ...]] = {
        each: (labels[each].item(),) for each in beside_inner.tolist()
    }
    queue = deque(np.unique(ends[1][is_open[ends[0]] & ~is_open[ends[1]]]).tolist())
    queued = set(queue)
    while queue:
        queued.remove(inner := queue.popleft())
        around = graph.indices[graph.indptr[inner] : graph.indptr[inner + 1]]
        ways = [crossed[each] for each in around.tolist() if each in crossed]
        shared = set(ways[0]).intersection(*ways)
        own = labels[inner].item()
        way = (*(each for each in ways[0] if each in shared), *{own} - shared - {0})
        if inner not in crossed or len(way) < len(crossed[inner]):
            crossed[inner] = way
            later = [each for each in around[~is_open[around]].tolist() if each not in queued]
            queue += later
            queued.update(later)
    filled = labels.copy()
    filled[holes] = [(0, *crossed.get(each, ()))[-1] for each in holes.tolist()]
    return filled
