"""What `accelerated` did with each computation."""

from __future__ import annotations

import textwrap
from collections import defaultdict

TINY = "too small to gain"


class Report:
    """`compiled` lists the names of what Ferrule compiled. `left_to_xla` maps others to a reason.

    A function that was traced for several shapes may be in both.
    """

    def __init__(self) -> None:
        self.compiled: list[str] = []
        self.left_to_xla: dict[str, str] = {}

    def note(self, name: str, reason: str | None) -> None:
        """Record that `name` was left to XLA for this `reason`. None says it was compiled."""
        if reason is None:
            if name not in self.compiled:
                self.compiled.append(name)
            if self.left_to_xla.get(name) == TINY:
                del self.left_to_xla[name]
        elif reason != TINY:
            self.left_to_xla[name] = reason
        elif name not in self.compiled:
            self.left_to_xla.setdefault(name, reason)

    def __str__(self) -> str:
        by_reason = defaultdict(list)
        for name, reason in self.left_to_xla.items():
            by_reason[reason].append(name)
        lines = [f"Compiled by Ferrule: {', '.join(self.compiled) or 'nothing'}"]
        lines += [f"Left to XLA ({why}): {', '.join(names)}" for why, names in by_reason.items()]
        wrapper = textwrap.TextWrapper(100, subsequent_indent="    ", break_long_words=False)
        return "\n".join(map(wrapper.fill, lines))

    __repr__ = __str__
