"""Following a value through loops, branches and calls: what is passed on, updated or counted."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ferrule import primitives as prims
from ferrule.core.program import Atom, Constant, Equation, Program, Var, cached_on_program
from ferrule.core.types import INDEX, ShapedArray
from ferrule.transforms.higher_order import Wiring, wiring_of

# Each test holds while sign * (right - left) is positive, or also zero if it is inclusive.
_ORDERS = {prims.lt: (1, False), prims.le: (1, True), prims.gt: (-1, False), prims.ge: (-1, True)}


def passed_on(equation: Equation, with_updates: bool) -> Iterator[tuple[Atom, Atom]]:
    """The results that are one of the operands: unchanged, or else `with_updates` in place."""
    if with_updates and equation.primitive in (prims.update_slice_p, prims.scatter_p):
        yield equation.outputs[0], equation.inputs[0]
    elif wiring := wiring_of(equation):
        choices = (returned_inputs(region, with_updates) for region in wiring.regions)
        for n, (result, at, *others) in enumerate(zip(equation.outputs, *choices, strict=True)):
            is_own = wiring.carry is None or at in wiring.carry[n : n + 1]
            if at is not None and is_own and all(other == at for other in others):
                yield result, equation.inputs[wiring.first + at]


@cached_on_program
def histories(program: Program, with_updates: bool) -> list[list[Atom]]:
    """Each output and the values that were `passed_on` to it, latest first."""
    earlier = dict(pair for e in program.equations for pair in passed_on(e, with_updates))
    chains = [[output] for output in program.outputs]
    for chain in chains:
        while chain[-1] in earlier:
            chain.append(earlier[chain[-1]])
    return chains


def returned_inputs(program: Program, with_updates: bool = False) -> list[int | None]:
    """For each output, the position of the input that is `passed_on` to it."""
    positions: dict[Atom, int] = {var: n for n, var in enumerate(program.inputs)}
    return [positions.get(chain[-1]) for chain in histories(program, with_updates)]


def increments(body: Program, carries: Sequence[Var]) -> dict[int, int]:
    """What each step adds to the carries that count, by their position."""
    producers: dict[Atom, Equation] = {var: e for e in body.equations for var in e.outputs}
    found = {}
    for position, carry in enumerate(carries):
        equation = producers.get(body.outputs[position])
        if equation is None or equation.primitive not in (prims.add, prims.sub):
            continue
        sign, (first, other) = 1 if equation.primitive is prims.add else -1, equation.inputs
        if sign == 1 and other is carry:
            first, other = other, first
        is_index = carry.type == other.type == ShapedArray((), INDEX)
        if first is carry and is_index and isinstance(other, Constant):
            found[position] = sign * int(other.array)
    return found


class Count(NamedTuple):
    """A loop takes `(offset + sum(sign * operand)) // rate` steps, or none if that is negative."""

    signs: dict[int, int]  # by the operand's position
    offset: int
    rate: int


def count_of(loop: Wiring) -> Count | None:
    """For a `while` that counts up or down to a bound."""
    cond, (body,), carry = loop.test, loop.regions, loop.carry
    if cond is None or carry is None or len(cond.equations) != 1:
        return None
    (test,), strides = cond.equations, increments(body, body.inputs[carry.start :])
    if test.primitive not in _ORDERS or test.outputs != cond.outputs:
        return None
    sign, is_inclusive = _ORDERS[test.primitive]
    signs, offset, rate = {}, int(is_inclusive), 0
    for atom, side in zip(test.inputs, (-sign, sign), strict=True):
        if atom.type.dtype != INDEX:
            return None
        if isinstance(atom, Constant):
            offset += side * int(atom.array)
            continue
        position = cond.inputs.index(atom)
        if position in carry and position - carry.start not in strides:
            return None
        signs[position] = side
        rate -= side * strides.get(position - carry.start, 0)
    is_plain = 0 < rate < 2**31 and abs(offset) < 2**61
    return Count(signs, offset + rate - 1, rate) if is_plain else None
