"""What a release wrote opens whole: pickles of arrays, keys and trees, and files of parameters.

`stored_by_0_1.zip` stands for what users have kept, so it is never written again. Running this
file as a script, under a later release, writes that release's archive.
"""

import collections
import operator
import pickle
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest

import ferrule
from ferrule import nn, random, tree_util
from ferrule import numpy as xp
from ferrule.core.array import with_weak

ARCHIVE = Path(__file__).with_name("stored_by_0_1.zip")
PROTOCOLS = range(6)
DTYPES = [np.dtype(code) for code in "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split()]  # noqa: SIM905
INPUTS = np.linspace(-1, 1, 6).reshape(2, 3)


def extremes(dtype):
    if dtype.kind == "b":
        return np.array([True, False])
    if dtype.kind in "iu":
        return np.array([np.iinfo(dtype).min, 1, np.iinfo(dtype).max], dtype)
    limits = np.finfo(dtype)
    reals = np.array([-0.0, limits.smallest_subnormal, limits.max, -np.inf, np.nan], limits.dtype)
    return np.stack([reals, reals[::-1]], -1).view(dtype)[:, 0] if dtype.kind == "c" else reals


def arrays():
    """As NumPy has them, so that what is expected does not depend on Ferrule."""
    shaped = {"transposed": INPUTS.T, "empty": np.zeros((0, 2), bool), "scalar": np.array(1j)}
    return {dtype.name: extremes(dtype) for dtype in DTYPES} | shaped


def weak_arrays():
    """What Python numbers become inside a transformation."""
    return [with_weak(xp.asarray(x), True) for x in (2, 0.5, 1j)]


def tree_of(leaf):
    nested = collections.OrderedDict(z=[leaf, None], a=(leaf, {"b": leaf}))
    return {"nested": nested, "partial": tree_util.Partial(operator.add, leaf), "number": 3}


SAMPLERS = {
    "bits": lambda key: random.bits(key, (4,)),
    "split": lambda key: random.split(key, 3),
    "fold_in": lambda key: random.fold_in(key, 7),
    "uniform": lambda key: random.uniform(key, (4,)),
    "uniform float32": lambda key: random.uniform(key, (4,), "float32"),
    "normal": lambda key: random.normal(key, (4,)),
    "normal float32": lambda key: random.normal(key, (4,), "float32"),
    "randint": lambda key: random.randint(key, (8,), -5, 1000),
    "bernoulli": lambda key: random.bernoulli(key, 0.3, (32,)),
    "permutation": lambda key: random.permutation(key, 12),
    "choice": lambda key: random.choice(key, 9, (5,), replace=False),
    "categorical": lambda key: random.categorical(key, INPUTS[0], shape=(16,)),
    "exponential": lambda key: random.exponential(key, (4,)),
    "truncated_normal": lambda key: random.truncated_normal(key, -1.0, 2.0, (4,)),
    "gamma": lambda key: random.gamma(key, np.array([0.3, 2.0, 50.0])),
    "beta": lambda key: random.beta(key, 2.0, 0.5, (4,)),
    "poisson": lambda key: random.poisson(key, np.array([0.5, 4.0, 300.0])),
    "binomial": lambda key: random.binomial(key, np.array([5, 400]), 0.3),
}


def model():
    return nn.Sequential(nn.Dense(4), nn.tanh, nn.Dense(2), nn.Dense(1, name="head"))


def write(path):
    key = random.fold_in(random.key(2**40 + 5), 3)
    pickled = {
        "arrays": {name: xp.asarray(x) for name, x in arrays().items()},
        "weak": weak_arrays(),
        "key": key,
        "keys": random.split(key, 3),
        "draws": {name: sampler(key) for name, sampler in SAMPLERS.items()},
        "tree": tree_of(xp.asarray(INPUTS)),
    }
    parameters = model().init_parameters(INPUTS, key=key)
    saved = {
        "arrays": pickled["arrays"],
        "key": key,
        "model": parameters,
        "optimizer": nn.Adam().init(parameters),
        "outputs": model().apply(parameters, INPUTS),
    }
    with zipfile.ZipFile(path, "x", zipfile.ZIP_DEFLATED) as archive:
        for protocol in PROTOCOLS:
            archive.writestr(f"{protocol}.pickle", pickle.dumps(pickled, protocol))
        with tempfile.TemporaryDirectory() as folder:
            nn.save_parameters(Path(folder, "parameters.npz"), saved)
            archive.write(Path(folder, "parameters.npz"), "parameters.npz")


@pytest.fixture(scope="module", params=PROTOCOLS)
def pickled(request):
    with zipfile.ZipFile(ARCHIVE) as archive:
        return pickle.loads(archive.read(f"{request.param}.pickle"))


@pytest.fixture
def saved(tmp_path):
    with zipfile.ZipFile(ARCHIVE) as archive:
        return nn.load_parameters(archive.extract("parameters.npz", tmp_path))


def assert_same_bits(found, expected):
    assert tree_util.tree_structure(found) == tree_util.tree_structure(expected)
    for x, y in zip(*map(tree_util.tree_leaves, (found, expected)), strict=True):
        assert isinstance(x, ferrule.Array) == isinstance(y, (ferrule.Array, np.ndarray))
        x, y = np.asarray(x), np.asarray(y)
        assert (x.dtype, x.shape, x.tobytes()) == (y.dtype, y.shape, y.tobytes())


def test_pickled_arrays(pickled):
    assert_same_bits(pickled["arrays"], arrays())


def test_a_pickled_weak_array_has_its_default_dtype(pickled):
    assert_same_bits(pickled["weak"], [np.array(2), np.array(0.5), np.array(1j)])
    assert (pickled["weak"][1] * xp.ones((), "float32")).dtype == np.float64


def test_pickled_trees(pickled):
    assert_same_bits(pickled["tree"], tree_of(INPUTS))
    assert list(pickled["tree"]["nested"]) == ["z", "a"]
    assert_same_bits(pickled["tree"]["partial"](1), INPUTS + 1)


def test_pickled_keys(pickled):
    assert_same_bits(pickled["key"], random.fold_in(random.key(2**40 + 5), 3))
    assert_same_bits(pickled["keys"], random.split(pickled["key"], 3))


@pytest.mark.parametrize("pickled", [5], indirect=True)
@pytest.mark.parametrize("name", SAMPLERS)
def test_a_stored_key_gives_the_same_stream(pickled, name):
    found, expected = SAMPLERS[name](pickled["key"]), pickled["draws"][name]
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    # The last bits of a logarithm depend on the processor.
    rtol = 100 * np.finfo(found.dtype).eps if found.dtype.kind == "f" else 0
    np.testing.assert_allclose(found, expected, rtol)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_new_pickle_opens(protocol):
    tree = tree_util.tree_map(xp.asarray, arrays()), tree_of(random.key(1)), weak_arrays()
    assert_same_bits(pickle.loads(pickle.dumps(tree, protocol)), tree)


def test_saved_arrays(saved):
    assert_same_bits(saved["arrays"], arrays())


def test_a_saved_model_and_its_optimizer(saved):
    np.testing.assert_allclose(model().apply(saved["model"], INPUTS), saved["outputs"], 1e-13)
    assert_same_bits(saved["model"], model().init_parameters(INPUTS, key=saved["key"]))
    assert_same_bits(saved["optimizer"], nn.Adam().init(saved["model"]))


if __name__ == "__main__":
    write(sys.argv[1])
