"""The readable form of loop IR, which `jit(f).lower(...).as_text()` shows."""

from __future__ import annotations

from collections import Counter

from ferrule.backends.cpu.ir import expressions as ex
from ferrule.backends.cpu.ir import statements as st
from ferrule.backends.cpu.ir.buffers import Buffer, Role
from ferrule.backends.cpu.ir.contractions import Contraction
from ferrule.backends.cpu.ir.expressions import Expr, Indices
from ferrule.core.types import ShapedArray

_INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "term": "*",
    "div": "/",
    "floor_div": "//",
    "mod": "%",
}
_INFIX |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_INFIX |= {"and": "&", "or": "|", "xor": "^", "shift_left": "<<", "shift_right": ">>"}
_LONGEST_TERM = 48


def format_routine(routine: st.Routine) -> str:
    printer = _Printer()
    inputs, outputs = (
        ", ".join(map(printer.declare, b)) for b in (routine.inputs, routine.outputs)
    )
    body = printer.block(routine.body)
    others = [printer.declare(b) for b in printer.names if b.role in (Role.SCRATCH, Role.CONSTANT)]
    return "\n".join([f"routine({inputs}) -> ({outputs}):", *_indent(others + body)])


def _indent(lines: list[str]) -> list[str]:
    return ["  " + line for line in lines]


