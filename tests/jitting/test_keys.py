"""Calls that a trace could tell apart never share one."""

import collections
import dataclasses
import fractions

import numpy as np
import pytest

import ferrule.numpy as xp
from ferrule import grad, jit, tree_util

BACKENDS = ["cpu", "xla"]


@tree_util.register_pytree_node_class
class Boxed:
    def __init__(self, x, static):
        self.x, self.static = x, static

    def tree_flatten(self):
        return [self.x], self.static

    @classmethod
    def tree_unflatten(cls, static, children):
        return cls(*children, static)


@dataclasses.dataclass(frozen=True)
class Options:
    scale: object
    note: object = dataclasses.field(default=None, compare=False)


class Named:
    """Equal by name alone."""

    __slots__ = ("name", "scale")

    def __init__(self, name, scale):
        self.name, self.scale = name, scale

    def __eq__(self, other):
        return self.name == other.name

    def __hash__(self):
        return hash(self.name)


Pair = collections.namedtuple("Pair", "a b")
EQUAL_BUT_DIFFERENT = [
    (2, 2.0),
    (1, True),
    (0.0, -0.0),
    (np.float32(2), np.float64(2)),
    (2, fractions.Fraction(2)),
    ((1, (2,)), (1, (2.0,))),
    ((1, 2), Pair(1, 2)),
    (frozenset([2]), frozenset([2.0])),
    (range(0), range(3, 3)),
    (Options(2), Options(2.0)),
    (Options(2, note=[1]), Options(2, note=[2])),
    (Options(2, note=np.ones(2)), Options(2, note=np.zeros(2))),
    (Named("a", 1), Named("a", 2)),
]
PASSED = {
    "static": lambda f, value: f(1.0, value),
    "static data": lambda f, value: f(Boxed(1.0, value), None),
    "key": lambda f, value: f({value: 1.0}, None),
    "ordered key": lambda f, value: f(collections.OrderedDict({value: 1.0}), None),
}


@pytest.mark.parametrize("way", PASSED)
@pytest.mark.parametrize("pair", EQUAL_BUT_DIFFERENT, ids=range(len(EQUAL_BUT_DIFFERENT)))
def test_equal_values_that_differ_are_traced_apart(pair, way):
    traces = []
    f = jit(lambda x, static: traces.append(1), static_argnums=1)
    for value in (*pair, *pair):
        PASSED[way](f, value)
    assert len(traces) == 2


def test_values_that_are_the_same_share_a_trace():
    traces = []
    f = jit(lambda x, static: traces.append(1), static_argnums=1)
    for _ in range(2):
        f(Boxed(1.0, [{"k": float("nan")}]), Options((np.dtype("f4"), 0.5), note=np.ones(2)))
    assert len(traces) == 1


def test_static_data_that_changes_in_place():
    f, box = jit(lambda box: box.x * box.static[0]), Boxed(np.int8(100), [2])
    assert f(box) == -56
    box.static[0] = 2.0
    assert f(box) == 200


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", [dict, lambda **items: collections.defaultdict(int, items)])
def test_a_dict_is_seen_in_its_own_order(kind, backend):
    f = jit(lambda d: xp.stack(list(d["inner"].values())), backend=backend)
    for _ in range(2):
        assert f({"inner": kind(z=1.0, a=2.0)}).tolist() == [1, 2]
        assert f({"inner": kind(a=2.0, z=1.0)}).tolist() == [2, 1]


def test_keywords_are_seen_in_their_own_order():
    f = jit(lambda **terms: next(iter(terms.values())))
    assert (f(z=1.0, a=2.0), f(a=2.0, z=1.0)) == (1, 2)
    assert grad(lambda x: f(a=x, z=1.0) + f(z=1.0, a=x))(2.0) == 1
