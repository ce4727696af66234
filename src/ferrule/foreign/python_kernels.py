"""`primitive`: any Python function of NumPy arrays as one operation."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeGuard

import numpy as np

from ferrule import Array, Primitive, ShapedArray
from ferrule.errors import located
from ferrule.extend import (
    Dim,
    Params,
    Signature,
    Size,
    def_leading_batch,
    function_name,
    native,
    require_callable,
)
from ferrule.foreign.differences import DifferencedKernel, check_derivatives
from ferrule.foreign.dtypes import names_each_dtype, parse_dtype, parse_dtypes
from ferrule.typing import DTypeLike


def primitive(
    signature: str | None = None,
    *,
    out: Callable[..., Any] | None = None,
    dtype: DTypeLike | None = None,
    vectorized: bool = False,
    effect: bool = False,
    derivatives: Literal["differences"] | None = None,
) -> Callable[[Callable[..., Any]], Primitive]:
    """A decorator that makes a `Primitive` of a function of NumPy arrays, or a Numba one.

    Give a gufunc `signature`, or the shape rule `out(*operands, **params)`. `dtype` is that of the
    results, if not the operands' common one; as "int32,float64->float64" it also casts operands.
    A `vectorized` function takes leading axes itself, and is called once for a whole batch.
    With `derivatives="differences"`, finite differences supply what its rules do not.
    """
    if callable(signature) or (signature is None) == (out is None):
        raise TypeError(
            located(
                "primitive needs either a signature or a shape rule. Write "
                '@ferrule.primitive("(n),(n)->()") or @ferrule.primitive(out=shape_rule).'
            )
        )
    if out is not None:
        require_callable("out=", out)
    check_derivatives(derivatives, effect, has_source=False)
    parsed = None if signature is None else Signature(signature)

    def decorate(function: Callable[..., Any]) -> Primitive:
        require_callable("primitive", function)
        kernel = _PythonKernel(function, parsed, out, dtype, vectorized, effect)
        if derivatives:
            kernel.use_differences()
        return kernel

    return decorate


class _PythonKernel(DifferencedKernel):
    def __init__(
        self,
        function: Callable[..., Any],
        signature: Signature | None,
        out: Callable[..., Any] | None,
        dtype: DTypeLike | None,
        vectorized: bool,
        effect: bool,
    ) -> None:
        each = [parse_dtypes(dtype, signature)] if names_each_dtype(dtype) else []
        super().__init__(function_name(function), signature, each, effect=effect)
        self.__doc__, self.__wrapped__ = function.__doc__, function
        self._out = out
        self._dtype = None if dtype is None or each else parse_dtype(dtype)
        # The number of axes that the first operand has in a call for one item; None if any will do.
        by_items = signature is not None and signature.operands and not vectorized
        self._item_rank = len(signature.operands[0]) if signature and by_items else None
        has_scalars = signature is None or () in signature.operands
        self._call = functools.partial(_with_scalars, function) if has_scalars else function
        if self._dtype is not None:
            self._call = functools.partial(self._widening, self._call, self._dtype)
        self.def_impl(self._run)
        self.def_abstract_eval(self._shape_rule)
        if vectorized:
            def_leading_batch(self)
        # Whoever made a Numba function has imported Numba.
        numba = sys.modules.get("numba.core.registry")
        self._adapters = None
        if numba is not None and isinstance(function, numba.CPUDispatcher):
            from ferrule.foreign.numba_calls import Adapters

            self._adapters = Adapters(function, self.name, self._one_item)
            self.def_lowering(self._lower, platform="cpu")

    def describe_types(self) -> str:
        if self.signature is None:
            return "its shape rule (out=)"
        given = self.dtypes or self._dtype is not None
        dtype = "the dtype= given" if given else "the operands' dtype unless dtype= is given"
        return f"its signature {self.signature}, in {dtype},"

    def runs_natively(self) -> bool:
        return self._adapters is not None and self._item_rank is not None

    def check_call(self, operands: list[Array], params: Params) -> list[Array]:
        if self.signature is None:  # only the shape rule can tell whether there are several results
            self._types(_types_of(operands), params)
        return operands

    def _shape_rule(self, /, *operands: ShapedArray, **params: object) -> object:
        types = self._types(operands, params)
        return types if self.multiple_results else types[0]

    def _types(self, operands: Sequence[ShapedArray], params: Params) -> list[ShapedArray]:
        if self.signature is None:
            assert self._out is not None
            returned = self._out(*operands, **params)
            self.multiple_results = isinstance(returned, (list, tuple)) and not _is_shape(returned)
            results = list(returned) if self.multiple_results else [returned]
        else:
            match = self.signature.match(self.name, [x.shape for x in operands], params)
            results = [(*match.batch, *core) for core in match.results]
        given = self.dtypes[0].results if self.dtypes else [self._dtype] * len(results)
        if len(given) != len(results):
            raise TypeError(
                located(
                    f"the shape rule of {self.name} gives {len(results)} results, but dtype= names "
                    f"{len(given)}. Make the two agree."
                )
            )
        return [self._type(*pair, operands) for pair in zip(results, given, strict=True)]

    def _type(
        self, result: object, dtype: np.dtype[Any] | None, operands: Sequence[ShapedArray]
    ) -> ShapedArray:
        if isinstance(result, ShapedArray):
            return ShapedArray(result.shape, result.dtype if dtype is None else dtype)
        if not _is_shape(result):
            raise TypeError(
                located(
                    f"the shape rule of {self.name} returned {result!r:.60}. "
                    "Return a ferrule.ShapedArray(shape, dtype), or a list of them."
                )
            )
        if dtype is None:
            dtype = np.result_type(*(x.dtype for x in operands)) if operands else np.dtype(float)
        return ShapedArray(result, dtype)

    def _widening(
        self,
        function: Callable[..., object],
        dtype: np.dtype[Any],
        /,
        *operands: np.ndarray,
        **params: object,
    ) -> object:
        """Narrow operands give narrow results through no fault of the function's, so cast those."""

        def widened(result: object) -> object:
            if isinstance(result, (np.ndarray, np.generic)) and result.dtype != dtype and operands:
                common = np.result_type(*(x.dtype for x in operands))
                if result.dtype == common and np.can_cast(common, dtype):
                    return result.astype(dtype)
            return result

        returned = function(*operands, **params)
        if self.multiple_results and isinstance(returned, (list, tuple)):
            return list(map(widened, returned))
        return widened(returned)

    def _batch(self, operands: Sequence[Array | np.ndarray]) -> tuple[Size, ...]:
        """The axes over which the function is called item by item."""
        if self._item_rank is None:
            return ()
        return operands[0].shape[: operands[0].ndim - self._item_rank]

    def _run(self, /, *operands: np.ndarray, **params: object) -> object:
        if self._item_rank is None or operands[0].ndim == self._item_rank:
            return self._call(*operands, **params)
        batch: Any = self._batch(operands)
        types: Any = self._types(_types_of(operands), params)
        items = [ShapedArray(type.shape[len(batch) :], type.dtype) for type in types]
        outputs = [np.empty(type.shape, type.dtype) for type in types]
        for index in itertools.product(*map(range, batch)):
            results = self._one_item([x[index] for x in operands], params, items)
            for output, result in zip(outputs, results, strict=True):
                output[index] = result
        return outputs if self.multiple_results else outputs[0]

    def _one_item(
        self, operands: Sequence[np.ndarray], params: Params, types: Sequence[ShapedArray]
    ) -> Sequence[np.ndarray]:
        returned: Any = self._call(*operands, **params)
        if not self.multiple_results and type(returned) in (np.ndarray, types[0].dtype.type):
            fits = returned.shape == types[0].shape and returned.dtype == types[0].dtype
            if fits:
                return [returned]
        return self.checked_results(returned, types)

    def _lower(self, /, *operands: Array, **params: object) -> Array | list[Array]:
        assert self._adapters is not None
        batch, types = self._batch(operands), _types_of(operands)
        given, results = (
            tuple(ShapedArray(x.shape[len(batch) :], x.dtype) for x in side)
            for side in (types, self._types(types, params))
        )
        function, arguments = self._adapters.find(given, results, self.multiple_results, params)
        outputs = native.call(function, operands, results, arguments, batch=batch, zeroed=False)
        return outputs if self.multiple_results else outputs[0]


def _types_of(arrays: Sequence[Array | np.ndarray]) -> list[ShapedArray]:
    return [ShapedArray(x.shape, x.dtype) for x in arrays]


def _with_scalars(
    function: Callable[..., Any], /, *operands: np.ndarray, **params: object
) -> object:
    return function(*[x if x.ndim else x[()] for x in operands], **params)


def _is_shape(value: object) -> TypeGuard[tuple[Size, ...]]:
    return isinstance(value, tuple) and all(isinstance(n, (int, np.integer, Dim)) for n in value)
