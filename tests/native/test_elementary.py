"""The elementary functions, against NumPy's in extended precision."""

import numpy as np
import pytest
import scipy.special
from native.kernels import assert_identical, run, samples, ulp_errors

from ferrule.backends.llvm.target import target

_SAME_NAME = "cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh"
REFERENCES = {
    name: getattr(np, name)
    for name in [*_SAME_NAME.split(), "asinh", "acosh", "atanh", "pow", "atan2", "hypot"]
}
REFERENCES |= {"logaddexp": np.logaddexp, "logistic": scipy.special.expit}

needs_more_bits = pytest.mark.skipif(
    np.finfo(np.longdouble).nmant <= 52, reason="the reference needs extended precision"
)
each_float = pytest.mark.parametrize(
    "dtype",
    [np.dtype("float32"), pytest.param(np.dtype("float64"), marks=needs_more_bits)],
    ids=str,
)


def errors_of(name, operands, actual):
    precise = REFERENCES[name](*[x.astype(np.longdouble) for x in operands])
    if name == "pow":
        # glibc's extended `pow` takes some huge exponents of -inf to be odd.
        precise = np.where(np.isinf(operands[0]), np.pow(*operands), precise)
    if name != "logaddexp":
        return ulp_errors(actual, precise)
    # As in NumPy, the difference is rounded, and a negative maximum can cancel what is added.
    larger, gap = np.maximum(*operands), abs(np.subtract(*operands)).astype(np.longdouble)
    precise = np.where(np.isfinite(gap), larger + np.log1p(np.exp(-gap)), precise)
    return ulp_errors(actual, precise, np.fmax(abs(precise), abs(larger)))


def assert_accurate(name, operands):
    dtype = operands[0].dtype
    scalar, vector = run(name, operands, dtype, [1, target().vector_bytes // dtype.itemsize])
    assert_identical(vector, scalar)
    errors = errors_of(name, operands, vector)
    worst = errors.argmax()
    assert errors[worst] <= 4, f"{name}{[x[worst] for x in operands]} gave {vector[worst]}"


@each_float
@pytest.mark.parametrize("name", REFERENCES)
def test_within_four_ulp_at_any_width(name, dtype, processor):
    assert_accurate(name, samples(dtype, REFERENCES[name].nin))


@each_float
def test_powers_that_magnify_the_error_of_the_logarithm(dtype, processor):
    rng = np.random.default_rng(0)
    x = rng.uniform(0.3, 3, 20_000).astype(dtype)
    y = rng.uniform(-1.05, 1.05, x.size) * np.log(np.finfo(dtype).max) / np.log(x)
    assert_accurate("pow", [x, y.astype(dtype)])


@each_float
@pytest.mark.parametrize("name", ["exp", "log", "sin"])
def test_every_number_of_lanes_gives_the_same_bits(name, dtype):
    scalar, *vectors = run(name, samples(dtype, 1), dtype, [1, 2, 4, 8, 16, 32, 64])
    for vector in vectors:
        assert_identical(vector, scalar)


@each_float
def test_whole_results_are_exact(dtype, processor):
    n = np.arange(11.0)
    bases, exponents = (grid.ravel() for grid in np.mgrid[-25:26, 0:6])
    for name, operands, expected in [
        ("pow", [bases, exponents], bases**exponents),
        ("pow", [n**2, np.full(11, 0.5)], n),
        ("cbrt", [bases**3], bases),
        ("exp2", [n], 2**n),
        ("log2", [2**n], n),
        ("log10", [10**n], n),
        ("hypot", [3 * n, 4 * n], 5 * n),
        ("exp", [0 * n], 1 + 0 * n),
        ("cos", [n * 1e-10], 1 + 0 * n),
        ("tanh", [20 + n], 1 + 0 * n),
    ]:
        (actual,) = run(name, [x.astype(dtype) for x in operands], dtype, [4])
        np.testing.assert_array_equal(actual, expected, err_msg=name)
