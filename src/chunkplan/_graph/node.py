"""A pipeline's graph. A node is a stage before its level and chunk shape are chosen.

`Node.stage` chooses them for a read. A `StageBuilder` then has the node build its `Stage`, for
which the node asks the builder for the stages of its inputs, and so on back to the sources.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial

from chunkplan._devices import Padding
from chunkplan._digest import digest
from chunkplan._errors import InputError
from chunkplan._graph import geometry
from chunkplan._graph.geometry import MAX_INPUT_CHUNKS, ceiling_bytes, check_volume
from chunkplan._graph.op import Detail, Op
from chunkplan._graph.source import SOURCE_NAME, Source, Version, levels_of, source_stage
from chunkplan._graph.stage import POOLED_PREFIX, Resources, Stage
from chunkplan._grid import ArrayInfo, Shape
from chunkplan._grid.box import at
from chunkplan._grid.info import unchecked_replace, value_range
from chunkplan._wording import count_text, size_text

# A storage chunk past either limit is held in parts.
_MAX_SOURCE_CHUNK_BYTES = 64 * 2**20
_MAX_SOURCE_CHUNK_SHARE = 1 / 8
_MAX_BLOCK_SHARE = 0.9
PASS_PREFIX = "pass:"
"""It starts the name of a stage that goes over the volume for a summary."""
OBJECTS_PREFIX = "objects:"
"""It starts the name of a stage that tells, for a filter, which object each voxel is in."""
PROVISIONAL_PREFIX = "provisional:"
"""It starts the name of a stage that stands in on screen for one that awaits a pass."""


class Node(ABC):
    """An image in a pipeline's graph, with all its levels: a source, or the result of ops."""

    name: str
    lineage: str
    """A key that is equal only for nodes with equal results."""
    inputs: tuple[Node, ...] = ()
    """The nodes that it reads. The first is the one that the op is applied to."""
    ops: tuple[Op, ...] = ()
    """Those of a pipeline's ops that it stands for. A node that only helps another has none."""
    num_levels: int

    def __init__(self) -> None:
        self._stages: dict[tuple[int, Shape, Resources, Hashable], Stage] = {}
        self._details: dict[int, Detail | None] = {0: Detail.FULL}

    @abstractmethod
    def info(self, level: int) -> ArrayInfo:
        """Describe the result of running the node's ops at a level."""

    @abstractmethod
    def build(self, level: int, tile: Shape, builder: StageBuilder) -> Stage:
        """Make the stage for `stage`, with inputs that come from `builder`."""

    def detail(self, level: int) -> Detail | None:
        """Return the detail of the result at a level; None if an op up to here cannot run there."""
        if level not in self._details:
            self._details[level] = self._detail(level)
        return self._details[level]

    def _detail(self, level: int) -> Detail | None:
        return self.inputs[0].detail(level)

    def true_level(self, level: int) -> int:
        """Return the level at which the node's ops run to give this one.

        All that follows an op runs at that op's level too, and only the end is pooled. So the
        result does not depend on how the ops are cut into stages.
        """
        return next(each for each in range(level, -1, -1) if self.detail(each) is not None)

    def result_info(self, level: int) -> ArrayInfo:
        """Describe a level as it is read, which differs from `info` if it has to be pooled."""
        return self.info(level)

    def stage(
        self, level: int, tile: Shape, resources: Resources, builder: StageBuilder | None = None
    ) -> Stage:
        """Return the node's stage, which is built once. `tile` is the chunk shape to prefer."""
        key = (level, tile, resources, builder and builder.variant)
        if key not in self._stages:
            self._stages[key] = (builder or StageBuilder(resources)).stage(self, level, tile)
        return self._stages[key]

    @property
    def coarsest_asked(self) -> int:
        """The coarsest level that `stage` has been asked for."""
        return max((level for level, *_ in list(self._stages)), default=0)

    def root_at(self, level: int) -> tuple[SourceNode, int]:
        """Return the first source, and the level of it that this level is made from."""
        return self.inputs[0].root_at(level)

    @property
    def upstream(self) -> tuple[Node, ...]:
        """This node and all that feed it, each once and after its inputs."""
        return (*self._ancestors, self)

    @cached_property
    def _ancestors(self) -> tuple[Node, ...]:
        return tuple({n.lineage: n for each in self.inputs for n in each.upstream}.values())

    @property
    def ended(self) -> Version | None:
        """The version of a source that it reads, if that has proved to have changed."""
        versions = (each.source.version for each in self.upstream if isinstance(each, SourceNode))
        return next((each for each in versions if each and each.ending), None)

    @cached_property
    def depth(self) -> int:
        """The most stages in a row that lead from a source to this one."""
        return max((1 + each.depth for each in self.inputs), default=0)

    @cached_property
    def names(self) -> dict[str, str]:
        """The name in plans and statistics of each node up to this one, by its lineage."""
        names: dict[str, str] = {}
        for node in self.upstream:
            name = node.name
            repeat = 1
            while name in names.values():
                repeat += 1
                name = f"{node.name} ({repeat})"
            names[node.lineage] = name
        return names

    @cached_property
    def side_names(self) -> dict[str, str]:
        """The names of those nodes' other stages, such as their passes, by their lineage."""
        sides = (
            (objects_lineage, OBJECTS_PREFIX),
            (provisional_lineage, PROVISIONAL_PREFIX),
            (pass_lineage, PASS_PREFIX),
            (pooled_lineage, POOLED_PREFIX),
        )
        return {
            lineage(key): prefix + name
            for lineage, prefix in sides
            for key, name in self.names.items()
        }


