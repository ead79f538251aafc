"""What a workload runs: the kernels that it generates, and the files whose code it calls."""

import ast
import os
import sys
import threading
from pathlib import Path


def traced(work, package):
    """It must be the process's first work, with no kernels on disk."""
    files = set()

    def on_call(frame, *_):
        files.add(frame.f_code.co_filename)

    threading.settrace(on_call)
    sys.settrace(on_call)
    try:
        work()
    finally:
        sys.settrace(None)
    own = (Path(file) for file in list(files) if Path(file).is_relative_to(package))
    # Each is stored under the hash of its source.
    kernels = Path(os.environ["CHUNKPLAN_CACHE_DIR"], "kernels").glob("*")
    return {
        "kernels": sorted(each.name for each in kernels),
        "files": sorted(file.relative_to(package.parent).as_posix() for file in own),
    }


def differences(old, new, old_source, new_source):
    """Between two results of `traced`, each from the package in a source folder."""
    files = {*old["files"], *new["files"]}
    files |= {
        each
        for folder in (old_source, new_source)
        for file in files
        for each in _constants_from(folder / file)
    }
    changed = [f for f in sorted(files) if _code(old_source / f) != _code(new_source / f)]
    return ["the generated kernels"] * (old["kernels"] != new["kernels"]) + changed


def _nodes(file):
    return list(ast.walk(ast.parse(file.read_bytes()))) if file.exists() else []


def _constants_from(file):
    """A constant takes effect without any call into its own file."""
    for node in _nodes(file):
        if isinstance(node, ast.ImportFrom) and any(each.name.isupper() for each in node.names):
            stem = (node.module or "").replace(".", "/")
            yield from (f"{stem}.py", f"{stem}/__init__.py")


def _code(file):
    """Without comments, docstrings and layout."""
    nodes = _nodes(file)
    for node in nodes:
        if isinstance(getattr(node, "body", None), list):
            node.body = [
                each
                for each in node.body
                if not (isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant))
            ]
    return ast.dump(nodes[0]) if nodes else None
