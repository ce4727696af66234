"""The rows of the sweep for `scipy.special`."""

import math

import mpmath
from accuracy import exact
from accuracy.drawing import (
    beta_point,
    count,
    drawn,
    each,
    ends_in_unit,
    gamma_point,
    off_the_poles,
    positive,
    probability,
    real,
    sign,
    size,
    small,
)
from accuracy.exact import log_gamma, power_of_e
from accuracy.judging import Row
from mpmath import exp, log, log1p, sqrt

from ferrule.scipy import special


def row(names, formula, draw, **options):
    """`formula` gives a value for each of the `names`, or just one."""
    names = names.split()

    def values(*point):
        results = formula(*point)
        return dict(zip(names, results if len(names) > 1 else [results], strict=True))

    functions = options.pop("functions", None) or {name: getattr(special, name) for name in names}
    return Row(options.pop("name", names[0]), functions, values, draw, **options)


def gamma_sign(x):
    return 1 if x > 0 or mpmath.floor(x) % 2 == 0 else -1


def gammas(x):
    return gamma_sign(x) * power_of_e(log_gamma(x)), log_gamma(x), digamma(x), gamma_sign(x)


def digamma(x):
    return (
        mpmath.digamma(x)
        if x > 0
        else mpmath.digamma(1 - x) - mpmath.pi / mpmath.tan(mpmath.pi * x)
    )


def hurwitz(s, q):
    """Euler and Maclaurin's formula with many terms, in proportion to the first term."""
    if q < 0:
        whole = mpmath.floor(q)
        below = hurwitz(s, whole + 1 - q) - hurwitz(s, 1 - q)
        return hurwitz(s, q - whole) + (-1) ** int(s) * below
    terms = [power_of_e(-s * log1p(k / q)) for k in range(61)]
    total, factor = sum(terms) + terms[-1] * ((q + 60) / (s - 1) - 0.5), terms[-1] * s / (q + 60)
    for k in range(1, 40):
        total += mpmath.bernoulli(2 * k) / math.factorial(2 * k) * factor
        factor *= (s + 2 * k - 1) * (s + 2 * k) / (q + 60) ** 2
    return total * power_of_e(-s * log(q))


def riemann(s):
    if s > -0.5:
        return hurwitz(s, mpmath.mpf(1))
    size = power_of_e(log_gamma(1 - s) - (1 - s) * log(2 * mpmath.pi))
    return 2 * mpmath.sinpi(s / 2) * size * hurwitz(1 - s, mpmath.mpf(1))


def scaled_bessels(x):
    scaled = [mpmath.besseli(order, x) * exp(-abs(x)) for order in (0, 1)]
    return *scaled, *(value * power_of_e(abs(x)) for value in scaled)


def betas(a, b):
    sign = gamma_sign(a) * gamma_sign(b) * gamma_sign(a + b)
    return exact.log_beta(a, b), sign * power_of_e(exact.log_beta(a, b))


def around(rng):
    x = size(rng)
    return x, size(rng) if rng.random() < 0.5 else x * (1 + sign(rng) * small(rng))


def gamma_arguments(rng):
    a = size(rng)
    return a, gamma_point(rng, a)


def beta_arguments(rng):
    a, b = size(rng), size(rng)
    return a, b, beta_point(rng, a, b)


def choosing(rng):
    k, rest = rng.choice([count, size])(rng), rng.choice([count, size])(rng)
    return k + rest, k


def moderate(rng):
    """An order or a parameter of either sign, which is often whole or nearly so."""
    x, kind = rng.choice([1, 1, -1]) * rng.uniform(0, rng.choice([3, 10, 40, 300])), rng.random()
    if kind < 0.1:
        return sign(rng) * small(rng)
    return round(x) + (kind < 0.25) * sign(rng) * small(rng) if kind < 0.4 else x


def bessel_i(order, x):
    """It is even in a whole order, and mpmath 1.3 does not converge at a large negative one."""
    return mpmath.besseli(abs(order) if mpmath.isint(order) else order, x)


def bessel_row(name, function):
    def reachable(order, x):  # mpmath takes very long in between
        return x < 1000 or x > 10 * order**2

    def with_units(order, x):
        return max(abs(order), 1), x

    return row(
        name, function, each(moderate, size, inside=reachable), units=with_units, fraction=0.2
    )


def kummer_reachable(a, b, x):
    return off_the_poles(b) and a != 0 and (abs(x) < 3000 or abs(x) > 1e6)


def converging(count):
    """Parameters of any size, with an `x` so small that the power series is short."""

    def draw(rng):
        *tops, c = (real(rng) for _ in range(count))
        reach = min(
            abs(c) / math.prod(abs(top) + 1 for top in tops), 1 / (abs(c) + 1) if c < 0 else 1
        )
        return *tops, c, sign(rng) * 0.5 * reach * small(rng)

    return drawn(
        draw,
        lambda *point: abs(point[-1]) > 1e-30 and off_the_poles(point[-2]) and point[-2] > -1000,
    )


def gauss_point(rng):
    return rng.choice([probability(rng), -size(rng), rng.uniform(-1, 1)])


