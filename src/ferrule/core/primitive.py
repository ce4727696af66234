"""`Primitive`: an operation that traces see as one step, with its rules attached."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, Literal, TypeAlias, TypeVar, overload

import numpy as np

from ferrule.core.array import Array, HostArray, as_array, is_python_scalar, with_weak
from ferrule.core.errors import ConcretizationError, MissingShapeRuleError, PlatformError
from ferrule.core.memory import require_room_for
from ferrule.core.source import at_source, current_source, located, named_scope, replayed_source
from ferrule.core.trace import EAGER, Tracer, active_trace
from ferrule.core.types import Linear, ShapedArray
from ferrule.core.updates import note_uses, unused_updates

Rule = TypeVar("Rule", bound=Callable[..., Any])
Params: TypeAlias = dict[str, Any]
Operands: TypeAlias = Sequence[Array]
Tangents: TypeAlias = Sequence[Array | None]
Axes: TypeAlias = Sequence[int | None]
Paired: TypeAlias = tuple[Operands, Tangents]
Batched: TypeAlias = tuple[Operands, Axes]
LinearOperands: TypeAlias = Sequence[Array | Linear]

# Set while the lowering of an effect runs, so that the native calls it makes are effects too.
lowering_an_effect: ContextVar[bool] = ContextVar("lowering_an_effect", default=False)
# Starts the name of the scope of operations that a JVP rule made.
_JVP_RULE_OF = "jvp rule of "
_MUTABLE = (list, tuple, dict, set, bytearray, np.ndarray)  # a tuple may hold one of the others


class Primitive:
    """An operation with its own rules. Each `def_*` returns its rule, to serve as a decorator.

    With `multiple_results`, `bind` and the rules give lists where they would give one value.
    With `effect`, every call runs, once and in program order, even if its result is unused.
    `effect="linear"` declares a message to or from another process: it is differentiated and
    batched even where its operands are constants, and transposed even if its result is unused.
    """

    #: Whether it is one of Ferrule's own operations, which its `name` then identifies.
    builtin = False
    #: Whether it is a built-in that maps the elements at one index to a result at that index.
    elementwise = False
    _linear_effects_exist = False  # until one does, nothing need be searched for messages
    _gives_view = False
    _only_debugs = False  # its effect only shows values, so repeating it changes no result

    def __init__(
        self, name: str, multiple_results: bool = False, effect: bool | Literal["linear"] = False
    ) -> None:
        if effect not in (False, True, "linear"):
            raise ValueError(located(f'effect must be False, True or "linear", not {effect!r}.'))
        Primitive._linear_effects_exist |= effect == "linear"
        self.name = self.__name__ = name
        self.multiple_results = multiple_results
        self.effect = effect
        self.rules: dict[str, Callable[..., Any]] = {}
        self.lowerings: dict[str | None, Callable[..., Any]] = {}
        self.symbolic_zeros = False
        self.symbolic_cotangents = False
        self.linear_operands: tuple[int, ...] | None = None

    def __repr__(self) -> str:
        return self.name

    def bind(self, /, *operands: object, **params: object) -> Any:
        """Apply the operation to arrays, under whatever transformations are in force."""
        arrays = [x if isinstance(x, Array) else as_array(x) for x in operands]
        if params and not isinstance(self, Builtin):
            params = self._static(params)
        if unused_updates:
            note_uses(arrays)
        results = active_trace.get().process(self, arrays, params)
        return results if self.multiple_results else results[0]

    __call__ = bind

    def def_impl(self, rule: Rule) -> Rule:
        """`rule(*operands, **params)`, with NumPy arrays in and out."""
        return self._define("impl", rule)

    def def_abstract_eval(self, rule: Rule) -> Rule:
        """`rule(*operands, **params)`, with `ShapedArray`s in and out."""
        return self._define("abstract_eval", rule)

    @overload
    def def_jvp(self, rule: Rule, symbolic_zeros: bool = False) -> Rule: ...
    @overload
    def def_jvp(self, *, symbolic_zeros: bool) -> Callable[[Rule], Rule]: ...
    def def_jvp(self, rule: Any = ..., symbolic_zeros: bool = False) -> Any:
        """`rule(primals, tangents, **params) -> (out, tangent_out)`.

        An integer operand's tangent is None; with `symbolic_zeros`, so is every zero tangent.
        """
        if rule is ...:
            return functools.partial(self.def_jvp, symbolic_zeros=symbolic_zeros)
        self.symbolic_zeros = symbolic_zeros
        return self._define("jvp", rule)

    def def_vjp(self, rule: Rule) -> Rule:
        """`rule(*primals, **params) -> (out, pullback)`.

        `pullback(cotangent)` gives a tuple with an array or None for each operand.
        """
        return self._define("vjp", rule)

    @overload
    def def_transpose(
        self, rule: Rule, linear: Sequence[int] | None = None, symbolic_zeros: bool = False
    ) -> Rule: ...
    @overload
    def def_transpose(
        self, *, linear: Sequence[int] | None = None, symbolic_zeros: bool = False
    ) -> Callable[[Rule], Rule]: ...
    def def_transpose(
        self, rule: Any = ..., linear: Sequence[int] | None = None, symbolic_zeros: bool = False
    ) -> Any:
        """`rule(cotangent, *operands, **params)` gives an array or None for each operand.

        A linear operand arrives as a `Linear`. `linear` lists the operands in which the operation
        is jointly linear, which lets a JVP be derived. With `symbolic_zeros`, the cotangent of an
        unused result may be None.
        """
        if rule is ...:
            options = {"linear": linear, "symbolic_zeros": symbolic_zeros}
            return functools.partial(self.def_transpose, **options)
        if linear is not None and not (
            np.iterable(linear) and all(isinstance(n, (int, np.integer)) and n >= 0 for n in linear)
        ):
            raise TypeError(
                located(
                    f"linear={linear!r:.60} does not name operands of {self.name}. "
                    "List their positions, counting from 0, as in linear=(1,)."
                )
            )
        self.linear_operands = None if linear is None else tuple(linear)
        self.symbolic_cotangents = symbolic_zeros
        return self._define("transpose", rule)

    def def_batching(self, rule: Rule) -> Rule:
        """`rule(operands, axes, **params) -> (out, out_axis)`; an unbatched axis is None."""
        return self._define("batching", rule)

    @overload
    def def_lowering(self, rule: Rule, platform: str | None = None) -> Rule: ...
    @overload
    def def_lowering(self, *, platform: str | None) -> Callable[[Rule], Rule]: ...
    def def_lowering(self, rule: Any = ..., platform: str | None = None) -> Any:
        """`rule(*operands, **params)`, written in other operations, or a foreign kernel.

        Compiled code uses the one for its platform, and otherwise the one for None.
        """
        if rule is ...:
            return functools.partial(self.def_lowering, platform=platform)
        self._require_function("lowering", rule)
        if platform not in (None, "cpu", "cuda", "tpu"):
            raise ValueError(
                located(f'{platform!r} is not a platform. Use "cpu", "cuda", "tpu" or None.')
            )
        if rule is self:
            raise ValueError(
                located(f"{self.name} cannot be its own lowering. Give it one with def_impl.")
            )
        self.lowerings[platform] = rule
        return rule

    def _require_function(self, kind: str, rule: object) -> None:
        if not callable(rule):
            raise TypeError(located(f"def_{kind} of {self.name} needs a function, not {rule!r}."))

    def _define(self, kind: str, rule: Rule) -> Rule:
        self._require_function(kind, rule)
        self.rules[kind] = rule
        return rule

    def _static(self, params: Params) -> Params:
        """`params` as they are now, since a trace reads them later: with no tracer in them.

        An effect keeps its lists, which may be there to be written to.
        """
        for name, value in params.items():
            if type(value) in _MUTABLE and not self.effect and active_trace.get() is not EAGER:
                params = params | {name: _snapshot(value)}
            if isinstance(value, Tracer):
                try:
                    params = params | {name: HostArray(np.asarray(value))}
                except ConcretizationError as error:
                    raise TypeError(
                        located(
                            f"the keyword {name} of {self.name} is traced, but keywords are "
                            "static. Pass it by position, as an operand."
                        )
                    ) from error
        return params

    def _prepare(self, operands: Sequence[Any], params: Params) -> list[Array]:
        """The arguments of a call, as the rules will see them."""
        return [with_weak(as_array(x), False) for x in operands]

    def _describe(self, kind: str) -> str:
        """The rule of this `kind`, as the user knows it."""
        return f"the def_{kind} rule of {self.name}"

    def _promise(self) -> str:
        """Where the user declared the types of the results."""
        return "its def_abstract_eval rule"

    def _evaluate(self, operands: Operands, params: Params) -> list[Array]:
        types = None
        if "abstract_eval" in self.rules:
            types = result_types(self, [x.type for x in operands], params)
        if "impl" in self.rules:
            if types and not self._gives_view:
                require_room_for(*types)
            values = run_impl(self, [x._concrete(self.name) for x in operands], params, types)
            if not types:
                return list(map(HostArray, values))
            # NumPy gives one opaque element as itself, and not as an array.
            pairs = zip(values, types, strict=True)
            return [HostArray(np.asarray(x, type.dtype), type) for x, type in pairs]
        lowering = cpu_lowering(self)
        if lowering is None:
            raise missing_rule(self, "impl", "running it")
        return run_lowering(self, lowering, operands, params, types)


class Builtin(Primitive):
    """One of Ferrule's own primitives, whose rules are trusted not to keep or mistype results.

    `flow` says how elements reach the result, which decides whether a mask on a cotangent can
    pass through: "elementwise" results stay in place, and the transpose of a "rearranging"
    operation only moves or repeats elements, of any dtype. An impl that `gives_view` takes no
    memory, however large its result.
    """

    def __init__(
        self,
        name: str,
        multiple_results: bool = False,
        flow: Literal["elementwise", "rearranging"] | None = None,
        gives_view: bool = False,
    ) -> None:
        super().__init__(name, multiple_results)
        self.flow, self._gives_view = flow, gives_view
        self.builtin, self.elementwise = True, flow == "elementwise"


def _snapshot(value: Any) -> object:
    if type(value) is dict:
        return {key: _snapshot(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_snapshot, value))
    return copy.copy(value) if type(value) in _MUTABLE else value


def bind_all(primitive: Primitive, operands: Operands, params: Params) -> list[Array]:
    """As `bind`, always giving a list."""
    if unused_updates:
        note_uses(operands)
    return active_trace.get().process(primitive, operands, params)


def as_list(primitive: Primitive, results: Any, kind: str | None = None) -> list[Any]:
    """What a rule of `primitive` returned, as a list with an entry for each result."""
    if not primitive.multiple_results:
        return [results]
    if not isinstance(results, (list, tuple)):
        rule = primitive._describe(kind) if kind else f"a rule of {primitive.name}"
        raise TypeError(
            located(
                f"{primitive.name} has multiple results, but {rule} returned one "
                f"{type(results).__name__}. Return a list with an entry for each result."
            )
        )
    return list(results)


def no_way_to_run(name: str, platform: str, others: Iterable[str | None]) -> PlatformError:
    """For a primitive that has lowerings only for the `others` platforms, if for any."""
    fix = f'def_lowering(rule, platform="{platform}")'
    if platform != "tpu":
        fix += " or def_impl"
    advice = f"Give it one with {fix}."
    if elsewhere := " and ".join(f'"{other}"' for other in others):
        advice = (
            f'It has a lowering only for {elsewhere}, which jit(f, backend="xla") uses on such a '
            f"device. To run it here, give it {fix}."
        )
    return PlatformError(
        located(f'the primitive {name} has no way to run on the platform "{platform}". {advice}')
    )


def missing_rule(primitive: Primitive, kind: str, needed_by: str) -> NotImplementedError:
    if kind.startswith("impl") and primitive.lowerings:
        return no_way_to_run(primitive.name, "cpu", primitive.lowerings)
    if kind == "transpose":
        obstacle = f"{primitive.name}, which has no def_transpose rule"
        if error := untransposable_rule(obstacle):
            return error
    return NotImplementedError(
        located(
            f"{needed_by} needs a rule that the primitive {primitive.name} does not have. "
            f"Give it one with def_{kind}."
        )
    )


def in_jvp_rule(primitive: Primitive) -> AbstractContextManager[None]:
    """Marks the operations inside, so that one that has no transpose can be traced to its rule."""
    scope, source = _JVP_RULE_OF + primitive.name, replayed_source.get()
    if source is None:
        return named_scope(scope)
    return at_source(source._replace(scopes=(*source.scopes, scope)))


def in_reverse_mode() -> bool:
    """In a `def_jvp` rule: true if its tangents will be transposed, or its operation's were."""
    return any(scope.startswith(_JVP_RULE_OF) for scope in current_source().scopes)


