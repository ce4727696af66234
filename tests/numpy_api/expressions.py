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
    "nothing": np.zeros((0, 3)),
}

UNARY = """
    abs absolute acos acosh angle arccos arccosh arcsin arcsinh arctan arctanh around asin asinh
    atan atanh cbrt ceil conj conjugate copy cos cosh deg2rad degrees exp exp2 expm1 fabs fix floor
    imag isfinite isinf isnan isneginf isposinf log log10 log1p log2 logical_not modf nan_to_num
    negative positive rad2deg radians real reciprocal rint round sign signbit sin sinc sinh sqrt
    square tan tanh trunc
""".split()  # noqa: SIM905
BINARY = """
    add arctan2 atan2 copysign divide divmod equal float_power floor_divide fmax fmin fmod greater
    greater_equal heaviside hypot isclose less less_equal logaddexp logaddexp2 logical_and
    logical_or logical_xor maximum minimum mod multiply nextafter not_equal pow power remainder
    subtract true_divide
""".split()  # noqa: SIM905
BITWISE = """
    bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor left_shift right_shift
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
        xp.pad(v[:1], 2, "reflect")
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
}


def _calls(names, *arguments):
    return [f"xp.{name}({given})" for name in names for given in arguments]


GROUPS = {
    "unary on floats": _calls(UNARY, "v", "odd"),
    "unary on integers": _calls(UNARY, "n[:2]"),
    "binary on floats": _calls(BINARY, "f, w", "odd, 2"),
    "binary on integers": _calls(BINARY + BITWISE, "i, u"),
} | {
    name: [item.strip() for line in text.strip().splitlines() for item in line.split(";")]
    for name, text in _WRITTEN.items()
}
