"""A quick share of the random programs, and checks of the fuzzer itself. `make fuzz` runs more."""

import numpy as np
import pytest
from fuzz import comparisons, running
from fuzz.judging import Mismatch, judge
from fuzz.text import Case, Line, Value
from primitives.table import ROWS

import ferrule
from ferrule import primitives as prims
from ferrule.backends.cpu.lowering import lower, views
from ferrule.core.program import regions


@pytest.mark.parametrize(
    "seed", [*(pytest.param(n, marks=pytest.mark.slow) for n in range(150)), *range(150, 200)]
)
def test_a_random_program(seed):
    running.check(running.case_for(seed))


@pytest.mark.slow
def test_a_slice_under_an_interpreter_whose_ends_are_equally_far_apart_by_chance():
    running.check(running.case_for(5472))


@pytest.mark.slow
def test_a_scatter_into_one_row_is_no_transpose():
    running.check(running.case_for(9477))


def test_the_gradient_of_nested_loops_over_empty_arrays():
    running.check(running.case_for(10048))


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (20, 40, 60))]
)
def test_random_loops_over_elements(first):
    assert sum(map(running.check_element_loops, range(first, first + 20))) >= 8


def test_gradients_of_random_loops_over_elements():
    assert sum(map(running.check_element_loop_gradient, range(12))) >= 6


def primitives_in(program):
    for equation in program.equations:
        yield equation.primitive.name
        for inner in regions(equation.params):
            yield from primitives_in(inner)


def test_the_programs_cover_every_primitive_and_dtype():
    # Gradients make the sums of cotangents, and long loops reserve arrays.
    wanted = {row.primitive.name for row in ROWS} - {"add_any", "reserve"}
    wanted |= {"scan", "while", "cond", "call", "fft"}
    wanted |= {"bool", "int8", "uint16", "int32", "uint64", "float16", "float32", "complex64"}
    for seed in range(1000):
        case = running.case_for(seed)
        program = ferrule.make_program(case.function())(*case.types())
        wanted -= {*primitives_in(program), *(x.dtype for x in case.arguments)}
        if not wanted:
            return
    pytest.fail(f"no program has {wanted}")


def one_line(expression, dtype="float64"):
    x, result = Value("a0", (40,), dtype), Value("v0", (40,), dtype)
    return Case(0, 0, (x,), (Line(result, expression, rounds=True),), (result,))


@pytest.mark.parametrize(("dtype", "error"), [("float64", 1e-8), ("float32", 1e-3), ("int8", 1)])
def test_a_small_error_in_one_element_is_a_mismatch(dtype, error):
    case = one_line("a0 + a0", dtype)
    found, expect = comparisons.cpu(case)
    assert judge(case, found, expect)
    found[0] = found[0].at[7].add(error)
    with pytest.raises(Mismatch):
        judge(case, found, expect)


def test_a_program_that_magnifies_rounding_is_not_judged():
    case = one_line("a0 / 3")
    sign = Line(Value("v1", (40,), "float64"), "xp.sign(v0 - a0 / 3)")
    case = case._replace(lines=(*case.lines, sign), results=(sign.value,))
    assert not judge(case, [np.ones(40)] * 2, comparisons.cpu(case)[1])


def test_a_fault_is_found_and_shrunk_to_the_line_that_shows_it(monkeypatch):
    def forgetful(out, result, x, *, axes):
        return views.rev(out, result, x, axes=())

    monkeypatch.setitem(lower._MOVING, prims.rev_p, forgetful)
    cases = map(running.case_for, range(0, 5000, len(comparisons.COMPARISONS)))
    with pytest.raises(Mismatch) as caught:
        for case in cases:
            if "xp.flip" in case.text() and not case.stack and len(case.text()) < 600:
                running.check(case)
    small, _ = running.shrunk(case, caught.value)
    assert len(small.lines) == 1 < len(case.lines)
    assert "flip" in small.text() or "::-" in small.text()
