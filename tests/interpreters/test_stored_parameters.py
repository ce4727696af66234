"""Weights reach their own layer, undamaged, or there is an error."""

import io

import numpy as np
import pytest
from interpreters.support import assert_close

import ferrule
import ferrule.numpy as fnp
from ferrule import lax, nn, random

KEY, X = random.key(0), np.array([[0.5, -1.0]])


def contents(tree):
    return ferrule.tree.map(lambda x: (str(x.dtype), x.shape, np.asarray(x).tobytes()), tree)


def flipped(raw, places):
    for place in places:
        for bit in range(8):
            yield raw[:place] + bytes([raw[place] ^ 1 << bit]) + raw[place + 1 :]


def count_refused(path, damaged_files):
    """The rest must load what was saved: a flip may hit a time stamp."""
    expected, refused = contents(nn.load_parameters(path)), 0
    for damaged in damaged_files:
        path.write_bytes(damaged)
        try:
            loaded = nn.load_parameters(path)
        except ValueError as error:
            assert path.name in str(error)
            refused += 1
        else:
            assert contents(loaded) == expected
    return refused


@pytest.mark.slow
def test_no_flipped_bit_and_no_truncation_loads_wrong_data(tmp_path):
    path = tmp_path / "m.npz"
    nn.save_parameters(path, {"a": {"w": np.arange(2.0)}, "e": {}, "b": np.int8(3)})
    raw = path.read_bytes()
    assert count_refused(path, flipped(raw, range(len(raw)))) > 4 * len(raw)
    path.write_bytes(raw)
    assert count_refused(path, (raw[:n] for n in range(len(raw)))) == len(raw)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_header_of_an_array_longer_than_one_read(tmp_path, save):
    path = tmp_path / "m.npz"
    save(path, w=np.arange(6000.0).reshape(60, 100))
    assert count_refused(path, flipped(path.read_bytes(), range(55, 130))) > 500


@pytest.mark.parametrize("inner", [{}, {"w": X}])
def test_a_file_cut_after_an_archive_that_it_holds(tmp_path, inner):
    path, held = tmp_path / "m.npz", io.BytesIO()
    np.savez(held, **inner)
    nn.save_parameters(path, {"data": np.frombuffer(held.getvalue(), np.uint8)})
    raw = path.read_bytes()
    assert count_refused(path, [raw[: raw.rindex(b"PK\1\2")]]) == 1


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"none": {}, "deep": {"none": {}}},
        nn.Adam().init({}),
        {"w.npy": X, "w": X.T, ".": X[:0], "..": {"\\ é\n": np.float16(1)}},
    ],
)
def test_what_saves_also_loads(tmp_path, parameters):
    nn.save_parameters(tmp_path / "m.npz", parameters)
    assert contents(nn.load_parameters(tmp_path / "m.npz")) == contents(parameters)


@pytest.mark.parametrize(
    "refused",
    [{"w": np.ones(1, code)} for code in "gG"] + [{"w": 2**70}, {"w": None}, {"\ud800": X}],
)
def test_a_refused_save_keeps_the_old_file(tmp_path, refused):
    path = tmp_path / "m.npz"
    nn.save_parameters(path, {"w": X})
    with pytest.raises((TypeError, ValueError)):
        nn.save_parameters(path, {"first": X} | refused)
    assert_close(nn.load_parameters(path), {"w": X})
    assert list(tmp_path.iterdir()) == [path]


def held():
    layers = [nn.Dense(2) for _ in range(3)]

    def model(x, used):
        for n in used:
            x = layers[n](x)
        return x

    return nn.parametrized(model)


def inline():
    def model(x, used):
        x = nn.Dense(2)(x) if 0 in used else x
        x = nn.Dense(2)(x) if 1 in used else x
        return nn.Dense(2)(x) if 2 in used else x

    return nn.parametrized(model)


def from_one_line(name=lambda n: "dense"):
    return nn.parametrized(
        lambda x, used: nn.Sequential(*(nn.Dense(2, name=name(n)) for n in used))(x)
    )


