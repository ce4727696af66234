"""A function of flat arrays, with every form of it that another framework's autodiff asks for.

Each form is a piece again, made by Ferrule's own transformations, so they compose to any order.

A framework runs the forward pass and the backward pass as two calls. The second recomputes what it
needs, fused into its own loops, unless the first is expensive or has effects: then that saves
values for it. Saved values are only a cache. They have no derivative, and a piece that reads them
is differentiated by its definition, which computes the same from the operands alone.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias, TypeVar

from ferrule import primitives as prims
from ferrule.control import call_p
from ferrule.core.array import Array, ArrayLike
from ferrule.core.caching import cached_property
from ferrule.core.dims import Size
from ferrule.core.evaluate import replay
from ferrule.core.flags import Flags, marked, merge, present, spread, unmarked, without_none
from ferrule.core.primitive import Axes, Operands, Primitive, bind_all
from ferrule.core.program import Program, all_equations
from ferrule.core.source import located
from ferrule.core.trace import EAGER, under
from ferrule.core.types import ShapedArray, is_inexact
from ferrule.embedding.running import Runner
from ferrule.embedding.unknown_sizes import places_of_names
from ferrule.primitives.opaque import word_type
from ferrule.transforms.batch import batched_type
from ferrule.transforms.dead_code import dce, without_unread_effects
from ferrule.transforms.derivatives import Differentiated, LinearMap, linear_transpose
from ferrule.transforms.messages import communicates
from ferrule.transforms.residuals import Cost, cost_of_program
from ferrule.transforms.stage import stage, stage_closed
from ferrule.transforms.vmap import vmap

Function: TypeAlias = Callable[..., Sequence[Array]]
Types: TypeAlias = Sequence[ShapedArray]
Tensor = TypeVar("Tensor")
# A bridge's way to run a piece on its framework's tensors, so that the framework records the call.
Apply: TypeAlias = Callable[["Piece", Sequence[Tensor]], Sequence[Tensor]]


def _remembered(derive: Callable[..., Piece]) -> Callable[..., Piece]:
    @functools.wraps(derive)
    def remembered(piece: Piece, *options: object) -> Piece:
        key = (derive, *(tuple(x) if isinstance(x, list) else x for x in options))
        if key not in piece.derived:
            piece.derived[key] = derive(piece, *options)
        return piece.derived[key]

    return remembered


class Piece:
    """A function from arrays of `input_types` to those of `output_types`, traced on first use.

    The last `num_saved` results are values saved for a derivative. `derived` is a dict in which a
    bridge may keep what it makes from the piece.

    `jvp`, `vjp` and `transpose` run another piece through `apply(piece, tensors)`. In what they
    take and give, None is a zero. Their `context` is the operands and then the saved values.
    """

    num_saved = 0

    def __init__(
        self,
        name: str,
        input_types: Types,
        output_types: Types,
        compute: Function,
        definition: Function | None = None,
    ) -> None:
        self.name, self._inputs, self._outputs = name, input_types, output_types
        # To a framework, an opaque value is an integer handle.
        self.input_types = list(map(word_type, input_types))
        self.output_types = list(map(word_type, output_types))
        self._compute, self._definition = compute, definition
        self.derived: dict[Hashable, Any] = {}

    @staticmethod
    def of(name: str, program: Program) -> Piece:
        """The piece that runs `program`."""
        piece = Piece(name, program.input_types, program.output_types, _replaying(program))
        piece.program = dce(program)[0]
        return piece

    @staticmethod
    def trace(name: str, function: Callable[..., Sequence[ArrayLike]], types: Types) -> Piece:
        """The piece of `function`, which takes arrays of `types` and gives a list of arrays."""
        with under(EAGER):
            program, captures = stage(function, types, name)
        if captures:
            raise TypeError(located(f"{name} closes over a traced value. Make it an argument."))
        return Piece.of(name, program)

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *operands: Array) -> list[Array]:
        # JAX's caches hold a callable only weakly, so this method also lets a piece be freed.
        return replay(self.program, operands)

    @cached_property
    def program(self) -> Program:
        return dce(stage_closed(self._compute, self._inputs, self.name))[0]

    @cached_property
    def run(self) -> Runner:
        """`run(operands, out=None)` gives the results for NumPy arrays, in `out` if that is given.

        Reading this attribute compiles the piece. For a piece of known sizes, `run.unchecked` is
        quicker, but may crash on arrays of other types.
        """
        return Runner(self.name, self.program)

    @property
    def effects(self) -> frozenset[Primitive]:
        """The primitives with an effect that it runs. If there are any, each call must run once."""
        return self.program.effects

    @property
    def only_debugs(self) -> bool:
        """Whether all its effects are those of `ferrule.debug`, which a framework may repeat."""
        return all(primitive._only_debugs for primitive in self.effects)

    @property
    def equal_sizes(self) -> list[list[tuple[int, int]]]:
        """The groups of `(operand, axis)` whose unknown sizes must be equal."""
        return [places for places in places_of_names(self._inputs).values() if len(places) > 1]

    @property
    def floating(self) -> list[bool]:
        """Marks the operands that can have a tangent."""
        return [type.dtype.kind in "fc" for type in self._inputs]

    @property
    def differentiable(self) -> list[bool]:
        """Marks the results that have a derivative."""
        own = self._outputs[: len(self._outputs) - self.num_saved]
        return [is_inexact(type.dtype) for type in own] + [False] * self.num_saved

    def _recompute(self, *operands: Array) -> Sequence[Array]:
        """The results but for the saved ones, computed again with no effect repeated."""
        if self._definition is not None:
            return self._definition(*operands)
        # Messages stay, since every process runs the function again.
        again = without_unread_effects(self.program, keeps_messages=True)
        for equation in all_equations(again):
            if equation.primitive.effect is True:
                raise NotImplementedError(
                    f"{equation.source}: this derivative has to run the function again, but that "
                    f"uses the result of {equation.primitive.name}, an effect that must happen "
                    "only once. Call it outside the bridged function, and pass its result as an "
                    "argument."
                )
        return replay(again, operands)

    def saved(self, results: Sequence[Tensor]) -> list[Tensor]:
        """The saved values among its `results`."""
        return list(results[len(results) - self.num_saved :])

    @_remembered
    def saving(self, varying: Flags) -> Piece:
        """The forward pass for a derivative by the `varying` operands. It may save values."""
        if self._definition is not None or cost_of_program(self.program) < Cost.ROUTINE:
            return self
        try:
            return _Saving(self, varying)
        except (NotImplementedError, TypeError, ValueError):
            return self  # if the derivative is really needed, `jvp` or `vjp` raises this again

    def jvp(
        self, apply: Apply[Tensor], context: Sequence[Tensor], tangents: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        """The tangent of each result, for a tangent of each operand."""
        varying = [t is not None and f for t, f in zip(tangents, self.floating, strict=True)]
        operands = [*context, *without_none(marked(tangents, varying))]
        return spread(apply(self._jvp_piece(varying), operands), self.differentiable)

    def vjp(
        self,
        apply: Apply[Tensor],
        context: Sequence[Tensor],
        cotangents: Sequence[Tensor | None],
        varying: Flags,
    ) -> list[Tensor | None]:
        """The cotangent of each operand, or None if it is not `varying`, for each result's."""
        given = self._given(cotangents)
        operands = [*context, *without_none(marked(cotangents, given))]
        return spread(apply(self._vjp_piece(varying, given), operands), varying)

    def transpose(
        self,
        apply: Apply[Tensor],
        operands: Sequence[Tensor | None],
        cotangents: Sequence[Tensor | None],
    ) -> list[Tensor | None]:
        """The cotangent of each operand that is None, in which the piece must be linear."""
        linear = [x is None for x in operands]
        transposed = self._transposed(linear, present(cotangents))
        return spread(apply(transposed, without_none([*operands, *cotangents])), linear)

    def with_derivative(self, cotangents: Sequence[object]) -> Flags:
        """Marks the operands for which `vjp` has rules. A kernel may have them only for some."""
        given, floating = self._given(cotangents), self.floating

        def has_derivative(varying: Flags) -> bool:
            try:
                return self._vjp_piece(varying, given).program is not None
            except NotImplementedError:
                return False

        key = ("with derivative", *given)
        if key not in self.derived:
            varying = floating
            if not has_derivative(floating):
                every = range(len(floating))
                varying = [floating[n] and has_derivative([m == n for m in every]) for n in every]
            self.derived[key] = varying
        return self.derived[key]

    def _given(self, cotangents: Sequence[object]) -> list[bool]:
        return [c is not None and d for c, d in zip(cotangents, self.differentiable, strict=True)]

    @_remembered
    def _jvp_piece(self, varying: Flags) -> Piece:
        """From operands, saved values and the `varying` ones' tangents, to the results'."""
        return _Jvp(self, varying)

    @_remembered
    def _vjp_piece(self, varying: Flags, given: Flags) -> Piece:
        """From operands, saved values and the `given` results' cotangents, to the operands'."""
        count, start = len(self._inputs), len(self._context_types)

        def recomputing(*inputs: Array) -> list[Array]:
            call = _differentiated(self.name, self._recompute, inputs[:count], varying)
            results, linear, residuals = call.linearize(reverse_mode=True)
            return linear.pull(residuals, spread(inputs[start:], given[: len(results)]))

        shortcut = self._vjp_from_saved(varying, given)
        return Piece(
            f"vjp({self.name})",
            [*self._context_types, *marked(self._outputs, given)],
            marked(self._inputs, varying),
            shortcut or recomputing,
            recomputing if shortcut else None,
        )

    @_remembered
    def batched(self, axes: Axes, size: Size) -> Piece:
        """For operands batched along `axes`. Every result is batched along its first axis."""
        return _Batched(self, axes, size)

    @_remembered
    def _transposed(self, linear: Flags, given: Flags) -> Piece:
        """From the other operands and the `given` results' cotangents, to the `linear` ones'."""
        known = unmarked(self._inputs, linear)
        return Piece(
            f"transpose({self.name})",
            [*known, *marked(self._outputs, given)],
            marked(self._inputs, linear),
            lambda *inputs: self._transpose(linear, given, inputs, recompute=False),
            lambda *inputs: self._transpose(linear, given, inputs, recompute=True),
        )

    def _transpose(
        self, linear: Flags, given: Flags, inputs: Operands, recompute: bool
    ) -> Sequence[Array]:
        count = list(linear).count(False)

        def function(*unknown: Array) -> list[Array]:
            results = self._recompute(*merge(linear, unknown, inputs[:count]))
            return marked(results, given[: len(results)])

        function.__name__ = self.name
        return linear_transpose(function, *marked(self._inputs, linear))(list(inputs[count:]))

    def _apply(self, operands: Operands, recompute: bool) -> Sequence[Array]:
        return self._recompute(*operands) if recompute else self(*operands)

    @property
    def _context_types(self) -> list[ShapedArray]:
        return [*self._inputs, *self.saved(self._outputs)]

    def _jvp_from_saved(self, varying: Flags) -> Function | None:
        return None

    def _vjp_from_saved(self, varying: Flags, given: Flags) -> Function | None:
        return None


