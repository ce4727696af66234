"""Emitting expressions and stores, as scalars or as vectors of a fixed number of lanes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ferrule.backends.cpu.emit import memory_access as memory
from ferrule.backends.cpu.emit.bodies import Write
from ferrule.backends.cpu.emit.frame import Frame, stored_type
from ferrule.backends.cpu.ir import expressions as ex
from ferrule.backends.cpu.ir.buffers import Buffer
from ferrule.backends.cpu.ir.expressions import Expr
from ferrule.backends.cpu.math.lanes import Lanes, except_where
from ferrule.backends.cpu.math.operations import COST, LONG_FORMULA, emit_operation, emit_shared
from ferrule.backends.cpu.passes.vectorize import LARGEST_SHUFFLED_STRIDE
from ferrule.backends.llvm.builder import Type, Value, constant, scalar_type


class Values:
    """What has been computed so far, in code that is sure to have run.

    `mask` marks the lanes in use, in the last, partial vector of a loop. Where that vector overlaps
    the one before instead, `fresh` marks the lanes that are new. In `compact` code, long formulas
    are called instead of being written out.
    """

    def __init__(self, frame: Frame, lane: Expr | None, lanes: int) -> None:
        self.frame, self.f, self.lane, self.lanes = frame, frame.function, lane, lanes
        self.known: dict[Expr, Value] = dict(frame.counters)
        self.mask: Value | None = None
        self.fresh: Value | None = None
        self.compact = False

    def nested(self, counter: Expr, value: Value) -> Values:
        """The scope of a loop's body."""
        inner = Values(self.frame, self.lane, self.lanes)
        inner.known, inner.mask = {**self.known, counter: value}, self.mask
        inner.fresh, inner.compact = self.fresh, self.compact
        return inner

    @contextlib.contextmanager
    def each_element_once(self) -> Iterator[None]:
        """Masks off the lanes that an earlier vector has dealt with."""
        mask, self.mask = self.mask, self.mask if self.fresh is None else self.fresh
        yield
        self.mask = mask

    def compute(self, nodes: Iterable[Expr]) -> None:
        """Emit `nodes`, given in order, here. Index arithmetic waits until it is needed."""
        for expr in nodes:
            if expr not in self.known and expr.op not in ("affine", "counter"):
                self.known[expr] = self._emit(expr)

    def __getitem__(self, expr: Expr) -> Value:
        if expr not in self.known:
            self.known[expr] = self._emit(expr)
        return self.known[expr]

    def vector(self, expr: Expr) -> Value:
        return self.f.splat(self[expr], self.lanes)

    def lane_numbers(self, step: int = 1) -> Value:
        return constant([step * lane for lane in range(self.lanes)], Type("i64", self.lanes))

    def _emit(self, expr: Expr) -> Value:
        f = self.f
        if expr.is_constant:
            return constant(expr.payload, Type(scalar_type(expr.dtype)))
        if expr is self.lane:
            return self.lane_numbers()
        if expr.op == "affine":
            return self._affine(expr)
        if expr.op == "read":
            return self.read(expr.payload, expr.args[1], expr.args[0])
        if expr.op == "seldom":
            return self._seldom(expr)
        if expr.op == "and" and (inside := self._within(*expr.args)):
            return inside
        args = [self.vector(a) if self.lane in expr.counters else self[a] for a in expr.args]
        if expr.op == "nonnegative":
            return f.compare("icmp sge", args[0], constant(0, args[0].type))
        if expr.op == "clamp":
            return f.intrinsic("smax", f.intrinsic("smin", *args), constant(0, args[0].type))
        if expr.op == "add" and expr.dtype.kind == "f" and expr.args[1].op == "term":
            factors = (f.splat(self[a], args[0].type.lanes) for a in expr.args[1].args)
            return f.intrinsic("fmuladd", *factors, args[0])
        name = "mul" if expr.op == "term" else expr.op
        emit = emit_shared if self.compact and COST.get(name, 1) >= LONG_FORMULA else emit_operation
        return emit(f, name, args, expr.args[-1].dtype, expr.dtype)

    def _within(self, first: Expr, second: Expr) -> Value | None:
        """`0 <= index <= last` is one unsigned comparison, which vectors do not have."""
        if first.op != "nonnegative" or second.op != first.op or self.lane in first.counters:
            return None
        last = ex.affine([(first.args[0], 1), (second.args[0], 1)])
        if not last.is_constant or not isinstance(last.payload, int) or last.payload < 0:
            return None
        index = min(first.args[0], second.args[0], key=lambda index: index.op == "affine")
        return self.f.compare("icmp ule", self[index], self[last])

    def _seldom(self, expr: Expr) -> Value:
        """A select that computes its first choice only if some lane takes it."""
        is_rare, careful, usual = expr.args

        def as_lanes(values: Values, arg: Expr) -> Lanes:
            return Lanes(self.f, values.vector(arg) if self.lane in expr.counters else values[arg])

        def alternative() -> Lanes:
            branch = self.nested(is_rare, self[is_rare])
            branch.compact = True
            branch.compute(ex.walk([careful], known=self.known))
            return as_lanes(branch, careful)

        return except_where(as_lanes(self, is_rare), as_lanes(self, usual), alternative).value

    def _affine(self, expr: Expr) -> Value:
        f, frame = self.f, self.frame
        parts, offset = ex.linear_parts(expr)
        uniform = [(self[atom], c) for atom, c in parts.items() if self.lane not in atom.counters]
        total = frame.linear(uniform, offset)
        for atom, scale in parts.items():
            if atom is self.lane and isinstance(scale, int):
                term = self.lane_numbers(scale)
            elif self.lane in atom.counters:
                term = self[atom]
                if scale != 1:
                    term = f.binary("mul", term, f.splat(frame.size(scale), self.lanes))
            else:
                continue
            total = f.binary("add", f.splat(total, self.lanes), term)
        return total

    def _locate(self, buffer: Buffer, address: Expr, guard: Expr) -> tuple[Value, int | None]:
        """The first lane's pointer and the step to the next; or else a pointer for each lane."""
        step = 0 if self.lane is None else ex.step_along(address, self.lane)
        base, scalar = self.frame.pointer(buffer), stored_type(buffer.dtype)
        if not isinstance(step, int) or (step == 0 and self.lane in guard.counters):
            return self.f.offset(base, scalar, self.vector(address)), None
        parts, offset = ex.linear_parts(address)
        start = ex.affine(term for term in parts.items() if term[0] is not self.lane)
        # With the constant added last, neighbours in a stencil share one pointer.
        pointer = base if start is ex.size(0) else self.f.offset(base, scalar, self[start])
        if offset != 0:
            pointer = self.f.offset(pointer, scalar, self.frame.size(offset))
        return pointer, step

    def _mask(self, guard: Expr) -> Value | None:
        if guard is ex.true():
            return self.mask
        mask = self.vector(guard)
        return mask if self.mask is None else self.f.binary("and", mask, self.mask)

    def _split(self, guard: Expr, step: int | None) -> tuple[Value | None, Expr]:
        """The part of a guard that all lanes share, if it can choose a pointer; and the rest.

        A masked access is slower than a plain one, and far slower if it points at unmapped memory.
        """
        if step is None or not 0 <= step <= LARGEST_SHUFFLED_STRIDE or guard is ex.true():
            return None, guard
        shared, own, pending = [], [], [guard]
        while pending:
            condition = pending.pop()
            if self.lane not in condition.counters:
                shared.append(condition)
            elif condition.op == "and":
                pending += condition.args
            else:
                own.append(condition)
        return (self[ex.all_of(shared)], ex.all_of(own)) if shared else (None, guard)

    def read(self, buffer: Buffer, address: Expr, guard: Expr) -> Value:
        value = self._read(buffer, address, guard)
        is_mask = buffer.dtype.kind == "b"
        return self.f.compare("icmp ne", value, constant(0, value.type)) if is_mask else value

    def _read(self, buffer: Buffer, address: Expr, guard: Expr) -> Value:
        f, scalar = self.f, stored_type(buffer.dtype)
        type, is_whole = Type(scalar, self.lanes), guard is ex.true() and self.mask is None
        if is_whole and not memory.has_gathers(type) and (places := self._places(buffer, address)):
            return memory.load_each(f, places, type)
        pointer, step = self._locate(buffer, address, guard)
        shared, guard = self._split(guard, step)
        if shared is not None:
            pointer = f.select(shared, pointer, memory.zeros(f))
        if step == 0:
            return f.load(pointer, Type(scalar))
        if step is None:
            return memory.gather(f, pointer, type, self._mask(guard))
        return memory.load_run(f, pointer, type, step, self._mask(guard))

    def _places(self, buffer: Buffer, address: Expr) -> list[Value] | None:
        """Each lane's pointer in scalar arithmetic, if one vector of indices decides them.

        Arrays that are read at the same indices then share the work of taking that vector apart.
        """
        parts, offset = ex.linear_parts(address)
        varying = [atom for atom in parts if self.lane in atom.counters and atom is not self.lane]
        if len(varying) != 1 or self.lane is None:
            return None
        frame, scalar = self.frame, stored_type(buffer.dtype)
        scale, step = parts.pop(varying[0]), parts.pop(self.lane, 0)
        start = self.f.offset(frame.pointer(buffer), scalar, self[ex.affine(parts.items(), offset)])
        return [
            self.f.offset(start, scalar, frame.linear([(index, scale)], step * lane))
            for lane, index in enumerate(self._each_lane(varying[0]))
        ]

    def _each_lane(self, index: Expr) -> list[Value]:
        """Indices that lie in memory are quicker to read one by one than to take from a vector."""
        f, is_widened = self.f, index.op == "convert" and index.args[0].dtype.kind == "i"
        read = index.args[0] if is_widened else index
        if read.op == "read" and read.args[0] is ex.true() and self.lane is not None:
            first, step = self._locate(read.payload, read.args[1], ex.true())
            if step is not None:
                type = Type(stored_type(read.dtype))
                places = (f.offset(first, type.scalar, step * n) for n in range(self.lanes))
                return [f.cast("sext", f.load(place, type), "i64") for place in places]
        return [f.extract(self[index], lane) for lane in range(self.lanes)]

    def _as_stored(self, value: Value) -> Value:
        return self.f.cast("zext", value, "i8") if value.type.scalar == "i1" else value

    def write(self, write: Write, value: Value, combine: str | None = None) -> None:
        f, buffer = self.f, write.buffer
        if self.lane in write.address.counters:
            value = f.splat(value, self.lanes)
        pointer, step = self._locate(buffer, write.address, write.guard)
        if step is None and combine is not None and buffer.dtype.kind != "b":
            self._combine_in_turn(write, pointer, f.splat(value, self.lanes), combine)
            return
        shared, guard = self._split(write.guard, step)
        if shared is not None:
            pointer = f.select(shared, pointer, f.spare((step or 0) * self.lanes))
        if combine is not None:
            if step == 0 and buffer.dtype.kind != "b":
                old = f.load(pointer, value.type)
            else:
                old = self.read(buffer, write.address, write.guard)
            value = self.combined(combine, old, value, buffer.dtype)
        value = self._as_stored(value)
        if step == 0:
            f.store(value, pointer)
        elif step is None:
            memory.scatter(f, value, pointer, self._mask(guard))
        else:
            memory.store_run(f, value, pointer, step, self._mask(guard))

    def _combine_in_turn(self, write: Write, pointers: Value, value: Value, combine: str) -> None:
        """Lanes may land on the same element."""
        f, mask = self.f, self._mask(write.guard)
        places = None if mask else self._places(write.buffer, write.address)
        for lane, place in enumerate(places or memory.places_of(f, pointers, mask, f.spare(1))):
            term = f.extract(value, lane)
            f.store(
                self.combined(combine, f.load(place, term.type), term, write.buffer.dtype), place
            )

    def write_all(self, writes: Sequence[tuple[Write, Value]]) -> None:
        """Plain stores. Those to the parts of short rows are shuffled into whole vectors."""
        remaining = {(write.buffer, write.address): (write, value) for write, value in writes}
        for (buffer, address), (write, _) in list(remaining.items()):
            if (buffer, address) not in remaining:
                continue
            step = self.lane and self.mask is None and ex.step_along(address, self.lane)
            if isinstance(step, int) and 1 < step <= LARGEST_SHUFFLED_STRIDE:
                row = [(buffer, ex.scaled(address, 1, part)) for part in range(step)]
                if all(key in remaining and remaining[key][0].guard is ex.true() for key in row):
                    parts = [self.f.splat(remaining.pop(key)[1], self.lanes) for key in row]
                    pointer, _ = self._locate(buffer, address, write.guard)
                    memory.store_interleaved(self.f, list(map(self._as_stored, parts)), pointer)
                    continue
            self.write(write, remaining.pop((buffer, address))[1])

    def combined(self, combine: str, a: Value, b: Value, dtype: np.dtype[Any]) -> Value:
        return emit_operation(self.f, combine, [a, b], dtype, dtype)

    def across_lanes(self, combine: str, value: Value, dtype: np.dtype[Any]) -> Value:
        while (half := value.type.lanes // 2) > 0:
            low, high = (self.f.shuffle(value, None, range(s, s + half)) for s in (0, half))
            value = self.combined(combine, low, high, dtype)
        return value
