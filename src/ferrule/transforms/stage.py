"""Staging: running a Python function on tracers to record it as a `Program`."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ferrule.arguments import FlatFunction
from ferrule.core.array import Array, HostArray, as_array, concrete, strong, with_weak
from ferrule.core.dims import Dim
from ferrule.core.errors import ConcretizationError, value_error
from ferrule.core.evaluate import replay
from ferrule.core.padded import require_fixed_shapes
from ferrule.core.primitive import Operands, Params, Primitive, result_types
from ferrule.core.program import Atom, Constant, Equation, Program, Var
from ferrule.core.source import at_source, current_source
from ferrule.core.trace import EAGER, Trace, Tracer, escaped, mark_arguments, under
from ferrule.core.types import ShapedArray
from ferrule.core.updates import note_uses
from ferrule.primitives.elementwise import dimension_p

Typed: TypeAlias = Array | Atom | ShapedArray


class StagedTracer(Tracer):
    """A variable of the program being recorded."""

    __slots__ = ("variable",)

    owner: StagingTrace

    def __init__(self, trace: StagingTrace, var: Var, weak: bool = False) -> None:
        self.owner, self.variable, self.type, self.weak = trace, var, var.type, weak

    def _concrete(self, purpose: str) -> np.ndarray:
        return self.owner.evaluate(self, purpose, concrete)

    def _constant(self, purpose: str) -> np.ndarray:
        return self.owner.evaluate(self, purpose, lambda array, why: array._constant(why))


class Borrowed(HostArray):
    """A copy of an outside array, which `owner` captures so that its program can take newer values.

    That serves only if nothing has looked at these values, which `was_read` tells.
    """

    __slots__ = ("_copy", "_owner", "_variable", "was_read")

    def __init__(self, copy: np.ndarray, owner: StagingTrace) -> None:
        super().__init__(copy)
        self._owner, self._variable, self.was_read = weakref.ref(owner), Var(self.type), False

    @property
    def values(self) -> np.ndarray:
        self.was_read = True
        return self._copy

    @values.setter
    def values(self, values: np.ndarray) -> None:
        self._copy = values

    def _with_weak(self, weak: bool) -> Any:
        return HostArray(self.values)._with_weak(weak) if weak else self

    def matches(self, values: np.ndarray) -> bool:
        return np.array_equal(values.view(np.uint8), self._copy.view(np.uint8))

    def inside(self, trace: Trace) -> Array:
        """The owner's tracer, if each trace down to `trace` can capture it; or else a constant."""
        owner = self._owner()
        while trace is not owner:
            if trace is EAGER or (isinstance(trace, StagingTrace) and not trace.may_capture):
                return HostArray(self.values)
            trace = trace.parent
        assert owner is not None
        owner.captures[self._variable] = self
        return StagedTracer(owner, self._variable)


class StagingTrace(Trace):
    """Records every operation. Tracers of other traces that it meets become `captures`."""

    may_capture = False  # whether its maker expects any

    def __init__(self, name: str, describe_input: Callable[[int], str] | None = None) -> None:
        super().__init__(name)
        self.inputs: list[Var] = []
        self.equations: list[Equation] = []
        self.captures: dict[Var, Array] = {}
        # What `origins` knows of some integer scalars.
        self.ranges: dict[Var, tuple[int, int]] = {}
        self.low_bits: dict[Var, Var] = {}
        self._describe_input = describe_input or (lambda number: f"an input of {name}")
        self._atoms: dict[int, Atom] = {}  # by id; `captures` and constants keep the keys alive
        self._position: dict[Var, int] = {}

    def new_input(self, type: ShapedArray, weak: bool = False) -> StagedTracer:
        self.inputs.append(Var(type))
        return StagedTracer(self, self.inputs[-1], weak)

    def atom(self, array: Array) -> Atom:
        if type(array) is Borrowed:
            array = array.inside(self)
        if isinstance(array, StagedTracer) and array.owner is self:
            return array.variable
        atom = self._atoms.get(id(array))
        if atom is None:
            if isinstance(array, Tracer):
                atom = Var(array.type)
                self.captures[atom] = array
            else:
                assert isinstance(array, HostArray)
                atom = Constant(with_weak(array, False))  # type: ignore[arg-type]
                if array.weak:
                    return atom
            self._atoms[id(array)] = atom
        return atom

    def process(self, primitive: Primitive, operands: Operands, params: Params) -> list[Array]:
        return self.record(primitive, operands, params)

    def owns(self, array: Array | None) -> bool:
        return type(array) is StagedTracer and array.owner is self

    def record(self, primitive: Primitive, operands: Operands, params: Params) -> list[Array]:
        types = result_types(primitive, [operand.type for operand in operands], params)
        outputs = [Var(type) for type in types]
        inputs = [self.atom(operand) for operand in operands]
        for var in outputs:
            self._position[var] = len(self.equations)
        self.equations.append(Equation(primitive, inputs, outputs, params, current_source()))
        return [StagedTracer(self, var) for var in outputs]

    def finish(self, results: Sequence[Array]) -> tuple[Program, list[Array]]:
        """The program, and the captured values that it takes before its own inputs."""
        outputs = [self.atom(result) for result in results]
        program = Program([*self.captures, *self.inputs], self.equations, outputs)
        return program, list(self.captures.values())

    def definition(self, var: Var) -> Equation | None:
        """The equation that gave `var`; None for an input or a capture."""
        return self.equations[self._position[var]] if var in self._position else None

    def evaluate(
        self, tracer: StagedTracer, purpose: str, read: Callable[[Array, str], np.ndarray]
    ) -> np.ndarray:
        """The value of `tracer`, if it depends on no input, effect or symbolic size."""
        if self.ended:
            raise escaped(tracer)
        note_uses([tracer])
        needed: dict[int, Equation] = {}
        captured: dict[Var, Array] = {}
        pending = [tracer.variable]
        while pending:
            var = pending.pop()
            if var in self.captures:
                captured[var] = HostArray(read(self.captures[var], purpose))
            elif var not in self._position:
                raise _unknown(tracer, purpose, self._describe_input(self.inputs.index(var)))
            elif self._position[var] not in needed:
                equation = needed[self._position[var]] = self.equations[self._position[var]]
                if equation.effects:
                    raise _unknown(tracer, purpose, f"the effect at {equation.source}")
                sizes = [size for output in equation.outputs for size in output.type.shape]
                if equation.primitive is dimension_p or any(isinstance(s, Dim) for s in sizes):
                    raise _unknown(tracer, purpose, "a size that shapes= leaves symbolic")
                pending += [atom for atom in equation.inputs if isinstance(atom, Var)]
        program = Program(
            list(captured), [needed[key] for key in sorted(needed)], [tracer.variable]
        )
        with under(EAGER):
            return concrete(replay(program, list(captured.values()))[0], purpose)


