"""The namespace as a table: expressions that mean the same whether `xp` is NumPy or Ferrule."""

import numpy as np

_rng = np.random.default_rng(0)

ARRAYS = {
    "s": np.array(1.5),
    "v": _rng.normal(size=5),
    "w": _rng.uniform(0.1, 0.9, 5),
    "m": _rng.normal(size=(4, 5)),
    "sq": _rng.normal(size=(4, 4)),
    "t": _rng.normal(size=(3, 4, 5)),
    "f": _rng.normal(size=(4, 5)).astype(np.float32),
    "h": _rng.normal(size=5).astype(np.float16),
    "z": _rng.normal(size=5) + 1j * _rng.normal(size=5),
    "n": np.array([3, -1, 0, 4, -2]),
    "i": np.array([[100, -7, 3, 0, 90], [90, 5, -3, 1, 100]], np.int8),
    "u": np.array([200, 1, 0, 7, 255], np.uint8),
    "b": np.array([True, False, True, True, False]),
    "odd": np.array([np.nan, np.inf, -np.inf, -0.0, 2.5]),
    "holes": np.array([[1, np.nan, 3, -2], [np.nan, 5, 0.5, 4], [np.nan] * 4]),
    "long": np.sort(_rng.normal(size=37)),
    "ties": np.array([1 + 2j, 1 - 1j, 3j, 1 + 2j, -1 + 5j]),
    "nothing": np.zeros((0, 3)),
}

UNARY = """
    abs absolute acos acosh angle arccos arccosh arcsin arcsinh arctan arctanh around asin asinh
    atan atanh cbrt ceil conj conjugate copy cos cosh deg2rad degrees exp exp2 expm1 fabs fix floor
    imag isfinite isinf isnan isneginf isposinf log log10 log1p log2 logical_not modf nan_to_num
    negative positive rad2deg radians real reciprocal rint round sign signbit sin sinc sinh sqrt
    square tan tanh trunc frexp spacing iscomplex isreal
""".split()  # noqa: SIM905
BINARY = """
    add arctan2 atan2 copysign divide divmod equal float_power floor_divide fmax fmin fmod greater
    greater_equal heaviside hypot isclose less less_equal logaddexp logaddexp2 logical_and
    logical_or logical_xor maximum minimum mod multiply nextafter not_equal pow power remainder
    subtract true_divide
""".split()  # noqa: SIM905
BITWISE = """
    bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor left_shift right_shift
    gcd lcm
""".split()  # noqa: SIM905

