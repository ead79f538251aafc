"""Tell whether a pipeline is the one that an export was begun with."""

from __future__ import annotations

import contextlib
import enum
import functools
import hashlib
import itertools
import json
import os
import re
import stat
import sys
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from importlib import metadata
from itertools import islice
from pathlib import Path, PurePath
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from chunkplan import ops
from chunkplan._digest import array_summary
from chunkplan._export.options import LITTER
from chunkplan._formats.arrays import ArraySource, backing_of
from chunkplan._formats.place import scheme_of
from chunkplan._formats.server import lasting_parameters
from chunkplan._formats.stored import StoredSource
from chunkplan._formats.synthetic import CellsSource
from chunkplan._graph.keys import (
    attributes_of,
    content_of,
    is_built_in,
    is_installed,
    members_of,
    outside_of,
    package_of,
)
from chunkplan._graph.node import Node, SourceNode
from chunkplan._graph.op import Op
from chunkplan._graph.op_node import BlocksNode, OpNode
from chunkplan._graph.source import Files, Selection, Source
from chunkplan._graph.warp import WarpNode
from chunkplan._grid import ArrayInfo
from chunkplan._pipeline.open import Derived
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._pipeline.window import Window
from chunkplan._secrets import redacted
from chunkplan.ops import Model

# --- Values as JSON that is the same in every process, and its hash.
#
# Unfinished exports keep these hashes, so no spelling here may change.

Form: TypeAlias = Any
"""Whatever JSON can hold."""
Check: TypeAlias = Callable[[], None]
"""Raises if the work is no longer wanted."""


class NotPlain(Exception):
    """A value is more than data."""


def hashed(form: Form) -> str:
    return hashlib.sha256(_text(form).encode()).hexdigest()


def unordered(forms: Iterable[Form]) -> list[Form]:
    return sorted(forms, key=_text)


def _text(form: Form) -> str:
    return json.dumps(form, sort_keys=True, separators=(",", ":"))


def name_of(thing: Any) -> str:
    """Of a class or a function. Libraries move things between their private modules."""
    package = str(getattr(thing, "__module__", None) or "").partition(".")[0]
    name = getattr(thing, "__name__", type(thing).__name__)
    return f"{package}.{name}".lstrip(".")


def scalar(value: object) -> Form:
    if isinstance(value, enum.Enum):
        return {"enum": value.name}
    if isinstance(value, np.generic) and value.dtype.kind in "biufcSU":
        value = value.item()
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, int):
        return int(value) if abs(value) < 2**64 else {"int": hex(value)}
    if isinstance(value, float):
        return {"float": value.hex()}
    if isinstance(value, complex):
        return {"complex": [value.real.hex(), value.imag.hex()]}
    if isinstance(value, bytes):
        return {"bytes": hashlib.sha256(value).hexdigest()}
    if isinstance(value, PurePath):
        return {"path": str(real_path(value))}
    if isinstance(value, np.dtype):
        return {"dtype": value.name}
    if isinstance(value, range | slice):
        return {type(value).__name__: list(map(scalar, (value.start, value.stop, value.step)))}
    if value is ...:
        return {"ellipsis": True}
    raise NotPlain


def real_path(path: str | PurePath) -> Path:
    """Whether or not there is, or could be, such a file."""
    try:
        return Path(path).expanduser().resolve()
    except (OSError, RuntimeError, ValueError):
        return Path(path).absolute()


def array_form(array: NDArray[Any], check: Check = lambda: None) -> Form:
    """By its content, however that lies in memory."""
    if array.dtype.hasobject:
        raise NotPlain
    return {"array": array_summary(array, check)}


# --- Find the images that a dask graph, a wrapper or an op holds.

_MAX_OBJECTS = 200_000
_LEAVES = (str, bytes, int, float, slice, type(None), type, ModuleType, np.generic, np.dtype)
# Other libraries' objects lead to all that a process has, such as every layer of a viewer.
_WRAPPING_PACKAGES = ("dask", "xarray", "types")


class Reached(NamedTuple):
    images: list[Any]
    """Pipelines, their windows, sources, and arrays that have a `Backing`."""
    is_complete: bool


