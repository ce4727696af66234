"""Sparse arrays against dense ones and SciPy's, and SciPy's own as constants."""

import pickle

import numpy as np
import pytest
import scipy.sparse.linalg

import ferrule
import ferrule.numpy as xp
from ferrule import lax
from ferrule.errors import ConcretizationError
from ferrule.scipy import sparse
from ferrule.scipy.sparse import coo_array, csc_array, csr_array, diags_array
from ferrule.scipy.sparse.linalg import bicgstab, cg, gmres, spsolve
from ferrule.testing import check_grads

RNG = np.random.default_rng(0)
# Unsorted, with a repeat and an empty row.
ROWS, COLUMNS = np.array([3, 0, 0, 2, 3, 0]), np.array([1, 2, 0, 2, 0, 2])
DATA, X = RNG.normal(size=6), RNG.normal(size=(3, 2))
OTHER = scipy.sparse.random_array((4, 3), density=0.5, format="csr", rng=RNG)


def dense(a):
    return a.toarray() if sparse.issparse(a) else a


# Each takes an array and another of its shape, both sparse or both dense.
OPERATIONS = {
    "vector": lambda a, b: a @ X[:, 0],
    "matrix": lambda a, b: a @ X,
    "stack": lambda a, b: a @ np.stack([X, -X]),
    "complex": lambda a, b: ((a * (1 + 2j)) @ (X + 1j)).imag,
    "from the left": lambda a, b: X.T @ a.T + np.arange(3.0) @ a.T,
    "sums": lambda a, b: sum([a, b, 2 * a]) - b / 4,
    "from the other": lambda a, b: b - a,
    "with a dense one": lambda a, b: np.ones((4, 3)) - a,
    "broadcast": lambda a, b: X[:, 0] * a / np.arange(1.0, 5.0)[:, None],
    "entry by entry": lambda a, b: a * b + abs(a) + a**2,
    "sparse product": lambda a, b: a.T @ a + b.T @ a,
    "lines": lambda a, b: a.sum(0) + a.sum(1)[1:] + a.sum() + a.diagonal(-1) + a.trace(),
    "part": lambda a, b: a[[3, 0]][:, 1:],
    "elements": lambda a, b: a[[3, 0, 1], [0, 2, 1]] + a[0, 2] + a[3],
}


@pytest.mark.parametrize("kind", [csr_array, csc_array, coo_array])
@pytest.mark.parametrize("name", OPERATIONS)
def test_operations_and_their_derivatives_match_dense_ones(name, kind):
    def ours(data):
        return dense(OPERATIONS[name](kind((data, (ROWS, COLUMNS)), (4, 3)), OTHER))

    def expected(data):
        return OPERATIONS[name](xp.zeros((4, 3)).at[ROWS, COLUMNS].add(data), OTHER.toarray())

    np.testing.assert_allclose(ours(DATA), expected(DATA), atol=1e-13)
    np.testing.assert_allclose(
        ferrule.jacrev(ours)(DATA), ferrule.jacfwd(expected)(DATA), atol=1e-13
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda m: m.csr_array((DATA, [2, 0, 0, 1, 2, 2], [0, 3, 3, 6])),
        lambda m: m.csc_array((DATA, [2, 0, 0, 1, 2, 2], [0, 3, 3, 6]), shape=(5, 3)),
        lambda m: m.csr_array(OTHER.toarray()).T,
        lambda m: m.csr_array((2, 3)),
        lambda m: m.csc_array(OTHER.todia(), dtype=np.float32),
        lambda m: m.diags_array([DATA[:3], DATA[:4], 7.0], offsets=[-1, 0, 2], shape=(4, 4)),
        lambda m: m.diags_array([1.0, -2.0], offsets=[-1, 1], shape=(3, 5)),
        lambda m: m.diags_array(DATA, offsets=2),
        lambda m: m.eye_array(3, 4, k=1),
        lambda m: m.kron(OTHER, m.eye_array(2, 3)),
        lambda m: m.block_array([[OTHER, None], [m.eye_array(3), OTHER.T]]),
    ],
)
def test_constructors_match_scipy(make):
    ours, theirs = make(sparse), make(scipy.sparse)
    assert ours.dtype == theirs.dtype
    for each in ours, ours.to_scipy(), pickle.loads(pickle.dumps(ours)):
        np.testing.assert_allclose(each.toarray(), theirs.toarray())
    rebuilt = scipy.sparse.csr_array(((a := ours.tocsr()).data, a.indices, a.indptr), a.shape)
    np.testing.assert_allclose(rebuilt.toarray(), theirs.toarray())


