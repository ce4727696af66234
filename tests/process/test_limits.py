"""Too much memory, too deep a nest, and sizes past 32 bits."""

import math

import numpy as np
import pytest
from compiler.structure import Structure
from process.support import run_python

import ferrule
import ferrule.numpy as xp
from ferrule import ShapeDtypeStruct, lax
from ferrule.core import memory
from ferrule.system.memory import memory_limit

GIB = 2**30
ROW = np.ones(2**13)  # whose outer product takes 512 MiB


def outer(x):
    return x[:, None] * x


def scratch_only(x):
    return xp.cumsum(xp.cumsum(outer(x), 0)[::-1], 0)[0, 0]


TOO_LARGE = {
    "zeros": lambda: xp.zeros((2**13, 2**13)),
    "full_like": lambda: xp.full_like(ROW, 3, shape=2**26),
    "arange": lambda: xp.arange(2**26),
    "random": lambda: ferrule.random.normal(ferrule.random.key(0), (2**26,)),
    "eager result": lambda: outer(xp.asarray(ROW)),
    "eager gradient": lambda: ferrule.grad(lambda x: outer(x).sum())(ROW),
    "copy by reshape": lambda: xp.broadcast_to(ROW, (2**13, 2**13)).ravel(),
    "copy of a NumPy broadcast": lambda: xp.asarray(np.broadcast_to(1.0, 2**26)),
    "broadcast operand": lambda: ferrule.jit(xp.sum)(xp.broadcast_to(1.0, (2**26,))),
    "repeat by counts": lambda: xp.repeat(ROW, np.full(ROW.size, 2**13)),
    "triangle": lambda: xp.triu_indices(2**13),
    "full svd": lambda: xp.linalg.svd(np.ones((2**15, 1))),
    "roots of unity": lambda: ferrule.jit(lambda x: xp.fft.fft(x, 2**25)).lower(ROW).as_text(),
    "compiled result": lambda: ferrule.jit(outer)(ROW),
    "results together": lambda: ferrule.jit(lambda x: [outer(x[::2]) + n for n in range(3)])(ROW),
    "scratch": lambda: ferrule.jit(scratch_only)(ROW),
    "symbolic result": lambda: ferrule.jit(outer, shapes=("n",))(ROW),
    "symbolic scratch": lambda: ferrule.jit(scratch_only, shapes=("n",))(ROW),
    "residuals": lambda: ferrule.jit(
        ferrule.grad(lambda x: lax.fori_loop(0, 2**13, lambda _, x: xp.sin(x[::-1]), x).sum())
    )(ROW),
}


