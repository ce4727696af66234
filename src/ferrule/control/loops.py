"""`scan`, `while_loop`, `fori_loop` and `map`: loops traced once, however long they run."""

from __future__ import annotations

import builtins
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ferrule import primitives as prims
from ferrule.arguments import (
    as_arrays,
    as_count,
    as_pair,
    describe_leaf,
    flatten_arrays,
    require_callable,
    unflatten,
)
from ferrule.control.eager import runs_as_python
from ferrule.control.loop_rules import Loop
from ferrule.control.progress import bar_for, with_progress
from ferrule.control.revolve import read_row
from ferrule.control.scan import scan_p
from ferrule.control.while_loop import while_p
from ferrule.core import dims
from ferrule.core.array import Array, ArrayLike, HostArray, strong, with_weak
from ferrule.core.dims import Dim, Size
from ferrule.core.errors import ConcretizationError, ShapeError
from ferrule.core.padded import require_fixed_shapes
from ferrule.core.primitive import Operands
from ferrule.core.program import Program
from ferrule.core.source import located
from ferrule.core.trace import active_trace
from ferrule.core.types import BOOL, INDEX, ShapedArray
from ferrule.primitives.size_checks import conformed
from ferrule.transforms.bounds import bounds_of
from ferrule.transforms.origins import operands_of, origin_of, range_of, set_range
from ferrule.transforms.stage import StagedTracer, share_captures, stage, stage_closed
from ferrule.transforms.vmap import vmap
from ferrule.transforms.weak import adopt, can_adopt, converted
from ferrule.tree_util import PyTreeDef, format_structure, tree_map

# A carry may start as a Python number, which the body sees as an array.
Carry = TypeVar("Carry")
Y = TypeVar("Y")


def scan(
    f: Callable[[Carry, Any], tuple[Carry, Y]],
    init: Carry | complex,
    xs: object = None,
    length: Size | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    *,
    checkpoint: bool = False,
    progress: bool | str = False,
) -> tuple[Carry, Y]:
    """Run `carry, y = f(carry, x)` for each row `x` of `xs`; give the last carry and every `y`.

    With `reverse` the rows are visited last to first, and each `y` still lies beside its `x`.
    `length` is needed if there are no `xs`. `unroll` changes nothing: the compiler decides that.
    With `checkpoint`, reverse mode keeps a few carries, and runs the steps between them again.
    `progress` shows a bar on standard error, forward and backward. It may be the bar's label.

    >>> import numpy as np
    >>> from ferrule import lax
    >>> total, before = lax.scan(lambda carry, x: (carry + x, carry), 0.0, np.arange(4.0))
    >>> print(total, before)
    6.0 [0. 0. 1. 3.]
    """
    if progress and not runs_as_python():
        loop = partial(scan, f, init, xs, length, reverse, unroll, checkpoint=checkpoint)
        return with_progress(bar_for(progress, bool(reverse)), loop)
    require_callable("scan", f)
    _check_options(unroll, checkpoint)
    arrays, x_tree = flatten_arrays(xs, "xs")
    steps = _common_length("scan", arrays, x_tree, length)
    y_trees = []

    def step(carry: Any, *row: Array) -> tuple[Any, list[Array]]:
        mistake = "the body of scan must return a pair. Return (carry, y), or (carry, None)."
        carry, y = as_pair(f(carry, x_tree.unflatten(row)), mistake)
        ys, y_tree = flatten_arrays(y, "the y that the body of scan returns")
        y_trees.append(y_tree)
        return carry, ys

    if runs_as_python() and steps != 0:
        final, ys = _scan_in_python(step, init, arrays, int(steps), reverse)
        return final, unflatten(y_trees[-1], ys)
    rows = [ShapedArray(x.shape[1:], x.dtype) for x in arrays]
    body = _stage_body("scan", step, init, rows, "a row of the xs of scan")
    carry, ys = body.scan(body.carry, arrays, steps, bool(reverse), checkpoint)
    return unflatten(body.tree, carry), unflatten(y_trees[-1], ys)


def _check_options(unroll: int, checkpoint: bool) -> None:
    if not isinstance(checkpoint, (bool, np.bool_)):
        raise TypeError(located(f"checkpoint must be True or False, not {checkpoint!r}."))
    if not isinstance(unroll, (int, np.integer)) or unroll < 0:
        raise ValueError(located(f"unroll must be a boolean or a number of steps, not {unroll!r}."))


