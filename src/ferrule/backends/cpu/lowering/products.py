"""Products: as reductions, as blocked nests, or by BLAS, according to their size."""

from __future__ import annotations

from collections.abc import Sequence

from ferrule.backends.cpu.ir import building
from ferrule.backends.cpu.ir import expressions as ex
from ferrule.backends.cpu.ir.buffers import Buffer, nominal
from ferrule.backends.cpu.ir.expressions import Expr, Indices
from ferrule.backends.cpu.ir.statements import Loop, Matrix, Nest, Product, Statement
from ferrule.backends.cpu.library.product_kinds import BLAS_INDEX_LIMIT, Kind, kind_of, sides
from ferrule.backends.cpu.lowering import views
from ferrule.backends.cpu.lowering.reductions import accumulate, reduce
from ferrule.backends.cpu.lowering.tensors import Tensor, Writer, in_memory
from ferrule.core import dims
from ferrule.core.dims import Size, product
from ferrule.core.source import current_source
from ferrule.core.types import ShapedArray
from ferrule.primitives.products import DimensionNumbers, free_axes

_SHORT_SUM = 4


def packed(out: Writer, result: ShapedArray, x: Tensor) -> Tensor:
    probes = tuple(map(ex.counter, x.shape))
    element = x.at(probes)
    if element.op == "load" and element.args[0] is ex.true():
        element.payload.keep_row_major()
        if ex.step_along(ex.address(element.payload, element.args[1:]), probes[-1]) == 1:
            return x
    buffer = out.copy_of(x)
    buffer.keep_row_major()
    return in_memory(buffer)


def dot_general(
    out: Writer,
    result: ShapedArray,
    left: Tensor,
    right: Tensor,
    *,
    dimension_numbers: DimensionNumbers,
    total: Buffer | None = None,
) -> Tensor | None:
    """Gives nothing if it has added the product to `total` instead."""
    kind = kind_of(left, right, dimension_numbers)
    if kind is Kind.BLAS:
        return _by_blas(out, result, left, right, dimension_numbers)
    m, k, n = sides(left, right, dimension_numbers)
    if kind is Kind.PANELS:
        left = out.reusable(left, limit=1)
        right = _in_panels(out, right, columns_first=dimension_numbers[0][1] == (1,))
    elif kind is Kind.BLOCKED:
        left, right = out.reusable(left, limit=1), out.reusable(right, limit=1)
    else:
        left, right = (
            left if n == 1 else out.reusable(left),
            right if m == 1 else out.reusable(right),
        )
    summed, batch = dimension_numbers
    rows = free_axes(len(left.shape), 0, dimension_numbers)
    columns = free_axes(len(right.shape), 1, dimension_numbers)
    first_row, rank = len(batch[0]), result.ndim
    first_column = first_row + len(rows)

    def term(at: Indices) -> Expr:
        shared, inner = at[:first_row], at[rank:]
        a = _element(left, (*batch[0], *rows, *summed[0]), at[:first_column] + inner)
        b = _element(right, (*batch[1], *columns, *summed[1]), shared + at[first_column:])
        return ex.apply("term", (a, b), result.dtype)

    shape = (*result.shape, *(left.shape[axis] for axis in summed[0]))
    terms = Tensor(shape, result.dtype, term, [left, right], cost=1)
    axes = range(rank, len(shape))
    short = isinstance(k, int) and 0 < k <= _SHORT_SUM
    if kind is Kind.REDUCTION and (short or total is None):
        return reduce(out, "add", terms, axes, short)
    target = total or Buffer(result.shape, result.dtype)
    if kind is Kind.REDUCTION:
        accumulate(out, target, "add", terms, axes, initialises=False)
        return None
    # The loop over vectors of columns goes outside the rows, which then share its part of `right`.
    target.keep_row_major()
    counters, (at,) = building.space_of(shape, unrolled=())
    row, column = (
        counters[max(range(first_row, first_column), key=lambda a: nominal(shape[a]))],
        counters[rank - 1],
    )
    order = (*(c for c in counters[:rank] if c not in (row, column)), column, row, *counters[rank:])
    store = building.store(target, at[:rank], terms.at(at), "add", initialises=total is None)
    panel = column if kind is Kind.PANELS else None
    out.add(Nest(order, (store,), (current_source(),), rows=row, panel=panel))
    return None if total else in_memory(target)


def _in_panels(out: Writer, x: Tensor, columns_first: bool) -> Tensor:
    """A copy of a matrix with its columns side by side, which tiling shrinks to a panel."""
    x = out.reusable(x, limit=1)
    buffer = Buffer(x.shape, x.dtype, order=(1, 0) if columns_first else (0, 1))
    counters, (at,) = building.space_of(x.shape, unrolled=())
    store = building.store(buffer, at, x.at(at))
    out.add(Nest(counters, (store,), (current_source(),), panel=counters[not columns_first]))
    return in_memory(buffer)


def _by_blas(
    out: Writer, result: ShapedArray, left: Tensor, right: Tensor, numbers: DimensionNumbers
) -> Tensor:
    summed, batch = numbers
    counters = tuple(map(ex.counter, result.shape[: len(batch[0])]))
    a = _as_matrix(out, left, counters, batch[0], free_axes(len(left.shape), 0, numbers), summed[0])
    b = _as_matrix(
        out, right, counters, batch[1], summed[1], free_axes(len(right.shape), 1, numbers)
    )
    buffer, sizes = Buffer(result.shape, result.dtype), sides(left, right, numbers)
    buffer.keep_row_major()
    offset = ex.affine(zip(counters, buffer.strides, strict=False))
    statement: Statement = Product(Matrix(buffer, offset, sizes[2]), a, b, sizes, current_source())
    for counter in reversed(counters):
        statement = Loop(counter, (statement,))
    out.add(statement)
    return in_memory(buffer)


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
        if leading is None or unit != 1 or nominal(leading) >= BLAS_INDEX_LIMIT:
            continue
        if dims.lower_bound(leading - product(x.shape[axis] for axis in line)) >= 0:
            return Matrix(element.payload, ex.affine(parts.items(), offset), leading, transposed)
    return None
