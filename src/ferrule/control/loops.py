"""`scan`, `while_loop`, `fori_loop` and `map`: loops traced once, however long they run."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from ferrule import primitives as prims
from ferrule.arguments import (
    as_arrays,
    as_count,
    describe_leaf,
    flatten_arrays,
    require_callable,
    unflatten,
)
from ferrule.control.carry import Body, stage_body
from ferrule.control.eager import runs_as_python
from ferrule.control.loop_rules import Loop
from ferrule.control.scan import scan_p
from ferrule.control.while_loop import while_p
from ferrule.core import dims
from ferrule.core.array import Array, ArrayLike, strong, with_weak
from ferrule.core.dims import Dim, Size
from ferrule.core.errors import ConcretizationError, ShapeError
from ferrule.core.source import located
from ferrule.core.types import BOOL, INDEX, ShapedArray
from ferrule.transforms.origins import range_of, set_range
from ferrule.transforms.stage import share_captures, stage, stage_closed
from ferrule.transforms.vmap import vmap
from ferrule.transforms.weak import adopt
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
) -> tuple[Carry, Y]:
    """Run `carry, y = f(carry, x)` for each row `x` of `xs`; give the last carry and every `y`.

    With `reverse` the rows are visited last to first, and each `y` still lies beside its `x`.
    `length` is needed if there are no `xs`. `unroll` changes nothing: the compiler decides that.
    With `checkpoint`, reverse mode keeps a few carries, and runs the steps between them again.
    """
    require_callable("scan", f)
    _check_options(unroll, checkpoint)
    arrays, x_tree = flatten_arrays(xs, "xs")
    steps = _common_length("scan", arrays, x_tree, length)
    y_trees = []

    def step(carry: Any, *row: Array) -> tuple[Any, list[Array]]:
        returned = f(carry, x_tree.unflatten(row))
        if not isinstance(returned, (tuple, list)) or len(returned) != 2:
            raise TypeError(
                located("the body of scan must return a pair. Return (carry, y), or (carry, None).")
            )
        ys, y_tree = flatten_arrays(returned[1], "the y that the body of scan returns")
        y_trees.append(y_tree)
        return returned[0], ys

    if runs_as_python() and steps != 0:
        final, ys = _scan_in_python(step, init, arrays, int(steps), reverse)
        return final, unflatten(y_trees[-1], ys)
    rows = [ShapedArray(x.shape[1:], x.dtype) for x in arrays]
    body = stage_body("scan", step, init, rows, "a row of the xs of scan")
    carry, ys = _bind_scan(body, body.carry, arrays, steps, bool(reverse), checkpoint)
    return unflatten(body.tree, carry), unflatten(y_trees[-1], ys)


def _bind_scan(
    body: Body,
    carry: Sequence[Array],
    xs: Sequence[Array],
    length: Size,
    reverse: bool,
    checkpoint: bool,
) -> tuple[list[Array], list[Array]]:
    loop = Loop(body.program, length, reverse, len(body.captures), len(carry), bool(checkpoint))
    return scan_p.run(loop, body.program, strong(body.captures), strong(carry), xs)


def _check_options(unroll: int, checkpoint: bool) -> None:
    if not isinstance(checkpoint, (bool, np.bool_)):
        raise TypeError(located(f"checkpoint must be True or False, not {checkpoint!r}."))
    if not isinstance(unroll, (int, np.integer)) or unroll < 0:
        raise ValueError(located(f"unroll must be a boolean or a number of steps, not {unroll!r}."))


def _common_length(
    construct: str, xs: Sequence[Array], tree: PyTreeDef, length: Size | None
) -> Size:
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
    step: Callable[..., Any], carry: Any, xs: Sequence[Array], length: int, reverse: bool
) -> tuple[Any, list[Array]]:
    rows: list[Any] = [None] * length
    for index in reversed(range(length)) if reverse else range(length):
        row = [prims.reshape(prims.slice_axis(x, 0, index, 1), x.shape[1:]) for x in xs]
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
) -> Carry:
    """Run `val = body_fun(val)` while `cond_fun(val)`, and give the last `val`.

    Reverse mode needs no bound on the steps: it keeps a few carries, and runs steps again.
    """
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
    cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: Any
) -> Any:
    body = stage_body("while_loop", lambda carry: (body_fun(carry), ()), init_val)
    test = stage(
        lambda *carry: [_test(cond_fun, body.tree.unflatten(carry))],
        [x.type for x in body.carry],
        "the test of while_loop",
        [x.weak for x in body.carry],
        lambda index: describe_leaf("the carry of while_loop", body.tree, index),
    )
    (cond, step), consts = share_captures([test, (body.program, body.captures)])
    return body.tree.unflatten(while_p.run(cond, step, consts, strong(body.carry)))


def _test(cond_fun: Callable[[Any], Any], carry: Any) -> Array:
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
) -> Carry:
    """Run `val = body_fun(i, val)` for `i` in `range(lower, upper)`, and give the last `val`.

    With bounds that are known when it is traced this is a `scan`, and otherwise a `while_loop`.
    `checkpoint` is as for `scan`; a `while_loop` is always checkpointed.
    """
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

    def step(carry: Any, index: Array) -> tuple[Any, list[Array]]:
        set_range(index, range_of(start)[0], range_of(stop)[1] - 1)
        return body_fun(with_weak(index, weak), carry), [prims.add(index, 1)]

    body = stage_body("fori_loop", step, init_val, [start.type], "the index of fori_loop")
    state = [*body.carry, start]
    if first is not None and last is not None:
        results, _ = _bind_scan(body, state, [], dims.maximum(last - first, 0), False, checkpoint)
    else:
        types = [x.type for x in (stop, *state)]
        test = stage_closed(lambda end, *carry: [prims.lt(carry[-1], end)], types, "fori_loop")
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


def map(f: Callable[[Any], Y], xs: object, *, batch_size: int | None = None) -> Y:
    """`f` of each row of `xs`, stacked. Unlike `vmap`, it takes one row or one batch at a time."""
    require_callable("map", f)
    arrays, tree = flatten_arrays(xs, "xs")
    length = _common_length("map", arrays, tree, None)
    if batch_size is None:
        return scan(lambda _, x: (None, f(x)), None, tree.unflatten(arrays))[1]
    size = as_count("batch_size", batch_size)
    if size == 0 or length // size == 0:
        return vmap(f)(xs)
    count, left = length // size, length % size
    covered = count * size
    batches = [
        prims.reshape(prims.slice_axis(x, 0, 0, covered), (count, size, *x.shape[1:]))
        for x in arrays
    ]
    stacked = map(vmap(f), tree.unflatten(batches))
    ys = tree_map(lambda y: prims.reshape(y, (covered, *y.shape[2:])), stacked)
    if left == 0:
        return ys
    rest = vmap(f)(tree.unflatten(prims.slice_axis(x, 0, covered, left) for x in arrays))
    return tree_map(lambda *pieces: prims.concatenate(pieces, 0), ys, rest)