def reached_from(root: object) -> Reached:
    """Nearest first, so a graph's stored arrays are found even if it is too large to search."""
    images = []
    waiting = deque([root])
    seen = {id(root): root}
    while waiting:
        value = waiting.popleft()
        is_ours = isinstance(value, Pipeline | Source | Window)
        if is_ours or (hasattr(type(value), "shape") and backing_of(value)):
            images.append(value)
            continue
        with contextlib.suppress(Exception):  # A user's object can raise anything.
            for each in islice(_inside(value), max(_MAX_OBJECTS - len(seen), 0)):
                if not isinstance(each, _LEAVES) and id(each) not in seen:
                    seen[id(each)] = each
                    waiting.append(each)
    return Reached(images, len(seen) < _MAX_OBJECTS)


def _inside(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, FunctionType):
        return outside_of(value).values()
    if type(value).__module__ == "chunkplan._pipeline.dask_array":
        return attributes_of(value).values()
    if isinstance(value, Op):
        own = (cls for cls in type(value).__mro__ if cls not in Op.__mro__)
        members = (each for cls in own for each in members_of(cls).values())
        return [*attributes_of(value).values(), *members]
    is_array = hasattr(type(value), "__getitem__") and hasattr(type(value), "shape")
    if is_array or package_of(type(value)) in _WRAPPING_PACKAGES or not is_installed(type(value)):
        return attributes_of(value).values()
    return ()


# --- The names, sizes and times of the files that a source reads.

# Besides litter, what editors and writers keep. It is no part of a source, but is never deleted.
_IGNORED = re.compile(rf"{LITTER}|\.ipynb_checkpoints|\.nfs[0-9a-f]+|.*\.__lock|.*\.partial")
_ENTRIES_PER_CHECK = 256


def paths_in(files: Files) -> list[Path]:
    """As they were named, in an order that is the same in every process."""
    linked: set[Path] = set()
    # A file that has gone, or is broken, shows in its stamp and fails when it is read.
    with contextlib.suppress(Exception):
        linked = set(map(real_path, files.linked() if files.linked else ()))
    return [*files.paths, *sorted(linked and linked - set(map(real_path, files.paths)))]


class _Stamp(NamedTuple):
    form: Form
    changed_ns: int


class FilePrinter:
    def __init__(self, check: Check) -> None:
        self._check = check
        self._stamps: dict[Path, _Stamp] = {}
        self.is_stale = False
        self.as_version_1 = False
        """Whether a consolidated `zarr.json` counts by its size and time, as other files do."""

    def form(self, files: Files, opened_ns: int = 0) -> Form:
        paths = paths_in(files)
        stamps = [self._stamp(real_path(path)) for path in paths]
        changes = [_replaced_ns(files, paths), *(each.changed_ns for each in stamps)]
        self.is_stale |= 0 < opened_ns < max(changes)
        return [hashed([each.form for each in stamps]), files.part]

    def _stamp(self, path: Path) -> _Stamp:
        if path not in self._stamps:
            self._check()
            walk = _Walk(self._check)
            walk.add([path], "")
            if not path.exists():
                with contextlib.suppress(OSError):
                    walk.changed_ns = _changed_ns(path.parent.stat())
            content = None if self.as_version_1 else _consolidated_form(path)
            form = [str(path), content or f"{walk.total:x}"]
            self._stamps[path] = _Stamp(form, walk.changed_ns)
        return self._stamps[path]


def _consolidated_form(path: Path) -> str | None:
    """A group that lists its members is written again when it gains labels, and is no other."""
    if path.name != "zarr.json":
        return None
    with contextlib.suppress(OSError, ValueError):
        content = json.loads(path.read_bytes())
        if isinstance(content, dict) and content.pop("consolidated_metadata", None):
            return hashed(json.dumps(content, sort_keys=True))
    return None


