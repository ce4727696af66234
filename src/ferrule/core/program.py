"""`Program`: a typed list of equations in the order of execution, closed over nothing."""

from __future__ import annotations

import functools
import keyword
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeAlias, TypeGuard, TypeVar, cast

import numpy as np

from ferrule.core.array import HostArray
from ferrule.core.caching import cached_property
from ferrule.core.nesting import require_depth
from ferrule.core.primitive import Params, Primitive
from ferrule.core.source import Source
from ferrule.core.types import ShapedArray

Pass = TypeVar("Pass", bound=Callable[..., Any])


class Var:
    """A value that is set once, as an input or by an equation."""

    __slots__ = ("type",)

    def __init__(self, type: ShapedArray) -> None:
        self.type = type

    def __repr__(self) -> str:
        return f"Var({self.type})"


class Constant:
    """A value that was known when the program was traced."""

    __slots__ = ("array", "type")

    def __init__(self, array: HostArray) -> None:
        self.array = array
        self.type = array.type

    def __repr__(self) -> str:
        return f"constant({self.type})" if self.type.shape else str(self.array)


Atom: TypeAlias = Var | Constant


class Equation:
    """`outputs = primitive(*inputs, **params)`, written by the user at `source`.

    `effects` holds the effectful primitives that it runs, those in its inner programs included.
    """

    __slots__ = ("effects", "inputs", "outputs", "params", "primitive", "source")

    def __init__(
        self,
        primitive: Primitive,
        inputs: Sequence[Atom],
        outputs: Sequence[Var],
        params: Params,
        source: Source,
    ) -> None:
        self.primitive = primitive
        self.inputs = tuple(inputs)
        self.outputs = tuple(outputs)
        self.params = params
        self.source = source
        self.effects = effects_of(primitive, params)

    def __repr__(self) -> str:
        return f"Equation({self.primitive.name} at {self.source})"


class Program:
    """A function of `inputs`. It is never changed once made, so `derived` caches what follows."""

    def __init__(
        self, inputs: Sequence[Var], equations: Sequence[Equation], outputs: Sequence[Atom]
    ) -> None:
        self.inputs = tuple(inputs)
        self.equations = tuple(equations)
        self.outputs = tuple(outputs)
        self.derived: dict[Any, Any] = {}

    @property
    def input_types(self) -> list[ShapedArray]:
        return [var.type for var in self.inputs]

    @property
    def output_types(self) -> list[ShapedArray]:
        return [atom.type for atom in self.outputs]

    def with_inputs(self, inputs: Sequence[Var]) -> Program:
        return Program(inputs, self.equations, self.outputs)

    def with_outputs(self, outputs: Sequence[Atom]) -> Program:
        return Program(self.inputs, self.equations, outputs)

    @cached_property
    def effects(self) -> frozenset[Primitive]:
        return _NO_EFFECTS.union(*(equation.effects for equation in self.equations))

    @cached_property
    def depth(self) -> int:
        """How many programs lie one inside another here, this one included."""
        inner = (p for e in self.equations if e.params for p in regions(e.params))
        return 1 + max((program.depth for program in inner), default=0)

    def __repr__(self) -> str:
        return "\n".join(_Printer().program("program", self))


class DeferredProgram:
    """A derivative rule as a parameter: made on first use, and not run by its equation."""

    def __init__(self, make: Callable[..., Program]) -> None:
        self._make = make
        self._made: dict[tuple[Hashable, ...], Program] = {}

    def get(self, *options: Hashable) -> Program:
        if options not in self._made:
            self._made[options] = self._make(*options)
        return self._made[options]

    def map(self, transform: Callable[[Program], Program]) -> DeferredProgram:
        return DeferredProgram(lambda *options: transform(self.get(*options)))

    def __repr__(self) -> str:
        return "<rule>"


_NO_EFFECTS: frozenset[Primitive] = frozenset()


