"""Convolutions against sums of SciPy's correlations, and pooling against NumPy's windows."""

import numpy as np
import pytest
from compiler.structure import Structure, array
from numpy_api.comparison import assert_same
from scipy import signal

import ferrule
from ferrule import lax
from ferrule.backends.cpu.ir.contractions import Contraction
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
    ((2, 6, 9, 8), (7, 6, 3, 4), (2, 3), [(1, 1), (0, 2)], (1, 1), (1, 1), 1),
    ((2, 10, 5, 4), (12, 5, 5, 2), (1, 1), [(3, 2), (0, 4)], (2, 3), (1, 1), 2),
]


@pytest.mark.parametrize("backend", ["cpu", pytest.param("xla", marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(case, backend):
    if backend == "xla":
        pytest.importorskip("jax")
    (x, kernel), geometry = (RNG.normal(size=shape) for shape in case[:2]), case[2:]
    expected = reference(x, kernel, *geometry)
    weights = RNG.normal(size=expected.shape)

    def ours(x, kernel):
        def conv(x, kernel):
            return lax.conv_general_dilated(x, kernel, *geometry[:4], None, geometry[4])

        result, pullback = ferrule.vjp(conv, x, kernel)
        return result, *pullback(weights)

    dx, dk = RNG.normal(size=x.shape), RNG.normal(size=kernel.shape)
    for run in (ours, ferrule.jit(ours, backend=backend)):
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
    (contraction,) = Structure(upsampled, x).all(Contraction)
    assert contraction.sides[1] == 2 * 2 * 3
    for_any_batch = ferrule.jit(upsampled, shapes=("n, 10, 10, 3",))
    assert_same(for_any_batch(x)[:, 2:-2, 2:-2], np.full((2, 36, 36, 3), 2 * 2 * 3.0))


@pytest.mark.parametrize("dtype", ["f2", "f4", "c8"])
@pytest.mark.parametrize("layouts", [("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "NCHW")])
def test_no_pass_stores_the_windows(layouts, dtype):
    def passes(x, kernel):
        def layer(x, kernel):
            return lax.conv_general_dilated(x, kernel, ONES, "SAME", dimension_numbers=layouts)

        y, pullback = ferrule.vjp(layer, x, kernel)
        return y, pullback(y)

    sizes = {"N": 1, "C": 16, "I": 16, "O": 16, "H": 100, "W": 100}
    x = array(*map(sizes.get, layouts[0]), dtype=dtype)
    kernel = array(*(7 if a in "HW" else sizes[a] for a in layouts[1]), dtype=dtype)
    made = Structure(passes, x, kernel)
    assert len(made.all(Contraction)) == (12 if dtype == "c8" else 3)
    assert made.scratch_bytes < 49 * 16 * 100 * 100 * 4 / 2


@pytest.mark.parametrize("axes", [(1, None), (None, 4), (4, 0)])
def test_vmap(axes):
    def layer(x, kernel):
        return lax.conv_general_dilated(x, kernel, (2, 1), "SAME", feature_group_count=2)

    examples = [RNG.normal(size=(3, *shape)) for shape in ((2, 4, 5, 4), (6, 2, 3, 2))]
    pairs = list(zip(examples, axes, strict=True))
    batches = [x[0] if axis is None else np.moveaxis(x, 0, axis) for x, axis in pairs]
    expected = [layer(*(x[0 if axis is None else n] for x, axis in pairs)) for n in range(3)]
    assert_same(ferrule.vmap(layer, axes)(*batches), np.stack(expected))


def test_one_compilation_serves_every_image():
    def loss(kernel, x):
        return (lax.conv(x, kernel, (2, 1), "SAME") ** 2).sum()

    gradient, kernel = ferrule.grad(loss, (0, 1)), RNG.normal(size=(6, 5, 3, 3))
    compiled = ferrule.jit(gradient, shapes=(None, "2, 5, h, w"))
    for size in [(7, 6), (1, 2)]:
        x = RNG.normal(size=(2, 5, *size))
        assert_same(compiled(kernel, x), [np.asarray(each) for each in gradient(kernel, x)])


def test_missing_data_in_windows_that_are_masked_out_reaches_no_gradient():
    x, kept = X.copy(), np.ones((4, 2, 6, 4), bool)
    x[1, :, 0, 0], kept[1, :, 0, 0] = np.nan, False

    def loss(kernel, x):
        return ferrule.numpy.where(kept, lax.conv(x, kernel, ONES, "VALID"), 0).sum()

    assert_same(ferrule.grad(loss)(KERNEL, x), np.asarray(ferrule.grad(loss)(KERNEL, X)))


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

    assert not Structure(convolve, x, kernel).all(Contraction)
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
