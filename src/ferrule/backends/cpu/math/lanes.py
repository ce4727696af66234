"""Lets formulas be written as formulas: `x * x + 1` on `Lanes` emits the two instructions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from ferrule.backends.llvm.builder import Function, Type, Value, constant, constant_number
from ferrule.backends.llvm.target import target

Operand: TypeAlias = "Lanes | float"

# A polynomial's coefficients, lowest degree first, for "float" and for "double".
Coefficients: TypeAlias = Mapping[str, Sequence[float]]


class Format(NamedTuple):
    """The layout of a floating-point number."""

    fraction_bits: int
    max_exponent: int  # also the bias


_FORMATS = {"float": Format(23, 127), "double": Format(52, 1023)}
_FLOATS_BY_WIDTH = {16: "half", 32: "float", 64: "double"}


class Lanes:
    """A scalar or vector in a function being written. A Python number stands for a constant."""

    __slots__ = ("function", "signed", "value")

    def __init__(self, function: Function, value: Value, signed: bool = True) -> None:
        self.function = function
        self.value = value
        self.signed = signed

    @property
    def type(self) -> Type:
        return self.value.type

    @property
    def is_float(self) -> bool:
        return self.type.scalar in _FLOATS_BY_WIDTH.values()

    @property
    def format(self) -> Format:
        return _FORMATS[self.type.scalar]

    @property
    def known(self) -> float | None:
        """The number in every lane, if this is a constant."""
        return constant_number(self.value)

    def wrap(self, value: Value) -> Lanes:
        return Lanes(self.function, value, self.signed)

    def like(self, other: Operand) -> Lanes:
        """`other`, made a constant of this type if it is a Python number."""
        return other if isinstance(other, Lanes) else self.wrap(constant(other, self.type))

    def by_precision(self, single: float, double: float) -> float:
        return single if self.type.scalar == "float" else double

    def cast(self, op: str, scalar: str) -> Lanes:
        return self.wrap(self.function.cast(op, self.value, scalar))

    def as_bits(self) -> Lanes:
        return self.cast("bitcast", f"i{self.type.bits}")

    def as_float(self) -> Lanes:
        return self.cast("bitcast", _FLOATS_BY_WIDTH[self.type.bits])

    def binary(self, op: str, other: Operand) -> Lanes:
        return self.wrap(self.function.binary(op, self.value, self.like(other).value))

    def compare(self, predicate: str, other: Operand) -> Lanes:
        return self.wrap(self.function.compare(predicate, self.value, self.like(other).value))

    def intrinsic(self, name: str, *others: Operand) -> Lanes:
        values = [self.like(other).value for other in others]
        return self.wrap(self.function.intrinsic(name, self.value, *values))

    def equals(self, other: Operand) -> Lanes:
        return self.compare("fcmp oeq" if self.is_float else "icmp eq", other)

    def differs(self, other: Operand) -> Lanes:
        return self.compare("fcmp une" if self.is_float else "icmp ne", other)

    def is_nan(self) -> Lanes:
        return self.compare("fcmp uno", self)

    def at_most(self, limit: float) -> Lanes:
        """Clamp from above. NaN passes through."""
        return where(self > limit, limit, self)

    def at_least(self, limit: float) -> Lanes:
        """Clamp from below. NaN passes through."""
        return where(self < limit, limit, self)

    def sqrt(self) -> Lanes:
        return self.intrinsic("sqrt")

    def with_sign_of(self, other: Lanes) -> Lanes:
        return self.intrinsic("copysign", other)

    def _order(self, relation: str, other: Operand) -> Lanes:
        family = "fcmp o" if self.is_float else "icmp s" if self.signed else "icmp u"
        return self.compare(family + relation, other)

    def __lt__(self, other: Operand) -> Lanes:
        return self._order("lt", other)

    def __le__(self, other: Operand) -> Lanes:
        return self._order("le", other)

    def __gt__(self, other: Operand) -> Lanes:
        return self._order("gt", other)

    def __ge__(self, other: Operand) -> Lanes:
        return self._order("ge", other)

    def __add__(self, other: Operand) -> Lanes:
        return self.binary("fadd" if self.is_float else "add", other)

    def __sub__(self, other: Operand) -> Lanes:
        return self.binary("fsub" if self.is_float else "sub", other)

    def __rsub__(self, other: float) -> Lanes:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Lanes:
        return self.binary("fmul" if self.is_float else "mul", other)

    def __truediv__(self, other: Operand) -> Lanes:
        return self.binary("fdiv", other)

    def __rtruediv__(self, other: float) -> Lanes:
        return self.like(other) / self

    def __neg__(self) -> Lanes:
        if self.is_float:
            return self.wrap(self.function.emit(f"fneg {self.value}", self.type))
        return 0 - self

    def __abs__(self) -> Lanes:
        if self.is_float:
            return self.intrinsic("fabs")
        return self.intrinsic("smax", -self) if self.signed else self

    def __invert__(self) -> Lanes:
        return self ^ -1

    def __and__(self, other: Operand) -> Lanes:
        return self.binary("and", other)

    def __or__(self, other: Operand) -> Lanes:
        return self.binary("or", other)

    def __xor__(self, other: Operand) -> Lanes:
        return self.binary("xor", other)

    def __lshift__(self, other: Operand) -> Lanes:
        return self.binary("shl", other)

    def __rshift__(self, other: Operand) -> Lanes:
        """Shift zeros in, whatever the sign."""
        return self.binary("lshr", other)


def where(condition: Lanes, on_true: Operand, on_false: Operand) -> Lanes:
    """Choose in each lane. One of the choices may be a Python number."""
    model = on_true if isinstance(on_true, Lanes) else on_false
    assert isinstance(model, Lanes)
    choices = model.like(on_true).value, model.like(on_false).value
    return model.wrap(model.function.select(condition.value, *choices))


def multiply_add(a: Lanes, b: Operand, c: Operand) -> Lanes:
    """`a * b + c`, with one rounding where the host can do that, and otherwise two."""
    return a.intrinsic("fmuladd", b, c)


def polynomial(x: Lanes, table: Coefficients) -> Lanes:
    """Horner's rule. A long polynomial takes two terms a step, which halves the wait."""
    terms: list[Operand] = list(table[x.type.scalar])
    if len(terms) > 6:
        pairs = [multiply_add(x, b, a) for a, b in zip(terms[::2], terms[1::2], strict=False)]
        terms, x = [*pairs, *terms[2 * len(pairs) :]], x * x
    total = x.like(terms.pop())
    for term in reversed(terms):
        total = multiply_add(total, x, term)
    return total


