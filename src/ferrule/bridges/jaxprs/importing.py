"""`from_jax`: a jaxpr as one of Ferrule's primitives, whose rules ask JAX for other jaxprs.

So a library's own derivatives and batching rules hold. A jaxpr is translated only to be compiled.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

from ferrule import Array, Linear, Primitive, ShapedArray, jit
from ferrule import numpy as xp
from ferrule.bridges.jaxprs import private
from ferrule.bridges.jaxprs.translate import Translation, with_lines
from ferrule.bridges.jaxprs.values import (
    Aval,
    UntranslatableError,
    constant,
    is_key,
    type_of,
    unpacked,
)
from ferrule.extend import Axes, Operands, Tangents, current_source, function_name, require_callable
from ferrule.extend.embedding import in_reverse_mode, treat_as_library

treat_as_library(jax)


def from_jax(f: Callable[..., object]) -> Callable[..., Any]:
    require_callable("from_jax", f)
    name = function_name(f)

    @functools.lru_cache(maxsize=256)
    def traced(tree: Any, slots: tuple[_Slot, ...], x64: bool) -> _Function:
        def flat(*arrays: jax.Array) -> object:
            remaining = iter(arrays)
            args, kwargs = tree.unflatten([slot.filled(remaining) for slot in slots])
            return jax.tree.map(_as_result, f(*args, **kwargs))

        flat.__name__ = name
        avals = [slot.aval for slot in slots if slot.aval is not None]
        try:
            return _Function(name, flat, avals, x64)
        except jax.errors.TracerArrayConversionError as error:
            error.add_note(f"If {name}() closes over an array of Ferrule's, make that an argument.")
            raise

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
        found = function.tree.unflatten([unpacked(x) if is_key(aval) else x for x, aval in outputs])
        return jax.tree.map(_from_result, found, is_leaf=lambda x: isinstance(x, _Static))

    return imported


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Static:
    """A leaf of the results that is no number, such as a network's activation function."""

    value: object


def _as_result(leaf: object) -> object:
    return leaf if _is_array(leaf) or isinstance(leaf, int) else _Static(leaf)


def _from_result(leaf: object) -> object:
    return leaf.value if isinstance(leaf, _Static) else leaf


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
    kind: type | None = None
    value: Hashable = None

    def filled(self, arrays: Iterator[jax.Array]) -> object:
        return self.value if self.aval is None else next(arrays)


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
    return _Slot(Aval(x.shape, jax.dtypes.canonicalize_dtype(x.dtype), weak_type=_is_weak(leaf)))


def _operand(x: Any, aval: Aval) -> Array:
    return constant(x, aval) if isinstance(x, jax.Array) else xp.asarray(x).astype(aval.dtype)


class _Function:
    """`function`, traced by JAX for these `avals`. `tree` is the structure of its results.

    One that `is_linear` gives tangents from tangents, and its other operands.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., object],
        avals: Sequence[Aval],
        x64: bool,
        is_linear: bool = False,
    ) -> None:
        self.name, self.x64, self.is_linear = name, x64, is_linear
        with jax.enable_x64(x64):
            self.jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*avals)
        self.tree = jax.tree.structure(shapes)
        self.in_jax = core.jaxpr_as_fun(self.jaxpr)
        self._derived: dict[Hashable, _Function] = {}

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *operands: Array) -> list[Array]:
        primitive = _effect_p if self.jaxpr.effects else _linear_p if self.is_linear else _call_p
        return primitive(*operands, function=self)

    @functools.cached_property
    def compiled(self) -> Callable[..., list[Array]]:
        def call(*operands: Array) -> list[Array]:
            return self(*operands)

        call.__name__ = str(self)  # as the log of compilations will have it
        return jit(call)

    def derived(
        self,
        key: Hashable,
        function: Callable[..., object],
        avals: Sequence[Aval],
        is_linear: bool = False,
    ) -> _Function:
        if key not in self._derived:
            self._derived[key] = _Function(self.name, function, avals, self.x64, is_linear)
        return self._derived[key]

    def at(self, places: Sequence[int], chosen: Sequence[object], others: Sequence[object]) -> list:
        """The results in JAX, with the `chosen` operands at these `places`."""
        given = dict(zip(places, chosen, strict=True))
        return self.in_jax(*(given.get(place, x) for place, x in enumerate(others)))


def _at(places: Sequence[int], values: Sequence[Any]) -> list[Any]:
    return [values[place] for place in places]


def _listed(places: Sequence[int], values: Sequence[Any], count: int) -> list[Any]:
    """`values` at their `places`, and None elsewhere."""
    return list(map(dict(zip(places, values, strict=True)).get, range(count)))


def _is_floating(aval: Aval) -> bool:
    return not is_key(aval) and aval.dtype.kind in "fc"


def _types(*operands: ShapedArray, function: _Function) -> list[ShapedArray]:
    return [type_of(aval) for aval in function.jaxpr.out_avals]


def _translated(*operands: Array, function: _Function) -> list[Array]:
    try:
        with jax.enable_x64(function.x64):
            return with_lines(Translation(private.ready_to_lower(function.jaxpr)), operands)
    except UntranslatableError as error:
        raise UntranslatableError(
            f"{current_source()}: from_jax cannot translate {function}(), because of {error}. "
            "Write that part in other operations, or call it through ferrule.pure_callback."
        ) from error


def _jvp(
    primals: Operands, tangents: Tangents, *, function: _Function
) -> tuple[Operands, Tangents]:
    places = tuple(place for place, tangent in enumerate(tangents) if tangent is not None)
    rule = _linearized if in_reverse_mode() else _pushed_forward
    return rule(function, primals, _at(places, tangents), places)


def _perturbed(results: Sequence[jax.Array]) -> tuple[list[jax.Array | None], Sequence[jax.Array]]:
    """The results, first with None for each that has no tangent. Libraries' rules rely on that."""
    floating = [place for place, x in enumerate(results) if _is_floating(jax.typeof(x))]
    places: list[int] = []

    def rule(primals: object, tangents: Sequence[object]) -> tuple[tuple, tuple]:
        pairs = zip(floating, tangents, strict=True)
        places.extend(place for place, t in pairs if not isinstance(t, SymbolicZero))
        return (), ()

    probe = jax.custom_jvp(lambda *_: ())
    probe.defjvp(rule, symbolic_zeros=True)
    probe(*_at(floating, results))
    return _listed(places, _at(places, results), len(results)), results


