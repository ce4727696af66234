"""The log-density and gradient of three PyMC models, beside PyTensor's default and JAX back ends.

    python benchmarks/pymc_gradients.py

Each time is that of one call of the function that NUTS uses. A ratio says how many times faster
Ferrule is. Exits 1 if a result differs from the default back end's.
"""

import sys
import time

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

from ferrule.bridges import pytensor_mode


def hierarchical():
    """Varying intercepts and slopes, with the sizes of Gelman and Hill's radon study."""
    rng, houses, counties = np.random.default_rng(0), 919, 85
    county, floor = rng.integers(counties, size=houses), rng.integers(2, size=houses)
    radon = rng.normal(1.5, 0.3, counties)[county] - 0.6 * floor + rng.normal(0, 0.7, houses)
    with pm.Model() as model:
        mean, spread = pm.Normal("mean", 0, 10, shape=2), pm.HalfCauchy("spread", 1, shape=2)
        intercept = mean[0] + spread[0] * pm.Normal("intercept", shape=counties)
        slope = mean[1] + spread[1] * pm.Normal("slope", shape=counties)
        noise = pm.Exponential("noise", 1)
        pm.Normal("radon", intercept[county] + slope[county] * floor, noise, observed=radon)
    return model


def mixture():
    """Three normal components, with the assignments summed out."""
    rng = np.random.default_rng(1)
    points = rng.normal(rng.choice([-3.0, 0.0, 4.0], 2000, p=[0.3, 0.5, 0.2]))
    with pm.Model() as model:
        weights = pm.Dirichlet("weights", np.ones(3))
        ordered = pm.distributions.transforms.ordered
        means = pm.Normal("means", [-1, 0, 1], 5, transform=ordered)
        scales = pm.HalfNormal("scales", 2, shape=3)
        pm.NormalMixture("points", weights, means, scales, observed=points)
    return model


def time_series():
    """ARMA(1, 1) with Student's errors, which a `Scan` finds one from another."""
    shocks = np.random.default_rng(2).standard_t(5, 501)
    series = np.zeros(501)
    for t in range(1, 501):
        series[t] = 0.2 + 0.6 * series[t - 1] + 0.3 * shocks[t - 1] + shocks[t]
    with pm.Model() as model:
        drift = pm.Normal("drift")
        memory, echo = pm.Uniform("memory", -1, 1), pm.Uniform("echo", -1, 1)
        errors = pytensor.scan(
            lambda before, now, error, drift, memory, echo: (
                now - (drift + memory * before + echo * error)
            ),
            sequences={"input": pt.as_tensor(series), "taps": [-1, 0]},
            outputs_info=pt.zeros((), "float64"),
            non_sequences=[drift, memory, echo],
            return_updates=False,
        )
        shock = pm.StudentT.dist(pm.Gamma("tails", 2, 0.1), sigma=pm.HalfNormal("scale", 2))
        pm.Potential("likelihood", pm.logp(shock, errors).sum())
    return model


MODELS = [hierarchical, mixture, time_series]


def value_and_gradient(model, mode):
    """A function of no arguments, at a point near the model's first."""
    function = model.logp_dlogp_function(ravel_inputs=True, mode=mode)._pytensor_function
    size = sum(value.size for value in model.initial_point(0).values())
    point = np.random.default_rng(3).normal(0, 0.3, size)
    return lambda: function(point)


def seconds_per_call(call, calls=200):
    began = time.perf_counter()
    for _ in range(calls):
        results = call()
    np.asarray(results[1])  # JAX may still be at work.
    return (time.perf_counter() - began) / calls


def main():
    modes = {"Ferrule": pytensor_mode(), "default": None, "JAX": "JAX"}
    print(f"PyMC {pm.__version__}, PyTensor {pytensor.__version__}")
    print(f"{'model':14}{'back end':10}{'first call, s':>14}{'call, µs':>10}{'ratio':>7}")
    for build in MODELS:
        model, calls, results, first = build(), {}, {}, {}
        for name, mode in modes.items():
            began = time.perf_counter()
            calls[name] = value_and_gradient(model, mode)
            results[name] = np.hstack(calls[name]())
            first[name] = time.perf_counter() - began
        if not np.allclose(results["Ferrule"], results["default"], rtol=1e-8):
            sys.exit(f"{build.__name__}: Ferrule's result differs from the default back end's")
        rounds = [[seconds_per_call(call) for call in calls.values()] for _ in range(15)]
        best = np.min(rounds, axis=0)
        for name, seconds in zip(modes, best, strict=True):
            print(
                f"{build.__name__:14}{name:10}{first[name]:14.1f}{seconds * 1e6:10.1f}"
                f"{seconds / best[0]:7.2f}"
            )


if __name__ == "__main__":
    main()
