"""Machine code for a block of a sparse product, in the two orders in which entries may come.

Each takes `(bounds, x, data, columns, ..., y, height)`, where `x` and `y` have `width` columns.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

from ferrule.extend import llvm, native
from ferrule.extend.llvm import I64, Value

SCALARS = {"float32": "float", "float64": "double"}
_WIDEST_BITS = 2048  # of the columns whose sums stay in registers
_MOST_UNROLLED = 32  # entries of a row


class _Writer:
    def __init__(self, dtype: str, index_bytes: int, width: int, pointers: int) -> None:
        self.scalar, self.integer, self.width = SCALARS[dtype], f"i{8 * index_bytes}", width
        self.module = llvm.Module()
        self.f = self.module.function("product", "i32", [llvm.PTR] * pointers + [I64], False)

    def index(self, array: Value, at: Value | int) -> Value:
        f, integer = self.f, self.integer
        return f.cast("zext", f.load(f.offset(array, integer, at), llvm.Type(integer)), "i64")

    def element(self, matrix: Value, row: Value, column: Value | int) -> Value:
        f, start = self.f, self.f.binary("mul", row, llvm.constant(self.width, I64))
        return f.offset(f.offset(matrix, self.scalar, start), self.scalar, column)

    def column_groups(self) -> Iterator[tuple[Value | int, llvm.Type]]:
        """The first column of each group, and a vector as wide. Code goes inside their loop."""
        lanes = _WIDEST_BITS // llvm.Type(self.scalar).bits
        whole = self.width - self.width % lanes
        if whole:
            with self.f.count(0, whole, lanes) as column:
                yield column, llvm.Type(self.scalar, lanes)
        if whole < self.width:
            yield whole, llvm.Type(self.scalar, self.width - whole)

    def plus_term(
        self, total: Value, k: Value, column: Value | int, order: Value | None = None
    ) -> Value:
        """`total` plus entry `k` times its row of `x`, from that column on."""
        f, (_, x, data, columns, *_) = self.f, self.f.parameters
        place = k if order is None else self.index(order, k)
        entry = f.load(f.offset(data, self.scalar, place), llvm.Type(self.scalar))
        row = f.load(self.element(x, self.index(columns, k), column), total.type)
        return f.binary("fadd", total, f.binary("fmul", f.splat(entry, total.type.lanes), row))

    def finish(self) -> native.NativeFunction:
        self.f.ret(llvm.constant(0, llvm.I32))
        code = llvm.load(self.module, ["product"])
        address = code.address("product")
        return native.NativeFunction("sparse_product", address, RuntimeError, code, harmless=True)


@functools.cache
def by_rows(
    dtype: str, index_bytes: int, width: int, commonest: int, has_order: bool
) -> native.NativeFunction:
    """`bounds` is CSR's `indptr`. Rows of the `commonest` length, as of a stencil, need no loop.

    If it `has_order`, each entry's place in `data` follows the columns.
    """
    w = _Writer(dtype, index_bytes, width, pointers=5 + has_order)
    f, (bounds, *_, y, height) = w.f, w.f.parameters
    order = f.parameters[4] if has_order else None
    with f.count(0, height) as row:
        start, stop = w.index(bounds, row), w.index(f.offset(bounds, w.integer, 1), row)
        done = f.new_label()
        if width == 1 and commonest <= _MOST_UNROLLED:
            length = f.binary("sub", stop, start)
            with f.when(f.compare("icmp eq", length, llvm.constant(commonest, I64))):
                total = llvm.constant(0.0, llvm.Type(w.scalar))
                for step in range(commonest):
                    k = f.binary("add", start, llvm.constant(step, I64))
                    total = w.plus_term(total, k, 0, order)
                f.store(total, w.element(y, row, 0))
                f.jump(done)
        for column, vector in w.column_groups():
            f.store(llvm.constant(0.0, vector), total := f.alloca(vector))
            with f.count(start, stop) as k:
                f.store(w.plus_term(f.load(total, vector), k, column, order), total)
            f.store(f.load(total, vector), w.element(y, row, column))
        f.start(done)
    return w.finish()


@functools.cache
def by_entries(dtype: str, index_bytes: int, width: int) -> native.NativeFunction:
    """`bounds` has the first entry and the stop. The entries' rows follow their columns."""
    w = _Writer(dtype, index_bytes, width, pointers=6)
    f, (bounds, *_, rows, y, height) = w.f, w.f.parameters
    size = f.binary("mul", height, llvm.constant(width * llvm.Type(w.scalar).bits // 8, I64))
    f.call("memset", llvm.PTR, y, llvm.constant(0, llvm.I32), size)
    with f.count(w.index(bounds, 0), w.index(bounds, 1)) as k:
        row = w.index(rows, k)
        for column, vector in w.column_groups():
            total = w.element(y, row, column)
            f.store(w.plus_term(f.load(total, vector), k, column), total)
    return w.finish()