@dataclass(frozen=True)
class Settings:
    """What a pipeline says of all its stages."""

    chunks: Mapping[str, int] | None
    """The side of a chunk by the axis's letter, if the user has fixed that."""
    padding: Padding
    fuses: bool
    others: Mapping[int, Mapping[str, Node]] = field(default_factory=dict)
    """The fields that are pipelines, by the id of their op and their name."""

    def others_of(self, op: Op) -> Mapping[str, Node]:
        return self.others.get(id(op), {})

    def chunks_for(self, info: ArrayInfo) -> Shape | None:
        if self.chunks is None:
            return None
        return tuple(map(min, (self.chunks.get(letter, 1) for letter in info.axes), info.shape))


class StageBuilder:
    """A `StageBuilder` makes the stages of one read, one for each node and level."""

    variant: Hashable = None
    """What tells its stages from the exact ones, if it builds others."""

    def __init__(self, resources: Resources) -> None:
        self.resources = resources
        self._built: dict[tuple[str, int], Stage] = {}

    def stage(self, node: Node, level: int, tile: Shape) -> Stage:
        if (node.lineage, level) not in self._built:
            stage = self.build(node, level, tile)
            _check_inputs(stage, self.resources.budget_bytes)
            self._built[node.lineage, level] = stage
        return self._built[node.lineage, level]

    def build(self, node: Node, level: int, tile: Shape) -> Stage:
        return node.build(level, tile, self)

    def for_sample(self) -> StageBuilder:
        """Return a builder for the input of a sample, which has stages of its own."""
        return StageBuilder(self.resources)

    def fitted(self, node: Node, stage: Stage, needs_bytes: Callable[[Stage], int]) -> Stage:
        """Return a source's stage in smaller chunks, if those of one block would not fit whole."""
        limit = int(self.resources.budget_bytes * _MAX_BLOCK_SHARE)
        if not isinstance(node, SourceNode) or needs_bytes(stage) <= limit:
            return stage
        level = stage.level
        held_in = partial(node.held_in, level, self.resources)
        chunks = geometry.shrunk(stage.grid.chunks, lambda each: needs_bytes(held_in(each)), limit)
        if needs_bytes(parts := held_in(chunks)) > limit:
            return stage
        self._built[node.lineage, level] = parts
        return parts


def _check_inputs(stage: Stage, budget_bytes: int) -> None:
    """Refuse a stage if one chunk's inputs, which are all held at once, would be too much."""
    # A chunk in the middle has its whole halo.
    sides = zip(stage.grid.shape, stage.grid.chunks, strict=True)
    middle = tuple((length - 1) // side // 2 for length, side in sides)
    for source, span in stage.needs(at(middle)):
        if (size := source.span_bytes(span)) > ceiling_bytes(budget_bytes):
            why = f"they take {size_text(size)}, more than the memory budget"
        elif span.size > MAX_INPUT_CHUNKS:
            why = f"the limit is {MAX_INPUT_CHUNKS:,}"
        else:
            continue
        raise InputError(
            f"one chunk of {stage.name}, of {stage.grid.chunks} voxels, is made from "
            f"{count_text(span.size, 'chunk')} of {source.name}, of {source.grid.chunks}, and "
            f"{why}; use other chunks, or a smaller halo or overlap"
        )


class SourceNode(Node):
    """The node of a source, with its stored levels and then subsampled ones."""

    name = SOURCE_NAME

    def __init__(self, source: Source) -> None:
        super().__init__()
        check_volume(source.info(0).shape)
        self.source = source
        self._levels = levels_of(source)
        self.lineage = source.token
        self.num_levels = len(self._levels)
        black_to_white = value_range(source.info(0))
        self._infos = [
            unchecked_replace(
                each.info, source_channels=source.channels, tracked_range=black_to_white
            )
            for each in self._levels
        ]

    def info(self, level: int) -> ArrayInfo:
        return self._infos[level]

    def _detail(self, level: int) -> Detail:
        own = self._levels[level]
        if not own.stored or own.info.kind != "image":
            return Detail.SAMPLED
        return Detail.AVERAGED if own.stored == level else Detail.ROUGH

    def root_at(self, level: int) -> tuple[SourceNode, int]:
        return self, level

    def held_in(self, level: int, resources: Resources, chunks: Shape) -> Stage:
        """Return the stage that holds a level in these chunks."""
        return source_stage(self.source, level, self._levels[level], chunks, resources)

    def chunks_at(self, level: int, resources: Resources) -> Shape:
        """Return the storage's chunks at a level, or parts of them if they are very large."""
        info = self.info(level)
        limit = min(_MAX_SOURCE_CHUNK_BYTES, resources.budget_bytes * _MAX_SOURCE_CHUNK_SHARE)
        return geometry.shrunk(
            tuple(map(min, info.chunks, info.shape)),
            lambda chunks: math.prod(chunks) * info.dtype.itemsize,
            int(limit),
        )

    def build(self, level: int, tile: Shape, builder: StageBuilder) -> Stage:
        return self.held_in(level, builder.resources, self.chunks_at(level, builder.resources))


def pooled_lineage(lineage: str) -> str:
    return digest(lineage, "pyramid")


def pass_lineage(lineage: str) -> str:
    return digest(lineage, "pass")


def objects_lineage(lineage: str) -> str:
    return digest(lineage, "objects")


def provisional_lineage(lineage: str) -> str:
    return digest(lineage, "provisional")
