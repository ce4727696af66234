"""The builtins, `math`, NumPy, SciPy and Numba."""

import bisect
import cmath
import math

import numba
import numpy as np
import scipy.linalg
import scipy.sparse.linalg
import scipy.spatial.distance
import scipy.special
import scipy.stats
from frontends.programs.listing import TABLE, program
from frontends.programs.state import Body


@program
def builtins(x):
    a, k = float(x[0]), int(x[1] * 10)
    kinds = (
        isinstance(x, np.ndarray),
        isinstance(a, float),
        np.isscalar(x[0]),
        hasattr(a, "__len__"),
    )
    numbers = abs(a), round(a), round(a, 1), divmod(k, 3), min(x), max(a, 0, x[2]), sum(x), -(a > 0)
    return kinds, numbers, k in (1, 2, 3), x[0].item() ** 2, x[:2].tolist(), complex(a, 1)


@program
def mathematics(x):
    a = abs(x[0]) + 0.1
    return (
        *(math.sqrt(a), math.exp(a), math.log(a, 2), math.atan2(a, x[1]), math.hypot(a, 1, x[2])),
        *(
            math.floor(x[3]),
            math.erf(a),
            math.gamma(a),
            math.isclose(a, 1),
            bisect.bisect([0, 1, 2], a),
            cmath.exp(1j * a),
        ),
    )


@program
def numpy_and_scipy(x):
    m = np.outer(x[:3], x[3:6]) + 9 * np.eye(3)
    clip = np.vectorize(lambda v: v if v > 0 else 0.0)
    return (
        *(np.linalg.solve(m, x[:3]), scipy.linalg.expm(m / 9), scipy.special.erf(x), clip(x)),
        scipy.stats.norm(x[0], scale=2).logpdf(x),
        *(scipy.stats.norm.cdf(x), scipy.stats.norm(1, 2).pdf(x), np.r_[x[0], 0, x[:2]]),
        *(np.polynomial.polynomial.polyval(x, [1, 2, 3]), TABLE[np.argmax(x)], np.float32(x[0])),
    )


@program
def sparse_matrices(x):
    rows, columns, values = [], [], []
    for i in range(12):
        for j in (i - 1, i):
            if j >= 0:
                rows.append(i), columns.append(j), values.append(x[j] + 9 * (i == j))
    lower = scipy.sparse.coo_matrix((values, (rows, columns))).tocsr()
    fixed = scipy.sparse.diags([1.0, 4.0, 2.0], [-1, 0, 2], shape=(12, 12), format="csc")
    both = scipy.sparse.diags(x) * lower.T + x[0] * fixed
    solved, info = scipy.sparse.linalg.cg(fixed.T * fixed, x, rtol=1e-15)
    return -both * x, scipy.sparse.linalg.splu(fixed).solve(fixed.dot(x) + 1), solved, info


@program
def sparse_solvers_shapes_and_order(x):
    a = scipy.sparse.diags(x * x + np.arange(1.0, 13))
    same = scipy.sparse.linalg.LinearOperator((12, 12), matvec=lambda v: a * v)
    return (
        scipy.sparse.linalg.spsolve(a.tocsc(), x[:, None]),
        scipy.sparse.linalg.cg(same, x[:, None], rtol=1e-15)[0],
        scipy.sparse.linalg.eigsh(a, 3, which="SA", return_eigenvectors=False),
        scipy.sparse.vstack([a, a**2]) * x,
    )


@program
def seeded_random_numbers(x):
    rng, y = np.random.default_rng(1), x.copy()
    for _ in range(6):
        y += rng.normal(0, abs(x[0]), 12)
    return y


@program
def random_numbers_in_loops_and_branches(x):
    rng, legacy, place, order = np.random.default_rng(1), np.random.RandomState(2), 0.0, x.copy()
    for _ in range(9):
        trial = place + x[0] * legacy.randn()
        if trial * x[1] > 0 or rng.random() < 0.5:
            place = trial + rng.integers(3) + rng.exponential(x[2] ** 2)
    rng.shuffle(order)
    return place, order, rng.poisson(x[3] ** 2), legacy.lognormal(x[4], 0.5, 2)


@program
def writes_to_an_object_that_values_choose(x):
    firms = {name: {"price": x[n], "stock": x[n : n + 2].copy()} for n, name in enumerate("abc")}
    bodies = [Body(x[n : n + 2].copy(), 1 + x[n] ** 2) for n in range(2)]
    for _ in range(5):
        cheapest = min(firms, key=lambda name: firms[name]["price"])
        firms[cheapest]["price"] += 0.7
        firms[cheapest]["stock"] *= 0.5
        heaviest = max(bodies, key=lambda body: body.mass)
        heaviest.mass /= 1.5
    ranked = sorted(firms.values(), key=lambda firm: firm["price"], reverse=True)
    ranked[0].update(price=9.0)
    return firms, ranked[1], heaviest is bodies[0], bodies[1].mass, sorted([x[0], 0.0, x[1]])


@program
def distances(x):
    points, distance = x.reshape(4, 3), scipy.spatial.distance
    return distance.cdist(points, points[:2]), distance.squareform(distance.pdist(points))


@numba.njit
def smooth(u, out):
    for i in numba.prange(1, len(u) - 1):
        out[i] = math.tanh(u[i - 1] + u[i + 1]) if u[i] > 0 else u[i]


@program
def a_numba_kernel(x):
    out = np.zeros_like(x)
    smooth(x, out)
    return out