def _unknown(tracer: Tracer, purpose: str, origin: str) -> ConcretizationError:
    return value_error(
        purpose,
        f"needs the value of a traced {tracer.type}, which is not known yet: "
        f"it depends on {origin}",
        "Branch with where() or lax.cond, loop with lax.while_loop, and use ferrule.numpy for "
        "NumPy; or wrap the function in ferrule.imperative, which does all that; or make the "
        "argument static with jit's static_argnums.",
    )


def stage(
    function: Callable[..., Sequence[Any]],
    types: Sequence[ShapedArray],
    name: str,
    weak: Sequence[bool] | None = None,
    describe_input: Callable[[int], str] | None = None,
) -> tuple[Program, list[Array]]:
    """Record `function`, which maps arrays of `types` to a list of arrays.

    Gives the program, and the traced values that `function` closed over, which are the program's
    first inputs. Those are not checked here: one whose trace has ended fails when it is next used.
    """
    with StagingTrace(name, describe_input) as trace, at_source(None):
        trace.may_capture = True
        inputs = list(map(trace.new_input, types, weak or [False] * len(types)))
        mark_arguments(inputs)
        results = [as_array(result) for result in function(*inputs)]
        require_fixed_shapes(results, trace)
        return trace.finish(results)


def stage_call(flat: FlatFunction, arrays: Operands, name: str) -> tuple[Program, list[Array]]:
    """`stage` of a user's function, for arguments whose leaves are like `arrays`."""
    types, weak = [x.type for x in arrays], [x.weak for x in arrays]
    return stage(flat, types, name, weak, flat.describe_input)


def stage_closed(
    function: Callable[..., Sequence[Any]], like: Sequence[Typed | Sequence[Typed]], name: str
) -> Program:
    """Record one of Ferrule's own functions, which closes over no tracer and keeps the line.

    It gets an array for each entry of `like`, or a list of arrays for an entry that is a list.
    """
    with StagingTrace(name) as trace:
        results = function(*(_argument(trace, entry) for entry in like))
        program, captures = trace.finish(list(map(as_array, results)))
    for capture in captures:
        assert isinstance(capture, Tracer)
        raise escaped(capture)
    return program


def _argument(trace: StagingTrace, like: Typed | Sequence[Typed]) -> object:
    if isinstance(like, ShapedArray):
        return trace.new_input(like)
    if isinstance(like, (Array, Var, Constant)):
        return trace.new_input(like.type)
    return [_argument(trace, entry) for entry in like]


def share_captures(
    staged: Sequence[tuple[Program, Sequence[Array]]],
) -> tuple[list[Program], list[Array]]:
    """Programs that each start with inputs for everything that any of them captured; and that."""
    distinct = {id(x): x for _, own in staged for x in own}
    captures, places = strong(distinct.values()), {key: n for n, key in enumerate(distinct)}
    return [taking(captures, p, [places[id(x)] for x in own]) for p, own in staged], captures


def taking(captures: Sequence[Array], program: Program, places: Sequence[int]) -> Program:
    """`program`, whose first inputs are the `captures` at these `places`, taking all of them."""
    if list(places) == list(range(len(captures))):
        return program  # so that what is cached on it still serves
    own, rest = dict(zip(places, program.inputs, strict=False)), program.inputs[len(places) :]
    if len(own) == len(places):
        shared = [own.get(place) or Var(x.type) for place, x in enumerate(captures)]
        return program.with_inputs([*shared, *rest])
    return stage_closed(
        lambda given, others: replay(program, [*(given[place] for place in places), *others]),
        [captures, rest],
        "a closure",
    )
