"""Seeded random programs that mix views, updates, reductions, loops and branches.

Values stay moderate and every operation is continuous, so that compiled results can be compared
with eager ones to rounding.
"""

import random

import numpy as np

import ferrule
import ferrule.numpy as xp
from ferrule import lax

SIZES = [1, 2, 3, 3, 4, 5, 7, 8, 9, 16, 17, 33]
LARGE_SIZES = [64, 130, 257]
MOST_ELEMENTS = 150_000


def random_case(seed):
    """A function of several arrays, and NumPy arguments for it."""
    choose = random.Random(seed)
    sizes = choose.sample(SIZES, 2) + choose.sample(SIZES + LARGE_SIZES * 4, 2)
    rng = np.random.default_rng(seed)
    shapes = [[choose.choice(sizes) for _ in range(choose.randint(1, 3))] for _ in range(3)]
    shapes = [shape if np.prod(shape) <= MOST_ELEMENTS else shape[1:] for shape in shapes]

    def function(*arrays):
        return Builder(seed, list(arrays), depth=0).results(3, steps=4 + seed % 11)

    return function, [rng.normal(size=shape) for shape in shapes]


class Builder:
    def __init__(self, seed, values, depth):
        self.choose, self.values, self.depth = random.Random(seed), values, depth

    def results(self, count, steps):
        for _ in range(steps):
            makers = STEPS + CONTROL * (self.depth < 2)
            value = self.choose.choice(makers)(self, self.pick())
            if 0 < value.size <= MOST_ELEMENTS:
                self.values.append(value)
        return [self.values[-1]] + [self.pick() for _ in range(count - 1)]

    def pick(self):
        recent = self.choose.random() < 0.6
        return self.choose.choice(self.values[-3:] if recent else self.values)

    def shaped(self, shape):
        """Some value of this shape, made from an earlier one."""
        shape = tuple(shape)
        fitting = [value for value in self.values if value.shape == shape]
        if fitting and self.choose.random() < 0.8:
            return self.choose.choice(fitting)
        value = self.pick()
        while value.ndim > len(shape):
            value = value.mean(axis=self.axis(value))
        for axis, size in enumerate(shape[len(shape) - value.ndim :]):
            if value.shape[axis] > size:
                start = self.choose.randint(0, value.shape[axis] - size)
                value = value[(slice(None),) * axis + (slice(start, start + size),)]
            elif value.shape[axis] < size:
                value = value.mean(axis=axis, keepdims=True)
        return xp.broadcast_to(value, shape)

    def axis(self, x):
        return self.choose.randrange(x.ndim)

    def window(self, x):
        def one(size):
            margin = self.choose.randint(0, min(2, size - 1))
            start = self.choose.randrange(size)
            return self.choose.choice(
                [
                    slice(None),
                    slice(margin, None),
                    slice(None, size - margin),
                    slice(start, None, self.choose.choice([1, 2, 3, -1, -2])),
                    start,
                ]
            )

        return tuple(map(one, x.shape))

    def position(self, size, shape=()):
        """Indices below `size` that are not known until the program runs."""
        known = np.random.default_rng(self.choose.randrange(2**32)).integers(-size, size, shape)
        return known + (self.values[0].sum() > 1e300).astype(int)

    def inner(self, seed, values):
        return Builder(seed, self.values[-2:] + list(values), self.depth + 1)


def unary(b, x):
    functions = [xp.sin, xp.tanh, lambda v: 0.5 * v + 1, lambda v: xp.exp(-v * v), xp.negative]
    return b.choose.choice(functions)(x)


def binary(b, x):
    functions = [xp.add, xp.subtract, lambda u, v: u * xp.cos(v), lambda u, v: u / (1 + v * v)]
    return b.choose.choice(functions)(x, b.shaped(x.shape))


def masked(b, x):
    mask = np.random.default_rng(b.choose.randrange(99)).random(x.shape[-1:]) < 0.5
    return xp.where(mask, x, b.shaped(x.shape))


def sliced(b, x):
    return x[b.window(x)]


def updated(b, x):
    window = b.window(x)
    update = b.shaped(x[window].shape)
    return x.at[window].set(update) if b.choose.random() < 0.5 else x.at[window].add(update)


def rearranged(b, x):
    if x.ndim == 0:
        return x[None]
    axis = b.axis(x)
    return b.choose.choice(
        [
            lambda: xp.transpose(x, b.choose.sample(range(x.ndim), x.ndim)),
            lambda: xp.roll(x, b.choose.randint(-3, 3), axis),
            lambda: xp.flip(x, axis),
            lambda: x.reshape(-1),
            lambda: x.reshape(x.shape[::-1]),
            lambda: xp.pad(x, [(b.choose.randint(0, 2), b.choose.randint(0, 2)) for _ in x.shape]),
            lambda: xp.cumsum(x, axis) / x.shape[axis],
        ]
    )()