def through(parameters, used):
    x = X
    for layer in (parameters[["dense", "dense_1", "dense_2"][n]] for n in used):
        x = x @ layer["w"] + layer["b"]
    return x


@pytest.mark.parametrize("make", [held, inline])
@pytest.mark.parametrize("used", [(0, 2), (1, 2), (2,), (0, 1)])
def test_a_skipped_layer_keeps_its_weights(make, used):
    model, loaded_into = make(), make()
    p = model.init_parameters(X, (0, 1, 2), key=KEY)
    assert_close(model.apply(p | {"extra": {"w": X}}, X, used), through(p, used))
    assert_close(ferrule.jit(lambda p: model.apply(p, X, used))(p), through(p, used))
    with pytest.raises(ValueError, match=r"test_stored_parameters.py:\d+: .*unused.*name="):
        loaded_into.apply(p, X, used)
    assert_close(loaded_into.apply(p, X, (0, 1, 2)), through(p, (0, 1, 2)))
    assert_close(loaded_into.apply(p, X, used), through(p, used))


def test_layers_in_another_order():
    model = held()
    p = model.init_parameters(X, (0, 1, 2), key=KEY)
    assert_close(model.apply(p, X, (2, 0, 1)), through(p, (2, 0, 1)))


@pytest.mark.parametrize("make", [held, inline])
def test_each_set_of_parameters_has_its_own_layers(make):
    model = make()
    short = model.init_parameters(X, (0, 2), key=KEY)
    for used in [(0, 1), (0, 1, 2)]:
        with pytest.raises(ValueError, match="'dense_1' were made for another layer"):
            model.apply(short, X, used)
    long = make().init_parameters(X, (0, 1, 2), key=random.key(1))
    assert_close(model.apply(long, X, (0, 1, 2)), through(long, (0, 1, 2)))
    assert_close(model.apply(long, X, (0, 2)), through(long, (0, 2)))
    assert_close(model.apply(short, X, (0, 2)), through(short, (0, 1)))


def test_layers_from_one_line_need_names_to_be_skipped():
    model = from_one_line()
    p = model.init_parameters(X, (0, 1, 2), key=KEY)
    with pytest.raises(ValueError, match="'sequential/dense_2' unused"):
        model.apply(p, X, (0, 2))
    named = from_one_line(lambda n: f"dense_{n}" if n else "dense")
    named.init_parameters(X, (0, 1, 2), key=KEY)
    assert_close(named.apply(p, X, (0, 2)), through(p["sequential"], (0, 2)))


def test_what_is_in_no_doubt_needs_no_names():
    def make():
        @nn.parametrized
        def model(x, training):
            if training:
                x = nn.Dense(2, name="first")(x)
                x = nn.Dropout(0.5)(x, training=False)
            else:
                x = nn.Dense(2, name="first")(x)
            x = nn.Dense(2)(x)
            return (x, nn.Dense(5)(x)) if training else (x,)

        return model

    model = make()
    p = model.init_parameters(X, True, key=KEY)
    for other in (make(), model):
        assert_close(other.apply(p, X, False)[0], model.apply(p, X, True)[0])


@pytest.mark.parametrize("size", [1e-6, 1e-3, 3e4])
def test_adam_in_half_precision_takes_steps_that_it_cannot_round(size):
    """A constant gradient moves a weight by the rate, which is a fifth of float16's spacing."""
    adam = nn.Adam(1e-4, eps=1e-10)
    p = {"half": fnp.ones(2, "float16"), "double": fnp.ones(2)}
    gradients = {name: fnp.array([size, 0], x.dtype) for name, x in p.items()}
    state = adam.step(p, gradients, adam.init(p))
    p, _ = lax.fori_loop(1, 1000, lambda _, s: adam.step(s[0], gradients, s[1]), state)
    assert [x.dtype for x in (p["half"], p["double"])] == [np.float16, np.float64]
    np.testing.assert_allclose([p["half"], p["double"]], [[0.9, 1]] * 2, atol=3e-4)
