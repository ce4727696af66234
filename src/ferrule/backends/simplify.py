"""The first stage: inlining, constant folding and common-subexpression elimination.

It is a staging trace that looks at each operation before recording it. A loop's body gets a trace
of its own, which hoists loop invariants by handing them to its parent.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, Self

from ferrule import control
from ferrule import primitives as prims
from ferrule.backends.accumulators import thread_sums
from ferrule.backends.idle_carries import as_constants, idle_carries
from ferrule.control import progress
from ferrule.control.loop_rules import Loop
from ferrule.core.array import Array, HostArray, concrete
from ferrule.core.dims import Dim, Size, lower_bound
from ferrule.core.evaluate import replay
from ferrule.core.flags import marked, merge, unmarked
from ferrule.core.forms import ByForm
from ferrule.core.primitive import (
    Builtin,
    Operands,
    Params,
    Primitive,
    bind_all,
    result_types,
    run_lowering,
)
from ferrule.core.program import Program, effects_of, rebuild, regions
from ferrule.core.trace import EAGER, under
from ferrule.core.types import ShapedArray
from ferrule.primitives.native import native_call_p
from ferrule.primitives.sequences import recurrence_p
from ferrule.primitives.stacks import arena_p
from ferrule.transforms.checkpoint import checkpoint_p
from ferrule.transforms.dead_code import dce
from ferrule.transforms.stage import StagedTracer, StagingTrace, share_captures, stage_closed

# Larger constants are cheaper to compute inside a loop than to read.
_LARGEST_FOLDED = 64


class Simplifier(StagingTrace):
    """Each back end has a subclass, which says what it lowers, inlines and rewrites."""

    # Each gives a simpler result, or None.
    rewrites: ClassVar[dict[Primitive, Callable[..., Array | None]]]
    never_folded: ClassVar[tuple[Primitive, ...]] = (prims.broadcast_in_dim_p,)

    def __init__(self, repeats: bool = False) -> None:
        super().__init__("the compiler")
        self.repeats = repeats
        # Set for a loop that is sure to take a step, and in which nothing is seen before an error.
        self.hoists_checks = False
        self._shared: dict[Hashable, list[Array]] = {}
        self.origins: dict[Any, tuple[Primitive, Operands, Params]] = {}

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        # Their tracers refer back to this trace, and the cycle would keep users' objects alive.
        self._shared, self.origins = {}, {}

    def simplified(self, program: Program) -> Program:
        # Dead code goes first, or a live value might be rematerialised from a dead one.
        program, _ = dce(program)
        with self, progress.wanting(None):
            inputs = list(map(self.new_input, program.input_types))
            simpler, _ = self.finish(replay(program, inputs))
        return dce(simpler)[0]

    def lowering_of(self, primitive: Primitive) -> Callable[..., Any] | None:
        """The rule that replaces `primitive`, unless the back end is to see it as it is."""
        raise NotImplementedError

    def inlines(self, backend: str) -> bool:
        """Whether a call that names `backend` becomes part of this program."""
        return True

    def nested(self, repeats: bool) -> Self:
        """A trace like this one, for the body of a loop or a branch."""
        return type(self)(repeats)

    def recomputed(self, program: Program, operands: Operands) -> list[Array]:
        """Sharing with the forward pass would keep what a checkpoint is there to drop."""
        outside, self._shared = self._shared, {}
        results = replay(program, operands)
        self._shared = outside
        return results

    def record_scan(self, operands: Operands, params: Params) -> list[Array]:
        return self.record(control.scan_p, operands, params)

    def process(self, primitive: Primitive, operands: Operands, params: Params) -> list[Array]:
        if primitive is control.call_p and self.inlines(params["backend"]):
            with progress.wanting(params.get("progress") or progress.wanted.get()):
                return replay(params["program"], operands)
        if (bar := progress.wanted.get()) and primitive in progress.LOOPS:
            return progress.run_with_bar(primitive, operands, params, bar)
        if primitive is checkpoint_p and params["recomputed"]:
            return self.recomputed(params["program"], operands)
        if primitive in _HOLDERS:
            return _HOLDERS[primitive](self, operands, **params)
        if (lowering := self.lowering_of(primitive)) is not None:
            types = result_types(primitive, [x.type for x in operands], params)
            return run_lowering(primitive, lowering, operands, params, types)
        if primitive is prims.select:
            params = {}  # Only derivatives read them.
        if primitive is prims.update_slice_p and (whole := _two_halves(operands, params)):
            return whole
        if primitive in self.rewrites or isinstance(primitive, prims.Elementwise):
            rewrite = self.rewrites.get(primitive)
            result = rewrite(*operands, **params) if rewrite else None
            if result is None and isinstance(primitive, prims.Elementwise):
                result = _before_broadcasting(primitive, operands, params)
            if result is not None:
                return [result]
        return self.record(primitive, operands, params)

    def record(self, primitive: Primitive, operands: Operands, params: Params) -> list[Array]:
        if primitive is arena_p and isinstance(self.parent, Simplifier):  # one serves every step
            return self.parent.record(primitive, operands, params)
        if _is_foreign(primitive, params) or effects_of(primitive, params):
            return super().record(primitive, operands, params)
        foldable = "impl" in primitive.rules and primitive not in self.never_folded
        if foldable and (folded := _folded(primitive, operands, params)):
            return folded
        # What can raise or hang stays in a loop, which may run no steps.
        may_raise = primitive is prims.check_bounds_p and not self.hoists_checks
        is_invariant = self.repeats and not any(map(self.owns, operands))
        if is_invariant and not may_raise and _is_sure_to_end(primitive, params):
            with under(self.parent):
                return bind_all(primitive, operands, params)
        known = rebuild(params, ByForm) if any(regions(params)) else params  # type: ignore[arg-type]
        key = (primitive, *map(self._identity, operands), *known.items())
        if key not in self._shared:
            results = self._shared[key] = super().record(primitive, operands, params)
            for result in results:
                self.origins[self.atom(result)] = primitive, operands, params
        return self._shared[key]

    def _identity(self, x: Array) -> Hashable:
        if isinstance(x, HostArray) and x.size <= _LARGEST_FOLDED:
            return x.type, x.values.tobytes()
        return self.atom(x)


def _is_foreign(primitive: Primitive, params: Params) -> bool:
    """Whether it runs a user's code, which is called as often as it was written."""
    if primitive is native_call_p:
        return not params["function"].harmless
    inner = (equation for region in regions(params) for equation in region.equations)
    return not isinstance(primitive, Builtin) or any(
        _is_foreign(equation.primitive, equation.params) for equation in inner
    )


