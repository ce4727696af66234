"""Branches, loops and early exits."""

import enum
import itertools
import math

import numpy as np
from frontends.programs.listing import SETTINGS, TABLE, program


@program
def branches(x):
    if x[0] > 0 and not x[1] > 0:
        y = 1
    elif -1 < x[2] < 1 or x[3] > 0:
        y = x[2]
    else:
        y = 2.5
    return y, x[0] if x[4] > 0 else -x[0], (x[5] > 0 and x[6]) * 1.0, x[7] or 3.0


@program
def guarded_index(x):
    total = 0
    for i in range(14):
        if i < 12 and x[i] > 0:
            total += x[i]
    return total


@program
def early_exits(x):
    total = 0.0
    for i in range(12):
        if x[i] < -0.5:
            continue
        for j in range(i):
            if x[j] > x[i] + 1:
                break
            total += x[j]
            if total > 4:
                return total, i
        else:
            total -= 0.25
    return -total, -1


@program
def newton(x):
    root, steps = 1.0, 0
    while True:
        better = (root + (x @ x) / root) / 2
        steps += 1
        if abs(better - root) < 1e-9:
            break
        root = better
    return better, steps


@program
def while_with_else_and_walrus(x):
    k = 0
    while (value := x[k] ** 2) < 2:
        k += 1
    while k < 11:
        k += 1
        if x[k] > 1:
            break
    else:
        value = -value
    return k, value


@program
def iterables(x):
    total = 0
    for k, (a, b) in enumerate(zip(x, TABLE[:, 1], strict=True), 1):
        total += k * a * b
    for i, j in itertools.product(range(3), range(1, 4)):
        total += x[i * j]
    for i, j in np.ndindex(2, 6):
        total += x[6 * i + j] * j
    for k in itertools.count(2):
        if total > 100 or k > 9:
            break
        total += k
    for i in range(int(abs(x[0]) * 2) + 5, 0, -2):
        total += x[i]
    return total, i


@program
def values_that_get_their_type_in_the_first_step(x):
    total, previous, narrow = 0, None, np.float32(0.1)
    for i in range(9):
        total += x * i
        if previous is not None:
            total -= previous
        previous = np.sin(total)
        narrow = narrow * 3 + x[i]
    return total, previous, narrow


@program
def loops_that_need_their_index(x):
    y, table = x[:1], {}
    for i in range(6):
        y = np.append(y, y.sum() * x[i])
    for i in range(6):
        table[f"x{i}"] = x.reshape(i % 2 + 1, -1).sum(0)[0]
        if x[i] > 10:
            pass
    return y, table


@program
def constant_loops(x):
    levels, n = 0, 3**50
    while n > 3**47:
        n //= 3
        levels += 1
    grid = [[i * j for j in range(20)] for i in range(20)]
    grid[3][4] = x[0]
    return x[:levels] * grid[3][4] * grid[19][2]


@program
def checks_that_pass(x):
    assert np.all(np.isfinite(x)), f"{x} is not finite"
    for value in x:
        if value > 100:
            raise ValueError(f"{value:.2f} is too large")
    try:
        gain = SETTINGS["loss"]
    except KeyError:
        gain = SETTINGS["gain"]
    with np.errstate(all="ignore"):
        return x * gain


@program
def a_name_set_in_the_first_step(x):
    total = 0.0
    for i in range(12):
        if i > 0:
            total += x[i] * last  # noqa: F821
        last = x[i]  # noqa: F841
    return total


def first_above(values, limit):
    for i, value in enumerate(values):
        if value > limit:
            return i


@program
def values_that_may_be_none(x):
    place, never, best = first_above(x, 0.5), first_above(x, 50), None
    for (_, j), value in np.ndenumerate(x.reshape(2, 6)):
        if value < 0 and (best is None or value > best[0]):
            best = value, j
    return -1 if never is None else never, x[place] if place else 0.0, best


class Flow(enum.Enum):
    SLOW, FAST = 1, 2


@program
def strings_and_functions_that_branches_choose(x):
    regime, total = "still", 0
    for value in x:
        if value > 1:
            regime = "turbulent"
        elif value < 0 and regime in ("still", "turbulent"):
            regime = "laminar"
        total += {"still": 0, "laminar": value, "turbulent": value**2}[regime]
    flow, function = (Flow.SLOW, np.sin) if total < 3 else (Flow.FAST, math.cos)
    return function(total), flow is Flow.SLOW, flow.value, len(f"{regime}!"), total == "auto"
