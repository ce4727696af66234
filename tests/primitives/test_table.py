"""The one harness that checks every row of the table of primitives."""

import numpy as np
import pytest
from primitives.table import ROWS, Values, extremes

import ferrule
from ferrule import primitives as prims
from ferrule.core.verify import verify

TOLERANCES = {"e": 2e-2, "f": 2e-5, "F": 2e-5, "d": 1e-12, "D": 1e-12}
STEP = 1e-6
BATCH_SIZE = 3


def rows(keep=lambda row: True):
    return pytest.mark.parametrize("row", [r for r in ROWS if keep(r)], ids=lambda row: row.name)


def assert_matches(found, expected, relative=False):
    """Same type and close values; the error is measured against each value or the largest."""
    found, expected = np.asarray(found), np.asarray(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(found, expected, err_msg=str(found.dtype))
        return
    tolerance = TOLERANCES[expected.dtype.char]
    scale = np.max(np.abs(expected), initial=1, where=np.isfinite(expected))
    floor = float(np.finfo(expected.dtype).tiny) if relative else tolerance * float(scale)
    np.testing.assert_allclose(found, expected, tolerance, floor, err_msg=str(found.dtype))


def compiled(function, *arguments):
    verify(ferrule.make_program(function)(*arguments))
    return ferrule.jit(function)(*arguments)


def on_each(function):
    return lambda cases: [function(*operands) for operands in cases]


def test_every_primitive_has_a_row():
    builtins = {value for value in vars(prims).values() if isinstance(value, ferrule.Primitive)}
    assert builtins == {row.primitive for row in ROWS}


@rows()
def test_values(row):
    rng = np.random.default_rng(0)
    cases = [row.draw(rng, dtype) for dtype in row.dtypes]
    with np.errstate(all="ignore"):
        expected = on_each(row.reference)(cases)
    for run in (on_each(row.function), lambda cases: compiled(on_each(row.function), cases)):
        for found, wanted in zip(run(cases), expected, strict=True):
            assert_matches(found, wanted)


@rows(lambda row: row.extremes and row.kinds != "c")
def test_extremes(row):
    """Infinities, NaN, signed zeros, overflow and division by zero behave as in NumPy."""
    cases = [extremes(dtype, len(row.operands)) for dtype in row.dtypes if "complex" not in dtype]
    with np.errstate(all="ignore"):
        expected = on_each(row.reference)(cases)
    for run in (on_each(row.function), ferrule.jit(on_each(row.function))):
        for found, wanted in zip(map(np.asarray, run(cases)), expected, strict=True):
            assert_matches(found, wanted, relative=True)
            # Which of two equal zeros NumPy's maximum gives depends on the processor.
            if wanted.dtype.kind == "f" and row.primitive not in (prims.maximum, prims.minimum):
                zero = wanted == 0
                np.testing.assert_array_equal(np.signbit(found[zero]), np.signbit(wanted[zero]))


def batch_axes(operands):
    """All operands batched at the front, then at different axes, and then each one alone."""
    yield (0,) * len(operands)
    yield tuple(x.ndim if n % 2 == 0 else min(1, x.ndim) for n, x in enumerate(operands))
    for chosen, x in enumerate(operands):
        yield tuple(min(1, x.ndim) if n == chosen else None for n in range(len(operands)))


@rows(lambda row: row.operands)
def test_batching(row):
    rng = np.random.default_rng(1)
    dtype = "float64" if "f" in row.kinds else row.dtypes[-1]
    examples = [row.draw(rng, dtype) for _ in range(BATCH_SIZE)]
    for example, operands in enumerate(examples):  # indices and masks differ between examples too
        for n, given in enumerate(row.operands):
            if not isinstance(given, Values):
                operands[n] = (
                    np.roll(given, example)
                    if given.ndim
                    else np.array(given - example, given.dtype)
                )
    every_axes = list(dict.fromkeys(batch_axes(examples[0])))
    cases, expected = [], []
    for axes in every_axes:
        used = [
            [(examples[0] if a is None else example)[n] for n, a in enumerate(axes)]
            for example in examples
        ]
        columns = zip(zip(*used, strict=True), axes, strict=True)
        cases.append([xs[0] if axis is None else np.stack(xs, axis) for xs, axis in columns])
        expected.append(np.stack(on_each(row.function)(used)))

    def batched(cases):
        pairs = zip(every_axes, cases, strict=True)
        return [ferrule.vmap(row.function, axes)(*operands) for axes, operands in pairs]

    for found in (batched(cases), compiled(batched, cases)):
        for result, wanted in zip(found, expected, strict=True):
            assert_matches(result, wanted)


def like(rng, x):
    return Values(x.shape).draw(rng, x.dtype)


def pairing(cotangents, tangents):
    return sum(
        np.sum(np.asarray(g) * np.asarray(t)).real
        for g, t in zip(cotangents, tangents, strict=True)
    )


def check_derivatives(function, point, rng, order):
    """Forward mode against central differences, reverse against forward, and both again."""
    direction = [like(rng, x) for x in point]
    ahead, behind = (
        function(*(x + step * dx for x, dx in zip(point, direction, strict=True)))
        for step in (STEP, -STEP)
    )
    weights = [like(rng, y) for y in ahead]

    def forward(*point):
        return ferrule.jvp(function, point, tuple(direction))[1]

    def reverse(*point):
        # The weights depend on the point, so that transposes are differentiated in turn.
        outputs, pullback = ferrule.vjp(function, *point)
        return list(pullback([w * y for w, y in zip(weights, outputs, strict=True)]))

    tangents = forward(*point)
    for tangent, a, b in zip(tangents, ahead, behind, strict=True):
        difference = (np.asarray(a) - np.asarray(b)) / (2 * STEP)
        assert (tangent.shape, tangent.dtype) == (a.shape, a.dtype)
        scale = np.max(np.abs(difference), initial=1)
        np.testing.assert_allclose(tangent, difference, rtol=1e-5, atol=1e-6 * scale)
    pulled = reverse(*point)
    assert [(g.shape, g.dtype) for g in pulled] == [(x.shape, x.dtype) for x in point]
    cotangents = [w * y for w, y in zip(weights, function(*point), strict=True)]
    assert pairing(pulled, direction) == pytest.approx(pairing(cotangents, tangents), rel=1e-9)
    if order > 1:
        check_derivatives(forward, point, rng, order - 1)
        check_derivatives(reverse, point, rng, order - 1)
    return lambda *point: forward(*point) + reverse(*point)


def by_some(function, operands, chosen):
    """`function` of the `chosen` operands alone, giving a list of one result."""

    def partial(*values):
        given = dict(zip(chosen, values, strict=True))
        return [function(*(given.get(n, x) for n, x in enumerate(operands)))]

    return partial


def is_differentiable(row):
    # Differences cannot see the tangent of a result that is stopped, coarsely rounded or infinite.
    excluded = "stop_gradient", "convert-float16", "reduce_max-empty", "reduce_min-empty"
    return row.name not in excluded and set(row.kinds) & set("fc")


@rows(is_differentiable)
def test_derivatives(row):
    rng = np.random.default_rng(2)
    varying = [n for n, x in enumerate(row.operands) if isinstance(x, Values)]
    derivatives, points = [], []
    for dtype in sorted({"float64", "complex128"} & set(row.dtypes)):
        operands = row.draw(rng, dtype)
        function, point = by_some(row.function, operands, varying), [operands[n] for n in varying]
        if function(*point)[0].dtype.kind not in "fc":
            # A whole-number result passes no tangent on.
            tangent = ferrule.grad(lambda x, f=function, p=point: f(x, *p[1:])[0].sum() * 1.0)(
                point[0]
            )
            assert not tangent.any()
            continue
        derivatives.append(check_derivatives(function, point, rng, order=2))
        points.append(point)
        for n in varying if len(varying) > 1 else ():
            check_derivatives(by_some(row.function, operands, [n]), [operands[n]], rng, order=1)

    def every_derivative(points):
        return [d for f, point in zip(derivatives, points, strict=True) for d in f(*point)]

    if points:
        for found, wanted in zip(
            compiled(every_derivative, points), every_derivative(points), strict=True
        ):
            assert_matches(found, wanted)
