"""The text that `to_latex` and `to_dot` write."""

import re
import shutil

import numpy as np
import pytest
from interpreters.support import X

import ferrule
import ferrule.numpy as fnp
from ferrule import lax, nn, random
from ferrule.interpreters import tex_var, to_dot, to_latex

A = np.ones((3, 3))
VALUES = {"A": A, "B": A, "x": X, "y": X, "dx": X, "k": np.arange(2), "u": np.ones(9)}


def lines(f, *args):
    args = args or [
        VALUES.get(name, 2.0) for name in f.__code__.co_varnames[: f.__code__.co_argcount]
    ]
    first, *middle, last = to_latex(f, *args).splitlines()
    assert (first, last) == (r"\begin{aligned}", r"\end{aligned}")
    return [line.removesuffix(r" \\").replace(" &= ", " = ") for line in middle]


EXPRESSIONS = [
    (lambda a, b, c: a + b * c, "f = a + b c"),
    (lambda a, b, c: (a + b) * c, "f = (a + b) c"),
    (lambda a, b, c: a - (b - c), "f = a - (b - c)"),
    (lambda a, b, c: a + (b - c), "f = a + b - c"),
    (lambda a, b, c: a - (-b) * c, "f = a + b c"),
    (lambda a, b, c: a + (-b + c), "f = a - b + c"),
    (lambda a, b, c: -(a + b) / (b * c), r"f = -\frac{a + b}{b c}"),
    (lambda a, b: (-a) ** 2 - (a * b) ** b, "f = (-a)^{2} - (a b)^{b}"),
    (lambda a: fnp.exp(a) ** 2 * 3 * 1e-7, r"f = 3 (e^{a})^{2} \cdot 10^{-7}"),
    (lambda alpha, rate: fnp.sqrt(alpha) * rate, r"f = \sqrt{\alpha} \, \mathrm{rate}"),
    (lambda A, x, y: A @ x + y, r"f_{i} = \sum_{j} A_{ij} x_{j} + y_{i}"),
    (lambda A, x, y: A.T @ (x + y), r"f_{i} = \sum_{j} A_{ji} (x_{j} + y_{j})"),
    (lambda A, B, x: A @ (B @ x), r"f_{i} = \sum_{j} A_{ij} \sum_{k} B_{jk} x_{k}"),
    (lambda A, B: fnp.einsum("ij,kj->ki", A, B), r"f_{ij} = \sum_{k} A_{jk} B_{ik}"),
    (lambda x, y: x.sum() * y, r"f_{i} = y_{i} \sum_{j} x_{j}"),
    (lambda x, y: x.sum() * y.max(), r"f = \left(\sum_{i} x_{i}\right) \max_{i} y_{i}"),
    (lambda x: x.mean(), r"f = \frac{1}{3} \sum_{i} x_{i}"),
    (lambda A: A - A.sum(1, keepdims=True), r"f_{ij} = A_{ij} - \sum_{k} A_{ik}"),
    (lambda x, y: x[:, None] * y[::-1], "f_{ij} = x_{i} y_{2-j}"),
    (lambda u: u[2:] - 2 * u[1:-1] + u[:-2], "f_{i} = u_{i+2} - 2 u_{i+1} + u_{i}"),
    (lambda u, k: u[1::2][k], "f_{i} = u_{2k_{i}+1}"),
    (lambda x: fnp.cumsum(x), r"f_{i} = \sum_{j \leq i} x_{j}"),
    (lambda x: fnp.arange(6)[::2] ** 2 * x, "f_{i} = (2 i)^{2} x_{i}"),
    (lambda x: x * (x > 0), r"f_{i} = x_{i} \left[x_{i} > 0\right]"),
    (
        lambda A, x: ferrule.vmap(ferrule.jit(fnp.dot), (1, None))(A, x),
        r"f_{i} = \sum_{j} A_{ji} x_{j}",
    ),
    (lambda A, x: fnp.linalg.solve(A, x), r"f_{i} = \sum_{j} (A^{-1})_{ij} x_{j}"),
    (lambda A: fnp.linalg.inv(A), "f_{ij} = (A^{-1})_{ij}"),
    (lambda A: fnp.trace(A), r"f = \sum_{i} A_{ii}"),
    (lambda x: fnp.linalg.norm(x), r"f = \sqrt{\sum_{i} x_{i}^{2}}"),
    (lambda x: nn.relu(x * x), r"f_{i} = \max(x_{i}^{2}, 0)"),
    (lambda a: a * (2 * np.pi) + a * (1 / 3), r"f = 2 \pi a + \frac{1}{3} a"),
    (lambda a: a * 0.123456789012345, "f = 0.123456789012345 a"),
    (
        lambda x: nn.softmax(x),
        r"f_{i} = \frac{e^{x_{i} - \max_{j} x_{j}}}{\sum_{j} e^{x_{j} - \max_{k} x_{k}}}",
    ),
    (lambda x, y: fnp.hypot(x, y), r"f_{i} = \operatorname{hypot}(x_{i}, y_{i})"),
    (
        lambda a: lax.cond(a > 0, fnp.sin, lambda a: -a, a),
        r"f = \begin{cases} \sin(a) & \text{if } a > 0 \\ -a & \text{otherwise} \end{cases}",
    ),
]