def _common_length(construct: str, xs: Operands, tree: PyTreeDef, length: Size | None) -> Size:
    steps = None if length is None else as_count("length", length)
    for index, x in enumerate(xs):
        if not x.shape:
            raise ShapeError(
                located(
                    f"{construct} runs over the first axis of {describe_leaf('xs', tree, index)}, "
                    "but that is a scalar. Close over it instead."
                )
            )
        steps = x.shape[0] if steps is None else steps
        if x.shape[0] != steps:
            other = "length is" if length is not None else f"{describe_leaf('xs', tree, 0)} has"
            raise ShapeError(
                located(
                    f"{construct} needs one number of steps, but {other} {steps} and "
                    f"{describe_leaf('xs', tree, index)} has {x.shape[0]}. Make them equal."
                )
            )
    if steps is None:
        fix = "Pass xs or length." if construct == "scan" else "Pass at least one."
        raise ValueError(located(f"{construct} has no array to run over. {fix}"))
    return steps


def _as_carry(value: object, weak: bool = True) -> Any:
    """A tree with arrays for leaves, as a staged loop passes it; or if not `weak`, returns it."""
    leaves, tree = flatten_arrays(value, "the carry")
    return tree.unflatten(leaves if weak else strong(leaves))


def _scan_in_python(
    step: Callable[..., Any], carry: object, xs: Operands, length: int, reverse: bool
) -> tuple[Any, list[Array]]:
    rows: list[Any] = [None] * length
    for index in reversed(range(length)) if reverse else range(length):
        row = [read_row(x, index) for x in xs]
        carry, ys = step(_as_carry(carry), *row)
        rows[index] = [prims.reshape(y, (1, *y.shape)) for y in ys]
    stacked = []
    for column in zip(*rows, strict=True):
        # A Python scalar in the first carry is wider than what the later steps make of it.
        dtype = column[0 if reverse else -1].dtype
        stacked.append(prims.concatenate([prims.convert(y, dtype) for y in column], 0))
    return _as_carry(carry, weak=False), stacked


def while_loop(
    cond_fun: Callable[[Carry], ArrayLike],
    body_fun: Callable[[Carry], Carry],
    init_val: Carry | complex,
    *,
    progress: bool | str = False,
) -> Carry:
    """Run `val = body_fun(val)` while `cond_fun(val)`, and give the last `val`.

    Reverse mode needs no bound on the steps: it keeps a few carries, and runs steps again.
    `progress` is as for `scan`.

    >>> from ferrule import lax
    >>> print(lax.while_loop(lambda x: x < 100, lambda x: 2 * x, 3.0))
    192.0
    """
    if progress and not runs_as_python():
        return with_progress(bar_for(progress), partial(while_loop, cond_fun, body_fun, init_val))
    require_callable("while_loop", cond_fun)
    require_callable("while_loop", body_fun)
    if not runs_as_python():
        return _staged_while(cond_fun, body_fun, init_val)
    while True:
        carry = _as_carry(init_val)
        running = _test(cond_fun, carry)
        try:
            if not running:
                return _as_carry(init_val, weak=False)
        except ConcretizationError:
            break
        init_val = body_fun(carry)

    # vmap has batched the test, so the rest is staged, starting from the answer that it gave.
    def step(state: Any) -> Any:
        value = body_fun(state[1])
        return _test(cond_fun, value), value

    return _staged_while(lambda state: state[0], step, (running, carry))[1]


def _staged_while(
    cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: object
) -> Any:
    body = _stage_body("while_loop", lambda carry: (body_fun(carry), ()), init_val)
    test = stage(
        lambda *carry: [_test(cond_fun, body.tree.unflatten(carry))],
        [x.type for x in body.carry],
        "the test of while_loop",
        [x.weak for x in body.carry],
        lambda index: describe_leaf("the carry of while_loop", body.tree, index),
    )
    (cond, step), consts = share_captures([test, (body.program, body.captures)])
    return body.tree.unflatten(while_p.run(cond, step, consts, strong(body.carry)))


def _test(cond_fun: Callable[[Any], Any], carry: object) -> Array:
    results, tree = flatten_arrays(cond_fun(carry), "the result of cond_fun")
    if not tree.is_leaf() or results[0].type != ShapedArray((), BOOL):
        found = results[0].type if tree.is_leaf() else format_structure(tree)
        raise TypeError(
            located(
                f"cond_fun of while_loop must return a boolean scalar, not {found}. "
                "Compare with something, and reduce with any() or all()."
            )
        )
    return results[0]


