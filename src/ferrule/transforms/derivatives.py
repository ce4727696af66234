"""`jvp`, `linearize`, `vjp`, `grad` and `linear_transpose`, on trees of arrays.

Reverse mode is three steps: a JVP; its partial evaluation, which computes the primal values at once
and records the tangents' linear program; and the transpose of that program. There is no dtype for
the derivative of an integer, so where one is asked for it is an integer zero.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ferrule import primitives as prims
from ferrule.arguments import (
    FlatFunction,
    P,
    R,
    argument_positions,
    as_pair,
    describe_leaf,
    flatten_arrays,
    require_callable,
    transformed,
    unsupported,
)
from ferrule.core.array import Array, HostArray, strong
from ferrule.core.evaluate import replay
from ferrule.core.flags import Flags, inexact, marked, present, spread, without_none
from ferrule.core.primitive import Operands, Tangents
from ferrule.core.program import Program
from ferrule.core.source import located
from ferrule.core.types import ShapedArray, is_inexact
from ferrule.core.updates import note_uses
from ferrule.primitives.cotangents import plain, unmasked
from ferrule.transforms.custom.pullback import replay_linear
from ferrule.transforms.inspection import abstract_inputs
from ferrule.transforms.jvp import JVPTrace
from ferrule.transforms.messages import communicates
from ferrule.transforms.partial_eval import PartialEvalTrace
from ferrule.transforms.rule_results import conform
from ferrule.transforms.stage import stage
from ferrule.transforms.transpose import transpose, transpose_function
from ferrule.transforms.zeros import is_linear, with_own_zeros
from ferrule.tree_util import Partial, PyTreeDef, format_structure, tree_flatten, tree_structure


class Differentiated:
    """One call of a user's function, as a flat function of the arguments that vary.

    Running it sets `out_tree`, and `aux` if the function has that.
    """

    out_tree: PyTreeDef
    aux: Any

    def __init__(
        self,
        transformation: str,
        function: Callable[..., Any],
        args: Sequence[Any],
        has_aux: bool,
        kwargs: dict[str, Any] | None = None,
        argnums: int | Sequence[int] | None = None,
    ) -> None:
        require_callable(transformation, function)
        every = range(len(args))
        self._single = argnums is not None and not isinstance(argnums, Sequence)
        chosen = every if argnums is None else argnums
        self._positions = argument_positions("argnums", chosen, len(args))
        fixed = [position for position in every if position not in self._positions]
        self.flat = FlatFunction(function, args, kwargs or {}, [*fixed, *(kwargs or {})])
        self.primals = self.flat.arrays("Only arrays can be differentiated: close over the rest.")
        self.name = f"{transformation}({self.flat.name})"
        self.has_aux = has_aux

    def by_argument(self, leaves: Sequence[Any]) -> Any:
        """One value for each primal, in the structure that `argnums` asks for."""
        args, _ = self.flat.in_tree.unflatten(leaves)
        chosen = tuple(args[position] for position in self._positions)
        return chosen[0] if self._single else chosen

    def jvp(
        self, tangents: Tangents, reverse_mode: bool, roots: Operands = ()
    ) -> tuple[list[Array], Tangents]:
        with JVPTrace(self.name, reverse_mode, roots or without_none(tangents)) as trace:
            out = self.flat.call(trace.pack(self.primals, tangents))
            if self.has_aux:
                mistake = f"with has_aux=True, {self.flat.name}() must return a pair."
                out, aux = as_pair(out, f"{mistake} Return (out, aux).")
                leaves, tree = tree_flatten(aux)
                note_uses(leaves)
                primals = (trace.unpack([x])[0][0] if isinstance(x, Array) else x for x in leaves)
                self.aux = tree.unflatten(primals)
            results, self.out_tree = flatten_arrays(out, f"the result of {self.flat.name}()")
            return trace.unpack(results)

    def linearize(self, reverse_mode: bool) -> tuple[list[Array], LinearMap, list[Array]]:
        """The results, the map from tangents to theirs, and its residuals."""
        floating = inexact(self.primals)
        with PartialEvalTrace(self.name) as trace:
            inputs = [trace.new_input(x.type) for x in marked(self.primals, floating)]
            roots = inputs or [trace.new_input(ShapedArray((), float))]
            results, tangents = self.jvp(spread(inputs, floating), reverse_mode, roots)
        if any(map(trace.owns, results)):
            raise TypeError(
                located(
                    f"in {self.name}, a JVP rule computes its primal result from the tangents. "
                    "Compute it from the primals alone."
                )
            )
        program, residuals = trace.finish(without_none(tangents))
        if not reverse_mode:  # `linear_transpose` may have to prove it linear
            program, residuals = with_own_zeros(program, residuals)
        types = [x.type for x in self.primals], [x.type for x in results]
        return results, LinearMap(program, *types, floating, present(tangents)), residuals

    def with_aux(self, *results: Any) -> tuple[Any, ...]:
        return (*results, self.aux) if self.has_aux else results

    def require_inputs(self, holomorphic: bool, forward: bool, allow_int: bool = False) -> None:
        def require(kinds: str, fix: str) -> None:
            self._require(self.primals, kinds, lambda n: f"by {self.flat.describe_input(n)}", fix)

        if holomorphic:
            require("c", "With holomorphic=True, pass complex values.")
        elif forward:
            require("fc", "Pass floats (2.0, not 2).")
            require("f", "Pass real values, set holomorphic=True or use jvp.")
        elif not allow_int:
            require("fc", "Pass floats (2.0, not 2), or set allow_int=True.")

    def require_results(self, results: Operands, holomorphic: bool, forward: bool) -> None:
        leaf = functools.partial(describe_leaf, "the result", self.out_tree)
        if holomorphic:
            self._require(results, "c", leaf, "With holomorphic=True, return complex values.")
        elif not forward:
            self._require(results, "fc", leaf, "Return real floating-point values.")
            fix = "Return real values, set holomorphic=True or use vjp."
            self._require(results, "f", leaf, fix)

    def _require(self, arrays: Operands, kinds: str, what: Callable[[int], str], fix: str) -> None:
        for index, x in enumerate(arrays):
            if x.dtype.kind not in kinds:
                raise TypeError(
                    located(f"{self.name} cannot differentiate {what(index)}, of {x.dtype}. {fix}")
                )


class LinearMap(NamedTuple):
    """`program` takes residuals and the tangents of the marked inputs to the marked outputs'.

    If no input is marked, it takes a zero, for effects on tangents to depend on.
    """

    program: Program
    input_types: Sequence[ShapedArray]
    output_types: Sequence[ShapedArray]
    inputs: Flags
    outputs: Flags

    def push(self, residuals: Operands, tangents: Tangents) -> list[Array]:
        given = marked(map(prims.instantiate, tangents, self.input_types), self.inputs)
        unused = map(prims.zeros_like, self.program.input_types[len(residuals) + len(given) :])
        results = spread(replay_linear(self.program, [*residuals, *given, *unused]), self.outputs)
        return strong(map(prims.instantiate, results, self.output_types))

    def pull(self, residuals: Operands, cotangents: Tangents) -> list[Array]:
        given = list(map(unmasked, marked(cotangents, self.outputs)))
        results = spread(map(plain, transpose(self.program, residuals, given)), self.inputs)
        return strong(map(prims.instantiate, results, self.input_types))


def _given_derivatives(
    given: Any, tree: PyTreeDef, types: Sequence[ShapedArray], what: str
) -> list[Array | None]:
    """The tangents or cotangents that the user passed for values of this structure and `types`."""
    try:
        leaves = tree.flatten_up_to(given)
    except ValueError:
        raise TypeError(
            located(
                f"{what} must have the structure {format_structure(tree)}, not "
                f"{format_structure(tree_structure(given))}. Give an array for each leaf."
            )
        ) from None

    def checked(index: int) -> Array | None:
        leaf, type = leaves[index], types[index]
        describe = functools.partial(describe_leaf, what, tree, index)
        if is_inexact(type.dtype):
            return conform(leaf, type, describe)
        arrays, _ = flatten_arrays(leaf, what)
        if any(isinstance(x, HostArray) and x.values.any() for x in arrays):
            raise TypeError(
                located(
                    f"{describe()} is not zero, but belongs to a value of {type.dtype}, which has "
                    "no derivative. Make that value a float, or pass zero or None."
                )
            )
        return None

    return list(map(checked, range(len(leaves))))


def jvp(
    fun: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """`fun(*primals)` and its derivative along `tangents`; with `has_aux`, then the aux.

    >>> import ferrule
    >>> print(*ferrule.jvp(lambda x, y: x * y, (2.0, 3.0), (1.0, 0.0)))
    6.0 3.0
    """
    if not isinstance(primals, (tuple, list)) or not isinstance(tangents, (tuple, list)):
        raise TypeError(
            located("jvp takes its primals and tangents in tuples. Write jvp(f, (x,), (t,)).")
        )
    call = Differentiated("jvp", fun, primals, has_aux)
    types = [x.type for x in call.primals]
    given = _given_derivatives(tuple(tangents), call.flat.in_tree.child(0), types, "the tangents")
    results, derived = call.jvp(given, reverse_mode=False)
    filled = strong(map(prims.instantiate, derived, results))
    return call.with_aux(call.out_tree.unflatten(results), call.out_tree.unflatten(filled))


def linearize(fun: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`fun(*primals)`, and its JVP there as a function of tangents, which does not rerun `fun`."""
    call = Differentiated("linearize", fun, primals, has_aux)
    results, linear, residuals = call.linearize(reverse_mode=False)
    in_tree, out_tree = call.flat.in_tree.child(0), call.out_tree

    def push_forward(residuals: Operands, *tangents: object) -> Any:
        given = _given_derivatives(tangents, in_tree, linear.input_types, "the tangents")
        return out_tree.unflatten(linear.push(residuals, given))

    return call.with_aux(out_tree.unflatten(results), Partial(push_forward, residuals))


