"""Products: as reductions, which fuse with their neighbours, or as contractions."""

from __future__ import annotations

from collections.abc import Sequence

from ferrule.backends.convolution import Moves
from ferrule.backends.cpu.ir import building
from ferrule.backends.cpu.ir import expressions as ex
from ferrule.backends.cpu.ir.buffers import Buffer
from ferrule.backends.cpu.ir.contractions import Contraction
from ferrule.backends.cpu.ir.expressions import Expr, Indices
from ferrule.backends.cpu.library.product_kinds import fits_registers, is_contraction, sides
from ferrule.backends.cpu.lowering.reductions import accumulate, reduce
from ferrule.backends.cpu.lowering.tensors import Tensor, Writer, in_memory
from ferrule.core.dims import Shape, nominal, product
from ferrule.core.source import current_source
from ferrule.core.types import INDEX, ShapedArray
from ferrule.primitives.products import DimensionNumbers, free_axes

_SHORT_SUM = 4
# From this side and length of sum, half of a symmetric product is saved for less than it costs.
_LEAST_SYMMETRIC = 96
_LEAST_USES_OF_A_COPY = 64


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


def windows(out: Writer, result: ShapedArray, x: Tensor, *, origin: Shape, moves: Moves) -> Tensor:
    """Of an array in memory, so that a contraction need not copy them."""
    probes = tuple(map(ex.counter, x.shape))
    source = x if _is_linear(x.at(probes), probes) else out.stored(x)

    def element(at: Indices) -> Expr:
        terms = [(axis, index, step) for index, (_, axis, step) in zip(at, moves, strict=True)]
        return source.at(
            tuple(
                ex.affine(((index, step) for axis, index, step in terms if axis == n), start)
                for n, start in enumerate(origin)
            )
        )

    return Tensor(result.shape, x.dtype, element, cost=1)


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
    if is_contraction(left, right, dimension_numbers) and not _is_inline(
        left, right, dimension_numbers
    ):
        return _contraction(out, result, left, right, dimension_numbers, total)
    m, k, n = sides(left, right, dimension_numbers)
    left, right = left if n == 1 else out.reusable(left), right if m == 1 else out.reusable(right)

    def term(at: Indices) -> Expr:
        ours, theirs = _operand_indices(left, right, dimension_numbers, at)
        return ex.apply("term", (left.at(ours), right.at(theirs)), result.dtype)

    shape = (*result.shape, *(left.shape[axis] for axis in dimension_numbers[0][0]))
    terms = Tensor(shape, result.dtype, term, [left, right], cost=1)
    axes = range(result.ndim, len(shape))
    short = isinstance(k, int) and 0 < k <= _SHORT_SUM
    if short or total is None:
        return reduce(out, "add", terms, axes, short)
    accumulate(out, total, "add", terms, axes, initialises=False)
    return None


def _is_inline(left: Tensor, right: Tensor, numbers: DimensionNumbers) -> bool:
    """Whether it is a small product of matrices, whose right one is stored by rows."""
    is_plain = len(left.shape) == len(right.shape) == 2 and len(numbers[0][1]) == 1
    if not is_plain or not fits_registers(*sides(left, right, numbers), right.dtype):
        return False
    probes = tuple(map(ex.counter, right.shape))
    element, columns = right.at(probes), probes[1 - numbers[0][1][0]]
    if numbers[1][1] or not _is_linear(element, probes) or element.payload.order is None:
        return False
    return ex.step_along(ex.address(element.payload, element.args[1:]), columns) == 1


