"""The verifier: every value is set once before its use, and has the type that its rule gives."""

from __future__ import annotations

from collections.abc import Sequence

from ferrule.core.errors import InvalidProgramError
from ferrule.core.primitive import result_types
from ferrule.core.program import Atom, Program, Var, regions
from ferrule.core.source import at_source


def verify(program: Program) -> None:
    """Raise `InvalidProgramError` unless `program`, with all that it holds, is well typed."""
    defined: set[Var] = set()

    def define(variables: Sequence[Var], place: str) -> None:
        for var in variables:
            if var in defined:
                raise InvalidProgramError(f"{place} sets a {var.type} that is already set.")
            defined.add(var)

    def use(atoms: Sequence[Atom], place: str) -> None:
        for atom in atoms:
            if isinstance(atom, Var) and atom not in defined:
                raise InvalidProgramError(f"{place} uses a {atom.type} that is not set yet.")

    define(program.inputs, "the list of inputs")
    for equation in program.equations:
        place = f"{equation.source}: {equation.primitive.name}"
        use(equation.inputs, place)
        for inner in regions(equation.params):
            verify(inner)
        operands = [atom.type for atom in equation.inputs]
        try:
            with at_source(equation.source):
                expected = result_types(equation.primitive, operands, equation.params)
        except (TypeError, ValueError) as error:
            raise InvalidProgramError(f"{place} has operands that do not fit: {error}") from error
        found = [var.type for var in equation.outputs]
        if found != expected:
            raise InvalidProgramError(f"{place} gives {expected}, but is declared to give {found}.")
        define(equation.outputs, place)
    use(program.outputs, "the list of outputs")
