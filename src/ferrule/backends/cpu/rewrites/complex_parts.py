"""Rewriting complex arithmetic as real arithmetic, so that no later stage knows of it.

A complex value becomes a pair of real arrays, which vectorise like any others. Where other code
sees it, the value is packed as one real array with a last axis of 2, which is how NumPy stores it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ferrule import primitives as prims
from ferrule.backends.cpu.library import fft
from ferrule.backends.cpu.rewrites.complex_formulas import FORMULAS, side_by_side
from ferrule.backends.cpu.rewrites.simplify import simplify
from ferrule.core.array import Array, HostArray
from ferrule.core.primitive import Params, Primitive, bind_all, result_types, run_impl
from ferrule.core.program import Atom, Constant, Equation, Program, rebuild, regions
from ferrule.core.source import at_source
from ferrule.core.types import ShapedArray, real_dtype
from ferrule.primitives.complex_functions import Parts, Unpacked, unpacked
from ferrule.primitives.fourier import fft_p
from ferrule.primitives.logic import seldom_p
from ferrule.primitives.native import native_call_p, native_effect_p
from ferrule.transforms.higher_order import HigherOrder
from ferrule.transforms.stage import stage_closed


def split_complex(program: Program) -> Program:
    return simplify(_on_packed(program)) if _has_complex(program) else program


def _is_complex(atoms: Sequence[Atom]) -> bool:
    return any(atom.type.dtype.kind == "c" for atom in atoms)


def _involves_complex(equation: Equation) -> bool:
    direct = _is_complex(equation.inputs + equation.outputs)
    return direct or any(map(_has_complex, regions(equation.params)))


def _has_complex(program: Program) -> bool:
    edges = _is_complex(program.inputs + program.outputs)
    return edges or any(map(_involves_complex, program.equations))


def _packed_type(type: ShapedArray) -> ShapedArray:
    return ShapedArray((*type.shape, 2), real_dtype(type.dtype)) if type.dtype.kind == "c" else type


def _pack(value: Array | Parts) -> Array:
    if not isinstance(value, Parts):
        return value
    if isinstance(value, Unpacked):
        return value.packed
    return side_by_side(value, value.re.ndim)


def _unpack(packed: Array, type: ShapedArray) -> Array | Parts:
    return unpacked(packed) if type.dtype.kind == "c" else packed


def _on_packed(program: Program) -> Program:
    def run(*operands: Array) -> list[Array]:
        return list(map(_pack, _evaluate(program, map(_unpack, operands, program.input_types))))

    return stage_closed(run, list(map(_packed_type, program.input_types)), "the compiler")


def _on_parts(program: Program) -> Program:
    """A loop or a branch takes and gives the parts one by one, so each can be updated in place."""

    def run(*operands: Array) -> list[Array]:
        return _apart(_evaluate(program, _paired(operands, program.inputs)))

    types = [
        ShapedArray(var.type.shape, real_dtype(var.type.dtype))
        for var in program.inputs
        for _ in range(_count_parts([var]))
    ]
    return stage_closed(run, types, "the compiler")


def _count_parts(atoms: Sequence[Atom]) -> int:
    return sum(1 + _is_complex([atom]) for atom in atoms)


def _apart(values: Iterable[Array | Parts]) -> list[Array]:
    return [part for value in values for part in (value if isinstance(value, Parts) else [value])]


def _paired(arrays: Sequence[Array], like: Sequence[Atom]) -> list[Array | Parts]:
    rest = iter(arrays)
    return [Parts(next(rest), next(rest)) if _is_complex([atom]) else next(rest) for atom in like]


def _evaluate(program: Program, operands: Iterable[Array | Parts]) -> list[Array | Parts]:
    values: dict[Atom, Array | Parts] = dict(zip(program.inputs, operands, strict=True))

    def read(atom: Atom) -> Array | Parts:
        if not isinstance(atom, Constant):
            return values[atom]
        if atom.type.dtype.kind != "c":
            return atom.array
        return Parts(*(HostArray(np.array(f(atom.array.values))) for f in (np.real, np.imag)))

    for equation in program.equations:
        with at_source(equation.source):
            results = _apply(equation, list(map(read, equation.inputs)))
        values.update(zip(equation.outputs, results, strict=True))
    return list(map(read, program.outputs))


def _apply(equation: Equation, operands: list[Any]) -> Sequence[Array | Parts]:
    primitive, params = equation.primitive, equation.params
    if not _involves_complex(equation):
        return bind_all(primitive, operands, params)
    if primitive in _PART_BY_PART and params.get("combine") in (None, "set", "add"):
        each = ([x[n] if isinstance(x, Parts) else x for x in operands] for n in (0, 1))
        return [Parts(*(bind_all(primitive, inputs, params)[0] for inputs in each))]
    if primitive in FORMULAS:
        return [FORMULAS[primitive](*operands, **params)]
    if primitive is fft_p and fft.has_fixed_lengths(equation.inputs[0].type.shape, **params):
        return [fft.transform(*operands, **params)]
    if any(regions(params)):
        return _paired(
            bind_all(primitive, _apart(operands), _for_parts(equation)), equation.outputs
        )
    if primitive in (native_call_p, native_effect_p):
        params = params | {k: tuple(map(_packed_type, params[k])) for k in ("results", "scratch")}
    else:
        primitive = _viewing(equation)
    results = bind_all(primitive, list(map(_pack, operands)), params)
    return [_unpack(x, var.type) for x, var in zip(results, equation.outputs, strict=True)]


def _for_parts(equation: Equation) -> Params:
    """The parameters of a loop or a branch, once each complex operand counts as two."""
    assert isinstance(equation.primitive, HigherOrder)
    params, start = rebuild(equation.params, _on_parts), 0
    for name in equation.primitive.operand_groups:
        operands = equation.inputs[start : start + params[name]]
        params[name], start = _count_parts(operands), start + len(operands)
    return params


def _viewing(equation: Equation) -> Primitive:
    """The equation's primitive on packed arrays: its impl sees them as complex again."""
    primitive, dtypes = equation.primitive, [atom.type.dtype for atom in equation.inputs]
    wrapper = Primitive(primitive.name, multiple_results=True, effect=primitive.effect)
    wrapper.def_abstract_eval(lambda *x, **params: [_packed_type(v.type) for v in equation.outputs])
    expected = [var.type for var in equation.outputs]
    is_symbolic = not all(isinstance(size, int) for type in expected for size in type.shape)

    def impl(*packed: np.ndarray, **params: Params) -> list[np.ndarray]:
        operands = [
            x.view(dtype)[..., 0] if dtype.kind == "c" else x
            for x, dtype in zip(packed, dtypes, strict=True)
        ]
        types = expected
        if is_symbolic:
            given = [ShapedArray(x.shape, x.dtype) for x in operands]
            types = result_types(primitive, given, params)
        results = run_impl(primitive, operands, params, types)
        return [x[..., None].view(x.real.dtype) if x.dtype.kind == "c" else x for x in results]

    if "impl" in primitive.rules:
        wrapper.def_impl(impl)
    return wrapper


_PART_BY_PART = {
    *(prims.add, prims.add_any, prims.sub, prims.neg, prims.select, seldom_p, prims.reduce_sum_p),
    *(
        prims.broadcast_in_dim_p,
        prims.reshape_p,
        prims.transpose_p,
        prims.rev_p,
        prims.concatenate_p,
    ),
    *(prims.slice_p, prims.update_slice_p, prims.gather_p, prims.scatter_p),
}
