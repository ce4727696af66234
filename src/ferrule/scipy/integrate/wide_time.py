"""Running a function that was traced for a float32 time at a float64 one."""

from __future__ import annotations

from ferrule import primitives as prims
from ferrule.control.call import inline_calls
from ferrule.core.array import Array
from ferrule.core.primitive import bind_all
from ferrule.core.program import Atom, Constant
from ferrule.core.source import at_source
from ferrule.extend import Closure


def at_wide_time(function: Closure, y: Array, time: Array) -> Array:
    """Arithmetic on `time` stays in float64 until it meets `y`, so `t - start` keeps its digits."""
    program, operands = inline_calls(function.program), [*function.consts, y, time]
    values: dict[Atom, Array] = dict(zip(program.inputs, operands, strict=True))
    of_state: set[Atom] = {program.inputs[-2]}

    def read(atom: Atom, wide: bool = False) -> Array:
        x = atom.array if isinstance(atom, Constant) else values[atom]
        return prims.convert(x, time.dtype if wide and x.dtype.kind == "f" else atom.type.dtype)

    for equation in program.equations:
        primitive, atoms = equation.primitive, equation.inputs
        if not of_state.isdisjoint(atoms):
            of_state.update(equation.outputs)
        wide = (
            isinstance(primitive, prims.Elementwise)
            and primitive not in (prims.bitcast_convert_type_p, prims.nextafter)
            and of_state.isdisjoint(atoms)
            and all(x.type.dtype.kind != "c" for x in atoms)
            and any(x in values and values[x].dtype != x.type.dtype for x in atoms)
        )
        with at_source(equation.source):
            results = bind_all(primitive, [read(x, wide) for x in atoms], equation.params)
        values.update(zip(equation.outputs, results, strict=True))
    return read(program.outputs[0])
