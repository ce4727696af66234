"""Special functions of real arguments, under SciPy's names. Integers are taken as float64."""

from __future__ import annotations

import math
from collections.abc import Callable

from ferrule import nn
from ferrule import numpy as xp
from ferrule import primitives as prims
from ferrule.core.array import Array
from ferrule.core.source import located
from ferrule.nn import logsumexp
from ferrule.numpy.arguments import Axis, as_integer, numpy_function
from ferrule.numpy.promotion import align, promote_inexact
from ferrule.primitives.checks import require_kind
from ferrule.primitives.special import (
    bessel,
    error_function,
    gamma_function,
    gamma_ratios,
    hypergeometric,
    incomplete,
    logarithms,
    quantiles,
)
from ferrule.primitives.special.building import FLOAT64
from ferrule.primitives.special.densities import log_binomial_coefficient
from ferrule.primitives.special.zeta import hurwitz_zeta
from ferrule.typing import ArrayLike

__all__ = [
    "beta",
    "betainc",
    "betaincinv",
    "betaln",
    "comb",
    "dawsn",
    "digamma",
    "entr",
    "erf",
    "erfc",
    "erfcinv",
    "erfcx",
    "erfinv",
    "exp1",
    "expi",
    "expit",
    "factorial",
    "gamma",
    "gammainc",
    "gammaincc",
    "gammainccinv",
    "gammaincinv",
    "gammaln",
    "gammasgn",
    "hyp1f1",
    "hyp2f1",
    "i0",
    "i0e",
    "i1",
    "i1e",
    "iv",
    "j0",
    "j1",
    "jv",
    "k0",
    "k1",
    "kl_div",
    "kv",
    "log_expit",
    "log_ndtr",
    "log_softmax",
    "logit",
    "logsumexp",
    "multigammaln",
    "ndtr",
    "ndtri",
    "polygamma",
    "psi",
    "rel_entr",
    "softmax",
    "xlog1py",
    "xlogy",
    "y0",
    "y1",
    "yv",
    "zeta",
]


def _real(name: str, *values: ArrayLike) -> list[Array]:
    arrays = promote_inexact(*values)
    require_kind(name, arrays[0].type, "f")
    return list(align(arrays))


def _published(operation: Callable[..., Array], name: str, arity: int) -> Callable[..., Array]:
    def function(*operands: ArrayLike) -> Array:
        if len(operands) != arity:
            raise TypeError(located(f"{name} takes {arity} arguments, not {len(operands)}."))
        return operation(*_real(name, *operands))

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Element by element, what `scipy.special.{name}` gives."
    return numpy_function(function)


def _public(primitive: prims.Elementwise) -> Callable[..., Array]:
    return _published(primitive, primitive.name, primitive.arity)


def _of_order(primitive: prims.Elementwise, order: int) -> Callable[..., Array]:
    return _published(lambda x: primitive(order, x), f"{primitive.name[0]}{order}", 1)


erf = _public(error_function.erf)
erfc = _public(error_function.erfc)
erfcx = _public(error_function.erfcx)
erfinv = _public(error_function.erfinv)
erfcinv = _public(error_function.erfcinv)
ndtr = _public(error_function.ndtr)
log_ndtr = _public(error_function.log_ndtr)
ndtri = _public(error_function.ndtri)
dawsn = _public(error_function.dawsn)

gamma = _public(gamma_function.gamma)
gammaln = _public(gamma_function.gammaln)
digamma = psi = _public(gamma_function.digamma)
betaln = _public(gamma_ratios.betaln)

xlogy, xlog1py = _public(logarithms.xlogy), _public(logarithms.xlog1py)
gammainc = _published(incomplete.gammainc, "gammainc", 2)
gammaincc = _published(incomplete.gammaincc, "gammaincc", 2)
betainc = _published(incomplete.betainc, "betainc", 3)
gammaincinv = _published(quantiles.gammaincinv, "gammaincinv", 2)
gammainccinv = _published(quantiles.gammainccinv, "gammainccinv", 2)
betaincinv = _published(quantiles.betaincinv, "betaincinv", 3)

