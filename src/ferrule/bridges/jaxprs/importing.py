"""`from_jax`: a jaxpr as one of Ferrule's primitives, whose rules ask JAX for other jaxprs.

So a library's own derivatives and batching rules hold. A jaxpr is translated only to be compiled.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from ferrule import Array, Primitive, ShapedArray, jit
from ferrule import numpy as xp
from ferrule.bridges.jaxprs import private
from ferrule.bridges.jaxprs.translate import Translation
from ferrule.bridges.jaxprs.values import (
    Aval,
    UntranslatableError,
    constant,
    is_key,
    type_of,
    unpacked,
)
from ferrule.extend import (
    Axes,
    Operands,
    Tangents,
    current_source,
    function_name,
    require_callable,
    staging,
)
from ferrule.extend.embedding import treat_as_library

treat_as_library(jax)


def from_jax(f: Callable[..., object]) -> Callable[..., Any]:
    require_callable("from_jax", f)
    name = function_name(f)

    @functools.lru_cache(maxsize=256)
    def traced(tree: Any, slots: tuple[_Slot, ...], x64: bool) -> _Function:
        def flat(*arrays: jax.Array) -> object:
            remaining = iter(arrays)
            args, kwargs = tree.unflatten([slot.filled(remaining) for slot in slots])
            return f(*args, **kwargs)

        return _Function(name, flat, [slot.aval for slot in slots if slot.aval is not None], x64)

    @functools.wraps(f, updated=())
    def imported(*args: object, **kwargs: object) -> object:
        leaves, tree = jax.tree.flatten((args, kwargs))
        given = [x for x in leaves if _is_array(x)]
        strong = [x for x in given if not _is_weak(x)]
        x64 = jax.config.jax_enable_x64 or any(map(_needs_x64, strong or given))
        with jax.enable_x64(x64):
            slots = tuple(map(_slot, leaves))
        function = traced(tree, slots, x64)
        avals = function.jaxpr.in_avals
        results = function.compiled(*map(_operand, given, avals))
        outputs = zip(results, function.jaxpr.out_avals, strict=True)
        return function.tree.unflatten([unpacked(x) if is_key(aval) else x for x, aval in outputs])

    return imported


def _is_array(leaf: object) -> bool:
    """Python's integers and booleans stay as they are, since they may be sizes or options."""
    return isinstance(leaf, (Array, jax.Array, np.ndarray, np.generic, float, complex))


def _is_weak(x: object) -> bool:
    marks = getattr(x, "weak", False), getattr(x, "weak_type", False)
    return type(x) in (float, complex) or any(marks)


def _needs_x64(x: object) -> bool:
    dtype = getattr(x, "dtype", "float64")  # a Python number has none
    return str(dtype) in ("float64", "complex128", "int64", "uint64")


class _Slot(NamedTuple):
    """A leaf of the arguments: an array of the type `aval`, or else `value`, which is of `kind`."""

    aval: Aval | None = None
    may_vary: bool = False
    kind: type | None = None
    value: Hashable = None

    def filled(self, arrays: Iterator[jax.Array]) -> object:
        if self.aval is None:
            return self.value
        # Reverse mode asks JAX for every derivative, and one by a constant may not exist.
        return next(arrays) if self.may_vary else jax.lax.stop_gradient(next(arrays))


def _slot(leaf: Any) -> _Slot:
    if not _is_array(leaf):
        return _Slot(kind=type(leaf), value=leaf)
    if isinstance(leaf, jax.Array):
        return _Slot(jax.typeof(leaf))
    x = xp.asarray(leaf)
    if not all(isinstance(size, int) for size in x.shape):
        raise UntranslatableError(
            f"{current_source()}: from_jax needs known sizes, not the shape {x.shape}. "
            "Call it under a jit that has no shapes=."
        )
    aval = Aval(x.shape, jax.dtypes.canonicalize_dtype(x.dtype), weak_type=_is_weak(leaf))
    return _Slot(aval, staging.is_traced(leaf))


def _operand(x: Any, aval: Aval) -> Array:
    return constant(x, aval) if isinstance(x, jax.Array) else xp.asarray(x).astype(aval.dtype)


