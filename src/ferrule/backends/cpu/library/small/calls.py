"""Choosing how many lanes a routine has and what they hold, and calling it for a stack."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from ferrule import primitives as prims
from ferrule.backends.cpu.library.small import elimination, householder, jacobi, panels
from ferrule.backends.cpu.library.small.writing import Routine
from ferrule.backends.llvm import link
from ferrule.backends.llvm.builder import Type, scalar_type
from ferrule.backends.llvm.target import target
from ferrule.core.array import Array
from ferrule.core.dims import nominal, product
from ferrule.core.types import INDEX, ShapedArray, real_dtype
from ferrule.primitives.linalg.small import PANEL_WIDTH
from ferrule.primitives.native import LibraryFunction, native_call_p

_SOLVERS: dict[str, Callable[[Routine], None]] = {
    "triangular_solve": elimination.triangular_solve,
    "swap_rows": elimination.swap_rows,
    "solve": functools.partial(elimination.solve, transpose=False),
    "solve_transposed": functools.partial(elimination.solve, transpose=True),
}
_ITERATIVE = {"eigh": jacobi.eigh, "svd": jacobi.svd}
_DIRECT = {"cholesky": elimination.cholesky, "lu": elimination.lu, "qr": householder.qr}
_IN_PANELS = {
    "wide_triangular_solve": panels.triangular_solve,
    "wide_cholesky": panels.cholesky,
    "reflectors": panels.reflectors,
}
_ROUTINES = _SOLVERS | _ITERATIVE | _DIRECT | _IN_PANELS

# A sum along a row waits for each addition in turn, unless several registers have one each.
_REGISTERS_OF_COLUMNS = 4
# Up to this side, rotations mostly wait for square roots, and a second register hides that.
_LARGEST_WAITING = 8
_SWEEPS = 6


def lower_small(
    *operands: Array,
    routine: str,
    sizes: tuple[int, ...],
    results: tuple[ShapedArray, ...],
    across_stack: bool = True,
) -> list[Array]:
    """What `small_p` gives. Without `across_stack`, each call takes one matrix."""
    *batch, height, width = operands[-1].shape
    count, dtype, (height, width) = product(batch), operands[-1].dtype, map(int, (height, width))
    real, parts = real_dtype(dtype), 1 + (dtype.kind == "c")
    register = target().vector_bytes // real.itemsize
    most = register * (2 if routine in _ITERATIVE and height <= _LARGEST_WAITING else 1)
    items = lanes = most if across_stack and 2 * nominal(count) > register else 1
    is_solver = routine in _SOLVERS or routine == "wide_triangular_solve"
    if routine in _IN_PANELS:
        items, lanes = 1, min(register * panels.REGISTERS, PANEL_WIDTH)
        entries = height if is_solver else (height + lanes) * -(-width // lanes)
    elif is_solver and (items == 1 or width >= register):
        widest = register * _REGISTERS_OF_COLUMNS // parts
        items, lanes = 1, min(widest, 1 << width.bit_length() - 1)
        entries = height
    else:
        entries = sum(int(x.size) for x in results)
        entries += sum(int(product(x.shape[len(batch) :])) for x in operands)
    steps = height * width * (height if is_solver else min(height, width))
    work = (steps * (8 * _SWEEPS if routine in _ITERATIVE else 1) + 8 * height * width) * parts**2
    work = math.ceil(work / min(lanes, register))
    layout = Type(scalar_type(real), lanes), parts, items, len(operands) + len(results), len(sizes)
    found = native_call_p(
        *(prims.reshape(x, (count, *x.shape[len(batch) :])) for x in operands),
        function=_function(routine, layout, work),
        batch=(count,),
        results=results,
        scratch=(ShapedArray((entries * lanes,), dtype),),
        values=tuple((INDEX, size) for size in sizes),
        aliases=(),
        parallel=True,
    )
    return [prims.reshape(x, (*batch, *x.shape[1:])) for x in found]


_Layout = tuple[Type, int, int, int, int]  # the arguments of a `Routine`


@functools.cache
def _function(routine: str, layout: _Layout, work: int) -> LibraryFunction:
    code = _compiled(routine, layout)
    return LibraryFunction(routine, lambda: code().address("run"), work, layout[2])


@functools.cache
def _compiled(routine: str, layout: _Layout) -> Callable[[], link.Library]:
    written = Routine(*layout)
    _ROUTINES[routine](written)
    return written.loaded()