class _Saving(Piece):
    """A piece that also gives the residuals of its linear map, except those that are operands."""

    _linear: LinearMap

    def __init__(self, piece: Piece, varying: Flags) -> None:
        self._varying = list(varying)
        # Inside a call, partial evaluation chooses the fewest residuals.
        params = {"program": piece.program, "name": piece.name, "backend": "cpu"}

        def forward(*operands: Array) -> list[Array]:
            call = _differentiated(
                piece.name, lambda *xs: bind_all(call_p, xs, params), operands, varying
            )
            results, self._linear, residuals = call.linearize(reverse_mode=True)
            context = list({id(x): x for x in (*operands, *residuals)}.values())
            places = {id(x): place for place, x in enumerate(context)}
            self._sources = [places[id(x)] for x in residuals]
            return [*results, *context[len(operands) :]]

        program = stage_closed(forward, piece._inputs, piece.name)
        self.num_saved = len(program.outputs) - len(piece._outputs)
        types = program.input_types, program.output_types
        super().__init__(piece.name, *types, _replaying(program), piece._recompute)

    def _residuals(self, inputs: Operands) -> list[Array]:
        return [inputs[source] for source in self._sources]

    def _jvp_from_saved(self, varying: Flags) -> Function | None:
        # The linear map is reverse mode's, and forward mode may have better rules of its own.
        if list(varying) != self._varying or not self.effects:
            return None
        start, floating = len(self._context_types), self.differentiable

        def jvp(*inputs: Array) -> list[Array]:
            tangents = self._linear.push(self._residuals(inputs), inputs[start:])
            return marked(tangents, floating[: len(tangents)])

        return jvp

    def _vjp_from_saved(self, varying: Flags, given: Flags) -> Function | None:
        if any(unmarked(varying, self._varying)):
            return None
        start, count = len(self._context_types), len(self._linear.output_types)

        def vjp(*inputs: Array) -> list[Array]:
            cotangents = spread(inputs[start:], given[:count])
            pulled = self._linear.pull(self._residuals(inputs), cotangents)
            return marked(pulled, marked(varying, self._varying))

        return vjp


