"""The kernels of `lif`, `superbee_flux` and `tridiagonal_solve` on a real GPU."""

import pytest
from science import on_cuda
from science.definitions import CASES, TRANSFORMS


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("case", CASES)
def test_kernels_match_the_definitions(case, dtype):
    routine, _, args = CASES[case]
    lowered = on_cuda.on_xla(routine).lower(*args)
    assert lowered.platform == "cuda" and "custom_call" in lowered.as_text()
    on_cuda.check_case(case, dtype, TRANSFORMS)


@pytest.mark.parametrize("check", on_cuda.CHECKS)
def test_kernels_on_hard_input(check):
    check()
