"""Lowering a program, equation by equation, with its loops and branches."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from ferrule import control
from ferrule import primitives as prims
from ferrule.backends.cpu.ir import building
from ferrule.backends.cpu.ir import expressions as ex
from ferrule.backends.cpu.ir.buffers import LEAST_VECTOR_ROW, Buffer, Role
from ferrule.backends.cpu.ir.expressions import Expr
from ferrule.backends.cpu.ir.statements import Branch, HostCall, Loop, Nest, Routine, While
from ferrule.backends.cpu.library.convolution import windows_p
from ferrule.backends.cpu.library.product_kinds import packed_p
from ferrule.backends.cpu.lowering import carries as carry_kinds
from ferrule.backends.cpu.lowering import products, reductions, updates, views
from ferrule.backends.cpu.lowering.carries import Destination, Totals
from ferrule.backends.cpu.lowering.native_calls import native_call
from ferrule.backends.cpu.lowering.tensors import (
    Tensor,
    Writer,
    in_memory,
    masked_like,
    of_constant,
    of_scalar,
)
from ferrule.backends.cpu.lowering.uses import Uses, updates_last
from ferrule.backends.cpu.math.operations import supports
from ferrule.core.dims import Size, nominal, product
from ferrule.core.primitive import Primitive, missing_rule
from ferrule.core.program import Atom, Constant, Equation, Program, Var
from ferrule.core.source import at_source
from ferrule.core.types import INDEX, ShapedArray
from ferrule.primitives.native import native_call_p, native_effect_p
from ferrule.transforms import carries as counting
from ferrule.transforms.dead_code import dce
from ferrule.transforms.higher_order import Wiring

# Evaluating a tensor recurses into its operands, so long chains are cut. Fusion rejoins them.
_MOST_DEPTH = 40
_LARGE_ARRAY = 4096


def _reduction(
    combine: str, out: Writer, result: ShapedArray, x: Tensor, *, axes: Sequence[int]
) -> Tensor:
    return reductions.reduce(out, combine, x, axes)


# Each is `rule(writer, result_type, *operands, **params) -> tensor`.
_MOVING: dict[Primitive, Callable[..., Tensor]] = {
    prims.iota_p: views.iota,
    prims.dimension_p: views.dimension,
    prims.reserve_p: lambda out, result, *, type: in_memory(Buffer(result.shape, result.dtype)),
    prims.broadcast_in_dim_p: views.broadcast,
    prims.reshape_p: views.reshape,
    prims.transpose_p: views.transpose,
    prims.rev_p: views.rev,
    prims.concatenate_p: views.concatenate,
    prims.slice_p: views.slice,
    prims.gather_p: views.gather,
    packed_p: products.packed,
    windows_p: products.windows,
    prims.check_bounds_p: reductions.check_bounds,
}
_COMPUTING: dict[Primitive, Callable[..., Any]] = {
    prims.integer_pow: views.integer_pow,
    prims.update_slice_p: updates.update_slice,
    prims.scatter_p: updates.scatter,
    prims.dot_general_p: products.dot_general,
    prims.reduce_sum_p: partial(_reduction, "add"),
    prims.reduce_prod_p: partial(_reduction, "mul"),
    prims.reduce_max_p: partial(_reduction, "max"),
    prims.reduce_min_p: partial(_reduction, "min"),
}


def lower(program: Program) -> Routine:
    """The loop IR of a simplified program that has no complex values."""
    program = _without_final_reshapes(program)
    inputs = tuple(Buffer(t.shape, t.dtype, Role.INPUT) for t in program.input_types)
    outputs = tuple(Buffer(t.shape, t.dtype, Role.OUTPUT) for t in program.output_types)
    block = _Block({})
    for target, result in zip(outputs, block.run(program, map(in_memory, inputs)), strict=True):
        block.assign(target, result)
    return Routine(inputs, outputs, tuple(block.statements))


def _without_final_reshapes(program: Program) -> Program:
    """A result has the same bytes before a reshape, so it is written in the earlier shape."""
    earlier: dict[Atom, Atom] = {}
    for equation in program.equations:
        if equation.primitive in (prims.reshape_p, prims.broadcast_in_dim_p):
            (operand,), (result,) = equation.inputs, equation.outputs
            if operand.type.size == result.type.size:
                earlier[result] = earlier.get(operand, operand)
    if earlier.keys().isdisjoint(program.outputs):
        return program
    outputs = [earlier.get(atom, atom) for atom in program.outputs]
    return dce(Program(program.inputs, program.equations, outputs))[0]


class _Block(Writer):
    def __init__(self, constants: dict[Constant, Tensor]) -> None:
        super().__init__()
        self._constants = constants

    def run(
        self, program: Program, inputs: Iterable[Tensor], totals: Totals | None = None
    ) -> list[Tensor]:
        """The results of `program`, which may be a loop's body that has `totals`."""
        uses, totals = Uses(program), totals or Totals()
        values: dict[Atom, Tensor] = {}

        def define(var: Var, tensor: Tensor) -> None:
            if tensor.depth > _MOST_DEPTH:
                tensor = self.stored(tensor)
            if var in uses.overlapped:
                tensor = self.reusable(tensor, limit=0)
            values[var] = self.reusable(tensor) if uses.is_shared(var) else tensor

        def read(atom: Atom) -> Tensor:
            return self._constant(atom) if isinstance(atom, Constant) else values[atom]

        def add_to_total(term: Tensor, to: Destination, axes: Sequence[int] = ()) -> None:
            total = self.buffer_of(values[to.carry])
            reductions.accumulate(self, total, "add", term, axes, initialises=False, place=to.place)

        def add_directly(equation: Equation, to: Destination) -> None:
            operands, params = list(map(read, equation.inputs)), equation.params
            if equation.primitive is prims.reduce_sum_p:
                add_to_total(operands[0], to, params["axes"])
                return
            total = None if to.place else self.buffer_of(values[to.carry])
            result = equation.outputs[0].type
            if rest := products.dot_general(self, result, *operands, **params, total=total):
                add_to_total(rest, to)

        for var, tensor in zip(program.inputs, inputs, strict=True):
            define(var, tensor)
        for equation in updates_last(program.equations):
            with at_source(equation.source):
                if equation in totals.terms:
                    for term, destination in totals.terms[equation]:
                        add_to_total(read(term), destination)
                elif equation in totals.direct:
                    add_directly(equation, totals.direct[equation])
                else:
                    results = self._equation(equation, list(map(read, equation.inputs)))
                    for var, tensor in zip(equation.outputs, results, strict=True):
                        if tensor.buffer is None:
                            tensor.made_at(equation.source)
                        define(var, self.stored(tensor) if uses.must_read_now(equation) else tensor)
        return [read(totals.results.get(atom, atom)) for atom in program.outputs]

    def _constant(self, atom: Constant) -> Tensor:
        if atom not in self._constants:
            self._constants[atom] = of_constant(atom.array.values)
        return self._constants[atom]

    def _equation(self, equation: Equation, operands: list[Tensor]) -> list[Tensor]:
        primitive, params = equation.primitive, equation.params
        types = [var.type for var in equation.outputs]
        if primitive is control.scan_p:
            return self._scan(operands, **params)
        if primitive is control.while_p:
            return self._while(operands, **params)
        if primitive is control.cond_p:
            return self._cond(types, *operands, **params)
        if primitive in (native_call_p, native_effect_p):
            return native_call(self, types, *operands, **params)
        if primitive in _MOVING:
            return [_MOVING[primitive](self, types[0], *operands, **params)]
        if primitive in _COMPUTING:
            if params.get("combine") == "set" or supports("add", types[0].dtype):
                return [_COMPUTING[primitive](self, types[0], *operands, **params)]
        elif isinstance(primitive, prims.Elementwise):
            name = "add" if primitive is prims.add_any else primitive.name
            if supports(name, operands[-1].dtype) and (
                name != "convert" or supports(name, types[0].dtype)
            ):
                return [views.elementwise(primitive.name, types[0], *operands)]
        if "impl" not in primitive.rules:
            raise missing_rule(primitive, "impl or def_lowering", "jit")
        inputs = tuple(map(self.buffer_of, operands))
        outputs = tuple(Buffer(type.shape, type.dtype) for type in types)
        for buffer in inputs + outputs:
            buffer.keep_row_major()
        self.add(HostCall(primitive, params, inputs, outputs, equation.source))
        return list(map(in_memory, outputs))

    def _invariants(self, consts: Sequence[Tensor]) -> list[Tensor]:
        """Store what a loop reads at every step, unless it is a view or nearly as cheap.

        One operation on a large array is cheaper to repeat than a second large array is to read.
        """
        large = [nominal(product(x.shape)) >= _LARGE_ARRAY for x in consts]
        return [
            masked_like(x, self.reusable(x, limit=1 + is_large))
            for x, is_large in zip(consts, large, strict=True)
        ]

    def _carry_over(self, carries: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        """All carries change at once, so each result is complete before any is overwritten."""
        changed = [
            (c, r) for c, r in zip(carries, results, strict=True) if r.buffer is not c.buffer
        ]
        # Plain copies come last: by then their sources are free to be swapped away.
        changed.sort(key=lambda pair: pair[1].buffer is not None)
        copies = [self.copy_of(result) for _, result in changed]
        for (carry, _), buffer in zip(changed, copies, strict=True):
            self.add(building.copy(self.buffer_of(carry), buffer))

    def _scan(
        self,
        operands: list[Tensor],
        *,
        body: Program,
        length: Size,
        reverse: bool,
        num_consts: int,
        num_carry: int,
    ) -> list[Tensor]:
        consts = self._invariants(operands[:num_consts])
        starts = operands[num_consts : num_consts + num_carry]
        # Short rows would be computed by scalar code in the loop, and by vector code before it.
        xs = [
            x if nominal(product(x.shape[1:])) >= LEAST_VECTOR_ROW else self.reusable(x)
            for x in operands[num_consts + num_carry :]
        ]
        step = ex.counter(length)
        row = ex.scaled(step, -1, length - 1) if reverse else step
        return self._counted(body, consts, starts, xs, step, row)

    def _counted(
        self,
        body: Program,
        consts: Sequence[Tensor],
        starts: Sequence[Tensor],
        xs: Sequence[Tensor],
        step: Expr,
        row: Expr,
    ) -> list[Tensor]:
        """A loop over the counter `step`, which reads `row` of each of `xs` and of each result."""
        length, num_carry = step.extent, len(starts)
        carried = body.inputs[len(consts) :][:num_carry]
        increments, totals = counting.increments(body, carried), Totals(body, carried)

        def count(position: int, steps: Expr) -> Tensor:
            terms = [(starts[position].at(()), 1), (steps, increments[position])]
            return Tensor((), INDEX, lambda at: ex.affine(terms), [starts[position]])

        carries = [
            count(i, step) if i in increments else in_memory(self.copy_of(start))
            for i, start in enumerate(starts)
        ]
        inner = _Block(self._constants)
        results = inner.run(body, [*consts, *carries, *(_row(x, row) for x in xs)], totals)
        ys = []
        for y in results[num_carry:]:
            ys.append(Buffer((length, *y.shape), y.dtype))
            counters, points = building.space_of(y.shape)
            stores = tuple(building.store(ys[-1], (row, *at), y.at(at)) for at in points)
            inner.add(Nest(counters, stores, y.sources))
        stored = [i for i in range(num_carry) if i not in increments]
        inner._carry_over([carries[i] for i in stored], [results[i] for i in stored])
        if length != 0:
            self.add(Loop(step, tuple(inner.statements)))
        taken = ex.apply("max", (step.limit, ex.size(0)), INDEX) if step.limit else ex.size(length)
        finals = [count(i, taken) if i in increments else c for i, c in enumerate(carries)]
        return [*finals, *map(in_memory, ys)]

    def _while(
        self, operands: list[Tensor], *, cond: Program, body: Program, num_consts: int
    ) -> list[Tensor]:
        consts, starts = self._invariants(operands[:num_consts]), operands[num_consts:]
        count = counting.count_of(Wiring([body], 0, range(num_consts, len(operands)), cond))
        if count and (trips := carry_kinds.trip_count(count, [*consts, *starts])):
            counter = ex.counter_below(trips)
            return self._counted(body, consts, starts, (), counter, counter)
        carries = [in_memory(self.copy_of(start)) for start in starts]
        span = carry_kinds.span_of(body, num_consts) if count and count.rate == 1 else None
        if count and span and not body.effects:
            self._steps_within(span, count, cond, body, consts, carries)
        test, step = _Block(self._constants), _Block(self._constants)
        flag = test.copy_of(test.run(cond, consts + carries)[0])
        step._carry_over(carries, step.run(body, consts + carries))
        self.add(While(tuple(test.statements), flag, tuple(step.statements)))
        return carries

    def _steps_within(
        self,
        span: carry_kinds.Span,
        count: counting.Count,
        cond: Program,
        body: Program,
        consts: Sequence[Tensor],
        carries: Sequence[Tensor],
    ) -> None:
        """All the steps of a `while` whose ends are data, as a counted loop, if they lie in `span`.

        The loop itself comes next, for the steps that count from the end of an axis or that raise.
        """
        inputs, (position, stride, nearest, width) = [*consts, *carries], span
        gap = ex.affine([(inputs[n].at(()), sign) for n, sign in count.signs.items()], count.offset)
        is_going = self.run(cond, inputs)[0].at(())
        given_skipped = ex.affine([(carries[position].at(()), stride)], -stride * nearest)
        given_last = ex.select(is_going, ex.scaled(gap, 1, -1), ex.size(-1))
        selectors = [self.copy_of(of_scalar(value)) for value in (given_skipped, given_last)]
        skipped = ex.counter(width)
        last = ex.counter_below(ex.scaled(skipped, -1, width))
        step = ex.counter_below(ex.scaled(last, 1, 1))

        block, starts = _Block(self._constants), list(carries)
        starts[position] = of_scalar(ex.scaled(skipped, stride, nearest))
        before, rest = carry_kinds.split_invariants(body, len(consts))
        fixed = block._invariants(block.run(before, consts))
        block._carry_over(carries, block._counted(rest, fixed, starts, (), step, step))
        inner = Branch(selectors[1], (tuple(block.statements), ()), last)
        self.add(Branch(selectors[0], ((inner,), ()), skipped))

    def _cond(
        self,
        types: list[ShapedArray],
        index: Tensor,
        *operands: Tensor,
        branches: Sequence[Program],
    ) -> list[Tensor]:
        selector = self.copy_of(of_scalar(ex.clamp(index.at(()), len(branches) - 1)))
        targets = [Buffer(type.shape, type.dtype) for type in types]
        inputs = [
            self.stored(x) if _passes_through(position, branches) else x
            for position, x in enumerate(operands)
        ]
        cases = []
        for branch in branches:
            case = _Block(self._constants)
            for target, result in zip(targets, case.run(branch, inputs), strict=True):
                case.add(building.copy(target, case.buffer_of(result)))
            cases.append(tuple(case.statements))
        self.add(Branch(selector, tuple(cases)))
        return list(map(in_memory, targets))


def _passes_through(position: int, branches: Sequence[Program]) -> bool:
    """Whether a branch returns this operand as it is, and every other one reads it.

    It is computed in any case. Stored before the branch, it can be the result with no copy.
    """
    kept = [branch.inputs[position] in branch.outputs for branch in branches]
    return any(kept) and all(
        is_kept or any(branch.inputs[position] in e.inputs for e in branch.equations)
        for branch, is_kept in zip(branches, kept, strict=True)
    )


def _row(x: Tensor, row: Expr) -> Tensor:
    return Tensor(x.shape[1:], x.dtype, lambda at: x.at((row, *at)), [x])
