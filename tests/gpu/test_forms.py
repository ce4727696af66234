"""cuSOLVER, the tensor cores, scatters and selections, on the GPU."""

import numpy as np
import pytest
from linalg.matrix_checks import assert_close, normal
from xla.running import on_xla
from xla.test_cuda_forms import *  # noqa: F403

from ferrule import numpy as xp
from ferrule.scipy.linalg import lu


@pytest.fixture
def on_cuda():
    """In place of the stand-ins, the device."""
    return on_xla


def test_a_rounded_product_uses_the_tensor_cores():
    a = normal(512, 512, dtype="f4")
    found = on_xla(lambda a: xp.matmul(a, a, precision="default"))(a)
    error = abs(np.asarray(found) - a.astype("f8") @ a.astype("f8")).max() / 512**0.5
    assert 1e-5 < error < 1e-2  # TF32 has ten bits, on a GPU of compute capability 8 or more


def test_singular_matrices_have_factors_and_whole_bases():
    """LAPACK promises both, and cuSOLVER's manual is silent."""
    a = normal(3, 9, 2) @ normal(3, 2, 9) * np.array([1, 0, 1])[:, None, None]
    for stack in a, a[0], a[1]:
        (p, lower, upper), (u, s, vh) = on_xla(lambda a: (lu(a), xp.linalg.svd(a)))(stack)
        assert_close((p @ lower @ upper, u * s[..., None, :] @ vh), (stack, stack))
        assert_close((u @ u.mT, vh @ vh.mT), [np.broadcast_to(np.eye(9), stack.shape)] * 2)