def untransposable_rule(obstacle: str) -> NotImplementedError | None:
    """The error for the operation being transposed, if a user's JVP rule made it."""
    for scope in reversed(current_source().scopes):
        if scope.startswith(_JVP_RULE_OF):
            name = scope.removeprefix(_JVP_RULE_OF)
            return NotImplementedError(
                located(
                    f"reverse mode (grad, vjp or jacrev) transposes the def_jvp rule of {name}, "
                    f"but that passes tangents through {obstacle}. Give {name} a rule with def_vjp."
                )
            )
    return None


def cpu_lowering(primitive: Primitive) -> Callable[..., Any] | None:
    return primitive.lowerings.get("cpu") or primitive.lowerings.get(None)


def result_types(
    primitive: Primitive, operands: Sequence[ShapedArray], params: Params
) -> list[ShapedArray]:
    """The types of the results; raises if the operands do not fit."""
    rule = primitive.rules.get("abstract_eval")
    if rule is None:
        error = missing_rule(primitive, "abstract_eval", "tracing (jit, grad or a loop)")
        raise MissingShapeRuleError(*error.args)
    types = as_list(primitive, rule(*operands, **params), "abstract_eval")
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
    # Copies, since a read-only flag does not stop C or Fortran code from writing.
    results = primitive.rules["impl"](*(x.copy() for x in operands), **params)
    return impl_results(primitive, results, expected)


