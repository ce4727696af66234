"""Leaky integrate-and-fire neurons, with a surrogate for the derivative of a spike.

Two primitives loop over time: the simulation, and the linear recurrence that a small change of
the membrane follows. Whatever lies between them, the user's surrogate included, is ordinary array
code on all steps at once. So it can be any function, has derivatives of its own, and is compiled
for a GPU like the rest of the program, while the CUDA kernels stay fixed.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias, TypeVar

import ferrule
from ferrule import Array, Linear, Primitive, ShapedArray, lax
from ferrule import numpy as xp
from ferrule.errors import ShapeError, located, require
from ferrule.extend import Operands, Size, def_leading_batch
from ferrule.science.operands import broadcast, in_one_precision, threads
from ferrule.typing import ArrayLike

T = TypeVar("T")
Surrogate: TypeAlias = Callable[[Array, Array], ArrayLike]

_NOT_POSITIVE = "lif needs a threshold above 0. Learn its logarithm to keep it there."


def lif(
    current: ArrayLike,
    v0: ArrayLike,
    decay: ArrayLike,
    threshold: ArrayLike = 1.0,
    subtract: ArrayLike | None = None,
    floor: ArrayLike | None = None,
    max_spikes: ArrayLike = 1,
    surrogate: Surrogate | None = None,
) -> tuple[Array, Array]:
    """The spikes and the membrane potential at each step of `current`, whose last axis is time.

    The other arguments hold one value for each neuron, or broadcast. From `v = v0` and `s = 0`:

        v = maximum(decay * (v - subtract * s) + current[..., t], floor)
        s = clip(v // threshold, 0, max_spikes)

    `subtract` defaults to `threshold`. `surrogate(v, threshold)` stands in for `ds/dv`, and its
    negative for `ds/dthreshold`.
    """
    if surrogate is not None and not callable(surrogate):
        raise TypeError(
            located(f"surrogate cannot be {surrogate!r:.60}. Give a function of (v, threshold).")
        )
    given = {"v0": v0, "decay": decay, "threshold": threshold}
    given |= {name: x for name, x in (("subtract", subtract), ("floor", floor)) if x is not None}
    current, *arrays = in_one_precision("lif", current=current, **given)
    if not current.ndim:
        raise ShapeError(located("lif needs a current whose last axis is time, not one number."))
    values = dict(zip(given, arrays, strict=True))
    # Every result depends on `v0`, so the check is never dropped.
    for name in ("v0", "threshold"):
        values[name] = require(values[name], values["threshold"] > 0, _NOT_POSITIVE)
    values.setdefault("subtract", values["threshold"])
    values.setdefault("floor", xp.asarray(-math.inf, current.dtype))
    values["max_spikes"] = _whole(lax.stop_gradient(xp.asarray(max_spikes, current.dtype)))
    neurons = _neurons(current, values)
    current = xp.broadcast_to(current, (*neurons, current.shape[-1]))
    per_neuron = [
        xp.broadcast_to(values[name], neurons)
        for name in ("v0", "decay", "threshold", "subtract", "floor", "max_spikes")
    ]
    single = isinstance(max_spikes, int) and max_spikes == 1
    simulate = _differentiable(surrogate or fast_sigmoid, floor is not None, single)
    return simulate(current, *per_neuron)


def fast_sigmoid(v: Array, threshold: Array) -> Array:
    """The default surrogate, which peaks at the threshold and is free of the unit of potential."""
    return threshold / (threshold + 10 * abs(v - threshold)) ** 2


def _neurons(current: Array, values: dict[str, Array]) -> tuple[Size, ...]:
    shape = current.shape[:-1]
    for name, x in values.items():
        try:
            shape = xp.broadcast_shapes(shape, x.shape)
        except ValueError:
            raise ShapeError(
                located(
                    f"lif needs one {name} for each neuron, but its shape {x.shape} does not "
                    f"broadcast with {shape}. Check that time is the last axis of the current."
                )
            ) from None
    return shape


def _whole(count: Array) -> Array:
    advice = "lif needs a max_spikes that is a whole number from 0 up, or inf for no limit."
    return require(count, (count >= 0) & (count == xp.floor(count)), advice)


# --- The derivative


def _differentiable(
    surrogate: Surrogate, floored: bool, single: bool
) -> Callable[..., tuple[Array, Array]]:
    # Not `def_jvp`, because a surrogate may close over traced values, which a parameter may not.
    @ferrule.custom_jvp
    def simulate(*operands: Array) -> tuple[Array, Array]:
        spikes, v = simulate_p(*operands, floored=floored, single=single)
        return spikes, v

    @simulate.defjvp
    def jvp(primals: Operands, tangents: Operands) -> tuple[Operands, Operands]:
        spikes, v = simulate(*primals)
        ds_dv = ferrule.vmap(_checked(surrogate), (-1, None), -1)(v, primals[3])
        current, d_current = primals[0], tangents[0]
        v0, decay, _, subtract, floor, _ = (x[..., None] for x in primals[1:])
        d_v0, d_decay, d_threshold, d_subtract, d_floor, _ = (x[..., None] for x in tangents[1:])

        # The tangent follows dv[t] = gain[t] * dv[t - 1] + push[t].
        after_reset = _delayed(v0, v - subtract * spikes)
        d_reset = subtract * ds_dv * d_threshold - spikes * d_subtract
        gain = decay * _delayed(xp.ones_like(v0), 1 - subtract * ds_dv)
        push = d_current + d_decay * after_reset + decay * _delayed(d_v0, d_reset)
        if floored:
            # As with `maximum`, the two sides of a tie share the derivative.
            tied = decay * after_reset + current >= floor
            free = xp.where(v > floor, 1, xp.where(tied, 0.5, 0)).astype(v.dtype)
            gain, push = free * gain, free * push + (1 - free) * d_floor
        dv = recur_p(gain, push, reverse=False)
        return (spikes, v), (ds_dv * (dv - d_threshold), dv)

    return simulate


def _checked(surrogate: Surrogate) -> Surrogate:
    def derivative(v: Array, threshold: Array) -> Array:
        value = xp.asarray(surrogate(v, threshold)).astype(v.dtype)
        return broadcast("lif", "derivative from the surrogate", value, v.shape, "neuron")

    return derivative


def _delayed(first: Array, x: Array) -> Array:
    return xp.concatenate([first, x], axis=-1)[..., : x.shape[-1]]


def _over_time(
    step: Callable[[Array, Operands], tuple[Array, T]],
    start: Array,
    rows: Operands,
    reverse: bool = False,
) -> T:
    _, results = lax.scan(step, start, [xp.moveaxis(x, -1, 0) for x in rows], reverse=reverse)
    return ferrule.tree.map(lambda x: xp.moveaxis(x, 0, -1), results)


# --- simulate(current, v0, decay, threshold, subtract, floor, max_spikes) -> spikes, v

simulate_p = Primitive("lif", multiple_results=True)
def_leading_batch(simulate_p)


@simulate_p.def_abstract_eval
def _simulate_types(current: ShapedArray, *others: ShapedArray, **flags: bool) -> list[ShapedArray]:
    return [current, current]


@simulate_p.def_lowering
def _simulate(current: Array, *per_neuron: Array, floored: bool, single: bool) -> list[Array]:
    v0, decay, threshold, subtract, floor, max_spikes = per_neuron

    def step(after_reset: Array, row: Operands) -> tuple[Array, list[Array]]:
        v = decay * after_reset + row[0]
        v = xp.maximum(v, floor) if floored else v
        # The first form needs no division. Like `//`, it gives NaN unless `v` is finite.
        s = (v >= threshold) + 0 * v if single else xp.clip(v // threshold, 0, max_spikes)
        return v - subtract * s, [s, v]

    return _over_time(step, v0, [current])


@simulate_p.def_lowering(platform="cuda")
def _simulate_on_cuda(current: Array, *per_neuron: Array, **flags: bool) -> list[Array]:
    if 0 in current.shape:
        return [current, current]
    results = forward_kernel()(_time_first(current), *(x.ravel() for x in per_neuron))
    return [x.T.reshape(current.shape) for x in results]


# --- recur(gain, push): x[t] = gain[t] * x[t - 1] + push[t], starting from 0.
# In `reverse` it is the transpose of that: x[t] = gain[t + 1] * x[t + 1] + push[t].

recur_p = Primitive("lif_recurrence")
recur_p.def_abstract_eval(lambda gain, push, reverse: push)
def_leading_batch(recur_p)


@recur_p.def_transpose(linear=(1,))
def _transpose(cotangent: Array, gain: Array, push: Linear, *, reverse: bool) -> tuple[None, Array]:
    return None, recur_p(gain, cotangent, reverse=not reverse)


@recur_p.def_lowering
def _recur(gain: Array, push: Array, *, reverse: bool) -> Array:
    def step(carried: Array, row: Operands) -> tuple[Array, Array]:
        x = (carried if reverse else row[0] * carried) + row[1]
        return row[0] * x if reverse else x, x

    return _over_time(step, xp.zeros(push.shape[:-1], push.dtype), [gain, push], reverse)


@recur_p.def_lowering(platform="cuda")
def _recur_on_cuda(gain: Array, push: Array, *, reverse: bool) -> Array:
    if 0 in push.shape:
        return push
    kernel = backward_kernel() if reverse else tangent_kernel()
    return kernel(_time_first(gain), _time_first(push)).T.reshape(push.shape)


# Eager code runs these too, and so compiles each loop once for each shape.
simulate_p.def_lowering(ferrule.jit(_simulate, static_argnames=("floored", "single")), "cpu")
recur_p.def_lowering(ferrule.jit(_recur, static_argnames="reverse"), "cpu")


# --- The CUDA kernels, compiled when they are first needed. Each thread follows one neuron.


def _time_first(x: Array) -> Array:
    """Neighbouring threads then read neighbouring numbers."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1]).T


@functools.cache
def _kernel(name: str, signature: str) -> Primitive:
    return ferrule.foreign.cuda(
        Path(__file__).with_suffix(".cu"),
        {"float32": f"{name}_f32", "float64": f"{name}_f64"},
        signature,
        zeroed=False,
        launch=lambda batch, t, n: threads(batch * n),
    )


forward_kernel = functools.partial(_kernel, "lif_forward", f"(t,n){',(n)' * 6}->(t,n),(t,n)")
tangent_kernel = functools.partial(_kernel, "lif_tangent", "(t,n),(t,n)->(t,n)")
backward_kernel = functools.partial(_kernel, "lif_backward", "(t,n),(t,n)->(t,n)")
