"""The functions that the tests run, by name, and data that they share."""

import numpy as np

PROGRAMS = {}
TABLE = np.arange(24.0).reshape(12, 2)
SETTINGS = {"gain": 2.0, "orders": [3, 1, 2]}


def program(function):
    PROGRAMS[function.__name__] = function
    return function
