"""Whether the function that a source declares fits the call that Ferrule will make.

Only the compiler knows what a type's name stands for. So it compiles a probe: a table with a word
for the result and for each argument, which is then read from the object code.
"""

from __future__ import annotations

import struct
from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from ferrule.errors import located
from ferrule.extend import Size

# A table starts with this, and then the number of words.
_MARK = b"ferrule:declared"
_MARK_WORDS = ", ".join(f"{word}u" for word in struct.unpack("4I", _MARK))


class Declared(NamedTuple):
    """An argument's type, or if it is a `pointer`, that of the numbers which it points to.

    `kind` is "i" for any integer, "f" for a float or the parts of a complex number, "p" for a
    pointer, "s" for a struct, and "v" for `void`, `char` and what else may stand for any bytes.
    The `size` of a struct that is pointed to is its alignment. Of "?", only the size is known.
    """

    kind: str
    size: int
    pointer: bool = False
    const: bool = False
    in_struct: bool = False

    def __str__(self) -> str:
        floats = {2: "half", 4: "float", 8: "double"}
        names = {"i": f"int{8 * self.size}_t", "f": floats.get(self.size, "long double")}
        name = (names | {"p": "void *", "s": "struct", "v": "void", "?": f"{self.size} bytes"})[
            self.kind
        ]
        return "const " * self.const + name + " *" * self.pointer


class Passed(NamedTuple):
    """An argument of the call. The dtype of a `Handle` is None.

    `position` is its place in Ferrule's own order, and `shape` the core shape of an array.
    A constant has its text for a `name`.
    """

    role: Literal["operand", "result", "scratch", "size", "value", "status", "constant"]
    name: str
    dtype: np.dtype[Any] | None
    position: int = -1
    shape: tuple[Size, ...] = ()

    @property
    def is_array(self) -> bool:
        return self.role in ("operand", "result", "scratch")

    def __str__(self) -> str:
        if self.role == "constant":
            return self.name
        if self.dtype is None:
            return f"void *{self.name}"
        const = "const " * (self.role == "operand")
        star = "*" * (self.is_array or self.role == "status")
        return f"{const}{c_type(self.dtype)} {star}{self.name}"


def c_type(dtype: np.dtype[Any]) -> str:
    if dtype.kind == "c":
        return f"{c_type(np.finfo(dtype).dtype)} complex"
    names = {"bool": "bool", "float16": "_Float16", "float32": "float", "float64": "double"}
    return names.get(dtype.name, f"{dtype}_t")


def require_fit(
    symbol: str,
    signature: str,
    passed: Sequence[Passed],
    declared: Sequence[Declared],
    declaration: str,
    on_device: bool,
    returned: Passed | None = None,
) -> None:
    """`declared` starts with the result, and `declaration` is how the source puts it.

    `returned` is the result that the function is to give as its value, if any.
    """
    result, *arguments = declared
    is_status = not result.pointer and result.kind == "i" and result.size >= 4
    if len(arguments) != len(passed):
        reason = f"It takes {len(arguments)} arguments, and is given {len(passed)}"
    elif misfits := [
        f"{x.name} is declared as {found}"
        for x, found in zip(passed, arguments, strict=True)
        if not _fits(x, found, on_device)
    ]:
        reason = ", ".join(misfits)
    elif returned is not None and not _is_number(returned, result):
        reason = f"{returned.name} is not among the arguments, nor is it what the function returns"
    elif not (on_device or returned or is_status or result == Declared("v", 0)):
        reason = "It must return nothing, a result, or an int that is 0 when it succeeds"
    else:
        return
    returns = c_type(returned.dtype) if returned and returned.dtype else "int"
    call = f"{'void' if on_device else returns} {symbol}({', '.join(map(str, passed))})"
    raise misfit(symbol, signature, call, declaration, reason, has_order=not on_device)


