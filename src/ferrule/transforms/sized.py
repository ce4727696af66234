"""A program of symbolic sizes, called outside any `jit`, where the sizes are known.

A call's rules transform the symbolic program, and a back end compiles that. Both are cached on it,
so `grad` and `vmap` of a function with `shapes=` do their work once for all sizes.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from ferrule.core.caching import cached_property
from ferrule.core.evaluate import specialize
from ferrule.core.program import Program
from ferrule.core.types import ShapedArray
from ferrule.transforms.dead_code import dce

T = TypeVar("T")
Sizes: TypeAlias = tuple[tuple[str, Any], ...]

# With `shapes=`, a function may meet any number of sizes.
MOST_REMEMBERED_SIZES = 256


class _SizedProgram(Program):
    """`general` with its names replaced by `sizes`. The equations are made only if read."""

    def __init__(self, general: Program, sizes: Sizes) -> None:
        self.general, self.sizes = general, sizes
        self.derived = {}
        self.effects, self.depth = general.effects, general.depth

    @cached_property
    def _written_out(self) -> Program:
        return for_sizes(self.general, self.sizes)

    def __getattr__(self, name: str) -> Any:
        if name not in ("inputs", "equations", "outputs"):
            raise AttributeError(name)
        return getattr(self._written_out, name)

    @property
    def input_types(self) -> list[ShapedArray]:
        return list(_types_for(tuple(self.general.input_types), self.sizes))

    @property
    def output_types(self) -> list[ShapedArray]:
        return list(_types_for(tuple(self.general.output_types), self.sizes))


@functools.lru_cache(maxsize=4 * MOST_REMEMBERED_SIZES)
def _types_for(types: tuple[ShapedArray, ...], sizes: Sizes) -> tuple[ShapedArray, ...]:
    return specialize(types, dict(sizes))


def sized(program: Program, sizes: Sizes) -> Program:
    """As `for_sizes`, in a form that `for_every_size` sees through."""
    return _SizedProgram(program, sizes) if sizes else program


def for_sizes(program: Program, sizes: Sizes) -> Program:
    """`program` with its names replaced. What is never used makes no demands of the sizes."""
    return specialize(dce(program)[0], dict(sizes)) if sizes else program


def for_every_size(derive: Callable[[Program, Sizes], T], program: Program) -> T:
    """`derive` of the symbolic program behind `program` and its sizes; or else of itself."""
    if isinstance(program, _SizedProgram):
        # A user's rule may need integers: Python refuses a symbolic size with a TypeError.
        with contextlib.suppress(TypeError):
            return derive(program.general, program.sizes)
    return derive(program, ())