class _Walk:
    """Sums a hash per file, which needs neither an order nor a list of them.

    Its loop over files is the only work in Python that an export does for each stored chunk.
    """

    def __init__(self, check: Check) -> None:
        self._check = check
        self._inside: set[str] = set()
        """The real paths of the folders that are being listed."""
        self.total = 0
        self.changed_ns = 0

    def add(self, entries: Iterable[Path | os.DirEntry[str]], folder: str) -> None:
        """`folder` is how their names start; the first path has none."""
        lines = []
        times = [0]
        for entry in entries:
            name = folder and folder + entry.name
            try:
                status = entry.stat()
            except OSError:
                lines.append(f"{name}\0missing")
                continue
            if stat.S_ISDIR(status.st_mode):
                self._add_folder(os.fspath(entry), name, status, is_link=entry.is_symlink())
            else:
                lines.append(f"{name}\0{status.st_size} {status.st_mtime_ns}")
                times += status.st_mtime_ns, status.st_ctime_ns
        self._count_in(lines)
        self.changed_ns = max(self.changed_ns, _latest_ns(times))

    def _add_folder(self, path: str, name: str, status: os.stat_result, *, is_link: bool) -> None:
        if is_link:
            path = str(real_path(Path(path)))
            # A link upwards would go in circles, or take in all that lies beside the store.
            if any(Path(each).is_relative_to(path) for each in self._inside):
                return
        self._inside.add(path)
        littered_ns = 0
        try:
            listing = os.scandir(path)
        except OSError:
            self._count_in([f"{name}\0unreadable"])
        else:
            with listing:
                while entries := list(itertools.islice(listing, _ENTRIES_PER_CHECK)):
                    self._check()
                    # Most names are a chunk's number, which is quicker to tell.
                    litter = [
                        e for e in entries if not e.name.isdigit() and _IGNORED.fullmatch(e.name)
                    ]
                    self.add([e for e in entries if e not in litter], f"{name}/")
                    for entry in litter:
                        with contextlib.suppress(OSError):
                            littered_ns = max(littered_ns, _changed_ns(entry.stat()))
        self._inside.remove(path)
        # Only the folder's time shows that a chunk was deleted.
        if littered_ns < (changed_ns := _changed_ns(status)):
            self.changed_ns = max(self.changed_ns, changed_ns)

    def _count_in(self, lines: list[str]) -> None:
        encoding = sys.getfilesystemencoding()
        errors = sys.getfilesystemencodeerrors()
        digests = [hashlib.sha256(line.encode(encoding, errors)).digest() for line in lines]
        self.total = sum(map(int.from_bytes, digests), self.total) % 2**256


def _changed_ns(status: os.stat_result) -> int:
    """A copy may keep an old mtime."""
    return _latest_ns([0, status.st_mtime_ns, status.st_ctime_ns])


def _latest_ns(times: list[int]) -> int:
    """One in the future would make every opening stale."""
    return max(filter(time.time_ns().__ge__, times))


def _replaced_ns(files: Files, paths: list[Path]) -> int:
    """When a link on the way last changed, or another store was moved into this one's place."""
    latest = 0
    for path in {*paths, *files.around, *(each for p in files.paths for each in p.parents)}:
        with contextlib.suppress(OSError):
            status = path.lstat()
            is_moved = path in files.around and status.st_ctime_ns != status.st_mtime_ns
            if is_moved or stat.S_ISLNK(status.st_mode):
                latest = max(latest, _changed_ns(status))
    return latest


# --- A built-in op as its name and parameters, spelled as unfinished exports keep them.

# The checksum stands for the file wherever that lies, and a batch changes no result.
_IDLE_MODEL_FIELDS = ("path", "batch")


def built_in_form(op: Op, inputs: Collection[str]) -> Form:
    """Without the fields `inputs`. It has no entry for whatever is as usual."""
    idle = (*inputs, *_IDLE_MODEL_FIELDS) if isinstance(op, ops.Model) else inputs
    parameters = {}
    for name, field in type(op).model_fields.items():
        if name not in idle:
            # A later release may add a field, whose default then does what was done before.
            form = _value(getattr(op, name))
            if field.is_required() or form != _value(field.get_default(call_default_factory=True)):
                parameters[name] = form
    entries = {"name": op.name, "parameters": parameters, "token": _value(op.cache_token())}
    return {key: value for key, value in entries.items() if value not in (None, {})}


def _value(value: Any) -> Form:
    with contextlib.suppress(NotPlain):
        # To a built-in op, 2.0 is 2.
        return scalar(int(value) if isinstance(value, float) and value.is_integer() else value)
    if isinstance(value, np.ndarray):
        return array_form(value)
    if isinstance(value, dict):
        return {"dict": unordered(map(_value, value.items()))}
    return list(map(_value, value))


# --- What a source's voxels are, and how it describes them.

# How dask names a task that it has not hashed.
_RANDOM_NAME = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{12}4[0-9a-f]{19}")


def description_form(source: Source) -> Form:
    """Without its chunks, which change no voxel."""
    return list(map(_level_form, source.infos))


def _level_form(info: ArrayInfo) -> Form:
    return {
        "axes": "".join(info.axes),
        "shape": info.shape,
        "dtype": info.dtype.name,
        # A recipe's coarser levels are reckoned anew from its finest, with other rounding.
        "voxel_size": [f"{each:.12g}" for each in info.voxel_size],
        "offset": [f"{each + 0.0:.12g}" for each in info.offset],
        "units": info.units,
        "kind": info.kind,
    }


