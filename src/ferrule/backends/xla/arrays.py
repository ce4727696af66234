"""Arrays that stay on an XLA device, and moving others there."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from ferrule.backends.xla import runtime, syntax
from ferrule.backends.xla.runtime import Buffer, Device, Loaded
from ferrule.backends.xla.status import Check
from ferrule.core.array import Array, HostArray, concrete
from ferrule.core.memory import require_room_for
from ferrule.core.source import located
from ferrule.core.types import OPAQUE, ShapedArray

_DLPACK_CPU = 1
_call_numbers = itertools.count()


def _plain_error(error: Exception) -> Exception:
    return RuntimeError(located(f"XLA could not give this array. It says: {error}"))


class CheckTable:
    """The checks of one executable, by numbers that no other uses."""

    def __init__(self, numbers: Mapping[Check, int]) -> None:
        self.checks = {number: check for check, number in numbers.items()}


class Status:
    """The first failure among the checks of a call, and of the calls that its operands came from.

    It stays on the device until a result is read. Once it is seen to be fine, `buffer` is None.
    """

    __slots__ = ("buffer", "call_number", "tables")

    def __init__(self, buffer: Buffer, tables: frozenset[CheckTable]) -> None:
        self.buffer, self.tables, self.call_number = buffer, tables, next(_call_numbers)

    def require_fine(self) -> None:
        """Wait for the checks, and raise what the first one to fail would raise on the CPU."""
        if (buffer := self.buffer) is None:
            return
        number, offender = np.asarray(buffer).tolist()
        if number:
            (check,) = (table.checks[number] for table in self.tables if number in table.checks)
            raise check.error(offender, int(check.size))
        self.buffer, self.tables = None, frozenset()


class Unchecked(NamedTuple):
    """An operand whose values mean nothing unless its status turns out to be fine."""

    buffer: Buffer
    status: Status


class DeviceArray(HostArray):
    """An array in a `buffer` on the device `place`. Its `values` are fetched when first read.

    XLA may still be computing it. If that fails, reading raises `explain(XLA's error)`; if a check
    in its `status` does, that check's error.
    """

    __slots__ = ("_explain", "_fetched", "buffer", "place", "status")

    def __init__(
        self,
        buffer: Buffer,
        type: ShapedArray,
        place: Device,
        explain: Callable[[Exception], Exception] = _plain_error,
        status: Status | None = None,
    ) -> None:
        self.buffer, self.type, self.place, self._explain = buffer, type, place, explain
        self.status, self.weak = status, False
        self._fetched: np.ndarray | None = None

    @property
    def values(self) -> np.ndarray:
        if self._fetched is None:
            self._fetched = np.asarray(self.block_until_ready().buffer)
            self._fetched.setflags(write=False)
        return self._fetched

    @values.setter
    def values(self, laid_out: np.ndarray) -> None:
        self._fetched = laid_out

    def block_until_ready(self) -> Self:
        """Wait until the device has computed the array, and return it."""
        super().block_until_ready()
        try:
            self.buffer.block_until_ready()
            if self.status is not None:
                self.status.require_fine()
        except runtime.XlaError as error:
            raise self._explain(error) from None
        return self

    @property
    def device(self) -> str:
        platform = runtime.platform(self.place)
        return platform if platform == "cpu" else f"{platform}:{self.place.id}"

    def _with_weak(self, weak: bool) -> Self:
        if weak == self.weak:
            return self
        twin = type(self)(self.buffer, self.type, self.place, self._explain, self.status)
        twin.weak = weak
        return twin

    def __dlpack__(self, **options: Any) -> Any:
        wanted = options.get("dl_device") or self.__dlpack_device__()
        if wanted[0] == _DLPACK_CPU:
            return super().__dlpack__(**options)
        # XLA cannot mark its buffers read-only, so the consumer gets a copy unless it refuses one.
        buffer = self.block_until_ready().buffer
        given = buffer if options.pop("copy", None) is False else runtime.copied(buffer)
        return given.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        if runtime.platform(self.place) == "tpu":  # DLPack has no name for its memory
            return super().__dlpack_device__()
        return self.buffer.__dlpack_device__()


def on_device(x: Array, device: Device) -> DeviceArray:
    if type(x) is DeviceArray and x.place is device:
        return x
    return DeviceArray(buffer_of(x, device), x.type, device)


def from_dlpack(producer: Any) -> DeviceArray:
    """A copy of another library's array, on the device where that is."""
    try:
        shared = runtime.from_dlpack(producer)
    except runtime.XlaError as error:
        message = f"XLA cannot take this array. Make it contiguous first. XLA says: {error}"
        raise BufferError(located(message)) from None
    type, device = ShapedArray(shared.shape, shared.dtype), runtime.device_of(shared)
    if (order := runtime.axis_order(shared)) == tuple(range(type.ndim)):
        buffer = runtime.copied(shared)
    else:
        (buffer,) = _reordering(type, order, device).execute([shared])
    return DeviceArray(buffer, type, device).block_until_ready()


@functools.lru_cache(maxsize=64)
def _reordering(type: ShapedArray, order: tuple[int, ...], device: Device) -> Loaded:
    """Copies into row-major order, which other modules take for granted and XLA does not check."""
    tensor, layout = syntax.tensor_type(type), ",".join(map(str, reversed(order)))
    argument = f'%x: {tensor} {{mhlo.layout_mode = "{{{layout}}}"}}'
    return runtime.compile(
        f"func.func public @main({argument}) -> {tensor} {{ return %x : {tensor} }}", device
    )


# Arrays are immutable, so one that is passed again and again is sent only once.
_sent: dict[int, tuple[Device, Buffer, weakref.ref[Array]]] = {}


def buffer_of(x: Any, device: Device) -> Buffer | Unchecked:
    """The values of `x` on `device`. It is an `Array`, a NumPy array or a number."""
    if type(x) is DeviceArray and x.place is device:
        status = x.status
        return x.buffer if status is None or status.buffer is None else Unchecked(x.buffer, status)
    if not isinstance(x, Array):
        require_room_for(values := np.asarray(x))
        return runtime.put(values, device)
    if x.type.dtype is OPAQUE:  # the executable sends its words
        return concrete(x, "running compiled code")
    key = id(x)
    if (sent := _sent.get(key)) is not None and sent[0] is device:
        return sent[1]
    if type(x) is DeviceArray:
        buffer = runtime.moved((x if x.status is None else x.block_until_ready()).buffer, device)
    else:
        require_room_for(x.type)
        buffer = runtime.put(concrete(x, "running compiled code"), device, copy=False)
    _sent[key] = device, buffer, weakref.ref(x, lambda _, sent=_sent: sent.pop(key, None))  # type: ignore[misc]
    return buffer
