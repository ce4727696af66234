"""Functions of a vector of 12 numbers, which `imperative` must run as Python does."""

import bisect
import cmath
import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import itertools
import math
import operator
from types import SimpleNamespace

import numba
import numpy as np
import scipy.linalg
import scipy.sparse.linalg
import scipy.spatial.distance
import scipy.special
import scipy.stats

PROGRAMS = []
TABLE = np.arange(24.0).reshape(12, 2)
SETTINGS = {"gain": 2.0, "orders": [3, 1, 2]}


def program(function):
    PROGRAMS.append(function)
    return function


# --- Updates and views


@program
def assignments(x):
    y = np.zeros(12)
    y[0], y[-1] = x[1], 2
    y[2:8:2] = x[:3]
    y[[1, 3]] += x[4:6]
    y[x < 0] -= x[x < 0] ** 2
    y[y > 2] = 2
    y *= 3
    counts = np.zeros(3, int)
    counts[0] = x[0] * 10
    return y, counts


@program
def aliases_across_calls(x):
    def scale(row, factor):
        row *= factor

    a = x.reshape(3, 4).copy()
    b, column = a, a[:, 1]
    scale(a[1], 2)
    scale(column, x[0])
    b.T[3, 0] = 7
    a.ravel()[::5] += 1
    a[::-1][0][1:][2] = -1
    a.flat[6] = 0.5
    return a, column


@program
def copies_that_look_like_views(x):
    a = x.reshape(3, 4).copy()
    flat, picked, inner = a.T.ravel(), a[[0, 2]], a[:2, :2].reshape(-1)
    flat[0] = picked[0, 1] = inner[3] = 9
    element = a[1, 1]
    a[1, 1] = 5
    return a, flat, picked, inner, element


@program
def functions_that_give_views(x):
    a = np.array(x)
    np.flip(a)[0] = 1
    left, right = np.split(a, 2)
    right += left
    np.asarray(a)[1] = 2
    np.atleast_2d(a)[0, 2] = 3
    np.moveaxis(a.reshape(2, 3, 2), 0, 2)[1] *= 2
    z = a + 0j
    z.imag[::2] = x[:6]
    return a, z


@program
def functions_that_write(x):
    a, m = x.copy(), np.ones((3, 3))
    np.multiply(a, a, a)
    np.add(a, 1, out=a, where=x > 0)
    np.clip(a, 0.5, 3, out=a)
    np.add.at(a, [0, 0, 5], x[:3])
    np.fill_diagonal(m, x[0])
    np.copyto(m[0], x[:3], where=x[:3] > 0)
    np.put(m, [4], x[7])
    m[2].fill(x[2])
    a[:6].sort()
    return a, m


@program
def masks(x):
    y, positive, other = x.copy(), x > 0, x < 0.3
    y[positive] += x[0] * np.log(x[positive]) * y[x > 0]
    y[np.roll(positive, 1)] = np.sqrt(x[positive])
    return y, np.sqrt(x[0] ** 2 * x[positive]).mean(), np.std(y[other] / 2), np.sum(x[other] > -1)


@program
def overlapping_update(x):
    a = x.copy()
    a[1:] += a[:-1]
    a[:] = a[::-1]
    a.shape = 4, 3
    return a


@program
def rows_in_a_loop(x):
    a = np.outer(x, x)
    for i, row in enumerate(a):
        row[i] = 0
        for j in range(1, 11):
            a[i][1:][j] += row[j]
    return a


@program
def triangles(x):
    a, y = np.outer(x, x) + 20 * np.eye(12), np.empty(12)
    for i in range(12):
        y[i] = (x[i] - a[i, :i] @ y[:i]) / a[i, i]
    for i in reversed(range(12)):
        a[i, i + 1 :] *= y[i]
    return a, y


@program
def columns_from_rows(x):
    a = np.outer(x, x + 1)
    for i in range(11):
        a[i + 1 :, i] = a[i, i + 1 :]
        a[i:, i] = a[i, i:]
    return a


@program
def blocks_with_a_short_last_one(x):
    long, y = np.tile(x, 3), np.zeros(36)
    for start in range(0, 36, 5):
        y[start : start + 5] = long[start : start + 5] - long[start : start + 5].mean()
    return y


@program
def swapped_buffers(x):
    old, now, new = x.copy(), x.copy(), np.zeros(12)
    for _ in range(7):
        new[1:-1] = 2 * now[1:-1] - old[1:-1] + 0.1 * np.diff(now, 2)
        old, now, new = now, new, old
    return now, old


@program
def names_that_come_to_share_an_array(x):
    u, new = x.copy(), np.zeros(12)
    for _ in range(6):
        new[1:] = u[:-1] + 1
        new[0] = u[1]
        u = new
    return u


@program
def rebinding_and_writing(x):
    u = x
    for _ in range(6):
        u = u + 0.1 * np.roll(u, 1)
        u[0] = 0
    u[1] = 1
    return u


# --- Control flow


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


# --- State


