"""Types, overlaps and exceptions that depend on the path taken give Python's result, or raise."""

import contextlib
import math

import numpy as np
import pytest

from ferrule import imperative, jit
from ferrule.errors import ConcretizationError

BIG = 2**53 + 1


def types_of_numbers(x):
    n = 3 if x[0] > 0 else 2.5
    narrow = 0.1 if x[0] > 0 else np.float32(x[1])
    small = 100 if x[0] > 0 else np.int8(x[1] * 50)
    flag = True if x[0] > 0 else x[1] > 0
    root = -4.0 if x[0] > 0 else 1j
    return (
        *(n // 2, isinstance(n, int), math.copysign(1, -(n - n)), narrow * 3, small + small),
        *(flag + flag, np.isnan(np.sqrt(root)), np.reciprocal(n), (n * np.arange(3)).sum()),
        *(np.array([n, 1]).mean(), np.full(2, n)[0] // 2, round(n, 1), np.exp(n), flag is True),
    )


def types_in_loops_and_lists(x):
    total, items, table = 0, [], [0] * 6
    for i in range(6):
        if x[i] * x[0] < -5:
            total += x[i]
        items.append(max(x[i], 0))
        table[i] = 2 if x[i] > 0 else 0.5
    k = np.argmin(x)
    kinds = [isinstance(v, int) for v in (total, items[k], table[k], min(items), items[1:][0])]
    return *kinds, np.reciprocal(table[0]), np.array(items).sum(), sum(table), total**2


@pytest.mark.parametrize("function", [types_of_numbers, types_in_loops_and_lists])
def test_a_number_has_the_type_of_its_path(function):
    compiled = jit(imperative(function))
    for first in (1.0, -3.0):
        x = np.array([first, 2, -1, 3, 0.5, -2])
        with np.errstate(all="ignore"):
            expected = function(x)
        np.testing.assert_allclose(np.array(compiled(x), float), np.array(expected, float), 1e-15)


def test_a_number_is_printed_as_its_type(capsys):
    compiled = jit(imperative(lambda x: print(max(x, 0))))
    compiled(-1.0), compiled(2.0)
    assert capsys.readouterr().out == "0\n2.0\n"


def large_integer(x):
    return (BIG if x[0] > 0 else 0.5) % 2


def integer_that_grows(x):
    return (3 if x[0] > 0 else 0.5) ** 35 % 10


def array_of_either(x):
    y = np.full(2, 1 if x[0] > 0 else 0.5)
    y[:] = 0.25
    return y


def python_zero(x):
    return 1 / (0.0 if x[0] > 0 else x[1])


def row_from_column(x):
    a = np.arange(16.0).reshape(4, 4) * x[1]
    a[1] = a[:, 2 if x[0] > 0 else 1]
    return a


def index_of_either(x):
    k = 0.5 if x[0] > 0 else 1
    return x[k] + x[:k].sum() + [3, 4][k] + sum(x[i] for i in range(k))


def attribute_of_either(x):
    return max(-x[0], 0).ndim


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (large_integer, ConcretizationError),
        (integer_that_grows, ConcretizationError),
        (array_of_either, ConcretizationError),
        (python_zero, ZeroDivisionError),
        (row_from_column, ConcretizationError),
        (index_of_either, ConcretizationError),
        (attribute_of_either, AttributeError),
    ],
)
def test_only_the_path_that_would_differ_raises(function, error):
    compiled, x = jit(imperative(function)), np.array([-1.0, 2.0])
    assert np.allclose(compiled(x), function(x), rtol=1e-14, atol=0)
    with pytest.raises(error):
        compiled(abs(x))


def test_an_integer_has_the_methods_of_this_python():
    compiled = jit(imperative(lambda x: max(x, 0).is_integer()))
    assert (compiled(2.0), compiled(2.5)) == (True, False)
    with contextlib.nullcontext() if hasattr(0, "is_integer") else pytest.raises(AttributeError):
        assert compiled(-1.0)


def test_a_handler_does_not_run_for_another_path():
    def parsed(x):
        try:
            return "text".real if x > 0 else x
        except AttributeError:
            return 7.0

    with pytest.raises(AttributeError):
        jit(imperative(parsed))(-1.0)


def test_overlapping_vectors_are_refused_only_if_numpy_reads_what_it_wrote():
    def assigned(target, source, copy=False):
        a = np.arange(12.0)
        a[target] = a[source].copy() if copy else a[source]
        return a

    spans = [slice(n, None, step) for n in (0, 1, 3, 8, 11) for step in (1, 2, 3, -1, -2)]
    spans = [
        slice(s.start, None if s.start + 4 * s.step < 0 else s.start + 4 * s.step, s.step)
        for s in spans
    ]
    spans = [s for s in spans if len(range(12)[s]) == 4]
    for target in spans:
        for source in spans:
            expected = assigned(target, source)
            try:
                assert np.array_equal(imperative(assigned)(target, source), expected)
            except ConcretizationError:
                assert target.step != source.step and target.step * source.step > 0
