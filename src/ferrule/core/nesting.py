"""How deeply things may nest: each level takes C stack, and running out of that is a crash."""

from __future__ import annotations

import sys
import threading

from ferrule.core.source import located
from ferrule.system.threads import guard_this_thread, stack_bytes

MOST_LEVELS = 500
MOST_TREE_LEVELS = 1000  # optree's own limit
# Up to this depth, no thread's stack is looked at.
SHALLOW = 8
# About twice what a level, and LLVM beneath them all, were seen to take on CPython 3.11.
_LEVEL_BYTES, _TREE_LEVEL_BYTES, _RESERVED_BYTES = 8 * 1024, 1024 + 512, 96 * 1024
_ADVICE = (
    "A function that calls itself is traced without end if a traced value decides when it stops: "
    "use lax.while_loop, or lax.scan for a long chain."
)


class _Stack(threading.local):
    """Set up for each thread when it first reads an attribute."""

    def __init__(self) -> None:
        self.exit_guard = guard_this_thread()
        room = stack_bytes() - _RESERVED_BYTES
        self.levels = min(MOST_LEVELS, max(SHALLOW, room // _LEVEL_BYTES))
        self.tree_levels = min(MOST_TREE_LEVELS, max(SHALLOW, room // _TREE_LEVEL_BYTES))


this_thread = _Stack()


def require_depth(depth: int) -> None:
    """For transformations, loops, branches and calls, one inside another."""
    if depth > SHALLOW and depth > this_thread.levels:
        what = "transformations, loops and branches"
        raise too_deep(what, this_thread.levels, MOST_LEVELS, _ADVICE)


def too_deep(what: str, limit: int, usual_limit: int, advice: str) -> RecursionError:
    if limit < usual_limit:
        advice += " This thread's stack is small: see threading.stack_size, or ulimit -s."
    return RecursionError(located(f"{what} are nested more than {limit} deep. {advice}"))


def explain_recursion(error: object) -> None:
    """Python's own limit usually comes first. Its error gets the user's line and the fix."""
    if isinstance(error, RecursionError) and str(error).startswith("maximum recursion depth"):
        error.args = (
            located(
                "functions, transformations, loops or branches are nested too deeply for Python's "
                f"recursion limit of {sys.getrecursionlimit()}. {_ADVICE} If the depth is meant, "
                "raise the limit with sys.setrecursionlimit."
            ),
        )
