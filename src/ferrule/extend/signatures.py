"""Gufunc signatures such as "(m,n),(n)->(m)"."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ferrule.core.dims import Dim, Shape, Size, name_of, substitute
from ferrule.core.errors import ShapeError
from ferrule.core.size_text import names_in, parse_size, split_sizes
from ferrule.core.source import located
from ferrule.numpy.promotion import common_shape


class Match(NamedTuple):
    """What a call makes of a signature. `results` and `scratch` are the shapes of one item."""

    batch: Shape
    sizes: dict[str, Size]
    results: list[Shape]
    scratch: list[Shape]


class Signature:
    """The core shapes of a kernel's operands, results and scratch arrays, in named sizes.

    `names` are in order of first appearance. Those that no operand gives are `keywords`.
    """

    def __init__(self, text: str, scratch: str = "") -> None:
        if not isinstance(text, str) or text.count("->") != 1:
            raise ValueError(
                located(f'{text!r:.60} is not a signature. Write one such as "(m,n),(n)->(m)".')
            )
        self._text = text
        self.operands, self.results = map(_parse_shapes, text.split("->"))
        self.scratch = _parse_shapes(scratch)
        self.names = tuple(names_in(f"{text} {scratch}"))
        given = {name_of(size) for shape in self.operands for size in shape}
        self.keywords = tuple(name for name in self.names if name not in given)

    def __str__(self) -> str:
        return self._text

    def match(self, kernel: str, shapes: Sequence[Shape], params: Mapping[str, object]) -> Match:
        """The `batch`, `sizes`, `results` and `scratch` of a call; raises if it does not fit."""

        def misfit(reason: str) -> ShapeError:
            return ShapeError(
                located(
                    f"{kernel} has the signature {self}, which operands of shapes "
                    f"{', '.join(map(str, shapes))} do not fit: {reason}."
                )
            )

        if len(shapes) != len(self.operands):
            raise TypeError(
                located(
                    f"{kernel} has the signature {self}, so it takes {len(self.operands)} "
                    f"operands, but was given {len(shapes)}. Pass anything else by keyword."
                )
            )
        sizes = {name: self._keyword(kernel, name, params) for name in self.keywords}
        leading, cores = [], []
        for position, (shape, core) in enumerate(zip(shapes, self.operands, strict=True)):
            if (rank := len(shape) - len(core)) < 0:
                raise misfit(f"operand {position} needs the axes {core}")
            leading.append(shape[:rank])
            cores.append(shape[rank:])
            for size, declared in zip(shape[rank:], core, strict=True):
                if (name := name_of(declared)) is not None:
                    sizes.setdefault(name, size)
        for position, (found, core) in enumerate(zip(cores, self.operands, strict=True)):
            if found != (expected := _sized(core, sizes)):
                raise misfit(f"operand {position} must end in {expected}, not {found}")
        own = [_sized(core, sizes) for core in self.results + self.scratch]
        for core, shape in zip(self.results + self.scratch, own, strict=True):
            if any(isinstance(size, int) and size < 0 for size in shape):
                raise misfit(f"{core} would be {shape}")
        try:
            batch = common_shape(*leading)
        except ShapeError:
            raise misfit("their leading axes do not broadcast together") from None
        count = len(self.results)
        return Match(batch, {name: sizes[name] for name in self.names}, own[:count], own[count:])

    @staticmethod
    def evaluate(size: Size, sizes: Mapping[str, Size]) -> Size:
        """One size of a core shape, in a call whose named sizes are `sizes`."""
        return substitute(size, sizes)

    def _keyword(self, kernel: str, name: str, params: Mapping[str, object]) -> Size:
        size = params.get(name)
        if isinstance(size, (int, np.integer)) and not isinstance(size, bool) and size >= 0:
            return int(size)
        if isinstance(size, Dim):
            return size
        found = f"is {size!r:.40}" if name in params else "is missing"
        raise TypeError(
            located(
                f"no operand of {kernel} gives the size {name} in {self}, and the keyword "
                f"{name} {found}. Pass {name}= as a Python integer, from 0 up."
            )
        )


def _sized(core: Shape, sizes: Mapping[str, Size]) -> Shape:
    """A core shape with its names replaced by their values."""
    return tuple(substitute(size, sizes) for size in core)


def _parse_shapes(text: str) -> tuple[Shape, ...]:
    try:
        return tuple(tuple(map(parse_size, split_sizes(group))) for group in _groups(text.strip()))
    except (AttributeError, ValueError):
        raise ValueError(
            located(
                f'{text!r:.60} is not a list of core shapes, such as "(m,n),(),(n//2+1)", '
                "with names, integers, + - * // %, min and max."
            )
        ) from None


def _groups(text: str) -> list[str]:
    """What is inside each of the outermost parentheses, which commas must separate."""
    groups, outline, depth, start = [], "", 0, 0
    for position, character in enumerate(text):
        depth -= character == ")"
        if depth <= 0:
            outline += character.strip()
            if character == ")":
                groups.append(text[start + 1 : position])
            start = position
        depth += character == "("
    if outline != ",".join(["()"] * len(groups)):
        raise ValueError(text)
    return groups