@pytest.mark.parametrize(
    ("height", "columns", "dtype"),
    [(50, (), "f8"), (3001, (), "f4"), (400, (35,), "f8"), (50, (3,), "c16"), (50, (), "i8")],
)
def test_compiled_products_in_both_directions(height, columns, dtype):
    theirs = 9 * scipy.sparse.random_array((height, 90), density=0.2, format="csr", rng=RNG)
    theirs, x = theirs.astype(dtype), (9 * RNG.random((90, *columns))).astype(dtype)
    compiled = ferrule.jit(lambda a, x: (a @ x, a.T @ (a @ x), theirs.T @ (a @ x)))
    expected = theirs @ x, *[theirs.T @ (theirs @ x)] * 2
    for found, wanted in zip(compiled(csr_array(theirs), x), expected, strict=True):
        assert found.dtype == wanted.dtype
        np.testing.assert_allclose(found, wanted, rtol=1e-4 if dtype == "f4" else 1e-12)


def test_a_large_product_is_threaded_and_does_not_call_python():
    a = diags_array([1.0, -2.0, 1.0], offsets=[-1, 0, 1], shape=(40_000, 40_000))
    text = ferrule.jit(lambda a, x: a @ x).lower(a, np.ones(40_000)).as_text()
    assert "parallel for" in text and "python" not in text.lower()


@pytest.mark.parametrize("axes", [(0, None), (None, 1), (0, 1)])
def test_batches(axes):
    theirs = scipy.sparse.random_array((30, 20), density=0.4, format="csr", rng=RNG)
    data, x = RNG.normal(size=(3, theirs.nnz)), RNG.normal(size=(20, 3))
    given = data if axes[0] == 0 else data[0], x if axes[1] else x[:, 0]

    def f(module):
        return lambda data, x: module.csr_array((data, theirs.indices, theirs.indptr), (30, 20)) @ x

    expected = [
        f(scipy.sparse)(data[n * (axes[0] == 0)], x[:, n * (axes[1] == 1)]) for n in range(3)
    ]
    for run in ferrule.vmap(f(sparse), axes), ferrule.jit(ferrule.vmap(f(sparse), axes)):
        np.testing.assert_allclose(run(*given), expected)


def test_an_array_is_a_tree_whose_equal_patterns_match():
    traces = []

    @ferrule.jit
    def doubled(a):
        traces.append(a)
        return lax.fori_loop(0, 1, lambda _, b: csr_array((2 * b.data, b.indices, b.indptr)), a)

    for scale in 1, 2:
        np.testing.assert_allclose(doubled(csr_array(scale * OTHER)).data, 2 * scale * OTHER.data)
    assert len(traces) == 1
    gradient = ferrule.grad(lambda a: (a @ X[:, 0]).sum())(csr_array(OTHER))
    np.testing.assert_allclose(gradient.toarray(), (OTHER.toarray() != 0) * X[:, 0])


@pytest.mark.parametrize("kind", ["csr_array", "csc_array", "coo_array", "dia_array", "lil_matrix"])
def test_scipys_arrays_are_constants(kind):
    def f(a, x):
        scaled = (a * x[0] + x[1] * a - a / x[2]) @ x
        return scaled + (x @ a.T) + (a @ xp.outer(x, x))[:, 0]

    a, x = getattr(scipy.sparse, kind)(OTHER), X[:, 0]
    found = ferrule.jacrev(lambda x: f(a, x))(x)
    np.testing.assert_allclose(found, ferrule.jacfwd(f, 1)(xp.asarray(OTHER.toarray()), x))


