"""Every routine equals its plain definition under every transformation."""

import functools

import numpy as np
import pytest
from science.definitions import CASES, FULLEST, TRANSFORMS, assert_alike, check, loss_of, pulled

import ferrule
from ferrule import lax
from ferrule.lax.linalg import tridiagonal_solve
from ferrule.science import lif, superbee_flux

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("case", CASES)
def test_eager(case):
    check(case, TRANSFORMS if case in FULLEST else ["value", "jvp", "grad"])


@pytest.mark.parametrize("case", CASES)
def test_compiled(case):
    check(case, ["value", "jvp of grad" if case in FULLEST else "grad"], ferrule.jit)


@pytest.mark.parametrize("case", FULLEST)
def test_float32(case):
    check(case, ["value", "grad"], dtype="float32")


@pytest.mark.parametrize("case", FULLEST)
def test_xla(case):
    check(case, ["value", "grad"], functools.partial(ferrule.jit, backend="xla"))


ALONG_ROWS = {
    "lif": lambda x: lif(x, 0.1, 0.9, floor=-0.2, max_spikes=2),
    "superbee": lambda x: superbee_flux(x, x - 1, 2.0, 0.5),
    "tridiagonal": lambda x: tridiagonal_solve(x, x - 1, x**2, x + 1),
}


@pytest.mark.parametrize("name", ALONG_ROWS)
def test_one_compilation_serves_every_size(name):
    f = ferrule.value_and_grad(loss_of(ALONG_ROWS[name]))
    compiled = ferrule.jit(f, shapes=("m, n",))
    for shape in [(2, 0), (0, 3), (2, 1), (70, 9)]:
        x = np.random.default_rng(0).uniform(0, 2, shape)
        assert_alike(compiled(x), f(x))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: lif(x, 0.0, 0.9, x[0]),
        lambda x: tridiagonal_solve(x, 3 * x, x, np.ones(4)),
    ],
)
def test_an_example_that_is_off_raises_nothing(f):
    def guarded(x):
        return lax.cond(x[0] > 0, loss_of(f), lambda x: 0.0, x)

    (derivatives,) = ferrule.jit(ferrule.vmap(pulled(guarded)))(np.array([[1.0] * 4, [0.0] * 4]))
    assert derivatives[0].any() and not derivatives[1].any()


@pytest.mark.parametrize("name", ALONG_ROWS)
def test_many_rows_are_vectorised_with_no_large_temporary(name):
    text = ferrule.jit(ALONG_ROWS[name]).lower(np.ones((8192, 64))).as_text()
    assert "parallel for" in text and "lanes" in text
    assert int(text.split("# scratch: ")[1].split()[0]) < 8192 * 64
