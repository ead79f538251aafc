"""Tell whether a pipeline is the one that an export was begun with.

The fingerprint is a hash of the pipeline's spec, and of the files or arrays behind its sources.
Exports keep these hashes for good, so nothing that goes into them may be spelled another way.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import json
import os
import re
import stat
import sys
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path, PurePath
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from chunkplan import ops
from chunkplan._digest import array_summary
from chunkplan._export.inputs import (
    FolderSpan,
    has_dask_layers,
    name_of,
    only_wraps,
    paths_in,
    reached_from,
    real_path,
)
from chunkplan._export.options import LITTER
from chunkplan._formats.arrays import ArraySource, backing_of
from chunkplan._formats.place import scheme_of
from chunkplan._formats.server import lasting_parameters
from chunkplan._formats.stored import StoredSource
from chunkplan._formats.synthetic import CellsSource
from chunkplan._graph.kernel_op import FormulaOp
from chunkplan._graph.keys import (
    content_of,
    is_built_in,
)
from chunkplan._graph.op import Op
from chunkplan._graph.source import Files, Selection, Source
from chunkplan._grid import ArrayInfo
from chunkplan._pipeline.binding import BasePipeline, Derived
from chunkplan._pipeline.pipeline import Pipeline
from chunkplan._pipeline.spec import Chain, Image
from chunkplan._pipeline.window import Window
from chunkplan._secrets import redacted

Form: TypeAlias = Any
"""Whatever JSON can hold."""
Check: TypeAlias = Callable[[], None]
"""A function that raises if the work is no longer wanted."""

# Under another scheme or Python, the same code of the user's has another hash.
_SCHEME = f"2/{sys.implementation.cache_tag}/"
# The checksum stands for the file wherever that lies, and a batch changes no result.
_IDLE_MODEL_FIELDS = ("path", "batch")
# Besides litter, what editors and writers keep. It is no part of a source, but is never deleted.
_IGNORED = re.compile(rf"{LITTER}|\.ipynb_checkpoints|\.nfs[0-9a-f]+|.*\.__lock|.*\.partial")
_ENTRIES_PER_CHECK = 256
_METADATA_FILES = ("zarr.json", ".zarray", ".zattrs", "attributes.json")
# How dask names a task that it has not hashed.
_RANDOM_NAME = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{12}4[0-9a-f]{19}")


@dataclass(frozen=True)
class Fingerprint:
    """The hashes by which an export tells whether a pipeline is the one that it began with.

    All are the same in every process. `recipe` and `sources` are also the same in every release.
    """

    recipe: str
    """The hash of the ops. If it differs, this is surely another computation."""
    sources: str
    """The hash of the sources' voxels or files. If it differs, they are others or have changed."""
    surroundings: str
    """The hash of what only may matter, such as our version and images that an op refers to."""
    unchecked: tuple[str, ...]
    """The names of the sources whose voxels could change with no trace in `sources`."""
    is_stale: bool
    """Whether a file or an array may have changed since it was opened."""
    has_newer_files: bool
    """Whether that is so of a file."""
    has_own_ops: bool

    def comparable(self, key: dict[str, Any], surroundings: str) -> dict[str, Any]:
        """Return a stored key for comparing. Where its recipe's hash says nothing, shards tell."""
        return key if self._is_hashed_alike(surroundings) else key | {"recipe": self.recipe}

    def doubt(self, surroundings: str) -> str | None:
        """Say what may have changed since an export stored these `surroundings`."""
        if surroundings == self.surroundings:
            return None
        if self._is_hashed_alike(surroundings):
            return "the code of its ops, or what that refers to, has changed"
        return "another version of Python or Chunkplan began it, and hashed its code otherwise"

    def _is_hashed_alike(self, surroundings: str) -> bool:
        return not self.has_own_ops or str(surroundings).startswith(_SCHEME)


