"""`Array`, the immutable value that users hold, and its concrete form on the host."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import (
    TYPE_CHECKING,
    Any,
    Literal,
    NoReturn,
    Protocol,
    Self,
    SupportsIndex,
    TypeAlias,
    TypeGuard,
)

import numpy as np
from numpy.typing import DTypeLike

from ferrule.core import hooks
from ferrule.core.dims import Dim, Shape, Size
from ferrule.core.errors import ConcretizationError
from ferrule.core.guests import guest_values, is_guest
from ferrule.core.memory import require_room_for
from ferrule.core.source import located
from ferrule.core.types import ShapedArray, as_dtype
from ferrule.core.updates import History, Storage, note_uses, unused_updates

if TYPE_CHECKING:

    def _unary(self: Array, /) -> Array: ...
    def _binary(self: Array, other: ArrayLike, /) -> Array: ...
    def _method(self: Array, /, *args: object, **options: object) -> Array: ...

    def _along(
        self: Array,
        /,
        axis: SupportsIndex | Sequence[SupportsIndex] | None = None,
        *args: object,
        **options: object,
    ) -> Array: ...

    class _Place:
        def set(self, values: ArrayLike, **options: object) -> Array: ...
        def get(self, **options: object) -> Array: ...
        def apply(self, func: Callable[[Array], ArrayLike], **options: object) -> Array: ...

        add = subtract = multiply = mul = divide = power = min = max = set

    class _At:
        def __getitem__(self, index: object) -> _Place: ...


class Array:
    """An immutable n-dimensional array: concrete, or standing for one inside a transformation.

    Make one with `ferrule.numpy.asarray`. A `weak` array stands for a Python scalar, and takes
    the precision of whatever it is combined with.

    >>> import ferrule.numpy as xp
    >>> x = xp.zeros(3)
    >>> print(x.at[1].set(5), x)
    [0. 5. 0.] [0. 0. 0.]
    """

    __slots__ = ("__weakref__", "_history", "_storage", "type", "weak")
    __array_priority__ = 100
    __hash__ = None  # type: ignore[assignment]

    type: ShapedArray
    weak: bool
    # Only some arrays have these, which `updates` explains.
    _history: History
    _storage: Storage

    def __init__(self) -> None:
        raise TypeError(located("Array cannot be called. Make one with ferrule.numpy.asarray."))

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.type.dtype

    @property
    def ndim(self) -> int:
        return len(self.type.shape)

    @property
    def size(self) -> Size:
        return self.type.size

    def _concrete(self, purpose: str) -> np.ndarray:
        """The values, which Python needs for `purpose`; raises if they are not known yet."""
        raise NotImplementedError

    def _constant(self, purpose: str) -> np.ndarray:
        """As `_concrete`, for a purpose that would silently lose a derivative."""
        return self._concrete(purpose)

    def _with_weak(self, weak: bool) -> Self:
        if weak == self.weak:
            return self
        twin = object.__new__(type(self))
        for cls in type(self).__mro__[:-2]:
            for slot in cls.__dict__.get("__slots__", ()):
                setattr(twin, slot, getattr(self, slot))
        twin.type, twin.weak = self.type, weak
        return twin

    def block_until_ready(self) -> Self:
        """Return the array. Work on the CPU has always finished when a call returns."""
        note_uses([self])
        return self

    @property
    def device(self) -> str:
        return "cpu"

    def tobytes(self, order: Literal["C", "F", "A"] = "C") -> bytes:
        return self._constant("tobytes()").tobytes(order)

    def item(self, *index: int) -> Any:
        return self._constant("item()").item(*index)

    def tolist(self) -> Any:
        return self._constant("tolist()").tolist()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        try:
            values = self._constant("conversion to a NumPy array").view()
        except ConcretizationError as error:
            if self.dtype.kind in "iu":
                fix = "To index a NumPy array with it, write ferrule.numpy.asarray(table)[i]."
                error.args = (f"{error.args[0]} {fix}",)
            raise
        if copy or dtype is not None:
            require_room_for(values)
        return np.array(values, dtype=dtype, copy=copy)

    def __bool__(self) -> bool:
        if isinstance(self.size, Dim) or self.size != 1:
            raise ValueError(
                located(
                    f"an array of shape {self.shape} is neither true nor false. Use .any() or "
                    ".all(), or choose element by element with where()."
                )
            )
        return bool(self._concrete("`if`, `while`, `and`, `or` or `not`"))

    def __int__(self) -> int:
        return int(self._concrete("int()"))

    def __index__(self) -> int:
        if self.dtype.kind not in "iu" or self.shape:
            raise TypeError(
                located(
                    f"an integer scalar is needed here, but this is {self.type}. "
                    "Pick one element and convert it with .astype(int)."
                )
            )
        return operator.index(self._concrete("a size, a range() or a list index")[()])

    def __float__(self) -> float:
        return float(self._constant("float() or the math module"))

    def __complex__(self) -> complex:
        return complex(self._constant("complex()"))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(located("a scalar has no length. Give it an axis with x[None]."))
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator[Array]:
        return (self[row] for row in range(len(self)))

    def __setitem__(self, index: object, value: object) -> NoReturn:
        raise TypeError(
            located(
                "arrays are immutable, so x[i] = y is not possible. "
                "Write x = x.at[i].set(y), which is done in place under jit; or wrap the function "
                "in ferrule.imperative, and leave it as it is."
            )
        )

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    if TYPE_CHECKING:
        # What `register_methods` adds.
        T: Array
        mT: Array
        real: Array
        imag: Array
        at: _At
        itemsize: int
        nbytes: Size

        def __getitem__(self, index: object) -> Array: ...
        def __round__(self, ndigits: int = 0) -> Array: ...
        def __divmod__(self, other: ArrayLike) -> tuple[Array, Array]: ...
        def __contains__(self, value: ArrayLike) -> bool: ...
        def __array_namespace__(self, *, api_version: str | None = None) -> Any: ...
        def astype(self, dtype: DTypeLike | None, **options: object) -> Array: ...
        def nonzero(self, **options: object) -> tuple[Array, ...]: ...

        all = any = argmax = argmin = argsort = cumprod = cumsum = max = mean = min = _along
        prod = ptp = squeeze = std = sum = var = _along
        argpartition = choose = clip = compress = conj = conjugate = copy = diagonal = _method
        dot = flatten = ravel = repeat = reshape = round = searchsorted = swapaxes = take = _method
        to_device = trace = transpose = view = _method

        __neg__ = __pos__ = __abs__ = __invert__ = _unary
        __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _binary
        __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = _binary
        __mod__ = __rmod__ = __pow__ = __rpow__ = __matmul__ = __rmatmul__ = _binary
        __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = _binary
        __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = _binary
        __lt__ = __le__ = __gt__ = __ge__ = _binary
        __eq__ = __ne__ = _binary  # type: ignore[assignment]


# An array or a number. A type checker also lets pass all else that `as_array` takes.
if TYPE_CHECKING:

    class _HasArray(Protocol):
        def __array__(self) -> np.ndarray: ...

    ArrayLike: TypeAlias = (
        Array | complex | np.generic | _HasArray | Dim | list[Any] | tuple[Any, ...] | range
    )
else:
    ArrayLike = Array | np.ndarray | np.generic | bool | int | float | complex


def register_methods(methods: dict[str, Any]) -> None:
    """Give `Array` operators, methods and properties, which are written in a higher layer."""
    for name, method in methods.items():
        setattr(Array, name, method)


class HostArray(Array):
    """An array whose values are in this process's memory."""

    __slots__ = ("values",)

    def __init__(self, values: np.ndarray, type: ShapedArray | None = None) -> None:
        """Takes `values` over: nobody else may be able to write to them."""
        values.setflags(write=False)
        self.values = values
        self.type = type or ShapedArray(values.shape, values.dtype)
        self.weak = False

    def _concrete(self, purpose: str) -> np.ndarray:
        if unused_updates:
            note_uses([self])
        return self.values

    def __repr__(self) -> str:
        text = np.array2string(self._concrete("repr()"), separator=", ", prefix="Array(")
        shape = f", shape={self.shape}" if self.values.size == 0 and self.ndim > 1 else ""
        return f"Array({text}{shape}, dtype={self.dtype})"

    def __str__(self) -> str:
        return str(self._concrete("str()"))

    def __format__(self, spec: str) -> str:
        return format(self._concrete("format()"), spec)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_array, (_PICKLE_FORMAT, self._concrete("pickling"))

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        # PyTorch ignores the read-only flag, so memory is shared only on request.
        return self._concrete("DLPack").__dlpack__(
            stream=stream, max_version=max_version, dl_device=dl_device, copy=copy is not False
        )

    def __dlpack_device__(self) -> Any:
        return self.values.__dlpack_device__()