def regions(params: Params) -> Iterator[Program]:
    """The programs that an equation runs: parameters that are one, or a tuple of them."""
    for value in params.values():
        if isinstance(value, Program):
            yield value
        elif _is_several(value):
            yield from value


def rebuild(params: Params, transform: Callable[[Program], Program]) -> Params:
    """`params`, with `transform` applied to each region, and later to each deferred rule."""

    def rebuilt(value: object) -> object:
        if isinstance(value, DeferredProgram):
            return value.map(transform)
        if _is_several(value):
            return tuple(map(transform, value))
        return transform(value) if isinstance(value, Program) else value

    return {name: rebuilt(value) for name, value in params.items()}


def _is_several(value: object) -> TypeGuard[tuple[Program, ...]]:
    return isinstance(value, tuple) and bool(value) and isinstance(value[0], Program)


def all_equations(program: Program) -> Iterator[Equation]:
    """Those of `program` and of its regions, at any depth. A shared region is visited once."""
    pending, seen = [iter(program.equations)], {program}
    while pending:
        if (equation := next(pending[-1], None)) is None:
            pending.pop()
            continue
        yield equation
        inner = [region for region in regions(equation.params) if region not in seen]
        seen.update(inner)
        pending += (iter(region.equations) for region in reversed(inner))


def effects_of(primitive: Primitive, params: Params) -> frozenset[Primitive]:
    effects = frozenset([primitive]) if primitive.effect else _NO_EFFECTS
    if params:
        for program in regions(params):
            require_depth(program.depth)  # every new equation passes through here
            effects |= program.effects
    return effects


class _Printer:
    def __init__(self) -> None:
        self._names: dict[Var, str] = {}
        self._count = 0

    def program(self, title: str, program: Program) -> list[str]:
        header = f"{title}({', '.join(map(self._define, program.inputs))}):"
        body = [line for equation in program.equations for line in self._equation(equation)]
        body.append(f"return {', '.join(map(self._use, program.outputs))}".rstrip())
        return [header, *_indent(body)]

    def _equation(self, equation: Equation) -> list[str]:
        arguments = list(map(self._use, equation.inputs))
        results = ", ".join(map(self._define, equation.outputs))
        nested: list[str] = []
        for name, value in equation.params.items():
            programs = list(regions({name: value}))
            for number, inner in enumerate(programs):
                nested += self.program(name if inner is value else f"{name}[{number}]", inner)
            if not programs:
                arguments.append(f"{name}={_format_param(value)}")
        line = f"{results}{' = ' * bool(results)}{equation.primitive.name}({', '.join(arguments)})"
        notes = ["/".join(equation.source.scopes), "effect" if equation.effects else ""]
        if any(notes):
            line += "  # " + ", ".join(filter(None, notes))
        return [line, *_indent(nested)]

    def _define(self, var: Var) -> str:
        name = ""
        while not name or keyword.iskeyword(name) or name in ("inf", "nan"):
            self._count += 1
            name, rest = "", self._count
            while rest:
                rest, letter = divmod(rest - 1, 26)
                name = chr(ord("a") + letter) + name
        self._names[var] = name
        return f"{name}: {var.type}"

    def _use(self, atom: Atom) -> str:
        return repr(atom) if isinstance(atom, Constant) else self._names.get(atom, "<undefined>")


def _format_param(value: Any) -> str:
    return str(value) if isinstance(value, np.dtype) else repr(value)


def _indent(lines: list[str]) -> list[str]:
    return ["  " + line for line in lines]


def cached_on_program(derive: Pass) -> Pass:
    """Remember `derive(program, *options)`, so that a call is transformed and compiled once."""

    @functools.wraps(derive)
    def cached(program: Program, *options: Any) -> Any:
        key = (derive, *(tuple(x) if isinstance(x, list) else x for x in options))
        if key not in program.derived:
            program.derived[key] = derive(program, *options)
        return program.derived[key]

    return cast(Pass, cached)
