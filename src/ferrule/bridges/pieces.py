"""A function of flat arrays, with every form of it that another framework's autodiff asks for.

Each form is a piece again, made by Ferrule's own transformations, so they compose to any order.

A framework runs the forward pass and the backward pass as two calls. The second recomputes what it
needs, fused into its own loops, unless the first is dear or has effects: then that saves values
for it. Saved values are only a cache. They have no derivative, and a piece that reads them is
differentiated by its `definition`, which computes the same from the operands alone.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ferrule import primitives as prims
from ferrule.control import call_p
from ferrule.core.array import Array
from ferrule.core.dims import Size
from ferrule.core.evaluate import replay
from ferrule.core.flags import Flags, marked, merge, spread, unmarked
from ferrule.core.primitive import Axes, Operands, Primitive, bind_all
from ferrule.core.program import Program, all_equations
from ferrule.core.types import ShapedArray, is_inexact
from ferrule.transforms.batch import batched_type
from ferrule.transforms.dead_code import dce, without_unread_effects
from ferrule.transforms.derivatives import Differentiated, LinearMap, linear_transpose
from ferrule.transforms.messages import communicates
from ferrule.transforms.residuals import Cost, cost_of_program
from ferrule.transforms.stage import stage_closed
from ferrule.transforms.vmap import vmap

Function: TypeAlias = Callable[..., Sequence[Array]]
Types: TypeAlias = Sequence[ShapedArray]


def _remembered(derive: Callable[..., Piece]) -> Callable[..., Piece]:
    @functools.wraps(derive)
    def remembered(piece: Piece, *options: Any) -> Piece:
        key = (derive, *(tuple(x) if isinstance(x, list) else x for x in options))
        if key not in piece.derived:
            piece.derived[key] = derive(piece, *options)
        return piece.derived[key]

    return remembered


class Piece:
    """`compute`, from arrays of `input_types` to those of `output_types`, traced on first use.

    The last `num_saved` results are values saved for a derivative.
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
        self.name, self.input_types, self.output_types = name, input_types, output_types
        self._compute, self._definition = compute, definition
        self.derived: dict[Any, Any] = {}

    @staticmethod
    def of(name: str, program: Program) -> Piece:
        return Piece(name, program.input_types, program.output_types, _replaying(program))

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *operands: Array) -> list[Array]:
        """JAX's caches hold what is callable only weakly, so this also lets a piece be freed."""
        return replay(self.program, operands)

    @functools.cached_property
    def program(self) -> Program:
        return dce(stage_closed(self._compute, self.input_types, self.name))[0]

    @property
    def effects(self) -> frozenset[Primitive]:
        return self.program.effects

    @property
    def floating(self) -> list[bool]:
        """Marks the operands that can have a tangent."""
        return [type.dtype.kind in "fc" for type in self.input_types]

    @property
    def differentiable(self) -> list[bool]:
        """Marks the results that have a derivative."""
        own = self.output_types[: len(self.output_types) - self.num_saved]
        return [is_inexact(type.dtype) for type in own] + [False] * self.num_saved

    def definition(self, *operands: Array) -> Sequence[Array]:
        """The results but for the saved ones, computed anew with no effect repeated."""
        if self._definition is not None:
            return self._definition(*operands)
        again = without_unread_effects(self.program, keeps_messages=True)  # all repeat them alike
        for equation in all_equations(again):
            if equation.primitive.effect is True:
                raise NotImplementedError(
                    f"{equation.source}: this derivative has to run the function again, but that "
                    f"uses the result of {equation.primitive.name}, an effect that must happen "
                    "only once. Call it outside the bridged function, and pass its result as an "
                    "argument."
                )
        return replay(again, operands)

    def saved(self, results: Sequence[Any]) -> list[Any]:
        return list(results[len(results) - self.num_saved :])

    @_remembered
    def saving(self, varying: Flags) -> Piece:
        """The forward pass for a derivative by the `varying` operands: this piece, or more."""
        if self._definition is not None or cost_of_program(self.program) < Cost.ROUTINE:
            return self
        try:
            return _Saving(self, varying)
        except (NotImplementedError, TypeError, ValueError):
            return self  # if the derivative is really needed, `push` or `pull` raises this again

    @_remembered
    def push(self, varying: Flags) -> Piece:
        """From operands, saved values and the `varying` ones' tangents, to the results'."""
        return _Push(self, varying)

    @_remembered
    def pull(self, varying: Flags, given: Flags) -> Piece:
        """From operands, saved values and the `given` results' cotangents, to the operands'."""
        count, start = len(self.input_types), len(self._context_types)

        def recomputing(*inputs: Array) -> list[Array]:
            call = _differentiated(self.name, self.definition, inputs[:count], varying)
            results, linear, residuals = call.linearize(reverse_mode=True)
            return linear.pull(residuals, spread(inputs[start:], given[: len(results)]))

        shortcut = self._pull_from_saved(varying, given)
        return Piece(
            f"vjp({self.name})",
            [*self._context_types, *marked(self.output_types, given)],
            marked(self.input_types, varying),
            shortcut or recomputing,
            recomputing if shortcut else None,
        )

    @_remembered
    def batched(self, axes: Axes, size: Size) -> Piece:
        """For operands batched along `axes`. Every result is batched along its first axis."""
        return _Batched(self, axes, size)

    @_remembered
    def transposed(self, linear: Flags, given: Flags) -> Piece:
        """From the other operands and the `given` results' cotangents, to the `linear` ones'."""
        known = unmarked(self.input_types, linear)
        return Piece(
            f"transpose({self.name})",
            [*known, *marked(self.output_types, given)],
            marked(self.input_types, linear),
            lambda *inputs: self._transpose(linear, given, inputs, recompute=False),
            lambda *inputs: self._transpose(linear, given, inputs, recompute=True),
        )

    def _transpose(
        self, linear: Flags, given: Flags, inputs: Operands, recompute: bool
    ) -> Sequence[Array]:
        count = list(linear).count(False)

        def function(*unknown: Array) -> list[Array]:
            results = self.definition(*merge(linear, unknown, inputs[:count]))
            return marked(results, given[: len(results)])

        function.__name__ = self.name
        return linear_transpose(function, *marked(self.input_types, linear))(list(inputs[count:]))

    def _run(self, operands: Operands, recompute: bool) -> Sequence[Array]:
        return self.definition(*operands) if recompute else self(*operands)

    @property
    def _context_types(self) -> list[ShapedArray]:
        return [*self.input_types, *self.saved(self.output_types)]

    def _push_from_saved(self, varying: Flags) -> Function | None:
        return None

    def _pull_from_saved(self, varying: Flags, given: Flags) -> Function | None:
        return None


