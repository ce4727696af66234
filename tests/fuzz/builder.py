"""Writes a program line by line, and traces each line to learn its type."""

import itertools
import re

import numpy as np
from fuzz.text import Function, Line, Value

from ferrule.core.errors import ConcretizationError, ShapeError

MOST_ELEMENTS = 150_000


class Unsuitable(Exception):
    """The step does not apply to the values that it picked."""


def require(condition):
    if not condition:
        raise Unsuitable


def value_of(name, array):
    if isinstance(array, (tuple, list)):
        return Value(name)
    shape = tuple(size if isinstance(size, int) else str(size) for size in array.shape)
    return Value(name, shape, array.dtype.name)


class Builder:
    """The body of one function. `scope` holds a traced array for each variable in sight."""

    def __init__(self, choose, n, dtypes, scope, values, depth=0, numbers=None):
        self.choose, self.n, self.dtypes, self.depth = choose, n, dtypes, depth
        self.scope, self.values, self.lines = scope, list(values), []
        self.numbers = numbers or itertools.count()

    def exact(self, expression, *functions, rounds=False):
        line = Line(Value(f"v{next(self.numbers)}"), expression, rounds, functions)
        try:
            exec(line.text(), self.scope)
        except (ConcretizationError, ShapeError):
            # Whether a symbolic size suits a step is for Ferrule to say.
            require(not any(isinstance(size, str) for x in self.values for size in x.shape))
            raise
        value = value_of(line.value.name, self.scope[line.value.name])
        require(value.size_at(self.n) <= MOST_ELEMENTS and value.ndim <= 4)
        self.lines.append(line._replace(value=value))
        if value.dtype:
            self.values.append(value)
        return value

    def rounded(self, expression):
        return self.exact(expression, rounds=True)

    def pick(self):
        return self.choose.choice(self.values[-3:] if self.choose.random() < 0.6 else self.values)

    def unused(self):
        """The results that nothing reads but for their type."""
        uses = "".join(line.text() for line in self.lines)
        defined = (line.value for line in self.lines if line.value.dtype)
        return [x for x in defined if not re.search(rf"\b{x}\b(?! =|\.shape|\.dtype)", uses)]

    def axis(self, x):
        require(x.ndim)
        return self.choose.randrange(x.ndim)

    def unknown(self, shape=()):
        return f"unknown({self.choose.randrange(1000)}, {shape}, {self.pick()})"

    def of_kind(self, x, kinds):
        suitable = [dtype for dtype in self.dtypes if np.dtype(dtype).kind in kinds]
        require(x.kind in kinds or suitable)
        return x if x.kind in kinds else self.converted(x, self.choose.choice(suitable))

    def converted(self, x, dtype):
        """Only values that the new dtype can hold are converted to it."""
        if x.dtype == dtype:
            return x
        source, target = x.kind, np.dtype(dtype).kind
        if source == "c" and target != "c":
            return self.converted(self.exact(f"{x}.{self.choose.choice(['real', 'imag'])}"), dtype)
        if target == "b":
            return self.exact(f"{x} > 0.3137" if source == "f" else f"{x} % 3 == 1")
        if source == "f" and target in "iu":
            signed = f"unit({x}) * 41.3"
            return self.exact(
                f"({signed if target == 'i' else f'abs({signed})'}).astype('{dtype}')"
            )
        if source in "iu" and target in "fc":
            return self.exact(f"({x} % 7).astype('{dtype}') / 4")
        return self.exact(f"{x}.astype('{dtype}')", rounds=source in "fc")

    def like(self, template, dtype=None):
        """Some value of the template's shape, made from an earlier one."""
        dtype = dtype or template.dtype
        fitting = [x for x in self.values if x.shape == template.shape and x != template]
        if fitting and self.choose.random() < 0.8:
            return self.converted(self.choose.choice(fitting[-4:]), dtype)
        x = self.pick()
        while x.ndim > template.ndim:
            x = self.rounded(f"average({x}, {self.axis(x)})")
        for axis, size in enumerate(template.shape[template.ndim - x.ndim :]):
            found = x.shape[axis]
            if isinstance(found, int) and isinstance(size, int) and found > size:
                start = self.choose.randint(0, found - size)
                x = self.exact(f"{x}[{':, ' * axis}{start}:{start + size}]")
            elif found not in (size, 1):
                x = self.rounded(f"average({x}, {axis}, True)")
        if x.shape != template.shape:
            x = self.exact(f"xp.broadcast_to({x}, {template}.shape)")
        return self.converted(x, dtype)

    def inner(self, captures=True, **parameters):
        """A builder for a function in this one; each parameter has the type of its expression."""
        scope = dict(self.scope)
        names = [f"v{next(self.numbers)}" for _ in parameters]
        scope |= {
            name: eval(x, self.scope) for name, x in zip(names, parameters.values(), strict=True)
        }
        given = [value_of(name, scope[name]) for name in names]
        values = (self.values[-3:] if captures else []) + given
        body = Builder(
            self.choose, self.n, self.dtypes, scope, values, self.depth + 1, self.numbers
        )
        return body, *given

    def function(self, parameters, result):
        name = f"f{next(self.numbers)}"
        return Function(name, ", ".join(map(str, parameters)), tuple(self.lines), str(result))
