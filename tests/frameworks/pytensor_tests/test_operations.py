"""Each row is a graph, checked against PyTensor's own Python code, with its gradient."""

import inspect

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import Mode
from pytensor.ifelse import ifelse
from pytensor.scan.utils import until
from pytensor.tensor import fft, linalg, optimize, signal, special

from ferrule.bridges import pytensor_mode

REFERENCE = Mode("py", "fast_compile")
qr = getattr(linalg.qr, "qr", linalg.qr)  # In some versions, its module hides it.


def samples(seed):
    """The arguments that a row may name. The second seed changes shapes and integers too."""
    rng, n = np.random.default_rng(seed), 5 + seed
    root = rng.normal(size=(3, n, n))
    definite = root @ root.mT + np.eye(n)
    return {
        "s": np.array(0.7 - 1.1 * seed),
        "x": rng.normal(size=n),
        "y": rng.normal(size=n),
        "p": rng.uniform(0.1, 0.9, n),
        "q": rng.uniform(1.1, 4, n),
        "f": rng.normal(size=n).astype("float32"),
        "z": rng.normal(size=n) + 1j * rng.normal(size=n),
        "m": rng.normal(size=(n, 3)),
        "a": root[0],
        "c": definite[0],
        "cs": definite,
        "t": rng.normal(size=(3, n, 4)),
        "k": np.array(2 + seed),
        "j": np.array(-1 + 2 * seed, "int32"),
        "i": rng.integers(-3, 3, n),
        "u": rng.integers(0, 3, n).astype("uint8"),
        "b": np.arange(n) % (2 + seed) == 0,
    }


def scan(step, **options):
    return pytensor.scan(step, return_updates=False, **options)


def each(names, *operands):
    return [getattr(pt, name)(*operands) for name in names.split()]


def inner_function(x, y):
    u, v = pt.vectors("u", "v")
    return OpFromGraph([u, v], [u * pt.exp(v), pt.ones(u.shape[0] + 1) * v.sum()])(x, y)


def minimised(s):
    at = pt.scalar("at")
    best, _ = optimize.minimize(pt.cosh(at - s), at, optimizer_kwargs={"tol": 1e-12})
    return pytensor.graph.graph_replace(best, {at: pt.zeros((), "float64")})


def batched(function, x):
    row = x.type.clone(shape=x.type.shape[1:])()
    return pytensor.graph.vectorize_graph(function(row), {row: x})


