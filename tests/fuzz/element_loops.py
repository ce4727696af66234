"""Random nests of loops over elements, with bounds that depend on outer indices.

Each is a tree of statements, which runs once as plain Python on NumPy's arrays, and once compiled.
Some take their size as data, and some use slices whose lengths depend on the indices.
"""

import random
from typing import NamedTuple

import numpy as np

import ferrule
import ferrule.numpy as xp
from ferrule import lax


class Affine(NamedTuple):
    """Of the arrays' length, and then of the indices of the loops around it."""

    scales: tuple
    offset: int

    def __call__(self, indices):
        return sum(s * i for s, i in zip(self.scales, indices, strict=True) if s) + self.offset


class For(NamedTuple):
    start: Affine
    stop: Affine
    step: int
    body: list


class Element(NamedTuple):
    array: int
    at: tuple


class MaskedRow(NamedTuple):
    """The part of a row, or of a column, from `start` to `stop`."""

    array: int
    axis: int
    at: Affine
    start: Affine
    stop: Affine


class SlicedRow(MaskedRow):
    """The same as a slice, whose ends may count from the end of the axis."""


class Update(NamedTuple):
    target: Element | MaskedRow
    how: str
    left: Element | MaskedRow
    right: Element | MaskedRow


class Program(NamedTuple):
    body: list
    arrays: list


def random_program(seed):
    choose = random.Random(seed)
    n = choose.choice([3, 5, 9, 17, 24])
    has_slices = seed % 7 < 2
    ranks = [2, choose.choice([1, 2]), 1]

    def affine(depth, offsets, usual=None):
        scales = [0] * depth
        kind = choose.random()
        if depth and kind < 0.85:
            last = usual if usual is not None and choose.random() < 0.5 else choose.randrange(depth)
            scales[last] = choose.choice([1] * 12 + [-1, -1, 2])
            if kind < 0.1:
                scales[choose.randrange(depth)] -= 1
        from_end = int(sum(scales) < 0)
        return Affine((from_end, *scales), choose.choice(offsets) - from_end)

    def index(depth):
        return affine(depth, [0] * 8 + [-1, -1, 1], depth - 1)

    def ends(depth):
        first = Affine((0,) * (depth + 1), choose.randrange(2))
        last = Affine((1,) + (0,) * depth, -choose.randrange(2))
        start = choose.choice([first, affine(depth, [0, 1, 1])])
        stop = choose.choice([last, affine(depth, [0, 0, 1])])
        return start, stop if any(stop.scales) else last

    def operand(depth, masked):
        if masked:
            kind = SlicedRow if has_slices else MaskedRow
            return kind(0, choose.randrange(2), index(depth), *masked)
        array = choose.randrange(3)
        return Element(array, tuple(index(depth) for _ in range(ranks[array])))

    def statement(depth):
        if depth == 0 or (depth < 3 and choose.random() < 0.6):
            body = [statement(depth + 1) for _ in range(choose.choice([1, 1, 1, 2]))]
            return For(*ends(depth), choose.choice([1] * 6 + [-1, 2, -3]), body)
        mask = ends(depth) if choose.random() < (0.7 if has_slices else 0.25) else None
        if has_slices and mask and mask[0].scales == mask[1].scales:
            mask = None  # that is a window, which raises where NumPy would shorten it
        target = operand(depth, mask if choose.random() < 0.4 else None)
        other = ends(depth) if mask and choose.random() < 0.2 and not has_slices else mask
        how = choose.choice(["set", "add", "sum", "min", "max"])
        return Update(target, how, operand(depth, mask), operand(depth, other))

    rng, dtype = np.random.default_rng(seed), choose.choice([np.float64, np.int64, np.int32])
    arrays = [rng.integers(-9, 10, (n,) * rank).astype(dtype) for rank in ranks]
    return Program([statement(0)], arrays)


def _run(body, indices, arrays, ops):
    for s in body:
        if isinstance(s, Update):
            arrays = _update(s, indices, arrays, ops)
            continue
        first, last = s.start(indices), s.stop(indices)
        if s.step < 0:
            first, last = last - 1, first - 1
        arrays = ops.loop(
            first, last, s.step, lambda i, a, s=s: _run(s.body, (*indices, i), a, ops), arrays
        )
    return arrays