def _operand_indices(
    left: Tensor, right: Tensor, numbers: DimensionNumbers, at: Indices
) -> tuple[Indices, Indices]:
    """For the term at the result's indices, followed by those of the sum."""
    summed, batch = numbers
    rows, columns = (free_axes(len(x.shape), n, numbers) for n, x in enumerate((left, right)))
    first_column = len(batch[0]) + len(rows)

    def placed(axes: Sequence[int], indices: Indices) -> Indices:
        return tuple(index for _, index in sorted(zip(axes, indices, strict=True)))

    return (
        placed(
            (*batch[0], *rows, *summed[0]), at[:first_column] + at[first_column + len(columns) :]
        ),
        placed((*batch[1], *columns, *summed[1]), at[: len(batch[0])] + at[first_column:]),
    )


def _contraction(
    out: Writer,
    result: ShapedArray,
    left: Tensor,
    right: Tensor,
    numbers: DimensionNumbers,
    total: Buffer | None,
) -> Tensor | None:
    shape = (*result.shape, *(left.shape[axis] for axis in numbers[0][0]))
    counters, (at,) = building.space_of(shape, [a for a, size in enumerate(shape) if size == 1])
    first_row, rank = len(numbers[1][0]), result.ndim
    first_column = first_row + len(free_axes(len(left.shape), 0, numbers))
    rows, columns, summed = (
        tuple(index for index in group if index in counters)
        for group in (at[first_row:first_column], at[first_column:rank], at[rank:])
    )
    ours, theirs = _operand_indices(left, right, numbers, at)
    m, k, n = map(nominal, sides(left, right, numbers))
    is_symmetric = (
        total is None
        and len(rows) == len(columns) == 1
        and rows[0].extent == columns[0].extent
        and min(m, k) >= _LEAST_SYMMETRIC
        and left.at(tuple(columns[0] if i is rows[0] else i for i in ours)) is right.at(theirs)
    )
    if is_symmetric:
        left, ours = right, tuple(rows[0] if i is columns[0] else i for i in theirs)
    factors = _factor(out, left, ours, counters, n), _factor(out, right, theirs, counters, m)
    target = total or Buffer(result.shape, result.dtype)
    target.keep_row_major()
    term = ex.node("term", factors, result.dtype)
    store = building.store(target, at[:rank], term, "add", initialises=total is None)
    out.add(
        Contraction(
            counters,
            (store,),
            (current_source(),),
            rows=rows,
            summed=summed,
            columns=columns,
            upper=is_symmetric,
        )
    )
    if not is_symmetric:
        return None if total else in_memory(target)
    row, column = at.index(rows[0]), at.index(columns[0])

    def mirrored(at: Indices) -> Expr:
        low, high = (ex.apply(op, (at[row], at[column]), INDEX) for op in ("min", "max"))
        return ex.load(target, tuple({row: low, column: high}.get(*each) for each in enumerate(at)))

    return Tensor(result.shape, result.dtype, mirrored, cost=8)


def _factor(out: Writer, x: Tensor, at: Indices, counters: Indices, uses: int) -> Expr:
    """An operand's element where it lies, or in a copy.

    An operand with gaps, such as every other column of an array, is copied if it has many `uses`.
    """
    element = x.at(at)
    if not _is_linear(element, counters):
        return out.stored(x).at(at)
    buffer = element.payload
    if buffer.order is None or uses < _LEAST_USES_OF_A_COPY:
        return element
    steps = ex.linear_parts(ex.address(buffer, element.args[1:]))[0]
    has_gaps = not any(steps.get(counter) in (1, -1) for counter in counters)
    is_part = nominal(product(x.shape)) < nominal(product(buffer.shape))
    return out.stored(x).at(at) if has_gaps and is_part else element


def _is_linear(element: Expr, counters: Indices) -> bool:
    """Whether it is a plain load, at an address that is linear in `counters`."""
    if element.op != "load" or element.args[0] is not ex.true():
        return False
    buffer, indices = element.payload, element.args[1:]
    if buffer.order is not None:
        indices = (ex.address(buffer, indices),)
    atoms = (atom for index in indices for atom in ex.linear_parts(index)[0])
    return all(atom in counters or atom.counters.isdisjoint(counters) for atom in atoms)