def test_a_star_means_what_it_does_in_scipy():
    for a in OTHER, scipy.sparse.csr_matrix(OTHER):
        found, _ = ferrule.jvp(lambda x, a=a: dense(a * x), [X[:, 0]], [X[:, 0]])
        np.testing.assert_allclose(found, dense(a * X[:, 0]))
    np.testing.assert_allclose(dense(SQUARE * csr_array(SQUARE)), dense(SQUARE @ SQUARE))
    with pytest.raises(ConcretizationError):
        ferrule.jit(lambda x: OTHER.multiply(x))(X[:, 0])


SQUARE = scipy.sparse.csr_matrix(OTHER[:3] + np.triu(np.ones((3, 3))))
STARS = {
    "shifted": lambda a, x: (type(a)(np.eye(3)) - x[0] * a) * x,
    "converted": lambda a, x: x * (a / x[0]).T.tocsr(),
    "both sparse": lambda a, x: a * (x[0] * a) * a,
    "power": lambda a, x: (x[0] * a) ** 2,
    "multiply": lambda a, x: (x[0] * a).multiply(a) * x,
}


@pytest.mark.parametrize("kind", [scipy.sparse.csr_matrix, scipy.sparse.csr_array])
@pytest.mark.parametrize("name", STARS)
def test_what_is_computed_from_a_scipy_matrix_keeps_its_star(name, kind):
    f, a, x = STARS[name], kind(SQUARE), X[:, 0]
    found, _ = ferrule.jvp(lambda x: dense(f(a, x)), [x], [x])
    np.testing.assert_allclose(found, dense(f(a, x)))


@pytest.mark.parametrize("kind", ["csr_matrix", "csc_array", "coo_array", "dia_array"])
def test_scipys_arrays_are_arguments(kind):
    traces = []
    f = ferrule.jit(lambda n, x, *, a: (traces.append(n), dense(a * x))[1], static_argnums=0)
    for b in SQUARE, 2 * SQUARE, scipy.sparse.triu(SQUARE):
        a = getattr(scipy.sparse, kind)(b)
        np.testing.assert_allclose(f(0, X[:, 0], a=a), dense(a * X[:, 0]))
    assert len(traces) == 2  # one for each pattern


@pytest.mark.slow
@pytest.mark.parametrize("reach", [20, 30_000])
def test_a_transposed_product_by_rows_and_by_entries(reach):
    rows = np.arange(90_000) // 3
    columns = (rows + RNG.integers(0, reach, len(rows))) % 30_000
    a = scipy.sparse.csr_array((RNG.normal(size=len(rows)), (rows, columns)), (30_000, 30_000))
    x = RNG.normal(size=30_000)
    np.testing.assert_allclose(ferrule.jit(lambda a, x: a.T @ x)(a, x), a.T @ x, atol=1e-12)


def test_stacks_sums_and_means():
    a = scipy.sparse.csr_array(SQUARE)
    for name, args in ("hstack", [[a, a.T]]), ("vstack", [[a, OTHER]]), ("kronsum", [a, a[1:, 1:]]):
        found, expected = (getattr(module, name)(*args) for module in (sparse, scipy.sparse))
        np.testing.assert_allclose(found.toarray(), expected.toarray())
    for axis in None, 0, 1:
        np.testing.assert_allclose(csr_array(OTHER).mean(axis), OTHER.toarray().mean(axis))


@pytest.mark.slow
def test_operators_of_both_kinds():
    def solve(b, a, m):
        return gmres(a, b, rtol=1e-13, M=m)[0][0]

    theirs, diagonal = scipy.sparse.linalg.aslinearoperator(SQUARE), SQUARE.diagonal()
    ours = sparse.linalg.LinearOperator((3, 3), lambda x: x / diagonal)
    for a, m in (theirs, ours), (SQUARE, theirs):
        found = ferrule.grad(solve)(X[:, 0], a, m)
        np.testing.assert_allclose(found, np.linalg.inv(SQUARE.toarray())[0], atol=1e-12)


