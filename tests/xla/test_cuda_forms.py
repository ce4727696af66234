"""What only an NVIDIA GPU gets: cuSOLVER, tensor cores, and scatters that run in any order.

The calls are compared with those that JAX writes, and the results, behind stand-ins, with NumPy's.
`make test-gpu` runs the same tests on the device.
"""

import functools
import re

import jax
import numpy as np
import pytest
from jax.extend.mlir import ir
from jax.interpreters import mlir
from linalg.matrix_checks import adjoint, assert_close, normal, positive
from linalg.test_values import OURS, THEIRS, evaluate, operands
from xla.running import on_xla
from xla.stand_ins import StandInEmitter

import ferrule
from ferrule import lax, tree
from ferrule import numpy as xp
from ferrule.backends.xla import executable

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture
def on_cuda(monkeypatch):
    monkeypatch.setattr(executable, "Emitter", StandInEmitter)
    return on_xla


def text_for_cuda(function, *arguments):
    return on_xla(function).lower(*arguments).as_text(platform="cuda")


# --- cuSOLVER


ir_context = functools.cache(mlir.make_ir_context)


def custom_calls(text):
    """All that a handler sees of each call."""
    calls = []

    def note(operation):
        if operation.name == "stablehlo.custom_call":
            given = {name: str(operation.attributes[name]) for name in operation.attributes}
            names = "call_target_name", "operand_layouts", "result_layouts"
            options = given.get("mhlo.backend_config", given.get("backend_config"))
            aliases = given.get("output_operand_aliases", "[]")
            types = [[str(x.type) for x in xs] for xs in (operation.operands, operation.results)]
            calls.append([*(given[name] for name in names), options, aliases, types])
        return ir.WalkResult.ADVANCE

    with ir_context():
        module = ir.Module.parse(text)
        module.operation.walk(note)
    return calls


CALLS = {
    "la.cholesky(a)": [(9, 9)],
    "la.lu(a)": [(9, 9), (9, 6), (6, 9)],
    "la.qr(a, full_matrices=True)": [(9, 6), (6, 9)],
    "la.qr(a, full_matrices=False)": [(9, 6), (3, 3)],
    "la.eigh(a)": [(3, 3), (40, 40)],
    "la.svd(a, full_matrices=True)": [(9, 6), (33, 40), (1025, 40)],
    "la.svd(a, full_matrices=False)": [(6, 32), (40, 33), (1024, 40), (1025, 40)],
    "la.svd(a, full_matrices=False, compute_uv=False)": [(9, 6), (40, 33), (1025, 40)],
}


@pytest.mark.parametrize(("batch", "dtype"), [((2, 3), "c16"), slow((), "f4")])
@pytest.mark.parametrize("row", CALLS)
def test_calls_are_those_that_jax_writes(row, batch, dtype):
    def using(la):
        return lambda a: eval(row, {"la": la, "a": a})

    for shape in CALLS[row]:
        a = np.zeros((*batch, *shape), dtype)
        with jax.enable_x64(True):
            theirs = jax.jit(using(jax.lax.linalg)).trace(a).lower(lowering_platforms=("cuda",))
        ours = text_for_cuda(using(lax.linalg), a)
        assert custom_calls(ours) == custom_calls(theirs.as_text()) != []
        assert "stablehlo.while" not in ours


# Vectors are compared through what their signs and phases do not change.
FACTORISATIONS = """
la.cholesky(p); la.cholesky(xp.tril(p)); sl.lu(t); sl.lu(w); sl.lu_solve(sl.lu_factor(a), b, 2)
la.solve(a, b); la.slogdet(a); [abs(x) for x in la.qr(t, "complete")]; xp.matmul(*la.qr(w))
xp.matmul(*la.qr(t)); la.eigvalsh(a); (lambda w, v: v * w**2 @ H(v))(*la.eigh(a))
la.svdvals(w); la.pinv(t); la.pinv(w); (lambda u, s, v: (u @ H(u), abs(v)))(*la.svd(t))
"""


