"""Fourier transforms as calls of machine code, one axis at a time, on the parts of complex arrays.

A length with small factors gets a plan: a list of steps, each with its table of roots of unity.
Any other length becomes a convolution, of a length that has a plan.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ferrule import primitives as prims
from ferrule.backends.cpu.library import fft_rows
from ferrule.backends.cpu.library import fft_steps as steps
from ferrule.backends.cpu.library.fft_steps import roots_of_unity
from ferrule.backends.llvm import link
from ferrule.backends.llvm.builder import Type, scalar_type
from ferrule.backends.llvm.target import target
from ferrule.core.array import Array, HostArray
from ferrule.core.dims import Shape, nominal, product
from ferrule.core.memory import require_memory
from ferrule.core.types import INDEX, ShapedArray
from ferrule.primitives.complex_functions import Parts, Unpacked, product_of, unpacked
from ferrule.primitives.native import LibraryFunction, Pointer, Table, native_call_p

_ODD_RADICES = (31, 29, 23, 19, 17, 13, 11, 7, 5, 3)
# Columns are transformed side by side: all at once if they stay in cache, or else in blocks.
_MOST_BLOCK_BYTES = 128 * 1024
_BLOCK_WIDTHS = (64, 32, 16, 8, 12, 20, 10)  # the best first
_NARROW_BLOCK, _FEWEST_BLOCKS = 16, 4  # wider ones must still leave work for several threads
_LONGEST_SHORT_ROW, _FEWEST_SHORT_ROWS = 32, 16
_PLANNING_BYTES = 16  # for each element, at the least: the roots of unity are found in complex128
_STEP_WORK, _POINT_WORK = 40, 12
_PAGE, _CACHE_LINE = 4096, 64


def has_fixed_lengths(
    shape: Shape, *, axes: Sequence[int], real_length: Any, **others: Any
) -> bool:
    lengths = [shape[axis] for axis in axes] + ([] if real_length is None else [real_length])
    return all(isinstance(length, int) and length > 0 for length in lengths)


def transform(
    x: Any, *, axes: Sequence[int], inverse: bool, real_length: int | None, scaling: float
) -> Array | Parts:
    """What `fft_p` gives, if it `has_fixed_lengths`."""
    lengths = (x.re if isinstance(x, Parts) else x).shape
    longest = max(real_length or 0, *(nominal(lengths[axis]) for axis in axes))
    require_memory(longest * _PLANNING_BYTES, f"planning a Fourier transform of length {longest}")
    complex_axes = sorted(axes if real_length is None else axes[:-1])
    if real_length is not None and not inverse:
        x = _along_last(_from_real, x, axes[-1])
    shape, last = x.re.shape, x.re.ndim - 1
    factor = (math.prod(shape[axis] for axis in complex_axes) * (real_length or 1)) ** -scaling
    if isinstance(x, Unpacked) and last in complex_axes and _radices(nominal(shape[last])):
        if len(axes) == 1:
            return _packed_to_packed(x.packed, inverse, factor)
        x, complex_axes = _packed_to_parts(x.packed, inverse), complex_axes[:-1]
    for axis in reversed(complex_axes):
        x = _backward(x, axis) if inverse else _forward(x, axis)
    if real_length is not None and inverse:
        return _along_last(functools.partial(_to_real, n=real_length, factor=factor), x, axes[-1])
    return _each(prims.mul, x, factor) if scaling else x


def _each(function: Callable[..., Array], x: Any, *arguments: Any) -> Any:
    if isinstance(x, Parts):
        return Parts(*(function(part, *arguments) for part in x))
    return function(x, *arguments)


def _along_last(function: Callable[[Any], Any], x: Any, axis: int) -> Any:
    last = (x.re if isinstance(x, Parts) else x).ndim - 1
    return _each(prims.moveaxis, function(_each(prims.moveaxis, x, axis, last)), last, axis)


def _backward(x: Parts, axis: int) -> Parts:
    """Exchanging the parts, before and after, turns the roots of unity the other way."""
    return Parts(*_forward(Parts(x.im, x.re), axis)[::-1])


def _forward(x: Parts, axis: int) -> Parts:
    shape, dtype = x.re.shape, x.re.dtype
    n, columns = nominal(shape[axis]), product(shape[axis + 1 :])
    if n == 1:
        return x
    if _radices(n) is None:
        return _along_last(_by_convolution, x, axis)
    if axis == len(shape) - 1 and _are_short_rows(shape):
        return Parts(*_across_rows(x, "parts"))
    if isinstance(columns, int) and 0 < columns * n * dtype.itemsize <= _MOST_BLOCK_BYTES:
        return Parts(*_call(_complex_plan(n, columns, dtype), x, axis, [shape[axis:]] * 2))
    for width in _BLOCK_WIDTHS:
        enough = width if width <= _NARROW_BLOCK else width * _FEWEST_BLOCKS
        if isinstance(columns, int) and columns >= enough and columns % width == 0:
            return _by_blocks(x, axis, columns // width, width)
    plan = _complex_plan(n, 1, dtype)
    return _along_last(lambda rows: Parts(*_call(plan, rows, len(shape) - 1, [(n,)] * 2)), x, axis)


def _by_blocks(x: Parts, axis: int, count: int, width: int) -> Parts:
    """Copy `count` blocks of columns apart, which costs less than transposing; transform each."""
    shape, n = x.re.shape, nominal(x.re.shape[axis])
    blocks = _each(prims.reshape, x, (*shape[:axis], n, count, width))
    blocks = _each(prims.moveaxis, blocks, axis, axis + 1)
    plan = _complex_plan(n, width, x.re.dtype)
    # After the first of several steps, the operand is not read again.
    aliases = ((0, 0), (1, 1)) if len(plan.chain) > 1 else ()
    blocks = Parts(*_call(plan, blocks, axis + 1, [(n, width)] * 2, aliases))
    return _each(prims.reshape, _each(prims.moveaxis, blocks, axis + 1, axis), shape)


def _packed_to_parts(packed: Array, inverse: bool) -> Parts:
    """Each row is taken apart as it is transformed, which saves a pass over memory."""
    n = nominal(packed.shape[-2])
    if _are_short_rows(packed.shape[:-1]):
        parts = _across_rows([packed], "packed", inverse)
    else:
        parts = _call(_packed_plan(n, inverse, packed.dtype), [packed], packed.ndim - 2, [(n,)] * 2)
    return Parts(*(parts[::-1] if inverse else parts))


def _packed_to_packed(packed: Array, inverse: bool, factor: float) -> Parts:
    n = nominal(packed.shape[-2])
    if _are_short_rows(packed.shape[:-1]):
        return unpacked(*_across_rows([packed], "packed", inverse, factor))
    plan = _packed_plan(n, inverse, packed.dtype, factor)
    return unpacked(*_call(plan, [packed], packed.ndim - 2, [(n, 2)]))


def _from_real(x: Array) -> Parts:
    last, n = x.ndim - 1, nominal(x.shape[-1])
    if _are_short_rows(x.shape):
        return Parts(*_across_rows([x], "real"))
    if _can_pair_up(n):
        return Parts(*_call(_plan_from_real(n, x.dtype), [x], last, [(n // 2 + 1,)] * 2))
    return _each(
        prims.slice_axis, _forward(Parts(x, prims.zeros_like(x)), last), last, 0, n // 2 + 1
    )


def _to_real(x: Parts, n: int, factor: float) -> Array:
    last = x.re.ndim - 1
    if _can_pair_up(n):
        return _call(_plan_to_real(n, x.re.dtype, factor), x, last, [(n,)])[0]
    # Each frequency stands for its mirror too. One that is its own mirror is real.
    frequencies = prims.iota(x.re.shape, last)
    is_own = prims.bitwise_or(prims.eq(frequencies, 0), prims.eq(prims.mul(frequencies, 2), n))
    re, im = _each(prims.mul, x, 2)
    doubled = Parts(prims.select(is_own, x.re, re), prims.select(is_own, 0, im))
    return prims.mul(_backward(_each(_padded, doubled, n), last).re, factor)


def _can_pair_up(n: int) -> bool:
    """Whether `n` real numbers can be transformed as half as many complex ones."""
    return n % 2 == 0 and n > 2 and _radices(n) is not None


def _are_short_rows(shape: Shape) -> bool:
    """Whether a row is too short to fill vectors, and there are rows enough to fill them."""
    n = nominal(shape[-1])
    return 1 < n <= _LONGEST_SHORT_ROW and nominal(product(shape[:-1])) >= _FEWEST_SHORT_ROWS


def _across_rows(
    given: Sequence[Array], form: str, inverse: bool = False, factor: float | None = None
) -> list[Array]:
    """One row in each lane. With a `factor`, the result is scaled by it and packed."""
    dtype, shape = given[0].dtype, given[0].shape[:-1] if form == "packed" else given[0].shape
    n, rows, type = nominal(shape[-1]), product(shape[:-1]), _vector(_FEWEST_SHORT_ROWS, dtype)
    plan, kept = _complex_plan(n, type.lanes, dtype), n // 2 + 1 if form == "real" else n
    items = [(kept,)] * 2 if factor is None else [(n, 2)]
    results = native_call_p(
        *(prims.reshape(x, (rows, *x.shape[len(shape) - 1 :])) for x in given),
        function=fft_rows.function(type, form, factor is not None, plan.work // type.lanes + 4 * n),
        batch=(rows,),
        results=tuple(ShapedArray(item, dtype) for item in items),
        scratch=(ShapedArray((fft_rows.COPIES * n * type.lanes + plan.scratch.size,), dtype),),
        values=(
            plan.table.pointer,
            *((INDEX, int(word)) for word in (n, inverse, np.float64(factor or 1).view(INDEX))),
        ),
        aliases=(),
        parallel=True,
    )
    return [prims.reshape(x, (*shape[:-1], *x.shape[1:])) for x in results]


def _by_convolution(x: Parts) -> Parts:
    """Bluestein's algorithm: as `2jk = j² + k² - (k - j)²`, the sum is a convolution of chirps."""
    last, n = x.re.ndim - 1, nominal(x.re.shape[-1])
    length = min(odd << ((2 * n - 2) // odd).bit_length() for odd in (1, 3, 5))
    chirp = roots_of_unity(np.arange(n) ** 2 % (2 * n), 2 * n)
    wrapped = np.concatenate([chirp, np.zeros(length - 2 * n + 1), chirp[:0:-1]]).conj()
    spectrum = _forward(_each(_padded, _times(x, chirp), length), last)
    convolved = _backward(_times(spectrum, np.fft.fft(wrapped, norm="forward")), last)
    return _times(_each(prims.slice_axis, convolved, last, 0, n), chirp)


def _padded(x: Array, length: int) -> Array:
    return prims.update_slice(prims.full((*x.shape[:-1], length), 0, x.dtype), x, [0] * x.ndim)


def _times(x: Parts, row: np.ndarray) -> Parts:
    factors = Parts(*(HostArray(part.astype(x.re.dtype)) for part in (row.real, row.imag)))
    return product_of(prims.mul, x, _each(prims.broadcast_to, factors, x.re.shape))


# --- Plans.


class _Step(NamedTuple):
    code: Callable[[], link.Library]
    table: np.ndarray
    length: int
    stride: int


class _Plan:
    """Steps as the driver reads them. Between two of them there are `points` complex numbers."""

    def __init__(self, chain: Sequence[_Step], points: int, dtype: np.dtype[Any]) -> None:
        # Quarters that were whole pages apart would compete for the same sets of the cache.
        quarter = -(-points * dtype.itemsize // _PAGE) * _PAGE + _PAGE // 4 + _CACHE_LINE
        words: list[int | Pointer] = [len(chain), quarter]
        for code, table, length, stride in chain:
            words += [Pointer(code().address("step"), code), Pointer(table.ctypes.data, table)]
            words += [length, stride]
        self.chain, self.table = chain, Table(words)
        self.work = len(chain) * (_STEP_WORK + _POINT_WORK * points // _vector(points, dtype).lanes)
        self.scratch = ShapedArray((4 * quarter // dtype.itemsize,), dtype)


def _call(
    plan: _Plan,
    parts: Sequence[Array],
    axis: int,
    results: Sequence[Shape],
    aliases: tuple[tuple[int, int], ...] = (),
) -> list[Array]:
    """Run `plan` for each index of the axes before `axis`."""
    shape, dtype = parts[0].shape, parts[0].dtype
    return native_call_p(
        *parts,
        function=_driver(len(parts), len(results), plan.work),
        batch=shape[:axis],
        results=tuple(ShapedArray(item, dtype) for item in results),
        scratch=(plan.scratch,),
        values=(plan.table.pointer,),
        aliases=aliases,
        parallel=True,
    )


@functools.cache
def _driver(operands: int, results: int, work: int) -> LibraryFunction:
    library = steps.compiled_driver(operands, results)
    return LibraryFunction("fft", lambda: library().address("run"), work)


def _cached_plan(make: Callable[..., _Plan]) -> Callable[..., _Plan]:
    """The latest plans are used again, but only for vectors of the same width."""
    cached = functools.lru_cache(maxsize=16)(lambda width, *arguments: make(*arguments))
    return lambda *arguments: cached(target().vector_bytes, *arguments)


@_cached_plan
def _complex_plan(n: int, columns: int, dtype: np.dtype[Any]) -> _Plan:
    return _Plan(_passes(n, columns, dtype), n * columns, dtype)


@_cached_plan
def _packed_plan(n: int, inverse: bool, dtype: np.dtype[Any], factor: float | None = None) -> _Plan:
    """With a `factor`, the result is scaled by it and packed."""
    packing = [] if factor is None else [_pairing(steps.unpair, n, inverse, dtype, factor)]
    chain = [_pairing(steps.pair_up, n, inverse, dtype), *_passes(n, 1, dtype), *packing]
    return _Plan(chain, n, dtype)


@_cached_plan
def _plan_from_real(n: int, dtype: np.dtype[Any]) -> _Plan:
    half = n // 2
    first, last = _pairing(steps.pair_up, half, False, dtype), _mirroring(half, False, dtype)
    return _Plan([first, *_passes(half, 1, dtype), last], half, dtype)


@_cached_plan
def _plan_to_real(n: int, dtype: np.dtype[Any], factor: float) -> _Plan:
    half = n // 2
    first, last = _mirroring(half, True, dtype), _pairing(steps.unpair, half, True, dtype, factor)
    return _Plan([first, *_passes(half, 1, dtype), last], half, dtype)


def _pairing(
    write: Callable[..., None], n: int, inverse: bool, dtype: np.dtype[Any], factor: float = 1
) -> _Step:
    code = steps.compiled_step(write, _vector(n, dtype), int(inverse))
    return _Step(code, np.array([factor], dtype), n, 1)


def _mirroring(half: int, inverse: bool, dtype: np.dtype[Any]) -> _Step:
    factors = -1j * roots_of_unity(np.arange(half)[None], 2 * half)
    code = steps.compiled_step(
        steps.tangle if inverse else steps.untangle, _vector(half - 1, dtype)
    )
    return _Step(code, _table(factors.conj() if inverse else factors, dtype), half, 1)


def _passes(n: int, stride: int, dtype: np.dtype[Any]) -> list[_Step]:
    passes = []
    for radix in _radices(n) or ():
        count = n // radix
        if count == 1:
            write, span = steps.last_pass, stride
        else:
            write, span = (steps.first_pass, count) if stride == 1 else (steps.strided_pass, stride)
        table = _table(roots_of_unity(np.outer(np.arange(1, radix), np.arange(count)), n), dtype)
        code = steps.compiled_step(write, _vector(span, dtype), radix)
        passes.append(_Step(code, table, count, stride))
        n, stride = count, stride * radix
    return passes


def _radices(n: int) -> list[int] | None:
    """Factors of `n` that have butterflies. Even ones go first, so that strides suit vectors."""
    twos = (n & -n).bit_length() - 1
    radices, rest = [4] * (twos // 2), n >> twos
    if twos % 2:
        radices[-1:] = [8 if radices else 2]
    for radix in _ODD_RADICES:
        while rest % radix == 0:
            radices.append(radix)
            rest //= radix
    return radices if rest == 1 else None


def _table(rows: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    return np.ascontiguousarray(np.stack([rows.real, rows.imag], 1), dtype)


def _vector(span: int, dtype: np.dtype[Any]) -> Type:
    """The widest vector that is no longer than `span`."""
    lanes = min(target().vector_bytes // dtype.itemsize, 1 << (span.bit_length() - 1))
    return Type(scalar_type(dtype), lanes)