def _pushed_forward(
    function: _Function, primals: Operands, tangents: Operands, places: Sequence[int]
) -> tuple[Operands, Tangents]:
    """Saves nothing. `linearize` needs the results from a call that has no tangent."""
    avals, count, is_pure = function.jaxpr.in_avals, len(primals), not function.jaxpr.effects

    def jvp(*inputs: jax.Array) -> object:
        _, derived, results = jax.jvp(
            lambda *chosen: _perturbed(function.at(places, chosen, inputs[:count])),
            _at(places, inputs),
            list(inputs[count:]),
            has_aux=True,
        )
        return None if is_pure else results, derived

    pushed = function.derived(("jvp", places), jvp, [*avals, *_at(places, avals)], is_pure)
    results, derived = pushed.tree.unflatten(pushed(*primals, *tangents))
    return function(*primals) if is_pure else results, derived


def _linearized(
    function: _Function, primals: Operands, tangents: Operands, places: Sequence[int]
) -> tuple[Operands, Tangents]:
    """One call gives the results and the residuals, and a linear one the tangents."""
    avals, count = function.jaxpr.in_avals, len(function.jaxpr.out_avals)

    def forward(*inputs: jax.Array) -> object:
        _, push, results = jax.linearize(
            lambda *chosen: _perturbed(function.at(places, chosen, inputs)),
            *_at(places, inputs),
            has_aux=True,
        )
        return results, push

    saving = function.derived(("forward", places), forward, avals)
    saved = saving.jaxpr.out_avals[count:]

    def push(*inputs: jax.Array) -> object:
        return saving.tree.children()[1].unflatten(inputs[: len(saved)])(*inputs[len(saved) :])

    linear = saving.derived("linear", push, [*saved, *_at(places, avals)], is_linear=True)
    results = saving(*primals)
    return results[:count], linear.tree.unflatten(linear(*results[count:], *tangents))


def _transpose(cotangents: Tangents, *operands: Array | Linear, function: _Function) -> Tangents:
    """JAX is not told of unused results, whose zeros could meet an infinity or a `while_loop`."""
    avals, outputs = function.jaxpr.in_avals, function.jaxpr.out_avals
    places = tuple(place for place, x in enumerate(operands) if isinstance(x, Linear))
    known = [place for place in range(len(operands)) if place not in places]
    used = tuple(place for place, cotangent in enumerate(cotangents) if cotangent is not None)

    def transposed(*inputs: jax.Array) -> object:
        others = _listed(known, inputs[: len(known)], len(avals))
        pull = jax.linear_transpose(
            lambda *chosen: _at(used, function.at(places, chosen, others)), *_at(places, avals)
        )
        return pull(list(inputs[len(known) :]))

    types = [*_at(known, avals), *_at(used, outputs)]
    backward = function.derived(("transpose", places, used), transposed, types)
    pulled = backward(*_at(known, operands), *_at(used, cotangents))
    return tuple(_listed(places, pulled, len(operands)))


def _batch(operands: Operands, axes: Axes, *, function: _Function) -> tuple[Operands, Axes]:
    pairs = zip(operands, function.jaxpr.in_avals, strict=True)
    avals = [Aval(x.shape, aval.dtype, weak_type=aval.weak_type) for x, aval in pairs]
    mapped = jax.vmap(function.in_jax, tuple(axes))
    batched = function.derived(("vmap", *axes, *avals), mapped, avals, function.is_linear)
    results = batched(*operands)
    return results, [0] * len(results)


def _primitive(effect: bool) -> Primitive:
    """`from_jax(*operands; function)`."""
    primitive = Primitive("from_jax", multiple_results=True, effect=effect)
    primitive.def_abstract_eval(_types)
    primitive.def_lowering(_translated)
    primitive.def_jvp(_jvp, symbolic_zeros=True)
    primitive.def_batching(_batch)
    return primitive


_call_p, _linear_p, _effect_p = (_primitive(effect) for effect in (False, False, True))
_linear_p.def_transpose(_transpose, symbolic_zeros=True)