def fingerprint(
    pipeline: Pipeline,
    check_cancelled: Check = lambda: None,
    spans: Mapping[Path, FolderSpan] | None = None,
    *,
    as_version_1: bool = False,
) -> Fingerprint:
    """Hash a pipeline. This reads every NumPy array, and lists every folder that has no span.

    With `as_version_1` a consolidated `zarr.json` counts by its size and time, as in 0.1.0.
    """
    hasher = SpecHasher(FileHasher(check_cancelled, spans or {}, as_version_1), check_cancelled)
    recipe = hasher.image(pipeline)
    sources = list(hasher.voxels)
    forms: list[Form] = [our_version(), *hasher.found_halos]
    # The list grows with the ops of the pipelines in it.
    for image in hasher.referred_to:
        if isinstance(image, Pipeline | Source):
            forms.append(hasher.image(image))
        elif (backing := backing_of(image)) is not None:
            forms.append(hasher.files.form(backing.files))
        else:
            hasher.referred_to += (each for each in reached_from(image).images if each is not image)
    # An image that an op's code merely refers to is part of its surroundings.
    referred_to = list(hasher.voxels)[len(sources) :]
    return Fingerprint(
        recipe,
        hashed(sources),
        _SCHEME + hashed([forms + hasher.unsure + hasher.task_names, referred_to]),
        tuple(hasher.unchecked),
        hasher.files.is_stale or hasher.may_be_edited,
        hasher.files.is_stale,
        bool(hasher.unsure),
    )


@functools.cache
def our_version() -> str | None:
    try:
        return metadata.version("napari-chunkplan")
    except metadata.PackageNotFoundError:
        return None


class SpecHasher:
    """Hashes a spec op by op, so that it does not matter how ops are cut into pipelines."""

    def __init__(self, files: FileHasher, check: Check) -> None:
        self.files = files
        self.voxels: dict[str, int] = {}
        """The hash of each distinct source, and its number in the recipe."""
        self.unchecked: dict[str, None] = {}
        self.may_be_edited = False
        self.unsure: list[str] = []
        """For each op of the user's, the hash of what may or may not decide its result."""
        self.found_halos: list[Form] = []
        """The halos that were found for models. An export that was begun earlier had none."""
        self.task_names: list[str] = []
        """The names of dask arrays, which tell voxels apart but may differ between processes."""
        self.referred_to: list[Any] = []
        """The images that the code of the user's ops refers to."""
        self._check = check
        self._hashes: dict[Chain | Source, str] = {}
        self._arrays: dict[int, tuple[object, Form, bool]] = {}
        """By id: the array, so that the id stays its own, its form, and whether that is sure."""

    def image(self, image: BasePipeline | Image | None) -> str:
        if isinstance(image, BasePipeline):
            image = image.spec
        assert isinstance(image, Chain | Source)
        if image not in self._hashes:
            if isinstance(image, Chain):
                self._hashes[image] = self._chain(image)
            else:
                levels = list(map(_level_form, self._infos(image)))
                self._hashes[image] = hashed({"levels": levels, **self._voxels_of(image)})
        return self._hashes[image]

    def _infos(self, source: Source) -> Sequence[ArrayInfo]:
        return source.infos

    def _chain(self, chain: Chain) -> str:
        so_far = self.image(chain.source)
        for entry in chain.entries:
            op = entry.op
            assert op is not None
            form = {"of": so_far, "op": self._op(op, entry.inputs), "padding": chain.padding}
            if entry.inputs:
                form["with"] = {k: self.image(entry.inputs[k]) for k in sorted(entry.inputs)}
            # An op whose halo is too small gives another result on another grid.
            may_have_seams = isinstance(op, ops.Model) or not is_built_in(entry.op_class)
            if entry.blocks is not None:
                form["blocks"] = entry.blocks
            elif may_have_seams and chain.sides is not None and op.block is None:
                form["chunks"] = chain.sides
            so_far = hashed(form)
        return so_far

    def _op(self, op: Op, inputs: Collection[str]) -> Form:
        if isinstance(op, ops.Model) and op.halo is None:
            self.found_halos.append(list(op.op_network.field.halo))
        if is_built_in(type(op)):
            return _built_in_form(op, inputs)
        content = content_of(op.op_as_now() if isinstance(op, FormulaOp) else op, inputs)
        self.unsure.append(content.unsure)
        self.referred_to += content.images
        sources = {name: self.image(each) for name, each in op if isinstance(each, Source)}
        return [content.sure, sources]

    def _voxels_of(self, source: Source) -> dict[str, Form]:
        """Say which voxels a source has. A recipe may move a part's description to the whole."""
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
        voxels = hashed(self._source_form(source))
        form: dict[str, Form] = {"source": self.voxels.setdefault(voxels, len(self.voxels))}
        return form | ({"forbidden_is_empty": True} if source.forbidden_is_empty else {})

    def _source_form(self, source: Source) -> Form:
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
        """Return an array's form, and whether other voxels would surely give another."""
        if (backing := backing_of(array)) is not None:
            form = {"files": self.files.form(backing.files, opened_ns)}
            return form, backing.is_sure
        if name_of(type(array)) == "chunkplan.LazyArray" and array.is_unchanged:
            array = array.window
        if isinstance(array, Window):
            picks = list(map(parameter_form, array.picks))
            return {"window": [self.image(array.pipeline), array.level, picks]}, True
        if isinstance(array, Pipeline | Source):
            return {"image": self.image(array)}, True
        if id(array) not in self._arrays:
            self._arrays[id(array)] = (array, *self._unbacked(array, opened_ns))
        return self._arrays[id(array)][1:]

    def _unbacked(self, array: Any, opened_ns: int) -> tuple[Form, bool]:
        if isinstance(array, np.ndarray):
            return {"array": array_summary(array, self._check)}, True
        dtype = np.dtype(getattr(array.dtype, "numpy_dtype", array.dtype))
        form = {"type": name_of(type(array)), "shape": list(map(int, array.shape))}
        form["dtype"] = dtype.name
        is_dask = has_dask_layers(array)
        if not is_dask and form["type"] != "xarray.Variable":
            return form, False
        images, is_complete = reached_from(array)
        if is_dask and len(images) == 1 and only_wraps(array, images[0]):
            return self._array(images[0], opened_ns)
        held = [self._array(each, opened_ns)[0] for each in images]
        if is_complete:
            form["holds"] = unordered(held)
        if is_dask and images and _has_lasting_name(array, images):
            form["name"] = array.name
        elif is_dask:
            self.task_names.append(array.name)
        # Its tasks may read, or do, anything else.
        return form, False


