"""Seeded, well-typed random programs, with nested loops and branches."""

import random

from fuzz.builder import MOST_ELEMENTS, Builder, Unsuitable, require
from fuzz.stacks import TRANSFORMATIONS
from fuzz.steps import STEPS
from fuzz.text import Case, Value, new_scope

import ferrule

# Nothing, one, primes, and on either side of each vector width.
SIZES = [0, 1, 1, 2, 2, 3, 3, 3, 4, 4, 5, 5, 7, 7, 8, 9, 9, 13, 16, 17, 17, 33]
LARGE_SIZES = [64, 65, 130, 257]
INTEGERS = ["bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))]
# One narrow float loosens the comparison of a whole program, so most have none.
FLOATS = [["float64"]] * 5 + [["float64", "complex128"]] * 2 + [["float32"], []]
FLOATS += [["float32", "complex64", "float64"], ["float16", "float32"]]
_LONGEST_LOOP = 33


def random_case(seed, symbolic=False):
    """With `symbolic`, one of the sizes is `n`, and the program suits any value of it."""
    choose = random.Random(seed)
    n = choose.choice(SIZES + LARGE_SIZES)
    sizes = [*choose.sample(SIZES, 2), choose.choice(SIZES + LARGE_SIZES * 4)]
    sizes += ["n"] * 2 if symbolic else [n]
    floats = choose.choice(FLOATS)
    dtypes = floats * 3 + choose.sample(INTEGERS, 2)
    arguments = []
    for number in range(3):
        shape = tuple(choose.choices(sizes, k=choose.choice([0, 1, 1, 2, 2, 2, 3, 3])))
        shape = ("n", *shape[1:]) if symbolic and number == 0 else shape
        dtype = floats[0] if floats and number == 0 else choose.choice(dtypes)
        argument = Value(f"a{number}", shape, dtype)
        fits = argument.size_at(n) <= MOST_ELEMENTS
        arguments.append(argument if fits else argument._replace(shape=shape[:2]))
    stack = choose.choices(
        [*TRANSFORMATIONS, "grad", "grad"], k=choose.choice([0] * 7 + [1] * 4 + [2, 2, 3])
    )
    built = []

    def build(*arrays):
        scope = new_scope() | {x.name: array for x, array in zip(arguments, arrays, strict=True)}
        b = Builder(choose, n, dtypes, scope, arguments[::-1])
        grow(b, choose.choice([2, 3, 3, 4, 4, 5, 6, 12][: 8 - 2 * len(stack)]))
        built.extend([tuple(b.lines), (*b.unused()[-4:], b.pick())])

    ferrule.eval_shape(build, *Case(seed, n, arguments, (), ()).types())
    return Case(seed, n, tuple(arguments), *built, tuple(stack))


def grow(b, steps):
    kinds = STEPS + [CONTROL_STEPS, CONTROL_STEPS[::2], []][b.depth]
    for _ in range(4 * steps):
        if steps == 0:
            return
        try:
            b.choose.choice(kinds)(b, b.pick())
            steps -= 1
        except Unsuitable:
            pass


def _next(body, *carries):
    """New values for some carries: changed, unchanged, or exchanged with one another."""
    grow(body, body.choose.choice([1, 1, 2, 3]))
    found = [x if body.choose.random() < 0.1 else body.like(x) for x in carries]
    return [
        body.rounded(f"2 * unit({x})") if x.kind in "fc" and x not in carries else x for x in found
    ]


def _rows(b, x):
    """An expression with the type of one row, even if there is none."""
    require(x.ndim and x.shape_at(b.n)[0] <= (_LONGEST_LOOP, 5)[b.depth])
    return f"average({x}, 0)"


def _carried(body, *carries):
    """The name of a parameter that holds `carries` as a tuple, and the lines that unpack it."""
    state = f"v{next(body.numbers)}"
    body.scope[state] = [body.scope[x.name] for x in carries]
    body.values = [x for x in body.values if x not in carries]
    return state, *(body.exact(f"{state}[{place}]") for place in range(len(carries)))


def scanned(b, x):
    start = b.like(b.exact(_rows(b, x))), b.pick()
    body, first, second, row = b.inner(first=f"{start[0]}", second=f"{start[1]}", row=_rows(b, x))
    state, first, second = _carried(body, first, second)
    new = _next(body, first, second)
    step = body.function([state, row], f"({new[0]}, {new[1]}), {body.like(row)}")
    reverse = b.choose.random() < 0.3
    scan = b.exact(f"lax.scan({step.name}, ({start[0]}, {start[1]}), {x}, reverse={reverse})", step)
    for part in b.choose.sample(["[0][0]", "[0][1]", "[1]"], 3):
        b.exact(f"{scan}{part}")


def filled(b, x):
    _rows(b, x)
    require(x.shape[0] != 0)
    body, i, rows = b.inner(i="xp.asarray(0)", rows=f"{x}")
    body.values = body.values[:-2]
    body.exact(f"{rows}[{i} - 1]")
    (row,) = _next(body, body.exact(f"{rows}[{i}]"))
    step = body.function([i, rows], f"{rows}.at[{i}].set({row})")
    b.exact(f"lax.fori_loop(0, {x}.shape[0], {step.name}, {x})", step)


def repeated(b, x):
    other = b.like(x)
    body, first, second = b.inner(first=f"{x}", second=f"{other}")
    state, first, second = _carried(body, first, second)
    step = body.function(["_", state], "{}, {}".format(*_next(body, first, second)))
    count = b.choose.choice([0, 1, 3, f"{b.unknown()} % 4"])
    loop = b.exact(f"lax.fori_loop(0, {count}, {step.name}, ({x}, {other}))", step)
    b.exact(f"{loop}[{b.choose.randrange(2)}]")


def until(b, x):
    limit = b.exact(f"{b.unknown()} % 4")
    body, count, carry = b.inner(count=f"{limit}", carry=f"{x}")
    state, count, carry = _carried(body, count, carry)
    step = body.function([state], f"{count} - 1, {_next(body, carry)[0]}")
    loop = b.exact(f"lax.while_loop(lambda s: s[0] > 0, {step.name}, ({limit}, {x}))", step)
    b.exact(f"{loop}[1]")


def branched(b, x):
    branches = []
    for _ in range(b.choose.randint(2, 3)):
        body, operand = b.inner(operand=f"{x}")
        branches.append(body.function([operand], _next(body, operand)[0]))
    names = ", ".join(branch.name for branch in branches)
    b.exact(f"lax.switch({b.unknown()} % 3, [{names}], {x})", *branches)


def mapped(b, x):
    axis = b.axis(x)
    body, example = b.inner(captures=b.choose.random() < 0.5, example=f"average({x}, {axis})")
    (result,) = _next(body, example)
    largest = max(value.size_at(b.n) for value in body.values)
    require(largest * x.shape_at(b.n)[axis] <= MOST_ELEMENTS)
    function = body.function([example], result)
    b.exact(f"ferrule.vmap({function.name}, {axis}, {axis})({x})", function)


def called(b, x):
    body, operand = b.inner(operand=f"{x}")
    function = body.function([operand], _next(body, operand)[0])
    b.exact(f"ferrule.{b.choose.choice(['jit', 'checkpoint'])}({function.name})({x})", function)


CONTROL_STEPS = [scanned, filled, until, repeated, branched, mapped, scanned, called]
