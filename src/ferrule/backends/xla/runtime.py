"""Reaching XLA's compiler and devices. This is the only module that imports JAX.

JAX finds the PJRT plugins and holds the buffers. It is never given a function to trace, and its
configuration is never changed: 64-bit values are asked for one transfer at a time.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from ferrule.core.source import located
from ferrule.core.types import ShapedArray
from ferrule.system.cores import local_rank

try:
    import jax
    import jax.extend.backend
    import jax.lax.linalg  # registers cuSOLVER's targets with the CUDA plugin, once that loads
except ImportError as error:
    raise ImportError(
        located(
            'backend="xla" needs XLA, which is an extra. Install it with '
            "`pip install 'ferrule[xla]'`, or with `pip install 'ferrule[cuda]'` for an NVIDIA GPU."
        )
    ) from error

# XLA's own objects, which the rest of Ferrule only hands back to this module.
Buffer: TypeAlias = Any
Device: TypeAlias = Any
Loaded: TypeAlias = Any

XlaError = jax.errors.JaxRuntimeError

_INSTALL = {"cuda": "pip install 'ferrule[cuda]'", "tpu": "pip install 'jax[tpu]'"}
_FFI_PLATFORMS = {"cpu": "cpu", "cuda": "CUDA"}
# Version 0.10 gets `(a @ ones(...)).sum()` wrong when it fuses the three steps. 0.12.1 does not.
_MISFUSES_PRODUCTS = jax.__version_info__ < (0, 12, 1)
_FIRST_UNTRIED = (0, 13)

_type_of = functools.lru_cache(maxsize=1024)(jax.core.ShapedArray)


@functools.cache
def client(platform: str | None = None) -> Any:
    """The PJRT client of a platform; by default, of the best one that XLA finds."""
    if local_rank() is not None:  # ranks may share a GPU, and MPI needs memory there too
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        return jax.extend.backend.get_backend(platform)
    except RuntimeError as error:
        fix = _INSTALL.get(platform or "cuda", "pip install 'ferrule[xla]'")
        raise RuntimeError(
            located(
                f"XLA finds no {platform or 'usable'} device. Check that the machine has one, and "
                f"install its plugin with `{fix}`. XLA says: {error}"
            )
        ) from None


def devices(platform: str | None = None) -> list[Device]:
    return client(platform).local_devices()


@functools.cache
def default_device(platform: str | None = None) -> Device:
    """The first; but the ranks of an MPI job take a machine's devices in turn."""
    visible = devices(platform)
    return visible[(local_rank() or 0) % len(visible)]


@functools.cache
def platform(device: Device | None = None) -> str:
    """The hardware of `device`, or of the default one: "cpu", "cuda" or "tpu"."""
    owner = (device or default_device()).client
    if owner.platform != "gpu":
        return owner.platform
    return "cuda" if "cuda" in owner.platform_version.lower() else "rocm"


def compile(text: str, device: Device | None = None) -> Loaded:
    """StableHLO `text`, compiled and loaded."""
    device = device or default_device()
    return device.client.compile_and_load(text, [device], compile_options(text, device))


def compile_options(text: str, device: Device, **overrides: Any) -> Any:
    # Otherwise a conversion to a narrower float and back would not round.
    overrides["xla_allow_excess_precision"] = False
    if platform(device) == "cpu" and _MISFUSES_PRODUCTS and "stablehlo.dot_general" in text:
        overrides["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
    return jax.extend.backend.get_compile_options(
        num_replicas=1,
        num_partitions=1,
        device_assignment=np.array([[device.id]]),
        env_options_overrides=overrides,
    )


def runner(
    loaded: Loaded, types: Sequence[ShapedArray], device: Device
) -> Callable[[list[Buffer]], Sequence[Buffer]]:
    """`loaded.execute`, whose results have `types`, without finding those out at every call.

    That takes half of a small call. The way round it is not public, so is taken only where known.
    """
    if jax.__version_info__ >= _FIRST_UNTRIED:
        return loaded.execute
    from jaxlib import xla_client

    sharding, execute = _sharding(device), loaded.execute_sharded
    handler: Any = xla_client.array_result_handler
    if "_skip_checks" in handler.__doc__:  # where there are checks, they fail on these results
        handler = functools.partial(handler, _skip_checks=True)
    wrap = [handler(_type_of(x.shape, x.dtype), sharding, True) for x in types]
    return lambda buffers: execute(buffers).consume_with_handlers(wrap)


def bytes_needed(loaded: Loaded) -> int:
    """For the results and the scratch of one run."""
    needs = loaded.get_compiled_memory_stats()
    return needs.output_size_in_bytes + needs.temp_size_in_bytes


def register_target(name: str, address: int, platform: str = "cpu") -> None:
    """Let modules for `platform` call the FFI handler at `address`, which must stay loaded."""
    capsule = jax.ffi.pycapsule(ctypes.c_void_p(address))
    jax.ffi.register_ffi_target(name, capsule, platform=_FFI_PLATFORMS[platform])


def put(values: np.ndarray, device: Device | None = None, copy: bool = True) -> Buffer:
    """`values` on `device`. Without `copy` the buffer may share them, so they must never change."""
    if values.dtype.kind == "b":  # NumPy takes any byte but 0 for true, and XLA only 1
        values = np.asarray(values.view(np.uint8) != 0)
    return _transfer(device or default_device())(values, copy)


@contextlib.contextmanager
def _at_once() -> Iterator[None]:
    """JAX would narrow 64-bit values, and stage a transfer if our caller is being traced by it."""
    with jax.enable_x64(True), jax.core.eval_context():
        yield


def moved(buffer: Buffer, device: Device) -> Buffer:
    with _at_once():
        return jax.device_put(buffer, device)


def copied(buffer: Buffer) -> Buffer:
    with _at_once():
        return jax.device_put(buffer, may_alias=False)


def from_dlpack(producer: Any) -> Buffer:
    """Another library's array, on the device where that is. It may share that array's memory."""
    with _at_once():
        return jax.dlpack.from_dlpack(producer)


def axis_order(buffer: Buffer) -> tuple[int, ...]:
    """As they lie in memory, with the one that varies slowest first."""
    layout = buffer.format.layout
    return tuple(layout.major_to_minor if layout else range(buffer.ndim))


def device_of(buffer: Buffer) -> Device:
    (device,) = buffer.devices()
    return device


@functools.cache
def _sharding(device: Device) -> Any:
    return moved(np.zeros(()), device).sharding


@functools.cache
def _transfer(device: Device) -> Callable[[np.ndarray, bool], Buffer]:
    """`jax.device_put` takes ten times as long as a small call, and the routine behind it does not.

    That routine is not public, so it is used only if it is seen to work.
    """

    def slow(values: np.ndarray, copy: bool) -> Buffer:
        return moved(values.copy() if copy else values, device)

    probe = np.array([1 / 3])
    sharding = _sharding(device)
    try:
        from jaxlib.xla_client import batched_device_put

        def quick(values: np.ndarray, copy: bool) -> Buffer:
            type = _type_of(values.shape, values.dtype)
            return batched_device_put(
                type, sharding, [values], [device], force_copy=copy, enable_x64=True
            )

        return quick if np.array_equal(quick(probe, True), probe) else slow
    except (ImportError, TypeError, AttributeError):
        return slow
