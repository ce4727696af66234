"""Emitting a nest: its loops, with each value computed in the outermost one that it can be."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

from ferrule import primitives as prims
from ferrule.backends.cpu.emit import bodies
from ferrule.backends.cpu.emit.bodies import Body, Region, Write
from ferrule.backends.cpu.emit.frame import Frame
from ferrule.backends.cpu.emit.polling import strips_of
from ferrule.backends.cpu.emit.transposes import emit_transpose
from ferrule.backends.cpu.emit.values import Values
from ferrule.backends.cpu.ir import expressions as ex
from ferrule.backends.cpu.ir.buffers import Buffer
from ferrule.backends.cpu.ir.expressions import Expr
from ferrule.backends.cpu.ir.masks import bounds_of
from ferrule.backends.cpu.ir.statements import Nest
from ferrule.backends.cpu.math.operations import COST, LONG_FORMULA
from ferrule.backends.cpu.passes.cost import work
from ferrule.backends.cpu.passes.vectorize import transposed_counter
from ferrule.backends.llvm.builder import I64, Type, Value, constant, scalar_type
from ferrule.backends.llvm.target import target
from ferrule.core.dims import Size, nominal, product

_ZERO = constant(0, I64)
_LARGEST_DOUBLED_BODY = 200
_MOST_INLINE_FORMULAS = 32


def emit_nest(frame: Frame, nest: Nest) -> None:
    if (across := transposed_counter(nest)) is not None:
        emit_transpose(frame, nest, across)
    else:
        _NestEmitter(frame, nest).emit()


class _NestEmitter:
    def __init__(self, frame: Frame, nest: Nest) -> None:
        self.frame, self.f, self.nest = frame, frame.function, nest
        self.counters, self.vector, self.lanes = list(nest.counters), nest.vector, nest.lanes
        self.ranges = {counter: frame.range_of(counter, nest.tiled) for counter in nest.counters}
        self.lengths = {c: frame.most_trips(c, nest.tiled) for c in nest.counters}
        # The vector loop's trip count, where that is known now.
        self.trips: Size | None = None
        self._has_whole_vectors = False
        self.lane: Expr | None = None
        self.hot = frame.repeats * work(nest) >= target().hot_work
        self.region = Region([], {})
        self.general = bodies.flattened(nest)
        # The regions in which whole vectors run with no masks, and any simpler body for each.
        self._plain: list[tuple[Region, Body | None]] = []
        self._bounds = {c: list(map(bodies.flat, each)) for c, each in bounds_of(nest).items()}
        if self.vector is not None:
            self._prepare_vector_loop(self.vector)
        self._depths = {counter: n + 1 for n, counter in enumerate(self.counters)}
        if self.lane and self.vector:
            self._depths[self.lane] = self._depths[self.vector]
        self._accumulators: dict[int, Value] = {}
        elements = max(1, nominal(product(counter.extent for counter in nest.counters)))
        steps = [(self.lengths[c] + self._step(c) - 1) // self._step(c) for c in self.counters]
        per_step = work(nest) * nominal(product(map(self._step, self.counters))) // elements
        self._strips = strips_of(steps, max(1, per_step))

    def _step(self, counter: Expr) -> int:
        return self.lanes if counter is self.vector else counter.step

    def _prepare_vector_loop(self, vector: Expr) -> None:
        self.trips = None if vector is self.nest.tiled or vector in self._bounds else vector.extent
        span = vector.extent
        self._has_whole_vectors = self.trips is not None and span % self.lanes == 0
        while len(self.counters) > 1 and self.counters[-1] is vector is not self.nest.tiled:
            outer = self.counters[-2]
            if self.trips is None or not bodies.runs_on(self.general, outer, vector, span):
                break
            self.general = bodies.substituted(self.general, {outer: ex.size(0)})
            start, stop = (self.frame.linear([(end, span)], 0) for end in self.ranges[outer])
            self.ranges[vector] = start, stop
            self.counters.remove(outer)
            self.lengths[vector] *= self.lengths[outer]
            span = span * outer.extent
            self.trips = None if outer is self.nest.tiled else span
        # The lanes have no bounds of their own: past the end of the loop, they are masked off.
        self.lane = ex.counter(2**62)
        spread = {vector: ex.affine([(vector, 1), (self.lane, 1)])}
        if self.hot:
            self.region = bodies.largest_region(
                self.general,
                self.counters,
                vector,
                [e for each in self._bounds.values() for e in each],
            )
        is_doubled = vector not in self._bounds and len(self.general.usual) <= _LARGEST_DOUBLED_BODY
        for region in filter(
            None, (self.region, bodies.beyond(self.region) if is_doubled else None)
        ):
            body = bodies.substituted(self.general, region.settled) if region.settled else None
            self._plain.append((region, body and bodies.substituted(body, spread)))
        self.general = bodies.substituted(self.general, spread)

    def _depth(self, expr: Expr) -> int:
        """How many of the nest's loops must be around `expr`."""
        return max([self._depths.get(counter, 0) for counter in expr.counters], default=0)

    def emit(self) -> None:
        values = Values(self.frame, self.lane, self.lanes)
        formulas = sum(COST.get(expr.op, 1) >= LONG_FORMULA for expr in self.nest.nodes)
        values.compact = not self.hot or formulas > _MOST_INLINE_FORMULAS
        with contextlib.ExitStack() as entered:
            # Indices were proved in range for loops that take a step, and loads may be hoisted.
            for limit in filter(None, (counter.limit for counter in self.counters)):
                entered.enter_context(self.f.when(self.f.compare("icmp sgt", values[limit], _ZERO)))
            self._level(0, values, self.general)

    def _level(self, depth: int, values: Values, body: Body) -> None:
        """Emit what lies inside `depth` loops."""
        values.compute(expr for expr in body.usual if self._depth(expr) == depth)
        if depth == len(self.counters):
            self._innermost(values, body)
            return
        starting = [
            number
            for number, store in enumerate(self.nest.stores)
            if store.combine and self._accumulator_depth(number) == depth
        ]
        for number in starting:
            store = self.nest.stores[number]
            type = Type(scalar_type(store.buffer.dtype), self.lanes)
            self._accumulators[number] = self.f.alloca(type)
            identity = prims.identity(store.combine or "", store.buffer.dtype)
            self.f.store(constant(identity, type), self._accumulators[number])
        counter = self.counters[depth]
        with self._stretch(depth, values) as (scope, start, stop):
            if counter is self.vector:
                self._vector_loop(depth, scope, start, stop)
            else:
                with self.f.count(start, stop, self._step(counter)) as index:
                    self._level(depth + 1, scope.nested(counter, index), body)
        for number in starting:
            self._finish(number, values, body)

    @contextlib.contextmanager
    def _stretch(self, depth: int, values: Values) -> Iterator[tuple[Values, Value, Value]]:
        """The scope and range of a loop: all of it, or each of its strips with a poll after."""
        f, counter, strips = self.f, self.counters[depth], self._strips
        start, stop = self.ranges[counter]
        for bound in self._bounds.get(counter, ()):
            step = ex.linear_parts(bound)[0][counter]
            rest = ex.affine([(bound, 1), (counter, -step)])
            start, stop = self._narrowed(values, start, stop, step, rest)
        if strips is None or strips.depth != depth:
            yield values, start, stop
            return
        step = self._step(counter)
        length = self.frame.size(strips.steps * step)
        with f.count(start, stop, length) as first:
            taken = f.intrinsic("smin", f.binary("sub", stop, first), length)
            yield values.nested(counter, first), first, f.binary("add", first, taken)
            steps = f.binary("udiv", self.frame.linear([(taken, 1)], step - 1), constant(step, I64))
            self.frame.poller.spend(self.frame.linear([(steps, strips.work)], 0))

    def _accumulator_depth(self, number: int) -> int:
        write = self.general.writes[number]
        return max(self._depth(write.address), self._depth(write.guard))

    def _innermost(self, values: Values, body: Body) -> None:
        plain, repeatable = [], []
        with values.each_element_once():
            for number, (store, write) in enumerate(
                zip(self.nest.stores, body.writes, strict=True)
            ):
                if number in self._accumulators:
                    self._accumulate(values, self._accumulators[number], write, store.combine or "")
                elif self.nest.scatters or (store.combine and not store.initialises):
                    values.write(write, values[write.value], store.combine)
                elif values.fresh is not None and write.buffer not in self._changing:
                    repeatable.append((write, values[write.value]))
                else:
                    plain.append((write, values[write.value]))
            values.write_all(plain)
        values.write_all(repeatable)

    @functools.cached_property
    def _changing(self) -> set[Buffer]:
        """The buffers that would not stay as they are if an iteration were run again."""
        changed: set[Expr] = set()
        for expr in self.general.nodes:
            is_written = expr.op == "read" and expr.payload in self.nest.writes
            if is_written or not changed.isdisjoint(expr.args):
                changed.add(expr)
        pairs = zip(self.nest.stores, self.general.writes, strict=True)
        return {s.buffer for s, write in pairs if s.combine or not changed.isdisjoint(write[1:])}

    def _accumulate(self, values: Values, cell: Value, write: Write, combine: str) -> None:
        f, dtype = self.f, write.buffer.dtype
        old = f.load(cell, Type(scalar_type(dtype), self.lanes))
        if write.value.op == "term" and combine == "add" and dtype.kind == "f":
            new = f.intrinsic("fmuladd", *map(values.vector, write.value.args), old)
        else:
            new = values.combined(combine, old, values.vector(write.value), dtype)
        if values.mask is not None and self.lane not in write.address.counters:
            new = f.select(values.mask, new, old)
        f.store(new, cell)

    def _finish(self, number: int, values: Values, body: Body) -> None:
        store, write = self.nest.stores[number], body.writes[number]
        assert store.combine is not None
        dtype = store.buffer.dtype
        total = self.f.load(self._accumulators.pop(number), Type(scalar_type(dtype), self.lanes))
        if self.lane not in write.address.counters:
            total = values.across_lanes(store.combine, total, dtype)
        with values.each_element_once():
            values.write(write, total, None if store.initialises else store.combine)

    def _vector_loop(self, depth: int, values: Values, start: Value, stop: Value) -> None:
        """Whole vectors in the largest region take the plain body; all others the masked one."""
        f, vector, lanes = self.f, self.counters[depth], self.lanes

        def run(
            body: Body, index: Value, mask: Value | None, rare: bool = False, scope: Values = values
        ) -> None:
            inner = scope.nested(vector, index)
            inner.mask, inner.compact = mask, values.compact or rare
            self._level(depth + 1, inner, body)

        def lanes_before_stop(index: Value) -> Value:
            remaining = f.splat(f.binary("sub", stop, index), lanes)
            return f.compare("icmp slt", values.lane_numbers(), remaining)

        def run_part(index: Value, rare: bool = False, is_last: bool = False) -> None:
            """A vector that may pass the end is moved back if it can be, and else masked."""
            if whole or not overlaps:
                run(self.general, index, None if whole else lanes_before_stop(index), rare)
                return
            first = f.intrinsic("smin", index, f.binary("sub", stop, constant(lanes, I64)))
            scope = values.nested(vector, first)
            if is_last and trips:
                scope.fresh = constant(
                    [n >= -trips % lanes for n in range(lanes)], Type("i1", lanes)
                )
            else:
                done = f.splat(f.binary("sub", index, first), lanes)
                scope.fresh = f.compare("icmp sge", values.lane_numbers(), done)
            run(self.general, first, None, rare, scope)

        trips = self.trips if isinstance(self.trips, int) else None
        is_fixed = not any(counter.limit for counter in self.nest.counters)
        overlaps = trips is not None and is_fixed and not self.nest.scatters
        if trips is not None and trips <= lanes:
            used = [lane < trips for lane in range(lanes)]
            run(self.general, _ZERO, None if all(used) else constant(used, Type("i1", lanes)))
            return
        whole = self._has_whole_vectors or (trips is not None and trips % lanes == 0)
        if vector is self.nest.tiled and vector not in self._bounds and not self.nest.halo:
            whole = vector.extent % lanes == 0 and self.frame.tile_size % lanes == 0
        one_body = whole or not self.hot or len(self.general.usual) > _LARGEST_DOUBLED_BODY
        if one_body and not self.region.limits:
            with f.count(start, stop, lanes) as index:
                run_part(index)
            return
        ranges = [self._region_range(region, values, start, stop) for region, _ in self._plain]
        position = f.alloca(I64)

        def advance(index: Value) -> None:
            f.store(f.binary("add", index, constant(lanes, I64)), position)

        f.store(start, position)
        with f.loop() as done:
            for (first, last), (_, body) in zip(ranges, self._plain, strict=True):
                here, body = f.load(position, I64), body or self.general
                last_whole = f.binary("sub", last, constant(lanes - 1, I64))
                end = f.select(f.compare("icmp sge", here, first), last_whole, here)
                with f.when(f.compare("icmp slt", here, end)):
                    # The plain body has no guards, so none of it may run outside the region.
                    region = values.nested(vector, here)
                    region.compute(e for e in body.usual if self._depth(e) <= depth)
                    with f.count(here, end, lanes) as index:
                        run(body, index, None, scope=region)
                        advance(index)
            here = f.load(position, I64)
            f.leave_if(f.compare("icmp sge", here, stop), done)
            rare = not self.region.limits and (trips is None or trips > 4 * lanes)
            run_part(here, rare, is_last=not self.region.limits)
            advance(here)
            if not self.region.limits:
                f.jump(done)

    def _region_range(
        self, region: Region, values: Values, first: Value, last: Value
    ) -> tuple[Value, Value]:
        for step, rest in region.limits:
            first, last = self._narrowed(values, first, last, step, rest)
        return first, self.f.intrinsic("smax", last, _ZERO)

    def _narrowed(
        self, values: Values, start: Value, stop: Value, step: Size, rest: Expr
    ) -> tuple[Value, Value]:
        """The part of a counter's range in which `step * counter + rest >= 0`."""
        f = self.f
        if step == 1:
            return f.intrinsic("smax", start, values[ex.scaled(rest, -1)]), stop
        if step == -1:
            return start, f.intrinsic("smin", stop, values[ex.scaled(rest, 1, 1)])
        return start, f.select(f.compare("icmp sge", values[rest], _ZERO), stop, _ZERO)
