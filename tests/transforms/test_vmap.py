"""The conventions of `vmap`: axes, trees and keywords."""

import numpy as np
from transforms.support import Recorder, assert_close, every_mode

import ferrule.numpy as fnp
from ferrule import grad, lax, vmap

A = np.arange(6.0).reshape(2, 3)


@every_mode
def test_axes_follow_the_trees(run):
    def f(pair, named):
        return {"sum": pair[0] + pair[1] * named["w"], "shared": pair[1]}, 1.0

    mapped = vmap(f, [(-1, None), {"w": 0}], ({"sum": -1, "shared": None}, 0))
    expected = {"sum": A + np.outer(A[:, 0], A[0]), "shared": A[:, 0]}, np.ones(3)
    assert_close(run(mapped)((A, A[:, 0]), {"w": A[0]}), expected)


def test_keywords_are_mapped_and_shared_arguments_pass_untouched():
    f = vmap(lambda name, *, x: getattr(fnp, name)(x), in_axes=None)
    assert_close(f("sum", x=A), A.sum(1))


@every_mode
def test_axis_size_and_an_empty_batch(run):
    assert_close(run(vmap(lambda x: x * 2, None, axis_size=4))(A), np.stack([2 * A] * 4))
    halve = vmap(lambda x: lax.while_loop(lambda v: v > 1, lambda v: v / 2, x.sum()))
    assert run(halve)(np.zeros((0, 3))).shape == (0,)


@every_mode
def test_nested_maps_close_over_each_other(run):
    outer = vmap(lambda x, ys: vmap(lambda y: x - y)(ys), (0, None), 1)
    assert_close(run(outer)(A[0], A[:, 1]), A[0] - A[:, 1:2])


def test_a_shared_python_scalar_stays_weak():
    assert vmap(lambda x, a: x * a, (0, None))(A.astype(np.float32), 2.0).dtype == np.float32


@every_mode
def test_an_effect_runs_once_for_each_example_even_with_nothing_batched(run):
    record = Recorder()
    run(vmap(lambda x: record(x) + record(9.0)))(A[0])
    assert record.log == [0.0, 1.0, 2.0, 9.0, 9.0, 9.0]


@every_mode
def test_windows_of_a_shared_array_add_their_cotangents(run):
    table, starts = np.arange(30.0).reshape(5, 3, 2), np.array([3, 0, 9, 1, 3])
    for sizes in [(2, 3, 2), (1, 2, 2), (5, 3, 1), (2, 0, 2)]:

        def total(table, starts, sizes=sizes):
            windows = vmap(lambda at: lax.dynamic_slice(table, (at, at, at), sizes))(starts)
            return (windows**2).sum() / 2

        expected = np.zeros_like(table)
        for i in starts:
            first = np.minimum(i, np.subtract(table.shape, sizes))
            window = tuple(map(slice, first, first + sizes))
            expected[window] += table[window]
        assert_close(run(grad(total))(table, starts), expected)