class _Function:
    """`function`, traced by JAX for these `avals`. `tree` is the structure of its results."""

    def __init__(
        self, name: str, function: Callable[..., object], avals: Sequence[Aval], x64: bool
    ) -> None:
        self.name, self.x64 = name, x64
        with jax.enable_x64(x64):
            self.jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*avals)
        self.tree = jax.tree.structure(shapes)
        self.in_jax = core.jaxpr_as_fun(self.jaxpr)
        self._derived: dict[Hashable, _Function] = {}

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *operands: Array) -> list[Array]:
        return (_effect_p if self.jaxpr.effects else _call_p)(*operands, function=self)

    @functools.cached_property
    def compiled(self) -> Callable[..., list[Array]]:
        return jit(self.__call__)

    def derived(
        self, key: Hashable, function: Callable[..., object], avals: Sequence[Aval]
    ) -> _Function:
        if key not in self._derived:
            self._derived[key] = _Function(self.name, function, avals, self.x64)
        return self._derived[key]

    def of_some(self, places: Sequence[int], operands: Sequence[jax.Array]) -> Callable[..., list]:
        """As a function of the operands at these `places`, with the others fixed."""

        def function(*chosen: jax.Array) -> list[jax.Array]:
            given = dict(zip(places, chosen, strict=True))
            return self.in_jax(*(given.get(place, x) for place, x in enumerate(operands)))

        return function


def _is_floating(aval: Aval) -> bool:
    return not is_key(aval) and aval.dtype.kind in "fc"


def _types(*operands: ShapedArray, function: _Function) -> list[ShapedArray]:
    return [type_of(aval) for aval in function.jaxpr.out_avals]


def _translated(*operands: Array, function: _Function) -> list[Array]:
    try:
        with jax.enable_x64(function.x64):
            return Translation(private.ready_to_lower(function.jaxpr))(*operands)
    except UntranslatableError as error:
        raise UntranslatableError(
            f"{current_source()}: from_jax cannot translate {function}(), because of {error}. "
            "Write that part in other operations, or call it through ferrule.pure_callback."
        ) from error


def _jvp(
    primals: Operands, tangents: Tangents, *, function: _Function
) -> tuple[Operands, Tangents]:
    avals, count = function.jaxpr.in_avals, len(primals)
    places = tuple(place for place, tangent in enumerate(tangents) if tangent is not None)
    floating = list(map(_is_floating, function.jaxpr.out_avals))

    def jvp(*inputs: jax.Array) -> list[jax.Array]:
        chosen = [inputs[place] for place in places]
        results, derived = jax.jvp(
            function.of_some(places, inputs[:count]), chosen, [*inputs[count:]]
        )
        return [*results, *(t for t, flag in zip(derived, floating, strict=True) if flag)]

    pushed = function.derived(("jvp", places), jvp, [*avals, *(avals[place] for place in places)])
    results = pushed(*primals, *(t for t in tangents if t is not None))
    derived = iter(results[len(floating) :])
    return results[: len(floating)], [next(derived) if flag else None for flag in floating]


def _vjp(*primals: Array, function: _Function) -> tuple[Operands, Callable[..., Tangents]]:
    avals, outputs = function.jaxpr.in_avals, function.jaxpr.out_avals
    places = [place for place, aval in enumerate(avals) if _is_floating(aval)]
    floating = [place for place, aval in enumerate(outputs) if _is_floating(aval)]

    def forward(*inputs: jax.Array) -> tuple[list[jax.Array], object]:
        def split(*chosen: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
            results = function.of_some(places, inputs)(*chosen)
            return [results[place] for place in floating], results

        _, pullback, results = jax.vjp(split, *(inputs[place] for place in places), has_aux=True)
        return results, pullback

    saving = function.derived("forward", forward, avals)
    results = saving(*primals)
    residuals, residual_avals = results[len(outputs) :], saving.jaxpr.out_avals[len(outputs) :]

    def backward(*inputs: jax.Array) -> object:
        pullback = saving.tree.children()[1].unflatten(inputs[: len(residuals)])
        return pullback(list(inputs[len(residuals) :]))

    def pullback(cotangents: Operands) -> Tangents:
        types = [*residual_avals, *(outputs[place] for place in floating)]
        given = (cotangents[place] for place in floating)
        pulled = function.derived("backward", backward, types)(*residuals, *given)
        found = dict(zip(places, pulled, strict=True))
        return tuple(map(found.get, range(len(primals))))

    return results[: len(outputs)], pullback


def _batch(operands: Operands, axes: Axes, *, function: _Function) -> tuple[Operands, Axes]:
    pairs = zip(operands, function.jaxpr.in_avals, strict=True)
    avals = [Aval(x.shape, aval.dtype, weak_type=aval.weak_type) for x, aval in pairs]
    mapped = jax.vmap(function.in_jax, tuple(axes))
    results = function.derived(("vmap", *axes, *avals), mapped, avals)(*operands)
    return results, [0] * len(results)


def _primitive(effect: bool) -> Primitive:
    """`from_jax(*operands; function)`."""
    primitive = Primitive("from_jax", multiple_results=True, effect=effect)
    primitive.def_abstract_eval(_types)
    primitive.def_lowering(_translated)
    primitive.def_jvp(_jvp, symbolic_zeros=True)
    primitive.def_vjp(_vjp)
    primitive.def_batching(_batch)
    return primitive


_call_p, _effect_p = _primitive(effect=False), _primitive(effect=True)