def vjp(
    fun: Callable[..., Any], *primals: Any, has_aux: bool = False, reduce_axes: Sequence[Any] = ()
) -> tuple[Any, ...]:
    """`fun(*primals)`, and the function from its cotangent to a tuple of the primals'.

    >>> import ferrule
    >>> value, pullback = ferrule.vjp(lambda x, y: x * y, 2.0, 3.0)
    >>> print(value, *pullback(1.0))
    6.0 3.0 2.0
    """
    if reduce_axes:
        raise unsupported("vjp", "reduce_axes")
    call = Differentiated("vjp", fun, primals, has_aux)
    results, linear, residuals = call.linearize(reverse_mode=True)
    in_tree, out_tree = call.flat.in_tree.child(0), call.out_tree

    def pull_back(residuals: Operands, cotangent: object) -> Any:
        given = _given_derivatives(cotangent, out_tree, linear.output_types, "the cotangent")
        return in_tree.unflatten(linear.pull(residuals, given))

    return call.with_aux(out_tree.unflatten(results), Partial(pull_back, residuals))


def value_and_grad(
    fun: Callable[P, R],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    reduce_axes: Sequence[Any] = (),
) -> Callable[P, tuple[R, Any]]:
    """As `grad`, giving `(value, gradient)`; with `has_aux`, `((value, aux), gradient)`.

    >>> import ferrule
    >>> print(*ferrule.value_and_grad(lambda x: x**3)(2.0))
    8.0 12.0
    """
    if reduce_axes:
        raise unsupported("grad", "reduce_axes")

    @transformed("grad", fun)
    def value_and_gradient(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        call = Differentiated("grad", fun, args, has_aux, kwargs, argnums)
        call.require_inputs(holomorphic, forward=False, allow_int=allow_int)
        results, linear, residuals = call.linearize(reverse_mode=True)
        if not call.out_tree.is_leaf() or results[0].shape:
            found = results[0].type if call.out_tree.is_leaf() else format_structure(call.out_tree)
            raise TypeError(
                located(
                    f"grad needs a function that returns a scalar, but {call.flat.name}() returned "
                    f"{found}. Sum the result, use jacrev, or pass has_aux=True for extra results."
                )
            )
        call.require_results(results, holomorphic, forward=False)
        gradient = call.by_argument(linear.pull(residuals, [prims.scalar(1, results[0].dtype)]))
        return (results[0], call.aux) if has_aux else results[0], gradient

    return value_and_gradient


def grad(
    fun: Callable[P, object],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    reduce_axes: Sequence[Any] = (),
) -> Callable[P, Any]:
    """The gradient of `fun`, which returns a real scalar, by the arguments at `argnums`.

    With `has_aux`, `fun` returns `(scalar, aux)` and the result is `(gradient, aux)`. With
    `holomorphic`, it is the complex derivative of a complex function.

    >>> import numpy as np, ferrule
    >>> print(ferrule.grad(lambda x: np.sum(x**3))(np.array([1.0, 2.0])))
    [ 3. 12.]
    """
    both: Callable[..., Any]
    both = value_and_grad(fun, argnums, has_aux, holomorphic, allow_int, reduce_axes)

    @transformed("grad", fun)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, result = both(*args, **kwargs)
        return (result, value[1]) if has_aux else result

    return gradient


def linear_transpose(
    fun: Callable[..., Any], *primals: Any, reduce_axes: Sequence[Any] = ()
) -> Callable[..., Any]:
    """The transpose of the linear function `fun`; of `primals`, only shapes and dtypes are read."""
    require_callable("linear_transpose", fun)
    if reduce_axes:
        raise unsupported("linear_transpose", "reduce_axes")
    flat = FlatFunction(fun, primals, {})
    types, weak = abstract_inputs(flat)
    for index, type in enumerate(types):
        if not is_inexact(type.dtype):
            raise TypeError(
                located(
                    f"linear_transpose needs floating-point arguments, but "
                    f"{flat.describe_input(index)} is {type}. Convert it, or close over it."
                )
            )
    name = f"linear_transpose({flat.name})"
    program, captures = stage(flat, types, name, weak, flat.describe_input)
    if not is_linear(program, len(captures)):
        raise TypeError(
            located(
                f"linear_transpose needs a linear function, but {flat.name}() adds a constant or "
                "applies an operation that is not linear. Use vjp to transpose its derivative."
            )
        )
    in_tree, out_tree = flat.in_tree.child(0), flat.out_tree

    def transposed(captures: Operands, cotangent: object) -> Any:
        given = _given_derivatives(cotangent, out_tree, program.output_types, "the cotangent")
        if not communicates(program.effects):
            return in_tree.unflatten(transpose_function(program, captures, given))
        stage(lambda: transpose_function(program, captures, given), [], name)  # may refuse
        # Only a forward pass can tell which messages match, and what constants they bring.
        zeros = list(map(prims.zeros_like, types))
        call = Differentiated(name, lambda *xs: replay(program, [*captures, *xs]), zeros, False)
        _, linear, residuals = call.linearize(reverse_mode=True)
        return in_tree.unflatten(linear.pull(residuals, given))

    return Partial(transposed, strong(captures))
