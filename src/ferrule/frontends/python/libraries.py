"""Calls of SciPy."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ferrule import numpy as xp
from ferrule.errors import ConcretizationError
from ferrule.frontends.python.catching import raise_unless
from ferrule.frontends.python.effects import kept_if_tried
from ferrule.frontends.python.entry import is_callback, sealed
from ferrule.frontends.python.functions import call
from ferrule.frontends.python.matrices import like_operands
from ferrule.frontends.python.native import Keywords, on_tracers, on_values
from ferrule.frontends.python.numpy_calls import unless_singular
from ferrule.frontends.python.scipy_names import counterpart
from ferrule.frontends.python.state import DRAW_FIRST, refusal, this_run
from ferrule.frontends.python.values import is_traced, leaves, plain

_FACTORISING = ("solve", "inv", "cholesky", "cho_factor", "solve_banded", "solve_triangular")
_NO_BRACKET = "f(a) and f(b) must have different signs"


def _brackets(f: Any, a: object, b: object, args: object = (), *_: object, **__: object) -> Any:
    extra = args if isinstance(args, tuple) else (args,)
    ends = (on_tracers(sealed(f), [call(float, x), *extra], {}) for x in (a, b))
    return ~(math.prod(xp.sign(plain(x)) for x in ends) > 0)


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
        if name == "brentq":
            raise_unless(lambda: _brackets(*args, **kwargs), ValueError, _NO_BRACKET)
        # A solver makes floats of its numbers.
        result = on_tracers(ours, args, kwargs, is_ordered=False, once=has_callback)
        if name in _FACTORISING and str(function.__module__).startswith("scipy.linalg"):
            if isinstance(result, tuple):
                return unless_singular(result[0], name, given), *result[1:]
            return unless_singular(result, name, given)
        return like_operands(kept_if_tried(result), name, [owner])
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
