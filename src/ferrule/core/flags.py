"""Lists of booleans that mark some of a program's inputs or outputs, as every pass needs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

from ferrule.core.types import is_inexact

T = TypeVar("T")
Flags: TypeAlias = Sequence[bool]


def marked(items: Iterable[T], flags: Flags) -> list[T]:
    return [item for item, flag in zip(items, flags, strict=True) if flag]


def unmarked(items: Iterable[T], flags: Flags) -> list[T]:
    return [item for item, flag in zip(items, flags, strict=True) if not flag]


def merge(flags: Flags, where_marked: Iterable[T], elsewhere: Iterable[T]) -> list[T]:
    """The inverse of `marked` and `unmarked`."""
    first, second = iter(where_marked), iter(elsewhere)
    return [next(first if flag else second) for flag in flags]


def spread(items: Iterable[T], flags: Flags) -> list[T | None]:
    """`items` in the marked places, and None in the others."""
    remaining = iter(items)
    return [next(remaining) if flag else None for flag in flags]


def present(items: Iterable[Any]) -> list[bool]:
    """Marks what is not None."""
    return [item is not None for item in items]


def inexact(arrays: Iterable[Any]) -> list[bool]:
    """Marks the arrays or types that have derivatives."""
    return [is_inexact(x.dtype) for x in arrays]


def halve(items: Sequence[T]) -> tuple[list[T], list[T]]:
    """Such as primals and then as many tangents."""
    return list(items[: len(items) // 2]), list(items[len(items) // 2 :])


def without_none(items: Iterable[T | None]) -> list[T]:
    return [item for item in items if item is not None]


def either(*lists: Flags) -> list[bool]:
    return [any(flags) for flags in zip(*lists, strict=True)]


def fixpoint(step: Callable[[list[bool]], Flags], start: Flags) -> list[bool]:
    """The fewest marks that include `start` and to which `step` adds none.

    Every loop rule asks this of the carry: what has a tangent, is batched, unknown or needed.
    """
    flags = list(start)
    while (grown := either(flags, step(flags))) != flags:
        flags = grown
    return flags