def impl_results(
    primitive: Primitive, returned: Any, expected: Sequence[ShapedArray] | None
) -> list[np.ndarray]:
    """Checked copies of what a user's `impl` returned."""
    if returned is None and primitive.multiple_results:
        returned = []
    arrays = _checked_arrays(primitive, "impl", as_list(primitive, returned, "impl"), expected)
    return [np.asarray(array) for array in arrays]


def run_lowering(
    primitive: Primitive,
    lowering: Callable[..., Any],
    operands: Operands,
    params: Params,
    expected: Sequence[ShapedArray] | None,
) -> list[Array]:
    if primitive.effect and isinstance(lowering, Primitive):
        lowering = copy.copy(lowering)
        lowering.effect = True
    token = lowering_an_effect.set(bool(primitive.effect) or lowering_an_effect.get())
    try:
        returned = lowering(*(with_weak(x, False) for x in operands), **params)
    finally:
        lowering_an_effect.reset(token)
    source = lowering if isinstance(lowering, Primitive) else primitive
    return _checked_arrays(primitive, "lowering", as_list(source, returned, "lowering"), expected)


def _checked_arrays(
    primitive: Primitive, kind: str, results: Sequence[Any], expected: Sequence[ShapedArray] | None
) -> list[Array]:
    """The results of a rule as strong arrays. A Python number takes the expected precision."""
    arrays = []
    for position, result in enumerate(results):
        if expected is not None and position < len(expected) and is_python_scalar(result):
            dtype = expected[position].dtype
            if np.result_type(dtype, result) == dtype:
                result = np.array(result, dtype)
        try:
            arrays.append(with_weak(as_array(result), False))
        except (TypeError, ValueError) as error:
            raise TypeError(
                located(
                    f"{primitive._describe(kind)} returned {result!r:.60} where one array was "
                    "expected. Return an array or a number for each result."
                )
            ) from error
    if expected is not None:
        check_results(primitive, kind, [array.type for array in arrays], expected)
    return arrays


def check_results(
    primitive: Primitive, kind: str, found: Sequence[ShapedArray], expected: Sequence[ShapedArray]
) -> None:
    """Raise unless the rule of this `kind` gave the types that the shape rule promised."""
    if list(found) != list(expected):
        raise TypeError(
            located(
                f"{primitive._describe(kind)} returned ({', '.join(map(str, found))}) "
                f"where {primitive._promise()} says ({', '.join(map(str, expected))}). "
                "Make the two agree."
            )
        )