def misfit(
    symbol: str, signature: str, call: str, declaration: str, reason: str, has_order: bool = True
) -> TypeError:
    return TypeError(
        located(
            f"the kernel {symbol} does not fit the signature {signature}.\n"
            f"  Ferrule calls:       {call}\n"
            f"  The source declares: {declaration}\n"
            f"{reason}. Change the declaration, or else the signature, {'order=, ' * has_order}"
            "dtype=, scratch= or params=."
        )
    )


def _is_number(passed: Passed, found: Declared) -> bool:
    """Whether `found` is the one number that an operand or a result holds."""
    assert passed.dtype is not None
    kind = {"f": "f", "c": "complex"}.get(passed.dtype.kind, "i")
    is_scalar = not passed.shape and passed.dtype != np.float16
    return is_scalar and found._replace(const=False) == Declared(kind, passed.dtype.itemsize)


def _fits(passed: Passed, found: Declared, on_device: bool) -> bool:
    dtype = passed.dtype
    if found.kind == "?":
        return found.size == (dtype.itemsize if dtype is not None and passed.role == "value" else 8)
    if dtype is None:
        return found.pointer or (found.kind in "is" and found.size == 8)
    kind = "f" if dtype.kind in "fc" else "i"
    size = dtype.itemsize // 2 if dtype.kind == "c" else dtype.itemsize
    if passed.role in ("size", "status", "constant"):
        is_integer = found.kind == "i" and found.size <= 8 and not found.in_struct
        return is_integer and dtype.kind == "i" and (found.pointer or passed.role != "status")
    if passed.role == "value":
        if found.pointer:
            return not on_device and found.kind == kind and found.size == size
        # The host passes what is narrower than an int as an int. A launch packs it.
        widest = size if on_device else max(size, 4)
        is_complex = found.kind == "f" and found.in_struct and not on_device
        return found.kind in (kind, "s") and size <= found.size <= widest and not is_complex
    if not found.pointer:
        return not on_device and passed.role == "operand" and _is_number(passed, found)
    if passed.role == "scratch" or found.kind == "v" or (found.in_struct and dtype == np.uint8):
        return True
    if found.kind == "s":
        return found.size >= size
    # Few compilers have a type for float16.
    return found.size == size and found.kind in (kind, "i" if dtype == np.float16 else kind)


def read_table(code: bytes) -> list[Declared] | None:
    """What a probe has left in its object code."""
    _, mark, table = code.partition(_MARK)
    if not mark:
        return None
    (count,) = struct.unpack_from("I", table)
    words = struct.unpack_from(f"{count}I", table, 4)
    return [
        Declared(chr(x >> 8 & 255), x >> 16, *(x & bit > 0 for bit in (1, 2, 4))) for x in words
    ]


def c_probe(function: str, names: Sequence[str], handles: Collection[int]) -> str:
    """A body for a C function with these parameters. The types of `handles` may be incomplete."""
    choose, classify = "__builtin_choose_expr", "__builtin_classify_type"

    def same(a: str, b: str) -> str:
        return f"__builtin_types_compatible_p(__typeof__({a}), __typeof__({b}))"

    def number(x: str) -> str:
        classes = {1: "i", 2: "i", 3: "i", 4: "i", 5: "p", 8: "f", 9: "f", 12: "s", 13: "s"}
        kind = "".join(f"{classify}({x}) == {n} ? '{k}' : " for n, k in classes.items())
        size = f"{classify}({x}) == 9 ? sizeof({x}) / 2 : __alignof__(__typeof__({x}))"
        has_parts = f"{classify}({x}) / 2 == 6 || {classify}({x}) == 9"
        return f"({kind}'v') << 8 | ({size}) << 16 | ({has_parts}) << 2"

    call = f"{function}({', '.join(names)})"
    result = number(f"{choose}({same(call, 'void')}, 0.0, {call})")
    lines, words = [], [f"{same(call, 'void')} ? 'v' << 8 : {result}"]
    for n, x in enumerate(names):
        word = f"{classify}({x}) == 5 ? 'v' << 8 | 1 : {number(x)}"
        if n not in handles:
            given, p = f"ferrule_{n}", f"ferrule_{n}_0"
            lines += [
                f"__typeof__({choose}({classify}({x}) == 5, {x}, (char *)0)) {given};",
                f"__typeof__({choose}({same(f'*{given}', 'void')}, (char *)0, {given})) {p};",
            ]
            for depth in range(1, 5):  # through the rows of `double x[][3][3]`
                is_array = f"{classify}(*{p}) == 5 && !{same(f'*{p}', f'(0, *{p})')}"
                lines += [f"__typeof__({choose}({is_array}, (0, *{p}), {p})) ferrule_{n}_{depth};"]
                p = f"ferrule_{n}_{depth}"
            const = same(given, f"const __typeof__(*{given}) *")
            pointee = f"{same(f'*{p}', 'char')} ? 'v' << 8 : {number(f'*{p}')}"
            word = f"{classify}({x}) == 5 ? ({pointee}) | {const} << 1 | 1 : {number(x)}"
        words.append(word)
    table = f"{_MARK_WORDS}, {len(words)}, {', '.join(words)}"
    lines.append(f"static const unsigned ferrule_table[] __attribute__((used)) = {{{table}}};")
    return "\n".join(["{", *lines, "}"])