def _level_form(info: ArrayInfo) -> Form:
    """Describe a level without its chunks, which change no voxel."""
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


def _built_in_form(op: Op, inputs: Collection[str]) -> Form:
    """Return a built-in op's name and parameters, without `inputs` and without its defaults."""
    idle = (*inputs, *_IDLE_MODEL_FIELDS) if isinstance(op, ops.Model) else inputs
    parameters = {}
    for name, field in type(op).model_fields.items():
        if name not in idle:
            # A later release may add a field, whose default then does what was done before.
            form = parameter_form(getattr(op, name))
            default = field.get_default(call_default_factory=True)
            if field.is_required() or form != parameter_form(default):
                parameters[name] = form
    entries = {"name": op.name, "parameters": parameters, "token": parameter_form(op.cache_token())}
    return {key: value for key, value in entries.items() if value not in (None, {})}


def _without_secrets(url: str) -> str:
    """Drop a password or a signature, which is renewed while the voxels stay."""
    return re.sub(r"(?<=://)[^/]*@", "", re.split("[?#]", url)[0]).rstrip("/")


def _has_lasting_name(array: Any, images: list[Any]) -> bool:
    """Whether the same steps would give a dask array the same name in another process."""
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


# Values as JSON that is the same in every process.


def hashed(form: Form) -> str:
    return hashlib.sha256(_text(form).encode()).hexdigest()


def unordered(forms: Iterable[Form]) -> list[Form]:
    return sorted(forms, key=_text)


def _text(form: Form) -> str:
    return json.dumps(form, sort_keys=True, separators=(",", ":"))


