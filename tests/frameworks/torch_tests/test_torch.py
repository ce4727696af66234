"""`to_torch`, against NumPy, PyTorch's own operations and its finite differences."""

import collections

import bridged
import manual
import numpy as np
import pytest
import torch
from torch import func
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close

import ferrule
import ferrule.numpy as xp
from ferrule.bridges import to_torch

Pair = collections.namedtuple("Pair", "first second")


def leaf(values):
    return torch.tensor(values, requires_grad=True)


def torch_recurrence(state, rows):
    sums = []
    for row in rows:
        state = torch.sin(state**3 + row)
        sums.append(state @ row)
    return state, torch.stack(sums)


@pytest.fixture(scope="module", params=["C kernel", "built in"])
def recurrence(request):
    cube = bridged.c_cube() if request.param == "C kernel" else lambda x: x**3
    return to_torch(bridged.recurrence(cube))


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_finite_differences_to_second_order(recurrence):
    inputs = leaf(bridged.X), leaf(bridged.ROWS)
    expected = bridged.numpy_recurrence(bridged.X, bridged.ROWS)
    assert_close(recurrence(*inputs), tuple(map(torch.tensor, expected)))
    batched = {"check_batched_grad": True}
    assert gradcheck(recurrence, inputs, check_forward_ad=True, **batched)
    assert gradgradcheck(recurrence, inputs, check_fwd_over_rev=True, **batched)


def scalar(f):
    return lambda state, rows: sum((out**2).sum() for out in f(state, rows))