def fori_loop(
    lower: ArrayLike,
    upper: ArrayLike,
    body_fun: Callable[[Array, Carry], Carry],
    init_val: Carry | complex,
    *,
    unroll: int | bool | None = None,
    checkpoint: bool = False,
    progress: bool | str = False,
) -> Carry:
    """Run `val = body_fun(i, val)` for `i` in `range(lower, upper)`, and give the last `val`.

    With bounds that are known when it is traced this is a `scan`, and otherwise a `while_loop`.
    `checkpoint` and `progress` are as for `scan`, but a `while_loop` chooses its own checkpoints.

    >>> from ferrule import lax
    >>> print(lax.fori_loop(1, 5, lambda i, product: product * i, 1))
    24
    """
    if progress and not runs_as_python():
        loop = partial(
            fori_loop, lower, upper, body_fun, init_val, unroll=unroll, checkpoint=checkpoint
        )
        return with_progress(bar_for(progress), loop)
    require_callable("fori_loop", body_fun)
    _check_options(unroll or 1, checkpoint)
    start, stop, weak = _bounds(lower, upper)
    first, last = _known(lower, start), _known(upper, stop)
    if runs_as_python() and isinstance(first, int) and isinstance(last, int):
        for index in range(first, last):
            init_val = body_fun(
                with_weak(prims.scalar(index, start.dtype), weak), _as_carry(init_val)
            )
        return _as_carry(init_val, weak=False)

    dtype, low, high = start.dtype, bounds_of(start)[0], bounds_of(stop)[1] - 1
    if np.can_cast(dtype, INDEX):  # only a counter of this dtype tells the compiler its range
        start, stop = prims.convert(start, INDEX), prims.convert(stop, INDEX)

    def step(carry: Any, count: Array) -> tuple[Any, list[Array]]:
        set_range(count, low, high)
        index = with_weak(prims.convert(count, dtype), weak)
        return body_fun(index, carry), [prims.add(count, 1)]

    body = _stage_body("fori_loop", step, init_val, [start.type], "the index of fori_loop")
    state = [*body.carry, start]
    if first is not None and last is not None:
        results, _ = body.scan(state, [], dims.maximum(last - first, 0), False, checkpoint)
    else:
        test = stage_closed(lambda end, own: [prims.lt(own[-1], end)], [stop, state], "fori_loop")
        programs, consts = share_captures([(test, [stop]), (body.program, body.captures)])
        results = while_p.run(programs[0], programs[1], consts, strong(state))
    return unflatten(body.tree, results[:-1])


def _bounds(lower: ArrayLike, upper: ArrayLike) -> tuple[Array, Array, bool]:
    """The bounds as strong scalars of one dtype, and whether both were weak."""
    bounds = as_arrays([lower, upper], lambda _: "a bound of fori_loop", "Pass an integer.")
    for bound in bounds:
        if bound.shape or bound.dtype.kind not in "iu":
            raise TypeError(
                located(
                    f"the bounds of fori_loop must be integer scalars, but one is {bound.type}. "
                    "Convert it with astype(int), or map over many with vmap."
                )
            )
    dtypes = [bound.dtype for bound in bounds if not bound.weak]
    dtype = np.result_type(*dtypes or [INDEX])
    dtype = dtype if dtype.kind in "iu" else INDEX
    start, stop = (prims.convert(adopt(bound, dtype), dtype) for bound in bounds)
    return start, stop, not dtypes


def _known(bound: ArrayLike, array: Array) -> Size | None:
    try:
        return bound if isinstance(bound, (int, Dim)) else operator.index(array)
    except ConcretizationError:
        return None


def map(
    f: Callable[[Any], Y],
    xs: object,
    *,
    batch_size: int | None = None,
    progress: bool | str = False,
) -> Y:
    """`f` of each row of `xs`, stacked. Unlike `vmap`, it takes one row or one batch at a time.

    `progress` is as for `scan`.

    >>> import numpy as np
    >>> from ferrule import lax
    >>> print(lax.map(lambda row: row @ row, np.arange(6.0).reshape(3, 2)))
    [ 1. 13. 41.]
    """
    require_callable("map", f)
    arrays, tree = flatten_arrays(xs, "xs")
    length = _common_length("map", arrays, tree, None)
    if batch_size is None:
        return scan(lambda _, x: (None, f(x)), None, tree.unflatten(arrays), progress=progress)[1]
    size = as_count("batch_size", batch_size)
    if size == 0 or length // size == 0:
        return vmap(f)(xs)
    count, left = length // size, length % size
    covered = count * size
    batches = [
        prims.reshape(prims.slice_axis(x, 0, 0, covered), (count, size, *x.shape[1:]))
        for x in arrays
    ]
    stacked = map(vmap(f), tree.unflatten(batches), progress=progress)
    ys = tree_map(lambda y: prims.reshape(y, (covered, *y.shape[2:])), stacked)
    if left == 0:
        return ys
    rest = vmap(f)(tree.unflatten(prims.slice_axis(x, 0, covered, left) for x in arrays))
    return tree_map(lambda *pieces: prims.concatenate(pieces, 0), ys, rest)


