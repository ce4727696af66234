"""What is particular to `lif`: counting spikes, surrogates, and bad input."""

import subprocess
import sys

import numpy as np
import pytest

import ferrule
from ferrule.science import lif

CURRENT = np.random.default_rng(0).uniform(0, 1, (3, 8))


def test_a_neuron_worked_by_hand():
    spikes, v = lif([0.5, 3, -9, 1.5], 1, 0.5, subtract=0.5, floor=-1, max_spikes=2)
    assert spikes.tolist() == [1, 2, 0, 1]
    assert v.tolist() == [1, 3.25, -1, 1]


@pytest.mark.parametrize("most", [1, 100, np.inf])
def test_spikes_are_counted_by_floor_division(most):
    v = np.array([1.0, 0.1, np.nextafter(0.1, 0), 0.3, -0.1, np.nan, np.inf])
    spikes, _ = lif(v[:, None], 0, 1, 0.1, max_spikes=most)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(spikes[:, 0], np.clip(v // 0.1, 0, most))


def test_neurons_may_share_a_current():
    _, v = lif(CURRENT[0], 0, [0.5, 0.9])
    np.testing.assert_allclose(v, [lif(CURRENT[0], 0, decay)[1] for decay in (0.5, 0.9)])


def test_the_default_surrogate():
    derivative = ferrule.grad(lambda current: lif(current, 0, 1, 2)[0].sum())(np.array([1.0]))
    np.testing.assert_allclose(derivative, 1 / 2 / (1 + 10 * 0.5) ** 2)


@pytest.mark.slow
def test_a_surrogate_may_close_over_traced_values():
    def derivatives(width):
        def total(current):
            return lif(current, 0, 0.9, surrogate=lambda v, t: 1 / (1 + abs(v - t) / width))[0]

        return ferrule.grad(lambda current: ferrule.jit(total)(current).sum())(CURRENT)

    widths = np.array([[0.1, 0.2, 0.3], [1, 2, 3]])  # one for each neuron
    found = ferrule.jit(ferrule.vmap(derivatives))(widths)
    np.testing.assert_allclose(found, [derivatives(width) for width in widths])
    assert not np.allclose(*found)
    ferrule.testing.check_grads(derivatives, (widths[0],), order=1, modes=["fwd"])


def test_a_surrogate_may_be_a_constant():
    derivative = ferrule.grad(lambda x: lif(x, 0, 0, surrogate=lambda v, t: 2)[0].sum())(CURRENT)
    assert (derivative == 2).all()


def test_arrays_as_people_pass_them():
    expected = lif(CURRENT, np.zeros(3), 0.9)
    for current in (CURRENT.tolist(), np.asfortranarray(CURRENT), CURRENT.astype(">f8")):
        np.testing.assert_array_equal(lif(current, [0, 0, 0], np.float64(0.9)), expected)
    assert lif(CURRENT.astype("float32"), [0.0] * 3, 0.9)[1].dtype == np.float32


@pytest.mark.parametrize("wrap", [lambda f: f, ferrule.jit, ferrule.grad, ferrule.vmap])
def test_a_threshold_must_be_positive(wrap):
    f = wrap(lambda threshold: lif(CURRENT, 0, 0.9, threshold)[0].sum())
    for bad in (0.0, -1.0, np.nan):
        with pytest.raises(ValueError, match=r"test_lif.py:\d+: lif needs a threshold above 0"):
            f(np.array([1, bad, 1]))


def test_xla_raises_for_a_threshold_that_is_not_positive():
    f = ferrule.value_and_grad(lambda threshold: lif(CURRENT, 0, 0.9, threshold)[0].sum())
    for run, args in (f, [-1.0]), (lif, [CURRENT, 0, 0.9, 0.0]):
        with pytest.raises(ValueError, match="threshold"):
            ferrule.block_until_ready(ferrule.jit(run, backend="xla")(*args))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"current": 1.0}, ValueError, "last axis is time"),
        ({"v0": np.zeros(8)}, ValueError, r"one v0 for each neuron.*\(8,\).*\(3,\)"),
        ({"decay": np.ones((3, 2))}, ValueError, "one decay for each neuron"),
        ({"v0": np.zeros(3, "float32")}, TypeError, "current is float64, v0 is float32"),
        ({"current": CURRENT + 0j}, TypeError, "current is complex128"),
        ({"max_spikes": -1}, ValueError, "whole number"),
        ({"max_spikes": 1.5}, ValueError, "whole number"),
        ({"surrogate": "sigmoid"}, TypeError, "function of"),
    ],
)
def test_bad_input(change, error, words):
    with pytest.raises(error, match=f"test_lif.py.*{words}"):
        lif(**{"current": CURRENT, "v0": 0, "decay": 0.9} | change)


def test_importing_science_needs_no_extra():
    code = (
        "import sys; from ferrule.science import fenics, lif, superbee_flux; "
        "print([m for m in ('dolfinx', 'cuda', 'jax', 'llvmlite') if m in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
