"""Turning opaque values into their words, so that no later stage knows of them.

Loops and the operations that only move elements work on words as they are. Stacks are native code,
and anything else runs on the host, between conversions. The caller runs the result in a `Lifetime`.
"""

from __future__ import annotations

import numpy as np

from ferrule import control
from ferrule import primitives as prims
from ferrule.backends import stacks
from ferrule.core.array import HostArray
from ferrule.core.primitive import Builtin, Params, Primitive, run_impl
from ferrule.core.program import Atom, Constant, Equation, Program, Var, all_equations, rebuild
from ferrule.core.source import current_source
from ferrule.core.types import INDEX, OPAQUE, ShapedArray
from ferrule.primitives.native import native_call_p
from ferrule.primitives.opaque import current_lifetime, has_opaque, word_type
from ferrule.primitives.stacks import STACK, arena_p, pop_p, push_p

_LOOPS = (control.scan_p, control.while_p, control.cond_p)
_MOVING = (
    *(prims.select, prims.broadcast_in_dim_p, prims.reshape_p, prims.transpose_p, prims.rev_p),
    *(prims.concatenate_p, prims.slice_p, prims.gather_p, prims.update_slice_p, prims.scatter_p),
)


def erase_opaque(program: Program) -> Program:
    """For a simplified `program`."""
    atoms = [*program.inputs, *program.outputs]
    atoms += (x for e in all_equations(program) for x in (*e.inputs, *e.outputs))
    return _erased(program) if any(x.type.dtype is OPAQUE for x in atoms) else program


def _erased(program: Program) -> Program:
    words: dict[Atom, Var] = {}
    equations: list[Equation] = []

    def erased(var: Var) -> Var:
        return words.setdefault(var, Var(word_type(var.type))) if var.type.dtype is OPAQUE else var

    def read(atom: Atom) -> Atom:
        if isinstance(atom, Var):
            return erased(atom)
        if atom.type.dtype is not OPAQUE:
            return atom
        if not atom.array.values.any():
            return Constant(HostArray(np.zeros(atom.array.values.shape, INDEX)))
        # A run must hold a constant's objects, as its results may come to.
        result, give = Var(word_type(atom.type)), Builtin("constant")
        give.def_impl(lambda: atom.array.values)
        on_words = _on_words(give, [], [atom.type])
        equations.append(Equation(on_words, [], [result], {}, current_source()))
        return result

    inputs = list(map(erased, program.inputs))
    for equation in program.equations:
        operands, results = list(map(read, equation.inputs)), list(map(erased, equation.outputs))
        primitive, params = _operation(equation)
        equations.append(Equation(primitive, operands, results, params, equation.source))
    outputs = list(map(read, program.outputs))
    return Program(inputs, equations, outputs)


def _operation(equation: Equation) -> tuple[Primitive, Params]:
    primitive, params = equation.primitive, equation.params
    operands, results = [x.type for x in equation.inputs], [x.type for x in equation.outputs]
    if primitive in _LOOPS:
        return primitive, rebuild(params, _erased)
    if primitive in (push_p, pop_p):
        call = stacks.push_call(operands[2]) if primitive is push_p else stacks.pop_call(results[1])
        return native_call_p, call | {"results": tuple(map(word_type, call["results"]))}
    if primitive is arena_p:
        return arena_word_p, params
    if not has_opaque(operands + results):
        return primitive, params
    if "impl" not in primitive.rules or (
        primitive in _MOVING and params.get("combine", "set") == "set"
    ):
        return primitive, params
    return _on_words(primitive, operands, results), params


def _on_words(
    primitive: Primitive, operands: list[ShapedArray], results: list[ShapedArray]
) -> Primitive:
    """`primitive`, with words in place of its opaque operands and results."""
    wrapper = Primitive(primitive.name, multiple_results=True, effect=bool(primitive.effect))
    wrapper.def_abstract_eval(lambda *types, **params: list(map(word_type, results)))

    @wrapper.def_impl
    def impl(*values: np.ndarray, **params: object) -> list[np.ndarray]:
        lifetime = current_lifetime()
        given = lifetime.objects(values, operands)
        return lifetime.words(run_impl(primitive, given, params, None), results)

    return wrapper


# A caller that is not Python answers this call to the host itself.
arena_word_p = _on_words(arena_p, [], [STACK])
