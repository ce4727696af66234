"""Telling that a program has been met before, as a loop's is when the loop is traced again."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from types import FunctionType

from ferrule.core.primitive import Builtin
from ferrule.core.program import (
    Atom,
    Constant,
    DeferredProgram,
    Program,
    cached_on_program,
    rebuild,
    regions,
)
from ferrule.core.types import OPAQUE

_LARGEST_CONSTANT = 2**16  # bytes: the latest programs are kept, and their constants with them


def first_of_its_form(program: Program) -> Program:
    """A recent program that is the same but for the names of its variables, or else `program`."""
    form = _form_of(program, True)
    return program if form is None else _recent(form).setdefault(None, program)


class ByForm:
    """A program as a key, which equals another of the same form from whatever source lines."""

    def __init__(self, program: Program) -> None:
        self.program = program

    def __hash__(self) -> int:
        return len(self.program.equations)  # the form is worked out only if all else is equal

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ByForm):
            return False
        ours, theirs = (_form_of(x.program, False) or x.program for x in (self, other))
        return ours == theirs


@functools.lru_cache(maxsize=64)
def _recent(form: frozenset[Hashable]) -> dict[None, Program]:
    return {}


@cached_on_program
def _form_of(program: Program, with_lines: bool) -> frozenset[Hashable] | None:
    """In a set, which remembers its hash. None if it holds a user's objects, or large constants."""
    names: dict[Atom, Hashable] = {var: n for n, var in enumerate(program.inputs)}
    atoms = [*program.outputs, *(x for equation in program.equations for x in equation.inputs)]
    for atom in atoms:
        if isinstance(atom, Constant):
            if atom.type.dtype is OPAQUE or atom.array.values.nbytes > _LARGEST_CONSTANT:
                return None
            names[atom] = atom.type, atom.array.values.tobytes()
    parts: list[Hashable] = [tuple(program.input_types)]

    def inner(region: Program) -> frozenset[Hashable] | None:
        return _form_of(region, with_lines)

    for number, equation in enumerate(program.equations):
        primitive, params = equation.primitive, equation.params
        has_code = any(isinstance(x, (DeferredProgram, FunctionType)) for x in params.values())
        is_users = has_code or equation.effects or not isinstance(primitive, Builtin)
        if is_users or None in map(inner, regions(params)):
            return None
        params = rebuild(params, inner)  # type: ignore[arg-type]
        if not all(isinstance(value, Hashable) for value in params.values()):
            return None
        operands = map(names.get, equation.inputs)
        parts.append((primitive, with_lines and equation.source, *params.items(), *operands))
        names.update((var, (number, n)) for n, var in enumerate(equation.outputs))
    return _interned(frozenset([(*parts, *map(names.get, program.outputs))]))


@functools.lru_cache(maxsize=64)
def _interned(form: frozenset[Hashable]) -> frozenset[Hashable]:
    """Equal forms as one object, so that comparing the loops that hold them is quick."""
    return form
