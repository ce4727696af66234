"""Which inputs each element of a linear program's results may depend on.

The program is a JVP, and its inputs the tangents, so custom derivatives count as they are written.
An interpreter runs it on three kinds of value:

- a NumPy array, for what is known whatever the arguments are, such as an index or a mask;
- `Nodes`, for what depends on the inputs: a node of a `Graph` for each element;
- None, for what is not known and does not depend on them.

Where a rule is missing or an index is not known, it assumes more dependence, and never less.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ferrule import Array, Primitive, lax
from ferrule.extend import Equation, Kernel, Program, Size, at_source, stage
from ferrule.scipy.sparse.dependence import Graph

# A loop is followed step by step within these bounds. Work counts operations, and a share of one
# for each element that they touch.
_MOST_WORK, _MOST_LINKS, _ELEMENTS_IN_AN_OPERATION = 10_000_000, 50_000_000, 4000
_SHORT_LOOP = 16
_NOTHING = np.zeros((), np.int64)


class Nodes(NamedTuple):
    ids: np.ndarray


Value: TypeAlias = Nodes | np.ndarray | None
Values: TypeAlias = Sequence[Value]


def _ids(x: Value, shape: Sequence[Any] = ()) -> np.ndarray:
    return (
        x.ids if isinstance(x, Nodes) else np.broadcast_to(_NOTHING, shape) if shape else _NOTHING
    )


def _nodes(ids: np.ndarray, shape: Sequence[Any]) -> Nodes:
    return Nodes(ids if ids.shape == shape else np.broadcast_to(ids, shape))


def _is_known(x: Value) -> bool:
    return isinstance(x, np.ndarray)


def _same(x: Value, y: Value) -> bool:
    return x is y or (
        isinstance(x, np.ndarray) and isinstance(y, np.ndarray) and np.array_equal(x, y)
    )


def _shape(equation: Equation) -> tuple[Any, ...]:
    return equation.outputs[0].type.shape


def _all_ids(equation: Equation, operands: Values) -> list[np.ndarray]:
    return [_ids(x, atom.type.shape) for x, atom in zip(operands, equation.inputs, strict=True)]


class Detector:
    def __init__(self, graph: Graph) -> None:
        self.graph, self._work = graph, 0.0
        self._unknown_indices = 0  # how many have been met
        self._lowered: dict[Equation, Program] = {}
        self._constants: dict[object, np.ndarray] = {}

    def run(self, program: Program, operands: Values) -> list[Value]:
        values: dict[object, Value] = dict(zip(program.inputs, operands, strict=True))

        def read(atoms: Sequence[Any]) -> list[Value]:
            return [values[x] if x in values else self._constant(x) for x in atoms]

        for equation in program.equations:
            results = self._apply(equation, read(equation.inputs))
            values.update(zip(equation.outputs, results, strict=True))
        self._work += len(program.equations) + 1
        return read(program.outputs)

    def _constant(self, atom: Any) -> np.ndarray:
        if atom not in self._constants:
            self._constants[atom] = np.asarray(atom.array)
        return self._constants[atom]

    def _apply(self, equation: Equation, operands: list[Value]) -> Values:
        primitive, params = equation.primitive, equation.params
        name = primitive.name if primitive.builtin else None
        if name in _HOLDERS:
            return _HOLDERS[name](self, equation, operands, **params)
        if name == "check_bounds":  # which must not raise, as the program may never get here
            if params["size"] == 1:
                return [np.zeros(_shape(equation), np.int64)]
            index = operands[0]
            if not isinstance(index, np.ndarray):
                return [None]
            return [_nodes(np.asarray(index + params["size"] * (index < 0)), _shape(equation)).ids]
        if not any(isinstance(x, Nodes) for x in operands):
            return self._independent(equation, operands)
        if len(equation.outputs) == 1:
            if (type := equation.outputs[0].type).dtype.kind == "b":
                return [None]  # a comparison has no derivative
            if type.shape:
                self._work += math.prod(type.shape) / _ELEMENTS_IN_AN_OPERATION
        if primitive.elementwise:
            return [self._elementwise(equation, operands)] * len(equation.outputs)
        if name in _RULES:
            return [_nodes(_RULES[name](self, equation, operands, **params), _shape(equation))]
        if None in primitive.lowerings and name not in _ON_MATRICES and not _solves(equation):
            return self.run(self._lowering(equation), operands)
        return self._opaque(equation, operands)

    def _independent(self, equation: Equation, operands: Values) -> Values:
        primitive = equation.primitive
        if not primitive.builtin or equation.effects or not all(map(_is_known, operands)):
            return [None] * len(equation.outputs)
        if "impl" in primitive.rules and all(
            x.type.dtype.kind in "biufc" for x in equation.outputs
        ):
            results = primitive.rules["impl"](*operands, **equation.params)
            if not primitive.multiple_results:
                return [np.asarray(results, equation.outputs[0].type.dtype)]
            return list(map(np.asarray, results))
        if None in primitive.lowerings:
            return self.run(self._lowering(equation), operands)
        return [None] * len(equation.outputs)

    def _lowering(self, equation: Equation) -> Program:
        primitive: Primitive = equation.primitive

        def lowered(*operands: Array) -> Sequence[Array]:
            with at_source(equation.source):
                results = primitive.lowerings[None](*operands, **equation.params)
            return results if isinstance(results, (list, tuple)) else [results]

        if equation not in self._lowered:
            types = [atom.type for atom in equation.inputs]
            self._lowered[equation], _ = stage(lowered, types, primitive.name)
        return self._lowered[equation]

    def _opaque(self, equation: Equation, operands: Values) -> Values:
        """Every result depends on every operand, within each item of a batch."""
        primitive, shapes = equation.primitive, [atom.type.shape for atom in equation.inputs]
        rank = len(equation.params.get("batch", ())) if primitive.builtin else 0
        if primitive.builtin and primitive.name in _ON_MATRICES:
            rank = len(shapes[-1]) - 2
        if isinstance(primitive, Kernel) and primitive.signature and shapes:
            rank = len(shapes[0]) - len(primitive.signature.operands[0])
        items = [
            self.graph.union_over(x.ids, range(rank, x.ids.ndim)).reshape(x.ids.shape[:rank])
            for x in operands
            if isinstance(x, Nodes)
        ]
        each = functools.reduce(self.graph.union, items)
        results = [var.type.shape for var in equation.outputs]
        return [_nodes(each[(..., *[None] * (len(shape) - rank))], shape) for shape in results]

    # --- Operations. Each rule gives nodes that broadcast to the result.

    def _elementwise(self, equation: Equation, operands: Values) -> Nodes:
        name, first, last = equation.primitive.name, operands[0], operands[-1]
        if name == "select" and isinstance(first, np.ndarray):
            ids = np.where(first, _ids(operands[1]), _ids(last))
        elif name == "mul" and (_is_known(first) or _is_known(last)):
            factor, x = (first, last) if _is_known(first) else (last, first)
            # An array with zeros is a mask. One number is a coefficient that happens to be zero.
            is_mask = isinstance(factor, np.ndarray) and factor.ndim and not factor.all()
            ids = np.where(factor != 0, _ids(x), 0) if is_mask else _ids(x)
        else:
            ids = functools.reduce(
                self.graph.union, [x.ids for x in operands if isinstance(x, Nodes)]
            )
        return _nodes(ids, _shape(equation))

    def _moved(self, equation: Equation, operands: Values, **params: object) -> np.ndarray:
        return np.asarray(equation.primitive.rules["impl"](*_all_ids(equation, operands), **params))

    def _reduced(self, equation: Equation, operands: Values, *, axes: Sequence[int]) -> np.ndarray:
        return self.graph.union_over(_ids(operands[0]), axes).reshape(_shape(equation))

    def _transformed(
        self, equation: Equation, operands: Values, *, axes: Sequence[int], **others: object
    ) -> np.ndarray:
        return self.graph.union_over(_ids(operands[0]), axes)

    def _running(
        self, equation: Equation, operands: Values, *, axis: int, reverse: bool
    ) -> np.ndarray:
        nodes = self.graph.new(_shape(equation))
        for ids in _all_ids(equation, operands):
            self.graph.link(nodes, ids)
        line = np.moveaxis(nodes, axis, 0)[:: -1 if reverse else 1]
        self.graph.link(line[1:], line[:-1])
        return nodes

    def _window(
        self,
        shape: Sequence[int],
        traced: Values,
        starts: Sequence[int | None],
        sizes: Sequence[int],
        strides: Sequence[int],
    ) -> tuple[tuple[Any, ...], list[int]]:
        """An index for the window, which takes whole the axes on which its start is not known."""
        window, unknown, remaining = [], [], iter(traced)
        for axis, (fixed, size, stride) in enumerate(zip(starts, sizes, strides, strict=True)):
            start = next(remaining) if fixed is None else fixed
            last = shape[axis] - 1 - (size - 1) * stride
            if isinstance(start, (int, np.integer, np.ndarray)) or not last:
                first = max(0, min(int(start), last)) if last else 0  # type: ignore[arg-type]
                window.append(slice(first, first + size * stride, stride))
            else:
                window.append(slice(None))
                unknown.append(axis)
                self._unknown_indices += 1
        return (*window, ...), unknown

    def _slice(self, equation: Equation, operands: Values, **params: Any) -> np.ndarray:
        x = _ids(operands[0], equation.inputs[0].type.shape)
        window, unknown = self._window(x.shape, operands[1:], **params)
        return self.graph.union_over(x[window], unknown)

    def _update_slice(
        self, equation: Equation, operands: Values, *, combine: str, **params: Any
    ) -> np.ndarray:
        x, update, *_ = _all_ids(equation, operands)
        window, unknown = self._window(x.shape, operands[2:], sizes=update.shape, **params)
        update, result = self.graph.union_over(update, unknown), x.copy()
        replaces = combine == "set" and not unknown
        result[window] = update if replaces else self.graph.union(x[window], update)
        return result

    def _indices(self, indices: Values, shape: Sequence[Size]) -> tuple[list[Any], list[int]]:
        """The indices with 0 for those that are not known, and the axes of those."""
        unknown = [axis for axis, index in enumerate(indices) if not _is_known(index)]
        self._unknown_indices += len(unknown)
        return [x if _is_known(x) else _ids(None, shape) for x in indices], unknown

    def _gather(self, equation: Equation, operands: Values) -> np.ndarray:
        indices, unknown = self._indices(operands[1:], equation.inputs[1].type.shape)
        x = self.graph.union_over(_ids(operands[0], equation.inputs[0].type.shape), unknown)
        return np.asarray(equation.primitive.rules["impl"](x, *indices))  # 0 if out of range

    def _scatter(
        self, equation: Equation, operands: Values, *, combine: str, unique: bool
    ) -> np.ndarray:
        x, update, *_ = _all_ids(equation, operands)
        indices, unknown = self._indices(operands[2:], equation.inputs[2].type.shape)
        pairs = zip(indices, x.shape, strict=False)
        inside = functools.reduce(np.logical_and, [(i >= 0) & (i < size) for i, size in pairs])
        places, update = tuple(index[inside] for index in indices), update[inside]
        # Along an axis whose index is not known, the updates are collected and then reach all.
        shape = [min(size, 1) if axis in unknown else size for axis, size in enumerate(x.shape)]
        result = np.zeros(shape, np.int64) if unknown else x.copy()
        if combine == "set" and not unknown:
            result[places] = update
            return result
        before = result[places]
        result[places] = self.graph.new(update.shape)
        self.graph.link(result[places], np.array([before, update]))
        return self.graph.union(x, result) if unknown else result

    def _dot(self, equation: Equation, operands: Values, *, dimension_numbers: Any) -> np.ndarray:
        summed, batch = dimension_numbers

        def as_stack(x: np.ndarray, side: int) -> np.ndarray:
            free = [axis for axis in range(x.ndim) if axis not in (*batch[side], *summed[side])]
            groups = batch[side], free, summed[side]
            sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
            return x.transpose([axis for group in groups for axis in group]).reshape(sizes)

        parts = []
        for side, x in enumerate(operands):
            if not isinstance(x, Nodes):
                continue
            ids, other = as_stack(x.ids, side), operands[1 - side]
            # Here `other` decides, where it is a constant with zeros, which terms there are.
            factors = as_stack(other, 1 - side) if isinstance(other, np.ndarray) else np.ones(1)
            if not factors.all() and np.count_nonzero(factors) * ids.shape[1] <= _MOST_LINKS:
                nodes = self.graph.new([*ids.shape[:2], factors.shape[1]])
                item, free, term = np.nonzero(factors)
                self.graph.link(nodes[item, :, free], ids[item, :, term])
            else:
                nodes = self.graph.union_over(ids, [2])
            parts.append(nodes.swapaxes(1, 2) if side else nodes)
        sizes = [as_stack(x, side).shape for side, x in enumerate(_all_ids(equation, [None] * 2))]
        whole = np.broadcast_to(
            functools.reduce(self.graph.union, parts), (*sizes[0][:2], sizes[1][1])
        )
        return whole.reshape(_shape(equation))

    # --- Calls, branches and loops

    def _call(self, equation: Equation, operands: Values, **params: Any) -> Values:
        return self.run(params["program"], operands)

    def _cond(self, equation: Equation, operands: Values, *, branches: Sequence[Program]) -> Values:
        index, *rest = operands
        if isinstance(index, np.ndarray):
            return self.run(branches[max(0, min(int(index), len(branches) - 1))], rest)
        outcomes = zip(*(self.run(branch, rest) for branch in branches), strict=True)
        return [functools.reduce(self._either, each) for each in outcomes]

    def _either(self, x: Value, y: Value) -> Value:
        if _same(x, y):
            return x
        if isinstance(x, Nodes) and isinstance(y, Nodes):
            self._work += x.ids.size / _ELEMENTS_IN_AN_OPERATION
            return Nodes(self.graph.union(x.ids, y.ids))
        return next((each for each in (x, y) if isinstance(each, Nodes)), None)

    def _closure(
        self, body: Program, consts: Values, carry: Values, rows: Values = ()
    ) -> tuple[Values, Values]:
        """A carry that holds after any number of steps, and the other results of any step."""
        types, current = body.input_types[len(consts) :], list(carry)
        is_cyclic = [False] * len(carry)
        while True:
            results, settled = self.run(body, [*consts, *current, *rows]), True
            for n, (before, after) in enumerate(zip(current, results, strict=False)):
                if is_cyclic[n]:
                    self.graph.link(_ids(before), _ids(after))
                elif after is before or _same(before, after):
                    continue
                elif isinstance(before, Nodes) or isinstance(after, Nodes):
                    current[n] = Nodes(nodes := self.graph.new(list(map(int, types[n].shape))))
                    self.graph.link(nodes, _ids(before))
                    is_cyclic[n], settled = True, False
                elif before is not None:
                    current[n], settled = None, False
            if settled:
                return current, results[len(carry) :]

    def _budget(self) -> Callable[[float], bool]:
        """Tells whether a loop that starts now can afford so many times what it has used."""
        work, links = self._work, self.graph.links
        return lambda times: (
            (self._work - work) * times <= _MOST_WORK
            and (self.graph.links - links) * times <= _MOST_LINKS
        )

    def _while(
        self, equation: Equation, operands: Values, *, cond: Program, body: Program, num_consts: int
    ) -> Values:
        consts, carry, affords = operands[:num_consts], operands[num_consts:], self._budget()
        while affords(1) and isinstance(going := self.run(cond, [*consts, *carry])[0], np.ndarray):
            if not going:
                return carry
            carry = self.run(body, [*consts, *carry])
        return self._closure(body, consts, carry)[0]

    def _scan(
        self,
        equation: Equation,
        operands: Values,
        *,
        body: Program,
        length: int,
        reverse: bool,
        num_consts: int,
        num_carry: int,
        checkpoint: bool = False,
    ) -> Values:
        consts, xs = operands[:num_consts], operands[num_consts + num_carry :]
        carry = start = operands[num_consts:][:num_carry]
        shapes = [var.type.shape for var in equation.outputs]

        def all_at_once() -> Values:
            rows = [
                Nodes(self.graph.union_over(x.ids, [0])[0, ...]) if isinstance(x, Nodes) else None
                for x in xs
            ]
            last, ys = self._closure(body, consts, start, rows)
            pairs = zip(ys, shapes[num_carry:], strict=True)
            return [*last, *(_nodes(y.ids, s) if isinstance(y, Nodes) else None for y, s in pairs)]

        # Over many steps of a small state, all that can spread does. Indices would tell more.
        is_long = length > max(_SHORT_LOOP, 2 * sum(map(math.prod, shapes[:num_carry])))
        if is_long and not any(isinstance(x, Nodes) for x in xs):
            unknown, results = self._unknown_indices, all_at_once()
            counts = any(var.type.dtype.kind != "f" for var in equation.outputs[num_carry:])
            if self._unknown_indices == unknown and not counts:
                return results
        steps, affords = [], self._budget()
        for done, step in enumerate(range(length)[:: -1 if reverse else 1]):
            if done and not affords(length / done):
                return all_at_once()
            rows = [
                x
                if x is None
                else Nodes(x.ids[step, ...])
                if isinstance(x, Nodes)
                else x[step, ...]
                for x in xs
            ]
            results = self.run(body, [*consts, *carry, *rows])
            carry = results[:num_carry]
            steps.append(results[num_carry:])
        steps = steps[:: -1 if reverse else 1]
        ys = [_stacked([y[n] for y in steps], shape) for n, shape in enumerate(shapes[num_carry:])]
        return [*carry, *ys]


def _stacked(rows: Values, shape: Sequence[Any]) -> Value:
    if any(isinstance(row, Nodes) for row in rows):
        return Nodes(np.array([_ids(row, shape[1:]) for row in rows]))
    return np.array(rows) if rows and all(map(_is_known, rows)) else None


def _solves(equation: Equation) -> bool:
    """An iteration stopped early may reach fewer elements than the exact solution does."""
    return equation.primitive is lax.linear_solve_p


_MOVING = "broadcast_in_dim concatenate reshape rev transpose"
_RULES: dict[str | None, Callable[..., np.ndarray]] = {
    **dict.fromkeys(_MOVING.split(), Detector._moved),
    **{f"reduce_{how}": Detector._reduced for how in ("sum", "prod", "max", "min")},
    **dict.fromkeys(["cumsum", "cumprod", "recurrence"], Detector._running),
    "slice": Detector._slice,
    "update_slice": Detector._update_slice,
    "gather": Detector._gather,
    "scatter": Detector._scatter,
    "dot_general": Detector._dot,
    "fft": Detector._transformed,
}
_HOLDERS: dict[str | None, Callable[..., Values]] = {
    **dict.fromkeys(["call", "checkpoint", "custom_jvp"], Detector._call),
    "cond": Detector._cond,
    "scan": Detector._scan,
    "while": Detector._while,
}
# These take stacks of matrices. Their lowerings would take long to follow, and tell little more.
_ON_MATRICES = frozenset(["solve", "triangular_solve", "sparse_solve"])
