"""PyMC on Ferrule: whole models, its distributions, and its samplers."""

import contextlib
import runpy

import manual
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc import dims
from pymc.logprob.utils import ParameterValueError
from pytensor.compile.mode import Mode

from ferrule.bridges import pytensor_mode

BENCHMARK = runpy.run_path(manual.ROOT / "benchmarks" / "pymc_gradients.py")
# The default back end's graph, without the time that it takes to compile.
REFERENCE = Mode("py", "fast_run").excluding("fusion")


@pytest.mark.parametrize("build", BENCHMARK["MODELS"])
def test_a_model_has_the_gradient_of_the_default_back_end(build):
    model = build()
    ours, theirs = (BENCHMARK["value_and_gradient"](model, m)() for m in (pytensor_mode(), None))
    assert np.isfinite(ours[0]) and ours[1].all()
    np.testing.assert_allclose(np.hstack(ours), np.hstack(theirs), rtol=1e-9)


def covariance(a):
    return a * pt.eye(3) + 0.3


def process(a, b):
    kernel = b * pm.gp.cov.Matern52(1, a) + pm.gp.cov.Periodic(1, 2.0, b)
    return pm.gp.Latent(cov_func=kernel).prior("v", np.arange(6.0)[:, None], reparameterize=False)


def family(names, parameters):
    return {
        name: lambda a, b, p, name=name: getattr(pm, name)("v", *parameters(a, b, p), shape=3)
        for name in names.split()
    }


# `a` and `b` are positive, and `p` is a probability.
VARIABLES = {
    **family("Exponential HalfNormal HalfCauchy ChiSquared Poisson", lambda a, b, p: [a]),
    **family("Normal Cauchy Laplace Logistic Gumbel Moyal LogNormal", lambda a, b, p: [a, b]),
    **family("Beta Kumaraswamy Gamma InverseGamma Weibull Pareto Wald", lambda a, b, p: [a, b]),
    **family("VonMises Rice LogitNormal HalfStudentT NegativeBinomial", lambda a, b, p: [a, b]),
    **family("SkewNormal AsymmetricLaplace", lambda a, b, p: [a, b, p]),
    **family("SkewStudentT", lambda a, b, p: [a, b]),
    **family("Bernoulli Geometric", lambda a, b, p: [p]),
    **family("DiscreteWeibull ZeroInflatedPoisson", lambda a, b, p: [p, a]),
    **family("HurdleGamma HurdleLogNormal", lambda a, b, p: [p, a, b]),
    **family("Binomial", lambda a, b, p: [7, p]),
    **family("Uniform", lambda a, b, p: [-a, b]),
    **family("Triangular", lambda a, b, p: [-a, 1 + b, p]),
    **family("Categorical", lambda a, b, p: [[p, 1 - p]]),
    **family("OrderedProbit OrderedLogistic", lambda a, b, p: [p, pt.stack([-a, b])]),
    **family("Dirichlet", lambda a, b, p: [pt.stack([a, b, p])]),
    **family("DirichletMultinomial", lambda a, b, p: [6, pt.stack([a, b, p])]),
    **family("Multinomial", lambda a, b, p: [6, [p / 2, p / 2, 1 - p]]),
    **family("StickBreakingWeights", lambda a, b, p: [a, 2]),
    **family("MvNormal", lambda a, b, p: [b, covariance(a)]),
    "StudentT": lambda a, b, p: pm.StudentT("v", a, mu=p, sigma=b, shape=3),
    "ExGaussian": lambda a, b, p: pm.ExGaussian("v", a, b, nu=p, shape=3),
    "HyperGeometric": lambda a, b, p: pm.HyperGeometric("v", 20, 8, 5),
    "BetaBinomial": lambda a, b, p: pm.BetaBinomial("v", a, b, 7),
    "Interpolated": lambda a, b, p: pm.Interpolated("v", np.arange(4.0), np.array([1, 3, 2, 1])),
    "TruncatedNormal": lambda a, b, p: pm.TruncatedNormal("v", p, a, lower=-b, upper=2, shape=3),
    "Truncated": lambda a, b, p: pm.Truncated("v", pm.Gamma.dist(a, b), 0.2, 2, shape=3),
    "Censored": lambda a, b, p: pm.Censored("v", pm.Normal.dist(p, a), -b, 2, shape=3),
    "Mixture": lambda a, b, p: pm.Mixture(
        "v", [p, 1 - p], [pm.Normal.dist(a), pm.Laplace.dist(0, b)], shape=3
    ),
    "MvStudentT": lambda a, b, p: pm.MvStudentT("v", 3 + b, scale=covariance(a), shape=(2, 3)),
    "MatrixNormal": lambda a, b, p: pm.MatrixNormal(
        "v", pt.full((3, 3), p), rowcov=covariance(a), colcov=covariance(b)
    ),
    "KroneckerNormal": lambda a, b, p: pm.KroneckerNormal(
        "v", pt.zeros(6), covs=[pt.diag(pt.stack([a, b, p])) + 0.1, np.eye(2) + 0.2], sigma=b
    ),
    "CAR": lambda a, b, p: pm.CAR("v", pt.zeros(3), 1 - np.eye(3), p, a),
    "ZeroSumNormal": lambda a, b, p: pm.ZeroSumNormal("v", a, shape=(2, 3), n_zerosum_axes=2),
    "LKJCorr": lambda a, b, p: pm.LKJCorr("v", n=3, eta=2),
    "LKJCholeskyCov": lambda a, b, p: pm.LKJCholeskyCov(
        "v", n=3, eta=2, sd_dist=pm.Exponential.dist(a), compute_corr=False
    ),
    "GaussianRandomWalk": lambda a, b, p: pm.GaussianRandomWalk(
        "v", p, a, init_dist=pm.Normal.dist(), steps=4
    ),
    "AR": lambda a, b, p: pm.AR("v", [p, -p / 2], a, init_dist=pm.Normal.dist(), steps=4),
    "GARCH11": lambda a, b, p: pm.GARCH11("v", a, p / 2, p / 3, b, steps=4),
    "EulerMaruyama": lambda a, b, p: pm.EulerMaruyama(
        "v", 0.1, lambda x, a, b: (-a * x, b), (a, b), init_dist=pm.Normal.dist(), steps=4
    ),
    "Gaussian process": lambda a, b, p: process(a, b),
}


