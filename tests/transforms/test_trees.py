"""Trees of arrays behave as JAX's do."""

import collections
import dataclasses
import functools

import numpy as np
import optree
import pytest
from transforms.support import assert_close

import ferrule
from ferrule import tree, tree_util
from ferrule.flatten_util import ravel_pytree

Point = collections.namedtuple("Point", "x y")


@tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    weight: float
    name: str = dataclasses.field(metadata={"static": True})


@tree_util.register_pytree_node_class
class Box:
    def __init__(self, content):
        self.content = content

    def tree_flatten(self):
        return (self.content,), None

    @classmethod
    def tree_unflatten(cls, static, children):
        return cls(*children)


def test_none_is_empty_and_keys_are_sorted():
    leaves, structure = tree.flatten({"b": [1, None], "a": (2, 3)})
    assert leaves == [2, 3, 1]
    assert structure == tree.structure({"a": (0, 0), "b": [0, None]})
    assert tree.unflatten(structure, "xyz") == {"a": ("x", "y"), "b": ["z", None]}
    assert tree.leaves([None], is_leaf=lambda x: x is None) == [None]


def test_map_reduce_and_transpose():
    assert tree.map(lambda a, b: [a, *b], (1, 2), ([3], [4])) == ([1, 3], [2, 4])
    assert tree.reduce(max, [1, (5, 2)]) == 5
    assert tree.all([1, {"a": True}])
    rows = [{"a": 1, "b": 2}, {"a": 3, "b": 4}]
    assert tree.transpose(tree.structure([0, 0]), None, rows) == {"a": [1, 3], "b": [2, 4]}
    with pytest.raises(ValueError, match=r"test_trees.py:\d+: the trees \[\*\] and \(\*,\)"):
        tree.map(max, [1], (1,))


def test_paths():
    nested = {"p": [Point(1, Box(2))], "q": Layer(3, "last")}
    paths = [path for path, _ in tree.leaves_with_path(nested)]
    texts = ["['p'][0].x", "['p'][0].y[<flat index 0>]", "['q'].weight"]
    assert list(map(tree_util.keystr, paths)) == texts
    assert tree_util.keystr(paths[0], simple=True, separator="/") == "p/0/x"
    assert tree.map_with_path(lambda path, x: path[0].key, {"k": 0}) == {"k": "k"}


def test_registered_classes_pass_through_transformations_and_stay_ours():
    gradient = ferrule.grad(lambda box: box.content.weight**2)(Box(Layer(3.0, "first")))
    assert gradient.content == Layer(6.0, "first")
    assert len(optree.tree_leaves(Box([1, 2]))) == 1


def test_partial_holds_only_its_own_arguments_as_leaves():
    partial = tree_util.Partial(functools.partial(lambda a, b, *, c: (a, b, c), "static"), 1, c=2)
    assert tree.map(lambda x: -x, partial)() == ("static", -1, -2)


def test_ravel_pytree():
    original = {"a": np.ones((2, 2), np.float32), "b": (np.arange(2), 5.0)}
    flat, unravel = ravel_pytree(original)
    assert_close(flat, np.array([1, 1, 1, 1, 0, 1, 5]))
    assert [x.dtype for x in tree.leaves(unravel(flat))] == [np.float32, np.int64, np.float64]
    assert_close(ferrule.grad(lambda v: unravel(v)["b"][1])(flat), np.eye(7)[6])
    assert ravel_pytree(None)[0].shape == (0,)
    with pytest.raises(ValueError, match="7 elements"):
        unravel(flat[1:])