TRANSFORMS = {
    "grad": lambda f, x, r: func.grad(scalar(f), (0, 1))(x, r),
    "vmap": lambda f, x, r: func.vmap(f, (1, None))(r.T, r),
    "vmap of grad": lambda f, x, r: func.vmap(func.grad(scalar(f), 1), (0, None))(r, r),
    "grad of vmap": lambda f, x, r: func.grad(scalar(func.vmap(f, (0, None))), (0, 1))(r, r),
    "jvp": lambda f, x, r: func.jvp(f, (x, r), (x, r)),
    "jacrev": lambda f, x, r: func.jacrev(f)(x, r),
    "jacfwd": lambda f, x, r: func.jacfwd(f)(x, r),
    "hessian": lambda f, x, r: func.hessian(scalar(f))(x, r),
    "jacrev of jacfwd": lambda f, x, r: func.jacrev(func.jacfwd(scalar(f)))(x, r),
    "jacfwd twice": lambda f, x, r: func.jacfwd(func.jacfwd(scalar(f)))(x, r),
    "vectorized jacobian": lambda f, x, r: torch.autograd.functional.jacobian(
        f, (x, r), vectorize=True
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations(recurrence, name):
    inputs = torch.tensor(bridged.X), torch.tensor(bridged.ROWS)
    assert_close(TRANSFORMS[name](recurrence, *inputs), TRANSFORMS[name](torch_recurrence, *inputs))


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_compile_as_one_graph(recurrence, backend):
    compiled = torch.compile(scalar(recurrence), fullgraph=True, backend=backend)
    for length in (4, 3):
        inputs = leaf(bridged.X), leaf(bridged.ROWS[:length])
        found, expected = compiled(*inputs), scalar(torch_recurrence)(*inputs)
        assert_close(found, expected)
        assert_close(torch.autograd.grad(found, inputs), torch.autograd.grad(expected, inputs))


@pytest.mark.parametrize("compiled", [False, True])
def test_trees_keywords_integers_and_booleans(compiled):
    f = to_torch(bridged.mixed)
    if compiled:
        f = torch.compile(f, fullgraph=True, backend="aot_eager")
    values, index = leaf(np.float32(bridged.X)), torch.tensor([2, 0], dtype=torch.int32)
    tree, flag = {"values": values, "pair": Pair(None, leaf(1.0))}, torch.tensor([True, False])
    for scale in (2.0, 3.0):
        out = f(tree, index, flag, scale=scale)
        expected = torch.where(flag, scale, -scale) * values[index]
        assert_close(out, {"picked": expected, "rest": (index + 1, ~flag, tree["pair"][1])})
        assert_close(*(torch.autograd.grad(y.sum(), values) for y in (out["picked"], expected)))


@pytest.mark.parametrize("name", bridged.CLOSURES)
def test_closing_over_a_constant_and_over_a_gradient(name):
    def closing_over(c):
        return to_torch(lambda x: bridged.CLOSURES[name](x, c).sum())

    x, c = leaf(2 * bridged.X), torch.tensor(bridged.X)
    assert_close(torch.autograd.grad(closing_over(c)(x), x)[0], c)
    refused = pytest.raises(NotImplementedError, match=r"bridged.py:\d+: .*cannot close over")
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with refused, mode():
            closing_over(x)(c)
    with refused, forward_ad.dual_level():
        closing_over(forward_ad.make_dual(c, c))(c)
    with refused:
        func.vmap(lambda row: closing_over(row)(c))(torch.tensor(bridged.ROWS))


def test_a_constant_under_transformations():
    x, c = torch.tensor(2 * bridged.X), torch.tensor(bridged.X)
    assert_close(func.grad(to_torch(lambda x: x @ c))(x), c)
    compiled = torch.compile(to_torch(lambda x: x * c), fullgraph=True, backend="aot_eager")
    assert_close(compiled(x), x * c)


def test_compile_tells_functions_and_numbers_apart():
    compiled = torch.compile(lambda f, x, k: f(x, k), fullgraph=True, backend="aot_eager")
    x = torch.tensor(bridged.X)
    for name, k in (("sin", 1), ("cos", 1), ("sin", 2), ("sin", 3)):
        f = to_torch(lambda x, k, name=name: (getattr(xp, name)(x[:k]), None))
        assert_close(compiled(f, x, k), (getattr(torch, name)(x[:k]), None))


def test_compile_breaks_its_graph_at_an_argument_that_it_cannot_record():
    f, x = to_torch(xp.multiply), leaf(bridged.X)
    torch.compile(lambda x: f(x, bridged.X).sum().backward(), backend="aot_eager")(x)
    assert_close(x.grad, torch.tensor(bridged.X))


def test_numbers_and_sizes_that_compile_makes_symbolic():
    f = to_torch(lambda x, k, rate: x[:k] * rate)
    compiled = torch.compile(f, fullgraph=True, dynamic=True, backend="aot_eager")
    for size, k, rate in ((4, 2, 0.5), (5, 3, 0.5), (5, 3, 1.5)):
        x = torch.arange(float(size))
        assert_close(compiled(x, k, rate), x[:k] * rate)


@pytest.mark.parametrize("name", bridged.DTYPES)
def test_dtypes_cross_unchanged(name):
    x = torch.tensor([0, 1, 1], dtype=getattr(torch, name))
    assert_close(to_torch(lambda x: x[::-1])(x), x.flip(0))


AWKWARD = {
    "transposed": lambda x: x.T,
    "strided": lambda x: x[1::2, ::2],
    "expanded": lambda x: x[0].expand(5, 3),
    "empty": lambda x: x[:0],
    "scalar": lambda x: x[1, 1],
    "conjugate view": lambda x: (x * (1 + 2j)).conj(),
    "negated view": lambda x: (x * (1 + 2j)).conj().imag,
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_tensors(name):
    x = leaf(bridged.ROWS)
    found, expected = (f(AWKWARD[name](x)) for f in (to_torch(xp.exp), torch.exp))
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(y.abs().sum(), x) for y in (found, expected)))


def test_complex_derivatives_follow_torch():
    f = to_torch(lambda z, x: (z * z * xp.conj(z) * x, xp.abs(z) * x))
    inputs = leaf(bridged.X * (1 - 2j)), leaf(bridged.X)
    assert gradcheck(f, inputs, check_forward_ad=True)
    assert gradgradcheck(f, inputs)


def test_python_numbers_are_traced_unless_their_values_are_needed():
    traces = []

    def f(x, count, rate, how):
        traces.append(count)
        return getattr(xp, how)(x[:count] * rate)

    x, g = torch.tensor(bridged.X), to_torch(f)
    assert_close(g(x, 2, 0.5, "sin"), torch.sin(x[:2] * 0.5))
    traces.clear()
    assert_close(g(x, 2, 1.5, "sin"), torch.sin(x[:2] * 1.5))
    assert not traces
    assert_close(g(x, 1, 1.5, "cos"), torch.cos(x[:1] * 1.5))
    static = to_torch(ferrule.jit(lambda x, p: x * p if p > 1 else x, static_argnums=1))
    assert_close((static(x, 2.5), static(x, 0.5)), (x * 2.5, x))


@pytest.mark.parametrize("rules", [["jvp"], ["vjp"], ["jvp", "vjp"]])
def test_opaque_rules_serve_their_own_mode(rules):
    f, x = to_torch(bridged.c_cube(*rules)), torch.tensor(bridged.X)
    for rule, jacobian in (("jvp", func.jacfwd), ("vjp", func.jacrev)):
        if rule in rules:
            assert_close(jacobian(f)(x), torch.diag(3 * x**2))
        else:
            with pytest.raises(NotImplementedError, match=r"def_|backward rule"):
                jacobian(f)(x)


def test_a_missing_derivative_matters_only_to_backward():
    y = to_torch(ferrule.foreign.c(bridged.SOURCE, "cube", "(n)->(n)"))(leaf(bridged.X))
    assert_close(y, torch.tensor(bridged.X**3))
    with pytest.raises(NotImplementedError, match="def_vjp"):
        y.sum().backward()


def test_a_backward_rule_that_is_not_linear():
    x = leaf(bridged.X)
    (to_torch(bridged.clip_gradient)(x) * torch.tensor([5, -5, 0.5])).sum().backward()
    assert x.grad.tolist() == [1, -1, 0.5]


def test_a_python_kernel_runs_once_for_a_gradient():
    calls, x = [], leaf(bridged.X)
    to_torch(bridged.python_cube(calls))(x).sum().backward()
    assert_close(x.grad, 3 * x**2)
    assert calls == ["forward"]


def test_effects_happen_once():
    log, x = [], leaf(bridged.X)
    f = to_torch(bridged.noisy(log))
    (gradient,) = torch.autograd.grad(f(x).sum(), x, create_graph=True)
    assert_close(gradient, 4 * x)
    with forward_ad.dual_level():
        dual = f(forward_ad.make_dual(x.detach(), torch.ones_like(x)))
        assert_close(forward_ad.unpack_dual(dual).tangent, 6 * x)
    with pytest.raises(NotImplementedError, match="io_callback, an effect"):
        gradient.sum().backward()
    assert log == ["note", "draw"] * 2


def test_a_compiled_effect_runs_though_its_result_is_unused():
    log = []
    f = to_torch(bridged.noisy(log))
    compiled = torch.compile(lambda x: (f(x), f(x))[1], fullgraph=True)
    x = leaf(bridged.X)
    assert_close(torch.autograd.grad(compiled(x).sum(), x)[0], 6 * x)
    assert log == ["note", "draw"] * 2


@pytest.mark.parametrize("f", [xp.exp, lambda x: xp.exp(x @ np.eye(3))])
def test_changes_in_place_corrupt_nothing(f):
    x = leaf(bridged.X)
    to_torch(f)(x).mul_(2).sum().backward()
    assert_close(x.grad, 2 * x.exp())
    operand = x.clone()
    y = to_torch(f)(operand)
    operand.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_results_share_no_memory():
    x, table = torch.ones(3), xp.ones(3)
    f = to_torch(lambda x: (x, x, table))
    first, second, constant = f(x)
    first.zero_(), constant.zero_()
    assert x.sum() == second.sum() == f(x)[2].sum() == 3


BAD = {
    "on the device meta": lambda: torch.ones(3, device="meta"),
    "dtype torch.bfloat16": lambda: torch.ones(3, dtype=torch.bfloat16),
    "sparse": lambda: torch.ones(3).to_sparse(),
    "not a tensor": object,
}


@pytest.mark.parametrize("message", BAD)
def test_bad_arguments_are_named(message):
    with pytest.raises(TypeError, match=rf"test_torch.py:\d+: argument 1 \(index\).*{message}"):
        to_torch(bridged.take)(torch.ones(3), BAD[message]())


@pytest.mark.parametrize("compiled", [False, True])
def test_errors_keep_their_class_and_message(compiled):
    def prepared(f):
        return torch.compile(to_torch(f), backend="aot_eager") if compiled else to_torch(f)

    with pytest.raises(IndexError, match=r"bridged.py:\d+: index 5 is out of range"):
        prepared(bridged.take)(torch.ones(3), torch.tensor(5))
    with pytest.raises(ferrule.KernelError, match=r"cube.*7"):
        prepared(bridged.c_cube())(torch.tensor([1e4], dtype=torch.float64))


def test_manual():
    manual.run_examples("bridges.md", "torch")
