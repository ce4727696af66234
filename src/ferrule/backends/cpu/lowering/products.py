"""Products: large ones by BLAS, and the rest as reductions, which fuse with their neighbours."""

from __future__ import annotations

from collections.abc import Sequence

from ferrule.backends.cpu.ir import building
from ferrule.backends.cpu.ir import expressions as ex
from ferrule.backends.cpu.ir.buffers import Buffer, nominal
from ferrule.backends.cpu.ir.expressions import Expr, Indices
from ferrule.backends.cpu.ir.statements import Loop, Matrix, Product, Statement
from ferrule.backends.cpu.lowering import views
from ferrule.backends.cpu.lowering.reductions import reduce
from ferrule.backends.cpu.lowering.tensors import Tensor, Writer, in_memory
from ferrule.core import dims
from ferrule.core.dims import Size, product
from ferrule.core.types import ShapedArray
from ferrule.ops.products import DimensionNumbers, free_axes

# BLAS wins once there is enough reuse for its packing and its call to pay.
_LEAST_BLAS_SIDE = 5
_LEAST_BLAS_WORK = 8192
_BLAS_INDEX_LIMIT = 2**31
_SHORT_SUM = 4


def dot_general(
    out: Writer,
    result: ShapedArray,
    left: Tensor,
    right: Tensor,
    *,
    dimension_numbers: DimensionNumbers,
) -> Tensor:
    summed, batch = dimension_numbers
    rows = free_axes(len(left.shape), 0, dimension_numbers)
    columns = free_axes(len(right.shape), 1, dimension_numbers)
    m, k, n = (
        product(x.shape[axis] for axis in axes)
        for x, axes in ((left, rows), (left, summed[0]), (right, columns))
    )
    sides = [nominal(side) for side in (m, k, n)]
    large = min(sides) >= _LEAST_BLAS_SIDE and product(sides) >= _LEAST_BLAS_WORK
    if large and max(sides) < _BLAS_INDEX_LIMIT and result.dtype.char in "fd":
        counters = tuple(map(ex.counter, result.shape[: len(batch[0])]))
        a = _as_matrix(out, left, counters, batch[0], rows, summed[0])
        b = _as_matrix(out, right, counters, batch[1], summed[1], columns)
        buffer = Buffer(result.shape, result.dtype)
        buffer.keep_row_major()
        offset = ex.affine(zip(counters, buffer.strides, strict=False))
        statement: Statement = Product(Matrix(buffer, offset, n), a, b, (m, k, n))
        for counter in reversed(counters):
            statement = Loop(counter, (statement,))
        out.add(statement)
        return in_memory(buffer)

    left, right = left if n == 1 else out.reusable(left), right if m == 1 else out.reusable(right)
    first_row, rank = len(batch[0]), result.ndim
    first_column = first_row + len(rows)

    def term(at: Indices) -> Expr:
        shared, inner = at[:first_row], at[rank:]
        a = _element(left, (*batch[0], *rows, *summed[0]), at[:first_column] + inner)
        b = _element(right, (*batch[1], *columns, *summed[1]), shared + at[first_column:])
        return ex.apply("mul", (a, b), result.dtype)

    shape = (*result.shape, *(left.shape[axis] for axis in summed[0]))
    terms = Tensor(shape, result.dtype, term, [left, right], cost=1)
    short = isinstance(k, int) and 0 < k <= _SHORT_SUM
    return reduce(out, "add", terms, range(rank, len(shape)), short)


def _element(x: Tensor, axes: Sequence[int], indices: Indices) -> Expr:
    placed = dict(zip(axes, indices, strict=True))
    return x.at(tuple(placed[axis] for axis in range(len(x.shape))))


def _as_matrix(
    out: Writer,
    x: Tensor,
    counters: Indices,
    batch: Sequence[int],
    rows: Sequence[int],
    columns: Sequence[int],
) -> Matrix:
    """The matrix at `counters` in the batch: where it lies if BLAS can read it there."""
    if (matrix := _strided(x, counters, batch, rows, columns)) is not None:
        return matrix
    if x.buffer is None and x.cost > 1:
        return _as_matrix(out, out.stored(x), counters, batch, rows, columns)
    order = (*batch, *rows, *columns)
    moved = ShapedArray([x.shape[axis] for axis in order], x.dtype)
    buffer = Buffer(moved.shape, x.dtype)
    buffer.keep_row_major()
    out.add(building.fill(buffer, views.transpose(out, moved, x, permutation=order).at))
    offset = ex.affine(zip(counters, buffer.strides, strict=False))
    return Matrix(buffer, offset, product(x.shape[axis] for axis in columns))


def _strided(
    x: Tensor, counters: Indices, batch: Sequence[int], rows: Sequence[int], columns: Sequence[int]
) -> Matrix | None:
    probes = {a: ex.counter(x.shape[a]) for a in (*rows, *columns) if x.shape[a] != 1}
    at = tuple(probes.get(axis) or ex.size(0) for axis in (*rows, *columns))
    element = _element(x, (*batch, *rows, *columns), counters + at)
    if element.op != "load" or element.args[0] is not ex.true():
        return None
    element.payload.keep_row_major()
    parts, offset = ex.linear_parts(ex.address(element.payload, element.args[1:]))
    if any(atom.op != "counter" for atom in parts):
        return None

    def stride(axes: Sequence[int]) -> Size | None:
        """Of several axes taken as one, if they are evenly spaced."""
        moving = [axis for axis in axes if axis in probes]
        steps = [parts.pop(probes[axis], 0) for axis in moving]
        spans = [step * x.shape[axis] for step, axis in zip(steps, moving, strict=True)]
        return steps[-1] if steps[:-1] == spans[1:] else None

    down, across = stride(rows), stride(columns)
    for leading, unit, line, transposed in (
        (down, across, columns, False),
        (across, down, rows, True),
    ):
        if leading is None or unit != 1 or nominal(leading) >= _BLAS_INDEX_LIMIT:
            continue
        if dims.lower_bound(leading - product(x.shape[axis] for axis in line)) >= 0:
            return Matrix(element.payload, ex.affine(parts.items(), offset), leading, transposed)
    return None
