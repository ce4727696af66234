"""Convolutions against sums of SciPy's correlations, and pooling against NumPy's windows."""

import numpy as np
import pytest
from numpy_api.comparison import assert_same
from scipy import signal

import ferrule
from ferrule import lax
from ferrule.testing import check_grads

RNG = np.random.default_rng(0)


def dilated(x, factors):
    result = np.zeros([(n - 1) * f + 1 for n, f in zip(x.shape, factors, strict=True)])
    result[tuple(slice(None, None, f) for f in factors)] = x
    return result


def reference(x, kernel, strides, pads, x_dilation, kernel_dilation, groups=1):
    def plane(image, weights):
        padded = np.pad(dilated(image, x_dilation), pads)
        full = signal.correlate(padded, dilated(weights, kernel_dilation), "valid", "direct")
        return full[tuple(slice(None, None, s) for s in strides)]

    def output(item, number):
        features = np.split(item, groups)[number * groups // len(kernel)]
        return sum(map(plane, features, kernel[number]))

    return np.array([[output(item, number) for number in range(len(kernel))] for item in x])


# The shapes of the input and the kernel, then the arguments of `reference`.
CASES = [
    ((2, 3, 9), (4, 3, 3), (1,), [(0, 0)], (1,), (1,), 1),
    ((1, 2, 60), (2, 2, 21), (3,), [(4, 1)], (1,), (2,), 1),
    ((2, 4, 7, 6), (6, 2, 3, 2), (2, 1), [(1, 2), (0, 3)], (2, 1), (1, 3), 2),
    ((2, 3, 5, 5), (3, 1, 3, 3), (1, 1), [(1, 1), (1, 1)], (1, 1), (1, 1), 3),
    ((1, 2, 4, 5, 3), (2, 2, 2, 3, 1), (1, 2, 1), [(0, 1)] * 3, (1, 1, 1), (1, 1, 1), 1),
    ((2, 4, 5, 3), (6, 2, 3, 4), (1, 1), [(1, 5), (0, 3)], (2, 3), (2, 1), 2),
    ((2, 3, 12), (2, 3, 19), (1,), [(7, 30)], (4,), (2,), 1),
]


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(case):
    (x, kernel), geometry = (RNG.normal(size=shape) for shape in case[:2]), case[2:]
    expected = reference(x, kernel, *geometry)
    weights = RNG.normal(size=expected.shape)

    def ours(x, kernel):
        def conv(x, kernel):
            return lax.conv_general_dilated(x, kernel, *geometry[:4], None, geometry[4])

        result, pullback = ferrule.vjp(conv, x, kernel)
        return result, *pullback(weights)

    dx, dk = RNG.normal(size=x.shape), RNG.normal(size=kernel.shape)
    for run in (ours, ferrule.jit(ours)):
        result, by_x, by_kernel = run(x, kernel)
        assert_same(result, expected)
        assert_same((by_x * dx).sum(), (reference(dx, kernel, *geometry) * weights).sum())
        assert_same((by_kernel * dk).sum(), (reference(x, dk, *geometry) * weights).sum())


X, KERNEL, ONES = RNG.normal(size=(4, 3, 7, 6)), RNG.normal(size=(2, 3, 2, 3)), (1, 1)


def test_layouts_and_named_padding():
    expected = reference(X, KERNEL, (2, 2), [(0, 1), (0, 1)], ONES, ONES)
    x, kernel = X.transpose(0, 2, 3, 1), KERNEL.transpose(3, 2, 1, 0)
    found = lax.conv_general_dilated(
        x, kernel, (2, 2), "SAME", None, None, ("NHWC", "WHIO", "CWNH")
    )
    assert_same(found, expected.transpose(1, 3, 0, 2))
    expected = reference(X, KERNEL, (2, 2), [(1, 0), (1, 0)], ONES, ONES)
    assert_same(lax.conv(X, KERNEL, (2, 2), "SAME_LOWER"), expected)
    assert lax.conv(X[..., :1], KERNEL, ONES, "VALID").shape == (4, 2, 6, 0)


def test_batch_groups():
    found = lax.conv_general_dilated(X, KERNEL, ONES, "VALID", batch_group_count=2)
    whole = reference(X, KERNEL, ONES, 0, ONES, ONES)
    assert_same(found, np.stack([whole[:2, 0], whole[2:, 1]], 1))


def test_one_compilation_serves_every_batch():
    conv = ferrule.jit(lambda x: lax.conv(x, KERNEL, ONES, "VALID"), shapes=("n, 3, 7, 6",))
    assert_same(conv(X), reference(X, KERNEL, ONES, 0, ONES, ONES))


@pytest.mark.parametrize(("padding", "size"), [("SAME", (8, 6)), ("VALID", (8, 7))])
def test_conv_transpose_is_the_transpose(padding, size):
    x = RNG.normal(size=(1, 3, *size))
    y, pullback = ferrule.vjp(lambda x: lax.conv(x, KERNEL, (2, 2), padding), x)
    found = lax.conv_transpose(y, KERNEL, (2, 2), padding, None, ("NCHW", "OIHW", "NCHW"), True)
    assert_same(found, np.asarray(pullback(y)[0]))


def test_upsampling_multiplies_no_gaps():
    def upsampled(x):
        return lax.conv_transpose(x, np.ones((8, 8, 3, 3)), (4, 4), "SAME")

    x = np.ones((2, 10, 10, 3))
    equations = ferrule.make_program(upsampled)(x).equations
    assert max(e.outputs[0].type.size for e in equations) <= x.size * 8 * 8
    for_any_batch = ferrule.jit(upsampled, shapes=("n, 10, 10, 3",))
    assert_same(for_any_batch(x)[:, 2:-2, 2:-2], np.full((2, 36, 36, 3), 2 * 2 * 3.0))


def test_shapes_with_an_unknown_batch():
    geometry = (-1, 9, 8, 3), (3, 3, 3, 5), (2, 2), "SAME", ("NHWC", "HWIO", "NHWC")
    assert lax.conv_general_shape_tuple(*geometry) == (-1, 5, 4, 5)
    assert lax.conv_transpose_shape_tuple(*geometry) == (-1, 18, 16, 5)
    assert lax.reduce_window_shape_tuple((4, 9), (1, 3), (1, 2), "VALID") == (4, 4)


def test_pooling():
    def ours(x):
        largest = lax.reduce_window(x, -np.inf, lax.max, (1, 1, 3, 2), (1, 1, 2, 2), "SAME")
        return largest, lax.reduce_window(x, 0.0, lax.add, (1, 1, 3, 2))

    padded = np.pad(X, [(0, 0), (0, 0), (1, 1), (0, 0)], constant_values=-np.inf)
    largest, total = (
        np.lib.stride_tricks.sliding_window_view(x, (3, 2), (2, 3)) for x in (padded, X)
    )
    for run in (ours, ferrule.jit(ours)):
        assert_same(run(X), [largest[:, :, ::2, ::2].max((4, 5)), total.sum((4, 5))])
    derivative = ferrule.grad(lambda x: lax.reduce_window(x, -np.inf, lax.max, (2,), (2,)).sum())
    assert derivative(np.array([1.0, 2, 4, 3, 9])).tolist() == [0, 1, 1, 0, 0]


BAD_INPUTS = {
    "does not fit a kernel": lambda: lax.conv(X[:, :2], KERNEL, ONES, "SAME"),
    "2 positive integers": lambda: lax.conv(X, KERNEL, (1, 0), "SAME"),
    "padding='FULL'": lambda: lax.conv(X, KERNEL, ONES, "FULL"),
    "2 pairs": lambda: lax.conv(X, KERNEL, ONES, (1, 1)),
    "one dtype": lambda: lax.conv(X, KERNEL.astype("f4"), ONES, "SAME"),
    "each axis once": lambda: lax.conv_dimension_numbers(X.shape, X.shape, ("NHWC",) * 3),
}


@pytest.mark.parametrize("words", BAD_INPUTS)
def test_bad_input(words):
    with pytest.raises((TypeError, ValueError), match=rf"test_convolution.py.*{words}"):
        BAD_INPUTS[words]()


@pytest.mark.parametrize("layouts", [("NHWC", "HWIO", "NHWC"), ("CWNH", "OHWI", "HNCW")])
def test_depthwise(layouts):
    x, kernel = RNG.normal(size=(2, 3, 7, 6)), RNG.normal(size=(3, 1, 3, 2))
    geometry = (2, 1), [(1, 2), (0, 1)], (1, 2), (2, 1)
    expected = reference(x, kernel, *geometry, 3)

    def convolve(x, kernel):
        x, kernel = np.einsum(f"NCHW->{layouts[0]}", x), np.einsum(f"OIHW->{layouts[1]}", kernel)
        result = lax.conv_general_dilated(x, kernel, *geometry, layouts, 3)
        return np.einsum(f"{layouts[2]}->NCHW", result)

    assert "dot_general" not in str(ferrule.make_program(convolve)(x, kernel))
    for f in (convolve, ferrule.jit(convolve, shapes=("b, 3, 7, 6", None))):
        np.testing.assert_allclose(f(x, kernel), expected, atol=1e-12)
    check_grads(ferrule.jit(convolve), (x, kernel), order=1)


@pytest.mark.parametrize(
    "product",
    [
        lax.dot,
        lambda x, y, **options: lax.conv(x[None, None], y[None, None], (1,), "VALID", **options),
        lambda x, y, **options: lax.conv_transpose(
            x[:, None, None].T, y[None, :, None], (1,), "VALID", **options
        ),
    ],
)
def test_options_of_products(product):
    x, ones = np.array([1e8 + 1, -1e8]), np.ones(2)
    narrow = product(x, ones, preferred_element_type="float32", precision=lax.Precision.HIGH)
    assert narrow.dtype == np.float32
    assert narrow.item() == 1
    bytes_ = np.array([100, 100], "int8")
    assert product(bytes_, bytes_, preferred_element_type="int32").item() == 20_000
    with pytest.raises(ValueError, match="precision='exact'"):
        product(x, ones, precision="exact")