i0, i0e, i1, i1e = map(_public, (bessel.i0, bessel.i0e, bessel.i1, bessel.i1e))
iv, jv, kv, yv = map(_public, (bessel.iv, bessel.jv, bessel.kv, bessel.yv))
j0, j1 = _of_order(bessel.jv, 0), _of_order(bessel.jv, 1)
k0, k1 = _of_order(bessel.kv, 0), _of_order(bessel.kv, 1)
y0, y1 = _of_order(bessel.yv, 0), _of_order(bessel.yv, 1)
exp1, expi = _public(bessel.exp1), _public(bessel.expi)
hyp1f1, hyp2f1 = _public(hypergeometric.hyp1f1), _public(hypergeometric.hyp2f1)

expit = _published(prims.logistic, "expit", 1)
log_expit = _published(nn.log_sigmoid, "log_expit", 1)


def logit(x: ArrayLike) -> Array:
    """`log(x / (1 - x))`, the inverse of `expit`."""
    (x,) = _real("logit", x)
    return xp.where(abs(x - 0.5) < 0.25, 2 * xp.arctanh(2 * x - 1), xp.log(x / (1 - x)))


def softmax(x: ArrayLike, axis: Axis = None) -> Array:
    """`exp(x)` scaled to sum to 1, over all axes by default."""
    return nn.softmax(x, axis)


def log_softmax(x: ArrayLike, axis: Axis = None) -> Array:
    """The log of `softmax`."""
    return nn.log_softmax(x, axis)


def polygamma(n: ArrayLike, x: ArrayLike) -> Array:
    """The `n`th derivative of `digamma`."""
    (x,) = _real("polygamma", x)
    if isinstance(n, int) and n in (0, 1):
        return (gamma_function.digamma, gamma_function.trigamma)[n](x)
    order = xp.asarray(n)
    require_kind("polygamma, as its order,", order.type, "iu")
    return gamma_function.polygamma(*align([order.astype(x.dtype), x]))


def zeta(x: ArrayLike, q: ArrayLike | None = None) -> Array:
    """Riemann's zeta function, or with `q`, Hurwitz's."""
    if q is None:
        return gamma_function.riemann_zeta(*_real("zeta", x))
    return hurwitz_zeta(*_real("zeta", x, q))


def gammasgn(x: ArrayLike) -> Array:
    """The sign of `gamma(x)`; NaN at the negative integers."""
    return gamma_function.gamma_sign(*_real("gammasgn", x))


def beta(a: ArrayLike, b: ArrayLike) -> Array:
    """`gamma(a) * gamma(b) / gamma(a + b)`."""
    first, second = _real("beta", a, b)
    wide = first.astype(FLOAT64), second.astype(FLOAT64)
    return (xp.exp(betaln(*wide)) * gamma_ratios.beta_sign(*wide)).astype(first.dtype)


def multigammaln(a: ArrayLike, d: int) -> Array:
    """The log of the multivariate gamma function in `d` dimensions."""
    (a,), d = _real("multigammaln", a), as_integer(d, "the dimension of multigammaln")
    terms = gammaln(a[..., None] - xp.arange(d, dtype=a.dtype) / 2)
    return xp.sum(terms, -1) + d * (d - 1) / 4 * math.log(math.pi)


def factorial(n: ArrayLike) -> Array:
    """`gamma(n + 1)`, as a float; 0 for negative `n`."""
    (n,) = _real("factorial", n)
    return xp.where(n < 0, 0, gamma(n + 1))


def comb(N: ArrayLike, k: ArrayLike, *, repetition: bool = False) -> Array:
    """The number of ways to choose `k` of `N` things, as a float that may be off by rounding."""
    n, k = _real("comb", N, k)
    dtype, n, k = n.dtype, n.astype(FLOAT64), k.astype(FLOAT64)
    left_out = xp.where((n == 0) & (k == 0), 0, n - 1) if repetition else n - k
    ways = xp.exp(log_binomial_coefficient(*align([k, left_out])))
    return xp.where((k < 0) | (left_out < 0), 0, ways).astype(dtype)


def entr(x: ArrayLike) -> Array:
    """`-x * log(x)`; minus infinity for negative `x`."""
    (x,) = _real("entr", x)
    return xp.where(x < 0, -math.inf, -xlogy(x, x))


def rel_entr(p: ArrayLike, q: ArrayLike) -> Array:
    """`p * log(p / q)`, which is 0 at `p = 0`; infinity outside its domain."""
    return logarithms.rel_entr(*_real("rel_entr", p, q))


def kl_div(p: ArrayLike, q: ArrayLike) -> Array:
    """`rel_entr(p, q) - p + q`."""
    return logarithms.kl_div(*_real("kl_div", p, q))