@pytest.mark.parametrize(("n", "dtype"), [(7, "c16"), slow(33, "f8"), slow(6, "f4")])
def test_factorisations_are_numpys(on_cuda, n, dtype):
    each = [operands(n, dtype, seed) for seed in range(2)]
    stacked = tree.map(lambda *xs: np.stack(xs), *each)
    found = on_cuda(ferrule.vmap(evaluate(FACTORISATIONS, OURS)))(stacked)
    wanted = tree.map(lambda *xs: np.stack(xs), *map(evaluate(FACTORISATIONS, THEIRS), each))
    for row in wanted:
        assert_close(found[row], wanted[row], dtypes=row.startswith("la."), label=row)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1025, 3), (2, 3, 1025)])
def test_the_svd_of_a_long_matrix(on_cuda, shape):
    a, la = normal(*shape, dtype=complex), xp.linalg
    values, *forms = on_cuda(lambda a: (la.svdvals(a), la.svd(a), la.svd(a, False)))(a)
    assert_close(values, np.linalg.svdvals(a))
    for form, complete in zip(forms, (True, False), strict=True):
        u, s, vh = map(np.asarray, form)
        assert [u.shape, s.shape, vh.shape] == [x.shape for x in np.linalg.svd(a, complete)]
        assert_close(u[..., :3] * s[..., None, :] @ vh[..., :3, :], a)


@pytest.mark.slow
def test_each_matrix_fails_or_is_scaled_alone(on_cuda):
    p = positive(normal(6, 6))
    scales = np.array([1, 1e200, 1e-200, np.nan, np.inf, -1, 0])
    table = "la.cholesky(p) / abs(s) ** 0.5; la.eigvalsh(p) / abs(s); la.svdvals(p) / abs(s)"
    table += "; abs(la.qr(p)[1] / s); abs(la.qr(p)[0]) * (s != 0); la.slogdet(p); la.inv(p) * s"
    table += "; sl.lu_factor(p)[0] / s; la.svd(p[:, :0]); la.qr(p[:0]); la.eigh(p[:0, :0])"
    function = ferrule.vmap(evaluate(table, OURS))
    given = {"p": scales[:, None, None] * p, "s": scales}
    found, wanted = on_cuda(function)(given), function(given)
    for row in wanted:
        assert_close(found[row], wanted[row], label=row)


@pytest.mark.slow
def test_gradients_through_factorisations_in_a_loop(on_cuda):
    def step(a, _):
        p, la = a @ adjoint(a) + xp.eye(6), xp.linalg
        values = la.eigvalsh(p) + la.svdvals(a)
        return la.solve(a, la.cholesky(p)) + abs(la.qr(a)[1]) / values, None

    gradient = ferrule.grad(lambda a: lax.scan(step, a, None, length=2)[0].sum())
    assert_close(on_cuda(gradient)(normal(6, 6)), gradient(normal(6, 6)))


# --- Products

PRODUCTS = """
xp.matmul(a, a, **o); xp.matmul(a[None], a[None], **o); xp.matmul(a, a[None], **o)
xp.dot(a, a, **o); xp.inner(a, a, **o); xp.vdot(a, a, **o); xp.vecdot(a, a, **o)
xp.tensordot(a, a, 1, **o); xp.einsum("ij,jk,kl", a, a, a, **o); lax.dot(a, a, **o)
lax.conv(a[None], a[None, :, :2], [1], "SAME", **o)
"""


def products(a, **options):
    return evaluate(PRODUCTS, {"xp": xp, "lax": lax, "o": options})({"a": a})


@pytest.mark.parametrize(
    ("precision", "level"),
    [
        (None, "HIGHEST"),
        ("default", "DEFAULT"),
        slow(("bfloat16", "tensorfloat32"), "HIGH"),
        slow((lax.Precision.DEFAULT, lax.Precision.HIGHEST), "HIGHEST"),
    ],
)
def test_precision_reaches_every_product_and_its_derivatives(precision, level):
    def gradients(stack, precision=precision):
        def loss(a):
            return sum(xp.sin(x).sum() for x in products(a, precision=precision).values())

        return ferrule.vmap(ferrule.grad(loss))(stack)

    a = normal(2, 3, 3, dtype="f4")
    assert set(re.findall(r"#stablehlo<precision (\w+)>", text_for_cuda(gradients, a))) == {level}
    np.testing.assert_array_equal(gradients(a), gradients(a, None))