def _update(s, indices, arrays, ops):
    def place(x):
        if isinstance(x, Element):
            return tuple(at(indices) for at in x.at)
        part = slice(x.start(indices), x.stop(indices)) if isinstance(x, SlicedRow) else slice(None)
        return (part, x.at(indices)) if x.axis else (x.at(indices), part)

    def masked(x, inside, outside):
        positions = ops.xp.arange(arrays[0].shape[0])
        mask = (positions >= x.start(indices)) & (positions < x.stop(indices))
        return ops.xp.where(mask, inside, outside)

    def read(x):
        value = arrays[x.array][place(x)]
        return masked(x, value, 0) if type(x) is MaskedRow else value

    array, at = arrays[s.target.array], place(s.target)
    # Small whole numbers keep every sum exact, in any order.
    left, right = (ops.xp.clip(read(x), -9, 9) if s.how != "sum" else read(x) for x in s[2:])
    value, old = left + right if s.how in ("sum", "min") else left * right, array[at]
    if isinstance(s.target, Element):
        value = value.sum().astype(array.dtype)
    if s.how == "sum":
        value = value % 7
    new = {"set": value, "min": ops.xp.minimum(old, value), "max": ops.xp.maximum(old, value)}
    if type(s.target) is MaskedRow:
        changed = ops.set(array, at, masked(s.target, new.get(s.how, old + value), old))
    elif s.how == "add":
        changed = ops.add(array, at, value)
    else:
        changed = ops.set(array, at, new.get(s.how, old + value))
    return [changed if number == s.target.array else x for number, x in enumerate(arrays)]


class _InPython:
    xp = np

    def loop(self, first, last, step, body, state):
        for i in range(first, last, step):
            state = body(i, state)
        return state

    def set(self, array, at, value):
        array[at] = value
        return array

    def add(self, array, at, value):
        return self.set(array, at, array[at] + value)


class _Traced:
    xp = xp

    def loop(self, first, last, step, body, state):
        if step == 1:
            return lax.fori_loop(first, last, body, state)
        return lax.while_loop(
            lambda s: s[0] < last if step > 0 else s[0] > last,
            lambda s: (s[0] + step if step > 0 else s[0] - -step, body(*s)),
            (xp.asarray(first, int), state),
        )[1]

    def set(self, array, at, value):
        return array.at[at].set(value)

    def add(self, array, at, value):
        return array.at[at].add(value)


class _BranchingInPython(_InPython):
    """Makes each update only if the sum of what it overwrites passes a test."""

    def set(self, array, at, value):
        return super().set(array, at, value) if array[at].sum() > -1 else array

    def add(self, array, at, value):
        return super().set(array, at, array[at] + value) if array[at].sum() < 5 else array


class _Branching(_Traced):
    def set(self, array, at, value):
        return lax.cond(array[at].sum() > -1, lambda x: x.at[at].set(value), lambda x: x, array)

    def add(self, array, at, value):
        return lax.cond(array[at].sum() < 5, lambda x: x.at[at].add(value), lambda x: x, array)


def _size(arrays, is_data):
    """As the one index that is in scope at first."""
    return (xp.sum(arrays[2] == arrays[2]),) if is_data else arrays[0].shape[:1]


def traced(program, size_is_data=False, branches=False):
    ops = _Branching() if branches else _Traced()
    return lambda *arrays: _run(program.body, _size(arrays, size_is_data), list(arrays), ops)


def check(seed):
    """Whether the program could be judged: one whose index leaves an array may drop that read."""
    program = random_program(seed)
    arrays = program.arrays
    shapes = [", ".join("n" * x.ndim) for x in arrays] if seed % 5 == 0 else None
    ops = _BranchingInPython() if (branches := seed % 3 == 0) else _InPython()
    try:
        expected = _run(program.body, arrays[0].shape[:1], [x.copy() for x in arrays], ops)
    except IndexError:
        expected = None
    try:
        found = ferrule.jit(
            traced(program, seed % 4 == 1, branches), shapes=shapes and tuple(shapes)
        )(*arrays)
    except IndexError:
        # An index that is a constant is checked while tracing, though its loop may take no step.
        assert expected is None or _fails_to_trace(program), program
        return False
    if expected is not None:
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_array_equal(ours, theirs, err_msg=str(program))
    return expected is not None


def check_gradient(seed):
    """Reverse mode against forward mode. Gives whether the program could be judged."""
    program, rng = random_program(seed), np.random.default_rng(seed)
    arrays, directions = ([rng.normal(size=x.shape) for x in program.arrays] for _ in range(2))
    try:
        _run(program.body, arrays[0].shape[:1], [x.copy() for x in arrays], _InPython())
    except IndexError:
        return False
    if _fails_to_trace(program):
        return False

    def loss(*arrays):
        results = traced(program, seed % 4 == 1, seed % 3 == 0)(*arrays)
        return sum(xp.sin(x).sum() for x in results)

    shapes = tuple(", ".join("n" * x.ndim) for x in arrays) if seed % 5 == 0 else None
    value, gradients = ferrule.jit(ferrule.value_and_grad(loss, (0, 1, 2)), shapes=shapes)(*arrays)
    expected = ferrule.jit(lambda *xs: ferrule.jvp(loss, xs, tuple(directions)))(*arrays)
    terms = np.concatenate([np.ravel(g * d) for g, d in zip(gradients, directions, strict=True)])
    assert np.isclose(value, expected[0]), program
    assert abs(terms.sum() - expected[1]) <= 1e-7 * (1 + abs(terms).sum()), program
    return True


def _fails_to_trace(program):
    try:
        ferrule.make_program(traced(program))(*program.arrays)
    except IndexError:
        return True
    return False
