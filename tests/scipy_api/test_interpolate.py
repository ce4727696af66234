"""Interpolants against SciPy's, and their derivatives against finite differences."""

import numpy as np
import pytest
import scipy.interpolate

import ferrule
from ferrule.scipy import interpolate
from ferrule.scipy.interpolate import CubicSpline, RegularGridInterpolator, from_scipy, interp1d
from ferrule.testing import check_grads

RNG = np.random.default_rng(0)
X = np.array([-1.0, 0.0, 0.5, 2.0, 2.25, 4.0])
Y, TABLE = RNG.normal(size=6), RNG.normal(size=(2, 6, 3))
LOOP = np.append(Y[:-1], Y[0])
# Outside, at the ends, at a knot, halfway between two, and elsewhere.
POINTS = np.array([[-2.0, -1.0, 0.5, 0.25], [1.7, 3.1, 4.0, 9.5]])
KINDS = "linear nearest nearest-up previous next zero slinear quadratic cubic".split()  # noqa: SIM905

SPLINES = {
    **{
        f"{end} on {n}": lambda m, end=end, n=n: m.CubicSpline(X[:n], Y[:n], bc_type=end)
        for end in ("not-a-knot", "natural", ((1, 2.0), "not-a-knot"), ("clamped", (2, -3.0)))
        for n in (2, 3, 6)
    },
    "periodic": lambda m: m.CubicSpline(X, LOOP, bc_type="periodic"),
    "periodic on 3": lambda m: m.CubicSpline(X[:3], [1, 2, 1], bc_type="periodic"),
    "axis": lambda m: m.CubicSpline(X, TABLE, 1, ((1, TABLE[:, 0]), "natural"), False),
    "complex": lambda m: m.CubicSpline(X, Y + 1j * LOOP),
    "hermite": lambda m: m.CubicHermiteSpline(X, TABLE, -TABLE, axis=-2),
    "pchip": lambda m: m.PchipInterpolator(X, TABLE, axis=1),
    "pchip with a plateau": lambda m: m.PchipInterpolator(X, [0, 0.1, -3, -3, 1, 1.1]),
    "pchip on 2": lambda m: m.PchipInterpolator([0, 1], [1, 3]),
    "pieces": lambda m: m.PPoly(TABLE[:, :3, :2], X[:3], axis=1),
}


@pytest.fixture
def uncompiled():
    """Compiling a solve for each of these few knots would take most of the time."""
    with ferrule.disable_jit():
        yield


def close(found, expected):
    assert np.shape(found) == np.shape(expected)
    np.testing.assert_allclose(found, expected, rtol=1e-10, atol=1e-11)


@pytest.mark.parametrize("name", SPLINES)
def test_splines(name, uncompiled):
    ours, theirs = SPLINES[name](interpolate), SPLINES[name](scipy.interpolate)
    close(ours.c, theirs.c)
    close(from_scipy(theirs)(POINTS), theirs(POINTS))
    for nu in 0, 1, 3, 4:
        close(ours(POINTS, nu), theirs(POINTS, nu))
    close(ours(0.3), theirs(0.3))
    close(ours.antiderivative(2)(POINTS), theirs.antiderivative(2)(POINTS))
    for a, b in (0.1, -0.7), (-8.0, 13.0):
        close(ours.integrate(a, b), theirs.integrate(a, b))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fill", ["extrapolate", (7.0, [1.0, 2.0, 3.0])])
def test_tables(kind, fill, uncompiled):
    order = [3, 0, 5, 1, 2, 4]
    ours, theirs = (
        m.interp1d(X[order], TABLE, kind, axis=1, bounds_error=False, fill_value=fill)
        for m in (interpolate, scipy.interpolate)
    )
    close(ours(POINTS), theirs(POINTS))
    close(from_scipy(theirs)(POINTS), theirs(POINTS))


@pytest.mark.parametrize("method", ["linear", "nearest", "cubic"])
@pytest.mark.parametrize("fill", [None, 5.0])
def test_grids(method, fill, uncompiled):
    axes, values = (X, np.array([3.0, 1.0, 0.0, -2.0])), RNG.normal(size=(6, 4, 2))
    exact = {"solver": scipy.sparse.linalg.spsolve} if method == "cubic" else {}
    theirs = scipy.interpolate.RegularGridInterpolator(axes, values, method, False, fill, **exact)
    for ours in RegularGridInterpolator(axes, values, method, False, fill), from_scipy(theirs):
        for points in POINTS.T, (POINTS, 0.5), (0.3, 0.4), [0.3, 0.4]:
            close(ours(points), theirs(points))


