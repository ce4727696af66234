"""Looking at a function without running it: the shapes that it returns, or its whole program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ferrule.arguments import (
    FlatFunction,
    P,
    R,
    argument_positions,
    as_arrays,
    function_name,
    require_callable,
    transformed,
)
from ferrule.core.array import Array
from ferrule.core.program import Program
from ferrule.core.source import named_scope
from ferrule.core.trace import Tracer, escaped
from ferrule.core.types import ShapedArray
from ferrule.transforms.stage import stage


class ShapeDtypeStruct(ShapedArray):
    """Stands for an array where only its shape and dtype matter."""

    __slots__ = ()


def abstract_inputs(flat: FlatFunction) -> tuple[list[ShapedArray], list[bool]]:
    """The type of each leaf of a call, which may be anything with a shape and a dtype; if weak."""

    def stand_in(index: int, leaf: Any) -> tuple[ShapedArray, bool]:
        described = hasattr(leaf, "shape") and isinstance(getattr(leaf, "dtype", None), np.dtype)
        if described and not isinstance(leaf, Array):
            return ShapedArray(leaf.shape, leaf.dtype), False
        (array,) = as_arrays([leaf], lambda _: flat.describe_input(index), "Close over it.")
        return array.type, array.weak

    pairs = [stand_in(index, leaf) for index, leaf in enumerate(flat.leaves)]
    return [type for type, _ in pairs], [weak for _, weak in pairs]


def _program_and_shapes(flat: FlatFunction, transformation: str) -> tuple[Program, Any]:
    types, weak = abstract_inputs(flat)
    name = f"{transformation}({flat.name})"
    program, captures = stage(flat, types, name, weak, flat.describe_input)
    for capture in captures:
        if isinstance(capture, Tracer) and capture.owner.ended:
            raise escaped(capture)
    shapes = (ShapeDtypeStruct(type.shape, type.dtype) for type in program.output_types)
    return program, flat.out_tree.unflatten(shapes)


def eval_shape(fun: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    """What `fun` would return, with a `ShapeDtypeStruct` for each array. Nothing is computed.

    >>> import numpy as np, ferrule
    >>> ferrule.eval_shape(lambda a: a.T @ a, np.ones((100, 3))).shape
    (3, 3)
    """
    require_callable("eval_shape", fun)
    return _program_and_shapes(FlatFunction(fun, args, kwargs), "eval_shape")[1]


def make_program(
    fun: Callable[..., Any], static_argnums: int | Sequence[int] = (), return_shape: bool = False
) -> Callable[..., Any]:
    """A function that gives the `Program` of `fun`; with `return_shape`, `eval_shape` as well.

    The program takes the leaves of the arguments, after any traced values that `fun` closes over.

    >>> import ferrule
    >>> ferrule.make_program(lambda x: x * x)(1.0).equations[0].primitive
    mul
    """

    @transformed("make_program", fun)
    def record(*args: object, **kwargs: object) -> Any:
        static = argument_positions("static_argnums", static_argnums, len(args))
        both = _program_and_shapes(FlatFunction(fun, args, kwargs, static), "make_program")
        return both if return_shape else both[0]

    return record


def named_call(fun: Callable[P, R], *, name: str | None = None) -> Callable[P, R]:
    """`fun`, run inside a `named_scope` of its own name or of `name`."""

    @transformed("named_call", fun)
    def labelled(*args: Any, **keywords: Any) -> Any:
        with named_scope(function_name(fun) if name is None else name):
            return fun(*args, **keywords)

    return labelled