class _Jvp(Piece):
    """JAX binds this in either mode. Reverse mode only transposes it, so it is never traced."""

    def __init__(self, piece: Piece, varying: Flags) -> None:
        self._piece, self._varying = piece, varying
        count, start = len(piece._inputs), len(piece._context_types)

        def recomputing(*inputs: Array) -> list[Array]:
            call = _differentiated(piece.name, piece._recompute, inputs[:count], varying)
            results, tangents = call.jvp(inputs[start:], reverse_mode=False)
            filled = map(prims.instantiate, tangents, results)
            return marked(filled, piece.differentiable[: len(results)])

        super().__init__(
            f"jvp({piece.name})",
            [*piece._context_types, *marked(piece._inputs, varying)],
            marked(piece._outputs, piece.differentiable),
            piece._jvp_from_saved(varying) or recomputing,
            recomputing,
        )

    @property
    def effects(self) -> frozenset[Primitive]:
        return self._piece.effects if communicates(self._piece.effects) else frozenset()

    def _transpose(
        self, linear: Flags, given: Flags, inputs: Operands, recompute: bool
    ) -> Sequence[Array]:
        piece, start = self._piece, len(self._piece._context_types)
        if any(linear[:start]):
            return super()._transpose(linear, given, inputs, recompute)
        vjp = piece._vjp_piece(
            _within(self._varying, linear[start:]), _within(piece.differentiable, given)
        )
        return vjp._apply([*inputs[:start], *inputs[list(linear).count(False) :]], recompute)


