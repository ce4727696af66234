"""The comparisons. Each gives what Ferrule found and what eager code says that it should have."""

import numpy as np
from fuzz.stacks import by_inexact, direction, transformed

import ferrule
import ferrule.numpy as xp
from ferrule.backends.cpu import compiler
from ferrule.core.verify import verify


def _eagerly(function, arguments):
    with ferrule.disable_jit():
        return list(function(*map(xp.asarray, arguments)))


def cpu(case):
    function, arguments = transformed(case), case.draw()
    compiled = ferrule.jit(function)
    # The second call finds the first one's leftovers in the arena.
    found = [*compiled(*arguments), *compiled(*arguments)]
    program = ferrule.make_program(function)(*arguments)
    for program_pass in (lambda program: program, *compiler.PROGRAM_PASSES):
        verify(program := program_pass(program))
    return found, lambda reference: 2 * _eagerly(reference, arguments)


def xla(case):
    arguments = case.draw()
    found = ferrule.jit(transformed(case), backend="xla")(*arguments)
    return found, lambda reference: _eagerly(reference, arguments)


def vmap(case):
    """The batch against a loop. Each argument has its batch on some axis, or has none."""
    rng = np.random.default_rng(case.seed)
    axes = [int(rng.integers(x.ndim + 1)) for x in case.arguments]
    axes[1:] = [axis if rng.random() < 0.6 else None for axis in axes[1:]]
    drawn = [case.draw(example=example) for example in range(rng.choice([1, 2, 3, 5]))]
    examples = [
        [
            x if axis is not None else first
            for x, first, axis in zip(example, drawn[0], axes, strict=True)
        ]
        for example in drawn
    ]
    columns = zip(zip(*examples, strict=True), axes, strict=True)
    batch = [each[0] if axis is None else np.stack(each, axis) for each, axis in columns]

    def looped(reference):
        results = [_eagerly(reference, example) for example in examples]
        return [np.stack(each) for each in zip(*results, strict=True)]

    return ferrule.jit(ferrule.vmap(transformed(case), tuple(axes)))(*batch), looped


def _pairing(cotangents, tangents):
    """The sum, and beside it the size of its terms, which is the scale of its rounding."""
    products = [
        np.real(np.asarray(g, complex) * np.asarray(t))
        for g, t in zip(cotangents, tangents, strict=True)
    ]
    return sum(map(np.sum, products), 0.0), sum(map(np.linalg.norm, products), 0.0)


def reverse(case):
    """Compiled reverse mode against eager forward mode: <g, J t> = <J' g, t>."""
    arguments = case.draw()

    def pulled_back(*arguments):
        restricted, point = by_inexact(transformed(case), arguments)
        results, pullback = ferrule.vjp(restricted, *point)
        return pullback(list(map(direction, results))), list(map(direction, point))

    total, scale = _pairing(*ferrule.jit(pulled_back)(*arguments))

    def pushed_forward(reference):
        def tangents(*arguments):
            restricted, point = by_inexact(reference, arguments)
            return ferrule.jvp(restricted, point, tuple(map(direction, point)))[1]

        found = _eagerly(tangents, arguments)
        return [np.array([_pairing(map(direction, found), found)[0], scale])]

    return [np.array([total, scale])], pushed_forward


def symbolic(case):
    """One compilation for every `n`, against eager code at some of them."""
    shapes = tuple(", ".join(map(str, x.shape)) for x in case.arguments)
    compiled = ferrule.jit(transformed(case), shapes=shapes)
    draws = [case.draw(n) for n in sorted({case.n, min(case.n, 3), 1, 0})]
    found = [result for arguments in draws for result in compiled(*arguments)]
    return found, lambda reference: [x for draw in draws for x in _eagerly(reference, draw)]


COMPARISONS = [cpu, xla, vmap, reverse, symbolic]
