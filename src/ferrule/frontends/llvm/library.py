"""The functions that a routine may call without their source: libm, memory and LLVM's intrinsics.

Each takes the machine, the instruction and the values of its arguments.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from ferrule import numpy as xp
from ferrule.extend import load_module
from ferrule.frontends.llvm import access
from ferrule.frontends.llvm import integers as ints
from ferrule.frontends.llvm.arithmetic import call, number, test, to_integer
from ferrule.frontends.llvm.graph import WHERE, Graph, Node, Operation, Term
from ferrule.frontends.llvm.integers import Comparison, Integer, Truth
from ferrule.frontends.llvm.machine import Machine
from ferrule.frontends.llvm.syntax import Instruction
from ferrule.frontends.llvm.values import NULL, Aggregate, Pointer, Value

Routine: TypeAlias = Callable[..., Value]
_ROUTINES: dict[str, Routine] = {}
_INT = np.dtype(np.int32)


def _words(text: str) -> dict[str, str]:
    """From words that are a name, or `theirs=ours`."""
    return {word.partition("=")[0]: word.rpartition("=")[2] for word in text.split()}


_NUMPY = _words(
    """sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh floor ceil trunc
    rint hypot copysign fmod fmax fmin maximum minimum nextafter asin=arcsin acos=arccos
    atan=arctan atan2=arctan2 asinh=arcsinh acosh=arccosh atanh=arctanh fabs=absolute
    nearbyint=rint roundeven=rint maxnum=fmax minnum=fmin maximumnum=fmax minimumnum=fmin"""
)
_SPECIAL = _words("erf erfc j0 j1 y0 y1 tgamma=gamma lgamma=gammaln")
_COMPLEX = _words(
    """cexp=exp clog=log csqrt=sqrt csin=sin ccos=cos ctan=tan csinh=sinh ccosh=cosh ctanh=tanh
    casin=arcsin cacos=arccos catan=arctan casinh=arcsinh cacosh=arccosh catanh=arctanh cpow=power
    cabs=absolute carg=angle __muldc3=multiply __mulsc3=multiply __divdc3=divide __divsc3=divide"""
)


def find(name: str) -> Routine | None:
    """By any of the names that C, LLVM and the precisions give it."""
    name = re.sub(r"^llvm\.|(\.([ifp]\d+|inline))+$", "", name)
    for plain in (name, name.removesuffix("f")):
        if plain in _ROUTINES:
            return _ROUTINES[plain]
        if plain in _NUMPY:
            return functools.partial(_of_numpy, _NUMPY[plain])
        if plain in _SPECIAL:
            return functools.partial(_of_scipy, _SPECIAL[plain])
        if plain in _COMPLEX:
            return functools.partial(of_complex, _COMPLEX[plain])
    return None


def _named(names: str) -> Callable[[Routine], Routine]:
    def add(routine: Routine) -> Routine:
        _ROUTINES.update(dict.fromkeys(names.split(), routine))
        return routine

    return add


def where(g: Graph, chosen: Truth, a: Term, b: Term) -> Term:
    if isinstance(chosen, bool):
        return a if chosen else b
    return g.apply(WHERE, a.dtype, chosen, a, b)


# --- Floats


def _of_numpy(name: str, m: Machine, _: Instruction, *args: Value) -> Term:
    return call(m.g, name, *map(number, args))


@functools.cache
def special(name: str) -> Operation:
    ours, scipys = (load_module(module) for module in ("ferrule.scipy.special", "scipy.special"))
    return Operation(getattr(ours, name), getattr(scipys, name))


def _of_scipy(name: str, m: Machine, _: Instruction, x: Value) -> Term:
    return m.g.apply(special(name), number(x).dtype, number(x))


@_named("jn yn")
def _bessel(m: Machine, instruction: Instruction, order: Value, x: Value) -> Term:
    name, x = "jv" if "jn" in str(instruction.callee) else "yv", number(x)
    return m.g.apply(special(name), x.dtype, as_float(m.g, number(order), 32, x), x)


def as_float(g: Graph, x: Integer, bits: int, like: Term) -> Term:
    return g.convert(ints.term(g, ints.signed(g, x, bits)), like.dtype)


_INTEGER_POWER = Operation(lambda x, k: xp.asarray(x) ** k, lambda x, k: x**k)


@_named("pow")
def _power(m: Machine, _: Instruction, x: Value, y: Value) -> Term:
    x, y = number(x), number(y)
    if not isinstance(y, Node) and y in (1, 2, 3, 4):
        return m.g.apply(_INTEGER_POWER, x.dtype, x, int(y))
    return call(m.g, "power", x, y)


@_named("powi")
def integer_power(m: Machine, instruction: Instruction, x: Value, k: Value) -> Term:
    x, k = number(x), number(k)
    if isinstance(k, int):
        return m.g.apply(_INTEGER_POWER, x.dtype, x, k)
    return call(m.g, "power", x, as_float(m.g, k, instruction.operands[2].type.bits, x))


@_named("exp10")
def _exp10(m: Machine, _: Instruction, x: Value) -> Term:
    return call(m.g, "power", number(x).dtype.type(10), number(x))


@_named("fma fmuladd")
def _multiply_add(m: Machine, _: Instruction, a: Value, b: Value, c: Value) -> Term:
    return call(m.g, "add", call(m.g, "multiply", number(a), number(b)), number(c))


@_named("fdim")
def _positive_difference(m: Machine, _: Instruction, a: Value, b: Value) -> Term:
    a, b = number(a), number(b)
    return where(m.g, test(m.g, "less_equal", a, b), a.dtype.type(0), call(m.g, "subtract", a, b))


@_named("round")
def _round(m: Machine, _: Instruction, x: Value) -> Term:
    """Halves go away from zero."""
    g, x = m.g, number(x)
    below_half = np.nextafter(x.dtype.type(0.5), x.dtype.type(0))
    return call(g, "trunc", call(g, "add", x, call(g, "copysign", below_half, x)))


@_named("lround llround lrint llrint")
def _round_to_integer(m: Machine, instruction: Instruction, x: Value) -> Integer:
    is_even = "rint" in str(instruction.callee)
    whole = call(m.g, "rint", number(x)) if is_even else _round(m, instruction, x)
    return to_integer(m.g, whole, instruction.type.bits)


@_named("fptosi.sat")
def _saturated(m: Machine, instruction: Instruction, x: Value) -> Integer:
    g, x, bits = m.g, number(x), instruction.type.bits
    top, most = x.dtype.type(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    inside = where(g, test(g, "isnan", x), x.dtype.type(0), call(g, "maximum", x, -top))
    return m.choose(
        test(g, "greater_equal", x, top), lambda: most, lambda: to_integer(g, inside, bits)
    )


@_named("remainder")
def _remainder(m: Machine, _: Instruction, x: Value, y: Value) -> Term:
    g, x, y = m.g, number(x), number(y)
    near = call(g, "fmod", x, call(g, "add", y, y))  # exact, and keeps the quotient's parity
    return call(
        g, "subtract", near, call(g, "multiply", call(g, "rint", call(g, "divide", near, y)), y)
    )


_FRACTION = Operation(lambda x: xp.frexp(x)[0], lambda x: np.frexp(x)[0])
_EXPONENT = Operation(lambda x: xp.frexp(x)[1], lambda x: np.frexp(x)[1])


def split_float(g: Graph, x: Term) -> tuple[Term, Integer]:
    return g.apply(_FRACTION, x.dtype, x), ints.unknown(g, g.apply(_EXPONENT, _INT, x))


@_named("frexp modf")
def _split(m: Machine, instruction: Instruction, x: Value, pointer: Value = None) -> Value:
    g, x = m.g, number(x)
    if "frexp" in str(instruction.callee):
        (first, second), dtype = split_float(g, x), _INT
    else:
        first, second, dtype = call(g, "fmod", x, x.dtype.type(1)), call(g, "trunc", x), x.dtype
        first = where(g, test(g, "isinf", x), x.dtype.type(0), first)
    if pointer is None:
        return Aggregate({0: first, x.dtype.itemsize: second})
    access.store_scalar(m, pointer, dtype, second)
    return first


@_named("sincos")
def _sine_and_cosine(m: Machine, _: Instruction, x: Value, *pointers: Value) -> Value:
    values = [call(m.g, name, number(x)) for name in ("sin", "cos")]
    for pointer, value in zip(pointers, values, strict=False):
        access.store_scalar(m, pointer, value.dtype, value)
    return Aggregate({0: values[0], values[0].dtype.itemsize: values[1]})


@_named("ldexp scalbn scalbln")
def scaled(m: Machine, instruction: Instruction, x: Value, k: Value) -> Term:
    power = ints.signed(m.g, number(k), instruction.operands[2].type.bits)
    return call(m.g, "ldexp", number(x), ints.term(m.g, power))


@_named("ilogb logb")
def _binary_exponent(m: Machine, instruction: Instruction, x: Value) -> Value:
    g, x = m.g, number(x)
    exponent = split_float(g, x)[1] - 1
    is_plain = ints.conjunction(g, test(g, "isfinite", x), test(g, "not_equal", x, x.dtype.type(0)))
    if instruction.type.dtype == x.dtype:
        return where(
            g, is_plain, as_float(g, exponent, 64, x), call(g, "log2", call(g, "absolute", x))
        )
    return m.choose(
        is_plain,
        lambda: exponent,
        lambda: ints.from_truth(g, test(g, "isinf", x)) * (2**32 - 1) - 2**31,
    )


@_named("is.fpclass")
def _is_of_class(m: Machine, _: Instruction, x: Value, mask: int) -> Truth:
    """The bits are two for NaN, and then the classes of numbers from -inf up to +inf."""
    g, x = m.g, number(x)
    size, zero, tiny = call(g, "absolute", x), x.dtype.type(0), np.finfo(x.dtype).tiny
    both = functools.partial(ints.conjunction, g)
    kinds = [
        test(g, "isinf", x),
        both(test(g, "isfinite", x), test(g, "greater_equal", size, tiny)),
        both(test(g, "less", size, tiny), test(g, "greater", size, zero)),
        test(g, "equal", x, zero),
    ]
    result, is_negative = mask & 3 > 0 and test(g, "isnan", x), test(g, "signbit", x)
    for n, kind in enumerate(kinds):
        below, above = mask >> 2 + n & 1, mask >> 9 - n & 1
        sign = is_negative if below else ints.negation(g, is_negative)
        result = ints.disjunction(g, result, both(kind, bool(below) if below == above else sign))
    return result


@_named("isnan isinf isfinite finite signbit __isnan __isinf __finite __signbit")
def _classify(m: Machine, instruction: Instruction, x: Value) -> Integer:
    name = str(instruction.callee)
    name = next((x for x in ("isnan", "isinf", "signbit") if x in name), "isfinite")
    return ints.from_truth(m.g, test(m.g, name, number(x)))


@_named("nan")
def _nan(m: Machine, instruction: Instruction, _: Value) -> Term:
    return access.dtype_of(instruction.type).type(np.nan)


# A NumPy scalar cannot be made from its parts in any plainer way that keeps infinities.
_JOIN = Operation(
    lambda re, im: load_module("ferrule.lax").complex(xp.asarray(re), xp.asarray(im)),
    lambda re, im: np.array([re, im]).view(np.result_type(re, np.complex64))[0],
)
_PARTS = Operation(xp.real, np.real), Operation(xp.imag, np.imag)


def of_complex(name: str, m: Machine, instruction: Instruction, *args: Value) -> Value:
    """A complex argument is two floats, apart or together, and an exponent may be an integer."""
    g = m.g
    parts = [
        number(x) for arg in args for x in (arg.values() if isinstance(arg, Aggregate) else [arg])
    ]
    real = parts[0].dtype
    dtype = np.result_type(real, np.complex64)
    if len(parts) == 3 and isinstance(parts[2], int):
        z = g.apply(_INTEGER_POWER, dtype, g.apply(_JOIN, dtype, *parts[:2]), parts[2])
    else:
        if len(parts) == 3:
            parts[2:] = (
                as_float(g, parts[2], instruction.operands[-1].type.bits, parts[0]),
                real.type(0),
            )
        numbers = [g.apply(_JOIN, dtype, *parts[n : n + 2]) for n in range(0, len(parts), 2)]
        if name in ("absolute", "angle"):
            return (
                call(g, "hypot", *parts) if name == "absolute" else call(g, "arctan2", *parts[::-1])
            )
        z = call(g, name, *numbers)
    return Aggregate((n * real.itemsize, g.apply(part, real, z)) for n, part in enumerate(_PARTS))


# --- Integers


@_named("smax smin umax umin")
def _extreme(m: Machine, instruction: Instruction, a: Value, b: Value) -> Integer:
    name, a, b = str(instruction.callee), number(a), number(b)
    comparison = Comparison(
        "gt" if "max" in name else "lt", ".u" in name, instruction.type.bits, a, b
    )
    return m.choose(ints.compare(m.g, comparison), lambda: a, lambda: b)


@_named("abs labs llabs")
def _absolute(m: Machine, instruction: Instruction, x: Value, *_: Value) -> Integer:
    x = ints.signed(m.g, number(x), instruction.type.bits)
    return m.choose(ints.against_zero(m.g, "lt", x), lambda: -x, lambda: x)


@_named("umul.with.overflow uadd.with.overflow")
def _size_of_new(m: Machine, instruction: Instruction, a: Value, b: Value) -> Value:
    """C++ computes the size of an array so. One that overflows has no bound, and is refused."""
    g, a, b, size = m.g, number(a), number(b), instruction.operands[1].type.size
    result = ints.product(g, a, b) if "mul" in str(instruction.callee) else a + b
    low, high = ints.bounds(g, result)
    if min(low, *ints.bounds(g, a), *ints.bounds(g, b)) < 0 or high >= 1 << 8 * size:
        is_negative = ints.against_zero(g, "lt", a, 8 * size)
        is_large = ints.compare(g, Comparison("ge", True, 8 * size, a, 1 << 4 * size))
        m.require(
            ints.negation(g, ints.disjunction(g, is_negative, is_large)),
            m.failure(OverflowError, "a size overflows"),
        )
    return Aggregate({0: result, size: False})


_named("expect arithmetic.fence threadlocal.address launder.invariant.group")(
    lambda m, _, x, *rest: x
)
_named("is.constant")(lambda *_: False)
_named("objectsize")(lambda *_: -1)
_named("stacksave invariant.start")(lambda *_: NULL)
_named("stackrestore invariant.end prefetch __cxa_atexit _ZNSt8ios_base4InitC1Ev")(lambda *_: 0)


# --- Memory


def _size(m: Machine, size: Value) -> Integer:
    return ints.signed(m.g, number(size), 64)


@_named("memcpy memmove")
def _copy(
    m: Machine, _: Instruction, target: Value, source: Value, size: Value, *rest: Value
) -> Value:
    access.copy(m, target, source, _size(m, size))
    return target


@_named("memset")
def _fill(
    m: Machine, _: Instruction, target: Value, byte: Value, size: Value, *rest: Value
) -> Value:
    access.fill(m, target, number(byte), _size(m, size))
    return target


def allocate(m: Machine, size: Integer, is_zeroed: bool = False) -> Pointer:
    block = m.allocate("an allocated array", size, may_be_unset=not is_zeroed)
    block.is_on_heap = True
    return Pointer(block)


_named("malloc _Znwm _Znam")(lambda m, _, size: allocate(m, _size(m, size)))
_named("aligned_alloc")(lambda m, _, alignment, size: allocate(m, _size(m, size)))
_named("calloc")(
    lambda m, _, n, size: allocate(m, ints.product(m.g, _size(m, n), _size(m, size)), True)
)


@_named("posix_memalign")
def _allocate_aligned(
    m: Machine, instruction: Instruction, target: Value, _: Value, size: Value
) -> int:
    access.store(m, target, instruction.operands[1].type, allocate(m, _size(m, size)))
    return 0


@_named("free _ZdlPv _ZdaPv _ZdlPvm _ZdaPvm")
def free(m: Machine, _: Instruction | None, pointer: Value, *size: Any) -> None:
    """Memory that another path still uses stays as it is, which spares the branch a result."""
    if not isinstance(pointer, Pointer) or pointer.block is None:
        return
    if pointer.block.is_on_heap and pointer.block.scope is m.g.scope:
        m.memory.contents.pop(pointer.block, None)
