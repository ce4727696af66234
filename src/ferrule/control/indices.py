"""What is known of the integers in a nest of loops, and so of the elements that it touches."""

from __future__ import annotations

from collections import defaultdict
from typing import TypeAlias

import numpy as np

from ferrule import primitives as prims
from ferrule.core import dims
from ferrule.core.affine import ONE, ZERO, Affine, Integers
from ferrule.core.dims import Size
from ferrule.core.program import Atom, Constant, Equation, Program
from ferrule.primitives.logic import length_p

# The first and last index along each axis. A flat array also has the rows and columns of each width
# that its index suggests, under the keys (width, 0) and (width, 1).
Window: TypeAlias = dict[int | tuple[int, int], tuple[Affine, Affine]]


class Indices:
    """The integer scalars of one program, as forms that are right but for wrapping around."""

    def __init__(self, integers: Integers, program: Program, inputs: dict[int, Affine]) -> None:
        self._integers = integers
        self._forms: dict[Atom, Affine] = {program.inputs[n]: x for n, x in inputs.items()}
        self._producers: dict[Atom, Equation] = {}
        self._checked: set[tuple[Atom, Size]] = set()
        self.consumers: dict[Atom, list[Equation | None]] = defaultdict(list)
        for consumer in (*program.equations, None):
            for atom in consumer.inputs if consumer else program.outputs:
                self.consumers[atom].append(consumer)

    def form(self, x: Atom) -> Affine | None:
        if x.type.shape or x.type.dtype.kind not in "biu":
            return None
        if isinstance(x, Constant):
            return Affine(int(x.array))
        if x not in self._forms:
            limits = None if x.type.dtype.kind == "b" else np.iinfo(x.type.dtype.name)
            ends = (Affine(limits.min), Affine(limits.max)) if limits else (ZERO, ONE)
            self._forms[x] = self._integers.new(*ends)
        return self._forms[x]

    def exact(self, x: Atom) -> Affine | None:
        form = self.form(x)
        return form if form and self._integers.fits(form, x.type.dtype) else None

    def follow(self, equation: Equation) -> None:
        self._producers.update(dict.fromkeys(equation.outputs, equation))
        if equation.primitive.multiple_results:
            return
        (result,) = equation.outputs
        is_integer = not result.type.shape and result.type.dtype.kind in "biu"
        if is_integer and (form := self._result(equation, result.type.dtype.kind == "b")):
            self._forms[result] = form

    def _result(self, equation: Equation, is_boolean: bool) -> Affine | None:
        primitive, inputs, integers = equation.primitive, equation.inputs, self._integers
        if primitive is prims.dimension_p:
            return Affine(equation.params["size"])
        a, b, c, *_ = *map(self.form, inputs), None, None, None
        if primitive is prims.select and a in (ZERO, ONE):
            return b if a == ONE else c
        if is_boolean:
            return ONE if primitive is prims.eq and a and a == b else None
        if primitive in (prims.add, prims.sub) and a and b:
            return a.plus(b, 1 if primitive is prims.add else -1)
        if primitive is prims.mul and a and b and not (a.scales and b.scales):
            return ZERO.plus(a, b.offset) if a.scales else ZERO.plus(b, a.offset)
        if primitive is prims.neg and a:
            return ZERO.plus(a, -1)
        if primitive in (prims.convert_element_type_p, length_p):
            return self.exact(inputs[0])
        if primitive is prims.check_bounds_p and b == ONE:
            self._checked.add((equation.outputs[0], size := equation.params["size"]))
            if size != 1 and (a := self.exact(inputs[0])) and integers.is_less(Affine(-1), a):
                return a
            return ZERO if size == 1 else integers.new(ZERO, Affine(size - 1))
        if primitive in (prims.minimum, prims.maximum):
            a, b = map(self.exact, inputs)
            sign = 1 if primitive is prims.minimum else -1
            return a and b and ZERO.plus(self._minimum(*(ZERO.plus(x, sign) for x in (a, b))), sign)
        return None

    def _minimum(self, a: Affine, b: Affine) -> Affine:
        integers = self._integers
        for low, high in ((a, b), (b, a)):
            if integers.is_less(low, high.shifted(1)):
                return low
        # The operand that follows a counter is the tighter bound, as in a band.
        sizes = [dims.upper_bound(integers.greatest(x)) for x in (a, b)]
        is_data = 2**30 < max(sizes) < np.inf
        last = (a, b)[sizes[1] < sizes[0]] if is_data else max(a, b, key=lambda x: len(x.scales))
        return integers.new(Affine(dims.minimum(*map(integers.least, (a, b)))), last)

    def window(self, equation: Equation) -> Window:
        """What a read or an update touches of its first operand, along the axes that are known."""
        if equation.primitive not in (prims.slice_p, prims.update_slice_p):
            return {}
        is_read, whole = equation.primitive is prims.slice_p, equation.inputs[0].type.shape
        sizes = (equation.outputs[0] if is_read else equation.inputs[1]).type.shape
        traced = iter(equation.inputs[1 if is_read else 2 :])
        counts = self._unmasked(equation.outputs[0]) if is_read else {}
        window: Window = {}
        for axis, start in enumerate(equation.params["starts"]):
            stride, index = equation.params["strides"][axis], start is None and next(traced)
            first = self.form(index) if index else Affine(start)
            assert first is not None
            last = first.shifted((sizes[axis] - 1) * stride)
            if (sizes[axis] == 1 and (index, whole[axis]) in self._checked) or (
                self._integers.is_less(Affine(-1), first)
                and self._integers.is_less(last, Affine(whole[axis]))
            ):  # or else it may be clamped
                last = first.plus(counts[axis].shifted(-1), stride) if axis in counts else last
                window[axis] = first, last
        return window | self._as_rows(*window[0]) if len(whole) == len(window) == 1 else window

    def _unmasked(self, x: Atom) -> dict[int, Affine]:
        """How much of an axis counts, if `x` is used only as `where(arange(n) < count, x, 0)`."""
        use, *others = self.consumers[x] or [None]
        if others or use is None or use.primitive is not prims.select or use.inputs[1] is not x:
            return {}
        test = self._producers.get(use.inputs[0])
        if test is None or test.primitive is not prims.lt:
            return {}
        made, axes = self._producers.get(test.inputs[0]), (0,)
        if made and made.primitive is prims.broadcast_in_dim_p:
            axes, made = made.params["broadcast_dimensions"], self._producers.get(made.inputs[0])
        if made is None or made.primitive is not prims.iota_p:
            return {}
        count = self.exact(test.inputs[1])
        return {axes[0]: count} if count and made.params["size"] == x.type.shape[axes[0]] else {}

    def _as_rows(self, first: Affine, last: Affine) -> Window:
        """`a[i * n + j]`, as C and Fortran index a matrix, has the row `i` and the column `j`."""
        window: Window = {}
        scales = {n: scale for n, scale in first.scales.items() if isinstance(scale, int)}
        for width in set(map(abs, scales.values())) - {1}:
            nearest = {n: (scale + (width - 1) // 2) // width for n, scale in scales.items()}
            row = ZERO.plus(Affine(0, nearest))
            row = row.shifted(self._integers.least(first.plus(row, -width)) // width)
            columns = first.plus(row, -width), last.plus(row, -width)
            if self._integers.is_less(columns[1], Affine(width)):
                window[width, 0], window[width, 1] = (row, row), columns
        return window