@pytest.mark.slow
def test_precision_changes_nothing_on_the_cpu():
    def total(a, precision):
        return sum(x.sum() for x in products(a, precision=precision).values()) * a

    a = normal(3, 3, dtype="f4")
    for transform in (ferrule.jit, lambda f: lambda a: ferrule.sparse_jacobian(f)(a).toarray()):
        rounded, full = (transform(functools.partial(total, precision=x)) for x in ("high", None))
        np.testing.assert_array_equal(rounded(a), full(a))


def test_half_precision_is_not_widened_and_is_summed_in_single(on_cuda):
    a = normal(3, 3, dtype="f2")
    lines = [x for x in text_for_cuda(products, a).splitlines() if "precision_config" in x]
    assert lines and all(re.search(r"\(tensor<\w*f16>, tensor<\w*f16>\)", x) for x in lines)
    widened = text_for_cuda(functools.partial(products, preferred_element_type="f4"), a)
    assert widened.count("precision HIGHEST") == 2  # of einsum's second product
    ones = np.ones((8, 3000), "f2")  # a sum in float16 would stop at 2048
    np.testing.assert_array_equal(on_cuda(xp.inner)(ones, ones), np.inner(ones, ones), strict=True)


# --- Scatters and selections


@pytest.mark.parametrize(
    ("shape", "count"),
    [((9, 5, 2), 40), ((9, 5), 2000), ((40_000, 3), 2000)],
    ids=["in pairs", "by a table", "by sorting"],
)
def test_the_last_update_of_a_position_stays(on_cuda, shape, count):
    rng = np.random.default_rng(0)
    i, j = rng.integers(0, min(shape[0] + 2, 500), (2, count)), rng.integers(0, 7, (2, count))
    x, update = normal(*shape, dtype=complex), normal(2, count, *shape[2:], dtype=complex)
    inside, written, added = (i < shape[0]) & (j < shape[1]), x.copy(), x.copy()
    for at, value in zip(zip(i[inside], j[inside], strict=True), update[inside], strict=True):
        written[at] = value
        added[at] += value

    def both(x, i, j, update):
        return x.at[i, j].set(update, mode="drop"), x.at[i, j].add(update, mode="drop")

    assert_close(on_cuda(both)(x, i, j, update), (written, added))


@pytest.mark.parametrize("dtype", ["f8", slow("f2"), slow("u1"), slow("?")])
def test_the_ends_of_a_long_order_take_no_whole_sort(on_cuda, dtype):
    def ends(x):
        order = xp.argsort(x, 0)
        return *lax.top_k(x, 7, axis=0), order[2:9], order[-5:-1], xp.sort(x, 0)[:3]

    rng = np.random.default_rng(0)
    x = rng.integers(0, [2, 50, 256, 1, 256], (1103, 5)).astype(dtype)
    x[:, 3], x[-1, 4] = x.max(), x.max()  # the key of the padding, and a last, short block
    if x.dtype.kind == "f":
        x[:, 0] = np.where(x[:, 0], 0.0, -0.0)
        x[:, 3], x[[5, 700, 1102], 2] = np.nan, [-np.nan, np.nan, np.inf]
    order, falling = np.argsort(x, 0, stable=True), 1102 - np.argsort(x[::-1], 0, stable=True)[::-1]
    values = np.take_along_axis(x, falling[:7], 0)
    wanted = values, falling[:7], order[2:9], order[-5:-1], np.sort(x, 0)[:3]
    for found, expected in zip(on_cuda(ends)(x), wanted, strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
    assert not re.search(r"is_stable.*1103", text_for_cuda(ends, x))
