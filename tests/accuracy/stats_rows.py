"""The rows of the sweep for `scipy.stats`."""

import math

import mpmath
from accuracy import exact
from accuracy.drawing import (
    beta_point,
    count,
    deviate,
    drawn,
    each,
    ends_in_unit,
    gamma_point,
    positive,
    probability,
    real,
    sign,
    size,
    small,
    starts_in_unit,
)
from accuracy.exact import log_beta, log_complement, log_gamma, log_ndtr, power_of_e
from accuracy.judging import Row
from mpmath import exp, log, log1p, pi, sqrt

import ferrule.numpy as xp
from ferrule.scipy import stats

QUANTILES = ("ppf", "isf")


def row(label, log_density, log_tails, draw, functions=None, **options):
    module = getattr(stats, label)
    density = "pmf" if hasattr(module, "pmf") else "pdf"

    def values(*point):
        results = {f"log{density}": log_density(*point)}
        results[density] = power_of_e(results[f"log{density}"])
        if log_tails:
            results["logcdf"], results["logsf"] = logs = log_tails(*point)
            results["cdf"], results["sf"] = exact.probabilities(*logs)
        return results

    names = [name for name in module.__all__ if name not in QUANTILES]
    wrap = functions or (lambda function: function)
    functions = {name: wrap(getattr(module, name)) for name in names}
    return Row(options.pop("name", label), functions, values, draw, **options)


def quantile_row(label, ppf, isf=None, *shapes, **options):
    module, formulas = getattr(stats, label), {"ppf": ppf, "isf": isf}
    functions = {name: getattr(module, name) for name in QUANTILES if name in module.__all__}
    return Row(
        f"{label} quantiles",
        functions,
        lambda *point: {name: formulas[name](*point) for name in functions},
        each(probability, *shapes, inside=lambda q, *shapes: 0 < q < 1 and q != 0.5),
        **options,
    )


def symmetric_quantiles(label, ppf):
    return quantile_row(label, ppf, lambda q: -ppf(q))


def symmetric(log_tail):
    """From the logarithm of the tail beyond a positive point."""

    def tails(x, *shapes):
        smaller = log_tail(abs(x), *shapes)
        return (smaller, log_complement(smaller))[:: 1 if x < 0 else -1]

    return tails


def by_hazard(log_hazard):
    def tails(*point):
        logarithm = log_hazard(*point)
        hazard = power_of_e(logarithm)
        return log_complement(-hazard) if hazard else logarithm, -hazard

    return tails


def normal(x):
    return -x * x / 2 - log(2 * pi) / 2


def gamma(x, a):
    return (a - 1) * log(x) - x - log_gamma(a)


def student(x, df):
    return -(df + 1) / 2 * log1p(x * x / df) - log(df) / 2 - log_beta(df / 2, mpmath.mpf(0.5))


def student_tail(x, df):
    total = df + x * x
    return exact.beta_tails(df / 2, mpmath.mpf(0.5), df / total, x * x / total)[0] - log(2)


def gennorm_tail(x, beta):
    log_power = beta * log(x)
    if log_power > 1e6:
        return -mpmath.inf
    return exact.gamma_tails(1 / beta, exp(log_power))[1] - log(2)


def truncated_tails(x, a, b):
    whole = exact.log_normal_mass(a, b)
    lower, upper = exact.log_normal_mass(a, x) - whole, exact.log_normal_mass(x, b) - whole
    return (lower, log_complement(lower)) if lower < upper else (log_complement(upper), upper)


def log_choose(n, k):
    return log_gamma(n + 1) - log_gamma(k + 1) - log_gamma(n - k + 1)


def placed(formula, log_scale):
    def function(x, *rest):
        *shapes, loc, scale = rest
        value = formula((x - loc) / scale, *shapes)
        return value - log(scale) if log_scale else value

    return function


def on_vectors(*lengths):
    """The function of scalars, which are gathered into vectors of these lengths, or stay if 0."""

    def wrap(function):
        def of_scalars(*scalars):
            rest = iter(scalars)
            return function(
                *(xp.stack([next(rest) for _ in range(n)]) if n else next(rest) for n in lengths)
            )

        return lambda *x: xp.vectorize(of_scalars)(*x)

    return wrap


