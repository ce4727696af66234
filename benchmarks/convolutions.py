"""Gradients of convolutions, as workloads: python benchmarks/compare.py --source THIS_FILE"""

import numpy as np

WORKLOADS = {}
CHANNELS_LAST = ("NHWC", "HWIO", "NHWC")


def normal(shape, dtype):
    return (np.random.default_rng(0).normal(size=shape) / 8).astype(dtype)


def layers(name, dtype, image, kernels, stride=1, **options):
    """Convolutions with `tanh` between them, differentiated by their kernels."""

    def build(ad, xp, lax):
        def loss(kernels, x):
            for kernel in kernels:
                strides = (stride,) * (x.ndim - 2)
                x = xp.tanh(lax.conv_general_dilated(x, kernel, strides, "SAME", **options))
            return xp.mean(x**2)

        return ad.grad(loss), ([normal(shape, dtype) for shape in kernels], normal(image, dtype))

    WORKLOADS[name] = build


def upsampling(ad, xp, lax):
    def loss(kernel, x):
        return xp.sum(lax.conv_transpose(x, kernel, (2, 2), "SAME") ** 2)

    return ad.grad(loss, (0, 1)), (normal((4, 4, 32, 16), "f4"), normal((8, 32, 32, 32), "f4"))


layers("images", "f4", (8, 48, 48, 32), [(3, 3, 32, 32)] * 3, dimension_numbers=CHANNELS_LAST)
layers("strided", "f4", (16, 3, 64, 64), [(16, 3, 5, 5), (32, 16, 3, 3), (64, 32, 3, 3)], stride=2)
layers(
    "depthwise",
    "f4",
    (8, 48, 48, 32),
    [(3, 3, 1, 32)] * 2,
    dimension_numbers=CHANNELS_LAST,
    feature_group_count=32,
)
layers("signals", "f8", (8, 1, 2048), [(16, 1, 5), (16, 16, 5), (1, 16, 5)], rhs_dilation=(2,))
layers("volumes", "f4", (1, 4, 32, 32, 32), [(8, 4, 3, 3, 3), (4, 8, 3, 3, 3)])
WORKLOADS["upsampling"] = upsampling
