"""Programs: how they print, and what the verifier turns down."""

import numpy as np
import pytest

import ferrule
from ferrule import Primitive, ShapedArray
from ferrule import numpy as xp
from ferrule import primitives as prims
from ferrule.core.dims import symbol
from ferrule.core.errors import InvalidProgramError
from ferrule.core.program import Equation, Program, Var
from ferrule.core.source import Source
from ferrule.core.verify import verify
from ferrule.transforms.stage import stage_closed

VECTOR, SCALAR = ShapedArray((3,), float), ShapedArray((), float)
SOURCE = Source("model.py", 7)

holder_p = Primitive("holder", multiple_results=True)
holder_p.def_abstract_eval(lambda *operands, body: body.output_types)
log_p = Primitive("log_it", multiple_results=True, effect=True)
log_p.def_abstract_eval(lambda x: [])


def test_printing():
    def function(x):
        with ferrule.named_scope("layer"):
            y = xp.sin(x) * 2
        return [y.sum(0).astype("float32") + np.ones(3, np.float32)]

    assert str(stage_closed(function, [ShapedArray((symbol("n"), 3), float)], "test")) == (
        "program(a: float64[n, 3]):\n"
        "  b: float64[n, 3] = sin(a)  # layer\n"
        "  c: float64[n, 3] = mul(b, 2.0)  # layer\n"
        "  d: float64[3] = reduce_sum(c, axes=(0,))\n"
        "  e: float32[3] = convert(d, new_dtype=float32)\n"
        "  f: float32[3] = add(e, constant(float32[3]))\n"
        "  return f"
    )


def test_printing_regions_and_effects():
    body = stage_closed(lambda x: [*log_p(x), x], [SCALAR], "body")
    assert str(stage_closed(lambda x: holder_p(x, body=body), [SCALAR], "test")) == (
        "program(a: float64[]):\n"
        "  b: float64[] = holder(a)  # effect\n"
        "    body(c: float64[]):\n"
        "      log_it(c)  # effect\n"
        "      return c\n"
        "  return b"
    )


def test_printed_names_are_distinct():
    text = str(stage_closed(lambda x: [-x for _ in range(800)], [SCALAR], "test"))
    names = text.rpartition("return ")[2].split(", ")
    assert len(set(names)) == 800
    assert not {"if", "in", "or"} & set(names)


def test_equations_remember_the_users_line():
    def function(x):
        return [xp.mean(x)]

    sources = {equation.source[:2] for equation in stage_closed(function, [VECTOR], "f").equations}
    assert sources == {(__file__, function.__code__.co_firstlineno + 1)}


def test_eval_program_checks_its_arguments():
    program = stage_closed(lambda x: [x + 1], [VECTOR], "test")
    assert ferrule.eval_program(program, np.zeros(3))[0].tolist() == [1, 1, 1]
    with pytest.raises(TypeError, match=r"takes \(float64\[3\]\), but was given \(float64\[2\]\)"):
        ferrule.eval_program(program, np.zeros(2))


X, Y, Z, WHOLE = Var(VECTOR), Var(VECTOR), Var(SCALAR), Var(ShapedArray((3,), int))


def equation(primitive, inputs, output, **params):
    return Equation(primitive, inputs, [output], params, SOURCE)


INVALID = {
    "model.py:7: sin uses a .* not set yet": Program([], [equation(prims.sin, [X], Y)], [Y]),
    "sin sets a .* already set": Program([X], [equation(prims.sin, [X], X)], [X]),
    "the list of inputs sets": Program([X, X], [], []),
    "the list of outputs uses": Program([X], [], [Y]),
    "declared to give": Program([X], [equation(prims.sin, [X], Z)], [Z]),
    "do not fit.*one dtype": Program([X, WHOLE], [equation(prims.add, [X, WHOLE], Y)], [Y]),
    "outputs uses": Program([X], [equation(holder_p, [], Y, body=Program([], [], [X]))], [Y]),
}


@pytest.mark.parametrize("words", INVALID)
def test_the_verifier_refuses(words):
    with pytest.raises(InvalidProgramError, match=words):
        verify(INVALID[words])


def test_the_verifier_accepts():
    verify(Program([X], [equation(prims.sin, [X], Y)], [Y, X, Y]))
