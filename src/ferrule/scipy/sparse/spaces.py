"""Inner products and norms of vectors that are trees of arrays, and may be split over MPI ranks."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, NamedTuple

from ferrule import lax
from ferrule import numpy as xp
from ferrule.core.array import Array
from ferrule.tree_util import tree_leaves

if TYPE_CHECKING:
    from mpi4py import MPI


def _widened(x: Array) -> Array:
    """A sum of squares soon leaves the range of float16, for which MPI has no datatype either."""
    return x.astype(xp.promote_types(x.dtype, "float32"))


class Space(NamedTuple):
    """With a `comm`, each rank holds a part of every vector, and all get the same numbers."""

    comm: MPI.Comm | None = None

    def reduced(self, x: Array, operator: str = "SUM") -> Array:
        """The ranks' `x`, combined."""
        if self.comm is None:
            return x
        from ferrule import mpi  # which needs an extra
        from ferrule.mpi.library import MPI

        wide = _widened(x) if x.dtype.kind == "f" else x
        return mpi.allreduce(wide, getattr(MPI, operator), comm=self.comm).astype(x.dtype)

    def dots(self, *pairs: tuple[object, object]) -> list[Array]:
        """The inner product of each pair, all in one message."""
        own = [
            functools.reduce(xp.add, map(xp.vdot, map(_widened, tree_leaves(x)), tree_leaves(y)))
            for x, y in pairs
        ]
        return own if self.comm is None else list(self.reduced(xp.stack(own)))

    def dot(self, x: object, y: object) -> Array:
        return self.dots((x, y))[0]

    def length(self, x: object) -> Array:
        return xp.sqrt(self.dot(x, x).real)

    def largest(self, x: object) -> Array:
        """The greatest magnitude of an element. It only sets scales, and so has no derivative."""
        sizes = (xp.max(abs(leaf), initial=0) for leaf in tree_leaves(x))
        own = lax.stop_gradient(functools.reduce(xp.maximum, sizes))
        return lax.stop_gradient(self.reduced(own, "MAX"))