class _Printer:
    def __init__(self) -> None:
        self.names: dict[Buffer, str] = {}
        self._counts: Counter[str] = Counter()
        self._texts: dict[Expr, str] = {}

    def _new_name(self, prefix: str) -> str:
        self._counts[prefix] += 1
        return f"{prefix}{self._counts[prefix] - 1}"

    def name(self, buffer: Buffer) -> str:
        if buffer not in self.names:
            self.names[buffer] = self._new_name(buffer.role.value)
        return self.names[buffer]

    def declare(self, buffer: Buffer) -> str:
        text = f"{self.name(buffer)}: {ShapedArray(buffer.shape, buffer.dtype)}"
        if buffer.window is not None:
            text += f" holding {list(buffer.held_shape)}"
        if buffer.order is not None and list(buffer.order) != sorted(buffer.order):
            text += f" in order {buffer.order}"
        return text + " on the stack" * buffer.on_stack

    def block(self, block: st.Block) -> list[str]:
        return [line for statement in block for line in self._statement(statement)]

    def _statement(self, statement: st.Statement) -> list[str]:
        name = self.name
        match statement:
            case st.Nest():
                return self._nest(statement)
            case st.Loop(counter, body):
                step = self._texts[counter] = self._new_name("step")
                span = "tile" if statement.tiled else self._range(counter)
                return [f"for {step} in {span}:", *_indent(self.block(body))]
            case st.While(test, flag, body):
                lines = [*self.block(test), f"if not {name(flag)}: break", *self.block(body)]
                return ["while True:", *_indent(lines)]
            case st.Branch(selector, (body, _), Expr() as counter):
                head, *lines = self.block((st.Loop(counter, body),))
                return [f"if {head[4:].replace(' in ', f' := {name(selector)} is in ', 1)}", *lines]
            case st.Branch(selector, cases):
                lines = []
                for number, case in enumerate(cases):
                    lines += [f"if {name(selector)} == {number}:", *_indent(self.block(case))]
                return lines
            case st.Check((index, _), size, position=Buffer() as position):
                return [f"{name(position)} = check that {name(index)} indexes an axis of {size}"]
            case st.Check((low, high), size):
                return [f"check that {name(low)} and {name(high)} index an axis of {size}"]
            case st.HostCall(primitive, _, operands, results):
                targets, arguments = (", ".join(map(name, b)) for b in (results, operands))
                return [f"{targets}{' = ' * bool(targets)}python {primitive.name}({arguments})"]
            case st.NativeCall(function, counters, operands, results):
                targets, arguments = (
                    ", ".join(name(p.buffer) for p in b) for b in (results, operands)
                )
                batch = f"  # for each of {[c.extent for c in counters]}" * bool(counters)
                return [f"{targets}{' = ' * bool(targets)}native {function}({arguments}){batch}"]
            case Contraction():
                return self._contraction(statement)
            case st.Swap((a_buffer, b_buffer)):
                return [f"swap {name(a_buffer)}, {name(b_buffer)}"]
            case st.Tiles(extent, size, chunk, before, body, after):
                self._texts[chunk] = "chunk"
                tiles = [f"for tile of {size} in chunk's share of range({extent}):"]
                lines = self.block(before) + tiles + _indent(self.block(body)) + self.block(after)
                return [f"parallel for chunk in range({chunk.extent}):", *_indent(lines)]
        raise AssertionError(statement)

    def _contraction(self, contraction: Contraction) -> list[str]:
        title = "contraction " + " x ".join(map(str, contraction.sides))
        title += ", upper half" * contraction.upper
        if schedule := contraction.schedule:
            title += f", {schedule.kernel.height} x {schedule.kernel.width} in registers"
            title += ", {} x {} a tile".format(*schedule.piece) if schedule.piece else ""
        return [f"{title}:", *_indent(self._nest(contraction))]

    def _nest(self, nest: st.Computation) -> list[str]:
        outer, self._texts = self._texts, dict(self._texts)
        self._texts.update(
            (c, "ijklmn"[n] if n < 6 else f"i{n}") for n, c in enumerate(nest.counters)
        )
        uses = Counter(arg for expr in nest.nodes for arg in expr.args)
        uses.update(store.value for store in nest.stores)
        lines: list[str] = []
        for expr in nest.nodes:
            if expr not in self._texts:
                text = self._expression(expr)
                named = uses[expr] > 1 or len(text) > _LONGEST_TERM
                if named and expr.args and expr.op != "affine":
                    lines.append(f"v{len(lines)} = {text}")
                    text = f"v{len(lines) - 1}"
                self._texts[expr] = text
        for store in nest.stores:
            sign = _INFIX.get(store.combine or "", store.combine or "")
            target = self._element(store.buffer, store.indices, store.guard)
            start = "zero" if store.combine == "add" else "identity"
            note = f"  # {start}-initialised" * store.initialises
            lines.append(f"{target} {sign}= {self._texts[store.value]}{note}")
        for counter in reversed(nest.counters):
            span = "tile" if counter is nest.tiled else self._range(counter)
            if counter is nest.tiled and isinstance(nest, st.Nest) and any(nest.halo or ()):
                span += f" with the halo {nest.halo}"
            lanes = (
                f", {nest.lanes} lanes"
                if isinstance(nest, st.Nest) and counter is nest.vector
                else ""
            )
            lanes += f", {counter.step} at a time" * (counter.step > 1)
            lines = [f"for {self._texts[counter]} in {span}{lanes}:", *_indent(lines)]
        if nest.counters and nest.sources:
            lines[0] += "  # " + " ".join(dict.fromkeys(map(str, nest.sources)))
        self._texts = outer
        return lines

    def _range(self, counter: Expr) -> str:
        if counter.limit is None:
            return f"range({counter.extent})"
        for expr in ex.walk([counter.limit]):
            self._texts[expr] = self._index(expr)
        return f"range({self._texts[counter.limit]})"

    def _index(self, index: Expr) -> str:
        return self._texts.get(index) or self._expression(index)

    def _element(self, buffer: Buffer, indices: Indices, guard: Expr) -> str:
        position = f"[{', '.join(map(self._index, indices))}]" if indices else ""
        return self.name(buffer) + position + "?" * (guard is not ex.true())

    def _expression(self, expr: Expr) -> str:
        if expr.is_constant:
            return str(expr.payload)
        if expr.op == "load":
            return self._element(expr.payload, expr.args[1:], expr.args[0])
        args = [self._texts[arg] for arg in expr.args]
        terms = [
            f"({text})" if " " in text and arg.op in (*_INFIX, "affine", "nonnegative") else text
            for text, arg in zip(args, expr.args, strict=True)
        ]
        if expr.op == "affine":
            coefficients, offset = expr.payload
            signs = ("" if c == 1 else "-" if c == -1 else f"{c}*" for c in coefficients)
            parts = [sign + term for sign, term in zip(signs, terms, strict=True)]
            return " + ".join(parts + [str(offset)] * (offset != 0)).replace("+ -", "- ")
        if expr.op == "nonnegative":
            return f"{args[0]} >= 0"
        if expr.op in _INFIX:
            return f" {_INFIX[expr.op]} ".join(terms)
        return f"{expr.dtype if expr.op == 'convert' else expr.op}({', '.join(args)})"
