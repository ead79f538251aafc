"""A table as a CSV or Parquet file, and where one may go."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from chunkplan._errors import ExportError, InputError, Occupied
from chunkplan._export.destination import check_apart
from chunkplan._files import replacing
from chunkplan._formats.place import cleaned, local_path

if TYPE_CHECKING:
    import pandas

SUFFIXES = (".csv", ".parquet")
# A spreadsheet that splits on semicolons or tabs ignores quotes that start in the middle of a cell.
# An apostrophe is marked too, so that names which differ stay apart.
_FORMULA_START = re.compile(r"""((?:^|[;\t\r\n])[ "]*)(?=[=+\-@'])""")
_FIRST_COLUMNS = re.compile(r"\ufeff?label,(t,)?num_pixels,area,")
_HEADER_BYTES = 64


def save_table(table: pandas.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write a table as .csv or .parquet. Any file of that name stays until the new one is whole."""
    file = table_path(path)
    try:
        with replacing(file) as stream:
            if file.suffix.lower() == ".parquet":
                table.to_parquet(stream, index=False)
                return
            names = [_FORMULA_START.sub(r"\1'", str(name)) for name in table.columns]
            # Without the byte order mark, Excel would garble a micro sign.
            encoding = "utf-8" if all(map(str.isascii, names)) else "utf-8-sig"
            # Only with this ending does every Python quote both kinds of line break in a name.
            table.to_csv(
                stream, header=names, index=False, encoding=encoding, lineterminator="\r\n"
            )
    except OSError as error:
        raise ExportError(f"cannot write {file}: {error.strerror or error}") from error


def table_path(path: str | os.PathLike[str]) -> Path:
    """Return the real path of a table, or say why none can be written there."""
    name = cleaned(os.fsdecode(path))
    if "\0" in name or (local := local_path(name)) is None:
        raise InputError(f"a table goes to a file on disk, unlike {name!r}")
    if (suffix := local.suffix.lower()) not in SUFFIXES:
        raise InputError(f"a table's name must end in .csv or .parquet, unlike {name!r}")
    file = Path(os.path.realpath(local))
    if file.suffix.lower() != suffix:
        raise ExportError(f"{local} is a link to {file}, which is named as another format")
    if not os.path.isdir(file.parent):  # noqa: PTH112
        raise ExportError(f"cannot write {file}: there is no folder {file.parent}")
    if not os.access(file.parent, os.W_OK):
        raise ExportError(f"cannot write {file}: its folder is read-only")
    return file


def check_is_free(file: Path, inputs: Iterable[Path], *, overwrite: bool) -> None:
    """Refuse a place that is read, or is taken. Only an earlier table is ever replaced."""
    check_apart(file, inputs)
    try:
        if not file.exists():
            return
        is_table = file.is_file() and _is_table(file)
    except OSError as error:
        raise ExportError(f"cannot write {file}: {error.strerror or error}") from error
    if not is_table:
        raise ExportError(
            f"{file} is not a table of objects, so it is never replaced; delete it, or give the "
            "table another name"
        )
    if not overwrite:
        raise Occupied(f"{file} already holds a table; overwrite to replace it")
    if not os.access(file, os.W_OK):
        raise ExportError(f"{file} is read-only")


def _is_table(file: Path) -> bool:
    if file.suffix.lower() == ".csv":
        with file.open("rb") as stream:
            header = stream.read(_HEADER_BYTES).decode(errors="replace")
    else:
        from pyarrow import parquet

        try:
            header = ",".join(parquet.read_schema(file).names)
        except ValueError:
            return False
    return _FIRST_COLUMNS.match(header) is not None