@dataclasses.dataclass
class Body:
    position: np.ndarray
    mass: float = 1.0
    trail: list = dataclasses.field(default_factory=list)

    def __post_init__(self):
        self.velocity = np.zeros_like(self.position)
        self.velocity[0] = self.mass

    @property
    def energy(self):
        speed = self.velocity @ self.velocity
        return self.mass * speed / 2 if speed > 0.5 else 0.0

    def step(self, dt):
        self.force = -self.position
        self.velocity += dt * self.force / self.mass
        self.position += dt * self.velocity
        self.trail.append(self.position.copy())


class Damped(Body):
    __rate = 0.9

    def step(self, dt):
        super().step(dt)
        self.velocity *= self.__rate


@program
def objects(x):
    bodies = [Body(x[:3].copy()), Damped(x[3:6].copy(), 2 + x[6] ** 2)]
    log = {"energy": 0, "times": []}
    for step in range(10):
        for body in bodies:
            body.step(0.1)
            log["energy"] += body.energy
        log["times"].append(step * 0.1)
    return log["energy"], np.array(log["times"]), np.stack(bodies[1].trail), bodies[0].force


class Pair:
    __slots__ = ("a", "b")

    def __init__(self, a, b):
        self.a, self.b = a, b

    def __add__(self, other):
        return Pair(self.a + other.a, max(self.b, other.b))

    def __rmul__(self, factor):
        return Pair(factor * self.a, factor * self.b)

    def __call__(self, t):
        return self.a if t > 0 else self.b


State = collections.namedtuple("State", "t u")


@program
def objects_made_in_each_step(x):
    pair, state, space = Pair(0, 0.0), State(0, x), SimpleNamespace(count=0)
    for value in x:
        pair = 0.5 * pair + Pair(value, value)
        state = state._replace(t=state.t + pair(value), u=state.u * 0.9)
        space.count += value > 0
    return pair.a, pair.b, tuple(state), space.count


@program
def copied_objects(x):
    first = Body(x[:3].copy())
    second, third = copy.deepcopy(first), dataclasses.replace(first, mass=3.0)
    second.step(0.5)
    third.step(0.25)
    settings = copy.deepcopy(SETTINGS)
    settings["orders"].append(4)
    return first.position, second.position, sum(settings["orders"])


@program
def growing_lists(x):
    kept, pairs, sums = [], [], [0.0]
    for i in range(12):
        if x[i] > 0:
            kept.append(x[i])
        pairs.append((i, x[i]))
        sums.append(sums[-1] + x[i])
    steps, values = zip(*pairs, strict=True)
    return (
        np.array(kept),
        len(kept),
        kept[-1],
        max(kept),
        sum(kept),
        np.array(pairs),
        sums,
        steps[3] * values[2],
        np.mean(sums[2:]),
    )


@program
def a_list_in_a_while_loop(x):
    residuals, u = [], x
    while not residuals or residuals[-1] > 0.01:
        u = u / 2
        residuals.append(np.abs(u).max())
    return np.array(residuals)


@program
def a_while_loop_that_counts(x):
    t, u, path = 0.0, x, []
    while t < 1:
        u, t = u * (1 - t), t + 0.1
        path.append(u[0])
    return path


@program
def snapshots(x):
    u, saved, once, steps = x, [], [], []
    for step in range(30):
        u = u * 0.9 + len(once) + len(saved)
        if step % 7 == 0:
            saved.append(u)
            steps.append(step)
        if step == 3:
            once.append(u[0])
    return saved, once, [x[: step % 4] for step in steps]


@program
def arrays_that_shrink(x):
    place, speed, lost = x, x[::-1], 0
    for _ in range(8):
        place = place + 0.1 * speed
        inside = place < 1
        lost += speed[~inside].sum()
        place, speed = place[inside], speed[inside]
    if lost > 0:
        place = x[:2]
    return place, speed, lost


@program
def lists_with_traced_indices(x):
    y, weights = [0.0] * 12, (1, 2.5, 4)
    for i in range(1, 12):
        y[i] = y[i - 1] + weights[i % 3] * x[i]
    return y, weights[np.argmax(x[:3])]


@program
def comprehensions_and_closures(x):
    calls = 0

    def square(value):
        nonlocal calls
        if value > 0:
            calls += 1
        return value * value

    long = np.tile(x, 2)
    squares = [square(v) for v in long if v > -1]
    table = {k: x[k] for k in SETTINGS["orders"]}
    total = sum(long[i] * long[j] for i in range(24) for j in range(i))
    powers = [lambda v, n=n: v**n for n in range(3)]
    folded = functools.reduce(operator.add, map(square, x[:3]))
    return np.array(squares), calls, table, total, powers[2](x[0]), folded, any(v > 1 for v in x)


@program
def generators_and_managers(x):
    def pairs(values):
        for i in range(0, len(values), 2):
            yield values[i], values[i + 1]

    @contextlib.contextmanager
    def doubled(array):
        array *= 2
        yield
        array /= 2

    y, total = x.copy(), 0
    with doubled(y):
        for a, b in pairs(y):
            total += a if a > b else b
    return total, y


# --- Libraries


