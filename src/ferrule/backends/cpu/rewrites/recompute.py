"""Rematerialisation in a scan: a result that is a cheap formula of others is not stacked.

The derivative of a loop saves many arrays at each step, most of them a few operations apart. Such
an array is computed after the loop instead, from whole stacks. That fuses into the backward loop,
which so recomputes it in registers.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from ferrule import primitives as prims
from ferrule.backends.cpu.ir.buffers import LEAST_VECTOR_ROW
from ferrule.backends.cpu.math.operations import COST
from ferrule.core.array import Array
from ferrule.core.dims import Size, nominal
from ferrule.core.primitive import Operands
from ferrule.core.program import Atom, Constant, Equation, Program
from ferrule.core.source import at_source
from ferrule.transforms.residuals import num_bytes

# About what writing an element to memory and reading it back costs.
_MOST_COST = 24
_MOST_TRIED_SINGLY = 16


def with_fewer_stacks(
    body: Program,
    operands: Operands,
    num_consts: int,
    num_carry: int,
    length: Size,
    scan: Callable[[Program], list[Array]],
) -> list[Array]:
    """The results of `scan(body)`, got by scanning a body that has fewer."""
    carries = body.inputs[num_consts : num_consts + num_carry]
    given: dict[Atom, Array] = {
        v: x for v, x in zip(body.inputs, operands, strict=True) if v not in carries
    }
    consts = body.inputs[:num_consts]
    formulas: dict[Atom, Equation] = {
        equation.outputs[0]: equation
        for equation in body.equations
        if isinstance(equation.primitive, prims.Elementwise)
        and nominal(equation.outputs[0].type.size) >= LEAST_VECTOR_ROW
        and all(x.type.shape or x in consts or isinstance(x, Constant) for x in equation.inputs)
    }
    ys = body.outputs[num_carry:]
    if not formulas or not ys:
        return scan(body)
    stacked = _to_stack(ys, formulas, given.keys())
    # Stacking the carries that a step starts from may let several results go.
    starts: list[Atom] = []
    singly = carries if len(carries) <= _MOST_TRIED_SINGLY else ()
    for more in [*([carry] for carry in singly), carries]:
        trial = list(dict.fromkeys([*starts, *more]))
        fewer = trial + _to_stack(ys, formulas, {*given, *trial})
        if num_bytes(fewer) < num_bytes(stacked):
            starts, stacked = trial, fewer
    if num_bytes(stacked) >= num_bytes(dict.fromkeys(ys)):
        return scan(body)
    results = scan(Program(body.inputs, body.equations, [*body.outputs[:num_carry], *stacked]))
    stacks: dict[Atom, Array] = dict(zip(stacked, results[num_carry:], strict=True))

    def operand(atom: Atom) -> Array:
        fixed = (
            atom.array if isinstance(atom, Constant) else given[atom] if atom in consts else None
        )
        return stack(atom) if fixed is None or fixed.shape else fixed

    def stack(atom: Atom) -> Array:
        if atom not in stacks:
            if isinstance(atom, Constant) or atom in given:
                value = atom.array if isinstance(atom, Constant) else given[atom]
                stacks[atom] = prims.broadcast_to(value, (length, *atom.type.shape))
            else:
                equation = formulas[atom]
                inputs = list(map(operand, equation.inputs))
                with at_source(equation.source):
                    stacks[atom] = equation.primitive(*inputs, **equation.params)
        return stacks[atom]

    return [*results[:num_carry], *map(stack, ys)]


def _to_stack(
    ys: Sequence[Atom], formulas: dict[Atom, Equation], free: Collection[Atom]
) -> list[Atom]:
    """Those of `ys` that do not follow cheaply from `free` and from those before them."""
    wanted, costs = set(ys), dict.fromkeys(free, 0)
    costs.update((y, 0) for y in ys if y not in formulas)
    derived = set(free)
    for var, equation in formulas.items():
        inputs = [x for x in dict.fromkeys(equation.inputs) if not isinstance(x, Constant)]
        cost = COST.get(equation.primitive.name, 2) + sum(costs.get(x, _MOST_COST) for x in inputs)
        if cost <= _MOST_COST:
            costs[var] = cost
            derived.add(var)
        elif var in wanted:
            costs[var] = 0
    return [y for y in dict.fromkeys(ys) if y not in derived and not isinstance(y, Constant)]