def parameter_form(value: Any) -> Form:
    """Return the form of a built-in op's parameter. To such an op, 2.0 is 2."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, int):
        return int(value) if abs(value) < 2**64 else {"int": hex(value)}
    if isinstance(value, float):
        return {"float": value.hex()}
    if isinstance(value, PurePath):
        return {"path": str(real_path(value))}
    if isinstance(value, range):
        return {"range": [value.start, value.stop, value.step]}
    if isinstance(value, np.ndarray):
        return {"array": array_summary(value)}
    if isinstance(value, dict):
        return {"dict": unordered(map(parameter_form, value.items()))}
    return list(map(parameter_form, value))


# The names, sizes and times of the files that a source reads.


class FileHasher:
    """Hashes the names, sizes and times of files. It goes over each folder once."""

    def __init__(self, check: Check, spans: Mapping[Path, FolderSpan], as_version_1: bool) -> None:
        self._check = check
        self._spans = spans
        self._as_version_1 = as_version_1
        self._stamps: dict[Path, _Stamp] = {}
        self.is_stale = False

    def form(self, files: Files, opened_ns: int = 0) -> Form:
        """Return the form of some files, and note if any has changed since `opened_ns`."""
        paths = paths_in(files)
        stamps = [self._stamp(real_path(path)) for path in paths]
        changes = [_replaced_ns(files, paths), *(each.changed_ns for each in stamps)]
        self.is_stale |= 0 < opened_ns < max(changes)
        return [hashed([each.form for each in stamps]), files.part]

    def _stamp(self, path: Path) -> _Stamp:
        if path not in self._stamps:
            self._check()
            walk = _Walk(self._check)
            # To look for most of a folder's files by name costs more than to list them.
            if (read := self._spans.get(path)) and read.share <= 1 / 2:
                names = itertools.chain.from_iterable(map(read.folder.names_under, read.spans))
                walk.add_named(path, itertools.chain(_METADATA_FILES, names))
            else:
                walk.add([path], "")
            if not path.exists():
                with contextlib.suppress(OSError):
                    walk.changed_ns = _changed_ns(path.parent.stat())
            content = None if self._as_version_1 else _consolidated_form(path)
            form = [str(path), content or f"{walk.total:x}"]
            self._stamps[path] = _Stamp(form, walk.changed_ns)
        return self._stamps[path]


class _Stamp(NamedTuple):
    form: Form
    changed_ns: int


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
        """Count in some entries. `folder` is how their names start; the first path has none."""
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

    def add_named(self, root: Path, names: Iterable[str]) -> None:
        """Count in the files of these names below a folder, whether or not they are there."""
        folders: set[str] = set()
        for name in names:
            self._check()
            self.add([root / name], f"{name}\0")
            folders.add(name.rpartition("/")[0])
        # Only a folder's time shows that a chunk was deleted, or moved here with its folder.
        for folder in {each for name in folders for each in (Path(name), *Path(name).parents)}:
            with contextlib.suppress(OSError):
                self.changed_ns = max(self.changed_ns, _changed_ns((root / folder).stat()))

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


def _consolidated_form(path: Path) -> str | None:
    """Hash a group's metadata without its list of members, which changes when it gains labels."""
    if path.name != "zarr.json":
        return None
    with contextlib.suppress(OSError, ValueError):
        content = json.loads(path.read_bytes())
        if isinstance(content, dict) and content.pop("consolidated_metadata", None):
            return hashed(json.dumps(content, sort_keys=True))
    return None


def _changed_ns(status: os.stat_result) -> int:
    """Return when a file last changed. A copy may keep an old mtime, so ctime counts too."""
    return _latest_ns([0, status.st_mtime_ns, status.st_ctime_ns])


def _latest_ns(times: list[int]) -> int:
    """Return the latest time that is not in the future, which would make every opening stale."""
    return max(filter(time.time_ns().__ge__, times))


def _replaced_ns(files: Files, paths: list[Path]) -> int:
    """Return when a link on the way last changed, or another store was moved into this place."""
    latest = 0
    for path in {*paths, *files.around, *(each for p in files.paths for each in p.parents)}:
        with contextlib.suppress(OSError):
            status = path.lstat()
            is_moved = path in files.around and status.st_ctime_ns != status.st_mtime_ns
            if is_moved or stat.S_ISLNK(status.st_mode):
                latest = max(latest, _changed_ns(status))
    return latest
