"""`jit(f, shapes=...)`: which axes of which arguments may change without a new compilation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from ferrule.core.dims import Shape, Size, symbol
from ferrule.core.errors import ShapeError
from ferrule.core.source import located
from ferrule.transforms.arguments import FlatFunction, broadcast_prefix
from ferrule.tree_util import tree_map

Sizes: TypeAlias = tuple[tuple[str, int], ...]
_AS_GIVEN = "_"


class Pattern:
    """The axes of one array: each a name, a number, or `_` for a size that is compiled in."""

    def __init__(self, text: Any) -> None:
        entries = text.split(",") if isinstance(text, str) else [None]
        self.text, self.axes = text, [entry and entry.strip() for entry in entries]
        if self.axes[-1] == "":
            self.axes.pop()
        if not all(a and a.isascii() and (a.isidentifier() or a.isdigit()) for a in self.axes):
            raise ValueError(
                located(
                    f"{text!r} in shapes= is not a shape. Write a name, a number or _ for each "
                    'axis, such as "n, 3", or None for an argument whose shape is fixed.'
                )
            )


def parse_shapes(shapes: Any) -> tuple[Any, ...]:
    """A tree of patterns for each positional argument."""
    return tuple(tree_map(Pattern, list(shapes) if isinstance(shapes, (tuple, list)) else [shapes]))


def match_shapes(
    patterns: Sequence[Any], flat: FlatFunction, shapes: Sequence[Shape]
) -> tuple[list[Shape], Sizes]:
    """The symbolic shape of each leaf of a call, and the sizes that the names stand for."""
    call: Any = flat.in_tree.unflatten(range(len(shapes)))
    args = call[0]
    try:
        by_leaf = broadcast_prefix(tuple(patterns), args)
    except ValueError:
        raise TypeError(
            located(
                f"shapes= has {len(patterns)} entries, which do not fit the {len(args)} positional "
                f"arguments of {flat.name}(). Give one for each: None, a shape, or a tree of them."
            )
        ) from None
    sizes: dict[str, Size] = {}
    symbolic = list(shapes)
    for number, (pattern, shape) in enumerate(zip(by_leaf, shapes, strict=False)):
        if pattern is None:
            continue
        pairs = list(zip(pattern.axes, shape, strict=False))
        wanted = tuple(
            size
            if axis == _AS_GIVEN
            else int(axis)
            if axis.isdigit()
            else sizes.setdefault(axis, size)
            for axis, size in pairs
        )
        if len(pattern.axes) != len(shape) or wanted != shape:
            known = "".join(f", {name} = {size}" for name, size in sizes.items())
            raise ShapeError(
                located(
                    f"{flat.describe_input(number)} has shape {shape}, but shapes= says "
                    f"({pattern.text}){known}. Pass an array that fits, or change shapes=."
                )
            )
        symbolic[number] = tuple(symbol(axis) if axis in sizes else size for axis, size in pairs)
    return symbolic, tuple(sizes.items())  # type: ignore[arg-type]
