"""`Primitive`: an operation that traces see as one step, with its rules attached."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from ferrule.core.array import Array, HostArray, as_array, with_weak
from ferrule.core.source import located
from ferrule.core.trace import active_trace
from ferrule.core.types import ShapedArray

Rule = TypeVar("Rule", bound=Callable[..., Any])
Params: TypeAlias = dict[str, Any]
Operands: TypeAlias = Sequence[Array]
Tangents: TypeAlias = Sequence[Array | None]
Axes: TypeAlias = Sequence[int | None]


class Primitive:
    """An operation with its own rules. Each `def_*` returns its rule, to serve as a decorator.

    With `multiple_results`, `bind` and the rules give lists where they would give one value.
    With `effect`, every call runs, once and in program order, even if its result is unused.
    """

    def __init__(self, name: str, multiple_results: bool = False, effect: bool = False) -> None:
        self.name = name
        self.multiple_results = multiple_results
        self.effect = effect
        self.rules: dict[str, Callable[..., Any]] = {}
        self.lowerings: dict[str | None, Callable[..., Any]] = {}
        self.symbolic_zeros = False
        self.linear_operands: tuple[int, ...] | None = None

    def __repr__(self) -> str:
        return self.name

    def bind(self, *operands: Any, **params: Any) -> Any:
        """Apply the operation to arrays, under whatever transformations are in force."""
        arrays = [x if isinstance(x, Array) else as_array(x) for x in operands]
        results = active_trace.get().process(self, arrays, params)
        return results if self.multiple_results else results[0]

    __call__ = bind

    def def_impl(self, rule: Rule) -> Rule:
        """`rule(*operands, **params)`, with NumPy arrays in and out."""
        return self._define("impl", rule)

    def def_abstract_eval(self, rule: Rule) -> Rule:
        """`rule(*operands, **params)`, with `ShapedArray`s in and out."""
        return self._define("abstract_eval", rule)

    def def_jvp(self, rule: Rule, symbolic_zeros: bool = False) -> Rule:
        """`rule(primals, tangents, **params) -> (out, tangent_out)`.

        An integer operand's tangent is None; with `symbolic_zeros`, so is every zero tangent.
        """
        self.symbolic_zeros = symbolic_zeros
        return self._define("jvp", rule)

    def def_vjp(self, rule: Rule) -> Rule:
        """`rule(*primals, **params) -> (out, pullback)`.

        `pullback(cotangent)` gives a tuple with an array or None for each operand.
        """
        return self._define("vjp", rule)

    def def_transpose(self, rule: Rule, linear: Sequence[int] | None = None) -> Rule:
        """`rule(cotangent, *operands, **params)` gives an array or None for each operand.

        A linear operand arrives as a `Linear`. `linear` lists the operands in which the operation
        is jointly linear, which lets a JVP be derived.
        """
        self.linear_operands = None if linear is None else tuple(linear)
        return self._define("transpose", rule)

    def def_batching(self, rule: Rule) -> Rule:
        """`rule(operands, axes, **params) -> (out, out_axis)`; an unbatched axis is None."""
        return self._define("batching", rule)

    def def_lowering(self, rule: Rule, platform: str | None = None) -> Rule:
        """`rule(*operands, **params)`, written in other operations, for compiled code to use."""
        if platform not in (None, "cpu", "cuda", "tpu"):
            raise ValueError(
                located(f'{platform!r} is not a platform. Use "cpu", "cuda", "tpu" or None.')
            )
        self.lowerings[platform] = rule
        return rule

    def _define(self, kind: str, rule: Rule) -> Rule:
        if not callable(rule):
            raise TypeError(located(f"def_{kind} of {self.name} needs a function, not {rule!r}."))
        self.rules[kind] = rule
        return rule

    def _evaluate(self, operands: Operands, params: Params) -> list[Array]:
        types = None
        if "abstract_eval" in self.rules:
            types = result_types(self, [x.type for x in operands], params)
        if "impl" in self.rules:
            values = run_impl(self, [x._concrete(self.name) for x in operands], params, types)
            return list(map(HostArray, values, types) if types else map(HostArray, values))
        lowering = cpu_lowering(self)
        if lowering is None:
            raise missing_rule(self, "impl", "running it")
        return run_lowering(self, lowering, operands, params, types)


class Builtin(Primitive):
    """One of Ferrule's own primitives, whose rules are trusted not to keep or mistype results.

    `flow` says how elements reach the result, which decides whether a mask on a cotangent can
    pass through: "elementwise" results stay in place, and the transpose of a "rearranging"
    operation only moves or repeats elements, of any dtype.
    """

    def __init__(
        self,
        name: str,
        multiple_results: bool = False,
        flow: Literal["elementwise", "rearranging"] | None = None,
    ) -> None:
        super().__init__(name, multiple_results)
        self.flow = flow


def bind_all(primitive: Primitive, operands: Operands, params: Params) -> list[Array]:
    """As `bind`, always giving a list."""
    return active_trace.get().process(primitive, operands, params)


def as_list(primitive: Primitive, results: Any) -> list[Any]:
    """What a rule of `primitive` returned, as a list with an entry for each result."""
    if not primitive.multiple_results:
        return [results]
    if not isinstance(results, (list, tuple)):
        raise TypeError(
            located(
                f"{primitive.name} has multiple_results=True, but one of its rules returned a "
                f"{type(results).__name__}. Return a list with an entry for each result."
            )
        )
    return list(results)


def missing_rule(primitive: Primitive, kind: str, needed_by: str) -> NotImplementedError:
    return NotImplementedError(
        located(
            f"{needed_by} needs a rule that the primitive {primitive.name} does not have. "
            f"Give it one with def_{kind}."
        )
    )


def cpu_lowering(primitive: Primitive) -> Callable[..., Any] | None:
    return primitive.lowerings.get("cpu") or primitive.lowerings.get(None)


def result_types(
    primitive: Primitive, operands: Sequence[ShapedArray], params: Params
) -> list[ShapedArray]:
    """The types of the results; raises if the operands do not fit."""
    rule = primitive.rules.get("abstract_eval")
    if rule is None:
        raise missing_rule(primitive, "abstract_eval", "tracing (jit, grad or a loop)")
    types = as_list(primitive, rule(*operands, **params))
    for result in types:
        if not isinstance(result, ShapedArray):
            raise TypeError(
                located(
                    f"the def_abstract_eval rule of {primitive.name} returned {result!r:.60}. "
                    "Return a ferrule.ShapedArray(shape, dtype)."
                )
            )
    return types


def run_impl(
    primitive: Primitive,
    operands: Sequence[np.ndarray],
    params: Params,
    expected: Sequence[ShapedArray] | None,
) -> list[np.ndarray]:
    """Run the `impl`, giving arrays that nobody else can write to."""
    if isinstance(primitive, Builtin):
        # Compiled code cannot warn of overflow or NaN, and eager code behaves the same.
        with np.errstate(all="ignore"):
            results = primitive.rules["impl"](*operands, **params)
        return (
            list(map(np.asarray, results)) if primitive.multiple_results else [np.asarray(results)]
        )
    results = primitive.rules["impl"](*(x.view() for x in operands), **params)
    if results is None and primitive.multiple_results:
        results = []
    arrays = [as_array(result) for result in as_list(primitive, results)]
    if expected is not None:
        check_results(primitive, "impl", [array.type for array in arrays], expected)
    return [np.asarray(array) for array in arrays]


def run_lowering(
    primitive: Primitive,
    lowering: Callable[..., Any],
    operands: Operands,
    params: Params,
    expected: Sequence[ShapedArray] | None,
) -> list[Array]:
    results = as_list(primitive, lowering(*(with_weak(x, False) for x in operands), **params))
    arrays = [with_weak(as_array(result), False) for result in results]
    if expected is not None:
        check_results(primitive, "lowering", [array.type for array in arrays], expected)
    return arrays


def check_results(
    primitive: Primitive, kind: str, found: Sequence[ShapedArray], expected: Sequence[ShapedArray]
) -> None:
    """Raise unless the rule of this `kind` gave the types that the shape rule promised."""
    if list(found) != list(expected):
        raise TypeError(
            located(
                f"the def_{kind} rule of {primitive.name} returned ({', '.join(map(str, found))}) "
                f"where its def_abstract_eval rule says ({', '.join(map(str, expected))}). "
                "Make the two agree."
            )
        )