@pytest.mark.parametrize("f, expected", EXPRESSIONS)
def test_expressions(f, expected):
    assert lines(f) == [expected]


def layer(W, x):
    h = tex_var(fnp.exp(tex_var(W, "W", is_alias=True) @ x), "h")
    return tex_var(h.sum(), "L", depends_on=x)


def test_names_and_their_derivatives():
    forward = [r"h_{i} = e^{\sum_{j} W_{ij} x_{j}}", r"L(x) = \sum_{i} h_{i}"]
    assert lines(layer, A, X) == forward
    assert lines(ferrule.grad(ferrule.jit(layer)), A, X) == [
        *forward,
        r"\delta L = 1",
        r"\delta h_{i} = \delta L",
        r"\delta W_{ij} = \delta h_{i} \, h_{i} \, x_{j}",
    ]
    assert lines(lambda x, dx: ferrule.jvp(lambda x: tex_var(x**2, "h"), (x,), (dx,))) == [
        "h_{i} = x_{i}^{2}",
        r"dh_{i} = 2 x_{i} \, dx_{i}",
    ]
    assert tex_var(X, "x") is X


def test_loops_are_recurrences():
    def decay(a, x):
        return lax.scan(lambda c, row: (a * c + row, c), 0.0, x, reverse=True)[1]

    assert lines(decay) == [
        "c^{(3)} = 0",
        "c^{(t)} = a c^{(t+1)} + x_{t}",
        "y_{t} = c^{(t+1)}",
        r"\mathrm{decay}_{i} = y_{i}",
    ]
    assert lines(lambda a: lax.while_loop(lambda c: c < 9, lambda c: c * a, 1.0)) == [
        "c^{(0)} = 1",
        "c^{(t+1)} = c^{(t)} a",
        r"T = \min \left\{ t : \neg (c^{(t)} < 9) \right\}",
        "f = c^{(T)}",
    ]


def test_other_primitives_are_named_functions():
    mine = ferrule.Primitive("add")
    mine.def_abstract_eval(lambda x, **params: x)
    assert lines(lambda x: mine(2 * x, by=3)) == [
        "u_{i} = 2 x_{i}",
        r"f_{i} = \operatorname{add}(u, \mathrm{by=3})_{i}",
    ]


def test_a_draw_is_a_random_variable():
    assert lines(lambda key, x: x * random.bernoulli(key, 0.5, (3,)), random.key(0), X) == [
        r"\xi_{i} &\sim \mathcal{U}(0, 1)",
        r"f_{i} = x_{i} \left[\xi_{i} < 0.5\right]",
    ]


def test_shared_and_long_expressions_stay_short():
    def f(a):
        for _ in range(600):
            a = a * a + a
        return a

    assert max(map(len, lines(f))) < 1000
    assert len(lines(lambda x: nn.softmax(x))) <= 2


def test_names_stay_text():
    odd = ferrule.Primitive('my_op "50%" \\n')
    odd.def_abstract_eval(lambda x: x)

    def f(my_x):
        return tex_var(odd(my_x["a}'$"]), r"\tilde{h}_1")

    assert lines(f, {"a}'$": X}) == [
        r'{\tilde{h}_1}_{i} = \operatorname{my\_op\ \text{"}50\%\text{"}\ \backslash{}n}'
        r"(\mathrm{my\_x.a\}\text{'}\$})_{i}"
    ]
    assert r'label="my_op \"50%\" \\n\nfloat64[3]"' in to_dot(f, {"a": X, "a}'$": X})
    assert to_latex(fnp.sin, X)._repr_latex_().startswith("$$\n\\begin{aligned}")
    with pytest.raises(TypeError, match="tex_var needs LaTeX"):
        tex_var("h", X)


def test_a_picture_has_a_box_for_each_loop(monkeypatch):
    def f(rate, xs):
        def step(c, x):
            return lax.while_loop(lambda c: c < x, lambda c: c * rate, c), fnp.sin(c)

        return lax.scan(step, 1.0, xs)

    picture = to_dot(f, 2.0, X)
    boxes = re.findall(r'^( *)subgraph cluster_\d+ \{\n *label="(.*)"', picture, re.MULTILINE)
    assert boxes == [("  ", "scan: 3 steps"), ("    ", "while")]
    labels = dict(re.findall(r'(n\d+) \[label="([^"\\]*)', picture))
    edges = {(labels[a], labels[b]) for a, b in re.findall(r"(n\d+) -> (n\d+)", picture)}
    assert {("rate", "mul"), ("mul", "carry"), ("xs", "row"), ("sin", "stack")} < edges
    assert to_dot(ferrule.make_program(f)(2.0, X)).count("->") == picture.count("->")
    if shutil.which("dot"):
        assert "<svg" in picture._repr_svg_()
    monkeypatch.setenv("PATH", "")
    assert picture._repr_svg_() is None