@pytest.mark.parametrize(
    "theirs",
    [
        scipy.interpolate.Akima1DInterpolator(X, Y),
        scipy.interpolate.make_interp_spline(X, TABLE, k=5, axis=1),
        scipy.interpolate.make_interp_spline(X, LOOP, bc_type="periodic"),
        scipy.interpolate.interp1d(X, Y, 5, fill_value="extrapolate"),
        scipy.interpolate.interp1d(X, np.append(Y[1:], np.nan), 3, fill_value="extrapolate"),
        *(scipy.interpolate.UnivariateSpline(X, Y, s=0.1, ext=ext) for ext in (0, 1, 3)),
    ],
)
def test_other_interpolants_of_scipys(theirs):
    close(from_scipy(theirs)(POINTS), theirs(POINTS))


BUILDERS = {
    "spline": CubicSpline,
    "pchip": interpolate.PchipInterpolator,
    "linear": interp1d,
    "quadratic": lambda x, y: interp1d(x, y, 2),
    "grid": lambda x, y: lambda t: RegularGridInterpolator((x, x), y[:, None] * y)((t, t / 2)),
    "cubic grid": lambda x, y: RegularGridInterpolator([x], y, "cubic"),
}
INSIDE = np.array([-0.3, 0.7, 3.1])


@pytest.mark.parametrize(
    "name",
    [n if n in ("pchip", "linear") else pytest.param(n, marks=pytest.mark.slow) for n in BUILDERS],
)
def test_derivatives_by_knots_values_and_points(name):
    check_grads(lambda x, y, t: BUILDERS[name](x, y)(t), (X, Y, INSIDE), order=1)


@pytest.mark.parametrize("name", ["spline", "grid", pytest.param("linear", marks=pytest.mark.slow)])
def test_compiled_and_batched(name):
    def f(x, y):
        return BUILDERS[name](x, y)(INSIDE)

    xs, ys = np.stack([X, 2 * X]), np.stack([Y, LOOP])
    close(ferrule.jit(ferrule.vmap(f))(xs, ys), np.array(list(map(f, xs, ys))))


def test_an_interpolant_is_a_tree_and_keeps_its_precision(uncompiled):
    x, y = X.astype("f4"), Y.astype("f4")
    for f in CubicSpline(x, y), interp1d(x, y), RegularGridInterpolator([x], y):
        assert f(0.3).dtype == np.float32
        leaves, tree = ferrule.tree.flatten(f)
        close(tree.unflatten(leaves)(INSIDE), f(INSIDE))
    spline = CubicSpline(X, Y)
    close(ferrule.jit(ferrule.grad(lambda t, f: f(t)))(0.3, spline), spline(0.3, 1))


@pytest.mark.parametrize(
    ("words", "call"),
    [
        (r"strictly increasing, but x\[2\]", lambda: CubicSpline([0, 1, 1], [1, 2, 3])),
        (r"x\[1\] is not", lambda: interp1d(-X, Y, assume_sorted=True)),
        (
            "example 1 of",
            lambda: ferrule.jit(ferrule.vmap(lambda x: interpolate.PchipInterpolator(x, Y)(0.3)))(
                np.stack([X, -X])
            ),
        ),
        ("as many values", lambda: CubicSpline(X, Y[1:])),
        ("to be equal", lambda: CubicSpline(X, Y, bc_type="periodic")),
        ("bc_type cannot", lambda: CubicSpline(X, Y, bc_type=((3, 0.0), "natural"))),
        ("outside the range", lambda: ferrule.jit(ferrule.grad(interp1d(X, Y)))(5.0)),
        ("no kind 5", lambda: interp1d(X, Y, 5)),
        ("along axis 1", lambda: RegularGridInterpolator((X, X), np.eye(6))((0, 5))),
        ("rise or fall", lambda: RegularGridInterpolator([Y], X)),
        ("no method", lambda: RegularGridInterpolator([X], Y, "quintic")),
        ("cannot convert", lambda: from_scipy(np.sin)),
    ],
)
def test_bad_input(words, call):
    errors = TypeError, ValueError, NotImplementedError
    with pytest.raises(errors, match=f"test_interpolate.py.*{words}"):
        call()
