"""Calls of SciPy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ferrule.errors import ConcretizationError
from ferrule.frontends.python.effects import kept_if_tried
from ferrule.frontends.python.entry import is_callback
from ferrule.frontends.python.matrices import like_operands
from ferrule.frontends.python.native import Keywords, on_tracers, on_values
from ferrule.frontends.python.scipy_names import counterpart
from ferrule.frontends.python.state import DRAW_FIRST, refusal, this_run
from ferrule.frontends.python.values import is_traced, leaves


def call_scipy(function: Any, module: str, args: Sequence[Any], kwargs: Keywords) -> Any:
    name = getattr(function, "__name__", type(function).__name__)
    owner, given = getattr(function, "__self__", None), (args, dict(kwargs))
    if name in ("rvs", "random", "rand", "random_array"):
        source = kwargs.get("random_state", kwargs.get("rng"))
        if not isinstance(source, int):
            this_run().require_own(source, f"SciPy's {name}", DRAW_FIRST)
    if kwargs.get("out") is not None and isinstance(function, np.ufunc):
        raise refusal(f"SciPy's {name} takes no out= here. Assign its result.")
    has_callback = any(map(is_callback, leaves(given)))
    if (is_traced(given) or has_callback) and (ours := counterpart(function, module)):
        result = kept_if_tried(on_tracers(ours, args, kwargs, is_ordered=False))
        return like_operands(result, name, [owner])
    try:
        result = on_values(function, args, kwargs)
    except ConcretizationError as error:
        raise refusal(
            f"ferrule.scipy has no {name}, so it cannot take traced values. Write it with other "
            "functions, or make a ferrule.primitive of it."
        ) from error
    if result is None and owner is not None:  # so it was called for its effect
        this_run().require_own(owner, f"SciPy's {name}", "Call it outside, or before the loop.")
    return result