_PICKLE_FORMAT = 1


def _unpickle_array(version: int, values: np.ndarray) -> Array:
    if version != _PICKLE_FORMAT:
        raise ValueError(f"this array was pickled in format {version}. Upgrade Ferrule to open it.")
    return as_array(values)


# Pickles name this function for good, so they name it where no reorganisation will move it.
_unpickle_array.__module__ = "ferrule"


def is_python_scalar(value: object) -> TypeGuard[complex]:
    # NumPy's float64 and complex128 subclass Python's, and are strong.
    return isinstance(value, (int, float, complex)) and not isinstance(value, np.generic)


def is_weak(value: object) -> bool:
    """Whether `value` takes its precision from what it is combined with."""
    if isinstance(value, Array):
        return value.weak
    return isinstance(value, Dim) or (is_python_scalar(value) and not isinstance(value, bool))


def with_weak(array: Array, weak: bool) -> Array:
    """The same values, marked as weak or strong."""
    return array._with_weak(weak)


def concrete(array: Array, purpose: str) -> np.ndarray:
    """The values of `array`; raises `ConcretizationError`, naming `purpose`, if it is traced."""
    return array._concrete(purpose)


_ARITHMETIC = ("__array_ufunc__", "__array_function__", "__add__", "__mul__", "__pow__")


