"""Writing a StableHLO function, one operation at a time.

The builder is a trace, and its values are tracers. So a lowering may mix StableHLO's own
operations, through `operation`, with any of Ferrule's, which are lowered in turn.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ferrule.backends.xla import syntax
from ferrule.core.array import Array, HostArray
from ferrule.core.errors import ConcretizationError
from ferrule.core.program import Program
from ferrule.core.source import current_source, located
from ferrule.core.trace import Trace, Tracer, active_trace, escaped
from ferrule.core.types import ShapedArray

# XLA would spend long parsing and folding a constant of more elements than this.
_LARGEST_LITERAL = 4096


class Value(Tracer):
    """An array in the function being written."""

    __slots__ = ("label",)

    def __init__(self, owner: Builder, label: str, type: ShapedArray) -> None:
        self.owner, self.label, self.type, self.weak = owner, label, type, False

    def _concrete(self, purpose: str) -> np.ndarray:
        raise ConcretizationError(located(f"{purpose} needs a value that XLA has yet to compute."))


# The lines of the body of a loop, a branch or a reduction.
Region: TypeAlias = list[str]


class Builder(Trace):
    """Effects are chained by `token`, so that XLA runs them in the order they were written.

    `platform` is None for a module that must run anywhere. With `passes_constants`, large
    constants are not written out but listed in `constants`, to follow the program's operands.
    """

    def __init__(self, platform: str | None, passes_constants: bool = False) -> None:
        super().__init__("the XLA back end")
        self.platform = platform
        self.parameters: list[Value] = []
        self.constants: list[tuple[HostArray, Value]] = []
        self.lines: list[str] = []
        self.token: str | None = None
        self.primitive_name = "constant"
        self._passes_constants = passes_constants
        self._numbers = itertools.count()
        self._literals: dict[Any, tuple[Array, Value]] = {}

    def new_value(self, type: ShapedArray) -> Value:
        return Value(self, f"%v{next(self._numbers)}", type)

    def parameter(self, type: ShapedArray) -> Value:
        self.parameters.append(self.new_value(type))
        return self.parameters[-1]

    def value(self, x: Array) -> Value:
        """`x` in this function, which writes it out if it is a constant."""
        if isinstance(x, Tracer):
            if isinstance(x, Value) and x.owner is self:
                return x
            raise escaped(x)
        assert isinstance(x, HostArray)
        if self._passes_constants and x.size > _LARGEST_LITERAL:
            return self._passed(x)
        key = id(x) if x.shape else (x.dtype, x.values.tobytes())
        if key not in self._literals:
            (literal,) = self.operation("constant", [], [x.type], value=syntax.dense(x.values))
            self._literals[key] = x, literal
        return self._literals[key][1]

    def _passed(self, x: HostArray) -> Value:
        for known, value in self.constants:
            if known is x:
                return value
        self.constants.append((x, self.new_value(x.type)))
        return self.constants[-1][1]

    def operation(
        self,
        name: str,
        operands: Sequence[Array],
        types: Sequence[ShapedArray],
        /,
        *regions: Region,
        takes_token: bool = False,
        gives_token: bool = False,
        **attributes: str,
    ) -> list[Value]:
        """Write `stablehlo.<name>`. The token comes after the operands, and after the results."""
        inputs = self._typed(operands, takes_token)
        results, text = self._defined(types, gives_token)
        outputs = self._typed(results, gives_token)
        text += f'"stablehlo.{name}"({", ".join(label for label, _ in inputs)})'
        for number, region in enumerate(regions):
            self.lines += [text + (", {" if number else " ({"), *region]
            text = "})" if number == len(regions) - 1 else "}"
        if attributes:
            text += f" {{{', '.join(f'{key} = {x}' for key, x in attributes.items())}}}"
        signature = " -> ".join(f"({', '.join(t for _, t in side)})" for side in (inputs, outputs))
        self._end_line(f"{text} : {signature}")
        return results

    def verbatim(self, text: str, types: Sequence[ShapedArray], gives_token: bool) -> list[Value]:
        """Write an operation that is already spelled out, all but for its results."""
        results, names = self._defined(types, gives_token)
        self._end_line(names + text)
        return results

    def region(
        self,
        types: Sequence[ShapedArray],
        body: Callable[..., Sequence[Array]],
        takes_token: bool = False,
        gives_token: bool = False,
    ) -> Region:
        """What `body` writes, given values of `types`. It may use values from outside."""
        if takes_token or gives_token:
            self.current_token()
        outside = self.lines, self.token, self._literals
        self.lines, self._literals = [], {}
        if takes_token:
            self.token = f"%t{next(self._numbers)}"
        arguments = list(map(self.new_value, types))
        header = ", ".join(map(": ".join, self._typed(arguments, takes_token)))
        results = body(*arguments)
        self.operation("return", results, [], takes_token=gives_token)
        lines = [f"^entry({header}):"] * bool(header) + [f"  {line}" for line in self.lines]
        self.lines, self.token, self._literals = outside
        return lines

    def needs_token(self, program: Program) -> bool:
        """Whether a loop or a branch that runs `program` must carry the token."""
        raise NotImplementedError

    def current_token(self) -> str:
        if self.token is None:
            self.operation("after_all", [], [], gives_token=True)
        assert self.token is not None
        return self.token

    def module_text(self, name: str, results: Sequence[Array]) -> str:
        """The whole module, whose function `main` returns `results`."""
        outputs = self._typed(results, False)
        labels, types = (", ".join(pair[side] for pair in outputs) for side in (0, 1))
        inputs = [*self.parameters, *(value for _, value in self.constants)]
        header = ", ".join(map(": ".join, self._typed(inputs, False)))
        body = [*self.lines, f"return {labels} : {types}" if outputs else "return"]
        return "\n".join(
            [
                f"module @{syntax.quoted(name)} {{",
                f"  func.func public @main({header}) -> ({types}) {{",
                *(f"    {line}" for line in body),
                "  }\n}\n",
            ]
        )

    def _defined(self, types: Sequence[ShapedArray], with_token: bool) -> tuple[list[Value], str]:
        """New values, and the start of the line that defines them."""
        results = list(map(self.new_value, types))
        if with_token:
            self.token = f"%t{next(self._numbers)}"
        labels = ", ".join(label for label, _ in self._typed(results, with_token))
        return results, f"{labels} = " if labels else ""

    def _end_line(self, text: str) -> None:
        self.lines.append(f"{text} {syntax.location(current_source(), self.primitive_name)}")

    def _typed(self, arrays: Sequence[Array], with_token: bool) -> list[tuple[str, str]]:
        pairs = [(self.value(x).label, syntax.tensor_type(x.type)) for x in arrays]
        return [*pairs, (self.current_token(), syntax.TOKEN)] if with_token else pairs


def current_builder() -> Builder:
    builder = active_trace.get()
    assert isinstance(builder, Builder)
    return builder


def operation(
    name: str, operands: Sequence[Array], type: ShapedArray, /, *regions: Region, **attributes: str
) -> Array:
    """Write an operation that has one result."""
    builder = current_builder()
    return builder.operation(
        name, operands, [type], *regions, takes_token=False, gives_token=False, **attributes
    )[0]


def scalar_region(dtypes: Sequence[np.dtype[Any]], function: Callable[..., Array]) -> Region:
    """The body of a reduction, a scatter or a sort."""
    types = [ShapedArray((), dtype) for dtype in dtypes]
    return current_builder().region(types, lambda *scalars: [function(*scalars)])