# --- Points


def shape_and(point):
    def draw(rng):
        a = size(rng)
        return point(rng, a), a

    return draw


def power_point(rng, c):
    return size(rng) if rng.random() < 0.4 else math.exp(max(min(deviate(rng) / c, 46), -46))


def beta_arguments(rng):
    a, b = size(rng), size(rng)
    return beta_point(rng, a, b), a, b


def truncation(rng):
    a = real(rng)
    width = size(rng) if rng.random() < 0.6 else abs(a) * small(rng)
    step = width * probability(rng) if rng.random() < 0.5 else size(rng) / (1 + abs(a))
    point = (a + step if rng.random() < 0.8 else deviate(rng)), a, a + width
    return point if rng.random() < 0.5 else (-point[0], -point[2], -point[1])


def binomial_arguments(rng):
    k, j = count(rng), count(rng)
    return k, k + j, beta_point(rng, k, j)


def negative_binomial_arguments(rng):
    k, n = count(rng), size(rng)
    return k, n, beta_point(rng, n, k)


def beta_binomial_arguments(rng):
    k, j, a = count(rng), count(rng), size(rng)
    p = beta_point(rng, k, j)
    return k, k + j, a, size(rng) if rng.random() < 0.5 else a * (1 - p) / p


def poisson_arguments(rng):
    k = count(rng)
    return k, gamma_point(rng, k)


def placed_arguments(*shapes):
    def draw(rng):
        scale = size(rng)
        loc = scale * deviate(rng)
        return loc + scale * abs(deviate(rng)), *(draw(rng) for draw in shapes), loc, scale

    return draw


def proportions_for(rng, weights):
    """Three that add up to 1 exactly, even in float32."""
    total = sum(weights) + 3
    near = [(w + 1) / total * math.exp(deviate(rng) / math.sqrt(w + 100)) for w in weights[:2]]
    first, second = (round(x * 2**24) / 2**24 for x in near)
    return first, second, 1 - first - second


def dirichlet_arguments(rng):
    scale = size(rng)
    alpha = [size(rng) if rng.random() < 0.3 else scale * rng.uniform(0.2, 1) for _ in range(3)]
    return *proportions_for(rng, alpha), *alpha


def multinomial_arguments(rng):
    unit = 2.0 ** rng.choice([0, 0, rng.integers(0, 45)])
    counts = [unit * rng.integers(0, rng.choice([4, 100, 2**22])) for _ in range(3)]
    return *counts, sum(counts), *proportions_for(rng, counts)


def dirichlet(*point):
    x, alpha = point[:3], point[3:]
    terms = ((a - 1) * log(part) - log_gamma(a) for part, a in zip(x, alpha, strict=True))
    return sum(terms) + log_gamma(sum(alpha))


def multinomial(*point):
    counts, n, p = point[:3], point[3], point[4:]
    terms = (k * log(part) - log_gamma(k + 1) for k, part in zip(counts, p, strict=True))
    return sum(terms) + log_gamma(n + 1)


COUNTS = {"fixed": (0,)}

