"""Symbolic sizes, against the same arithmetic on integers."""

import collections
import dataclasses
import fractions
import itertools
import operator
import random

import numpy as np
import pytest

import ferrule
from ferrule.core import dims
from ferrule.core.errors import UndecidedDimensionError

N, M = dims.symbol("n"), dims.symbol("m")
POINTS = list(itertools.product([0, 1, 2, 3, 7, 20], repeat=2))

# Each operation on sizes, beside the same on integers.
OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (dims.maximum, max),
    (dims.minimum, min),
]


def random_size(rng, depth):
    """A size, and its value at each of the points."""
    if depth == 0 or rng.random() < 0.15:
        constant = rng.randint(-3, 5)
        leaves = [(N, [n for n, _ in POINTS]), (M, [m for _, m in POINTS])]
        return rng.choice([*leaves, (constant, [constant] * len(POINTS))])
    size, values = random_size(rng, depth - 1)
    if rng.random() < 0.3:
        operation = rng.choice([operator.floordiv, operator.mod])
        divisor = rng.choice([2, 3, -2, M + 1, -N - 1])
        divisors = [dims.substitute(divisor, {"n": n, "m": m}) for n, m in POINTS]
        return operation(size, divisor), list(map(operation, values, divisors))
    on_sizes, on_integers = rng.choice(OPERATIONS)
    other, other_values = random_size(rng, depth - 1)
    return on_sizes(size, other), list(map(on_integers, values, other_values))


@pytest.mark.parametrize("seed", range(4))
def test_values_and_bounds_agree_with_integers(seed):
    rng = random.Random(seed)
    for _ in range(250):
        size, values = random_size(rng, 3)
        assert [dims.substitute(size, {"n": n, "m": m}) for n, m in POINTS] == values, size
        assert dims.lower_bound(size) <= min(values) <= max(values) <= dims.upper_bound(size), size


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((N + 1) * (N - 1), N**2 - 1),
        (N * M - M * N, 0),
        ((2 * N + 3) // 2, N + 1),
        ((N * M + M) // (N + 1), M),
        ((6 * N) % 3, 0),
        (dims.minimum(N, 1) + dims.maximum(N - 1, 0), N),
        (dims.maximum(N, M), dims.maximum(M, N)),
        (dims.maximum(dims.maximum(N - 1, 0) - 1, 0), dims.maximum(N - 2, 0)),
        (dims.minimum(N // 2, N), N // 2),
    ],
    ids=str,
)
def test_equal_sizes_have_one_form(left, right):
    assert left == right
    assert (type(left), repr(left)) == (type(right), repr(right))


def test_orderings_that_always_hold_are_decided():
    assert N >= 0 and N + 1 > N and N // 2 <= N and N % 3 < 3 and dims.minimum(N, M) <= M
    assert not N < 0
    assert N + 1 != 0 and N != N - 1 and 2 * N != 3 and N != 0.5


@pytest.mark.parametrize(
    "question",
    [
        lambda: N > 0,
        lambda: N <= M,
        lambda: bool(N),
        lambda: N == 1,
        lambda: N != M,
        lambda: 0 in (N, 3),
        lambda: int(N),
        lambda: range(N),
    ],
)
def test_nothing_is_guessed(question):
    with pytest.raises(UndecidedDimensionError, match=r"test_dims.py:\d+: .*shapes="):
        question()


def test_text_and_names():
    assert str(2 * N * M - N // 2 + 3) == "-(n // 2) + 2*m*n + 3"
    assert [dims.name_of(size) for size in (N, N + 1, N // 2, 3)] == ["n", None, None, None]
    assert dims.substitute(N * M, {"n": 2}) == 2 * M


Grid = dataclasses.make_dataclass("Grid", ["n"], frozen=True)


@pytest.mark.parametrize(
    "question",
    [
        lambda n: n in {2, 3},
        lambda n: {3: True}.get(n, False),
        lambda n: (n,) in {(3,)},
        lambda n: Grid(n) == Grid(3),
        lambda n: Grid(n) in {Grid(3)},
        lambda n: n == fractions.Fraction(3),
        lambda n: n == np.float32(3),
        lambda n: ferrule.ShapeDtypeStruct((n,), float) == ferrule.ShapeDtypeStruct((3,), float),
        lambda n: collections.Counter([n])[3] == 1,
        lambda n: ferrule.tree_util.tree_map(operator.eq, n, 3),
    ],
)
def test_a_size_is_never_taken_to_differ_from_a_value_that_it_may_have(question):
    with pytest.raises(ferrule.errors.ConcretizationError, match="depends on the sizes"):
        ferrule.jit(lambda x: x * question(x.shape[0]), shapes=("n",))(np.ones(3))


def test_a_size_may_be_a_static_argument():
    ones = ferrule.jit(lambda grid: ferrule.numpy.ones(grid.n), static_argnums=0)
    f = ferrule.jit(lambda x: (x + ones(Grid(x.shape[0]))).sum(), shapes=("n",))
    assert (f(np.ones(2)), f(np.ones(3))) == (4, 6)
