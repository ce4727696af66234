"""Comparing results with NumPy's: the same structure, shapes and dtypes, and close values."""

import numpy as np

import ferrule

TOLERANCES = {"e": 4e-3, "f": 1e-5, "F": 1e-5}


def assert_same(found, expected, label=""):
    if isinstance(expected, (list, tuple)):
        assert isinstance(found, (list, tuple)) and len(found) == len(expected), label
        for item, wanted in zip(found, expected, strict=True):
            assert_same(item, wanted, label)
        return
    assert isinstance(found, ferrule.Array), label
    found, expected = np.asarray(found), np.asarray(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), label
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(found, expected, err_msg=label)
    else:
        tolerance = TOLERANCES.get(expected.dtype.char, 1e-12)
        np.testing.assert_allclose(found, expected, tolerance, tolerance, err_msg=label)