@pytest.fixture
def small_container(monkeypatch):
    """The system would grant each request, as it does in a container."""
    monkeypatch.setattr(memory, "memory_limit", lambda: GIB // 4)


@pytest.mark.parametrize("name", TOO_LARGE)
def test_what_cannot_fit_is_refused(name, small_container):
    with pytest.raises(MemoryError, match=r"test_limits.py:\d+: .* only 256 MiB"):
        TOO_LARGE[name]()


def test_what_is_never_stored_need_not_fit(small_container):
    assert ferrule.jit(lambda x: outer(x).sum())(ROW) == 2**26
    assert xp.broadcast_to(ROW, (2**30, 2**13)).T[::-1][None, 5:][0, 3, 2**29] == 1
    function = ferrule.jit(scratch_only, shapes=("n",))
    with pytest.raises(MemoryError):
        function(ROW)
    assert function(ROW[:3]) == 3


def fourth_power(x):
    return x[:, None, None, None] * x[:, None, None] * x[:, None] * x


UNCOUNTABLE = [
    lambda: xp.ones((2**40, 2**40)),
    lambda: xp.arange(2**70),
    lambda: ferrule.jit(lambda: xp.ones((2**32, 2**32), "int8").sum())(),
    lambda: ferrule.jit(fourth_power, shapes=("n",))(np.ones(2**16)),
    lambda: ferrule.jit(lambda x: fourth_power(x).sum(), shapes=("n",))(np.ones(2**16)),
    lambda: lax.scan(lambda c, _: (c + 1, None), 0, None, length=2**64 + 1),
]


@pytest.mark.parametrize("action", UNCOUNTABLE)
def test_sizes_do_not_wrap_around(action):
    with pytest.raises(MemoryError, match=r"test_limits.py:\d+"):
        action()


V1, V2 = "4:cpu,x:/\n3:memory:/jobs/7\n0::/", "0::/jobs/7"
CGROUPS = [
    (V2, {"jobs/7/memory.max": 2 * GIB // 16, "jobs/7/memory.swap.max": 0}, 2),
    (V2, {"jobs/7/memory.max": "max", "jobs/memory.max": 3 * GIB // 16}, 3 + 1),
    (V2, {"memory.max": 5 * GIB // 16, "memory.swap.max": "max"}, 5 + 1),
    (V1, {"memory/jobs/7/memory.limit_in_bytes": 2 * GIB // 16}, 2 + 1),
    (V1, {"memory/memory.memsw.limit_in_bytes": 2 * GIB // 16}, 2),
]


@pytest.mark.parametrize(("groups", "files", "sixteenths"), CGROUPS)
@pytest.mark.posix
def test_the_limit_of_a_container_is_found(groups, files, sixteenths, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files |= {"proc/self/cgroup": groups, "proc/meminfo": "MemFree: 1 kB\nSwapTotal:  65536 kB"}
    assert GIB // 2 < memory_limit.__wrapped__(tmp_path) < math.inf
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert memory_limit.__wrapped__(tmp_path) == sixteenths * GIB // 16


WRAPPERS = {
    "jit": ferrule.jit,
    "vmap": lambda f: lambda x: ferrule.vmap(f)(x[None])[0],
    "checkpoint": ferrule.checkpoint,
    "scan": lambda f: lambda x: lax.scan(lambda c, _: (f(c), None), x, None, length=1)[0],
    "cond": lambda f: lambda x: lax.cond(x > 0, f, lambda x: x, x),
    "while": lambda f: lambda x: lax.while_loop(lambda c: c == 0.5, f, x),
    "grad": ferrule.grad,
}


def nested(names):
    function = xp.sin
    for name in names:
        function = WRAPPERS[name](function)
    return function


def test_real_depths_work():
    function = nested([*WRAPPERS][:5] * 8)
    assert ferrule.jit(ferrule.grad(function))(xp.asarray(0.5)) == pytest.approx(np.cos(0.5))


@pytest.mark.parametrize("name", [pytest.param("jit", marks=pytest.mark.slow), *[*WRAPPERS][1:]])
def test_very_deep_nesting_is_explained(name):
    with pytest.raises(RecursionError, match=r"test_limits.py:\d+: .*nested.*while_loop"):
        ferrule.jit(nested([name] * 2000))(xp.asarray(0.5))
    assert ferrule.grad(xp.sin)(0.0) == 1


def test_a_long_chain_takes_no_depth():
    def chain(x):
        for _ in range(1500):
            x = x * 1.001
        return x

    for function in (ferrule.grad(chain), ferrule.jit(ferrule.grad(chain))):
        assert function(1.0) == pytest.approx(1.001**1500)


@pytest.mark.slow
def test_the_c_stack_never_overflows():
    code = """
        from ferrule import lax
        from ferrule.backends.cpu import compiler
        sys.setrecursionlimit(10**6)
        @ferrule.jit
        def endless(x):
            return lax.cond(x > 0, endless, xp.sin, x)
        def layer_by_layer():
            f = xp.sin
            for _ in range(10**5):
                f = ferrule.jit(f)
                ferrule.eval_shape(f, 1.0)
        def cycle():
            tree = []
            tree.append({"self": tree})
            ferrule.jit(xp.sin)(tree)
        def attempt():
            for action in (lambda: endless(1.0), layer_by_layer, cycle):
                try:
                    action()
                except RecursionError as error:
                    print("nested more than" in str(error))
            print(ferrule.jit(ferrule.vmap(ferrule.grad(xp.sin)))(np.zeros(10**5))[0] == 1)
        attempt()
        threading.stack_size(192 * 1024)
        threading.Thread(target=attempt).start()
    """
    assert run_python(code).split() == ["True"] * 8


def test_small_buffers_take_a_bounded_part_of_the_stack():
    def rows(x):
        found = [x]
        for _ in range(200):
            found.append(xp.cumsum(found[-1]))
        return sum(row * xp.sum(found[-1]) for row in found)

    assert Structure(rows, np.ones(64)).scratch_bytes >= 200 * 512 - 2**16


@pytest.mark.parametrize("shapes", [None, ("n", None)])
@pytest.mark.slow
def test_indexes_past_2_to_the_31(shapes):
    far = 2**31 + 5
    x = np.zeros(far + 72, np.int8)
    x[[3, far]] = 1, 7

    def function(x, i):
        gathered = (
            x[xp.stack([i, 3] * 9)],
            x[xp.full(9, i - x.size, "int32")],
            x[i.astype("uint32")],
        )
        windows = lax.dynamic_slice(x, (i,), (2,)), x[::-1][71], xp.roll(x, 3)[i + 3]
        return *gathered, *windows, x[:: 2**20][:2048].sum() + x[-(2**20) :].sum()

    expected = [7, 1] * 9, [7] * 9, 7, [7, 0], 7, 7, 7
    compiled = ferrule.jit(function, shapes=shapes)
    for found, wanted in zip(compiled(x, np.int64(far)), expected, strict=True):
        np.testing.assert_array_equal(found, wanted)
    with pytest.raises(IndexError, match=str(2**32 + 3)):
        compiled(x, np.int64(2**32 + 3))
    if shapes is None:
        assert ferrule.jit(xp.argmax)(x) == far


def test_counts_past_2_to_the_32():
    size = 2**32 + 3
    assert ferrule.jit(lambda x: xp.count_nonzero(xp.broadcast_to(x, (size,))))(True) == size
    assert ferrule.jit(lambda i: xp.searchsorted(xp.arange(size), i))(size - 2) == size - 2
    assert xp.broadcast_to(np.int8(1), (size,))[np.array([size - 1])] == 1
    steps = ferrule.jit(lambda c: lax.fori_loop(size, size + 2, lambda i, c: c + i, c))
    assert steps(0) == 2 * size + 1


@pytest.mark.parametrize(
    ("function", "shape"),
    [(xp.linalg.eigh, (32767, 32767)), (xp.linalg.svd, (23170, 23170)), (xp.linalg.qr, (2**31, 9))],
)
def test_lapack_is_not_given_what_it_cannot_count(function, shape):
    lowered = ferrule.jit(function).lower(ShapeDtypeStruct(shape, "float32"))
    with pytest.raises(ValueError, match="32 bits"):
        lowered.as_text()


def test_nor_is_it_with_symbolic_sizes(monkeypatch):
    monkeypatch.setattr(memory, "memory_limit", lambda: math.inf)
    function = ferrule.jit(lambda x: xp.linalg.eigh(outer(x))[1][0, 0], shapes=("n",))
    with pytest.raises(ValueError, match="32 bits"):
        function(np.ones(32767))
