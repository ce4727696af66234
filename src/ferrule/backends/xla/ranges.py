"""Dropping the checks of indices that are sure to be in range, such as the counter of a loop.

Each int64 value gets a range that holds all its elements, where one is easily known.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from ferrule import control
from ferrule import primitives as prims
from ferrule.backends.xla.status import checks_in
from ferrule.core.primitive import Params, Primitive
from ferrule.core.program import Atom, Constant, Equation, Program
from ferrule.core.types import INDEX

# The least and the greatest value.
Range: TypeAlias = tuple[int, int]

_ANY: Range = (-(2**63), 2**63 - 1)


def without_needless_checks(program: Program, given: Mapping[Atom, Range] | None = None) -> Program:
    """A simplified `program`, in which some of the inputs are known to be in `given` ranges."""
    if not checks_in(program):
        return program
    ranges = dict(given or {})
    unchecked: dict[Atom, Atom] = {}
    equations = []
    for equation in program.equations:
        primitive, params = equation.primitive, equation.params
        inputs = [unchecked.get(atom, atom) for atom in equation.inputs]
        known = [_range_of(atom, ranges) for atom in inputs]
        if primitive is prims.check_bounds_p:
            (lowest, highest), size, (result,) = known[0], params["size"], equation.outputs
            fits = isinstance(size, int) and lowest >= 0 and highest < size
            if fits and inputs[0].type == result.type:
                unchecked[result] = inputs[0]
                continue
        elif primitive in _RULES and equation.outputs[0].type.dtype == INDEX:
            ranges[equation.outputs[0]] = _unless_wrapping(_RULES[primitive](equation, *known))
        else:
            params = _inside(primitive, params, known)
        equations.append(Equation(primitive, inputs, equation.outputs, params, equation.source))
    return Program(program.inputs, equations, [unchecked.get(x, x) for x in program.outputs])


def _range_of(atom: Atom, ranges: Mapping[Atom, Range]) -> Range:
    if isinstance(atom, Constant) and atom.type.dtype == INDEX and atom.array.size:
        return int(atom.array.values.min()), int(atom.array.values.max())
    return ranges.get(atom, _ANY)


def _inside(primitive: Primitive, params: Params, known: list[Range]) -> Params:
    """The parameters of a loop or a branch whose operands are in the `known` ranges."""

    def rewritten(program: Program, inputs: list[Range]) -> Program:
        return without_needless_checks(program, dict(zip(program.inputs, inputs, strict=False)))

    if primitive is control.cond_p:
        return {"branches": tuple(rewritten(each, known[1:]) for each in params["branches"])}
    if primitive is control.while_p:
        fixed = known[: params["num_consts"]]
        return params | {name: rewritten(params[name], fixed) for name in ("cond", "body")}
    if primitive is control.scan_p:
        body, first = params["body"], params["num_consts"]
        for number in range(params["num_carry"]):
            known[first + number] = _counter(params, number, known[first + number])
        return params | {"body": rewritten(body, known)}
    return params


def _counter(scan: Params, number: int, start: Range) -> Range:
    """The range of a carry, if it grows by a constant at each step."""
    body, length = scan["body"], scan["length"]
    carry, after = body.inputs[scan["num_consts"] + number], body.outputs[number]
    maker = next((e for e in body.equations if e.outputs == (after,)), None)
    if not (maker and maker.primitive is prims.add and maker.inputs[0] is carry):
        return _ANY
    return _unless_wrapping(
        _sum(start, _product(_positions(length), _range_of(maker.inputs[1], {})))
    )


def _unless_wrapping(exact: Range) -> Range:
    return exact if _ANY[0] <= exact[0] <= exact[1] <= _ANY[1] else _ANY


def _sum(a: Range, b: Range) -> Range:
    return a[0] + b[0], a[1] + b[1]


def _product(a: Range, b: Range) -> Range:
    corners = [x * y for x in a for y in b]
    return min(corners), max(corners)


def _positions(size: Any) -> Range:
    return (0, size - 1) if isinstance(size, int) else _ANY


# Each takes an equation and the ranges of its operands.
_RULES: dict[Primitive, Callable[..., Range]] = {
    prims.add: lambda _, a, b: _sum(a, b),
    prims.sub: lambda _, a, b: _sum(a, (-b[1], -b[0])),
    prims.mul: lambda _, a, b: _product(a, b),
    prims.mod: lambda _, a, b: (0, b[1] - 1) if b[0] > 0 else _ANY,
    prims.minimum: lambda _, a, b: (min(a[0], b[0]), min(a[1], b[1])),
    prims.maximum: lambda _, a, b: (max(a[0], b[0]), max(a[1], b[1])),
    prims.select: lambda _, chosen, a, b: (min(a[0], b[0]), max(a[1], b[1])),
    prims.iota_p: lambda e: _positions(e.params["size"]),
    prims.argsort_p: lambda e, _: _positions(e.inputs[0].type.shape[e.params["axis"]]),
    **dict.fromkeys(
        (prims.broadcast_in_dim_p, prims.reshape_p, prims.transpose_p, prims.rev_p, prims.slice_p),
        lambda _, x, *starts: x,
    ),
}
