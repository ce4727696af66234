"""Parameters in a plain `.npz` file, which holds one array for each path, such as `dense/w`."""

from __future__ import annotations

import contextlib
import io
import os
import secrets
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ferrule import numpy as xp
from ferrule.core.source import located

# A zip file ends in a record with this mark, and then a comment of up to 64 KiB.
_END_MARK, _END_BYTES = b"PK\x05\x06", 22 + 2**16


def save_parameters(path: str | os.PathLike[str], parameters: Mapping[str, Any]) -> None:
    """Write nested dicts of arrays to exactly `path`, which is replaced whole or not at all."""
    if not isinstance(path, (str, os.PathLike)) or not isinstance(parameters, Mapping):
        raise TypeError(located("save_parameters takes a path and then a dict of parameters."))
    arrays = dict(_by_path(parameters, ""))
    target = Path(path).resolve()
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    if not target.parent.is_dir():
        raise FileNotFoundError(located(f"there is no folder {target.parent}. Create it first."))
    if target.exists() and not target.is_file():
        raise IsADirectoryError(located(f"{target} is a folder or a device. Name a file."))
    try:
        with open(partial, "xb") as file:
            # np.savez would take an array called "file" for its own argument.
            with zipfile.ZipFile(file, "w") as archive:
                for name, array in arrays.items():
                    if array is None:
                        archive.mkdir(name)
                        continue
                    with archive.open(name + ".npy", "w", force_zip64=True) as entry:
                        np.lib.format.write_array(entry, array, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(target, partial)
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def _by_path(parameters: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, np.ndarray | None]]:
    """Each array under its path, and None for a dict that is empty."""
    if prefix and not parameters:
        yield prefix, None
    for name, value in parameters.items():
        if not isinstance(name, str) or not name or "/" in name or "\0" in name:
            raise ValueError(
                located(f'{name!r} cannot name a saved parameter. Use a string with no "/".')
            )
        if isinstance(value, Mapping):
            yield from _by_path(value, f"{prefix}{name}/")
            continue
        # A list or a tuple would come back as one array.
        array = None if isinstance(value, (list, tuple)) else np.asarray(value)
        if array is None or array.dtype.kind not in "biufc" or array.dtype.char in "gG":
            raise TypeError(
                located(
                    f"the parameter {prefix + name!r} is {value!r:.60}, which cannot be saved. "
                    "Use arrays in nested dicts, with numbers of up to 64 bits a part."
                )
            )
        # A subclass, such as a masked array, is refused here as it is everywhere.
        yield prefix + name, array if type(value) is np.ndarray else np.asarray(xp.asarray(value))


def load_parameters(path: str | os.PathLike[str]) -> dict[str, Any]:
    """What `save_parameters` wrote; a damaged file raises `ValueError`. Nothing in it is run."""
    with open(path, "rb") as file:
        try:
            return _read(file)
        except MemoryError:
            raise
        except Exception as error:  # zipfile and NumPy report damage by a dozen kinds of error
            raise ValueError(
                located(
                    f"{os.fspath(path)} is damaged, or is not a .npz file of parameters ({error}). "
                    "Restore it from a copy, or write it again with save_parameters."
                )
            ) from error


def _read(file: BinaryIO) -> dict[str, Any]:
    parameters: dict[str, Any] = {}
    with zipfile.ZipFile(file) as archive:
        _require_every_entry(file, archive.infolist())
        for entry in archive.infolist():
            # Only an entry that is read to its end has its checksum compared.
            contents = io.BytesIO(archive.read(entry))
            *folders, name = entry.filename.removesuffix(".npy").split("/")
            folder = parameters
            for step in folders:
                folder = folder.setdefault(step, {})
                if not isinstance(folder, dict):
                    raise ValueError(f"{step!r} is both an array and a group")
            if name in folder:
                raise ValueError(f"{name!r} occurs twice")
            if not entry.is_dir():
                folder[name] = xp.asarray(np.lib.format.read_array(contents, allow_pickle=False))
            if contents.read(1):
                raise ValueError(f"{entry.filename!r} is longer than its header says")
    return parameters


def _require_every_entry(file: BinaryIO, entries: list[zipfile.ZipInfo]) -> None:
    """The list of entries has no checksum, and zipfile takes one that ends early."""
    file.seek(max(0, file.seek(0, os.SEEK_END) - _END_BYTES))
    tail = file.read()
    record = tail[tail.rindex(_END_MARK, 0, len(tail) - 18) :]
    count = int.from_bytes(record[10:12], "little")
    starts_well = min(x.header_offset for x in entries) == 0 if entries else record == tail
    if count != min(len(entries), 0xFFFF) or not starts_well:
        raise ValueError("some of its entries are missing")
