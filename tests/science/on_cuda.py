"""What is asked of the CUDA kernels, both on a GPU and behind the stand-in driver."""

import functools

import numpy as np
from science import definitions

import ferrule
from ferrule.lax.linalg import tridiagonal_solve
from ferrule.science import lif, superbee_flux

on_xla = functools.partial(ferrule.jit, backend="xla")


def check_case(case, dtype, transforms):
    definitions.check(case, transforms, on_xla, dtype)


def spikes_are_counted_by_floor_division():
    v = np.array([1.0, 0.1, np.nextafter(0.1, 0), 0.3, -0.1, 50, np.nan, np.inf, -np.inf])
    spikes, _ = on_xla(lambda v: lif(v[:, None], 0, 1, 0.1, max_spikes=20))(v)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(spikes[:, 0], np.clip(v // 0.1, 0, 20))


def tiny_pivots_are_exchanged():
    dl, d, du, b = definitions.hard_systems("float64")
    x = np.asarray(on_xla(tridiagonal_solve)(dl, d, du, b))
    matrices = definitions.dense(dl, d, du)
    residual = abs((matrices @ x[..., None])[..., 0] - b).max(axis=1)
    assert (residual < 3e-15 * abs(matrices).max(axis=(1, 2)) * abs(x).max(axis=1)).all()


def singular_matrices_raise():
    solve = on_xla(tridiagonal_solve)
    for dtype in ("float32", "float64"):
        for system in zip(*definitions.singular_systems(dtype), strict=True):
            with np.testing.assert_raises_regex(np.linalg.LinAlgError, "singular"):
                np.asarray(solve(*system))


def any_number_of_blocks_is_launched():
    def everything(x):
        return lif(x, 0, 0.9), superbee_flux(x, x - 1, 2, 0.5, 0), tridiagonal_solve(x, x + 4, x, x)

    for shape in [(301, 7), (1, 1), (0, 3), (3, 0)]:
        x = np.random.default_rng(0).uniform(0, 2, shape)
        definitions.assert_alike(on_xla(everything)(x), everything(x))


CHECKS = [
    spikes_are_counted_by_floor_division,
    tiny_pivots_are_exchanged,
    singular_matrices_raise,
    any_number_of_blocks_is_launched,
]
