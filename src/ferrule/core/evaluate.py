"""Running a program by binding its equations, which applies whatever trace is current."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ferrule.core import dims, early_exits
from ferrule.core.array import Array, as_array, with_weak
from ferrule.core.dims import Dim, Size
from ferrule.core.program import Atom, Constant, DeferredProgram, Equation, Program, Var
from ferrule.core.source import located, replayed_source
from ferrule.core.trace import active_trace
from ferrule.core.types import ShapedArray


def eval_program(program: Program, *flat_args: object) -> list[Array]:
    """Run `program` on one array for each of its inputs, and give a list of its outputs."""
    operands = [with_weak(as_array(argument), False) for argument in flat_args]
    found = [operand.type for operand in operands]
    if found != program.input_types:
        raise TypeError(
            located(
                f"this program takes ({', '.join(map(str, program.input_types))}), but was given "
                f"({', '.join(map(str, found))}). Pass the leaves of the arguments, in order."
            )
        )
    return replay(program, operands)


def replay(program: Program, operands: Sequence[Array]) -> list[Array]:
    """As `eval_program`, for operands known to fit. Each value is freed after its last use."""
    values: dict[Var, Array] = dict(zip(program.inputs, operands, strict=True))
    trace = active_trace.get()
    token = replayed_source.set(None)
    try:
        for equation, finished in zip(program.equations, _last_uses(program), strict=True):
            replayed_source.set(equation.source)
            inputs = [x.array if isinstance(x, Constant) else values[x] for x in equation.inputs]
            results = trace.process(equation.primitive, inputs, equation.params)
            values.update(zip(equation.outputs, results, strict=True))
            for var in finished:
                del values[var]
    except BaseException:
        if program.effects:
            early_exits.note()
        raise
    finally:
        replayed_source.reset(token)
    return [x.array if isinstance(x, Constant) else values[x] for x in program.outputs]


def _last_uses(program: Program) -> list[list[Var]]:
    """For each equation, the variables that nothing after it needs."""
    if "last uses" not in program.derived:
        needed: set[Atom] = set(program.outputs)
        finished = []
        for equation in reversed(program.equations):
            touched = {x for x in (*equation.inputs, *equation.outputs) if isinstance(x, Var)}
            finished.append(list(touched - needed))
            needed |= touched
        program.derived["last uses"] = finished[::-1]
    return program.derived["last uses"]


def specialize(value: Any, sizes: Mapping[str, Size]) -> Any:
    """A program, type or parameter with the named sizes in it replaced."""
    if isinstance(value, Dim):
        return dims.substitute(value, sizes)
    if isinstance(value, ShapedArray):
        return ShapedArray(specialize(value.shape, sizes), value.dtype)
    if type(value) in (tuple, list):
        return type(value)(specialize(item, sizes) for item in value)
    if type(value) is dict:
        return {name: specialize(item, sizes) for name, item in value.items()}
    if isinstance(value, DeferredProgram):
        return value.map(lambda program: specialize(program, sizes))
    if not isinstance(value, Program):
        return value
    renamed: dict[Atom, Var] = {}

    def define(variables: Sequence[Var]) -> list[Var]:
        renamed.update((var, Var(specialize(var.type, sizes))) for var in variables)
        return [renamed[var] for var in variables]

    def use(atoms: Sequence[Atom]) -> list[Atom]:
        return [renamed.get(atom, atom) for atom in atoms]

    inputs = define(value.inputs)
    equations = [
        Equation(
            e.primitive, use(e.inputs), define(e.outputs), specialize(e.params, sizes), e.source
        )
        for e in value.equations
    ]
    return Program(inputs, equations, use(value.outputs))