ROWS = [
    row("norm", normal, lambda x: (log_ndtr(x), log_ndtr(-x)), each(real)),
    row(
        "halfnorm",
        lambda x: normal(x) + log(2),
        lambda x: (log_complement(log_ndtr(-x) + log(2)), log_ndtr(-x) + log(2)),
        each(size),
    ),
    row(
        "lognorm",
        lambda x, s: normal(log(x) / s) - log(x * s),
        lambda x, s: (log_ndtr(log(x) / s), log_ndtr(-log(x) / s)),
        drawn(shape_and(lambda rng, s: power_point(rng, 1 / s))),
    ),
    row(
        "truncnorm",
        lambda x, a, b: normal(x) - exact.log_normal_mass(a, b),
        truncated_tails,
        drawn(truncation, lambda x, a, b: a < x < b and x * a * b != 0),
    ),
    row(
        "uniform",
        lambda x: 0,
        lambda x: (log(x), log1p(-x)),
        each(probability, inside=ends_in_unit),
    ),
    row("laplace", lambda x: -abs(x) - log(2), symmetric(lambda x: -x - log(2)), each(real)),
    row(
        "logistic",
        lambda x: -abs(x) - 2 * log1p(power_of_e(-abs(x))),
        symmetric(lambda x: -x - log1p(power_of_e(-x))),
        each(real),
    ),
    row(
        "cauchy",
        lambda x: -log1p(x * x) - log(pi),
        symmetric(lambda x: log(mpmath.acot(x) / pi)),
        each(real),
    ),
    row("expon", lambda x: -x, by_hazard(log), each(size)),
    row(
        "pareto",
        lambda x, b: log(b) - (b + 1) * log(x),
        by_hazard(lambda x, b: log(b * log(x))),
        drawn(shape_and(power_point), lambda x, b: x > 1),
    ),
    row(
        "weibull_min",
        lambda x, c: log(c) + (c - 1) * log(x) - power_of_e(c * log(x)),
        by_hazard(lambda x, c: c * log(x)),
        drawn(shape_and(power_point)),
    ),
    row("gumbel_l", lambda x: x - power_of_e(x), by_hazard(lambda x: x), each(real)),
    row(
        "gumbel_r",
        lambda x: -x - power_of_e(-x),
        lambda x: by_hazard(lambda x: -x)(x)[::-1],
        each(real),
    ),
    row(
        "gamma",
        gamma,
        lambda x, a: exact.gamma_tails(a, x),
        drawn(shape_and(gamma_point), positive),
    ),
    row(
        "chi2",
        lambda x, df: gamma(x / 2, df / 2) - log(2),
        lambda x, df: exact.gamma_tails(df / 2, x / 2),
        drawn(shape_and(gamma_point), positive),
        fraction=0.3,
    ),
    row(
        "invgamma",
        lambda x, a: gamma(1 / x, a) - 2 * log(x),
        lambda x, a: exact.gamma_tails(a, 1 / x)[::-1],
        drawn(shape_and(lambda rng, a: 1 / gamma_point(rng, a)), positive),
    ),
    row(
        "beta",
        lambda x, a, b: (a - 1) * log(x) + (b - 1) * log1p(-x) - log_beta(a, b),
        lambda x, a, b: exact.beta_tails(a, b, x, 1 - x),
        drawn(beta_arguments, starts_in_unit),
    ),
    row("t", student, symmetric(student_tail), each(real, size)),
    row(
        "gennorm",
        lambda x, beta: -power_of_e(beta * log(abs(x))) - log_gamma(1 + 1 / beta) - log(2),
        symmetric(gennorm_tail),
        drawn(shape_and(lambda rng, beta: sign(rng) * power_point(rng, beta))),
    ),
    row(
        "vonmises",
        lambda x, kappa: kappa * mpmath.cos(x) - log(2 * pi * mpmath.besseli(0, kappa)),
        None,
        each(
            lambda rng: sign(rng) * math.pi * probability(rng), size, inside=lambda x, kappa: x != 0
        ),
    ),
    row(
        "bernoulli",
        lambda k, p: log1p(-p),
        lambda k, p: (log1p(-p), log(p)),
        each(lambda rng: 0, probability, inside=ends_in_unit),
        **COUNTS,
    ),
    row(
        "geom",
        lambda k, p: (k - 1) * log1p(-p) + log(p),
        by_hazard(lambda k, p: log(-k * log1p(-p))),
        each(lambda rng: 1 + count(rng), probability, inside=ends_in_unit),
        **COUNTS,
    ),
    row(
        "poisson",
        lambda k, mu: gamma(mu, k + 1),
        lambda k, mu: exact.gamma_tails(k + 1, mu)[::-1],
        drawn(poisson_arguments, lambda k, mu: mu > 0),
        **COUNTS,
    ),
    row(
        "binom",
        lambda k, n, p: log_choose(n, k) + k * log(p) + (n - k) * log1p(-p),
        lambda k, n, p: exact.beta_tails(k + 1, n - k, p, 1 - p)[::-1],
        drawn(binomial_arguments, lambda k, n, p: k < n and 0 < p < 1),
        fraction=0.5,
        **COUNTS,
    ),
    row(
        "nbinom",
        lambda k, n, p: log_choose(n + k - 1, k) + n * log(p) + k * log1p(-p),
        lambda k, n, p: exact.beta_tails(n, k + 1, p, 1 - p),
        drawn(negative_binomial_arguments, ends_in_unit),
        fraction=0.5,
        **COUNTS,
    ),
    row(
        "betabinom",
        lambda k, n, a, b: log_choose(n, k) + log_beta(k + a, n - k + b) - log_beta(a, b),
        None,
        drawn(beta_binomial_arguments, lambda k, n, a, b: n > 0 and 1e-20 < b < 1e20),
        fixed=(0, 1),
        units=lambda k, n, a, b: (k, n, a, b) if k < n else (0, 0, a, b),
    ),
    row(
        "dirichlet",
        dirichlet,
        None,
        drawn(dirichlet_arguments, positive),
        on_vectors(3, 3),
        fraction=0.3,
    ),
    row(
        "multinomial",
        multinomial,
        None,
        drawn(multinomial_arguments, lambda *point: positive(*point[3:])),
        on_vectors(3, 0, 3),
        fixed=(0, 1, 2, 3),
        units=lambda *point: (0, 0, 0, 0, *point[4:]),
        fraction=0.3,
    ),
    row(
        "multivariate_normal",
        lambda x, mean, cov: normal((x - mean) / sqrt(cov)) - log(cov) / 2,
        None,
        drawn(
            lambda rng: (lambda x, mean, scale: (x, mean, scale**2))(*placed_arguments()(rng)),
            lambda x, mean, cov: 1e-20 < cov < 1e20,
        ),
        on_vectors(1, 1, 1),
    ),
    row(
        "norm",
        placed(normal, True),
        placed(lambda x: (log_ndtr(x), log_ndtr(-x)), False),
        drawn(placed_arguments()),
        name="norm with loc and scale",
        fraction=0.5,
    ),
    row(
        "gamma",
        placed(gamma, True),
        placed(lambda x, a: exact.gamma_tails(a, x), False),
        drawn(placed_arguments(lambda rng: rng.uniform(0.1, 20)), lambda x, a, loc, scale: x > loc),
        name="gamma with loc and scale",
        fraction=0.3,
    ),
    symmetric_quantiles("norm", exact.ndtri),
    symmetric_quantiles("cauchy", lambda q: -mpmath.cot(pi * q)),
    symmetric_quantiles("logistic", lambda q: log(q / (1 - q))),
    symmetric_quantiles("laplace", lambda q: log(2 * q) if q < 0.5 else -log(2 - 2 * q)),
    quantile_row("uniform", lambda q: q),
    quantile_row("expon", lambda q: -log1p(-q), lambda q: -log(q)),
    quantile_row("gumbel_l", lambda q: log(-log1p(-q))),
    quantile_row("gumbel_r", lambda q: -log(-log(q))),
    quantile_row("lognorm", lambda q, s: power_of_e(s * exact.ndtri(q)), None, size),
    quantile_row("pareto", lambda q, b: power_of_e(-log1p(-q) / b), None, size),
    quantile_row("weibull_min", lambda q, c: power_of_e(log(-log1p(-q)) / c), None, size),
    *(
        quantile_row(
            label,
            lambda q, shape, n=n: n * exact.gamma_quantile(shape / n, q, False),
            lambda q, shape, n=n: n * exact.gamma_quantile(shape / n, q, True),
            size,
            fraction=0.05,
        )
        for label, n in (("gamma", 1), ("chi2", 2))
    ),
    quantile_row(
        "beta", lambda q, a, b: exact.beta_quantile(a, b, q), None, size, size, fraction=0.05
    ),
]
