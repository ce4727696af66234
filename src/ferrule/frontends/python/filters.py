"""SciPy's linear filters, on traced values."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np

from ferrule import Array
from ferrule import numpy as xp
from ferrule.extend import load_module
from ferrule.frontends.python.state import refusal
from ferrule.frontends.python.values import concrete

IMAGE_FILTERS = (
    *("convolve", "convolve1d", "correlate", "correlate1d", "laplace", "sobel", "prewitt"),
    *("gaussian_filter", "gaussian_filter1d", "gaussian_laplace"),
    *("uniform_filter", "uniform_filter1d"),
)
_PADDING = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap"}
_MOST_SHIFTS = 64  # of a stencil; a larger kernel is a convolution


def image_filter(name: str, input: Array, *args: object, **kwargs: object) -> Array:
    """Each is a correlation, whose weights are SciPy's own response to an impulse."""
    function = getattr(load_module("scipy.ndimage"), name.rpartition(".")[2])
    bound = inspect.signature(function).bind(None, *concrete(args), **concrete(kwargs))
    given = bound.arguments
    mode, has_output = given.get("mode", "reflect"), given.get("output") is not None
    is_plain = isinstance(mode, str) and mode in (*_PADDING, "constant") and not given.get("cval")
    if not is_plain or has_output or input.dtype.kind != "f":
        raise refusal(f"a traced {name} takes floats and one mode, and neither output nor cval.")
    reach = _reach(given)
    impulse = np.pad(np.ones([1] * input.ndim), reach)
    given.update(input=impulse, mode="constant")
    response = function(*bound.args, **bound.kwargs)
    # A running mean leaves rounding errors behind it.
    response[abs(response) < (1e-12 if "uniform" in name else 0)] = 0
    radii = abs(np.argwhere(response) - reach).max(0, initial=0).tolist()
    weights = np.flip(response[tuple(slice(reach - r, reach + r + 1) for r in radii)])
    weights = weights.astype(input.dtype)
    padded = xp.pad(input, [(r, r) for r in radii], _PADDING.get(mode, mode))
    if np.count_nonzero(weights) > _MOST_SHIFTS:
        return load_module("ferrule.scipy.signal").correlate(padded, weights, "valid", "direct")
    total = xp.zeros_like(input)
    for at in np.argwhere(weights).tolist():
        window = tuple(slice(start, start + n) for start, n in zip(at, input.shape, strict=True))
        total = total + weights[tuple(at)] * padded[window]
    return total


def _reach(given: dict[str, Any]) -> int:
    """At least as far as a filter with these arguments looks."""
    options = given | given.get("kwargs", {})
    sigma = np.max(options.get("sigma", 0)) * options.get("truncate", 4.0) + 1
    lengths = [*np.shape(options.get("weights")), *np.ravel(options.get("size", 3))]
    return int(max(sigma, *lengths, *filter(None, np.ravel(options.get("radius")))))


def lfilter(_: str, b: Any, a: Any, x: Any, axis: int = -1, zi: Any = None) -> object:
    """In the transposed direct form, whose state is SciPy's `zi`."""
    b, a, rows = xp.atleast_1d(b), xp.atleast_1d(a), xp.moveaxis(xp.asarray(x), axis, 0)
    dtype = xp.result_type(b, a, rows, 1.0, *([] if zi is None else [xp.asarray(zi)]))
    order, shape = max(len(a), len(b)) - 1, rows.shape[1:]
    b, a = (
        xp.pad(each / a[0], (0, order + 1 - len(each))).reshape(-1, *[1] * len(shape))
        for each in (b, a)
    )
    state = xp.zeros((order + 1, *shape), dtype)
    if zi is not None:
        state = state.at[:order].set(xp.moveaxis(xp.asarray(zi), axis, 0))

    def step(state: Array, row: Array) -> tuple[Array, Array]:
        y = state[0] + b[0] * row
        return state.at[:order].set(state[1:] + b[1:] * row - a[1:] * y), y

    state, ys = load_module("ferrule.lax").scan(step, state, rows)
    ys, last = (xp.moveaxis(each, 0, axis) for each in (ys, state[:order]))
    return ys if zi is None else (ys, last)
