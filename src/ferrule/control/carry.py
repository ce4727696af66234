"""Staging the body of a loop, whose carry must keep its structure, shapes and dtypes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ferrule import primitives as prims
from ferrule.arguments import describe_leaf, flatten_arrays
from ferrule.core.array import Array, HostArray, with_weak
from ferrule.core.program import Program
from ferrule.core.source import located
from ferrule.core.types import INDEX, ShapedArray
from ferrule.primitives.size_checks import conformed
from ferrule.transforms.origins import operands_of, origin_of, range_of
from ferrule.transforms.stage import StagedTracer, stage
from ferrule.transforms.weak import adopt, can_adopt, converted
from ferrule.tree_util import PyTreeDef, format_structure


class Body(NamedTuple):
    """`program` takes the captures, the carry and any extras; `carry` is where the loop starts."""

    program: Program
    captures: list[Array]
    carry: list[Array]
    tree: PyTreeDef


def stage_body(
    construct: str,
    step: Callable[..., tuple[Any, Sequence[Array]]],
    init: Any,
    extra_types: Sequence[ShapedArray] = (),
    extra_name: str = "",
) -> Body:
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
        pairs = zip(map(_counted, returned, inputs, carry), carry, strict=True)
        return [*(conformed(adopt(x, start.dtype), start.shape) for x, start in pairs), *others]

    def describe(index: int) -> str:
        return describe_leaf(whole, tree, index) if index < len(carry) else extra_name

    while True:
        types = [*(x.type for x in carry), *extra_types]
        weak = [*(x.weak for x in carry), *[False] * len(extra_types)]
        program, captures = stage(body, types, f"the body of {construct}", weak, describe)
        settled = list(map(_settle, carry, returned))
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
    return Body(program, captures, carry, tree)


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
    is_slow = max(map(abs, range_of(second))) <= 256 and max(map(abs, range_of(start))) < 2**62
    return with_weak(total, True) if is_carry and is_slow else after


def _settle(start: Array, end: Array) -> Array:
    """`start`, or if it is weak and the body makes it stronger or wider, what it becomes."""
    if not start.weak or not can_adopt(start.dtype, end.dtype):
        return start
    if end.weak and can_adopt(end.dtype, start.dtype):
        return start
    return with_weak(converted(start, end.dtype), end.weak)