def out_of_line(name: str, formula: Callable[..., Lanes], *operands: Lanes) -> Lanes:
    """Call `formula` as a function, which is written once for each module and type."""
    first = operands[0]
    module, name = first.function.module, f"ferrule.{name}.{first.type.suffix}"
    if name not in module.functions:
        callee = module.function(name, str(first.type), [x.type for x in operands])
        callee.ret(formula(*[Lanes(callee, x, first.signed) for x in callee.parameters]).value)
    return first.wrap(first.function.call(name, first.type, *[x.value for x in operands]))


def call_libm(name: str, *operands: Lanes) -> Lanes:
    """Apply a function of the C library to each lane in turn."""
    type = operands[0].type
    symbol = name + "f" if type.scalar == "float" else name

    def each_lane(*vectors: Lanes) -> Lanes:
        f = vectors[0].function
        results = f.alloca(type)
        with f.count(0, type.lanes) as lane:
            result = f.call(symbol, Type(type.scalar), *[f.extract(x.value, lane) for x in vectors])
            f.store(result, f.offset(results, type.scalar, lane))
        return Lanes(f, f.load(results, type))

    return out_of_line(f"libm.{name}", each_lane, *operands)


def except_where(is_rare: Lanes, usual: Lanes, alternative: Callable[[], Lanes]) -> Lanes:
    """`where(is_rare, alternative(), usual)`, with the alternative skipped if no lane needs it."""
    f = usual.function
    before = f.label
    with f.when(f.any_lane(is_rare.value), rare=True):
        # The other lanes keep their values: no result may depend on its neighbours.
        patched = where(is_rare, alternative(), usual)
        incoming = {before: usual.value, f.label: patched.value}
    return usual.wrap(f.phi(incoming))


def fits_avx512(x: Lanes) -> bool:
    """Whether `avx512` applies to `x`."""
    return x.type.lanes * x.type.bits >= 128 and "avx512vl" in target().processor.features


def avx512(name: str, *operands: Lanes, immediate: int | None = None) -> Lanes:
    """Apply an AVX-512 floating-point instruction, a register at a time."""
    x = operands[0]
    f, lanes, width = x.function, x.type.lanes, x.type.lanes * x.type.bits
    if width > 512:
        halves = []
        for numbers in range(lanes // 2), range(lanes // 2, lanes):
            parts = [x.wrap(f.shuffle(whole.value, None, numbers)) for whole in operands]
            halves.append(avx512(name, *parts, immediate=immediate).value)
        return x.wrap(f.shuffle(halves[0], halves[1], range(lanes)))
    arguments = [operand.value for operand in operands]
    if immediate is not None:
        arguments.append(constant(immediate, Type("i32")))
    every_lane = constant(-1, Type(f"i{max(8, lanes)}"))
    arguments += [x.like(0).value, every_lane]
    if width == 512:
        current_rounding = 4
        arguments.append(constant(current_rounding, Type("i32")))
    packing = "ps" if x.type.scalar == "float" else "pd"
    return x.wrap(f.call(f"llvm.x86.avx512.mask.{name}.{packing}.{width}", x.type, *arguments))