class _Saving(Piece):
    """A piece that also gives the residuals of its linear map, those apart that are operands."""

    _linear: LinearMap

    def __init__(self, piece: Piece, varying: Flags) -> None:
        self._varying = list(varying)
        # As one call, the program is split so that it saves as little as it can.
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

        program = stage_closed(forward, piece.input_types, piece.name)
        self.num_saved = len(program.outputs) - len(piece.output_types)
        types = program.input_types, program.output_types
        super().__init__(piece.name, *types, _replaying(program), piece.definition)

    def _residuals(self, inputs: Operands) -> list[Array]:
        return [inputs[source] for source in self._sources]

    def _push_from_saved(self, varying: Flags) -> Function | None:
        # The linear map is reverse mode's, and forward mode may have better rules of its own.
        if list(varying) != self._varying or not self.effects:
            return None
        start, floating = len(self._context_types), self.differentiable

        def push(*inputs: Array) -> list[Array]:
            tangents = self._linear.push(self._residuals(inputs), inputs[start:])
            return marked(tangents, floating[: len(tangents)])

        return push

    def _pull_from_saved(self, varying: Flags, given: Flags) -> Function | None:
        if any(unmarked(varying, self._varying)):
            return None
        start, count = len(self._context_types), len(self._linear.output_types)

        def pull(*inputs: Array) -> list[Array]:
            cotangents = spread(inputs[start:], given[:count])
            shares = self._linear.pull(self._residuals(inputs), cotangents)
            return marked(shares, marked(varying, self._varying))

        return pull


class _Push(Piece):
    """JAX binds this before it knows the mode. Reverse mode only transposes it, untraced."""

    def __init__(self, piece: Piece, varying: Flags) -> None:
        self._piece, self._varying = piece, varying
        count, start = len(piece.input_types), len(piece._context_types)

        def recomputing(*inputs: Array) -> list[Array]:
            call = _differentiated(piece.name, piece.definition, inputs[:count], varying)
            results, tangents = call.jvp(inputs[start:], reverse_mode=False)
            filled = map(prims.instantiate, tangents, results)
            return marked(filled, piece.differentiable[: len(results)])

        super().__init__(
            f"jvp({piece.name})",
            [*piece._context_types, *marked(piece.input_types, varying)],
            marked(piece.output_types, piece.differentiable),
            piece._push_from_saved(varying) or recomputing,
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
        pull = piece.pull(
            _within(self._varying, linear[start:]), _within(piece.differentiable, given)
        )
        return pull._run([*inputs[:start], *inputs[list(linear).count(False) :]], recompute)


class _Batched(Piece):
    def __init__(self, piece: Piece, axes: Axes, size: Size) -> None:
        self._piece, self._axes, self._size = piece, axes, size
        self.num_saved = piece.num_saved

        def mapped(function: Function) -> Function:
            return vmap(function, tuple(axes), axis_size=size)

        super().__init__(
            f"vmap({piece.name})",
            [batched_type(t, axis, size) for t, axis in zip(piece.input_types, axes, strict=True)],
            [batched_type(type, 0, size) for type in piece.output_types],
            mapped(lambda *operands: replay(piece.program, operands)),
            piece._definition and mapped(piece.definition),
        )

    @property
    def effects(self) -> frozenset[Primitive]:
        return self._piece.effects

    def _transpose(
        self, linear: Flags, given: Flags, inputs: Operands, recompute: bool
    ) -> Sequence[Array]:
        axes = [*unmarked(self._axes, linear), *[0] * sum(given)]
        shares = self._piece.transposed(linear, given).batched(axes, self._size)
        return [
            prims.reduce_sum(share, [0]) if axis is None else _first_axis_to(share, axis)
            for share, axis in zip(
                shares._run(inputs, recompute), marked(self._axes, linear), strict=True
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
    """Marks those of the `outer` marks that `inner` picks."""
    return list(map(bool, spread(inner, outer)))


def _first_axis_to(x: Array, axis: int) -> Array:
    return prims.transpose(x, [*range(1, axis + 1), 0, *range(axis + 1, x.ndim)])