class _Batched(Piece):
    def __init__(self, piece: Piece, axes: Axes, size: Size) -> None:
        self._piece, self._axes, self._size = piece, axes, size
        self.num_saved = piece.num_saved

        def mapped(function: Function) -> Function:
            return vmap(function, tuple(axes), axis_size=size)

        super().__init__(
            f"vmap({piece.name})",
            [batched_type(t, axis, size) for t, axis in zip(piece._inputs, axes, strict=True)],
            [batched_type(type, 0, size) for type in piece._outputs],
            mapped(lambda *operands: replay(piece.program, operands)),
            piece._definition and mapped(piece._recompute),
        )

    @property
    def effects(self) -> frozenset[Primitive]:
        return self._piece.effects

    def _transpose(
        self, linear: Flags, given: Flags, inputs: Operands, recompute: bool
    ) -> Sequence[Array]:
        axes = [*unmarked(self._axes, linear), *[0] * sum(given)]
        transposed = self._piece._transposed(linear, given).batched(axes, self._size)
        return [
            prims.reduce_sum(cotangent, [0]) if axis is None else _first_axis_to(cotangent, axis)
            for cotangent, axis in zip(
                transposed._apply(inputs, recompute), marked(self._axes, linear), strict=True
            )
        ]


def _replaying(program: Program) -> Function:
    return lambda *operands: replay(program, operands)


def _differentiated(
    name: str, function: Function, operands: Operands, varying: Flags
) -> Differentiated:
    def of_varying(*chosen: Array) -> list[Array]:
        return list(function(*merge(varying, chosen, unmarked(operands, varying))))

    of_varying.__name__ = name
    return Differentiated("the derivative", of_varying, marked(operands, varying), has_aux=False)


def _within(outer: Flags, inner: Flags) -> list[bool]:
    """`inner` has a flag for each True in `outer`. Gives one for each entry of `outer`."""
    return list(map(bool, spread(inner, outer)))


def _first_axis_to(x: Array, axis: int) -> Array:
    return prims.transpose(x, [*range(1, axis + 1), 0, *range(axis + 1, x.ndim)])
