"""The notation of formulas: names, numbers, and arithmetic with only the brackets that it needs."""

from __future__ import annotations

import enum
import re
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

_GREEK = re.compile(
    "alpha|beta|epsilon|zeta|eta|iota|kappa|mu|nu|rho|tau|chi|[Gg]amma|[Dd]elta|[Tt]heta|"
    "[Ll]ambda|[Xx]i|[Pp]i|[Ss]igma|[Uu]psilon|[Pp]hi|[Pp]si|[Oo]mega"
)
# These forms mean the same to LaTeX and to a notebook's MathJax or KaTeX.
_ESCAPES = {character: "\\" + character for character in "_%&#${} "} | {
    "\\": r"\backslash{}",
    "^": r"\hat{\ }",
    "~": r"{\sim}",
}


def escape(text: str) -> str:
    """`text` for math mode, with no character left that LaTeX would act on."""

    def escaped(character: str) -> str:
        character = character if character.isprintable() else " "
        if character in _ESCAPES:
            return _ESCAPES[character]
        plain = character.isascii() and (character.isalnum() or character in ".,()=")
        return character if plain else rf"\text{{{character}}}"

    return "".join(map(escaped, text))


def name_of(text: str) -> str:
    """A Python name as a symbol: a letter, its differential, a Greek letter or an upright word."""
    if _GREEK.fullmatch(text):
        return "\\" + text
    return text if re.fullmatch("d?[A-Za-z]", text) else rf"\mathrm{{{escape(text)}}}"


class Level(enum.IntEnum):
    """How tightly a formula holds together."""

    LOGIC = enum.auto()
    RELATION = enum.auto()
    SUM = enum.auto()
    OPEN = enum.auto()  # ends in a big operator, which would take in a factor that followed
    PRODUCT = enum.auto()
    POWER = enum.auto()
    ATOM = enum.auto()


class Formula(NamedTuple):
    """`text`, with a minus sign before it if `negative`. Signs are kept apart, so as to cancel."""

    text: str
    level: Level = Level.ATOM
    negative: bool = False

    def __str__(self) -> str:
        return "-" + self.magnitude(Level.OPEN) if self.negative else self.text

    def magnitude(self, level: Level) -> str:
        """Without its sign, in brackets unless it holds together at `level`."""
        return self.text if self.level >= level else bracketed(self.text)

    def within(self, level: Level) -> str:
        """With its sign, in brackets unless it holds together at `level`."""
        own = Level.SUM if self.negative else self.level
        return str(self) if own >= level else bracketed(str(self))


def bracketed(text: str) -> str:
    tall = re.search(r"\\(frac|sum|prod|begin|left|sqrt)", text)
    return rf"\left({text}\right)" if tall else f"({text})"


def number(value: Any) -> Formula:
    """A NumPy scalar, in the fewest digits that identify it."""
    if value.dtype.kind == "b":
        return Formula(rf"\mathrm{{{str(value).lower()}}}")
    if value.dtype.kind == "c":
        imaginary = multiply(number(value.imag), Formula(r"\mathrm{i}"))
        return add(number(value.real), imaginary) if value.real else imaginary
    text = str(value).removeprefix("-").removesuffix(".0")
    negative = bool(value < 0)
    if not np.isfinite(value):
        return Formula(r"\infty" if text == "inf" else r"\mathrm{NaN}", negative=negative)
    if len(text) > 12 and (exact := _closed_form(abs(float(value)))):
        return exact._replace(negative=negative)
    if "e" not in text:
        return Formula(text, negative=negative)
    digits, exponent = text.split("e")
    scale = Formula(f"10^{{{int(exponent)}}}", Level.POWER, negative)
    return multiply(Formula(digits), scale)


def _closed_form(value: float) -> Formula | None:
    """A simple fraction, or such a multiple of pi, that rounds to `value`."""
    for unit, symbol in ((1.0, "1"), (np.pi, r"\pi")):
        top, bottom = Fraction(value / unit).limit_denominator(100).as_integer_ratio()
        if top <= 100 and value in (top * unit / bottom, top / bottom * unit):
            above = multiply(Formula(str(top)), Formula(symbol))
            return above if bottom == 1 else divide(above, Formula(str(bottom)))
    return None


def negate(x: Formula) -> Formula:
    return x._replace(negative=not x.negative)


def add(a: Formula, b: Formula) -> Formula:
    if a.text == "0" or b.text == "0":
        return b if a.text == "0" else a
    second = "- " + b.magnitude(Level.OPEN) if b.negative else "+ " + b.magnitude(Level.SUM)
    return Formula(f"{a.within(Level.SUM)} {second}".replace("+ -", "- "), Level.SUM)


def multiply(a: Formula, b: Formula) -> Formula:
    negative = a.negative != b.negative
    if a.text == "1" or b.text == "1":
        return (b if a.text == "1" else a)._replace(negative=negative)
    # As people write them: numbers first, and a big operator last.
    if (_leads(b) and not _leads(a)) or (a.level == Level.OPEN and b.level != Level.OPEN):
        a, b = b, a
    left, right = a.magnitude(Level.PRODUCT), b.magnitude(Level.OPEN)
    words = re.search(r"\\mathrm|\\delta|(?<![a-z\\])d[A-Za-z\\{]", left + " " + right)
    gap = r" \cdot " if re.match(r"(\\frac\{)?\d", right) else r" \, " if words else " "
    return Formula(
        left + gap + right, Level.OPEN if b.level == Level.OPEN else Level.PRODUCT, negative
    )


def _leads(x: Formula) -> bool:
    return bool(re.match(r"\d|\\pi$|\\frac\{\d+\}\{\d", x.text)) and x.level >= Level.PRODUCT


def divide(a: Formula, b: Formula) -> Formula:
    if a.level == Level.OPEN and b.text.isdigit():  # a mean
        return multiply(divide(Formula("1"), b), a)
    return Formula(rf"\frac{{{a.text}}}{{{b.text}}}", Level.POWER, a.negative != b.negative)


def power(base: Formula, exponent: Formula) -> Formula:
    return Formula(f"{base.within(Level.ATOM)}^{{{exponent}}}", Level.POWER)


def call(name: str, *arguments: object) -> Formula:
    return Formula(name + bracketed(", ".join(map(str, arguments))))


def extreme(name: str, neutral: str, a: Formula, b: Formula) -> Formula:
    """A maximum or a minimum, leaving out the `neutral` infinity that a reduction starts from."""
    return a if str(b) == neutral else b if str(a) == neutral else call(name, a, b)


def infix(sign: str, level: Level, a: Formula, b: Formula) -> Formula:
    tighter = Level(level + 1)
    return Formula(f"{a.within(tighter)} {sign} {b.within(tighter)}", level)


def big_operator(sign: str, limits: str, body: Formula) -> Formula:
    if sign == r"\sum":
        return Formula(
            rf"\sum_{{{limits}}} {body.magnitude(Level.OPEN)}", Level.OPEN, body.negative
        )
    return Formula(rf"{sign}_{{{limits}}} {body.within(Level.OPEN)}", Level.OPEN)


def cases(choices: list[tuple[Formula, object]], otherwise: Formula) -> Formula:
    rows = [rf"{value} & \text{{if }} {condition}" for value, condition in choices]
    rows.append(rf"{otherwise} & \text{{otherwise}}")
    return Formula(r"\begin{cases} " + r" \\ ".join(rows) + r" \end{cases}", Level.OPEN)
