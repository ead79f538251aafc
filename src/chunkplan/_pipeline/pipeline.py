"""The public `Pipeline`, and how it goes on when one of its sources has changed."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, get_args

from numpy.typing import NDArray

from chunkplan._devices import Padding
from chunkplan._errors import Changed, ChunkError, InputError
from chunkplan._graph.op import Op
from chunkplan._graph.plan import Explanation, Plan, explain
from chunkplan._graph.source import Selection, Source, checked_level, source_checks
from chunkplan._grid import BoxLike, as_box
from chunkplan._pipeline.backend import Request, StageStats
from chunkplan._pipeline.binding import BasePipeline, Bound, Builder, Derived, Inputs
from chunkplan._pipeline.engine import Engine, default_engine
from chunkplan._pipeline.open import Reopener, Result, Warped, renewed
from chunkplan._pipeline.open import open as open_source
from chunkplan._pipeline.reducer import Reducer, found_ops
from chunkplan._pipeline.spec import WARPED, Image
from chunkplan._public import Public

if TYPE_CHECKING:
    import dask.array

_T = TypeVar("_T")


class Pipeline(BasePipeline, Public):
    """Ops applied lazily to a source. To edit one, make another.

    It changes only when a name that it reads, as ``dataset://name``, is given to another pipeline,
    or when a value that the code of one of its ops reads does. Each read looks at those again.

    Parameters
    ----------
    src : Source, Pipeline or anything that `open` takes
    ops : sequence of Op, default ()
    chunks : int or tuple of int, optional
        The chunk shape of the ops' stages, in voxels. By default it follows each request.
    padding : {"edge", "zero"}, default "edge"
        What each op sees beyond the volume's borders.
    name : str, optional
        Other pipelines of the engine can read it as ``dataset://name``. It replaces any earlier
        one of that name, and names the layer that `show` adds.
    engine : Engine, optional
        By default the engine of `src` if that is a pipeline, else one that is shared.
    """

    __all__ = (
        "engine",
        "explain",
        "found_ops",
        "info",
        "load",
        "name",
        "num_levels",
        "ops",
        "plan",
        "read",
        "reduce",
        "request",
        "save",
        "source",
        "stats",
        "to_dask",
    )

    _engine: Engine
    _successor: tuple[Bound, Pipeline] | None
    """The pipeline that reads in its place since a source changed, and for which binding."""

    def __init__(
        self,
        src: Any,
        ops: Iterable[Op] = (),
        chunks: int | Sequence[int] | None = None,
        padding: Padding = "edge",
        name: str | None = None,
        engine: Engine | None = None,
    ) -> None:
        if padding not in get_args(Padding):
            raise InputError(f"padding must be 'edge' or 'zero', not {padding!r}")
        if isinstance(ops, Op | str) or not isinstance(ops, Iterable):
            raise InputError(f"ops must be a list of ops, not {ops!r}")
        if engine is not None and not isinstance(engine, Engine):
            raise InputError(f"engine must be an Engine, not {engine!r}")
        if name is not None and not isinstance(name, str):
            raise InputError(f"name must be text, not {name!r}")
        engine = engine or (src.engine if isinstance(src, Pipeline) else default_engine())
        super().__init__(src, ops, Inputs(engine, open_source), chunks, padding, name)
        if name:
            engine.datasets.publish(name, self)

    @property
    def engine(self) -> Engine:
        """The engine that computes and holds its chunks."""
        return self._engine

    def plan(self, level: int = 0, box: BoxLike = None) -> Plan:
        """Return what `read` would take, stage by stage. It reads and computes nothing."""
        frozen = self.fresh().current()
        stage, region = frozen.stage_for(level, box)
        return self._engine.backend.plan(stage, region, frozen.node.names)

    def request(self, level: int = 0, box: BoxLike = None) -> Request:
        """Start a `read`, and return at once. The request has `result`, `done` and `cancel`."""
        return self._on_one_version(lambda now: now.start_read(level, box, asks_servers=True))

    def read(self, level: int = 0, box: BoxLike = None) -> NDArray[Any]:
        """Compute a box of the result, and wait for it.

        Parameters
        ----------
        level : int, default 0
            0 is full resolution.
        box : slices or Box, optional
            In voxels of the level; by default all of it. An int keeps its axis, and nothing may
            lie outside the volume.

        Returns
        -------
        numpy.ndarray
            Of the box's shape. It is the caller's own, and outside the engine's budget.

        Raises
        ------
        ChunkplanError
            If a chunk fails. The others are finished first, so another try computes only that.
        """
        return self._on_one_version(
            lambda now: now.start_read(level, box, asks_servers=True).wait()
        )

    def reduce(
        self,
        level: int = 0,
        box: BoxLike = None,
        reduction: str = "sum",
        *,
        bins: int | None = None,
        range: tuple[float, float] | None = None,  # noqa: A002
    ) -> Any:
        """Reduce `box` to a number or a histogram, in bounded memory.

        Sums are exact and rounded once, as by `math.fsum`, so no chunking, order or device changes
        them. NaN acts as in NumPy. The reduction is fused onto the last ops unless their result is
        held already, and fused calls are not in `stats`.

        Parameters
        ----------
        level, box
            As for `read`.
        reduction : {"sum", "min", "max", "mean", "count_nonzero", "histogram"}, default "sum"
        bins : int, default 256
        range : (float, float), optional
            For a histogram, as in `numpy.histogram`. By default a first pass finds that of the
            finite voxels.

        Returns
        -------
        int, float or (counts, edges)
        """

        def reduced(now: Pipeline) -> Any:
            for check in source_checks(*now.stage_for(level, box), asks_servers=True):
                check()
            return now.reducer(level, box).named(reduction, bins, range)

        return self._on_one_version(reduced)

    def found_ops(self) -> tuple[Op, ...]:
        """Return `ops`, with the numbers found in the data in place of "otsu" and percentiles.

        It takes the samples now, unless a read has. Several channels give a dict.
        """
        return self._on_one_version(found_ops)

    def explain(self, level: int = 0) -> Explanation:
        """Return the dispatches that the ops run as, and why each starts. It compiles nothing."""
        device = self._engine.backend.resources.device.so_far
        return explain(self.node, checked_level(level, self.num_levels), device)

    def to_dask(self, level: int = 0) -> dask.array.Array:
        """Return a level as a dask array. Slicing it is free, and computing a slice is one read."""
        from chunkplan._pipeline.dask_array import batch_blocks, lazy_array

        frozen = self.fresh().current()
        level = checked_level(level, frozen.num_levels)
        return lazy_array(frozen, level, batch_blocks(frozen, level), frozen.info(level).dtype)

    def stats(self) -> dict[str, StageStats]:
        """Return batch statistics by stage name, first to output."""
        node = self.node
        own = self._engine.backend.stage_stats(node.names)
        others = self._engine.backend.stage_stats(node.side_names)
        return own | {name: stats for name, stats in others.items() if stats.blocks}

    def save(self, path: str | os.PathLike[str], *, with_source: bool = True) -> None:
        """Write it as a YAML recipe. If that fails, an earlier file of that name is left whole.

        Parameters
        ----------
        path : str or path
            Files near it are named by relative paths, so their folder can be moved.
        with_source : bool, default True
            With False, `source` is left out, to be given to `load`.

        Raises
        ------
        ChunkplanError
            If an op is not installed by name, an image is only in memory or a URL may be secret.
        """
        from chunkplan._pipeline import recipe

        recipe.save(path, self, with_source=with_source)

    @staticmethod
    def load(
        path: str | os.PathLike[str], engine: Engine | None = None, *, source: Any = None
    ) -> Pipeline:
        """Read a recipe. It is data: no code is run from it.

        Parameters
        ----------
        path : str or path
        engine : Engine, optional
            By default the engine of `source` if that is a pipeline, else one that is shared.
        source : Source, Pipeline or anything that `open` takes, optional
            It takes the place of the file that the recipe's source is from, wherever that is
            read. The choice of channel and the ops stay.
        """
        from chunkplan._pipeline import recipe

        return recipe.read(path, Pipeline).pipeline(engine, source)

    # The members below are for the rest of this package.

    def set_up(self, src: Any, ops: Iterable[Op], inputs: Inputs) -> None:
        self._successor = None
        super().set_up(src, ops, inputs)

    def current(self) -> Pipeline:
        """Return this frozen pipeline, or a reopened one if a source has proved to have changed."""
        if (ended := self.node.ended) is None:
            return self
        bound, successor = self._successor or (None, self)
        if bound is not self.bound or successor.node.ended is not None:
            successor = reopened(self)
            self._successor = (self.bound, successor)
        old = self.info()
        new = successor.info()
        if (old.shape, old.dtype, old.axes) != (new.shape, new.dtype, new.axes):
            raise Changed(ended.ending)
        return successor.fresh()

    def reducer(self, level: int, box: BoxLike) -> Reducer:
        frozen = self.fresh()
        level = checked_level(level, frozen.num_levels)
        return Reducer(frozen, level, as_box(box, frozen.info(level).shape))

    def on_source(self, root: Source) -> Pipeline:
        """Return the same ops over another first source."""
        source = self._source
        if isinstance(source, Warped):
            source = Pipeline(source.image, [source.warp], engine=self._engine).named(WARPED)
        elif isinstance(source, Derived):
            meant = source.in_engine(self._engine)
            source = self._engine.datasets[meant] if isinstance(meant, str) else meant
        return self.with_ops(
            self._ops, source.on_source(root) if isinstance(source, Pipeline) else root
        )

    def _on_one_version(self, read: Callable[[Pipeline], _T]) -> _T:
        """Run `read`. If a source proves to have changed, run it again with no old chunk."""
        now = self.fresh().current()
        try:
            return read(now)
        except ChunkError:
            if now.node.ended is None:
                raise
        return read(self.fresh().current())


def reopened(pipeline: Pipeline) -> Pipeline:
    """Return the pipeline with every source opened anew, so that no held chunk is used.

    It keeps its engine, its ops and what its names mean now.
    """
    return reopened_together([pipeline])[0]


def reopened_together(pipelines: Sequence[Pipeline]) -> list[Pipeline]:
    """Reopen pipelines on the engine of the first. Sources that shared their chunks still do."""
    builder = _Reopening(pipelines[0].engine)
    return [builder.pipeline(each.spec) for each in pipelines]


class _Reopening(Builder[Pipeline]):
    def __init__(self, engine: Engine) -> None:
        super().__init__(Pipeline, engine)
        self._tokens: dict[str, str] = {}

    def _new(self, image: Image) -> Source | Pipeline:
        if not isinstance(image, Source):
            return super()._new(image)
        if isinstance(image, Derived):
            return Result(self.pipeline(image.reader.spec), image.name, image.channels)
        source = self._opened(image)
        source.token = self._tokens.setdefault(image.token, source.token)
        return source

    def _opened(self, image: Source) -> Source:
        if (target := image.origin and image.origin.target) is None:
            return renewed(image)
        if isinstance(target, Selection):
            whole = self.image(target.source)
            assert isinstance(whole, Source)
            target = target._replace(source=whole)
        return Reopener.of(image).open(target)
