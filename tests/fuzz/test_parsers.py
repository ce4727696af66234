"""Any text given as a signature, a dtype or a shape is understood or refused, and never run."""

import random

import numpy as np
import pytest

import ferrule
from ferrule.core.dims import substitute
from ferrule.extend import Kernel, Signature
from ferrule.foreign.dtypes import parse_dtypes

SIZES = {"n": 7, "m": 3, "k_1": 12}
SIGNS = ["+", "-", "*", "//", "%", "min", "max"]
PIECES = [
    *"(),,,[]{}+-*/%._ \n\t\0'\"#\\:;=<>!@0139nmé²😀",
    "->",
    "//",
    "**",
    "...",
    "min(",
    "max(",
]
PIECES += ["lambda", "None", "True", "1e9", "0x1f", "9" * 30, "float64", "i4", "exit()", "n//0"]


def expression(choose, depth=3):
    if depth == 0 or choose.random() < 0.3:
        return str(choose.choice([*SIZES, *SIZES, 0, 1, 2, 5]))
    left, sign = expression(choose, depth - 1), choose.choice(SIGNS)
    if sign in ("//", "%"):
        return f"({left}){sign}{choose.choice([*SIZES, 1, 2, 3])}"
    right = expression(choose, depth - 1)
    return f"{sign}({left}, {right})" if sign.isalpha() else f"({left}) {sign} ({right})"


def damaged(choose, text):
    for _ in range(choose.randint(1, 3)):
        start = choose.randint(0, len(text))
        piece = choose.choice(PIECES) * choose.choice([0, 1, 1, 1, 2, 3000])
        text = text[:start] + piece + text[start + choose.randint(0, 3) :]
    return text


def test_sizes_in_a_signature_mean_what_python_would_make_of_them():
    choose = random.Random(0)
    for _ in range(300):
        text = expression(choose)
        ((size,),) = Signature(f"(n,m,k_1)->({text})").results
        assert substitute(size, SIZES) == eval(text, dict(SIZES)), text


def test_sizes_in_shapes_mean_what_python_would_make_of_them():
    choose = random.Random(1)
    for _ in range(200):
        text = expression(choose, depth=2)
        function = ferrule.jit(lambda x, y: y, shapes=("n, m, k_1", text))
        size, first = eval(text, dict(SIZES)), np.zeros(list(SIZES.values()))
        if size >= 0:
            function.lower(first, ferrule.ShapeDtypeStruct((size,), float))
        with pytest.raises(ValueError):
            function.lower(first, np.zeros(abs(size) + 1))


def use_signature(text):
    ferrule.eval_shape(ferrule.primitive(text)(np.dot), np.ones((3, 7)), np.ones(7))


def use_dtypes(text):
    signature = Signature("(n),(n)->()")
    Kernel("dot", signature, [parse_dtypes(text, signature)])


def use_shapes(text):
    ferrule.jit(lambda x: x, shapes=(text,)).lower(np.ones((3, 7, 15)))


@pytest.mark.parametrize(
    ("use", "text"),
    [
        (use_signature, "(m,n),(n)->(min(m,n//2+1)),()"),
        (use_dtypes, "int32,float64->float64"),
        (use_shapes, "_, n, 2*n + 1"),
        (use_shapes, "(..., n)"),
    ],
)
@pytest.mark.slow
def test_damaged_text_is_refused_at_the_users_line(use, text):
    use(text)
    choose, refused = random.Random(2), 0
    for _ in range(1500):
        try:
            use(damaged(choose, text))
        except (TypeError, ValueError) as error:
            assert str(error).startswith("test_parsers.py:")
            refused += 1
    assert refused > 500
