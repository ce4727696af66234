"""A PyTensor linker that compiles a graph with Ferrule.

`linker` meets PyTensor, `specialising` picks the program for a call, and `graph` traces it. The
other modules fill the table in `rules`, one family of operations each.
"""

from __future__ import annotations

from ferrule.bridges.pytensor import (  # noqa: F401 (each adds its rules)
    elementwise,
    indexing,
    linalg,
    nesting,
    random,
    reductions,
    scan,
    shapes,
)
from ferrule.bridges.pytensor.linker import pytensor_mode

__all__ = ["pytensor_mode"]
