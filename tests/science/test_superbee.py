"""The physics of `superbee_flux`, its bad input, and the ocean example."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import ferrule
from ferrule.science import superbee_flux

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("velocity", [1.0, -1.0, 0.3, -1.9])
def test_a_tracer_is_conserved_and_gains_no_extrema(velocity):
    q = start = np.pad(np.concatenate([RNG.uniform(size=20), np.ones(10)]), 60)
    for _ in range(20):
        new = q - 0.5 * np.diff(np.asarray(superbee_flux(q, velocity, 1.0, 0.5)), prepend=0)
        upwind = np.roll(q, 1 if velocity > 0 else -1)
        assert (new >= np.minimum(q, upwind) - 1e-14).all()
        assert (new <= np.maximum(q, upwind) + 1e-14).all()
        q = new
    np.testing.assert_allclose(q.sum(), start.sum(), 1e-14)
    moved = (q - start) @ np.arange(len(q)) / q.sum()
    np.testing.assert_allclose(moved, 10 * velocity, 0.01)


def test_a_straight_profile_is_carried_exactly():
    cells = np.arange(8.0)
    flux = superbee_flux(3 * cells, 0.5, 1.0, 0.4)
    np.testing.assert_allclose(flux[1:-2], 0.5 * 3 * (cells[1:-2] + 0.5 - 0.5 * 0.4 / 2))
    assert not flux[0] and not flux[-2:].any()


@pytest.mark.parametrize("length", range(4))
def test_a_short_axis_has_no_full_stencil(length):
    assert superbee_flux(np.ones(length), 1, 1, 1).tolist() == [0] * length


def test_derivatives_are_finite_where_the_tracer_is_flat_or_a_face_is_unused():
    q, dx = np.float32([1, 1, 1, 1, 2, 2, 2]), np.float32([0, 1, 1, 1, 1, np.nan, 0])

    def total(q, dx):
        return (superbee_flux(q, 0.5, dx, 0.1) ** 2).sum()

    for derivative in (ferrule.grad(total, (0, 1)), ferrule.hessian(total)):
        assert np.isfinite(derivative(q, dx)).all()


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"velocity": np.ones(5)}, ValueError, r"one velocity for each face.*\(5,\)"),
        ({"mask": np.ones((2, 4, 6))}, ValueError, "one mask for each face"),
        ({"dx": np.ones(6, "float32")}, TypeError, "q is float64, dx is float32"),
        ({"axis": 2}, ValueError, "no axis 2"),
        ({"q": 1.0}, ValueError, "no axis -1"),
    ],
)
def test_bad_input(change, error, words):
    with pytest.raises(error, match=f"test_superbee.py.*{words}"):
        superbee_flux(**{"q": np.ones((4, 6)), "velocity": 1, "dx": 1, "dt": 0.1} | change)


@pytest.mark.slow
def test_the_ocean_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(Path(__file__).parents[2] / "examples" / "ocean_tracer.py", run_name="__main__")
    lines = dict(line.split(": ") for line in capsys.readouterr().out.splitlines() if ": " in line)
    assert abs(float(lines["relative change of the total"])) < 1e-12
    assert float(lines["dye on land"]) == 0
    derivative = float(lines["its derivative by the wind"])
    assert derivative == pytest.approx(float(lines["the same by a finite difference"]), 0.01)
    assert derivative < 0
    assert (tmp_path / "out" / "ocean_tracer.png").read_bytes().startswith(b"\x89PNG")