class SourcePrinter:
    def __init__(self, image_form: Callable[[Pipeline | Source], Form], check: Check) -> None:
        self._image_form = image_form
        self._check = check
        self.arrays: dict[int, tuple[object, Form, bool]] = {}
        """By id: the array, so that the id stays its own, its form, and whether that is sure."""
        self.files = FilePrinter(check)
        self.unchecked: dict[str, None] = {}
        self.may_be_edited = False
        self.left_out: list[Any] = []
        """What may tell voxels apart, but may also differ between processes."""

    def form(self, source: Source) -> Form:
        if isinstance(source, CellsSource):
            return {"cells": [source.info().shape, source.seed]}
        form: dict[str, Form] = {}
        is_sure = isinstance(source, StoredSource | ArraySource) and not source.is_remote
        if source.files.paths:
            form["files"] = self.files.form(source.files, source.opened_ns)
        target = source.origin and source.origin.target
        if isinstance(target, str) and scheme_of(target):
            form["url"] = _without_secrets(target)
            query = target.partition("#")[0].partition("?")[2]
            if source.is_remote and (chosen := lasting_parameters(query)):
                form["query"] = hashed(chosen)
        if isinstance(source, ArraySource):
            levels = [self._array(each, source.opened_ns) for each in source.arrays]
            form["arrays"] = [each for each, _ in levels]
            is_sure = all(each for _, each in levels)
            self.may_be_edited = self.may_be_edited or source.may_be_edited()
        elif not is_sure:
            shapes = [[each.shape, each.dtype.name] for each in source.infos]
            form["stored"] = [shapes, source.storage]
        if not is_sure:
            self.unchecked[redacted(source.name)] = None
        return form

    def _array(self, array: Any, opened_ns: int) -> tuple[Form, bool]:
        """Its form, and whether other voxels would surely give another."""
        if (backing := backing_of(array)) is not None:
            form = {"files": self.files.form(backing.files, opened_ns)}
            return form, backing.is_sure
        if name_of(type(array)) == "chunkplan.LazyArray" and array.is_unchanged:
            array = array.window
        if isinstance(array, Window):
            picks = list(map(scalar, array.picks))
            return {"window": [self._image_form(array.pipeline), array.level, picks]}, True
        if isinstance(array, Pipeline | Source):
            return {"image": self._image_form(array)}, True
        if id(array) not in self.arrays:
            self.arrays[id(array)] = (array, *self._unbacked(array, opened_ns))
        return self.arrays[id(array)][1:]

    def _unbacked(self, array: Any, opened_ns: int) -> tuple[Form, bool]:
        if isinstance(array, np.ndarray):
            return array_form(array, self._check), True
        dtype = np.dtype(getattr(array.dtype, "numpy_dtype", array.dtype))
        form = {"type": name_of(type(array)), "shape": list(map(int, array.shape))}
        form["dtype"] = dtype.name
        is_dask = hasattr(array, "__dask_layers__") and array.__dask_graph__() is not None
        if not is_dask and form["type"] != "xarray.Variable":
            return form, False
        images, is_complete = reached_from(array)
        if is_dask and len(images) == 1 and _only_wraps(array, images[0]):
            return self._array(images[0], opened_ns)
        held = [self._array(each, opened_ns)[0] for each in images]
        if is_complete:
            form["holds"] = unordered(held)
        if is_dask and images and _has_lasting_name(array, images):
            form["name"] = array.name
        elif is_dask:
            self.left_out.append(array.name)
        # Its tasks may read, or do, anything else.
        return form, False


def _without_secrets(url: str) -> str:
    """A password or a signature is renewed while the voxels stay."""
    return re.sub(r"(?<=://)[^/]*@", "", re.split("[?#]", url)[0]).rstrip("/")


def _only_wraps(array: Any, image: Any) -> bool:
    """As `dask.array.from_array` and `from_zarr` do, with their own way of slicing it."""
    layers = array.__dask_graph__().layers
    if set(layers) != {array.name, f"original-{array.name}"} or array.shape != image.shape:
        return False
    task = getattr(layers[array.name], "task", None)
    return name_of(getattr(task, "func", None)).startswith("dask.")


def _has_lasting_name(array: Any, images: list[Any]) -> bool:
    """Whether the same steps would give it the same name in another process."""
    from dask.tokenize import tokenize

    if any(isinstance(each, Pipeline | Source | Window) for each in images):
        return False
    if any(_RANDOM_NAME.search(str(name)) for name in array.__dask_graph__().layers):
        return False
    try:
        tokenize(
            [each for each in images if not isinstance(each, np.ndarray)], ensure_deterministic=True
        )
    except Exception:  # Each library has its own way of refusing to be pickled.
        return False
    return True


