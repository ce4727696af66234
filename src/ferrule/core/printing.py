"""The readable form of a program."""

from __future__ import annotations

import keyword
from typing import Any

import numpy as np

from ferrule.core.program import Atom, Constant, Equation, Program, Var, regions


def format_program(program: Program) -> str:
    return "\n".join(_Printer().program("program", program))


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