ROWS = [
    row(
        "erf erfc erfcx ndtr log_ndtr",
        lambda x: (
            mpmath.erf(x),
            2 * power_of_e(exact.log_ndtr(-x * sqrt(2))),
            exact.erfcx(x),
            power_of_e(exact.log_ndtr(x)),
            exact.log_ndtr(x),
        ),
        each(real),
    ),
    row("dawsn", lambda x: x * mpmath.hyp1f1(1, 1.5, -x * x), each(real)),
    row(
        "ndtri logit",
        lambda p: (exact.ndtri(p), log(p / (1 - p))),
        each(probability, inside=lambda p: 0 < p < 1 and p != 0.5),
    ),
    row(
        "erfinv",
        lambda x: exact.ndtri((1 + x) / 2) / sqrt(2),
        each(lambda rng: sign(rng) * probability(rng), inside=lambda x: 0 < abs(x) < 1),
    ),
    row(
        "erfcinv",
        lambda y: -exact.ndtri(y / 2) / sqrt(2),
        each(lambda rng: 2 * probability(rng), inside=lambda y: 0 < y < 2 and y != 1),
    ),
    row(
        "expit log_expit",
        lambda x: (1 / (1 + power_of_e(-x)), min(x, 0) - log1p(power_of_e(-abs(x)))),
        each(real),
    ),
    row("gamma gammaln digamma gammasgn", gammas, each(real, inside=off_the_poles), name="gammaln"),
    row("factorial", lambda n: power_of_e(log_gamma(n + 1)), each(size)),
    row(
        "multigammaln",
        lambda a: sum(log_gamma(a - k / 2) for k in range(3)) + 1.5 * log(mpmath.pi),
        each(lambda rng: 1 + size(rng), inside=lambda a: a > 1),
        functions={"multigammaln": lambda a: special.multigammaln(a, 3)},
    ),
    row(
        "polygamma",
        lambda n, x: -((-1) ** int(n)) * mpmath.factorial(n) * hurwitz(n + 1, x),
        each(lambda rng: rng.integers(1, rng.choice([5, 200])), real, inside=off_the_poles),
        functions={"polygamma": lambda n, x: special.polygamma(n.astype(int), x)},
        fixed=(0,),
        units=lambda n, x: (0, x),
        fraction=0.5,
    ),
    row(
        "trigamma",
        lambda x: hurwitz(2, x),
        each(real, inside=off_the_poles),
        functions={"trigamma": lambda x: special.polygamma(1, x)},
        fraction=0.3,
    ),
    row(
        "zeta",
        hurwitz,
        each(lambda rng: 1 + size(rng), size, inside=lambda s, q: s > 1),
        fraction=0.5,
    ),
    row(
        "zeta",
        riemann,
        each(real, inside=lambda s: s != 1 and s > -250),
        name="riemann_zeta",
        fraction=0.5,
    ),
    row("betaln beta", betas, each(size, size)),
    row(
        "betaln beta",
        betas,
        each(real, real, inside=lambda a, b: off_the_poles(a, b, a + b) and min(a, b) < 0),
        name="betaln below 0",
    ),
    row(
        "comb",
        lambda n, k: power_of_e(-exact.log_beta(n - k + 1, k + 1)) / (n + 1),
        drawn(choosing, lambda n, k: 0 < k < n),
    ),
    row(
        "rel_entr kl_div xlogy xlog1py",
        lambda p, q: (p * log(p / q), p * log(p / q) - p + q, p * log(q), p * log1p(q)),
        drawn(around, positive),
    ),
    row("entr", lambda x: -x * log(x), each(size)),
    row(
        "gammainc gammaincc",
        lambda a, x: exact.probabilities(*exact.gamma_tails(a, x)),
        drawn(gamma_arguments, positive),
    ),
    row(
        "betainc",
        lambda a, b, x: exact.probabilities(*exact.beta_tails(a, b, x, 1 - x))[0],
        drawn(beta_arguments, ends_in_unit),
        fraction=0.5,
    ),
    row(
        "gammaincinv gammainccinv",
        lambda a, p: [exact.gamma_quantile(a, p, upper) for upper in (False, True)],
        each(size, probability, inside=ends_in_unit),
        fraction=0.3,
    ),
    row(
        "betaincinv",
        exact.beta_quantile,
        each(size, size, probability, inside=ends_in_unit),
        fraction=0.15,
    ),
    row("i0e i1e i0 i1", scaled_bessels, each(real)),
    row(
        "j0 j1 y0 y1 k0 k1",
        lambda x: [
            f(order, x)
            for f in (mpmath.besselj, mpmath.bessely, mpmath.besselk)
            for order in (0, 1)
        ],
        each(size),
        fraction=0.2,
    ),
    bessel_row("jv", mpmath.besselj),
    bessel_row("yv", mpmath.bessely),
    bessel_row("iv", bessel_i),
    bessel_row("kv", mpmath.besselk),
    row("exp1", mpmath.e1, each(size)),
    row("expi", mpmath.ei, each(real)),
    row(
        "hyp1f1",
        mpmath.hyp1f1,
        each(moderate, moderate, real, inside=kummer_reachable),
        fraction=0.1,
    ),
    row("hyp1f1", mpmath.hyp1f1, converging(2), name="hyp1f1 at every scale", fraction=0.2),
    row("hyp2f1", mpmath.hyp2f1, converging(3), name="hyp2f1 at every scale", fraction=0.2),
    row(
        "hyp2f1",
        mpmath.hyp2f1,
        each(
            *(moderate, moderate, moderate, gauss_point),
            inside=lambda a, b, c, x: off_the_poles(c) and a * b * x != 0 and x < 1,
        ),
        fraction=0.05,
    ),
]
