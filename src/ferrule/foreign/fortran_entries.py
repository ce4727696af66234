"""Checking a call of a Fortran procedure, and writing the entry that makes it.

An entry is a `bind(c)` function, in Fortran, that takes Ferrule's own order of arguments and then
some extents. So the compiler names the procedure, builds its descriptors and takes its result.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ferrule.extend import Size
from ferrule.foreign.fortran_interfaces import Dummy, Procedure
from ferrule.foreign.ordering import Order
from ferrule.foreign.prototypes import Passed, misfit

_TYPES = {"f": "real", "c": "complex", "i": "integer", "u": "integer", "b": "logical"}


def require_fit(procedure: Procedure, order: Order, signature: str) -> None:
    dummies, result, (passed, returned) = procedure.dummies, procedure.result, order
    can_omit = procedure.module and all("optional" in x.attributes for x in dummies[len(passed) :])
    if len(dummies) < len(passed) or (len(dummies) > len(passed) and not can_omit):
        reason = f"It takes {len(dummies)} arguments, and is given {len(passed)}"
    elif misfits := [
        f"{x.name} is declared as {found}"
        for x, found in zip(passed, dummies, strict=False)
        if not _fits(x, found)
    ]:
        reason = ", ".join(misfits)
    elif returned and not (result and _fits_result(returned, result, bool(procedure.module))):
        reason = f"{returned.name} is not among the arguments, nor is it what the procedure returns"
    elif result and not returned and (result.type != "integer" or result.extents):
        reason = "A function must return a result, or an integer that is 0 when it succeeds"
    else:
        return
    described = [
        x.name if x.role == "constant" else f"{x.dtype} {x.name}{_reversed(x.shape)}"
        for x in passed
    ]
    call = f"{procedure.name}({', '.join(described)})"
    raise misfit(procedure.name, signature, call, str(procedure), reason)


def _reversed(shape: Sequence[object]) -> str:
    return f"({','.join(map(str, shape[::-1]))})" if shape else ""


def _fits_result(passed: Passed, result: Dummy, is_in_module: bool) -> bool:
    has_shape = len(passed.shape) == len(result.extents) and (is_in_module or not result.extents)
    return has_shape and _fits(passed, result._replace(attributes=frozenset()))


def _fits(passed: Passed, found: Dummy) -> bool:
    dtype = passed.dtype
    if dtype is None or not found.kind or found.attributes & {"pointer", "allocatable"}:
        return False
    if dtype.kind == "S" or found.type == "character":
        return dtype.kind == "S" and found.type == "character" and not found.extents
    if not passed.is_array:
        is_same = found.type == _TYPES[dtype.kind] and not found.extents and found.kind <= 8
        if passed.role == "status":
            return is_same and found.may_change
        return is_same and (passed.role != "value" or found.itemsize >= dtype.itemsize)
    if passed.role == "result" and "value" in found.attributes:
        return False
    if ":" in found.extents or not found.extents:
        if len(found.extents) != len(passed.shape):
            return False
    elif all(x.isdigit() for x in found.extents) and all(type(n) is int for n in passed.shape):
        # Old code declares an array of any length as x(1).
        extents = tuple(map(int, found.extents[::-1]))
        is_transposed = extents != passed.shape and extents[::-1] == passed.shape and extents[0] > 1
        if math.prod(extents) > math.prod(passed.shape) or is_transposed:
            return False
    if passed.role == "scratch":
        return found.itemsize <= 16
    is_same = found.type == _TYPES[dtype.kind] or (found.type, dtype.kind) == ("logical", "i")
    return is_same and found.itemsize == dtype.itemsize


def entry_source(
    name: str, procedure: Procedure, order: Order, own: Sequence[Passed]
) -> tuple[str, list[Size]]:
    """The function `name`, and the extents that it takes after the `own` arguments."""
    extents: list[Size] = []
    declared: dict[int, str] = {}
    variables, before, after, actual = [], [], [], []

    def array(x: Passed, dummy: Dummy, has_shape: bool) -> str:
        first = len(extents)
        extents.extend(x.shape if has_shape else ())
        shape = _reversed([f"ferrule_e{n}" for n in range(first, len(extents))])
        shape = shape or "(*)" * bool(dummy.extents)
        declared.setdefault(x.position, f"{dummy.declaration} :: ferrule_a{x.position}{shape}")
        return f"ferrule_a{x.position}"

    def failing(status: str) -> list[str]:
        return [
            f"if ({status} /= 0) ferrule_status = int({status}, 4)",
            f"if ({status} /= 0 .and. ferrule_status == 0) ferrule_status = -1",
        ]

    for n, (x, dummy) in enumerate(zip(order.passed, procedure.dummies, strict=False)):
        if x.is_array or dummy.type == "character":
            actual.append(array(x, dummy, ":" in dummy.extents) if x.is_array else x.name)
            continue
        # A variable, since the procedure may write to it.
        value = {"status": "0", "constant": x.name}.get(x.role, f"ferrule_a{x.position}")
        variables.append(f"{dummy.declaration} :: ferrule_v{n}")
        before.append(f"ferrule_v{n} = {value}{' /= 0' * (dummy.type == 'logical')}")
        after += failing(f"ferrule_v{n}") if x.role == "status" else []
        actual.append(f"ferrule_v{n}")

    call, result = f"{procedure.name}{_listed(actual)}", procedure.result
    if result is None:
        call = f"call {call}"
    elif order.returned:
        call = f"{array(order.returned, result, True)} = {call}"
    else:
        variables.append(f"{result.declaration} :: ferrule_returned")
        call, after = f"ferrule_returned = {call}", [*failing("ferrule_returned"), *after]

    def by_value(x: Passed) -> str:
        assert x.dtype is not None
        type = "real" if x.dtype.kind == "f" else "integer"
        return f"{type}({max(x.dtype.itemsize, 4)}), value :: ferrule_a{x.position}"

    names = [f"ferrule_e{n}" for n in range(len(extents))]
    lines = [
        f"function {name}{_listed([*(f'ferrule_a{x.position}' for x in own), *names])} &",
        "bind(c) result(ferrule_status)",
        *[f"use {procedure.module}, only: {procedure.name}"] * bool(procedure.module),
        "implicit none",
        *([] if procedure.module else _interface(procedure)),
        "integer(4) :: ferrule_status",
        *(f"integer(8), value :: {x}" for x in names),
        *(by_value(x) for x in own if not x.is_array),
        *(
            declared.get(x.position, f"real(8) :: ferrule_a{x.position}(*)")
            for x in own
            if x.is_array
        ),
        *variables,
        "ferrule_status = 0",
        *before,
        call,
        *after,
        "end function\n",
    ]
    return "\n".join(lines), extents


def _listed(names: Sequence[str]) -> str:
    return "(" + ", &\n".join(names) + ")"


def _interface(procedure: Procedure) -> list[str]:
    def declare(x: Dummy) -> str:
        kept = "".join(f", {word}" for word in sorted(x.attributes & {"value", "optional"}))
        shape = _reversed(x.extents) if ":" in x.extents else "(*)" * bool(x.extents)
        contiguous = ", contiguous" * ("contiguous" in x.attributes)
        type = "character" if x.type == "character" and procedure.label else x.declaration
        return f"{type}{kept}{contiguous} :: {x.name}{shape}"

    kind = f"{procedure.result.declaration} function" if procedure.result else "subroutine"
    label = f' &\nbind(c, name="{procedure.label}")' if procedure.label else ""
    heading = f"{kind} {procedure.name}{_listed([x.name for x in procedure.dummies])}{label}"
    return [
        "interface",
        heading,
        *map(declare, procedure.dummies),
        f"end {kind.split()[-1]}",
        "end interface",
    ]
