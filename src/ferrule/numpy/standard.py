"""What the Python array API standard asks for besides functions: devices and inspection."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import numpy as np

from ferrule.core.array import Array
from ferrule.core.types import INDEX
from ferrule.numpy.arguments import refuse, require_choice
from ferrule.numpy.data_types import Kind, isdtype
from ferrule.numpy.promotion import FLOAT64
from ferrule.system.loading import load

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
_DTYPE_NAMES = """
    bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float32 float64 complex64 complex128
""".split()  # noqa: SIM905


class NamespaceInfo:
    """What `ferrule.numpy` can do, and its defaults."""

    def capabilities(self) -> dict[str, Any]:
        """Shapes may depend on values in eager code, though not under `jit`."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> str:
        return "cpu"

    def devices(self) -> tuple[str, ...]:
        return ("cpu",)

    def default_dtypes(self, *, device: object = None) -> dict[str, np.dtype[Any]]:
        refuse("default_dtypes", "device", device)
        floats = {"real floating": FLOAT64, "complex floating": np.dtype(np.complex128)}
        return floats | {"integral": INDEX, "indexing": INDEX}

    def dtypes(
        self, *, device: object = None, kind: Kind | None = None
    ) -> dict[str, np.dtype[Any]]:
        refuse("dtypes", "device", device)
        return {n: np.dtype(n) for n in _DTYPE_NAMES if kind is None or isdtype(np.dtype(n), kind)}


def array_namespace(self: Array, /, *, api_version: str | None = None) -> ModuleType:
    """`ferrule.numpy`."""
    require_choice("Array", "api_version", api_version, (None, *API_VERSIONS))
    return load("ferrule.numpy")


def to_device(self: Array, device: object, /, *, stream: object = None) -> Array:
    """`ferrule.device_put(self, device)`."""
    require_choice("to_device", "stream", stream, (None,))
    return load("ferrule.jitting.transfer").device_put(self, device)