DIFFERENTIABLE = {
    "elementary": lambda p: each("exp exp2 expm1 log log2 log10 log1p sqrt reciprocal sqr", p),
    "circular": lambda p: each("sin cos tan arcsin arccos arctan deg2rad rad2deg", p),
    "hyperbolic": lambda p, q: [*each("sinh cosh tanh arcsinh arctanh", p), pt.arccosh(q)],
    "binary": lambda x, q: each("add sub mul true_div maximum minimum arctan2 mod", x, q),
    "powers": lambda x, q, k: [q**x, x**3, x**k, q**-2, q**0.5, 2**x],
    "choices": lambda x, y, s: [pt.switch(x > y, x, s), pt.clip(x, -0.5, s), abs(x)],
    "error functions": lambda p: each("erf erfc erfcx erfinv erfcinv", p),
    "gamma functions": lambda q: [*each("gamma gammaln psi", q), pt.polygamma(2, q)],
    "sigmoids": lambda x, p: [*each("sigmoid softplus", 30 * x), pt.log1mexp(-p)],
    "incomplete gamma": lambda q, p: each("gammainc gammaincc", q, 6 * p),
    "incomplete beta": lambda q, p: pt.betainc(q, q[::-1], p),
    "hypergeometric": lambda q, p: pt.hyp2f1(q, 0.5, q + 1, p / 2),
    "bessel": lambda q: [*each("i0 i1 j0 j1", q), *each("iv ive jv kv kve", 1.5, q)],
    "owens_t": lambda x, y: pt.owens_t(x, y),
    "broadcasting": lambda x, m, s: x[:, None] * m + s,
    "single precision": lambda f, x: [pt.tanh(f) * 2, f * x, f.sum(), x.astype("float32")],
    "reductions": lambda t: each("sum prod max min mean var logsumexp", t, 1),
    "several axes": lambda t: each("sum prod max", t, (0, 2)) + each("sum min", t),
    "product with zeros": lambda x: pt.prod(x[1].set(0)),
    "running": lambda m: [m.cumsum(0), m.cumprod(1), m.cumsum()],
    "softmax": lambda m: [special.softmax(m, 0), special.log_softmax(m, -1)],
    "sort": lambda m: [pt.sort(m, 0), pt.sort(m)],
    "join": lambda x, m, s: [pt.concatenate([m, x[:, None]], 1), pt.stack([s, x[0]])],
    "split": lambda x, k: pt.split(x, [k, x.shape[0] - k], n_splits=2),
    "products": lambda x, m, a, t: [x @ m, a @ m, x @ x, pt.outer(x, x), t.mT @ t, m.T @ t],
    "einsum": lambda t, m: [pt.einsum("bnk,nb->k", t, m), pt.tensordot(t, m, [[1], [0]])],
    "inner function": inner_function,
    "sizes from shapes": lambda m, s: pt.ones(m.shape[0] + m.shape[1]) * s,
    "reshape": lambda t, k: [t.reshape((t.shape[0] * t.shape[1], -1)), t[0, :k].reshape((-1, k))],
    "alloc": lambda x, k, s: [pt.alloc(x, k, x.shape[0]), pt.full((k + 1, 2), s), pt.tile(x, k)],
    "shuffle": lambda t: [t.dimshuffle(2, "x", 0, 1), t.flatten(2), pt.roll(t, 2, 1)],
    "repeat": lambda x, m, k, u: [x.repeat(k), m.repeat(u, 0)],
    "pad": lambda x: [pt.pad(x, 2, mode) for mode in ("constant", "edge", "wrap")],
    "diagonals": lambda a, x, s: [
        pt.diag(x, 1),
        a.diagonal(-1),
        pt.fill_diagonal(a, s),
        pt.tril(a),
    ],
    "slices": lambda x, k, j: [x[:k], x[k:], x[j:k], x[::k], x[k::-1], x[j], x[k : k + 9]],
    "slices by shapes": lambda m: m[: m.shape[0] // 2, m.shape[1] - 2],
    "writes": lambda m, k, j, s: [m[:k].set(s), m[j, 1:].inc(s), m[k - 1 : k + 1, j].inc(m[:2, 0])],
    "gathers": lambda t, i, u: [t[i], t[:, i], t[i, :, u], t[u[:, None], i, 1:], t[None, 1, u]],
    "scatters": lambda m, x, i, u: [x[i].inc(x), m[i, u].inc(x), m[:, [2, 0]].set(x[:, None])],
    "masks": lambda x, m, t, b: [x[x > 0], m[m < 0], t[:, b], m[b, 1]],
    "masked writes": lambda x, m, b, s: [x[x > 0].set(s), m[b].inc(m[0]), x[b].set(x[b] ** 2)],
    "along an axis": lambda m: pt.take_along_axis(m, pt.argsort(m, 0), 0),
    "cholesky": lambda c, cs: [linalg.cholesky(cs), linalg.cholesky(c, lower=False)],
    "solve": lambda a, x, m, cs: [linalg.solve(a, x), linalg.solve(cs, m, b_ndim=2)],
    "structured solves": lambda c, x: [
        linalg.solve(c, x, assume_a=kind) for kind in ("sym", "pos", "tridiagonal")
    ],
    "triangular": lambda cs, x, m: [
        linalg.solve_triangular(cs, x, lower=True, b_ndim=1),
        linalg.solve_triangular(cs[0], m, trans=1, unit_diagonal=True),
    ],
    "inverses": lambda a, cs, m: [linalg.inv(cs), linalg.pinv(m), linalg.matrix_power(a, 3)],
    "determinants": lambda a, cs: [linalg.det(cs), linalg.slogdet(a)[1]],
    "eigenpairs": lambda c: [linalg.eigh(c)[0], linalg.eigh(c)[1] ** 2],
    "singular values": lambda m: [y**2 for y in linalg.svd(m, full_matrices=False)],
    "lu": lambda a, x: [*linalg.lu(a)[1:], linalg.lu_solve(linalg.lu_factor(a), x)],
    "matrix functions": lambda a, m: [linalg.expm(a), linalg.kron(a, m), linalg.block_diag(a, m)],
    "lyapunov": lambda a, c: linalg.solve_discrete_lyapunov(a / 9, c, method="bilinear"),
    "convolution": lambda x, m: [signal.convolve1d(m.T, x[:3], mode) for mode in ("full", "valid")],
    "fourier": lambda t: [fft.rfft(t[0]), fft.irfft(fft.rfft(t[0]) ** 2)],
    "ifelse": lambda s, x, y: ifelse(s > 0, [x * 2, s], [pt.exp(y), x.sum()]),
    "branches of two shapes": lambda s, x: ifelse(s > 0, x[:2], x),
    "map": lambda x, m: scan(lambda v, row: v * row, sequences=[x, m]),
    "recurrence": lambda x, s: scan(lambda v, h: pt.tanh(h * s + v), sequences=x, outputs_info=s),
    "last step": lambda x, a, k: scan(lambda h: pt.sin(a @ h), outputs_info=x, n_steps=k)[-1],
    "last steps": lambda x, k: scan(
        lambda h: [pt.sin(h), h.sum()], outputs_info=[x, None], n_steps=2 * k
    )[1][-2:],
    "taps": lambda x, y, s: scan(
        lambda before, after, old, new: s * old + pt.sin(new) * before + after,
        sequences={"input": x, "taps": [-1, 1]},
        outputs_info={"initial": y[:3], "taps": [-3, -1]},
    ),
    "backwards": lambda m: scan(pt.mul, sequences=m, outputs_info=m[0], go_backwards=True),
    "truncated gradient": lambda x, s: scan(
        pt.mul, sequences=x, outputs_info=s, truncate_gradient=2
    ),
    "until": lambda s: scan(lambda h: (h * 2, until(abs(h) > 3)), outputs_info=s, n_steps=20),
    "until, last": lambda s: scan(lambda h: (h * 2, until(abs(h) > 3)), outputs_info=s, n_steps=9)[
        -1
    ],
    "until, never": lambda x: scan(lambda v: (v * v, until(v > 99)), sequences=x),
    "nested loops": lambda m: scan(
        lambda row: scan(pt.mul, sequences=row, outputs_info=row[0])[-1], sequences=m
    ),
    "a size in a loop": lambda x, y, k: scan(lambda v: pt.sin(v * y)[:k], sequences=x),
    "a window in a loop": lambda x: scan(lambda n: x[n : n + 2].prod(), sequences=pt.arange(3)),
    "a window at the end": lambda x: scan(lambda n: x[n : n + 2].sum(), sequences=pt.arange(6)),
    "changing shapes": lambda x: scan(lambda n: (x[:n] ** 2).sum(), sequences=pt.arange(4)),
    "a branch in a loop": lambda x: scan(lambda v: ifelse(v > 0, pt.log(v), v), sequences=x),
    "second derivatives": lambda x: pytensor.grad(
        scan(lambda v, h: pt.sin(h * v), sequences=x, outputs_info=x[0]).sum(), x
    ),
    "hessian": lambda x: pytensor.gradient.hessian(pt.sin(x @ x), x),
}

OTHERS = {
    "rounding": lambda x: [
        *each("ceil floor trunc sign", x),
        x.round(),
        x.round("half_away_from_zero"),
    ],
    "comparisons": lambda x, i: each("lt le gt ge eq neq", x.round(), i),
    "not finite": lambda x: each("isnan isinf", pt.log(x.round())),
    "integers": lambda i, k, u: [i // k, i % -k, i**2, i / k, u - 1, u * i, pt.exp(u), abs(i)],
    "bits": lambda i, u, b: [i & u, i | u, i ^ u, ~i, ~b, b & (i > 0), b + b, b * b, b.sum()],
    "casts": lambda x: [(x * 3).astype(dtype) for dtype in ("int8", "bool", "complex128")],
    "complex": lambda z, x: [abs(z), z.real, z.imag, pt.angle(z), z.conj() * x, pt.complex(x, x)],
    "inverse functions": lambda q, p: [
        *each("gammaincinv gammainccinv", q, p),
        pt.betaincinv(q, 2, p),
    ],
    "logic": lambda t, i: [(t > 0).all(0), (t > 1).any(), i.all(), i.max(), i.prod()],
    "bitwise reductions": lambda i: [
        pt.elemwise.CAReduce(op)(i)
        for op in (pytensor.scalar.and_, pytensor.scalar.or_, pytensor.scalar.xor)
    ],
    "positions": lambda t: [t.argmax(), t.argmax((0, 2)), t.argmin(1), t.argsort(1)],
    "ranges": lambda k, j, s: [
        pt.arange(k),
        pt.arange(j, 9, k),
        pt.arange(s, 2, 0.3),
        pt.arange(k, j),
    ],
    "grids": lambda k, j, s: [pt.eye(k, 4, j), pt.linspace(0, s, k), pt.tri(k), pt.bartlett(k + 2)],
    "a size from data": lambda x: pt.zeros((x > 0).sum()),
    "shapes": lambda t, k: [t.shape, t.size, t.shape[k - 2], t[:, :k].shape],
    "nothing": lambda x, k: [x[:0].sum(), x[k:k], x[x > 99], scan(pt.exp, sequences=x[:0])],
    "nonzero": lambda m: (m > 0).nonzero(),
    "unique": lambda i: pt.unique(i, return_inverse=True, return_counts=True),
    "search": lambda x, y: [pt.searchsorted(x.sort(), y), pt.interp(y, x.sort(), x)],
    "counts": lambda u: pt.bincount(u),
    "choose": lambda u, m: pt.choose(u, m.T),
    "flat indices": lambda u, i, k: [
        *pt.unravel_index(u.astype("int64"), (k, 2)),
        pt.ravel_multi_index((i, i), (k, 4), "wrap", "F"),
    ],
    "permutations": lambda x, y: pt.permute_row_elements(x, y.argsort(), inverse=True),
    "without duplicates": lambda x, i: pt.inc_subtensor(x[i], 1, ignore_duplicates=True),
    "cho_solve": lambda cs, x: linalg.cho_solve((cs[1], False), x),
    "qr": lambda m: qr(m, mode="economic"),
    "failed cholesky": lambda c: linalg.cholesky(-c),
    "other factorisations": lambda a, m: [
        *linalg.lu(a, p_indices=True),
        *qr(m, pivoting=True),
        *linalg.schur(a),
        linalg.lstsq(m, a, -1)[0],
        linalg.eig(a)[0],
    ],
    "generalised eigenvalues": lambda cs: linalg.eigvalsh(cs[0], cs[1]),
    "an optimiser": minimised,
    "batched loops": lambda m: batched(
        lambda row: scan(pt.add, sequences=row, outputs_info=row[0]), m
    ),
    "batched indexing": lambda m, k: batched(lambda row: row[:k][::-1][0].set(row.argmax()), m),
}


def check(build, with_gradient):
    names = list(inspect.signature(build).parameters)
    first = samples(0)
    inputs = [pt.tensor(n, dtype=first[n].dtype, shape=(None,) * first[n].ndim) for n in names]
    outputs = build(*inputs)
    outputs = list(outputs) if isinstance(outputs, (list, tuple)) else [outputs]
    if with_gradient:
        cost = sum(pt.sin(output).sum() for output in outputs)
        floating = [x for x in inputs if x.dtype.startswith("float")]
        outputs += pytensor.grad(cost, floating, disconnected_inputs="ignore")
    ours, theirs = (
        pytensor.function(inputs, outputs, mode) for mode in (pytensor_mode(), REFERENCE)
    )
    for seed in (0, 1):
        values = [samples(seed)[name] for name in names]
        single = any(variable.dtype in ("float16", "float32") for variable in outputs)
        tolerance = 1e-3 if single else 1e-8
        for result, expected, output in zip(ours(*values), theirs(*values), outputs, strict=True):
            assert type(result) is np.ndarray and result.flags.writeable
            assert (result.dtype, result.shape) == (output.dtype, expected.shape)
            np.testing.assert_allclose(result, expected, rtol=tolerance, atol=tolerance / 100)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_value_and_gradient(name):
    check(DIFFERENTIABLE[name], with_gradient=True)


@pytest.mark.parametrize("name", OTHERS)
def test_value(name):
    check(OTHERS[name], with_gradient=False)