# --- Tell whether a pipeline is the one that an unfinished export was begun with.

# Under another, the same code of the user's has another hash.
_SCHEME = f"2/{sys.implementation.cache_tag}/"


@dataclass(frozen=True)
class Fingerprint:
    """Its hashes are the same in every process, and the first two in every release."""

    recipe: str
    """If it differs, this is surely another computation."""
    sources: str
    """If it differs, these are surely other voxels or files, or they have changed."""
    surroundings: str
    """If it differs, this may be another computation."""
    unchecked: tuple[str, ...]
    """The names of the sources whose voxels could change with no trace in `sources`."""
    is_stale: bool
    """A file or an array may have changed since it was opened, and so from its held chunks."""
    has_own_ops: bool

    def comparable(self, key: dict[str, Any], surroundings: str) -> dict[str, Any]:
        """An unfinished export's key. If its recipe's hash says nothing, its shards must tell."""
        if self.has_own_ops and not str(surroundings).startswith(_SCHEME):
            return key | {"recipe": self.recipe}
        return key


def fingerprint(
    pipeline: Pipeline, check_cancelled: Callable[[], None] = lambda: None
) -> Fingerprint:
    """It lists every file of every source, and reads every NumPy array."""
    graph = _Graph(check_cancelled)
    recipe = graph.image(pipeline)
    sources = list(graph.voxels)
    forms: list[Form] = [our_version(), *graph.found_halos]
    # The list grows with the ops of the pipelines in it.
    for image in graph.referred_to:
        if isinstance(image, Pipeline | Source):
            forms.append(graph.image(image))
        elif (backing := backing_of(image)) is not None:
            forms.append(graph.sources.files.form(backing.files))
        else:
            graph.referred_to += (each for each in reached_from(image).images if each is not image)
    # An image that an op's code merely refers to is part of its surroundings.
    referred_to = list(graph.voxels)[len(sources) :]
    return Fingerprint(
        recipe,
        hashed(sources),
        _SCHEME + hashed([forms + graph.unsure + graph.sources.left_out, referred_to]),
        tuple(graph.sources.unchecked),
        graph.sources.files.is_stale or graph.sources.may_be_edited,
        bool(graph.unsure),
    )


def sources_as_version_1(pipeline: Pipeline, check_cancelled: Callable[[], None]) -> str:
    """What an unfinished export of version 1 has stored as its fingerprint's `sources`."""
    graph = _Graph(check_cancelled)
    graph.sources.files.as_version_1 = True
    graph.image(pipeline)
    return hashed(list(graph.voxels))


@functools.cache
def our_version() -> str | None:
    try:
        return metadata.version("napari-chunkplan")
    except metadata.PackageNotFoundError:
        return None


