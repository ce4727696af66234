"""The verifier of loop IR: what every pass may assume, and so must keep true."""

from __future__ import annotations

from collections.abc import Iterable
from contextvars import ContextVar

from ferrule.backends.cpu.ir import expressions as ex
from ferrule.backends.cpu.ir import statements as st
from ferrule.backends.cpu.ir.buffers import Buffer, Role
from ferrule.backends.cpu.ir.expressions import Expr, Indices
from ferrule.core.errors import InvalidProgramError
from ferrule.core.types import BOOL, INDEX

# The tests and the fuzzer set this, and then the compiler verifies what each pass gives.
verifying = ContextVar("verifying", default=False)


def verify_routine(routine: st.Routine) -> None:
    """Raise `InvalidProgramError` unless `routine` is well formed."""
    given = {*routine.inputs, *routine.outputs}
    for statement in st.statements_in(routine.body):
        for buffer in statement.own_writes:
            _require(buffer.role in (Role.SCRATCH, Role.OUTPUT), "an input or constant is written")
        for buffer in (*statement.own_reads, *statement.own_writes):
            is_given = buffer.role in (Role.INPUT, Role.OUTPUT)
            _require(is_given == (buffer in given), "a buffer belongs to another routine")
    _block(routine.body, frozenset(), None)


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise InvalidProgramError(f"in the loop IR, {fault}.")


def _block(block: st.Block, scope: frozenset[Expr], tiles: st.Tiles | None) -> None:
    """`scope` has the counters of the loops around `block`."""
    for statement in block:
        inner = scope
        for buffer in (*statement.own_reads, *statement.own_writes):
            is_private = tiles is not None and buffer in tiles.private
            _require(buffer.window is None or is_private, "a tile's buffer is used outside it")
        match statement:
            case st.Computation():
                _nest(statement, scope, tiles)
            case st.Loop(counter):
                _require(tiles or not statement.tiled, "a loop over a tile is outside any")
                inner = _entered([counter], scope)
            case st.Branch(counter=Expr() as counter):
                inner = _entered([counter], scope)
            case st.While(flag=flag):
                _require((flag.shape, flag.dtype) == ((), BOOL), "a loop's test is no boolean")
            case st.Swap((a, b)):
                _require(_layout(a) == _layout(b), "buffers of different layouts are swapped")
            case st.Tiles(chunk=chunk):
                _require(tiles is None, "tiles lie inside tiles")
                inner = _entered([chunk], scope)
        for body in statement.blocks:
            _block(body, inner, statement if isinstance(statement, st.Tiles) else tiles)


def _layout(buffer: Buffer) -> tuple[object, ...]:
    return buffer.shape, buffer.dtype, buffer.order, buffer.window


def _entered(counters: Iterable[Expr], scope: frozenset[Expr]) -> frozenset[Expr]:
    inner = scope
    for counter in counters:
        _require(counter.op == "counter" and counter not in inner, "two loops share a counter")
        is_decided = counter.limit is None or counter.limit.counters <= scope
        _require(is_decided, "a loop's limit is not known on entry")
        inner |= {counter}
    return inner


def _nest(nest: st.Computation, scope: frozenset[Expr], tiles: st.Tiles | None) -> None:
    scope = _entered(nest.counters, scope)
    vector = nest.vector if isinstance(nest, st.Nest) else None
    _require(vector is None or vector in nest.counters, "a schedule names a missing loop")
    if nest.tiled:
        has_halo = isinstance(nest, st.Nest) and nest.halo
        _require(tiles and (has_halo or nest.tiled.extent == tiles.extent), "a tile is lost")
    _require(all(expr.counters <= scope for expr in nest.nodes), "a counter is outside its loop")
    accesses = [(load.payload, load.args[1:], load.args[0], load) for load in nest.loads]
    accesses += [(s.buffer, s.indices, s.guard, s.value) for s in nest.stores]
    for access in accesses:
        _access(*access)
    _require(all(s.combine or not s.initialises for s in nest.stores), "a plain store initialises")


def _access(buffer: Buffer, indices: Indices, guard: Expr, value: Expr) -> None:
    are_indices = len(indices) == len(buffer.shape) and all(i.dtype == INDEX for i in indices)
    _require(are_indices, "indices do not fit a buffer")
    _require(value.dtype == buffer.dtype and guard.dtype == BOOL, "an access has the wrong dtype")
    if guard is ex.true():
        _require(
            ex.in_range(buffer, indices) is guard, "an access with no guard may leave its buffer"
        )
