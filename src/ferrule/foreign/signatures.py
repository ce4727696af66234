"""Gufunc signatures such as "(m,n),(n)->(m)", and the lists of dtypes that go with them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ferrule.core.dims import Dim, Shape, Size, name_of, substitute
from ferrule.core.errors import ShapeError
from ferrule.core.size_text import names_in, parse_size, split_sizes
from ferrule.core.source import located
from ferrule.core.types import as_dtype
from ferrule.numpy.promotion import common_shape

Sizes: TypeAlias = Mapping[str, Size]


class Signature:
    """The core shapes of a kernel's operands, results and scratch arrays, in named sizes.

    `names` are in order of first appearance. Those that no operand gives are `keywords`.
    """

    def __init__(self, text: str, scratch: str = "") -> None:
        if not isinstance(text, str) or text.count("->") != 1:
            raise ValueError(
                located(f'{text!r:.60} is not a signature. Write one such as "(m,n),(n)->(m)".')
            )
        self.text = text
        self.operands, self.results = map(_parse_shapes, text.split("->"))
        self.scratch = _parse_shapes(scratch)
        self.names = tuple(names_in(f"{text} {scratch}"))
        given = {name_of(size) for shape in self.operands for size in shape}
        self.keywords = tuple(name for name in self.names if name not in given)

    def match(
        self, kernel: str, shapes: Sequence[Shape], params: Mapping[str, Any]
    ) -> tuple[Shape, Sizes]:
        """The shape of the batch and the value of each name; raises if `shapes` do not fit."""

        def misfit(reason: str) -> ShapeError:
            return ShapeError(
                located(
                    f"{kernel} has the signature {self.text}, which operands of shapes "
                    f"{', '.join(map(str, shapes))} do not fit: {reason}."
                )
            )

        if len(shapes) != len(self.operands):
            raise TypeError(
                located(
                    f"{kernel} has the signature {self.text}, so it takes {len(self.operands)} "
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
            if found != (expected := sized(core, sizes)):
                raise misfit(f"operand {position} must end in {expected}, not {found}")
        for core in self.results + self.scratch:
            if any(isinstance(size, int) and size < 0 for size in sized(core, sizes)):
                raise misfit(f"{core} would be {sized(core, sizes)}")
        try:
            return common_shape(*leading), sizes
        except ShapeError:
            raise misfit("their leading axes do not broadcast together") from None

    def _keyword(self, kernel: str, name: str, params: Mapping[str, Any]) -> Size:
        size = params.get(name)
        if isinstance(size, (int, np.integer)) and not isinstance(size, bool) and size >= 0:
            return int(size)
        if isinstance(size, Dim):
            return size
        found = f"is {size!r:.40}" if name in params else "is missing"
        raise TypeError(
            located(
                f"no operand of {kernel} gives the size {name} in {self.text}, and the keyword "
                f"{name} {found}. Pass {name}= as a Python integer, from 0 up."
            )
        )


def sized(core: Shape, sizes: Sizes) -> Shape:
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


class Dtypes(NamedTuple):
    """One dtype for each operand and each result."""

    operands: tuple[np.dtype[Any], ...]
    results: tuple[np.dtype[Any], ...]


def names_each_dtype(dtype: Any) -> bool:
    return isinstance(dtype, str) and "->" in dtype


def parse_dtypes(dtype: Any, signature: Signature | None) -> Dtypes:
    """From text such as "int32,float64->float64" or, given a signature, one dtype for all."""
    if not names_each_dtype(dtype):
        assert signature is not None
        one = (parse_dtype(dtype),)
        return Dtypes(one * len(signature.operands), one * len(signature.results))
    operands, results = (
        tuple(parse_dtype(name.strip()) for name in side.split(",")) if side.strip() else ()
        for side in dtype.split("->", 1)
    )
    if signature is not None and (
        len(operands) != len(signature.operands) or len(results) != len(signature.results)
    ):
        raise ValueError(
            located(
                f"dtype={dtype!r} does not fit the signature {signature.text}. "
                "Give one dtype for each operand and each result."
            )
        )
    return Dtypes(operands, results)


def parse_dtype(dtype: Any) -> np.dtype[Any]:
    try:
        parsed = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        parsed = None
    if parsed is None or parsed.names:
        raise TypeError(
            located(
                f'{dtype!r:.60} is not a dtype. Write one such as "float64", or one for each '
                'operand and result, as in "int32,float64->float64".'
            )
        )
    return as_dtype(parsed)
