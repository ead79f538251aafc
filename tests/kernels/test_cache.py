"""Kernels made in a loop fill neither the disk nor memory, and only their user's are run."""

import gc
import os
import stat
import weakref
from collections import OrderedDict

import numpy as np
import pytest

import chunkplan as cp
from chunkplan._digest import digest
from chunkplan._kernels import cache
from tests.support.kernels import kernels_in

posix = pytest.mark.skipif(not hasattr(os, "geteuid"), reason="files have no modes")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CHUNKPLAN_CACHE_DIR", str(tmp_path))
    return tmp_path / "kernels"


def adding(number, engine):
    op = kernels_in(f"@kernel\ndef f(x):\n    return x + {number}")["f"]()
    return cp.Pipeline(np.arange(4.0), [op], engine=engine)


def test_kernels_made_in_a_loop_are_bounded_on_disk_and_in_memory(folder, engine, monkeypatch):
    monkeypatch.setattr(cache, "_ready", OrderedDict())
    monkeypatch.setattr(cache, "_MAX_READY", 2)
    monkeypatch.setattr(cache, "_MAX_DISK_BYTES", 3 * cache._MIN_FILE_BYTES)
    monkeypatch.setattr(cache, "_COMPILES_PER_PRUNING", 2)
    first = adding(70_000, engine)
    first.read()
    kernels = weakref.WeakSet()
    for number in range(70_001, 70_011):
        with cp.Engine("cpu") as each:
            assert adding(number, each).read().tolist() == list(range(number, number + 4))
        kernels.update(cache._ready.values())
        assert len(list(folder.iterdir())) <= 3 + 2
    gc.collect()
    assert len(kernels) <= 3
    assert not cache._building
    engine.backend.clear()
    assert first.read().tolist() == [70_000, 70_001, 70_002, 70_003]


def test_what_was_used_longest_ago_goes_first_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setattr(cache, "_MAX_DISK_BYTES", 2 * cache._MIN_FILE_BYTES)
    for key in "abc":
        cache.store(key, b"code")
    for name in ("notes.txt", "0" * 32 + ".part", "0" * 40 + ".cubin"):
        (folder / name).touch()
    for seconds, path in enumerate(folder.iterdir()):
        os.utime(path, (seconds, seconds))
    assert cache.load("a") == cache.load("c") == b"code"
    cache._prune()
    assert {path.name for path in folder.iterdir()} == {digest("a"), digest("c"), "notes.txt"}


@posix
def test_a_folder_that_was_open_is_closed_and_an_open_entry_is_not_run(folder):
    folder.mkdir()
    folder.chmod(0o777)
    cache.store("a", b"code")
    entry = folder / digest("a")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, entry)] == [0o700, 0o600]
    assert cache.load("a") == b"code"
    entry.chmod(0o666)
    assert cache.load("a") is None


@posix
def test_another_user_s_folder_is_neither_read_nor_written(folder, monkeypatch):
    cache.store("a", b"code")
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    cache.store("b", b"code")
    assert cache.load("a") is None
    assert [path.name for path in folder.iterdir()] == [digest("a")]