_INTEGERS = ["bool", "signed char", "unsigned char"] + [
    f"{sign} {width}"
    for sign in ("", "unsigned")
    for width in ("short", "int", "long", "long long")
]
_CPP_PROBE = """
extern "C++" { namespace ferrule_probe {
template <int kind, int size> struct Is { static const unsigned word = kind << 8 | size << 16; };
template <class T, bool = __is_class(T) || __is_union(T)>
struct Number : Is<__is_enum(T) ? 'i' : 'v', sizeof(T)> {};
template <class T> struct Number<T *, false> : Is<'p', 8> {};
template <class T, bool b> struct Number<const T, b> : Number<T> {};
template <class T, int n> struct Number<T[n], false> : Number<T> {};
template <class T, int n> struct Number<const T[n], false> : Number<T> {};
NUMBERS
template <class T> DEVICE Number<typename T::value_type> member(int);
template <class T> DEVICE Number<decltype(T::x)> member(long);
template <class T> DEVICE Is<'s', alignof(T)> member(...);
template <class T> struct Struct { static const unsigned word = decltype(member<T>(0))::word | 4; };
template <class T> struct Number<T, true> : Struct<T> {};
template <class T> struct Number<const T, true> : Struct<T> {};
template <class T, int = sizeof(T)> DEVICE Number<T> pointee(int);
template <class T> DEVICE Is<'v', 1> pointee(...);

template <class T> struct Argument
    : Is<__is_class(T) ? 's' : (Number<T>::word >> 8 & 255), sizeof(T)> {};
template <> struct Argument<void> : Is<'v', 0> {};
template <> struct Argument<char> : Is<'i', 1> {};
template <class T> struct Argument<T *> {
    static const unsigned word = decltype(pointee<T>(0))::word | 1;
};
template <class T> struct Argument<const T *> {
    static const unsigned word = Argument<T *>::word | 2;
};
template <class T> struct Argument<T &> : Argument<T *> {};
template <class... T> struct Table {
    unsigned words[5 + sizeof...(T)] = {MARK, sizeof...(T), Argument<T>::word...};
};
template <class R, class... T> DEVICE Table<R, T...> table(R (*)(T...));
} }
DEVICE decltype(ferrule_probe::table(&FUNCTION)) ferrule_table{};
"""


def cpp_probe(function: str, on_device: bool) -> str:
    """What to put after the declaration of a function in C++ or CUDA."""
    kinds = dict.fromkeys(_INTEGERS, "i") | {"float": "f", "double": "f"}
    if not on_device:
        kinds["long double"] = "f"
    numbers = [
        f"template <> struct Number<{x}> : Is<'{k}', sizeof({x})> {{}};" for x, k in kinds.items()
    ]
    return (
        _CPP_PROBE.replace("NUMBERS", "\n".join(numbers))
        .replace("MARK", _MARK_WORDS)
        .replace("DEVICE", "__device__" * on_device)
        .replace("FUNCTION", function)
    )
