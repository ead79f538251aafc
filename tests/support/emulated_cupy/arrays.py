"""Device arrays. Queued work keeps only their bytes alive, never their allocation."""

import ctypes
import math
from types import SimpleNamespace

import numpy as np

from tests.support.emulated_cupy import streams
from tests.support.emulated_cupy.machine import gpu


class _Allocation:
    bytes = None

    def __init__(self, size):
        self._stream = streams.current()
        gpu.check()
        if size < 0:
            raise ValueError("negative dimensions are not allowed")
        gpu.charge(size)
        self.bytes = gpu.allocate(size)
        gpu.live[self.bytes.ctypes.data] = self.bytes.ctypes.data + size

    def __del__(self):
        if (memory := self.bytes) is None:
            return

        def reuse():
            gpu.live.pop(memory.ctypes.data)
            if gpu.does_work:
                memory[...] = 99

        # The pool waits for no stream but the one that allocated it.
        gpu.charge(-memory.size)
        if self._stream.queue:
            self._stream.queue.append(reuse)
        else:
            reuse()


class _Pointer:
    def __init__(self, ptr, allocation):
        self.ptr = ptr
        self._allocation = allocation

    def __add__(self, offset):
        return _Pointer(self.ptr + offset, self._allocation)

    def copy_from_host_async(self, address, size, stream):
        self._copy("upload", self.ptr, address, size, stream, address)

    def copy_to_host_async(self, address, size, stream):
        self._copy("download", address, self.ptr, size, stream, address)

    def _copy(self, kind, target, source, size, stream, host):
        memory = self._allocation.bytes
        assert self.ptr + size <= memory.ctypes.data + memory.size
        kind = kind if gpu.is_pinned(host, size) else f"pageable {kind}"
        gpu.log.append((kind, stream, size))
        gpu.host_ends.append((kind, host, size))
        stream.add(lambda keeps=memory: ctypes.memmove(target, source, size))


class ndarray:
    __module__ = "cupy"
    __array_ufunc__ = None
    device = SimpleNamespace(id=0)

    def __init__(self, host, allocation):
        self._host = host
        self._allocation = allocation
        self.shape = host.shape
        self.dtype = host.dtype
        self.ndim = host.ndim
        self.size = host.size
        self.nbytes = host.nbytes

    @property
    def data(self):
        assert self._host.flags.c_contiguous
        return _Pointer(self._host.ctypes.data, self._allocation)

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __getitem__(self, key):
        return ndarray(self._host[key], self._allocation)

    def __setitem__(self, key, value):
        host = self._host
        given = value if np.isscalar(value) else value._host
        streams.current().add(lambda: host.__setitem__(key, given))

    def __add__(self, number):
        return computed(self.shape, np.result_type(self.dtype, number), lambda x: x + number, self)

    def __mul__(self, number):
        return computed(self.shape, np.result_type(self.dtype, number), lambda x: x * number, self)

    def __ge__(self, number):
        return computed(self.shape, bool, lambda x: x >= number, self)

    def get(self):
        gpu.log.append(("pageable download", streams.current(), self.nbytes))
        streams.current().synchronize()
        return self._host.copy()

    def view(self, dtype):
        return ndarray(self._host.view(dtype), self._allocation)

    def reshape(self, *shape):
        whole = ascontiguousarray(self)
        return ndarray(whole._host.reshape(*shape), whole._allocation)

    def copy(self):
        return self.astype(self.dtype)

    def astype(self, dtype, copy=True):
        if not copy and dtype == self.dtype:
            return self
        return computed(self.shape, dtype, lambda x: x, self)


def empty(shape, dtype):
    dtype = np.dtype(dtype)
    shape = (shape,) if np.isscalar(shape) else shape
    if dtype.char not in "?bhilqBHILQefdFD":
        raise ValueError(f"Unsupported dtype {dtype}")
    allocation = _Allocation(math.prod(shape) * dtype.itemsize)
    return ndarray(allocation.bytes.view(dtype).reshape(shape), allocation)


def computed(shape, dtype, function, *operands):
    result = empty(shape, dtype)
    target = result._host
    hosts = [each._host for each in operands]

    def work():
        with np.errstate(all="ignore"):
            np.copyto(target, function(*hosts), "unsafe")

    streams.current().add(work)
    return result


def asarray(given):
    if isinstance(given, ndarray):
        return given
    host = np.array(given)
    gpu.log.append(("pageable upload", streams.current(), host.nbytes))
    return computed(host.shape, host.dtype, lambda: host)


def array(given, order):
    return given.copy()


def ascontiguousarray(given, dtype=None):
    return given.astype(dtype or given.dtype, copy=not given._host.flags.c_contiguous)


def stack(arrays):
    shape = (len(arrays), *arrays[0].shape)
    return computed(shape, arrays[0].dtype, lambda *hosts: np.stack(hosts), *arrays)


def full(shape, value, dtype):
    return computed(shape, dtype, lambda: value)
