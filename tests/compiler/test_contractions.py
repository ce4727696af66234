"""Products by the kernels, against NumPy; and the plans that they get."""

import numpy as np
import pytest
from compiler.structure import Structure, array
from guarded import SIDES, guarded
from processors import PROCESSORS, RUNNABLE

import ferrule
import ferrule.numpy as xp
from ferrule import lax
from ferrule.backends.cpu.ir import statements as st
from ferrule.backends.cpu.ir.contractions import Contraction
from ferrule.backends.llvm.target import host, targeting

# Small caches and cheap threads bring blocks, packing and pieces to small products.
TINY = host()._replace(
    first_cache=1024, second_cache=4096, handoff_work=64, wake_work=64, threads=5
)
MACHINES = {"host": host(), "tiny": TINY}


def integers(shape, dtype, seed=0):
    """Small enough that every sum is exact."""
    re, im = np.random.default_rng(seed).integers(-3, 4, (2, *shape))
    return (re + 1j * im if np.dtype(dtype).kind == "c" else re).astype(dtype)


def assert_as_numpy(function, shapes, dtype=float):
    arguments = [integers(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    assert Structure(lambda *x: function(xp, *x), *arguments).all(Contraction)
    found = ferrule.jit(lambda *x: function(xp, *x))(*arguments)
    np.testing.assert_array_equal(found, function(np, *arguments), strict=True)


def einsum(subscripts):
    return lambda module, *operands: module.einsum(subscripts, *operands)


def centred_gram(module, x):
    x = x - x[0]
    return x.T @ x


PRODUCTS = {
    "edges": (einsum("ik,kj->ij"), (37, 45), (45, 29)),
    "left transposed": (einsum("ki,kj->ij"), (70, 53), (70, 67)),
    "right transposed": (einsum("ik,jk->ij"), (31, 43), (61, 43)),
    "several blocks": (einsum("ki,jk->ij"), (330, 101), (150, 330)),
    "few rows": (einsum("ik,kj->ij"), (7, 50), (50, 700)),
    "few columns": (einsum("ki,kj->ij"), (50, 700), (50, 6)),
    "long sum": (einsum("ki,kj->ij"), (5000, 9), (5000, 10)),
    "batches": (einsum("abik,bakj->abij"), (3, 20, 13, 17), (20, 3, 17, 15)),
    "batch last": (einsum("ikb,kjb->bij"), (13, 17, 3), (17, 15, 3)),
    "many axes": (einsum("akbl,lckd->abcd"), (5, 3, 7, 4), (4, 3, 3, 9)),
    "runs of terms": (einsum("kil,ljk->ij"), (7, 13, 9), (9, 25, 7)),
    "runs past a block": (einsum("kil,ljk->ij"), (2, 7, 400), (400, 9, 2)),
    "views": (lambda m, a, b: a[::-2, 3:] @ b[::-1, ::3], (50, 33), (30, 70)),
    "broadcast": (lambda m, a, b: m.broadcast_to(a, (21, 30)) @ b, (30,), (30, 21)),
    "formulas": (lambda m, a, b: abs((a * a) @ (b + 1) - 2) @ b.T, (400, 20), (20, 24)),
    "symmetric": (centred_gram, (100, 131)),
    "symmetric batch": (lambda m, x: m.einsum("bik,bjk->bij", x, x), (2, 97, 100)),
    "not symmetric": (lambda m, x: x @ x + x[1:].T @ x[:-1], (100, 100)),
}


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("name", PRODUCTS)
def test_products_are_numpys(name, machine):
    function, *shapes = PRODUCTS[name]
    with targeting(MACHINES[machine]):
        assert_as_numpy(function, shapes)


@pytest.mark.parametrize(
    "dtype",
    [
        "f4",
        "i4",
        "c16",
        *(pytest.param(d, marks=pytest.mark.slow) for d in ["?", "i1", "u2", "i8", "c8"]),
    ],
)
def test_every_dtype_has_kernels(dtype):
    with targeting(TINY):
        assert_as_numpy(lambda m, a, b: (a.T @ b) @ b.T, [(45, 70), (45, 133)], dtype)


def random_einsum(rng):
    """One or two axes in each group, in any order, with elementwise work around the product."""
    groups = ["ab"[: rng.integers(3)], *(pair[: rng.integers(1, 3)] for pair in ("ij", "kl", "mn"))]
    sizes = {a: rng.integers(2, 4) for a in groups[0]}
    sizes |= {
        a: rng.integers(4, 13) if g[1:] else rng.integers(5, 140) for g in groups[1:] for a in g
    }
    left, right, result = (
        "".join(rng.permutation(list(groups[0] + groups[x] + groups[y])))
        for x, y in ((1, 2), (2, 3), (1, 3))
    )
    step, subscripts = rng.choice([1, -1]), f"{left},{right}->{result}"

    def function(a, b):
        return 3 * xp.einsum(subscripts, a[::step], b + 1) - 1

    return function, [[sizes[a] for a in axes] for axes in (left, right)]


def random_convolution(rng):
    """With both its transposes."""
    rank, groups = rng.integers(1, 4), int(rng.choice([1, 1, 2]))
    strides, spreads, dilations = rng.choice([1, 1, 1, 2, 3], (3, rank)).tolist()
    pads = rng.integers(-1, 5, (rank, 2)).tolist()
    features, outputs = rng.choice([1, 3, 9, 20], 2)
    x = [rng.integers(1, 4), groups * features, *rng.integers(3, 3 + 30 // rank**2, rank)]
    kernel = [groups * outputs, features, *rng.integers(1, 5, rank)]

    def layer(x, kernel):
        return lax.conv_general_dilated(x, kernel, strides, pads, spreads, dilations, None, groups)

    def function(x, kernel):
        y, pullback = ferrule.vjp(layer, x, kernel)
        return y, *pullback(xp.sign(y) + 2)

    return function, [x, kernel]


@pytest.mark.slow
@pytest.mark.parametrize("draw", [random_einsum, random_convolution])
@pytest.mark.parametrize("seed", range(24))
def test_random_programs_between_guard_pages(draw, seed):
    rng = np.random.default_rng(seed)
    function, shapes = draw(rng)
    dtype = rng.choice(["f4", "f8", "f8", "i4", "c16"] if draw is random_einsum else ["f4", "f8"])
    arguments = [xp.asarray(integers(shape, dtype, n)) for n, shape in enumerate(shapes)]
    machine = rng.choice(3)
    chosen = TINY if machine else host()
    if machine == 2 and "sse2" in RUNNABLE:
        chosen = TINY._replace(processor=PROCESSORS["sse2"], second_cache=2**15)
    with targeting(chosen), guarded(SIDES[seed % 2]):
        found = ferrule.jit(function)(*arguments)
    ferrule.tree.map(np.testing.assert_array_equal, found, function(*arguments))


def test_symbolic_sizes_may_be_anything():
    product = ferrule.jit(lambda a, b: a @ b, shapes=("m, k", "k, n"))
    for m, k, n in [(0, 3, 4), (3, 0, 4), (3, 4, 0), (1, 1, 1), (7, 300, 9), (200, 5, 150)]:
        a, b = integers((m, k), float), integers((k, n), float, 1)
        np.testing.assert_array_equal(product(a, b), a @ b, strict=True)


def test_a_loop_adds_to_its_total_and_reads_rows_where_they_lie():
    def loss(w, xs, order):
        return lax.scan(lambda s, i: (s + ((xs[i] @ w) ** 2).sum(), None), 0.0, order)[0]

    w, xs, order = integers((20, 17), float), integers((4, 30, 20), float, 1), np.array([3, 0, 3])
    expected = 2 * sum(xs[i].T @ xs[i] @ w for i in order)
    np.testing.assert_array_equal(ferrule.jit(ferrule.grad(loss))(w, xs, order), expected)


def test_an_infinity_stays_in_its_row_and_column():
    a, b = np.ones((13, 20)), np.ones((20, 19))
    a[-1, -1] = b[0, -1] = np.inf
    np.testing.assert_array_equal(ferrule.jit(xp.matmul)(a, b), a @ b)


@pytest.mark.parametrize("shapes", [((300, 700), (700, 200)), ((8, 900), (900, 333))])
def test_threads_change_no_bit(shapes):
    a, b = (np.random.default_rng(0).normal(size=shape) for shape in shapes)
    results = []
    for threads in (1, 3, 64):
        with targeting(host()._replace(threads=threads)):
            results.append(np.asarray(ferrule.jit(lambda a, b: a @ b)(a, b)).tobytes())
    assert len(set(results)) == 1


def test_a_square_product_has_work_for_64_threads_and_copies_no_operand():
    with targeting(host()._replace(threads=64, second_cache=2**19)):
        made = Structure(lambda a, b: a.T @ b, array(500, 500), array(500, 500))
    ((tiles,), (contraction,)) = made.all(st.Tiles), made.all(Contraction)
    assert tiles.chunk.extent >= 64
    assert max(contraction.schedule.piece) < 250, "both sides are cut"
    assert (made.loops, made.shared_bytes) == ([], 0)
    assert made.thread_bytes < 2**19


def test_a_tall_product_shares_tiles_with_the_work_around_it():
    def layers(x, w):
        return xp.tanh(xp.sin(x) @ w) @ w

    made = Structure(layers, array(50_000, 32), array(32, 32))
    assert len(made.all(st.Tiles)) == 1
    assert made.scratch_bytes < 50_000 * 32 * 8 / 20


def test_products_along_different_short_axes_keep_their_own_loops():
    def derivatives(module, d, u):
        return [module.einsum(each, d, u) for each in ("aj,ejk->eak", "ak,ejk->eja")]

    d, u = integers((6, 6), float), integers((300, 6, 6), float, 1)
    made = Structure(lambda *x: derivatives(xp, *x), d, u)
    assert all(len(nest.stores) == 1 for nest in made.loops)
    with guarded("end"):
        found = ferrule.jit(lambda *x: derivatives(xp, *x))(d, u)
    np.testing.assert_array_equal(found, derivatives(np, d, u))


@pytest.mark.parametrize("width", [5, 7, 11, 23])
def test_the_end_of_a_short_row_is_updated_once(width):
    def run(x, y):
        return lax.fori_loop(0, 3, lambda _, x: 2 * x + y, x)

    x, y = integers((400, width), "f4"), integers((width,), "f4", 1)
    with guarded("end"):
        np.testing.assert_array_equal(ferrule.jit(run)(x, y), 8 * x + 7 * y)


@pytest.mark.parametrize("features", [1, 8])
def test_a_convolution_sums_from_positive_zero(features):
    x, kernel = np.zeros((2, features, 9, 9)), -np.ones((features, features, 3, 3))
    found = ferrule.jit(lambda x, k: lax.conv(x, k, (1, 1), "SAME"))(x, kernel)
    assert not np.signbit(found).any()


def test_a_symmetric_product_does_half_the_work_on_one_copy():
    made = Structure(lambda x: centred_gram(xp, x), array(600, 500))
    (contraction,) = made.all(Contraction)
    assert contraction.upper
    assert len(contraction.reads) == 1


@pytest.mark.parametrize(
    "products", [lambda a, x: a @ x + x @ a, lambda a, x: (x @ a, a @ x), lambda a, x: (a @ x) @ a]
)
def test_two_products_with_vectors_share_one_pass_over_the_matrix(products):
    made = Structure(products, array(4000, 4000), array(4000))
    matrix = made.routine.inputs[0]
    (tiles,) = (tiles for tiles in made.all(st.Tiles) if matrix in tiles.reads)
    loads = [(nest, x) for nest in made.loops for x in nest.loads if x.payload is matrix]
    for nest, load in loads:
        assert nest in tiles.body
        assert [index.counters for index in load.args[1:]] == [{nest.tiled}, {nest.vector}]
    assert loads[0][0].tiled.step == 4, "rows are taken several at a time"
    assert made.scratch_bytes < matrix.bytes / 40


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_small_products_in_a_loop_are_inline_and_take_four_rows_at_a_time(dtype):
    def run(y, w):
        return lax.fori_loop(0, 9, lambda _, y: (y @ w) % 5 @ w.T % 3, y)

    y, w = integers((12, 32), dtype), integers((32, 32), dtype, 1)
    made = Structure(run, y, w)
    assert not made.all(Contraction)
    assert sum(any(c.step == 4 for c in nest.counters) for nest in made.loops) == 2
    expected = y
    for _ in range(9):
        expected = (expected @ w) % 5 @ w.T % 3
    np.testing.assert_array_equal(ferrule.jit(run)(y, w), expected)


@pytest.mark.parametrize("side", [0, 1])
def test_a_complex_product_is_one_real_contraction_and_a_loop_prepares_its_matrix_once(side):
    def run(matrix, z):
        return lax.fori_loop(0, 3, lambda _, z: matrix @ z if side else z @ matrix, z)

    matrix, z = integers((30, 30), complex), integers([(200, 30), (30, 9)][side], complex, 1)
    made, cube = Structure(run, matrix, z), matrix @ matrix @ matrix
    assert (len(made.all(Contraction)), made.all(st.HostCall)) == (1, [])
    assert all([c.extent for c in nest.counters].count(30) < 2 for nest in made.inside(st.Loop))
    np.testing.assert_array_equal(ferrule.jit(run)(matrix, z), cube @ z if side else z @ cube)


@pytest.mark.parametrize(("rows", "columns"), [(1000, 333), (203, 101), (1001, 700), (4002, 17)])
def test_products_with_vectors_take_every_row_once(rows, columns):
    def products(a, x, y):
        return a @ x, y @ a, (2 * a[1:]) @ x

    arguments = (
        integers((rows, columns), float),
        integers([columns], float),
        integers([rows], float),
    )
    with guarded("end"):
        found = ferrule.jit(products)(*arguments)
    ferrule.tree.map(np.testing.assert_array_equal, found, products(*arguments))
