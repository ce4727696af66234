"""`eigsh` against dense eigenproblems, with derivatives."""

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse

import ferrule
import ferrule.numpy as xp
from ferrule.scipy.sparse import diags_array, kron, kronsum
from ferrule.scipy.sparse.linalg import LinearOperator, eigsh
from ferrule.testing import check_grads

N = 12
P = np.random.default_rng(0).uniform(1, 2, N)


def stiffness(p, hop=-1.0):
    return diags_array([hop * p[1:], p * p - 2, np.conj(hop) * p[1:]], offsets=[-1, 0, 1])


def mass(p):
    return diags_array([0.2, 1 / p + 1, 0.2], offsets=[-1, 0, 1], shape=(N, N))


@pytest.mark.parametrize(
    ("options", "rank"),
    [
        ({}, lambda w: -abs(w)),
        ({"which": "SA"}, lambda w: w),
        ({"sigma": 0.5}, lambda w: abs(w - 0.5)),
        ({"M": mass(P), "which": "LA"}, lambda w: -w),
        ({"M": mass(P).to_scipy(), "sigma": 0.5}, lambda w: abs(w - 0.5)),
    ],
)
@pytest.mark.parametrize("hop", [-1.0, 1 + 1j])
def test_values(options, rank, hop):
    a, m = stiffness(P, hop).toarray(), options.get("M", scipy.sparse.eye_array(N)).toarray()
    every = scipy.linalg.eigvalsh(a, m)
    w, v = eigsh(stiffness(P, hop), 3, **options)
    np.testing.assert_allclose(w, np.sort(every[np.argsort(rank(every))[:3]]))
    np.testing.assert_allclose(a @ v, m @ v * w, atol=1e-12)
    np.testing.assert_allclose(v.conj().T @ m @ v, np.eye(3), atol=1e-12)


@pytest.mark.parametrize(
    ("hop", "order"), [(-1.0, 1), pytest.param(1 + 1j, 2, marks=pytest.mark.slow)]
)
def test_derivatives_of_values_and_vectors(hop, order):
    check_grads(lambda p: eigsh(stiffness(p, hop), 2, mass(p), which="SA"), (P,), order=order)


@pytest.mark.slow
def test_compiled_batches_of_jacobians():
    def density(p):
        return eigsh(stiffness(p), 2, which="SA")[1] ** 2

    def expected(p):
        return xp.linalg.eigh(stiffness(p).toarray())[1][:, :2] ** 2

    batch = np.stack([P, P[::-1]])
    found = ferrule.jit(ferrule.vmap(ferrule.jacrev(density)))(batch)
    np.testing.assert_allclose(found, [ferrule.jacfwd(expected)(p) for p in batch], atol=1e-10)


@pytest.mark.slow
def test_operators():
    def lowest(p, wrap):
        return eigsh(wrap(stiffness(p)), 1, which="SA", v0=np.ones(N))[0][0]

    expected = ferrule.grad(lambda p: xp.linalg.eigvalsh(stiffness(p).toarray())[0])(P)
    for wrap in lambda a: a.dot, lambda a: LinearOperator(a.shape, a.dot):
        np.testing.assert_allclose(ferrule.grad(lowest)(P, wrap), expected, atol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("derivative", "of"),
    [
        (ferrule.grad, lambda w, v: (v[2] ** 2).sum()),
        (ferrule.grad, lambda w, v: w.sum() + v[2, 0] ** 2),
        (ferrule.grad, lambda w, v: v[2, 1] ** 2),  # which depends on the basis, and so is NaN
        (ferrule.hessian, lambda w, v: w[0]),
    ],
)
def test_ties_differentiate_as_they_do_in_eigh(derivative, of):
    def matrix(t):
        return kronsum(*[stiffness(P[:4])] * 2) + diags_array(t * np.arange(16.0))

    found = derivative(lambda t: of(*eigsh(matrix(t), 3, sigma=-9.0)))(0.0)
    expected = derivative(lambda t: of(*(x[..., :3] for x in xp.linalg.eigh(matrix(t).toarray()))))
    np.testing.assert_allclose(found, expected(0.0), rtol=1e-7)


def test_a_repeated_value_spoils_only_its_own_vectors():
    def modes(scale):
        line, one = stiffness(scale * P[:4]), np.eye(4)
        return eigsh(kron(line, one) + kron(one, line), 3, sigma=-9.0)

    (w, _), (dw, dv) = ferrule.jvp(modes, [1.0], [1.0])
    assert np.isclose(w[1], w[2]) and np.isnan(dv[:, 1:]).all()
    above, below = modes(1 + 1e-6), modes(1 - 1e-6)
    np.testing.assert_allclose(dw, (above[0] - below[0]) / 2e-6, rtol=1e-6)
    by_reverse = ferrule.grad(lambda scale: modes(scale)[1][0, 0])(1.0)
    np.testing.assert_allclose(
        [dv[0, 0], by_reverse], (above[1] - below[1])[0, 0] / 2e-6, rtol=1e-6
    )


@pytest.mark.parametrize(
    ("words", "a", "options"),
    [
        ("Hermitian A", diags_array(P, offsets=1), {}),
        ("k cannot be 12", stiffness(P), {"k": N}),
        ("which cannot be", stiffness(P), {"which": "LR"}),
        ("Move sigma", diags_array(P), {"sigma": P[0]}),
        ("did not converge", diags_array(np.arange(500.0)), {"which": "SM", "maxiter": 1}),
        ("no Minv", stiffness(P), {"mode": "cayley"}),
    ],
)
def test_bad_input(words, a, options):
    with pytest.raises((ValueError, RuntimeError), match=f"test_eigsh.py.*{words}"):
        eigsh(a, **options)