_WRITTEN = {
    "conversion": """
        xp.asarray([[s, 1], [2, v[0]]]); xp.array([f[0], f[1]]); xp.array([f[0, 0], 1.0])
        xp.array([s, 2], dtype="float32"); xp.array(v, ndmin=3); xp.asarray((n, v)); xp.asarray([])
        xp.asarray(2**63); xp.asarray(True); xp.asarray([1, 2], complex); xp.astype(v, xp.int32)
        z.astype(bool); xp.asarray(range(3)); xp.asarray(m, xp.float16)
    """,
    "constants": """
        xp.zeros(3); xp.ones((2, 0), int); xp.full((2, 5), v); xp.full(2, 7); xp.full((), s, "f4")
        xp.zeros_like(i); xp.ones_like(f, shape=3); xp.full_like(n, 2.5); xp.zeros_like(b, float)
        0 * xp.empty(2, int); 0 * xp.empty_like(n); xp.ones(xp.prod(xp.array(m.shape))); xp.eye(3)
        xp.eye(2, 4, 1, int); xp.eye(3, k=-5); xp.identity(2, "f4"); xp.tri(3, 4, -1)
    """,
    "ranges": """
        xp.arange(4); xp.arange(7, -2, -3); xp.arange(3, 1); xp.arange(0.1, 1, 0.2); xp.arange(2.0)
        xp.arange(5, dtype="f4"); xp.arange(-3, 3, 1.5, dtype=int); xp.arange(m.size, step=6)
        xp.arange(np.int32(3)); xp.arange(stop=3); xp.arange(2**62, 2**62 + 3); xp.linspace(0, 1)
        xp.linspace(s, 3, 4, False, True); xp.linspace(v, 2, 3, axis=1)
        xp.linspace(2, 3, 1, retstep=True); xp.linspace(0, 1, 0); xp.linspace(-3, 3, 5, dtype=int)
        xp.linspace(f[0], 1, 3); xp.linspace(0, 1j, 3); xp.logspace(0, 2, 3)
        xp.logspace(s, 1, 4, base=w); xp.meshgrid(v, n[:2], u[:3])
        xp.meshgrid(v, n[:2], indexing="ij", sparse=True); xp.meshgrid(v); xp.indices((2, 3))
        xp.indices((2, 3), sparse=True)
    """,
    "operators": """
        f + 1; 2.5 * f; f - v; 1 / i; i // 2; 7 % u; -u; +f; abs(i); ~b; ~u; b + b; b * 2; i + u
        b & True; u | 8; 3 ^ n; 1 << u; i >> 1; f * 1j; f * np.float64(2); np.ones(5, "f4") * h
        v + [1, 2, 3, 4, 5]; u / 300; divmod(n, 2); divmod(7.5, w); m[:, None] * m; nothing + 1
        f ** 2; v ** -3; w ** 0.5; w ** 2.0; n ** 2.0; i ** 3; 2 ** u; 2.0 ** n; w ** v; z ** 2
        w ** 100; n ** 0; u < 300; u == -1; -1 < u; i >= 2**70; n > 0.5; f == 0.1; i != u; b < 2
        z == z; xp.invert(n); xp.bitwise_not(b); xp.bitwise_invert(u)
    """,
    "elementwise": """
        xp.where(b, f, 0); xp.where(n, 1, 2.0); xp.where(m > 0, v, s); xp.where(True, i, u)
        xp.select([v > 0, b], [m, 2], -1); xp.clip(m, -0.5, w); xp.clip(i, None, 5)
        xp.clip(u, -3, 300); xp.clip(f, min=0); xp.clip(n, 0.5, 2); xp.clip(odd, 3, 1); v.clip(0)
        xp.clip(v, None, None); xp.round(m, 2); xp.round(i, -1); xp.round(z, 1)
        xp.round(100 * v, -1); xp.rint(z); xp.angle(z, deg=True)
        xp.nan_to_num(odd, nan=1, posinf=2, neginf=3); xp.nan_to_num(z / n)
        xp.isclose(odd, odd, equal_nan=True); xp.isclose(v, v + 0.01, atol=w / 40); xp.isclose(z, 1)
        xp.isnan(z / n); xp.isinf(z / n); xp.isfinite(z / n); z.real; z.imag; z.conj(); abs(z)
        xp.sinc(w / 5); xp.sinc(f); xp.reciprocal(n[:2]); xp.sign(z); abs(b); xp.floor(b)
    """,
    "sums": """
        xp.sum(t); t.sum((0, -1), keepdims=True); xp.sum(i); xp.sum(u); xp.sum(b)
        xp.sum(i, 0, "i1"); xp.sum(m, 1, where=b, initial=2); xp.sum(nothing, 0); xp.sum(s)
        xp.sum(m, ()); xp.sum(z); xp.sum(b, dtype=bool); xp.sum([s, s]); xp.sum(xp.ones(5000, "f2"))
        xp.prod(i, 0); m.prod(1); xp.prod(v, where=b, initial=3); xp.prod(nothing)
        xp.count_nonzero(i, 1, keepdims=True); xp.cumsum(m); i.cumsum(1); xp.cumsum(b); xp.cumsum(s)
        m.cumprod(0); xp.cumprod(u, dtype="f4"); xp.cumulative_sum(m, axis=1, include_initial=True)
        xp.cumulative_prod(v, include_initial=True)
    """,
    "extremes": """
        xp.max(t, 1); t.min((0, 2), keepdims=True); xp.amax(i); xp.amin(b); xp.max(odd)
        xp.ptp(m, 0); xp.max(m, 1, where=b, initial=0); xp.min(nothing, 0, initial=4)
        xp.max(nothing, 1); xp.any(n); (m > 0).all(0); xp.all(nothing)
        xp.any(m > 1, 1, keepdims=True, where=b); xp.argmax(m); t.argmin(1)
        xp.argmax(t, keepdims=True); xp.argmin(i, -1, keepdims=True); xp.argmax(b); xp.argmax(s)
        xp.allclose(v, v + 1e-12); xp.array_equal(v, m); xp.array_equal(odd, odd)
        xp.array_equal(odd, odd, equal_nan=True)
    """,
    "statistics": """
        xp.mean(t, (1, 2)); i.mean(); xp.mean(f, 0, keepdims=True); xp.mean(h); xp.mean(b)
        xp.mean(z); xp.mean(f, 1, where=b); xp.mean(nothing, 0); xp.mean(n, dtype="f4")
        xp.var(t, 1); xp.var(z); f.std(1, ddof=1); xp.var(i, correction=1)
        xp.std(m, 1, keepdims=True, where=b); xp.var(h); xp.var(v, ddof=7); xp.var(f, dtype="f8")
        xp.average(m, 1, w); xp.average(i, 0, returned=True)
        xp.average(t, (2, 1), abs(m.T), True, keepdims=True); xp.average(n, weights=u)
        xp.linalg.norm(t); xp.linalg.norm(z); xp.linalg.norm(f, axis=1, keepdims=True)
        xp.linalg.norm(i); [xp.linalg.norm(v, p) for p in (0, 1, 2, 3, -1, 0.5, xp.inf, -xp.inf)]
        xp.linalg.norm(n, -2)
        [xp.linalg.norm(t, p, (2, 0)) for p in ("fro", 1, -1, xp.inf, -xp.inf)]
        xp.linalg.vector_norm(t, axis=(0, 2), ord=1)
    """,
    "products": """
        m @ v; v @ v; sq[0] @ m; sq @ m; t @ v; sq[0] @ t; sq @ t; t @ m.T; t[:, None] @ t.mT; b @ b
        i @ f.T; np.ones((2, 4)) @ m; xp.matmul(nothing.T, nothing); xp.dot(t, t.mT); xp.dot(2, f)
        m.dot(v); xp.vdot(z, z); xp.vdot(m, f); xp.inner(t, m); xp.inner(s, v); xp.outer(i, v)
        xp.vecdot(z, m); xp.vecdot(m, m[:, :1], axis=0); xp.tensordot(t, m); xp.tensordot(v, n, 0)
        xp.tensordot(t, m, ([2, 1], [1, 0])); xp.tensordot(t, m, (1, 0)); xp.kron(i, m)
        xp.kron(v, sq); xp.cross(m[:, :3], v[:3]); xp.cross(t, t[::-1], axis=0)
        xp.cross(t, v[:3], axisa=0, axisc=1); xp.trace(sq); xp.trace(t, 1, 2, 1); xp.trace(i)
        xp.tensordot(m, f, np.array([[0], [0]]))
    """,
    "einsum": """
        xp.einsum("ij,kj->ik", m, f); xp.einsum("ii", sq); xp.einsum("ii->i", sq)
        xp.einsum("ba", m); xp.einsum("...j,j", t, v); xp.einsum("i...,...->...", t, v)
        xp.einsum("ijk->", t); xp.einsum("ij,ij->i", m, m[:, :1]); xp.einsum(",i->i", s, v)
        xp.einsum("ij->j", i); xp.einsum("bij,ik,kl,j->lb", t, sq, m, v)
        xp.einsum("i,i,i", v, w, z, optimize=False)
        xp.einsum("ij,jk,kl", sq, sq, m, optimize=["einsum_path", (1, 2), (0, 1)])
        xp.einsum("...j,...j,j->...", t, m, v, optimize=True); xp.einsum("iji->j", t[:, :, :3])
        xp.einsum(m, [0, 1], v, [1]); xp.einsum(t, [..., 1], [1, ...]); xp.einsum("i,i", b, b)
    """,
    "shapes": """
        t.reshape(-1, 6); xp.reshape(t, 60); m.reshape((5, 4), order="F"); s.reshape(1, 1)
        t.ravel(); xp.ravel(m, "F"); m.flatten(); nothing.reshape(-1, 1); t.T; t.mT
        t.transpose(1, 2, 0); m.transpose(); xp.transpose(t, (-1, 0, 1)); xp.permute_dims(m, (1, 0))
        xp.matrix_transpose(t); xp.swapaxes(t, 0, -1); xp.moveaxis(t, (0, 1), (-1, 0))
        xp.squeeze(t[:1, :, :1]); t[:1, :1].squeeze(1); xp.expand_dims(m, (0, -1)); xp.atleast_1d(s)
        xp.atleast_2d(s, v); xp.atleast_3d(s, v, m, t); xp.broadcast_to(v, (2, 5))
        xp.broadcast_arrays(v, m[:, :1], 1); xp.flip(t); xp.flip(t, (2, 0)); xp.flipud(m)
        xp.fliplr(m); xp.rot90(m); xp.rot90(t, -1, (2, 0)); xp.roll(m, 7)
        xp.roll(t, (1, -2), (0, 2)); xp.roll(m, (1, 2), 1); xp.roll(m, 1, (0, 1)); xp.roll(v, n[1])
        xp.roll(v, n[2]); xp.roll(nothing, 1, 0)
    """,
    "joining": """
        xp.concatenate([m, i]); xp.concat([m, sq], axis=-1); xp.concatenate([m, s], None)
        xp.concatenate(t); xp.concatenate([n, u], dtype="f4"); xp.stack([v, n], -1)
        xp.stack([s, 1]); xp.vstack([v, m]); xp.hstack([v, s]); xp.hstack([m, sq])
        xp.dstack([m, f]); xp.append(m, s); xp.column_stack([v, m.T]); xp.split(m, 2)
        xp.split(v, [1, -1, 9]); xp.array_split(t, 3, 2); xp.vsplit(m, 2); xp.hsplit(m, [2])
        xp.dsplit(t, 5); xp.unstack(i, axis=1); xp.tile(v, 2); xp.tile(m, (2, 1, 3)); xp.tile(m, 0)
        xp.repeat(m, 2); m.repeat(3, 0); xp.repeat(s, 2); xp.repeat(m, [1, 0, 2, 1], 0)
        xp.repeat(v, [2]); xp.diff(m); xp.diff(t, 2, 1); xp.diff(b); xp.diff(v, 7)
        xp.diff(m, prepend=0, append=sq)
    """,
    "padding": """
        xp.pad(m, 1); xp.pad(i, (1, 2), constant_values=7); xp.pad(v, 2, constant_values=s)
        xp.pad(m, ((0, 1), (2, 0)), constant_values=((1, 2), (3, 4)))
        xp.pad(m, 1, constant_values=(1, 2)); xp.pad(m, np.array([[1], [2]])); xp.pad(nothing, 1)
        xp.pad(v, 0)
        [xp.pad(m, ((2, 3), (0, 4)), mode) for mode in ("edge", "wrap", "reflect", "symmetric")]
        [xp.pad(v[:3], (8, 11), mode) for mode in ("edge", "wrap", "reflect", "symmetric")]
        xp.pad(v[:1], 2, "reflect"); xp.pad(b[1:], 1, "mean", stat_length=2)
        xp.pad(xp.append(odd[:1], v), 2, "reflect", reflect_type="odd")
        xp.pad(xp.append(v, odd[1]), (3, 0), "symmetric", reflect_type="odd")
    """,
    "matrices": """
        xp.tril(m); xp.triu(t, 1); xp.tril(b, -1); xp.diag(v); xp.diag(b, 2); xp.diag(n, -1)
        xp.diag(m, 1); xp.diagflat(i[:, :2]); [xp.diagonal(m, k) for k in (-9, -3, 0, 2, 5)]
        t.diagonal(1, 2, 0); xp.diagonal(nothing)
    """,
    "picking": """
        xp.take(m, n); m.take(n, 1); xp.take(m, 2, 0); xp.take(v, i, mode="wrap"); xp.take(v, [])
        xp.take(v, i, mode="clip"); xp.take(v, b); xp.take_along_axis(m, n[None], 1)
        xp.take_along_axis(t, t.argsort(1), 1); xp.take_along_axis(m, n, None)
        xp.take_along_axis(m[:1], xp.stack([n, n]), 1); xp.sort(m); xp.sort(t, 0); xp.sort(i, None)
        xp.sort(odd); xp.sort(z); xp.argsort(i, stable=True); xp.argsort(m, None)
        xp.nonzero(xp.eye(3)); xp.where(np.array([0, 2, 1]))
    """,
    "keywords and methods of ufuncs": """
        xp.add(f, 1, dtype="f8"); xp.sqrt(n * n, dtype="f4"); xp.multiply(i, u, dtype="i8")
        xp.less(n, 2, dtype=bool); xp.power(f, 2, dtype=complex); xp.divmod(n, 2, dtype=float)
        xp.add.reduce(m); xp.multiply.reduce(i, 1); xp.maximum.reduce(t, (0, 2), keepdims=True)
        xp.logaddexp.reduce(m, 1); xp.subtract.reduce(v, initial=3); xp.bitwise_or.reduce(u)
        xp.logaddexp.reduce(nothing); xp.logical_and.reduce(i); xp.gcd.reduce(i, None)
        xp.add.accumulate(m, 1); xp.maximum.accumulate(m); xp.logical_or.accumulate(i, 1)
        xp.minimum.accumulate(nothing); xp.subtract.outer(v, i)
        xp.float32(v); xp.int8(n); xp.bool(n); xp.complex64([s, 1])
    """,
    "complex order": """
        ties < z; ties[:, None] <= ties; ties[:, None] > ties; ties >= 1; xp.maximum(ties, 1)
        xp.minimum(z, ties); xp.fmax(z / n, z); ties.max(); xp.min(xp.stack([z, ties]), 0)
        ties.argmax(); ties.argmin(); xp.max(ties, initial=4, where=b); xp.clip(ties, 0, 1)
        xp.searchsorted(xp.sort(ties), z); xp.unique(xp.array([1j, 2, 1j])); xp.sort_complex(i)
    """,
    "bits": """
        xp.bitwise_count(i); xp.bitwise_count(n * 2**55 - 1); xp.ldexp(v, n); xp.ldexp(f, 3)
        xp.ldexp(odd, 5000); xp.ldexp(w, -1074) * 1e300 * 1e20; xp.frexp(w * 1e-200 * 1e300)
        xp.ldexp(w * 1e300, -2000) * 1e300; xp.packbits(m > 0); xp.packbits(i, 1, "little")
        xp.unpackbits(u); xp.unpackbits(u[:, None], 1, 11, "little"); xp.unpackbits(u, count=-3)
        v.view("i8"); n.view("u2"); u[:4].view("i2"); z.view("f8"); m[:, :4].view(complex)
        b.view("i1"); xp.frombuffer(b"abcd", "u2"); xp.fromiter(iter(v), "f4", 3)
        xp.ascontiguousarray(s); xp.asanyarray(v)
    """,
    "searching": """
        xp.searchsorted(long, m); xp.searchsorted(long, long[::3], "right"); long.searchsorted(odd)
        xp.searchsorted(xp.sort(odd), odd, "right"); xp.searchsorted(v, 0, sorter=v.argsort())
        xp.searchsorted(long[:0], v); xp.digitize(m, long); xp.digitize(n, [3, 0, -1], True)
        xp.isin(i, n); xp.isin(odd, odd, invert=True); xp.isin(n, n.astype("u8")); xp.isin(v, [])
        xp.choose(n % 3, [v, w, 1]); xp.choose(n, [m, 2], mode="clip"); xp.lexsort([v, b])
        xp.choose(n, [v, w], mode="wrap"); xp.lexsort(t > 0, 0); xp.partition(v, 2)[2]
        xp.argpartition(m, (1, -1), 0)[1]; xp.compress([0, 1, 1], m, 1); xp.extract(xp.eye(4), sq)
        xp.argwhere(xp.eye(2, 3)); xp.flatnonzero([0, 2, 1]); xp.argwhere(3)
    """,
    "sets": """
        xp.unique([[3, 1], [1, 2]], True, True, True); xp.unique([1, np.nan, np.nan]); xp.unique([])
        xp.unique([[1, 0, 1], [2, 2, 2]], True, True, True, 1); xp.sort(xp.unique_values([2, 1, 2]))
        xp.unique_all([1, 2, 2]); xp.unique_counts([np.nan] * 2); xp.unique_inverse([[1], [2]])
        xp.union1d([3, 1], [[1.5]]); xp.intersect1d([3, 1, 1, 5], [1, 9, 3], return_indices=True)
        xp.setdiff1d([3, 1, 1, 5], [5]); xp.setxor1d([3, 1, 1], [3, 4]); xp.intersect1d([1], [])
    """,
    "quantiles": """
        xp.median(m); xp.median(f, 0); xp.median(t, (0, 2), keepdims=True); xp.median(i, 1)
        xp.median(odd[1:]); xp.median(holes, 1); xp.quantile(t, w, 1); xp.quantile(f, 0.3)
        xp.percentile(m, [[0, 100]], 0, keepdims=True); xp.nanmedian(holes, 1); xp.quantile(s, 1.0)
        xp.nanquantile(holes, [0.2, 1], 0); xp.nanpercentile(holes, 40); xp.median(nothing, 0)
        xp.quantile(m, w, 1, method="inverted_cdf", weights=w)
    """,
    "ignoring NaN": """
        xp.nansum(holes, 1); xp.nanprod(holes); xp.nancumsum(holes, 0); xp.nancumprod(holes)
        xp.nanmax(holes, 1); xp.nanmin(holes, 0, keepdims=True); xp.nanmax(holes, 1, initial=2)
        xp.nanargmax(holes); xp.nanargmin(holes, 0); xp.nanmax(i)
        xp.nanmean(holes, 1); xp.nanvar(holes, 0, ddof=1); xp.nanstd(holes); xp.nanmean(i)
        xp.nanmean(holes, 0, where=b[:4]); xp.var(v, mean=xp.ones(1))
    """,
    "histograms": """
        xp.bincount([0, 3, 3]); xp.bincount([0, 3, 3, 1, 0], v, 6); xp.histogram(m)
        xp.histogram(f, 3, density=True); xp.histogram(n, [-2, 0, 3], weights=w)
        xp.histogram(odd, 4, (-3, 3)); xp.histogram(s); xp.histogram(nothing, 2)
        xp.histogram_bin_edges([1, 2, 4], "sturges"); xp.histogram2d(v, w, (2, 3), density=True)
        xp.histogramdd(m.T, 2, weights=w); xp.histogram2d(v, w, [-1.0, 0, 1])
        xp.cov(m); xp.cov(v); xp.cov(m.T, w, False, True); xp.cov(z, v); xp.corrcoef(m)
        xp.cov(f, fweights=[1, 2, 0, 1, 3], aweights=w); xp.corrcoef(z, ties); xp.corrcoef(v)
    """,
    "calculus": """
        xp.gradient(m); xp.gradient(f, 0.5, axis=1, edge_order=2); xp.gradient(n)
        xp.gradient(m, 2, w.cumsum()); xp.gradient(t, w.cumsum(), axis=2, edge_order=2)
        xp.trapezoid(v); xp.trapezoid(t, sq[0], axis=1); xp.trapezoid(m, f); xp.trapezoid(f, dx=2)
        xp.ediff1d(i, 1 * i[0], i[1, 0]); xp.unwrap(10 * m, axis=0); xp.unwrap(n * 3, period=4)
        xp.unwrap(5 * v, 4); xp.interp(m, long, long**2); xp.interp(odd, [0, 1], [1j, 2], -1, 7)
        xp.interp(long, long, -long); xp.interp(v * 9, w, n, period=2); xp.interp(n, [0], [5])
        xp.interp(n, [-1, 0, 0, 3], [0, 1, 2, 3]); xp.interp(n, [-1, 0, 4], [0, np.inf, 1])
    """,
    "polynomials": """
        xp.polyval(v, m); xp.polyval(n, 2); xp.polyval(long, w); xp.polyval([], v); xp.polyadd(v, 1)
        xp.polysub(n[:2], v); xp.polymul(v, n); xp.polydiv(v, w[:3]); xp.polyder(n, 2)
        xp.polyint(v, 2, [1, 2]); xp.polyint(n); xp.vander(n); xp.vander(v, 3, True); xp.poly(n)
        xp.poly(sq); xp.sort(abs(xp.roots([0, 1, -3, 2]))); xp.polyfit(long, long**3, 2)
        xp.polyfit(w, m.T, 1, w=w, cov=True); xp.polyfit(w, v, 1, cov="unscaled"); xp.i0(10 * v)
        xp.bartlett(6); xp.hanning(1); xp.hanning(5); xp.hamming(4); xp.blackman(7); xp.hamming(0)
        xp.kaiser(6, 5); xp.geomspace(1, w, 4); xp.geomspace(-1, -8, 3, False); xp.geomspace(1j, 2)
    """,
    "index arrays": """
        xp.mgrid[:3]; xp.mgrid[0:2, -1:1:3j]; xp.ogrid[:2, 1:4]; xp.r_[v, 0, 1:3, 0:1:3j]
        xp.r_[f[0], 1.5]; xp.c_[v, w]; xp.c_[m.T, n]; xp.r_["0,2", v, w]; xp.r_["1,2,0", v, w]
        xp.ix_(n, [True, False, True]); xp.fromfunction(lambda a, b: a - b * s, (2, 3))
        xp.diag_indices(2, 3); xp.diag_indices_from(sq); xp.tril_indices(3, 1, 4)
        xp.triu_indices(3)
        xp.tril_indices_from(m, -1); xp.triu_indices_from(m, 2); xp.mask_indices(3, xp.triu, 1)
        xp.unravel_index(u, (4, 8, 8)); xp.unravel_index(u[3], (3, 4), "F")
        xp.ravel_multi_index((u, n), (256, 3), ("raise", "wrap"))
        xp.ravel_multi_index(i, (3, 4), "clip", "F")
    """,
    "editing": """
        xp.delete(m, n[1], 1); xp.delete(m, [0, 7, 7]); xp.delete(v, np.s_[::2]); xp.delete(v, [])
        xp.insert(v, n[0], 9); xp.insert(m, 1, sq[0], 1); xp.insert(v, n, w); xp.insert(v, 5, w)
        xp.insert(m, [1], v, 0); xp.insert(n, np.s_[::2], 0.5); xp.resize(v, (2, 6))
        xp.resize(nothing, 2); xp.trim_zeros(xp.eye(5)[1]); xp.trim_zeros(xp.zeros(2), "f")
        xp.block([[m, sq], [v, xp.ones(4)]]); xp.block([s, v]); xp.rollaxis(t, 2)
        xp.rollaxis(t, 0, 3)
        xp.matvec(t, z); xp.vecmat(z, m.T); xp.array_equiv(v, v[None]); xp.array_equiv(v, sq)
    """,
    "mapping": """
        xp.vectorize(lambda a, b: a * b + 1)(m[:, :1], v); xp.vectorize(xp.divmod)(n, 2)
        xp.vectorize(xp.dot, signature="(m,n),(n)->(m)")(t, m[:2, None])
        xp.vectorize(lambda a, k: a * len(k), excluded=[1], otypes=["f4"])(v, "abc")
        xp.apply_along_axis(lambda x, k: xp.outer(x, x[:k]), 1, t, 2)
        xp.apply_along_axis(sum, 0, m)
        xp.apply_over_axes(xp.sum, t, [0, 2]); xp.piecewise(v, [v < 0, v > 0.5], [xp.cos, 2, abs])
        xp.piecewise(v, v > 0, [xp.sqrt])
    """,
}

