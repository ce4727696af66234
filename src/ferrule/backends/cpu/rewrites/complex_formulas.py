"""What each operation on complex values becomes, in real operations on their two parts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ferrule import primitives as prims
from ferrule.backends.cpu.library.product_kinds import is_contraction, packed_p
from ferrule.backends.cpu.library.sort import complex_argsort
from ferrule.control import loops
from ferrule.core.array import Array
from ferrule.core.dims import Size, nominal, product
from ferrule.core.primitive import Primitive
from ferrule.core.types import real_dtype
from ferrule.primitives.complex_functions import FUNCTIONS, Parts, Unpacked, product_of, unpacked
from ferrule.primitives.products import DimensionNumbers, free_axes

# A long product is taken as so many partial ones, which fill vectors and hide their latency.
_SIDE_BY_SIDE = 32


def _convert(x: Array | Parts, *, new_dtype: np.dtype[Any]) -> Parts:
    parts = x if isinstance(x, Parts) else (x, prims.zeros_like(x))
    return Parts(*(prims.convert(part, real_dtype(new_dtype)) for part in parts))


def _complex(re: Array, im: Array) -> Parts:
    dtype, shape = np.promote_types(re.dtype, np.float32), re.shape or im.shape
    return Parts(*(prims.broadcast_to(prims.convert(part, dtype), shape) for part in (re, im)))


def _product(z: Parts, *, axes: Sequence[int]) -> Parts:
    shape = z.re.shape
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    n, rest = product(shape[axis] for axis in axes), tuple(shape[axis] for axis in kept)
    rows = [prims.reshape(prims.transpose(part, [*axes, *kept]), (n, *rest)) for part in z]

    def ones(*shape: Size) -> list[Array]:
        return [prims.full(shape, part, z.re.dtype) for part in (1, 0)]

    def multiplied(rows: Sequence[Array]) -> Parts:
        def step(total: Parts, row: Parts) -> tuple[Parts, None]:
            return product_of(prims.mul, total, row), None

        return loops.scan(step, Parts(*ones(*rows[0].shape[1:])), Parts(*rows))[0]

    if nominal(product(rest)) < _SIDE_BY_SIDE and nominal(n) >= 4 * _SIDE_BY_SIDE:
        steps = (n + _SIDE_BY_SIDE - 1) // _SIDE_BY_SIDE
        pairs = zip(ones(steps * _SIDE_BY_SIDE, *rest), rows, strict=True)
        padded = (prims.update_slice(one, part, [0] * part.ndim) for one, part in pairs)
        rows = list(multiplied([prims.reshape(x, (steps, _SIDE_BY_SIDE, *rest)) for x in padded]))
    return multiplied(rows)


def side_by_side(parts: Sequence[Array], axis: int) -> Array:
    shape = parts[0].shape
    return prims.concatenate(
        [prims.reshape(x, (*shape[:axis], 1, *shape[axis:])) for x in parts], axis
    )


def _dot(a: Parts, b: Parts, *, dimension_numbers: DimensionNumbers) -> Parts:
    """One real contraction, with each element of the smaller operand as [[re, im], [-im, re]].

    The other operand and the result then keep their parts side by side, as NumPy stores them.
    """
    if not is_contraction(a.re, b.re, dimension_numbers):
        return product_of(prims.dot_general_p, a, b, dimension_numbers=dimension_numbers)
    summed, batch = dimension_numbers
    columns = free_axes(b.re.ndim, 1, dimension_numbers)
    if nominal(a.re.size) < nominal(b.re.size):
        swapped = _dot(b, a, dimension_numbers=(summed[::-1], batch[::-1]))
        first, middle = len(batch[0]), len(batch[0]) + len(columns)
        order = (*range(first), *range(middle, swapped.re.ndim), *range(first, middle))
        return Parts(*(prims.transpose(part, order) for part in swapped))
    re, im = (prims.transpose(part, (*batch[1], *summed[1], *columns)) for part in b)
    cut = re.ndim - len(columns)
    halves = [side_by_side(row, re.ndim) for row in ((re, im), (prims.neg(im), re))]
    right = side_by_side(halves, cut)
    right = prims.reshape(right, (*right.shape[: cut + 1], 2 * product(re.shape[cut:])))
    left = a.packed if isinstance(a, Unpacked) else packed_p(side_by_side(a, a.re.ndim))
    pairs = (*summed[0], a.re.ndim), range(len(batch[1]), cut + 1)
    result = prims.dot_general(left, right, pairs, (batch[0], range(len(batch[1]))))
    return unpacked(prims.reshape(result, (*result.shape[:-1], *re.shape[cut:], 2)))


_WITH_A_FUNCTION = (
    *(prims.div, prims.integer_pow, prims.power, prims.sign, prims.sqrt, prims.exp, prims.expm1),
    *(prims.log, prims.log2, prims.log10, prims.log1p, prims.exp2),
    *(prims.asin, prims.acos, prims.atan, prims.asinh, prims.acosh, prims.atanh),
    *(prims.sin, prims.cos, prims.tan, prims.sinh, prims.cosh, prims.tanh),
)
FORMULAS: dict[Primitive, Callable[..., Array | Parts]] = {
    prims.real: lambda x: x.re,
    prims.imag: lambda x: x.im,
    prims.conj: lambda x: Parts(x.re, prims.neg(x.im)),
    prims.make_complex: _complex,
    prims.convert_element_type_p: _convert,
    prims.absolute: lambda x: prims.hypot(*x),
    prims.eq: lambda a, b: prims.bitwise_and(*map(prims.eq, a, b)),
    prims.ne: lambda a, b: prims.bitwise_or(*map(prims.ne, a, b)),
    prims.reduce_prod_p: _product,
    prims.argsort_p: complex_argsort,
    prims.mul: functools.partial(product_of, prims.mul),
    prims.dot_general_p: _dot,
    **{p: FUNCTIONS[p.name] for p in _WITH_A_FUNCTION},
}