def _is_sure_to_end(primitive: Primitive, params: Params) -> bool:
    """Of those that hold programs, only a scan with no checks is known to."""
    if primitive is not control.scan_p:
        return not any(regions(params))
    return all(
        equation.primitive is not prims.check_bounds_p
        and _is_sure_to_end(equation.primitive, equation.params)
        for equation in params["body"].equations
    )


def _folded(primitive: Primitive, operands: Operands, params: Params) -> list[Array] | None:
    if not all(isinstance(x, HostArray) for x in operands) or primitive.multiple_results:
        return None
    if any(isinstance(value, Dim) for value in params.values()):
        return None
    (result,) = result_types(primitive, [x.type for x in operands], params)
    if isinstance(result.size, Dim) or result.size > _LARGEST_FOLDED:
        return None
    try:
        with under(EAGER):
            if primitive is prims.check_bounds_p and _fails(
                operands[0], operands[1], params["size"]
            ):
                return None  # It raises only if it is reached.
            return bind_all(primitive, operands, params)
    except (IndexError, TypeError):
        return None  # A window may be symbolic.


def _fails(index: Array, active: Array, size: int) -> bool:
    return bool(
        concrete(active & (prims.lt(index, -size) | prims.ge(index, size)), "a check").any()
    )


def made_by(x: Array) -> tuple[Primitive, Operands, Params] | None:
    """The operation that made `x`, if a simplifier recorded it."""
    if isinstance(x, StagedTracer) and isinstance(x.owner, Simplifier):
        return x.owner.origins.get(x.variable)
    return None


def origin_of(x: Array, primitive: Primitive) -> tuple[Operands, Params] | None:
    """The operands and parameters of the operation that made `x`, if that was `primitive`."""
    origin = made_by(x)
    return origin[1:] if origin is not None and origin[0] is primitive else None


# --- Rewrites. Each gives a simpler result, or None.