QUANTILE_METHODS = """
    linear lower higher nearest midpoint inverted_cdf averaged_inverted_cdf closest_observation
    interpolated_inverted_cdf hazen weibull median_unbiased normal_unbiased
""".split()  # noqa: SIM905
PAD_OPTIONS = [
    "'mean'",
    "'median', stat_length=2",
    "'maximum', stat_length=(1, 9)",
    "'minimum'",
    "'linear_ramp'",
    "'linear_ramp', end_values=(7, -3)",
    "'reflect', reflect_type='odd'",
    "'symmetric', reflect_type='odd'",
]


def _calls(names, *arguments):
    return [f"xp.{name}({given})" for name in names for given in arguments]


GROUPS = {
    "unary on floats": _calls(UNARY, "v", "odd"),
    "unary on integers": _calls(UNARY, "n[:2]"),
    "binary on floats": _calls(BINARY, "f, w", "odd, 2"),
    "binary on integers": _calls(BINARY + BITWISE, "i, u"),
    "quantile methods": [
        f"xp.quantile(m, [0, 0.125, 0.25, 0.375, 0.5, 0.7, 1], 0, method={method!r})"
        for method in QUANTILE_METHODS
    ],
    "padding modes": [
        f"xp.pad({padded}, {options})"
        for options in PAD_OPTIONS
        for padded in ("m, ((2, 1), (0, 3))", "n[:3], (7, 9)")
    ],
    "convolution": [
        f"xp.{name}({pair}, {mode!r})"
        for name in ("convolve", "correlate")
        for pair in ("v, n[:2]", "z[:2], ties", "long, long[:20]", "s[None], v", "b, b[:3]")
        for mode in ("full", "same", "valid")
    ],
    "convolution with NaN": [
        f"xp.convolve({pair}, {mode!r})"
        for pair in ("n, odd[::-2]", "odd[1::3], n", "xp.ones(40), xp.append(xp.ones(20), odd[0])")
        for mode in ("full", "same", "valid")
    ],
} | {
    name: [item.strip() for line in text.strip().splitlines() for item in line.split(";")]
    for name, text in _WRITTEN.items()
}