@program
def builtins(x):
    a, k = float(x[0]), int(x[1] * 10)
    kinds = (
        isinstance(x, np.ndarray),
        isinstance(a, float),
        np.isscalar(x[0]),
        hasattr(a, "__len__"),
    )
    numbers = abs(a), round(a), round(a, 1), divmod(k, 3), min(x), max(a, 0, x[2]), sum(x), -(a > 0)
    return kinds, numbers, k in (1, 2, 3), x[0].item() ** 2, x[:2].tolist(), complex(a, 1)


@program
def mathematics(x):
    a = abs(x[0]) + 0.1
    return (
        *(math.sqrt(a), math.exp(a), math.log(a, 2), math.atan2(a, x[1]), math.hypot(a, 1, x[2])),
        *(
            math.floor(x[3]),
            math.erf(a),
            math.gamma(a),
            math.isclose(a, 1),
            bisect.bisect([0, 1, 2], a),
            cmath.exp(1j * a),
        ),
    )


@program
def numpy_and_scipy(x):
    m = np.outer(x[:3], x[3:6]) + 9 * np.eye(3)
    clip = np.vectorize(lambda v: v if v > 0 else 0.0)
    return (
        *(np.linalg.solve(m, x[:3]), scipy.linalg.expm(m / 9), scipy.special.erf(x), clip(x)),
        *(scipy.stats.norm.cdf(x), scipy.stats.norm(1, 2).pdf(x), np.r_[x[0], 0, x[:2]]),
        *(np.polynomial.polynomial.polyval(x, [1, 2, 3]), TABLE[np.argmax(x)], np.float32(x[0])),
    )


@program
def sparse_matrices(x):
    rows, columns, values = [], [], []
    for i in range(12):
        for j in (i - 1, i):
            if j >= 0:
                rows.append(i), columns.append(j), values.append(x[j] + 9 * (i == j))
    lower = scipy.sparse.coo_matrix((values, (rows, columns))).tocsr()
    fixed = scipy.sparse.diags([1.0, 4.0, 2.0], [-1, 0, 2], shape=(12, 12), format="csc")
    both = scipy.sparse.diags(x) * lower.T + x[0] * fixed
    solved, info = scipy.sparse.linalg.cg(fixed.T * fixed, x, rtol=1e-15)
    return -both * x, scipy.sparse.linalg.splu(fixed).solve(fixed.dot(x) + 1), solved, info


@program
def sparse_solvers_shapes_and_order(x):
    a = scipy.sparse.diags(x * x + np.arange(1.0, 13))
    same = scipy.sparse.linalg.LinearOperator((12, 12), matvec=lambda v: a * v)
    return (
        scipy.sparse.linalg.spsolve(a.tocsc(), x[:, None]),
        scipy.sparse.linalg.cg(same, x[:, None], rtol=1e-15)[0],
        scipy.sparse.linalg.eigsh(a, 3, which="SA", return_eigenvectors=False),
        scipy.sparse.vstack([a, a**2]) * x,
    )


@program
def seeded_random_numbers(x):
    rng, y = np.random.default_rng(1), x.copy()
    for _ in range(6):
        y += rng.normal(0, abs(x[0]), 12)
    return y


@program
def random_numbers_in_loops_and_branches(x):
    rng, legacy, place, order = np.random.default_rng(1), np.random.RandomState(2), 0.0, x.copy()
    for _ in range(9):
        trial = place + x[0] * legacy.randn()
        if trial * x[1] > 0 or rng.random() < 0.5:
            place = trial + rng.integers(3) + rng.exponential(x[2] ** 2)
    rng.shuffle(order)
    return place, order, rng.poisson(x[3] ** 2), legacy.lognormal(x[4], 0.5, 2)


@program
def writes_to_an_object_that_values_choose(x):
    firms = {name: {"price": x[n], "stock": x[n : n + 2].copy()} for n, name in enumerate("abc")}
    bodies = [Body(x[n : n + 2].copy(), 1 + x[n] ** 2) for n in range(2)]
    for _ in range(5):
        cheapest = min(firms, key=lambda name: firms[name]["price"])
        firms[cheapest]["price"] += 0.7
        firms[cheapest]["stock"] *= 0.5
        heaviest = max(bodies, key=lambda body: body.mass)
        heaviest.mass /= 1.5
    ranked = sorted(firms.values(), key=lambda firm: firm["price"], reverse=True)
    ranked[0].update(price=9.0)
    return firms, ranked[1], heaviest is bodies[0], bodies[1].mass, sorted([x[0], 0.0, x[1]])


@program
def distances(x):
    points, distance = x.reshape(4, 3), scipy.spatial.distance
    return distance.cdist(points, points[:2]), distance.squareform(distance.pdist(points))


@numba.njit
def smooth(u, out):
    for i in numba.prange(1, len(u) - 1):
        out[i] = math.tanh(u[i - 1] + u[i + 1]) if u[i] > 0 else u[i]


@program
def a_numba_kernel(x):
    out = np.zeros_like(x)
    smooth(x, out)
    return out
