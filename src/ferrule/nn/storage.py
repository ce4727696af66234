"""Parameters in a plain `.npz` file, which holds one array for each path, such as `dense/w`."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ferrule import numpy as xp
from ferrule.core.source import located


def save_parameters(path: str | os.PathLike[str], parameters: Mapping[str, Any]) -> None:
    """Write nested dicts of arrays to exactly `path`, which is replaced whole or not at all."""
    if not isinstance(path, (str, os.PathLike)) or not isinstance(parameters, Mapping):
        raise TypeError(located("save_parameters takes a path and then a dict of parameters."))
    arrays = dict(_by_path(parameters, ""))
    target = Path(path).resolve()
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    if not target.parent.is_dir():
        raise FileNotFoundError(located(f"there is no folder {target.parent}. Create it first."))
    try:
        with open(partial, "xb") as file:
            # np.savez would take an array called "file" for its own argument.
            with zipfile.ZipFile(file, "w") as archive:
                for name, array in arrays.items():
                    with archive.open(name + ".npy", "w", force_zip64=True) as entry:
                        np.lib.format.write_array(entry, array, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(target, partial)
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def _by_path(parameters: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, np.ndarray]]:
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
        if array is None or array.dtype.kind not in "biufc":
            raise TypeError(
                located(
                    f"the parameter {prefix + name!r} is {value!r:.60}, which cannot be saved. "
                    "Use arrays in nested dicts."
                )
            )
        yield prefix + name, array


def load_parameters(path: str | os.PathLike[str]) -> dict[str, Any]:
    """What `save_parameters` wrote. Nothing in the file is unpickled or run."""
    parameters: dict[str, Any] = {}
    try:
        with zipfile.ZipFile(path) as archive:
            for entry in archive.namelist():
                *folders, name = entry.removesuffix(".npy").split("/")
                folder = parameters
                for step in folders:
                    folder = folder.setdefault(step, {})
                    if not isinstance(folder, dict):
                        raise ValueError(f"{step!r} is both an array and a group")
                if name in folder:
                    raise ValueError(f"{name!r} occurs twice")
                with archive.open(entry) as file:
                    folder[name] = xp.asarray(np.lib.format.read_array(file, allow_pickle=False))
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise ValueError(
            located(
                f"{os.fspath(path)} is not a .npz file of parameters ({error}). "
                "Write it with save_parameters."
            )
        ) from error
    return parameters