def has_own_arithmetic(kind: type) -> bool:
    """As `np.matrix`, masked arrays and quantities have, and `np.memmap` has not."""
    if issubclass(kind, np.ndarray):
        return any(getattr(kind, name) is not getattr(np.ndarray, name) for name in _ARITHMETIC)
    return hasattr(kind, "__array__") and (hasattr(kind, "units") or hasattr(kind, "unit"))


def copied(array: Array) -> Array:
    """Another array with the same values, which is no view of `array` to an update."""
    return array._with_weak(True)._with_weak(False) if array.type.shape else array


# While `jit` traces, gives what stands for a NumPy array that is passed at each call.
lending: ContextVar[Callable[[np.ndarray], Array | None] | None] = ContextVar(
    "lending", default=None
)


def as_array(value: object) -> Array:
    """An `Array` of `value`, which is copied unless it is one. Python scalars become weak."""
    if isinstance(value, Array):
        if unused_updates:
            note_uses([value])
        return value
    if isinstance(value, Dim):
        return hooks.dimension_as_array(value)
    if is_guest(value):
        value = guest_values(value)
    if type(value) is not np.ndarray and has_own_arithmetic(type(value)):
        raise TypeError(
            located(
                f"a {type(value).__name__} has arithmetic of its own, which would be lost with any "
                "mask or unit. Pass plain values: np.asarray(x), x.filled(...) or the magnitude in "
                "a unit of your choice."
            )
        )
    if isinstance(value, np.ndarray):
        require_room_for(value)
        if (lend := lending.get()) and (borrowed := lend(value)) is not None:
            return borrowed
    # An `__array__` method may hand over its own memory even when it is asked for a copy.
    values = np.array(np.asarray(value) if hasattr(value, "__array__") else value, order="C")
    if values.dtype.kind == "O" and isinstance(value, int):
        raise OverflowError(located(f"{value} does not fit in 64 bits. Write it as a float."))
    if values.dtype.kind in "OUS" and not isinstance(value, np.ndarray):
        raise TypeError(
            located(
                f"{value!r:.60} (of type {type(value).__name__}) is not an array or a number. "
                "If it is an option, close over it or name it in jit's static_argnums."
            )
        )
    array = HostArray(values.astype(as_dtype(values.dtype), copy=False))
    array.weak = is_weak(value)
    return array


def strong(arrays: Iterable[Array]) -> list[Array]:
    return [with_weak(array, False) if array.weak else array for array in arrays]
