"""`jit(f, shapes=...)`: which axes of which arguments may change without a new compilation."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from ferrule.arguments import FlatFunction, broadcast_prefix
from ferrule.core.dims import Shape, Size, name_of, substitute
from ferrule.core.errors import ShapeError
from ferrule.core.size_text import names_in, parse_size, split_sizes
from ferrule.core.source import located
from ferrule.transforms.sized import Sizes
from ferrule.tree_util import tree_map

_AS_GIVEN, _ANY_AXES = "_", "..."


def _axis(text: str) -> Size | str:
    if text in (_AS_GIVEN, _ANY_AXES):
        return text
    if not text.isascii() or _AS_GIVEN in names_in(text):
        raise ValueError(text)
    return parse_size(text)


class Pattern:
    """The axes of one array: each a name, a number, or arithmetic on those.

    `_` stands for one axis whose size is compiled in, and `...` for any number of them.
    """

    def __init__(self, text: Any) -> None:
        self.text = text
        try:
            if not isinstance(text, str) or text.count(_ANY_AXES) > 1:
                raise ValueError(text)
            listed = re.sub(r"^\(([^()]*)\)$", r"\1", text.strip())
            self._axes = list(map(_axis, split_sizes(listed)))
        except ValueError:
            raise ValueError(
                located(
                    f"{text!r:.60} in shapes= is not a shape. Write a name, a number or _ for each "
                    'axis, such as "n, 3", or None for an argument whose shape is fixed.'
                )
            ) from None

    def sizes_by_axis(self, rank: int) -> dict[int, Size] | None:
        """What the pattern says of an array of `rank` axes; None if it has another number."""
        axes = list(self._axes)
        if _ANY_AXES in axes:
            place = axes.index(_ANY_AXES)
            axes[place : place + 1] = [_AS_GIVEN] * (rank - len(axes) + 1)
        if len(axes) != rank:
            return None
        return {axis: size for axis, size in enumerate(axes) if not isinstance(size, str)}

    @property
    def names(self) -> set[str]:
        return set(names_in(self.text)) - {_AS_GIVEN}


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
    described = {number: pattern for number, pattern in enumerate(by_leaf) if pattern is not None}
    sizes: dict[str, Size] = {}
    wanted: dict[int, dict[int, Size]] = {}

    def misfit(number: int) -> ShapeError:
        known = "".join(f", {name} = {size}" for name, size in sizes.items())
        return ShapeError(
            located(
                f"{flat.describe_input(number)} has shape {shapes[number]}, but shapes= says "
                f"({described[number].text}){known}. Pass an array that fits, or change shapes=."
            )
        )

    for number, pattern in described.items():
        if (by_axis := pattern.sizes_by_axis(len(shapes[number]))) is None:
            raise misfit(number)
        wanted[number] = by_axis
        for axis, size in by_axis.items():
            if name := name_of(size):
                sizes.setdefault(name, shapes[number][axis])
    symbolic = list(shapes)
    for number, by_axis in wanted.items():
        if unknown := described[number].names - sizes.keys():
            raise ValueError(
                located(
                    f"nothing in shapes= gives {min(unknown)}, which {described[number].text!r} "
                    "uses. Make each name the whole size of some axis."
                )
            )
        if any(substitute(size, sizes) != shapes[number][axis] for axis, size in by_axis.items()):
            raise misfit(number)
        symbolic[number] = tuple(by_axis.get(axis, n) for axis, n in enumerate(shapes[number]))
    return symbolic, tuple(sizes.items())