def _before_broadcasting(primitive: Primitive, operands: Operands, params: Params) -> Array | None:
    """An operation on broadcasts is done once for each value, and then broadcast."""
    origins = [origin_of(x, prims.broadcast_in_dim_p) for x in operands]
    if not any(origins):
        return None
    shape = max((x.shape for x in operands), key=len)
    small = [origin[0][0] if origin else x for origin, x in zip(origins, operands, strict=True)]
    patterns = {
        (x.shape, origin[1]["broadcast_dimensions"]) if origin else None
        for origin, x in zip(origins, small, strict=True)
        if x.shape
    }
    if len(patterns) <= 1 and None not in patterns:
        pattern = patterns.pop() if patterns else None
        return prims.broadcast_in_dim(
            primitive(*small, **params), shape, pattern[1] if pattern else ()
        )
    return None


def _is_zero(x: Array) -> bool:
    origin = origin_of(x, prims.broadcast_in_dim_p)
    x = origin[0][0] if origin else x
    return isinstance(x, HostArray) and x.size <= _LARGEST_FOLDED and not x.values.any()


def _additions_to_zero(x: Array) -> list[tuple[Primitive, Operands, Params]] | None:
    """If `x` is zero but for some windows and scatters, the updates that add them."""
    updates: list[tuple[Primitive, Operands, Params]] = []
    while not _is_zero(x):
        primitive = prims.update_slice_p if origin_of(x, prims.update_slice_p) else prims.scatter_p
        origin = origin_of(x, primitive)
        if origin is None:
            return None
        (x, *rest), params = origin
        sets_zeros = primitive is prims.update_slice_p and _is_zero(x)
        if params["combine"] != "add" and not sets_zeros:
            return None
        updates.append((primitive, rest, {**params, "combine": "add"}))
    return updates[::-1]


def add_in_place(x: Array, y: Array) -> Array | None:
    """The cotangent of a slice is added to its window, not padded with zeros first."""
    if x.shape != y.shape:
        return None
    for total, sparse in ((x, y), (y, x)):
        if (updates := _additions_to_zero(sparse)) is not None:
            for primitive, (piece, *indices), params in updates:
                total = primitive(total, _adding_nothing_where_masked(piece), *indices, **params)
            return total
    return None


def _adding_nothing_where_masked(piece: Array) -> Array:
    """Adding 0 turns -0 into 0. Adding -0 changes no bit, so a loop may skip those elements."""
    origin = origin_of(piece, prims.select)
    if origin is None or piece.dtype.kind != "f" or not _is_zero(origin[0][2]):
        return piece
    return prims.broadcast_to(prims.select(*origin[0][:2], -0.0), piece.shape)


def union_in_place(x: Array, y: Array) -> Array | None:
    """So is the mask of that cotangent, since adding booleans is `or`."""
    return add_in_place(x, y) if x.dtype.kind == "b" else None


def any_of_broadcast(x: Array, *, axes: Sequence[int]) -> Array | None:
    """Repeats change no `any`, so a mask of whole rows is never read at full size."""
    origin = origin_of(x, prims.broadcast_in_dim_p)
    if origin is None or x.dtype.kind != "b" or any(lower_bound(x.shape[a]) < 1 for a in axes):
        return None
    (small,), placed = origin[0], origin[1]["broadcast_dimensions"]
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    reduced = prims.reduce_max(small, [n for n, axis in enumerate(placed) if axis in axes])
    places = [kept.index(axis) for axis in placed if axis in kept]
    return prims.broadcast_in_dim(reduced, [x.shape[axis] for axis in kept], places)


def _two_halves(operands: Operands, params: Params) -> list[Array] | None:
    """The cotangent of a roll adds two slices to windows that make up the array: one addition."""
    if (origin := origin_of(operands[0], prims.update_slice_p)) is None:
        return None
    x, updates = origin[0][0], (origin, (operands, params))
    if params["combine"] != "add" or not (origin[1]["combine"] == "add" or _is_zero(x)):
        return None
    if any(len(given) > 2 or any(s != 1 for s in each["strides"]) for given, each in updates):
        return None
    windows = [(given[1], each["starts"]) for given, each in updates]
    if not all(origin_of(piece, prims.slice_p) for piece, _ in windows):
        return None  # sums over a loop's steps are better added to their windows directly
    for axis, size in enumerate(x.shape):
        for (first, first_at), (second, second_at) in (windows, windows[::-1]):
            cut = first.shape[axis]
            wanted = [(*x.shape[:axis], n, *x.shape[axis + 1 :]) for n in (cut, size - cut)]
            meet = first_at[axis] == 0 and second_at[axis] == cut
            if meet and [first.shape, second.shape] == wanted:
                return [prims.add(x, prims.concatenate([first, second], axis))]
    return None