class _Graph:
    """Hashes op by op, so that it does not matter how ops are cut into stages or pipelines."""

    def __init__(self, check: Check) -> None:
        self.sources = SourcePrinter(self.image, check)
        self.unsure: list[str] = []
        """For each op of the user's, the hash of what may or may not decide its result."""
        self.found_halos: list[Form] = []
        """Of models. An export that was begun before they were found had none."""
        self.referred_to: list[Any] = []
        self.voxels: dict[str, int] = {}
        """The hash of each distinct source, and its number in the recipe."""
        self._hashes: dict[Node | Source, str] = {}

    def image(self, image: Pipeline | Source) -> str:
        if isinstance(image, Source):
            return self._source(image)
        return self._node(image.frozen().node)

    def _node(self, last: Node) -> str:
        chain = [last]
        while chain[-1] not in self._hashes and chain[-1].inputs:
            chain.append(chain[-1].inputs[0])
        first = chain.pop()
        so_far = (
            self._source(first.source) if isinstance(first, SourceNode) else self._hashes[first]
        )
        for node in reversed(chain):
            # Any other node follows from the op before it.
            if isinstance(node, OpNode | WarpNode):
                for op in node.group.ops:
                    so_far = hashed(self._step(so_far, op, node))
            self._hashes[node] = so_far
        return so_far

    def _step(self, before: str, op: Op, node: OpNode | WarpNode) -> Form:
        others = node.settings.others_of(op)
        settings = node.settings
        form = {"of": before, "op": self._op(op, others), "padding": settings.padding}
        if others:
            form["with"] = {name: self._node(others[name]) for name in sorted(others)}
        # An op whose halo is too small gives another result on another grid.
        may_have_seams = isinstance(op, Model) or not is_built_in(type(op))
        if isinstance(node, BlocksNode):
            form["blocks"] = node.info(0).chunks
        elif may_have_seams and settings.chunks is not None and op.block is None:
            form["chunks"] = dict(settings.chunks)
        return form

    def _op(self, op: Op, inputs: Collection[str]) -> Form:
        if isinstance(op, Model) and op.halo is None:
            self.found_halos.append(list(op.op_network.field.halo))
        if is_built_in(type(op)):
            return built_in_form(op, inputs)
        content = content_of(op, inputs)
        self.unsure.append(content.unsure)
        self.referred_to += content.images
        sources = {name: self.image(each) for name, each in op if isinstance(each, Source)}
        return [content.sure, sources]

    def _source(self, source: Source) -> str:
        if source not in self._hashes:
            form = {"levels": description_form(source), **self._voxels_of(source)}
            self._hashes[source] = hashed(form)
        return self._hashes[source]

    def _voxels_of(self, source: Source) -> dict[str, Form]:
        """A part's description stands for the whole's, where a recipe may have moved it."""
        if isinstance(source, Derived):
            return {"pipeline": self.image(source.reader)}
        target = source.origin and source.origin.target
        if isinstance(target, Selection):
            whole, axes, channel = target
            own = whole.info().axes
            if axes == own:
                return self._voxels_of(whole)
            picks = [own.index(letter) if letter in own else None for letter in axes]
            return {"part": [self._voxels_of(whole), picks, channel]}
        voxels = hashed(self.sources.form(source))
        form: dict[str, Form] = {"source": self.voxels.setdefault(voxels, len(self.voxels))}
        return form | ({"forbidden_is_empty": True} if source.forbidden_is_empty else {})


# --- The files and folders that a pipeline reads, which an export must leave alone.


def input_paths(pipeline: Pipeline, but: Path | None = None) -> list[Path]:
    """Real paths, of which none lies inside another. No folder is listed.

    `but` is an image that is to gain labels. Only what is read of it counts, not its folder.
    """
    paths: set[Path] = set()
    waiting: list[Any] = [pipeline]
    seen = {id(pipeline)}
    for reader in waiting:
        for each in _read_by(reader):
            if isinstance(each, Files):
                paths.update(map(real_path, (*paths_in(each), *each.around)))
            elif id(each) not in seen:
                seen.add(id(each))
                waiting.append(each)
    if but is not None:
        paths = {each for each in paths if not (each.is_dir() and each.samefile(but))}
    return sorted(path for path in paths if paths.isdisjoint(path.parents))


def _read_by(reader: Any) -> Iterator[Any]:
    """`Files`, and other things that read."""
    if isinstance(reader, Pipeline):
        yield reader.frozen().node
    elif isinstance(reader, Window):
        yield reader.pipeline
    elif isinstance(reader, SourceNode):
        yield reader.source
    elif isinstance(reader, Node):
        yield from reader.inputs
        if isinstance(reader, OpNode | WarpNode):
            for op in reader.group.ops:
                yield from (op, *reader.settings.others_of(op).values())
    elif isinstance(reader, Op):
        yield Files(tuple(_paths_of(reader)))
        yield from reached_from(reader).images
    elif isinstance(reader, Source):
        yield from _read_by_source(reader)
    elif (backing := backing_of(reader)) is not None:
        yield backing.files


def _read_by_source(source: Source) -> Iterator[Any]:
    yield source.files
    if isinstance(source, Derived):
        yield source.reader
    elif isinstance(source, ArraySource):
        for array in source.arrays:
            yield from reached_from(array).images
    elif source.origin is not None and isinstance(source.origin.target, Selection):
        yield source.origin.target.source


def _paths_of(op: Op) -> Iterator[Path]:
    """Text counts too, if it names a file or a zarr. A plain folder may share a word's spelling."""
    values: list[Any] = [value for _, value in op]
    for each in values:
        if isinstance(each, tuple | list | dict):
            values += each.values() if isinstance(each, dict) else each
        elif isinstance(each, PurePath) and os.path.lexists(path := real_path(each)):
            yield path
        elif isinstance(each, str) and each and not is_built_in(type(op)):
            path = real_path(each)
            if any(map(os.path.isfile, (path, path / "zarr.json", path / ".zattrs"))):
                yield path