def test_a_change_to_a_scipy_constant_is_seen():
    a = scipy.sparse.random_array((200, 200), density=0.5, format="csr", rng=RNG)
    f, x = ferrule.jit(lambda x: a @ x), RNG.normal(size=200)
    for array in a.data, a.data, a.indices:
        array[0] += 1
        np.testing.assert_allclose(f(x), a @ x)
    assert len(f.lower(x).as_text().partition("->")[0].split("float64")) == 3  # data is passed


def stiffness(k):
    return diags_array([-k[1:-1], k[:-1] + k[1:], -k[1:-1]], offsets=[-1, 0, 1])


@pytest.mark.parametrize(
    "solver", [cg, spsolve, *(pytest.param(s, marks=pytest.mark.slow) for s in (bicgstab, gmres))]
)
def test_solvers_take_both_kinds_of_array(solver):
    def solve(a, b):
        return solver(a, b) if solver is spsolve else solver(a, b, rtol=1e-13)[0]

    k, b = 1 + RNG.random(5), RNG.normal(size=4)
    a = stiffness(k)
    np.testing.assert_allclose(solve(a.to_scipy().tocsc(), b), np.linalg.solve(a.toarray(), b))
    found = ferrule.grad(lambda k: solve(stiffness(k), b)[0])(k)
    expected = ferrule.grad(lambda k: xp.linalg.solve(stiffness(k).toarray(), b)[0])(k)
    np.testing.assert_allclose(found, expected)


def test_second_derivatives():
    check_grads(lambda data, x: coo_array((data, (ROWS, COLUMNS))) @ x, (DATA, X), order=2)


@pytest.mark.parametrize(
    ("words", "call"),
    [
        ("index 3 is outside", lambda: coo_array((DATA, (ROWS, COLUMNS)), (3, 3))),
        ("index -1 is outside", lambda: csr_array(([1.0], [-1], [0, 1]), (1, 1))),
        ("np.matrix", lambda: ferrule.jit(lambda s: (s * SQUARE).sum(0))(1.0)),
        ("mixed", lambda: (SQUARE + csr_array(SQUARE)) * X[:, 0]),
        ("rises from 0", lambda: csr_array(([1.0], [0], [0, 2]))),
        ("give 3 in indptr", lambda: csr_array(([1.0], [0], [0, 1]), (2, 2))),
        ("vectors of one length", lambda: coo_array((DATA[1:], (ROWS, COLUMNS)))),
        ("must be integers", lambda: coo_array((DATA, (DATA, COLUMNS)))),
        ("cannot be traced", lambda: ferrule.jit(lambda i: coo_array((DATA, (i, i))))(ROWS)),
        ("cannot be multiplied", lambda: csr_array(OTHER) @ np.ones(4)),
        ("cannot be added", lambda: csr_array(OTHER) + OTHER.T),
        ("does not broadcast", lambda: csr_array(OTHER) * np.ones(4)),
        ("fills a sparse array", lambda: csr_array(OTHER) + 1),
        ("does not fit offset 0", lambda: diags_array(DATA[:2], shape=(3, 3))),
        ("distinct integer offset", lambda: diags_array([DATA, DATA], offsets=[0, 0])),
        ("map over it", lambda: ferrule.vmap(diags_array)(X) @ np.ones(2)),
        ("cannot take A of shape", lambda: spsolve(OTHER, np.ones(4))),
    ],
)
def test_bad_input(words, call):
    with pytest.raises((TypeError, ValueError), match=f"test_sparse_arrays.py.*{words}"):
        call()


def test_a_pattern_and_its_transpose_may_refer_to_each_other():
    a = csr_array(OTHER).T.T
    assert ferrule.jit(lambda x: a @ x).lower(X).as_text()
