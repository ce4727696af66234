"""Arguments for the sweep: over every scale, and crowded where formulas change or cancel."""

import math

import numpy as np


def size(rng):
    """A positive number from 1e-20 to 1e20, as often moderate or whole as extreme."""
    kind = rng.random()
    if kind < 0.12:
        return rng.integers(1, 9) / rng.choice([1, 2])
    low, high = (-1.5, 2) if kind < 0.4 else (-4, 9) if kind < 0.62 else (-20, 20)
    return 10 ** rng.uniform(low, high)


def sign(rng):
    return rng.choice([-1, 1])


def real(rng):
    return sign(rng) * size(rng)


def count(rng):
    return float(rng.integers(0, 4)) if rng.random() < 0.25 else math.floor(1 / small(rng))


def small(rng):
    """Below 1."""
    x = size(rng)
    return x / (1 + x) if rng.random() < 0.2 else min(x, 1 / x) * rng.uniform(0.5, 1)


def probability(rng):
    return rng.choice([small(rng), small(rng), 1 - small(rng), 0.5 + sign(rng) * small(rng) / 2])


def deviate(rng):
    """A number of standard deviations."""
    return rng.normal() * rng.choice([0.01, 1, 3, 10, 40])


def gamma_point(rng, a):
    return size(rng) if rng.random() < 0.4 else (a + 1) * math.exp(deviate(rng) / math.sqrt(a + 20))


def beta_point(rng, a, b):
    if rng.random() < 0.4:
        return probability(rng)
    odds = (a + 1) / (b + 1) * math.exp(deviate(rng) * math.sqrt(1 / (a + 20) + 1 / (b + 20)))
    return odds / (1 + odds)


def drawn(draw, inside=lambda *point: True):
    """Rounds a point to the dtype, and drops it if it is then no longer `inside` the domain."""

    def rounded(rng, dtype):
        point = [float(dtype(x)) for x in draw(rng)]
        return point if inside(*point) else None

    return rounded


def each(*draws, inside=lambda *point: True):
    return drawn(lambda rng: [draw(rng) for draw in draws], inside)


def positive(*point):
    return min(point) > 0


def ends_in_unit(*point):
    return 0 < point[-1] < 1


def starts_in_unit(*point):
    return 0 < point[0] < 1


def off_the_poles(*point):
    return all(x > 0 or x != np.floor(x) for x in point)
