"""`custom_jvp`, `custom_vjp` and `custom_gradient`: functions that bring their own derivatives.

All become one kind of call. A `custom_vjp` is a `custom_jvp` whose rule runs the forward function
and leaves the backward one in an opaque linear operation.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic

from ferrule import primitives as prims
from ferrule.arguments import (
    FlatFunction,
    P,
    R,
    argument_positions,
    as_pair,
    broadcast_prefix,
    describe_leaf,
    flatten_arrays,
    function_name,
    require_callable,
    unflatten,
)
from ferrule.core.array import Array, ArrayLike, as_array, with_weak
from ferrule.core.flags import halve, marked, merge, present, unmarked
from ferrule.core.primitive import Operands, Paired, Tangents
from ferrule.core.source import located
from ferrule.core.trace import Tracer
from ferrule.core.types import ShapedArray
from ferrule.transforms.custom.call import CustomCall
from ferrule.transforms.custom.pullback import pull_back_later, stage_closure
from ferrule.transforms.rule_results import conform_each
from ferrule.tree_util import PyTreeDef, format_structure, tree_leaves, tree_map, tree_structure


class SymbolicZero(ShapedArray):
    """A tangent or a cotangent that is known to be zero, for a rule that asks to be told."""

    __slots__ = ()

    @property
    def aval(self) -> ShapedArray:
        return ShapedArray(self.shape, self.dtype)


@dataclass(frozen=True)
class CustomVJPPrimal:
    """An argument of a forward rule, and whether it is being differentiated."""

    value: Array
    perturbed: bool


class _Invocation:
    """One call of a function with a custom derivative, between trees and flat arrays."""

    def __init__(
        self, function: Callable[..., Any], args: list[Any], static: Sequence[int]
    ) -> None:
        for position in static:
            if any(isinstance(leaf, Tracer) for leaf in tree_leaves(args[position])):
                args[position] = tree_map(_constant, args[position])
        self.flat = FlatFunction(function, args, {}, static)
        self.name = self.flat.name
        self.is_static = [position in static for position in range(len(args))]
        self.static_args = marked(args, self.is_static)
        self.out_tree: PyTreeDef | None = None

    def arguments(self, leaves: Sequence[Any]) -> tuple[Any, ...]:
        """The differentiable arguments with these leaves."""
        return tuple(unmarked(self.flat.in_tree.unflatten(leaves)[0], self.is_static))

    def body(self, *leaves: Array) -> list[Array]:
        return self.results(self.flat.call(leaves))

    def results(self, value: object) -> list[Array]:
        """The leaves of the result, whether the body or a rule computed it."""
        arrays, tree = flatten_arrays(value, f"the result of {self.name}()")
        if self.out_tree is not None and tree != self.out_tree:
            raise TypeError(
                located(
                    f"{self.name}() returns {format_structure(self.out_tree)}, but its rule "
                    f"computes {format_structure(tree)}. Give both the same structure."
                )
            )
        self.out_tree = tree
        return arrays

    def pair(self, returned: object, rule: str, parts: str) -> Sequence[Any]:
        mistake = f"the {rule} of {self.name}() did not return a pair. Return ({parts})."
        return as_pair(returned, mistake)

    def derivatives(self, given: object, like: object, what: str) -> list[Any]:
        """An entry of `given` for each leaf of `like`. None stands for a whole tree of zeros."""
        try:
            entries = broadcast_prefix(given, like)
            fits = len(tree_leaves(given)) == sum(entry is not None for entry in entries)
        except ValueError:
            fits = False
        if not fits:
            raise TypeError(
                located(
                    f"{what} must have the structure {format_structure(tree_structure(like))}, "
                    f"not {format_structure(tree_structure(given))}. Use None for a zero."
                )
            )
        return [None if isinstance(entry, SymbolicZero) else entry for entry in entries]


def _constant(leaf: object) -> object:
    return with_weak(prims.stop_gradient(leaf), leaf.weak) if isinstance(leaf, Tracer) else leaf


def _code(function: Callable[..., object]) -> object:
    """The source code behind a callable, which every closure made from it terms."""
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(inspect.unwrap(function), "__code__", type(function))


class _CustomDerivative(Generic[P, R]):
    """Calls `fun` as one operation, whose derivative a subclass's `_rule` gives."""

    def __init__(
        self,
        fun: Callable[P, R],
        nondiff_argnums: int | Sequence[int] = (),
        nondiff_argnames: Sequence[str] = (),
    ) -> None:
        require_callable(type(self).__name__, fun)
        functools.update_wrapper(self, fun, updated=())
        self.fun = fun
        if isinstance(nondiff_argnums, int):
            nondiff_argnums = (nondiff_argnums,)
        self.nondiff_argnums = tuple(nondiff_argnums)
        self._origin: object = None
        self.symbolic_zeros = self._closed = False
        for name in nondiff_argnames:
            parameters = list(inspect.signature(fun).parameters)
            if name not in parameters:
                problem = f"{function_name(fun)}() has no argument {name!r}"
                raise ValueError(located(f"{problem}. Name one of its own."))
            self.nondiff_argnums += (parameters.index(name),)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        name = function_name(self.fun)
        if self._origin is None:
            method = type(self).__name__.replace("custom_", "def")
            raise AttributeError(located(f"{name}() has no rule yet. Give it one with {method}."))
        positional = self._by_position(args, kwargs)
        static = argument_positions("nondiff_argnums", self.nondiff_argnums, len(positional))
        invocation = _Invocation(self.fun, positional, static)

        def rule(*inputs: Any) -> list[Any]:
            results, tangents = self._rule(invocation, *halve(inputs))
            return [*results, *tangents]

        operands = invocation.flat.arrays("List it in nondiff_argnums.")
        flags = self.symbolic_zeros, self._closed
        results = CustomCall(invocation.body, rule, name, self._origin, *flags).bind(operands)
        assert invocation.out_tree is not None
        return unflatten(invocation.out_tree, results)

    def _zero_filled(
        self, tangent: Array | None, like: Array | ShapedArray
    ) -> Array | SymbolicZero:
        if tangent is None and self.symbolic_zeros:
            return SymbolicZero(like.shape, like.dtype)
        return with_weak(prims.instantiate(tangent, like), isinstance(like, Array) and like.weak)

    def _by_position(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        try:
            signature = inspect.signature(self.fun)
        except ValueError:
            if kwargs:
                raise
            return list(args)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        if keywords := sorted(set(bound.kwargs) & set(kwargs)):
            raise TypeError(
                located(
                    f"{function_name(self.fun)}() has a custom derivative, whose rule gets its "
                    f"arguments by position, but {keywords[0]} is keyword-only. Make it positional."
                )
            )
        return list(bound.args)

    def _rule(self, call: _Invocation, primals: Operands, tangents: Tangents) -> Paired:
        raise NotImplementedError


class custom_jvp(_CustomDerivative[P, R]):
    """Decorates a function that gets its derivative from `defjvp` or `defjvps`, in both modes.

    The arguments in `nondiff_argnums` may be any Python values, and come first in the rule.

    >>> import numpy as np, ferrule
    >>> rounded = ferrule.custom_jvp(lambda x: np.round(x))
    >>> rounded.defjvps(lambda tangent, result, x: tangent)
    >>> print(*ferrule.value_and_grad(rounded)(1.7))
    2.0 1.0
    """

    def defjvp(self, jvp: Callable[..., Any], symbolic_zeros: bool = False) -> Callable[..., Any]:
        """`jvp(*nondiff, primals, tangents) -> (out, tangent_out)`, linear in `tangents`.

        With `symbolic_zeros`, a tangent that is known to be zero is a `SymbolicZero`.
        """
        require_callable("defjvp", jvp)
        self.jvp, self._origin, self.symbolic_zeros = jvp, _code(jvp), symbolic_zeros
        return jvp

    def defjvp_lazily(self, jvp: Callable[..., Any]) -> Callable[..., Any]:
        """`defjvp` with symbolic zeros, for a rule that closes over no traced value.

        Such a rule is traced only if a derivative needs it, which saves time if it is large.
        """
        self._closed = True
        return self.defjvp(jvp, symbolic_zeros=True)

    def defjvps(self, *jvps: Callable[..., Any] | None) -> None:
        """For each argument, None or `jvp(tangent, out, *primals)`: its term of `tangent_out`."""
        if self.nondiff_argnums:
            raise TypeError(located("defjvps does not work with nondiff_argnums. Use defjvp."))
        function: Callable[..., R] = self

        def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
            if len(jvps) != len(primals):
                raise TypeError(
                    located(
                        f"defjvps of {function_name(self.fun)}() was given {len(jvps)} rules for "
                        f"{len(primals)} arguments. Give a rule or None for each."
                    )
                )
            out = function(*primals)
            pairs = zip(jvps, tangents, strict=True)
            terms = [rule(tangent, out, *primals) for rule, tangent in pairs if rule is not None]
            return out, tree_map(_total, out, *terms) if terms else None

        origin = tuple(rule and _code(rule) for rule in jvps)
        self.jvp, self._origin, self.symbolic_zeros = jvp, origin, False

    def _rule(self, call: _Invocation, primals: Operands, tangents: Tangents) -> Paired:
        filled = list(map(self._zero_filled, tangents, primals))
        returned = self.jvp(*call.static_args, call.arguments(primals), call.arguments(filled))
        out, tangent_out = call.pair(returned, "JVP rule", "out, tangent_out")
        results = call.results(out)
        what = f"the tangent from the JVP rule of {call.name}()"
        describe = functools.partial(describe_leaf, what, tree_structure(out))
        return results, conform_each(call.derivatives(tangent_out, out, what), results, describe)


def _total(out: Array, *terms: ArrayLike) -> Array:
    arrays = [prims.convert(as_array(term), out.dtype) for term in terms]
    return functools.reduce(prims.add_any, (prims.broadcast_to(x, out.shape) for x in arrays))


class custom_vjp(_CustomDerivative[P, R]):
    """Decorates a function that gets its derivative from `defvjp`.

    Forward mode works too, where the backward rule is linear in its cotangent. The arguments in
    `nondiff_argnums` may be any Python values, and come first in the backward rule.

    >>> import numpy as np, ferrule
    >>> clipped = ferrule.custom_vjp(lambda x: x)
    >>> clipped.defvjp(lambda x: (x, None), lambda saved, cotangent: (np.clip(cotangent, -1, 1),))
    >>> print(ferrule.grad(lambda x: 5 * clipped(x))(2.0))
    1.0
    """

    def defvjp(
        self,
        fwd: Callable[..., Any],
        bwd: Callable[..., Any],
        symbolic_zeros: bool = False,
        optimize_remat: bool = False,
    ) -> None:
        """`fwd(*args) -> (out, residuals)` and `bwd(*nondiff, residuals, cotangent) -> a tuple`.

        The tuple has a cotangent or None for each differentiable argument. With `symbolic_zeros`,
        each such leaf reaches `fwd` as a `CustomVJPPrimal`, and a cotangent that is known to be
        zero reaches `bwd` as a `SymbolicZero`. `optimize_remat` changes nothing.
        """
        require_callable("defvjp", fwd)
        require_callable("defvjp", bwd)
        self.symbolic_zeros = symbolic_zeros
        self.fwd, self.bwd, self._origin = fwd, bwd, (_code(fwd), _code(bwd))

    def _rule(self, call: _Invocation, primals: Operands, tangents: Tangents) -> Paired:
        given = map(CustomVJPPrimal, primals, present(tangents)) if self.symbolic_zeros else primals
        args = merge(call.is_static, call.static_args, call.arguments(list(given)))
        out, residuals = call.pair(self.fwd(*args), "forward rule", "out, residuals")
        results, out_tree = call.results(out), tree_structure(out)
        result_types, types = [x.type for x in results], [x.type for x in primals]
        weak = [x.weak for x in primals]

        def describe(index: int) -> str:
            argument = call.flat.describe_input(index)
            return f"the cotangent that the backward rule gave for {argument}"

        def backward(saved: object, cotangents: Tangents) -> Tangents:
            cotangent = out_tree.unflatten(map(self._zero_filled, cotangents, result_types))
            returned = self.bwd(*call.static_args, saved, cotangent)
            what = f"what the backward rule of {call.name}() returns"
            if not isinstance(returned, (tuple, list)):
                raise TypeError(
                    located(f"{what} must be a tuple, with a cotangent for each argument: (g,).")
                )
            entries = call.derivatives(tuple(returned), call.arguments(range(len(types))), what)
            # The cotangent of a Python number has the precision of that number's partner.
            pairs = zip(entries, weak, strict=True)
            entries = [with_weak(x, True) if w and isinstance(x, Array) else x for x, w in pairs]
            return conform_each(entries, types, describe)

        remedy = "define the function with custom_jvp"
        return results, pull_back_later(backward, residuals, tangents, results, call.name, remedy)


def custom_gradient(fun: Callable[..., tuple[R, Callable[..., object]]]) -> Callable[..., R]:
    """Decorate a function that returns `(value, pullback)`; callers get only the value.

    `pullback(cotangent)` gives a cotangent for each argument, and may use the function's locals.
    """
    require_callable("custom_gradient", fun)
    name = function_name(fun)
    mistake = f"{name}() has a custom_gradient, so it must return (value, pullback)."

    def evaluate(*args: object) -> Sequence[Any]:
        returned = as_pair(fun(*args), mistake)
        if not callable(returned[1]):
            raise TypeError(located(mistake))
        return returned

    def forward(*args: object) -> tuple[object, object]:
        value, pullback = evaluate(*args)

        def pull_back(cotangent: Any) -> object:
            several = type(value) is tuple and len(value) != 1 and not _takes_one(pullback)
            results = pullback(*cotangent) if several else pullback(cotangent)
            return (results,) if len(args) == 1 and not _wraps_one(results, args[0]) else results

        like = tree_map(as_array, value)
        return value, stage_closure(pull_back, [like], f"the pullback of {name}")

    function = custom_vjp(functools.wraps(fun)(lambda *args: evaluate(*args)[0]))
    function.defvjp(forward, lambda pullback, cotangent: pullback(cotangent))
    return function


def _takes_one(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return False
    return True


def _wraps_one(results: object, argument: object) -> bool:
    """Whether the cotangent of a lone argument came in a tuple of one, rather than bare."""
    is_single = isinstance(results, (tuple, list)) and len(results) == 1
    return is_single and tree_structure(results) != tree_structure(argument)