@pytest.mark.parametrize("name", VARIABLES)
def test_a_distribution(name):
    """Its draws; and at one of them, its log-density, log-CDF and their gradients."""
    with pm.Model() as model:
        parameters = [pm.Data(n, np.array(v)) for n, v in zip("abp", (1.7, 0.8, 0.4), strict=True)]
        variable = VARIABLES[name](*parameters)
    modes = pytensor_mode(), REFERENCE
    ours, theirs = (pm.draw(variable, 3, random_seed=1, mode=mode) for mode in modes)
    np.testing.assert_allclose(ours, theirs, rtol=1e-7, strict=True)

    value, transform = model.rvs_to_values[variable], model.rvs_to_transforms[variable]
    point = pt.as_tensor(ours[0])
    point = transform.forward(point, *variable.owner.inputs) if transform else point
    outputs = [model.logp()]
    if transform is None or name in ("Gamma", "Beta"):
        with contextlib.suppress(NotImplementedError):  # PyMC has none for this distribution.
            outputs.append(pm.logcdf(variable, pt.as_tensor(ours[1])).sum())
    by = [*parameters, value] if value.dtype == "float64" else parameters
    for output in list(outputs):
        slopes = pytensor.grad(output, by, disconnected_inputs="ignore", null_gradients="return")
        outputs += [slope for slope in slopes if hasattr(slope.type, "dtype")]
    at = point.eval(mode=REFERENCE)
    ours, theirs = (pm.compile([value], outputs, mode=mode)(at) for mode in modes)
    assert np.isfinite(ours[0])
    for result, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-6, atol=1e-10, strict=True)


def test_variables_with_named_dimensions():
    with pm.Model(coords={"row": range(3), "column": range(2)}):
        mean, scale = dims.Normal("mean", dims="row"), dims.HalfNormal("scale", dims="column")
        table = dims.Normal("table", mean, scale)
    ours, theirs = (pm.draw(table, 2, random_seed=0, mode=m) for m in (pytensor_mode(), REFERENCE))
    np.testing.assert_allclose(ours, theirs, strict=True)


def test_an_invalid_parameter_raises_or_has_no_density():
    scale = pt.dscalar("scale")
    density = pm.logp(pm.Normal.dist(0, scale), 0.0)
    with pytest.raises(ParameterValueError, match="sigma > 0"):
        pytensor.function([scale], density, mode=pytensor_mode())(-1)
    assert pm.compile([scale], density, mode=pytensor_mode())(-1) == -np.inf


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_sampling_in_processes_and_predicting_for_new_data(start_method):
    options = {"compile_kwargs": {"mode": pytensor_mode()}, "random_seed": 0}
    rng = np.random.default_rng(0)
    x = rng.normal(size=100)
    y = 2 * x + rng.normal(size=100)
    with pm.Model(coords={"row": range(100)}):
        data = pm.Data("x", x, dims="row")
        pm.Normal("y", pm.Normal("slope") * data, observed=y, dims="row")
        prior = pm.sample_prior_predictive(400, **options)
        trace = pm.sample(
            400, tune=200, chains=2, cores=2, mp_ctx=start_method, progressbar=False, **options
        )
        pm.set_data({"x": [0.0, 10.0]}, coords={"row": range(2)})
        predicted = pm.sample_posterior_predictive(
            trace, predictions=True, progressbar=False, **options
        )
    assert abs(prior.prior["slope"].std() - 1) < 0.15
    slopes, precision = trace.posterior["slope"].values, 1 + x @ x
    assert not np.array_equal(*slopes)
    assert abs(slopes.mean() - x @ y / precision) < 0.03
    assert abs(slopes.std() * precision**0.5 - 1) < 0.2
    means = predicted.predictions["y"].values.mean((0, 1))
    np.testing.assert_allclose(means, [0, 10 * slopes.mean()], atol=0.2)
