"""How far apart two traced integers are, where that does not depend on their values.

This gives `x[i * 3:(i + 1) * 3]` its length. The operations that made the two ends are read back
as a polynomial, in which anything but a sum or a product is an unknown.
"""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from ferrule import primitives as prims
from ferrule.core import dims
from ferrule.core.array import Array, HostArray
from ferrule.core.dims import Dim, Size
from ferrule.core.primitive import Builtin
from ferrule.core.program import Equation
from ferrule.core.types import INDEX
from ferrule.transforms.origins import operands_of, origin_of
from ferrule.transforms.stage import StagedTracer

# Looking further back than this, or at larger products, would only slow tracing down.
_MOST_DEPTH = 32
_MOST_FACTORS = 12
_UNKNOWN = "?"  # no name in shapes= can have it

# For each axis of a value, the `vmap` whose batch axis it is.
Batch = tuple[Hashable, ...]


def distance(start: Array, stop: Array) -> Size | None:
    """`stop - start`, for two integer scalars; None if it depends on traced values."""
    difference = prims.sub(prims.convert(stop, INDEX), prims.convert(start, INDEX))
    form = _Reader().polynomial(difference, (), _MOST_DEPTH)
    return None if _UNKNOWN in str(form) else form


def _factor_count(size: Size) -> int:
    return sum(len(monomial) for monomial, _ in size.terms) if isinstance(size, Dim) else 0


class _Reader:
    def __init__(self) -> None:
        # Loading `vmap`'s machinery would take a third of the time of importing Ferrule.
        from ferrule.transforms.batch import BatchTracer

        self._batched = BatchTracer
        self._polynomials: dict[Hashable, Size] = {}
        self._variables: dict[Hashable, int] = {}
        self._numbers: dict[Hashable, int] = {}

    def polynomial(self, x: Array, batch: Batch, depth: int) -> Size:
        x, equation = origin_of(x)
        if isinstance(x, self._batched):
            return self.polynomial(x.value, (*batch[: x.axis], x.owner, *batch[x.axis :]), depth)
        if isinstance(x, HostArray) and x.size and np.all(x.values == x.values.flat[0]):
            return int(x.values.flat[0])
        key = (self._number(x, depth), batch)
        if key not in self._polynomials:
            form = self._expanded(x, equation, batch, depth - 1) if equation and depth else None
            unknown = dims.symbol(f"{_UNKNOWN}{len(self._polynomials)}")
            self._polynomials[key] = unknown if form is None else form
        return self._polynomials[key]

    def _expanded(self, x: Array, equation: Equation, batch: Batch, depth: int) -> Size | None:
        primitive, params, operands = equation.primitive, equation.params, operands_of(x, equation)
        if primitive is prims.dimension_p:
            return params["size"]
        if primitive is prims.broadcast_in_dim_p:
            kept = tuple(batch[axis] for axis in params["broadcast_dimensions"])
            return self.polynomial(operands[0], kept, depth)
        if primitive is prims.transpose_p:
            order = params["permutation"]
            moved = tuple(batch[order.index(axis)] for axis in range(x.ndim))
            return self.polynomial(operands[0], moved, depth)
        if primitive is prims.convert_element_type_p:
            source = operands[0].dtype
            widens = source.kind in "iu" and source.itemsize <= x.dtype.itemsize
            return self.polynomial(operands[0], batch, depth) if widens else None
        if primitive not in (prims.add, prims.sub, prims.mul, prims.neg):
            return None
        a, *rest = (self.polynomial(y, batch if y.shape else (), depth) for y in operands)
        if primitive is prims.neg:
            return -a
        (b,) = rest
        if primitive is prims.mul:
            return a * b if min(_factor_count(a), _factor_count(b)) == 0 or _small(a, b) else None
        return a + b if primitive is prims.add else a - b

    def _number(self, x: Array, depth: int) -> int:
        """The same for values that are computed in the same way, as in `x[s[0]:s[0] + 3]`."""
        x, equation = origin_of(x)
        if isinstance(x, HostArray):
            return self._numbered((x.type, x.values.tobytes() if x.values.size < 64 else id(x)))
        if isinstance(x, self._batched):
            return self._numbered((x.owner, x.axis, self._number(x.value, depth)))
        if not isinstance(x, StagedTracer):
            return self._numbered(id(x))
        if x.variable not in self._variables:
            recipe: Hashable = x.variable
            if (
                equation
                and depth
                and isinstance(equation.primitive, Builtin)
                and not equation.effects
            ):
                inputs = [self._number(y, depth - 1) for y in operands_of(x, equation)]
                result = equation.outputs.index(x.variable)
                recipe = (equation.primitive, result, *inputs, *equation.params.items())
            self._variables[x.variable] = self._numbered(recipe)
        return self._variables[x.variable]

    def _numbered(self, recipe: Hashable) -> int:
        return self._numbers.setdefault(recipe, len(self._numbers))


def _small(a: Size, b: Size) -> bool:
    return _factor_count(a) + _factor_count(b) <= _MOST_FACTORS
