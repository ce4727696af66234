"""Python and NumPy as they are written, with updates, views, loops and branches.

`rewrite` turns a function's syntax into calls of `runtime`. With known values those do what Python
does, and with traced ones they build a program: `flow` for control flow, `operators` for operators
and `calls` for calls. `state` and `arrays` make cells of all that can change, and `joining` passes
those through branches and loops.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from ferrule.extend import require_callable
from ferrule.frontends.python import runtime
from ferrule.frontends.python.entry import pure

P = ParamSpec("P")
R = TypeVar("R")


def imperative(function: Callable[P, R]) -> Callable[P, R]:
    """A pure function with the results that Python and NumPy give for `function`, or an error.

    `function`, and all that it calls, may update arrays and objects, and branch and loop on traced
    values. It may not write to what comes from outside, such as an argument: copy and return that.

    >>> import numpy as np, ferrule
    >>> @ferrule.imperative
    ... def running_peak(x):
    ...     x = x.copy()
    ...     for i in range(1, len(x)):
    ...         if x[i] < x[i - 1]:
    ...             x[i] = x[i - 1]
    ...     return x
    >>> print(ferrule.jit(running_peak)(np.array([1.0, 3.0, 2.0])))
    [1. 3. 3.]
    """
    require_callable("imperative", function)
    return pure(function, runtime)
