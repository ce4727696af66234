"""Moving trees of values between NumPy, Ferrule and devices, under JAX's names."""

from __future__ import annotations

import dataclasses
from typing import Any, TypeVar

import numpy as np

from ferrule.core.array import Array, HostArray, as_array, with_weak
from ferrule.core.source import located
from ferrule.system.loading import load
from ferrule.tree_util import tree_map

Tree = TypeVar("Tree")


@dataclasses.dataclass(frozen=True)
class Device:
    """Where arrays live. The CPU is one device, however many cores it has."""

    id: int = 0
    platform: str = "cpu"
    device_kind: str = "cpu"
    process_index: int = 0
    # XLA's own object; None for Ferrule's CPU back end.
    _handle: Any = dataclasses.field(default=None, repr=False)


_XLA_PLATFORMS = {"xla": None, "gpu": "cuda", "cuda": "cuda", "tpu": "tpu"}


def devices(backend: str | None = None) -> list[Device]:
    """The CPU; or the devices of "cuda" (also "gpu"), of "tpu", or of "xla", the best it finds.

    As in JAX, asking for an absent one raises `RuntimeError`.
    """
    if backend in (None, "cpu"):
        return [Device()]
    if backend not in _XLA_PLATFORMS:
        raise RuntimeError(
            located(f'there is no {backend!r} device. Use "cpu", "cuda", "tpu" or "xla".')
        )
    try:
        runtime = load("ferrule.backends.xla.runtime")
    except ImportError as error:
        raise RuntimeError(str(error)) from None
    return [
        Device(each.id, runtime.platform(each), each.device_kind, each.process_index, each)
        for each in runtime.devices(_XLA_PLATFORMS[backend])
    ]


def _as_device(device: object) -> Device:
    """From one of `devices()`, a platform's name, or what `Array.device` gives."""
    if isinstance(device, Device):
        return device
    name, _, number = str(getattr(device, "platform", device)).partition(":")
    wanted = number or getattr(device, "id", None)
    known = devices(name) if name == "cpu" or name in _XLA_PLATFORMS else []
    if wanted is None and name in _XLA_PLATFORMS:
        wanted = load("ferrule.backends.xla.runtime").default_device(_XLA_PLATFORMS[name]).id
    for each in known:
        if name == "cpu" or str(each.id) == str(wanted):
            return each
    raise ValueError(
        located(f'there is no device {device!r}. Choose one from ferrule.devices("xla").')
    )


def device_put(x: object, device: Device | str | None = None) -> Any:
    """`x` with each leaf as an `Array`, on `device` if one is given. A traced leaf is not moved."""
    place = None if device is None else _as_device(device)

    def put(leaf: object) -> Array:
        array = with_weak(as_array(leaf), False)
        if place is None or not isinstance(array, HostArray):
            return array
        if place._handle is None:
            return array if type(array) is HostArray else HostArray(array.values)
        return load("ferrule.backends.xla.arrays").on_device(array, place._handle)

    return tree_map(put, x)


def device_get(x: object) -> Any:
    """`x` with each `Array` as a read-only NumPy array."""
    return tree_map(lambda leaf: np.asarray(leaf) if isinstance(leaf, Array) else leaf, x)


def block_until_ready(x: Tree) -> Tree:
    """Wait until every array in `x` has been computed, and return `x`."""
    tree_map(lambda leaf: leaf.block_until_ready() if isinstance(leaf, Array) else leaf, x)
    return x


def device_count(backend: str | None = None) -> int:
    """The length of `devices(backend)`."""
    return len(devices(backend))


def default_backend() -> str:
    """The platform on which code runs, unless it is given to XLA."""
    return devices()[0].platform


local_devices, local_device_count = devices, device_count
