"""`Kernel`: a primitive whose operands are cast and broadcast before any rule sees them.

Casting and broadcasting are ordinary operations, so their derivatives (the sum over a broadcast
axis, say) need nothing from the kernel's rules.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ferrule import primitives as prims
from ferrule.control.eager import compile_and_run, jit_disabled
from ferrule.core.array import Array, HostArray, is_weak
from ferrule.core.dims import Size, product
from ferrule.core.primitive import Axes, Operands, Params, Primitive, bind_all, impl_results
from ferrule.core.source import located
from ferrule.core.types import ShapedArray, as_dtype
from ferrule.extend.signatures import Signature
from ferrule.numpy.conversion import Operand, as_operand, cast, to_array
from ferrule.numpy.promotion import common_dtype
from ferrule.primitives.size_checks import requiring
from ferrule.transforms.weak import can_adopt

# A Python loop over about this many items takes as long as compiling a native one.
_MOST_ITEMS_IN_PYTHON = 4000


def def_leading_batch(primitive: Primitive) -> None:
    """Batch a primitive that takes any leading axes, the same on every operand, by adding one."""

    @primitive.def_batching
    def rule(operands: Operands, axes: Axes, /, **params: object) -> tuple[object, object]:
        size = prims.batch_size(operands, axes)
        leading = [prims.batch_at(x, axis, size) for x, axis in zip(operands, axes, strict=True)]
        results = bind_all(primitive, leading, params)
        return (results, [0] * len(results)) if primitive.multiple_results else (results[0], 0)


def require_size(x: Array, size: Size, message: str) -> Array:
    """`x`, provided that `size` is not negative. Otherwise this raises `ShapeError(message)`.

    A symbolic size is checked at each call of the compiled function, if that makes use of `x`.
    """
    return requiring(x, size, message)


class Dtypes(NamedTuple):
    """A dtype for each operand of a kernel, and one for each result."""

    operands: tuple[np.dtype[Any], ...]
    results: tuple[np.dtype[Any], ...]


class Kernel(Primitive):
    """A primitive with a gufunc `signature`, from which its shape and batching rules follow.

    A call casts the operands to the narrowest of `dtypes` that loses nothing, and broadcasts their
    leading axes. With no `dtypes` the operands keep theirs, and the results have the common one.
    With no signature nothing is broadcast, and both rules are yours to give.
    """

    def __init__(
        self,
        name: str,
        signature: Signature | None,
        dtypes: Iterable[Dtypes] = (),
        *,
        effect: bool = False,
    ) -> None:
        if not isinstance(signature, Signature | None):
            raise TypeError(
                located(
                    f"{name} was given the signature {signature!r:.60}. "
                    'Parse it first, as in Signature("(n)->(n)").'
                )
            )
        super().__init__(name, signature is not None and len(signature.results) != 1, effect)
        self.signature = signature
        self.dtypes = tuple(_parsed_dtypes(name, choice) for choice in dtypes)
        if signature is not None:
            for choice in self.dtypes:
                if list(map(len, choice)) != [len(signature.operands), len(signature.results)]:
                    listed = "->".join(",".join(map(str, side)) for side in choice)
                    raise ValueError(
                        located(
                            f"{listed} does not fit the signature {signature} of {name}. "
                            "Give one dtype for each operand and each result."
                        )
                    )
            self.def_abstract_eval(self._abstract_eval)
            if signature.operands:
                def_leading_batch(self)

    def bind(self, /, *operands: object, **params: object) -> Any:
        params = self._static(params)
        results = bind_all(self, self._prepare(operands, params), params)
        return results if self.multiple_results else results[0]

    __call__ = bind

    def dtypes_of(self, operands: Sequence[Array | ShapedArray]) -> Dtypes:
        """The entry of `dtypes` to which the operands of a rule have been cast."""
        found = tuple(x.dtype for x in operands)
        for choice in self.dtypes:
            if choice.operands == found:
                return choice
        if self.dtypes:
            listed = ", ".join(map(str, found))
            raise TypeError(located(f"{self.name} has no function for ({listed})."))
        count = len(self.signature.results) if self.signature else 1
        return Dtypes(found, (np.result_type(*found or [float]),) * count)

    def checked_results(self, returned: object, types: Sequence[ShapedArray]) -> list[np.ndarray]:
        """Copies of what a Python function `returned`; raises unless they have these types."""
        return impl_results(self, returned, types)

    # What a subclass may override.

    def check_call(self, operands: list[Array], params: Params) -> list[Array]:
        """Raise if a call is wrong, or give the operands to bind. They are cast and broadcast."""
        return operands

    def runs_natively(self) -> bool:
        """Whether eager calls run the CPU lowering too, so that a large batch may be compiled."""
        return "cpu" in self.lowerings and "impl" not in self.rules

    def describe_types(self) -> str:
        """For errors, where the user declared the types of the results."""
        return f"its signature {self.signature}"

    def _abstract_eval(self, /, *operands: ShapedArray, **params: object) -> object:
        assert self.signature is not None
        match = self.signature.match(self.name, [x.shape for x in operands], params)
        pairs = zip(match.results, self.dtypes_of(operands).results, strict=True)
        types = [ShapedArray((*match.batch, *core), dtype) for core, dtype in pairs]
        return types if self.multiple_results else types[0]

    def _prepare(self, operands: Sequence[Any], params: Params) -> list[Array]:
        given = list(map(as_operand, operands))
        if self.signature is None:
            return self.check_call(self._cast(given), params)
        shapes = [x.shape if isinstance(x, Array) else () for x in given]
        batch = self.signature.match(self.name, shapes, params).batch
        arrays = [
            prims.broadcast_to(x, (*batch, *x.shape[x.ndim - len(core) :]))
            for x, core in zip(self._cast(given), self.signature.operands, strict=True)
        ]
        return self.check_call(arrays, params)

    def _cast(self, operands: Sequence[Operand]) -> list[Array]:
        if self.dtypes:
            return list(map(_cast, operands, _narrowest(self.name, operands, self.dtypes).operands))
        # Only a Python number is converted, and only if it would otherwise widen the result.
        common = common_dtype(False, *operands)
        return [
            _cast(x, common if is_weak(x) and np.result_type(own, common) != common else own)
            for x, own in zip(operands, map(common_dtype, operands), strict=True)
        ]

    def _evaluate(self, operands: Operands, params: Params) -> list[Array]:
        if self.signature is not None and self.runs_natively() and not jit_disabled.get():
            batch = self.signature.match(self.name, [x.shape for x in operands], params).batch
            if product(batch) > _MOST_ITEMS_IN_PYTHON:
                return compile_and_run(self, operands, params)
        return super()._evaluate(operands, params)

    def _is_own(self, kind: str) -> bool:
        """Whether this rule is a method of the kernel, and so not one that its user wrote."""
        return getattr(self.rules.get(kind), "__self__", None) is self

    def _describe(self, kind: str) -> str:
        return f"the kernel {self.name}" if self._is_own(kind) else super()._describe(kind)

    def _promise(self) -> str:
        return self.describe_types() if self._is_own("abstract_eval") else super()._promise()


def _parsed_dtypes(name: str, choice: Dtypes) -> Dtypes:
    sides = choice if isinstance(choice, (tuple, list)) else ()
    if len(sides) != 2 or not all(isinstance(side, (tuple, list)) for side in sides):
        raise TypeError(
            located(
                f"{name} has {choice!r:.60} among its dtypes. Give a list of Dtypes, each of two "
                'tuples, as in [Dtypes(("float64",), ("float64",))].'
            )
        )
    return Dtypes(*(tuple(map(as_dtype, side)) for side in choice))


def _narrowest(name: str, operands: Sequence[Operand], choices: Sequence[Dtypes]) -> Dtypes:
    """Of the `choices` to which `operands` can be cast with no loss."""
    own = [common_dtype(x) for x in operands]
    weak = list(map(is_weak, operands))

    def fits(choice: Dtypes, weak: Sequence[bool]) -> bool:
        return len(choice.operands) == len(own) and all(
            can_adopt(found, wanted) if flag else np.can_cast(found, wanted)
            for found, wanted, flag in zip(own, choice.operands, weak, strict=True)
        )

    def cost(choice: Dtypes) -> tuple[bool, int, int]:
        # With no floating array to take their precision from, Python floats keep their own.
        sets_precision = any(d.kind in "fc" and not w for d, w in zip(own, weak, strict=True))
        kept = [
            w and (sets_precision or d.kind not in "fc") for d, w in zip(own, weak, strict=True)
        ]
        changes = sum(found != wanted for found, wanted in zip(own, choice.operands, strict=True))
        narrows = not fits(choice, [False] * len(own) if all(weak) else kept)
        return narrows, sum(dtype.itemsize for dtype in choice.operands), changes

    fitting = [choice for choice in choices if fits(choice, weak)]
    if not fitting:
        wanted = " or ".join(f"({', '.join(map(str, choice.operands))})" for choice in choices)
        raise TypeError(
            located(
                f"{name} takes {wanted}, and ({', '.join(map(str, own))}) cannot be cast to that "
                "safely. Convert the operands with astype()."
            )
        )
    return min(fitting, key=cost) if len(fitting) > 1 else fitting[0]


def _cast(x: Operand, dtype: np.dtype[Any]) -> Array:
    """A strong array in `dtype`. A known Python number must fit."""
    if isinstance(x, HostArray) and x.weak and not x.shape:
        x = x.item()
    return to_array(cast(x, dtype))
