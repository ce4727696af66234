"""Special functions of real arguments, under SciPy's names. Integers are taken as float64."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ferrule import nn, ops
from ferrule import numpy as xp
from ferrule.core.array import Array
from ferrule.core.source import located
from ferrule.nn import logsumexp
from ferrule.numpy.arguments import Axis, as_integer, numpy_function
from ferrule.numpy.promotion import align, promote_inexact
from ferrule.ops.checks import require_kind
from ferrule.ops.special import bessel, error_function, gamma_function, incomplete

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


def _real(name: str, *values: Any) -> list[Array]:
    arrays = promote_inexact(*values)
    require_kind(name, arrays[0].type, "f")
    return list(align(arrays))


def _published(operation: Callable[..., Array], name: str, arity: int) -> Callable[..., Array]:
    def function(*operands: Any) -> Array:
        if len(operands) != arity:
            raise TypeError(located(f"{name} takes {arity} arguments, not {len(operands)}."))
        return operation(*_real(name, *operands))

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Element by element, what `scipy.special.{name}` gives."
    return numpy_function(function)


def _public(primitive: ops.Elementwise) -> Callable[..., Array]:
    return _published(primitive, primitive.name, len(primitive.slopes))


def _of_order(primitive: ops.Elementwise, order: int) -> Callable[..., Array]:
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
betaln = _public(gamma_function.betaln)

xlogy = _public(incomplete.xlogy)
xlog1py = _public(incomplete.xlog1py)
gammainc = _public(incomplete.gammainc)
gammaincc = _public(incomplete.gammaincc)
gammaincinv = _public(incomplete.gammaincinv)
gammainccinv = _public(incomplete.gammainccinv)
betainc = _public(incomplete.betainc)
betaincinv = _public(incomplete.betaincinv)

i0, i0e, i1, i1e = map(_public, (bessel.i0, bessel.i0e, bessel.i1, bessel.i1e))
iv, jv, kv, yv = map(_public, (bessel.iv, bessel.jv, bessel.kv, bessel.yv))
j0, j1 = _of_order(bessel.jv, 0), _of_order(bessel.jv, 1)
k0, k1 = _of_order(bessel.kv, 0), _of_order(bessel.kv, 1)
y0, y1 = _of_order(bessel.yv, 0), _of_order(bessel.yv, 1)
exp1, expi = _public(bessel.exp1), _public(bessel.expi)
hyp1f1, hyp2f1 = _public(bessel.hyp1f1), _public(bessel.hyp2f1)

expit = _published(ops.logistic, "expit", 1)
log_expit = _published(nn.log_sigmoid, "log_expit", 1)


def logit(x: Any) -> Array:
    """`log(x / (1 - x))`, the inverse of `expit`."""
    (x,) = _real("logit", x)
    return xp.where(abs(x - 0.5) < 0.25, 2 * xp.arctanh(2 * x - 1), xp.log(x / (1 - x)))


def softmax(x: Any, axis: Axis = None) -> Array:
    """`exp(x)` scaled to sum to 1, over all axes by default."""
    return nn.softmax(x, axis)


def log_softmax(x: Any, axis: Axis = None) -> Array:
    """The log of `softmax`."""
    return nn.log_softmax(x, axis)


def polygamma(n: Any, x: Any) -> Array:
    """The `n`th derivative of `digamma`."""
    (x,) = _real("polygamma", x)
    if isinstance(n, int) and n in (0, 1):
        return (gamma_function.digamma, gamma_function.trigamma)[n](x)
    order = xp.asarray(n)
    require_kind("polygamma, as its order,", order.type, "iu")
    return gamma_function.polygamma(*align([order.astype(x.dtype), x]))


def zeta(x: Any, q: Any = None) -> Array:
    """Riemann's zeta function, or with `q`, Hurwitz's."""
    if q is None:
        return gamma_function.riemann_zeta(*_real("zeta", x))
    return gamma_function.zeta(*_real("zeta", x, q))


def gammasgn(x: Any) -> Array:
    """The sign of `gamma(x)`; NaN at the negative integers."""
    (x,) = _real("gammasgn", x)
    whole = xp.floor(x)
    sign = xp.where(xp.signbit(x) & ((whole % 2 == 1) | (x == 0)), -1, xp.ones_like(x))
    return xp.where(xp.isnan(x) | ((x < 0) & (x == whole)), math.nan, sign)


def beta(a: Any, b: Any) -> Array:
    """`gamma(a) * gamma(b) / gamma(a + b)`."""
    a, b = _real("beta", a, b)
    size = xp.exp(betaln(a, b))
    sign = gammasgn(a) * gammasgn(b) * gammasgn(a + b)
    return xp.where(xp.isnan(sign), size, size * sign)  # at a pole, the size is 0 or infinity


def multigammaln(a: Any, d: int) -> Array:
    """The log of the multivariate gamma function in `d` dimensions."""
    (a,), d = _real("multigammaln", a), as_integer(d, "the dimension of multigammaln")
    terms = gammaln(a[..., None] - xp.arange(d, dtype=a.dtype) / 2)
    return xp.sum(terms, -1) + d * (d - 1) / 4 * math.log(math.pi)


def factorial(n: Any) -> Array:
    """`gamma(n + 1)`, as a float; 0 for negative `n`."""
    (n,) = _real("factorial", n)
    return xp.where(n < 0, 0, gamma(n + 1))


def comb(N: Any, k: Any, *, repetition: bool = False) -> Array:
    """The number of ways to choose `k` of `N` things, as a float that may be off by rounding."""
    n, k = _real("comb", N, k)
    n = xp.where((n == 0) & (k == 0), 0, n + k - 1) if repetition else n
    return xp.where((k < 0) | (k > n), 0, xp.exp(-betaln(n - k + 1, k + 1)) / (n + 1))


def entr(x: Any) -> Array:
    """`-x * log(x)`; minus infinity for negative `x`."""
    (x,) = _real("entr", x)
    return xp.where(x < 0, -math.inf, -xlogy(x, x))


def rel_entr(p: Any, q: Any) -> Array:
    """`p * log(p / q)`, which is 0 at `p = 0`; infinity outside its domain."""
    p, q = _real("rel_entr", p, q)
    outside = (p < 0) | (q < 0) | (((q == 0) | (p == math.inf)) & (p > q))
    close = abs(p - q) < 0.5 * q
    inside = xp.where(close, p * xp.log1p((p - q) / q), xlogy(p, p) - xlogy(p, q))
    return xp.where(outside & ~xp.isnan(p) & ~xp.isnan(q), math.inf, inside)


def kl_div(p: Any, q: Any) -> Array:
    """`rel_entr(p, q) - p + q`."""
    p, q = _real("kl_div", p, q)
    entropy = rel_entr(p, q)
    return xp.where(entropy == math.inf, entropy, entropy - p + q)
