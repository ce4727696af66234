"""A random program is Python text, so that a failing one can be read, shrunk and run again."""

import re
import textwrap
import zlib
from typing import NamedTuple

import numpy as np
from fuzz import prelude

import ferrule
from ferrule.core.dims import symbol


class Value(NamedTuple):
    """A variable. A size is an integer, or text in `n`. A tuple of arrays has no dtype."""

    name: str
    shape: tuple = ()
    dtype: str | None = None

    def __str__(self):
        return self.name

    @property
    def ndim(self):
        return len(self.shape)

    @property
    def kind(self):
        return np.dtype(self.dtype).kind

    def shape_at(self, n):
        return tuple(eval(str(size), {"n": n}) for size in self.shape)

    def size_at(self, n):
        return int(np.prod(self.shape_at(n)))

    def draw(self, seed, n):
        rng = np.random.default_rng([seed, zlib.crc32(self.name.encode())])
        real, imaginary = rng.normal(size=(2, *self.shape_at(n)))
        by_kind = {"b": real > 0, "i": 20 * real, "u": 20 * abs(real), "c": real + 1j * imaginary}
        return np.asarray(by_kind.get(self.kind, real)).astype(self.dtype)


class Line(NamedTuple):
    """`value = expression`, after the `functions` that it calls. It `rounds` unless it is exact."""

    value: Value
    expression: str
    rounds: bool = False
    functions: tuple = ()

    def text(self, jitter=False):
        expression = f"jitter({self.expression})" if jitter and self.rounds else self.expression
        return "".join(f.text(jitter) for f in self.functions) + f"{self.value} = {expression}\n"


class Function(NamedTuple):
    name: str
    parameters: str
    lines: tuple
    result: str

    def text(self, jitter=False):
        body = "".join(line.text(jitter) for line in self.lines) + f"return {self.result}\n"
        return f"def {self.name}({self.parameters}):\n{textwrap.indent(body, '    ')}"


class Case(NamedTuple):
    """A program, the size that `n` stands for, and its transformations, innermost first."""

    seed: int
    n: int
    arguments: tuple
    lines: tuple
    results: tuple
    stack: tuple = ()

    def text(self, jitter=False):
        parameters, results = (", ".join(map(str, x)) for x in (self.arguments, self.results))
        return Function("program", parameters, self.lines, f"[{results}]").text(jitter)

    def function(self, jitter=None, scope=None):
        """With `jitter`, each result that rounds goes through it."""
        scope = (scope or new_scope()) | {"jitter": jitter}
        exec(compile(self.text(jitter is not None), f"<seed {self.seed}>", "exec"), scope)
        return scope["program"]

    def types(self):
        return [
            ferrule.ShapeDtypeStruct([symbol(n) if n == "n" else n for n in x.shape], x.dtype)
            for x in self.arguments
        ]

    def draw(self, n=None, example=0):
        size = self.n if n is None else n
        return [value.draw(self.seed + example, size) for value in self.arguments]

    def __str__(self):
        types = (f"{x}: {x.dtype}[{', '.join(map(str, x.shape))}]" for x in self.arguments)
        stack = " of ".join([*self.stack[::-1], "program"])
        return f"# seed {self.seed}: {stack}, n = {self.n}\n# {'; '.join(types)}\n{self.text()}"


def new_scope():
    return {name: getattr(prelude, name) for name in prelude.__all__}


def names_in(text):
    return set(re.findall(r"\b[av]\d+\b", text))
