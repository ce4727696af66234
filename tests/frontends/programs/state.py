"""Objects, lists and closures."""

import collections
import contextlib
import copy
import dataclasses
import functools
import operator
from types import SimpleNamespace

import numpy as np
from frontends.programs.listing import SETTINGS, program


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


@program
def tuples_in_order_and_attributes_in_a_dict(x):
    pair, rounded = SimpleNamespace(a=1.0), np.round(x)
    for i in range(6):
        vars(pair).update(a=pair.a * x[i])
        pair.__dict__["b"] = max((rounded[i + k], k) for k in range(3))[1]
    ranked = sorted(zip(rounded[:5], x[5:10], strict=True), reverse=True)
    return pair.a, pair.b, ranked, (x[0], 1) < (x[0], 1, 0), [rounded[0], 1] == [rounded[1], 1]