class _Body(NamedTuple):
    """`program` takes the captures, the carry and any extras; `carry` is where the loop starts."""

    program: Program
    captures: list[Array]
    carry: list[Array]
    tree: PyTreeDef

    def scan(
        self, carry: Operands, xs: Operands, length: Size, reverse: bool, checkpoint: bool
    ) -> tuple[list[Array], list[Array]]:
        loop = Loop(self.program, length, reverse, len(self.captures), len(carry), bool(checkpoint))
        return scan_p.run(loop, self.program, strong(self.captures), strong(carry), xs)


def _stage_body(
    construct: str,
    step: Callable[..., tuple[Any, Operands]],
    init: object,
    extra_types: Sequence[ShapedArray] = (),
    extra_name: str = "",
) -> _Body:
    """Stage `step(carry, *extras) -> (carry, other_outputs)`.

    A Python scalar in `init` takes the dtype that the body gives it, and the body is staged again.
    """
    whole = f"the carry of {construct}"
    carry, tree = flatten_arrays(init, whole)
    returned: list[Array] = []

    def body(*inputs: Array) -> list[Array]:
        after, others = step(tree.unflatten(inputs[: len(carry)]), *inputs[len(carry) :])
        returned[:], returned_tree = flatten_arrays(after, whole)
        if returned_tree != tree:
            raise TypeError(
                located(
                    f"{whole} starts with the structure {format_structure(tree)}, but the body "
                    f"returns {format_structure(returned_tree)}. Return the same containers."
                )
            )
        require_fixed_shapes(returned, active_trace.get())
        pairs = zip(builtins.map(_counted, returned, inputs, carry), carry, strict=True)
        return [*(conformed(adopt(x, start.dtype), start.shape) for x, start in pairs), *others]

    def describe(index: int) -> str:
        return describe_leaf(whole, tree, index) if index < len(carry) else extra_name

    while True:
        types = [*(x.type for x in carry), *extra_types]
        weak = [*(x.weak for x in carry), *[False] * len(extra_types)]
        program, captures = stage(body, types, f"the body of {construct}", weak, describe)
        settled = list(builtins.map(_settle, carry, returned))
        if all(new is old for new, old in zip(settled, carry, strict=True)):
            break
        carry = settled

    for index, (start, end) in enumerate(zip(carry, program.output_types, strict=False)):
        if start.type != end:
            fix = "convert with astype()" if start.shape == end.shape else "keep its shape"
            raise TypeError(
                located(
                    f"{describe(index)} starts as {start.type}, but the body returns {end}. A "
                    f"carry keeps its type: start it as {end}, or {fix} in the body."
                )
            )
    return _Body(program, captures, carry, tree)


def _counted(after: Array, before: Array, start: Array) -> Array:
    """`after`, with no check for overflow if it is a count of the steps that starts small.

    That would take years to overflow, and the compiler knows a bare counter's range.
    """
    if not (after.weak and before.weak and start.type == after.type == ShapedArray((), INDEX)):
        return after
    total, equation = origin_of(after)
    if equation is None or equation.primitive not in (prims.add, prims.sub):
        return after
    first, second = operands_of(total, equation)
    if equation.primitive is prims.add and isinstance(first, HostArray):
        first, second = second, first
    is_carry = isinstance(first, StagedTracer) and first.variable is first.owner.atom(before)
    stride, begin = (max(abs(end) for end in range_of(x)) for x in (second, start))
    is_slow = stride <= 256 and begin < 2**62
    return with_weak(total, True) if is_carry and is_slow else after


def _settle(start: Array, end: Array) -> Array:
    """`start`, or if it is weak and the body makes it stronger or wider, what it becomes."""
    if not start.weak or not can_adopt(start.dtype, end.dtype):
        return start
    if end.weak and can_adopt(end.dtype, start.dtype):
        return start
    return with_weak(converted(start, end.dtype), end.weak)