def one_reshape(x: Array, *, shape: Any) -> Array | None:
    if (origin := origin_of(x, prims.reshape_p)) is not None:
        return prims.reshape(origin[0][0], shape)
    if (origin := origin_of(x, prims.broadcast_in_dim_p)) is not None and not origin[0][0].shape:
        return prims.broadcast_to(origin[0][0], shape)
    return None


# --- Loops and branches. Their fixed operands are passed in as they are, and captured if needed.


def _inner(
    outer: Simplifier, programs: Sequence[Program], fixed: Operands, repeats: bool, steps: Size = 0
) -> tuple[list[Program], list[Array]]:
    """The programs simplified, given their first operands; and the operands that they now take."""
    staged = []
    for program in programs:
        with outer.nested(repeats) as trace:
            trace.hoists_checks = lower_bound(steps) > 0 and not program.effects
            varying = map(trace.new_input, program.input_types[len(fixed) :])
            staged.append(trace.finish(replay(thread_sums(program), [*fixed, *varying])))
    return share_captures(staged)


def _scan(
    trace: Simplifier, operands: Operands, *, body: Program, num_consts: int, **params: Any
) -> list[Array]:
    params.pop("checkpoint", None)  # which matters only to a derivative
    idle = idle_carries(body, num_consts, params.pop("num_carry"))
    carry, xs = operands[num_consts:][: len(idle)], operands[num_consts + len(idle) :]
    fixed, changing = marked(carry, idle), unmarked(carry, idle)
    programs = [as_constants(body, num_consts, idle)]
    (body,), consts = _inner(
        trace, programs, [*operands[:num_consts], *fixed], repeats=True, steps=params["length"]
    )
    updated = {"body": body, "num_consts": len(consts), "num_carry": len(changing), **params}
    results = trace.record_scan([*consts, *changing, *xs], updated)
    return [*merge(idle, fixed, results), *results[len(changing) :]]


def _while(
    trace: Simplifier, operands: Operands, *, cond: Program, body: Program, num_consts: int
) -> list[Array]:
    carry = operands[num_consts:]
    idle = idle_carries(body, num_consts, len(carry))
    fixed = marked(carry, idle)
    programs = [as_constants(p, num_consts, idle, is_body=p is body) for p in (cond, body)]
    (cond, body), consts = _inner(trace, programs, [*operands[:num_consts], *fixed], repeats=True)
    updated = {"cond": cond, "body": body, "num_consts": len(consts)}
    results = trace.record(control.while_p, [*consts, *unmarked(carry, idle)], updated)
    return merge(idle, fixed, results)


def _cond(trace: Simplifier, operands: Operands, *, branches: Sequence[Program]) -> list[Array]:
    index, *rest = operands
    if isinstance(index, HostArray):
        return replay(branches[max(0, min(int(index), len(branches) - 1))], rest)
    simpler, captures = _inner(trace, branches, rest, repeats=False)
    return trace.record(control.cond_p, [index, *captures], {"branches": tuple(simpler)})


def _recurrence(trace: Simplifier, operands: Operands, *, axis: int, reverse: bool) -> list[Array]:
    """The linear recurrence in the derivative of `cumprod`, as a loop."""
    (a, b), steps = operands, operands[0].shape[axis]
    # The first factor has nothing to multiply, and so must not make NaN of an infinity.
    a = prims.select(prims.eq(prims.iota(a.shape, axis), steps - 1 if reverse else 0), 0, a)
    rows = [prims.moveaxis(x, axis, 0) for x in (a, b)]
    row = ShapedArray(rows[0].shape[1:], a.dtype)
    body = stage_closed(lambda y, a, b: [prims.add(prims.mul(a, y), b)] * 2, [row] * 3, "a scan")
    loop = Loop(body, steps, reverse, num_consts=0, num_carry=1)
    _, (ys,) = control.scan_p.run(loop, body, [], [prims.zeros_like(row)], rows)
    return [prims.moveaxis(ys, 0, axis)]


_HOLDERS: dict[Primitive, Callable[..., list[Array]]] = {
    control.scan_p: _scan,
    control.while_p: _while,
    control.cond_p: _cond,
    recurrence_p: _recurrence,
}
