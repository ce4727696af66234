"""`map_coordinates` against SciPy."""

import numpy as np
import pytest
import scipy.ndimage

import ferrule
from ferrule.scipy.ndimage import map_coordinates

RNG = np.random.default_rng(0)
GRID, POINTS = RNG.normal(size=(4, 5)) * 20, RNG.uniform(-9, 12, (2, 30, 4))
MODES = {"constant": "grid-constant", "wrap": "grid-wrap"}


@pytest.mark.parametrize("mode", ["constant", "nearest", "wrap", "mirror", "reflect"])
def test_values(mode):
    cases = [(grid, order) for grid in (GRID, GRID[:1], GRID.astype("i4")) for order in (0, 1)]

    def ours(points):
        return [map_coordinates(grid, points, order, mode, 7) for grid, order in cases]

    for run in (ours, ferrule.jit(ours)):
        for found, (grid, order) in zip(run(POINTS), cases, strict=True):
            expected = scipy.ndimage.map_coordinates(
                grid, POINTS, None, order, MODES.get(mode, mode), 7
            )
            np.testing.assert_allclose(found, expected, 0, 1e-12, strict=True)


def test_derivatives_at_a_grid_point_and_by_the_grid():
    by_grid, by_place = ferrule.grad(lambda g, x: map_coordinates(g, [x], 1), (0, 1))(GRID[0], 2.0)
    np.testing.assert_allclose(by_place, GRID[0, 3] - GRID[0, 2])
    assert by_grid.tolist() == [0, 0, 1, 0, 0]


def test_nan():
    found = map_coordinates([1.0, 2.0], [[0, 1, 1.5, np.nan]], 1, cval=np.nan)
    np.testing.assert_array_equal(found, [1, 2, np.nan, np.nan])


def test_bad_input():
    with pytest.raises(NotImplementedError, match="order 0 or 1"):
        map_coordinates(GRID, POINTS, 3)
    with pytest.raises(ValueError, match="one for each axis"):
        map_coordinates(GRID, POINTS[:1], 1)
    with pytest.raises(ValueError, match="mode='edge'"):
        map_coordinates(GRID, POINTS, 1, "edge")


def test_infinite_coordinates_read_beyond_the_edge():
    grid, ends = np.arange(1.0, 4), [np.array([-np.inf, np.inf])]
    assert map_coordinates(grid, ends, 1, "nearest").tolist() == [1, 3]
    assert map_coordinates(grid, ends, 1, cval=7).tolist() == [7, 7]
