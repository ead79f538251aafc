"""Other packages, which add ops or formats through entry points."""

import sys
from contextlib import contextmanager

import pytest

from chunkplan._formats import detect
from chunkplan._pipeline.catalogue import all_ops


@contextmanager
def installed(folder, group, entry_points, **modules):
    """Install a package in `folder`. `modules` gives the source code of each of its modules."""
    for name, code in modules.items():
        (folder / f"{name}.py").write_text(code)
    (info := folder / "extra-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: extra\nVersion: 1\n")
    lines = [f"[{group}]", *(f"{name} = {target}" for name, target in entry_points.items())]
    (info / "entry_points.txt").write_text("\n".join(lines))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        _forget_entry_points()
        try:
            yield
        finally:
            _forget_entry_points()
            for name in modules:
                sys.modules.pop(name, None)


def _forget_entry_points():
    """A process reads them only once."""
    all_ops.cache_clear()
    detect.installed.cache_clear()
