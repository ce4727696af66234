"""`to_dot`: a picture of a program as Graphviz text, with a box for each loop, branch and call."""

from __future__ import annotations

import itertools
import shutil
import subprocess
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ferrule import lax, make_program, tree_util
from ferrule.errors import located
from ferrule.extend import Equation, Params, Program
from ferrule.interpreters.arguments import leaf_names, with_most_traced


class Dot(str):
    """Graphviz text. A notebook draws it if the `dot` program is installed, and else shows it."""

    def _repr_svg_(self) -> str | None:
        program = shutil.which("dot")
        if program is None:
            return None
        drawn = subprocess.run([program, "-Tsvg"], input=self.encode(), capture_output=True)
        return drawn.stdout.decode() if drawn.returncode == 0 else None

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def to_dot(f: Callable[..., object] | Program, /, *args: object, **kwargs: object) -> Dot:
    """The data flow of `f` for these arguments, or of a program from `make_program`."""
    if isinstance(f, Program) and not args and not kwargs:
        program, names = f, list[str]()
    else:
        program, names = _traced(f, args, kwargs)
    names = ["input"] * (len(program.inputs) - len(names)) + names
    graph = _Graph()
    inputs = [
        graph.node(name, var.type, style=_END)
        for name, var in zip(names, program.inputs, strict=True)
    ]
    for source, atom in zip(graph.program(program, inputs), program.outputs, strict=True):
        graph.edge(source, graph.node("result", atom.type, style=_END))
    look = 'node [shape=box, style=rounded, fontname="Helvetica", fontsize=11, height=0.3];'
    lines = [look, 'graph [fontname="Helvetica", labeljust=l, ranksep=0.3];', *graph.lines]
    return Dot("\n".join(["digraph {", *("  " + x for x in (*lines, *graph.edges)), "}"]))


def _traced(
    f: object, args: Sequence[object], kwargs: dict[str, object]
) -> tuple[Program, list[str]]:
    """The program of a call, and the names of the arguments that are its inputs."""
    if not callable(f):
        raise TypeError(located(f"to_dot takes a function, not {f!r:.60}. Do not call it."))
    leaves, tree = tree_util.tree_flatten((args, kwargs))
    names = leaf_names(f, args, kwargs)

    def record(traced: dict[int, Any]) -> tuple[Program, list[str]]:
        def run(inputs: dict[int, Any]) -> Any:
            given: Any = tree.unflatten([inputs.get(n, leaf) for n, leaf in enumerate(leaves)])
            return f(*given[0], **given[1])

        return make_program(run)(traced), [names[n] for n in traced]

    return with_most_traced(record, leaves)


_END = ', style="rounded,filled", fillcolor="#dbe9f6"'


def _quoted(*lines: object) -> str:
    """A label that shows these lines as they are."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "\n": "\\n", "\0": ""})
    return '"' + "\\n".join(str(line).translate(escapes) for line in lines) + '"'


def _regions(params: Params) -> dict[str, Program]:
    programs = {}
    for name, value in params.items():
        if isinstance(value, Program):
            programs[name] = value
        elif isinstance(value, tuple):
            label = "branch" if name == "branches" else name
            programs |= {f"{label} {i}": x for i, x in enumerate(value) if isinstance(x, Program)}
    return programs


class _Graph:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.edges: list[str] = []  # written last: inside a box, Graphviz moves both ends there
        self._numbers = itertools.count()
        self._depth = 0

    def _write(self, line: str) -> None:
        self.lines.append("  " * self._depth + line)

    def node(self, *label: object, style: str = "") -> str:
        name = f"n{next(self._numbers)}"
        self._write(f"{name} [label={_quoted(*label)}{style}];")
        return name

    def edge(self, source: str, target: str, style: str = "") -> None:
        self.edges.append(f"{source} -> {target}{style};")

    def _open(self, title: str) -> None:
        self._write(f"subgraph cluster_{next(self._numbers)} {{")
        self._depth += 1
        self._write(f"label={_quoted(title)};")

    def _close(self) -> None:
        self._depth -= 1
        self._write("}")

    def program(self, program: Program, inputs: Sequence[str]) -> list[str]:
        """Draw a program whose inputs are these nodes, and give the nodes of its outputs."""
        nodes = dict(zip(program.inputs, inputs, strict=True))

        def read(atom: Any) -> str:
            if atom in nodes:
                return nodes[atom]
            label = atom.type if atom.type.shape else np.asarray(atom.array)
            return self.node(label, style=", shape=plaintext")

        for equation in program.equations:
            results = self._equation(equation, list(map(read, equation.inputs)))
            nodes.update(zip(equation.outputs, results, strict=True))
        return list(map(read, program.outputs))

    def _equation(self, equation: Equation, operands: list[str]) -> list[str]:
        primitive, params = equation.primitive, equation.params
        programs = _regions(params)
        if not programs:
            node = self._joining(operands, primitive.name, *(x.type for x in equation.outputs))
            return [node] * len(equation.outputs)
        detail = f"{params['length']} steps" if primitive is lax.scan_p else params.get("name")
        self._open(primitive.name if detail is None else f"{primitive.name}: {detail}")
        if primitive is lax.scan_p or primitive is lax.while_p:
            results = self._loop(params, operands, primitive is lax.while_p)
        elif list(programs) == ["program"] and len(params["program"].inputs) == len(operands):
            results = self.program(params["program"], operands)
        else:
            results = self._alternatives(equation, programs, operands)
        self._close()
        return results

    def _joining(self, sources: Sequence[str], *label: object) -> str:
        node = self.node(*label)
        for source in sources:
            self.edge(source, node)
        return node

    def _loop(self, params: Params, operands: list[str], is_while: bool) -> list[str]:
        body, start = params["body"], params["num_consts"]
        count = len(operands) - start if is_while else params["num_carry"]
        inputs = operands[:start]
        for number, (source, var) in enumerate(
            zip(operands[start:], body.inputs[start:], strict=True)
        ):
            inputs.append(self._joining([source], "carry" if number < count else "row", var.type))
        if is_while:
            self._joining(self.program(params["cond"], inputs), "go on?")
        results = self.program(body, inputs)
        for result, carry in zip(results[:count], inputs[start:], strict=False):
            self.edge(result, carry, " [style=dashed, constraint=false]")
        return results[:count] + [self._joining([y], "stack") for y in results[count:]]

    def _alternatives(
        self, equation: Equation, programs: dict[str, Program], operands: list[str]
    ) -> list[str]:
        """A box for each program, and a node for the operation that uses what they give."""
        is_cond = equation.primitive is lax.cond_p
        sources = operands[:1] if is_cond else list(operands)
        for title, program in programs.items():
            self._open(title)
            own = operands[1:] if is_cond else [self.node("input", x.type) for x in program.inputs]
            sources += self.program(program, own)
            self._close()
        label = "choose" if is_cond else equation.primitive.name
        node = self._joining(sources, label, *(x.type for x in equation.outputs))
        return [node] * len(equation.outputs)