def joined(b, x):
    pieces = [x] + [b.shaped(x.shape) for _ in range(b.choose.randint(1, 4))]
    if x.ndim < 3 and (x.ndim == 0 or b.choose.random() < 0.5):
        return xp.stack(pieces, b.choose.randint(0, x.ndim))
    return xp.concatenate(pieces, b.axis(x))


def reduced(b, x):
    axes = tuple(b.choose.sample(range(x.ndim), b.choose.randint(min(1, x.ndim), x.ndim)))
    total = xp.mean(x, axis=axes, keepdims=True)
    return b.choose.choice([x - total, xp.squeeze(total, axes)])


def softmax(b, x):
    if x.ndim == 0:
        return x
    axis = b.axis(x)
    weights = xp.exp(x - lax.stop_gradient(x.max(axis=axis, keepdims=True)))
    return weights / weights.sum(axis=axis, keepdims=True)


def product(b, x):
    if x.ndim == 0 or x.size // x.shape[-1] > 2000:
        return x * x / (1 + x * x)
    columns = b.choose.choice([(), (1,), (3,), (17,), (33,)])
    return x @ b.shaped((x.shape[-1], *columns)) / x.shape[-1]


def indexed(b, x):
    if x.ndim == 0:
        return x
    axis = b.axis(x)
    shape = b.choose.choice([(), (), (3,), (19,), (70,)])
    index = (slice(None),) * axis + (b.position(x.shape[axis], shape),)
    if x.size // x.shape[axis] * np.prod(shape) > MOST_ELEMENTS:
        return x
    update = b.shaped(x[index].shape)
    return b.choose.choice([x[index], x.at[index].set(update), x.at[index].add(update / 8)])


def next_carry(builder, carry):
    """New values for a carry: changed, unchanged, or exchanged with one another."""
    builder.results(1, steps=builder.choose.randint(1, 4))
    return [builder.shaped(value.shape) for value in carry]


def scanned(b, x):
    if x.ndim == 0 or x.shape[0] > 70:
        return x
    seed = b.choose.random()
    start = [b.shaped(x.shape[1:]), b.shaped(x.shape[1:]), b.shaped(())]

    def step(carry, row):
        inner = b.inner(seed, [*carry, row])
        new = next_carry(inner, carry)
        latest = inner.choose.choice([xp.sin(new[2]), xp.sum(xp.sin(row)), xp.max(carry[0])])
        return [xp.tanh(new[0]), carry[0], latest], inner.shaped(row.shape)

    final, rows = lax.scan(step, start, x, reverse=b.choose.random() < 0.3)
    b.values += b.choose.sample(final, 3)
    return rows


def filled(b, x):
    if x.ndim == 0 or x.shape[0] > 70:
        return x
    seed = b.choose.random()

    def step(i, rows):
        inner = b.inner(seed, [rows[i - 1], rows[i]])
        return rows.at[i].set(xp.tanh(next_carry(inner, [rows[0]])[0]))

    return lax.fori_loop(0, x.shape[0], step, x)


def repeated(b, x):
    seed, start = b.choose.random(), [x, b.shaped(x.shape)]
    return lax.fori_loop(0, 3, lambda i, c: next_carry(b.inner(seed, c), c), start)[0]


def until(b, x):
    seed = b.choose.random()

    def step(state):
        return state[0] + 1, next_carry(b.inner(seed, state[1]), state[1])

    # Reverse mode does not pass through a while loop, so derivatives stop at what it can see.
    visible = b.values
    b.values = lax.stop_gradient(visible)
    start = [lax.stop_gradient(x), b.shaped(x.shape)]
    result = lax.while_loop(lambda state: state[0] < 2, step, (0, start))[1][0]
    b.values = visible
    return result


def branched(b, x):
    def branch(seed):
        return lambda value: next_carry(b.inner(seed, [value]), [value])[0]

    return lax.switch(b.position(3) % 3, [branch(b.choose.random()) for _ in range(3)], x)


def mapped(b, x):
    if x.ndim == 0:
        return x
    seed, axis = b.choose.random(), b.axis(x)

    def lane(value):
        builder = Builder(seed, [value], b.depth + 1)
        return next_carry(builder, [value])[0]

    return ferrule.vmap(lane, in_axes=axis, out_axes=axis)(x) if x.size < 20_000 else x


STEPS = [unary, binary, masked, sliced, updated, rearranged, joined, reduced, softmax, product]
STEPS += [indexed, binary, updated]
CONTROL = [scanned, filled, repeated, until, branched, mapped]
