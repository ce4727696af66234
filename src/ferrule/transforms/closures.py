"""A recorded function as a tree, so that what it closes over can pass through a custom rule."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ferrule.core.array import Array
from ferrule.core.evaluate import replay
from ferrule.core.program import Program
from ferrule.tree_util import Partial, PyTreeDef, tree_leaves


def as_closure(program: Program, captures: Sequence[Array], out_tree: PyTreeDef) -> Partial:
    """`program` as a function of trees. The leaves of that function are the `captures`."""

    def call(captures: Sequence[Array], *args: Any) -> Any:
        return out_tree.unflatten(replay(program, [*captures, *tree_leaves(args)]))

    return Partial(call, captures)
