"""A small function in front of a native one, which prepares the memory of each item.

It zeroes results and scratch, since generated adjoints add into them, and copies the operands that
the function may write to. It takes a number narrower than an int as an int, and passes it on as the
platform's convention has it. Eager code and both back ends then make one and the same call.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import numpy as np

from ferrule.backends.llvm import link
from ferrule.backends.llvm.builder import I1, I8, I32, I64, PTR, Module, Type, constant, scalar_type
from ferrule.core.dims import Dim, Size
from ferrule.core.types import INDEX, ShapedArray
from ferrule.primitives.native import Pointer

ByValue: TypeAlias = Pointer | tuple[np.dtype[Any], float | Dim]

# Up to this size a block is written by a few stores, with no call.
_MOST_BYTES_INLINE = 128
_INT = np.dtype(np.int32)


def is_narrow(value: ByValue) -> bool:
    return not isinstance(value, Pointer) and value[0].itemsize < _INT.itemsize


def with_entry(
    address: int,
    arrays: Sequence[ShapedArray],
    values: Sequence[ByValue],
    zeroed: Sequence[int],
    copied: Collection[int],
) -> tuple[int, tuple[ByValue, ...]]:
    """The function to call in place of the one at `address`, and its values.

    `arrays` are the types of one item, which `zeroed` and `copied` number. After their pointers, it
    takes one to scratch for each copy.
    """
    sizes = {n: arrays[n].size * arrays[n].dtype.itemsize for n in (*zeroed, *copied)}
    blocks = tuple((n, n in copied, _inline(size)) for n, size in sizes.items())
    dtypes = tuple(INDEX if isinstance(x, Pointer) else x[0] for x in values)
    widened = [x if isinstance(x, Pointer) or not is_narrow(x) else (_INT, x[1]) for x in values]
    given = [(INDEX, size) for size in sizes.values() if _inline(size) is None]
    entry = _entry(len(arrays), dtypes, blocks).address("entry")
    return entry, (*widened, *given, Pointer(address))


def _inline(size: Size) -> int | None:
    return size if isinstance(size, int) and size <= _MOST_BYTES_INLINE else None


@functools.cache
def _entry(
    num_arrays: int,
    dtypes: tuple[np.dtype[Any], ...],
    blocks: tuple[tuple[int, bool, int | None], ...],
) -> link.Library:
    """A block is an array's number, whether it is copied, and its bytes unless they are passed."""
    groups = (
        [PTR] * num_arrays,
        [PTR for _, copied, _ in blocks if copied],
        [I32 if x.itemsize < _INT.itemsize else Type(scalar_type(x)) for x in dtypes],
        [I64 for *_, size in blocks if size is None],
    )
    f = Module().function("entry", "i32", [*(x for group in groups for x in group), PTR], False)
    parameters = iter(f.parameters)
    arrays, copies, values, sizes = ([next(parameters) for _ in group] for group in groups)
    volatile = constant(False, I1)
    for n, copied, size in blocks:
        length = sizes.pop(0) if size is None else constant(size, I64)
        if copied:
            f.call("llvm.memcpy.p0.p0.i64", None, copies[0], arrays[n], length, volatile)
            arrays[n] = copies.pop(0)
        else:
            f.call("llvm.memset.p0.i64", None, arrays[n], constant(0, I8), length, volatile)
    f.ret(f.call(next(parameters), I32, *arrays, *map(f.as_argument, values, dtypes)))
    return link.load(link.compile_object(f.module.text()), {}, ["entry"])
