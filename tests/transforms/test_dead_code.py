"""Dead code goes, at every depth; effects stay."""

import numpy as np
from transforms.support import Recorder, assert_close, equations

import ferrule
import ferrule.numpy as fnp
from ferrule import lax
from ferrule.core.verify import verify
from ferrule.transforms.dead_code import dce

X = np.array([0.5, 1.0, 2.0])


def first_result(f, *args):
    """The program for the first result alone, checked against `f`, and the inputs that it reads."""
    program = ferrule.make_program(f)(*args)
    smaller, used = dce(program, [index == 0 for index in range(len(program.outputs))])
    verify(smaller)
    assert smaller.inputs == program.inputs
    assert_close(ferrule.eval_program(smaller, *args)[0], ferrule.tree.leaves(f(*args))[0])
    return smaller, used


def test_a_scan_keeps_the_carries_that_feed_a_live_one():
    def f(xs, zs, w):
        def step(carry, row):
            _, b, c, dead = carry
            return (b, c, c + row[0], fnp.sin(dead) * w), fnp.cos(row[1])

        return lax.scan(step, (0.0, 1.0, 2.0, 3.0), (xs, zs))

    program, used = first_result(f, X, X, 2.0)
    (scan,) = equations(program, "scan")
    assert used == [True, False, False]
    assert (scan.params["num_consts"], scan.params["num_carry"], len(scan.outputs)) == (0, 3, 3)


def test_a_while_loop_keeps_what_its_test_reads():
    def f(limit, w):
        def step(c):
            return c[0] * 2, c[1] + 1, fnp.sin(c[2] * w)

        return lax.while_loop(lambda c: c[1] < limit, step, (1.0, 0, 1.0))

    program, used = first_result(f, 3, 2.0)
    assert used == [True, False]
    assert not equations(program, "sin")


def test_branches_and_calls_lose_their_dead_operands():
    def f(x, y, i):
        inner = ferrule.checkpoint(ferrule.jit(lambda a, b: (a * 2, fnp.sin(b)[i])))
        return lax.cond(x > 0, inner, lambda a, b: (a, b[0]), x, y)

    program, used = first_result(f, 1.0, X, 1)
    assert used == [True, False, False]
    assert not equations(program, "check_bounds")


def test_effects_stay():
    record = Recorder()

    def f(x, y):
        lax.fori_loop(0, 2, lambda i, c: (record(c[0]), fnp.sin(c[1])), (y, x))
        return 1.0

    program, used = first_result(f, 1.0, 2.0)
    assert used == [False, True]
    assert equations(program, "record")
    assert not equations(program, "sin")


def test_a_program_with_nothing_dead_is_returned_itself():
    program = ferrule.make_program(lambda x: lax.map(fnp.sin, x))(X)
    assert dce(program)[0] is program
