"""Calls of SciPy, and of NumPy's random numbers."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ferrule.errors import ConcretizationError
from ferrule.frontends.python.effects import kept_if_tried
from ferrule.frontends.python.entry import is_callback
from ferrule.frontends.python.matrices import like_operands
from ferrule.frontends.python.native import Keywords, on_tracers, on_values
from ferrule.frontends.python.numpy_calls import call_numpy
from ferrule.frontends.python.operators import binary
from ferrule.frontends.python.scipy_names import counterpart
from ferrule.frontends.python.state import refusal, this_run
from ferrule.frontends.python.values import is_traced, leaves

_DRAW_FIRST = "Draw the numbers beforehand, as one array, or use ferrule.random."


def call_scipy(function: Any, module: str, args: Sequence[Any], kwargs: Keywords) -> Any:
    name = getattr(function, "__name__", type(function).__name__)
    owner, given = getattr(function, "__self__", None), (args, dict(kwargs))
    if name in ("rvs", "random", "rand", "random_array"):
        source = kwargs.get("random_state", kwargs.get("rng"))
        if not isinstance(source, int):
            this_run().require_own(source, f"SciPy's {name}", _DRAW_FIRST)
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


def call_random(function: Any, args: Sequence[Any], kwargs: Keywords) -> Any:
    """Numbers that follow from a seed inside the function are constants. No others are."""
    run, name = this_run(), function.__name__
    owner = getattr(function, "__self__", None)
    if function is np.random.seed or (name == "seed" and owner is _GLOBAL):
        if run.bodies:
            raise refusal(f"np.random.seed cannot be in a compiled loop or branch. {_DRAW_FIRST}")
        run.random_state = call_random(np.random.RandomState, args, kwargs)
        return None
    if not isinstance(owner, (np.random.Generator, np.random.RandomState)):
        if not isinstance(function, type) and function is not np.random.default_rng:
            raise refusal(f"np.random's {name} cannot be compiled. {_DRAW_FIRST}")
        if all(seed is None for seed in (*args, *kwargs.values())):
            raise refusal(f"{name}() has no seed, so each call would differ. {_DRAW_FIRST}")
        return on_values(function, args, kwargs)
    if owner is _GLOBAL and run.random_state is not None:
        owner = run.random_state
    run.require_own(owner, f"drawing from np.random's {name}", _DRAW_FIRST)
    if name in _SCALED and is_traced([args, dict(kwargs)]):
        return _scaled(owner, name, *args, **kwargs)
    return on_values(getattr(owner, name), args, kwargs)


_GLOBAL = np.random.normal.__self__  # type: ignore[attr-defined]
_SCALED = {"normal": ("loc", "scale"), "uniform": ("low", "high")}


def _scaled(owner: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    """NumPy shifts and scales standard numbers, which is differentiable."""
    given = dict(zip((*_SCALED[name], "size"), args, strict=False)) | kwargs
    shift, scale = given.get(_SCALED[name][0], 0.0), given.get(_SCALED[name][1], 1.0)
    if (size := given.get("size")) is None:
        size = call_numpy(np.shape, [binary("add", shift, scale)], {}) or None
    standard = on_values(functools.partial(getattr(owner, name), 0.0, 1.0), [size], {})
    scale = binary("sub", scale, shift) if name == "uniform" else scale
    return binary("add", shift, binary("mul", scale, standard))
